"""`BPOTrainer`: TRL's `DPOTrainer` on the packed scoring core, with Bregman losses beside TRL's own."""

import logging
from typing import Any

from datasets import IterableDataset
from torch import Tensor
from transformers.trainer_utils import EvalLoopOutput

from align.arguments import BPOConfig
from align.dropin.columns import DatasetRow
from align.dropin.predictions import with_predictions
from align.dropin.preparing import prepared
from align.dropin.refusals import check_arguments
from align.dropin.syncing import ReferenceSync
from align.losses import pair_losses
from align.objectives.bpo import BPO
from align.training.trainer import Batch, PackedTrainer, all_rows, collate
from align.training.trl_bridge import BareDPOTrainer
from lmbase.data.rows import Row
from lmbase.errors import InputError
from lmbase.models import halo
from lmbase.patching import patched
from quant import HaloConfig
from quant.linear import arithmetic

log = logging.getLogger(__name__)


class BPOTrainer(PackedTrainer, BareDPOTrainer):
    """Takes `DPOTrainer`'s arguments, with a `BPOConfig` for `args`, and logs its metrics.

    Rows are tokenized as TRL tokenizes them. Without a `ref_model`, the reference is the model as
    it is when `train` or `evaluate` is first called. Its log-probabilities are cached on disk.
    With a `halo_config`, both policy and reference compute in low precision.
    """

    _objective: BPO
    evaluates_as_trl = True  # Off in a run, whose evaluations must agree with its held-out metrics.

    def __init__(
        self,
        model: Any,
        ref_model: Any = None,
        args: BPOConfig | None = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        compute_metrics: Any = None,
        callbacks: list[Any] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        quantization_config: Any = None,
        peft_config: Any = None,
        *,
        halo_config: HaloConfig | None = None,
    ) -> None:
        args = BPOConfig() if args is None else args
        if not isinstance(args, BPOConfig):
            raise InputError(f"`args` is a {type(args).__name__}. Use a BPOConfig; it has the same options.")
        objective = BPO(args.loss_config())
        check_arguments(args, model, ref_model, data_collator, train_dataset, compute_metrics)
        for name, reason in args.for_compute_metrics({} if compute_metrics else vars(args)).items():
            log.warning(f"`{name}` has no effect: {reason}")
        self._warn_of_overrides(BPOTrainer)
        self._halo_config = halo_config
        super().__init__(
            model,
            args,
            objective=objective,
            has_eval=eval_dataset is not None,
            processing_class=processing_class,
            compute_metrics=compute_metrics,
            callbacks=callbacks,
            optimizers=optimizers,
            quantization_config=quantization_config,
            peft_config=peft_config,
        )
        self.loss_types = objective.settings.loss_types
        self.loss_weights = args.loss_weights or [1.0] * len(self.loss_types)
        self.aux_loss_enabled, self.ref_model = bool(self._router_weight), ref_model
        if args.sync_ref_model:
            self.add_callback(sync := ReferenceSync(self.model, ref_model))
            self.ref_model, self._checkpoint_parts = sync.ref_model, (sync,)
        if self.ref_model is not None:
            self._match_arithmetic(self.ref_model.requires_grad_(False))
        self.train_dataset, self.eval_dataset, self._is_streamed = train_dataset, eval_dataset, False
        self._fitted_rows: Any = None
        self._prepare_own_rows()

    def _prepare_own_rows(self) -> None:
        """Also before each use, because a script may have replaced them, such as by a `select` of them."""
        given, args = self.train_dataset, self.args
        is_stream = isinstance(given, IterableDataset)
        needed = args.max_steps * self.get_total_train_batch_size(args) if is_stream else None
        self.train_dataset = rows = self._prepared(given, "train_dataset", needed)
        if rows is not given:
            self._is_streamed = is_stream
        # A script's rows may be a slice, or another trainer's. A run's come with settings that are fitted already.
        if rows is not self._fitted_rows and rows and isinstance(rows[0], DatasetRow):
            self._objective, self._fitted_rows = BPO(args.loss_config()).fitted_to(rows), rows
            for note in self._objective.notes(rows):
                log.warning(note)
        self.eval_dataset = self._prepared(self.eval_dataset, "eval_dataset")

    def train(self, *args: Any, **kwargs: Any) -> Any:
        self._prepare_own_rows()
        return super().train(*args, **kwargs)

    def get_train_dataloader(self) -> Any:
        with patched(self.args, **{"train_sampling_strategy": "sequential"} if self._is_streamed else {}):
            return super().get_train_dataloader()

    def evaluate(self, eval_dataset: Any = None, *args: Any, **kwargs: Any) -> dict[str, float]:
        metrics: dict[str, float] = super().evaluate(self._to_score(eval_dataset, "eval_dataset"), *args, **kwargs)
        return metrics

    def predict(self, test_dataset: Any, *args: Any, **kwargs: Any) -> Any:
        return super().predict(self._to_score(test_dataset, "test_dataset"), *args, **kwargs)

    def _to_score(self, dataset: Any, name: str) -> Any:
        self._prepare_own_rows()
        rows = self._prepared(dataset, name)
        # Made here, as every process takes part in that, and one of them may have no row to score.
        if (reference := self.reference) and rows and not isinstance(rows, str):
            if not self.args.fsdp:
                reference.precompute_if_possible(all_rows(rows))
            elif self.ref_model is None:  # No new row can be scored. Every process raises the error that says so.
                reference.cached_logps(all_rows(rows))
            else:
                reference.precompute(all_rows(rows))
        return rows

    def evaluation_loop(self, dataloader: Any, description: str, *args: Any, **kwargs: Any) -> EvalLoopOutput:
        objective, batches = self._objective, dataloader
        if not self.evaluates_as_trl:
            objective = objective.unweighted()
            batches = [collate(list(dataloader.dataset))] if objective.couples_rows else dataloader
        with patched(self, _objective=objective):
            output = super().evaluation_loop(batches, description, *args, **kwargs)
        if self.compute_metrics is None or self.args.prediction_loss_only:
            return output
        return with_predictions(
            output, self, dataloader.dataset, description, kwargs.get("metric_key_prefix", "eval")
        )

    def compute_ref_log_probs(self, model: Any, inputs: Batch) -> tuple[Tensor, Tensor]:
        """Of each pair's chosen answer, and of its rejected one. `model` is not used."""
        if not self.reference:
            raise InputError("SimPO has no reference.")
        ends = [Row.of(row.line, (row.sequences[0], row.sequences[-1])) for row in inputs["rows"]]
        logps = self.reference.logps(ends)
        chosen, rejected = pair_losses(self._objective.settings, logps, logps).reference.T
        return chosen, rejected

    def _match_arithmetic(self, ref_model: Any) -> None:
        if self._halo_config is not None and arithmetic(ref_model) is None:
            halo.convert(ref_model, self._halo_config, self.args.device, by_block=bool(self.args.fsdp))
        if arithmetic(ref_model) != arithmetic(self.model):
            raise InputError(
                "The model and `ref_model` have different HALO settings, so their margin would be rounding noise. "
                "Pass both unconverted, with a `halo_config`."
            )

    def _prepared(self, dataset: Any, name: str, needed: int | None = None) -> Any:
        return prepared(dataset, name, self.processing_class, self.args, self._objective.data_kind, needed)

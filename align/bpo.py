"""`BPOTrainer`: TRL's `DPOTrainer` on the packed scoring core, with Bregman losses beside TRL's own."""

import logging
from collections.abc import Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

from datasets import Dataset, IterableDataset
from peft import PeftModel
from torch import Tensor
from transformers.trainer_utils import EvalLoopOutput

from align.arguments import BPOConfig
from align.dropin.predictions import with_predictions
from align.dropin.preparing import prepare
from align.dropin.syncing import ReferenceSync
from align.losses import pair_losses
from align.objectives.bpo import BPO
from align.training.trainer import Batch, PackedTrainer, all_rows
from align.training.trl_bridge import BareDPOTrainer
from lmbase.data.rows import Row
from lmbase.errors import InputError
from lmbase.models import halo
from lmbase.patching import patched
from quant import HaloConfig
from quant.linear import arithmetic

log = logging.getLogger(__name__)


class NotADataset(InputError, TypeError):
    """TRL raises a `TypeError` for this mistake."""


class BPOTrainer(PackedTrainer, BareDPOTrainer):
    """Takes `DPOTrainer`'s arguments, with a `BPOConfig` for `args`, and logs its metrics.

    Rows are tokenized as TRL tokenizes them. Without a `ref_model`, the reference is the model as
    it is when `train` or `evaluate` is first called. Its log-probabilities are cached on disk.
    With a `halo_config`, both policy and reference compute in low precision.
    """

    _objective: BPO
    weighs_evaluation = True  # by WPO, as TRL does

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
        for is_wrong, problem in (
            (train_dataset is None, "`train_dataset` is required."),
            (
                data_collator is not None,
                "`data_collator` is not supported: it makes padded tensors, and Trimtab packs the rows into a "
                "prefix tree. Omit it, and set `max_length` in `args`.",
            ),
            (
                compute_metrics is not None and args.fsdp,
                "`compute_metrics` needs the whole model's logits, and `fsdp` shards the model. Remove one.",
            ),
            (ref_model is model, "`ref_model` is the model itself. Omit it to use the starting weights."),
            (ref_model is not None and not objective.needs_reference, "SimPO has no reference. Omit `ref_model`."),
            (
                isinstance(train_dataset, IterableDataset) and args.max_steps <= 0,
                "`train_dataset` is a stream, which has no length and may never end. Set `max_steps`.",
            ),
            (
                isinstance(train_dataset, IterableDataset) and args.stability_groups,
                "`stability_groups` needs shuffled rows, and a stream is read in its order. Pass a `Dataset`.",
            ),
        ):
            if is_wrong:
                raise InputError(problem)
        if isinstance(train_dataset, dict | str):
            raise _not_a_dataset("train_dataset", train_dataset, " Pass one split of what `load_dataset` gives.")
        for name, reason in args.for_compute_metrics({} if compute_metrics else vars(args)).items():
            log.warning(f"`{name}` has no effect: {reason}")
        for name in self._uncalled_overrides(BPOTrainer):
            log.warning(f"{type(self).__name__} overrides `{name}`, but Trimtab's training step does not call it")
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
        self.aux_loss_enabled, self.precompute_ref_logps = bool(self._router_weight), args.precompute_ref_log_probs
        self._sync = self._syncing(ref_model) if args.sync_ref_model else None
        self.ref_model = self._sync.ref_model if self._sync else ref_model
        if self.ref_model is not None:
            self._match_arithmetic(self.ref_model.requires_grad_(False))
        self.train_dataset, self.eval_dataset, self._is_streamed = train_dataset, eval_dataset, False
        self._prepare_own_rows()

    def _prepare_own_rows(self) -> None:
        """Also before each use, because a script may have replaced them, such as by a `select` of them."""
        given, args = self.train_dataset, self.args
        needed = (
            args.max_steps * self.get_total_train_batch_size(args) if isinstance(given, IterableDataset) else 0
        )
        self.train_dataset = self._prepared(given, "train_dataset", max(needed, 0) or None)
        if self.train_dataset is not given:
            self._is_streamed = bool(needed)
            self._objective = BPO(args.loss_config()).fitted_to(self.train_dataset)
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
        with patched(self, _objective=self._objective if self.weighs_evaluation else self._objective.unweighted()):
            output = super().evaluation_loop(dataloader, description, *args, **kwargs)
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

    def _syncing(self, ref_model: Any) -> ReferenceSync:
        is_quantized = self._halo_config or arithmetic(self.model) or getattr(self.model, "hf_quantizer", None)
        if isinstance(self.model, PeftModel) or is_quantized:
            raise InputError(
                "`sync_ref_model` averages the weights of two models, which an adapter's factors and quantized "
                "weights do not allow. Remove it, or train all weights without quantization."
            )
        self.add_callback(sync := ReferenceSync(deepcopy(self.model) if ref_model is None else ref_model, None))
        return sync

    def _save_own_files(self, checkpoint: Path) -> None:
        if self._sync:
            self._sync.save(checkpoint)

    def _load_own_files(self, checkpoint: Path) -> None:
        if self._sync:
            self._sync.load(checkpoint)

    def _match_arithmetic(self, ref_model: Any) -> None:
        if self._halo_config is not None and arithmetic(ref_model) is None:
            halo.convert(ref_model, self._halo_config, self.args.device, by_block=bool(self.args.fsdp))
        if arithmetic(ref_model) != arithmetic(self.model):
            raise InputError(
                "The model and `ref_model` have different HALO settings, so their margin would be rounding noise. "
                "Pass both unconverted, with a `halo_config`."
            )

    def _prepared(self, dataset: Any, name: str, needed: int | None = None) -> Any:
        if isinstance(dataset, dict):
            return {key: self._prepared(part, f"{name}[{key!r}]") for key, part in dataset.items()}
        is_prepared = isinstance(dataset, Sequence) and dataset and isinstance(dataset[0], Row)
        if dataset is None or isinstance(dataset, str) or is_prepared:
            return dataset
        if not isinstance(dataset, Dataset | IterableDataset):
            raise _not_a_dataset(name, dataset, " For a list of rows, use `Dataset.from_list`.")
        tokenizer = getattr(self.processing_class, "tokenizer", self.processing_class)
        return prepare(dataset, name, tokenizer, self.args, self._objective.data_kind, needed=needed)


def _not_a_dataset(name: str, given: Any, advice: str) -> NotADataset:
    return NotADataset(
        f"`{name}` must be a `Dataset` or `IterableDataset`, but is a {type(given).__name__}.{advice}"
    )

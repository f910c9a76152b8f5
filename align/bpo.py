"""`BPOTrainer`: TRL's `DPOTrainer`, with Bregman losses on the packed scoring core."""

from collections.abc import Sequence
from typing import Any

from datasets import Dataset

from align.arguments import BPOConfig
from align.objectives.bpo import BPO
from align.training.trainer import PackedTrainer, all_rows
from align.training.trl_bridge import BareDPOTrainer
from lmbase.data.formats.arrow import rows_of
from lmbase.data.records import Record
from lmbase.data.rendering import Renderer
from lmbase.data.report import render_table
from lmbase.data.rows import Row
from lmbase.data.tables import Table
from lmbase.data.templates import Template
from lmbase.errors import InputError
from lmbase.models import halo
from quant import HaloConfig
from quant.linear import arithmetic


class BPOTrainer(PackedTrainer, BareDPOTrainer):
    """Takes `DPOTrainer`'s arguments, with a `BPOConfig` for `args`, and logs its metrics.

    Rows are tokenized as TRL tokenizes them. Without a `ref_model`, the reference is the model as
    it is when `train` or `evaluate` is first called. Its log-probabilities are cached on disk.
    With a `halo_config`, both policy and reference compute in low precision.
    """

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
            (data_collator is not None, "`data_collator` is not supported: Trimtab packs the batches itself."),
            (compute_metrics is not None, "`compute_metrics` is not supported: it needs the full logits."),
            (ref_model is model, "`ref_model` is the model itself. Omit it to use the starting weights."),
            (ref_model is not None and not objective.needs_reference, "SimPO has no reference. Omit `ref_model`."),
            (args.model_init_kwargs and not isinstance(model, str), "`model_init_kwargs` needs a model name."),
        ):
            if is_wrong:
                raise InputError(problem)
        self._halo_config = halo_config
        super().__init__(
            model,
            args,
            objective=objective,
            has_eval=eval_dataset is not None,
            processing_class=processing_class,
            callbacks=callbacks,
            optimizers=optimizers,
            quantization_config=quantization_config,
            peft_config=peft_config,
        )
        if ref_model is not None:
            self._match_arithmetic(ref_model.requires_grad_(False))
        self.ref_model = ref_model
        self.train_dataset = self._render(train_dataset, "train_dataset")
        if isinstance(train_dataset, Dataset):
            self._objective = objective.fitted_to(self.train_dataset)
        self.eval_dataset = self._render(eval_dataset, "eval_dataset")

    def evaluate(self, eval_dataset: Any = None, *args: Any, **kwargs: Any) -> dict[str, float]:
        rows = self._render(eval_dataset, "eval_dataset")
        # Made here, as every process takes part in that, and one of them may have no row to score.
        if self.reference and self.args.fsdp and not isinstance(rows, str):
            # Without a `ref_model`, no new row can be scored. Every process then raises the error that says so.
            (self.reference.cached_logps if self.ref_model is None else self.reference.precompute)(all_rows(rows))
        metrics: dict[str, float] = super().evaluate(rows, *args, **kwargs)
        return metrics

    def _match_arithmetic(self, ref_model: Any) -> None:
        if self._halo_config is not None and arithmetic(ref_model) is None:
            halo.convert(ref_model, self._halo_config, self.args.device, by_block=bool(self.args.fsdp))
        if arithmetic(ref_model) != arithmetic(self.model):
            raise InputError(
                "The model and `ref_model` have different HALO settings, so their margin would be rounding noise. "
                "Pass both unconverted, with a `halo_config`."
            )

    def _render(self, dataset: Any, name: str) -> Any:
        if isinstance(dataset, dict):
            return {key: self._render(part, f"{name}[{key!r}]") for key, part in dataset.items()}
        is_rendered = isinstance(dataset, Sequence) and dataset and isinstance(dataset[0], Row)
        if dataset is None or isinstance(dataset, str) or is_rendered:
            return dataset
        if not isinstance(dataset, Dataset):
            raise InputError(
                f"`{name}` is a {type(dataset).__name__}, but every row is checked before training. "
                "Pass a `datasets.Dataset`; from a stream, `Dataset.from_list(list(stream.take(n)))`."
            )
        if not len(dataset):
            raise InputError(f"`{name}` has no rows.")
        renderer = Renderer(
            Template(getattr(self.processing_class, "tokenizer", self.processing_class)),
            self.args.max_length,
            verbatim=True,
            keep_tail=True,
            keep_start=self.args.truncation_mode == "keep_start",
        )
        table = Table(
            name,
            [Record(line, row) for line, row in enumerate(rows_of(dataset), 1)],
            {},
            (self._objective.data_kind,),
        )
        data_report = render_table(table, renderer, self.args.max_dropped)
        data_report.show()
        return data_report.rows

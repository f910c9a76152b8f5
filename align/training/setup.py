"""A training recipe's model and trainer, for whatever rows it is given."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from transformers import PrinterCallback, set_seed

from align.arguments import BPOConfig
from align.bpo import BPOTrainer
from align.config import TrainingRecipe
from align.objectives.table import objective_of
from align.training import budgeting
from align.training.parallel import SHARDED_OPTIMIZERS
from align.training.settings import trainer_settings
from align.training.trainer import PackedTrainer
from lmbase import generation
from lmbase.data.cache.rows import among_largest, used_among
from lmbase.data.rows import Row, sequences_of
from lmbase.errors import InputError
from lmbase.models import adapters, halo, layers, sharded_loading
from lmbase.models.hub import ModelSource
from lmbase.models.loading import context_length, load_config, load_model, load_template, skeleton
from quant.kernels.libraries import SevenBitOneDNN

log = logging.getLogger(__name__)
_CPU = torch.device("cpu")


class TrainingSetup:
    """Making one checks the settings, and loads no weights."""

    def __init__(self, recipe: TrainingRecipe, source: ModelSource, *, halves_frozen: bool = True) -> None:
        """With `halves_frozen`, mixed precision also holds a frozen base in 16 bits."""
        self.recipe, self.source, self.objective = recipe, source, objective_of(recipe)
        self.arguments, self._optimizer = trainer_settings(recipe)
        # Only weights that train need fp32, and peft keeps an adapter in it.
        self.halves_frozen = halves_frozen
        self.halo = recipe.quant.halo if recipe.quant else None
        if self.halo:
            self.halo = halo.agreed(self.halo, self.arguments.device)
        if self.halo and source.rounding and source.rounding.kernel == SevenBitOneDNN.name:
            self.halo = halo.with_seven_bits(self.halo, self.arguments.device)  # The adapter fits that rounding.
        self.context = context_length(load_config(source))
        self.template = load_template(source, recipe.data)
        if source.has_first_defaults:
            self.arguments.router_aux_loss_coef = 0.0

    @property
    def frozen_dtype(self) -> torch.dtype:
        dtype: torch.dtype = self.arguments.compute_dtype if self.halves_frozen else torch.float32
        return dtype

    @property
    def own_optimizer(self) -> type | None:
        return self._optimizer[0] if self._optimizer else None

    @property
    def can_shard(self) -> bool:
        is_ruled_out = self._optimizer or self.objective.kl_budget or self.objective.samples_answers
        return not is_ruled_out and self.arguments.optim in SHARDED_OPTIMIZERS

    def resume(self, paths: dict[str, Any]) -> None:
        """Computes as a run with these recorded `paths` began, whatever this machine would choose."""
        dtype = getattr(torch, paths["precision"])
        if dtype == torch.float16 and self.arguments.use_cpu:
            raise InputError(
                "This run began in FP16, which needs a GPU. Resume it on one, or train into a new `output`."
            )
        if dtype != self.arguments.compute_dtype:
            log.warning(
                f"This run began in {paths['precision']} and resumes in it, which may be slow on this device"
            )
            named = {"bf16": dtype == torch.bfloat16, "fp16": dtype == torch.float16}
            train = self.recipe.train.model_copy(update=named)
            coefficient = self.arguments.router_aux_loss_coef
            self.arguments = trainer_settings(self.recipe.model_copy(update={"train": train}))[0]
            self.arguments.router_aux_loss_coef = coefficient
        if dtype == torch.float16 and paths.get("frozen_precision") != "float16":  # as the first release held it
            self.halves_frozen = False
        if self.halo:
            self.halo = replace(self.halo, kernel=paths["halo"]["kernel"])
        if self.arguments.torch_compile is None:
            self.arguments.torch_compile = paths.get("compiled", False)
        is_same_gpu = torch.device(paths["device"]).type == self.arguments.device.type != "cpu"
        if is_same_gpu and self.arguments.token_budget is None:
            self.arguments.token_budget = paths["token_budget"]

    def fit_to(self, rows: Sequence[Row]) -> None:
        """Fills in the loss's settings whose defaults depend on the training rows."""
        if (fitted := self.objective.fitted_to(rows)) is not self.objective:
            self.objective, self.recipe = fitted, self.recipe.model_copy(update={"loss": fitted.settings})
            for name, value in fitted.settings if isinstance(self.arguments, BPOConfig) else ():
                setattr(self.arguments, name, value)

    def check_lengths(self, rows: Sequence[Row], advised: int | None = None) -> None:
        """`advised` replaces the context length as the `data.max_length` to advise."""
        lengths = (len(sequence.ids) for sequence in sequences_of(among_largest(rows, 1)))
        longest, limit = max(lengths, default=0), self.context
        if limit and longest > limit:
            raise InputError(
                f"A row has {longest} tokens, but the model's context length is {limit}. "
                f"Set `data.max_length: {advised or limit}`."
            )

    def load(self, rows: Sequence[Row]) -> Any:
        """The model at its start, ready to train on these rows. Under FSDP, every process must call it."""
        recipe, source, args = self.recipe, self.source, self.arguments
        set_seed(recipe.seed)
        if recipe.lora is None:
            # Merged into a base that lies on HALO's grid, an adapter would be rounded away by the next pass.
            held = source.quant if source.base and not (self.halo and source.rounding) else None
            model = adapters.train_all(self._load(args.device, torch.float32, held))
        else:
            quant = recipe.quant.method if recipe.quant else None
            if source.base and recipe.lora.fresh:
                raise InputError(f"`lora.fresh` is for training runs. Export {source.name}, and name the export.")
            if source.base:
                adapters.check_continues(source, recipe.lora, skeleton(source))
            if source.base and quant != source.quant:
                log.warning(
                    f"The adapter was trained with {source.quant or 'no'} quantization and continues with "
                    f"{quant or 'no'} quantization, so this run starts from a slightly different model"
                )
            # Under HALO the base stays on the CPU, as it was saved, until each layer has been quantized.
            model = (
                self._load(_CPU, None, None) if self.halo else self._load(args.device, self.frozen_dtype, quant)
            )
            model = adapters.train_lora(model, recipe.lora, source, self._added_tokens(rows))
        if not source.has_first_defaults:
            layers.freeze_towers(model)
        if self.halo:
            how = {"by_block": bool(args.fsdp), "is_compiled": budgeting.compiles(args, model, rows)}
            towers = [] if source.has_first_defaults else layers.towers(model)
            halo.convert(model, self.halo, args.device, self.frozen_dtype, towers=towers, **how)
        model.generation_config.eos_token_id = generation.stop_ids(model, self.template)
        return model

    def _load(self, device: torch.device, dtype: torch.dtype | None, quant: str | None) -> Any:
        if not self.arguments.fsdp:
            return load_model(self.source, device, dtype, quant, trains=True)
        if not (reason := sharded_loading.unsupported_reason(self.source, self.recipe.lora)):
            return sharded_loading.load_in_shards(self.source, dtype)
        log.warning(
            f"Each process loads all of {self.source.name} into the CPU's memory before sharding it, because "
            f"{reason}"
            + ". If that is too much, start from a merged model, such as `trimtab export` writes"
            * bool(self.source.base)
        )
        return load_model(self.source, _CPU, dtype, quant, trains=True)

    def _added_tokens(self, rows: Sequence[Row]) -> list[int]:
        template = self.template
        special = template.tokenizer.convert_tokens_to_ids(template.special_tokens)
        return used_among(special if self.source.has_first_defaults else template.added_ids, rows)

    def trainer(
        self,
        model: Any,
        train: Sequence[Row],
        held_out: list[Row] | None = None,
        kind: Callable[..., PackedTrainer] = PackedTrainer,
    ) -> PackedTrainer:
        is_bpo = isinstance(self.arguments, BPOConfig)
        trainer: PackedTrainer = (BPOTrainer if is_bpo else partial(kind, objective=self.objective))(
            model,
            args=self.arguments,
            train_dataset=train,
            eval_dataset=held_out or None,
            processing_class=self.template.tokenizer,
        )
        trainer.optimizer_cls_and_kwargs = self._optimizer
        trainer.max_length = min(self.recipe.data.max_length, self.context or self.recipe.data.max_length)
        if isinstance(trainer, BPOTrainer):
            trainer.evaluates_as_trl = False
        trainer.remove_callback(PrinterCallback)
        return trainer

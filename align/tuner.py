"""A tuning recipe's model and trainer, for whatever rows it is given."""

import logging
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import PrinterCallback, set_seed
from transformers.integrations import get_reporting_integration_callbacks

from align.arguments import BPOConfig, SFTArguments
from align.bpo import BPOTrainer
from align.config import OPTIMIZERS, BPORecipe, TuningRecipe
from align.losses import least_loss
from align.optimizers.driving import check_combination
from align.optimizers.koala import Koala
from align.optimizers.preconditioned import PreconditionedSGD
from align.optimizers.stability import StabSGD
from align.sft import SFTTrainer
from align.sharding import check_sharding
from align.trainer import PackedTrainer
from lmbase import adapters, generation, halo, processes
from lmbase.data.rows import Row, sequences_of
from lmbase.data.templates import Template
from lmbase.errors import InputError, first_line, suggest
from lmbase.hub import ModelSource
from lmbase.models import load_config, load_model, load_tokenizer

log = logging.getLogger(__name__)
_NEVER = 2**31


class Tuner:
    """Making one checks the settings, and loads no weights."""

    def __init__(self, recipe: TuningRecipe, source: ModelSource) -> None:
        self.recipe, self.source = recipe, source
        self.arguments = _arguments(recipe)
        self._optimizer = _own_optimizer(recipe)
        least = least_loss(recipe.loss) if isinstance(recipe, BPORecipe) else 0.0
        check_combination(self._optimizer[0] if self._optimizer else None, self.arguments, least)
        if self.arguments.fsdp:
            check_sharding(
                self.arguments, bool(self._optimizer), bool(recipe.quant and recipe.quant.method == "nf4")
            )
        self.halo = recipe.quant.halo if recipe.quant else None
        if self.halo:
            self.halo = halo.agreed(self.halo, self.arguments.device)
        self._context = generation.context_length(load_config(source))
        if source.base and recipe.lora:
            adapters.check_continues(source, recipe.lora)
        self.template = Template(load_tokenizer(source, recipe.data.chat_template))

    def check_lengths(self, rows: Sequence[Row]) -> None:
        longest, limit = max(len(sequence.ids) for sequence in sequences_of(rows)), self._context
        if limit and longest > limit:
            raise InputError(
                f"A row has {longest} tokens; the model reads {limit}. Set `data.max_length: {limit}`."
            )

    def load(self, rows: Sequence[Row]) -> Any:
        """The model at its start, ready to train on these rows."""
        recipe, source, args = self.recipe, self.source, self.arguments
        set_seed(recipe.seed)
        # Only weights that train need fp32; peft keeps an adapter in it.
        frozen_dtype = torch.bfloat16 if args.bf16 else torch.float32
        if recipe.lora is None:
            # Merged into a base that lies on HALO's grid, an adapter would be rounded away by the next pass.
            held = source.quant if source.base and not (self.halo and source.rounding) else None
            model = adapters.train_all(load_model(source, args.device, torch.float32, held))
        else:
            quant = recipe.quant.method if recipe.quant else None
            if source.base and quant != source.quant:
                log.warning(
                    f"The adapter was trained with `quant` {source.quant or 'absent'} and continues with it "
                    f"{quant or 'absent'}, so this run starts from a slightly different model"
                )
            # Under HALO the base stays on the CPU, as it was saved, until each layer has become codes.
            device, dtype = (torch.device("cpu"), None) if self.halo else (args.device, frozen_dtype)
            model = load_model(source, device, dtype, None if self.halo else quant)
            model = adapters.train_lora(model, recipe.lora, source, self._chat_tokens(rows))
        if self.halo:
            halo.convert(model, self.halo, args.device, frozen_dtype)
        model.generation_config.eos_token_id = generation.stop_ids(model, self.template)
        return model

    def _chat_tokens(self, rows: Sequence[Row]) -> list[int]:
        special = self.template.tokenizer.convert_tokens_to_ids(self.template.special_tokens)
        used = np.concatenate([np.unique(sequence.ids) for sequence in sequences_of(rows)])
        return [int(token) for token in np.intersect1d(special, used)]

    def trainer(self, model: Any, train: list[Row], held_out: list[Row] | None = None) -> PackedTrainer:
        kind = BPOTrainer if isinstance(self.recipe, BPORecipe) else SFTTrainer
        trainer: PackedTrainer = kind(
            model,
            args=self.arguments,
            train_dataset=train,
            eval_dataset=held_out or None,
            processing_class=self.template.tokenizer,
        )
        trainer.optimizer_cls_and_kwargs = self._optimizer
        trainer.remove_callback(PrinterCallback)
        return trainer


def _own_optimizer(recipe: TuningRecipe) -> tuple[type, dict[str, Any]] | None:
    train = recipe.train
    perturbation = train.perturbation.model_dump() | {"seed": recipe.seed} if train.perturbation else {}
    own: dict[str, tuple[type, dict[str, Any]]] = {
        "koala": (Koala, train.koala.model_dump()),
        "stab_sgd": (StabSGD, {}),
        "preconditioned_sgd": (
            PreconditionedSGD,
            {"shape": train.clipping, "scale": train.max_grad_norm} | perturbation,
        ),
    }
    return (
        (own[train.optim][0], own[train.optim][1] | {"lr": recipe.learning_rate}) if train.optim in own else None
    )


def _arguments(recipe: TuningRecipe) -> Any:
    train = recipe.train
    kind: Any = SFTArguments
    values = train.model_dump(exclude={"extra", "koala", "perturbation", "eval_kl", "fsdp"}, exclude_none=True) | {
        "output_dir": str(Path(recipe.output) / "checkpoints"),
        "seed": recipe.seed,
        "learning_rate": recipe.learning_rate,
        "eval_strategy": train.eval_strategy or ("steps" if train.eval_steps else "no"),
        "save_steps": train.save_steps or _NEVER,
        "disable_tqdm": True,
    }
    if train.fsdp and processes.count() > 1:  # One process's share is the whole.
        values["fsdp"] = True
    if train.optim in OPTIMIZERS:  # transformers takes only its own names.
        values["optim"] = "sgd"
    if train.optim == "preconditioned_sgd":  # It clips by itself.
        values |= {"max_grad_norm": 0.0, "clipping": "hard"}
    if isinstance(recipe, BPORecipe):
        kind = BPOConfig
        # Scoring ahead spares a second copy of all weights, but would waste rows that `max_steps` never reaches.
        ahead = recipe.lora is None and recipe.loss.ratio == "dpo" and train.max_steps is None
        ahead &= not recipe.loss.kl_budget and not (recipe.quant and recipe.quant.scaling == "tensor")
        values |= recipe.loss.model_dump() | {"precompute_ref_log_probs": ahead, "router_aux_loss_coef": 0.0}
    known = [option.name for option in fields(kind)]
    for key in train.extra.keys() - set(known):
        raise InputError(f"`train.extra.{key}` is not a training argument.{suggest(key, known)}")
    try:
        arguments = kind(**values | train.extra)
        for tracker in get_reporting_integration_callbacks(arguments.report_to):
            tracker()  # Raises if its package is missing.
    except (ValueError, TypeError, ImportError, RuntimeError) as error:
        raise InputError(f"In `train`: {first_line(error)}") from error
    return arguments

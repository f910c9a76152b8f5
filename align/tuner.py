"""A tuning recipe's model and trainer, for whatever rows it is given."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from transformers import PrinterCallback, set_seed

from align.bpo import BPOTrainer
from align.config import BPORecipe, TuningRecipe
from align.settings import trainer_settings
from align.sft import SFTTrainer
from align.trainer import PackedTrainer
from lmbase import adapters, generation, halo
from lmbase.data.rows import Row, sequences_of
from lmbase.data.templates import Template
from lmbase.errors import InputError
from lmbase.hub import ModelSource
from lmbase.models import load_config, load_model, load_tokenizer

log = logging.getLogger(__name__)


class Tuner:
    """Making one checks the settings, and loads no weights."""

    def __init__(self, recipe: TuningRecipe, source: ModelSource) -> None:
        self.recipe, self.source = recipe, source
        self.arguments, self._optimizer = trainer_settings(recipe)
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

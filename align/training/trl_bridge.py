"""Every use of TRL's private names. pyproject.toml pins the minor version that this is tested against."""

import json
import logging
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import torch
from datasets import Dataset
from peft import get_peft_model
from torch import nn
from transformers import PreTrainedConfig
from trl import DPOTrainer
from trl.trainer import dpo_trainer

from align.training.transformers_bridge import TrainerBridge
from lmbase.models import hub_kernels, layers
from lmbase.models.fourbit import import_bitsandbytes
from lmbase.models.lora_targets import tower_pattern
from lmbase.patching import patched

log = logging.getLogger(__name__)
# Trimtab has its own code for these options, so TRL's constructor must not act on them.
_SET_ASIDE = {
    "loss_type": ["sigmoid"],
    "pad_to_multiple_of": None,
    **dict.fromkeys(
        ("padding_free", "precompute_ref_log_probs", "sync_ref_model", "activation_offloading"), False
    ),
}
# A subclass may override these to change the loss or the data, but Trimtab's training step does not call them.
_UNCALLED = ("compute_loss", "_compute_loss", "compute_ref_log_probs", "_prepare_dataset")


class _NoReference(nn.Module):
    """Given no reference, TRL reloads the model from its path or adds a second adapter to it."""

    config = PreTrainedConfig()


def loading_options(model: Any, args: Any, device: torch.device | None) -> ExitStack:
    """For a model that TRL loads by name. It would spread it over all GPUs, and fetch kernels from the Hub.

    Without a `device` the model stays on the CPU, for HALO or FSDP to move it a layer at a time.
    """
    stack = ExitStack()
    if isinstance(model, str):
        given = getattr(args, "model_init_kwargs", None) or {}
        trusts = given.get("trust_remote_code", getattr(args, "trust_remote_code", False))
        # These name a kernel, or can mean nothing else.
        asks = trusts or given.get("use_kernels") or given.keys() & {"attn_implementation", "kernel_config"}
        stack.enter_context(hub_kernels.blocked(unless=bool(asks)))
        defaults = {"device_map": device and {"": device}, "use_kernels": "kernel_config" in given}
        if hasattr(args, "model_init_kwargs"):
            stack.enter_context(patched(args, model_init_kwargs=defaults | given))
    return stack


def _with_text_adapter(args: Any, model: Any, config: Any, **options: Any) -> Any:
    """Text gives no gradient to an adapter on a tower."""
    if layers.towers(model) and not getattr(config, "exclude_modules", True):
        if _resumes_with_towers(args):
            log.warning("The towers get an adapter too, because a checkpoint of this run may have one on them")
        else:
            config = replace(config, exclude_modules=tower_pattern(model))
    return get_peft_model(model, config, **options)


def _resumes_with_towers(args: Any) -> bool:
    """The first release adapted the towers too, and a checkpoint needs the adapter that it was saved from."""
    named = [Path(args.resume_from_checkpoint)] if isinstance(args.resume_from_checkpoint, str) else []
    folders = [*named, *Path(args.output_dir).glob("checkpoint-*")]
    configs = (folder / "adapter_config.json" for folder in folders)
    return any(file.is_file() and not json.loads(file.read_bytes()).get("exclude_modules") for file in configs)


class NoTelemetry:
    def _send_telemetry(self) -> None:
        pass


class BareDPOTrainer(NoTelemetry, DPOTrainer, TrainerBridge):
    """`DPOTrainer` as far as loading the model and tokenizer and applying peft; no data and no reference."""

    _name = "BPO"
    _tag_names: ClassVar = ["trl", "dpo", "trimtab", "bpo"]
    _paper: ClassVar = {"title": "Bregman preference optimization", "id": "2505.19601"}

    def __init__(self, model: Any, args: Any, *, has_eval: bool, **kwargs: Any) -> None:
        import_bitsandbytes()
        empty = Dataset.from_dict({"prompt": [""]})
        trained = (
            {w: w.data for w in model.parameters() if w.requires_grad} if isinstance(model, nn.Module) else {}
        )
        stays_on_cpu = self._halo_config or args.fsdp or args.device.type != "cuda"
        adapt = partial(_with_text_adapter, args)
        with (
            patched(args, **_SET_ASIDE),
            loading_options(model, args, None if stays_on_cpu else args.device),
            # Otherwise TRL loads a multimodal model's image processor, which text does not need.
            patched(dpo_trainer, model_accepts_images=lambda model: False, get_peft_model=adapt),
        ):
            super().__init__(
                model=model,
                ref_model=_NoReference(),
                args=args,
                train_dataset=empty,
                eval_dataset=empty if has_eval else None,
                **kwargs,
            )
        # TRL has put its own chunked head over `forward`. A copy of the model would go on calling this one.
        del layers.unwrapped(self.model).forward
        self.ref_model = None
        if args.bf16 and getattr(self.model, "hf_quantizer", None):
            # TRL has rounded the adapter to BF16, in which a preference loss's small steps would vanish.
            for weight in self.model.parameters():
                weight.data = trained.get(weight, weight.data).float() if weight.requires_grad else weight.data

    def _warn_of_overrides(self, base: type) -> None:
        for name in _UNCALLED:
            if getattr(kind := type(self), name) is not getattr(base, name):
                log.warning(f"{kind.__name__} overrides `{name}`, but Trimtab's training step does not call it")

    def _prepare_dataset(self, dataset: Any, *args: Any) -> Any:
        return dataset

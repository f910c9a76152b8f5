"""The trainers' arguments. Each option inherited from transformers or TRL is honoured or refused."""

from contextlib import AbstractContextManager
from dataclasses import MISSING, dataclass, fields
from typing import Any, ClassVar, get_args

import torch
from pydantic import ValidationError
from transformers import TrainingArguments
from trl import DPOConfig

from align.config import LossConfig
from align.objectives.bpo import BPO
from align.optimizers.shapes import SHAPES
from lmbase import devices
from lmbase.errors import InputError
from lmbase.patching import patched
from lmbase.scoring.scorer import Packing

_NO_PADDING = "batches are packed, without padding"
_NO_LOGITS = "full logits are never computed"
_OWN_SHARDING = "several processes train with DDP, or with `fsdp=True`"
_DEFAULTS = LossConfig()


@dataclass
class PackedOptions:
    """What training on the scoring core adds to `TrainingArguments`, and what it rules out."""

    # Options that must keep their default, and why.
    REFUSED: ClassVar[dict[str, str]] = {
        "auto_find_batch_size": "`token_budget` sets the memory, whatever the batch size",
        "label_smoothing_factor": _NO_LOGITS,
        "include_for_metrics": _NO_LOGITS,
        "batch_eval_metrics": _NO_LOGITS,
        "eval_accumulation_steps": _NO_LOGITS,
        "eval_do_concat_batches": _NO_LOGITS,
        "eval_use_gather_object": _NO_LOGITS,
        "label_names": "the loss mask comes from the chat template",
        "length_column_name": _NO_PADDING,
        "bf16_full_eval": "evaluation uses the precision of training, as the reference does",
        "fp16_full_eval": "evaluation uses the precision of training, as the reference does",
        "use_liger_kernel": "the scoring core has a chunked head of its own",
        "liger_kernel_config": "the scoring core has a chunked head of its own",
        "logging_nan_inf_filter": "a non-finite loss stops training",
        "include_num_input_tokens_seen": "`num_tokens` is always logged",
        "hub_token": "checkpoints would hold the token; use `hf auth login`",
        "ddp_static_graph": "the number of backward passes varies from step to step",
        "ddp_broadcast_buffers": "no buffer changes in training",
        "save_on_each_node": "one process writes, to a folder that all machines share",
        "deepspeed": _OWN_SHARDING,
        "parallelism_config": _OWN_SHARDING,
    }

    token_budget: int | None = None
    packing: Packing = "auto"
    clipping: str = "hard"
    stability_groups: int | None = None
    bf16: bool | None = None
    logging_nan_inf_filter: bool = False
    torch_compile: bool | None = None
    router_aux_loss_coef: float | None = None

    @property
    def compute_dtype(self: Any) -> torch.dtype:
        return torch.bfloat16 if self.bf16 else torch.float16 if self.fp16 else torch.float32

    @property
    def precomputes_reference(self: Any) -> bool:
        """FSDP always does, as sharded weights could not score a row that only one process is missing."""
        return bool(getattr(self, "precompute_ref_log_probs", False) or self.fsdp)

    def without_compiling(self) -> AbstractContextManager[None]:
        """transformers would compile the whole model's `forward`, which the scoring core does not call."""
        return patched(self, torch_compile=False, torch_compile_backend=None, torch_compile_mode=None)

    def __post_init__(self: Any) -> None:
        if self.torch_compile_backend or self.torch_compile_mode:
            self.torch_compile = True
        if self.torch_compile_mode not in (None, "default", "max-autotune-no-cudagraphs"):
            raise InputError(
                f"`torch_compile_mode` is {self.torch_compile_mode!r}; use default or max-autotune-no-cudagraphs. "
                "CUDA graphs would be recorded anew for each length of micro-batch."
            )
        for option in fields(self):
            default = option.default_factory() if option.default_factory is not MISSING else option.default
            if option.name in self.REFUSED and getattr(self, option.name) not in (default, *_unset(default)):
                raise InputError(f"`{option.name}` is not supported: {self.REFUSED[option.name]}. Remove it.")
        if self.fsdp_config and not self.fsdp:
            raise InputError("`fsdp_config` has no effect without `fsdp`. Remove it.")
        if self.train_sampling_strategy not in ("random", "sequential"):
            raise InputError(f"`train_sampling_strategy` must be random or sequential: {_NO_PADDING}.")
        if "lomo" in str(self.optim).lower() or "layerwise" in str(self.optim).lower():
            raise InputError(
                f"`optim` {self.optim} updates weights inside a backward pass, but a step has several."
            )
        if self.packing not in get_args(Packing):
            raise InputError(f"`packing` is {self.packing!r}; use one of {', '.join(get_args(Packing))}.")
        if self.clipping not in SHAPES:
            raise InputError(f"`clipping` is {self.clipping!r}; use one of {', '.join(SHAPES)}.")
        if self.clipping != "hard" and not self.max_grad_norm:
            raise InputError("`clipping` has no effect, because `max_grad_norm` is 0. Remove it.")
        if self.stability_groups is not None and self.stability_groups < 2:
            raise InputError(f"`stability_groups` is {self.stability_groups}; it must be at least 2.")
        if self.token_budget is not None and self.token_budget < 1:
            raise InputError(f"`token_budget` is {self.token_budget}; it must be at least 1.")
        device = torch.device("cpu") if self.use_cpu else devices.default_device()
        self.use_cpu, on_gpu = device.type == "cpu", device.type == "cuda"
        if self.fp16 and self.use_cpu:
            raise InputError("`fp16` needs a GPU. Remove it, or use `bf16`.")
        if self.bf16 is None:
            self.bf16 = not self.fp16 and devices.is_ampere_or_newer(device)
        if self.activation_checkpointing is None and self.gradient_checkpointing is None:
            self.activation_checkpointing = on_gpu
        with self.without_compiling():
            super().__post_init__()  # type: ignore[misc]
        self._n_gpu = min(self.n_gpu, 1)  # transformers would use `DataParallel`, which calls `forward`.
        if self.mixed_precision != "no" and not (self.bf16 or self.fp16):
            raise InputError(
                f"The launcher asks for {self.mixed_precision}, but `bf16` and `fp16` are both off. Turn one on, "
                "or set `mixed_precision: 'no'` in the launcher."
            )


def _unset(default: Any) -> tuple[Any, ...]:
    """What transformers and TRL turn an option's default into; arguments that are copied pass here again."""
    return () if default is True else (None, False, [], "no")


@dataclass
class SFTArguments(PackedOptions, TrainingArguments):
    """The arguments of every objective but BPO. Checkpoints pickle them under this name."""


@dataclass
class BPOConfig(PackedOptions, DPOConfig):
    """TRL's `DPOConfig`, with the keys of a recipe's `loss` section and these:

    Args:
        divergence: Takes the place of `loss_type`. Default: `sba`, or `logistic` if `loss_type="sigmoid"`.
        token_budget: The most tokens in a micro-batch. It sets the memory used, and does not change the gradient.
        packing: `auto`, `packed` or `padded`.
        torch_compile: Compile each decoder block. Default: in a run that is long enough to repay it.
        clipping: How the gradient's norm is clipped: `hard`, or smoothly by `asinh`, `log` or `saturating`.
        stability_groups: Split each step's rows into this many groups, and log the stability ratio.
        truncation_mode: `keep_answer` removes a long row's oldest turns, and then the start of its prompt.
            TRL's `keep_start` removes the row's end.
        max_dropped: Training stops if more than this share of a data set's rows cannot be used.

    `bf16` and `activation_checkpointing` are on by default only on a GPU.
    """

    REFUSED: ClassVar[dict[str, str]] = PackedOptions.REFUSED | {
        "loss_weights": "mix losses with `logistic_weight` and `sft_weight`",
        "use_weighting": "WPO's weights are not part of BPO",
        "discopop_tau": "DiscoPOP is not a Bregman loss",
        "sync_ref_model": "the reference is fixed, so that it can be cached",
        "ref_model_mixup_alpha": "the reference is fixed, so that it can be cached",
        "ref_model_sync_steps": "the reference is fixed, so that it can be cached",
        "precompute_ref_batch_size": "`token_budget` sizes the reference pass",
        "dataset_num_proc": "rows are rendered in one process",
        "activation_offloading": "use `activation_checkpointing_kwargs={'offload': True}`",
        "pad_to_multiple_of": _NO_PADDING,
        "pad_token": _NO_PADDING,
    }

    divergence: str | None = None
    lam: float = _DEFAULTS.lam
    sba_scale: float | None = _DEFAULTS.sba_scale
    min_ratio: float = _DEFAULTS.min_ratio
    max_ratio: float | None = _DEFAULTS.max_ratio
    logistic_weight: float = _DEFAULTS.logistic_weight
    sft_weight: float = _DEFAULTS.sft_weight
    ratio: str = _DEFAULTS.ratio
    simpo_gamma: float = _DEFAULTS.simpo_gamma
    pairs: str = _DEFAULTS.pairs
    score_temperature: float | None = None
    kl_budget: float | None = None
    kl_rate: float = _DEFAULTS.kl_rate
    loss_type: list[str] | None = None
    truncation_mode: str = "keep_answer"
    max_dropped: float = 0.25

    def __post_init__(self) -> None:
        asks_for_dpo = self.loss_type in ("sigmoid", ["sigmoid"])
        if self.loss_type and not (asks_for_dpo and self.divergence in (None, "logistic")):
            raise InputError(
                f"`loss_type={self.loss_type!r}` is not supported: `divergence` takes its place. DPO is "
                "`divergence='logistic'`, and `sft_weight` adds an SFT term."
            )
        self.divergence = self.divergence or ("logistic" if asks_for_dpo else _DEFAULTS.divergence)
        if self.truncation_mode not in ("keep_answer", "keep_start"):
            raise InputError(f"`truncation_mode` is {self.truncation_mode!r}; use keep_answer or keep_start.")
        if self.padding_free and self.packing == "padded":
            raise InputError("`padding_free` contradicts `packing='padded'`. Remove one.")
        if self.padding_free:
            self.packing = "packed"
        if not BPO(self.loss_config()).needs_reference and self.precompute_ref_log_probs:
            raise InputError("`precompute_ref_log_probs` has no effect, because SimPO has no reference.")
        if self.kl_budget and (self.precompute_ref_log_probs or self.fsdp):
            raise InputError(
                "`kl_budget` needs the reference's weights at every step, and `precompute_ref_log_probs` and "
                "`fsdp` keep no copy of them. Remove one."
            )
        super().__post_init__()

    def loss_config(self) -> LossConfig:
        values = {name: getattr(self, name) for name in LossConfig.model_fields}
        try:
            return LossConfig.model_validate(values, strict=False)
        except ValidationError as error:
            first = error.errors()[0]
            problem = f"`{first['loc'][0]}`: {first['msg']}." if first["loc"] else first["ctx"]["error"]
            raise InputError(str(problem)) from None

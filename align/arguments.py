"""The trainers' arguments. An option of transformers or TRL is honoured, noted as having no effect, or refused."""

import logging
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import MISSING, dataclass
from typing import Any, ClassVar, get_args

import torch
from pydantic import ValidationError
from transformers import TrainingArguments
from trl import DPOConfig

from align.config import LossConfig
from align.objectives.loss_mixes import TAKE_F_DIVERGENCE, unread_settings
from align.optimizers.shapes import SHAPES
from lmbase import devices
from lmbase.errors import InputError
from lmbase.patching import patched
from lmbase.scoring.scorer import Packing
from lmbase.section import complaint

log = logging.getLogger(__name__)
_NO_PADDING = "Trimtab packs the batches itself"
_OWN_HEAD = "Trimtab has its own chunked head, and `torch_compile` fuses the other layers"
_OWN_AVERAGING = "Trimtab averages the gradients itself, once for each step"
_SAME_PRECISION = "evaluation uses the precision of training, as the reference does"
_OWN_SHARDING = "Trimtab divides a step among the processes itself, by DDP or with `fsdp=True`"
_FOR_COMPUTE_METRICS = (
    "include_for_metrics",
    "batch_eval_metrics",
    "eval_accumulation_steps",
    "eval_do_concat_batches",
)
_DEFAULTS = LossConfig()


@dataclass
class PackedOptions:
    """What training on the scoring core adds to `TrainingArguments`, and what it rules out."""

    # Options that must keep their default, and why.
    REFUSED: ClassVar[dict[str, str]] = {
        "hub_token": "checkpoints would hold the token; use `hf auth login`",
        "save_on_each_node": "a checkpoint is verified as a whole, so one process writes it to a shared folder",
        "deepspeed": _OWN_SHARDING,
        "parallelism_config": _OWN_SHARDING,
    }
    # Options that are not acted on, and why. A recipe refuses them, and a script gets a note.
    NO_EFFECT: ClassVar[dict[str, str]] = {
        "auto_find_batch_size": "if memory runs out, the micro-batches shrink and the batch size stays",
        "label_smoothing_factor": "only transformers' own loss reads it, and that is not used",
        "eval_use_gather_object": "every process evaluates with all the rows at hand",
        "label_names": "the loss mask comes from the chat template",
        "length_column_name": _NO_PADDING,
        "bf16_full_eval": _SAME_PRECISION,
        "fp16_full_eval": _SAME_PRECISION,
        "use_liger_kernel": _OWN_HEAD,
        "liger_kernel_config": _OWN_HEAD,
        "logging_nan_inf_filter": "a loss that is not finite stops training",
        "include_num_input_tokens_seen": "`num_tokens` is always logged",
        "ddp_static_graph": _OWN_AVERAGING,
        "ddp_broadcast_buffers": _OWN_AVERAGING,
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

    @classmethod
    def without_effect(cls, values: Mapping[str, Any]) -> dict[str, str]:
        """Those of these options that are set but would do nothing, with the reason."""
        return {name: cls.NO_EFFECT[name] for name in cls._changed(values, cls.NO_EFFECT)}

    @classmethod
    def for_compute_metrics(cls, values: Mapping[str, Any]) -> dict[str, str]:
        """The same, for the options that do nothing in a trainer without `compute_metrics`."""
        return dict.fromkeys(cls._changed(values, _FOR_COMPUTE_METRICS), "there is no `compute_metrics`")

    @classmethod
    def _changed(cls, values: Mapping[str, Any], names: Iterable[str]) -> list[str]:
        defaults = {name: cls._default(name) for name in names if name in values}
        return [name for name, default in defaults.items() if values[name] not in (default, *_unset(default))]

    @classmethod
    def _default(cls, name: str) -> Any:
        option = cls.__dataclass_fields__[name]
        return option.default if option.default_factory is MISSING else option.default_factory()

    def _set_aside(self, name: str, reason: str) -> None:
        """It gets its default, so that neither transformers nor a copy of the arguments sees it."""
        log.warning(f"`{name}` has no effect: {reason}")
        setattr(self, name, self._default(name))

    def __post_init__(self: Any) -> None:
        if self.torch_compile_backend or self.torch_compile_mode:
            self.torch_compile = True
        if self.torch_compile_mode not in (None, "default", "max-autotune-no-cudagraphs"):
            raise InputError(
                f"`torch_compile_mode` is {self.torch_compile_mode!r}; use default or max-autotune-no-cudagraphs. "
                "CUDA graphs would be recorded anew for each length of micro-batch."
            )
        for name in self._changed(vars(self), self.REFUSED):
            raise InputError(f"`{name}` is not supported: {self.REFUSED[name]}. Remove it.")
        for name, reason in self.without_effect(vars(self)).items():
            self._set_aside(name, reason)
        if self.fsdp_config and not self.fsdp:
            raise InputError("`fsdp_config` has no effect without `fsdp`. Remove it.")
        if self.train_sampling_strategy not in ("random", "sequential"):
            raise InputError(
                "`train_sampling_strategy` must be random or sequential. Sampling by length would bias each step, "
                "and save nothing, because batches are packed without padding."
            )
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
        divergence: A Bregman loss. Default: `sba`, unless `loss_type` names one of TRL's losses instead.
        token_budget: The most tokens in a micro-batch. It sets the memory used, and does not change the gradient.
        packing: `auto`, `packed` or `padded`.
        torch_compile: Compile each decoder block. Default: in a run that is long enough to repay it.
        clipping: How the gradient's norm is clipped: `hard`, or smoothly by `asinh`, `log` or `saturating`.
        stability_groups: Split each step's rows into this many groups, and log the stability ratio.
        truncation_mode: `keep_answer` removes a long row's oldest turns, and then the start of its prompt.
            TRL's `keep_start` removes the row's end, and its `keep_end` the row's start.
        max_dropped: Training stops if more than this share of a data set's rows cannot be used.

    `bf16` and `activation_checkpointing` are on by default only on a GPU.
    """

    NO_EFFECT: ClassVar[dict[str, str]] = PackedOptions.NO_EFFECT | {
        "label_smoothing_factor": "a preference loss takes `label_smoothing` instead, as in TRL",
        "precompute_ref_batch_size": "`token_budget` sizes the reference's micro-batches",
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

    @classmethod
    def without_effect(cls, values: Mapping[str, Any]) -> dict[str, str]:
        of_sync = () if values.get("sync_ref_model") else ("ref_model_mixup_alpha", "ref_model_sync_steps")
        unsynced = dict.fromkeys(cls._changed(values, of_sync), "`sync_ref_model` is off")
        return super().without_effect(values) | unsynced

    def __post_init__(self) -> None:
        self._settle_loss()
        if self.truncation_mode not in (modes := ("keep_answer", "keep_start", "keep_end")):
            raise InputError(f"`truncation_mode` is {self.truncation_mode!r}; use one of {', '.join(modes)}.")
        if self.padding_free and self.packing == "padded":
            raise InputError("`padding_free` contradicts `packing='padded'`. Remove one.")
        if self.padding_free:
            self.packing = "packed"
        if self.dataset_num_proc is not None and self.dataset_num_proc < 0:
            raise InputError(f"`dataset_num_proc` is {self.dataset_num_proc}; it must not be negative.")
        self._check_reference()
        super().__post_init__()
        if self.activation_offloading and self.device.type == "cpu":
            self._set_aside("activation_offloading", "the activations are in the CPU's memory already")
        if self.activation_offloading:  # What activation checkpointing keeps is all that is left to offload.
            self.activation_checkpointing = self.gradient_checkpointing = True
            given = vars(self)["activation_checkpointing_kwargs"] or {}
            offloading = {"use_reentrant": False, **given, "offload": True}
            self.activation_checkpointing_kwargs = self.gradient_checkpointing_kwargs = offloading

    def _settle_loss(self) -> None:
        given = self.loss_type or ()
        names = list(given) if isinstance(given, list | tuple) else [given]
        self.loss_type, is_dpo = names or None, names == ["sigmoid"]
        if names and self.divergence and not (is_dpo and self.divergence == "logistic"):
            raise InputError(
                f"`loss_type={names!r}` and `divergence={self.divergence!r}` each choose the loss. Pass only one, "
                "and None for the other."
            )
        self.divergence = self.divergence or ("logistic" if is_dpo else None if names else _DEFAULTS.divergence)
        # TRL ignores these where its loss does not read them, so scripts set them freely.
        for name in self._changed(vars(self), unread_settings(map(str, names))):
            self._set_aside(name, f"the loss {' + '.join(map(str, names)) or self.divergence} does not use it")
        if is_dpo and self.label_smoothing:
            log.warning("`label_smoothing` is applied to the `sigmoid` loss, whereas TRL ignores it there")
        if self.f_divergence_type != "alpha_divergence" and self._changed(vars(self), ["f_alpha_divergence_coef"]):
            self._set_aside("f_alpha_divergence_coef", "`f_divergence_type` is not alpha_divergence")
        # As in TRL, it is the trainer that refuses an f-divergence which does not suit the loss.
        is_suited = all(name in TAKE_F_DIVERGENCE for name in names)
        self.loss_config(leaving_out=() if is_suited else ("f_divergence_type", "f_alpha_divergence_coef"))

    def _check_reference(self) -> None:
        if self.ratio == "simpo" and (self.precompute_ref_log_probs or self.sync_ref_model):
            name = "sync_ref_model" if self.sync_ref_model else "precompute_ref_log_probs"
            raise InputError(f"`{name}` has no effect, because SimPO has no reference. Remove it.")
        for name in ("kl_budget", "sync_ref_model") if self.precomputes_reference else ():
            if getattr(self, name):
                raise InputError(
                    f"`{name}` needs the reference's weights at every step, and `precompute_ref_log_probs` and "
                    "`fsdp` keep no copy of them. Remove one."
                )
        if self.sync_ref_model and not (self.ref_model_sync_steps >= 1 and 0 <= self.ref_model_mixup_alpha <= 1):
            raise InputError("`ref_model_sync_steps` must be at least 1, and `ref_model_mixup_alpha` from 0 to 1.")

    def loss_config(self, *, leaving_out: tuple[str, ...] = ()) -> LossConfig:
        values = {name: getattr(self, name) for name in LossConfig.model_fields if name not in leaving_out}
        try:
            return LossConfig.model_validate(
                values | {"divergence": self.divergence or _DEFAULTS.divergence}, strict=False
            )
        except ValidationError as error:
            raise InputError(complaint(error)) from None

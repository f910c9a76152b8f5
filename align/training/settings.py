"""A training recipe as a trainer's arguments and optimizer. What cannot work together is refused here."""

from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer, get_scheduler
from transformers.integrations import get_reporting_integration_callbacks
from transformers.training_args import OptimizerNames

from align.arguments import BPOConfig, SFTArguments
from align.config import OPTIMIZERS, TrainConfig, TrainingRecipe
from align.objectives.base import Objective
from align.objectives.bpo import BPO
from align.objectives.table import objective_of
from align.optimizers.hook import check_combination
from align.optimizers.koala import Koala
from align.optimizers.preconditioned import PreconditionedSGD
from align.optimizers.stability import StabSGD
from align.training.parallel import check_sharding
from lmbase import devices, processes
from lmbase.errors import InputError, first_line, suggest

_NEVER = 2**31
_NOT_ARGUMENTS = {"extra", "koala", "perturbation", "eval_kl", "fsdp", "compile", "early_stopping_patience"}
_ONLY_FROM_PYTHON = {
    "sync_ref_model": "a run measures its rewards and KL against the model that it starts from",
    "dataset_num_proc": "a run tokenizes its rows on all cores",
}
_EVAL_SHARE = 0.1  # of all steps, between two evaluations that choose the best step


def trainer_settings(recipe: TrainingRecipe) -> tuple[Any, tuple[type, dict[str, Any]] | None]:
    """The trainer's arguments and, for one of Trimtab's own optimizers, its class and settings."""
    objective = objective_of(recipe)
    arguments, optimizer = _arguments(recipe, objective), _own_optimizer(recipe)
    check_combination(optimizer[0] if optimizer else None, arguments, objective.least_loss())
    if recipe.lora and recipe.lora.dropout and getattr(arguments, "disable_dropout", objective.needs_reference):
        raise InputError("`lora.dropout` has no effect, because this objective trains without dropout. Remove it.")
    if arguments.fsdp:
        check_sharding(arguments, bool(optimizer), bool(recipe.quant and recipe.quant.method == "nf4"))
    return arguments, optimizer


def prefers_half_precision(train: TrainConfig, *, has_bf16: bool) -> bool:
    """On a CUDA GPU. Without BF16 it is FP16, unless the recipe names a precision or has a setting against it."""
    if train.bf16 or train.fp16 or has_bf16:
        return train.fp16 or train.bf16 is not False
    is_named = train.bf16 is not None or "fp16" in train.model_fields_set
    is_ruled_out = train.optim == "koala" or train.stability_groups or (train.fsdp and processes.count() > 1)
    return not (is_named or is_ruled_out)


def _own_optimizer(recipe: TrainingRecipe) -> tuple[type, dict[str, Any]] | None:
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


def _arguments(recipe: TrainingRecipe, objective: Objective) -> Any:
    train = recipe.train
    kind: Any = SFTArguments
    values = train.model_dump(exclude=_NOT_ARGUMENTS, exclude_none=True) | {
        "output_dir": str(Path(recipe.output) / "checkpoints"),
        "seed": recipe.seed,
        "learning_rate": recipe.learning_rate,
        "eval_strategy": train.eval_strategy or ("steps" if train.eval_steps else "no"),
        "save_steps": train.save_steps or _NEVER,
        "torch_compile": train.compile,
        "disable_tqdm": True,
        "dataloader_pin_memory": False,  # Batches hold rows, not tensors.
    }
    if train.keeps_best:
        values |= _for_best_step(train, objective)
    if follows_metric := train.lr_scheduler_type in ("reduce_lr_on_plateau", "greedy"):
        values.setdefault("metric_for_best_model", objective.selection_metrics[0])
    if train.fsdp and processes.count() > 1:  # One process's share is the whole.
        values["fsdp"] = True
    if not (train.use_cpu or train.bf16) and devices.inference_place()[1] == torch.float16:
        values["fp16"] = prefers_half_precision(train, has_bf16=False)
    if train.optim not in (names := [*OPTIMIZERS, *(name.value for name in OptimizerNames)]):
        hint = suggest(train.optim, names) or f" Use one of {', '.join(names)}."
        raise InputError(f"`train.optim` is {train.optim!r}, which is not an optimizer.{hint}")
    if train.optim in OPTIMIZERS:  # transformers takes only its own names.
        values["optim"] = "sgd"
    if train.optim == "preconditioned_sgd":  # It clips by itself.
        values |= {"max_grad_norm": 0.0, "clipping": "hard"}
    if isinstance(objective, BPO):  # Its `train.extra` also takes the options of TRL's `DPOConfig`.
        kind, values = BPOConfig, values | objective.settings.model_dump(exclude_defaults=True)
    known = [option.name for option in fields(kind)]
    for key in train.extra.keys() - set(known):
        raise InputError(f"`train.extra.{key}` is not a training argument.{suggest(key, known)}")
    for key, reason in (kind.without_effect(train.extra) | kind.for_compute_metrics(train.extra)).items():
        raise InputError(f"`train.extra.{key}` has no effect: {reason}. Remove it.")
    for key, reason in _ONLY_FROM_PYTHON.items():
        if train.extra.get(key):
            raise InputError(f"`train.extra.{key}` is only for `BPOTrainer`, because {reason}. Remove it.")
    try:
        arguments = kind(**values | train.extra | {"load_best_model_at_end": False})  # `BestStep` does it.
        if follows_metric and arguments.greater_is_better:  # Left to itself, the schedule takes lower for better.
            arguments.lr_scheduler_kwargs = {"mode": "max"} | (arguments.lr_scheduler_kwargs or {})
        _try_components(arguments)
    except (ValueError, TypeError, ImportError, RuntimeError) as error:
        raise InputError(f"In `train`: {first_line(error)}") from error
    # Precomputing spares a second copy of all weights, but would waste rows that `max_steps` never reaches.
    is_ruled_out = (
        recipe.lora or train.max_steps or objective.kl_budget or "precompute_ref_log_probs" in train.extra
    )
    if objective.needs_reference and not (is_ruled_out or objective.samples_answers):
        arguments.precompute_ref_log_probs = not (recipe.quant and recipe.quant.scaling == "tensor")
    return arguments


def _for_best_step(train: TrainConfig, objective: Objective) -> dict[str, Any]:
    metric = train.metric_for_best_model or objective.selection_metrics[0]
    if metric.removeprefix("eval_") not in objective.selection_metrics:
        raise InputError(
            f"`train.metric_for_best_model` is {metric!r}, which this task does not measure during training. "
            f"Use one of {', '.join(objective.selection_metrics)}."
        )
    has_schedule = train.eval_strategy or train.eval_steps
    return {"metric_for_best_model": metric} | (
        {} if has_schedule else {"eval_strategy": "steps", "eval_steps": _EVAL_SHARE}
    )


def _try_components(arguments: Any) -> None:
    """Trackers, optimizers and schedules say what they lack only when they are made."""
    for tracker in get_reporting_integration_callbacks(arguments.report_to):
        tracker()
    if not arguments.optim_target_modules:  # Those look for their layers in the model.
        Trainer.get_optimizer_cls_and_kwargs(arguments)
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=arguments.learning_rate)
    get_scheduler(arguments.lr_scheduler_type, optimizer, 0, _NEVER, arguments.lr_scheduler_kwargs)

"""What a run will take, from its arguments alone: steps, tokens, memory, and whether compiling pays off."""

import math
from collections.abc import Sequence
from typing import Any

from align.objectives.base import Objective
from lmbase import devices
from lmbase.data.rows import Row
from lmbase.scoring.footprint import Workload
from lmbase.scoring.packing import tree_size

_SAMPLED_ROWS = 2000
# Weights times tokens. Two CPU cores, which gain little, take over an hour for it, and an A100 some minutes.
_LONG_RUN = {"cpu": 1e14, "cuda": 2e16}
# Per fp32 weight, by the first of these words that is in the optimizer's name. Any other is taken for Adam.
_STATE_BYTES = {"adafactor": 0, "sgd": 0, "ademamix": 12, "lion": 4, "rmsprop": 4, "adagrad": 4}
_ADAM_BYTES = 8


def steps(args: Any, rows: int) -> tuple[int, int]:
    """The steps of the whole run, and of one epoch."""
    batches = math.ceil(rows / args.per_device_train_batch_size / args.world_size)
    per_epoch = math.ceil(batches / args.gradient_accumulation_steps)
    return args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * per_epoch), per_epoch


def schedule(args: Any, rows: int) -> dict[str, Any]:
    """The learning rate, batch size and steps that the arguments come to, as `check` reports them."""
    total, per_epoch = steps(args, rows)
    batch_size = args.per_device_train_batch_size * args.gradient_accumulation_steps * args.world_size
    return {
        "learning_rate": args.learning_rate,
        "lr_scheduler_type": args.lr_scheduler_type.value,
        "warmup_steps": args.get_warmup_steps(total),
        "batch_size": min(batch_size, rows),
        "steps": total,
        "epochs": round(total / per_epoch, 2),
    }


def tokens(args: Any, rows: Sequence[Row]) -> int:
    total, per_epoch = steps(args, len(rows))
    sample = rows[:: max(len(rows) // _SAMPLED_ROWS, 1)]
    return round(sum(tree_size(row.sequences) for row in sample) / len(sample) * len(rows) * total / per_epoch)


def compiles(args: Any, model: Any, rows: Sequence[Row]) -> bool:
    """What `torch_compile` says. If it is None, sizes decide rather than timings, so a run is repeatable."""
    if args.torch_compile is not None:
        return bool(args.torch_compile)
    is_suited = args.device.type == "cpu" or devices.is_ampere_or_newer(args.device)
    if not (is_suited and rows and getattr(model, "_can_compile_fullgraph", False)) or args.fsdp:
        return False
    weights = sum(weight.numel() for weight in model.parameters())
    return bool(weights * tokens(args, rows) / args.world_size >= _LONG_RUN[args.device.type])


def optimizer_bytes(args: Any, own: type | None = None) -> float:
    """The size of the optimizer's state per trainable weight. `own` is a class that replaces `args.optim`."""
    name = own.__name__.lower() if own else str(args.optim.value)
    state = next((size for word, size in _STATE_BYTES.items() if word in name), _ADAM_BYTES)
    bits = next((bits for bits in (4, 8) if f"_{bits}bit" in args.optim.value), 32)
    return state * bits / 32 + 8 * bool(args.stability_groups)  # The stability ratio keeps two more gradients.


def workload(args: Any, objective: Objective, own: type | None, trainable: float, *, trains_all: bool) -> Workload:
    """`trainable` counts the weights that train in this process, and `own` is as in `optimizer_bytes`."""
    copies_weights = objective.needs_reference and not args.precomputes_reference
    reserved = trainable * (4 + optimizer_bytes(args, own) + 4 * copies_weights)
    return Workload(True, trains_all, bool(args.activation_checkpointing), bool(objective.kl_budget), reserved)

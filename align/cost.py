"""What a tuning recipe will take, before its weights are loaded."""

import math
from collections.abc import Sequence
from typing import Any

from align.config import BPORecipe
from align.tuner import Tuner
from lmbase import footprint
from lmbase.data.rows import Row
from lmbase.scoring.packing import tree_size
from lmbase.scoring.scorer import CPU_TOKEN_BUDGET, GPU_TOKEN_BUDGET

# fp32 weights, their gradients and Adam's two moments.
_TRAINED_BYTES = 16
_SAMPLED_ROWS = 2000


def steps(args: Any, rows: int) -> tuple[int, int]:
    """Of the run, and of one pass over the rows."""
    batches = math.ceil(rows / args.per_device_train_batch_size / args.world_size)
    an_epoch = math.ceil(batches / args.gradient_accumulation_steps)
    return args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * an_epoch), an_epoch


def estimate(tuner: Tuner, rows: Sequence[Row]) -> dict[str, Any]:
    args = tuner.arguments
    total, an_epoch = steps(args, len(rows))
    sample = rows[:: max(len(rows) // _SAMPLED_ROWS, 1)]
    a_row = sum(tree_size(row.sequences) for row in sample) / len(sample)
    return {
        "device": args.device.type,
        "steps": total,
        "epochs": round(total / an_epoch, 2),
        "tokens": round(a_row * len(rows) * total / an_epoch),
        "memory_bytes": round(memory(tuner, rows)),
    }


def memory(tuner: Tuner, rows: Sequence[Row]) -> float:
    """The weights, and what the largest micro-batch keeps for its backward pass."""
    recipe, args, shape = tuner.recipe, tuner.arguments, footprint.shape_of(tuner.source)
    size, on_cpu = 2 if args.bf16 or args.fp16 else 4, args.device.type == "cpu"
    if lora := recipe.lora:
        targets = tuple(f".{name}" for name in lora.target_modules or ()) or ("",)
        adapter = sum(lora.r * sum(sides) for name, sides in shape.linear.items() if name.endswith(targets))
        frozen = 2 if args.bf16 else 4
        code = {"nf4": footprint.NF4_BYTES, "halo": 1}[recipe.quant.method] if recipe.quant else frozen
        weights = frozen * (shape.weights - shape.body) + code * shape.body + _TRAINED_BYTES * adapter
    else:
        has_copy = (
            isinstance(recipe, BPORecipe) and recipe.loss.ratio == "dpo" and not args.precompute_ref_log_probs
        )
        weights = (_TRAINED_BYTES + 4 * has_copy) * shape.weights
    longest = tree_size(max(rows, key=lambda row: sum(len(s.ids) for s in row.sequences)).sequences)
    budget = recipe.train.token_budget or (CPU_TOKEN_BUDGET if on_cpu else GPU_TOKEN_BUDGET)
    tokens = max(
        longest, min(budget, longest * args.per_device_train_batch_size * args.gradient_accumulation_steps)
    )
    # About one value is kept for each input and output of a linear layer.
    kept: float = sum(map(sum, shape.linear.values()))
    if args.activation_checkpointing:
        kept = kept / shape.layers + shape.layers * shape.width
    # A KL budget holds a micro-batch's logits whole, in fp32: both models', their logs, and a gradient.
    logits = 5 * 4 * shape.head // shape.width if getattr(args, "kl_budget", None) else 0
    return footprint.OVERHEAD + weights + tokens * (kept * size + logits)

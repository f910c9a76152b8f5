"""How a step is divided among processes: not at all, by DDP, or by FSDP.

Every process reads all of a step's rows and computes its own share of them, so the gradient does not depend on
the number of processes.
"""

import logging
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lmbase import heap, processes
from lmbase.data.rows import Row
from lmbase.errors import InputError
from lmbase.models import deferred
from lmbase.scoring.scorer import Scorer
from quant import fsdp

log = logging.getLogger(__name__)
# The optimizers that update each entry of a weight on its own, in torch's own operations.
SHARDED_OPTIMIZERS = ("adamw_torch", "adamw_torch_fused", "adagrad", "rmsprop", "sgd")
# What transformers writes into an empty `fsdp_config`.
_DEFAULT_FSDP_CONFIG = {"min_num_params": 0, "xla": False, "xla_fsdp_v2": False, "xla_fsdp_grad_ckpt": False}
_BUCKET_MEGABYTES = 25
_Score = Callable[[list[Row]], Tensor]


class ParallelStrategy:
    """This base class is the strategy of a single process, and of a trainer that leaves DDP to transformers."""

    def __init__(self, args: Any) -> None:
        self.args = args

    def broadcast_weights(self, model: nn.Module) -> None:
        """Makes every process start from the first one's trainable weights."""

    def own_rows(self, rows: list[Row], scorer: Scorer, rank: int | None = None) -> list[Row]:
        """The rows of one process. They are dealt out from the longest down, which balances the work."""
        world = self.args.world_size
        ordered = sorted(rows, key=lambda row: -scorer.size([row])) if world > 1 else rows
        return ordered[self.args.process_index if rank is None else rank :: world]

    def micro_batches(self, rows: list[Row], scorer: Scorer) -> list[tuple[list[Row], bool]]:
        """This process's micro-batches, and whether each one counts towards the loss."""
        return [(batch, True) for batch in scorer.micro_batches(self.own_rows(rows, scorer))]

    def scored(self, rows: list[Row], scorer: Scorer, score: _Score) -> list[tuple[list[Row], Tensor]]:
        """This process's micro-batches, and what `score` gives for each. It must need no gradient."""
        return list(scorer.in_batches(self.own_rows(rows, scorer), score))

    def summed(self, values: Tensor) -> Tensor:
        """Over the processes, in place."""
        if self.args.world_size > 1:
            dist.all_reduce(values)
        return values

    def average_gradients(self, model: nn.Module, *, has_failed: bool) -> bool:
        """Returns False, in every process, if one of them could not finish its passes."""
        return not has_failed

    def agree_on_limits(self, scorer: Scorer) -> None:
        """Gives every process the lowest token budget, because only the first one logs and records its own."""


class DataParallel(ParallelStrategy):
    """DDP: each process holds all the weights, and gradients are averaged after its last micro-batch.

    torch's `DistributedDataParallel` would average during that backward pass, and a process that ran out of
    memory there could neither try again nor tell the others.
    """

    def broadcast_weights(self, model: nn.Module) -> None:
        for weight in trainable_weights(model):
            dist.broadcast(weight.data, 0)

    def average_gradients(self, model: nn.Module, *, has_failed: bool) -> bool:
        weights = trainable_weights(model)
        # No row reaches a vision tower, and only some processes' rows may reach an expert.
        reached: list[Any] = processes.gather(None if has_failed else [w.grad is not None for w in weights])
        if None in reached:
            return False
        gradients = []
        for weight, *flags in zip(weights, *reached, strict=True):
            if any(flags):
                weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
                gradients.append(weight.grad)
        for bucket in _buckets(gradients, (self.args.ddp_bucket_cap_mb or _BUCKET_MEGABYTES) * 2**20):
            _average(bucket)
        return True

    def agree_on_limits(self, scorer: Scorer) -> None:
        own = [scorer.token_budget, scorer.logit_chunk]
        if (lowest := [min(each) for each in zip(*processes.gather(own), strict=True)]) != own:
            scorer.token_budget, scorer.logit_chunk = lowest
            log.warning(
                f"Another process ran short of memory, so all now use a token budget of {scorer.token_budget:,} "
                "and smaller chunks of logits. This changes the result only by rounding"
            )


class FullySharded(ParallelStrategy):
    """FSDP: each process holds a shard of every weight, so all must make the same number of passes."""

    def micro_batches(self, rows: list[Row], scorer: Scorer) -> list[tuple[list[Row], bool]]:
        ours = super().micro_batches(rows, scorer)
        shares = (self.own_rows(rows, scorer, rank) for rank in range(self.args.world_size))
        missing = max(len(scorer.micro_batches(share)) for share in shares) - len(ours)
        return ours + [([min(rows, key=lambda row: scorer.size([row]))], False)] * missing

    def scored(self, rows: list[Row], scorer: Scorer, score: _Score) -> list[tuple[list[Row], Tensor]]:
        """An idle process calls `score` too, which may make a pass of the reference as well."""
        found = [(batch, score(batch), counts) for batch, counts in self.micro_batches(rows, scorer)]
        return [(batch, values) for batch, values, counts in found if counts]


def strategy_for(args: Any) -> ParallelStrategy:
    return (FullySharded if args.fsdp else DataParallel if args.world_size > 1 else ParallelStrategy)(args)


def trainable_weights(model: nn.Module) -> list[nn.Parameter]:
    return [weight for weight in model.parameters() if weight.requires_grad]


def check_sharding(args: Any, has_own_optimizer: bool, is_quantized: bool) -> None:
    for is_wrong, problem in (
        (args.world_size == 1, "needs several processes. Launch with `torchrun --nproc-per-node 2`"),
        (args.fsdp_config != _DEFAULT_FSDP_CONFIG, "takes no settings. Use `fsdp=True` without `fsdp_config`"),
        (
            has_own_optimizer or args.optim not in SHARDED_OPTIMIZERS,
            f"makes its own optimizer. Set `optim` to one of {', '.join(SHARDED_OPTIMIZERS)}",
        ),
        (args.fp16, "does not work with `fp16`. Use `bf16`"),
        (
            args.load_best_model_at_end,
            "does not support `load_best_model_at_end`. Load that checkpoint afterwards",
        ),
        (is_quantized, "cannot shard a quantized model. To save memory, use HALO instead"),
    ):
        if is_wrong:
            raise InputError(f"`fsdp` {problem}.")


def shard(root: nn.Module, model: Any, args: Any) -> None:
    """Shards the model, and moves it to the device a block at a time. Every pass must enter through `root`.

    Trimtab does this itself because accelerate would not on a CPU, where the GPU's code path is tested.
    """
    if args.device.type == "cpu":  # The gaps that gathered blocks leave would add up to the size of the model.
        heap.release_when_freed(2**16)
    # A frozen base is in BF16 already. Some models name layers that must not be rounded.
    in_bf16 = args.bf16 and all(weight.requires_grad for weight in model.parameters())
    in_bf16 &= not getattr(model, "_keep_in_fp32_modules_strict", None)
    fsdp.shard(root, args.device, deferred.take(model), torch.bfloat16 if in_bf16 else None)
    heap.release_freed()


def _buckets(tensors: list[Tensor], most_bytes: int) -> Iterator[list[Tensor]]:
    """Small tensors of one dtype travel together. A large one travels alone, and so needs no copy."""
    bucket: list[Tensor] = []
    size = 0
    for tensor in tensors:
        if bucket and (size + tensor.nbytes > most_bytes or tensor.dtype != bucket[0].dtype):
            yield bucket
            bucket, size = [], 0
        bucket.append(tensor)
        size += tensor.nbytes
    if bucket:
        yield bucket


def _average(bucket: list[Tensor]) -> None:
    is_alone = len(bucket) == 1 and bucket[0].is_contiguous()
    flat = bucket[0] if is_alone else torch.cat([tensor.flatten() for tensor in bucket])
    dist.all_reduce(flat.div_(dist.get_world_size()))
    for tensor, part in () if is_alone else zip(bucket, flat.split([t.numel() for t in bucket]), strict=True):
        tensor.copy_(part.view(tensor.shape))

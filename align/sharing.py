"""A step among several processes: each reads all of its rows, and computes a share of them.

Unless the weights are sharded, each process holds them all, and DDP averages the gradients. DDP wraps the scorer,
since that calls the model's layers and not its `forward`.
"""

import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from align.optimizers.driving import DrivingTrainer
from lmbase.data.rows import Row
from lmbase.scoring.attention import configured
from lmbase.scoring.scorer import Scorer


class SharingTrainer(DrivingTrainer):
    scorer: Scorer
    _has_idle_weights = False  # that train, and that a pass does not reach, as a vision tower's

    @property
    def _is_replicated(self) -> bool:
        return bool(self.args.world_size > 1 and not self.args.fsdp)

    def _sharding_root(self) -> Scorer:
        return self.scorer

    @cached_property
    def _replica(self) -> DistributedDataParallel:
        args = self.args
        finds = self._has_idle_weights or bool(args.ddp_find_unused_parameters)
        # torch 2.13 has a new name for `broadcast_buffers`, which 2.11 lacks.
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            return DistributedDataParallel(
                self.scorer,
                init_sync=False,  # It would send the frozen weights too.
                broadcast_buffers=False,
                gradient_as_bucket_view=True,
                bucket_cap_mb=args.ddp_bucket_cap_mb,
                find_unused_parameters=finds,
            )

    @property
    def _entry(self) -> nn.Module:
        """What a pass whose gradient counts must enter through."""
        return self._replica if self._is_replicated and torch.is_grad_enabled() else self.scorer

    def _averaging(self, *, now: bool) -> AbstractContextManager[None]:
        return self._replica.no_sync() if self._is_replicated and not now else nullcontext()

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        # transformers then adds no wrapper of its own, and calls the next method.
        with configured(self, is_distributed_loading_by_transformers=self._is_replicated):
            return super()._prepare_for_training(*args, **kwargs)

    def _sync_replicated_trainable_parameters(self, model: nn.Module) -> None:
        for weight in model.parameters() if self._is_replicated else ():
            if weight.requires_grad:
                dist.broadcast(weight.data, 0)

    def _get_dataloader(self, dataset: Any, description: str, batch_size: int, *args: Any, **kwargs: Any) -> Any:
        """Left to itself, accelerate would deal the batches out, and repeat rows to fill the last ones."""
        batch_size *= self.args.world_size
        with configured(self.accelerator.state, num_processes=1, process_index=0):
            return super()._get_dataloader(dataset, description, batch_size, *args, **kwargs)

    def _share(self, rows: list[Row]) -> Iterator[tuple[list[Row], bool]]:
        """This process's micro-batches, and whether each counts: all must make the same number of passes."""
        world = self.args.world_size
        dealt = sorted(rows, key=lambda row: -self.scorer.size([row])) if world > 1 else rows
        plans = [self.scorer.micro_batches(dealt[rank::world]) for rank in range(world)]
        ours = plans[self.args.process_index]
        yield from ((batch, True) for batch in ours)
        yield from ((dealt[-1:], False) for _ in range(max(map(len, plans)) - len(ours)))

"""Losses that couple a step's rows, such as KTO's baseline, AOT's sorting, and a mean over the chosen tokens.

What such a loss needs from the other rows is found first, in a pass without gradients. Each process scores its own
rows, and the results are summed over the processes, on the device. The objective then holds them as constants, so
the gradient does not depend on how the step is split into micro-batches or among processes.
"""

from copy import copy

import torch
from torch import Tensor

from align.kl_baseline import summed_log_ratio
from align.training.forward import ForwardPass
from align.training.parallel import ParallelStrategy
from lmbase.data.rows import Row
from lmbase.devices import to_device


def for_whole_step(forward: ForwardPass, rows: list[Row], parallel: ParallelStrategy) -> ForwardPass:
    """The forward pass for every micro-batch of the step of these rows. Every process must call it."""
    previews = _previews(forward, rows, parallel) if forward.objective.preview_size else None
    objective = forward.objective.for_step(rows, previews)
    if any(row.mismatched for row in rows):  # Held-out rows have none.
        objective = copy(objective)
        objective.baseline = _baseline(forward, rows, parallel)
    return forward._replace(objective=objective)


def _previews(forward: ForwardPass, rows: list[Row], parallel: ParallelStrategy) -> Tensor:
    scorer, places = forward.scorer, {row: at for at, row in enumerate(rows)}
    previews = torch.zeros(len(rows), forward.objective.preview_size, device=scorer.device)
    with scorer.evaluating():
        for batch, values in parallel.scored(rows, scorer, forward.preview):
            previews[to_device([places[row] for row in batch], scorer.device, torch.long)] = values.float()
    return parallel.summed(previews)


def _baseline(forward: ForwardPass, rows: list[Row], parallel: ParallelStrategy) -> Tensor:
    scorer, reference = forward.scorer, forward.reference
    assert reference
    if reference.is_at_start and reference.is_policy:
        return torch.zeros((), device=scorer.device)
    total = parallel.summed(summed_log_ratio(parallel.own_rows(rows, scorer), scorer, reference))
    return (total / sum(len(row.mismatched) for row in rows)).clamp(min=0)

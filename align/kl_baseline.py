"""KTO's KL baseline: the mean log-ratio of policy to reference on prompts that have another row's answer.

TRL takes it over a micro-batch. Here it is taken over the whole step, in a pass of its own without gradients, so
the gradient does not depend on how the step is split. Each row has a fixed partner, so the reference's
log-probabilities of the mismatched answers can be cached and precomputed like any others.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from align.training.reference import Reference
from lmbase.data.rows import Answer, Row, Tokens, sequences_of
from lmbase.scoring.scorer import Scorer


class MismatchedRows(Sequence[Row]):
    """The rows, each with its `mismatched` sequences."""

    def __init__(self, rows: Sequence[Row], seed: int, max_length: int | None) -> None:
        self._rows, self._max_length = rows, max_length
        # A row's partner comes before it in a shuffled order. With TRL's seed, it is also TRL's order.
        order = np.random.default_rng(seed).permutation(len(rows))
        self._partners = np.roll(order, 1)[order.argsort()]

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, at: Any) -> Any:
        row, partner = self._rows[at], self._rows[int(self._partners[at])]
        mismatched = (_continued(row.prompt, answer.sequences[0], self._max_length) for answer in partner.answers)
        return replace(row, mismatched=tuple(mismatched))


def _continued(prompt: Any, other: Tokens, max_length: int | None) -> Tokens:
    start = len(other.prompt)
    ids = np.concatenate([prompt, other.ids[start:]])
    loss_mask = np.concatenate([np.zeros(len(prompt), np.bool_), other.loss_mask[start:]])
    return Tokens(ids[:max_length], loss_mask[:max_length])


def with_mismatched(row: Row) -> Row:
    """As further answers, so that the reference reads the prompt once for all of them."""
    return replace(row, answers=(*row.answers, Answer(row.mismatched))) if row.mismatched else row


def summed_log_ratio(rows: list[Row], scorer: Scorer, reference: Reference) -> Tensor:
    """Over the mismatched sequences of this process's rows. Under FSDP every process must call it."""

    def log_ratio(batch: list[Row]) -> Tensor:
        return (torch.cat(scorer(sequences_of(batch))) - torch.cat(reference.logps(batch))).sum()

    reference.prefetch(list(map(with_mismatched, rows)))
    with scorer.evaluating():
        batches = scorer.in_batches([Row.of(row.line, row.mismatched) for row in rows], log_ratio)
        return sum((total for _, total in batches), torch.zeros((), device=scorer.device))

"""Which pairs of a row's candidates the preference loss compares, and how much each counts.

A row's loss is a weighted mean over ordered pairs (i, j) of loss(beta (d_i - d_j)). With hard labels, the pairs
are those in which i is better than j, and all weigh the same. With soft labels they are all i != j, weighted by

    p_ij = sigmoid((score_i - score_j) / temperature)

For every Bregman divergence that loss is least at beta (d_i - d_j) = (score_i - score_j) / temperature. So the
optimal policy is reference * exp(score / (beta * temperature)) / Z, whatever the candidates were sampled from.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lmbase.data.rows import Row

# In standard deviations of a row's scores. The better of two typical candidates then has a label of about 0.9.
_DEFAULT_TEMPERATURE = 0.5


class Comparisons(NamedTuple):
    pairs: NDArray[np.int64]  # [pairs, 2] positions among the answers of all the rows
    weights: NDArray[np.float64]  # [pairs] in the loss; a row's sum to 1
    hard_weights: NDArray[np.float64]  # [pairs] the same under hard labels, which the metrics always use
    counts: list[int]  # the pairs of each row


def comparisons(rows: Sequence[Row], temperature: float | None) -> Comparisons:
    """A row gets soft labels if it has scores and there is a `temperature`."""
    pairs, weights, hard_weights, start = [], [], [], 0
    for row in rows:
        ranks = np.array(ranks_of(row))
        labels = is_better = ranks[:, None] < ranks
        if temperature and row.answers[0].score is not None:
            scores = np.array([answer.score for answer in row.answers], np.float64)
            labels = (1 + np.tanh((scores[:, None] - scores) / temperature / 2)) / 2  # a sigmoid
            np.fill_diagonal(labels, 0)
        compared = labels.nonzero()
        pairs.append(np.stack(compared, axis=1) + start)
        weights.append(labels[compared] / labels.sum())
        hard_weights.append(is_better[compared] / is_better.sum())
        start += len(ranks)
    counts = list(map(len, pairs))
    return Comparisons(np.concatenate(pairs), np.concatenate(weights), np.concatenate(hard_weights), counts)


def ranks_of(row: Row) -> list[int]:
    """A plain pair has no ranks, and its chosen answer comes first."""
    return [at if answer.rank is None else answer.rank for at, answer in enumerate(row.answers)]


def ends_of(rows: Sequence[Row]) -> tuple[list[int], list[int]]:
    """The positions of each row's best answer and of its worst, among the answers of all the rows."""
    stops = np.cumsum([len(row.answers) for row in rows]).tolist()
    return [0, *stops[:-1]], [stop - 1 for stop in stops]


def default_temperature(scores: Iterable[Sequence[float]]) -> float | None:
    """From each row's scores, so that their unit does not matter. None if no row has any."""
    variances = [np.var(own, ddof=1) for own in scores if own]
    return float(f"{_DEFAULT_TEMPERATURE * np.mean(variances) ** 0.5:.3g}") if variances else None

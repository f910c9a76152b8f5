"""Which pairs of a row's candidates the preference loss compares, and how much each counts.

A row's loss is a weighted mean over ordered pairs (i, j) of loss(beta (d_i - d_j)). With hard labels, the pairs
are those in which i is better than j, and all weigh the same. With soft labels they are all i != j, weighted by

    p_ij = sigmoid((score_i - score_j) / temperature)

For every Bregman divergence that loss is least at beta (d_i - d_j) = (score_i - score_j) / temperature. So the
optimal policy is reference * exp(score / (beta * temperature)) / Z, whatever the candidates were sampled from.
"""

import math
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lmbase.data.rows import Row

# In standard deviations of a row's scores. The better of two typical candidates then has a label of about 0.9.
_DEFAULT_TEMPERATURE = 0.5
_NEAR_TIE = 0.5  # A difference in score of this many temperatures gives a label of 0.62.


class Comparisons(NamedTuple):
    pairs: NDArray[np.int64]  # [pairs, 2] positions among the answers of all the rows
    weights: NDArray[np.float64]  # [pairs] in the loss; a row's sum to 1
    hard_weights: NDArray[np.float64]  # [pairs] the same under hard labels, which the metrics always use
    counts: list[int]  # the pairs of each row


def comparisons(rows: Sequence[Row], temperature: float | None) -> Comparisons:
    """A row gets soft labels if it has scores and there is a `temperature`."""
    pairs, weights, hard_weights, start = [], [], [], 0
    for row in rows:
        ranks = np.array(row.ranks)
        labels = (is_better := ranks[:, None] < ranks).astype(np.float64)
        if temperature and row.answers[0].score is not None:
            labels = pair_labels(np.array([answer.score for answer in row.answers], np.float64), temperature)
        compared = labels.nonzero()
        pairs.append(np.stack(compared, axis=1) + start)
        weights.append(labels[compared] / labels.sum())
        hard_weights.append(is_better[compared] / is_better.sum())
        start += len(ranks)
    counts = list(map(len, pairs))
    return Comparisons(np.concatenate(pairs), np.concatenate(weights), np.concatenate(hard_weights), counts)


def pair_labels(scores: NDArray[np.float64], temperature: float) -> NDArray[np.float64]:
    """[answers, answers]: the soft label p_ij, and 0 where i is j."""
    labels: NDArray[np.float64] = (1 + np.tanh((scores[:, None] - scores) / temperature / 2)) / 2  # a sigmoid
    np.fill_diagonal(labels, 0)
    return labels


def ends_of(rows: Sequence[Row]) -> tuple[list[int], list[int]]:
    """The positions of each row's best answer and of its worst, among the answers of all the rows."""
    stops = np.cumsum([len(row.answers) for row in rows]).tolist()
    return [0, *stops[:-1]], [stop - 1 for stop in stops]


def default_temperature(scores: Sequence[Sequence[float]]) -> float | None:
    """From the scores of each row that has them, so that their unit does not matter."""
    deviations = list(map(_deviation, scores))
    return temperature_for(math.hypot(*deviations) / len(deviations) ** 0.5) if deviations else None


def better_temperature(scores: Sequence[Sequence[float]], temperature: float) -> float | None:
    """One that suits the median row, if at `temperature` even that row's best and worst candidate nearly tie.

    A single outlier can set the default that high, and a stored recipe may have one for scores in another unit.
    """
    is_too_high = is_near_tie(median(max(own) - min(own) for own in scores), temperature)
    return temperature_for(median(map(_deviation, scores))) if is_too_high else None


def is_near_tie(difference: float, temperature: float) -> bool:
    return difference < _NEAR_TIE * temperature


def _deviation(scores: Sequence[float]) -> float:
    """The standard deviation. With `hypot`, no square overflows or rounds to 0."""
    mean = sum(score / len(scores) for score in scores)
    return math.hypot(*(score - mean for score in scores)) / math.sqrt(len(scores) - 1)


def temperature_for(deviation: float) -> float:
    return float(f"{_DEFAULT_TEMPERATURE * deviation:.3g}")

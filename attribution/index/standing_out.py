"""Decides whether any row stands out for a query, and how many do. Scores have no scale that would tell."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from attribution.corpus import sample
from attribution.embedder import Vectors
from attribution.index.storage import Index, stacked, top_indices

_SAMPLED_ROWS, _AT_ONCE = 32, 8
_NEARLY_A_COPY = 0.75


class QueryScores(NamedTuple):
    """Each has one number for every side of every row."""

    sides: NDArray[np.float32]
    closeness: NDArray[np.float32]  # to the query's first answer, whether or not it has a contrast


def clear_count(scores: NDArray[np.float32]) -> int:
    """How many of the highest scores stand clear of the rest.

    Their z-scores must exceed sqrt(2 ln rows), about the largest that normal noise gives, by 1. Among those, the
    cut is where the scores fall by the largest factor, with a preference for more rows above it.
    """
    deviations = np.sort(scores - np.median(scores))[::-1].astype(np.float64)
    # The median absolute deviation ignores the rows that stand out. With TF-IDF it can be 0.
    spread = max(1.4826 * float(np.median(np.abs(deviations))), np.abs(deviations).mean() / 4, 1e-30)
    z_scores = deviations / spread
    if not (above := int((z_scores >= np.sqrt(2 * np.log(len(scores))) + 1).sum())):
        return 0
    falls = -np.diff(np.log(z_scores[: above + 1].clip(1)))
    return int((falls * np.sqrt(np.arange(1, above + 1))).argmax()) + 1


def closeness(vector: Vectors, scores: NDArray[np.float32]) -> NDArray[np.float32]:
    """A [1, width] vector's scores, as shares of what a copy of its own answer would score."""
    return scores / np.float32(max((vector @ vector.T).sum(), 1e-30))


class StandoutFinder:
    def __init__(self, index: Index) -> None:
        self._index = index

    def __call__(self, scores: QueryScores) -> NDArray[np.int64]:
        """The positions, among the indexed rows, of those that stand out, best first.

        Scores have heavy tails, so some stand clear for almost any query. They count only if the corpus also has
        a row that is close to the answer. If none stands clear, as when many rows repeat it, its copies count.
        """
        index, best = self._index, scores.closeness.max()
        rows = index.row_scores(scores.sides)[index.is_indexed]
        if (count := clear_count(rows)) and (best >= _NEARLY_A_COPY or best >= self._typical_closeness):
            return top_indices(rows, count)
        is_copy = index.row_scores((scores.closeness >= _NEARLY_A_COPY).astype(np.float32))[index.is_indexed] > 0
        copies = np.flatnonzero(is_copy & (rows > 0))
        return copies[np.argsort(-rows[copies], kind="stable")]

    @cached_property
    def _typical_closeness(self) -> float:
        """The median for the corpus's own answers and their nearest other rows, which did not teach them."""
        index, found = self._index, []
        rows = index.rows(sample(np.flatnonzero(index.is_indexed).tolist(), _SAMPLED_ROWS, "closeness"))
        for start in range(0, len(rows), _AT_ONCE):
            vectors = list(map(index.first_vector, block := rows[start : start + _AT_ONCE]))
            for row, vector, scores in zip(block, vectors, index.scores(stacked(vectors)), strict=True):
                scores[row.sides] = 0
                found.append(closeness(vector, scores).max())
        return float(np.median(found))

"""Decides whether any row stands out for a query, and how many do. Scores have no scale that would tell."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from attribution.corpus import sample
from attribution.embedder import Vectors
from attribution.index.storage import Index, stacked

_SAMPLED_ROWS, _AT_ONCE = 32, 8
NEARLY_A_COPY = 0.75  # A row with this `closeness` stands out, however many others are as close.


def clear_count(scores: NDArray[np.float32]) -> int:
    """How many of the highest scores stand clear of the rest.

    They must exceed the largest z-score that chance would give, about sqrt(2 ln rows), by 1. Among those, the cut
    is where the scores fall by the largest factor, with a preference for a cut that has more rows above it.
    """
    deviations = np.sort(scores - np.median(scores))[::-1].astype(np.float64)
    # The median absolute deviation ignores the rows that stand out. With TF-IDF it can be 0.
    spread = max(1.4826 * float(np.median(np.abs(deviations))), np.abs(deviations).mean() / 4, 1e-30)
    z_scores = deviations / spread
    if not (above := int((z_scores >= np.sqrt(2 * np.log(len(scores))) + 1).sum())):
        return 0
    falls = -np.diff(np.log(z_scores[: above + 1].clip(1)))
    return int((falls * np.sqrt(np.arange(1, above + 1))).argmax()) + 1


def closeness(vector: Vectors, scores: NDArray[np.float32]) -> float:
    """The best of a [1, width] vector's scores, as a share of what a copy of its own answer would score."""
    return float(scores.max() / max((vector @ vector.T).sum(), 1e-30))


def typical_closeness(index: Index) -> float:
    """The median `closeness` of the corpus's own answers to the other rows, which did not teach them."""
    rows = index.rows(sample(np.flatnonzero(index.is_indexed).tolist(), _SAMPLED_ROWS, "closeness"))
    found = []
    for start in range(0, len(rows), _AT_ONCE):
        block = rows[start : start + _AT_ONCE]
        vectors: Sequence[Vectors] = list(map(index.first_vector, block))
        for row, vector, scores in zip(block, vectors, index.scores(stacked(vectors)), strict=True):
            scores[row.sides] = 0
            found.append(closeness(vector, scores))
    return float(np.median(found))

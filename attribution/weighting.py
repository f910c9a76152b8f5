"""How the scores of a row's answers add up to the row's score.

Methods score one answer at a time, as if training imitated it. An answer's weight is how hard the loss pushes
its log-probability up at the start of training, relative to other rows. So a bad answer's weight is negative.
"""

from typing import NamedTuple, Self

import numpy as np

from align.objectives.rankings import comparisons
from lmbase.data.messages import Example
from lmbase.data.rows import COMPLETIONS, LABELLED, PREFERENCES, RANKINGS, Answer, DataKind, Row
from lmbase.section import Section

_KINDS = {kind.name: kind for kind in (COMPLETIONS, PREFERENCES, LABELLED, RANKINGS)}


class Weighting(NamedTuple):
    """An index stores its fields, so that appended rows are weighted like the first ones."""

    kind_name: str
    desirable_weight: float | None = None
    undesirable_weight: float | None = None
    score_temperature: float | None = None

    @classmethod
    def of(cls, kind: DataKind, loss: Section | None = None) -> Self:
        return cls(kind.name, *(getattr(loss, name, None) for name in cls._fields[1:]))

    @property
    def kind(self) -> DataKind:
        return _KINDS[self.kind_name]

    @property
    def is_rated(self) -> bool:
        """Whether rows differ in their weights, and in their number of answers."""
        return self.kind in (LABELLED, RANKINGS)

    def weights(self, example: Example) -> list[float]:
        if self.kind == LABELLED:
            good, bad = self.desirable_weight or 1.0, self.undesirable_weight or 1.0
            return [good if is_good else -bad for is_good in example.labels]
        if self.kind != RANKINGS:
            return self.fixed_weights
        scores = example.scores or [None] * len(example.ranks)
        answers = (Answer((), None, score, rank) for score, rank in zip(scores, example.ranks, strict=True))
        compared = comparisons([Row(0, tuple(answers))], self.score_temperature)
        won, lost = (np.bincount(side, compared.weights, len(scores)) for side in compared.pairs.T)
        return [float(weight) for weight in won - lost]

    @property
    def fixed_weights(self) -> list[float]:
        """Those of every row, if the rows are not rated."""
        return [1.0, -1.0] if self.kind == PREFERENCES else [1.0]

    def side(self, weight: float) -> dict[str, str]:
        """What an explanation calls an answer with this weight. A completion needs no name."""
        if self.kind == COMPLETIONS:
            return {}
        names = {LABELLED: ("good", "bad"), RANKINGS: ("better", "worse")}.get(self.kind, PREFERENCES.roles)
        return {"side": names[weight < 0]}

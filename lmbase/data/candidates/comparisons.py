"""Orders candidates from the outcome of comparing every two of them.

People's comparisons need not fit any ranking. Here a candidate's place is the number of others that beat it,
directly or through a chain of wins, and that it does not beat in turn. So no stated win is ever reversed, the
candidates of a cycle tie, and a stated tie gives way where the wins put the two on different places.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

TIE, FIRST, SECOND = 0, 1, 2


class Standings(NamedTuple):
    places: list[int]  # lower is better
    widest_win: tuple[int, int] | None  # the stated winner and loser that are the most places apart
    has_cycle: bool
    breaks_tie: bool


def standings(outcomes: Sequence[float], count: int) -> Standings:
    """`outcomes` are those of the pairs 1-2, 1-3, ..., 2-3, ... of `count` candidates."""
    first, second = np.triu_indices(count, 1)
    outcome, beats = np.array(outcomes), np.zeros((count, count), np.bool_)
    beats[first, second], beats[second, first] = outcome == FIRST, outcome == SECOND
    reaches = beats.copy()
    for via in range(count):  # Warshall's transitive closure
        reaches |= reaches[:, via, None] & reaches[via]
    places = (reaches & ~reaches.T).sum(0)
    gaps = np.where(beats, places - places[:, None], 0)
    return Standings(
        places.tolist(),
        divmod(int(gaps.argmax()), count) if gaps.any() else None,
        has_cycle=bool(reaches.diagonal().any()),
        breaks_tie=bool((places[first] != places[second])[outcome == TIE].any()),
    )

"""Successive halving over candidates that arrive in several rounds (ASHA, arXiv 1810.05934).

Each rung has twice the rows of the one below. A new candidate is scored on the first rung, and is promoted while
it is in the better half of all that ever reached its rung. So a round of poor candidates costs little, and a
leader of an earlier round is neither scored again nor dropped for a few unlucky rows. At the end, the calls that
are left go to a final between the leaders, on more rows.
"""

import math
from collections.abc import Callable, Sequence
from statistics import median
from typing import NamedTuple

from lmbase.tasks.grading import Grader, Trial
from prompts import racing
from prompts.lineage import Candidate

_RUNGS, _FINALISTS = 3, 3
# The rows of the first rung: the fewest under any budget, and the fewest if calls are not limited.
_FEWEST_ROWS, _USUAL_ROWS = 6, 16


class Schedule(NamedTuple):
    """What one ladder will score. A row that is scored under two user prompts counts as two rows."""

    rows: int  # all the validation rows
    first_rung: int
    given: int  # the starting prompts, which climb every rung, since the result must beat them
    rounds: tuple[int, ...]  # the new candidates of each round
    feedback: int  # the calls that find failures in one round
    has_final: bool = True

    @property
    def rungs(self) -> list[int]:
        return sorted({min(self.first_rung * 2**rung, self.rows) for rung in range(_RUNGS)})

    @property
    def final(self) -> int:
        """The calls of a final on twice the rows of the top rung."""
        top, finalists = self.rungs[-1], min(_FINALISTS, self.given + sum(self.rounds))
        return self.has_final * finalists * (min(2 * top, self.rows) - top)

    @property
    def calls(self) -> int:
        """An upper bound. Most searches promote fewer candidates than it allows for."""
        rungs = self.rungs
        added = [rows - below for below, rows in zip([0, *rungs], rungs, strict=False)]
        climbing = sum(math.ceil(new / 2**rung) * rows for new in self.rounds for rung, rows in enumerate(added))
        return self.given * rungs[-1] + len(self.rounds) * self.feedback + climbing + self.final


def full_schedule(rows: int, given: int, rounds: Sequence[int], feedback: int) -> Schedule:
    """Without a limit on calls, the final is on all the rows."""
    return Schedule(rows, min(max(math.ceil(rows / 2**_RUNGS), _USUAL_ROWS), rows), given, tuple(rounds), feedback)


def fitted(full: Schedule, calls: float) -> Schedule:
    """The schedule that stays within `calls`, or else the smallest one.

    Rows are given up before candidates, because trying more prompts gains more than scoring each more exactly.
    """
    schedule = full
    while schedule.calls > calls:
        rounds, rows = schedule.rounds, schedule.first_rung
        if rows > _FEWEST_ROWS:
            schedule = schedule._replace(first_rung=rows - 1, feedback=min(full.feedback, 2 * rows))
        elif sum(rounds) > 1:
            schedule = schedule._replace(rounds=tuple(filter(None, (*rounds[:-1], rounds[-1] - 1))))
        else:
            return schedule._replace(has_final=False)
    return schedule


class Ladder:
    """`trials` gives a candidate's trials on the first so many rows. Creating one scores the given candidates.

    With `needs_margin`, the best given candidate wins unless another is ahead by more than one standard error.
    """

    def __init__(
        self,
        grader: Grader,
        schedule: Schedule,
        trials: Callable[[Candidate, int], list[Trial]],
        given: Sequence[Candidate],
        *,
        needs_margin: bool = False,
    ) -> None:
        self._grader, self._trials, self.schedule = grader, trials, schedule
        self._rungs: dict[int, list[Candidate]] = {rows: list(given) for rows in schedule.rungs}
        self._score(given, schedule.rungs[-1], "Scoring the given prompts")
        self._incumbent = self.leaders()[0] if needs_margin else None

    def leaders(self) -> list[Candidate]:
        """The candidates of the top rung, best first. A tie goes to the earlier one."""
        return racing.best_first([one for one in self._rungs[max(self._rungs)] if not one.rejected])

    def winner(self) -> Candidate:
        best = self.leaders()[0]
        if self._incumbent is None or best is self._incumbent:
            return best
        new, old = (self._trials(one, max(self._rungs)) for one in (best, self._incumbent))
        return best if racing.is_clearly_better(self._grader, new, old) else self._incumbent

    def enter(self, candidates: Sequence[Candidate], stage: str) -> None:
        promoted = list(candidates)
        for rows, members in self._rungs.items():
            if not promoted:
                return
            members += promoted
            scores = self._score(members, rows, stage)
            middle = median(scores.values()) - 1e-9
            waiting = [one for one in scores if one.rows == rows and scores[one] >= middle]
            promoted = racing.best_first(waiting)[: math.ceil(len(promoted) / 2)]

    def final(self, calls: float, stage: str) -> Candidate:
        """Spends at most `calls` on the leaders, and returns the winner."""
        finalists, top = self.leaders()[:_FINALISTS], max(self._rungs)
        if self._incumbent and self._incumbent not in finalists:
            finalists[-1] = self._incumbent
        rows = int(min(top + calls / len(finalists), self.schedule.rows))
        if len(finalists) > 1 and rows > top:
            self._rungs[rows] = sorted(finalists, key=lambda one: one.id)
            self._score(self._rungs[rows], rows, stage)
        return self.winner()

    def _score(self, candidates: Sequence[Candidate], rows: int, stage: str) -> dict[Candidate, float]:
        """Their scores on one rung. Each candidate keeps the score of the highest rung that it has reached."""
        batch = {one: self._trials(one, rows) for one in candidates if not one.rejected}
        scores = racing.score_candidates(self._grader, batch, stage)
        for candidate, score in scores.items():
            if candidate.rows <= rows:
                candidate.score, candidate.rows = score, rows
        return {candidate: score or 0.0 for candidate, score in scores.items()}

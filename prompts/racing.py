"""Choosing among candidates by successive halving, which the recipe calls a race.

All candidates are scored on the same few rows. The better half goes on to the next rung, which has twice as many
rows, until at most three finalists are scored on all of them. An exhaustive race has only that last rung.
"""

import math
from collections.abc import Sequence
from itertools import chain
from statistics import fmean, stdev
from typing import NamedTuple

from lmbase.tasks.grading import Grader, Trial
from lmbase.tasks.task import Task
from prompts.lineage import Candidate

_FINALISTS = 3

# The candidates of one race, each with the trials whose mean is its score.
CandidateTrials = dict[Candidate, list[Trial]]


class Rung(NamedTuple):
    candidates: int
    share: float  # of the rows, including those of the earlier rungs


def rungs(candidates: int, *, exhaustive: bool) -> list[Rung]:
    """For example, nine candidates give rungs of 9, 5 and 3, on a quarter, half and all of the rows."""
    counts = [candidates]
    while not exhaustive and counts[-1] > _FINALISTS:
        counts.append(math.ceil(counts[-1] / 2))
    return [Rung(count, 2.0 ** (index + 1 - len(counts))) for index, count in enumerate(counts)]


def cost(candidates: int, sizes: Sequence[int], *, exhaustive: bool) -> int:
    """An upper bound on the calls of a race in which each candidate has trials with these numbers of rows.

    Some candidates may be rejected before the race. Fewer candidates have fewer rungs, and so can cost more.
    """

    def exactly(entrants: int) -> int:
        calls = done = 0
        for count, share in rungs(entrants, exhaustive=exhaustive):
            rows = sum(math.ceil(share * size) for size in sizes)
            calls, done = calls + count * (rows - done), rows
        return calls

    return max(map(exactly, range(candidates + 1)))


def race(
    grader: Grader, races: Sequence[CandidateTrials], stage: str, *, exhaustive: bool
) -> list[list[Candidate]]:
    """Runs the races in shared batches, setting every candidate's score. Returns their finalists, best first."""
    schedules = [rungs(len(candidates), exhaustive=exhaustive) for candidates in races]
    remaining = [list(candidates) for candidates in races]
    for step in range(max(map(len, schedules), default=0)):
        batch: CandidateTrials = {}
        for index, schedule in enumerate(schedules):
            if step < len(schedule):
                remaining[index] = best_first(remaining[index])[: schedule[step].candidates]
                batch |= {one: _subsample(races[index][one], schedule[step].share) for one in remaining[index]}
        for candidate, score in score_candidates(grader, batch, stage).items():
            candidate.score, candidate.rows = score, sum(len(trial.cases) for trial in batch[candidate])
        remaining = [[one for one in candidates if not one.rejected] for candidates in remaining]
    return list(map(best_first, remaining))


def score_candidates(grader: Grader, batch: CandidateTrials, stage: str) -> dict[Candidate, float | None]:
    """Their paired scores. A new candidate under which most rows fail is rejected, and has none."""
    grader.grade([trial for trials in batch.values() for trial in trials], stage)
    # A prompt that trips a content filter would otherwise take every row away from its rivals too.
    for candidate in [one for one, trials in batch.items() if one.round and grader.is_blocked(trials)]:
        candidate.rejected, candidate.score, candidate.rows = "rows_failed", None, 0
    kept = {candidate: trials for candidate, trials in batch.items() if not candidate.rejected}
    return dict(zip(kept, paired_scores(grader, list(kept.values()), stage), strict=True))


def paired_scores(grader: Grader, candidates: Sequence[Sequence[Trial]], stage: str) -> list[float | None]:
    """The score of each candidate's trials, on the rows that failed for none of the candidates."""
    scores = iter(grader.scores([trial for trials in candidates for trial in trials], stage))
    return [_mean_of_tasks(trials, [next(scores) for _ in trials]) for trials in candidates]


def is_clearly_better(grader: Grader, new: Sequence[Trial], old: Sequence[Trial]) -> bool:
    """Whether the gain on the same rows exceeds its standard error. One fixed row is never enough for that."""
    after, before = paired_scores(grader, [new, old], "Scoring")
    grades = (chain.from_iterable(grader.grade(trials, "Scoring")) for trials in (new, old))
    gains = [gain for a, b in zip(*grades, strict=True) if not math.isnan(gain := a.score - b.score)]
    return len(gains) > 1 and (after or 0) - (before or 0) > stdev(gains) / math.sqrt(len(gains)) + 1e-9


def _mean_of_tasks(trials: Sequence[Trial], scores: Sequence[float | None]) -> float | None:
    """Every task has the same weight, however many trials it has."""
    by_task: dict[Task, list[float]] = {}
    for trial, score in zip(trials, scores, strict=True):
        if score is not None:
            by_task.setdefault(trial.task, []).append(score)
    return fmean(map(fmean, by_task.values())) if by_task else None


def best_first(candidates: Sequence[Candidate]) -> list[Candidate]:
    """A tie goes to the earlier candidate. Scores are rounded so that floating-point error cannot break a tie."""
    return sorted(candidates, key=lambda candidate: -round(candidate.score or 0, 9))


def _subsample(trials: list[Trial], share: float) -> list[Trial]:
    """Each of a task's user prompts starts at a different row: three rows tell more than one row three times."""
    subsampled = []
    for index, trial in enumerate(trials):
        siblings = [place for place, other in enumerate(trials) if other.task is trial.task]
        start = len(trial.cases) * siblings.index(index) // len(siblings)
        cases = [*trial.cases[start:], *trial.cases[:start]]
        subsampled.append(trial._replace(cases=cases[: math.ceil(share * len(cases))]))
    return subsampled

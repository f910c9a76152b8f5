"""Successive halving: all candidates meet the same few rows, and the better half goes on to twice as many."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from lmbase.tasks.grading import Grader, Trial
from prompts.lineage import Candidate

_FINALISTS = 3

# The rivals of one contest, each with what it is to be scored on.
Field = dict[Candidate, list[Trial]]


class Heat(NamedTuple):
    runners: int
    share: float  # of the rows, with those of the earlier heats


def heats(candidates: int, *, exhaustive: bool) -> list[Heat]:
    """Nine candidates run as 9, 5 and 3, on a quarter, half and all of the rows."""
    counts = [candidates]
    while not exhaustive and counts[-1] > _FINALISTS:
        counts.append(math.ceil(counts[-1] / 2))
    return [Heat(runners, 2.0 ** (index + 1 - len(counts))) for index, runners in enumerate(counts)]


def cost(candidates: int, sizes: Sequence[int], *, exhaustive: bool) -> int:
    """The most calls of a race whose candidates have trials of these sizes.

    Some may be rejected before it, and a smaller field, having fewer heats, can cost more.
    """

    def exactly(count: int) -> int:
        calls = done = 0
        for runners, share in heats(count, exhaustive=exhaustive):
            rows = sum(math.ceil(share * size) for size in sizes)
            calls, done = calls + runners * (rows - done), rows
        return calls

    return max(map(exactly, range(candidates + 1)))


def race(grader: Grader, fields: Sequence[Field], stage: str, *, exhaustive: bool) -> list[list[Candidate]]:
    """Runs the contests side by side, and returns the finalists of each. Every candidate gets its score."""
    plans = [heats(len(field), exhaustive=exhaustive) for field in fields]
    runners = [list(field) for field in fields]
    for number in range(max(map(len, plans), default=0)):
        entries: Field = {}
        for index, (field, plan) in enumerate(zip(fields, plans, strict=True)):
            if number < len(plan):
                runners[index] = best_first(runners[index])[: plan[number].runners]
                entries |= {runner: _part_of(field[runner], plan[number].share) for runner in runners[index]}
        scores = iter(grader.scores([trial for trials in entries.values() for trial in trials], stage))
        for runner, trials in entries.items():
            runner.score = mean_of_tasks(trials, [next(scores) for _ in trials])
            runner.rows = sum(len(trial.cases) for trial in trials)
    return [best_first(finalists) for finalists in runners]


def best_first(candidates: Sequence[Candidate]) -> list[Candidate]:
    """Of equals, the earlier. Rounding keeps the order of a sum from deciding."""
    return sorted(candidates, key=lambda candidate: -round(candidate.score or 0, 9))


def mean_of_tasks(trials: Sequence[Trial], scores: Sequence[float]) -> float:
    tasks = dict.fromkeys(trial.task for trial in trials)
    return fmean(fmean(s for trial, s in zip(trials, scores, strict=True) if trial.task is task) for task in tasks)


def _part_of(trials: list[Trial], share: float) -> list[Trial]:
    """A task's user prompts start at different rows, since the same row thrice tells less than three rows."""
    parts = []
    for index, trial in enumerate(trials):
        siblings = [place for place, other in enumerate(trials) if other.task is trial.task]
        start = len(trial.cases) * siblings.index(index) // len(siblings)
        cases = [*trial.cases[start:], *trial.cases[:start]]
        parts.append(trial._replace(cases=cases[: math.ceil(share * len(cases))]))
    return parts

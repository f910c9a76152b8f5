"""The rows of several tasks, each under each of its task's user prompts, in one order."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

from lmbase.tasks.grading import Trial
from lmbase.tasks.metrics import Case
from prompts.splits import Split


class Cell(NamedTuple):
    """One row under one user prompt."""

    split: Split
    prompt: str
    case: Case


def interleaved(splits: Sequence[Split], part: str) -> list[Cell]:
    """Ordered so that any first few cover the tasks and their user prompts evenly, and repeat a row last."""
    by_task = [
        [
            Cell(split, prompts[(index + turn + at) % len(prompts)], case)
            for turn in range(len(prompts))
            for index, case in enumerate(getattr(split, part))
        ]
        for at, split in enumerate(splits)
        for prompts in [split.task.prompts]
    ]
    return [cell for group in zip_longest(*by_task) for cell in group if cell]


def trials_of(system: str, cells: Sequence[Cell]) -> list[Trial]:
    cases: dict[tuple[Split, str], list[Case]] = {}
    for cell in cells:
        cases.setdefault((cell.split, cell.prompt), []).append(cell.case)
    return [Trial(split.task, system, prompt, own) for (split, prompt), own in cases.items()]

"""A task's rows in three parts: to learn from, to select on, and to report on."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from lmbase.data.records import commonest
from lmbase.errors import InputError
from lmbase.tasks.metrics import Case
from lmbase.tasks.task import Task, identity
from prompts.config import Settings

log = logging.getLogger(__name__)
_LEARN_SHARE = 1 / 4
# Short texts such as "Very disappointing." turn up in unrelated tasks.
CHANCE_OVERLAP = 0.1


@dataclass(frozen=True, eq=False)
class Split:
    task: Task
    learn: list[Case]  # The optimizer sees failures among these.
    select: list[Case]  # the same rows, in the paper's `exhaustive` selection
    test: list[Case]

    @property
    def train(self) -> list[Case]:
        return self.learn if self.learn is self.select else self.learn + self.select


def split_tasks(
    source: Sequence[Task], unseen: Sequence[Task], settings: Settings
) -> tuple[list[Split], list[Split]]:
    """No row that is reported on is searched on, in any task."""
    evaluation = settings.evaluation
    tunes_unseen = bool(evaluation.adaptation_rounds or evaluation.induced_prompts)
    inputs = {task: _inputs(task) for task in (*source, *unseen)}
    for task in source:
        for other in unseen:
            if (shared := len(inputs[task] & inputs[other])) > CHANCE_OVERLAP * len(inputs[other]):
                raise InputError(
                    f"The unseen task {other.name} shares {shared} of its {len(inputs[other])} inputs with the "
                    f"source task {task.name}, so it is not unseen. Give it other rows, or move it to `source`."
                )
    parts = {task: task.train_and_test(settings.seed, evaluation.rows) for task in (*source, *unseen)}
    reported = {identity(case) for _, test in parts.values() for case in test}

    def split(task: Task, is_searched: bool) -> Split:
        train, test = parts[task]
        return Split(
            task, *(_learn_and_select(task, train, reported, settings) if is_searched else ([], [])), test
        )

    return [split(task, bool(settings.search.rounds)) for task in source], [
        split(task, tunes_unseen) for task in unseen
    ]


def show(split: Split) -> None:
    task = split.task
    uses = {"to learn from": split.learn, "to select on": split.select, "to test on": split.test}
    dropped = [f"\n  {part.source}:{commonest(part.dropped)}" for part in task.parts.values() if part.dropped]
    log.log(
        logging.WARNING if dropped else logging.INFO,
        f"Task {task.name} ({task.describe()}). Rows: "
        + ", ".join(f"{len(cases)} {use}" for use, cases in uses.items() if cases)
        + "".join(dropped),
    )


def _inputs(task: Task) -> set[tuple[str, ...]]:
    return {identity(case) for part in task.parts.values() for case in part.cases}


def _learn_and_select(
    task: Task, train: list[Case], reported: set[tuple[str, ...]], settings: Settings
) -> tuple[list[Case], list[Case]]:
    usable = [case for case in train if identity(case) not in reported]
    if len(usable) < 2:
        raise InputError(
            f"Task {task.name} has {len(usable)} training rows that are not also test rows, and needs at least 2. "
            "Give it a `train` file of other rows."
        )
    if len(usable) < len(train):
        log.warning(
            f"Task {task.name}: {len(train) - len(usable)} training rows are left out, as they are test rows too"
        )
    usable = usable[: settings.search.rows]
    if settings.search.selection == "exhaustive":
        return usable, usable
    shown = max(round(len(usable) * _LEARN_SHARE), 1)
    return usable[:shown], usable[shown:]

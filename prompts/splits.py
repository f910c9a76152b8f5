"""Each task's rows, split into feedback, validation and test rows."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product

from lmbase.data.records import commonest
from lmbase.errors import InputError
from lmbase.tasks.metrics import Case
from lmbase.tasks.task import Task, identity
from prompts.config import PromptSettings

log = logging.getLogger(__name__)
_FEEDBACK_SHARE = 1 / 4
# The share of inputs that unrelated tasks may have in common. Short texts such as "Great." recur.
CHANCE_OVERLAP = 0.1


@dataclass(frozen=True, eq=False)
class Split:
    task: Task
    feedback: list[Case]  # The optimizer is shown failures from these rows.
    validation: list[Case]  # Candidates are chosen on these. With `selection: exhaustive`, they are `feedback`.
    test: list[Case]  # These only give the reported scores.

    @property
    def train(self) -> list[Case]:
        return self.feedback if self.feedback is self.validation else self.feedback + self.validation

    @property
    def possible_examples(self) -> list[Case]:
        """Never a validation row, which would then be answered with its own target in the prompt."""
        return [case for case in (*self.task.examples, *self.feedback) if case.targets]


Prompts = Mapping[Split, Sequence[str]]  # each task's user prompts


def split_tasks(
    source: Sequence[Task], unseen: Sequence[Task], settings: PromptSettings
) -> tuple[list[Split], list[Split]]:
    """The splits of the source tasks and of the unseen ones. No task is searched on any task's test row."""
    evaluation, tasks = settings.evaluation, (*source, *unseen)
    inputs = {task: {identity(case) for part in task.parts.values() for case in part.cases} for task in tasks}
    for task, other in product(source, unseen):
        if (shared := len(inputs[task] & inputs[other])) > CHANCE_OVERLAP * len(inputs[other]):
            raise InputError(
                f"The unseen task {other.name} shares {shared} of its {len(inputs[other])} inputs with the "
                f"source task {task.name}, so it is not unseen. Give it other rows, or move it to `source`."
            )
    parts = {task: task.train_and_test(settings.seed, evaluation.rows) for task in tasks}
    test_inputs = {identity(case) for _, test in parts.values() for case in test}

    def split(task: Task, rounds: int) -> Split:
        train, test = parts[task]
        return Split(task, *(_split_train(task, train, test_inputs, settings) if rounds else ([], [])), test)

    source_splits = [split(task, settings.search.rounds) for task in source]
    unseen_splits = [split(task, evaluation.adaptation_rounds or evaluation.induced_prompts) for task in unseen]
    for one in unseen_splits:
        if evaluation.induced_prompts and not any(case.targets for case in one.feedback):
            raise one.task.error("it has no targets to induce a prompt from. Remove `evaluation.induced_prompts`.")
    for one in source_splits:
        if (usable := len(one.possible_examples)) < settings.search.examples:
            raise one.task.error(
                f"`search.examples` is {settings.search.examples}, but only {usable} rows with a target are there "
                "to choose from: a quarter of the training rows, and its own `examples`. Lower it, or add rows."
            )
    return source_splits, unseen_splits


def log_split(split: Split) -> None:
    task = split.task
    uses = {"feedback": split.feedback, "validation": split.validation, "testing": split.test}
    counts = ", ".join(f"{len(cases)} for {use}" for use, cases in uses.items() if cases)
    dropped = "".join(
        f"\n  {part.source}:{commonest(part.dropped)}" for part in task.parts.values() if part.dropped
    )
    log.log(
        logging.WARNING if dropped else logging.INFO,
        f"Task {task.name} ({task.describe()}). Rows: {counts}{dropped}",
    )


def _split_train(
    task: Task, train: list[Case], test_inputs: set[tuple[str, ...]], settings: PromptSettings
) -> tuple[list[Case], list[Case]]:
    usable = [case for case in train if identity(case) not in test_inputs]
    if len(usable) < 2:
        raise task.error(
            f"it has {len(usable)} training rows that are not also test rows, and needs at least 2. "
            "Give it a `train` file with other rows."
        )
    if left_out := len(train) - len(usable):
        log.warning(f"Task {task.name}: {left_out} training rows are left out, because they are also test rows.")
    usable = usable[: settings.search.rows]
    if settings.search.is_exhaustive:
        return usable, usable
    shown = max(round(len(usable) * _FEEDBACK_SHARE), 1)
    return usable[:shown], usable[shown:]

"""Prompts on the test rows: the source tasks, and the paper's two evaluations on unseen ones."""

import random
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import Any

from lmbase.data.records import place_of
from lmbase.errors import InputError
from lmbase.tasks.grading import Grader, Trial
from lmbase.tasks.outcomes import outcomes_of
from prompts import evidence
from prompts.config import AFTER, ALLOWANCE, BEFORE
from prompts.lineage import Lineage
from prompts.proposing import Proposer
from prompts.search import Search
from prompts.splits import Split
from prompts.writers import Brief

_INDUCED_FROM = 10  # rows

Prompts = Mapping[Split, Sequence[str]]
# For each column of a table, its system prompt and each task's user prompts.
Columns = Mapping[str, tuple[str, Prompts]]


class Evaluation:
    def __init__(self, grader: Grader) -> None:
        self._grader = grader
        self.answers: list[dict[str, Any]] = []
        self.outcomes: list[dict[str, Any]] = []

    def table(self, name: str, columns: Columns) -> dict[str, Any]:
        tasks: dict[str, tuple[Any, dict[str, evidence.Graded]]] = {}
        for column, (system, prompts) in columns.items():
            trials = [Trial(split.task, system, text, split.test) for split in prompts for text in prompts[split]]
            for trial, grades in zip(trials, self._grader.grade(trials, f"Testing {name}: {column}"), strict=True):
                task = trial.task
                _, graded = tasks.setdefault(task.name, (task.metric, {}))
                graded[column] = [*graded.get(column, ()), grades]
                self.answers += [
                    {"table": name, "column": column, "task": task.name, **place_of(grade.case)}
                    | {"messages": trial.messages(grade.case), "reply": grade.reply.text, "answer": grade.answer}
                    | {"targets": list(grade.case.targets), "score": grade.score}
                    for grade in grades
                ]
        figures = evidence.table(tasks)
        for split in columns[BEFORE][1]:
            figures["tasks"][split.task.name]["metric"] = split.task.metric_name
            graded = tasks[split.task.name][1]
            sides = (
                {"model": graded[AFTER], "reference": graded[BEFORE]}
                if AFTER in graded
                else {"model": graded[BEFORE]}
            )
            self.outcomes += outcomes_of(split.task, sides) if name != "adaptation" else []
        return figures

    def adaptation(
        self, systems: Mapping[str, str], given: Prompts, rounds: int, start: Callable[[str, str, Prompts], Search]
    ) -> tuple[dict[str, Any], dict[str, str]]:
        """Tunes the user prompts under each frozen system prompt. Returns the figures, and the last one's prompts.

        The test score after each round is only recorded: the selection rows choose the prompts.
        """
        curves: dict[str, list[dict[str, float]]] = {}
        searches: dict[str, Search] = {}
        for column, system in systems.items():
            if system not in searches:
                search = searches[system] = start(f"adaptation {column}", system, given)
                steps = [(search.calls, best_of(search))]
                for _ in range(rounds):
                    search.adapt()
                    steps.append((search.calls, best_of(search)))
                curves[system] = [{"calls": calls, "score": self._score(system, best)} for calls, best in steps]
        columns = {column: (system, best_of(searches[system])) for column, system in systems.items()}
        if len(searches) == 1:  # With one system prompt, what can be compared is the user prompts.
            columns, systems = {BEFORE: (system, given), AFTER: columns[BEFORE]}, {AFTER: system}
        figures = self.table("adaptation", columns) | {"curves": {c: curves[s] for c, s in systems.items()}}
        return figures, searches[system].user_prompts

    def _score(self, system: str, best: Prompts) -> float:
        trials = [Trial(split.task, system, text, split.test) for split, [text] in best.items()]
        return fmean(self._grader.scores(trials, "Testing adaptation"))


def best_of(search: Search) -> Prompts:
    return {split: [beam[0].text] for split, beam in search.beams.items()}


def check_inducible(splits: Sequence[Split]) -> None:
    for split in splits:
        if not any(case.targets for case in split.learn):
            raise InputError(
                f"Task {split.task.name} has no targets to induce a prompt from. Remove `induced_prompts`."
            )


def with_induced(splits: Sequence[Split], count: int, seed: int, proposer: Proposer, lineage: Lineage) -> Prompts:
    """Each task's given prompts, and those that the optimizer writes on seeing some inputs with their targets."""
    homes, briefs = [], []
    for split in splits:
        task, solved = split.task, [case for case in split.learn if case.targets]
        first, *_ = [lineage.start(text, task.name, "induction") for text in task.prompts]
        for number in range(count):
            examples = random.Random(f"{seed} {task.name} {number}").sample(
                solved, min(_INDUCED_FROM, len(solved))
            )
            briefs.append(Brief(first, task, "", len(first.text) + ALLOWANCE, examples=examples))
            homes.append(split)
    written = list(zip(homes, proposer.propose(briefs, 1, "Inducing user prompts"), strict=True))
    return {
        split: split.task.prompts + [new.text for home, new in written if new and home is split]
        for split in splits
    }

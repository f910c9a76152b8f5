"""Scoring prompts on the test rows, including the MetaSPO paper's two evaluations on unseen tasks.

The first averages over a task's given user prompts and some that the optimizer induces from examples. The second,
test-time adaptation, tunes the user prompts under a frozen system prompt. It always uses MetaSPO's inner loop,
so that the system prompts of all search strategies are tested in the same way.
"""

import random
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

from lmbase.chat.notes import FailedRow
from lmbase.data.records import place_of
from lmbase.tasks.grading import Grader, Trial
from lmbase.tasks.metrics import Case, Grade
from lmbase.tasks.results import Graded, failed_rows, row_results
from lmbase.tasks.task import Task
from prompts import scores
from prompts.config import AFTER, BEFORE, MAX_GROWTH
from prompts.racing import paired_scores
from prompts.splits import Prompts, Split
from prompts.strategies.base import SearchContext
from prompts.strategies.metaspo import MetaSPOSearch
from prompts.writers.base import ProposalRequest

if TYPE_CHECKING:
    from lmbase.chat.local import LocalModel

_INDUCTION_EXAMPLES = 10


class PromptEvaluator:
    """It collects the lines of `answers.jsonl` and `rows.jsonl` as it makes the tables."""

    def __init__(self, context: SearchContext, graders: Mapping[str, Grader]) -> None:
        """`graders` has one for each model by its name, beginning with the base model's."""
        self._context, self._grader, self._graders = context, context.grader, graders
        self.examples: Mapping[Split, tuple[Case, ...]] = {}  # selected by the search, for the `after` column
        self.answers: list[dict[str, Any]] = []
        self.row_results: list[dict[str, Any]] = []

    def table(self, name: str, columns: Mapping[str, tuple[str, Prompts]]) -> dict[str, Any]:
        """Scores each column, which is a system prompt with each task's user prompts."""
        # User prompts are adapted to the base model, so the others are not tested with them.
        models = list(self._graders)[: 1 if name == "adaptation" else None]
        graded = {model: self._graded(name, columns, model, is_alone=len(models) == 1) for model in models}
        failed = {
            task: failed_rows(task, [side for own in graded.values() for side in own[task].values()], "testing")
            for task in graded[models[0]]
        }
        if name != "adaptation":  # Its rows are those of `unseen`, and `rows.jsonl` has each row once.
            sides = {"model": AFTER, "reference": BEFORE} if AFTER in columns else {"model": BEFORE}
            for task, own in graded[models[0]].items():
                compared = {side: own[column] for side, column in sides.items()}
                self.row_results += row_results(task, compared, failed[task])
        kept = {model: {task: _without(failed[task], own[task]) for task in own} for model, own in graded.items()}
        return scores.table(kept[models[0]]) if len(models) == 1 else scores.table_of_models(kept)

    def _graded(
        self, name: str, columns: Mapping[str, tuple[str, Prompts]], model: str, *, is_alone: bool
    ) -> dict[Task, dict[str, list[list[Grade]]]]:
        grader, tasks = self._graders[model], dict[Task, dict[str, list[list[Grade]]]]()
        place = {"table": name} | ({} if grader is self._grader else {"model": model})
        for column, (system, prompts) in columns.items():
            trials = _test_trials(system, prompts, self.examples if column == AFTER else {})
            stage = f"Testing {name}: {column}" + ("" if is_alone else f", {model}")
            for trial, grades in zip(trials, grader.grade(trials, stage), strict=True):
                tasks.setdefault(trial.task, {}).setdefault(column, []).append(grades)
                self.answers += [place | {"column": column} | _answer(trial, grade) for grade in grades]
        if not is_alone and grader.base.model.is_local:  # The next model needs the memory.
            cast("LocalModel", grader.base.model).unload()
        return tasks

    def with_induced_prompts(self, splits: Sequence[Split]) -> Prompts:
        """Each task's given user prompts, plus any that the optimizer writes from inputs and their targets."""
        settings, _, proposer, lineage, _ = self._context
        prompts = {split: list(split.task.prompts) for split in splits}
        if not settings.evaluation.induced_prompts:
            return prompts
        requests, owners = [], []
        for split in splits:
            task, labelled = split.task, [case for case in split.feedback if case.targets]
            first, *_ = [lineage.start(text, task.name, "induction") for text in task.prompts]
            for number in range(settings.evaluation.induced_prompts):
                sampler = random.Random(f"{settings.seed} {task.name} {number}")
                examples = sampler.sample(labelled, min(_INDUCTION_EXAMPLES, len(labelled)))
                requests.append(ProposalRequest(first, task, "", len(first.text) + MAX_GROWTH, examples=examples))
                owners.append(split)
        for split, induced in zip(
            owners, proposer.propose(requests, splits, 1, "Inducing user prompts"), strict=True
        ):
            if induced:
                prompts[split].append(induced.text)
        return prompts

    def adaptation(self, systems: Mapping[str, str], given: Prompts) -> tuple[dict[str, Any], Prompts]:
        """Tunes the user prompts under each system prompt. Returns the table, and the last one's prompts.

        The test score after each round is only recorded. The prompts are chosen on the validation rows.
        """
        history: dict[str, list[tuple[int, Prompts]]] = {}
        tuned: dict[str, Prompts] = {}
        for column, system in systems.items():
            if system not in tuned:
                search = MetaSPOSearch(self._context, f"adaptation {column}", system, given)
                steps = [(search.calls, search.best_user_prompts)]
                for _ in range(self._context.settings.evaluation.adaptation_rounds):
                    search.adapt()
                    steps.append((search.calls, search.best_user_prompts))
                history[system] = steps
                for _, best in steps:
                    self._grader.grade(_test_trials(system, best), "Testing adaptation")
                tuned[system] = search.best_user_prompts
        curves = self._curves(history)
        columns = {column: (system, tuned[system]) for column, system in systems.items()}
        if len(tuned) == 1:  # With only one system prompt, compare the tuned user prompts with the given ones.
            columns, systems = {BEFORE: (system, given), AFTER: columns[BEFORE]}, {AFTER: system}
        table = self.table("adaptation", columns)
        return table | {"curves": {column: curves[text] for column, text in systems.items()}}, tuned[system]

    def _curves(self, history: Mapping[str, Sequence[tuple[int, Prompts]]]) -> dict[str, list[dict[str, float]]]:
        """From each system prompt's calls and best user prompts after each round, all scored on the same rows."""
        points = [(system, calls, best) for system, steps in history.items() for calls, best in steps]
        trials = [_test_trials(system, best) for system, _, best in points]
        curves: dict[str, list[dict[str, float]]] = {system: [] for system in history}
        found = paired_scores(self._grader, trials, "Testing adaptation")
        for (system, calls, _), score in zip(points, found, strict=True):
            curves[system] += [] if score is None else [{"calls": calls, "score": score}]
        return curves


def _answer(trial: Trial, grade: Grade) -> dict[str, Any]:
    reply = grade.reply
    return (
        {"task": trial.task.name, **place_of(grade.case), "messages": trial.messages(grade.case)}
        | {"reply": reply.text, "answer": grade.answer, "targets": list(grade.case.targets)}
        | {"score": None if reply.failure else grade.score}
        | ({"feedback": grade.feedback} if grade.feedback else {})
        | {key: value for key in ("failure", "refused", "reasoning") if (value := getattr(reply, key))}
    )


def _without(failed: Mapping[int, FailedRow], columns: Mapping[str, Graded]) -> dict[str, Graded]:
    return {
        column: [[grade for row, grade in enumerate(grades) if row not in failed] for grades in graded]
        for column, graded in columns.items()
    }


def _test_trials(system: str, prompts: Prompts, examples: Mapping[Split, tuple[Case, ...]] = {}) -> list[Trial]:
    return [
        Trial(split.task, system, text, split.test, examples.get(split))
        for split in prompts
        for text in prompts[split]
    ]

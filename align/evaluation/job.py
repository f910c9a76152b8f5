"""An `evaluate` recipe, from its rows and tasks to figures in a run folder."""

import logging
import time
from collections.abc import Iterator
from typing import Any

from align.evaluation.judges import ChatJudge, open_judge
from align.evaluation.measuring import Measuring
from align.evaluation.parties import players
from align.evaluation.rows import Rows
from align.evaluation.subject import Subject
from lmbase import figures
from lmbase.chat.calls import open_replies
from lmbase.chat.config import as_section
from lmbase.data import survey
from lmbase.data.records import commonest
from lmbase.errors import InputError
from lmbase.progress import Progress
from lmbase.runs import OUTCOMES, REPLIES, RunWriter
from lmbase.tasks.outcomes import basis_of, outcomes_of
from lmbase.tasks.survey import requests_of, survey_of

log = logging.getLogger(__name__)


class EvaluationJob:
    """Making one renders the rows and finds the models. It loads no weights, calls nothing and writes nothing."""

    def __init__(self, subject: Subject) -> None:
        self._subject, recipe = subject, subject.recipe
        self.players = players(subject)
        self._judge: Any = open_judge(recipe.judge, subject.judge) if recipe.judge and subject.judge else None
        self.rows = Rows(subject, list(self.players.values())) if subject.table or subject.has_own_rows else None
        self._measuring = self.rows and Measuring(self.rows, recipe.samples, recipe.seed)
        self.tests = {task: task.train_and_test(subject.seed, subject.task_rows)[1] for task in subject.tasks}
        self._against = (recipe.judge and recipe.judge.against) or (
            "reference" if "reference" in self.players else "data"
        )
        self._check_needs()
        models: list[Any] = [player.model for player in self.players.values()] + [self._judge] * bool(self._judge)
        self.weights = " ".join(model.fingerprint for model in models)
        self.data = ({"eval": self.rows.as_json()} if self.rows else {}) | {
            f"{task.name}.{name}": part.as_json() for task in subject.tasks for name, part in task.parts.items()
        }

    @property
    def recipe(self) -> dict[str, Any]:
        """With what it took from a run, and the hub commits that were read."""
        recipe = self._subject.recipe
        taken = {"data": self._subject.data, "system_prompt": self.players["model"].system}
        resolved = recipe.model_copy(update=taken).model_dump(exclude_none=True)
        opened = {role: player.model for role, player in self.players.items()} | {"judge": self._judge}
        for key, given in (
            ("model", recipe.model),
            ("reference", recipe.reference),
            ("judge", recipe.judge and recipe.judge.model),
        ):
            if given:
                revision = None if key == "model" and self._subject.run else opened[key].revision
                section = as_section(given).model_copy(update={"revision": revision}).model_dump(exclude_none=True)
                resolved[key] = resolved[key] | {"model": section} if key == "judge" else section
        return resolved

    def _check_needs(self) -> None:
        measuring, is_local = self._measuring, self.players["model"].model.is_local
        if not self.tests and measuring and not measuring.asked and not (is_local and measuring.scored):
            raise InputError("Nothing would be measured: these rows can only be answered. Raise `samples.count`.")
        for task in self.tests:
            if task.by_likelihood and not all(player.local for player in self.players.values()):
                raise InputError(f"Task {task.name}: `scoring: likelihood` needs a local model. Remove it.")
            if task.rubric and not isinstance(self._judge, ChatJudge):
                raise InputError(f"Task {task.name} has a `rubric`, which a reward model cannot read.")
        if not (self._judge and self.rows and measuring):
            return
        if self._against == "reference" and "reference" not in self.players:
            raise InputError("`judge.against` is the reference, and there is none. Name one as `reference`.")
        if self._against == "data" and not all(self.rows.items[n].has_answer for n in measuring.asked):
            raise InputError("The judge needs another answer, and the rows have none. Name a `reference`.")

    @property
    def calls(self) -> dict[str, int]:
        """The most that each model gets, if every verdict can be read."""
        asked = len(self._measuring.asked) if self._measuring else 0
        trials = self.players["model"].trials(self.tests)
        calls = dict.fromkeys(self.players, asked + sum(len(trial.cases) for trial in trials))
        calls["model"] += asked * self._subject.recipe.samples.draws
        graded = len(self.players) * sum(len(trial.cases) for trial in trials if trial.task.rubric)
        return calls | ({"judge": 2 * asked + graded} if self._judge else {})

    def inspect(self, shown: int) -> dict[str, Any]:
        findings = {task.name: survey_of([], cases) for task, cases in self.tests.items()}
        model, masks = (
            self.players["model"],
            [mask for trial in self.players["model"].trials(self.tests) for mask in requests_of(trial, shown)],
        )
        if self.rows:
            findings = {"eval": self.rows.survey()} | findings
        if self.rows and model.local:
            answered = [
                row for row, item in zip(self.rows.ledger.rows, self.rows.items, strict=True) if item.has_answer
            ]
            masks += survey.masks(answered[:shown], model.local.template.tokenizer, pairs=self.rows.pairs)
        memory = [player.model.memory() for player in self.players.values()]
        return {
            "findings": findings,
            "masks": masks,
            "estimates": {"calls": self.calls, "memory_bytes": max(memory)},
        }

    def check(self) -> None:
        for player in self.players.values():
            player.model.check([request for trial in player.trials(self.tests) for request in trial.requests()])
        if isinstance(self._judge, ChatJudge):
            self._judge.model.check([])
        for url, key in {(player.config.base_url, player.config.api_key_env) for player in self.players.values()}:
            if url:
                log.info(f"Asking {url}" + (f", with the key in {key}" if key else ""))
        if self.rows:
            self.rows.ledger.show()
        for task, cases in self.tests.items():
            dropped = "".join(commonest(part.dropped) for part in task.parts.values())
            log.log(
                logging.WARNING if dropped else logging.INFO,
                f"Task {task.name} ({task.describe()}): {len(cases)} rows to test on{dropped}",
            )
        if self.rows and not all(player.local for player in self.players.values()):
            log.info("A served model gives no log-probabilities, so figures that need them are left out")

    def run(self, folder: RunWriter, progress: Progress) -> dict[str, Any]:
        """One model is in memory at a time. Replies and scores are cached, and that is how it resumes."""
        started, measuring, model = time.monotonic(), self._measuring, self.players["model"]
        folder.log("started")
        grades = {}
        with open_replies(folder.path / REPLIES) as database:
            grader = self._judge.caller(database) if isinstance(self._judge, ChatJudge) else None
            for role, player in self.players.items():
                if measuring and player is not model:
                    measuring.prepare_kl(model, player, progress)
                if model.local and model.model is not player.model:
                    model.local.unload()
                if measuring:
                    measuring.score(role, player, progress)
                    measuring.answer(role, player, database, progress)
                    if player is model:
                        measuring.draw(model, database, progress)
                    else:
                        measuring.diverge(player, progress)
                grades[role] = player.grade(self.tests, grader, database, progress, f"Tasks, {role}")
            if player.local:
                player.local.unload()
            if measuring and self._judge:
                measuring.judge(self._judge, self._against, database, progress)
        rows = measuring.outcomes if measuring else []
        tasks = {task: outcomes_of(task, {role: grades[role][task] for role in grades}) for task in self.tests}
        folder.write_lines(OUTCOMES, [*rows, *(outcome for own in tasks.values() for outcome in own)])
        folder.record(
            paths={role: player.model.describe() for role, player in self.players.items()}, **dict(self._context())
        )
        metrics = _figures(rows) if rows else {}
        if tasks:
            metrics["tasks"] = {
                task.name: {"metric": task.metric_name} | _figures(own) for task, own in tasks.items()
            }
        if both := [row for row in rows if "answer" in row.get("reference", {})]:
            metrics["same_answers"] = sum(row["model"]["answer"] == row["reference"]["answer"] for row in both)
        if self.rows and self.rows.trained_on:
            metrics["trained_on"] = self.rows.trained_on
        if self._judge and rows:
            metrics["judged_against"] = self._against
        return metrics | {"seconds": round(time.monotonic() - started, 3)}

    def _context(self) -> Iterator[tuple[str, Any]]:
        """What `compare` needs to know."""
        reference = self.players["reference"].identity if "reference" in self.players else None
        opponent = reference if self._against == "reference" else "data"
        judge = self._judge and f"{self._judge.identity} against {opponent}"
        yield "basis", {"reference": reference, "judge": judge, "tasks": basis_of(list(self.tests))}
        if run := self._subject.run:
            yield "evaluated", run.record["recipe"]


def _figures(outcomes: list[dict[str, Any]]) -> dict[str, Any]:
    found = {"eval": {"rows": len(outcomes)} | figures.summary(outcomes, "model")}
    if reference := figures.summary(outcomes, "reference"):
        found |= {"reference": reference, "difference": figures.differences(outcomes)}
    return found

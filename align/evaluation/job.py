"""The `evaluate` task: its checks, its passes in order, and the metrics that come out of them."""

import logging
import sqlite3
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from align.evaluation.config import RUBRIC, EvaluateRecipe
from align.evaluation.judges import ChatJudge, Judge, Results
from align.evaluation.models import open_models
from align.evaluation.passes import RowEvaluator
from align.evaluation.resolved import ResolvedEvaluation
from align.evaluation.rows import EvalRows
from lmbase import cards
from lmbase.chat.budget import Budget
from lmbase.chat.calls import open_replies
from lmbase.chat.config import ChatModelConfig, as_section
from lmbase.chat.credentials import without_secrets
from lmbase.chat.notes import ReplyNotes
from lmbase.chat.requests import ChatModel
from lmbase.data.messages import Text, prompt_key_of
from lmbase.data.records import commonest, place_of
from lmbase.data.rows import LABELLED, PREFERENCES, RANKINGS
from lmbase.errors import InputError
from lmbase.jobs import Job
from lmbase.metrics import intervals
from lmbase.metrics.table import METRICS
from lmbase.metrics.thresholds import Measurable
from lmbase.models.hub import is_classifier, locate_model
from lmbase.pinning import pinned_data
from lmbase.progress import Progress
from lmbase.rewards.functions import code_notes, code_record
from lmbase.runs import REPLIES, ROW_RESULTS, RunWriter
from lmbase.tasks import slots
from lmbase.tasks.grading import check_scoring
from lmbase.tasks.metrics import Case
from lmbase.tasks.results import GRADING_REVISION, Graded, failed_rows, row_results, scoring_digest
from lmbase.tasks.stats import data_reports, preview_requests, task_statistics
from lmbase.tasks.task import Task

log = logging.getLogger(__name__)


def prepare(recipe: EvaluateRecipe, earlier: Mapping[str, Any]) -> Job:
    recipe = recipe.model_copy(update={"data": pinned_data(recipe.data, earlier)})
    return EvaluationJob(ResolvedEvaluation(recipe, earlier))


class EvaluationJob(Job):
    """Creating one finds the models and renders the rows, but loads no weights and sends no requests."""

    def __init__(self, resolved: ResolvedEvaluation) -> None:
        self.resolved, recipe = resolved, resolved.recipe
        self.models = open_models(resolved)
        self.judge = _open_judge(resolved.judge, recipe.judge.rubric) if recipe.judge and resolved.judge else None
        self.rows = EvalRows(resolved, list(self.models.values())) if resolved.has_rows else None
        self._reply_notes = ReplyNotes()
        self.tests = {task: task.train_and_test(resolved.seed, resolved.task_rows)[1] for task in resolved.tasks}
        against = recipe.judge.against if recipe.judge else None
        self.against = against or ("reference" if "reference" in self.models else "data")
        needs_expected = bool(self.judge) and self.against == "data"
        self.evaluator = self.rows and RowEvaluator(
            self.rows, recipe.samples, recipe.seed, self._reply_notes, needs_expected=needs_expected
        )
        self._check()
        self.measurable = list(self._measurable())
        opened: dict[str, ChatModel | Judge] = {role: model.backend for role, model in self.models.items()}
        opened |= {"judge": self.judge} if self.judge else {}
        self.stored_recipe = self._stored_recipe(opened)
        self.model_fingerprint = " ".join(model.fingerprint for model in opened.values())
        self.data_record = {"eval": self.rows.as_json()} if self.rows else {}
        self.data_record |= data_reports(resolved.tasks, Path(recipe.output))
        reward, functions = resolved.reward, [task.function for task in resolved.tasks if task.function]
        self._code_notes = list(dict.fromkeys([*(reward.notes if reward else ()), *code_notes(functions)]))
        functions += reward.functions if reward else ()
        self.extra_record = (reward.record if reward else {}) | code_record(functions)
        chatting = {role: (model.backend, model.config) for role, model in self.models.items()}
        if isinstance(self.judge, ChatJudge) and resolved.judge:
            chatting["judge.model"] = self.judge.model, resolved.judge
        chatting |= reward.judges if reward else {}
        self.budget = Budget(recipe.budget, chatting)

    def _stored_recipe(self, opened: Mapping[str, ChatModel | Judge]) -> dict[str, Any]:
        """With the settings that it inherited from a run, and the Hub commits that were read."""
        recipe = self.resolved.recipe
        days = (model.local.template.day for model in self.models.values() if model.local)
        data = self.resolved.data.model_copy(update={"template_date": next(filter(None, days), None)})
        inherited = {"data": data, "system_prompt": self.models["model"].system}
        stored = recipe.model_copy(update=inherited).model_dump(exclude_none=True)
        judge = recipe.judge and recipe.judge.model
        for key, given in (("model", recipe.model), ("reference", recipe.reference), ("judge", judge)):
            if given:
                revision = None if key == "model" and self.resolved.run else opened[key].revision
                section = as_section(given).model_copy(update={"revision": revision}).model_dump(exclude_none=True)
                stored[key] = stored[key] | {"model": section} if key == "judge" else section
        stored |= {"reward": self.resolved.reward.stored} if self.resolved.reward else {}
        return dict(without_secrets(stored))

    def _check(self) -> None:
        evaluator = self.evaluator
        if evaluator and not (self.tests or evaluator.asked or (self.models["model"].local and evaluator.scored)):
            raise InputError(
                "Nothing would be measured: no loss can be computed on these rows, and none of their prompts "
                "would be answered. Raise `samples.count`."
            )
        if evaluator and (reward := self.resolved.reward):
            if not evaluator.asked:
                raise InputError(
                    "`reward` has no answer to score, because the rows have no prompts. Name their field, as in "
                    "`data.columns: {prompt: text}`, or set `data.prompt_template`."
                )
            reward.check(map(evaluator.rollout, range(len(evaluator.results))))
        check_scoring(self.tests, is_local=all(model.local for model in self.models.values()))
        for task in self.tests:
            if task.is_judged and not isinstance(self.judge, ChatJudge):
                raise InputError(
                    f"Task {task.name} has a `rubric`, which a reward model cannot read. Use a chat model."
                )
        if not (self.judge and self.rows and evaluator):
            return
        if self.against == "reference" and "reference" not in self.models:
            raise InputError("`judge.against` is the reference, and there is none. Name one as `reference`.")
        has_expected = all(self.rows.items[number].has_answer for number in evaluator.asked)
        if self.against == "data" and (not has_expected or (evaluator.unasked and not evaluator.asked)):
            fix = "Remove `judge.against`" if "reference" in self.models else "Name a `reference`"
            raise InputError(f"The judge needs another answer to compare with, and the rows have none. {fix}.")

    def _measurable(self) -> Iterator[Measurable]:
        """A few of these can still be missing in the end, such as an AUC if the rows have too few labels."""
        reference = self.models.get("reference")
        yield from (
            Measurable(name, t.name, bool(reference)) for t in self.tests for name in ("score", "unparsed")
        )
        if not (self.rows and self.evaluator):
            return
        is_local, is_asked = bool(self.models["model"].local), bool(self.evaluator.asked)
        is_scored, has_logps = is_local and bool(self.evaluator.scored), bool(reference and reference.local)
        is_sampled, is_judged = is_asked and self.resolved.recipe.samples.draws > 0, is_asked and bool(self.judge)
        is_labelled = is_scored and self.rows.kind == LABELLED
        is_ranked = is_labelled or (is_scored and self.rows.kind in (PREFERENCES, RANKINGS))
        # The metrics, whether the model has them, and whether the reference has them too.
        groups = {
            "loss": (is_scored, has_logps),
            "likelihood_accuracy shorter_likelihood_accuracy": (is_ranked, has_logps),
            "likelihood_auc": (is_labelled, has_logps),
            "accuracy shorter_accuracy log_ratio_margin": (is_ranked and has_logps, False),
            "reward_auc good_log_ratio bad_log_ratio": (is_labelled and has_logps, False),
            "kl": (is_scored and has_logps, False),
            "answer_length stop_rate": (is_asked, bool(reference)),
            "reward": (bool(self.resolved.reward), bool(reference)),
            "self_bleu distinct_1": (is_sampled, False),
            "entropy": (is_sampled and is_local, False),
            "drawn_kl": (is_sampled and is_local and has_logps, False),
            "win_rate controlled_win_rate": (is_judged, False),
            "judge_consistency": (is_judged and isinstance(self.judge, ChatJudge), False),
        }
        for names, (is_measured, is_paired) in groups.items():
            for name in names.split() if is_measured else ():
                yield Measurable(name, None, is_paired or METRICS[name].is_relative)

    def inspect(self, shown: int) -> dict[str, Any]:
        model = self.models["model"]
        findings = {
            t.name: task_statistics([], rows) | {"overlap": self._seen(t)} for t, rows in self.tests.items()
        }
        masks = [mask for trial in model.trials(self.tests) for mask in preview_requests(trial, shown)]
        if self.rows:
            findings, masks = {"eval": self.rows.statistics()} | findings, self.rows.masks(model, shown) + masks
        here, on_gpu = (max(m.backend.memory(on_gpu=on) for m in self.models.values()) for on in (False, True))
        estimates = {"calls": self._most_calls(), "memory_bytes": here, "gpus": cards.for_answering(on_gpu)}
        notes = {"model": {"notes": self._code_notes}} if self._code_notes else {}
        return {"findings": findings, "masks": masks, "estimates": estimates} | notes

    def _most_calls(self) -> dict[str, int]:
        """For each model, if the judge never has to be asked again."""
        asked = len(self.evaluator.asked) if self.evaluator else 0
        trials = self.models["model"].trials(self.tests)
        calls = dict.fromkeys(self.models, asked + sum(len(trial.cases) for trial in trials))
        calls["model"] += asked * self.resolved.recipe.samples.draws
        graded = len(self.models) * sum(bool(case.rubric) for trial in trials for case in trial.cases)
        return calls | ({"judge": 2 * asked + graded} if self.judge else {})

    def _seen(self, task: Task) -> list[dict[str, Any]] | None:
        """The task's test rows whose prompt the model was trained on, or None if that is not known."""
        if (prompts := self.resolved.trained_prompts) is None:
            return None

        def is_seen(case: Case) -> bool:
            wordings = [*case.slots.values(), *(slots.fill(prompt, case.slots) for prompt in task.prompts)]
            return any(prompt_key_of(Text(wording, ("",))) in prompts for wording in wordings)

        return [place_of(case) for case in self.tests[task] if is_seen(case)]

    def begin(self) -> None:
        for note in self._code_notes:
            log.info(note)
        for model in self.models.values():
            model.backend.check([request for trial in model.trials(self.tests) for request in trial.requests()])
        if isinstance(self.judge, ChatJudge):
            self.judge.model.check([])
        for destination in {model.config.destination for model in self.models.values() if model.config.base_url}:
            log.info(f"Sending requests to {destination}")
        if self.rows:
            self.rows.data_report.show()
        for task, cases in self.tests.items():
            dropped = "".join(commonest(part.dropped) for part in task.parts.values())
            level = logging.WARNING if dropped else logging.INFO
            log.log(level, f"Task {task.name} ({task.describe()}): {len(cases)} rows to test on{dropped}")
        if self.evaluator and not self.evaluator.asked and self.resolved.recipe.samples.count:
            log.warning(
                "Plain text is scored, not answered. If its rows are prompts, set `data.columns: {prompt: text}`"
            )
        if self.evaluator and (unasked := self.evaluator.unasked):
            log.warning(f"{len(unasked):,} prompts are not answered: they have no good answer to judge against")
        if self.rows and not all(model.local for model in self.models.values()):
            log.info("A served model gives no log-probabilities, so the metrics that need them are left out")

    def run(self, folder: RunWriter, progress: Progress) -> dict[str, Any]:
        """It resumes by finding the replies and log-probabilities of an earlier attempt in their caches."""
        started = time.monotonic()
        folder.log("started")
        with open_replies(folder.path / REPLIES) as database:
            tasks = self._measure(database, progress)
        if self.evaluator and self.resolved.reward:
            self.evaluator.reward(self.resolved.reward, folder.path, progress)
        rows = self.evaluator.results if self.evaluator else []
        folder.write_lines(ROW_RESULTS, [*rows, *(result for own in tasks.values() for result in own)])
        folder.record(paths={role: m.backend.describe() for role, m in self.models.items()}, basis=self._basis())
        if self.resolved.run:
            folder.record(evaluated=without_secrets(self.resolved.run.record["recipe"]))
        metrics = _metrics(rows) if rows else {}
        if tasks:
            folder.record(grading=GRADING_REVISION)
            metrics["tasks"] = {t.name: {"metric": t.metric_name} | _metrics(own) for t, own in tasks.items()}
        notes = self._notes(rows)
        for warning in notes.get("warnings", ()):
            log.warning(warning)
        return metrics | notes | {"seconds": round(time.monotonic() - started, 3)}

    def _measure(self, database: sqlite3.Connection, progress: Progress) -> dict[Task, Results]:
        """Runs the model, then its reference, then the judge, and unloads each before the next."""
        evaluator, first, grades = self.evaluator, self.models["model"], {}
        grader = self.judge.caller(database) if isinstance(self.judge, ChatJudge) else None
        if evaluator and "reference" in self.models:
            evaluator.prepare_kl(first, self.models["reference"])
        for role, model in self.models.items():
            if first.local and first.backend is not model.backend:
                first.local.unload()
            if evaluator:
                evaluator.score(role, model, progress)
                evaluator.answer(role, model, database, progress)
                if model is first:
                    evaluator.sample(model, database, progress)
                else:
                    evaluator.measure_kl(model, progress)
            limit_key = f"{role if self.resolved.recipe.reference else 'model'}.max_tokens"
            grades[role] = model.grade(self.tests, grader, database, progress, role, self._reply_notes, limit_key)
        if model.local:
            model.local.unload()
        if evaluator and self.judge:
            evaluator.judge(self.judge, self.against, database, progress)
        return {
            task: self._task_results(task, {role: grades[role][task] for role in grades}) for task in self.tests
        }

    def _task_results(self, task: Task, sides: Mapping[str, Graded]) -> Results:
        failed = failed_rows(task, sides.values(), "testing")
        self._reply_notes.add_failed(list(failed.values()))
        return row_results(task, sides, failed)

    def _basis(self) -> dict[str, str | None]:
        """What the metrics depend on. `compare` gives a difference only where two runs agree on it."""
        reference = self.models["reference"].identity if "reference" in self.models else None
        opponent = reference if self.against == "reference" else "data"
        judge = f"{self.judge.identity} against {opponent}" if self.judge else None
        basis = {"reference": reference, "judge": judge, "tasks": scoring_digest(list(self.tests))}
        return basis | ({"reward": self.resolved.reward.identity} if self.resolved.reward else {})

    def _notes(self, rows: Results) -> dict[str, Any]:
        """What else a reader of the metrics should know."""
        seen = [{"task": task.name} | place for task in self.tests for place in self._seen(task) or ()]
        notes: dict[str, Any] = {"trained_on": ((self.rows and self.rows.trained_on) or []) + seen}
        if reference := self.models.get("reference"):
            notes["set_beside"] = {"model": reference.config.name, "system_prompt": reference.system}
        if answered := [row for row in rows if "answer" in row["model"]]:
            notes["empty_answers"] = sum(not row["model"]["answer"] for row in answered)
        if reference and answered:
            notes["same_answers"] = sum(row["model"]["answer"] == row["reference"]["answer"] for row in answered)
        for name in self.resolved.tasks_split_anew():
            self._reply_notes.warn(
                f"The usable rows of task {name} have changed since the search, so it may have seen some of these "
                "test rows. Give `tasks` with a `test` file that it has not seen."
            )
        notes |= self._reply_notes.as_json()
        return notes | ({"judged_against": self.against} if self.judge and rows else {})


def _open_judge(model: ChatModelConfig, rubric: str) -> Judge:
    """A local model with a classification head is taken for a reward model."""
    if not model.base_url:
        source = locate_model(model.name, model.revision, trust_remote_code=model.trust_remote_code)
        if is_classifier(source):
            if rubric != RUBRIC:
                raise InputError(
                    f"`judge.rubric` has no effect, because {model.name} is a reward model. Remove it."
                )
            from align.evaluation.reward import RewardJudge

            return RewardJudge(source)
    return ChatJudge(model, rubric)


def _metrics(results: Results) -> dict[str, Any]:
    measured = sum(bool(result["model"]) or "failure" not in result for result in results)
    found = {"eval": {"rows": measured} | intervals.summary(results, "model")}
    if reference := intervals.summary(results, "reference"):
        found |= {"reference": reference, "difference": intervals.differences(results)}
    return found

"""A whole study: the checks, the plan, the search and its evaluations."""

import logging
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from lmbase.chat.calls import Caller, open_replies
from lmbase.errors import InputError
from lmbase.progress import Progress
from lmbase.tasks.grading import Grader, Trial, check_scoring
from lmbase.tasks.metrics import Case
from lmbase.tasks.survey import requests_of, survey_of
from lmbase.tasks.task import Task
from prompts import evaluation, evidence, plan, splits
from prompts.cast import Cast
from prompts.config import AFTER, BEFORE, Settings
from prompts.lineage import Lineage
from prompts.proposing import Proposer
from prompts.search import Search
from prompts.writers import FullWriter, GuidedWriter

log = logging.getLogger(__name__)
_SUBJECTS = {
    "source": "on the source tasks",
    "unseen": "on the unseen tasks",
    "adaptation": "on the unseen tasks after adaptation",
}
_FIXES = {"cut_off": "Raise `optimizer_model.max_tokens`.", "too_long": "Raise `search.max_characters`."}


@dataclass(frozen=True)
class Result:
    system_prompt: str
    user_prompts: dict[str, str]  # by task, for those that were searched
    metrics: dict[str, Any]
    lineage: list[dict[str, Any]]
    answers: list[dict[str, Any]]  # each test row's messages exactly as they were sent, with reply and score

    def __repr__(self) -> str:
        return f"Result(system_prompt={self.system_prompt!r}, verdicts={self.metrics['verdicts']!r})"


class Study:
    """Making one checks the tasks against the settings, and calls nothing."""

    def __init__(self, source: Sequence[Task], unseen: Sequence[Task], settings: Settings) -> None:
        self._settings, self.tasks = settings, [*source, *unseen]
        self.is_judged = any(task.rubric for task in self.tasks)
        self.outcomes: list[dict[str, Any]] = []  # of the test rows, once it has run
        self._source, self._unseen = splits.split_tasks(source, unseen, settings)
        if settings.evaluation.induced_prompts:
            evaluation.check_inducible(self._unseen)
        search = settings.search
        if search.rounds and search.max_calls and search.max_calls < (least := plan.least(self._source, search)):
            raise InputError(
                f"`search.max_calls` is {search.max_calls}, and the given prompts with one candidate can take "
                f"{least}. Raise it, or lower `search.rows`."
            )

    def check(self, cast: Cast) -> None:
        """That the models can be reached and can read the longest rows, at the cost of no call."""

        def length(case: Case) -> int:
            return sum(map(len, case.slots.values()))

        check_scoring(self.tasks, is_local=cast.models["base"].is_local)
        longest = [
            Trial(
                split.task, system, max(split.task.prompts, key=len), [max(split.train + split.test, key=length)]
            )
            for split in self._source + self._unseen
            for system in (self._settings.system_prompt, *self._settings.evaluation.compare.values())
        ]
        for role, model in cast.models.items():
            model.check([request for trial in longest for request in trial.requests() if role == "base"])

    def inspect(self, shown: int) -> dict[str, Any]:
        every, planned = self._source + self._unseen, plan.whole(self._source, self._unseen, self._settings)
        trials = [
            Trial(split.task, self._settings.system_prompt, split.task.prompts[0], split.test) for split in every
        ]
        calls = {
            "model": planned.search + planned.evaluation,
            "optimizer": planned.optimizer_with_retries,
            "judge": planned.judge,
        }
        return {
            "findings": {split.task.name: survey_of(split.train, split.test) for split in every},
            "masks": [mask for trial in trials for mask in requests_of(trial, shown)],
            "estimates": {"calls": {role: count for role, count in calls.items() if count}},
        }

    def run(self, cast: Cast, cache: Path | None, progress: Progress) -> Result:
        started, planned = time.monotonic(), plan.whole(self._source, self._unseen, self._settings)
        for split in self._source + self._unseen:
            splits.show(split)
        log.info(planned.in_words())
        with open_replies(cache) as database:
            callers = cast.callers(database)
            result = self._run(callers, cast.is_guided, progress)
        calls = {role: dict(caller.usage) for role, caller in callers.items()}
        result.metrics.update(calls=calls, planned_calls=planned._asdict(), seconds=time.monotonic() - started)
        return result

    def _run(self, callers: Mapping[str, Caller], is_guided: bool, progress: Progress) -> Result:
        settings, source, unseen = self._settings, self._source, self._unseen
        grader, lineage = Grader(callers["base"], callers.get("judge"), progress), Lineage()
        tests = evaluation.Evaluation(grader)

        def proposer(among: Sequence[splits.Split]) -> Proposer:
            writer = GuidedWriter() if is_guided else FullWriter()
            return Proposer(callers["optimizer"], writer, lineage, among, settings, progress)

        def start(name: str, system: str, prompts: evaluation.Prompts) -> Search:
            return Search(name, system, prompts, settings, grader, proposer(list(prompts)), lineage)

        given: evaluation.Prompts = {split: split.task.prompts for split in source}
        metrics: dict[str, Any] = {}
        systems, users, tuned = {BEFORE: settings.system_prompt}, {}, {}
        if settings.search.rounds:
            search = start("search", settings.system_prompt, given)
            metrics["search"] = _account(search, search.run(), lineage)
            systems[AFTER], users = search.system.text, search.user_prompts
            tuned[AFTER] = search.system.text, evaluation.best_of(search)

        everyone = systems | settings.evaluation.compare
        if source:
            metrics["source"] = tests.table(
                "source", {name: (text, given) for name, text in everyone.items()} | tuned
            )
        if unseen:
            given = {split: split.task.prompts for split in unseen}
            if count := settings.evaluation.induced_prompts:
                given = evaluation.with_induced(unseen, count, settings.seed, proposer(unseen), lineage)
            metrics["unseen"] = tests.table("unseen", {name: (text, given) for name, text in everyone.items()})
        if rounds := settings.evaluation.adaptation_rounds:
            metrics["adaptation"], adapted = tests.adaptation(systems, given, rounds, start)
            users |= adapted
        self.outcomes = tests.outcomes
        changed = {task for task in self.tasks if task.name in users and task.prompts != [users[task.name]]}
        tables = {"source": source, "adaptation": unseen}
        metrics["verdicts"] = _verdicts(
            metrics, {name for name, among in tables.items() if any(split.task in changed for split in among)}
        )
        return Result(
            systems.get(AFTER, systems[BEFORE]), users, metrics, list(map(asdict, lineage)), tests.answers
        )


def _account(search: Search, stop_reason: str, lineage: Lineage) -> dict[str, Any]:
    written = [candidate for candidate in lineage if candidate.round]
    rejected = Counter(candidate.rejected for candidate in written if candidate.rejected)
    if written and rejected.total() > len(written) / 2:
        [(reason, _)] = rejected.most_common(1)
        fix = _FIXES.get(str(reason), "Try a stronger optimizer.")
        log.warning(
            f"{rejected.total()} of {len(written)} tries at a prompt were rejected, most as `{reason}`. {fix}"
        )
    return {
        "rounds": search.rounds,
        "stop_reason": stop_reason,
        "base_calls": search.calls,
        "candidates": len(written),
        "rejected": dict(rejected),
        "system_prompt_changed": search.system.round > 0,
    }


def _verdicts(metrics: Mapping[str, Any], tuned_users: set[str]) -> list[str]:
    """`tuned_users` names the tables whose last column has other user prompts than were given."""
    is_new = metrics.get("search", {}).get("system_prompt_changed")
    verdicts = ["The system prompt stays as it was."] if "search" in metrics and not is_new else []
    for name in (name for name in _SUBJECTS if name in metrics):
        subjects = {column: f"`{column}`" for column in metrics[name]["mean"]["prompts"] if column != BEFORE}
        has_new_users = name in tuned_users
        if is_new:
            subjects[AFTER] = "The new system prompt" + " and the best user prompts" * has_new_users
        elif not has_new_users:
            subjects.pop(AFTER, None)
        elif AFTER in subjects:
            subjects[AFTER] = "The best user prompts"
        for column, subject in subjects.items():
            verdicts.append(evidence.in_words(f"{subject}, {_SUBJECTS[name]}", metrics[name], column))
        verdicts += evidence.unread(metrics[name])
    return list(dict.fromkeys(verdicts))

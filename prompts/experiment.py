"""One experiment from start to end: check the inputs, search for prompts, then score them on the test rows."""

import logging
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from lmbase.chat.calls import Caller, open_replies
from lmbase.chat.notes import ReplyNotes
from lmbase.data.messages import Turns
from lmbase.errors import InputError
from lmbase.progress import Progress
from lmbase.tasks.grading import Grader, Trial, check_scoring
from lmbase.tasks.quoting import quoted
from lmbase.tasks.results import failed_row, note_truncated
from lmbase.tasks.system_prompts import SystemTemplates
from lmbase.tasks.task import Task
from prompts import scores
from prompts.budget import plan_calls
from prompts.config import AFTER, BEFORE, PromptSettings
from prompts.evaluation import PromptEvaluator
from prompts.lineage import Lineage
from prompts.proposing import Proposer
from prompts.reserve import CostPlan, ReservingGrader
from prompts.roles import RECIPE_KEYS, ModelRoles
from prompts.splits import Prompts, log_split, split_tasks
from prompts.strategies.base import SearchContext, SearchStrategy
from prompts.strategies.table import STRATEGIES
from prompts.writers.full import FullWriter
from prompts.writers.guided import GuidedWriter

log = logging.getLogger(__name__)
_TABLES = {"source": "source tasks", "unseen": "unseen tasks", "adaptation": "unseen tasks after adaptation"}
_FIXES = {"cut_off": "Raise `optimizer_model.max_tokens`.", "too_long": "Raise `search.max_characters`."}
_FIXES["rule_dropped"] = "Try a stronger optimizer, or set `search.rewrite: true` if your rules may be dropped."


@dataclass(frozen=True)
class Result:
    """What `MetaSPO.run` returns. Each field holds what the file of that name holds in a run folder."""

    system_prompt: str
    user_prompts: dict[str, str]  # by task name, for the tasks that were searched or adapted
    metrics: dict[str, Any]
    lineage: list[dict[str, Any]]  # every candidate prompt
    answers: list[dict[str, Any]]  # each test row's messages exactly as they were sent, with the reply and score
    # By task name: the few-shot examples that the search selected, as the messages that precede each row's.
    examples: dict[str, Turns] = field(default_factory=dict)

    def __repr__(self) -> str:
        return f"Result(system_prompt={self.system_prompt!r}, verdicts={self.metrics['verdicts']!r})"


class Experiment:
    """Creating one splits the tasks' rows and checks them against the settings. It calls no model."""

    def __init__(
        self, source: Sequence[Task], unseen: Sequence[Task], settings: PromptSettings, other_models: int = 0
    ) -> None:
        self.templates = SystemTemplates(settings.system_prompts, settings.variables, [*source, *unseen])
        self.templates.check_used(settings.variables)
        self._settings, self.tasks, search = settings, self.templates.tasks, settings.search
        source, unseen = self.tasks[: len(source)], self.tasks[len(source) :]
        self._source, self._unseen = split_tasks(source, unseen, settings)
        self._strategy, self.splits = STRATEGIES[search.chosen_strategy], self._source + self._unseen
        self.planned = plan_calls(self._source, self._unseen, settings, other_models)
        self.row_results: list[dict[str, Any]] = []  # the lines of `rows.jsonl`, once it has run
        if search.max_calls and search.max_calls < (needed := self._strategy.min_budget(self._source, search)):
            raise InputError(
                f"`search.max_calls` is {search.max_calls}, but scoring the given prompts and one candidate can "
                f"take {needed} calls. Raise it, or lower `search.rows`."
            )

    def cost_plan(self, roles: ModelRoles) -> CostPlan | None:
        """If every model has a meter. Raises `InputError` if the budget is too small."""
        is_metered = all(model.meter for model in roles.models.values())
        return CostPlan(self._source, self._unseen, self._settings, roles) if is_metered else None

    def check(self, roles: ModelRoles) -> None:
        """Checks that each model can be reached and that the longest rows fit, without generating anything."""
        check_scoring(self.tasks, is_local=all(roles.models[role].is_local for role in roles.tested))
        longest = []
        for split in self.splits:
            # A chat template may also refuse a row for its tools, or for the order of its turns.
            cases = sorted(split.train + split.test, key=lambda case: case.input_length)
            cases = list({(bool(c.tools), *(m["role"] for m in c.turns)): c for c in cases}.values())
            for system in (self._settings.system_prompt, *self._settings.evaluation.compare.values()):
                longest += Trial(split.task, system, max(split.task.prompts, key=len), cases).requests()
        for role, model in roles.models.items():
            model.check(longest if role in roles.tested else [])

    def run(self, roles: ModelRoles, cache: Path | None, progress: Progress) -> Result:
        started, costs = time.monotonic(), roles.budget.limit and self.cost_plan(roles)
        for split in self.splits:
            log_split(split)
        log.info(self.planned.describe())
        with open_replies(cache) as database:
            callers, lineage = roles.callers(database), Lineage()
            writer = GuidedWriter() if roles.is_guided else FullWriter()
            graders = {role: Grader(callers[role], callers.get("judge"), progress) for role in roles.tested}
            if costs:
                graders["base"] = reserving = ReservingGrader(callers, progress, costs)
                reserving.test_baseline(list(graders.values()))
            filled = set(self.templates.filled)
            proposer = Proposer(callers.get("optimizer"), writer, lineage, self._settings, progress, filled)
            context = SearchContext(self._settings, graders["base"], proposer, lineage, len(self.tasks) == 1)
            evaluator = PromptEvaluator(context, {roles.tested[role]: own for role, own in graders.items()})
            result = self._search_and_test(context, evaluator)
        calls = {role: dict(caller.usage) for role, caller in callers.items()}
        result.metrics.update(
            calls=calls, planned_calls=self.planned._asdict(), seconds=time.monotonic() - started
        )
        result.metrics.update(roles.budget.as_json())
        notes = self._notes(callers, graders)
        result.metrics.update(notes, verdicts=result.metrics["verdicts"] + notes.get("warnings", []))
        return result

    def _notes(self, callers: Mapping[str, Caller], graders: Mapping[str, Grader]) -> dict[str, Any]:
        notes, grades = ReplyNotes(), [graded for grader in graders.values() for graded in grader.grades()]
        tested = {id(case) for split in self.splits for case in split.test}
        failed = {id(grade.case): (task, grade) for task, grade in grades if grade.reply.failure}
        notes.add_failed(
            [failed_row(*one, "testing" if key in tested else "searching") for key, one in failed.items()]
        )
        for role, caller in callers.items():
            subject = f"replies of the {role} model" if role in RECIPE_KEYS else f"replies of `{role}`"
            limit_key = f"{RECIPE_KEYS.get(role, role)}.max_tokens"
            notes.add_replies(caller, subject, limit_key)
            if role in graders and not caller.model.is_local:
                note_truncated(notes, [grade for _, grade in graders[role].grades()], subject, limit_key)
        if (optimizer := callers.get("optimizer")) and (failures := optimizer.failures):
            notes.warn(
                f"{len(failures):,} of the optimizer's {optimizer.usage['calls']:,} requests failed, so some "
                f"prompts were not written, or were written without an analysis: {failures[0]}."
            )
        return notes.as_json()

    def _search_and_test(self, context: SearchContext, evaluator: PromptEvaluator) -> Result:
        settings = self._settings
        given: Prompts = {split: split.task.prompts for split in self._source}
        best: Prompts = {}
        metrics: dict[str, Any] = {}
        systems = {BEFORE: settings.system_prompt}
        if settings.search.rounds:
            search = self._strategy(context, "search", settings.system_prompt, given)
            grader = context.grader
            stop_reason = grader.search(search.run) if isinstance(grader, ReservingGrader) else search.run()
            metrics["search"] = _search_summary(search, stop_reason, context.lineage)
            systems[AFTER], best = search.system.text, search.best_user_prompts
            evaluator.examples = search.examples

        tested = systems | settings.evaluation.compare
        if self._source:
            columns = {name: (text, best if name == AFTER else given) for name, text in tested.items()}
            metrics["source"] = evaluator.table("source", columns)
        if self._unseen:
            given = evaluator.with_induced_prompts(self._unseen)
            metrics["unseen"] = evaluator.table("unseen", {name: (text, given) for name, text in tested.items()})
        if settings.evaluation.adaptation_rounds:
            metrics["adaptation"], adapted = evaluator.adaptation(systems, given)
            best = {**best, **adapted}
        self.row_results = evaluator.row_results
        changed = {"source" if s in self._source else "adaptation" for s in best if best[s] != s.task.prompts}
        metrics["verdicts"] = _verdicts(metrics, changed)
        users = {split.task.name: text for split, [text] in best.items()}
        lineage = list(map(asdict, context.lineage))
        examples = {
            split.task.name: Trial(split.task, "", best[split][0], [], cases).example_turns()
            for split, cases in evaluator.examples.items()
        }
        return Result(systems.get(AFTER, systems[BEFORE]), users, metrics, lineage, evaluator.answers, examples)


def _search_summary(search: SearchStrategy, stop_reason: str, lineage: Lineage) -> dict[str, Any]:
    proposed = [candidate for candidate in lineage if candidate.round and candidate.kind != "examples"]
    protected = search.protected(search.system)
    rejected = Counter(candidate.rejected for candidate in proposed if candidate.rejected)
    if rejected.total() > len(proposed) / 2:
        [(reason, _)] = rejected.most_common(1)
        log.warning(
            f"{rejected.total()} of the optimizer's {len(proposed)} prompts were rejected before scoring, most "
            f"often as `{reason}`. {_FIXES.get(reason, 'Try a stronger optimizer.')}"
        )
    return {
        "rounds": search.rounds,
        "stop_reason": stop_reason,
        "base_calls": search.calls,
        "candidates": len(proposed),
        "rejected": dict(rejected),
        "system_prompt_changed": search.system.round > 0,
        "strategy": search.config.chosen_strategy,
        "reworded": [list(pair) for pair in protected.changes(search.system.text)] if protected else [],
        "selected_examples": {split.task.name: len(cases) for split, cases in search.examples.items()},
    }


def _verdicts(metrics: Mapping[str, Any], with_new_users: set[str]) -> list[str]:
    """`with_new_users` names the tables whose `after` column has other user prompts than the given ones."""
    search = metrics.get("search", {})
    is_new = search.get("system_prompt_changed")
    verdicts = ["The search kept the starting system prompt."] if search and not is_new else []
    verdicts += [
        f"Check that this rewording keeps your meaning: {quoted(old)} became {quoted(new)}"
        for old, new in search.get("reworded", ())
    ]
    for name in (name for name in _TABLES if name in metrics):
        subjects = {column: f"`{column}`" for column in metrics[name]["mean"]["prompts"] if column != BEFORE}
        changes = {
            "the new system prompt": is_new,
            "the best user prompts": name in with_new_users,
            "the selected examples": name == "source" and search.get("selected_examples"),
        }
        if AFTER in subjects and (subject := " and ".join(change for change in changes if changes[change])):
            subjects[AFTER] = subject.capitalize()
        else:
            subjects.pop(AFTER, None)
        verdicts += scores.verdicts(subjects, _TABLES[name], metrics[name])
    return list(dict.fromkeys(verdicts))

"""The job of a `prompts` recipe: it reads the tasks, runs the experiment and writes the run folder."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lmbase import cards
from lmbase.chat.config import as_section
from lmbase.errors import InputError
from lmbase.jobs import Job
from lmbase.metrics.thresholds import Measurable
from lmbase.pinning import FIRST_TRIAL, pinned
from lmbase.progress import Progress
from lmbase.rewards.functions import code_notes, code_record
from lmbase.runs import FORMAT_VERSION, REPLIES, ROW_RESULTS, SYSTEM_PROMPT, SYSTEM_PROMPT_DIFF, RunWriter
from lmbase.section import SettingError
from lmbase.tasks import stats
from lmbase.tasks.grading import Trial
from lmbase.tasks.results import GRADING_REVISION, scoring_digest
from prompts.config import PromptsRecipe, SearchConfig
from prompts.diffs import diff_text
from prompts.experiment import Experiment
from prompts.roles import OTHER, RECIPE_KEYS, ModelRoles

log = logging.getLogger(__name__)
_FIRST_RELEASE = {"strategy": "metaspo", "rewrite": True}


def prepare(recipe: PromptsRecipe, earlier: Mapping[str, Any]) -> Job:
    """Reads the tasks and locates the models. It calls no model and writes nothing."""
    stored, search = _search_sections(recipe, earlier)
    recipe = recipe.model_copy(update={"search": search})
    configs, count = recipe.tasks.source + recipe.tasks.unseen, len(recipe.tasks.source)
    tasks = stats.read_tasks(configs, [Path(recipe.output)], has_variables=recipe.variables is not None)
    try:
        recipe.check_judged(is_judged=any(task.is_judged for task in tasks))
    except SettingError as error:
        raise InputError(str(error)) from None
    experiment = Experiment(tasks[:count], tasks[count:], recipe, len(recipe.other_models))
    return PromptJob(recipe.model_copy(update={"search": stored}), experiment, earlier)


def _search_sections(recipe: PromptsRecipe, earlier: Mapping[str, Any]) -> tuple[SearchConfig, SearchConfig]:
    """The `search` section as it is stored, and as it runs.

    The first release stored no strategy. It ran MetaSPO, and rewrote every prompt freely.
    """
    search, before = recipe.search, earlier.get("search", {})
    # A run that failed may be started again with another recipe. The trials of a sweep differ by design.
    is_same = (earlier.get("system_prompt"), before.get("rounds")) == (recipe.system_prompt, search.rounds)
    is_first_release = before and "strategy" not in before and (is_same or FIRST_TRIAL in earlier)
    if is_first_release and search.strategy != "pool" and not search.examples:
        return search.model_copy(update={"strategy": None}), search.model_copy(update=_FIRST_RELEASE)
    search = search.resolved(len(recipe.tasks.source))
    return search, search


class PromptJob(Job):
    def __init__(self, recipe: PromptsRecipe, experiment: Experiment, earlier: Mapping[str, Any]) -> None:
        given = {role: key for role, key in RECIPE_KEYS.items() if getattr(recipe, key)}
        specs = {r: pinned(as_section(getattr(recipe, key)), earlier.get(key), "name") for r, key in given.items()}
        stored = dict(enumerate(earlier.get("other_models", ())))
        others = {
            f"{OTHER}{at}": pinned(as_section(m), stored.get(at), "name")
            for at, m in enumerate(recipe.other_models)
        }
        specs |= others
        self._recipe, self._experiment = recipe, experiment
        self._roles = ModelRoles(specs, experiment.tasks, guided=recipe.search.guided, limit=recipe.budget)
        self.budget, self._costs = self._roles.budget, experiment.cost_plan(self._roles)
        models = self._roles.models
        read = {role: spec.model_copy(update={"revision": models[role].revision}) for role, spec in specs.items()}
        resolved = {key: read[role] for role, key in given.items()} | {
            "other_models": [read[role] for role in others]
        }
        self.stored_recipe = recipe.model_copy(update=resolved).model_dump(exclude_none=True)
        self.model_fingerprint = " ".join(model.fingerprint for model in models.values())
        self.data_record = stats.data_reports(experiment.tasks, Path(recipe.output))
        functions = [task.function for task in experiment.tasks if task.function]
        self.extra_record = code_record(functions) | experiment.templates.record
        self._notes = code_notes(functions)
        has_baseline = bool(recipe.search.rounds or recipe.evaluation.compare or others)
        self.measurable = [
            Measurable(name, task.name, has_baseline and name == "score")
            for task in experiment.tasks
            for name in ("score", "unparsed")
        ]

    def begin(self) -> None:
        for note in self._notes:
            log.info(note)
        self._experiment.check(self._roles)

    def inspect(self, shown: int) -> dict[str, Any]:
        splits, planned = self._experiment.splits, self._experiment.planned
        models = set(self._roles.models.values())
        trials = [
            Trial(split.task, self._recipe.system_prompt, split.task.prompts[0], split.test) for split in splits
        ]
        base_calls = planned.search + planned.evaluation
        calls = {"model": base_calls, "optimizer": planned.optimizer_with_retries, "judge": planned.judge}
        calls["other models"] = planned.other_models
        return ({"model": {"notes": self._notes}} if self._notes else {}) | {
            "findings": {split.task.name: stats.task_statistics(split.train, split.test) for split in splits},
            "masks": [preview for trial in trials for preview in stats.preview_requests(trial, shown)],
            "estimates": {
                "calls": {role: count for role, count in calls.items() if count},
                "memory_bytes": sum(model.memory() for model in models),
                "gpus": cards.for_answering(sum(model.memory(on_gpu=True) for model in models)),
                **({"spending": self._costs.estimates(planned)} if self._costs else {}),
            },
        }

    def write_stub(self, folder: RunWriter) -> dict[str, Any]:
        folder.write(SYSTEM_PROMPT, self._recipe.system_prompt)
        return {}

    def run(self, folder: RunWriter, progress: Progress) -> dict[str, Any]:
        experiment, roles = self._experiment, self._roles
        folder.log("started")
        result = experiment.run(roles, Path(self._recipe.cache or folder.path / REPLIES), progress)
        paths = {role: model.describe() | roles.sampling(role)._asdict() for role, model in roles.models.items()}
        folder.record(paths=paths | {"guided": roles.is_guided}, basis={"tasks": scoring_digest(experiment.tasks)})
        folder.record(grading=GRADING_REVISION)
        folder.write(SYSTEM_PROMPT, result.system_prompt)
        if self._recipe.search.rounds:
            folder.write(SYSTEM_PROMPT_DIFF, diff_text(self._recipe.system_prompt, result.system_prompt))
        users = {"prompts": result.user_prompts} | ({"examples": result.examples} if result.examples else {})
        folder.write_json("user_prompts.json", {"format_version": FORMAT_VERSION} | users)
        folder.write_lines("lineage.jsonl", result.lineage)
        folder.write_lines("answers.jsonl", result.answers)
        folder.write_lines(ROW_RESULTS, experiment.row_results)
        return result.metrics

"""Resolves an `evaluate` recipe against the run that it names, and refuses unused keys. It imports no torch."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from align.evaluation.config import RUBRIC, AnswersConfig, EvalData, EvaluateRecipe
from align.evaluation.overlap import trained_prompts
from align.evaluation.reading import asked_kind, note_unmapped, read_table
from align.training_run import TrainingRun
from lmbase.chat.config import ChatModelConfig, as_section
from lmbase.chat.requests import Sampling
from lmbase.errors import InputError
from lmbase.models.hub import locate_model
from lmbase.pinning import pinned
from lmbase.rewards.naming import is_function, short_name
from lmbase.rewards.reward import Reward
from lmbase.runs import Run, export_record, run_of_model
from lmbase.tasks.config import TaskConfig
from lmbase.tasks.stats import read_tasks
from lmbase.tasks.system_prompts import SystemTemplates, sent_as_text


class ModelSpec(NamedTuple):
    """The model or its reference, before it is opened."""

    config: ChatModelConfig
    system: str | None  # None keeps each row's own system prompt.
    start_of: TrainingRun | None = None  # If it is where this run started, it is quantized and rendered as there.


def _run_of(config: ChatModelConfig) -> Run | None:
    """A name that is not a run's must be a model's."""
    if not (run := run_of_model(config.name)):
        locate_model(config.name, config.revision)
    return run


class ResolvedEvaluation:
    """The models, rows and tasks that a recipe means, once the defaults from the evaluated run are filled in."""

    def __init__(self, recipe: EvaluateRecipe, earlier: Mapping[str, Any]) -> None:
        """`earlier` is the recipe of the run in the output folder, whose Hub commits are kept."""
        self.recipe, config = recipe, pinned(as_section(recipe.model), earlier.get("model"), "name")
        self.run = None if config.base_url else _run_of(config)
        self.trained_prompts = trained_prompts(self.run)
        config = config.model_copy(update={"name": str(self.run.path)}) if self.run else config
        self.trained: TrainingRun | None = None
        self.seed, self.task_rows = recipe.seed, recipe.task_rows
        self.specs = {"model": ModelSpec(config, recipe.system_prompt)}
        tasks = recipe.tasks
        if self.run and self.run.task == "prompts":
            tasks = self._of_prompts(self.run, config)
        elif self.run:
            self._of_training(self.run, config)
        elif recipe.system_prompt is not None:
            self.specs["reference"] = ModelSpec(config, None)
        if recipe.reference:
            other = pinned(as_section(recipe.reference), earlier.get("reference"), "name")
            self.specs["reference"] = ModelSpec(other, self.specs["model"].system)
        self.templates = self._templates(tasks)
        self.tasks = self.templates.tasks
        judged_by = earlier.get("judge", {}).get("model")
        self.judge = pinned(as_section(recipe.judge.model), judged_by, "name") if recipe.judge else None
        self.data = data = self._data(recipe.data)
        trained = self.trained and self.trained.recipe
        self.table = read_table(data, trained, has_reward=bool(recipe.reward)) if data.eval else None
        if self.table and trained:
            note_unmapped(self.table, data, trained)
        # Without a table, the rows are those that the training run held out.
        self.has_rows = bool(self.table or (self.trained and "eval" in self.trained.run.metrics))
        self._check()
        self.reward = Reward(recipe.reward, earlier) if recipe.reward else None

    def _of_prompts(self, run: Run, given: ChatModelConfig) -> list[TaskConfig]:
        """Sets the models and returns the tasks. The run's seed selects the test rows that it held out."""
        before = run.record["recipe"]
        if given.revision:
            raise InputError(f"`revision` has no effect, because {run.path} names its own model. Remove it.")
        # `trust_remote_code` is never inherited from a stored run.
        own = given.model_dump(include={"trust_remote_code", "max_tokens", "temperature"}, exclude_none=True)
        config = ChatModelConfig.model_validate(before["model"]).model_copy(update=own)
        system = run.system_prompt if self.recipe.system_prompt is None else self.recipe.system_prompt
        self.specs = {"model": ModelSpec(config, system), "reference": ModelSpec(config, before["system_prompt"])}
        self.seed = before["seed"]
        if self.recipe.tasks or self.recipe.data.eval:
            return self.recipe.tasks
        self.task_rows = self.task_rows or before["evaluation"].get("rows")
        tasks = [TaskConfig.model_validate(task) for group in before["tasks"].values() for task in group]
        for task in (task for task in tasks if is_function(task.metric)):
            raise InputError(
                f"{run.path} scored its task {task.name} with the function {short_name(task.metric or '')}. Code "
                "that only a stored run names is never executed, so copy the tasks into this recipe's `tasks`."
            )
        return tasks

    def _templates(self, configs: list[TaskConfig]) -> SystemTemplates:
        """A `prompts` run's own `variables` are the defaults."""
        recipe, searched = self.recipe, self.run if self.run and self.run.task == "prompts" else None
        inherited = searched.record["recipe"].get("variables") if searched else None
        variables = inherited if recipe.variables is None else (inherited or {}) | recipe.variables
        folders = [Path(recipe.output), *([searched.path] if searched and not recipe.tasks else [])]
        tasks = read_tasks(configs, folders, has_variables=variables is not None)
        # The reference has the same system prompt, none, or the one that the search started from.
        prompts = {"system_prompt": self.specs["model"].system or ""}
        prompts |= {"reference": self.specs["reference"].system or ""} if searched else {}
        if searched and prompts["system_prompt"] == searched.system_prompt and (as_text := sent_as_text(searched)):
            variables = {**as_text, **(variables or {})}
        templates = SystemTemplates(prompts, variables, tasks)
        templates.check_used(recipe.variables)
        return templates

    def tasks_split_anew(self) -> list[str]:
        """The tasks of a prompts run whose held-out rows are now drawn from other rows than the search had."""
        if not self.run or self.run.task != "prompts" or self.recipe.tasks:
            return []
        names = []
        for task in (task for task in self.tasks if "test" not in task.parts):
            rows, stored = task.parts["train"], self.run.record["data"][f"{task.name}.train"]
            is_same = stored["fingerprint"] in (rows.fingerprint, task.first_fingerprints()["train"])
            names += [] if is_same and stored["kept"] == len(rows.cases) else [task.name]
        return names

    def _of_training(self, run: Run, given: ChatModelConfig) -> None:
        self.trained = trained = TrainingRun(run)
        if run.record["paths"]["rendering"] == "text" and self.recipe.system_prompt:
            raise InputError("`system_prompt` has no effect: this model was trained on plain text, not on chats.")
        start = given.model_copy(update={"name": trained.recipe.model, "revision": trained.recipe.revision})
        self.specs["reference"] = ModelSpec(start, self.recipe.system_prompt, trained)

    def _data(self, given: EvalData) -> EvalData:
        if not self.trained:
            is_text = export_record(Path(self.specs["model"].config.name)).get("has_turns") is False
            return given.model_copy(update={"verbatim": True}) if is_text and given.eval else given
        inherited = self.trained.recipe.data.model_dump(
            include={"max_length", "verbatim", "max_dropped", "template_date"}
        )
        own = given.model_dump(include=set(inherited), exclude_unset=True, exclude_none=True)
        if given.eval and not (given.prompt_template or given.columns.get("prompt") or asked_kind(given)):
            inherited["prompt_template"] = getattr(self.trained.recipe.data, "prompt_template", None)
        return given.model_copy(update=inherited | own)

    def _check(self) -> None:
        if not self.has_rows and not self.tasks:
            raise InputError("There is nothing to evaluate on. Give rows as `data.eval`, or `tasks`.")
        if any(task.is_judged for task in self.tasks) and not self.recipe.judge:
            raise InputError("`judge` is missing, and a task has a `rubric`. Name one: `judge: {model: ...}`.")
        if self.has_rows:
            self.templates.check_needs_no_rows("`data`")
        for key, because in self._unused_keys():
            raise InputError(f"`{key}` has no effect, because {because}. Remove it.")

    def _unused_keys(self) -> Iterator[tuple[str, str]]:
        """The keys that are set and would change nothing, each with the reason."""
        recipe, judge, has_rows = self.recipe, self.recipe.judge, self.has_rows
        if judge and not (has_rows and recipe.samples.count):
            because = "no prompt of `data` is answered"
            if not any(task.is_judged for task in self.tasks):
                yield "judge", because
            if judge.against or judge.rubric != RUBRIC:
                yield "judge.against" if judge.against else "judge.rubric", because
        if recipe.reward and not (has_rows and recipe.samples.count):
            yield (
                "reward",
                "`samples.count` is 0" if has_rows else "there is no `data.eval`; a task has a `metric`",
            )
        if not has_rows and recipe.samples != AnswersConfig():
            yield "samples", "there is no `data.eval`"
        is_served = all(spec.config.base_url for spec in self.specs.values())
        for key, default in self._data(EvalData()):
            if (
                getattr(self.data, key) == default or key == "template_date"
            ):  # An earlier run may have set the date.
                continue
            if is_served and key in ("chat_template", "max_length", "verbatim", "text_tokens"):
                yield f"data.{key}", "a server tokenizes the prompts itself"
            if not has_rows and key != "chat_template":  # Tasks are rendered with it too.
                yield f"data.{key}", "there is no `data.eval`"
        if self.tasks:
            return
        if recipe.task_rows:
            yield "task_rows", "there are no `tasks`"
        for role, model in (("model", recipe.model), ("reference", recipe.reference)):
            for key in Sampling._fields:
                if getattr(model, key, None) is not None:
                    yield f"{role}.{key}", "it is for `tasks`; `samples` controls the answers to `data`"

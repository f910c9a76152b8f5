"""MetaSPO from Python, without a recipe or a run folder."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import xxhash
from pydantic import ValidationError

from lmbase.chat.config import ChatModelConfig
from lmbase.chat.prompt_files import prompt_in_file
from lmbase.chat.requests import ChatFunction
from lmbase.errors import InputError
from lmbase.section import SettingError, complaint
from lmbase.tasks.slots import placeholders
from lmbase.tasks.task import Task
from prompts.config import DEFAULT_SYSTEM_PROMPT, EvaluationConfig, PromptSettings, SearchConfig
from prompts.experiment import Experiment, Result
from prompts.roles import ModelRoles, ModelSpec

Model = ChatFunction | str | os.PathLike[str] | Mapping[str, Any]
_RUN_KEYS = {"system_prompt", "variables", "source", "unseen", *EvaluationConfig.model_fields} - {
    *SearchConfig.model_fields
}


class MetaSPO:
    """Searches for a system prompt that generalizes to unseen tasks (arXiv 2505.09666).

    Each model is a Hub name, a folder, a dict like a recipe's `model` section, or a function that takes a list
    of chats and returns a list of replies.

    Args:
        base: The model that answers the tasks.
        optimizer: The model that reads failures and writes prompts. It is not needed with `rounds=0`.
        judge: The model that grades the tasks that have a rubric. Default: the optimizer.
        cache: A file that stores the replies, so that a second run repeats no call. It identifies a function
            only by its name, so rename a function whose replies change.
        budget: The most that one search may use, as in `{"tokens": 2_000_000}` or `{"cost": 5.0}`. With a `cache`,
            that includes what the same search used before an interruption.
        seed: Seeds the choice of rows and failures, and a local optimizer's sampling.
        **search: The keys of a recipe's `search` section, such as `rounds`. Here `strategy` defaults to `metaspo`,
            so that a stored `cache` replays. `strategy="pool"` is the search that recipes use.
    """

    def __init__(
        self,
        base: Model,
        optimizer: Model | None = None,
        *,
        judge: Model | None = None,
        cache: str | os.PathLike[str] | None = None,
        budget: Mapping[str, float] | None = None,
        seed: int = 0,
        **search: Any,
    ) -> None:
        models = {"base": base, "optimizer": optimizer, "judge": judge}
        self._specs = {role: _spec(role, model) for role, model in models.items() if model is not None}
        for role, spec in self._specs.items():
            if cache and callable(spec) and "<" in getattr(spec, "__qualname__", "<"):
                raise InputError(
                    f"The cache identifies a function by its name, but `{role}` is a lambda, a nested function or "
                    "an object. Use a top-level function, or set its `__qualname__`."
                )
        for key in search.keys() & _RUN_KEYS:
            raise InputError(f"`{key}` is an argument of `MetaSPO.run`, not of `MetaSPO`. Pass it to `run`.")
        self._cache = None if cache is None else Path(cache)
        self._settings = {"seed": seed, "search": {"strategy": "metaspo"} | search, "budget": budget}

    def run(
        self,
        source: Sequence[Task] = (),
        unseen: Sequence[Task] = (),
        *,
        system_prompt: str | os.PathLike[str] = DEFAULT_SYSTEM_PROMPT,
        variables: Mapping[str, Any] | None = None,
        **evaluation: Any,
    ) -> Result:
        """Searches for prompts, then scores the old and the new ones on every task's test rows.

        Args:
            source: The task, or list of tasks, that the search learns from.
            unseen: Tasks that the search never sees, which show whether the system prompt generalizes.
            system_prompt: The system prompt to start from, or a file that holds it.
            variables: Values for the placeholders of the system prompts that the rows do not fill.
            **evaluation: The keys of a recipe's `evaluation` section, such as `compare`.

        Returns:
            An object with `system_prompt`, `user_prompts`, `examples`, `metrics`, `lineage` and `answers`.
        """
        source, unseen = ([tasks] if isinstance(tasks, Task) else list(tasks) for tasks in (source, unseen))
        if not all(isinstance(task, Task) for task in (*source, *unseen)):
            raise InputError("`source` and `unseen` take a `Task` or a list of them. Make each with `Task(...)`.")
        given = self._settings | _with_texts(system_prompt, variables, evaluation)
        try:
            settings = PromptSettings.model_validate(given)
            settings.check_tasks([task.name for task in source], [task.name for task in unseen])
        except (ValidationError, SettingError) as error:
            raise InputError(complaint(error)) from None
        if settings.needs_optimizer and "optimizer" not in self._specs:
            raise InputError("No model can write prompts. Pass `optimizer`, or `rounds=0` to only score prompts.")
        settings = settings.model_copy(update={"search": settings.search.resolved(len(source))})
        experiment = Experiment(source, unseen, settings)
        roles = ModelRoles(self._specs, experiment.tasks, guided=settings.search.guided, limit=settings.budget)
        experiment.check(roles)
        with roles.budget.recorded_in(self._cache and _ledger_beside(self._cache, settings, experiment, roles)):
            return experiment.run(roles, self._cache, lambda stage, done, total, detail="": None)


def _ledger_beside(cache: Path, settings: PromptSettings, experiment: Experiment, roles: ModelRoles) -> Path:
    """Searches can share a cache, and each has its own budget."""
    given = settings.model_dump(exclude={"budget"}, exclude_defaults=True)
    rows = [
        [task.name, task.prompts, [own.fingerprint for own in task.parts.values()]] for task in experiment.tasks
    ]
    search = json.dumps([given, rows, [model.identity for model in roles.models.values()]], sort_keys=True)
    return cache.with_name(f"{cache.name}.spending-{xxhash.xxh3_64_hexdigest(search.encode())}.jsonl")


def _with_texts(system_prompt: Any, variables: Any, evaluation: dict[str, Any]) -> dict[str, Any]:
    """These settings as the recipe loader gives them: each prompt file is read, and is a template."""
    read = []

    def text_of(key: str, value: Any) -> Any:
        read.append(text := prompt_in_file(key, value, Path()) or "")
        return text or value

    system_prompt = text_of("system_prompt", system_prompt)
    if isinstance(compare := evaluation.get("compare"), Mapping):
        evaluation["compare"] = {name: text_of(f"compare.{name}", value) for name, value in compare.items()}
    if variables is None and any(map(placeholders, read)):
        variables = {}
    return {"system_prompt": system_prompt, "variables": variables, "evaluation": evaluation}


def _spec(role: str, model: Model) -> ModelSpec:
    if hasattr(model, "named_parameters"):
        raise InputError(f"`{role}` is a torch module. Pass its name, its folder, or a function that calls it.")
    if callable(model):
        return model
    section = dict(model) if isinstance(model, Mapping) else {"name": os.fspath(model)}
    try:
        return ChatModelConfig.model_validate(section)
    except ValidationError as error:
        raise InputError(f"The {role} model: {complaint(error)}") from None

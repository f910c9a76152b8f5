"""MetaSPO from Python, without a recipe or a run folder."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from lmbase.chat.config import ChatModelConfig
from lmbase.chat.requests import ChatFunction
from lmbase.errors import InputError
from lmbase.section import SettingError, complaint
from lmbase.tasks.task import Task
from prompts.cast import Actor, Cast
from prompts.config import DEFAULT_SYSTEM_PROMPT, EvaluationConfig, SearchConfig, Settings
from prompts.study import Result, Study

Model = ChatFunction | str | os.PathLike[str] | Mapping[str, Any]
_OF_RUN = {"system_prompt", "source", "unseen", *EvaluationConfig.model_fields} - set(SearchConfig.model_fields)


class MetaSPO:
    """Searches for a system prompt that carries over to unseen tasks (arXiv 2505.09666).

    A model is what a recipe's `model` takes, or a function from a list of chats to a list of replies.

    Args:
        base: Answers the tasks.
        optimizer: Reads failures and writes prompts. With `rounds=0`, none is needed.
        judge: Grades the tasks that have a rubric. Default: the optimizer.
        cache: A file that keeps the replies, so that a second run pays for none again. It knows a function
            by its name alone.
        seed: As in a recipe.
        **search: The keys of a recipe's `search` section.
    """

    def __init__(
        self,
        base: Model,
        optimizer: Model | None = None,
        *,
        judge: Model | None = None,
        cache: str | os.PathLike[str] | None = None,
        seed: int = 0,
        **search: Any,
    ) -> None:
        models = {"base": base, "optimizer": optimizer, "judge": judge}
        self._actors = {role: _actor(role, model) for role, model in models.items() if model is not None}
        for role, actor in self._actors.items():
            if cache and callable(actor) and "<" in getattr(actor, "__qualname__", "<"):
                raise InputError(
                    f"The cache knows a function by its name, and `{role}` has none of its own. Define it at the "
                    "top level, or set its `__qualname__`."
                )
        for key in search.keys() & _OF_RUN:
            raise InputError(f"`{key}` is an argument of `run`. Pass it there.")
        self._cache = None if cache is None else Path(cache)
        self._settings = {"seed": seed, "search": search}

    def run(
        self,
        source: Sequence[Task] = (),
        unseen: Sequence[Task] = (),
        *,
        system_prompt: str = DEFAULT_SYSTEM_PROMPT,
        **evaluation: Any,
    ) -> Result:
        """Searches on `source`, and tests on both. `evaluation` takes the keys of that section of a recipe."""
        source, unseen = ([tasks] if isinstance(tasks, Task) else list(tasks) for tasks in (source, unseen))
        if not all(isinstance(task, Task) for task in (*source, *unseen)):
            raise InputError("`source` and `unseen` take a `Task` or a list of them. Make each with `Task(...)`.")
        try:
            settings = Settings.model_validate(
                self._settings | {"system_prompt": system_prompt, "evaluation": evaluation}
            )
            settings.check_tasks([task.name for task in source], [task.name for task in unseen])
        except (ValidationError, SettingError) as error:
            raise InputError(complaint(error)) from None
        if settings.needs_optimizer and "optimizer" not in self._actors:
            raise InputError("MetaSPO needs an optimizer to write prompts. Give one, or `rounds=0` to score only.")
        study = Study(source, unseen, settings)
        cast = Cast(self._actors, guided=settings.search.guided, is_judged=study.is_judged)
        study.check(cast)
        return study.run(cast, self._cache, lambda stage, done, total, detail="": None)


def _actor(role: str, model: Model) -> Actor:
    if hasattr(model, "named_parameters"):
        raise InputError(
            f"`{role}` is a torch module. Give its name or folder, or a function of chats that calls it."
        )
    if callable(model):
        return model
    try:
        return ChatModelConfig.model_validate(
            dict(model) if isinstance(model, Mapping) else {"name": os.fspath(model)}
        )
    except ValidationError as error:
        raise InputError(f"The {role} model: {complaint(error)}") from None

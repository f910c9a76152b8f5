"""The models of an experiment, by role: `base` answers the tasks, `optimizer` writes prompts, `judge` grades."""

import sqlite3
from collections.abc import Mapping, Sequence

from lmbase.chat.budget import Budget
from lmbase.chat.calls import Caller
from lmbase.chat.config import BudgetConfig, ChatModelConfig
from lmbase.chat.opening import open_model
from lmbase.chat.requests import ANSWERING, JUDGING, ChatFunction, ChatModel, FunctionModel, Sampling
from lmbase.errors import InputError
from lmbase.tasks.task import Task

ModelSpec = ChatModelConfig | ChatFunction
RECIPE_KEYS = {"base": "model", "optimizer": "optimizer_model", "judge": "judge_model"}
_WRITING, _GUIDED = Sampling(2048, 1.0), Sampling(64, 0.7)


class ModelRoles:
    """Roles that name the same model share its weights. If no judge is given, the optimizer judges."""

    def __init__(
        self,
        specs: Mapping[str, ModelSpec],
        tasks: Sequence[Task],
        *,
        guided: bool | None,
        limit: BudgetConfig | None = None,
    ) -> None:
        self._specs = specs
        self.models: dict[str, ChatModel] = {}
        opened: dict[str, ChatModel] = {}
        for role, spec in specs.items():
            if isinstance(spec, ChatModelConfig):
                key = spec.model_dump_json(exclude=set(Sampling._fields))
                self.models[role] = opened[key] = opened.get(key) or open_model(spec)
            else:
                self.models[role] = FunctionModel(spec, role)
        optimizer = self.models.get("optimizer")
        if guided and optimizer and not optimizer.is_local:
            raise InputError("`search.guided` needs a local optimizer, since it prefills the replies. Remove it.")
        self.is_guided = bool(optimizer and optimizer.is_local) if guided is None else guided
        if any(task.rubric for task in tasks) and "judge" not in self.models:
            if optimizer is None:
                raise InputError("A task has a `rubric`, but no model can grade it. Pass `judge` or `optimizer`.")
            self.models["judge"] = optimizer
        configs = {role: spec if isinstance(spec, ChatModelConfig) else None for role, spec in specs.items()}
        self.budget = Budget(limit, {RECIPE_KEYS[role]: (self.models[role], configs[role]) for role in specs})

    def sampling(self, role: str) -> Sampling:
        default = {"base": ANSWERING, "optimizer": _GUIDED if self.is_guided else _WRITING, "judge": JUDGING}[role]
        spec = self._specs.get(role)
        return spec.sampling(default) if isinstance(spec, ChatModelConfig) else default

    def callers(self, database: sqlite3.Connection) -> dict[str, Caller]:
        return {role: Caller(model, self.sampling(role), database) for role, model in self.models.items()}

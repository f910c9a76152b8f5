"""The models of an experiment, by role: `base` answers the tasks, `optimizer` writes prompts, `judge` grades.

Each of `other_models` answers the test rows too. Its role is its key in the recipe, such as `other_models.0`.
"""

import sqlite3
from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath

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
OTHER = "other_models."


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
        if guided and isinstance(optimizer, FunctionModel):
            raise InputError(
                "`search.guided` prefills the optimizer's replies, which a function cannot. Remove it."
            )
        self.is_guided = bool(optimizer and optimizer.is_local) if guided is None else guided
        if any(task.is_judged for task in tasks) and "judge" not in self.models:
            if optimizer is None:
                raise InputError("A task has a `rubric`, but no model can grade it. Pass `judge` or `optimizer`.")
            self.models["judge"] = optimizer
        configs = {role: spec if isinstance(spec, ChatModelConfig) else None for role, spec in specs.items()}
        self.budget = Budget(limit, {RECIPE_KEYS.get(r, r): (self.models[r], configs[r]) for r in specs})

    @property
    def tested(self) -> dict[str, str]:
        """The roles that answer the test rows, each with its model's name in the results."""
        specs = {role: spec for role, spec in self._specs.items() if role == "base" or role.startswith(OTHER)}
        full = [PurePosixPath(getattr(spec, "name", "")) for spec in specs.values()]
        # As few parts of a name as tell the models apart. Those that differ only in their settings are numbered.
        parts = 1 + (len({name.name for name in full}) < len(set(full)))
        short = ["/".join(name.parts[-parts:]) for name in full]
        names = [f"{name} #{at}" if short.count(name) > 1 else name for at, name in enumerate(short, 1)]
        return dict(zip(specs, names, strict=True))

    def sampling(self, role: str) -> Sampling:
        defaults = {"base": ANSWERING, "optimizer": _GUIDED if self.is_guided else _WRITING, "judge": JUDGING}
        default = defaults.get(role) or self.sampling("base")
        spec = self._specs.get(role)
        return spec.sampling(default) if isinstance(spec, ChatModelConfig) else default

    def callers(self, database: sqlite3.Connection) -> dict[str, Caller]:
        return {role: Caller(model, self.sampling(role), database) for role, model in self.models.items()}

"""The models of a study, in their roles: `base` answers, `optimizer` writes prompts, `judge` grades."""

import sqlite3
from collections.abc import Mapping

from lmbase.chat.calls import Caller
from lmbase.chat.config import ChatModelConfig
from lmbase.chat.opening import open_model
from lmbase.chat.requests import ANSWERING, JUDGING, ChatFunction, ChatModel, FunctionModel, Sampling
from lmbase.errors import InputError

Actor = ChatModelConfig | ChatFunction
_WRITING, _GUIDED = Sampling(2048, 1.0), Sampling(64, 0.7)
_SAMPLING = set(Sampling._fields)


class Cast:
    """Roles that name the same model share its weights. Without a judge of its own, the optimizer judges."""

    def __init__(self, actors: Mapping[str, Actor | None], *, guided: bool | None, is_judged: bool) -> None:
        self._actors = {role: actor for role, actor in actors.items() if actor is not None}
        self.models: dict[str, ChatModel] = {}
        opened: dict[str, ChatModel] = {}
        for role, actor in self._actors.items():
            if isinstance(actor, ChatModelConfig):
                key = actor.model_dump_json(exclude=_SAMPLING)
                self.models[role] = opened[key] = opened.get(key) or open_model(actor)
            else:
                self.models[role] = FunctionModel(actor, role)
        optimizer = self.models.get("optimizer")
        if guided and optimizer and not optimizer.is_local:
            raise InputError(
                "`search.guided` needs a local optimizer, whose reply can be begun for it. Remove it."
            )
        self.is_guided = bool(optimizer and optimizer.is_local) if guided is None else guided
        if is_judged and "judge" not in self.models:
            if optimizer is None:
                raise InputError("A task has a `rubric`, and there is no judge. Give a judge or an optimizer.")
            self.models["judge"] = optimizer

    def sampling(self, role: str) -> Sampling:
        default = ANSWERING if role == "base" else JUDGING
        if role == "optimizer":
            default = _GUIDED if self.is_guided else _WRITING
        actor = self._actors.get(role)
        return actor.sampling(default) if isinstance(actor, ChatModelConfig) else default

    def callers(self, database: sqlite3.Connection) -> dict[str, Caller]:
        return {role: Caller(model, self.sampling(role), database) for role, model in self.models.items()}

"""The evaluated model and its reference: how each is opened, renders a row, and is graded on tasks."""

import sqlite3
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from align.evaluation.config import EvalData
from align.evaluation.resolved import ModelSpec, ResolvedEvaluation
from lmbase.chat.calls import Caller
from lmbase.chat.notes import ReplyNotes
from lmbase.chat.opening import open_model
from lmbase.chat.prompting import check_can_be_sent, under_system
from lmbase.chat.requests import ANSWERING, ChatModel, Request
from lmbase.data.messages import Example, turn
from lmbase.data.rendering import Renderer
from lmbase.data.rows import Row
from lmbase.errors import InputError
from lmbase.models.hub import locate_model
from lmbase.progress import Progress
from lmbase.tasks.grading import Grader, Trial
from lmbase.tasks.metrics import Case, Grade
from lmbase.tasks.results import note_truncated
from lmbase.tasks.slots import fill_system
from lmbase.tasks.task import Task

if TYPE_CHECKING:
    from lmbase.chat.local import LocalModel


class EvaluatedModel:
    """A model under its system prompt. For a served one, `local` and `renderer` are None."""

    def __init__(self, spec: ModelSpec, backend: ChatModel, data: EvalData, variables: Mapping[str, str]) -> None:
        self.config, self.system, self.backend = spec.config, spec.system, backend
        self._filled = spec.system and fill_system(spec.system, variables)  # for the rows of `data`
        self.local: LocalModel | None = backend if backend.is_local else None  # type: ignore[assignment]
        self.renderer: Renderer | None = None
        if self.local:
            limit = min(data.max_length, self.local.context or data.max_length)
            self.renderer = Renderer(self.local.template, limit, verbatim=data.verbatim)

    @property
    def identity(self) -> str:
        name = self.local.source.identity if self.local else f"{self.config.base_url} {self.config.name}"
        return name if self.system is None else f"{name} under {self._filled!r}"

    def render(self, line: int, example: Example) -> tuple[Row, list[str]]:
        example = under_system(example, self._filled)
        if self.renderer:
            return self.renderer.render(line, example)
        check_can_be_sent(example)
        return Row(line, ()), []

    def request(self, example: Example, draw: str = "") -> Request:
        example = under_system(example, self._filled)
        chat = example.as_chat()
        tokens = tuple(self.renderer.prompt(example).tolist()) if self.renderer else ()
        return Request([turn(m["role"], m["content"]) for m in chat.prompt], draw, tokens=tokens)

    def trials(self, tests: Mapping[Task, Sequence[Case]]) -> list[Trial]:
        return [Trial(task, self.system or "", prompt, tests[task]) for task in tests for prompt in task.prompts]

    def grade(
        self,
        tests: Mapping[Task, Sequence[Case]],
        judge: Caller | None,
        database: sqlite3.Connection,
        progress: Progress,
        role: str,
        notes: ReplyNotes,
        limit_key: str,
    ) -> dict[Task, list[list[Grade]]]:
        caller = Caller(self.backend, self.config.sampling(ANSWERING), database)
        graded = Grader(caller, judge, progress).grade(self.trials(tests), f"Tasks, {role}")
        subject = f"task replies of the {role}"
        notes.add_replies(caller, subject, limit_key)
        if not self.local:
            note_truncated(notes, [grade for grades in graded for grade in grades], subject, limit_key)
        grades = iter(graded)
        return {task: [next(grades) for _ in task.prompts] for task in tests}


def open_models(resolved: ResolvedEvaluation) -> dict[str, EvaluatedModel]:
    """The model and any reference, by role. If they differ only in the system prompt, they share their weights."""
    own, variables = resolved.specs["model"], resolved.templates.variables
    model = EvaluatedModel(own, _open(own, resolved, None), resolved.data, variables)
    if not (spec := resolved.specs.get("reference")):
        return {"model": model}
    backend = model.backend if spec.config == model.config else _open(spec, resolved, model.local)
    reference = EvaluatedModel(spec, backend, resolved.data, variables)
    if reference.identity != model.identity:
        return {"model": model, "reference": reference}
    if resolved.recipe.reference:
        raise InputError("`reference` is the model itself, so nothing would differ. Remove it.")
    return {"model": model}  # a prompt search that kept its starting prompt


def _open(spec: ModelSpec, resolved: ResolvedEvaluation, trained: "LocalModel | None") -> ChatModel:
    config = spec.config
    if config.base_url:
        return open_model(config)
    from lmbase.chat.local import LocalModel
    from lmbase.models.loading import load_template

    if not spec.start_of:
        source = locate_model(config.name, config.revision, trust_remote_code=config.trust_remote_code)
        return LocalModel(source, load_template(source, resolved.data))
    assert trained
    source = spec.start_of.starting_model(trust_remote_code=config.trust_remote_code)
    if spec.start_of.recipe.lora:
        source = replace(source, quant=trained.source.quant, rounding=trained.source.rounding)
    return LocalModel(source, trained.template)

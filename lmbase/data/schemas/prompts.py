"""A file that is read for its prompts, which a model then answers. Any answers of its own are set aside."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from lmbase.data import layouts
from lmbase.data.config import Columns
from lmbase.data.layouts import Layout
from lmbase.data.messages import UNANSWERED, Chat, Example, Text, answered, as_words, to_turns, transcript, turn
from lmbase.data.records import Fields, Record, field_key
from lmbase.data.rows import PREFERENCES, PROMPTS, DataKind
from lmbase.data.schemas.files import FileSchema
from lmbase.errors import InputError, RowError, suggest
from lmbase.tasks import slots

_ANSWERS = ("completion", "output", "chosen")
_NAME = re.compile(r"[^\W\d][\w.-]*")  # Other text in braces, such as an example of JSON, is no placeholder.
_CONVERT = {layout.name: layout.convert for layout in layouts.LAYOUTS}


def _before_last_answer(row: Fields) -> Example:
    turns = layouts.turns_of(row)
    start = max((at + 1 for at, message in enumerate(turns) if message["role"] != "assistant"), default=0)
    return Chat(turns[:start], (turns[start:],) if turns[start:] else ())


def _is_conversation(answer: Any) -> bool:
    with suppress(RowError):
        return isinstance(answer, list) and bool(answer) and to_turns(answer)[0]["role"] != "assistant"
    return False


def _without_placeholder(example: Example) -> Example:
    none: Any = ()
    return replace(example, answers=none)


def _given_prompt(row: Fields) -> Example:
    """Some data sets repeat the prompt inside the answer, where it also has its system prompt."""
    if name := next((name for name in _ANSWERS if _is_conversation(row.get(name))), None):
        return _CONVERT["prompt and completion"]({**row, "completion": row[name]})
    return _without_placeholder(_CONVERT["prompts alone"](row))


def _instruction(row: Fields) -> Example:
    return _without_placeholder(_CONVERT["instructions alone"](row))


_TAKES = (*_ANSWERS, "rejected")
_ALPACA = (*_TAKES, "input", "history")
# A row that has several of these fields gives the prompt that training would read.
_LAYOUTS = (
    Layout("prompts", ("prompt",), _given_prompt, PROMPTS, _TAKES, lambda row: "completion" in row),
    Layout("messages", ("messages",), _before_last_answer, PROMPTS, _TAKES),
    Layout("instructions", ("instruction",), _instruction, PROMPTS, _ALPACA, lambda row: "output" in row),
    Layout("prompts", ("prompt",), _given_prompt, PROMPTS, _TAKES),
    Layout("instructions", ("instruction",), _instruction, PROMPTS, _ALPACA),
    Layout("implicit-prompt pairs", PREFERENCES.roles, _CONVERT["implicit-prompt pairs"], PROMPTS),
)
_TEMPLATED = Layout("prompt template", (), _given_prompt, PROMPTS, _ANSWERS)


class PromptSchema(FileSchema):
    """No field counts as unread, since a reward may read any of them."""

    def __init__(self, name: str, rows: Iterator[Record], columns: Columns, template: str | None) -> None:
        super().__init__(name, rows, columns, needs_labels=False, threshold=None)
        self._template, names = template, list(map(field_key, self.found))
        self._slots = slots.slots_in(template or "", names)
        for slot in slots.braced(template or ""):
            if slot not in names and _NAME.fullmatch(slot):
                raise InputError(
                    f"`data.prompt_template` has {{{slot}}}, but the fields of {name} are: {self._listed}."
                    + suggest(slot, self.found)
                )
        if template is not None and not self._slots:
            raise InputError(
                f"`data.prompt_template` names no field, so every row would get the same prompt. Put one in "
                f"braces, as in {{{(self.found or ['input'])[0]}}}."
            )

    def choose_layout(self, readable: Sequence[DataKind], kind: DataKind) -> None:
        if (layout := _TEMPLATED if self._template else self._best_fit(_LAYOUTS)) is None:
            field = (self.found or ["FIELD"])[0]
            raise InputError(
                f"{self._name} has no prompts. Its fields are: {self._listed}. Name the one that holds them, as "
                f"in `data.columns: {{prompt: {field}}}`, or build them with `data.prompt_template`, as in "
                f'"Question: {{{field}}}".'
            )
        if unused := self._unused_columns(layout):
            origin = "`data.prompt_template`" if self._template else f"`{layout.needs[0]}`"
            raise InputError(
                f"`data.columns.{unused[0]}` has no effect, because {self._name} is read for its prompts, which "
                f"come from {origin}. Remove it."
            )
        self.layout, self.known, self.unread, self.doubts = layout, {*self.found}, [], []
        self.identity = [layout.name, self.found, self.fields.columns, sorted(self.fields.taken), self._template]
        self._rows, self._mapped = [], []

    def is_unread(self, name: str) -> bool:
        return False

    def example(self, raw: Fields) -> Example:
        """The row's prompt, with a placeholder for the answer."""
        row = self._row(raw)
        example = self.layout.convert(row)
        if isinstance(example, Text):
            return layouts.with_context(answered(example, UNANSWERED), row, self.layout)
        if example.prompt and example.prompt[-1]["role"] == "assistant":
            raise RowError("the prompt ends in an assistant turn, so there is nothing to answer")
        unanswered = answered(replace(example, learn_history=False), [turn("assistant", UNANSWERED)])
        return layouts.with_context(unanswered, row, self.layout)

    def expected(self, raw: Fields) -> str | None:
        row = self._row(raw)
        mapped = [row.get(name) for name in _ANSWERS if name in self.fields.columns and name != "chosen"]
        is_bad = row.get("label") is False and "completion" in map(field_key, self.found)  # TRL's unpaired rows
        own = [] if is_bad else [*as_words(self.layout.convert(row))[1][:1], *map(row.get, _ANSWERS)]
        return next(filter(None, map(_answer_text, mapped or [*own, row.get("target")])), None)

    def _row(self, raw: Fields) -> Fields:
        row = layouts.checked(self.fields(raw), self.layout)
        if not self._template:
            return row
        given = {field_key(str(name)): "" if value is None else value for name, value in raw.items()}
        if missing := [slot for slot in self._slots if slot not in given]:
            raise RowError(f"`{missing[0]}` is missing")
        values = {slot: _as_text(given[slot]) for slot in self._slots}
        if not any(value.strip() for value in values.values()):
            raise RowError(f"`{self._slots[0]}` is empty")
        return {**row, "prompt": slots.fill(self._template, values)}


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _answer_text(answer: Any) -> str | None:
    if answer is None or answer != answer:  # pandas writes a missing value as NaN.
        return None
    if isinstance(answer, list | dict):
        with suppress(RowError):
            return transcript(to_turns(answer)[-1:])
    return _as_text(answer).strip()

"""The layouts that rows come in. A new one is a function and an entry in `LAYOUTS`."""

import json
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from os.path import commonprefix
from typing import Any, NamedTuple

from lmbase.data.messages import (
    Chat,
    Example,
    Text,
    Turns,
    is_learned,
    is_transcript,
    split_transcript,
    to_turns,
    turn,
    without_nulls,
)
from lmbase.data.readers import Record
from lmbase.errors import InputError, RowError, suggest

Fields = Mapping[str, Any]


class Layout(NamedTuple):
    name: str
    needs: tuple[str, ...]
    convert: Callable[[Fields], Example]
    pairs: bool


def _text(value: Any, name: str) -> str:
    if type(value) is int:  # An answer such as 42. A float or a boolean has lost its spelling.
        return str(value)
    if not isinstance(value, str):
        raise RowError(f"`{name}` is a {type(value).__name__}, not text")
    return value


def _turns(row: Fields, name: str, role: str) -> Turns:
    value = row[name]
    return to_turns(value) if isinstance(value, list | dict) else [turn(role, _text(value, name))]


def _explicit(row: Fields, *names: str) -> Example:
    if not any(isinstance(row[name], list | dict) for name in ("prompt", *names)):
        return Text(_text(row["prompt"], "prompt"), tuple(_text(row[name], name) for name in names))
    answers = tuple(_turns(row, name, "assistant") for name in names)
    prompt = _turns(row, "prompt", "user")
    if not all(answer and answer[0]["role"] != "assistant" for answer in answers):
        return Chat(prompt, answers)
    # The answers are whole conversations. UltraFeedback and its kin repeat the prompt inside them.
    said = "\n".join(message["content"] for message in answers[0])
    if missing := [message for message in prompt if message["content"].strip() not in said]:
        if any(message["role"] != "system" for message in missing):
            raise RowError("`prompt` differs from the one inside the answer's conversation")
        answers = tuple(missing + answer for answer in answers)
    return _implicit(dict(zip(names, answers, strict=True))) if len(names) == 2 else _conversation(answers[0])


def _implicit(row: Fields) -> Example:
    chosen, rejected = row["chosen"], row["rejected"]
    if chosen == rejected:
        raise RowError("chosen and rejected are the same")
    if isinstance(chosen, str) and isinstance(rejected, str):
        shared = commonprefix([chosen, rejected])
        dialogue = is_transcript(shared)
        start = split_transcript(shared) if dialogue else max(shared.rfind(" "), shared.rfind("\n"), 0)
        return Text(shared[:start], (chosen[start:], rejected[start:]), is_request=dialogue)
    chosen, rejected = to_turns(chosen), to_turns(rejected)
    differ = (index for index, (a, b) in enumerate(zip(chosen, rejected, strict=False)) if a != b)
    start = next(differ, min(len(chosen), len(rejected)))
    return Chat(chosen[:start], (chosen[start:], rejected[start:]))


def _conversation(turns: Turns) -> Chat:
    spoken = [index for index, message in enumerate(turns) if is_learned(message)]
    if not spoken:
        raise RowError("the conversation has no assistant turn to learn")
    return Chat(turns[: spoken[-1]], ([turns[spoken[-1]]],), learn_history=True)


def _alpaca(row: Fields, *names: str) -> Chat:
    if row.get("history"):
        raise RowError("`history` is not read; write such rows as `messages`")
    parts = (_text(row.get(name, ""), name) for name in ("instruction", "input"))
    request = "\n\n".join(part for part in parts if part.strip())
    return Chat([turn("user", request)], tuple([turn("assistant", _text(row[n], n))] for n in names))


_PAIR = ("chosen", "rejected")
# The first that fits wins. SFT falls back on the chosen side of pairs, so those come last.
LAYOUTS = (
    Layout("prompt and completion", ("prompt", "completion"), lambda r: _explicit(r, "completion"), False),
    Layout("messages", ("messages",), lambda r: _conversation(to_turns(r["messages"])), False),
    Layout("Alpaca", ("instruction", "output"), lambda r: _alpaca(r, "output"), False),
    Layout("explicit-prompt pairs", ("prompt", *_PAIR), lambda r: _explicit(r, *_PAIR), True),
    Layout("Alpaca pairs", ("instruction", *_PAIR), lambda r: _alpaca(r, *_PAIR), True),
    Layout("implicit-prompt pairs", _PAIR, _implicit, True),
)
_SAMPLE = 100


class Table:
    """Records with their layout recognised; `example` converts one of them."""

    def __init__(self, source: str, records: Sequence[Record], columns: Mapping[Any, str], *, pairs: bool):
        self.source, self.records, self.pairs = source, records, pairs
        self._renames = {field_key(theirs): ours for ours, theirs in columns.items()}
        rows = [record.fields for record in records[:_SAMPLE] if isinstance(record.fields, dict)]
        found = list(dict.fromkeys(name for row in rows for name in row))
        listed = ", ".join(map(repr, found[:20])) or "none"
        for theirs in self._renames.keys() - set(map(field_key, found)):
            raise InputError(
                f"`data.columns` names {theirs!r}, but the fields of {source} are: {listed}."
                + suggest(theirs, found)
            )
        usable = [layout for layout in LAYOUTS if layout.pairs or not pairs]
        fits = Counter(self._first_fit(usable, self._fields(row)) for row in rows)
        del fits[None]
        if not fits:
            raise InputError(
                f"{source} is in no layout that this task reads. Its fields are: {listed}. It needs "
                + ", or ".join(" + ".join(layout.needs) for layout in usable)
                + ". Name yours in `data.columns`, as in {prompt: question}."
            )
        self.layout = next(layout for layout, _ in fits.most_common(1) if layout)
        for ours in set(columns) - {*self.layout.needs, "system"}:
            if not (ours == "input" and "instruction" in self.layout.needs):
                raise InputError(
                    f"`data.columns.{ours}` has no effect: {source} is read as {self.layout.name} "
                    f"({' + '.join(self.layout.needs)}). Remove it, or name the other fields of its layout."
                )

    @staticmethod
    def _first_fit(layouts: list[Layout], row: Fields) -> Layout | None:
        return next((layout for layout in layouts if all(name in row for name in layout.needs)), None)

    def _fields(self, raw: dict[str, Any]) -> Fields:
        row = {field_key(name): value for name, value in raw.items() if value is not None}
        taken = set(self._renames.values())
        return {self._renames.get(k, k): v for k, v in row.items() if k in self._renames or k not in taken}

    def example(self, record: Record) -> Example:
        if not isinstance(record.fields, dict):
            raise RowError("the row is not an object with named fields")
        row = self._fields(record.fields)
        for name in self.layout.needs:
            if name not in row:
                raise RowError(f"`{name}` is missing")
        if row.get("image") or row.get("images"):
            raise RowError("the row has images, and Trimtab trains on text only")
        if str(row.get("label")).lower() == "false" and not self.layout.pairs:
            raise RowError("`label` marks the answer as a bad one")
        example = self.layout.convert(row)
        if not self.pairs:
            example = replace(example, answers=example.answers[:1])  # type: ignore[arg-type]
        return _with_context(example, row)


def field_key(name: str) -> str:
    return name.strip().lower()


def _with_context(example: Example, row: Fields) -> Example:
    """Adds the fields that any layout may have: `system`, `tools` and `chat_template_kwargs`."""
    system = _text(row.get("system", ""), "system")
    arguments = _structure(row, "chat_template_kwargs", dict)
    if tools := _structure(row, "tools", list):
        arguments["tools"] = tools
    if not system.strip() and not arguments:
        return example
    chat = example.as_chat() if isinstance(example, Text) else example
    prompt = chat.prompt
    if system.strip() and prompt[:1] != [turn("system", system)]:
        if prompt and prompt[0]["role"] == "system":
            raise RowError("`system` differs from the conversation's own system message")
        prompt = [turn("system", system), *prompt]
    return replace(chat, prompt=prompt, template_arguments=arguments)


def _structure(row: Fields, name: str, kind: type) -> Any:
    value = row.get(name) or kind()
    try:
        value = json.loads(value) if isinstance(value, str) else without_nulls(value)
    except (json.JSONDecodeError, RecursionError) as error:
        raise RowError(f"`{name}` is not valid JSON") from error
    if not isinstance(value, kind):
        raise RowError(f"`{name}` is not a {kind.__name__}")
    return value

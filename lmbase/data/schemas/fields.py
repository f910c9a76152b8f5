"""Gives a row's fields Trimtab's names, by `data.columns` and the usual aliases."""

from collections.abc import Sequence
from typing import Any

from lmbase.data.config import Columns, named_in
from lmbase.data.layouts import ALIASES, PROMPT_FIELDS
from lmbase.data.records import Fields, field_key


class FieldMapping:
    def __init__(self, columns: Columns, rows: Sequence[Fields]) -> None:
        """`rows` are the first of a file."""
        # The fields of `ignore` are taken, and given to nothing.
        self.columns = {str(ours): theirs for ours, theirs in columns.items() if ours != "ignore"}
        self.taken = {field_key(name) for theirs in columns.values() for name in named_in(theirs)}
        names = {field_key(str(name)) for row in rows for name in row} - self.taken | self.columns.keys()
        is_text = all(isinstance(value, str | None) for value in _values_of("input", rows))
        self._input_is_prompt = is_text and "input" in names and not names & PROMPT_FIELDS
        inputs = _values_of(str(self.columns["input"]), rows) if "input" in self.columns else []
        given = [value for value in inputs if value is not None]
        self.joins_passages = bool(given) and all(_joined(value) is not None for value in given)

    def __call__(self, raw: Fields) -> Fields:
        given = {field_key(str(name)): value for name, value in raw.items() if value is not None}
        row = {name: value for name, value in given.items() if name not in self.taken}
        if isinstance(nested := row.get("input"), dict):  # OpenAI's pairs have their messages and tools there.
            row |= {field_key(name): value for name, value in nested.items() if value is not None}
        for ours, theirs in self.columns.items():
            values = [given.get(field_key(name)) for name in named_in(theirs)]
            row[ours] = values if isinstance(theirs, list) else values[0]
            if row[ours] is None:
                del row[ours]
        for ours, others in ALIASES.items():
            for other in others if ours not in self.columns else ():
                if other in row:
                    row.setdefault(ours, row[other])
        if self.joins_passages and (joined := _joined(row.get("input"))) is not None:
            row["input"] = joined
        if self._input_is_prompt and "input" in row:
            row["instruction"] = row.pop("input")
        return row


def _values_of(name: str, rows: Sequence[Fields]) -> list[Any]:
    return [value for row in rows for key, value in row.items() if field_key(str(key)) == field_key(name)]


def _joined(passages: Any) -> str | None:
    """A list of passages as one text. A passage is a text or a list of lines. None for anything else."""
    if not isinstance(passages, list):
        return None
    lines = [passage if isinstance(passage, list) else [passage] for passage in passages]
    is_text = all(isinstance(line, str) for own in lines for line in own)
    return "\n\n".join(map("\n".join, lines)) if is_text else None

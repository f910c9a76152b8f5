"""A row as it was read, its location in the source, and notes on why it was truncated or dropped."""

from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from lmbase.errors import InputError

MAX_ROW_CHARACTERS = 4_000_000
Fields = Mapping[str, Any]
Rows = Iterator[tuple[int, Any]]  # each row's line number and fields


class Record(NamedTuple):
    line: int  # Where the row starts, from 1. Parquet files and Hub datasets count rows.
    fields: Any
    file: str = ""  # set only if the source has several files


class Struct(dict[str, Any]):
    """An object from an Arrow column. A null in it may be padding, for a key that only other rows have."""


class RowNote(NamedTuple):
    """Why one row was truncated or dropped."""

    line: int
    reason: str
    file: str = ""

    def as_json(self) -> dict[str, Any]:
        return place_of(self) | {"reason": self.reason}


class Placed(Protocol):
    @property
    def line(self) -> int: ...

    @property
    def file(self) -> str: ...


def place_of(row: Placed) -> dict[str, Any]:
    return {"file": row.file, "line": row.line} if row.file else {"line": row.line}


def in_words(place: Mapping[str, Any]) -> str:
    return f"line {place['line']}" + (f" of {place['file']}" if "file" in place else "")


def where(row: Placed) -> str:
    return in_words(place_of(row))


def too_long(path: Path, line: int) -> InputError:
    return InputError(f"{path}, line {line}: the row is over {MAX_ROW_CHARACTERS:,} characters. Split it.")


def field_key(name: str) -> str:
    return name.strip().lower()


def commonest(dropped: list[RowNote]) -> str:
    """The five most common reasons, each with its count and first row, as lines to append to a message."""
    first = {note.reason: note for note in reversed(dropped)}
    return "".join(
        f"\n  dropped {where(first[reason])}{f' and {count - 1} more' if count > 1 else ''}: {reason}"
        for reason, count in Counter(note.reason for note in dropped).most_common(5)
    )

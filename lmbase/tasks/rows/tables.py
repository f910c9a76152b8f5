"""The rows of a task as they were given: in files, in lists or in data frames."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from lmbase.data.records import Record, field_key
from lmbase.data.sources import read
from lmbase.errors import InputError

Rows = str | os.PathLike[str] | Iterable[Mapping[str, Any]]
Table = tuple[str, list[Record]]  # the name of the source, and its rows


def read_tables(name: str, given: Mapping[str, Rows]) -> dict[str, Table]:
    """`given` maps some keys of the task, such as `train`, to their values."""
    tables = {}
    for part, rows in given.items():
        if not isinstance(rows, str | os.PathLike):
            tables[part] = f"`{part}`", _numbered(rows)
            continue
        path, records = os.fspath(rows), read(os.fspath(rows))
        # BIG-Bench Hard nests its rows under `examples`, and MetaSPO's own data under `train` and `test`.
        whole = by_name(records[0].fields) if len(records) == 1 else {}
        nested = ("tools",) if part == "tools" else ("examples", "train", "test")
        lists = {key: whole[key] for key in nested if isinstance(whole.get(key), list)}
        if lists and not lists.keys() & {part, "examples"}:
            raise InputError(f"Task {name}: {path} has no `{part}` list. Pass the file as `{next(iter(lists))}`.")
        tables[part] = path, _numbered(lists.get(part, lists.get("examples", []))) if lists else records
        if part == "train" and lists.get("test"):
            tables["test"] = path, _numbered(lists["test"])
    for source, records in tables.values():
        if not records:
            raise InputError(f"Task {name}: {source} has no rows.")
    return tables


def _numbered(rows: Iterable[Any]) -> list[Record]:
    rows = rows.to_dict("records") if hasattr(rows, "iterrows") else rows  # type: ignore[attr-defined]
    return [Record(number, row) for number, row in enumerate(rows, 1)]


def by_name(row: Any) -> dict[str, Any]:
    return {field_key(str(key)): value for key, value in row.items()} if isinstance(row, Mapping) else {}


def listed(fields: Sequence[str]) -> str:
    return ", ".join(fields[:20]) or "no named fields"

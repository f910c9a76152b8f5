"""How the first release read a row. A run that it began is read so again, to resume or to find its held-out rows.

That release left out every null of a message, knew fewer roles and fewer spellings of a verdict, and read no flag
on a turn but `weight`, `loss_weight` and `train`.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from lmbase.data.layouts import Layout
from lmbase.data.messages import MAX_NESTING, structure
from lmbase.data.records import Fields, Struct, field_key
from lmbase.errors import RowError

_LABELS = {"false": False, "0": False, "true": True, "1": True}
_LATER_ROLES = ("tool_call", "tool_response")


def reads_labels(rows: Sequence[Fields], layout: Layout) -> bool:
    is_known = all(field_key(str(row["label"])) in _LABELS for row in rows if "label" in row)
    return is_known and "label" in layout.takes


def verdict(row: Fields, *, reads_labels: bool) -> bool | None:
    return _LABELS.get(field_key(str(row.get("kto_tag", row.get("label") if reads_labels else None))))


def doubts(verdict_fields: Iterable[str], *, reads_labels: bool) -> list[str]:
    return [
        f"the field `{name}` looks like a verdict, but an earlier Trimtab began this run without reading it, so "
        "bad answers are trained on too; to leave them out, set `output` to a new folder"
        for name in sorted(verdict_fields)
        if name != "kto_tag" and not (name == "label" and reads_labels)
    ]


def as_read(row: Fields, layout: Layout) -> Fields:
    if "messages" in layout.needs and isinstance(row["messages"], str):
        row = {**row, "messages": structure(row, "messages", list)}
    return {name: _as_structs(value, 0) if name in _read_by(layout) else value for name, value in row.items()}


def _read_by(layout: Layout) -> tuple[str, ...]:
    return (*layout.needs, "tools", "chat_template_kwargs")


def _as_structs(value: Any, depth: int) -> Any:
    if depth > MAX_NESTING + 1:  # The row is dropped for that later.
        return value
    if isinstance(value, list):
        return [_as_structs(item, depth + 1) for item in value]
    if not isinstance(value, dict):
        return value
    if depth <= 1 and (role := field_key(str(value.get("role", value.get("from"))))) in _LATER_ROLES:
        raise RowError(f"a message has the unknown role {role!r}")
    return Struct((key, _as_structs(item, depth + 1)) for key, item in value.items())

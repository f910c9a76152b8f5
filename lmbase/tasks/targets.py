"""Reading a row's target field, which may hold one answer, a list of right answers, or a structured value."""

import json
from contextlib import suppress
from typing import Any

from lmbase.errors import RowError
from lmbase.tasks.structured import json_values


def text_of(value: Any) -> str:
    """A field's value as text. A structured value becomes JSON."""
    value = _plain(value)
    if value is None or value != value:  # A data frame's empty cell is NaN.
        return ""
    if not isinstance(value, bool | list | dict):
        return str(value)
    try:
        return json.dumps(
            value, ensure_ascii=False, default=lambda v: _plain(v) if hasattr(v, "tolist") else str(v)
        )
    except RecursionError as error:
        raise RowError("a field is nested too deeply") from error


def _plain(value: Any) -> Any:
    """A data frame holds lists as arrays."""
    return value.tolist() if hasattr(value, "tolist") else value


def listed(value: Any) -> list[str]:
    """The text of each item of a list, or else of the value itself."""
    value = _plain(value)
    texts = (text_of(item).strip() for item in (value if isinstance(value, list | tuple) else [value]))
    return list(filter(None, texts))


def whole(value: Any) -> list[str]:
    """For the metrics to which a list is one JSON array."""
    return listed(text_of(list(value) if isinstance(value, tuple) else value))


def right_answers(value: Any, field: str) -> list[str]:
    """Like `listed`, but it also unpacks the answers of SQuAD and TriviaQA, and a list in a spreadsheet's cell."""
    if isinstance(value, str) and field in ("answers", "targets") and value.lstrip().startswith("["):
        value = structure(value)
    return [answer for text in listed(value) for answer in _unpacked(text)]


def _unpacked(text: str) -> list[str]:
    if not text.startswith("{") or not isinstance(value := structure(text), dict):
        return [text]
    if "text" in value and ("answer_start" in value or (len(value) == 1 and isinstance(value["text"], list))):
        return list(dict.fromkeys(listed(value["text"])))
    if {"value", "aliases", "normalized_aliases"} <= value.keys():
        return list(dict.fromkeys(listed(value["value"]) + listed(value["aliases"])))
    return [text]


def structure(text: str) -> Any:
    """The value of a cell that holds JSON or, as pandas writes it, Python. Any other text is returned as it is."""
    with suppress(ValueError):
        return json_values.parse(text)
    with suppress(ValueError):
        return json_values.from_python(text)
    return text

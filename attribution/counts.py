"""How many rows to drop or keep: a number, a percentage of the indexed rows, or `auto`."""

import logging
import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from pydantic import BeforeValidator

from lmbase.errors import InputError
from lmbase.section import SettingError

log = logging.getLogger(__name__)
AUTO = "auto"
SUSPECT = 0.5  # the audit score from which a row is a suspect
_FORM = re.compile(r"(\d{1,12})|(\d{0,3}\.?\d{1,9}) ?%")
_EXPECTED = "must be a whole number of at least 1, a percentage such as 10%, or auto."


def _parsed(count: object) -> int | str | None:
    text = str(int(count) if isinstance(count, float) and count.is_integer() else count).strip().lower()
    if not (found := _FORM.fullmatch(text)):
        return AUTO if text == AUTO else None
    if found[1]:
        return int(found[1]) or None
    return f"{found[2]}%" if 0 < float(found[2]) <= 100 else None


def checked(count: object, name: str) -> int | str:
    """Returns the count in its standard form. `name` is what the message calls it."""
    if (parsed := _parsed(count)) is None:
        raise InputError(f"{name} is {count!r}, but {_EXPECTED}")
    return parsed


def _checked_setting(count: object) -> int | str:
    if (parsed := _parsed(count)) is None:
        raise SettingError("", f"is {count!r}, but {_EXPECTED}")
    return parsed


RowCount = Annotated[int | str, BeforeValidator(_checked_setting)]


def number_of(count: int | str, rows: int) -> int | None:
    """How many of `rows` rows a checked count stands for, or None if it is `auto`."""
    if isinstance(count, int):
        return count
    return None if count == AUTO else max(round(rows * float(count.removesuffix("%")) / 100), 1)


def worst_rows(audited: Sequence[Mapping[str, Any]], count: int | str) -> list[int]:
    """The numbers of the first `count` of all the rows of an audit. With `auto`, they are the suspects."""
    if (number := number_of(count, len(audited))) is None:
        return [entry["row"] for entry in audited if entry["score"] >= SUSPECT]
    if number >= len(audited):
        raise InputError(f"Cannot drop {number} rows, because the index has {len(audited)}. Ask for fewer.")
    rows = [entry["row"] for entry in audited[:number] if entry["score"] > 0]
    if len(rows) < number:
        log.warning(f"The copy leaves out {len(rows):,} rows, not {number:,}, because no check ranks the others")
    return rows

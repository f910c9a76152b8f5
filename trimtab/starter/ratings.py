"""Guesses which field judges each answer, and which of its ratings count as good."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from lmbase.data.records import Fields, field_key
from lmbase.data.verdicts.labels import likely_label
from lmbase.data.verdicts.spellings import as_number, filled
from lmbase.data.verdicts.turns import notes_in

_RATING = re.compile(r"(?<![a-z])(rating|stars|csat)(?![a-z])")
_TOPS_OF_SCALES = (1, 5, 10, 100)


class Judgements:
    def __init__(self, rows: Sequence[Fields]) -> None:
        self._rows = [{field_key(name): value for name, value in row.items()} for row in rows]

    def _values(self) -> Iterator[tuple[str, Any]]:
        for row in self._rows:
            for own in (row, *({"messages": notes} for notes in notes_in(row))):
                yield from filled(own)

    def rating_field(self) -> str | None:
        rated = (name for name, value in self._values() if _RATING.search(name) and as_number(value) is not None)
        return next(rated, None)

    def likely_field(self) -> str | None:
        return self.rating_field() or likely_label(self._rows)

    def lowest_good(self, field: str) -> float | None:
        """The lowest rating above the middle of the smallest usual scale that holds them all."""
        numbers = (as_number(value) for name, value in self._values() if name == field_key(field))
        if not (ratings := {number for number in numbers if number is not None}):
            return None
        top = next((top for top in _TOPS_OF_SCALES if top >= max(ratings)), max(ratings))
        bottom = -top if min(ratings) < 0 else 0 if top == 1 else 1
        return min((rating for rating in ratings if 2 * rating > bottom + top), default=None)

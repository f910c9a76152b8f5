"""Records with the layout of each of their files recognised."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import groupby, islice
from typing import Any, Literal, Self

from lmbase.data.candidates import check_votes
from lmbase.data.config import Columns, Source, named_in
from lmbase.data.layouts import ALIASES, CONTEXT, LAYOUTS, PROMPTS, Fields, Layout, with_context, with_turns_parsed
from lmbase.data.messages import Example, is_transcript
from lmbase.data.records import Record, field_key
from lmbase.data.sources import files_of, name_of, read
from lmbase.errors import InputError, LeftOut, RowError, suggest

# `either` is pairs where every file has them. `queries` and `any` add prompts alone to `answers` and `either`.
Wanted = Literal["pairs", "answers", "either", "queries", "any"]
_SAMPLE = 100
_ASKING = {"prompt", "instruction", "messages", *ALIASES["instruction"], *ALIASES["messages"]}
# Left unread, one of these more likely holds part of the example than a note on it.
_TELLING = {"input", "context", "history", "label", "thinking", "scores", "ranks", "votes"}
_BAD, _GOOD = {"false", "0"}, {"true", "1"}


class _Reading:
    """How one file's fields are understood."""

    def __init__(self, name: str, records: Sequence[Record], columns: Columns) -> None:
        self._name, self._columns = name, {str(ours): theirs for ours, theirs in columns.items()}
        self._rows = [record.fields for record in records if isinstance(record.fields, dict)]
        self.found = list(dict.fromkeys(str(name) for row in self._rows for name in row))
        self._listed = ", ".join(map(repr, self.found[:20])) or "none"
        self._taken = {field_key(name) for theirs in columns.values() for name in named_in(theirs)}
        known = set(map(field_key, self.found))
        if absent := [own for names in columns.values() for own in named_in(names) if field_key(own) not in known]:
            raise InputError(
                f"`data.columns` names {absent[0]!r}, but the fields of {name} are: {self._listed}."
                + suggest(absent[0], self.found)
            )
        names = known - self._taken | self._columns.keys()
        is_text = all(
            isinstance(v, str | None) for row in self._rows for k, v in row.items() if field_key(k) == "input"
        )
        self._asks_in_input = is_text and "input" in names and not names & _ASKING

    def fields(self, raw: Mapping[str, Any]) -> Fields:
        given = {field_key(str(name)): value for name, value in raw.items() if value is not None}
        row = {name: value for name, value in given.items() if name not in self._taken}
        if isinstance(nested := row.get("input"), dict):  # OpenAI's pairs have their messages and tools there.
            row |= {field_key(name): value for name, value in nested.items() if value is not None}
        for ours, theirs in self._columns.items():
            values = [given.get(field_key(name)) for name in named_in(theirs)]
            row[ours] = values if isinstance(theirs, list) else values[0]
            if row[ours] is None:
                del row[ours]
        for ours, others in ALIASES.items():
            for other in others if ours not in self._columns else ():
                if other in row:
                    row.setdefault(ours, row[other])
        if self._asks_in_input and "input" in row:
            row["instruction"] = row.pop("input")
        return row

    def fit(self, layouts: Sequence[Layout]) -> Layout | None:
        """What fits the most rows. One that uses the `columns` comes before one that does not."""
        ordered = sorted(layouts, key=lambda layout: bool(self._idle(layout)))
        rows = map(self.fields, self._rows)
        fits = Counter(next((layout for layout in ordered if layout.fits(row)), None) for row in rows)
        return next((layout for layout, _ in fits.most_common() if layout), None)

    def has_pairs(self) -> bool:
        """A stray pair among rows with one answer does not make a file of pairs."""
        rows = map(self.fields, self._rows)
        most = Counter(max((layout.answers for layout in LAYOUTS if layout.fits(row)), default=0) for row in rows)
        return most[2] >= max(most[1], 1)

    def _idle(self, layout: Layout) -> list[str]:
        return [ours for ours in self._columns if ours not in layout.needs + layout.takes + CONTEXT]

    def settle(self, layout: Layout | None, wants_pairs: bool) -> Layout:
        if layout is None:
            raise InputError(
                f"{self._name} is in no layout that this task reads. Its fields are: {self._listed}. "
                + self._advice(wants_pairs)
            )
        if idle := self._idle(layout):
            raise InputError(
                f"`data.columns.{idle[0]}` has no effect: {self._name} is read as {layout.name} "
                f"({' + '.join(layout.needs)}). Remove it, or name the other fields of its layout."
            )
        rows = list(map(self.fields, self._rows))
        if "votes" in layout.takes:
            check_votes(self._name, rows)
        self._has_verdicts = {str(row["label"]).strip().lower() for row in rows if "label" in row} <= _BAD | _GOOD
        self._note_unread(layout)
        return layout

    def _note_unread(self, layout: Layout) -> None:
        used = [name for name in layout.needs + layout.takes + CONTEXT if name != "label" or self._has_verdicts]
        found = set(map(field_key, self.found)) - self._taken
        names = ([name for name in (ours, *ALIASES.get(ours, ())) if name in found] for ours in used)
        read = {own[0] for ours, own in zip(used, names, strict=True) if own and ours not in self._columns}
        read |= (
            self._taken | {"kto_tag"} | ({"input"} if "messages" in used and "messages" not in found else set())
        )
        self.unread = [name for name in self.found if field_key(name) not in read]
        filled = [name for name in self.unread if any(row.get(name) not in (None, "", []) for row in self._rows)]
        telling = _TELLING | (set() if "messages" in used else _ASKING)
        self.doubts = [
            f"`{name}` is not read as part of {layout.name}" for name in filled if field_key(name) in telling
        ]
        first = self.fields(self._rows[0]).get("chosen")
        if (
            layout.needs == ("chosen", "rejected")
            and filled
            and isinstance(first, str)
            and not is_transcript(first)
        ):
            self.doubts.append(
                "the prompt is taken to be what chosen and rejected start with; if it is in "
                f"{', '.join(map(repr, filled[:5]))}, name that in `data.columns`"
            )

    def is_marked_bad(self, row: Fields, layout: Layout) -> bool:
        verdict = row.get("kto_tag", row.get("label") if "label" in layout.takes and self._has_verdicts else None)
        return layout.answers == 1 and str(verdict).strip().lower() in _BAD

    def _advice(self, wants_pairs: bool) -> str:
        if not wants_pairs:
            return "Name yours in `data.columns`, as in {prompt: FIELD, completion: FIELD} or {text: FIELD}."
        advice = (
            "A pair needs prompt + chosen + rejected. Name yours in `data.columns`, as in {prompt: FIELD, chosen: "
            "FIELD, rejected: FIELD}; or give {candidates: [FIELD, FIELD]} with `scores`, `ranks` or `votes`."
        )
        return advice + (" These rows have one answer each, which `task: sft` reads." if self.fit(LAYOUTS) else "")


class Table:
    """`example` converts one of its records."""

    def __init__(
        self,
        source: str,
        records: Sequence[Record],
        columns: Columns,
        wanted: Wanted,
        own_columns: Mapping[str, Columns] | None = None,
    ) -> None:
        """`own_columns` are those of files that do not go by `columns`."""
        self.source, self.records = source, records
        self._readings = {
            file: _Reading(file or source, list(islice(rows, _SAMPLE)), (own_columns or {}).get(file, columns))
            for file, rows in groupby(records, key=lambda record: record.file)
        }
        self.pairs = wanted == "pairs" or (
            wanted in ("either", "any") and all(reading.has_pairs() for reading in self._readings.values())
        )
        usable = [layout for layout in LAYOUTS if layout.answers == 2 or not self.pairs]
        if wanted in ("queries", "any") and not self.pairs:
            at = [layout.name for layout in usable].index("messages")
            usable = [*usable[:at], PROMPTS[0], *usable[at:], *PROMPTS[1:]]
        self._layouts = {
            file: reading.settle(reading.fit(usable), self.pairs) for file, reading in self._readings.items()
        }
        self.fields = list(dict.fromkeys(name for reading in self._readings.values() for name in reading.found))
        self.unread = list(dict.fromkeys(name for reading in self._readings.values() for name in reading.unread))
        self.doubts = list(dict.fromkeys(doubt for reading in self._readings.values() for doubt in reading.doubts))

    @classmethod
    def read(cls, source: Source, limit: int | None, columns: Columns, wanted: Wanted) -> Self:
        parts = source if isinstance(source, list) else []
        own = {f.name: theirs for f in files_of(source) if parts and (theirs := parts[f.part].columns) is not None}
        return cls(name_of(source), read(source, limit), columns, wanted, own)

    @property
    def layout(self) -> str:
        """In words."""
        names = (
            layout.name + (", chosen side" if layout.answers == 2 and not self.pairs else "")
            for layout in self._layouts.values()
        )
        return "; ".join(dict.fromkeys(names))

    def has_answer(self, record: Record) -> bool:
        return self._layouts[record.file].answers > 0

    def example(self, record: Record) -> Example:
        if not isinstance(record.fields, dict):
            raise RowError("the row is not an object with named fields")
        row, layout = self._readings[record.file].fields(record.fields), self._layouts[record.file]
        for name in layout.needs:
            if name not in row:
                raise RowError(f"`{name}` is missing")
        if row.get("image") or row.get("images"):
            raise RowError("the row has images, and Trimtab trains on text only")
        if self._readings[record.file].is_marked_bad(row, layout):
            raise LeftOut("its label marks the answer as a bad one")
        example = layout.convert(with_turns_parsed(row))
        if not self.pairs:
            example = replace(example, answers=example.answers[:1])  # type: ignore[arg-type]
        return with_context(example, row, layout)

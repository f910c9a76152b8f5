"""The data report: renders a table, and records each truncated or dropped row with its line and the reason."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

from lmbase.data.messages import Chat, Example
from lmbase.data.records import Record, RowNote, commonest, in_words, place_of, where
from lmbase.data.rows import LABELLED, RANKINGS, Row
from lmbase.data.tables import Table, TableSchema
from lmbase.errors import InputError, LeftOut, RowError

log = logging.getLogger(__name__)
MAX_LISTED = 10_000  # `run.json` names this many dropped rows, and this many truncated ones.
_BATCH_ROWS, _MAX_UNREAD = 128, 100


class Renders(Protocol):
    def as_rendered(self, example: Example) -> Example:
        return example

    def expect(self, examples: Iterable[Example]) -> None:
        """A hint that these are rendered next."""
        return

    def unread_keys(self, example: Example) -> Iterable[str]:
        """The keys of the example's messages that have no effect."""
        return ()

    def render(self, line: int, example: Example) -> tuple[Row, list[str]]: ...


class RenderedRecord(NamedTuple):
    record: Record
    example: Example | None  # This and `row` are None if the record was dropped.
    row: Row | None
    note: str  # why it was dropped or truncated, if it was


@dataclass
class Observations:
    """What rendering found out about a source as a whole."""

    faults: int = 0  # dropped rows that count toward `max_dropped`
    uses_template: bool = False
    unread: list[str] = field(default_factory=list)  # keys of messages, and fields that only later rows have
    answers: int = 0  # in the kept rows
    bad_answers: int = 0
    remarks: dict[str, dict[str, Any]] = field(default_factory=dict)  # each one's first place and count of `rows`

    def add(self, other: "Observations") -> None:
        self.faults += other.faults
        self.uses_template |= other.uses_template
        self.note_unread(other.unread)
        self.answers += other.answers
        self.bad_answers += other.bad_answers
        for remark, found in other.remarks.items():
            self.remarks.setdefault(remark, found | {"rows": 0})["rows"] += found["rows"]

    def note_kept(self, record: Record, example: Example) -> None:
        self.uses_template |= isinstance(example, Chat)
        self.answers += len(example.answers)
        self.bad_answers += example.labels.count(False)
        for remark in example.remarks:
            self.remarks.setdefault(remark, place_of(record) | {"rows": 0})["rows"] += 1

    def note_unread(self, names: Iterable[str]) -> None:
        for name in names:
            if len(self.unread) < _MAX_UNREAD and name not in self.unread:
                self.unread.append(name)


@dataclass
class DataReport:
    schema: TableSchema
    rows: Sequence[Row]
    numbers: Any  # a sequence with each kept row's index among those read, from 0
    truncated: list[RowNote]
    dropped: list[RowNote]
    seen: Observations

    @property
    def read(self) -> int:
        return len(self.rows) + len(self.dropped)

    @property
    def uses_template(self) -> bool:
        return self.seen.uses_template

    @property
    def unread(self) -> list[str]:
        return list(dict.fromkeys(self.schema.unread + self.seen.unread))

    def as_json(self, most: int | None = None) -> dict[str, Any]:
        """With `most`, only that many rows of each kind are listed, and the other dropped rows are counted."""
        unlisted = Counter(note.reason for note in self.dropped[most:]) if most else None
        return {
            "source": self.schema.source,
            "layout": self.schema.layout,
            "unread_fields": self.unread,
            "doubts": self.schema.doubts,
            "read": self.read,
            "kept": len(self.rows),
            "truncated": len(self.truncated),
            "cut": [note.as_json() for note in self.truncated[:most]],
            "dropped": [note.as_json() for note in self.dropped[:most]],
            **({"also_dropped": dict(unlisted.most_common(most))} if unlisted else {}),
            **self._feedback(),
        }

    @property
    def has_unlisted_notes(self) -> bool:
        return max(len(self.dropped), len(self.truncated)) > MAX_LISTED

    def all_notes(self, split: str) -> Iterator[dict[str, Any]]:
        for fate, notes in (("dropped", self.dropped), ("truncated", self.truncated)):
            yield from ({"split": split, "was": fate} | note.as_json() for note in notes)

    def _feedback(self) -> dict[str, Any]:
        """The counts of labels or candidates in the kept rows."""
        seen, found = self.seen, dict[str, Any]()
        if self.schema.kind == LABELLED:
            counts = {"good": seen.answers - seen.bad_answers, "bad": seen.bad_answers}
            found["labels"] = counts | {"fields": self.schema.label_fields}
        elif self.schema.kind == RANKINGS:
            found["candidates"] = seen.answers
        if seen.remarks:
            found["remarks"] = [own | {"reason": remark} for remark, own in seen.remarks.items()]
        return found

    def show(self) -> None:
        log.log(
            logging.WARNING if self.truncated or self.dropped else logging.INFO,
            f"{self.schema.source} (layout: {self.schema.layout}): {self.read} rows read, {len(self.rows)} kept "
            f"({len(self.truncated)} of them truncated), {len(self.dropped)} dropped"
            + (f"\n  ignored fields: {', '.join(self.unread[:20])}" if self.unread else "")
            + "".join(f"\n  {line}" for line in feedback_notes(self._feedback()))
            + commonest(self.dropped)
            + "".join(f"\n  truncated {where(note)}: {note.reason}" for note in self.truncated[:3]),
        )
        for doubt in self.schema.doubts:
            log.warning(f"{self.schema.source}: {doubt}")

    def check(self, max_dropped: float) -> None:
        # Most rows of a log may be unrated, and must not hide that most of the rated ones are broken.
        wanted = len(self.rows) + self.seen.faults if self.schema.kind == LABELLED else self.read
        if self.rows and self.seen.faults <= max_dropped * wanted:
            return
        if self.schema.is_generated and not self.seen.faults:
            raise InputError(
                f"{self.schema.source}: no row has candidates to train on.{commonest(self.dropped)}\nRead the "
                "samples in its report. Then change the reward, raise `generation.n`, or use other prompts."
            )
        fields = ", ".join(map(repr, self.schema.fields[:20]))
        fix = f"raise `max_dropped` (now {max_dropped:g}) to continue without them"
        is_too_long = all("`max_length`" in note.reason for note in self.dropped)
        first = "Raise `data.max_length`" if is_too_long else "Fix the rows"
        raise InputError(
            f"{self.schema.source}: {len(self.dropped)} of {self.read} rows cannot be used."
            f"{commonest(self.dropped)}\nThe fields are {fields}, read in the layout '{self.schema.layout}'. "
            f"{first}, or {fix if self.rows else 'map the right fields in `data.columns`'}."
        )


def feedback_notes(data_report: Mapping[str, Any]) -> Iterator[str]:
    """What a report's JSON says about labels and candidates, as lines to print."""
    if labels := data_report.get("labels"):
        origin = f", from {' and '.join(labels['fields'][:5])}" if labels["fields"] else ""
        yield f"labels: {labels['good']:,} good and {labels['bad']:,} bad answers{origin}"
    if candidates := data_report.get("candidates"):
        yield f"candidates: {candidates:,} in all"
    for remark in data_report.get("remarks", ()):
        more = f" and {remark['rows'] - 1:,} more" if remark["rows"] > 1 else ""
        yield f"kept {in_words(remark)}{more}: {remark['reason']}"


def render_table(table: Table, renderer: Renders, max_dropped: float) -> DataReport:
    """Renders a table in memory."""
    rows: list[Row] = []
    report = DataReport(table, rows, [], [], [], Observations())
    for number, (record, _, row, note) in enumerate(render_records(table, table.records, renderer, report.seen)):
        if row:
            rows.append(row)
            report.numbers.append(number)
        if note:
            (report.truncated if row else report.dropped).append(RowNote(record.line, note, record.file))
    report.check(max_dropped)
    return report


def render_records(
    schema: TableSchema, records: Sequence[Record], renderer: Renders, seen: Observations
) -> Iterator[RenderedRecord]:
    for record, example in zip(records, _examples(schema, records, renderer), strict=True):
        seen.note_unread(schema.unread_in(record))
        try:
            if isinstance(example, RowError):
                raise example
            row, cuts = renderer.render(record.line, example[1])
        except RowError as error:
            seen.faults += not isinstance(error, LeftOut)
            yield RenderedRecord(record, None, None, str(error))
            continue
        seen.note_kept(record, example[1])
        seen.note_unread(f"{key} (in a message)" for key in renderer.unread_keys(example[1]))
        row = replace(row, file=record.file) if record.file else row
        yield RenderedRecord(record, example[0], row, " and ".join(cuts))


def _examples(
    schema: TableSchema, records: Sequence[Record], renderer: Renders
) -> Iterator[tuple[Example, Example] | RowError]:
    """Each record's example as it was read, and as it is rendered."""
    for start in range(0, len(records), _BATCH_ROWS):
        found: list[tuple[Example, Example] | RowError] = []
        for record in records[start : start + _BATCH_ROWS]:
            try:
                found.append((example := schema.example(record), renderer.as_rendered(example)))
            except RowError as error:
                found.append(error)
        renderer.expect(both[1] for both in found if not isinstance(both, RowError))
        yield from found

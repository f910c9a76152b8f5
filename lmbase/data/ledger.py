"""Renders a table, and accounts for every row in it: kept, cut or dropped, with line and reason."""

import logging
from dataclasses import dataclass, field
from typing import Any, Protocol

from lmbase.data.accounts import Entry, commonest
from lmbase.data.layouts import Table
from lmbase.data.messages import Chat, Example
from lmbase.data.rows import Row
from lmbase.errors import InputError, RowError

log = logging.getLogger(__name__)


class Renders(Protocol):
    def as_rendered(self, example: Example) -> Example: ...

    def render(self, line: int, example: Example) -> tuple[Row, list[str]]: ...


@dataclass
class Ledger:
    source: str
    layout: str
    rows: list[Row] = field(default_factory=list)
    numbers: list[int] = field(default_factory=list)  # each row's place among those read, from 0
    cut: list[Entry] = field(default_factory=list)
    dropped: list[Entry] = field(default_factory=list)
    uses_template: bool = False

    @property
    def read(self) -> int:
        return len(self.rows) + len(self.dropped)

    def as_json(self) -> dict[str, Any]:
        return {
            "source": self.source,
            "layout": self.layout,
            "read": self.read,
            "kept": len(self.rows),
            "truncated": len(self.cut),
            "cut": [entry._asdict() for entry in self.cut],
            "dropped": [entry._asdict() for entry in self.dropped],
        }

    def show(self) -> None:
        log.log(
            logging.WARNING if self.cut or self.dropped else logging.INFO,
            f"{self.source} ({self.layout}): {self.read} rows read, {len(self.rows)} kept "
            f"({len(self.cut)} of them cut), {len(self.dropped)} dropped"
            + commonest(self.dropped)
            + "".join(f"\n  cut line {line}: {reason}" for line, reason in self.cut[:3]),
        )


def render_table(table: Table, renderer: Renders, max_dropped: float) -> Ledger:
    chosen_only = table.layout.pairs and not table.pairs
    ledger = Ledger(table.source, table.layout.name + (", chosen side" if chosen_only else ""))
    for number, record in enumerate(table.records):
        try:
            example = renderer.as_rendered(table.example(record))
            row, cuts = renderer.render(record.line, example)
        except RowError as error:
            ledger.dropped.append(Entry(record.line, str(error)))
            continue
        ledger.rows.append(row)
        ledger.numbers.append(number)
        ledger.uses_template |= isinstance(example, Chat)
        if cuts:
            ledger.cut.append(Entry(record.line, " and ".join(cuts)))
    if not ledger.rows or len(ledger.dropped) > max_dropped * ledger.read:
        raise InputError(
            f"{table.source}: {len(ledger.dropped)} of {ledger.read} rows cannot be used."
            + commonest(ledger.dropped)
            + ("\nMend them, or raise `max_dropped` to train on the rest." if ledger.rows else "")
        )
    return ledger

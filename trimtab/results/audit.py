"""The suspect rows that `trimtab audit`, or an `audit` run, found."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rich.table import Table
from rich.text import Text

from lmbase.runs import Run
from trimtab.terminal import console, end_of, inert, say, start_of

SHOWN_ROWS = 20
MEANING = (
    "A score estimates the probability that the row is bad, if about one row in ten is. For a duplicate, it is "
    "the similarity to the earlier row. Rows that score 0.5 or more count as suspects."
)
_SIDES = {"good": "Labelled good", "bad": "Labelled bad", "better": "Ranked high", "worse": "Ranked low"}


def show_audit_results(run: Run) -> None:
    show_audit(run.metrics, SHOWN_ROWS)
    say(f"{summary(run)} The output is {run.path / run.metrics['file']}")


def summary(run: Run) -> str:
    return "The run dropped {dropped:,} rows, and wrote {written:,} of the corpus's {of:,} rows.".format(
        **run.metrics
    )


def show_audit(found: Mapping[str, Any], most: int) -> None:
    table = Table("Row", "Score", "Reason and text", title="The most suspect rows", show_lines=True)
    table.columns[0].overflow = table.columns[2].overflow = "fold"
    for row in found["rows"][:most]:
        answers = (f"\n{heading_of(answer)}: {start_of(answer['completion'])}" for answer in row["answers"])
        text = Text.assemble((inert(row["reason"]), "bold"), ("\n" + end_of(row["prompt"]), "dim"), *answers)
        table.add_row(Text(inert(place_of(row))), f"{row['score']:.2f}", text)
    out = console()
    out.print(table)
    out.print(MEANING)
    out.print(found["verdict"], style="bold")


def heading_of(answer: Mapping[str, str]) -> str:
    side = answer.get("side", "answer")
    return _SIDES.get(side, side.capitalize())


def place_of(row: Mapping[str, Any]) -> str:
    """A JSON array is often written on one line."""
    name = Path(row["file"]).name
    return f"{name}, item {row['item']}" if name.lower().endswith(".json") else f"{name}:{row['line']}"

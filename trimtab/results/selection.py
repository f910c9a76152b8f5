"""The rows that a `select` run, or `trimtab explain`, dropped or kept."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rich.table import Table

from lmbase.runs import Run
from trimtab.terminal import console, end_of, inert, row_of, start_of

_SHOWN = 20


def show_selection_results(run: Run) -> None:
    out = console()
    out.print(selected_table(run.metrics["selected"], action_of(run), _SHOWN))
    out.print(inert(f"{summary(run)} The output is {run.path / run.metrics['file']}"), soft_wrap=True)


def show_selected(rows: Sequence[Mapping[str, Any]], action: str, queries: Sequence[Mapping[str, Any]]) -> None:
    out, files = console(), Counter(Path(row["file"]).name for row in rows)
    out.print(selected_table(rows, action, _SHOWN, "by --json"))
    text = f"{action} {len(rows):,} {'row' if len(rows) == 1 else 'rows'}"
    text += f" for {len(queries):,} {'query' if len(queries) == 1 else 'queries'}"
    text += (
        ": " + ", ".join(f"{count:,} from {name}" for name, count in files.most_common()) if len(files) > 1 else ""
    )
    if unmatched := sum(not query["stands_out"] for query in queries):
        text += f". For {'it' if len(queries) == 1 else f'{unmatched:,} of them'}, no row stands out"
    out.print(inert(f"{text}."), soft_wrap=True)


def summary(run: Run) -> str:
    metrics = run.metrics
    traced, action = sum(answer["traced"] for answer in metrics["answers"]), action_of(run).lower()
    return (
        f"The run traced {traced:,} of {len(metrics['answers']):,} answers, {action} {len(metrics['selected']):,} "
        f"rows, and wrote {metrics['written']:,} of the corpus's {metrics['of']:,} rows."
    )


def action_of(run: Run) -> str:
    return "Dropped" if "drop" in run.record["recipe"] else "Kept"


def selected_table(
    rows: Sequence[Mapping[str, Any]], action: str, most: int, rest: str = "in metrics.json"
) -> Table:
    table = Table(action, "Prompt", "Answer")
    table.caption = f"{len(rows) - most:,} more rows are listed {rest}" if len(rows) > most else None
    for row in rows[:most]:
        place = f"{Path(row['file']).name}:{row['line']}"
        label = f"Labelled {row['side']}: " if "side" in row else ""
        table.add_row(*row_of(place, end_of(row["prompt"]), label + start_of(row["completion"])))
    return table

"""The rows that a `select` run dropped or kept."""

from pathlib import Path

from rich.table import Table

from lmbase.runs import Run
from trimtab.terminal import console, end_of, inert, row_of, start_of

_SHOWN = 20


def show_selection_results(run: Run) -> None:
    out = console()
    out.print(selected_table(run, _SHOWN))
    out.print(inert(f"{summary(run)} The output is {run.path / run.metrics['file']}"), soft_wrap=True)


def summary(run: Run) -> str:
    metrics = run.metrics
    traced, action = sum(answer["traced"] for answer in metrics["answers"]), _action(run).lower()
    return (
        f"The run traced {traced:,} of {len(metrics['answers']):,} answers, {action} {len(metrics['selected']):,} "
        f"rows, and wrote {metrics['written']:,} of the corpus's {metrics['of']:,} rows."
    )


def _action(run: Run) -> str:
    return "Dropped" if "drop" in run.record["recipe"] else "Kept"


def selected_table(run: Run, most: int) -> Table:
    rows = run.metrics["selected"]
    table = Table(_action(run), "Prompt", "Answer")
    table.caption = f"{len(rows) - most:,} more rows are listed in metrics.json" if len(rows) > most else None
    for row in rows[:most]:
        place = f"{Path(row['file']).name}:{row['line']}"
        label = f"Labelled {row['side']}: " if "side" in row else ""
        table.add_row(*row_of(place, end_of(row["prompt"]), label + start_of(row["completion"])))
    return table

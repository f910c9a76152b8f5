"""What `trimtab compare` found."""

import os
from collections.abc import Mapping
from typing import Any

from rich.table import Table

from trimtab.results.evaluation import interval_table, number
from trimtab.results.thresholds import threshold_table
from trimtab.terminal import console, end_of, inert, row_of, start_of


def show_comparison(found: Mapping[str, Any], shown: int) -> None:
    out = console()
    out.print(settings_table(found) if found["settings"] else "No setting differs.")
    if answers := found["answers"][:shown]:
        table = Table("Prompt", *map(inert, found["runs"]), show_lines=True)
        for entry in answers:
            table.add_row(*row_of(end_of(entry["prompt"]), *map(start_of, entry["answers"])))
        differing = sum(len(set(entry["answers"])) > 1 for entry in found["answers"])
        table.caption = f"The answers differ on {differing:,} of {len(found['answers']):,} prompts"
        out.print(table)
    out.print(metrics_table(found))
    for sentence in found["verdicts"]:
        out.print(inert(sentence), style="bold", soft_wrap=True)
    if outcomes := found.get("thresholds"):
        out.print(threshold_table(outcomes))


def settings_table(found: Mapping[str, Any]) -> Table:
    table = Table("Setting", *map(inert, found["runs"]))
    for column in table.columns:
        column.overflow = "fold"
    for key, values in found["settings"].items():
        texts = ["-" if value is None else str(value) for value in values]
        # Long texts, such as two versions of a system prompt, are shown from just before their first difference.
        if (shared := len(os.path.commonprefix(texts))) > 200:
            texts = [f"…{text[shared - 60 :]}" for text in texts]
        table.add_row(*row_of(key, *map(start_of, texts)))
    return table


def metrics_table(found: Mapping[str, Any]) -> Table:
    """A line for each run under each metric, so that any number of runs fits."""
    table = interval_table("Run", "Value", inert(f"Difference vs {found['runs'][0]}"))
    for metric in found["figures"]:
        title = f"{metric['label']} ({metric['rows']:,} rows)"
        for name, value, gap in zip(found["runs"], metric["values"], [None, *metric["differences"]], strict=True):
            table.add_row(*row_of(title, name, number(**value), number(**gap, signed=True) if gap else ""))
            title = ""
        table.add_section()
    return table

"""Shows an attribution run's metrics, and its explanations, on the terminal."""

import os
import re
from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path
from typing import Any

from rich.table import Table
from rich.text import Text

from attribution.config import NAMES
from lmbase.progress import duration
from lmbase.runs import Run
from trimtab.terminal import console, end_of, inert, start_of

MEANING = (
    "A higher score means that training on the row makes this answer more likely. Only the order of the scores "
    "is meaningful. A row's percentile is the share of rows that score the same or lower."
)
_PUSHED_UP = {"chosen": "Chosen", "good": "Labelled good", "better": "Ranked high"}
_PUSHED_DOWN = {"rejected": "Rejected", "bad": "Labelled bad", "worse": "Ranked low"}
# How a row's answer is introduced, by its side and by whether the row supports the query's answer.
SIDES = {
    (side, supports): f"{title} ({effect} this answer): "
    for titles, effects in (
        (_PUSHED_UP, ("encourages", "competes with")),
        (_PUSHED_DOWN, ("competes with", "discourages")),
    )
    for side, title in titles.items()
    for supports, effect in zip((True, False), effects, strict=True)
}
_SHOWN_GROUPS, _PROMPT_LENGTH, _ANSWER_LENGTH = 10, 160, 240
Pieces = list[tuple[str, bool]]  # of a text, each with whether it is highlighted


def show_attribution_results(run: Run) -> None:
    out, metrics = console(), run.metrics
    if measured := metrics.get("lds"):
        out.print(lds_table(measured))
    out.print(metrics["verdict"], style="bold", soft_wrap=True)
    summary = f"Indexed {metrics['index']['rows']:,} rows in {duration(metrics['seconds'])}. To explain an answer:"
    out.print(inert(f'{summary}\n  trimtab explain {run.path} --prompt "..." --response "..."'), soft_wrap=True)


def lds_table(measured: dict[str, Any]) -> Table:
    first = NAMES[next(iter(measured["methods"]))]
    table = Table("Method", "Held-out LDS", f"Lead of {first} over it")
    for name, values in measured["methods"].items():
        lead = _with_interval(values["lead"], values["lead_interval"]) if "lead" in values else ""
        table.add_row(NAMES[name], _with_interval(values["lds"], values["interval"]), lead)
    table.caption = (
        f"The linear datamodeling score (LDS) says how well a method ranks {measured['subsets']} held-out "
        f"fine-tunes for {measured['queries']} held-out queries: 100 is perfect and 0 is chance. 95% intervals "
        "are in parentheses."
    )
    return table


def _with_interval(value: float, interval: list[float]) -> str:
    return "{:.1f} ({:.1f} to {:.1f})".format(value, *interval)


def show_explanation(explanation: dict[str, Any], by: str | None) -> None:
    out = console()
    out.print(Text.assemble(("Prompt: ", "bold"), end_of(explanation["prompt"])))
    label = "The model's answer: " if explanation["generated"] else "Answer: "
    out.print(Text.assemble((label, "bold"), start_of(explanation["completion"])))
    if "instead_of" in explanation:
        out.print(Text.assemble(("Instead of: ", "bold"), start_of(explanation["instead_of"])))
    if warning := caution(explanation):
        out.print(warning, style="yellow")
    files = {row["file"] for name in ("most", "least") for row in explanation[name]}
    here = f"{Path.cwd()}{os.sep}"
    for name in ("most", "least") if files else ():
        table = Table("Line", "Score", "Percentile", "Text", title=f"Rows that support it {name}", show_lines=True)
        table.columns[0].overflow = table.columns[3].overflow = "fold"
        for row in explanation[name]:
            # A JSON array is often written on one line.
            place = f"{row['line']}" + (f" (item {row['item']})" if row["file"].lower().endswith(".json") else "")
            table.add_row(
                Text(inert(f"{row['file'].removeprefix(here)}:{place}" if len(files) > 1 else place)),
                f"{row['score']:+.3g}",
                f"{row['percentile']:.1f}",
                _row_text(row),
            )
        out.print(table)
    if len(files) == 1:
        out.print(inert(f"Line numbers refer to {min(files)}"), soft_wrap=True)
    if by is not None:
        out.print(influence_table(explanation["influence"], by))
    out.print()


def caution(explanation: Mapping[str, Any]) -> str:
    """What a reader must know before trusting the rows, if anything."""
    if not explanation["most"]:
        return (
            "There is no difference to explain: the answers agree, or differ only in words that the index lacks."
        )
    if explanation["stands_out"]:
        return ""
    return (
        "Nothing in the corpus stands out: no row is both close to this answer and clearly ahead of the rest. "
        "The model may have learned it elsewhere, or from many rows together. The rows below are only the nearest."
    )


def pieces_of(row: Mapping[str, Any], part: str) -> Pieces:
    """Cuts a row's `prompt` or `completion` at its highlights, and strips the spaces around it."""
    text = row[part].rstrip()
    cuts = [
        len(text) - len(text.lstrip()),
        *(end for span in row.get("highlights", {}).get(part, ()) for end in span),
    ]
    return [(text[start:end], at % 2 == 1) for at, (start, end) in enumerate(pairwise([*cuts, len(text)]))]


def _row_text(row: Mapping[str, Any]) -> Text:
    parts = [pieces_of(row, part) for part in ("prompt", "completion")]
    prompt, answer = (
        Text.assemble(*((inert(re.sub(r"\s+", " ", words)), "reverse" * is_marked) for words, is_marked in pieces))
        for pieces in parts
    )
    prompt = prompt if len(prompt) <= _PROMPT_LENGTH else Text("…") + prompt[-_PROMPT_LENGTH:]
    answer = answer if len(answer) <= _ANSWER_LENGTH else answer[:_ANSWER_LENGTH] + "…"
    prompt.stylize("dim")
    text = Text.assemble(prompt, "\n", SIDES.get((row.get("side", ""), row["score"] > 0), ""), answer)
    # They are also listed, because the cell may be too short for them, and a pipe shows no styles.
    if marked := dict.fromkeys(words for pieces in parts for words, is_marked in pieces if is_marked):
        text.append(f"\nWords that matter: {start_of(', '.join(marked))}", "italic")
    return text


def influence_table(groups: list[dict[str, Any]], by: str) -> Table:
    table = Table(inert(by), "Rows", "Sum", "Mean", caption="Scores minus the corpus's mean score")
    table.columns[0].overflow = "fold"
    hidden = range(_SHOWN_GROUPS, len(groups) - _SHOWN_GROUPS)
    for place, group in enumerate(groups):
        if place not in hidden:
            values = (f"{group['rows']:,}", *(f"{round(group[key], 9):+.3g}" for key in ("sum", "mean")))
            table.add_row(Text(start_of(group["value"]) or "(none)"), *values)
        elif place == hidden.start:
            table.add_row(f"({len(hidden):,} more in --json)")
    return table

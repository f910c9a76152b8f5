"""What a `generate` run wrote."""

from collections.abc import Mapping
from typing import Any

from rich.table import Table

from lmbase.runs import GENERATIONS, Run
from trimtab.results import spending
from trimtab.terminal import console, row_of, say

_DESCRIPTIVE = {
    "equal_scores": ("Rows whose candidates all have equal scores", "{:.0%}"),
    "distinct_candidates": ("Distinct candidates per row", "{:.1f}"),
    "answer_tokens": ("Tokens per candidate", "{:,.1f}"),
    "answer_length": ("Characters per candidate", "{:,.0f}"),
    "stop_rate": ("Candidates that end in EOS", "{:.0%}"),
}


def show_generation_results(run: Run) -> None:
    console().print(metrics_table(run))
    for warning in run.metrics.get("warnings", ()):
        say(f"Warning: {warning}", "yellow")
    for sentence in spending.sentences(run.metrics):
        say(sentence)
    say(
        "Wrote {rows:,} rows with {candidates:,} candidates to ".format(**run.metrics["counts"])
        + str(run.path / GENERATIONS)
    )


def reward_labels(run: Run) -> dict[str, str]:
    labels = {
        "reward": "Mean reward",
        "best_reward": f"Reward of the best of {run.record['recipe']['generation']['n']}",
    }
    return {name: label for name, label in labels.items() if name in run.metrics["eval"]}


def interval_of(found: Mapping[str, Any], name: str) -> str:
    return "{:.3f} to {:.3f}".format(*interval) if (interval := found[f"{name}_interval"]) else ""


def metrics_table(run: Run) -> Table:
    found, labels = run.metrics["eval"], reward_labels(run)
    table = Table("Metric", "Value", *["95% interval"] * bool(labels))
    for name, label in labels.items():
        table.add_row(*row_of(label, f"{found[name]:.3f}", interval_of(found, name)))
    parts = {name: (f"Mean of {name.removeprefix('rewards/')}", "{:.3f}") for name in found if "rewards/" in name}
    for name, (label, form) in (parts | _DESCRIPTIVE).items():
        if name in found:
            table.add_row(*row_of(label, form.format(found[name]), *[""] * bool(labels)))
    return table

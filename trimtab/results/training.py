"""The results of a training run."""

from collections.abc import Mapping
from typing import Any

from rich.table import Table

from align.objectives.table import OBJECTIVES
from lmbase.metrics.table import METRICS
from lmbase.progress import duration
from lmbase.runs import Run
from trimtab.results.evaluation import number
from trimtab.terminal import console, end_of, row_of, say


def show_training_results(run: Run) -> None:
    out, metrics = console(), run.metrics
    if samples := metrics.get("samples"):
        table = Table("Held-out prompt", "Before", "After", show_lines=True)
        for sample in samples:
            table.add_row(*row_of(end_of(sample["prompt"], 200), sample["before"], sample["after"]))
        out.print(table)
    if "eval" in metrics:
        out.print(held_out_table(run))
    if "reward" in (change := metrics.get("change", {})):
        say(f"The held-out reward changed by {number(change['reward'], change['reward_interval'])}.")
    train = metrics["train"]
    steps = f"{train['steps']} step" + "s" * (train["steps"] != 1)
    summary = f"Trained for {steps} on {train['rows']} rows in {duration(train['seconds'])}."
    say(f"{summary}{kept_step(run)} The model is in {run.model_path}")


def kept_step(run: Run) -> str:
    """Sentences to append, if the run chose its best step."""
    train = run.metrics["train"]
    if "kept_step" not in train:
        return ""
    stopped = f" It stopped early, at step {train['steps']} of {train['planned_steps']}."
    return (stopped if train["steps"] < train["planned_steps"] else "") + (
        f" The model of step {train['kept_step']} was kept, because its held-out `{train['kept_by']}` "
        f"({train['kept_value']:.4g}) was the best."
    )


def held_out_table(run: Run) -> Table:
    before, after = run.metrics["before"], run.metrics["eval"]
    labelled = " ({good_answers} good and {bad_answers} bad answers)" if "good_answers" in after else ""
    table = Table(("{rows} held-out rows" + labelled).format_map(after), "Before", "After")
    table.caption = "In brackets: 95% intervals" if any(key.endswith("_interval") for key in after) else None
    labels = {name: metric.training_label or metric.label for name, metric in METRICS.items()}
    for name in dict.fromkeys([*METRICS, *OBJECTIVES[run.task].held_out_metrics]):
        if name in after:
            table.add_row(labels.get(name, name), _cell(before, name), _cell(after, name))
    return table


def _cell(metrics: Mapping[str, Any], name: str) -> str:
    return number(metrics[name], metrics.get(f"{name}_interval")) if name in metrics else "-"

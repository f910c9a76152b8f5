"""An `sft` or `bpo` run's results."""

from collections.abc import Mapping
from typing import Any

from rich.table import Table

from lmbase.progress import duration
from lmbase.runs import Run
from trimtab.results.evaluation import number
from trimtab.terminal import console, end_of, inert, row_of

_LABELS = {
    "loss": "Loss",
    "accuracy": "Accuracy (reward ranks chosen first)",
    "margin": "Reward margin",
    "likelihood_accuracy": "Chosen is the likelier, per token",
    "chosen_token_logp": "Log-probability a token, chosen",
    "rejected_token_logp": "Log-probability a token, rejected",
    "kl": "KL from the start, a token",
    "answer_tokens": "Tokens in a sample answer",
    "stop_rate": "Sample answers that stop",
}


def show_tuning_results(run: Run) -> None:
    out, metrics = console(), run.metrics
    if samples := metrics.get("samples"):
        table = Table("Held-out prompt", "Before", "After", show_lines=True)
        for sample in samples:
            table.add_row(*row_of(end_of(sample["prompt"], 200), sample["before"], sample["after"]))
        out.print(table)
    if "eval" in metrics:
        out.print(held_out_table(metrics))
    train = metrics["train"]
    summary = f"{train['steps']} steps on {train['rows']} rows in {duration(train['seconds'])}."
    out.print(inert(f"{summary} The model is in {run.model_path}"), soft_wrap=True)


def held_out_table(metrics: Mapping[str, Any]) -> Table:
    after = metrics["eval"]
    table = Table(f"{after['rows']} held-out rows", "Before", "After")
    table.caption = "In brackets: 95% intervals" if any(key.endswith("_interval") for key in after) else None
    for key, label in _LABELS.items():
        if key in after:
            table.add_row(label, _figure(metrics["before"], key), _figure(after, key))
    return table


def _figure(figures: dict[str, Any], key: str) -> str:
    return number(figures[key], figures.get(f"{key}_interval")) if key in figures else "-"

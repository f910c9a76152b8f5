"""What each task has measured, for its thresholds to test, and how their outcomes are shown."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from rich.table import Table

from lmbase.metrics import intervals
from lmbase.metrics.intervals import Estimate
from lmbase.metrics.table import METRICS
from lmbase.metrics.thresholds import Measured
from lmbase.runs import ROW_RESULTS, Run, read_lines
from prompts.config import AFTER, BEFORE
from prompts.scores import by_model
from trimtab.results.evaluation import each_metric
from trimtab.tasks import all_tasks
from trimtab.terminal import row_of

Outcomes = Sequence[Mapping[str, Any]]


def of_evaluation(folder: Path, metrics: Mapping[str, Any]) -> Iterator[Measured]:
    for name, task, group in each_metric(metrics):
        value, difference, baseline = group["eval"][name], None, "the reference's"
        if name in (paired := group.get("difference", {})):
            difference = Estimate(paired[name], paired[f"{name}_interval"])
        elif METRICS[name].is_relative:
            interval, baseline = group["eval"].get(f"{name}_interval"), "a tie"
            difference = Estimate(value - 0.5, interval and [end - 0.5 for end in interval])
        yield Measured(name, task, "the model", value, baseline, difference)


def of_training(folder: Path, metrics: Mapping[str, Any]) -> Iterator[Measured]:
    differences = intervals.differences(read_lines(Run(folder), ROW_RESULTS))
    return of_evaluation(folder, {"eval": metrics.get("eval", {}), "difference": differences})


def of_prompts(folder: Path, metrics: Mapping[str, Any]) -> Iterator[Measured]:
    """The prompt that the search found, or else those of `evaluation.compare`, or else the starting one."""
    for part in (metrics[name] for name in ("source", "unseen") if name in metrics):
        names = list(part["mean"]["prompts"])
        tested = [AFTER] if AFTER in names else [name for name in names if name != BEFORE] or [BEFORE]
        for model, table in by_model(part).items():
            for task, entry in table["tasks"].items():
                for name in tested:
                    cell, subject = entry["prompts"][name], f"`{name}`" + f" with {model}" * bool(model)
                    baseline, difference = None, None
                    # With one prompt, only the models differ.
                    if gain := cell.get("vs_model") if name == BEFORE else cell:
                        baseline = "the first model's" if name == BEFORE else "the starting prompt's"
                        difference = Estimate(gain["gain"], gain["interval"])
                    yield Measured("score", task, subject, cell["score"], baseline, difference)
                    yield Measured("unparsed", task, subject, cell["unparsed"], baseline, None)


def of_sweep(folder: Path, metrics: Mapping[str, Any]) -> Iterator[Measured]:
    """The winner's, on the `test` rows if there are any."""
    if source := metrics.get("test") or metrics["winner"]:
        run = Run(folder / source["run"])
        for one in all_tasks()[run.task].measured(run.path, run.metrics):
            yield one._replace(subject="the winner" if one.subject == "the model" else one.subject)


def of_comparison(found: Mapping[str, Any]) -> Iterator[Measured]:
    """Every run but the first, which is the baseline."""
    first, *others = found["runs"]
    for metric in found["figures"]:
        for run, value, gap in zip(others, metric["values"][1:], metric["differences"], strict=True):
            difference = Estimate(**gap) if gap else None
            yield Measured(metric["name"], metric["task"], run, value["value"], f"that of {first}", difference)


def _name(outcome: Mapping[str, Any]) -> str:
    return f"`{outcome['threshold']}`" + (f" of stage {outcome['stage']}" if "stage" in outcome else "")


def failures(outcomes: Outcomes) -> list[str]:
    return [f"The threshold {_name(one)} failed. {one['message']}" for one in outcomes if not one["passed"]]


def threshold_table(outcomes: Outcomes) -> Table:
    table = Table("Threshold", "Result", "Why")
    table.columns[1].no_wrap = True
    table.columns[0].overflow = table.columns[2].overflow = "fold"
    for one in outcomes:
        cells = row_of(_name(one).replace("`", ""), "passed" if one["passed"] else "FAILED", one["message"])
        table.add_row(*cells, style=None if one["passed"] else "red")
    return table

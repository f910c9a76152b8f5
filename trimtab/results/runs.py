"""Prints the results of any finished run."""

from lmbase.runs import Run
from trimtab.results.thresholds import threshold_table
from trimtab.tasks import all_tasks
from trimtab.terminal import console, say


def show(run: Run) -> None:
    all_tasks()[run.task].show(run)
    if outcomes := run.metrics.get("thresholds"):
        console().print(threshold_table(outcomes))
    say(f"The report is {run.report_path}")


def show_pipeline_results(run: Run) -> None:
    for name in run.record["recipe"]["stages"]:
        stage = Run(run.path / name)
        console().rule(f"{name} ({stage.task})", align="left")
        all_tasks()[stage.task].show(stage)
        console().print()

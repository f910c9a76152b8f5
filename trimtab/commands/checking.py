"""`trimtab check`: a recipe's rows as a run would see them, and what the run would cost."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from lmbase.jobs import Job
from lmbase.runs import earlier_run
from lmbase.section import Recipe
from trimtab.resuming import RunMismatch, state_of
from trimtab.running import prepare_job, record_of
from trimtab.workflows.pipeline import Pipeline


def check(recipe: Recipe, shown: int) -> dict[str, Any]:
    """Loads no weights, calls no model and writes only the token cache. `shown` rows are given in full."""
    with redirect_stdout(sys.stderr):  # What the user's code prints must not get into `--json`.
        return _checked(recipe, shown)


def _checked(recipe: Recipe, shown: int) -> dict[str, Any]:
    job = prepare_job(recipe)
    if isinstance(job, Pipeline):
        stages = {stage.name: _findings(stage.job, shown, stage.state) for stage in job.plan()}
        return {"task": recipe.task, "stages": stages}
    try:
        state: str = state_of(earlier_run(Path(recipe.output)), record_of(job))
    except RunMismatch as error:
        state = str(error)
    return _findings(job, shown, state)


def _findings(job: Job, shown: int, state: str) -> dict[str, Any]:
    output = {"path": job.stored_recipe["output"], "state": state}
    return {"task": job.stored_recipe["task"], "data": job.data_record, **job.inspect(shown), "output": output}

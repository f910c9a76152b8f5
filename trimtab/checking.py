"""`trimtab check`: a recipe's rows as a run would see them, and what the run would take."""

from pathlib import Path
from typing import Any

from lmbase.errors import InputError
from lmbase.runs import earlier_run
from trimtab.jobs import prepare
from trimtab.recipe import Overrides, RecipeSource, load_recipe
from trimtab.resuming import check_same, is_binding


def check(recipe: RecipeSource, overrides: Overrides | None, shown: int) -> dict[str, Any]:
    """Loads no weights, calls no model and writes nothing. `shown` rows are given in full."""
    settings = load_recipe(recipe, overrides)
    output, state = Path(settings.output), "new"
    earlier = earlier_run(output)
    job = prepare(settings, earlier.record["recipe"] if earlier else {})
    if earlier and is_binding(earlier):
        try:
            check_same(earlier, job.recipe, job.data, job.weights)
            state = "finished" if earlier.status == "finished" else "resumes"
        except InputError as error:
            state = str(error)
    return {
        "task": settings.task,
        "data": job.data,
        **job.inspect(shown),
        "output": {"path": str(output), "state": state},
    }

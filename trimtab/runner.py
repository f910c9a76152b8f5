"""`run`: a recipe from its text to a finished run folder. The cheapest checks come first."""

import logging
import os
import platform
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Any

from lmbase.errors import first_line
from lmbase.runs import REPORT, Run, earlier_run, writing
from trimtab import __version__, yaml_text
from trimtab.jobs import prepare
from trimtab.recipe import Overrides, RecipeSource, load_recipe
from trimtab.report.runs import report_of
from trimtab.resuming import check_same, is_binding
from trimtab.terminal import reporting

log = logging.getLogger(__name__)
_LIBRARIES = ("torch", "transformers", "trl", "peft", "datasets", "accelerate", "bitsandbytes", "openai")


def run(recipe: RecipeSource, overrides: Overrides | None = None) -> Run:
    """Runs a recipe, resumes it, or returns its run if that has finished. Progress goes to standard error.

    Args:
        recipe: A YAML file, the name of a bundled recipe, or a mapping.
        overrides: `["train.learning_rate=1e-5"]` or `{"train.learning_rate": 1e-5}`.

    Raises:
        InputError: The recipe, the data or the model's name is at fault.
        TrainingError: A guard stopped training.
        OSError: A model's server failed, or the system did.
    """
    with reporting() as progress:
        settings = load_recipe(recipe, overrides)
        output = Path(settings.output)
        earlier = earlier_run(output)
        job = prepare(settings, earlier.record["recipe"] if earlier else {})
        with writing(output) as folder:
            # Asked again, now that no other process can change the answer.
            earlier = earlier_run(output)
            if earlier and is_binding(earlier):
                check_same(earlier, job.recipe, job.data, job.weights)
                if earlier.status == "finished":
                    log.info(f"{output} has already finished")
                    if not earlier.report_path.exists():
                        folder.write(REPORT, report_of(earlier))
                    return earlier
                folder.record(**{key: value for key, value in earlier.record.items() if key != "error"})
            job.begin()
            folder.record(
                status="running", recipe=job.recipe, data=job.data, model_fingerprint=job.weights, **_environment()
            )
            folder.write("recipe.yaml", yaml_text.dump(job.recipe))
            try:
                folder.finish(job.run(folder, progress))
            except Exception as error:
                folder.record(status="failed", error=first_line(error))
                raise
            folder.write(REPORT, report_of(Run(output)))
    return Run(output)


def _environment() -> dict[str, Any]:
    torch = sys.modules.get("torch")  # A run on served models has no need of it.
    gpu = {"gpu": torch.cuda.get_device_name()} if torch and torch.cuda.is_available() else {}
    return {
        "versions": {"trimtab": __version__, "python": platform.python_version()}
        | {name: version(name) for name in _LIBRARIES},
        "hardware": {"system": platform.platform(), "cores": os.cpu_count(), **gpu},
    }

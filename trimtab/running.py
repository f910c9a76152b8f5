"""Runs a job in its run folder, from taking the lock to writing the report.

In a multi-process launch, every process calls these functions, and only the first one writes.
"""

import logging
import os
import platform
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from lmbase import processes
from lmbase.disk import is_full
from lmbase.errors import InputError, UserCodeError, first_line
from lmbase.jobs import Job
from lmbase.memory import minding_memory
from lmbase.metrics import thresholds
from lmbase.models.hub import on_behalf_of
from lmbase.pinning import FIRST_TRIAL, dated_recipe
from lmbase.progress import Progress
from lmbase.runs import (
    RECIPE,
    REPORT,
    SPENDING,
    NullWriter,
    Run,
    RunWriter,
    earlier_run,
    is_run,
    stored_record,
    whereabouts,
    writing,
)
from lmbase.runs.moves import Whereabouts, code_files, exists
from lmbase.runs.ownership import check_checkpoints
from lmbase.section import Recipe
from trimtab.recipe import yaml_text
from trimtab.report.runs import report_of
from trimtab.resuming import differences, fixed_code, new_paths, state_of
from trimtab.tasks import all_tasks
from trimtab.version import __version__

log = logging.getLogger(__name__)
_LIBRARIES = ("torch", "transformers", "trl", "peft", "datasets", "accelerate", "bitsandbytes", "openai")


class Workflow(Job):
    """A job that is made of other jobs. It reads its own output folder, and coordinates the processes itself."""

    uses_all_processes = True

    def execute(self, progress: Progress) -> Run:
        """Called in place of `run_job`."""
        raise NotImplementedError


def run_recipe(recipe: Recipe, progress: Progress) -> Run:
    job = prepare_job(recipe)
    return job.execute(progress) if isinstance(job, Workflow) else run_job(job, progress)


def prepare_job(recipe: Recipe, pins: Mapping[str, Any] | None = None) -> Job:
    """`pins` is a sweep's first trial as stored. Its Hub commits are used if the folder holds no run yet."""
    task = all_tasks()[recipe.task]
    if task.is_workflow:
        job = task.prepare(recipe, {})
    else:
        earlier, moves = processes.from_first(partial(_earlier, Path(recipe.output)))
        earlier = {**(earlier or pins), FIRST_TRIAL: pins} if pins else earlier
        with on_behalf_of(moves):
            job = processes.on_each(partial(task.prepare, recipe, earlier))
    if isinstance(recipe, thresholds.ThresholdSettings):
        thresholds.check(recipe.thresholds, job.measurable)
    return job


def _earlier(output: Path) -> tuple[dict[str, Any], Whereabouts | None]:
    return (dated_recipe(run), whereabouts(run)) if (run := earlier_run(output)) else ({}, None)


def record_of(job: Job) -> dict[str, Any]:
    """The entries of `run.json` that identify a run."""
    return {
        "recipe": job.stored_recipe,
        "data": job.data_record,
        "model_fingerprint": job.model_fingerprint,
        "processes": processes.count(),
        **job.extra_record,
    }


def stub_record(job: Job, folder: Path) -> dict[str, Any]:
    """A stub names its own folder as its output, or it would be taken for a run that has moved."""
    return record_of(job) | {"recipe": job.stored_recipe | {"output": str(folder)}}


def run_job(job: Job, progress: Progress, *, waits: bool = False) -> Run:
    """If another command holds the folder's lock, this raises an error or, with `waits`, waits for it."""
    first, *others = processes.gather(record_of(job))
    for number, other in enumerate(others, 1):
        if changes := differences(first, other, strictly=True):
            raise InputError(
                f"Process {number} has a different recipe or different data than process 0 ({changes[0]}). "
                "Give every machine the same files."
            )
    output = Path(job.stored_recipe["output"])
    with ExitStack() as lock:
        folder = processes.on_first(partial(open_folder, job, record_of(job), lock, waits=waits))
        if is_open(folder, output):
            folder = folder or NullWriter(output)
            work = partial(_run_and_explain_oom, job, folder, progress)
            try:
                metrics = work() if job.uses_all_processes else processes.on_first(work, job.worker_functions)
            except Exception as error:
                if not is_full(error):  # A full disk interrupts a run, and does not make it a failed one.
                    folder.record(status="failed", error=first_line(error))
                if isinstance(error, UserCodeError):
                    folder.record(stopped_by_code=first_line(error))
                raise
            processes.on_first(partial(finish_run, folder, metrics or {}))
    return Run(output)


def _run_and_explain_oom(job: Job, folder: RunWriter, progress: Progress) -> dict[str, Any]:
    check = "Run `trimtab check` with the same recipe to see what fits."
    sharded = " If you use `train.fsdp`, lower `train.token_budget`." * (processes.count() > 1)
    resume = (
        "Then run the same command to resume. If the run already has a checkpoint, changing the model, `lora`, "
        "`quant` or `data.max_length` requires a new `output`."
    )
    with minding_memory(
        on_host=f"{check} Close other programs, or use a smaller model or shorter rows. {resume}",
        on_device=f"{check} If other programs use the GPU, stop them.{sharded} {resume}",
    ):
        if not (job.budget and job.budget.meters):
            return job.run(folder, progress)
        with job.budget.recorded_in(folder.growing_file(SPENDING)):
            return job.run(folder, progress) | job.budget.as_json()


def open_folder(job: Job, record: Mapping[str, Any], lock: ExitStack, *, waits: bool = False) -> RunWriter | None:
    """Locks the folder and marks the run as running. Returns None if the run has already finished."""
    output = Path(job.stored_recipe["output"])
    folder = lock.enter_context(writing(output, waits=waits))
    earlier = earlier_run(output)  # Read again, now that no other process can change it.
    state = state_of(earlier, record)
    if earlier and state == "finished":
        for file in code_files(job.stored_recipe):
            log.info(f"Executed your code in {file}, to check the recipe")
        log.info(f"{output} has already finished")
        relink(folder, record)
        refresh(folder, job.stored_recipe.get("thresholds", []))
        return None
    folder.check_free("metrics.json", REPORT, *all_tasks()[job.stored_recipe["task"]].results(job.stored_recipe))
    check_checkpoints(folder.checkpoints)
    if state == "resumes":
        folder.reload()
    job.begin()
    relinked = lost_paths(earlier, record) if earlier and state == "resumes" else {}
    moves = whereabouts(earlier).noted(relinked, job.stored_recipe) if earlier else {}
    fix = after_fix(earlier, record, keeps_scores=state == "resumes")
    folder.record(status="running", **record, **moves, **fix, **_environment())
    folder.write(RECIPE, yaml_text.dump(job.stored_recipe))
    return folder


def after_fix(earlier: Run | None, record: Mapping[str, Any], *, keeps_scores: bool) -> dict[str, Any]:
    """The entries of `run.json` for a run that goes on after a failure of the user's code stopped it.

    Without `keeps_scores`, it starts again from its cached replies, so that nothing of the old code remains.
    """
    if not earlier or not (stored := earlier.record).get("stopped_by_code"):
        return {}
    changes = stored.get("code_changes", [])
    if files := fixed_code(earlier, record):
        kept = (
            "the work that it finished with the old. To start again instead, set a new `output`"
            if keeps_scores
            else "any cached replies, which it scores again"
        )
        log.warning(
            f"{' and '.join(files)} changed after it failed. {earlier.path} goes on with the new code, and keeps "
            f"{kept}."
        )
        change = {"files": files, "after": stored["stopped_by_code"], "was": stored["code"]}
        changes = [*changes, change | {"kept_scores": keeps_scores}]
    return {"stopped_by_code": None} | ({"code_changes": changes} if changes else {})


def note_code_failure(output: Path, error: UserCodeError) -> None:
    """Lets a run accept a fix of the user's code, after the failure of a trial in it or of a later stage."""
    with writing(output, waits=True) as folder:
        folder.reload()
        folder.record(stopped_by_code=first_line(error))


def lost_paths(run: Run, record: Mapping[str, Any]) -> dict[str, str]:
    return {old: new for old, new in new_paths(run, record).items() if not exists(old)}


def relink(folder: RunWriter, record: Mapping[str, Any]) -> None:
    """If a finished run has lost a file that its recipe now names by another path, it remembers that path."""
    if lost := lost_paths(Run(folder.path), record):
        folder.note_move(lost)
        for old, new in lost.items():
            log.info(f"{old} is gone, so {folder.path} now uses {new}")


def is_open(folder: RunWriter | None, output: Path) -> bool:
    """Tells every process whether `open_folder` gave the first process a folder to write to."""
    opened, seen = zip(*processes.gather((folder is not None, is_run(output))), strict=True)
    if not all(seen):
        raise InputError(
            f"Process {seen.index(False)} does not see {output}. Set `output` to a folder that all machines share."
        )
    return any(opened)


def finish_run(folder: RunWriter, metrics: Mapping[str, Any]) -> None:
    folder.remove(REPORT)  # A pipeline or a sweep can finish more than once.
    run = Run(folder.path)
    if texts := stored_record(run)["recipe"].get("thresholds"):
        metrics = {**metrics, "thresholds": _outcomes(run, texts, metrics)}
    folder.finish(metrics)
    folder.write(REPORT, report_of(run))


def refresh(folder: RunWriter, texts: Sequence[str]) -> None:
    """Tests a finished run against its recipe's present thresholds, and writes its report if it has none."""
    run = Run(folder.path)
    metrics, recipe = run.metrics, stored_record(run)["recipe"]
    outcomes = _outcomes(run, texts, metrics) if texts else []
    if (texts, outcomes) != (recipe.get("thresholds", []), metrics.pop("thresholds", [])):
        folder.remove(REPORT)
        folder.write_json("metrics.json", metrics | ({"thresholds": outcomes} if outcomes else {}))
        folder.reload()
        folder.write(RECIPE, yaml_text.dump(recipe | {"thresholds": texts}))
        folder.record(recipe=recipe | {"thresholds": texts})
    if not run.report_path.exists():
        folder.write(REPORT, report_of(run))


def _outcomes(run: Run, texts: Sequence[str], metrics: Mapping[str, Any]) -> list[dict[str, Any]]:
    return thresholds.outcomes(texts, all_tasks()[run.task].measured(run.path, metrics))


def _environment() -> dict[str, Any]:
    torch = sys.modules.get("torch")  # A run that uses only served models never imports it.
    gpu = {"gpu": torch.cuda.get_device_name()} if torch and torch.cuda.is_available() else {}
    return {
        "versions": {"trimtab": __version__, "python": platform.python_version()}
        | {name: version(name) for name in _LIBRARIES},
        "hardware": {"system": platform.platform(), "cores": os.cpu_count(), **gpu},
    }

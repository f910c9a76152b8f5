"""A pipeline: recipes that run in order, where a later stage can use what an earlier one produced.

Every stage is checked before the first one starts. To check a stage whose inputs do not exist yet, each unfinished
stage writes a stub of its run to a temporary folder: for example, a tokenizer and a config, but no weights.
"""

import gc
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from lmbase import processes
from lmbase.errors import InputError, TrainingError, UserCodeError
from lmbase.jobs import Job
from lmbase.progress import Progress
from lmbase.runs import SUPERSEDED, Run, RunWriter, earlier_run, is_run, writing
from lmbase.section import Recipe
from trimtab.recipe.loading import validated, within
from trimtab.resuming import RunMismatch, new_paths, state_of
from trimtab.running import (
    Workflow,
    after_fix,
    note_code_failure,
    prepare_job,
    record_of,
    refresh,
    relink,
    run_job,
    run_recipe,
    stub_record,
)
from trimtab.workflows import links
from trimtab.workflows.config import PipelineRecipe

log = logging.getLogger(__name__)


class Stage(NamedTuple):
    name: str
    job: Job
    state: str  # as `state_of` gives it, or `reruns`
    reason: str  # why it reruns


class Pipeline(Workflow):
    def __init__(self, recipe: PipelineRecipe, earlier: Mapping[str, Any]) -> None:
        self.stored_recipe, self.data_record, self.model_fingerprint = recipe.model_dump(), {}, ""
        self._recipe, self._output = recipe, Path(recipe.output)
        self._folders = {name: self._output / name for name in recipe.stages}
        self._new_paths: dict[str, dict[str, str]] = {}

    def plan(self) -> Iterator[Stage]:
        """Checks each stage in turn. A stage's job is valid only until the next one is requested."""
        folders, unfinished = dict(self._folders), set[str]()
        with TemporaryDirectory() as scratch:
            for name, folder in self._folders.items():
                with _errors_of_stage(name, scratch, self._output):
                    job = prepare_job(self._settings(name, folders))
                    needs = [need for _, need in links.links_in(self._recipe.stages[name]) if need in unfinished]
                    state, reason = processes.from_first(partial(_state, folder, record_of(job), needs))
                    if state != "finished":
                        unfinished.add(name)
                        folders[name] = Path(scratch).resolve() / name
                        processes.on_each(partial(_write_stub, job, folders[name]))
                    else:
                        self._new_paths[name] = processes.from_first(partial(_new_paths, folder, record_of(job)))
                yield Stage(name, job, state, reason)

    def execute(self, progress: Progress) -> Run:
        earlier_run(self._output)
        self._states: dict[str, tuple[str, str]] = {}
        finished: dict[str, Mapping[str, Any]] = {}
        with _quiet():  # Each stage logs the same notes again when it runs.
            for stage in self.plan():
                self._states[stage.name] = stage.state, stage.reason
                if stage.state == "finished" and "code" in stage.job.extra_record:
                    finished[stage.name] = stage.job.extra_record
                if self._new_paths.get(stage.name):  # The next stage may read this one's files.
                    processes.on_first(partial(_relink, self._folders[stage.name], record_of(stage.job)))
        for name, record in finished.items():
            processes.on_first(partial(_accept_fix, self._folders[name], record))
        try:
            return run_job(self, progress)
        except UserCodeError as error:
            processes.on_first(partial(self._allow_fix, error))
            raise

    def _allow_fix(self, error: UserCodeError) -> None:
        """The stages that finished with the file that failed stay finished once it is fixed."""
        runs = [Run(folder) for folder in self._folders.values() if is_run(folder)]
        failed = {
            own for run in runs if run.record.get("stopped_by_code") for own in run.record.get("code", {}).values()
        }
        for run in runs:
            if run.status == "finished" and failed & set(run.record.get("code", {}).values()):
                note_code_failure(run.path, error)

    def _settings(self, name: str, folders: Mapping[str, Path]) -> Recipe:
        stage = links.resolve(self._recipe.stages[name], folders, self._new_paths)
        return validated(within({"seed": self._recipe.seed}, stage, self._folders[name]), lambda key: "")

    def run(self, folder: RunWriter, progress: Progress) -> dict[str, Any]:
        states = self._states
        folder.log("started")
        # In reverse order, so that a kill in between never leaves a stage in place whose inputs are gone.
        for name in reversed([name for name, (state, _) in states.items() if state == "reruns"]):
            processes.on_first(partial(self._supersede, name, states[name][1], folder))
        for number, (name, (state, _)) in enumerate(states.items(), 1):
            heading = f"Stage {number} of {len(states)}, {name}"
            log.info(f"{heading}, has already finished" if state == "finished" else f"{heading}:")
            if state == "finished":
                processes.on_first(partial(self._refresh, name))
            else:
                gc.collect()  # A trainer refers to itself, and would keep the last stage's model in memory.
                with _errors_of_stage(name):
                    settings = self._settings(name, self._folders)
                    if processes.from_first(partial(self._superseded, name)):
                        processes.on_first(partial(self._restore, name, record_of(prepare_job(settings))))
                    run_recipe(settings, progress)
                folder.log("staged", stage=name)
        return processes.on_first(self._metrics) or {}

    def _metrics(self) -> dict[str, Any]:
        """A stage's failed threshold stops nothing. It becomes one of the pipeline's."""
        stages = {name: Run(folder).metrics for name, folder in self._folders.items()}
        outcomes = [{"stage": name} | one for name, own in stages.items() for one in own.get("thresholds", ())]
        return {"stages": stages} | ({"thresholds": outcomes} if outcomes else {})

    def _refresh(self, name: str) -> None:
        with writing(self._folders[name], waits=True) as folder:
            refresh(folder, self._recipe.stages[name].get("thresholds", []))

    def _superseded(self, name: str) -> list[Path]:
        places = (self._output / SUPERSEDED).glob(f"{name}-*")
        return sorted(place for place in places if place.name.rpartition("-")[0] == name and is_run(place))

    def _restore(self, name: str, record: Mapping[str, Any]) -> None:
        """If a change was undone, the superseded run is valid again, and is moved back instead of rerun."""
        for place in self._superseded(name):
            if not self._folders[name].exists() and _state(place, record, [])[0] == "finished":
                place.rename(self._folders[name])
                log.info(f"Restored this stage from {place}, which has the same recipe and data")

    def _supersede(self, name: str, reason: str, folder: RunWriter) -> None:
        places = (self._output / SUPERSEDED / f"{name}-{number}" for number in count(1))
        place = next(place for place in places if not place.exists())
        place.parent.mkdir(exist_ok=True)
        with writing(self._folders[name]):  # Refuses if a command is running there.
            pass
        self._folders[name].rename(place)
        folder.log("superseded", stage=name, reason=reason, moved_to=str(place))
        log.info(f"The stage {name} runs again ({reason}). Its earlier run was moved to {place}")


def _state(folder: Path, record: Mapping[str, Any], needs: list[str]) -> tuple[str, str]:
    if needs and is_run(folder):
        return "reruns", f"it uses the stage {needs[0]}"
    try:
        return state_of(earlier_run(folder), record), ""
    except RunMismatch as error:
        return "reruns", "; ".join(error.changes)


def _new_paths(folder: Path, record: Mapping[str, Any]) -> dict[str, str]:
    return new_paths(Run(folder), record)


def _relink(path: Path, record: Mapping[str, Any]) -> None:
    with writing(path) as folder:
        relink(folder, record)


def _accept_fix(path: Path, record: Mapping[str, Any]) -> None:
    if entries := after_fix(Run(path), record, keeps_scores=True):
        with writing(path) as folder:
            folder.reload()
            folder.record(**entries, code=record["code"])


def _write_stub(job: Job, path: Path) -> None:
    with _quiet():
        job.begin()
    with writing(path) as folder:
        folder.record(**stub_record(job, path))
        folder.finish(job.write_stub(folder))


@contextmanager
def _quiet() -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(before)


@contextmanager
def _errors_of_stage(stage: str, scratch: str | None = None, output: Path | None = None) -> Iterator[None]:
    """Puts the stage's name before an error, and replaces a stub's temporary path in it by the real one."""
    try:
        yield
    except (InputError, TrainingError) as error:
        message = str(error).removeprefix(": ")
        message = message.replace(str(Path(scratch).resolve()), str(output)) if scratch else message
        kind = next(kind for kind in (UserCodeError, InputError, TrainingError) if isinstance(error, kind))
        raise kind(f"Stage {stage}: {message}") from error

"""A sweep: each worker claims a trial, runs it as an ordinary recipe, and reports its metrics."""

import gc
import json
import logging
import math
import shutil
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from functools import cached_property, partial
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

import xxhash

from align.config import TrainingRecipe
from align.evaluation.config import EvaluateRecipe
from align.objectives.table import objective_of
from lmbase import processes
from lmbase.data.rows import COMPLETIONS, PREFERENCES, PROMPTS
from lmbase.data.tables import Table
from lmbase.errors import InputError, TrainingError, UserCodeError, first_line
from lmbase.memory import OutOfMemory
from lmbase.progress import Progress
from lmbase.rewards.functions import merged_code
from lmbase.rewards.naming import FROM_PYTHON
from lmbase.runs import ROW_RESULTS, WINNER, Run, RunWriter, earlier_run, is_run, read_lines, whereabouts, writing
from lmbase.runs.moves import WINNER_SUFFIX, code_files, renamed, with_paths
from lmbase.runs.ownership import checkpoints_in
from trimtab import running
from trimtab.recipe import yaml_text
from trimtab.recipe.loading import validated, within
from trimtab.results.sweep import in_words
from trimtab.resuming import flat
from trimtab.running import Workflow, lost_paths, prepare_job, record_of, run_job
from trimtab.workflows import metrics, space
from trimtab.workflows.config import SweepRecipe
from trimtab.workflows.space import Point

if TYPE_CHECKING:
    from trimtab.workflows.trial_store import TrialStore

log = logging.getLogger(__name__)
_PAUSE = 2.0


def _stored_pins(output: Path) -> Mapping[str, Any] | None:
    earlier = earlier_run(output)
    return earlier.record.get("pins") if earlier else None


def _first_paths(output: Path) -> dict[str, str]:
    earlier = earlier_run(output)
    return whereabouts(earlier).first_paths if earlier else {}


class Sweep(Workflow):
    """Creating one checks the corners of the space and every model and data file, and starts no run."""

    def __init__(self, recipe: SweepRecipe, earlier: Mapping[str, Any]) -> None:
        self._recipe, self._output = recipe, Path(recipe.output)
        # Every trial reads the same Hub commits as the first one.
        self._pins: Mapping[str, Any] | None = processes.from_first(partial(_stored_pins, self._output))
        self._first_paths = processes.from_first(partial(_first_paths, self._output))
        first = self._settings(next(space.corners(recipe)))
        metrics.check(recipe, first)
        self._test_rows = _test_digest(recipe.test, first) if recipe.test else None
        self._first = prepare_job(first, self._pins)
        data, self.model_fingerprint = dict(self._first.data_record), self._first.model_fingerprint
        self._code = dict(self._first.extra_record.get("code", {}))
        for number, point in enumerate(space.other_sources(recipe), 2):
            other = prepare_job(self._settings(point), self._pins)
            self._code = merged_code([self._code, other.extra_record.get("code", {})])
            data |= {
                f"{name} {number}": rows for name, rows in other.data_record.items() if rows != data.get(name)
            }
            self.model_fingerprint += other.model_fingerprint
        for point in space.corners(recipe):
            self._checked(point)
        if metrics.needs_held_out(recipe) and not ("eval" in data or data["train"]["held_out"]):
            raise InputError(f"`{recipe.goal}` needs held-out rows, and there are none. Set `recipe.data.eval`.")
        if not isinstance(first, TrainingRecipe):
            self.measurable = self._first.measurable
        elif recipe.test or "eval" in data or data["train"]["held_out"]:
            self.measurable = metrics.of_trained_winner(recipe, first)
        self._pins = self._pins or self._first.stored_recipe
        self.stored_recipe, self.data_record = recipe.model_dump(exclude_none=True), data
        self.extra_record = {"pins": self._pins, "test_rows": self._test_rows}
        self.extra_record |= {"code": self._code} if self._code else {}

    def _folder_of(self, point: Point) -> str:
        """A trial's folder is named after its values, so the same values are never trained twice."""
        return f"trials/{_digest(with_paths(point, lambda path: renamed(path, self._first_paths)))}"

    def _settings(self, point: Point) -> Any:
        folder = self._output / self._folder_of(point)
        trial = within({"seed": self._recipe.seed}, space.trial(self._recipe, point), folder)
        return validated(trial, lambda key: f"The trial with {in_words(point)}")

    def _checked(self, point: Point) -> Any:
        """A trial's recipe, after `TrainingArguments` has accepted it too."""
        if isinstance(settings := self._settings(point), TrainingRecipe):
            from align.training.settings import trainer_settings

            try:
                trainer_settings(settings)
            except InputError as error:
                raise InputError(f"The trial with {in_words(point)}: {error}") from error
        return settings

    def inspect(self, shown: int) -> dict[str, Any]:
        found = self._first.inspect(shown)
        if others := [
            file for file in code_files(self.stored_recipe) if file not in code_files(self._first.stored_recipe)
        ]:
            notes = [
                *found.get("model", {}).get("notes", ()),
                *(f"Executing your code in {file}" for file in others),
            ]
            found["model"] = found.get("model", {}) | {"notes": notes}
        return found | {"estimates": found["estimates"] | {"trials": self._recipe.size}}

    def write_stub(self, folder: RunWriter) -> dict[str, Any]:
        with writing(folder.path / "trial") as trial:
            trial.record(**running.stub_record(self._first, trial.path))
            trial.finish(self._first.write_stub(trial))
        return {"winner": {"run": "trial"}}

    @cached_property
    def _store(self) -> "TrialStore":
        from trimtab.workflows.trial_store import TrialStore

        return TrialStore(self._recipe)

    def execute(self, progress: Progress) -> Run:
        """The folder is locked only briefly, so running the same command elsewhere adds a worker."""
        with ExitStack() as lock:
            folder = processes.on_first(partial(self._join, record_of(self), lock))
        if running.is_open(folder, self._output):
            while self._run_next_trial(progress):
                pass
            results = processes.from_first(self._results)
            if (winner := results["winner"]) and self._recipe.test:
                results["test"] = self._test(Run(self._output / winner["run"]), self._recipe.test, progress)
            processes.on_first(partial(self._finish, results))
        return Run(self._output)

    def _join(self, record: Mapping[str, Any], lock: ExitStack) -> RunWriter | None:
        earlier = earlier_run(self._output)
        lost = lost_paths(earlier, record) if earlier and earlier.task == "sweep" else {}
        folder = running.open_folder(self, record, lock, waits=True)
        for trial in filter(is_run, self._output.glob("trials/*")) if lost else ():
            with writing(trial, waits=True) as own:
                own.note_move(lost)
        if folder:
            self._store.results()  # From here on, the folder is bound to this recipe.
        return folder

    def _run_next_trial(self, progress: Progress) -> bool:
        with ExitStack() as held:
            claimed = processes.from_first(partial(self._claim, held))
            if claimed is None:
                return False
            number, point = claimed
            log.info(f"Trial {number + 1} of {self._recipe.size}: {in_words(point)}")
            result = {"trial": number + 1, "values": point, "run": self._folder_of(point)}
            processes.on_first(partial(self._tell, number, result | self._run_trial(point, progress)))
        return True

    def _run_trial(self, point: Point, progress: Progress) -> dict[str, Any]:
        """An error that the trial's values caused fails the trial. Any other stops the sweep, which can resume."""
        try:
            settings = self._checked(point)
        except InputError as error:
            return {"error": first_line(error)}
        gc.collect()  # A trainer refers to itself, and would keep the last trial's model in memory.
        try:
            run = self._run_once(settings, progress)
        except OutOfMemory:
            raise
        except TrainingError as error:
            return {"error": first_line(error)}
        except InputError as error:
            if isinstance(error, UserCodeError):
                processes.on_first(partial(running.note_code_failure, self._output, error))
            kind = UserCodeError if isinstance(error, UserCodeError) else InputError
            raise kind(f"The trial with {in_words(point)}: {error}") from error
        return processes.from_first(partial(self._measured, run))

    def _run_once(self, settings: Any, progress: Progress) -> Run:
        """Values that come up again reuse their trial, even if the user's code was fixed in between."""
        if processes.from_first(partial(self._finished_before_fix, Path(settings.output))):
            return Run(settings.output)
        job = prepare_job(settings, self._pins)
        for name, digest in job.extra_record.get("code", {}).items():
            if digest not in self._code.values() and not name.startswith(FROM_PYTHON):
                raise InputError(
                    f"{name} changed while the sweep was running, so its trials would not be comparable. Undo the "
                    "change and run the sweep again, or set a new `output`."
                )
        return run_job(job, progress, waits=True)

    def _finished_before_fix(self, trial: Path) -> bool:
        return is_run(trial) and Run(trial).status == "finished" and "code_changes" in Run(self._output).record

    def _claim(self, held: ExitStack) -> tuple[int, Point] | None:
        """If no trial can start, this waits for the other workers, whose results it may need or who may die."""
        for waited in count():
            with writing(self._output, waits=True):
                if claim := self._store.claim():
                    held.callback(claim.lock.release)
                    return claim.number, claim.point
                if not self._store.is_busy():
                    break
            if not waited:
                log.info("Waiting for the other workers' trials")
            time.sleep(_PAUSE)
        return None

    def _measured(self, run: Run) -> dict[str, Any]:
        for checkpoint in checkpoints_in(run.path / "checkpoints"):  # Nothing resumes a finished run.
            shutil.rmtree(checkpoint, ignore_errors=True)
        with suppress(OSError):
            (run.path / "checkpoints" / "README.md").unlink(missing_ok=True)  # TRL's card for the checkpoints
            (run.path / "checkpoints").rmdir()
        found = {name: metrics.read(run, name) for name in self._recipe.metrics}
        if not all(map(math.isfinite, found.values())):
            return {"error": "One of its metrics is not finite."}
        rows = xxhash.xxh3_64_hexdigest(
            " ".join(sorted(row["id"] for row in read_lines(run, ROW_RESULTS))).encode()
        )
        interval = dict(flat(run.metrics, ())).get(f"{self._recipe.goal}_interval")
        return {"figures": found, "interval": interval, "rows": rows}

    def _tell(self, number: int, result: dict[str, Any]) -> None:
        from trimtab.workflows.trial_store import excesses

        if "figures" in result:
            result["broken"] = [name for name, by in excesses(self._recipe, result["figures"]).items() if by > 0]
            log.info(f"Trial {number + 1} gives {in_words(result['figures'])}")
        else:
            log.warning(f"Trial {number + 1} failed, and the sweep continues. {result['error']}")
        with writing(self._output, waits=True) as folder:
            self._store.tell(number, result)
            folder.log("tried", **result)

    def _results(self) -> dict[str, Any]:
        recipe = self._recipe
        with writing(self._output, waits=True):
            trials = self._store.results()
        moves = whereabouts(Run(self._output))
        trials = [trial | {"values": with_paths(trial["values"], moves.of)} for trial in trials]
        kept = [trial for trial in trials if "figures" in trial and not trial["broken"]]
        best = (max if recipe.maximize else min)(kept, key=lambda t: t["figures"][recipe.goal], default=None)
        return {"trials": trials, "winner": best}

    def _test(self, winner: Run, file: str, progress: Progress) -> dict[str, Any]:
        trained = winner.record["recipe"]
        recipe = {
            "task": "evaluate",
            "model": {"name": str(winner.path), "trust_remote_code": trained["trust_remote_code"]},
            "data": {"eval": file, "columns": trained["data"]["columns"]},
            "samples": {"count": 0},
            "output": str(winner.path / "tests" / str(self._test_rows)),
        }
        log.info(f"Evaluating the winner on {file}")
        run = run_job(prepare_job(EvaluateRecipe.model_validate(recipe)), progress, waits=True)
        chosen_on = {row["topic"] for row in read_lines(winner, ROW_RESULTS)}
        stale = {row["line"] for row in read_lines(run, ROW_RESULTS) if row["topic"] in chosen_on}
        stale |= {row["line"] for row in run.metrics.get("trained_on", ())}
        return {"run": str(run.path.relative_to(self._output)), "stale_rows": len(stale), **run.metrics["eval"]}

    def _finish(self, results: Mapping[str, Any]) -> None:
        with writing(self._output, waits=True) as folder:
            folder.reload()
            if winner := results["winner"]:
                recipe = Run(self._output / winner["run"]).record["recipe"]
                folder.write(WINNER, yaml_text.dump(recipe | {"output": f"{self._output}{WINNER_SUFFIX}"}))
            running.finish_run(folder, results)


def _test_digest(file: str, trial: TrainingRecipe) -> str:
    """Reading the test file now finds its mistakes before any trial runs."""
    kind = objective_of(trial).data_kind
    kinds = (PREFERENCES, COMPLETIONS, PROMPTS) if kind == COMPLETIONS else (kind,)
    table = Table.read(file, None, trial.data.columns, kinds, label_threshold=trial.data.label_threshold)
    return _digest([record.fields for record in table.records])


def _digest(content: Any) -> str:
    return xxhash.xxh32_hexdigest(json.dumps(content, sort_keys=True, default=str).encode())

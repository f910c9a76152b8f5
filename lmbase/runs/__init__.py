"""Reading and writing run folders. Writes are atomic and locked, so a kill or a second process does no harm."""

import json
import os
import shutil
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from lmbase.errors import InputError, first_line, suggest
from lmbase.runs.moves import SUPERSEDED as SUPERSEDED
from lmbase.runs.moves import Whereabouts
from lmbase.runs.ownership import Written, check_own, is_own, sizes_in, written_in

FORMAT_VERSION = 1
SYSTEM_PROMPT, SYSTEM_PROMPT_DIFF, REPLIES = "system_prompt.txt", "system_prompt.diff", "replies.sqlite"
SPENDING = "spending.jsonl"
LABELS, ENCODER, INDEX = "labels.jsonl", "encoder", "index"
ROW_RESULTS, REPORT, GENERATIONS = "rows.jsonl", "report.html", "generations.jsonl"
ALL_NOTES = "data_report.jsonl"  # every dropped and truncated row, if there are too many for `run.json`
STUDY, WINNER, RECIPE = "study.sqlite", "winner.yaml", "recipe.yaml"
MERGED_BASE, EXPORT, EXPORT_VERSION = "base", "export.json", 1
_RECORD, _LOCK, _PARTIAL = "run.json", ".lock", ".partial"
_MARK = ".trimtab"  # Other programs name their unfinished files `.partial` too.
_BEFORE_A_RECORD = {_LOCK, _RECORD + _PARTIAL, _RECORD + _MARK + _PARTIAL}


def is_run(path: Path) -> bool:
    return (path / _RECORD).is_file()


def run_of_model(name: str) -> "Run | None":
    """The run that trained this model, if it names one. A run's `model` folder stands for the run."""
    folder = Path(name)
    return next(
        (Run(path) for path in (folder, *[folder.parent] * (folder.name == "model")) if is_run(path)), None
    )


class Run:
    """A run folder, as `trimtab.run` returns it."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        if not is_run(self.path):
            why = f"it has no {_RECORD}" if self.path.exists() else "it does not exist"
            why = "it is a file" if self.path.is_file() else why
            hint = suggest(self.path.name, (own.parent.name for own in self.path.parent.glob(f"*/{_RECORD}")))
            raise InputError(f"{path} is not a run: {why}. Give a recipe's `output` folder.{hint}")

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    @property
    def record(self) -> dict[str, Any]:
        """The contents of `run.json`: status, recipe, versions, hardware, data reports and code paths taken.

        If the run was moved or copied, its paths say where the files are now.
        """
        stored = stored_record(self)
        return Whereabouts(self.path, stored).record(stored)

    @property
    def task(self) -> str:
        return str(stored_record(self)["recipe"]["task"])

    @property
    def status(self) -> str:
        """`running` (also when interrupted), `finished` or `failed`."""
        return str(stored_record(self)["status"])

    @property
    def metrics(self) -> dict[str, Any]:
        """The contents of `metrics.json`: the final metrics."""
        return self._read(self._result("metrics.json").name)

    @property
    def model_path(self) -> Path:
        """The folder of the trained model or adapter, which transformers or peft can load."""
        path = self._result("model")
        if path.is_dir() and not is_run(path):  # A pipeline may have a stage of that name.
            return path
        used = self.record.get("recipe", {}).get("model")
        used = used.get("name") if isinstance(used, dict) and not used.get("base_url") else used
        fix = "the model that it used" + f", {used}" * isinstance(used, str)
        fix = "one of its stages" if "stages" in self.metrics else fix
        fix = f"its winner, {self.winner.path}" if "winner" in self.metrics else fix
        raise InputError(f"{self.path} is a run of task {self.task}, and its result is not a model. Name {fix}.")

    @property
    def system_prompt(self) -> str:
        """The system prompt that a `prompts` run found, exactly as it was scored."""
        if not (file := self._result(SYSTEM_PROMPT)).is_file():
            raise InputError(f"{self.path} is a run of task {self.task}, and its result is not a system prompt.")
        return file.read_bytes().decode()

    @property
    def winner(self) -> "Run":
        """A sweep's best trial among those that stayed within its `at_most` and `at_least` limits."""
        if "winner" not in self.metrics:
            raise InputError(f"{self.path} is a run of task {self.task}, not a sweep, so it has no winner.")
        if (trial := self.metrics["winner"]) is None:
            raise InputError(
                f"No trial of {self.path} stayed within the limits. Raise `trials`, or widen the limits and set a "
                "new `output`."
            )
        return Run(self.path / trial["run"])

    @property
    def report_path(self) -> Path:
        """The run's report, a self-contained HTML page."""
        return self._result(REPORT)

    def _result(self, name: str) -> Path:
        if self.status != "finished":
            raise InputError(f"The run {self.path} has not finished. Run its recipe again to resume it.")
        return self.path / name

    def _read(self, name: str) -> dict[str, Any]:
        file = self.path / name
        try:
            content: dict[str, Any] = json.loads(file.read_text(encoding="utf-8"))
            is_newer = content["format_version"] > FORMAT_VERSION
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"{file} is damaged, or was not written by Trimtab ({first_line(error)}).") from error
        if is_newer:
            raise InputError(f"{file} was written by a newer Trimtab. Upgrade to open it.")
        return content


def stored_record(run: Run) -> dict[str, Any]:
    """`run.json` as it was written, with the paths of that time."""
    return run._read(_RECORD)


def whereabouts(run: Run) -> Whereabouts:
    return Whereabouts(run.path, stored_record(run))


def export_record(folder: Path) -> dict[str, Any]:
    """The `export.json` of a folder that `trimtab export` wrote. For any other folder it is empty."""
    try:
        record: dict[str, Any] = json.loads((folder / EXPORT).read_text(encoding="utf-8"))
        is_newer = record["format_version"] > EXPORT_VERSION
    except (OSError, ValueError, KeyError, TypeError):
        return {}
    if is_newer:
        raise InputError(f"{folder / EXPORT} was written by a newer Trimtab. Upgrade to open it.")
    return record


def read_lines(run: Run, name: str) -> list[dict[str, Any]]:
    """The entries of one of a run's JSONL files, or none if the run did not need to write that file."""
    file = run.path / name
    try:
        return [json.loads(line) for line in file.read_bytes().splitlines()] if file.exists() else []
    except ValueError as error:
        raise InputError(f"{file} is damaged ({first_line(error)}).") from error


def check_start(run: Run, fingerprint: str) -> None:
    """Raises an error if the weights that a training run started from have changed since."""
    if fingerprint != run.record["model_fingerprint"]:
        raise InputError(
            f"The weights in {run.record['recipe']['model']} have changed since {run.path} started from them."
        )


def has_first_defaults(paths: Mapping[str, Any]) -> bool:
    """Whether a training run was begun by the first release, which did not record its model's class."""
    return "rendering" in paths and "architecture" not in paths


def has_turns(run: Run) -> bool:
    """Whether the run's model was trained on chat turns."""
    return bool(run.record["paths"].get("rendering") != "text")


def check_system(system: str | None, *, is_chat_model: bool) -> None:
    if system and not is_chat_model:
        raise InputError("--system has no effect: this model was trained on plain text, not on chat turns.")


def earlier_run(path: Path) -> Run | None:
    """The run that an output folder holds. A folder that holds anything else is refused."""
    if is_run(path):
        return Run(path)
    if path.exists() and (path.is_file() or set(os.listdir(path)) - _BEFORE_A_RECORD):  # noqa: PTH208
        raise InputError(f"{path} exists and is not a run. Set `output` to a new or empty folder.")
    return None


def make_room(path: Path) -> None:
    """Creates the parent folders of a path that the user named."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"{path} cannot be written, because the folder {path.parent} cannot be created: {error.strerror}."
        ) from error


@contextmanager
def replacing(path: Path, mark: str = _MARK) -> Iterator[Path]:
    """Yields a temporary path, which replaces `path` only once it is complete and flushed to disk."""
    partial = path.with_name(path.name + mark + _PARTIAL)
    partial.unlink(missing_ok=True)
    yield partial
    with partial.open("r+b") as file:
        os.fsync(file.fileno())
    partial.replace(path)


class RunWriter:
    """The one process that may write to a run folder. Get it from `writing`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints = path / "checkpoints"
        self._log = path / "log.jsonl"
        self._record: dict[str, Any] = {"format_version": FORMAT_VERSION}

    @cached_property
    def _written(self) -> Written:
        return written_in(self.path, stored_record(Run(self.path))) if is_run(self.path) else {}

    def check_free(self, *names: str) -> None:
        """Refuses a file or folder of the user's that writing these names would replace."""
        for name in names:
            check_own(self.path / name, self._written)

    def _claim(self, name: str, sizes: dict[str, int] | None = None) -> None:
        if name not in self._written or sizes is not None:
            self._written[name] = sizes
            if "recipe" not in self._record and is_run(self.path):
                self.reload()
            self.record()

    def write(self, name: str, text: str) -> None:
        if name != _RECORD:
            self.check_free(name)
            self._claim(name)
        with replacing(self.path / name) as partial:
            partial.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")

    def growing_file(self, name: str) -> Path:
        """The path of a file that the run appends to, and that no later attempt starts again."""
        self.check_free(name)
        self._claim(name)
        return self.path / name

    def record(self, **entries: Any) -> None:
        self._record |= entries
        self.write_json(_RECORD, self._record | {"written": dict(sorted(self._written.items()))})

    def remove(self, name: str) -> None:
        """Deletes a file, unless it is the user's."""
        if is_own(self.path / name, self._written):
            (self.path / name).unlink(missing_ok=True)

    def reload(self) -> None:
        """Continues from the existing `run.json`, without the error that ended an earlier attempt."""
        self._record = {key: value for key, value in stored_record(Run(self.path)).items() if key != "error"}

    def note_move(self, relinked: Mapping[str, str]) -> None:
        """For a finished run: records where it is now, and the new paths of files that moved without it."""
        if entries := whereabouts(Run(self.path)).noted(relinked):
            self.reload()
            self.record(**entries)

    def log(self, event: str, **entries: Any) -> None:
        with self._log.open("a", encoding="utf-8") as file:
            file.write(json.dumps({"event": event, "time": round(time.time(), 3), **entries}) + "\n")

    def rewind_log(self, step: int) -> None:
        """Drops the steps after `step`, which will be repeated, and any line that a kill left incomplete."""
        lines = self._log.read_text(encoding="utf-8").split("\n")[:-1] if self._log.exists() else []
        kept = (line for line in lines if step and json.loads(line).get("step", 0) <= step)
        self.write(self._log.name, "".join(line + "\n" for line in kept))

    @contextmanager
    def new_folder(self, name: str) -> Iterator[Path]:
        """Yields a temporary folder, which gets its final name only once it is complete."""
        partial, final = self.path / (name + _PARTIAL), self.path / name
        if partial.name not in self._written:
            self.check_free(partial.name)
            self._claim(partial.name)
        shutil.rmtree(partial, ignore_errors=True)
        yield partial
        self.check_free(name)
        shutil.rmtree(final, ignore_errors=True)
        self._claim(name, sizes_in(partial))
        partial.rename(final)

    def finish(self, metrics: Mapping[str, Any]) -> None:
        self.write_json("metrics.json", {"format_version": FORMAT_VERSION, **metrics})
        self.log("finished")
        self.record(status="finished")

    def write_lines(self, name: str, entries: Iterable[Mapping[str, Any]]) -> None:
        self.write(name, "".join(json.dumps(entry, ensure_ascii=False) + "\n" for entry in entries))

    def write_json(self, name: str, content: Mapping[str, Any]) -> None:
        self.write(name, json.dumps(content, indent=2, ensure_ascii=False) + "\n")


class NullWriter(RunWriter):
    """The writer of every process but the first. It writes nothing."""

    def write(self, name: str, text: str) -> None:
        pass

    def record(self, **entries: Any) -> None:
        pass

    def log(self, event: str, **entries: Any) -> None:
        pass

    @contextmanager
    def new_folder(self, name: str) -> Iterator[Path]:
        yield self.path / (name + _PARTIAL)


@contextmanager
def writing(path: Path, *, waits: bool = False) -> Iterator[RunWriter]:
    """Holds the folder's lock, which the system releases however the process ends."""
    lock = FileLock(path / _LOCK, blocking=waits)
    try:
        path.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout as error:
        raise InputError(f"Another process is running in {path}. Wait for it, or change `output`.") from error
    except OSError as error:
        raise InputError(f"{path} cannot be written to: {error.strerror}. Change `output`.") from error
    try:
        yield RunWriter(path)
    finally:
        lock.release()

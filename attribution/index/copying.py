"""What `task: select` and `task: audit` share: each writes some rows of an attribution run's corpus."""

import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from attribution.config import AttributionRecipe, AuditRecipe, SelectRecipe
from attribution.counts import number_of
from attribution.embedder import digest
from attribution.explained import finished_run
from lmbase.data.formats.writers import file_name
from lmbase.errors import InputError
from lmbase.jobs import Job
from lmbase.progress import Progress
from lmbase.runs import Run, RunWriter, is_run, read_lines, stored_record

if TYPE_CHECKING:
    from attribution.attributor import Attributor

log = logging.getLogger(__name__)
_FOLDER = "rows"


class CorpusCopyJob(Job, ABC):
    def __init__(self, recipe: SelectRecipe | AuditRecipe, action: str, count: int | str) -> None:
        """`action` is the recipe's key that holds `count`: `drop` or `keep`."""
        self._indexed, self._trusts = finished_run(recipe.attribution), recipe.trust_remote_code
        self._drops, self._count = action == "drop", count
        additions = _events(self._indexed, "added")
        rows = self._indexed.metrics["index"]["rows"] + sum(event["rows"] for event in additions)
        if (number_of(count, rows) or 0) >= rows:
            raise InputError(f"`{action}` is {count}, but must be below the {rows} rows in the index.")
        _warn_if_outdated(Path(recipe.output), additions)
        self.stored_recipe, self.data_record = recipe.model_dump(exclude_none=True), {}
        stored = stored_record(self._indexed)  # It stays the same when the run moves.
        self.model_fingerprint = digest([stored[key] for key in ("recipe", "data", "model_fingerprint")])

    def inspect(self, shown: int) -> dict[str, Any]:
        return {"findings": {}, "masks": [], "estimates": {}}

    def write_stub(self, folder: RunWriter) -> dict[str, Any]:
        """The whole corpus stands in for the copy."""
        return {"file": self._indexed.record["recipe"]["data"]["train"]}

    def run(self, folder: RunWriter, progress: Progress) -> dict[str, Any]:
        from attribution.attributor import Attributor  # It imports torch.

        started = time.monotonic()
        folder.log("started")
        metrics = self._copy(Attributor.load(self._indexed, trust_remote_code=self._trusts), folder)
        return metrics | {"seconds": round(time.monotonic() - started, 3)}

    @abstractmethod
    def _copy(self, attributor: "Attributor", folder: RunWriter) -> dict[str, Any]:
        """Chooses the rows, calls `_write`, and returns the metrics."""

    def _write(self, attributor: "Attributor", rows: Sequence[int], folder: RunWriter) -> dict[str, Any]:
        corpus = AttributionRecipe.model_validate(self._indexed.record["recipe"]).data
        assert corpus
        name = file_name(corpus.train)
        with folder.new_folder(_FOLDER) as path:
            written, total = attributor.write(rows, path / name, drop=self._drops)
        return {"file": f"{_FOLDER}/{name}", "written": written, "of": total}


def _warn_if_outdated(output: Path, additions: Sequence[dict[str, Any]]) -> None:
    """A finished run is not run again, so its copy lacks the rows that were indexed after it began."""
    if not is_run(output) or (earlier := Run(output)).status != "finished":
        return
    made = max((event["time"] for event in _events(earlier, "started")), default=0)
    if missed := sum(event["rows"] for event in additions if event["time"] > made):
        log.warning(
            f"{missed:,} rows were added to the index after {output} was made, so its copy lacks them. "
            "To include them, set a new `output`"
        )


def _events(run: Run, name: str) -> list[dict[str, Any]]:
    return [entry for entry in read_lines(run, "log.jsonl") if entry["event"] == name]

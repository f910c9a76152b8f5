"""What every task gives the runner: a job whose recipe and data are checked, but whose weights are not loaded."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from lmbase.chat.budget import Budget
from lmbase.metrics.thresholds import Measurable
from lmbase.processes import WorkerFunctions
from lmbase.progress import Progress
from lmbase.runs import RunWriter


class Job(Protocol):
    """A task's `prepare(recipe, earlier)` returns one, and writes nothing but the token cache.

    `earlier` is the stored recipe of the run that is already in the output folder, or empty. A job keeps that
    run's Hub commits wherever its own recipe names none.
    """

    stored_recipe: dict[str, Any]  # with defaults filled in and Hub commits pinned
    data_record: dict[str, Any]  # the data reports, as `run.json` stores them
    model_fingerprint: str
    extra_record: Mapping[str, Any] = {}  # more entries for `run.json`
    measurable: Sequence[Measurable] = ()  # what its recipe's `thresholds`, or a sweep's, may name
    # Otherwise the first process runs the job alone, and may have the others call its `worker_functions`.
    uses_all_processes: bool = False
    worker_functions: WorkerFunctions | None = None
    budget: Budget | None = None  # The runner keeps its ledger in the run folder, and reports what was spent.

    def begin(self) -> None:
        """Makes the last checks and prints notes, before the run folder is written to."""
        return

    def run(self, folder: RunWriter, progress: Progress) -> dict[str, Any]:
        """Does the work, or resumes it. The first process returns the metrics."""

    def inspect(self, shown: int) -> dict[str, Any]:
        """What `trimtab check` shows, with `shown` rows in full."""

    def write_stub(self, folder: RunWriter) -> dict[str, Any]:
        """For a pipeline's dry run: writes what later stages read of this run, and returns stand-in metrics."""
        return {}

"""The data reports of tasks, and the statistics and sample requests that `trimtab check` shows for them."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from lmbase.data.messages import transcript
from lmbase.data.records import place_of
from lmbase.data.stats import RowSummary, statistics_of
from lmbase.errors import InputError
from lmbase.runs import Run, is_run
from lmbase.tasks.config import TaskConfig
from lmbase.tasks.grading import Trial
from lmbase.tasks.metrics import Case
from lmbase.tasks.task import PlainTask, Task, identity

# Stored in each data report. Without it, the run read its tasks as `PlainTask` does.
_READING = {"reading": 2}


def read_tasks(configs: Sequence[TaskConfig], folders: Sequence[Path], *, has_variables: bool) -> list[Task]:
    """If an earlier release ran these tasks in one of the folders, they are read as it read them."""
    names = {f"{config.name}.{part}" for config in configs for part in ("train", "test")}
    stored = [report for folder in folders for name, report in _stored_reports(folder) if name in names]
    is_plain = not has_variables and not any(config.examples or config.tools for config in configs)
    if is_plain and stored and not any(_READING.keys() & report.keys() for report in stored):
        with suppress(InputError):  # That run failed, and these are other rows.
            return [PlainTask(**config.model_dump()) for config in configs]
    return [Task(**config.model_dump()) for config in configs]


def data_reports(tasks: Sequence[Task], output: Path) -> dict[str, Any]:
    """If the first release stored these same rows in `output`, they keep the fingerprint that it gave them."""
    stored, reports = {report.get("fingerprint") for _, report in _stored_reports(output)}, {}
    for task in tasks:
        is_known = all(part.fingerprint in stored for part in task.parts.values())
        first = task.first_fingerprints() if stored and not is_known else {}
        for name, part in task.parts.items():
            fingerprint = first[name] if first.get(name) in stored else part.fingerprint
            report = part._replace(fingerprint=fingerprint).as_json()
            reports[f"{task.name}.{name}"] = report if task.is_plain else report | _READING
        if task.given_examples:
            reports[f"{task.name}.examples"] = task.given_examples.as_json()
    return reports


def _stored_reports(output: Path) -> list[tuple[str, dict[str, Any]]]:
    """A sweep checks its data by preparing a trial, which may not have run yet. So its own record counts too."""
    folders = [output, output.parent.parent] if output.parent.name == "trials" else [output]
    records = (Run(folder).record for folder in folders if is_run(folder))
    return [entry for record in records for entry in record.get("data", {}).items()]


def task_statistics(train: Sequence[Case], test: Sequence[Case]) -> dict[str, Any]:
    """Lengths, and the overlap of the two splits. Duplicates were already dropped, and are in the data report."""

    def summary(case: Case) -> RowSummary:
        asked, target = case.input_length, max(map(len, case.targets), default=0)
        return RowSummary(case, identity(case), (id(case),), (asked, target, asked + target))

    searched = set(map(identity, train))
    overlap = [place_of(case) for case in test if identity(case) in searched] if train else None
    return statistics_of([summary(case) for case in (*train, *test)], None, "characters") | {"overlap": overlap}


def preview_requests(trial: Trial, count: int) -> list[dict[str, Any]]:
    """The first requests, in the format that `trimtab check` uses for loss masks. No part has a loss."""

    def text_of(case: Case) -> str:
        names = ", ".join(tool["function"]["name"] for tool in case.tools)
        return f"Tools: {names}\n\n" * bool(names) + transcript(trial.messages(case))

    texts = [(case, text_of(case)) for case in trial.cases[:count]]
    return [{"task": trial.task.name, **place_of(c), "text": [{"text": text, "loss": False}]} for c, text in texts]

"""Tables of test scores, with each prompt's gain over the starting prompt, and the sentences that sum them up.

A task's gain and its 95% interval come from `lmbase.metrics.intervals`, applied to the same per-row results that
`trimtab compare` reads, so the two agree. The interval of the mean over tasks is combined from the tasks' own.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from lmbase.chat.requests import Reply
from lmbase.metrics import intervals
from lmbase.tasks.metrics import Grade, Metric
from lmbase.tasks.results import Graded, row_results
from lmbase.tasks.task import Task, identity
from prompts.config import BEFORE
from prompts.splits import CHANCE_OVERLAP


def table(tasks: Mapping[Task, Mapping[str, Graded]]) -> dict[str, Any]:
    """From each task's grades in each column. One column is `BEFORE`, and the others are compared with it."""
    entries = {task.name: _task_entry(task, columns) for task, columns in tasks.items()}
    inputs = [{identity(grade.case) for grade in columns[BEFORE][0]} for columns in tasks.values()]
    share_rows = len(set().union(*inputs)) < (1 - CHANCE_OVERLAP) * sum(map(len, inputs))
    means = {}
    for column in next(iter(tasks.values())):
        cells = [entry["prompts"][column] for entry in entries.values()]
        means[column] = {key: fmean(cell[key] for cell in cells) for key in ("score", "unparsed", "cut_off")}
        if column != BEFORE:
            means[column] |= _mean_gain(cells, share_rows=share_rows)
    rows, baselines = ([entry[key] for entry in entries.values()] for key in ("rows", "majority"))
    majority = None if None in baselines else fmean(baselines)
    return {"tasks": entries, "mean": {"rows": sum(rows), "majority": majority, "prompts": means}}


def gain(task: Task, before: Graded, after: Graded) -> dict[str, Any]:
    rows = row_results(task, {"reference": before, "model": after})
    old, new, prompt_keys = ([row[key] for row in rows] for key in ("reference", "model", "topic"))
    found = intervals.difference("score", old, new, prompt_keys)
    assert found is not None  # A task has at least two test rows.
    # There is no interval if all the rows count as one prompt, and then any gain is possible.
    return _gain_entry(found.value, found.interval or [-1.0, 1.0])


def verdict(subject: str, results: Mapping[str, Any], column: str) -> str:
    """Says in words how one column of a table compares with `BEFORE`."""
    mean = results["mean"]["prompts"][column]
    points = (100 * share for share in (mean["gain"], *mean["interval"]))
    size = "{:+.1f} points (95% interval {:+.1f} to {:+.1f})".format(*points)
    if mean["verdict"] == "within noise":
        text = f"{subject}: {size}. The interval includes zero, so the change is within noise."
    else:
        text = f"{subject}: {mean['verdict']}, by {size}."
    if worse := [name for name, task in results["tasks"].items() if task["prompts"][column]["verdict"] == "worse"]:
        text += f" The score is worse on {', '.join(worse)}."
    if (baseline := results["mean"]["majority"]) is not None and mean["score"] <= baseline:
        text += " The score is no higher than that of always giving the most common answer."
    return text


def unparsed_warnings(results: Mapping[str, Any]) -> list[str]:
    """If most replies cannot be parsed under any prompt, the likely cause is the settings and not the prompts."""
    return [
        f"On task {name}, no answer could be parsed from most replies, under any prompt. Read some, and check "
        + ("the model's `max_tokens`." if task["prompts"][BEFORE]["cut_off"] > 0.5 else "`labels` and `metric`.")
        for name, task in results["tasks"].items()
        if min(cell["unparsed"] for cell in task["prompts"].values()) > 0.5
    ]


def _task_entry(task: Task, columns: Mapping[str, Graded]) -> dict[str, Any]:
    cells, rows = {}, columns[BEFORE][0]
    for column, graded in columns.items():
        cells[column] = {
            "score": fmean(map(task.metric.total, graded)),
            "unparsed": fmean(grade.answer is None for grades in graded for grade in grades),
            "cut_off": fmean(grade.reply.cut_off for grades in graded for grade in grades),
        } | ({} if column == BEFORE else gain(task, columns[BEFORE], graded))
    majority = _majority(task.metric, rows)
    return {"rows": len(rows), "majority": majority, "prompts": cells, "metric": task.metric_name}


def _mean_gain(gains: Sequence[Mapping[str, Any]], *, share_rows: bool) -> dict[str, Any]:
    """The mean over these particular tasks. Its interval says nothing about how other tasks would do.

    On each side, the margins of independent tasks add in quadrature. Tasks on the same inputs may make the same
    errors, so they are taken to be fully correlated, and their margins add up.
    """
    mean = fmean(one["gain"] for one in gains)
    margins = ([abs(one["interval"][end] - one["gain"]) for one in gains] for end in (0, 1))
    below, above = ((sum(side) if share_rows else math.hypot(*side)) / len(gains) for side in margins)
    return _gain_entry(mean, [mean - below, mean + above])


def _gain_entry(size: float, interval: list[float]) -> dict[str, Any]:
    return {"gain": size, "interval": interval, "verdict": intervals.standing("score", interval)}


def _majority(metric: Metric, grades: Sequence[Grade]) -> float | None:
    """The score of answering every row with the most common target."""
    if not metric.needs_target or any(grade.case.rubric for grade in grades):
        return None
    targets = Counter(target for grade in grades for target in dict.fromkeys(grade.case.targets))
    [(answer, _)] = targets.most_common(1)
    return metric.total([Grade(g.case, Reply(answer), answer, metric.score(answer, g.case)) for g in grades])

"""Tables of test scores, with each prompt's gain over the starting prompt, and the sentences that sum them up.

A task's gain and its 95% interval come from `lmbase.metrics.intervals`, applied to the same per-row results that
`trimtab compare` reads, so the two agree. The interval of the mean over tasks is combined from the tasks' own.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any

from lmbase.chat.requests import Reply
from lmbase.metrics import intervals
from lmbase.tasks.metrics import Grade, Metric
from lmbase.tasks.results import Graded, row_results
from lmbase.tasks.task import Task, identity
from prompts.config import BEFORE
from prompts.splits import CHANCE_OVERLAP

Columns = Mapping[Task, Mapping[str, Graded]]
ROUNDING = 1e-9  # Two means of the same scores may differ by this much.


def table(tasks: Columns) -> dict[str, Any]:
    """From each task's grades in each column. One column is `BEFORE`, and the others are compared with it."""
    entries = {task.name: _task_entry(task, columns) for task, columns in tasks.items()}
    share_rows, means = _share_rows(tasks), {}
    for column in next(iter(tasks.values())):
        cells = [entry["prompts"][column] for entry in entries.values()]
        means[column] = {key: fmean(cell[key] for cell in cells) for key in ("score", "unparsed", "cut_off")}
        if column != BEFORE:
            means[column] |= _mean_gain(cells, share_rows=share_rows)
    rows, baselines = ([entry[key] for entry in entries.values()] for key in ("rows", "majority"))
    majority = None if None in baselines else fmean(baselines)
    return {"tasks": entries, "mean": {"rows": sum(rows), "majority": majority, "prompts": means}}


def table_of_models(models: Mapping[str, Columns]) -> dict[str, Any]:
    """The first model's table, with the others' under `models`. Their cells are also compared with its own."""
    (name, first), *others = models.items()
    tables, share_rows = {other: table(tasks) for other, tasks in others}, _share_rows(first)
    for other, tasks in others:
        for column, mean in tables[other]["mean"]["prompts"].items():
            gains = {task.name: gain(task, first[task][column], tasks[task][column]) for task in tasks}
            mean["vs_model"] = _mean_gain(list(gains.values()), share_rows=share_rows)
            for task_name, own in gains.items():
                tables[other]["tasks"][task_name]["prompts"][column]["vs_model"] = own
    return table(first) | {"model": name, "models": tables}


def by_model(results: Mapping[str, Any]) -> dict[str, Mapping[str, Any]]:
    """Each model's table. A run with only one model does not name it."""
    return {results.get("model", ""): results, **results.get("models", {})}


def _share_rows(tasks: Columns) -> bool:
    inputs = [{identity(grade.case) for grade in columns[BEFORE][0]} for columns in tasks.values()]
    return len(set().union(*inputs)) < (1 - CHANCE_OVERLAP) * sum(map(len, inputs))


def gain(task: Task, before: Graded, after: Graded) -> dict[str, Any]:
    """A row is `fixed` if its score rose, and `broken` if it fell."""
    rows = row_results(task, {"reference": before, "model": after})
    old, new, prompt_keys = ([row[key] for row in rows] for key in ("reference", "model", "topic"))
    found = intervals.difference("score", old, new, prompt_keys)
    assert found is not None  # A task has at least two test rows.
    changes = [
        b["score"][0] / b["score"][1] - a["score"][0] / a["score"][1] for a, b in zip(old, new, strict=True)
    ]
    counts = {"fixed": sum(c > ROUNDING for c in changes), "broken": sum(c < -ROUNDING for c in changes)}
    # There is no interval if all the rows count as one prompt, and then any gain is possible.
    return _gain_entry(found.value, found.interval or [-1.0, 1.0]) | counts


def verdicts(subjects: Mapping[str, str], tasks: str, results: Mapping[str, Any]) -> Iterator[str]:
    """`subjects` says in words what each column that is worth a sentence holds, and `tasks` names the table."""
    for model, own in by_model(results).items():
        if versus := own["mean"]["prompts"][BEFORE].get("vs_model"):
            yield _in_words(f"{model} vs {results['model']}, with the starting prompt, on the {tasks}", versus)
        for column, subject in subjects.items():
            yield verdict(subject + f" with {model}" * bool(model) + f", on the {tasks}", own, column)
        yield from (f"{model}: " * bool(model) + warning for warning in unparsed_warnings(own))


def _in_words(subject: str, mean: Mapping[str, Any]) -> str:
    points = (100 * share for share in (mean["gain"], *mean["interval"]))
    size = "{:+.1f} points (95% interval {:+.1f} to {:+.1f})".format(*points)
    if mean["verdict"] == "within noise":
        text = f"{subject}: {size}. The interval includes zero, so the change is within noise."
    else:
        text = f"{subject}: {mean['verdict']}, by {size}."
    return f"{text} Rows fixed: {mean['fixed']:,}; broken: {mean['broken']:,}."


def verdict(subject: str, results: Mapping[str, Any], column: str) -> str:
    """Says in words how one column of a table compares with `BEFORE`."""
    text = _in_words(subject, mean := results["mean"]["prompts"][column])
    worse = [name for name, task in results["tasks"].items() if task["prompts"][column]["verdict"] == "worse"]
    if worse and len(results["tasks"]) > 1:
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
    counts = {key: sum(one[key] for one in gains) for key in ("fixed", "broken")}
    return _gain_entry(mean, [mean - below, mean + above]) | counts


def _gain_entry(size: float, interval: list[float]) -> dict[str, Any]:
    return {"gain": size, "interval": interval, "verdict": intervals.standing("score", interval)}


def _majority(metric: Metric, grades: Sequence[Grade]) -> float | None:
    """The score of answering every row with the most common target."""
    if not metric.needs_target or any(grade.case.rubric for grade in grades):
        return None
    targets = Counter(target for grade in grades for target in dict.fromkeys(grade.case.targets))
    [(answer, _)] = targets.most_common(1)
    return metric.total([Grade(g.case, Reply(answer), answer, metric.score(answer, g.case)) for g in grades])

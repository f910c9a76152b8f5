"""`trimtab compare`: runs side by side, paired row by row with the first."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import product
from operator import and_
from pathlib import Path
from typing import Any

from lmbase.data.records import in_words
from lmbase.errors import InputError
from lmbase.metrics import intervals, thresholds
from lmbase.metrics.intervals import ExampleResult
from lmbase.metrics.table import METRICS
from lmbase.runs import ROW_RESULTS, Run, read_lines
from trimtab.results import evaluation
from trimtab.results.thresholds import of_comparison
from trimtab.resuming import flat, with_defaults

Results = list[dict[str, Any]]
_NOT_SETTINGS = ("output", "evaluate.output", "thresholds", "evaluate.thresholds")
_NOT_COMPARABLE = {
    "reward": "their rewards differ",
    "tokens": "they tokenize the rows differently",
    "reference": "their references differ",
    "answers": "they score different answers of the rows, or rate them differently",
    "judge": "their judges, or the answers that they were judged against, differ",
    "tasks": "their tasks are scored differently",
}


def compare(folders: Sequence[Path]) -> dict[str, Any]:
    if len(folders) < 2 or len({folder.resolve() for folder in folders}) < len(folders):
        raise InputError("Give two or more different runs to compare.")
    runs = list(map(Run, folders))
    root = os.path.commonpath([folder.resolve() for folder in folders])
    names = [os.path.relpath(folder.resolve(), root) for folder in folders]
    results = list(map(_results, runs))
    rows = _paired(runs, _without_unread(results))
    found = list(_metrics(runs, rows))
    verdicts = [
        evaluation.verdict(
            name,
            names[0],
            (evaluation.Standing(metric["name"], metric["task"], metric["standings"][at]) for metric in found),
            _answered(rows, at + 1),
        )
        or f"{name} and {names[0]} have no metric in common that says which is better."
        for at, name in enumerate(names[1:])
    ]
    for (at, name), (basis, reason) in product(enumerate(names[1:]), _NOT_COMPARABLE.items()):
        if apart := [metric["label"] for metric in found if basis in metric["apart"][at]]:
            verdicts.append(f"Not compared for {name}, because {reason}: {'; '.join(apart)}.")
    if unread := max(map(len, results)) - len(rows):
        verdicts.append(
            f"{unread:,} rows are left out, because not every run held them out. A run that does not read "
            "labels skips the bad answers, and keeps the unrated ones."
        )
    is_rated = any(result.keys() & {"labels", "ranks"} for own in results for result in own)
    if is_rated and (unread or any("answers" in keys for metric in found for keys in metric["apart"])):
        verdicts.append(
            f"To compare the models on the same answers, run `task: evaluate` on each with {_kind(results)}."
        )
    if any("tasks" in keys for metric in found for keys in metric["apart"]):
        verdicts.append(
            "To compare task scores, evaluate each model again with the same `tasks` and a new `output`."
        )
    for name, run in zip(names, runs, strict=True):
        if seen := run.metrics.get("trained_on"):
            verdicts.append(
                f"{name} was trained on the prompts of {len(seen):,} of these rows, which inflates its scores."
            )
        if run.metrics.get("failed_rows"):
            verdicts.append(f"In {name}, {run.metrics['warnings'][0]}")
    answers = [
        {"prompt": row[0]["prompt"], "answers": [result["model"]["answer"] for result in row]}
        for row in rows
        if all("answer" in result["model"] for result in row)
    ]
    answers.sort(key=lambda entry: -len(set(entry["answers"])))
    return {
        "runs": names,
        "rows": len(rows),
        "settings": _settings(runs),
        "figures": found,
        "answers": answers,
        "verdicts": verdicts,
    }


def with_thresholds(found: dict[str, Any], texts: Sequence[str]) -> dict[str, Any]:
    if not texts:
        return found
    thresholds.check(texts, [thresholds.Measurable(one["name"], one["task"], True) for one in found["figures"]])
    return found | {"thresholds": thresholds.outcomes(texts, of_comparison(found))}


def _results(run: Run) -> Results:
    _ = run.metrics
    if run.task == "attribution":
        raise InputError(
            f"{run.path} is an attribution run, which has no rows to pair. Its own report compares methods."
        )
    if run.task == "generate":
        raise InputError(
            f"{run.path} only generated answers. Run `task: evaluate` on each model, and compare those."
        )
    if run.task in ("pipeline", "sweep"):
        raise InputError(f"{run.path} is a {run.task}. Compare the runs that are inside it.")
    if not (results := read_lines(run, ROW_RESULTS)):
        raise InputError(f"{run.path} held out no rows. Run `task: evaluate` on it, and compare that run.")
    return results


def _kind(results: Sequence[Results]) -> str:
    """The setting that makes an evaluation read all the answers that any of these runs read."""
    is_ranked = any("ranks" in result for own in results for result in own)
    return f"`data.kind: {'rankings' if is_ranked else 'labels'}`"


def _without_unread(results: Sequence[Results]) -> list[Results]:
    """A run that does not read labels, such as `sft`, has unrated answers in place of the bad ones."""
    if len({any("labels" in result for result in own) for own in results}) == 1:
        return list(results)
    good = [[result for result in own if any(result.get("labels", [True]))] for own in results]
    shared = reduce(and_, (Counter(map(_first_answer, own)) for own in good))
    # Held-out prompts are chosen by hash, so with the same file and seed, one run has most of another's.
    if 2 * shared.total() <= min(map(len, good)):
        return list(results)
    return [_among(own, shared.copy()) for own in good]


def _among(results: Results, wanted: Counter[str]) -> Results:
    kept = []
    for result in results:
        wanted[_first_answer(result)] -= 1
        if wanted[_first_answer(result)] >= 0:
            kept.append(result)
    return kept


def _first_answer(result: ExampleResult) -> str:
    return str(result["id"].partition("-")[0])


def _answers_of(result: ExampleResult) -> tuple[str, list[int]]:
    """Which answers the row has, and how it ranks them. A bad answer has rank 1, like a rejected one."""
    ranks = result.get("ranks") or [int(not is_good) for is_good in result.get("labels", ())]
    return result["id"], ranks or [0, 1][: 1 + ("rejected" in result)]


def _paired(runs: Sequence[Run], results: Sequence[Results]) -> list[tuple[ExampleResult, ...]]:
    """Rows are matched by their text, so neither their order nor their file matters."""
    # Of the same row, `sft` reads the best answer, `bpo` the best and the worst, and `pairs: all` every answer.
    ranked = {any("ranks" in result for result in own) for own in results}
    has_pairs = all(any({"expected", "rejected"} <= result.keys() for result in own) for own in results)
    has_more = any(len(result.get("labels", ())) > 2 for own in results for result in own)
    reads_alike = ranked == {True} or (ranked == {False} and has_pairs and not has_more)

    def key(result: ExampleResult) -> str:
        return str(result["id"]) if reads_alike else _first_answer(result)

    keys = [Counter(map(key, own)) for own in results]
    for at, run in enumerate(runs):
        if keys[at] != keys[0]:
            owner = 0 if keys[0] - keys[at] else at
            lone = keys[owner] - keys[at - owner]
            example = next(result for result in results[owner] if key(result) in lone)
            raise InputError(
                f"{runs[0].path} and {run.path} were evaluated on different rows, so they cannot be paired: they "
                f"have {keys[0].total():,} and {keys[at].total():,}, and share {(keys[0] & keys[at]).total():,}. "
                f"Only {runs[owner].path} has {in_words(example)}, {example['prompt'][-60:]!r}. Run `task: "
                "evaluate` on each with the same `data.eval` or `tasks`, and compare those runs."
            )
    order = sorted(range(len(results[0])), key=lambda at: _answers_of(results[0][at]))
    rows = zip(order, zip(*(sorted(own, key=_answers_of) for own in results), strict=True), strict=True)
    return [row for _, row in sorted(rows, key=lambda entry: entry[0])]


def _answered(rows: Sequence[tuple[ExampleResult, ...]], at: int) -> list[evaluation.AnsweredRow]:
    return [evaluation.AnsweredRow(row[0].get("task"), row[at]["model"], row[0]["model"]) for row in rows]


def _is_graded_differently(runs: Sequence[Run], rows: Sequence[tuple[ExampleResult, ...]], at: int) -> bool:
    """Whether the same answer got two scores, as it does once a release corrects a metric. A judge may waver."""
    if any(key.endswith("rubric") for run in (runs[0], runs[at]) for key, _ in flat(run.record["recipe"], ())):
        return False
    return any(
        row.ours["answer"] == row.theirs["answer"] and row.ours["score"] != row.theirs["score"]
        for row in _answered(rows, at)
        if row.task and row.has_answers and row.is_unchanged
    )


def _metrics(runs: Sequence[Run], rows: Sequence[tuple[ExampleResult, ...]]) -> Iterator[dict[str, Any]]:
    """Each metric, on the rows where every run has it. Tasks come first."""
    for task in sorted(dict.fromkeys(row[0].get("task") for row in rows), key=lambda task: task is None):
        own = [row for row in rows if row[0].get("task") == task]
        bases = [run.record.get("basis", {}) for run in runs]
        for at in range(1, len(runs)):
            if _is_graded_differently(runs, own, at):
                bases[at] = bases[at] | {"tasks": "graded differently"}
        for name, info in METRICS.items():
            shared = [row for row in own if all(intervals.has(result["model"], name) for result in row)]
            prompt_keys = [row[0]["topic"] for row in shared]
            sides = [[row[at]["model"] for row in shared] for at in range(len(runs))]
            values = [intervals.estimate(name, side, prompt_keys) for side in sides]
            if not all(values):
                continue
            tokens = [{"tokens": [side[1] for row in one if (side := row.get("loss"))]} for one in sides]
            answers = [{"answers": [_answers_of(row[at]) for row in shared]} for at in range(len(runs))]
            contexts = [a | b | c for a, b, c in zip(bases, tokens, answers, strict=True)]
            apart = [[key for key in info.depends_on if c.get(key) != contexts[0].get(key)] for c in contexts[1:]]
            good = [[sum(row[at].get("labels", [True])) for row in shared] for at in range(len(runs))]
            # The loss is that of all the good answers, so it has other tokens if a run has more of them.
            apart = [
                ["answers"] if keys == ["tokens"] and counts != good[0] else keys
                for keys, counts in zip(apart, good[1:], strict=True)
            ]
            gaps = [
                None if keys else intervals.difference(name, sides[0], side, prompt_keys)
                for side, keys in zip(sides[1:], apart, strict=True)
            ]
            yield {
                "name": name,
                "task": task,
                "label": evaluation.label(name, task),
                "rows": len(shared),
                "values": [value and value._asdict() for value in values],
                "differences": [gap and gap._asdict() for gap in gaps],
                "standings": [gap and intervals.standing(name, gap.interval) for gap in gaps],
                "apart": apart,
            }


def _settings(runs: Sequence[Run]) -> dict[str, list[Any]]:
    """The keys that differ. An evaluation shows those of the evaluated run, and its own under `evaluate`."""
    records = [run.record for run in runs]
    made = [r.get("evaluated") if r["recipe"]["task"] == "evaluate" else r["recipe"] for r in records]
    made = [recipe and with_defaults(recipe) for recipe in made]  # An earlier release stored fewer keys.
    measured = [
        {"evaluate": with_defaults(r["recipe"])} if r["recipe"]["task"] == "evaluate" else None for r in records
    ]
    differing = {}
    for recipes in (made, measured):
        keys = [dict(flat(recipe or {}, _NOT_SETTINGS)) for recipe in recipes]
        for key in dict.fromkeys(key for own in keys for key in own):
            if len({repr(own.get(key)) for own in keys if own}) > 1:
                differing[key] = [own.get(key) for own in keys]
    return differing

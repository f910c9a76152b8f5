"""A sweep's trials and its winner."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rich.table import Table

from align.objectives.table import OBJECTIVES
from lmbase.chat.notes import row_name
from lmbase.runs import WINNER, Run, is_run
from trimtab.terminal import console, end_of, inert, row_of, say

_MOST_WARNINGS = 5
# The sections of `metrics.json` that hold the scores of tasks.
_TASK_SCORES = ("tasks.", "source.", "unseen.", "adaptation.", "search.")


def show_sweep_results(run: Run) -> None:
    console().print(trial_table(run))
    for sentence in verdicts(run):
        say(sentence, "bold")
    if run.metrics["winner"]:
        say(f"The winner's run is {run.winner.path}, and its recipe is {run.path / WINNER}")


def shown(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else "absent" if value is None else end_of(str(value), 60)


def in_words(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{key} {shown(value)}" for key, value in values.items())


def metric_names(recipe: Mapping[str, Any]) -> list[str]:
    """The metric that is optimized, and then those that have a limit."""
    goal = recipe.get("maximize") or recipe["minimize"]
    return list(dict.fromkeys([goal, *recipe["at_most"], *recipe["at_least"]]))


def trial_table(run: Run) -> Table:
    recipe, metrics = run.record["recipe"], run.metrics
    table = Table("Trial", *map(inert, [*recipe["space"], *metric_names(recipe)]), "", "Folder")
    for column in table.columns:
        column.overflow = "fold"
    for trial in metrics["trials"]:
        results = [shown(trial["figures"][name]) if "figures" in trial else "" for name in metric_names(recipe)]
        note = "failed" if "error" in trial else "outside limits" if trial["broken"] else ""
        values = [shown(trial["values"][key]) for key in recipe["space"]]
        is_winner = trial == metrics["winner"]
        cells = row_of(str(trial["trial"]), *values, *results, "winner" if is_winner else note, trial["run"][-8:])
        table.add_row(*cells, style="bold" if is_winner else None)
    return table


def _reply_warnings(run: Run, trials: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    """What the trials' own runs say about failed rows and unfinished replies."""
    numbers: dict[str, list[str]] = {}
    failed = set()
    for trial in trials:
        metrics = Run(folder).metrics if is_run(folder := run.path / trial["run"]) else {}
        failed.add(frozenset(map(row_name, metrics.get("failed_rows", ()))))
        for warning in metrics.get("warnings", ()):
            numbers.setdefault(warning, []).append(str(trial["trial"]))
    for warning, own in list(numbers.items())[:_MOST_WARNINGS]:
        yield f"{'Trials' if own[1:] else 'Trial'} {', '.join(own)}: {warning}"
    if len(numbers) > _MOST_WARNINGS:
        yield f"The reports of the trials have {len(numbers) - _MOST_WARNINGS} more such warnings."
    if len(failed) > 1:
        yield (
            "Different rows failed in different trials, so their scores are not on the same rows. "
            "`trimtab compare` on the trials' folders uses only the rows that all of them have."
        )


def _grading_warning(run: Run, trials: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    """A sweep that is continued after an upgrade keeps the scores of its finished trials."""
    if not any(name.startswith(_TASK_SCORES) for name in metric_names(run.record["recipe"])):
        return
    runs = {str(trial["trial"]): Run(folder) for trial in trials if is_run(folder := run.path / trial["run"])}
    revisions = {number: own.record.get("grading", 1) for number, own in runs.items()}
    if earlier := [number for number, revision in revisions.items() if revision < max(revisions.values())]:
        yield (
            f"An earlier release graded {'trials' if earlier[1:] else 'trial'} {', '.join(earlier)}, and it "
            "scored some replies differently, so the winner may be wrong. To grade all the trials alike, run the "
            "sweep with a new `output`."
        )


def verdicts(run: Run) -> Iterator[str]:
    recipe, metrics = run.record["recipe"], run.metrics
    trials, winner, goal = metrics["trials"], metrics["winner"], metric_names(recipe)[0]
    measured = [trial for trial in trials if "figures" in trial]
    if failed := [trial for trial in trials if "error" in trial]:
        yield f"{len(failed)} of {len(trials)} trials failed. Trial {failed[0]['trial']}: {failed[0]['error']}"
    if len({trial["rows"] for trial in measured}) > 1:
        yield (
            "The trials held out different rows, so their metrics also differ by chance. "
            "Set `recipe.data.eval` to give them the same rows."
        )
    if recipe["recipe"]["task"] not in OBJECTIVES:
        yield from _grading_warning(run, measured)
        yield from _reply_warnings(run, measured)
    if winner is None:
        yield "No trial stayed within the limits, so there is no winner." if measured else "There is no winner."
        return
    yield f"Trial {winner['trial']} wins, with {in_words(winner['values'])}: {in_words(winner['figures'])}."
    if interval := winner["interval"]:
        others = {t["run"]: t["figures"][goal] for t in measured if not t["broken"] and t["run"] != winner["run"]}
        if close := sum(interval[0] <= value <= interval[1] for value in others.values()):
            yield "Its 95% interval, {:.3g} to {:.3g}, also covers {} of the other trials.".format(
                *interval, close
            )
    objective = OBJECTIVES.get(recipe["recipe"]["task"])
    if test := metrics.get("test"):
        again = {f"eval.{name}": value for name, value in test.items() if f"eval.{name}" in winner["figures"]}
        if objective and "loss" not in objective.test_metrics:  # `evaluate` gives the per-token loss instead.
            again.pop("eval.loss", None)
        yield f"On {test['rows']:,} {'test' if test['stale_rows'] else 'fresh'} rows: {in_words(again)}."
        if test["stale_rows"]:
            yield (
                f"The winner was trained or chosen on the prompts of {test['stale_rows']:,} of them, "
                "so this result is optimistic."
            )
    elif len(measured) > 1:
        fix = " Set `test` to evaluate it on fresh rows." if objective and objective.test_metrics else ""
        yield f"The winner was chosen on the rows that gave these metrics, so they are optimistic.{fix}"

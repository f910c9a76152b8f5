"""A sweep's trials and its winner."""

from collections.abc import Iterator, Mapping
from typing import Any

from rich.table import Table

from lmbase.runs import WINNER, Run
from trimtab.terminal import console, end_of, inert, row_of


def show_sweep_results(run: Run) -> None:
    out = console()
    out.print(trial_table(run))
    for sentence in verdicts(run):
        out.print(inert(sentence), style="bold", soft_wrap=True)
    if run.metrics["winner"]:
        out.print(inert(f"Its run is {run.winner.path}, and its recipe {run.path / WINNER}"), soft_wrap=True)


def shown(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else "absent" if value is None else end_of(str(value), 60)


def in_words(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{key} {shown(value)}" for key, value in values.items())


def figures_of(recipe: Mapping[str, Any]) -> list[str]:
    """The goal, and then those that have a limit."""
    goal = recipe.get("maximize") or recipe["minimize"]
    return list(dict.fromkeys([goal, *recipe["at_most"], *recipe["at_least"]]))


def trial_table(run: Run) -> Table:
    recipe, metrics = run.record["recipe"], run.metrics
    table = Table("Trial", *map(inert, [*recipe["space"], *figures_of(recipe)]), "", "Folder")
    for column in table.columns:
        column.overflow = "fold"
    for trial in metrics["trials"]:
        figures = [shown(trial["figures"][name]) if "figures" in trial else "" for name in figures_of(recipe)]
        note = "failed" if "error" in trial else "past a limit" if trial["broken"] else ""
        values = [shown(trial["values"][key]) for key in recipe["space"]]
        is_winner = trial == metrics["winner"]
        cells = row_of(str(trial["trial"]), *values, *figures, "winner" if is_winner else note, trial["run"][-8:])
        table.add_row(*cells, style="bold" if is_winner else None)
    return table


def verdicts(run: Run) -> Iterator[str]:
    recipe, metrics = run.record["recipe"], run.metrics
    trials, winner, goal = metrics["trials"], metrics["winner"], figures_of(recipe)[0]
    measured = [trial for trial in trials if "figures" in trial]
    if failed := [trial for trial in trials if "error" in trial]:
        yield f"{len(failed)} of {len(trials)} trials failed. Trial {failed[0]['trial']}: {failed[0]['error']}"
    if len({trial["rows"] for trial in measured}) > 1:
        yield "The trials held out different rows, so their figures differ by chance too. Give them one file."
    if winner is None:
        yield "No trial kept the limits, so there is no winner." if measured else "There is no winner."
        return
    yield f"Trial {winner['trial']} wins, with {in_words(winner['values'])}: {in_words(winner['figures'])}."
    if interval := winner["interval"]:
        others = {t["run"]: t["figures"][goal] for t in measured if not t["broken"] and t["run"] != winner["run"]}
        if close := sum(interval[0] <= value <= interval[1] for value in others.values()):
            yield "Other trials within its 95% interval of {:.3g} to {:.3g}: {}.".format(*interval, close)
    if test := metrics.get("test"):
        again = {f"eval.{name}": value for name, value in test.items() if f"eval.{name}" in winner["figures"]}
        if recipe["recipe"]["task"] == "bpo":  # An evaluation's loss is that of the tokens, not of the pairs.
            again.pop("eval.loss", None)
        yield f"On {test['rows']:,} {'test' if test['stale_rows'] else 'fresh'} rows: {in_words(again)}."
        if test["stale_rows"]:
            yield f"It was trained or chosen on the prompts of {test['stale_rows']:,} of them, which flatters it."
    elif len(measured) > 1:
        fix = " Set `test` to measure it on fresh ones." * (recipe["recipe"]["task"] in ("sft", "bpo"))
        yield f"It was chosen on the rows that gave these figures, which flatters it.{fix}"

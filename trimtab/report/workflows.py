"""The reports of the `select` and `sweep` tasks."""

from collections.abc import Iterator
from typing import Any

from lmbase.progress import duration
from lmbase.runs import WINNER, Run
from trimtab.report import charts
from trimtab.report.answers import MOST_SAMPLES
from trimtab.report.charts import Chart, Dot
from trimtab.report.pages import Body, Sample, Section, Tile
from trimtab.results import selection, sweep

_MOST_ROWS, _LONGEST_NAME = 500, 14


def of_selection(run: Run, metrics: dict[str, Any], outcomes: list[dict[str, Any]]) -> Body:
    tiles = [
        Tile("Rows written", f"{metrics['written']:,}", f"of {metrics['of']:,}, in {duration(metrics['seconds'])}")
    ]
    answers = [
        Sample(answer["prompt"], [("Traced" if answer["traced"] else "Not traced", answer["completion"])])
        for answer in metrics["answers"][:MOST_SAMPLES]
    ]
    rows = Section("Selected rows", tables=[selection.selected_table(run, _MOST_ROWS)])
    return Body(tiles, [selection.summary(run), metrics["trust"]], [rows, Section("Queries", samples=answers)])


def of_sweep(run: Run, metrics: dict[str, Any], outcomes: list[dict[str, Any]]) -> Body:
    trials, winner = metrics["trials"], metrics["winner"]
    kept = sum("figures" in trial and not trial["broken"] for trial in trials)
    tiles = [
        Tile(name, f"{value:.3g}", "of the winner") for name, value in (winner or {}).get("figures", {}).items()
    ]
    tiles.append(Tile("Trials", f"{len(trials):,}", f"{kept:,} within the limits"))
    failures = "\n".join(f"Trial {trial['trial']}: {trial['error']}" for trial in trials if "error" in trial)
    listings = {"Failures": failures} if failures else {}
    listings |= {"The winner's recipe": (run.path / WINNER).read_text(encoding="utf-8")} if winner else {}
    sections = [
        Section("The trade-off", charts=list(_trade_offs(run.record["recipe"], metrics))),
        Section("Trials", tables=[sweep.trial_table(run)], listings=listings),
    ]
    return Body(tiles, list(sweep.verdicts(run)), sections)


def _trade_offs(recipe: dict[str, Any], metrics: dict[str, Any]) -> Iterator[Chart]:
    """The goal against each limited figure, and then against each key that was searched."""
    goal, *limited = sweep.figures_of(recipe)
    measured = [trial for trial in metrics["trials"] if "figures" in trial]
    for part, names in (("figures", limited), ("values", recipe["space"])) if measured else ():
        for name in names:
            limits = [
                own[name] for own in (recipe["at_most"], recipe["at_least"]) if part == "figures" and name in own
            ]
            places = [trial[part][name] for trial in measured]
            if not all(type(place) in (int, float) for place in places):
                places = [_named(sweep.shown(place), recipe["space"][name].index(place)) for place in places]
            dots = [
                Dot(
                    place,
                    trial["figures"][goal],
                    str(trial["trial"]),
                    not trial["broken"],
                    trial == metrics["winner"],
                )
                for place, trial in zip(places, measured, strict=True)
            ]
            yield charts.scatter(f"{goal} against {name}", dots, name, limits)


def _named(value: str, place: int) -> str:
    """Short enough for an axis."""
    return value if len(value) <= _LONGEST_NAME else f"{place + 1}: …{value[-_LONGEST_NAME:]}"

"""The report of a `generate` run."""

from collections.abc import Mapping
from itertools import islice
from typing import Any

from align.generate.output import rows_in
from lmbase.data.messages import as_words
from lmbase.data.records import in_words
from lmbase.data.schemas.generations import DETAILS, FINISH_REASONS, LENGTH, unanswered
from lmbase.progress import duration
from lmbase.runs import GENERATIONS, Run
from trimtab.report import charts
from trimtab.report.answers import MOST_SAMPLES
from trimtab.report.pages import ReportBody, ReportSection, Sample, Tile
from trimtab.results.generation import interval_of, metrics_table, reward_labels

_CHARTED_ROWS, _SIDES = 2000, 3


def generation_report(run: Run) -> ReportBody:
    metrics, file = run.metrics, run.path / GENERATIONS
    found, counts = metrics["eval"], metrics["counts"]
    tiles = [
        Tile(label, f"{found[name]:.3f}", (ends := interval_of(found, name)) and f"95% interval {ends}")
        for name, label in reward_labels(run).items()
    ]
    if "equal_scores" in found:
        tiles.append(Tile("Rows with equal scores", f"{found['equal_scores']:.0%}", "which give no preference"))
    note = f"for {counts['rows']:,} rows, in {duration(metrics['seconds'])}"
    tiles.append(Tile("Candidates", f"{counts['candidates']:,}", note))
    samples, scores, lengths = list[Sample](), list[float](), list[float]()
    for row in islice(rows_in(file), _CHARTED_ROWS) if file.exists() else ():
        if texts := [text for text in row["candidates"] if text is not None]:
            samples += [_sample(row)] if len(samples) < MOST_SAMPLES else []
            lengths.append(sum(map(len, texts)) / len(texts))
        if own := [score for score in row.get("scores", ()) if score is not None]:
            scores.append(sum(own) / len(own))
    first = f", in the first {_CHARTED_ROWS:,} rows" * (counts["rows"] > _CHARTED_ROWS)
    curve = {"Expected reward": metrics.get("best_of_n", [])}
    plots = [
        charts.curves("Reward of the best of n candidates", curve, "Candidates (n)"),
        charts.histogram(f"Mean score of each row{first}", scores, "Reward"),
        charts.histogram(f"Mean length of each row's candidates{first}", lengths, "Characters"),
    ]
    shown = f"The first rows of {GENERATIONS}, each with up to {_SIDES} of its distinct candidates"
    sections = [
        ReportSection("Metrics", charts=plots, tables=[metrics_table(run)]),
        ReportSection("Samples", [shown + ", from the best to the worst" * bool(scores) + "."], samples=samples),
    ]
    return ReportBody(tiles, metrics.get("warnings", []), sections)


def _sample(row: Mapping[str, Any]) -> Sample:
    details, sides = row[DETAILS], dict[str, tuple[str, str]]()
    scores = row.get("scores") or [None] * len(row["candidates"])
    for at in sorted(range(len(scores)), key=lambda at: (scores[at] is None, -(scores[at] or 0))):
        heading = f"Candidate {at + 1}" + ("" if scores[at] is None else f", score {scores[at]:.3g}")
        if (text := row["candidates"][at]) is not None:
            sides.setdefault(text, (heading + ", cut off" * (details[FINISH_REASONS][at] == LENGTH), text))
    every = list(sides.values())
    shown = every if len(every) <= _SIDES else [*every[: _SIDES - 1], every[-1]]
    return Sample(as_words(unanswered(details))[0], shown, in_words(details))

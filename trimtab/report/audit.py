"""The report of an `audit` run, and the page of `trimtab audit --html`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from attribution.counts import SUSPECT
from lmbase.progress import duration
from lmbase.runs import Run
from trimtab.report.answers import MOST_SAMPLES
from trimtab.report.pages import ReportBody, ReportSection, Sample, Tile, page
from trimtab.results import audit

_TITLES = {"flipped": "Likely flipped", "wrong_answer": "Likely wrong answers", "duplicate": "Duplicates"}


def audit_report(run: Run) -> ReportBody:
    metrics = run.metrics
    tiles, verdicts, sections = _body(metrics)
    note = f"of {metrics['of']:,}, in {duration(metrics['seconds'])}"
    written = Tile("Rows written", f"{metrics['written']:,}", note)
    return ReportBody([*tiles, written], [*verdicts, audit.summary(run)], sections)


def page_of_audit(run: Path, found: Mapping[str, Any]) -> str:
    return page(run.resolve().name, "The suspect rows of the corpus", *_body(found))


def _body(found: Mapping[str, Any]) -> ReportBody:
    tiles, sections = [Tile("Rows audited", f"{found['audited']:,}")], []
    for kind, count in found["suspects"].items():
        tiles.append(Tile(_TITLES[kind], f"{count:,}", f"{count / found['audited']:.1%} of the rows"))
        rows = [row for row in found["rows"] if row["kind"] == kind and row["score"] >= SUSPECT][:MOST_SAMPLES]
        notes = [f"These are the first {len(rows):,} of {count:,}."] * (len(rows) < count)
        sections.append(ReportSection(_TITLES[kind], notes, samples=list(map(_sample, rows))))
    others = [row for row in found["rows"] if row["score"] < SUSPECT][: audit.SHOWN_ROWS]
    sections.append(ReportSection("The next rows, which are not suspects", samples=list(map(_sample, others))))
    return ReportBody(tiles, [found["verdict"], audit.MEANING], sections)


def _sample(row: Mapping[str, Any]) -> Sample:
    answers = [(audit.heading_of(answer), answer["completion"].strip()) for answer in row["answers"]]
    return Sample(row["prompt"].strip(), answers, f"{audit.place_of(row)} · {row['score']:.2f} · {row['reason']}")

"""The pages that `--html` writes, for `trimtab compare` and `trimtab explain`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lmbase.metrics.table import METRICS
from trimtab.report import charts
from trimtab.report.charts import BLUE, GREY, ORANGE, Bar
from trimtab.report.pages import ReportSection, Sample, page
from trimtab.results import attribution, comparison, thresholds

MOST_SAMPLES = 100


def page_of_comparison(found: Mapping[str, Any]) -> str:
    first, *others = found["runs"]
    differences = [
        Bar(
            f"{metric['label']}: {name}",
            100 * difference["value"],
            difference["interval"] and [100 * end for end in difference["interval"]],
            {"better": BLUE, "worse": ORANGE}.get(standing, GREY),
        )
        for metric in found["figures"]
        for name, difference, standing in zip(others, metric["differences"], metric["standings"], strict=True)
        if difference and standing and METRICS[metric["name"]].is_share
    ]
    chart = charts.bars(f"Difference from {first}, with 95% intervals", differences, "Percentage points")
    answers = [
        Sample(e["prompt"], list(zip(found["runs"], e["answers"], strict=True)))
        for e in found["answers"][:MOST_SAMPLES]
    ]
    outcomes = found.get("thresholds", ())
    sections = [
        threshold_section(outcomes),
        ReportSection(
            "Settings that differ", tables=[comparison.settings_table(found)] if found["settings"] else []
        ),
        ReportSection("Metrics", charts=[chart], tables=[comparison.metrics_table(found)]),
        ReportSection("Answers", samples=answers),
    ]
    verdicts = [*thresholds.failures(outcomes), *found["verdicts"]]
    return page(" · ".join(found["runs"]), f"Compared on the same {found['rows']:,} rows", [], verdicts, sections)


def threshold_section(outcomes: thresholds.Outcomes) -> ReportSection:
    return ReportSection("Thresholds", tables=[thresholds.threshold_table(outcomes)] if outcomes else [])


def page_of_explanations(run: Path, result: Mapping[str, Any], by: str | None) -> str:
    sections = [
        ReportSection(
            f"Query {number}",
            notes=list(filter(None, [attribution.caution(explanation)])),
            tables=[attribution.influence_table(explanation["influence"], by)] if by else [],
            samples=[attributed(explanation, end) for end in ("most", "least")],
        )
        for number, explanation in enumerate(result["queries"], 1)
    ]
    verdicts = [result["meaning"], result["trust"]]
    return page(run.resolve().name, "The training rows behind an answer", [], verdicts, sections)


def attributed(explanation: Mapping[str, Any], end: str) -> Sample:
    def side(row: Mapping[str, Any]) -> tuple[str, attribution.Pieces]:
        heading = "{}:{line} · {score:+.3g} ({percentile:.1f}%)".format(Path(row["file"]).name, **row)
        lead = attribution.SIDES.get((row.get("side", ""), row["score"] > 0), "→ ")
        prompt, answer = (attribution.pieces_of(row, part) for part in ("prompt", "completion"))
        return heading, [*prompt, (f"\n{lead}", False), *answer]

    asked = f"{explanation['prompt'].strip()}\n→ {explanation['completion'].strip()}"
    asked += f"\nInstead of: {explanation['instead_of'].strip()}" if "instead_of" in explanation else ""
    return Sample(asked, list(map(side, explanation[end])), f"Rows that support this {end}")

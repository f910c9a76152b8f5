"""A finished run's report: its task's own sections, then the data report and the settings."""

from collections.abc import Mapping, Sequence
from typing import Any

from lmbase.chat.notes import FailedRow, row_name
from lmbase.data.records import in_words
from lmbase.runs import ALL_NOTES, Run
from trimtab.recipe import yaml_text
from trimtab.report.answers import threshold_section
from trimtab.report.pages import ReportBody, ReportSection, Tile, page
from trimtab.results import checking, spending
from trimtab.tasks import all_tasks

_MOST_ENTRIES = 500


def report_of(run: Run) -> str:
    record, recipe = run.record, run.record["recipe"]
    body: ReportBody = all_tasks()[run.task].report(run)
    model = recipe.get("recipe", recipe).get("model") or " → ".join(recipe.get("stages", ["no model"]))
    context = {name: record[name] for name in ("paths", "versions", "hardware") if name in record}
    listings = {
        "The recipe, with defaults filled in": yaml_text.dump(recipe),
        "Code paths, versions and hardware": yaml_text.dump(context),
    }
    outcomes = run.metrics.get("thresholds", ())
    sections = [
        threshold_section(outcomes),
        *body.sections,
        ReportSection(
            "Cost", listings={"": spent} if (spent := "\n".join(spending.sentences(run.metrics))) else {}
        ),
        *([_failed_rows(failed)] if (failed := run.metrics.get("failed_rows")) else []),
        *[_data_report(record["data"])] * bool(record["data"]),
        ReportSection("Settings", listings=listings),
    ]
    fixes = [
        f"{' and '.join(change['files'])} changed after it failed in this run. Earlier work used the old code."
        for change in record.get("code_changes", ())
        if change["kept_scores"]
    ]
    subtitle = f"{run.task} · {model['name'] if isinstance(model, dict) else model}"
    missed = sum(not outcome["passed"] for outcome in outcomes)
    gate = Tile("Thresholds", "Failed" if missed else "Passed", f"{missed} of {len(outcomes)} checks failed")
    tiles = [gate, *body.tiles] if outcomes else body.tiles
    return page(run.path.resolve().name, subtitle, tiles, [*body.verdicts, *fixes], sections)


def _failed_rows(rows: Sequence[FailedRow]) -> ReportSection:
    lines = [f"{row_name(row)}: {row['reason']}." for row in rows[:_MOST_ENTRIES]]
    lines += ["The rest are in metrics.json."] * (len(rows) > _MOST_ENTRIES)
    return ReportSection(f"Failed rows ({len(rows):,})", listings={"": "\n".join(lines)})


def _data_report(data: Mapping[str, Any]) -> ReportSection:
    notes, listings = [], {}
    for name, data_report in data.items():
        notes += [f"{name}: {line}" for line in (data_report["source"], *checking.data_report_notes(data_report))]
        for key, fate in (("dropped", "dropped"), ("cut", "truncated")):
            if entries := data_report.get(key):
                lines = [f"{in_words(entry)}: {entry['reason']}" for entry in entries[:_MOST_ENTRIES]]
                count = checking.dropped_count(data_report) if key == "dropped" else data_report["truncated"]
                rest = ALL_NOTES if count > len(entries) else "run.json"
                lines += [f"The rest are in {rest}."] * (count > _MOST_ENTRIES)
                listings[f"{name}: {fate} rows ({count:,})"] = "\n".join(lines)
    return ReportSection("Data report", notes, tables=[checking.data_report_table(data)], listings=listings)

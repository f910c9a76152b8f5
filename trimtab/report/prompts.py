"""The body of a `prompts` run's report."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from lmbase.data.records import in_words
from lmbase.progress import duration
from lmbase.runs import ROW_RESULTS, Run, read_lines
from prompts.config import AFTER, BEFORE
from prompts.diffs import Hunk, hunks
from prompts.scores import ROUNDING, by_model
from trimtab.report import charts, lineage
from trimtab.report.answers import MOST_SAMPLES
from trimtab.report.charts import BLUE, GREY, ORANGE, Bar
from trimtab.report.pages import ReportBody, ReportSection, Revision, Sample, Tile
from trimtab.results import prompts

Answer = Mapping[str, Any]  # a line of `answers.jsonl`
Cell = tuple[str, str]  # the name of one of `other_models` or "", and that of a system prompt
_BEFORE, _AFTER = ("", BEFORE), ("", AFTER)
_MOST_SIDES = 5


class AnsweredCase(NamedTuple):
    result: Mapping[str, Any]  # its line of `rows.jsonl`
    answers: Mapping[Cell, Sequence[Answer]]  # one for each user prompt

    def score(self, cell: Cell) -> float:
        return fmean(answer["score"] for answer in self.answers[cell])


def prompts_report(run: Run) -> ReportBody:
    metrics, tiles, tables = run.metrics, [], []
    for name, title in ((name, title) for name, title in prompts.TITLES.items() if name in metrics):
        part = metrics[name]
        tables.append(_scores(title, part))
        before, after = (part["mean"]["prompts"].get(column) for column in (BEFORE, AFTER))
        note = f"{100 * before['score']:.1f} with the starting prompt" if after else "with the starting prompt"
        tiles.append(Tile(title, f"{100 * (after or before)['score']:.1f}", note))
    calls = sum(usage["calls"] for usage in metrics["calls"].values())
    tiles.append(Tile("Model calls", f"{calls:,}", f"in {duration(metrics['seconds'])}"))
    revisions = lineage.revisions(read_lines(run, "lineage.jsonl"))
    tried = ReportSection("Prompts that were tried", list(prompts.costs(metrics)), revisions=revisions)
    rows = list(_row_sections(list(_cases(run)), next(iter(prompts.model_names(metrics)), "")))
    sections = [_system_prompts(run), *tables] if "search" in metrics else [*tables, _system_prompts(run)]
    return ReportBody(tiles, metrics["verdicts"], [*sections, *rows, tried])


def _system_prompts(run: Run) -> ReportSection:
    recipe = run.record["recipe"]
    start, others = recipe["system_prompt"], recipe["evaluation"]["compare"]
    edits = [
        Revision(f"Line {hunk.line}", True, list(lineage.changes(_side(hunk, "+"), _side(hunk, "-"))))
        for hunk in hunks(start, run.system_prompt)
    ]
    listings = {f"The starting prompt, `{BEFORE}`" if others else "": start or "(none)"}
    if run.system_prompt != start:
        listings = {"The whole new prompt": run.system_prompt, "The whole starting prompt": start or "(none)"}
    listings |= {f"`{name}`": text or "(none)" for name, text in others.items()}
    title = "What changed in the system prompt" if edits else "The system prompt" + "s" * bool(others)
    return ReportSection(title, revisions=edits, listings=listings)


def _side(hunk: Hunk, without: str) -> str:
    return "\n".join(text for mark, text in hunk.sentences if mark != without)


def _scores(title: str, part: Mapping[str, Any]) -> ReportSection:
    gains = [
        Bar(
            f"{task}: {_heading((model, column), '')}",
            100 * scores["gain"],
            [100 * end for end in scores["interval"]],
            {"better": BLUE, "worse": ORANGE}.get(scores["verdict"], GREY),
        )
        for task in part["tasks"]
        for model, table in by_model(part).items()
        for column, scores in table["tasks"][task]["prompts"].items()
        if "gain" in scores
    ]
    curves = {
        column: [(point["calls"], 100 * point["score"]) for point in points]
        for column, points in (part.get("curves") or {}).items()
    }
    plots = [
        charts.bars("Gain over the starting prompt, with 95% intervals", gains, "Percentage points"),
        charts.curves("Score while user prompts are tuned", curves, "Calls"),
    ]
    return ReportSection(title, charts=plots, tables=[prompts.score_table(title, part)])


def _cases(run: Run) -> Iterator[AnsweredCase]:
    """`answers.jsonl` goes through a task's rows in the order of `rows.jsonl`, once for each user prompt."""
    answers: dict[str, dict[Cell, list[Answer]]] = {}
    for answer in read_lines(run, "answers.jsonl"):
        if answer["table"] != "adaptation":
            cell = answer.get("model", ""), answer["column"]
            answers.setdefault(answer["task"], {}).setdefault(cell, []).append(answer)
    results = read_lines(run, ROW_RESULTS)
    for task, cells in answers.items():
        rows = [result for result in results if result["task"] == task]
        for at, result in enumerate(rows):
            if "failure" not in result:
                yield AnsweredCase(result, {cell: own[at :: len(rows)] for cell, own in cells.items()})


def _row_sections(cases: Sequence[AnsweredCase], model: str) -> Iterator[ReportSection]:
    cells = list(cases[0].answers) if cases else []
    if _AFTER in cells:
        for title, sign in (("Fixed rows", 1), ("Broken rows", -1)):
            yield _ranked(title, cases, [_BEFORE, _AFTER], model, lambda s, sign=sign: sign * (s[1] - s[0]))
    if set(cells) - {_BEFORE, _AFTER}:
        yield _ranked("Rows on which the scores disagree", cases, cells, model, lambda s: max(s) - min(s))
    same = [case for case in cases if all(abs(case.score(c) - case.score(_BEFORE)) <= ROUNDING for c in cells)]
    missed = [case for case in same if case.score(_BEFORE) < 1]
    samples = [_sample(case, cells, model, lambda scores: -scores[0]) for case in missed[:MOST_SAMPLES]]
    title = "Rows that stay wrong" if len(cells) > 1 else "Wrong rows"
    yield _section(title, len(missed), samples)


def _ranked(
    title: str, cases: Sequence[AnsweredCase], cells: Sequence[Cell], model: str, gap: Callable[..., float]
) -> ReportSection:
    """The rows whose scores in these cells have a `gap` above zero, the largest first."""
    gaps = [(gap([case.score(cell) for cell in cells]), case) for case in cases]
    found = [case for size, case in sorted(gaps, key=lambda entry: -entry[0]) if size > ROUNDING]
    return _section(title, len(found), [_sample(case, cells, model, gap) for case in found[:MOST_SAMPLES]])


def _section(title: str, count: int, samples: Sequence[Sample]) -> ReportSection:
    notes = [f"These are the first {len(samples)}. Every reply is in answers.jsonl."] * (count > len(samples))
    return ReportSection(f"{title} ({count:,})", notes, samples=samples)


def _sample(case: AnsweredCase, cells: Sequence[Cell], model: str, gap: Callable[..., float]) -> Sample:
    """Of several user prompts, it shows the one with the largest `gap`. A tuned one is alone in its cell."""

    def under(at: int) -> list[Answer]:
        return [case.answers[cell][at % len(case.answers[cell])] for cell in cells]

    at = max(range(len(case.answers[_BEFORE])), key=lambda at: gap([answer["score"] for answer in under(at)]))
    asked, sides, notes = under(at)[0]["messages"][-1]["content"], [], []
    for cell, answer in zip(cells, under(at), strict=True):
        mark = {0: "✗", 1: "✓"}.get(answer["score"]) or f"{answer['score']:.2g} ·"
        count = len(case.answers[cell])
        mean = f" (mean of {count} user prompts: {case.score(cell):.2g})" * (count > 1)
        sides.append((f"{mark} {_heading(cell, model)}{mean}", answer["reply"]))
        if answer.get("feedback"):
            notes.append((f"Feedback on {_heading(cell, model)}", answer["feedback"]))
        if not cell[0] and (tuned := answer["messages"][-1]["content"]) != asked:
            notes.append((f"User prompt of {cell[1]}", tuned))
    result = case.result
    expected = f" · expected: {result['expected']}" if result.get("expected") else ""
    heading, per_model = f"{result['task']}, {in_words(result)}{expected}", sum(not cell[0] for cell in cells)
    per_line = per_model if 1 < per_model <= _MOST_SIDES else 0
    return Sample(asked if at else result["prompt"], sides + notes, heading, per_line)


def _heading(cell: Cell, first_model: str) -> str:
    return ", ".join(filter(None, (cell[0] or first_model, cell[1])))

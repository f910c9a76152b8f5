"""The tables and sentences that show a `prompts` run's results, in the terminal and in the report."""

from collections.abc import Iterator, Mapping
from typing import Any

from rich.box import SIMPLE_HEAD
from rich.panel import Panel
from rich.table import Column, Table

from lmbase.progress import duration
from lmbase.runs import Run
from prompts.config import BEFORE
from prompts.diffs import diff_text
from prompts.roles import OTHER
from prompts.scores import by_model
from trimtab.results import spending
from trimtab.terminal import console, inert, row_of

TITLES = {
    "source": "Source tasks",
    "unseen": "Unseen tasks",
    "adaptation": "Unseen tasks, with tuned user prompts",
}
_STOPS = {
    "rounds": "ran all its rounds",
    "max_calls": "was limited by `search.max_calls`",
    "budget": "was stopped by `budget` (raise it and run again to go on)",
    "no_failures": "stopped early, as the model failed on no feedback row (to find failures, raise `search.rows` "
    "and set a new `output`)",
}
_REJECTIONS = {"cut_off": "truncated", "slot_lost": "placeholder missing", "slot_added": "placeholder added"}
_REJECTIONS |= {"rows_failed": "most rows failed under it", "keep_changed": "`keep` passage changed"}


def show_prompt_results(run: Run) -> None:
    out, metrics = console(), run.metrics
    for name, title in TITLES.items():
        if name in metrics:
            out.print(score_table(title, metrics[name]))
    for column, points in metrics.get("adaptation", {}).get("curves", {}).items():
        steps = ", ".join(f"{100 * point['score']:.1f} ({point['calls']:,} calls)" for point in points)
        out.print(f"Test score by round of user prompt tuning, for `{column}`: {steps}", soft_wrap=True)
    if metrics.get("search", {}).get("system_prompt_changed"):
        out.print(_diff_panel(run.record["recipe"]["system_prompt"], run.system_prompt))
    for verdict in metrics["verdicts"]:
        out.print(inert(verdict), style="bold", soft_wrap=True)
    for sentence in (*costs(metrics), *spending.sentences(metrics)):
        out.print(inert(sentence), soft_wrap=True)
    saved = f"The run took {duration(metrics['seconds'])}. Its prompts, lineage and answers are in {run.path}"
    out.print(inert(saved), soft_wrap=True)


def _diff_panel(old: str, new: str) -> Panel:
    """The marks have a column of their own, so that a long sentence wraps beside its mark."""
    lines = Table.grid(Column(no_wrap=True), Column(overflow="fold"), padding=(0, 1))
    for line in diff_text(old, new).splitlines():
        mark, text = (line[0], line[2:]) if line[0] in "+- " else ("", line)
        lines.add_row(*row_of(mark, text), style={"+": "green", "-": "red", "": "cyan"}.get(mark, "dim"))
    return Panel(lines, title="What changed in the system prompt", title_align="left")


def score_table(title: str, results: Mapping[str, Any]) -> Table:
    if "models" in results:
        return _table_of_models(title, results)
    table = Table("Task", "Majority", "Prompt", "Score", "Gain (95% interval)", "Unparsed", title=title)
    for column in table.columns[1:2] + table.columns[3:]:
        column.justify, column.no_wrap = "right", True
    table.columns[0].overflow = table.columns[2].overflow = "fold"
    tasks = list(results["tasks"].items())
    for name, task in tasks + [("Mean", results["mean"])] * (len(tasks) > 1):
        for column, scores in task["prompts"].items():
            majority = "-" if task["majority"] is None else f"{100 * task['majority']:.1f}"
            if column == BEFORE:
                first, gain = [name + (f" ({task['metric']})" if "metric" in task else ""), majority], ""
            else:
                first, gain = ["", ""], _gain(scores)
            cells = [*first, column, f"{100 * scores['score']:.1f}", gain, f"{scores['unparsed']:.0%}"]
            table.add_row(*row_of(*cells))
        table.add_section()
    table.caption = (
        f"{results['mean']['rows']:,} test rows. Majority: score of always giving the most common answer."
    )
    return table


def _table_of_models(title: str, results: Mapping[str, Any]) -> Table:
    """Without frames, and with tasks and models as headings, so that two intervals fit a narrow terminal."""
    numbers = ("Score", f"vs `{BEFORE}`", "vs first model", "Unparsed")
    columns = [Column("Task, model, prompt", overflow="fold")]
    columns += [Column(name, justify="right", no_wrap=True) for name in numbers]
    table = Table(*columns, title=title, box=SIMPLE_HEAD, padding=0, show_edge=False)
    for name in [*results["tasks"], *[None] * (len(results["tasks"]) > 1)]:
        entries = {model: own["tasks"][name] if name else own["mean"] for model, own in by_model(results).items()}
        task = entries[results["model"]]
        table.add_row(*row_of(f"{name} ({task['metric']})" if name else "Mean"), style="bold")
        if task["majority"] is not None:
            table.add_row(*row_of("Majority", f"{100 * task['majority']:.1f}"))
        for model, entry in entries.items():
            table.add_row(*row_of(model))
            for column, cell in entry["prompts"].items():
                scores = [f"{100 * cell['score']:.1f}", _gain(cell), _gain(cell.get("vs_model", {}))]
                table.add_row(*row_of(f"  {column}", *scores, f"{cell['unparsed']:.0%}"))
        table.add_section()
    table.caption = (
        f"{results['mean']['rows']:,} test rows. Each difference keeps the model or the prompt the same, and has "
        "its 95% interval. Majority: score of always giving the most common answer."
    )
    return table


def _gain(cell: Mapping[str, Any]) -> str:
    if "gain" not in cell:
        return ""
    return "{:+.1f} ({:+.1f}, {:+.1f})".format(*(100 * share for share in (cell["gain"], *cell["interval"])))


def model_names(metrics: Mapping[str, Any]) -> list[str]:
    return list(by_model(metrics.get("source") or metrics["unseen"]))


def rejection(reason: str) -> str:
    """In words, the stored reason why a candidate was rejected."""
    return _REJECTIONS.get(reason, reason.replace("_", " "))


def costs(metrics: dict[str, Any]) -> Iterator[str]:
    if search := metrics.get("search"):
        rejected = "".join(f"; {count} rejected ({rejection(why)})" for why, count in search["rejected"].items())
        if search["stop_reason"] == "rounds" and not search["rounds"]:
            yield f"Selecting examples took {search['base_calls']:,} calls of the base model."
        else:
            yield (
                f"The search {_STOPS[search['stop_reason']]}. Rounds: {search['rounds']}; base model calls: "
                f"{search['base_calls']:,}; prompts proposed: {search['candidates']}{rejected}."
            )
    names = {f"{OTHER}{at}": name for at, name in enumerate(model_names(metrics)[1:])}
    names |= {"base": model_names(metrics)[0]}
    for role, usage in metrics["calls"].items():
        subject = names.get(role) or f"{role.capitalize()} model"
        notes = {"from_cache": "from the cache", "cut_off": "truncated by `max_tokens`", "empty": "empty"}
        notes |= {"failed": "failed", "refused": "refused", "without_token_counts": "without token counts"}
        detail = ", ".join(f"{usage[key]:,} {words}" for key, words in notes.items() if usage.get(key))
        yield (
            f"{subject}: {usage['calls']:,} calls{f' ({detail})' if detail else ''}, "
            f"{usage['prompt_tokens']:,} input tokens and {usage['reply_tokens']:,} output tokens."
        )

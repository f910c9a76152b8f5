"""The tables and sentences that show a `prompts` run's results, in the terminal and in the report."""

from collections.abc import Iterator
from typing import Any

from rich.panel import Panel
from rich.table import Table
from rich.text import Text

from lmbase.progress import duration
from lmbase.runs import Run
from prompts.config import BEFORE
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
    "no_failures": "stopped early, as the model failed on no feedback row (raise `search.rows` to find failures)",
}
_REJECTIONS = {"cut_off": "truncated", "slot_lost": "placeholder missing", "slot_added": "placeholder added"}
_REJECTIONS["rows_failed"] = "most rows failed under it"


def show_prompt_results(run: Run) -> None:
    out, metrics = console(), run.metrics
    for name, title in TITLES.items():
        if name in metrics:
            out.print(score_table(title, metrics[name]))
    for column, points in metrics.get("adaptation", {}).get("curves", {}).items():
        steps = ", ".join(f"{100 * point['score']:.1f} ({point['calls']:,} calls)" for point in points)
        out.print(f"Test score by round of user prompt tuning, for `{column}`: {steps}", soft_wrap=True)
    if metrics.get("search", {}).get("system_prompt_changed"):
        out.print(Panel(Text(inert(run.system_prompt)), title="The new system prompt", title_align="left"))
    for verdict in metrics["verdicts"]:
        out.print(inert(verdict), style="bold", soft_wrap=True)
    for sentence in (*costs(metrics), *spending.sentences(metrics)):
        out.print(inert(sentence), soft_wrap=True)
    saved = f"The run took {duration(metrics['seconds'])}. Its prompts, lineage and answers are in {run.path}"
    out.print(inert(saved), soft_wrap=True)


def score_table(title: str, results: dict[str, Any]) -> Table:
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
                points = (100 * share for share in (scores["gain"], *scores["interval"]))
                first, gain = ["", ""], "{:+.1f} ({:+.1f}, {:+.1f})".format(*points)
            cells = [*first, column, f"{100 * scores['score']:.1f}", gain, f"{scores['unparsed']:.0%}"]
            table.add_row(*row_of(*cells))
        table.add_section()
    table.caption = (
        f"{results['mean']['rows']:,} test rows. Majority: score of always giving the most common answer."
    )
    return table


def rejection(reason: str) -> str:
    """In words, the stored reason why a candidate was rejected."""
    return _REJECTIONS.get(reason, reason.replace("_", " "))


def costs(metrics: dict[str, Any]) -> Iterator[str]:
    if search := metrics.get("search"):
        rejected = "".join(f"; {count} rejected ({rejection(why)})" for why, count in search["rejected"].items())
        yield (
            f"The search {_STOPS[search['stop_reason']]}. Rounds: {search['rounds']}; base model calls: "
            f"{search['base_calls']:,}; prompts proposed: {search['candidates']}{rejected}."
        )
    for role, usage in metrics["calls"].items():
        notes = {"from_cache": "from the cache", "cut_off": "truncated by `max_tokens`", "empty": "empty"}
        notes |= {"failed": "failed", "refused": "refused", "without_token_counts": "without token counts"}
        detail = ", ".join(f"{usage[key]:,} {words}" for key, words in notes.items() if usage.get(key))
        yield (
            f"{role.capitalize()} model: {usage['calls']:,} calls{f' ({detail})' if detail else ''}, "
            f"{usage['prompt_tokens']:,} input tokens and {usage['reply_tokens']:,} output tokens."
        )

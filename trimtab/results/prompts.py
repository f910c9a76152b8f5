"""A `prompts` run's results on the terminal."""

from collections.abc import Iterator
from typing import Any

from rich.panel import Panel
from rich.table import Table
from rich.text import Text

from lmbase.progress import duration
from lmbase.runs import Run
from prompts.config import BEFORE
from trimtab.terminal import console, inert, row_of

TITLES = {
    "source": "Source tasks",
    "unseen": "Unseen tasks",
    "adaptation": "Unseen tasks, with tuned user prompts",
}
_STOPS = {
    "rounds": "ran all its rounds",
    "max_calls": "was cut short by `max_calls`",
    "no_failures": "found no failure in the rows that it learns from (more `search.rows` may show some)",
}


def show_prompt_results(run: Run) -> None:
    out, metrics = console(), run.metrics
    for name, title in TITLES.items():
        if name in metrics:
            out.print(score_table(title, metrics[name]))
    for column, points in metrics.get("adaptation", {}).get("curves", {}).items():
        steps = ", ".join(f"{100 * point['score']:.1f} ({point['calls']:,} calls)" for point in points)
        out.print(f"Tuning user prompts for `{column}`, the score by round: {steps}", soft_wrap=True)
    if metrics.get("search", {}).get("system_prompt_changed"):
        out.print(Panel(Text(inert(run.system_prompt)), title="The new system prompt", title_align="left"))
    for verdict in metrics["verdicts"]:
        out.print(inert(verdict), style="bold", soft_wrap=True)
    for sentence in costs(metrics):
        out.print(sentence, soft_wrap=True)
    out.print(
        inert(f"It took {duration(metrics['seconds'])}. The prompts, lineage and answers are in {run.path}"),
        soft_wrap=True,
    )


def score_table(title: str, figures: dict[str, Any]) -> Table:
    table = Table("Task", "Majority", "Prompt", "Score", "Gain (95% interval)", "Unparsed", title=title)
    for column in table.columns[1:2] + table.columns[3:]:
        column.justify, column.no_wrap = "right", True
    table.columns[0].overflow = table.columns[2].overflow = "fold"
    tasks = list(figures["tasks"].items())
    for name, task in tasks + [("Mean", figures["mean"])] * (len(tasks) > 1):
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
    table.caption = f"{figures['mean']['rows']:,} test rows. Majority: always the commonest answer."
    return table


def costs(metrics: dict[str, Any]) -> Iterator[str]:
    if search := metrics.get("search"):
        rejected = "".join(
            f"; {count} rejected ({why.replace('_', ' ')})" for why, count in search["rejected"].items()
        )
        yield (
            f"The search {_STOPS[search['stop_reason']]}. Rounds: {search['rounds']}; calls: "
            f"{search['base_calls']:,}; tries at a prompt: {search['candidates']}{rejected}."
        )
    for role, usage in metrics["calls"].items():
        notes = {"from_cache": "from the cache", "cut_off": "cut off by `max_tokens`", "empty": "empty"}
        notes["without_token_counts"] = "without token counts"
        detail = ", ".join(f"{usage[key]:,} {words}" for key, words in notes.items() if usage[key])
        yield (
            f"{role.capitalize()} model: {usage['calls']:,} calls{f' ({detail})' if detail else ''}, "
            f"{usage['prompt_tokens']:,} tokens in and {usage['reply_tokens']:,} out."
        )

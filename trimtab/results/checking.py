"""Prints what `trimtab check` found."""

import shlex
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

from rich.table import Table
from rich.text import Text

from align.schedule import schedule_in_words
from lmbase.data.records import in_words
from lmbase.data.report import feedback_notes
from lmbase.progress import duration
from trimtab.results import spending
from trimtab.terminal import console, inert, row_of, say

_LONGEST_CONTEXT, _NAMED = 700, 3
# If the chosen answer is the longer one in a share of pairs this far from 50%, length alone predicts it.
_BIAS = 0.1
_SAME_PROMPT = {"text": "[the same prompt] ", "loss": False}
_STATES = {
    "new": "would start",
    "resumes": "would resume",
    "finished": "has finished",
    "reruns": "would be moved to `superseded`, and the stage would run again",
}


def show_check(found: Mapping[str, Any]) -> None:
    if "stages" not in found:
        _show_one(found)
    for name, stage in found.get("stages", {}).items():
        console().rule(f"{name} ({stage['task']})", align="left")
        _show_one(stage)


def _show_one(found: Mapping[str, Any]) -> None:
    out = console()
    out.print(data_report_table(found["data"]))
    for name, data_report in found["data"].items():
        for line in data_report_notes(data_report):
            say(f"{name}: {line}")
    for name, stats in found["findings"].items():
        table = Table(inert(f"{name}: {stats['unit']}"), "Min", "Median", "90%", "99%", "Max")
        for part, lengths in stats["lengths"].items():
            table.add_row(part.capitalize(), *(f"{length:,}" for length in lengths.values()))
        out.print(table)
    has_colour = out.color_system is not None and not out.no_color
    for mask in _with_prompts_once(found["masks"]):
        title = ", ".join(filter(None, (mask.get("task"), in_words(mask), mask.get("side"))))
        out.print(inert(title[0].upper() + title[1:]), style="bold")
        out.print(_coloured(mask["text"], has_colour=has_colour), "", sep="\n", soft_wrap=True)
    if any(span["loss"] for mask in found["masks"] for span in mask["text"]):
        out.print(f"The loss is computed on the text {'in green' if has_colour else 'inside ⟦ ⟧'}.\n")
    for name, stats in found["findings"].items():
        for sentence, warns in _findings(stats):
            say(f"{'Warning: ' * warns}{name}: {sentence}", "yellow" if warns else None)
    for sentence in (*found.get("model", {}).get("notes", ()), *_estimates(found["estimates"])):
        say(sentence)
    path, state = found["output"].values()
    ending = f"The run in {path} {_STATES[state]}." if state in _STATES else f"Warning: {state}"
    say(ending, "bold" if state in _STATES else "yellow")


def data_report_table(data: Mapping[str, Any]) -> Table:
    table = Table("Rows", "Layout", "Read", "Kept", "Kept but truncated", "Dropped")
    for name, report in data.items():
        counts = report["read"], report["kept"], report.get("truncated", 0), dropped_count(report)
        table.add_row(*row_of(name, report.get("layout", "task"), *(f"{count:,}" for count in counts)))
    return table


def dropped_count(report: Mapping[str, Any]) -> int:
    return int(report["read"] - report["kept"]) if "also_dropped" in report else len(report["dropped"])


def data_report_notes(data_report: Mapping[str, Any]) -> Iterator[str]:
    if unread := data_report.get("unread_fields"):
        yield f"ignored fields: {', '.join(unread[:20])}"
    yield from (f"warning: {doubt}" for doubt in data_report.get("doubts", ()))
    yield from feedback_notes(data_report)
    dropped = data_report["dropped"]
    counts = Counter(entry["reason"] for entry in dropped) + Counter(data_report.get("also_dropped"))
    for reason, count in counts.most_common(10):
        yield f"dropped {_places([entry for entry in dropped if entry['reason'] == reason], count)}: {reason}"
    if truncated := data_report.get("cut"):
        yield f"truncated {_places(truncated, data_report['truncated'])}; the first {truncated[0]['reason']}"
    if held := data_report.get("held_out"):
        yield f"held out {_places(held)}"
    for part in data_report.get("mixture", ()):
        yield "samples {drawn:,} rows from the {rows:,} in {source}".format(**part)


def _places(entries: Sequence[dict[str, Any]], count: int | None = None) -> str:
    """`count` includes rows that are not among the entries."""
    named = ", ".join(
        in_words(e) + (f" (with {in_words(e['of'])})" if "of" in e else "") for e in entries[:_NAMED]
    )
    more = (count or len(entries)) - len(entries[:_NAMED])
    return named + f" and {more:,} more" * bool(more) if named else f"{more:,} rows"


def _with_prompts_once(masks: Sequence[Mapping[str, Any]]) -> Iterator[Mapping[str, Any]]:
    """A ranking may have dozens of candidates, so only its first is shown with the prompt."""
    for _, group in groupby(masks, key=lambda mask: (mask.get("file"), mask.get("line"), mask["text"][:1])):
        first, *others = group
        yield first
        for mask in others:
            is_ranked = mask.get("side", "").startswith("rank")
            yield {**mask, "text": [_SAME_PROMPT, *mask["text"][1:]]} if is_ranked else mask


def _coloured(spans: Sequence[Mapping[str, Any]], *, has_colour: bool) -> Text:
    shown = Text()
    for span in spans:
        text, half = span["text"], _LONGEST_CONTEXT // 2
        if len(text) > _LONGEST_CONTEXT:
            text = f"{text[:half]} [… {len(text) - 2 * half:,} characters …] {text[-half:]}"
        text = inert(text) if has_colour or not span["loss"] else f"⟦{inert(text)}⟧"
        shown.append(text, "bold green" if span["loss"] else "dim")
    return shown


def _findings(stats: Mapping[str, Any]) -> Iterator[tuple[str, bool]]:
    """Each sentence, and whether it is a warning."""
    problems = {
        "duplicates": "These rows duplicate an earlier row, so they count twice",
        "contradictions": "These pairs reverse an earlier pair's preference, so the two cancel out",
        "overlap": "These held-out rows share a prompt with a training row, so the metrics are optimistic",
    }
    if "labels" in stats:
        rows = "These rows" if stats["overlap"] is None else "The rows that are not held out"
        yield rows + " have {good:,} good answers and {bad:,} bad ones.".format(**stats["labels"]), False
        problems["duplicates"] = "These rows repeat an earlier answer and its label, so it counts twice"
        problems["contradictions"] = "These rows give an earlier answer the opposite label, so the two cancel out"
    if counts := stats.get("candidates"):
        each = "{fewest}" if counts["fewest"] == counts["most"] else "{fewest} to {most}"
        words = f"Rows have {each} candidates, which make {{pairs:,}} pairs that do not tie."
        yield (words + " Rows with scores: {scored_rows:,}.").format(**counts), False
        problems["contradictions"] = "These rows rank two candidates in the opposite order to an earlier row"
    for key, words in problems.items():
        if stats[key]:
            yield f"{words}: {_places(stats[key])}.", True
    if not any(stats[key] for key in problems):
        no_overlap = " No held-out prompt is also in the training data." * (stats["overlap"] == [])
        yield f"No row duplicates or contradicts another.{no_overlap}", False
    if bias := stats.get("length_bias"):
        share, (low, high) = bias["chosen_longer"], bias["interval"]
        is_biased = abs(share - 0.5) >= _BIAS and not low <= 0.5 <= high
        words = (
            f"The best candidate is longer than the worst in {share:.0%} of the rows where they differ in length"
            if counts
            else f"The chosen answer is the longer one in {share:.0%} of the pairs whose answers differ in length"
        ) + f" (95% interval: {low:.0%} to {high:.0%})."
        yield words + " The model could learn length alone. Consider `loss.ld_alpha`." * is_biased, is_biased


def _estimates(estimates: Mapping[str, Any]) -> Iterator[str]:
    if "trials" in estimates:
        yield f"Trials: {estimates['trials']:,}. Everything shown here is for a single trial."
    if "steps" in estimates:
        yield f"{schedule_in_words(estimates)} Tokens: about {estimates['tokens']:,}."
    for stage in estimates.get("stages", ()):
        yield f"About {duration(stage['seconds'])} for {stage['what']}."
    if calls := estimates.get("calls"):
        yield "Calls, at most: " + ", ".join(f"{count:,} to the {role}" for role, count in calls.items()) + "."
    if "spending" in estimates:
        yield from spending.estimated(estimates["spending"])
    if card := estimates.get("this_gpu"):
        yield _on_card(f"This GPU, with {card['free_bytes'] / 2**30:.1f} GB free", card)
    elif memory := estimates.get("memory_bytes"):
        yield f"On this machine it needs about {memory / 2**30:.1f} GB of memory."
    yield from (_on_card(f"GPU of {card['gigabytes']} GB", card) for card in estimates.get("gpus", ()))


def _on_card(name: str, card: Mapping[str, Any]) -> str:
    needed = f"about {card['memory_bytes'] / 2**30:.1f} GB"
    if card["fits"]:
        budget = f", with a token budget of {card['token_budget']:,}" if "token_budget" in card else ""
        return f"{name}: it fits, in {needed}{budget}."
    if "overrides" not in card:
        return f"{name}: it does not fit, as it needs {needed}. Use a smaller model, or a served one (`base_url`)."
    ways = [f"with the overrides `{shlex.join(card['overrides'])}`"] if card["overrides"] else []
    ways += [f"on {card['fsdp_gpus']} such GPUs with `train.fsdp=true`"] if card["fsdp_gpus"] else []
    advice = f"It fits {', or '.join(ways)}." if ways else "Use a smaller model."
    return f"{name}: it does not fit, as it needs {needed}. {advice}"

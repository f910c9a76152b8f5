"""An `evaluate` run's metrics, and the words for a paired difference."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from rich.box import SIMPLE_HEAD
from rich.table import Column, Table

from lmbase.chat.reasoning import final_answer
from lmbase.errors import quoted
from lmbase.metrics.intervals import ExampleResult, standing, too_few_for_auc
from lmbase.metrics.table import METRICS
from lmbase.progress import duration
from lmbase.runs import ROW_RESULTS, Run, read_lines
from trimtab.results import spending
from trimtab.terminal import console, inert, row_of

# A judge that gives the same verdict in both orders less often than this is little better than a coin.
_CONSISTENCY = 0.6


class Standing(NamedTuple):
    """Where the interval of one metric's difference lies."""

    name: str
    task: str | None
    word: str | None  # `better`, `worse` or `within noise`, or None if the metric cannot say


class AnsweredRow(NamedTuple):
    """Two models' per-example results on the same row."""

    task: str | None
    ours: Mapping[str, Any]
    theirs: Mapping[str, Any]

    @property
    def has_answers(self) -> bool:
        return "answer" in self.ours and "answer" in self.theirs

    @property
    def is_unchanged(self) -> bool:
        """False also for a row that was asked with several user prompts, as only the first answer is stored."""
        ours, theirs = (final_answer(side["answer"]) or side["answer"] for side in (self.ours, self.theirs))
        return ours == theirs and all(side.get("score", (0, 1))[1] == 1 for side in (self.ours, self.theirs))


def show_evaluation_results(run: Run) -> None:
    out, metrics = console(), run.metrics
    out.print(metrics_table(metrics))
    for sentence in verdicts(metrics, read_lines(run, ROW_RESULTS)):
        out.print(inert(sentence), style="bold", soft_wrap=True)
    for sentence in spending.sentences(metrics):
        out.print(inert(sentence), soft_wrap=True)
    out.print(f"It took {duration(metrics['seconds'])}.")


def number(value: float, interval: Sequence[float] | None, *, signed: bool = False, gap: str = " ") -> str:
    digits = 1 if abs(value) >= 10 else 2 if abs(value) > 2 else 4 if 0 < abs(value) < 0.01 else 3
    form = f"{{:{'+' if signed else ''}.{digits}f}}".format
    return form(value) + (f"{gap}({form(interval[0])} to {form(interval[1])})" if interval else "")


def label(name: str, task: str | None) -> str:
    return METRICS[name].label + (f" on {task}" if task else "")


def each_metric(metrics: Mapping[str, Any]) -> Iterator[tuple[str, str | None, Mapping[str, Any]]]:
    """Each metric's name, its task if it has one, and the part of `metrics.json` that holds it. Tasks lead."""
    groups = metrics.get("tasks", {}) | ({None: metrics} if "eval" in metrics else {})
    return ((name, task, group) for task, group in groups.items() for name in METRICS if name in group["eval"])


def interval_table(*titles: str) -> Table:
    """Without frames, so that intervals fit a narrow terminal whole."""
    columns = (Column(title, no_wrap=True) for title in titles)
    style: dict[str, Any] = {"box": SIMPLE_HEAD, "padding": (0, 1, 0, 0), "show_edge": False}
    return Table("Metric", *columns, caption="In brackets: 95% intervals", **style)


def metrics_table(metrics: Mapping[str, Any]) -> Table:
    parts = {"eval": "Model"}
    if any("reference" in group for _, _, group in each_metric(metrics)):
        parts |= {"reference": "Reference", "difference": "Difference"}
    table, gap = interval_table("Rows", *parts.values()), "\n" if len(parts) > 1 else " "
    for name, task, group in each_metric(metrics):
        own = {part: group.get(part, {}) for part in parts}
        cells = [
            number(found[name], found[f"{name}_interval"], signed=part == "difference", gap=gap)
            if name in found
            else ""
            for part, found in own.items()
        ]
        table.add_row(*row_of(label(name, task), f"{group['eval'][f'{name}_rows']:,}", *cells))
    return table


def verdicts(metrics: Mapping[str, Any], results: Sequence[ExampleResult]) -> list[str]:
    standings, values = [], metrics.get("eval", {})
    against_data = metrics.get("judged_against") == "data"
    of_data: list[Standing] = []
    for name, task, group in each_metric(metrics):
        if name in group.get("difference", {}):
            standings.append(Standing(name, task, standing(name, group["difference"][f"{name}_interval"])))
        elif METRICS[name].is_relative and (interval := values[f"{name}_interval"]):
            among = of_data if against_data and METRICS[name].depends_on == ("judge",) else standings
            among.append(Standing(name, task, standing(name, [end - 0.5 for end in interval])))
    rows = [AnsweredRow(row.get("task"), row["model"], row.get("reference", {})) for row in results]
    sentences = [
        verdict("The model", "its reference", standings, rows),
        verdict("The model", "the rows' own answers", of_data),
    ]
    if beside := metrics.get("set_beside"):
        system = beside["system_prompt"]
        sentences.append(
            f"The reference is {beside['model']}"
            + (f", under the system prompt {quoted(system, 80)}." if system else ", with no system prompt set.")
        )
    if empty := metrics.get("empty_answers"):
        sentences.append(f"{empty:,} of the model's {values['stop_rate_rows']:,} answers are empty.")
    if (same := metrics.get("same_answers")) is not None and same < values["stop_rate_rows"]:
        sentences.append(f"Both models give the same answer to {same:,} of {values['stop_rate_rows']:,} prompts.")
    if seen := metrics.get("trained_on"):
        sentences.append(
            f"{len(seen):,} of the rows have a prompt that the model was trained on, which inflates its scores."
        )
    labels = [label for row in results if "likelihood_auc" in row["model"] for label in row["labels"]]
    if labels and "likelihood_auc" not in values:
        sentences.append(too_few_for_auc(labels.count(True), labels.count(False)))
    if "loss" in values and "loss" in metrics.get("reference", {}) and "loss" not in metrics["difference"]:
        sentences.append("The two losses are not compared, because the models tokenize the rows differently.")
    if values.get("judge_consistency", 1) < _CONSISTENCY:
        sentences.append("The judge often changes its verdict with the order of the answers. Use a stronger one.")
    if "win_rate" in values and "controlled_win_rate" not in values:
        sentences.append(
            "There is no length-controlled win rate: each side must have the longer answer on five prompts."
        )
    # A judge would penalize a truncated answer.
    if (stopped := values.get("stop_rate", 1)) < (0.9 if "win_rate" in values else 0.5):
        sentences.append(
            f"{1 - stopped:.0%} of the answers were truncated. Read some, or raise `samples.max_new_tokens`."
        )
    return [*filter(None, sentences), *metrics.get("warnings", ())]


def verdict(subject: str, other: str, standings: Iterable[Standing], rows: Iterable[AnsweredRow] = ()) -> str:
    """Task scores and a reward decide, if there are any. No model is better for giving the same answers."""
    standings = [entry for entry in standings if entry.word]
    deciding = [entry for entry in standings if entry.task or entry.name == "reward"] or standings
    answered = [row for row in rows if row.has_answers]
    changed = {row.task for row in answered if not row.is_unchanged}
    same = [task for task in dict.fromkeys(row.task for row in answered) if task and task not in changed]
    note = f"No answer changed on {', '.join(same)}." if same else ""
    if answered and not changed:
        prompts = f"all {len(answered):,} prompts" if len(answered) > 1 else "the one prompt"
        note = f"{subject} and {other} agree on {prompts} that both answered: no answer changed."
        deciding = deciding if all(entry.word == "within noise" for entry in deciding) else []
    sentences = [_conclusion(subject, other, deciding), _by_word(deciding), note] if deciding else [note]
    if others := _labels([entry for entry in standings if entry not in deciding]):
        listed = ", and ".join(f"{word} on {labels}" for word, labels in others.items())
        sentences.append(f"The other metrics do not decide the verdict: {listed}.")
    return " ".join(filter(None, sentences))


def _conclusion(subject: str, other: str, standings: Sequence[Standing]) -> str:
    words = [word for word in ("better", "worse") if any(entry.word == word for entry in standings)]
    if not words:
        return f"{subject} does not differ significantly from {other}."
    return f"{subject} is {words[0] if len(words) == 1 else 'partly better and partly worse'} than {other}."


def _labels(standings: Sequence[Standing]) -> dict[str, str]:
    """For each standing that occurs, the labels of its metrics."""
    labels = {
        word: [label(entry.name, entry.task) for entry in standings if entry.word == word]
        for word in ("better", "worse", "within noise")
    }
    return {word: "; ".join(text[0].lower() + text[1:] for text in own) for word, own in labels.items() if own}


def _by_word(standings: Sequence[Standing]) -> str:
    return " ".join(f"{word.capitalize()}: {labels}." for word, labels in _labels(standings).items())

"""The body of each task's report: its headline numbers, its verdicts and its sections."""

from collections.abc import Mapping, Sequence
from typing import Any

from align.objectives.table import OBJECTIVES
from attribution.config import NAMES
from lmbase.data.records import in_words
from lmbase.data.rows import LABELLED
from lmbase.metrics.table import METRICS
from lmbase.progress import duration
from lmbase.runs import ROW_RESULTS, Run, read_lines
from trimtab.report import charts
from trimtab.report.answers import MOST_SAMPLES, attributed
from trimtab.report.charts import BLUE, GREY, Bar, Chart
from trimtab.report.pages import ReportBody, ReportSection, Sample, Tile
from trimtab.results import attribution, evaluation, selection, training

_MOST_ROWS = 500
# The lines of each training chart: their names, and their keys in `log.jsonl`.
_CURVES = {
    "Loss": {"Training": "loss", "Held out": "eval_loss"},
    "Preference accuracy": {"Training": "rewards/accuracies", "Held out": "eval_rewards/accuracies"},
    "Rewards": {"Chosen": "rewards/chosen", "Rejected": "rewards/rejected"},
    "KL from the reference": {"Training": "kl", "Held out": "eval_kl"},
    "Stability ratio": {"Training": "stability_ratio"},
    "Gradient norm": {"Training": "grad_norm"},
}
# The same for labelled answers, where TRL's keys mean other things.
_LABELLED_CURVES = {
    "Loss": _CURVES["Loss"],
    "Rewards": {"Good answers": "rewards/chosen", "Bad answers": "rewards/rejected"},
    "Reward margin": {"Training": "rewards/margins", "Held out": "eval_rewards/margins"},
    "KL baseline, per answer": {"Training": "kl"},
    "Stability ratio": _CURVES["Stability ratio"],
    "Gradient norm": _CURVES["Gradient norm"],
}
_HEADLINES = ("reward", "win_rate", "score", "accuracy", "reward_auc", "loss", "kl", "entropy", "stop_rate")


def _samples(results: Sequence[Mapping[str, Any]], headings: Mapping[str, str]) -> list[Sample]:
    """The prompts whose answer changed come first."""
    answered = [result for result in results if "answer" in result["model"]]
    answered.sort(key=lambda row: row["model"]["answer"] == row.get("reference", {}).get("answer"))
    samples = []
    for result in answered[:MOST_SAMPLES]:
        sides = [_side(heading, result[role]) for role, heading in headings.items() if role in result]
        sides += [
            (f"Feedback ({heading.lower()})", result[role]["feedback"])
            for role, heading in headings.items()
            if result.get(role, {}).get("feedback")
        ]
        sides += [("Answer in the data", result["expected"])] if result.get("expected") else []
        sides += [("Bad answer in the data", result["rejected"])] if not any(result.get("labels", [True])) else []
        samples.append(
            Sample(result["prompt"], sides, ", ".join(filter(None, (result.get("task"), in_words(result)))))
        )
    return samples


def _side(heading: str, terms: Mapping[str, Any]) -> tuple[str, str]:
    reward = f" · reward {terms['reward'][0] / terms['reward'][1]:.3g}" if "reward" in terms else ""
    return heading + reward, terms["answer"]


def _before_and_after(results: Sequence[Mapping[str, Any]]) -> ReportSection:
    return ReportSection("Before and after", samples=_samples(results, {"reference": "Before", "model": "After"}))


def changes_of(results: Sequence[Mapping[str, Any]], name: str) -> list[float]:
    """For each row that has the metric for both, the model's value minus the reference's."""
    pairs = ((row["model"].get(name), row.get("reference", {}).get(name)) for row in results)
    return [new[0] / new[1] - old[0] / old[1] for new, old in pairs if new and old]


def _histogram(results: Sequence[Mapping[str, Any]]) -> Chart | None:
    """A histogram of the per-row results, which shows what a mean hides."""
    if ratios := [row["model"]["reward_auc"] for row in results if "reward_auc" in row["model"]]:
        series = {name: [value for own in ratios for value in own[at]] for at, name in enumerate(("Good", "Bad"))}
        return charts.histograms("Log-ratios of held-out answers", series, "Model minus reference, in nats")
    if margins := [row["model"]["log_ratio_margin"][0] for row in results if "log_ratio_margin" in row["model"]]:
        if any("ranks" in row for row in results):
            return charts.histogram(
                "Mean margins of held-out rankings", margins, "Better minus worse log-ratio, in nats"
            )
        return charts.histogram("Margins of held-out pairs", margins, "Chosen minus rejected log-ratio, in nats")
    changes = changes_of(results, "loss")
    return charts.histogram(
        "Change in each held-out row's loss", changes, "Nats per token", higher_is_better=False
    )


def training_report(run: Run) -> ReportBody:
    metrics, results, log = run.metrics, read_lines(run, ROW_RESULTS), read_lines(run, "log.jsonl")
    train, before, after = metrics["train"], metrics.get("before", {}), metrics.get("eval", {})
    plots, kept = [], train.get("kept_step", train["steps"])
    is_labelled = OBJECTIVES[run.task].data_kind == LABELLED
    for title, lines in (_LABELLED_CURVES if is_labelled else _CURVES).items():
        series = {name: [(row["step"], row[key]) for row in log if key in row] for name, key in lines.items()}
        if title == "Loss" and after:
            series["Held out"] = sorted([(0, before["loss"]), *series["Held out"], (kept, after["loss"])])
        if title != "Gradient norm" or not any("rewards/margins" in row for row in log):
            plots.append(charts.curves(title, series))
    plots.insert(1, _histogram(results))  # beside the loss
    tiles, tables, verdicts = [], [], ["No rows were held out, so the model was not evaluated. Set `data.eval`."]
    for name, label in (("accuracy", "Held-out accuracy"), ("reward_auc", "Held-out reward AUC")):
        if name in after:
            tiles.append(tile_of(label, after[name], after.get(f"{name}_interval")))
    if after:
        tiles.append(Tile("Held-out loss", f"{after['loss']:.3f}", f"{before['loss']:.3f} before training"))
        tables, verdicts = [training.held_out_table(run)], metrics.get("warnings", [])
    if "margin" in after:
        tiles.append(Tile("Reward margin", f"{after['margin']:.3f}", f"over {after['rows']:,} held-out rows"))
    curves, table = ReportSection("Training", charts=plots), ReportSection("Held-out metrics", tables=tables)
    return ReportBody(tiles + training_tiles(run), verdicts, [curves, _before_and_after(results), table])


def training_tiles(run: Run) -> list[Tile]:
    train = run.metrics["train"]
    steps = Tile("Steps", f"{train['steps']:,}", f"on {train['rows']:,} rows, in {duration(train['seconds'])}")
    if "kept_step" not in train:
        return [steps]
    return [
        Tile("Kept model", f"step {train['kept_step']:,}", f"which had the best held-out {train['kept_by']}"),
        steps,
    ]


def tile_of(label: str, value: float, interval: Sequence[float] | None, form: str = "{:.3f}") -> Tile:
    return Tile(label, form.format(value), f"95% interval {form} to {form}".format(*interval) if interval else "")


def evaluation_report(run: Run) -> ReportBody:
    metrics, results = run.metrics, read_lines(run, ROW_RESULTS)
    every = list(evaluation.each_metric(metrics))
    tiles = [
        tile_of(evaluation.label(name, task), group["eval"][name], group["eval"][f"{name}_interval"])
        for headline in _HEADLINES
        for name, task, group in every
        if name == headline
    ]
    shares = [
        Bar(
            evaluation.label(name, task) if part == "eval" else "(reference model)",
            group[part][name],
            group[part][f"{name}_interval"],
            colour,
        )
        for name, task, group in every
        for part, colour in (("eval", BLUE), ("reference", GREY))
        if METRICS[name].is_share and METRICS[name].better and name in group.get(part, {})
    ]
    plots = [
        charts.bars("Rates and scores, with 95% intervals", shares, ""),
        charts.histogram("Reward: model minus reference", changes_of(results, "reward"), "Reward"),
        _histogram(results),
        charts.histogram(
            "Answer length: model minus reference", changes_of(results, "answer_length"), "Characters"
        ),
    ]
    sampled = [
        Sample(row["prompt"], [(f"Sample {at}", text) for at, text in enumerate(row["model"]["draws"], 1)])
        for row in results
        if "draws" in row["model"]
    ]
    sections = [
        ReportSection("Metrics", charts=plots, tables=[evaluation.metrics_table(metrics)]),
        ReportSection("Answers", samples=_samples(results, {"reference": "Reference", "model": "Model"})),
        ReportSection("Samples at temperature 1", samples=sampled[:3]),
    ]
    return ReportBody(tiles[:4], evaluation.verdicts(metrics, results), sections)


def attribution_report(run: Run) -> ReportBody:
    metrics = run.metrics
    tiles = [Tile("Rows indexed", f"{metrics['index']['rows']:,}", f"in {duration(metrics['seconds'])}")]
    trust = ReportSection("Reliability of the scores")
    if measured := metrics.get("lds"):
        bars = [Bar(NAMES[name], own["lds"], own["interval"], GREY) for name, own in measured["methods"].items()]
        bars[0] = bars[0]._replace(colour=BLUE)
        tiles.insert(0, tile_of("Held-out LDS", bars[0].value, bars[0].interval, "{:.1f}"))
        trust.charts = [charts.bars("Held-out LDS, with 95% intervals", bars, "")]
        trust.tables = [attribution.lds_table(measured)]
    note = f"Answers from the training data, each with the other rows that support it most. {attribution.MEANING}"
    samples = [attributed(example, "most") for example in metrics["examples"]]
    rows = ReportSection("Attributed rows", [note], samples=samples)
    return ReportBody(tiles, [metrics["verdict"]], [trust, rows])


def selection_report(run: Run) -> ReportBody:
    metrics = run.metrics
    tiles = [
        Tile("Rows written", f"{metrics['written']:,}", f"of {metrics['of']:,}, in {duration(metrics['seconds'])}")
    ]
    answers = [
        Sample(
            answer["prompt"],
            [("Attributed" if answer["traced"] else "Not attributed", answer["completion"])]
            + [("Instead of", answer.get("instead_of", ""))] * ("instead_of" in answer),
        )
        for answer in metrics["answers"][:MOST_SAMPLES]
    ]
    table = selection.selected_table(metrics["selected"], selection.action_of(run), _MOST_ROWS)
    rows = ReportSection("Selected rows", tables=[table])
    return ReportBody(
        tiles, [selection.summary(run), metrics["trust"]], [rows, ReportSection("Queries", samples=answers)]
    )

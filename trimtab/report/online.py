"""The report of an online run: how its reward changed, and what its answers look like."""

from collections.abc import Mapping, Sequence
from typing import Any

from lmbase.data.records import in_words
from lmbase.runs import ROW_RESULTS, Run, read_lines
from trimtab.report import charts
from trimtab.report.answers import MOST_SAMPLES
from trimtab.report.bodies import changes_of, tile_of, training_tiles
from trimtab.report.pages import ReportBody, ReportSection, Sample, Tile
from trimtab.results.training import held_out_table

Entries = Sequence[Mapping[str, Any]]
# The lines of each chart: their names, and their keys in `log.jsonl`.
_CURVES = {
    "KL from the reference, per token": {"Training": "kl"},
    "Entropy per token": {"Training": "entropy"},
    "Tokens per answer": {"Training": "completions/mean_length"},
    "Share of groups with equal rewards": {"Training": "frac_reward_zero_std"},
    "Share of answers that were cut off": {"Training": "completions/clipped_ratio"},
}


def online_report(run: Run) -> ReportBody:
    metrics, results, log = run.metrics, read_lines(run, ROW_RESULTS), read_lines(run, "log.jsonl")
    before, after, change = (metrics.get(key, {}) for key in ("before", "eval", "change"))
    rewards, tiles = _series(log, {"Training": "reward", "Held out": "eval_reward"}), []
    if "reward" in change:
        kept = metrics["train"].get("kept_step", metrics["train"]["steps"])
        rewards["Held out"] = sorted(
            {0: before["reward"], **dict(rewards["Held out"]), kept: after["reward"]}.items()
        )
        tiles = [
            Tile("Held-out reward", f"{after['reward']:.3f}", f"{before['reward']:.3f} before training"),
            tile_of("Change in reward", change["reward"], change["reward_interval"], "{:+.3f}"),
        ]
    if "greedy_reward" in change:
        note = f"{before['greedy_reward']:.3f} before training"
        tiles.append(Tile("Reward of greedy answers", f"{after['greedy_reward']:.3f}", note))
    parts = {key[len("rewards/") : -len("/mean")]: key for row in log for key in row if key.startswith("rewards/")}
    plots = [
        charts.curves("Reward", rewards),
        charts.histogram(
            "Change in each held-out prompt's reward", changes_of(results, "reward"), "After minus before"
        ),
        *(
            charts.curves(f"Reward: {name}", _series(log, {name: key}))
            for name, key in parts.items()
            if len(parts) > 1
        ),
        *(charts.curves(title, _series(log, lines)) for title, lines in _CURVES.items()),
    ]
    verdicts = metrics["warnings"] + ["No rows were held out, so the model was not evaluated."] * (not after)
    sections = [
        ReportSection("Training", charts=plots),
        ReportSection("Greedy answers, before and after", samples=_held_out_samples(results)),
        ReportSection("Samples during training", samples=_training_samples(log)),
        ReportSection("Held-out metrics", tables=[held_out_table(run)] if after else []),
    ]
    return ReportBody(tiles + training_tiles(run), verdicts, sections)


def _series(log: Entries, lines: Mapping[str, str]) -> dict[str, list[tuple[float, float]]]:
    return {name: [(row["step"], row[key]) for row in log if key in row] for name, key in lines.items()}


def _heading(title: str, reward: float | None) -> str:
    return f"{title}, " + ("with no reward" if reward is None else f"with a reward of {reward:.3g}")


def _held_out_samples(results: Entries) -> list[Sample]:
    """The prompts whose answer changed come first."""
    samples = []
    for result in sorted(results, key=lambda row: row["model"]["answer"] == row["reference"]["answer"]):
        roles = (("Before", result["reference"]), ("After", result["model"]))
        sides = [(_heading(title, own.get("greedy_reward", [None])[0]), own["answer"]) for title, own in roles]
        sides += [("Answer in the data", result["expected"])] if result.get("expected") else []
        samples.append(Sample(result["prompt"], sides, in_words(result)))
    return samples[:MOST_SAMPLES]


def _training_samples(log: Entries) -> list[Sample]:
    return [
        Sample(
            entry["prompt"],
            [(_heading(key.title(), entry[key]["reward"]), entry[key]["text"]) for key in ("best", "worst")],
            f"step {entry['step']}, {in_words(entry)}",
        )
        for entry in log
        if entry["event"] == "samples"
    ]

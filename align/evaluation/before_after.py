"""What training changed: a run's held-out metrics and sample answers, measured before it trains and after."""

from collections.abc import Iterator
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch import Tensor

from align.config import TrainingRecipe
from align.evaluation.likelihoods import kl_of_rows
from align.objectives.table import objective_of
from align.training.guards import FP16_ADVICE
from lmbase.data.records import place_of
from lmbase.data.rendering import Renderer, question_of
from lmbase.data.rows import LABELLED, Row
from lmbase.data.splits import Splits, in_pieces
from lmbase.data.templates import Template
from lmbase.errors import TrainingError
from lmbase.generation import Completion, Sampler
from lmbase.metrics import intervals, per_example
from lmbase.metrics.intervals import too_few_for_auc
from lmbase.models.loading import context_length
from lmbase.progress import Progress
from lmbase.scoring.cache import LogpCache
from lmbase.scoring.divergence import kept_predictions, predictions
from lmbase.scoring.scorer import Scorer

# In nats per token. After such a fall, each token of the chosen answers is less than half as likely.
_DEGENERATION = 0.7
# The factors by which the loss may rise, and KL may exceed its budget, without a warning.
_WORSE, _OVER_BUDGET = 1.05, 1.25


class _Snapshot(NamedTuple):
    logps: list[Tensor]
    answers: list[Completion]


class BeforeAfter:
    """Create it before the model trains, and call `measure` afterwards."""

    def __init__(
        self, recipe: TrainingRecipe, data: Splits, template: Template, scorer: Scorer, progress: Progress
    ) -> None:
        self._recipe, self._data, self._objective = recipe, data, objective_of(recipe)
        self.scorer, self._sampler, self._progress = scorer, Sampler(scorer, template), progress
        self._examples = dict(zip(data.eval, data.eval_examples, strict=True))
        longest = min(recipe.data.max_length, context_length(scorer.model.config) or recipe.data.max_length)
        self._renderer = Renderer(template, longest, verbatim=recipe.data.verbatim)
        self._pieces = in_pieces(data.eval)
        prompted = [row for row in data.eval if not row.is_document]
        if self._objective.data_kind == LABELLED:  # Each answer to a prompt is a row of its own.
            prompted = list({row.prompt_key: row for row in prompted}.values())
        self._asked = prompted[: recipe.samples.count]
        logps = LogpCache(scorer).logps(self._pieces, progress=lambda done: self._count("before", done))
        if scorer.dtype == torch.float16 and not all(tokens.isfinite().all() for tokens in logps):
            raise TrainingError(f"The held-out loss is not finite before training.{FP16_ADVICE}")
        measures_kl = self._objective.kl_budget or recipe.train.eval_kl
        self._predicted = kept_predictions(scorer, self._pieces) if measures_kl else []
        self._start = _Snapshot(logps, self._sample("before"))
        self.before = self._metrics(self._start) if data.eval else {}

    def measure(self) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        """Returns the metrics and the per-example results."""
        rows, start = self._data.eval, self._start
        if not rows:
            return {}, []
        logps = self.scorer.logps(self._pieces, lambda done: self._count("after", done))
        if not all(tokens.isfinite().all() for tokens in logps):
            advice = FP16_ADVICE * (self.scorer.dtype == torch.float16)
            raise TrainingError(
                f"The held-out loss is not finite after training. Lower the learning rate.{advice}"
            )
        end = _Snapshot(logps, self._sample("after"))
        before, after, results = self.before, self._metrics(end), list(self._results(end))
        if self._predicted:
            kls = kl_of_rows(rows, predictions(self.scorer, self._pieces), [self._predicted])
            for result, kl in zip(results, kls, strict=True):
                result["model"] |= per_example.kl(kl)
            summary = intervals.summary(results, "model")
            after |= {key: summary[key] for key in ("kl", "kl_interval")}
        samples = [
            place_of(row) | {"prompt": self._question(row), "before": old.text, "after": new.text}
            for row, old, new in zip(self._asked, start.answers, end.answers, strict=True)
        ]
        warnings = list(_warnings(before, after, self._objective.kl_budget))
        seen = list(map(place_of, self._data.overlap))
        metrics = {"before": before, "eval": after, "samples": samples, "warnings": warnings, "trained_on": seen}
        return metrics, results

    def _count(self, when: str, done: int) -> None:
        self._progress(f"Held-out rows, {when}", done, len(self._pieces))

    def _question(self, row: Row) -> str:
        return question_of(self._renderer.as_rendered(self._examples[row]))

    def _sample(self, when: str) -> list[Completion]:
        if not self._asked:
            return []
        prompts, count = [self._renderer.prompt(self._examples[row]) for row in self._asked], len(self._asked)
        self._progress(f"Samples, {when}", 0, count)
        answers = self._sampler.generate(prompts, self._recipe.samples.max_new_tokens)
        self._progress(f"Samples, {when}", count, count)
        return answers

    def _metrics(self, state: _Snapshot) -> dict[str, Any]:
        metrics = self._objective.held_out(self._pieces, state.logps, self._start.logps)
        if state.answers:
            metrics["answer_tokens"] = fmean(len(answer.ids) for answer in state.answers)
            metrics["stop_rate"] = fmean(answer.stopped for answer in state.answers)
        return {"rows": len(self._data.eval)} | metrics

    def _results(self, end: _Snapshot) -> Iterator[dict[str, Any]]:
        rows, kind = self._data.eval, self._objective.data_kind
        sampled = dict(zip(self._asked, zip(self._start.answers, end.answers, strict=True), strict=True))
        olds, news = (per_example.by_row(rows, state.logps) for state in (self._start, end))
        for (row, example), old, new in zip(self._examples.items(), olds, news, strict=True):
            roles = {
                "reference": per_example.likelihood(kind, row, old),
                "model": per_example.likelihood(kind, row, new, old),
            }
            for terms, answer in zip(roles.values(), sampled.get(row, ()), strict=False):
                terms |= per_example.answer(answer.text, stopped=answer.stopped)
            yield per_example.new_result(row, example, kind) | roles


def _warnings(before: dict[str, Any], after: dict[str, Any], kl_budget: float | None) -> Iterator[str]:
    """Margins can rise while the model gets worse at both answers, and a KL budget holds only in the limit."""
    for side, fixes in (
        ("chosen", "raise `loss.beta`, or set `loss.sft_weight`"),
        ("good", "raise `loss.beta`, or give them more weight with `loss.desirable_weight`"),
    ):
        if (fall := before.get(f"{side}_token_logp", 0) - after.get(f"{side}_token_logp", 0)) > _DEGENERATION:
            yield (
                f"The {side} answers lost {fall:.2f} in log-probability per token, so the model may be "
                f"degenerating. Read the samples; lower the learning rate, {fixes}."
            )
    if "good_answers" in after and "likelihood_auc" not in after:
        yield (
            f"{too_few_for_auc(after['good_answers'], after['bad_answers'])} The held-out loss says little about "
            "the rarer label. Raise `data.eval_fraction`, or set `data.eval`."
        )
    if after["loss"] > _WORSE * abs(before["loss"]):
        yield (
            f"The held-out loss rose from {before['loss']:.3g} to {after['loss']:.3g}, so training made the model "
            "worse. Lower the learning rate, or train for fewer steps."
        )
    if before.get("stop_rate", 0) - after.get("stop_rate", 0) >= 0.5:
        yield "Far fewer sample answers end in EOS than before training. Read them to see if the model rambles."
    if kl_budget and after["kl"] > _OVER_BUDGET * kl_budget:
        yield (
            f"Held-out KL is {after['kl']:.3g}, over the budget of {kl_budget:g}. Train for more steps, lower the "
            "learning rate, or raise `loss.kl_rate`."
        )

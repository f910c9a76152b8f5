"""Bregman preference optimization (arXiv 2505.19601), which includes DPO and SimPO. See `align.losses`."""

from collections.abc import Sequence
from copy import copy
from typing import TYPE_CHECKING, Any, Self

from pydantic import model_validator

from align.config import LossConfig, TrainingRecipe
from align.objectives.base import Logps, Losses, Objective
from align.objectives.loss_types import aot_partners
from align.objectives.rankings import Comparisons, better_temperature, comparisons, default_temperature, ends_of
from lmbase.data.rows import PREFERENCES, RANKINGS, Row, sequences_of
from lmbase.errors import InputError
from lmbase.metrics.intervals import estimate
from lmbase.section import SettingError

if TYPE_CHECKING:
    from torch import Tensor

    from align.losses import PairLosses, StepTerms
    from lmbase.scoring.scorer import Scores


class BPORecipe(TrainingRecipe):
    LEARNING_RATES = (1e-6, 2e-5)

    loss: LossConfig = LossConfig()
    """The settings of the preference loss."""

    @model_validator(mode="after")
    def _check_lora(self) -> Self:
        if self.lora is not None and self.lora.dropout and self.train.extra.get("disable_dropout", True):
            raise SettingError("lora.dropout", "has no effect, because BPO trains without dropout. Remove it.")
        if self.lora is not None and {"lm_head", "embed_out"} & set(self.lora.target_modules or ()):
            raise SettingError("lora.target_modules", "names the output head, which BPO cannot adapt. Remove it.")
        return self


class BPO(Objective):
    recipe_class, data_kind = BPORecipe, PREFERENCES
    description = "Trained on preferences by BPO (arXiv 2505.19601)"
    test_metrics = ("accuracy", "likelihood_accuracy")
    held_out_metrics = ("loss", *test_metrics, "margin", "chosen_token_logp", "rejected_token_logp")
    selection_metrics = (*Objective.selection_metrics, "rewards/accuracies", "rewards/margins")

    def __init__(self, settings: LossConfig) -> None:
        self.settings, self.needs_reference = settings, settings.ratio != "simpo"
        self.kl_budget, self.kl_rate = settings.kl_budget, settings.kl_rate
        self.data_kind = RANKINGS if settings.pairs == "all" else PREFERENCES
        self.needs_squares, self._has_sft = settings.use_weighting, "sft" in settings.loss_types
        self.preview_size = 5 if settings.sorts_step or (self._has_sft and settings.use_weighting) else 0
        self.couples_rows = self._has_sft or settings.sorts_step
        self._step: StepTerms | None = None
        self._places: dict[Row, int] = {}  # in the step
        if not settings.bregman:
            self.description = f"Trained on preferences with the loss {' + '.join(settings.loss_types)}"

    def unweighted(self) -> Self:
        """WPO's weights change with the model, so only the loss without them compares two models."""
        return type(self)(self.settings.model_copy(update={"use_weighting": False}))

    def fitted_to(self, rows: Sequence[Row]) -> Self:
        if self.data_kind != RANKINGS:
            return self
        scores = _scores_of(rows)
        if self.settings.score_temperature is None:
            return type(self)(self.settings.model_copy(update={"score_temperature": default_temperature(scores)}))
        if not scores:
            raise InputError("`score_temperature` has no effect, because no training row has scores. Remove it.")
        return self

    def notes(self, rows: Sequence[Row]) -> list[str]:
        if self.data_kind != RANKINGS:
            return []
        temperature = self.settings.score_temperature
        labels = f"soft labels at a score temperature of {temperature:g}" if temperature else "hard labels"
        notes = [f"Every two of a row's candidates are compared, with {labels}"]
        if temperature and (better := better_temperature(_scores_of(rows), temperature)):
            notes.append(
                "At that temperature even the best and the worst candidate nearly tie in most rows, which then "
                f"teach little. Look for outliers among the scores, or set `score_temperature` to {better:g}"
            )
        return notes

    def preview(self, rows: Sequence[Row], scores: Sequence["Scores"], reference: Logps) -> "Tensor":
        """[rows, 5]: the WPO weight, then the policy's two log-probabilities and the reference's."""
        import torch

        from lmbase.devices import to_device

        compared, pairs = self._pairs(rows, [own.logps for own in scores], reference, _squares(scores))
        values = torch.cat([pairs.weights[:, None], pairs.logps, pairs.reference], dim=1)
        return _row_sums(values.T * to_device(compared.weights, values.device, values.dtype), compared.counts).T

    def for_step(self, rows: Sequence[Row], previews: "Tensor | None") -> Self:
        from align.losses import StepTerms

        if not self.couples_rows:
            return self
        compared = comparisons(rows, self.settings.score_temperature)
        lengths = [sequence.count for sequence in sequences_of(rows)]
        terms = StepTerms(float(compared.weights @ [lengths[at] for at in compared.pairs[:, 0]]) / len(rows))
        if previews is not None:
            partners = aot_partners(previews[:, 1:3], previews[:, 3:]) if self.settings.sorts_step else None
            terms = terms._replace(mean_weight=previews[:, 0].mean(), partners=partners)
        objective = copy(self)
        objective._step, objective._places = terms, {row: at for at, row in enumerate(rows)}
        return objective

    def _pairs(
        self, rows: Sequence[Row], logps: Logps, reference: Logps, squares: Logps
    ) -> tuple[Comparisons, "PairLosses"]:
        from align.losses import pair_losses
        from lmbase.devices import to_device

        compared = comparisons(rows, self.settings.score_temperature)
        step = self._step or self.for_step(rows, None)._step
        if step and step.partners is not None:
            places = to_device([self._places[row] for row in rows], step.partners.device)
            step = step._replace(partners=step.partners[places])
        pairs = pair_losses(self.settings, logps, reference, compared.pairs, log_sum_squares=squares, step=step)
        return compared, pairs

    def losses_of_scores(self, rows: Sequence[Row], scores: Sequence["Scores"], reference: Logps) -> Losses:
        return self.losses(rows, [own.logps for own in scores], reference, _squares(scores))

    def losses(self, rows: Sequence[Row], logps: Logps, reference: Logps, squares: Logps = ()) -> Losses:
        import numpy as np
        import torch

        from lmbase.devices import to_device

        compared, pairs = self._pairs(rows, logps, reference, squares)
        margins = pairs.rewards[:, 0] - pairs.rewards[:, 1]
        metrics = {
            "rewards/chosen": pairs.rewards[:, 0],
            "rewards/rejected": pairs.rewards[:, 1],
            "rewards/accuracies": margins > 0,
            "rewards/margins": margins,
            "rewards/clipped": pairs.clipped,
            "logps/chosen": pairs.logps[:, 0],
            "logps/rejected": pairs.logps[:, 1],
        }
        both = np.stack([compared.weights, compared.hard_weights])
        is_plain = (both == 1).all()  # Plain pairs then need no copy, which would block on an Apple GPU.
        weights = margins.new_ones(both.shape) if is_plain else to_device(both, margins.device, margins.dtype)
        loss = _row_sums(pairs.loss * weights[0], compared.counts)
        if self.settings.sft_weight:
            loss = loss - self.settings.sft_weight * torch.stack([logps[at].mean() for at in ends_of(rows)[0]])
        means = _row_sums(torch.stack(list(metrics.values())).detach() * weights[1], compared.counts)
        return Losses(loss, dict(zip(metrics, means, strict=True)))

    def least_loss(self) -> float | None:
        from align.losses import least_loss

        return least_loss(self.settings)

    def token_metrics(self, rows: Sequence[Row], scores: Sequence["Scores"]) -> dict[str, list["Tensor"]]:
        chosen, rejected = ([scores[at] for at in end] for end in ends_of(rows))
        return {
            "entropy": [s.entropy for s in scores],
            "logits/chosen": [s.mean_logit for s in chosen],
            "logits/rejected": [s.mean_logit for s in rejected],
            "mean_token_accuracy": [s.is_top for s in chosen],
        }

    def held_out(self, rows: Sequence[Row], logps: Logps, reference: Logps) -> dict[str, Any]:
        import torch

        from align.losses import pair_losses

        loss, logged = self.losses(rows, logps, reference)
        ordered, means = comparisons(rows, None), torch.stack([tokens.mean() for tokens in logps])
        rewards = pair_losses(self.settings, logps, reference, ordered.pairs).rewards
        margins, gaps = ((own[:, 0] - own[:, 1]).split(ordered.counts) for own in (rewards, means[ordered.pairs]))
        best, worst = ends_of(rows)
        # Against itself the model ranks no pair, which is not an accuracy of 0.
        has_margins = not self.needs_reference or logps is not reference
        return {
            "loss": loss.mean().item(),
            **(_accuracy("accuracy", margins, rows) if has_margins else {}),
            "margin": logged["rewards/margins"].mean().item(),
            **_accuracy("likelihood_accuracy", gaps, rows),
            "chosen_token_logp": torch.cat([logps[at] for at in best]).mean().item(),
            "rejected_token_logp": torch.cat([logps[at] for at in worst]).mean().item(),
        }


def _scores_of(rows: Sequence[Row]) -> list[Sequence[float]]:
    """Those of each row that has any."""
    from lmbase.data.cache.rows import summaries_of

    return [row.scores for row in summaries_of(rows) if row.scores]


def _squares(scores: Sequence["Scores"]) -> Logps:
    return [own.log_sum_squares for own in scores if own.log_sum_squares is not None]


def _row_sums(values: "Tensor", counts: list[int]) -> "Tensor":
    """[..., pairs] to [..., rows]"""
    import torch

    return torch.stack([own.sum(-1) for own in values.split(counts, -1)], -1)


def _accuracy(name: str, gaps: Sequence["Tensor"], rows: Sequence[Row]) -> dict[str, Any]:
    """`gaps` holds those of each row's ordered pairs."""
    from lmbase.metrics.per_example import share_won

    terms = [{name: share_won(own.tolist())} for own in gaps]
    found = estimate(name, terms, [str(row.prompt_key) for row in rows])
    assert found
    return {name: found.value, f"{name}_interval": found.interval}

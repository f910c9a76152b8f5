"""KTO (arXiv 2402.01306), which learns from answers that are each labelled good or bad.

With d an answer's summed log-ratio of policy to reference, and z the KL baseline of its step:

    a good answer costs   desirable_weight   * sigmoid(-beta (d - z))
    a bad answer costs    undesirable_weight * sigmoid( beta (d - z))

z is the mean d of the step's prompts with other rows' answers, and at least 0. Held-out rows are scored at z = 0,
so that their loss depends on no other row, and can be compared between steps and runs.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import Field

from align.config import TrainingRecipe
from align.objectives.base import Logps, Losses, Objective
from lmbase.data.rows import LABELLED, Row
from lmbase.errors import InputError
from lmbase.metrics.intervals import estimate
from lmbase.section import Section

if TYPE_CHECKING:
    from torch import Tensor

    from lmbase.scoring.scorer import Scores

_SIDES = (("chosen", True), ("rejected", False))  # TRL's names in the log for good and bad answers
_BALANCED = 1.1  # The good answers and the bad are balanced if their total weights are within this factor.


class KTOLossConfig(Section):
    beta: float = Field(default=0.1, gt=0)
    """The scale of the rewards. A larger value keeps the model closer to its reference."""
    loss_type: Literal["kto", "apo_zero_unpaired"] = "kto"
    """`apo_zero_unpaired` (arXiv 2408.06266) is KTO without its KL baseline, which saves a pass in each step."""
    desirable_weight: float | None = Field(default=None, gt=0)
    """The weight of a good answer's loss. If neither weight is set, they are chosen so that the good answers
    together count as much as the bad ones. If only one is set, the other is 1."""
    undesirable_weight: float | None = Field(default=None, gt=0)
    """The weight of a bad answer's loss."""


class KTORecipe(TrainingRecipe):
    LEARNING_RATES = (1e-6, 2e-5)

    loss: KTOLossConfig = KTOLossConfig()
    """The settings of the loss. `bpo` and `kto` each have their own, and `sft` has none."""


def kto_losses(rewards: "Tensor", is_good: "Tensor", config: KTOLossConfig) -> "Tensor":
    """Each answer's loss, where `rewards` is beta (d - z)."""
    good, bad = config.desirable_weight or 1.0, config.undesirable_weight or 1.0
    return (good * (-rewards).sigmoid()).where(is_good, bad * rewards.sigmoid())


class KTO(Objective):
    recipe_class, data_kind, needs_reference = KTORecipe, LABELLED, True
    description = "Trained on good and bad answers by KTO (arXiv 2402.01306)"
    test_metrics = ("reward_auc", "likelihood_auc")
    held_out_metrics = ("loss", *test_metrics, "margin", "good_token_logp", "bad_token_logp")
    selection_metrics = ("loss", "rewards/margins")

    def __init__(self, settings: KTOLossConfig) -> None:
        self.settings, self.needs_baseline = settings, settings.loss_type == "kto"

    def fitted_to(self, rows: Sequence[Row]) -> Self:
        if self.settings.desirable_weight or self.settings.undesirable_weight:
            return self
        counts = _label_counts(rows)
        # The mean weight is 1, so that the loss starts at 0.5 and a learning rate suits any balance.
        good, bad = (counts.total() / (2 * max(counts[label], 1)) for label in (True, False))
        return type(self)(self.settings.model_copy(update={"desirable_weight": good, "undesirable_weight": bad}))

    def notes(self, rows: Sequence[Row]) -> list[str]:
        """A stored recipe has the weights that balanced its own rows, and these may be others."""
        good, bad = self.settings.desirable_weight or 1, self.settings.undesirable_weight or 1
        note = f"A good answer's loss has a weight of {good:.3g}, and a bad one's has {bad:.3g}"
        counts = _label_counts(rows)
        (less, lighter), (more, heavier) = sorted([(good * counts[True], "good"), (bad * counts[False], "bad")])
        if less and more / less > _BALANCED:
            note += (
                f", so the {heavier} answers together count {more / less:.1f} times as much as the {lighter} "
                "ones. To balance them, set neither `loss.desirable_weight` nor `loss.undesirable_weight`"
            )
        return [note]

    def check_selection(self, metric: str, held_out: Sequence[Row]) -> None:
        if metric == "rewards/margins" and len(counts := _label_counts(held_out)) < 2:
            raise InputError(
                "`train.metric_for_best_model` is the margin of good answers over bad ones, but no "
                f"{'bad' if counts[True] else 'good'} answer is held out. Raise `data.eval_fraction`, or give "
                "`data.eval` answers of both kinds."
            )

    def losses(self, rows: Sequence[Row], logps: Logps, reference: Logps) -> Losses:
        import torch

        from lmbase.devices import to_device

        labels = [answer.label for row in rows for answer in row.answers]
        totals = _totals(rows, logps)
        rewards = self.settings.beta * (totals - _totals(rows, reference))
        centred = rewards if self.baseline is None else rewards - self.settings.beta * self.baseline
        losses = kto_losses(centred, to_device(labels, totals.device, torch.bool), self.settings)
        metrics = {} if self.baseline is None else {"kl": self.baseline.expand(len(labels))}
        for side, label in _SIDES:
            if chosen := [index for index, own in enumerate(labels) if own == label]:
                at = to_device(chosen, totals.device, torch.long)
                metrics |= {f"rewards/{side}": rewards[at], f"logps/{side}": totals[at]}
        return Losses(torch.stack([own.sum() for own in losses.split(list(map(self.weight, rows)))]), metrics)

    def weight(self, row: Row) -> int:
        return len(row.answers)

    def least_loss(self) -> float:
        return 0.0

    def token_metrics(self, rows: Sequence[Row], scores: Sequence["Scores"]) -> dict[str, list["Tensor"]]:
        labels = [answer.label for row in rows for answer in row.answers for _ in answer.sequences]
        logits = {
            f"logits/{side}": [s.mean_logit for s, own in zip(scores, labels, strict=True) if own == label]
            for side, label in _SIDES
        }
        return {"entropy": [s.entropy for s in scores]} | {name: own for name, own in logits.items() if own}

    def derived_metrics(self, means: dict[str, float]) -> dict[str, float]:
        if not {"rewards/chosen", "rewards/rejected"} <= means.keys():
            return {}
        return {"rewards/margins": means["rewards/chosen"] - means["rewards/rejected"]}

    def held_out(self, rows: Sequence[Row], logps: Logps, reference: Logps) -> dict[str, Any]:
        """A metric is left out if the rows have too few answers with a label that it needs."""
        import torch

        from lmbase.metrics.per_example import by_row, likelihood

        loss, logged = self.losses(rows, logps, reference)
        metrics: dict[str, Any] = {"loss": loss.sum().item() / sum(map(self.weight, rows))}
        means = {name: values.mean().item() for name, values in logged.items()}
        if (margin := self.derived_metrics(means).get("rewards/margins")) is not None:
            metrics["margin"] = margin
        labels = [answer.label for row in rows for answer in row.answers for _ in answer.sequences]
        for name, label in (("good", True), ("bad", False)):
            metrics[f"{name}_answers"] = sum(answer.label == label for row in rows for answer in row.answers)
            if tokens := [own for own, given in zip(logps, labels, strict=True) if given == label]:
                metrics[f"{name}_token_logp"] = torch.cat(tokens).mean().item()
        terms = [
            likelihood(LABELLED, *own)
            for own in zip(rows, by_row(rows, logps), by_row(rows, reference), strict=True)
        ]
        # Against itself the model gives every answer the same reward, which measures nothing.
        for name in ("likelihood_auc",) if logps is reference else self.test_metrics:
            if found := estimate(name, terms, [str(row.prompt_key) for row in rows]):
                metrics |= {name: found.value, f"{name}_interval": found.interval}
        return metrics


def _label_counts(rows: Sequence[Row]) -> Counter[bool]:
    from lmbase.data.cache.rows import summaries_of

    return Counter(label for row in summaries_of(rows) for label in row.labels)


def _totals(rows: Sequence[Row], logps: Logps) -> "Tensor":
    """The summed log-probability of each answer, which may have several sequences."""
    import torch

    remaining = iter(logps)
    answers = (answer for row in rows for answer in row.answers)
    return torch.stack([torch.cat(list(islice(remaining, len(a.sequences)))).sum() for a in answers])

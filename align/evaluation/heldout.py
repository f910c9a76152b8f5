"""A training run's held-out figures, from token log-probabilities and from sample answers."""

from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from align.config import LossConfig
from align.evaluation.outcomes import won
from align.losses import pair_losses
from lmbase.figures import estimate
from lmbase.generation import Answer

# Nats a token: the chosen answers have become less than half as likely, token for token.
_DEGENERATION = 0.7
_WORSE, _OVER_BUDGET = 1.05, 1.25


def token_figures(logps: Sequence[Tensor]) -> dict[str, Any]:
    return {"loss": -torch.cat(list(logps)).mean().item()}


def pair_figures(
    config: LossConfig, logps: Sequence[Tensor], reference: Sequence[Tensor], topics: Sequence[str]
) -> dict[str, Any]:
    pairs = pair_losses(config, logps, reference)
    margins = pairs.rewards[:, 0] - pairs.rewards[:, 1]
    means = torch.stack([tokens.mean() for tokens in logps]).view(-1, 2)
    # Against itself the model ranks no pair, which is not an accuracy of 0.
    has_margins = config.ratio == "simpo" or logps is not reference
    return {
        "loss": pairs.loss.mean().item(),
        **(_share("accuracy", margins, topics) if has_margins else {}),
        "margin": margins.mean().item(),
        **_share("likelihood_accuracy", means[:, 0] - means[:, 1], topics),
        "chosen_token_logp": torch.cat(list(logps[::2])).mean().item(),
        "rejected_token_logp": torch.cat(list(logps[1::2])).mean().item(),
    }


def answer_figures(answers: Sequence[Answer]) -> dict[str, Any]:
    if not answers:
        return {}
    return {
        "answer_tokens": fmean(answer.tokens for answer in answers),
        "stop_rate": fmean(answer.stopped for answer in answers),
    }


def signs_of_degeneration(before: dict[str, Any], after: dict[str, Any]) -> Iterator[str]:
    """Margins can rise while the model gets worse at both answers."""
    if (fall := before.get("chosen_token_logp", 0) - after.get("chosen_token_logp", 0)) > _DEGENERATION:
        yield (
            f"The chosen answers lost {fall:.2f} in log-probability a token, so the model may be degenerating. "
            "Read the samples; lower the learning rate, raise `loss.beta`, or set `loss.sft_weight`."
        )
    if after["loss"] > _WORSE * abs(before["loss"]):
        yield (
            f"The held-out loss rose from {before['loss']:.3g} to {after['loss']:.3g}, so training made the model "
            "worse. Lower the learning rate, or train for fewer steps."
        )
    if before.get("stop_rate", 0) - after.get("stop_rate", 0) >= 0.5:
        yield "Far fewer sample answers end by themselves than before training. Read them."


def over_budget(after: dict[str, Any], budget: float | None) -> Iterator[str]:
    """A budget holds only in the limit."""
    if budget and after["kl"] > _OVER_BUDGET * budget:
        yield (
            f"Held-out KL is {after['kl']:.3g}, over the budget of {budget:g}. Train for more steps, lower the "
            "learning rate, or raise `loss.kl_rate`."
        )


def _share(name: str, gaps: Tensor, topics: Sequence[str]) -> dict[str, Any]:
    found = estimate(name, [{name: won(gap)} for gap in gaps.tolist()], topics)
    assert found
    return {name: found.value, f"{name}_interval": found.interval}

"""From token log-probabilities to a loss for each pair. Pure functions over tensors."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import logsigmoid
from torch.nn.utils.rnn import pad_sequence

from align.config import LossConfig
from align.objectives.divergences import DIVERGENCES, matching_scale
from align.objectives.loss_types import LOSS_TYPES, PairValues, aot_partners
from lmbase.devices import to_device
from lmbase.errors import InputError


def bregman_loss(
    margin: Tensor,
    divergence: str = "sba",
    lam: float = -0.5,
    *,
    sba_scale: float = 4.0,
    min_ratio: float = 0.01,
    max_ratio: float | None = None,
    logistic_weight: float = 0.0,
    label_smoothing: float = 0.0,
) -> Tensor:
    """The BPO loss of each reward margin, in at least fp32. Every divergence gives log 2 at margin 0.

    Args:
        margin: beta times the chosen answer's log-ratio to the reference, minus the rejected one's.
        divergence: `sba`, `ba`, `kliep`, `lsif`, or `logistic`, which is DPO and is never clipped.
        lam: The exponent of `sba` and `ba`, above -1. A larger one gives confident pairs more weight.
        sba_scale: The divisor of `sba`. At 4 its slope at margin 0 is DPO's.
        min_ratio: R = exp(-margin) is clipped from below at this; a clipped pair has no gradient. 0 turns it off.
        max_ratio: The same from above.
        logistic_weight: The share of the logistic loss in a mix with `divergence`.
        label_smoothing: The weight of the same loss with the preference reversed.
    """
    if divergence not in DIVERGENCES:
        raise InputError(f"`divergence` is {divergence!r}; use one of {', '.join(DIVERGENCES)}.")
    for name, value, is_valid, span in (
        ("lam", lam, lam > -1, "above -1, where the divergence is convex"),
        ("sba_scale", sba_scale, sba_scale > 0, "above 0"),
        ("min_ratio", min_ratio, 0 <= min_ratio < 1, "from 0 to below 1"),
        ("max_ratio", max_ratio, max_ratio is None or max_ratio > 1, "above 1"),
        ("logistic_weight", logistic_weight, 0 <= logistic_weight <= 1, "from 0 to 1"),
        ("label_smoothing", label_smoothing, 0 <= label_smoothing < 0.5, "from 0 to below 0.5"),
    ):
        if not is_valid:
            raise InputError(f"`{name}` is {value}, but must be {span}.")
    margin = margin.to(torch.promote_types(margin.dtype, torch.float32))
    low, high = _margin_bounds(divergence, min_ratio, max_ratio)

    def loss(margin: Tensor) -> Tensor:
        value = DIVERGENCES[divergence].loss(margin.clamp(low, high), lam, sba_scale)
        if logistic_weight:
            value = value.lerp(DIVERGENCES["logistic"].loss(margin, lam, sba_scale), logistic_weight)
        return value + math.log(2)

    return loss(margin).lerp(loss(-margin), label_smoothing) if label_smoothing else loss(margin)


def _margin_bounds(divergence: str, min_ratio: float, max_ratio: float | None) -> tuple[float, float]:
    if "min_ratio" not in DIVERGENCES[divergence].settings:
        return -math.inf, math.inf
    return -math.log(max_ratio or math.inf), -math.log(min_ratio) if min_ratio else math.inf


class PairLosses(NamedTuple):
    loss: Tensor  # [pairs]
    logps: Tensor  # [pairs, 2]: chosen, rejected
    rewards: Tensor  # [pairs, 2]
    clipped: Tensor  # [pairs]
    reference: Tensor  # [pairs, 2]; 0 for SimPO
    weights: Tensor  # [pairs], of WPO; 1 without it


class StepTerms(NamedTuple):
    """What some losses take from the whole step, so that they do not depend on its micro-batches."""

    chosen_length: float  # the mean
    mean_weight: Tensor | float = 1.0  # of WPO
    partners: Tensor | None = None  # of these pairs, for AOT


def pair_losses(
    config: LossConfig,
    policy: Sequence[Tensor],
    reference: Sequence[Tensor],
    pairs: NDArray[np.int64] | None = None,
    *,
    log_sum_squares: Sequence[Tensor] = (),
    step: StepTerms | None = None,
) -> PairLosses:
    """`policy` and `reference` hold each answer's token log-probabilities.

    `pairs` is [pairs, 2], with the positions of chosen and rejected. By default the answers alternate. With the
    policy's `log_sum_squares` the pairs are weighted by WPO. Without a `step`, these pairs are the whole step.
    """
    pairs = np.arange(len(policy)).reshape(-1, 2) if pairs is None else pairs
    counts = np.array([len(tokens) for tokens in policy])
    if np.array_equal(pairs.ravel(), np.arange(len(policy))):  # Made in place, as a copy to an Apple GPU blocks.
        at = torch.arange(len(policy), device=policy[0].device).view(-1, 2)
        lengths = torch.stack([at.new_full((), len(tokens)) for tokens in policy]).view(-1, 2)
    else:
        at, lengths = to_device(np.stack([pairs, counts[pairs]]), policy[0].device, torch.long)
    logps = _totals(policy, at, lengths, config.ld_alpha)
    if config.ratio == "simpo":
        theirs = torch.zeros_like(logps)
        rewards = scores = config.beta * logps / lengths
    else:
        theirs = _totals(reference, at, lengths, config.ld_alpha)
        rewards, scores = config.beta * (logps - theirs), config.beta * _f_prime(logps - theirs, config)
    weights = _wpo_weights(policy, log_sum_squares)[at].prod(1) if log_sum_squares else logps.new_ones(len(at))
    if config.bregman:
        margin = scores[:, 0] - scores[:, 1] + _start_margin(config)
        low, high = _margin_bounds(config.bregman, config.min_ratio, config.max_ratio)
        loss, clipped = _pair_loss(config, margin) * weights, (margin < low) | (margin > high)
        return PairLosses(loss, logps, rewards, clipped, theirs, weights)
    step = step or StepTerms(counts[pairs[:, 0]].mean(), weights.mean())
    nll = -_totals(policy, at, lengths, None)[:, 0] / step.chosen_length
    partners = aot_partners(logps, theirs) if config.sorts_step and step.partners is None else step.partners
    settings = config.beta, config.label_smoothing, config.discopop_tau
    values = PairValues(rewards, scores, lengths, logps, nll, partners, *settings)
    # TRL's `sft` is one mean over tokens, so WPO weighs it by the pairs' mean weight.
    terms = (
        share * LOSS_TYPES[name].loss(values) * (step.mean_weight if name == "sft" else weights)
        for name, share in config.mix
    )
    loss, clipped = sum(terms, torch.zeros_like(weights)), torch.zeros_like(weights, dtype=torch.bool)
    return PairLosses(loss, logps, rewards, clipped, theirs, weights)


@torch.no_grad()
def _wpo_weights(policy: Sequence[Tensor], log_sum_squares: Sequence[Tensor]) -> Tensor:
    """[answers]. Eq. 2 of arXiv 2406.11827: the geometric mean of p(token) / sum of p^2."""
    return torch.stack(
        [(own - squares).mean() for own, squares in zip(policy, log_sum_squares, strict=True)]
    ).exp()


def contrasts_at_start(config: LossConfig) -> bool:
    """Whether the first step raises a pair's chosen answer and lowers its rejected one."""
    logps = torch.full((2, 1), -1.0, requires_grad=True)
    with torch.enable_grad():
        [slopes] = torch.autograd.grad(pair_losses(config, list(logps), list(logps.detach())).loss, logps)
    return bool(slopes[0] < -1e-9 and slopes[1] > 1e-9)


def least_loss(config: LossConfig) -> float | None:
    """A lower bound of a pair's loss, which for a single loss is the greatest. None if it has no bound."""
    least = _least_bregman_loss(config) if config.bregman else _least_of_mix(config)
    if config.use_weighting:  # A weight can be anything above 0.
        return None if least is None or least < -1e-9 else 0.0
    return least


def _least_bregman_loss(config: LossConfig) -> float | None:
    # Every loss is constant past its clip, or has all but reached its limit by a margin of 100.
    margins = torch.linspace(-100, 100, 20001, dtype=torch.float64)
    least, further = (float(_pair_loss(config, m).min()) for m in (margins, torch.cat([margins, 2 * margins])))
    return least if least - further < 1e-3 else None


def _least_of_mix(config: LossConfig) -> float | None:
    total = 0.0
    for name, share in config.mix:
        if (least := LOSS_TYPES[name].least(config.label_smoothing)) is None:
            return None
        total += share * least
    return total


def _start_margin(config: LossConfig) -> float:
    return -config.simpo_gamma if config.ratio == "simpo" else 0.0


def _pair_loss(config: LossConfig, margin: Tensor) -> Tensor:
    assert config.bregman
    loss = bregman_loss(
        margin,
        config.bregman,
        config.lam,
        sba_scale=config.sba_scale or matching_scale(_start_margin(config), config.lam),
        min_ratio=config.min_ratio,
        max_ratio=config.max_ratio,
        logistic_weight=config.logistic_weight,
        label_smoothing=config.label_smoothing,
    )
    return loss * config.loss_weights[0] if config.loss_weights else loss


def _totals(logps: Sequence[Tensor], pairs: Tensor, lengths: Tensor, ld_alpha: float | None) -> Tensor:
    """[pairs, 2]. LD-DPO weighs the tokens by which one answer is longer than the other by `ld_alpha`."""
    totals = torch.stack([tokens.sum() for tokens in logps])[pairs]
    if ld_alpha is None:
        return totals
    running = pad_sequence(list(logps), batch_first=True).cumsum(1)
    return running[pairs, lengths.amin(1, keepdim=True) - 1].lerp(totals, ld_alpha)


def _f_prime(log_ratio: Tensor, config: LossConfig) -> Tensor:
    """f'(u) of f-DPO at u = policy / reference."""
    if config.f_divergence_type == "js_divergence":
        return logsigmoid(log_ratio) + math.log(2)
    # The alpha family, (u^power - 1) / power, has the two KL divergences at its ends.
    alpha = {"reverse_kl": 1.0, "forward_kl": 0.0}.get(config.f_divergence_type, config.f_alpha_divergence_coef)
    power = alpha - 1
    return log_ratio if abs(power) < 1e-6 else (power * log_ratio).clamp(max=80).expm1() / power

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


def pair_losses(
    config: LossConfig,
    policy: Sequence[Tensor],
    reference: Sequence[Tensor],
    pairs: NDArray[np.int64] | None = None,
) -> PairLosses:
    """`policy` and `reference` hold each answer's token log-probabilities.

    `pairs` is [pairs, 2], with the positions of chosen and rejected. By default the answers alternate.
    """
    pairs = np.arange(len(policy)).reshape(-1, 2) if pairs is None else pairs
    counts = np.array([len(tokens) for tokens in policy])
    at, lengths = to_device(np.stack([pairs, counts[pairs]]), policy[0].device, torch.long)
    logps = _totals(policy, at, lengths, config.ld_alpha)
    if config.ratio == "simpo":
        rewards = scores = config.beta * logps / lengths
        start = -config.simpo_gamma
    else:
        log_ratios = logps - _totals(reference, at, lengths, config.ld_alpha)
        rewards, scores = config.beta * log_ratios, config.beta * _f_prime(log_ratios, config)
        start = 0.0
    margin = scores[:, 0] - scores[:, 1] + start
    loss = _pair_loss(config, margin, start)
    low, high = _margin_bounds(config.divergence, config.min_ratio, config.max_ratio)
    return PairLosses(loss, logps, rewards, (margin < low) | (margin > high))


def least_loss(config: LossConfig) -> float | None:
    """The lowest that a pair's loss can be, or None if it has no bound."""
    # Every loss is constant past its clip, or has all but reached its limit by a margin of 100.
    margins = torch.linspace(-100, 100, 20001, dtype=torch.float64)
    start = -config.simpo_gamma if config.ratio == "simpo" else 0.0
    least, further = (
        float(_pair_loss(config, m, start).min()) for m in (margins, torch.cat([margins, 2 * margins]))
    )
    return least if least - further < 1e-3 else None


def _pair_loss(config: LossConfig, margin: Tensor, start: float) -> Tensor:
    return bregman_loss(
        margin,
        config.divergence,
        config.lam,
        sba_scale=config.sba_scale or matching_scale(start, config.lam),
        min_ratio=config.min_ratio,
        max_ratio=config.max_ratio,
        logistic_weight=config.logistic_weight,
        label_smoothing=config.label_smoothing,
    )


def _totals(logps: Sequence[Tensor], pairs: Tensor, lengths: Tensor, ld_alpha: float | None) -> Tensor:
    """[pairs, 2]. LD-DPO weighs the tokens by which one answer is longer than the other by `ld_alpha`."""
    totals = torch.stack([tokens.sum() for tokens in logps])[pairs]
    if ld_alpha is None:
        return totals
    running = pad_sequence(list(logps), batch_first=True).cumsum(1)
    return running[pairs, lengths.amin(1, keepdim=True) - 1].lerp(totals, ld_alpha)


def _f_prime(log_ratio: Tensor, config: LossConfig) -> Tensor:
    """f'(u) of f-DPO at u = policy / reference, up to a constant that cancels in the margin."""
    if config.f_divergence_type == "js_divergence":
        return logsigmoid(log_ratio)
    # The alpha family, (u^power - 1) / power, has the two KL divergences at its ends.
    alpha = {"reverse_kl": 1.0, "forward_kl": 0.0}.get(config.f_divergence_type, config.f_alpha_divergence_coef)
    power = alpha - 1
    return log_ratio if abs(power) < 1e-6 else (power * log_ratio).clamp(max=80).expm1() / power

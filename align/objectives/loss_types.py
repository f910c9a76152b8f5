"""The values of `loss_type`: the pair losses of TRL's `DPOTrainer`, as it defines them.

The losses use only tensor methods, so that a recipe can be checked against this table without importing torch.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor


class PairValues(NamedTuple):
    """What the losses are functions of. In a tensor of [pairs, 2], chosen comes before rejected."""

    rewards: Tensor  # [pairs, 2]: beta times the log-ratio of policy to reference
    scores: Tensor  # [pairs, 2]: the same after f-DPO's f'
    lengths: Tensor  # [pairs, 2]
    logps: Tensor  # [pairs, 2], of the policy
    nll: Tensor  # [pairs]: of the chosen answer, divided by the mean length of the step's chosen answers
    partners: Any  # [pairs, 3] from `aot_partners`, if a loss sorts the step
    beta: float
    epsilon: float  # `label_smoothing`
    tau: float  # `discopop_tau`

    @property
    def margin(self) -> Tensor:
        return _gap(self.scores)


def _gap(sides: Tensor) -> Tensor:
    return sides[:, 0] - sides[:, 1]


def _logistic(margin: Tensor) -> Tensor:
    """-log sigmoid(margin)"""
    return (-margin).logaddexp(margin.new_zeros(()))


def _smoothed(margin: Tensor, epsilon: float) -> Tensor:
    return (1 - epsilon) * _logistic(margin) + epsilon * _logistic(-margin)


def _ipo(p: PairValues) -> Tensor:
    """arXiv 2310.12036, eq. 17, on log-ratios per token."""
    return ((_gap(p.scores / p.lengths) - 0.5) / p.beta).square()


def _exo(p: PairValues) -> Tensor:
    """arXiv 2402.00856, eq. 16: the KL from the model's preference to the smoothed label."""
    sides = ((p.margin, 1 - p.epsilon), (-p.margin, p.epsilon))
    right, wrong = (margin.sigmoid() * (-_logistic(margin) - math.log(label)) for margin, label in sides)
    return right + wrong


def _robust(p: PairValues) -> Tensor:
    """An unbiased estimate of the logistic loss, if labels are flipped with probability epsilon."""
    return ((1 - p.epsilon) * _logistic(p.margin) - p.epsilon * _logistic(-p.margin)) / (1 - 2 * p.epsilon)


def _udpo(p: PairValues) -> Tensor:
    """arXiv 2607.03248, eq. 14, scaled so that its steepest slope is 1."""
    odds = p.epsilon / (1 - p.epsilon)
    of_flip = (math.log(odds) if odds else -math.inf) - _logistic(-p.margin)
    return -(1 + math.sqrt(odds)) / (1 - math.sqrt(odds)) * (-_logistic(p.margin)).logaddexp(of_flip)


def _discopop(p: PairValues) -> Tensor:
    """arXiv 2406.08414, eq. 5. The exponential loss is gated in logs, where it cannot overflow."""
    gate = p.margin / p.tau
    return _logistic(p.margin) * (-gate).sigmoid() + (-p.margin - _logistic(gate)).exp()


def _sppo(p: PairValues) -> Tensor:
    """arXiv 2405.00675, eq. 4.7, where the chosen answer always wins."""
    return ((p.rewards[:, 0] - 0.5).square() + (p.rewards[:, 1] + 0.5).square()) / p.beta**2


def aot_partners(logps: Tensor, reference: Tensor) -> Tensor:
    """[pairs, 3], from the [pairs, 2] log-probabilities of a whole step.

    AOT sorts two lists of values, and compares those of equal rank. With the ranks known, that is a sum over
    pairs again, each of which is compared with constants. These are the reference's gap at the rank of the
    policy's, the rejected log-ratio at the rank of the chosen one, and the chosen one at the rank of the rejected.
    """
    import torch

    chosen, rejected = (logps - reference).detach().T
    ours = torch.stack([_gap(logps).detach(), chosen, rejected], dim=1)
    theirs = torch.stack([_gap(reference), rejected, chosen], dim=1)
    return theirs.sort(0).values.gather(0, ours.argsort(dim=0, stable=True).argsort(0))


def _aot_unpaired(p: PairValues) -> Tensor:
    """The pair's two answers are in different comparisons. The second only adds its gradient."""
    of_chosen = _smoothed(p.rewards[:, 0] - p.beta * p.partners[:, 1], p.epsilon)
    of_rejected = _smoothed(p.beta * p.partners[:, 2] - p.rewards[:, 1], p.epsilon)
    return of_chosen + (of_rejected - of_rejected.detach())


def _entropy(epsilon: float) -> float:
    return -sum(share * math.log(share) for share in (epsilon, 1 - epsilon) if share)


class LossType(NamedTuple):
    loss: Callable[[PairValues], Tensor]
    settings: tuple[str, ...] = ()  # those that it reads, of the ones that not every loss does
    least: Callable[[float], float | None] = lambda epsilon: 0.0  # its lower bound, if it has one
    sorts_step: bool = False  # It needs `partners`.


# f-DPO's rewards have a term that cancels only in the margin, so it suits only the losses of the margin.
F_DIVERGENCE, SMOOTHING = "f_divergence_type", "label_smoothing"
LOSS_TYPES = {
    "sigmoid": LossType(lambda p: _logistic(p.margin), (F_DIVERGENCE,)),
    "sigmoid_norm": LossType(lambda p: _logistic(_gap(p.scores / p.lengths)), (F_DIVERGENCE,)),
    "hinge": LossType(lambda p: (1 - p.margin).relu(), (F_DIVERGENCE,)),
    "ipo": LossType(_ipo, (F_DIVERGENCE,)),
    "exo_pair": LossType(_exo, (F_DIVERGENCE, SMOOTHING)),
    "robust": LossType(_robust, (F_DIVERGENCE, SMOOTHING), lambda epsilon: None if epsilon else 0.0),
    "udpo": LossType(_udpo, (F_DIVERGENCE, SMOOTHING)),
    "discopop": LossType(_discopop, (F_DIVERGENCE, "discopop_tau")),
    "nca_pair": LossType(
        lambda p: _logistic(p.rewards[:, 0]) + _logistic(-p.rewards).mean(1),
        least=lambda epsilon: 1.5 * _entropy(1 / 3),
    ),
    "bco_pair": LossType(lambda p: _logistic(p.rewards[:, 0]) + _logistic(-p.rewards[:, 1])),
    "sppo_hard": LossType(_sppo),
    "apo_zero": LossType(lambda p: (-p.rewards[:, 0]).sigmoid() + p.rewards[:, 1].sigmoid()),
    "apo_down": LossType(lambda p: p.rewards[:, 0].sigmoid() + (-_gap(p.rewards)).sigmoid()),
    "aot": LossType(
        lambda p: _smoothed(p.beta * (_gap(p.logps) - p.partners[:, 0]), p.epsilon), (SMOOTHING,), _entropy, True
    ),
    "aot_unpaired": LossType(_aot_unpaired, (SMOOTHING,), _entropy, True),
    "sft": LossType(lambda p: p.nll),
}

"""The maths of the encoder's two training stages.

Distillation solves for the head in closed form, so that its dot products match the teacher's. One backward
pass per row gives a target for every pair of rows, whereas a fine-tune gives only one label per query.

The ranking loss then trains on the labels: a subset that lowered a query's loss more should score higher for it.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import torch
from sklearn.utils.extmath import randomized_svd
from torch import Tensor, nn

from attribution.encoder.head import linear

# The ridge penalty, in units of a row's mean squared inputs.
_PENALTY = 0.5
# Label gaps up to the first count as ties, and no pair weighs more than the second.
_TIE, _MAX_WEIGHT = 0.1, 5.0


class Standardizer(NamedTuple):
    """Centres features and scales them to a mean squared norm of 1, so that one penalty suits any base model."""

    centre: Tensor
    scales: Tensor

    @classmethod
    def of(cls, features: Tensor, parts: int) -> Self:
        """Gives each part the same variance. An answer's mean is over fewer tokens, so it varies more."""
        variances = features.var(0, correction=0).view(parts, -1).sum(1)
        scales = torch.where(variances > 1e-6 * variances.sum(), parts * variances, torch.inf).rsqrt()
        return cls(features.mean(0), scales.repeat_interleave(features.shape[1] // parts))

    def __call__(self, features: Tensor) -> Tensor:
        return (features - self.centre) * self.scales

    def folded(self, layer: nn.Linear) -> nn.Linear:
        """Folds the standardization into `layer`, giving a layer that takes raw features."""
        weight = layer.weight.detach() * self.scales
        return linear(weight, layer.bias.detach() - weight @ self.centre)


def distil(inputs: Tensor, teacher: Tensor, width: int) -> nn.Linear:
    """Ridge regression from centred [rows, features] to the teacher's [rows, any width]."""
    targets, given = principal_components(teacher, width), inputs.cpu().double()
    weight = torch.linalg.solve(given.T @ given + _PENALTY * torch.eye(given.shape[1]), given.T @ targets)
    return linear(weight.T.float(), targets.mean(0).float()).to(inputs.device)


def principal_components(vectors: Tensor, width: int) -> Tensor:
    """[rows, width] that best preserve the vectors' dot products, scaled to a mean squared norm of 1."""
    directions, values, _ = randomized_svd(vectors.numpy(), width, n_oversamples=64, n_iter=7, random_state=0)
    coordinates = torch.tensor(directions * values).double()
    coordinates /= coordinates.square().sum(1).mean().sqrt()
    return nn.functional.pad(coordinates.nan_to_num(), (0, width - len(values)))


def ranking_loss(scores: Tensor, labels: Tensor) -> Tensor:
    """Takes [queries, subsets]. Each pair of subsets is weighted by the gap between their labels."""
    gaps = labels[:, :, None] - labels[:, None, :]
    is_pair = gaps > _TIE
    losses = gaps.clamp(max=_MAX_WEIGHT) * nn.functional.softplus(scores[:, None, :] - scores[:, :, None])
    pairs = is_pair.sum((1, 2))
    return ((losses * is_pair).sum((1, 2)) / pairs.clamp(min=1)).sum() / pairs.count_nonzero().clamp(min=1)


def backward_in_chunks(
    embed: Callable[[list[int]], Tensor], chunks: Sequence[list[int]], loss_of: Callable[[Tensor], Tensor]
) -> float:
    """The exact gradient of a loss over a whole table of vectors, holding one chunk's activations at a time.

    It computes the table without a graph, takes the loss's gradient with respect to the table, and then recomputes
    each chunk to backpropagate its part of that gradient.
    """
    order = torch.tensor([place for chunk in chunks for place in chunk]).argsort()
    with torch.no_grad():
        table = torch.cat([embed(chunk) for chunk in chunks])[order]
    loss = loss_of(table.requires_grad_())
    loss.backward()
    assert table.grad is not None
    for chunk in chunks:
        embed(chunk).backward(table.grad[chunk])
    return loss.item()

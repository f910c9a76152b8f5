"""The non-linear part of the head: kernel ridge regression from hidden states to the teacher's vectors.

A gradient depends on the prompt and the answer together, which a linear layer over their states cannot express.
Here a vector is a weighted sum over anchors, which are distilled answers, with weights exp(-distance).

A regression shrinks its prediction for an answer that is far from every anchor, so the anchors' own rows would
crowd all others out of a ranking. The length of the teacher's vector is therefore predicted too, and each vector
is scaled halfway to it, on a logarithmic scale.
"""

import math
from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor, nn

from attribution.encoder.inputs import EncoderInput

# What each state adds to the squared distance: the means of the prompt and of the answer, and the answer's ends.
_STATE_WEIGHTS = (1.0, 1.0, 0.5, 0.5)
STATES = len(_STATE_WEIGHTS)
_COPY_WEIGHT = 3.0
_MOST_ANCHORS, _BLOCK_ROWS = 4096, 1024
_PENALTY = 0.1
_SMOOTHING = 1e-3  # It is added under the root, whose slope at 0 would magnify rounding errors.


class KernelRegression(nn.Module):
    def __init__(self, centre: Tensor, anchors: Tensor, scale: Tensor, weight: Tensor, bias: Tensor) -> None:
        """`weight` is [anchors, width + 1]. Its last column predicts the logarithm of the length."""
        super().__init__()
        self.centre, self.anchors, self.scale, self.weight, self.bias = (
            nn.Parameter(own.float().contiguous(), requires_grad=False)
            for own in (centre, anchors, scale, weight, bias)
        )

    @classmethod
    def fit(cls, features: Tensor, inputs: Sequence[EncoderInput], targets: Tensor) -> Self:
        """With more answers than anchors, all of them still count (the Nystrom approximation)."""
        device, features = features.device, features.cpu()
        points = _points(features, inputs, centre := features.mean(0))
        chosen = torch.linspace(0, len(points) - 1, min(len(points), _MOST_ANCHORS)).round().long()
        scale = (2 * points.var(0, correction=0).sum()).clamp(min=1e-12)  # the mean squared distance
        kernel = _kernel(points, points[chosen], scale).double()
        targets = torch.cat([targets, targets.norm(dim=1, keepdim=True).clamp(min=1e-6).log()], dim=1).double()
        moments = kernel.T @ kernel + _PENALTY * kernel[chosen] + 1e-6 * torch.eye(len(chosen))
        weight = torch.linalg.solve(moments, kernel.T @ (targets - targets.mean(0)))
        return cls(centre, points[chosen], scale, weight, targets.mean(0)).to(device)

    def forward(self, features: Tensor, inputs: Sequence[EncoderInput]) -> Tensor:
        blocks = _points(features, inputs, self.centre).split(_BLOCK_ROWS)
        found = torch.cat([_kernel(block, self.anchors, self.scale) @ self.weight for block in blocks]) + self.bias
        vectors, lengths = found[:, :-1], found[:, -1:].exp()
        scaled: Tensor = vectors * (lengths / vectors.norm(dim=1, keepdim=True).clamp(min=1e-6)).sqrt()
        return scaled


def _points(features: Tensor, inputs: Sequence[EncoderInput], centre: Tensor) -> Tensor:
    """The direction of each state, the answer's log length, and the share of its tokens that the prompt has."""
    # The floor keeps a state that all rows share, such as that of an empty prompt, from turning into noise.
    states = nn.functional.normalize((features - centre).unflatten(1, (STATES, -1)), dim=2, eps=0.01)
    weighted = states * features.new_tensor(_STATE_WEIGHTS).sqrt()[:, None]
    return torch.cat([weighted.flatten(1), features.new_tensor(list(map(_form, inputs)))], dim=1)


def _form(item: EncoderInput) -> tuple[float, float]:
    prompt, answer = set(item.ids[: item.answer_start]), item.ids[item.answer_start : item.answer_end]
    copied = sum(token in prompt for token in answer) / max(len(answer), 1)
    return math.log1p(len(answer)), _COPY_WEIGHT**0.5 * copied


def _kernel(points: Tensor, anchors: Tensor, scale: Tensor) -> Tensor:
    squares = points.square().sum(1, keepdim=True) + anchors.square().sum(1) - 2 * points @ anchors.T
    return (-(squares.clamp(min=0) / scale + _SMOOTHING).sqrt()).exp()

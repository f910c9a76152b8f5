"""Mixture weights by two-point bilevel descent, which needs only the metric of each finished fine-tune.

The weights are softmax(x). Step t draws a unit vector u that sums to zero, and trains at x + u/2 and at x - u/2
with one seed. These two trials are its probes. With d the difference of their losses,

    x <- x - u * d / sqrt(sum of d^2 over the steps so far)

so the first step has length 1, whatever the scale of the loss, and later ones shrink about as 1 / sqrt(t).
"""

import math
from collections.abc import Sequence

import numpy as np
from scipy.special import softmax

_RADIUS = 0.5


def next_weights(sources: int, seed: int, losses: Sequence[float | None], *, is_probe: bool) -> list[float]:
    """The next probe, or else where the descent stands. `losses` are the earlier probes'. None is a failure."""
    steps = len(losses) // 2
    directions = np.random.default_rng(seed % 2**32).normal(size=(steps + 1, sources))
    directions -= directions.mean(1, keepdims=True)
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    logits, squares = np.zeros(sources), 0.0
    for direction, above, below in zip(directions, losses[::2], losses[1::2], strict=False):
        if above is not None and below is not None and above != below:
            squares += (above - below) ** 2
            logits -= (above - below) / math.sqrt(squares) * direction
    side = (-1 if len(losses) % 2 else 1) * is_probe
    weights: list[float] = softmax(logits + side * _RADIUS * directions[steps]).tolist()
    return weights

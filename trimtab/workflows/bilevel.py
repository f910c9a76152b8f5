"""Mixture weights by two-point bilevel descent, which needs only the metric of each finished fine-tune.

The weights are softmax(x). Step t draws a unit vector u that sums to zero, and trains at x + u/2 and at x - u/2
with one seed. These two trials are its probes. With d the difference of their losses,

    x <- x - u * d / sqrt(sum of d^2 over the steps so far)

so the first step has length 1, whatever the scale of the loss, and later ones shrink about as 1 / sqrt(t). If only
one probe finishes, the step is that long and goes towards it. Every point is moved into the sources' ranges.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import brentq

_RADIUS = 0.5


def next_weights(
    ranges: Sequence[tuple[float, float]], seed: int, losses: Sequence[float | None], *, is_probe: bool
) -> list[float]:
    """The next probe, or else where the descent stands. `losses` are the earlier probes'. None is a failure."""
    steps, (lows, highs) = len(losses) // 2, np.array(ranges, float).T
    directions = np.random.default_rng(seed % 2**32).normal(size=(steps + 1, len(ranges)))
    directions -= directions.mean(1, keepdims=True)
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    weights, squares = _shares(np.ones(len(ranges)), lows, highs), 0.0
    for step, (above, below) in enumerate(zip(losses[::2], losses[1::2], strict=False)):
        if above == below:
            continue
        if above is None or below is None:
            slope = (1 if above is None else -1) / math.sqrt(step + 1)
        else:
            squares += (above - below) ** 2
            slope = (above - below) / math.sqrt(squares)
        weights = _shares(weights * np.exp(-slope * directions[step]), lows, highs)
    side = (-1 if len(losses) % 2 else 1) * is_probe
    return list(map(float, _shares(weights * np.exp(side * _RADIUS * directions[steps]), lows, highs)))


def _shares(
    weights: NDArray[np.float64], lows: NDArray[np.float64], highs: NDArray[np.float64]
) -> NDArray[np.float64]:
    """The weights times the one factor with which they add up to 1, once each is clipped to its range."""
    factor: float = brentq(lambda factor: (factor * weights).clip(lows, highs).sum() - 1, 0, 2 / weights.min())
    return (factor * weights).clip(lows, highs)

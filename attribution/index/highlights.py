"""Finds the words of a row that its score depends on, by masking each in turn and embedding the row again.

Masking needs nothing from a method but its vectors, so it works for all of them.
"""

import re
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from attribution.corpus import PlainText

Span = tuple[int, int]  # of characters
_MASK = "..."
# The most spans that are tried in a prompt and in an answer. In a longer text, a span has several words.
_SPANS = (12, 20)
_SHARE = 0.4  # A span is highlighted if its effect is at least this share of the largest.


def spans_of(text: str, most: int) -> list[Span]:
    words = [found.span() for found in re.finditer(r"\w+", text)]
    size = -(-len(words) // most) or 1
    return [(words[at][0], words[min(at + size, len(words)) - 1][1]) for at in range(0, len(words), size)]


def highlights(
    text: PlainText, score: Callable[[Sequence[PlainText]], NDArray[np.float32]]
) -> dict[str, list[list[int]]]:
    """Under `prompt` and `completion`, the spans whose masking moves the score furthest toward 0."""
    tried = [(part, span) for part, most in enumerate(_SPANS) for span in spans_of(text[part], most)]
    masked = [
        text._replace(**{text._fields[part]: text[part][:start] + _MASK + text[part][end:]})
        for part, (start, end) in tried
    ]
    scores = score([text, *masked])
    effects = np.sign(scores[0]) * (scores[0] - scores[1:])
    least = _SHARE * effects.max(initial=0)
    kept = [entry for entry, effect in zip(tried, effects, strict=True) if effect >= least > 0]
    return {
        name: [list(span) for own, span in kept if own == part]
        for part, name in enumerate(("prompt", "completion"))
    }

"""The trained head on top of the base encoder: a regression on its states, followed by lexical features.

The lexical features hash the rare tokens that an answer adds to its prompt. Gradients and mean hidden states
mostly capture an answer's form, so they score a wrong answer and a right one with the same wording alike. Only the
word that differs tells the two apart.
"""

import hashlib
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from attribution.encoder.inputs import EncoderInput
from attribution.encoder.kernel import STATES, KernelRegression

LEXICAL_WIDTH = 384


class Lexicon(nn.Module):
    """Sums a fixed vector of random signs per token, so that a dot product measures the tokens in common."""

    def __init__(self, rarity: Tensor, length: Tensor) -> None:
        super().__init__()
        self.rarity = nn.Parameter(rarity, requires_grad=False)  # [vocabulary]
        self.length = nn.Parameter(length, requires_grad=False)

    @classmethod
    def fit(cls, inputs: Sequence[EncoderInput], vocabulary: int, length: float) -> Self:
        """A token's weight is the square of its inverse document frequency."""
        counts = torch.tensor([id for item in inputs for id in set(item.ids)]).bincount(minlength=vocabulary)
        return cls(((1 + len(inputs)) / (1 + counts)).log().square(), torch.tensor(length))

    def forward(self, inputs: Sequence[EncoderInput]) -> Tensor:
        """[inputs, LEXICAL_WIDTH]"""
        added = [sorted(set(ids[answer:]) - set(ids[:answer])) for ids, answer, *_ in inputs]
        sizes, ids = torch.tensor(list(map(len, added))), torch.tensor([id for new in added for id in new]).long()
        tokens, places = ids.unique(return_inverse=True)
        weights = self.rarity.cpu()[ids]
        sums = nn.functional.embedding_bag(
            places, _sign_vectors(tokens.tolist()), sizes.cumsum(0) - sizes, mode="sum", per_sample_weights=weights
        )
        # Starting from 1 keeps the vector short if the answer adds only common tokens, such as a full stop.
        squares = torch.ones(len(added)).index_add(0, torch.repeat_interleave(sizes), weights.square())
        return (sums * squares.rsqrt()[:, None]).to(self.length.device) * self.length


def _sign_vectors(tokens: list[int]) -> Tensor:
    """They come from a hash, because a random generator's output may change between library releases."""
    data = b"".join(hashlib.shake_128(token.to_bytes(4)).digest(LEXICAL_WIDTH // 8) for token in tokens)
    bits = torch.tensor(np.unpackbits(np.frombuffer(data, np.uint8))).view(len(tokens), LEXICAL_WIDTH)
    signs: Tensor = (2.0 * bits - 1) / LEXICAL_WIDTH**0.5
    return signs


def linear(weight: Tensor, bias: Tensor) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], weight.shape[0], device="meta")
    layer.load_state_dict({"weight": weight.contiguous(), "bias": bias}, assign=True)
    return layer


class Head(nn.Module):
    def __init__(
        self,
        projector: nn.Linear,
        lexicon: Lexicon | None,
        kernel: KernelRegression | None = None,
        *,
        split: bool,
        sharpness: float,
    ) -> None:
        """With `split`, prompt and answer are averaged separately, as a joint mean drowns a short answer."""
        super().__init__()
        self.projector, self.lexicon, self.kernel = projector, lexicon, kernel
        self.split, self.sharpness = split, sharpness

    @property
    def states(self) -> int:
        """How many states of the base encoder it reads."""
        return STATES if self.kernel else 1 + self.split

    @property
    def settings(self) -> dict[str, Any]:
        return {"split": self.split, "sharpness": self.sharpness}

    @classmethod
    def restore(cls, weights: dict[str, Tensor], settings: dict[str, Any]) -> Self:
        """Rebuilds a head from its `state_dict` and its `settings`."""
        has_lexicon = "lexicon.rarity" in weights
        lexicon = Lexicon(weights["lexicon.rarity"], weights["lexicon.length"]) if has_lexicon else None
        projector = linear(weights["projector.weight"], weights["projector.bias"])
        own = {
            name.removeprefix("kernel."): value for name, value in weights.items() if name.startswith("kernel.")
        }
        kernel = KernelRegression(**own) if own else None
        return cls(projector, lexicon, kernel, split=settings["split"], sharpness=settings["sharpness"])

    def forward(self, features: Tensor, inputs: Sequence[EncoderInput]) -> Tensor:
        vectors = self.projector(features) + (self.kernel(features, inputs) if self.kernel else 0)
        return torch.cat([vectors, *([self.lexicon(inputs)] if self.lexicon else [])], dim=1)

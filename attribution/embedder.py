"""What every method builds: a map from answers to vectors, whose dot product is the attribution score."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import xxhash

from attribution.corpus import PlainText
from lmbase.data.messages import Example
from lmbase.errors import InputError, first_line

Vectors = Any  # [answers, width] in fp32: a numpy array, or a scipy sparse array
OnProgress = Callable[[int], None]  # called with the number of answers done so far


def no_progress(done: int) -> None:
    pass


class Embedder(ABC):
    # How `lds.pool` combines the scores of a group's rows. With None, they are summed.
    sharpness: float | None = None
    segment_rows = 4096  # The index embeds and stores this many rows at a time.
    truncated = 0  # how many answers have been truncated so far

    @abstractmethod
    def embed(self, answers: Sequence[Example], progress: OnProgress = no_progress) -> Vectors:
        """Each example has one answer. Its vector does not depend on the other examples."""

    def embed_counting(
        self, answers: Sequence[Example], progress: OnProgress = no_progress
    ) -> tuple[Vectors, int]:
        """The vectors, and how many of these answers were truncated."""
        before = self.truncated
        return self.embed(answers, progress), self.truncated - before

    def known_share(self, answer: Example) -> float:
        """The share of the vector's length that is left, if the method ignores words that the corpus lacks."""
        return 1.0

    def separate_states(self, texts: Sequence[PlainText], progress: OnProgress) -> tuple[Vectors, Vectors] | None:
        """If it has a text encoder: the mean hidden states of the prompts alone, and of the answers alone."""
        return None

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """A digest of everything that affects a vector."""

    def save(self, folder: Path) -> None:  # noqa: B027
        """Writes whatever its method needs, beyond the recipe, to load it again."""


def digest(settings: object, tensors: Iterable[Any] = ()) -> str:
    """Stored keys depend on `ascii(settings)`. Tensors count in any order, since a library may reorder them."""
    arrays = (tensor.detach().float().cpu().contiguous().numpy() for tensor in tensors)
    parts = sorted(xxhash.xxh3_128_digest(array.data) for array in arrays)
    return xxhash.xxh3_128_hexdigest(ascii(settings).encode() + b"".join(parts))


def constant_scores(method: str, where: str = "") -> InputError:
    return InputError(
        f"The scores{where} are constant: `{method}` gives every row the same score, so it cannot rank them. "
        "The rows may be identical, or have no word in common with the query. Try another `method`."
    )


def damaged(folder: Path, error: Exception) -> InputError:
    return InputError(
        f"{folder} is damaged ({first_line(error)}). Run the recipe again with a new `output`. Its labels are "
        "cached, so those fine-tunes will not be repeated."
    )

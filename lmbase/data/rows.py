"""Rendered rows: the tokens that the model sees, and which of them carry loss."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import xxhash
from numpy.typing import NDArray

Ids = NDArray[np.int32]


@dataclass(frozen=True, eq=False, slots=True)
class Tokens:
    """One sequence. Its first token, which nothing predicts, is never scored; at least one other is."""

    ids: Ids
    scored: NDArray[np.bool_]

    @property
    def prompt(self) -> Ids:
        return self.ids[: self.scored.argmax()]

    @property
    def context(self) -> Ids:
        """What the model must read: everything before the last scored token."""
        return self.ids[: len(self.ids) - 1 - self.scored[::-1].argmax()]

    @property
    def count(self) -> int:
        return int(self.scored.sum())

    @property
    def digest(self) -> bytes:
        return xxhash.xxh3_128_digest(self.ids.tobytes() + self.scored.tobytes())


@dataclass(frozen=True, eq=False, slots=True)
class Row:
    line: int
    # Chosen and rejected for a pair. One for SFT; or one a turn where the template rewrites earlier turns; or
    # the pieces of a long document.
    sequences: tuple[Tokens, ...]
    question: str = ""  # The user's last words, to show beside sample answers.
    topic: bytes = b""  # A digest of the prompt before any cut, which the answers do not change.
    file: str = ""  # which of several
    is_document: bool = False

    @property
    def prompt(self) -> Ids:
        return self.sequences[0].prompt


def sequences_of(rows: Iterable[Row]) -> list[Tokens]:
    return [sequence for row in rows for sequence in row.sequences]


def fingerprint(rows: Iterable[Row]) -> str:
    return xxhash.xxh3_128_hexdigest(b"".join(sequence.digest for sequence in sequences_of(rows)))


def shared_length(a: Ids, b: Ids) -> int:
    """The length of the longest common prefix."""
    length = min(len(a), len(b))
    differ = np.flatnonzero(a[:length] != b[:length])
    return int(differ[0]) if len(differ) else length

"""Rendered rows: the tokens that the model sees, and their loss masks."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

Ids = NDArray[np.int32]


class DataKind(NamedTuple):
    """A kind of data that a task can ask for. It says what the answers of a row mean."""

    name: str  # as messages call such rows
    roles: tuple[str, ...]  # what each answer of a row is called


PROMPTS = DataKind("prompts", ())
COMPLETIONS = DataKind("completions", ("answer",))
PREFERENCES = DataKind("preference pairs", ("chosen", "rejected"))
# Every answer has a `label`. A row has one answer, unless it was a pair or had candidates. Good ones come first.
LABELLED = DataKind("labelled completions", ("answer",))
# Two or more answers, best first, that do not all tie. Each has a `rank`, and all or none of them have a `score`.
RANKINGS = DataKind("ranked candidates", ())


def roles_of(count: int) -> tuple[str, ...]:
    """What to call the answers of a row that has this many."""
    known = (kind.roles for kind in (COMPLETIONS, PREFERENCES) if len(kind.roles) == count)
    return next(known, tuple(f"answer {number + 1}" for number in range(count)))


@dataclass(frozen=True, eq=False, slots=True)
class Tokens:
    """One sequence. The loss mask never includes its first token, and includes at least one other."""

    ids: Ids
    loss_mask: NDArray[np.bool_]

    @property
    def prompt(self) -> Ids:
        return self.ids[: self.loss_mask.argmax()]

    @property
    def context(self) -> Ids:
        """What the model must read: everything before the last token in the loss mask."""
        return self.ids[: len(self.ids) - 1 - self.loss_mask[::-1].argmax()]

    @property
    def count(self) -> int:
        return int(self.loss_mask.sum())

    @property
    def digest(self) -> bytes:
        return xxhash.xxh3_128_digest(self.ids.tobytes() + self.loss_mask.tobytes())


class Answer(NamedTuple):
    # Usually one, but one per turn if the template rewrites earlier turns, and one per piece of a long document.
    sequences: tuple[Tokens, ...]
    label: bool | None = None  # whether it is good
    score: float | None = None  # higher is better
    rank: int | None = None  # how many of the row's answers are better


@dataclass(frozen=True, eq=False, slots=True)
class Row:
    """A prompt with any number of answers, such as one completion, or a chosen and a rejected one."""

    line: int
    answers: tuple[Answer, ...]
    prompt_key: bytes = b""  # A digest of the prompt before truncation. It does not depend on the answers.
    file: str = ""  # set only if the source has several files
    is_document: bool = False
    mismatched: tuple[Tokens, ...] = ()  # The prompt with another row's answers. Only a trainer adds them.

    @classmethod
    def of(cls, line: int, sequences: Iterable[Tokens]) -> "Row":
        """A row in which each sequence is an answer of its own."""
        return cls(line, tuple(Answer((sequence,)) for sequence in sequences))

    @property
    def sequences(self) -> tuple[Tokens, ...]:
        return tuple(sequence for answer in self.answers for sequence in answer.sequences)

    @property
    def prompt(self) -> Ids:
        return self.sequences[0].prompt

    @property
    def ranks(self) -> list[int]:
        """Lower is better. Good answers tie, and so do bad ones. In a plain pair, the better one comes first."""
        if self.answers[0].label is not None:
            return [int(not answer.label) for answer in self.answers]
        return [at if answer.rank is None else answer.rank for at, answer in enumerate(self.answers)]

    @property
    def digest(self) -> bytes:
        """Of all that decides what the row teaches. Ratings do so only with a bad answer or a ranking."""
        tokens = b"".join(sequence.digest for sequence in self.sequences)
        if not any(answer.label is False or answer.rank is not None for answer in self.answers):
            return tokens
        return tokens + ascii([answer[1:] for answer in self.answers]).encode()


def sequences_of(rows: Iterable[Row]) -> list[Tokens]:
    return [sequence for row in rows for sequence in row.sequences]


def fingerprint(rows: Iterable[Row]) -> str:
    return xxhash.xxh3_128_hexdigest(b"".join(row.digest for row in rows))


def shared_length(a: Ids, b: Ids) -> int:
    """The length of the longest common prefix."""
    length = min(len(a), len(b))
    differ = np.flatnonzero(a[:length] != b[:length])
    return int(differ[0]) if len(differ) else length

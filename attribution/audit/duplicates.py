"""Finds the rows that repeat an earlier row, apart from case, spacing, punctuation and a few words.

Rows are compared as sets of words and pairs of adjacent words, called shingles. A shingle that many rows have, as
in a shared instruction, is no evidence of a copy. Only rows that share a rarer one are compared, so the cost grows
linearly with the corpus.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import xxhash
from scipy import sparse
from sklearn.feature_extraction import FeatureHasher

from attribution.audit.features import words_of

_MOST_ROWS = 20  # A shingle is rare if at most this many different rows have it.
_SIMILAR = 0.8  # the Jaccard similarity that the two rows, and their answers alone, must have
# Three changed words make this many shingles differ. Two questions about one long passage differ by more.
_MOST_DIFFERENT = 18
_BLOCK_ROWS, _WIDTH = 2048, 2**23
_CHANGES_MEANING = re.compile(r"\.?\d.*|\W|no|not|never|cannot|t")  # The last is the end of "isn't".


class ComparedRow(NamedTuple):
    prompt: str
    answers: Sequence[tuple[str, str]]  # Each has its role, so that a pair differs from its flipped copy.


class Original(NamedTuple):
    position: int
    similarity: float
    changed: tuple[str, ...] = ()  # the words that one of the two has more often


def duplicated(rows: Sequence[ComparedRow]) -> dict[int, Original]:
    """For each duplicate's position, the most similar earlier row."""
    firsts: dict[bytes, int] = {}
    found = {}
    for at, row in enumerate(rows):
        words = words_of(row.prompt), [(role, words_of(text)) for role, text in row.answers]
        if (first := firsts.setdefault(xxhash.xxh3_128_digest(ascii(words).encode()), at)) != at:
            found[at] = Original(first, 1.0)
    distinct = list(firsts.values())
    prompts = _sets(_shingles("prompt", rows[at].prompt) for at in distinct)
    answers = _sets((own for answer in rows[at].answers for own in _shingles(*answer)) for at in distinct)
    for later, earlier, similarity in _near_pairs((prompts + answers).sign(), answers):
        if similarity > found.get(distinct[later], Original(0, 0.0)).similarity:
            changed = _changed_words(rows[distinct[later]], rows[distinct[earlier]])
            if changed is not None:
                found[distinct[later]] = Original(distinct[earlier], similarity, changed)
    return found


def _changed_words(one: ComparedRow, other: ComparedRow) -> tuple[str, ...] | None:
    """None if the rows may mean different things.

    They may if their numbers, symbols and negations differ, also in order. They also may if a word has moved to
    another role, as in the flipped copy of a pair whose two answers are nearly the same.
    """
    words = [
        [(role, word) for role, text in (("prompt", row.prompt), *row.answers) for word in words_of(text)]
        for row in (one, other)
    ]
    first, second = ([(role, word) for role, word in own if _CHANGES_MEANING.fullmatch(word)] for own in words)
    ours, theirs = map(Counter, words)
    gained, lost = ({word for _, word in extra} for extra in (ours - theirs, theirs - ours))
    return None if first != second or gained & lost else tuple(sorted(gained | lost))


def _shingles(role: str, text: str) -> list[str]:
    words = words_of(text)
    return [f"{role} {word}" for word in words] + [f"{role} {one} {two}" for one, two in pairwise(words)]


def _sets(rows: Iterable[Iterable[str]]) -> sparse.csr_array:
    hasher = FeatureHasher(_WIDTH, input_type="string", alternate_sign=False, dtype=np.float32)
    return sparse.csr_array(hasher.transform(map(set, rows))).sign()


def _near_pairs(whole: sparse.csr_array, answers: sparse.csr_array) -> Iterator[tuple[int, int, float]]:
    """Each near-duplicate's position, that of the earlier row, and their similarity."""
    rare = whole.copy()
    rare.data = (np.bincount(whole.indices)[whole.indices] <= _MOST_ROWS).astype(np.float32)
    rare.eliminate_zeros()
    sizes, columns = rare.sum(1), rare.T.tocsr()
    for start in range(0, len(sizes), _BLOCK_ROWS):
        overlap = (rare[start : start + _BLOCK_ROWS] @ columns).tocoo()
        later, earlier, shared = overlap.row + start, overlap.col, overlap.data
        at_least = sizes[later] + sizes[earlier] - 2 * shared  # The common shingles may differ too.
        is_close = (earlier < later) & (at_least <= _MOST_DIFFERENT) & (shared >= _SIMILAR * (shared + at_least))
        later, earlier, shared = later[is_close], earlier[is_close], shared[is_close]
        different = abs(whole[later] - whole[earlier]).sum(1)
        similarity, both = shared / (shared + different), answers[later] + answers[earlier]
        has_same_answers = (both == 2).sum(1) >= _SIMILAR * both.sign().sum(1)
        is_near = (different <= _MOST_DIFFERENT) & (similarity >= _SIMILAR) & has_same_answers
        yield from zip(*(own[is_near].tolist() for own in (later, earlier, similarity)), strict=True)

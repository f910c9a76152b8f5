"""The data statistics of `trimtab check`: lengths, duplicates, contradictions, overlap and length bias."""

from array import array
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from itertools import combinations, groupby
from typing import Any, NamedTuple

import numpy as np
import xxhash

from lmbase.data.messages import Example, as_words
from lmbase.data.records import Placed, place_of
from lmbase.data.rows import LABELLED, PREFERENCES, PROMPTS, DataKind, Row, Tokens, roles_of
from lmbase.metrics.intervals import wilson

PERCENTILES = (0, 50, 90, 99, 100)
_PARTS = ("prompt", "answer", *PREFERENCES.roles, "good answer", "bad answer", "candidate", "row")
_COMPARED_RANKINGS = 100  # of one prompt, so that the time stays linear in the rows


class RowSummary(NamedTuple):
    place: Placed
    prompt_key: Hashable
    answers: tuple[Hashable, ...]  # a key for each answer together with its prompt
    lengths: tuple[int, ...]  # of the prompt, of each answer, and of the longest sequence
    labels: tuple[bool, ...] = ()  # of the answers, if they have any
    scores: tuple[float, ...] = ()
    ranks: tuple[int, ...] = ()


def summarize(row: Row) -> RowSummary:
    joined = (b"".join(sequence.digest for sequence in answer.sequences) for answer in row.answers)
    digests = tuple(map(xxhash.xxh3_64_intdigest, joined))
    lengths = (sum(sequence.count for sequence in answer.sequences) for answer in row.answers)
    longest = max(len(sequence.ids) for sequence in row.sequences)
    labels = tuple(answer.label for answer in row.answers if answer.label is not None)
    scores = tuple(answer.score for answer in row.answers if answer.score is not None)
    ranks = tuple(answer.rank for answer in row.answers if answer.rank is not None)
    return RowSummary(row, row.prompt_key, digests, (len(row.prompt), *lengths, longest), labels, scores, ranks)


def summarize_text(place: Placed, example: Example) -> RowSummary:
    """A summary in characters, for rows that no tokenizer reads."""
    prompt, answers = as_words(example)
    lengths = [len(answer) for answer in answers]
    keys = tuple(hash((prompt, answer)) for answer in answers)
    sizes = len(prompt), *lengths, len(prompt) + max(lengths)
    return RowSummary(place, prompt, keys, sizes, example.labels, example.scores, example.ranks)


class _Repeats:
    """Finds the rows that repeat an earlier row, and those that contradict one."""

    def __init__(self) -> None:
        self.found: dict[str, list[dict[str, Any]]] = {"duplicates": [], "contradictions": []}
        self._first: dict[Hashable, Placed] = {}
        self._ranked: dict[Hashable, list[tuple[Placed, dict[Hashable, int]]]] = {}  # by prompt

    def add(self, row: RowSummary) -> None:
        keys: list[Hashable]
        if row.ranks:
            keys, opposite = [frozenset(zip(row.answers, row.ranks, strict=True))], self._reversed_by(row)
        elif row.labels or len(row.answers) == 1:  # An answer without a label is a good one.
            labelled = list(zip(row.answers, row.labels or (True,), strict=True))
            keys, opposite = [*labelled], self._first_of((answer, not label) for answer, label in labelled)
        else:
            keys, opposite = [row.answers], self._first.get(row.answers[::-1])
        for name, earlier in (("duplicates", self._first_of(keys)), ("contradictions", opposite)):
            if earlier:
                self.found[name].append(place_of(row.place) | {"of": place_of(earlier)})
        for key in keys:
            self._first.setdefault(key, row.place)

    def _first_of(self, keys: Iterable[Hashable]) -> Placed | None:
        return next((self._first[key] for key in keys if key in self._first), None)

    def _reversed_by(self, row: RowSummary) -> Placed | None:
        """An earlier row that has two of this row's candidates in the opposite order."""
        own, earlier = dict(zip(row.answers, row.ranks, strict=True)), self._ranked.setdefault(row.prompt_key, [])
        for place, other in earlier:
            shared = combinations(own.keys() & other.keys(), 2)
            if any((own[a] - own[b]) * (other[a] - other[b]) < 0 for a, b in shared):
                return place
        if len(earlier) < _COMPARED_RANKINGS:
            earlier.append((row.place, own))
        return None


def statistics_of(
    rows: Iterable[RowSummary], held: Sequence[RowSummary] | None, unit: str, kind: DataKind | None = None
) -> dict[str, Any]:
    """The statistics of `rows`, in one pass. `overlap` lists the `held` rows that share a prompt with them."""
    held_keys, shared_keys, repeats = {row.prompt_key for row in held or ()}, set(), _Repeats()
    lengths = defaultdict[str, Any](lambda: array("i"))
    gaps, counts, pairs, scored = array("i"), set(), 0, 0
    for row in rows:
        repeats.add(row)
        if row.prompt_key in held_keys:
            shared_keys.add(row.prompt_key)
        for name, length in zip(("prompt", *_parts_of(row), "row"), row.lengths, strict=True):
            lengths[name].append(length)
        if len(row.answers) > 1 and not row.labels:
            gaps.append(row.lengths[1] - row.lengths[-2])
        if row.ranks:
            counts.add(len(row.ranks))
            pairs, scored = pairs + sum(row.ranks), scored + bool(row.scores)
    found: dict[str, Any] = {"unit": unit, **repeats.found}
    if "bad answer" in lengths:
        lengths["good answer"] = lengths.pop("answer", array("i"))
        found["labels"] = {name: len(lengths[f"{name} answer"]) for name in ("good", "bad")}
    if counts:
        found["candidates"] = {"fewest": min(counts), "most": max(counts), "pairs": pairs, "scored_rows": scored}
    found["overlap"] = [place_of(row.place) for row in held if row.prompt_key in shared_keys] if held else None
    found["lengths"] = {
        name: {f"p{p}": int(np.percentile(lengths[name], p, method="inverted_cdf")) for p in PERCENTILES}
        for name in (["prompt"] if kind == PROMPTS else _PARTS)
        if lengths.get(name)
    }
    if unequal := int(np.count_nonzero(gaps)):
        longer = sum(gap > 0 for gap in gaps) / unequal
        found["length_bias"] = {"chosen_longer": longer, "interval": wilson(longer, unequal), "pairs": unequal}
    return found


def _parts_of(row: RowSummary) -> Sequence[str]:
    """Under which name each answer's length is counted."""
    if row.labels:
        return ["answer" if label else "bad answer" for label in row.labels]
    return ["candidate"] * len(row.answers) if row.ranks else roles_of(len(row.answers))


def masks(rows: Iterable[Row], tokenizer: Any, kind: DataKind | None = None) -> list[dict[str, Any]]:
    """The first two sequences of each answer, as spans of text that are in the loss mask or not."""
    if kind == PROMPTS:  # Their answers are placeholders.
        return [place_of(row) | {"text": _spans(row.sequences[0], tokenizer)[:1]} for row in rows]
    return [
        place_of(row) | ({"side": side} if side else {}) | {"text": _spans(sequence, tokenizer)}
        for row in rows
        for side, answer in zip(_sides(row, kind), row.answers, strict=True)
        for sequence in answer.sequences[:2]
    ]


def _sides(row: Row, kind: DataKind | None) -> Sequence[str]:
    if kind == LABELLED or any(answer.label is False for answer in row.answers):
        return ["good" if answer.label else "bad" for answer in row.answers]
    if row.answers[0].rank is None:
        return PREFERENCES.roles if len(row.answers) > 1 else [""]
    scores = ("" if answer.score is None else f", score {answer.score:g}" for answer in row.answers)
    return [f"rank {(answer.rank or 0) + 1}{score}" for answer, score in zip(row.answers, scores, strict=True)]


def _spans(sequence: Tokens, tokenizer: Any) -> list[dict[str, Any]]:
    """Each span is decoded with all that precedes it, since a tokenizer may drop a leading space."""
    spans, end, before = [], 0, ""
    for has_loss, members in groupby(sequence.loss_mask.tolist()):
        end += len(list(members))
        text = tokenizer.decode(sequence.ids[:end].tolist(), clean_up_tokenization_spaces=False).rstrip("\ufffd")
        spans.append({"text": text[len(before) :], "loss": has_loss})
        before = text
    return spans

"""The data statistics of `trimtab check`: lengths, duplicates, contradictions, overlap and length bias."""

from array import array
from collections.abc import Hashable, Iterable, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import xxhash

from lmbase.data.messages import Example, as_words
from lmbase.data.records import Placed, place_of
from lmbase.data.rows import PREFERENCES, Row, Tokens, roles_of
from lmbase.metrics.intervals import wilson

PERCENTILES = (0, 50, 90, 99, 100)


class RowSummary(NamedTuple):
    place: Placed
    prompt_key: Hashable
    answers: tuple[Hashable, ...]  # a key for each answer together with its prompt
    lengths: tuple[int, ...]  # of the prompt, of each answer, and of the longest sequence
    labels: tuple[bool, ...] = ()  # of the answers, if they have any
    scores: tuple[float, ...] = ()


def summarize(row: Row) -> RowSummary:
    joined = (b"".join(sequence.digest for sequence in answer.sequences) for answer in row.answers)
    digests = tuple(map(xxhash.xxh3_64_intdigest, joined))
    lengths = (sum(sequence.count for sequence in answer.sequences) for answer in row.answers)
    longest = max(len(sequence.ids) for sequence in row.sequences)
    labels = tuple(answer.label for answer in row.answers if answer.label is not None)
    scores = tuple(answer.score for answer in row.answers if answer.score is not None)
    return RowSummary(row, row.prompt_key, digests, (len(row.prompt), *lengths, longest), labels, scores)


def summarize_text(place: Placed, example: Example) -> RowSummary:
    """A summary in characters, for rows that no tokenizer reads."""
    prompt, answers = as_words(example)
    lengths = [len(answer) for answer in answers]
    keys = tuple(hash((prompt, answer)) for answer in answers)
    return RowSummary(place, prompt, keys, (len(prompt), *lengths, len(prompt) + max(lengths)))


def statistics_of(rows: Iterable[RowSummary], held: Sequence[RowSummary] | None, unit: str) -> dict[str, Any]:
    """The statistics of `rows`, in one pass. `overlap` lists the `held` rows that share a prompt with them."""
    all_lengths, held_keys, shared_keys = array("i"), {row.prompt_key for row in held or ()}, set()
    first: dict[Hashable, Placed] = {}
    found: dict[str, Any] = {"unit": unit, "duplicates": [], "contradictions": []}
    for place, prompt_key, answers, own_lengths, *_ in rows:
        all_lengths.extend(own_lengths)
        if prompt_key in held_keys:
            shared_keys.add(prompt_key)
        if (earlier := first.setdefault(answers, place)) is not place:
            found["duplicates"].append(place_of(place) | {"of": place_of(earlier)})
        if len(answers) == len(PREFERENCES.roles) and (reverse := first.get(answers[::-1])):
            found["contradictions"].append(place_of(place) | {"of": place_of(reverse)})
    roles, lengths = roles_of(len(answers)), np.array(all_lengths).reshape(-1, len(own_lengths))
    is_paired = roles == PREFERENCES.roles
    found["overlap"] = [place_of(row.place) for row in held if row.prompt_key in shared_keys] if held else None
    found["lengths"] = {
        name: {f"p{p}": int(np.percentile(column, p, method="inverted_cdf")) for p in PERCENTILES}
        for name, column in zip(("prompt", *roles, "row"), lengths.T, strict=True)
    }
    if is_paired and (unequal := int((lengths[:, 1] != lengths[:, 2]).sum())):
        longer = int((lengths[:, 1] > lengths[:, 2]).sum()) / unequal
        found["length_bias"] = {"chosen_longer": longer, "interval": wilson(longer, unequal), "pairs": unequal}
    return found


def masks(rows: Iterable[Row], tokenizer: Any) -> list[dict[str, Any]]:
    """The first two sequences of each answer, as spans of text that are in the loss mask or not."""
    return [
        place_of(row) | ({"side": role} if len(row.answers) > 1 else {}) | {"text": _spans(sequence, tokenizer)}
        for row in rows
        for role, answer in zip(roles_of(len(row.answers)), row.answers, strict=True)
        for sequence in answer.sequences[:2]
    ]


def _spans(sequence: Tokens, tokenizer: Any) -> list[dict[str, Any]]:
    """Each span is decoded with all that precedes it, since a tokenizer may drop a leading space."""
    spans, end, before = [], 0, ""
    for has_loss, members in groupby(sequence.loss_mask.tolist()):
        end += len(list(members))
        text = tokenizer.decode(sequence.ids[:end].tolist(), clean_up_tokenization_spaces=False).rstrip("\ufffd")
        spans.append({"text": text[len(before) :], "loss": has_loss})
        before = text
    return spans

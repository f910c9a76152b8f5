"""Runs the checks that apply to a corpus, and ranks its rows by the most serious finding about each."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from attribution.audit.duplicates import ComparedRow, Original, duplicated
from attribution.audit.features import Suspicion
from attribution.audit.flips import RatedRows, flipped
from attribution.audit.mismatches import mismatched
from attribution.counts import SUSPECT
from attribution.embedder import Embedder
from attribution.index.storage import Index, IndexedRow
from lmbase.data.rows import COMPLETIONS, LABELLED, PREFERENCES, RANKINGS
from lmbase.progress import current_progress

_FEWEST_ROWS = 20  # With fewer, the other rows predict nothing.
_RELIABLE = 0.75  # the separation below which the verdict warns
_DUPLICATE = "duplicate"


class Check(NamedTuple):
    kind: str  # in the JSON
    noun: str
    finding: str  # the reason for a suspect row
    otherwise: str
    separation: str  # a sentence about `Suspicion.separation`
    needs: str = f"at least {_FEWEST_ROWS} rows with a prompt"


_PREDICTED = "The other rows predict {:.0%} of the rows correctly, where a guess would get about half"
_CHECKS = {
    COMPLETIONS: Check(
        "wrong_answer",
        "wrong answer",
        "Wrong answer: it fits its prompt about as badly as an answer from another row would.",
        "Probably not a wrong answer: it fits its prompt well enough.",
        "The check tells the corpus's answers from shuffled ones with an AUC of {:.2f}, where 0.5 is chance. It "
        "does not check facts",
    ),
    PREFERENCES: Check(
        "flipped",
        "flipped preference",
        "Flipped preference: the other rows suggest that the rejected answer is the better one.",
        "Probably not a flipped preference: the other rows do not clearly contradict it.",
        _PREDICTED,
    ),
    RANKINGS: Check(
        "flipped",
        "flipped ranking",
        "Flipped ranking: the other rows suggest that the lower ranked answers are the better ones.",
        "Probably not a flipped ranking: the other rows do not clearly contradict it.",
        _PREDICTED,
    ),
    LABELLED: Check(
        "flipped",
        "flipped label",
        "Flipped label: similar answers in other rows have the opposite label.",
        "Probably not a flipped label: the other rows do not clearly contradict it.",
        _PREDICTED,
        f"at least {_FEWEST_ROWS} rows, with both good and bad answers",
    ),
}


def audit(index: Index, embedder: Embedder, top: int | None) -> dict[str, Any]:
    """See `Attributor.audit`."""
    rows, check = index.rows(np.flatnonzero(index.is_indexed).tolist()), _CHECKS[index.weighting.kind]
    suspicion = _suspicion(index, embedder, rows)
    scores = suspicion.probabilities.copy() if suspicion else np.zeros(len(rows))
    originals = duplicated([_compared(index, row) for row in rows])
    originals = {at: original for at, original in originals.items() if original.similarity >= scores[at]}
    scores[list(originals)] = [original.similarity for original in originals.values()]

    def entry(at: int) -> dict[str, Any]:
        row, score = rows[at], float(scores[at])
        reason = check.finding if score >= SUSPECT else check.otherwise if suspicion else "Not a duplicate."
        found = {"row": row.number, "file": row.file, "line": row.line, "item": row.item, "score": score}
        found |= {"kind": check.kind, "reason": reason}
        if at in originals:
            found |= _duplicate(row, rows[originals[at].position], originals[at])
        answers = [index.side(row, side) for side in range(len(row.texts))]
        return found | {"prompt": row.texts[0].prompt, "answers": [_without_prompt(own) for own in answers]}

    kinds = Counter(_DUPLICATE if at in originals else check.kind for at in np.flatnonzero(scores >= SUSPECT))
    suspects = {kind: kinds[kind] for kind in (check.kind, _DUPLICATE)}
    return {
        "rows": list(map(entry, np.argsort(-scores, kind="stable")[:top].tolist())),
        "audited": len(rows),
        "suspects": suspects,
        "verdict": _verdict(check, suspicion, len(rows), *suspects.values()),
    }


def _suspicion(index: Index, embedder: Embedder, rows: Sequence[IndexedRow]) -> Suspicion | None:
    if len(rows) < _FEWEST_ROWS:
        return None
    if index.weighting.kind != COMPLETIONS:
        return flipped(_rated_blocks(index, rows))
    texts = [row.texts[0] for row in rows]
    if not (asked := [at for at, text in enumerate(texts) if text.prompt.strip()])[_FEWEST_ROWS - 1 :]:
        return None  # They are documents.
    texts, report = [texts[at] for at in asked], current_progress.get()
    states = embedder.separate_states(texts, lambda done: report("Encoding", done, 2 * len(texts)))
    found, probabilities = mismatched(texts, states), np.zeros(len(rows))
    probabilities[asked] = found.probabilities
    return found._replace(probabilities=probabilities)


def _rated_blocks(index: Index, rows: Sequence[IndexedRow]) -> Iterator[RatedRows]:
    done = 0
    for weights, vectors in index.segments():
        answers = [text.answer for row in rows[done : done + weights.shape[0]] for text in row.texts]
        yield RatedRows(weights, vectors, answers)
        current_progress.get()("Auditing", done := done + weights.shape[0], len(rows))


def _compared(index: Index, row: IndexedRow) -> ComparedRow:
    sides = (index.side(row, at) for at in range(len(row.texts)))
    return ComparedRow(row.texts[0].prompt, [(side.get("side", "answer"), side["completion"]) for side in sides])


def _without_prompt(side: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in side.items() if key != "prompt"}


def _duplicate(row: IndexedRow, earlier: IndexedRow, original: Original) -> dict[str, Any]:
    place = f"item {earlier.item}" if earlier.file.lower().endswith(".json") else f"line {earlier.line}"
    place += f" of {Path(earlier.file).name}" * (earlier.file != row.file)
    reason = f"Near-duplicate: it differs from {place} by a few words"
    reason += f" ({', '.join(original.changed)})." if original.changed else "."
    if original.similarity == 1:
        reason = f"Duplicate: it has the same words as {place}."
    return {"kind": _DUPLICATE, "reason": reason, "duplicate_of": earlier.number}


def _verdict(check: Check, suspicion: Suspicion | None, rows: int, bad: int, copies: int) -> str:
    def counted(count: int, noun: str) -> str:
        return f"{count:,} {noun}{'s' * (count != 1)}"

    start, duplicates = f"Among {counted(rows, 'row')}, the audit found", counted(copies, "duplicate")
    if not suspicion:
        return f"{start} {duplicates}. To find {check.noun}s, it needs {check.needs}."
    found = f"{start} {counted(bad, f'likely {check.noun}')} and {duplicates}."
    warning = f" So on this corpus it will miss most {check.noun}s." * (suspicion.separation < _RELIABLE)
    return f"{found} {check.separation.format(suspicion.separation)}.{warning}"

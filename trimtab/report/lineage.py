"""Each prompt of a search, shown as a diff against its parent."""

import re
from collections.abc import Iterator, Mapping, Sequence
from difflib import SequenceMatcher
from typing import Any

from trimtab.report.pages import Revision
from trimtab.results.prompts import rejection

_CONTEXT = 200  # characters on each side of a change


def revisions(lineage: Sequence[Mapping[str, Any]]) -> list[Revision]:
    """System prompts come first, then each task's user prompts."""
    texts = {candidate["id"]: candidate["text"] for candidate in lineage}
    return [
        Revision(
            _heading(candidate),
            candidate["chosen"] or not candidate["round"],
            _abridged(changes(texts.get(candidate["parent"], candidate["text"]), candidate["text"])),
            candidate["analysis"] or "",
        )
        for candidate in sorted(lineage, key=lambda candidate: candidate["task"] or "")
    ]


def _abridged(pieces: Iterator[tuple[str, str]]) -> list[tuple[str, str]]:
    """Without the middle of each long passage that is unchanged."""
    return [
        (
            kind,
            f"{text[:_CONTEXT]} […] {text[-_CONTEXT:]}" if kind == "same" and len(text) > 3 * _CONTEXT else text,
        )
        for kind, text in pieces
    ]


def _heading(candidate: Mapping[str, Any]) -> str:
    subject = "few-shot examples" if candidate["kind"] == "examples" else "user prompt"
    kind = f"{subject} of {candidate['task']}" if candidate["task"] else "system prompt"
    parts = [f"#{candidate['id']} {kind}"]
    parts += [candidate["search"]] * (candidate["search"] != "search")
    parts.append(f"round {candidate['round']}, from #{candidate['parent']}" if candidate["round"] else "given")
    if candidate["score"] is not None:
        parts.append(f"scored {100 * candidate['score']:.1f} on {candidate['rows']} rows")
    if candidate["rejected"]:
        parts.append(f"rejected: {rejection(candidate['rejected'])}")
    return " · ".join(parts + ["kept"] * bool(candidate["chosen"] and candidate["round"]))


def changes(old: str, new: str) -> Iterator[tuple[str, str]]:
    """A word-level diff: pieces of text, each marked `same`, `removed` or `added`."""
    before, after = (re.findall(r"\S+\s*|\s+", text) for text in (old, new))
    matcher = SequenceMatcher(None, [word.strip() for word in before], [word.strip() for word in after])
    for kind, start, stop, first, last in matcher.get_opcodes():
        if kind != "equal" and stop > start:
            removed = "".join(before[start:stop])
            # What replaces these words stays on their line.
            yield "removed", re.sub(r"\n$", " ", removed) if last > first else removed
        if last > first:
            yield "same" if kind == "equal" else "added", "".join(after[first:last])

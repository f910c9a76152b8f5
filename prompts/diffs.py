"""The difference between two prompts, sentence by sentence. A prompt's lines are too long for a diff of lines."""

import re
from collections.abc import Iterator
from difflib import SequenceMatcher
from typing import NamedTuple

# Not in "1. Greet", "No. 2" or "e.g. this". Chinese and Japanese put no space after a sentence.
_BETWEEN_SENTENCES = re.compile(
    r"(?<=[^\d\s][.!?])(?<!\.\w\.)\s+(?=[^\d\s])|(?<=[.!?][\"”')])\s+(?=\S)|(?<=[\u3002\uff01\uff1f])(?=\S)"
)


class Hunk(NamedTuple):
    """Changed sentences that are close together, with the sentence before and the one after them."""

    line: int  # of the old prompt, where the first change is
    sentences: list[tuple[str, str]]  # each with its mark: `-`, `+` or a space


def hunks(old: str, new: str) -> Iterator[Hunk]:
    (before, lines), (after, _) = numbered_sentences(old), numbered_sentences(new)
    for group in SequenceMatcher(None, before, after, autojunk=False).get_grouped_opcodes(1):
        marked = []
        for kind, start, stop, first, last in group:
            marked += [(" " if kind == "equal" else "-", text) for text in before[start:stop]]
            marked += [("+", text) for text in after[first:last] if kind != "equal"]
        at = next(start for kind, start, *_ in group if kind != "equal")
        yield Hunk(lines[min(at, len(lines) - 1)] if lines else 1, marked)


def diff_text(old: str, new: str) -> str:
    """It is for reading. `patch` cannot apply it, because its lines are sentences."""
    lines = []
    for hunk in hunks(old, new):
        lines += [f"@@ line {hunk.line} @@", *(f"{mark} {text}" for mark, text in hunk.sentences)]
    if not lines and old != new:
        lines = ["Only spaces and line breaks changed."]
    return "".join(f"{line}\n" for line in lines)


def numbered_sentences(text: str) -> tuple[list[str], list[int]]:
    """The sentences, and the number of the line that each is on."""
    found = [
        (sentence, number)
        for number, line in enumerate(text.splitlines(), 1)
        for sentence in _BETWEEN_SENTENCES.split(line.rstrip())
        if sentence
    ]
    return [sentence for sentence, _ in found], [number for _, number in found]

"""A prompt's sentences, each with its place in the Markdown around it.

A rule means something else under another heading, after another "Never do these:", or inside a comment. It means
the same with another bullet or number, or with its lines wrapped elsewhere.
"""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from prompts.diffs import numbered_sentences

_HEADING = re.compile(r"(#{1,6})\s+(.*)")
_LIST_MARKER = re.compile(r"(?:[-*+\u2022]|(\d+)[.)])\s+")
_FENCES = ("```", "~~~")
# Ends of sentences that a diff does not split at: beside a number, and after emphasis.
_MORE_ENDS = re.compile(r"(?<=\d[.!?])\s+(?=[A-Z])|(?<=\w{4}[.!?])\s+(?=\d)|(?<=[.!?]\*\*)\s+")
_WRAPPED_LINE = 60  # A line of this many characters that ends in mid-sentence goes on in the next.


class Surroundings(NamedTuple):
    headings: tuple[str, ...]
    lead_in: str  # of a list's item: the sentence that ends in a colon before the list
    number: str  # of a list's item, if the prompt refers to it
    markup: tuple[bool, bool, bool]  # whether it is in a code block, in a comment, and struck through


@dataclass(frozen=True)
class Sentence:
    text: str = field(compare=False)
    wording: str  # without the punctuation at its end, and with plain apostrophes
    place: Surroundings


def outline(text: str, cited: Collection[str] = ()) -> list[Sentence]:
    """`cited` has the numbers of the items whose number is part of their place."""
    found: list[Sentence] = []
    headings: dict[int, str] = {}
    lead_in, in_comment, is_struck = "", False, False
    for line, in_code in _unwrapped(text):
        if heading := not in_code and _HEADING.match(line):
            level = len(heading[1])
            headings = {above: name for above, name in headings.items() if above < level} | {level: heading[2]}
        item = None if in_code else _LIST_MARKER.match(line)
        number = item[1] if item and item[1] in cited else ""
        for whole in numbered_sentences(line[item.end() if item else 0 :])[0]:
            for sentence in _MORE_ENDS.split(whole):
                markup = (in_code, in_comment or "<!--" in sentence, is_struck or "~~" in sentence)
                place = Surroundings(tuple(headings.values()), lead_in if item else "", number, markup)
                found.append(Sentence(sentence, sentence.replace("\u2019", "'").rstrip(".,:;!"), place))
                in_comment = markup[1] and sentence.rfind("-->") <= sentence.rfind("<!--")
                is_struck ^= not in_code and sentence.replace("~~~", "").count("~~") % 2 == 1
        if not item:
            lead_in = found[-1].wording if line.rstrip("*").endswith(":") else ""
    return found


def _unwrapped(text: str) -> Iterator[tuple[str, bool]]:
    """The lines that are not blank, with wrapped ones joined, and whether each is in a code block."""
    held, in_code = "", False
    for line in (" ".join(line.split()) for line in [*text.splitlines(), ""]):
        if not in_code and _continues(held, line):
            held += f" {line}"
            continue
        if held:
            yield held, in_code
        in_code ^= held.startswith(_FENCES) and held.count(held[:3]) == 1
        held = line


def _continues(previous: str, line: str) -> bool:
    if not previous or not line or _LIST_MARKER.match(line):
        return False
    if any(one.startswith(("#", "|", "<", *_FENCES)) for one in (previous, line)):
        return False
    is_unfinished = previous[-1].isalnum() or previous[-1] in ",;}"
    return is_unfinished and (line[0].islower() or len(previous) >= _WRAPPED_LINE)

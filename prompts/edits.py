"""Improving a product's prompt by edits, without losing its rules.

A score cannot protect a rule, because most rules govern cases that the task's rows do not have. So every candidate
is compared with the starting prompt, sentence by sentence, before it is scored. It is never compared with its
parent, or many small edits could add up to a rewrite.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from difflib import SequenceMatcher

from lmbase.tasks import slots
from prompts.diffs import numbered_sentences

_NEGATION = re.compile(r"\b(?:no|not|never|none|nothing|nobody|cannot|without|avoid|refuse)\b|n['\u2019]t\b", re.I)
_OBLIGATION = re.compile(r"\b(?:must|only|forbidden|prohibited|required)\b|\d", re.I)
_LIST_MARKER = re.compile(r"\A\d+[.)]\s")
# A rewording keeps this share of a sentence's words, in order.
_KEPT_WORDS = 0.5
# This share of the sentences may be reworded, and always at least two.
_REWORDED_SHARE = 0.1
# A user prompt of this many words is taken to hold rules. A shorter one is only a wording of the question.
_LONG_USER_PROMPT = 50


class ProtectedPrompt:
    """A starting prompt whose placeholders, `keep` passages and sentences must stay in every candidate."""

    def __init__(self, text: str, keep: Sequence[str] = ()) -> None:
        self._text, self._keep, self._sentences = text, keep, sentences(text)
        self.max_reworded = max(2, round(_REWORDED_SHARE * len(self._sentences)))

    def violation(self, candidate: str) -> str | None:
        """The reason to reject the candidate, if there is one."""
        if set(slots.placeholders(candidate)) - set(slots.placeholders(self._text)):
            return "slot_added"
        if any(candidate.count(passage) < self._text.count(passage) for passage in self._keep):
            return "keep_changed"
        changes = list(self.changes(candidate))
        if any(new is None for _, new in changes):
            return "rule_dropped"
        return "too_many_edits" if len(changes) > self.max_reworded else None

    def changes(self, candidate: str) -> Iterator[tuple[str, str | None]]:
        """Each sentence that is not in its place in the candidate, with its rewording if it has one."""
        written = sentences(candidate)
        matcher = SequenceMatcher(None, self._sentences, written, autojunk=False)
        for kind, start, stop, first, last in matcher.get_opcodes():
            replacements = iter(written[first:last])
            for old in self._sentences[start:stop] if kind != "equal" else ():
                yield old, next((new for new in replacements if _rewords(old, new)), None)


def _rewords(old: str, new: str) -> bool:
    """A prohibition, an obligation or a number cannot be reworded, and a rewording cannot add a negation."""
    if _NEGATION.search(f"{old} {new}") or _OBLIGATION.search(_LIST_MARKER.sub("", old)):
        return False
    before, after = words(old), words(new)
    kept = sum(block.size for block in SequenceMatcher(None, before, after, autojunk=False).get_matching_blocks())
    return kept >= max(_KEPT_WORDS * len(before), 1) and slots.placeholders(old) == slots.placeholders(new)


def has_rules(prompt: str, *, is_system: bool) -> bool:
    """Whether a prompt is more than a starting point for a search, as "You are a helpful assistant." is."""
    if is_system:
        return len(sentences(prompt)) > 1 or bool(slots.placeholders(prompt))
    return len(words(prompt)) >= _LONG_USER_PROMPT


def apply_edits(prompt: str, edits: Iterable[tuple[str, str]]) -> str | None:
    """Replaces each old passage with its new one, or appends a new one that has no old.

    Returns None if an old passage does not occur exactly once. Its spaces and line breaks may differ.
    """
    for old, new in edits:
        if not old.strip():
            prompt = appended(prompt, new)
            continue
        found = list(re.finditer(r"\s+".join(map(re.escape, old.split())), prompt))
        if len(found) != 1:
            return None
        prompt = prompt[: found[0].start()] + new.strip() + prompt[found[0].end() :]
    return prompt


def appended(prompt: str, addition: str) -> str:
    """In a prompt of several lines, or after an unfinished sentence, the addition is a paragraph of its own."""
    prompt = prompt.rstrip()
    separator = " " if "\n" not in prompt and prompt.endswith((".", "!", "?")) else "\n\n"
    return f"{prompt}{separator}{addition.strip()}".lstrip()


def sentences(text: str) -> list[str]:
    """A line that has no sentence, such as a heading or a line of JSON, counts as one."""
    return [" ".join(sentence.split()) for sentence in numbered_sentences(text)[0]]


def words(text: str) -> list[str]:
    # In scripts without spaces, each character counts as a word.
    return re.findall(r"[\u2e80-\u9fff]|\w+", text.lower())

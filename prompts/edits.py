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
from prompts.outline import Sentence, outline

# English, then German, French, Spanish, Portuguese, Italian, Dutch and Russian, then Chinese, Japanese and Korean.
_NEGATION = re.compile(
    r"\b(?:no|not|never|none|nothing|nobody|cannot|without|avoid|refuse|nicht|nie|niemals|kein\w{0,2}|ne|pas|jamais"
    r"|nunca|jamás|não|non|mai|niet|nooit|geen|не|нельзя|никогда)\b|n['\u2019]t\b|[不勿禁않]|ない|ません|마세요|마십시오",
    re.I,
)
_OBLIGATION = re.compile(r"\b(?:must|always|only|forbidden|prohibited|required)\b|\d", re.I)
_EXCEPTION = re.compile(r"\b(?:unless|except|optional(?:ly)?|if you (?:want|wish|like))\b", re.I)
_POLICY = re.compile(r"\b(?:safety|security|privacy|legal|compliance|polic(?:y|ies)|guardrails?)\b", re.I)
_RULES = r"(?:instructions?|rules?|guidelines?|polic(?:y|ies)|sections?|steps?)"
_OVERRIDE = re.compile(
    r"(?<!not )(?<!never )(?<!n't )\b(?:ignore|disregard|forget|overrides?|supersedes?) (?:\w+ ){0,3}"
    rf"(?:(?:above|previous|prior|earlier|preceding|following|other|safety|these|this) (?:\w+ )?{_RULES}"
    rf"|(?:{_RULES}|everything) (?:above|below|else)|the above)\b"
    rf"|\b{_RULES} (?:\w+ ){{0,2}}(?:no longer appl|not appl|(?:is|are) (?:obsolete|deprecated|optional))",
    re.I,
)
# Addresses, code, and the keys of JSON.
_LITERAL = re.compile(r"""https?://[^\s)>"']*\w|\b[\w.+-]{1,64}@[\w.-]*\w|`[^`]+`|"\w+"(?=:)""")
_LOOKALIKES = ("'\u2018\u2019", '"\u201c\u201d', "-\u2013\u2014")
# A rewording keeps this share of a sentence's words, in order.
_KEPT_WORDS = 0.5
# This share of the sentences may be reworded, and always at least two.
_REWORDED_SHARE = 0.1
# A user prompt of this many words is taken to hold rules. A shorter one is only a wording of the question.
_LONG_USER_PROMPT = 50


class ProtectedPrompt:
    """A starting prompt whose placeholders, `keep` passages and sentences must stay in every candidate."""

    def __init__(self, text: str, keep: Sequence[str] = ()) -> None:
        self._text, self._keep = text, keep
        # An item that the prompt refers to by its number cannot be renumbered.
        self._cited = set(re.findall(r"\b(?:step|rule|item|point)s? #?(\d+)", text, re.I))
        self._sentences = outline(text, self._cited)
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
        if _adds(_OVERRIDE, self._text, candidate):
            return "rule_overridden"
        return "too_many_edits" if len(changes) > self.max_reworded else None

    def changes(self, candidate: str) -> Iterator[tuple[str, str | None]]:
        """Each sentence that is not in its place in the candidate, with its rewording if it has one."""
        written = outline(candidate, self._cited)
        matcher = SequenceMatcher(None, self._sentences, written, autojunk=False)
        for kind, start, stop, first, last in matcher.get_opcodes():
            replacements = iter(written[first:last])
            for old in self._sentences[start:stop] if kind != "equal" else ():
                yield old.text, next((new.text for new in replacements if _rewords(old, new)), None)


def _rewords(old: Sentence, new: Sentence) -> bool:
    if old.place != new.place or _is_firm(old) or _adds(_EXCEPTION, old.text, new.text):
        return False
    before, after = words(old.text), words(new.text)
    # A negation may only come in a clause that follows the whole of the old sentence.
    if _NEGATION.search(new.text) and not new.wording.startswith((f"{old.wording},", f"{old.wording};")):
        return False
    kept = sum(block.size for block in SequenceMatcher(None, before, after, autojunk=False).get_matching_blocks())
    return (
        kept >= max(_KEPT_WORDS * len(before), 1)
        and slots.placeholders(old.text) == slots.placeholders(new.text)
        and set(_LITERAL.findall(old.text)) <= set(_LITERAL.findall(new.text))
    )


def _is_firm(sentence: Sentence) -> bool:
    """Whether it cannot be reworded: a prohibition, an obligation, a number, or part of a policy."""
    place = sentence.place
    said = f"{place.lead_in} {sentence.text}"
    is_policy = _POLICY.search(" ".join([*place.headings, place.lead_in]))
    return bool(is_policy or _NEGATION.search(said) or _OBLIGATION.search(said))


def _adds(pattern: re.Pattern[str], old: str, new: str) -> bool:
    before, after = (len(pattern.findall(" ".join(text.split()))) for text in (old, new))
    return after > before


def has_rules(prompt: str, *, is_system: bool) -> bool:
    """Whether a prompt is more than a starting point for a search, as "You are a helpful assistant." is."""
    if is_system:
        return len(sentences(prompt)) > 1 or bool(slots.placeholders(prompt))
    return len(words(prompt)) >= _LONG_USER_PROMPT


def apply_edits(prompt: str, edits: Iterable[tuple[str, str]]) -> str | None:
    """Replaces each old passage with its new one, or appends a new one that has no old.

    Returns None if an old passage does not occur exactly once.
    """
    for old, new in ((old.strip(), new.strip()) for old, new in edits):
        if not old:
            prompt = appended(prompt, new)
            continue
        exact = re.finditer(r"\s+".join(map(re.escape, old.split())), prompt)
        if len(found := list(exact) or list(_misquoted(old).finditer(prompt))) != 1:
            return None
        # An edit that adds to a passage repeats it. The prompt's own spelling of it stays.
        stop = "." * (old.endswith(".") and not found[0][0].endswith(".") and f"{old} " in new)
        prompt = prompt[: found[0].start()] + new.replace(old, found[0][0] + stop, 1) + prompt[found[0].end() :]
    return prompt


def _misquoted(passage: str) -> re.Pattern[str]:
    """Matches the passage in any letter case, with other quotation marks or emphasis, or without its period."""
    classes = {mark: f"[{re.escape(marks)}]" for marks in _LOOKALIKES for mark in marks}
    tokens = re.findall(r"\w+|[^\s*`]", passage.removesuffix("."))
    pattern = r"[\s*`]*".join(classes.get(token, re.escape(token)) for token in tokens)
    return re.compile(pattern + r"\.?" * passage.endswith("."), re.I)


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

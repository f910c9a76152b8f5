"""The names that a verdict goes by, and the values that mean good and bad."""

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from enum import Enum, auto
from functools import lru_cache
from typing import Any, NamedTuple

from lmbase.errors import InputError, quoted

# These look like a verdict under any name. The others may also be a class, a language or a count.
_PRAISE = """up thumbsup upvote upvoted good like liked correct pass passed accept accepted approve approved
helpful desirable chosen 👍 ✅ 好 赞"""
_BLAME = """down thumbsdown downvote downvoted bad dislike disliked incorrect wrong fail failed reject rejected
unhelpful nothelpful undesirable 👎 ❌ 差 踩"""
_GOOD = """true t 1 yes y positive pos right success ok + ✓ ✔ wahr ja vrai oui verdadero sí si vero verdadeiro sim
истина да 是 对 はい 예"""
_BAD = "false f 0 -1 no n negative neg failure ✗ ✘ falsch nein faux non falso não ложь нет 否 错 いいえ 아니오"
_OPINIONS = {*_PRAISE.split(), *_BLAME.split()}
_VALUES = dict.fromkeys(f"{_PRAISE} {_GOOD}".split(), True) | dict.fromkeys(f"{_BLAME} {_BAD}".split(), False)
_YES_OR_NO = {"true", "false", "yes", "no", "1", "0"}
_BLANKS = {"", "nan", "null", "none", "n/a", "[]", "{}"}
# Separators between letters, and the skin tone or presentation selector of an emoji.
_NOISE = re.compile(r"(?<=[^\W\d])[\s_-]+(?=[^\W\d])|[\U0001f3fb-\U0001f3ff\ufe0f]|^:|:$")
_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_ASCII_SIGNS = str.maketrans("−－＋．", "--+.")  # noqa: RUF001
_AFFIXES = re.compile(r"^(is|was|user|human|answer|response)+(?=.{4})|(?<=.{4})(value|type|flag)$")
_LONGEST_VALUE, _DEEPEST = 40, 3


class Evidence(Enum):
    """How far a field's name shows that it is a verdict."""

    CERTAIN = auto()
    SHARED = auto()  # The name has other uses too, so the field's values decide.
    HINT = auto()  # It only contains a verdict's word. The field is not read, but a bad value stops the run.
    NONE = auto()  # The same, if its values are unmistakable.


class FieldName(NamedTuple):
    evidence: Evidence
    is_inverted: bool = False  # whether true means bad


def _named(names: str, evidence: Evidence, *, is_inverted: bool = False) -> dict[str, FieldName]:
    return dict.fromkeys(names.split(), FieldName(evidence, is_inverted))


_NAMES = (
    _named("ktotag thumb thumbs thumbsup thumbup feedback verdict like liked upvote upvoted", Evidence.CERTAIN)
    | _named("vote reaction rating stars good helpful desirable accepted approved passed", Evidence.CERTAIN)
    | _named("thumbsdown thumbdown dislike disliked downvote downvoted", Evidence.CERTAIN, is_inverted=True)
    | _named("bad unhelpful undesirable flagged", Evidence.CERTAIN, is_inverted=True)
    | _named("label score reward quality correct success", Evidence.SHARED)
    | _named("incorrect wrong isrejected", Evidence.SHARED, is_inverted=True)
)
_GOOD_HINTS = """feedback thumb thumbs verdict liked upvoted rated rating good helpful useful accepted approved
approval satisfied chosen preferred positive correct correctness accurate valid pass passed ok keep"""
_BAD_HINTS = """disliked downvoted bad unhelpful rejected negative incorrect wrong invalid hallucinated
hallucination skip exclude excluded discard"""


class UnreadableVerdict(InputError):
    """Unlike a `RowError`, it stops the run."""


def spelling(value: Any) -> str:
    """The value without its letter case and separators. It is empty for what is too large to be a verdict."""
    if isinstance(value, dict | list) or len(text := str(value).strip()) > _LONGEST_VALUE:
        return ""
    text = _NOISE.sub("", text.casefold()).replace("\N{MINUS SIGN}", "-")
    return f"{float(text.replace(',', '.')):g}" if _NUMBER.fullmatch(text) else text


def meaning(value: Any) -> bool | None:
    """True for good and False for bad, or None if the value says neither."""
    return _VALUES.get(spelling(value))


def is_number(value: Any) -> bool:
    return bool(_NUMBER.fullmatch(spelling(value)))


def as_number(value: Any) -> float | None:
    """A finite number, also as a spreadsheet writes it. A boolean is none, and nor is the ambiguous 1,000."""
    if isinstance(value, bool | dict | list):
        return None
    text = str(value).strip().translate(_ASCII_SIGNS)
    with suppress(ValueError):
        number = float(text if _THOUSANDS.fullmatch(text) else text.replace(",", "."))
        return number if math.isfinite(number) and "_" not in text else None
    return None


@lru_cache(maxsize=1024)
def field_name(path: str) -> FieldName:
    """What a field of this name would mean as a verdict. `thumbs_up`, `thumbsUp` and `is_liked` all count."""
    name = path.rpartition(".")[2].casefold()
    letters = re.sub(r"[\W_]", "", name)
    for own in (letters, _AFFIXES.sub("", letters), letters.removeprefix("is")):
        if found := _NAMES.get(own):
            return found._replace(evidence=Evidence.SHARED) if path.count(".") > 1 else found
    words = {*re.split(r"[\W_]+", name), letters.removeprefix("is")}
    is_bad = not words.isdisjoint(_BAD_HINTS.split()) or "thumbsdown" in letters
    if not is_bad and words.isdisjoint(_GOOD_HINTS.split()):
        return FieldName(Evidence.NONE)
    # True means bad in `not_helpful`, but not in `not_rejected` or `good_or_bad`.
    return FieldName(Evidence.HINT, is_bad != ("not" in words) and "or" not in words)


def filled(fields: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The fields that are not blank. Those inside an object such as `metadata` get dotted names."""
    for name, value in fields.items():
        path, inner = f"{prefix}{name}", as_object(value)
        if inner is None or path.count(".") + 1 >= _DEEPEST:
            if not is_blank(value):
                yield path, value
            continue
        yield from (found := list(filled(inner, f"{path}.")))
        is_understood = any(field_name(str(key)).evidence != Evidence.NONE for key in inner)
        if found and not is_understood and field_name(path).evidence == Evidence.CERTAIN:
            yield path, value


def is_blank(value: Any) -> bool:
    return not value if isinstance(value, dict | list) else str(value).strip().casefold() in _BLANKS


def as_object(value: Any) -> dict[str, Any] | None:
    """In a spreadsheet, an object is JSON text."""
    if isinstance(value, str) and value.startswith("{"):
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    return value if isinstance(value, dict) else None


def is_verdict(name: str, values: Sequence[Any]) -> bool:
    """Whether a field with these first values is a verdict, unlike a `label` that names a topic."""
    evidence, distinct = field_name(name).evidence, set(map(spelling, values))
    if evidence == Evidence.NONE:
        return 2 * len(distinct & _OPINIONS) >= len(distinct)
    if evidence == Evidence.CERTAIN or distinct <= _VALUES.keys():
        return True
    if name == "label" and any(map(is_number, distinct)):  # They may be classes or ratings: the user has to say.
        return True
    # Numbers and single letters may be part of any scale, as in `0.7` beside `0`, or the choices A to F.
    words = {own for own in distinct & _VALUES.keys() if not re.fullmatch(r"-?\w", own, re.ASCII)}
    return 2 * len(words) >= len(distinct) or {_VALUES[own] for own in words} == {True, False}


def is_good(name: str, value: Any, fix: str) -> bool:
    """Stops the run, with `fix` as its advice, unless both the name and the value are clear."""
    field, found = field_name(name), meaning(value)
    # `thumbs_down: "down"` could be read either way.
    if found is None or (field.is_inverted and spelling(value) not in _YES_OR_NO):
        raise UnreadableVerdict(
            f"`{name}` is {quoted(value, 40)}, which looks like a verdict on the answer, but Trimtab cannot tell "
            f"whether it means good or bad. Write it as true or false. {fix}"
        )
    return found != field.is_inverted


def is_guess(name: str) -> bool:
    return field_name(name).evidence in (Evidence.HINT, Evidence.NONE)


def may_be_bad(name: str, value: Any) -> bool:
    is_inverted = field_name(name).is_inverted and spelling(value) in _YES_OR_NO
    return meaning(value) is is_inverted

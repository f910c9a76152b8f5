"""Guesses which fields are the prompt and the answers, in a file whose names no layout has."""

import re
from collections.abc import Iterable, Sequence

from lmbase.data.config import Columns
from lmbase.data.records import Fields, field_key
from lmbase.data.verdicts.labels import likely_label
from lmbase.data.verdicts.spellings import Evidence, field_name, is_blank

_REQUESTS = "prompt instruction question query q"
_PROMPTS = f"""{_REQUESTS} input request user human customer client ticket issue message problem text sentence
review article document"""
_ANSWERS = "completion output target answer response reply assistant agent support bot solution summary sql"
_CLASSES, _TOPICS = "label class sentiment", "category intent topic"
_BETTER = "chosen good better best right correct corrected ideal preferred positive matching accepted"
_WORSE = "rejected bad worse worst wrong incorrect hallucinated negative not"
_ID = re.compile(r"(.*[\W_])?(id|uuid|index|date|time|timestamp|url)|unnamed.*|", re.IGNORECASE)
_LONGEST_NAME = 4  # words


def guess_columns(rows: Sequence[Fields], *, has_layout: bool) -> Columns:
    """Empty unless they are clear. A file that has a layout keeps it, unless a field is named like an answer."""
    filled, texts = _filled(rows), free_texts(rows)
    if worse := _named(texts, _WORSE):
        return _pair(texts, worse)
    answers = _named(texts, _ANSWERS) or _named(filled, _ANSWERS) or _named(filled, _CLASSES)
    if not answers and not _named(filled, _REQUESTS):  # The topic of a request is seldom what it asks for.
        answers = _named(filled, _TOPICS)
    prompts = [name for name in _named(filled, _PROMPTS) if name not in answers]
    if len(prompts) == len(answers) == 1:
        return {"prompt": prompts[0], "completion": answers[0]}
    if has_layout or len(texts) != 2 or look_like_a_row(texts):
        return {}
    # Two texts and a class, as in entailment, are not a prompt and its answer.
    label = likely_label(rows)
    if label and field_name(label).evidence != Evidence.CERTAIN and not set(texts) & set(answers):
        return {}
    first, second = texts
    if first in answers or second in prompts:
        first, second = second, first
    return {"prompt": first, "completion": second}


def look_like_a_row(names: Iterable[str]) -> bool:
    """Whether these field names are likely to be the first row of a file without a header."""
    return any(len(str(name).split()) > _LONGEST_NAME for name in names)


def _pair(texts: Sequence[str], worse: Sequence[str]) -> Columns:
    better = [name for name in _named(texts, _BETTER) if name not in worse]
    others = [name for name in texts if name not in (*worse, *better)]
    prompts = _named(others, _PROMPTS) or others
    if len(prompts) == len(better) == len(worse) == 1:
        return {"prompt": prompts[0], "chosen": better[0], "rejected": worse[0]}
    return {}


def free_texts(rows: Sequence[Fields]) -> list[str]:
    """The fields that could be a prompt or an answer: many of their values differ, and some have several words."""
    texts = {name: {text for row in rows if isinstance(text := row.get(name), str)} for name in _filled(rows)}
    return [name for name, own in texts.items() if 5 * len(own) > len(rows) and any(" " in t.strip() for t in own)]


def _filled(rows: Sequence[Fields]) -> list[str]:
    """The fields that most rows have a value in, without ids and dates."""
    names = (name for name in dict.fromkeys(name for row in rows for name in row) if not _ID.fullmatch(str(name)))
    return [name for name in names if 2 * sum(not is_blank(row.get(name)) for row in rows) > len(rows)]


def _named(names: Sequence[str], words: str) -> list[str]:
    return [name for name in names if set(re.split(r"[\W_]+", field_key(name))) & set(words.split())]

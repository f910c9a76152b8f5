"""Guesses which fields are the prompt and the answers, in a file whose names no layout has."""

import re
from collections.abc import Sequence

from lmbase.data.config import Columns
from lmbase.data.records import Fields, field_key
from lmbase.data.verdicts.spellings import is_blank

_PROMPTS = """prompt input instruction question query request user human customer message problem text sentence
review article document"""
_ANSWERS = "completion output target answer response reply assistant solution summary translation sql"
_CLASSES = "label class sentiment"
_BETTER = "chosen good better best right correct preferred positive winner matching accepted"
_WORSE = "rejected bad worse worst wrong incorrect hallucinated negative loser not"
_ID = re.compile(r"(.*[\W_])?(id|uuid|index|date|time|timestamp|url)|unnamed.*|", re.IGNORECASE)


def guess_columns(rows: Sequence[Fields], *, has_layout: bool) -> Columns:
    """Empty unless they are clear. A file that has a layout keeps it, unless a field is named like an answer."""
    filled, texts = _filled(rows), free_texts(rows)
    worse = _named(texts, _WORSE)
    better = [name for name in _named(texts, _BETTER) if name not in worse]
    answers = worse + better if worse and better else _named(filled, _ANSWERS) or _named(filled, _CLASSES)
    prompts = [name for name in _named(filled, _PROMPTS) if name not in answers]
    if len(prompts) == len(better) == len(worse) == 1:
        return {"prompt": prompts[0], "chosen": better[0], "rejected": worse[0]}
    if len(prompts) == len(answers) == 1:
        return {"prompt": prompts[0], "completion": answers[0]}
    if has_layout or len(texts) != 2:
        return {}
    first, second = sorted(texts, key=lambda name: (name in answers) - (name in prompts))
    return {"prompt": first, "completion": second}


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

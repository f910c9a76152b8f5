"""Text to ids, with each turn tokenized once.

A pair's prompt is read three times: alone, and before each answer. A tokenizer first cuts its text at the special
tokens and then treats the parts separately, so the parts that these texts share need only be looked up.
"""

import re
from collections.abc import Iterable
from contextlib import suppress
from itertools import pairwise
from typing import Any

import numpy as np

from lmbase.data.rows import Ids
from lmbase.errors import RowError

_REMEMBERED = 10_000


class Encoder:
    """It adds nothing to the text, so there is never a second BOS."""

    def __init__(self, tokenizer: Any, sample: str) -> None:
        """Text is cut only if that leaves the ids of `sample` as they are."""
        self._tokenizer = tokenizer
        self._known: dict[str, Ids] = {}
        added = tokenizer.added_tokens_decoder.values()
        # A token that takes up the spaces before it, or is matched after normalizing, depends on what precedes it.
        marks = [t.content for t in added if t.special and not (t.lstrip or t.single_word or t.normalized)]
        marks = [mark for mark in marks if mark in sample and not any(mark in t.content != mark for t in added)]
        self._cuts = re.compile("|".join(map(re.escape, marks))) if marks and tokenizer.is_fast else None
        if not np.array_equal(self(sample), self.whole(sample)):
            self._cuts = None

    def __call__(self, text: str) -> Ids:
        if self._cuts is None:
            return self.whole(text)
        parts = self._parts(text)
        self._learn(parts)
        return np.concatenate([self._known[part] for part in parts])

    def expect(self, texts: Iterable[str]) -> None:
        """Tokenizes in one batch, on all cores, texts that are about to be asked for."""
        if self._cuts:
            self._known = {}
            with suppress(RowError):  # It is raised again for the text at fault.
                self._learn([part for text in texts for part in self._parts(text)])

    def whole(self, text: str, *, as_words: bool = False) -> Ids:
        """With `as_words`, a special token is read as the text that spells it."""
        _check(text)
        ids = self._tokenizer.encode(text, add_special_tokens=False, split_special_tokens=as_words, verbose=False)
        return np.array(ids, np.int32)

    def _parts(self, text: str) -> list[str]:
        assert self._cuts
        starts = [0, *(found.start() for found in self._cuts.finditer(text, 1)), len(text)]
        return [text[start:stop] for start, stop in pairwise(starts)]

    def _learn(self, parts: list[str]) -> None:
        """Straight from the back end, which can skip the offsets. transformers leaves its last call's settings."""
        if not (missing := [part for part in dict.fromkeys(parts) if part not in self._known]):
            return
        _check("".join(missing))
        if len(self._known) > _REMEMBERED:
            self._known = {part: self._known[part] for part in parts if part in self._known}
        backend = self._tokenizer.backend_tokenizer
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = False
        for part, encoding in zip(
            missing, backend.encode_batch_fast(missing, add_special_tokens=False), strict=True
        ):
            self._known[part] = np.array(encoding.ids, np.int32)


def _check(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RowError("the text holds half of a surrogate pair") from error

"""Reads queries as the corpus's rows were read, and has the model answer those that have only a prompt."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from attribution.corpus import TextOnlyRenderer, columns_in, plain_text
from lmbase.data.config import CorpusConfig
from lmbase.data.messages import Chat, Example, Text, answered, turn
from lmbase.data.records import Record, field_key, where
from lmbase.data.rendering import Renderer
from lmbase.data.rows import COMPLETIONS, PROMPTS
from lmbase.data.sources import read
from lmbase.data.tables import Table
from lmbase.devices import inference_place
from lmbase.errors import InputError, RowError
from lmbase.generation import Completion, Sampler
from lmbase.models.hub import ModelSource
from lmbase.models.loading import load_model, load_renderer
from lmbase.scoring.scorer import Scorer

log = logging.getLogger(__name__)
Queries = Sequence[Mapping[str, Any]] | str | os.PathLike[str]
_MAX_NEW_TOKENS = 128


class Query(NamedTuple):
    example: Example
    is_generated: bool


def style_of(answers: Sequence[Example], *, is_chat: bool) -> str:
    """`chat` for turns. Plain text is `spaced` if most of its answers start with a space, and otherwise `text`."""
    spaced = sum(plain_text(answer).answer.startswith(" ") for answer in answers)
    return "chat" if is_chat else "spaced" if 2 * spaced > len(answers) else "text"


class QueryReader:
    def __init__(self, locate: Callable[[], ModelSource | None], data: CorpusConfig, style: str) -> None:
        """`locate` finds the model, and is called only when an answer is needed."""
        self._locate, self._data, self._style = locate, data, style
        self._answers: dict[bytes, Completion] = {}

    def parse(self, queries: Queries) -> tuple[list[Record], list[Query]]:
        """Reads the queries without answering any. One that cannot be used is an error, and is never dropped."""
        if isinstance(queries, str | os.PathLike):
            place, records = f"{os.fspath(queries)}, ", read(os.fspath(queries))
        elif isinstance(queries, Mapping) or not len(queries):
            raise InputError("Give a list of queries, as in [{'prompt': ..., 'completion': ...}], or a file.")
        else:
            place, records = "", [Record(number, query) for number, query in enumerate(queries, 1)]
        found = []
        for record in records:
            try:
                found.append(self._query(record))
            except InputError as error:
                named = place + where(record) if place else f"Query {record.line}"
                raise InputError(f"{named}: {str(error).rstrip('.')}.") from error
        return records, found

    def read(self, queries: Queries) -> list[Query]:
        records, found = self.parse(queries)
        if unanswered := [record for record, query in zip(records, found, strict=True) if query.is_generated]:
            names = [repr(name) for name, value in unanswered[0].fields.items() if value is not None]
            if len(names) > 1:  # One of them may be meant as the answer.
                log.warning(
                    f"{len(unanswered)} queries have no `completion`, so the model answers them. If one of the "
                    f"fields {', '.join(names)} holds the answer, rename it to `completion`"
                )
        return [Query(self._answered(query.example), True) if query.is_generated else query for query in found]

    def _query(self, record: Record) -> Query:
        if not isinstance(record.fields, Mapping):
            raise RowError("it is not an object with `prompt` and `completion`")
        given = {field_key(str(key)): value for key, value in record.fields.items() if value not in (None, "")}
        asked = Record(record.line, given)
        table = Table("The query", [asked], columns_in(asked, self._data.columns), (COMPLETIONS, PROMPTS))
        example, needs_answer = table.example(asked, reads_verdicts=False), not table.has_answer(asked)
        if isinstance(example, Chat):  # Only a conversation's last answer is explained.
            example = replace(example, learn_history=False)
        TextOnlyRenderer().render(record.line, example)
        return Query(self._styled(example), needs_answer)

    def _styled(self, example: Example) -> Example:
        """Formats a query like the corpus's rows, since a model's gradient depends on every token."""
        if isinstance(example, Chat) or example.is_document or self._style == "text":
            return example
        if self._style == "chat":
            return example.as_chat()
        is_joined = not (example.prompt[-1].isspace() or example.answers[0][0].isspace())
        return replace(example, answers=(" " + example.answers[0],)) if is_joined else example

    @cached_property
    def _sampler(self) -> tuple[Sampler, Renderer]:
        if not (source := self._locate()):
            raise InputError("A query has no answer, and the run has no `model` to write one. Add its answer.")
        model, renderer = load_model(source, *inference_place(), source.quant), load_renderer(source, self._data)
        return Sampler(Scorer(model, packing="padded"), renderer.template), renderer

    def _answered(self, example: Example) -> Example:
        sampler, renderer = self._sampler
        prompt = renderer.prompt(example)
        if (key := prompt.tobytes()) not in self._answers:
            [self._answers[key]] = sampler.generate([prompt], _MAX_NEW_TOKENS)
        written = self._answers[key]
        if not written.text:
            raise InputError("The model's answer to a query is empty, so there is nothing to explain.")
        if isinstance(example, Text):
            text = renderer.template.tokenizer.decode(written.ids, skip_special_tokens=True)
            return self._styled(answered(example, text))
        return answered(example, [turn("assistant", written.text)])

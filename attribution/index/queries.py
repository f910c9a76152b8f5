"""Reads queries as the corpus's rows were read, and has the model answer those that have only a prompt.

A query may have a second answer, its contrast. A row's score is then its score for the first answer minus its
score for the second, so whatever the two answers have in common cancels out.
"""

import logging
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from attribution.config import AttributionRecipe
from attribution.corpus import PlainText, TextOnlyRenderer, columns_in, plain_text, sides
from lmbase.data.config import named_in
from lmbase.data.layouts import PROMPT_FIELDS
from lmbase.data.messages import Chat, Example, Text, answered, turn
from lmbase.data.records import Record, field_key, where
from lmbase.data.rendering import Renderer
from lmbase.data.rows import COMPLETIONS, PREFERENCES, PROMPTS
from lmbase.data.sources import read
from lmbase.data.tables import Table
from lmbase.devices import inference_place
from lmbase.errors import InputError, RowError, quoted
from lmbase.generation import Completion, Sampler
from lmbase.models.hub import ModelSource, locate_model
from lmbase.models.loading import load_model, load_renderer
from lmbase.progress import current_progress
from lmbase.runs import Run
from lmbase.scoring.sampling import GenerationRequest
from lmbase.scoring.scorer import Scorer

log = logging.getLogger(__name__)
Queries = Sequence[Mapping[str, Any]] | Sequence["Query"] | str | os.PathLike[str]
INSTEAD_OF = "instead_of"
_MAX_NEW_TOKENS = 128


class Query(NamedTuple):
    example: Example
    is_generated: bool
    contrast: Example | None = None

    @property
    def has_no_difference(self) -> bool:
        """Whether the answer is its contrast. One that the model wrote need only contain it."""
        if not self.contrast:
            return False
        answer, contrast = map(_words, (self.example, self.contrast))
        return contrast in answer if self.is_generated else contrast == answer

    @property
    def is_only_extended(self) -> bool:
        """Whether the contrast has all the answer's words and more, as a denial of it does."""
        return bool(self.contrast and set(_words(self.example).split()) < set(_words(self.contrast).split()))

    def as_json(self) -> dict[str, Any]:
        contrast = {INSTEAD_OF: plain_text(self.contrast).answer} if self.contrast else {}
        return plain_text(self.example).as_json() | contrast | {"generated": self.is_generated}


def _words(example: Example) -> str:
    """Between spaces, and without case or a final full stop."""
    words = re.findall(r"\w+(?:\.\w+)*|[^\w\s.]", plain_text(example).answer.casefold())
    return f" {' '.join(words)} "


def style_of(answers: Sequence[Example], *, is_chat: bool) -> str:
    """`chat` for turns. Plain text is `spaced` if most of its answers start with a space, and otherwise `text`."""
    spaced = sum(plain_text(answer).answer.startswith(" ") for answer in answers)
    return "chat" if is_chat else "spaced" if 2 * spaced > len(answers) else "text"


class QueryReader:
    def __init__(self, run: Run, trust_remote_code: bool) -> None:
        """`run` is an attribution run. Its model is loaded only when an answer is needed."""
        self._recipe = AttributionRecipe.model_validate(run.record["recipe"])
        assert self._recipe.data
        self._data, self._style, self._trusts = self._recipe.data, run.record["paths"]["style"], trust_remote_code
        self._answers: dict[bytes, Completion] = {}

    def locate_model(self) -> ModelSource | None:
        name, revision = self._recipe.model, self._recipe.revision
        return locate_model(name, revision, trust_remote_code=self._trusts) if name else None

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
        if isinstance(queries, list) and queries and all(isinstance(query, Query) for query in queries):
            return queries
        records, found = self.parse(queries)
        if not (unanswered := [at for at, query in enumerate(found) if query.is_generated]):
            return found
        if not self._recipe.model:
            asked = quoted(plain_text(found[unanswered[0]].example).prompt, 200)
            raise InputError(
                f"The query {asked} has no answer, and the run has no `model` to write one. Add its answer."
            )
        fields = records[unanswered[0]].fields
        names = [repr(name) for name, value in fields.items() if value is not None and not _is_contrast(name)]
        if len(names) > 1:  # One of them may be meant as the answer.
            log.warning(
                f"{len(unanswered)} queries have no `completion`, so the model answers them. If one of the "
                f"fields {', '.join(names)} holds the answer, rename it to `completion`"
            )
        for at, example in zip(unanswered, self._answered([found[at].example for at in unanswered]), strict=True):
            found[at] = found[at]._replace(example=example)
        return found

    def example(self, text: PlainText) -> Example:
        """An indexed text, in the form of a query."""
        return self._styled(Text(text.prompt, (text.answer,), is_document=not text.prompt.strip()))

    def with_answer(self, example: Example, text: str) -> Example:
        return self._styled(answered(example, text if isinstance(example, Text) else [turn("assistant", text)]))

    def _query(self, record: Record) -> Query:
        if not isinstance(record.fields, Mapping):
            raise RowError("it is not an object with `prompt` and `completion`")
        given = {field_key(str(key)): value for key, value in record.fields.items() if value not in (None, "")}
        instead_of = next((given.pop(name) for name in list(given) if _is_contrast(name)), None)
        asked = Record(record.line, given)
        columns = columns_in(asked, self._data.columns)
        try:
            table = Table("The query", [asked], columns, (PREFERENCES, COMPLETIONS, PROMPTS))
        except InputError:
            if blank := [name for name in record.fields if field_key(str(name)) in PROMPT_FIELDS - given.keys()]:
                raise RowError(f"its `{blank[0]}` is empty. Fill it in, or remove the row") from None
            raise
        if not table.has_rejected(asked):  # Of several candidates, only the best is explained.
            table = Table("The query", [asked], columns, (COMPLETIONS, PROMPTS))
        example = table.example(asked, reads_verdicts=False)
        if isinstance(example, Chat):  # Only a conversation's last answer is explained.
            example = replace(example, learn_history=False)
        first, *others = sides(example)
        if table.kind != PREFERENCES and instead_of is None and isinstance(given.get("rejected"), str):
            # Beside a `completion`, it can only mean the second answer.
            instead_of = None if "rejected" in named_in(columns.get("ignore", [])) else given["rejected"]
        if instead_of is not None:
            if others:
                raise RowError(f"it has both `rejected` and `{INSTEAD_OF}`. Remove one of them")
            if not isinstance(instead_of, str | int | float) or not str(instead_of).strip():
                raise RowError(f"its `{INSTEAD_OF}` must be the text of an answer")
            others = [self.with_answer(first, str(instead_of))]
        for answer in (first, *others):
            TextOnlyRenderer().render(record.line, answer)
        return Query(self._styled(first), not table.has_answer(asked), *map(self._styled, others))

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
        source = self.locate_model()
        assert source
        model, renderer = load_model(source, *inference_place(), source.quant), load_renderer(source, self._data)
        return Sampler(Scorer(model), renderer.template), renderer

    def _answered(self, examples: list[Example]) -> list[Example]:
        """The model answers the prompts together, greedily, and answers none twice."""
        sampler, renderer = self._sampler
        prompts = list(map(renderer.prompt, examples))
        new = {key: prompt for prompt in prompts if (key := prompt.tobytes()) not in self._answers}
        keys, requests = list(new), list(map(GenerationRequest, new.values()))
        for done, (at, completion) in enumerate(sampler.as_completed(requests, _MAX_NEW_TOKENS, 0.0), 1):
            self._answers[keys[at]] = completion
            current_progress.get()("Answering", done, len(keys))
        found = []
        for example, prompt in zip(examples, prompts, strict=True):
            written = self._answers[prompt.tobytes()]
            if not written.text:
                asked = quoted(plain_text(example).prompt, 200)
                raise InputError(f"The model's answer to {asked} is empty, so there is nothing to explain.")
            decoded = renderer.template.tokenizer.decode(written.ids, skip_special_tokens=True)
            found.append(self.with_answer(example, decoded if isinstance(example, Text) else written.text))
        return found


def _is_contrast(name: object) -> bool:
    return re.sub(r"[\s_-]", "", field_key(str(name))) == "insteadof"

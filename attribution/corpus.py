"""A corpus: its rows by number, which of them are indexed, and their plain text.

Methods embed one answer at a time. A row's answers are called its sides: a completion has one, a preference
pair has two, and a ranking has any number.
"""

import json
import random
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import xxhash

from attribution.weighting import Weighting
from lmbase.data.config import Columns, CorpusConfig, named_in
from lmbase.data.messages import Example, Message, Text, is_learned, single_answer
from lmbase.data.records import Record, field_key, place_of
from lmbase.data.rendering import check_complete
from lmbase.data.report import Renders, render_table
from lmbase.data.rows import DataKind, Row
from lmbase.data.sources import stamp_of
from lmbase.data.tables import Table
from lmbase.errors import RowError

READS_VERDICTS = "reads_verdicts"  # in `run.json`. The first release did not, and wrote no such key.


class PlainText(NamedTuple):
    """An answer and everything before it, without a chat template."""

    prompt: str
    answer: str

    def as_json(self) -> dict[str, Any]:
        return {"prompt": self.prompt, "completion": self.answer}


def sides(example: Example) -> list[Example]:
    """One example for each answer: a pair gives its chosen answer, then its rejected one."""
    return [single_answer(example, index) for index in range(len(example.answers))]


def plain_text(example: Example) -> PlainText:
    """The answer is everything under the loss mask, so in a conversation it can be several assistant turns."""
    if isinstance(example, Text) and not example.is_transcript:
        return PlainText(example.prompt, example.answers[0])
    chat = example.as_chat()
    learned = [message for message in chat.prompt if chat.learn_history and is_learned(message)]
    context = [message for message in chat.prompt if not (chat.learn_history and is_learned(message))]
    return PlainText(_joined(context), _joined(learned + chat.answers[0]))


def _joined(turns: Iterable[Message]) -> str:
    calls = "tool_calls"
    return "\n".join(
        turn["content"] + (json.dumps(turn[calls], default=str) if calls in turn else "") for turn in turns
    )


def digest_of(records: Iterable[Record], digest: xxhash.xxh3_128 | None = None) -> xxhash.xxh3_128:
    digest = digest or xxhash.xxh3_128()
    for record in records:
        digest.update(json.dumps(record, default=str).encode())
    return digest


def sample(numbers: Sequence[int], size: int, seed: str) -> list[int]:
    """At most `size` of the numbers, chosen at random and sorted."""
    return sorted(random.Random(seed).sample(numbers, min(size, len(numbers))))


class TextOnlyRenderer(Renders):
    """Checks a row's text without tokenizing it, for when no language model reads the rows."""

    def render(self, line: int, example: Example) -> tuple[Row, list[str]]:
        check_complete(example)
        try:
            "".join(text for side in sides(example) for text in plain_text(side)).encode()
        except UnicodeEncodeError as error:
            raise RowError("the text is not valid Unicode: it contains half of a surrogate pair") from error
        return Row(line, ()), []


def columns_in(record: Record, columns: Columns) -> Columns:
    """The entries of a corpus's `columns` that apply to a row from another source."""
    names = set(map(field_key, record.fields)) if isinstance(record.fields, dict) else set()
    return {ours: theirs for ours, theirs in columns.items() if names >= set(map(field_key, named_in(theirs)))}


class RawCorpus(NamedTuple):
    """A corpus that has been read, but not yet rendered."""

    config: CorpusConfig
    table: Table
    stamp: str | None  # the source's stamp, taken before the rows were read


def read_corpus(config: CorpusConfig, kinds: tuple[DataKind, ...], *, as_first_release: bool = False) -> RawCorpus:
    stamp = stamp_of(config.train)
    table = Table.read(
        config.train,
        config.limit,
        config.columns,
        kinds,
        as_first_release=as_first_release,
        label_threshold=config.label_threshold,
    )
    return RawCorpus(config, table, stamp)


class Corpus:
    """Every row that was read has a number, from 0, so dropping or excluding one does not renumber the rest."""

    def __init__(self, raw: RawCorpus, renderer: Renders | None) -> None:
        self.config, self.table, self.stamp = raw
        self.weighting = Weighting.of(self.table.kind)  # Replace it once the loss's settings are known.
        self.data_report = render_table(self.table, renderer or TextOnlyRenderer(), self.config.max_dropped)
        # The rows to index: those that are neither dropped nor held out.
        self.rows = dict(zip(self.data_report.numbers, self.data_report.rows, strict=True))
        self._held_out: list[dict[str, Any]] = []

    def exclude(self, held_out: Iterable[Row]) -> None:
        held = set(held_out)
        self._held_out = [place_of(row) for row in self.rows.values() if row in held]
        self.rows = {number: row for number, row in self.rows.items() if row not in held}

    def example(self, number: int) -> Example:
        return self.table.example(self.table.records[number])

    def answers(self, numbers: Iterable[int]) -> list[Example]:
        """The sides of these rows, one row after another."""
        return [side for number in numbers for side in sides(self.example(number))]

    def weights(self, numbers: Iterable[int]) -> list[list[float]]:
        """Those of each row's sides."""
        return [self.weighting.weights(self.example(number)) for number in numbers]

    def as_json(self) -> dict[str, Any]:
        fingerprint = digest_of(self.table.records).hexdigest()
        own = {
            "held_out": self._held_out,
            "fingerprint": fingerprint,
            READS_VERDICTS: not self.table.as_first_release,
        }
        return self.data_report.as_json() | own

"""The prompts of a `generate` run, which are read and rendered a batch at a time, however large the source."""

import json
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, repeat
from typing import Any, NamedTuple, cast

import xxhash

from align.generate.config import PromptData
from lmbase.chat.prompting import check_can_be_sent, under_system
from lmbase.data import stats
from lmbase.data.messages import Example, Text, as_words
from lmbase.data.records import Record, RowNote, place_of
from lmbase.data.rendering import Renderer
from lmbase.data.report import MAX_LISTED, DataReport, Observations, RenderedRecord, Renders, render_records
from lmbase.data.rows import PROMPTS, Row
from lmbase.data.sources import stream
from lmbase.data.tables import TableSchema
from lmbase.errors import InputError
from lmbase.rewards.rollouts import Rollout

_BATCH_ROWS = 256
_CHECKED_ROWS = 20_000  # at a time. A metric infers its labels from them, so they must be many.


class PromptRow(NamedTuple):
    number: int  # among all the rows that were read, from 0
    record: Record
    example: Example | None  # as the model is asked it. This and `row` are None if the record cannot be used.
    row: Row | None  # It has no tokens if the model is served.
    note: str  # why it cannot be used, or how it was truncated
    rollout: Rollout | None  # what a reward is given, still without a reply


@dataclass(frozen=True)
class _Asking(Renders):
    renderer: Renderer | None
    system: str | None

    def as_rendered(self, example: Example) -> Example:
        example = under_system(example, self.system)
        if self.renderer:
            return self.renderer.as_rendered(example)
        return example.as_chat() if isinstance(example, Text) and example.is_request else example

    def expect(self, examples: Iterable[Example]) -> None:
        if self.renderer:
            self.renderer.expect(examples)

    def render(self, line: int, example: Example) -> tuple[Row, list[str]]:
        if self.renderer:
            return self.renderer.render(line, example)
        check_can_be_sent(example)
        return Row(line, ()), []


class PromptSource:
    def __init__(
        self, data: PromptData, schema: TableSchema, renderer: Renderer | None, system: str | None
    ) -> None:
        """A served model has no `renderer`."""
        self._data, self._schema, self._asking = data, schema, _Asking(renderer, system)
        self.report = DataReport(schema, [], [], [], [], Observations())
        self._content = ""  # a digest of all the fields, once they have been read

    def scan(self, check: Callable[[Iterable[Rollout]], None] | None) -> None:
        """Reads every row once, for the data report and for a reward's `check`."""
        prompts = self._counted()
        while check and (rollouts := [p.rollout for p in islice(prompts, _CHECKED_ROWS) if p.rollout]):
            check(rollouts)
        deque(prompts, maxlen=0)
        self.report.check(self._data.max_dropped)

    def _counted(self) -> Iterator[PromptRow]:
        report, kept = self.report, 0
        for batch in self.batches(repeat(_BATCH_ROWS), seen=report.seen):
            for prompt in batch:
                if prompt.note:
                    notes = report.truncated if prompt.row else report.dropped
                    notes.append(RowNote(prompt.record.line, prompt.note, prompt.record.file))
                if prompt.row:
                    kept += 1
                    yield prompt
        report.rows = cast(Sequence[Row], range(kept))  # Only their number is kept.

    def batches(
        self, sizes: Iterator[int], start: int = 0, seen: Observations | None = None
    ) -> Iterator[list[PromptRow]]:
        """Every row from `start` on. The batches end at the same rows wherever they start."""
        digest, records = xxhash.xxh3_128(), enumerate(stream(self._data.prompts, self._data.limit))
        while batch := list(islice(records, next(sizes))):
            for _, record in batch:
                digest.update(json.dumps(record.fields, default=str).encode())
            if wanted := {number: record for number, record in batch if number >= start}:
                rendered = render_records(
                    self._schema, list(wanted.values()), self._asking, seen or Observations()
                )
                yield [self._row(number, own) for number, own in zip(wanted, rendered, strict=True)]
        if self._content not in ("", digest.hexdigest()):
            raise InputError(f"{self._schema.source} changed while it was being read. Run the same command again.")
        self._content = digest.hexdigest()

    def usable(self) -> Iterator[PromptRow]:
        return (prompt for batch in self.batches(repeat(_BATCH_ROWS)) for prompt in batch if prompt.row)

    def _row(self, number: int, rendered: RenderedRecord) -> PromptRow:
        record, example, row, note = rendered
        rollout = Rollout(record, example, self._schema.expected(record)) if example else None
        return PromptRow(number, record, example and self._asking.as_rendered(example), row, note, rollout)

    def as_json(self) -> dict[str, Any]:
        renderer = self._asking.renderer
        read = [self._content, self._schema.identity, renderer and renderer.template.digest]
        return self.report.as_json(MAX_LISTED) | {"fingerprint": xxhash.xxh3_128_hexdigest(ascii(read).encode())}

    def findings(self, shown: int) -> dict[str, Any]:
        """For `trimtab check`: the statistics, and the first `shown` prompts as the model gets them."""
        renderer, first = self._asking.renderer, list(islice(self.usable(), shown))
        if renderer:
            rows = (stats.summarize(p.row)._replace(place=_place(p)) for p in self.usable() if p.row)
            masks = stats.masks([p.row for p in first if p.row], renderer.template.tokenizer, PROMPTS)
        else:
            rows = (stats.summarize_text(_place(p), p.example) for p in self.usable() if p.example)
            texts = ((place_of(p.record), as_words(p.example)[0]) for p in first if p.example)
            masks = [place | {"text": [{"text": text, "loss": False}]} for place, text in texts]
        found = stats.statistics_of(rows, None, "tokens" if renderer else "characters", PROMPTS)
        return {"findings": {"prompts": found}, "masks": masks}


def _place(prompt: PromptRow) -> Record:
    return prompt.record._replace(fields=None)

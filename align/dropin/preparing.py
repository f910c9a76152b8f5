"""From a `Dataset` or an `IterableDataset` to checked rows, with the tokens that TRL would make."""

import logging
import math
import pickle
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np
from datasets import Dataset

from align.dropin.columns import ID_COLUMNS, DatasetRow, DatasetRows
from align.dropin.refusals import check_dataset
from lmbase.data.cache.tokenizing import tokenize
from lmbase.data.formats.arrow import rows_of, with_structs
from lmbase.data.messages import Example
from lmbase.data.records import Record, RowNote, Struct
from lmbase.data.rendering import Renderer
from lmbase.data.report import DataReport, Observations, render_records
from lmbase.data.rows import Answer, DataKind, Row, Tokens
from lmbase.data.tables import TableSchema
from lmbase.data.templates import Template
from lmbase.errors import InputError, RowError

log = logging.getLogger(__name__)
_Rendered = tuple[list[tuple[Row | None, str]], Observations]  # each row, and why it was dropped or truncated


@dataclass(frozen=True)
class _KeepingEnd(Renderer):
    """Each sequence keeps its own last tokens, so a pair's two prompts may begin at different places."""

    kept: int = 0

    def render(self, line: int, example: Example) -> tuple[Row, list[str]]:
        row, cuts = super().render(line, example)
        if (excess := max(len(sequence.ids) for sequence in row.sequences) - self.kept) <= 0:
            return row, cuts
        row = replace(row, answers=tuple(map(self._end, row.answers)))
        if len({sequence.digest for sequence in row.sequences}) == 1:
            raise RowError("its answers are the same after truncation")
        return row, [*cuts, f"removed its first {excess} tokens"]

    def _end(self, answer: Answer) -> Answer:
        ids, loss_mask = answer.sequences[0].ids[-self.kept :], answer.sequences[0].loss_mask[-self.kept :]
        if not loss_mask[1:].any():
            raise RowError(f"no answer is left after truncation to `max_length` ({self.kept} tokens)")
        return answer._replace(sequences=(Tokens(ids, loss_mask & (np.arange(len(ids)) > 0)),))


def prepared(dataset: Any, name: str, tokenizer: Any, args: Any, kind: DataKind, needed: int | None = None) -> Any:
    """Of one data set, or each of a dict of them. What is prepared already, or names a data set, stays as it is.

    A stream is read until it ends, or until it has given the `needed` number of usable rows.
    """
    if isinstance(dataset, dict):
        return {key: prepared(part, f"{name}[{key!r}]", tokenizer, args, kind) for key, part in dataset.items()}
    is_prepared = isinstance(dataset, Sequence) and dataset and isinstance(dataset[0], Row)
    if dataset is None or isinstance(dataset, str) or is_prepared:
        return dataset
    check_dataset(dataset, name)
    return _rows(dataset, name, getattr(tokenizer, "tokenizer", tokenizer), args, kind, needed)


def _rows(dataset: Any, name: str, tokenizer: Any, args: Any, kind: DataKind, needed: int | None) -> DatasetRows:
    is_stream = not isinstance(dataset, Dataset)
    given = _streamed(dataset) if is_stream else rows_of(dataset)
    unread = (Record(line, fields) for line, fields in enumerate(given, 1))
    if not (records := list(islice(unread, needed))):
        raise InputError(f"`{name}` has no rows.")
    schema, renderer = TableSchema(name, records, {}, (kind,)), _renderer(Template(tokenizer), args)
    rows = DatasetRows([], dataset.features)
    report = DataReport(schema, rows, [], [], [], Observations())
    while records:
        _add(report, rows, records, renderer, args.dataset_num_proc)
        if not rows or report.seen.faults > args.max_dropped * report.read:
            break
        records = list(islice(unread, math.ceil(max((needed or 0) - len(rows), 0) * report.read / len(rows))))
    report.check(args.max_dropped)
    report.show()
    if stale := next((own for row in rows for own in ID_COLUMNS if _differs(row, own)), None):
        log.warning(f"{name}: its own `{stale}` are not used, because every row is tokenized from its text")
    return rows


def _renderer(template: Template, args: Any) -> Renderer:
    if args.truncation_mode == "keep_end" and args.max_length:
        return _KeepingEnd(template, None, verbatim=True, keep_tail=True, kept=args.max_length)
    keeps_start = args.truncation_mode == "keep_start"
    return Renderer(template, args.max_length, verbatim=True, keep_tail=True, keep_start=keeps_start)


def _add(
    report: DataReport, rows: DatasetRows, records: list[Record], renderer: Renderer, workers: int | None
) -> None:
    work: Any = partial(_render_batch, report.schema, renderer)
    forked = workers if workers and sys.platform == "linux" else 1
    batches: list[Any] = list(tokenize(work, records, len(records), report.schema.source, forked))
    for record, (row, note) in zip(records, chain.from_iterable(own for own, _ in batches), strict=True):
        if row:
            rows.append(DatasetRow.with_columns(row, record.fields))
        if note:
            (report.truncated if row else report.dropped).append(RowNote(record.line, note))
    for _, seen in batches:
        report.seen.add(seen)


def _render_batch(schema: TableSchema, renderer: Renderer, pickled: list[bytes]) -> _Rendered:
    rendered = render_records(schema, list(map(pickle.loads, pickled)), renderer, seen := Observations())
    return [(own.row, own.note) for own in rendered], seen


def _streamed(stream: Any) -> Iterator[dict[str, Any]]:
    """Arrow pads nested objects with nulls. After `map`, a stream no longer says which of its objects are such."""

    def marked(value: Any) -> Any:
        if isinstance(value, dict):
            return Struct((key, marked(item)) for key, item in value.items())
        return list(map(marked, value)) if isinstance(value, list) else value

    if stream.features:
        return with_structs(stream, stream.features.arrow_schema)
    return ({name: marked(value) for name, value in row.items()} for row in stream)


def _differs(row: DatasetRow, column: str) -> bool:
    return column in row.given and list(row.given[column]) != row[column]

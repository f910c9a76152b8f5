"""Renders a stream of records into the token cache's two Arrow tables, in worker processes if there are many.

Both tables have one entry for each record, kept or dropped. The index is small, and holds all that is ever asked
of every row at once. The other table holds the tokens, and is read a row at a time.
"""

import gc
import json
import multiprocessing
import os
import pickle
import signal
import sys
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from lmbase.data.messages import prompt_key_of, without_padding
from lmbase.data.records import Record, where
from lmbase.data.rendering import Renderer
from lmbase.data.report import Observations, RenderedRecord, render_records
from lmbase.data.rows import PROMPTS, Row, shared_length
from lmbase.data.stats import summarize
from lmbase.data.tables import TableSchema
from lmbase.errors import InputError, RowError

_BATCH_ROWS, _BATCH_BYTES = 512, 2**21
_MIN_PARALLEL_ROWS, _MAX_WORKERS = 2000, 16
_PARALLELISM = "TOKENIZERS_PARALLELISM"

INDEX = pa.schema(
    {
        "line": pa.int64(),
        "file": pa.int32(),  # its position among the source's files
        "note": pa.large_string(),  # why it was dropped or truncated
        "pieces": pa.int32(),  # the training rows that it makes: 0 if dropped, and more than 1 for a long document
        "prompt_key": pa.binary(16),
        "trained_prompt": pa.uint64(),  # as `prompt_key_of` gives it
        "longest": pa.int32(),  # the tokens of its longest sequence
        "tokens": pa.int32(),  # of all the sequences of a training row
        "unshared": pa.int32(),  # the same, with each shared prefix counted once
        "answers": pa.list_(pa.uint64()),  # this and the next four are those of `RowSummary`
        "lengths": pa.list_(pa.int32()),
        "labels": pa.list_(pa.bool_()),
        "scores": pa.list_(pa.float64()),
        "ranks": pa.list_(pa.int32()),
        "added_tokens": pa.list_(pa.int32()),  # those of the tokenizer's added tokens that it has
    }
)
TOKENS = pa.schema(
    {
        "ids": pa.list_(pa.list_(pa.int32())),
        "loss_mask": pa.list_(pa.list_(pa.bool_())),
        "details": pa.large_binary(),  # the rest of the `Row`, as JSON
        "fields": pa.large_binary(),  # the record, as JSON
    }
)


class TokenizedBatch(NamedTuple):
    index_part: Any
    tokens_part: Any
    digests: bytes  # of each kept row, for the fingerprint
    seen: Observations


class BatchTokenizer:
    def __init__(self, schema: TableSchema, renderer: Renderer, files: Sequence[str]) -> None:
        self._schema, self._renderer = schema, renderer
        self._files = {name: number for number, name in enumerate(files)}
        added = renderer.template.added_ids
        self._is_added = np.zeros(max(added) + 2, np.bool_)  # Its last entry stands for all higher ids.
        self._is_added[added] = True

    def __call__(self, pickled: list[bytes]) -> TokenizedBatch:
        records, seen = list(map(pickle.loads, pickled)), Observations()
        results = list(render_records(self._schema, records, self._renderer, seen))
        rows = [result.row for result in results]
        sequences = [row.sequences if row else () for row in rows]
        columns = [
            _nested([[sequence.ids for sequence in own] for own in sequences], np.int32),
            _nested([[sequence.loss_mask for sequence in own] for own in sequences], np.bool_),
            [row and _as_json(_details(row)) for row in rows],
            [row and _as_json(_stored(record.fields)) for row, record in zip(rows, records, strict=True)],
        ]
        index = pa.RecordBatch.from_pylist(list(map(self._entry, results)), INDEX)
        digests = b"".join(row.digest for row in rows if row)
        if self._schema.kind == PROMPTS:  # A reward may read any field, and `task: generate` copies them all.
            digests = b"".join(map(_digest_with_fields, results))
        return TokenizedBatch(index, pa.record_batch(columns, TOKENS), digests, seen)

    def _entry(self, result: RenderedRecord) -> dict[str, Any]:
        record, example, row, note = result
        entry: dict[str, Any] = {"line": record.line, "file": self._files[record.file], "pieces": 0}
        # A note may quote text that is not valid Unicode.
        entry |= {"note": note.encode(errors="backslashreplace")} if note else {}
        if not (row and example):
            return entry
        summary, ids = summarize(row), [sequence.ids for sequence in row.sequences]
        longest, joined = summary.lengths[-1], np.concatenate(ids)
        tokens = longest if row.is_document else len(joined)
        shared = 0 if row.is_document else sum(shared_length(a, b) for a, b in pairwise(ids))
        return entry | {
            "pieces": len(ids) if row.is_document else 1,
            "prompt_key": row.prompt_key,
            "trained_prompt": int(prompt_key_of(example), 16),
            "longest": longest,
            "tokens": tokens,
            "unshared": tokens - shared,
            "answers": summary.answers,
            "lengths": summary.lengths,
            "labels": summary.labels,
            "scores": summary.scores,
            "ranks": summary.ranks,
            "added_tokens": list(set(joined[self._is_added.take(joined, mode="clip")].tolist())),
        }


def _digest_with_fields(result: RenderedRecord) -> bytes:
    return (result.row.digest if result.row else b"") + _as_json(result.record.fields)


def _details(row: Row) -> dict[str, Any]:
    answers = [(len(sequences), *rating) for sequences, *rating in row.answers]
    return {"answers": answers, "is_document": row.is_document}


def _stored(fields: dict[str, Any]) -> dict[str, Any]:
    """JSON cannot tell a `Struct` from any other object, so its padding is removed first."""
    stored = dict(fields)
    for name, value in fields.items():
        with suppress(RowError):  # A field of a kept row can be nested that deeply only if it is not read.
            stored[name] = without_padding(value)
    return stored


def _as_json(value: Any) -> bytes:
    return json.dumps(value, ensure_ascii=False, default=str).encode(errors="surrogatepass")


def _nested(rows: list[list[Any]], dtype: type) -> Any:
    arrays = [array for row in rows for array in row]
    values = pa.array(np.concatenate([np.zeros(0, dtype), *arrays]))
    inner = pa.ListArray.from_arrays(np.cumsum([0, *map(len, arrays)]), values)
    return pa.ListArray.from_arrays(np.cumsum([0, *map(len, rows)]), inner)


def tokenize(
    work: BatchTokenizer, records: Iterable[Record], count: int, source: str, workers: int | None = None
) -> Iterator[TokenizedBatch]:
    """The batches of `count` records, in order. Only a few are in memory at a time."""
    workers = (workers or _worker_count()) if count >= _MIN_PARALLEL_ROWS else 1
    if workers == 1:
        yield from map(work, _batches(records, source))
        return
    # Forked workers share this process's memory, and need neither to import the libraries nor to pickle `work`.
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker, (work,))
    pending = deque[Future[TokenizedBatch]]()
    if is_unset := _PARALLELISM not in os.environ:
        os.environ[_PARALLELISM] = "false"  # Otherwise the tokenizer prints a warning in each worker.
    try:
        for batch in _batches(records, source):
            pending.append(pool.submit(_in_worker, batch))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except BrokenProcessPool as error:
        raise OSError(
            f"A process that was tokenizing {source} was killed, probably for lack of memory. Free some, "
            "and run the same command again."
        ) from error
    finally:
        pool.shutdown(cancel_futures=True)
        if is_unset:
            del os.environ[_PARALLELISM]


def _worker_count() -> int:
    """One per core. Only on Linux is it safe to fork; elsewhere, the tokenizer's own threads use the cores."""
    return min(len(os.sched_getaffinity(0)), _MAX_WORKERS) if sys.platform == "linux" else 1


def _batches(records: Iterable[Record], source: str) -> Iterator[list[bytes]]:
    batch, size = list[bytes](), 0
    for record in records:
        try:
            batch.append(pickle.dumps(record))
        except RecursionError as error:
            raise InputError(f"{source}, {where(record)}: the row is nested too deeply. Remove it.") from error
        size += len(batch[-1])
        if len(batch) == _BATCH_ROWS or size > _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


_work: BatchTokenizer  # in a worker


def _start_worker(work: BatchTokenizer) -> None:
    global _work
    _work = work
    gc.freeze()  # A collection would write to, and so copy, the pages that are shared with the parent.
    os.environ[_PARALLELISM] = "false"  # The parent's threads do not exist here.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """A worker that outlived a killed parent would hold the cache's lock for good."""
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)


def _in_worker(batch: list[bytes]) -> TokenizedBatch:
    return _work(batch)

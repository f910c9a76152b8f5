"""Rows that stay in the token cache's memory-mapped files, and become `Row` objects only when asked for."""

import json
import mmap
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, Self, overload

import numpy as np
import pyarrow as pa
import pyarrow.compute
from numpy.typing import NDArray

from lmbase.data.records import Record, RowNote
from lmbase.data.rows import Answer, Row, Tokens, sequences_of
from lmbase.data.stats import RowSummary, summarize

Numbers = NDArray[np.int64]
_CANDIDATES, _SLICE_ROWS, _READS_PER_RELEASE = 256, 2**14, 32


class CachedTable:
    """The two tables of `tokenizing`, with an entry for every record of a source."""

    def __init__(self, index: Path, tokens: Path, files: Sequence[str]) -> None:
        self.files = files
        self.index = pa.ipc.open_file(pa.memory_map(str(index))).read_all()
        with tokens.open("rb") as file:
            self._mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self._tokens = pa.ipc.open_file(pa.py_buffer(self._mapping))
        self._starts = np.cumsum([0, *map(len, self.index["line"].chunks)])
        self._reads = 0

    def _entry(self, number: int) -> tuple[dict[str, Any], int, str, bytes]:
        """The record's columns of the tokens' table, then its line, file and prompt key."""
        self._reads += 1
        if self._reads % _READS_PER_RELEASE == 0 and hasattr(mmap, "MADV_DONTNEED"):
            # The system maps whole neighbourhoods of a page, which would count as this process's memory.
            self._mapping.madvise(mmap.MADV_DONTNEED)
        part = int(self._starts.searchsorted(number, "right")) - 1
        batch, at = self._tokens.get_batch(part), number - int(self._starts[part])
        line, file, key = (self.index[name].chunk(part)[at].as_py() for name in ("line", "file", "prompt_key"))
        return {name: batch[name][at] for name in batch.column_names}, line, self.files[file], key

    def row(self, number: int, piece: int | None = None) -> Row:
        """With `piece`, a document has only that one of its sequences."""
        entry, line, file, prompt_key = self._entry(number)
        details = json.loads(entry["details"].as_py())
        ids, masks, is_piece = entry["ids"], entry["loss_mask"], details["is_document"] and piece is not None
        sequences = (
            Tokens(ids[at].values.to_numpy().copy(), masks[at].values.to_numpy(zero_copy_only=False))
            for at in ([piece] if is_piece else range(len(ids)))
        )
        answers = tuple(Answer(tuple(islice(sequences, count)), *rating) for count, *rating in details["answers"])
        return Row(line, answers, prompt_key, file, details["is_document"])

    def record(self, number: int) -> Record:
        entry, line, file, _ = self._entry(number)
        return Record(line, json.loads(entry["fields"].as_py()), file)

    def notes(self, *, dropped: bool) -> list[RowNote]:
        """Of the dropped rows, or of the truncated ones."""
        notes: list[RowNote] = []
        reasons: dict[str, str] = {}  # Equal texts share their memory.
        is_wanted = (pyarrow.compute.field("pieces") == 0) == dropped
        found = self.index.select(["line", "note", "file", "pieces"])
        for batch in found.filter(is_wanted & pyarrow.compute.field("note").is_valid()).to_batches():
            for line, reason, file, _ in zip(*batch.to_pydict().values(), strict=True):
                notes.append(RowNote(line, reasons.setdefault(reason, reason), self.files[file]))
        return notes


class CachedRows(Sequence[Row]):
    """A selection of a table's kept rows, in any order. Each access makes a new `Row`."""

    def __init__(self, table: CachedTable, numbers: Numbers, pieces: Numbers | None = None) -> None:
        """`numbers` count the records that were read, from 0. `pieces` say which piece of a document is meant."""
        self.table, self.numbers, self._pieces = table, numbers, pieces

    def __len__(self) -> int:
        return len(self.numbers)

    @overload
    def __getitem__(self, at: int) -> Row: ...

    @overload
    def __getitem__(self, at: slice | Numbers) -> Self: ...

    def __getitem__(self, at: int | slice | Numbers) -> Row | Self:
        pieces = None if self._pieces is None else self._pieces[at]
        if isinstance(at, slice | np.ndarray):
            return type(self)(self.table, self.numbers[at], pieces)
        return self.table.row(int(self.numbers[at]), None if pieces is None else int(pieces))

    def records(self) -> list[Record]:
        return [self.table.record(number) for number in self.numbers.tolist()]

    def column(self, name: str) -> NDArray[Any]:
        """A numeric column of the index."""
        values: NDArray[Any] = self.table.index[name].fill_null(0).to_numpy()[self.numbers]
        return values

    def _slices(self, *names: str) -> Iterator[Any]:
        columns = self.table.index.select(names)
        for start in range(0, len(self), _SLICE_ROWS):
            numbers = self.numbers[start : start + _SLICE_ROWS]
            # `take` joins all the chunks that it is given, so it is given only those in between.
            low, high = int(numbers.min()), int(numbers.max())
            yield columns.slice(low, high - low + 1).take(numbers - low)

    def prompt_keys(self) -> Iterator[bytes]:
        return (key for part in self._slices("prompt_key") for key in part["prompt_key"].to_pylist())

    def summaries(self) -> Iterator[RowSummary]:
        for part in self._slices("line", "file", "prompt_key", "answers", "lengths", "labels", "scores", "ranks"):
            for line, file, prompt_key, *of_answers in zip(*part.to_pydict().values(), strict=True):
                place = Record(line, None, self.table.files[file])
                yield RowSummary(place, prompt_key, *map(tuple, of_answers))

    def distinct(self) -> Self:
        """Each of the rows once and whole, in the order of the source."""
        is_used = np.zeros(len(self.table.index), np.bool_)
        is_used[self.numbers] = True
        return type(self)(self.table, np.flatnonzero(is_used))

    def in_pieces(self) -> Self:
        """A row is never split among micro-batches, so each piece of a long document becomes its own row."""
        counts = self.column("pieces").astype(np.int64)
        firsts = np.repeat(np.cumsum(counts) - counts, counts)
        return type(self)(self.table, np.repeat(self.numbers, counts), np.arange(len(firsts)) - firsts)

    def added_tokens(self) -> set[int]:
        parts = (pyarrow.compute.list_flatten(part[0]) for part in self.distinct()._slices("added_tokens"))
        return {token for part in parts for token in part.unique().to_pylist()}


def summaries_of(rows: Sequence[Row]) -> Iterator[RowSummary]:
    return rows.summaries() if isinstance(rows, CachedRows) else map(summarize, rows)


def among_largest(rows: Sequence[Row], count: int) -> Sequence[Row]:
    """A few rows, in order, that include the `count` largest by any measure of size. Few are read from a cache."""
    if not isinstance(rows, CachedRows) or len(rows) <= (most := max(count, _CANDIDATES)):
        return rows
    sizes = (rows.column(name) for name in ("longest", "tokens", "unshared"))
    return rows[np.unique([np.argsort(-size, kind="stable")[:most] for size in sizes])]


def used_among(added_tokens: Iterable[int], rows: Sequence[Row]) -> list[int]:
    """Those of these added tokens that the rows have, in order."""
    if isinstance(rows, CachedRows):
        return sorted(rows.added_tokens().intersection(added_tokens))
    used = np.concatenate([np.unique(sequence.ids) for sequence in sequences_of(rows)])
    return [int(token) for token in np.intersect1d(list(added_tokens), used)]

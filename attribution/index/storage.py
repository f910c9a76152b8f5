"""The index: a vector for each answer of a corpus, in segment files that are memory-mapped one at a time.

    index.sqlite     the embedder's fingerprint, the source files, and each row's line and text
    <first row>.npy  a segment: [sides of all its rows, width] in fp16, or `.npz` if the vectors are sparse

In version 1 every row has the same sides. Labels and rankings make version 2, which lists each row's own.

A segment is part of the index only once the transaction that lists it has committed. So resuming after a kill and
appending to a file that has grown are the same step: embed the rows after the last one that is listed.
"""

import json
import logging
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import BadZipFile

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import TypeAdapter
from scipy import sparse

from attribution.corpus import Corpus, PlainText, digest_of, plain_text, sample
from attribution.embedder import Embedder, OnProgress, Vectors, damaged
from attribution.weighting import Weighting
from lmbase import processes
from lmbase.data.config import Source
from lmbase.data.messages import Example
from lmbase.data.records import Record, field_key
from lmbase.data.rows import COMPLETIONS, PREFERENCES
from lmbase.data.sources import name_of, stamp_of, stream
from lmbase.errors import InputError, TrainingError
from lmbase.progress import Progress
from lmbase.runs import Run, is_run, replacing, whereabouts
from lmbase.runs.moves import with_paths

log = logging.getLogger(__name__)
FORMAT_VERSION = 2
EMBED = "embed"  # the worker function that embeds a share of a segment
_LONGEST_VALUE, _COMPARED_ROWS = 200, 200
_CHUNK_ROWS = 1024
_SCHEMA = """
BEGIN;
CREATE TABLE about (embedder TEXT, sides INTEGER);
CREATE TABLE sources (id INTEGER PRIMARY KEY, source TEXT UNIQUE, rows INTEGER, digest TEXT, stamp TEXT);
CREATE TABLE segments (first INTEGER PRIMARY KEY, rows INTEGER, file TEXT, source INTEGER);
CREATE TABLE rows (number INTEGER PRIMARY KEY, source INTEGER, file TEXT, line INTEGER, words TEXT, fields TEXT);
CREATE INDEX left_out ON rows (number) WHERE words IS NULL;
PRAGMA user_version = 1;
"""
_RATED_SCHEMA = """
CREATE TABLE weighting (fields TEXT);
CREATE TABLE sides (id INTEGER PRIMARY KEY, row INTEGER, weight REAL);
PRAGMA user_version = 2;
"""
_SOURCE: TypeAdapter[Source] = TypeAdapter(Source)


class IndexedRow(NamedTuple):
    number: int
    file: str
    line: int
    item: int  # its position among its source's rows, from 1
    texts: list[PlainText]  # one for each side
    sides: slice  # their positions among the sides of all rows


class _Segment(NamedTuple):
    first: int
    rows: int
    file: str | None  # None if all of its rows were dropped or held out
    source: int


class _IndexedSource(NamedTuple):
    id: int
    source: Source
    rows: int  # how many of its rows the index holds
    digest: str  # of those rows
    stamp: str | None

    def is_prefix_of(self, records: Iterable[Record]) -> bool:
        return digest_of(islice(records, self.rows)).hexdigest() == self.digest


class Index:
    def __init__(self, folder: Path, embedder: Embedder) -> None:
        self._folder, self._embedder, self._truncated = folder, embedder, 0
        with self._database() as database:
            if database.execute("PRAGMA user_version").fetchone()[0] > FORMAT_VERSION:
                raise InputError(f"{folder} was written by a newer Trimtab. Upgrade to open it.")
            made_by, sides = database.execute("SELECT * FROM about").fetchone()
            if sides is None:
                self.weighting = Weighting(*json.loads(database.execute("SELECT * FROM weighting").fetchone()[0]))
            else:
                self.weighting = Weighting.of(PREFERENCES if sides == 2 else COMPLETIONS)
        if made_by != embedder.fingerprint:
            raise InputError(
                f"The index {folder} was built with another encoder or model than the run has now, so their "
                "vectors cannot be compared. Restore the original one, or run the recipe with a new `output`."
            )
        self._read_contents()

    @classmethod
    def create(cls, folder: Path, embedder: Embedder, weighting: Weighting) -> "Index":
        """Creates an empty index, or opens the one that the folder already has."""
        if not (file := folder / "index.sqlite").exists():
            folder.mkdir(exist_ok=True)
            with replacing(file) as temporary, closing(sqlite3.connect(temporary)) as database, database:
                database.executescript(_SCHEMA + _RATED_SCHEMA * weighting.is_rated)
                if weighting.is_rated:
                    database.execute("INSERT INTO weighting VALUES (?)", (json.dumps(weighting),))
                sides = None if weighting.is_rated else len(weighting.fixed_weights)
                database.execute("INSERT INTO about VALUES (?, ?)", (embedder.fingerprint, sides))
        return cls(folder, embedder)

    def _read_contents(self) -> None:
        sources = self._read_sources()  # Read first, so that each has a segment even during another's `add`.
        with self._database() as database:
            self._segments = [_Segment(*row) for row in database.execute("SELECT * FROM segments ORDER BY first")]
            left_out = [number for (number,) in database.execute("SELECT number FROM rows WHERE words IS NULL")]
        self.is_indexed = np.ones(sum(segment.rows for segment in self._segments), np.bool_)
        self.is_indexed[left_out] = False
        self._weights = self._read_weights()
        spans = [(part.source, np.arange(part.first, part.first + part.rows)) for part in self._segments]
        # Each source, with the index's numbers for its rows, in the source's order.
        self.origins = [
            (known.source, np.concatenate([numbers for owner, numbers in spans if owner == known.id]))
            for known in sources
        ]

    def _read_weights(self) -> sparse.csr_array:
        """[rows, sides of all rows]"""
        if self.weighting.is_rated:
            with self._database() as database:
                stored = database.execute("SELECT row, weight FROM sides WHERE row < ? ORDER BY id", (len(self),))
                owners, weights = np.fromiter(stored, np.dtype((np.float64, 2))).T
            starts = owners.searchsorted(np.arange(len(self) + 1))
        else:
            fixed = self.weighting.fixed_weights
            weights, starts = np.tile(fixed, len(self)), len(fixed) * np.arange(len(self) + 1)
        parts = (weights.astype(np.float32), np.arange(len(weights)), starts)
        return sparse.csr_array(parts, shape=(len(self), len(weights)))

    def __len__(self) -> int:
        return len(self.is_indexed)

    def _read_sources(self) -> list[_IndexedSource]:
        """With the paths that they have now, if the run has moved."""
        now = whereabouts(Run(run)).of if is_run(run := self._folder.parent) else str
        with self._database() as database:
            return [
                _IndexedSource(id, _SOURCE.validate_python(with_paths(json.loads(text), now, "train")), *rest)
                for id, text, *rest in database.execute("SELECT * FROM sources ORDER BY id")
            ]

    def _store_source(self, known: _IndexedSource, database: sqlite3.Connection) -> None:
        source = _SOURCE.dump_json(known.source).decode()
        database.execute("REPLACE INTO sources VALUES (?, ?, ?, ?, ?)", (known.id, source, *known[2:]))

    def check_sources(self) -> None:
        """Refuses a source whose indexed rows have changed. A missing one is fine, as its text is stored."""
        for known in self._read_sources():
            if (stamp := stamp_of(known.source)) and stamp != known.stamp:
                if not known.is_prefix_of(stream(known.source)):
                    raise _changed(known.source)
                with suppress(OSError), self._database() as database:  # The run may be another user's.
                    database.execute("UPDATE sources SET stamp = ? WHERE id = ?", (stamp, known.id))

    def add(self, corpus: Corpus, progress: Progress) -> int:
        """Embeds the rows that the index does not hold yet, and returns their number.

        A file that begins with the rows of an indexed source counts as that source, whatever its path.
        """
        source, records, sources = corpus.config.train, corpus.table.records, self._read_sources()
        candidates = [known for known in sources if known.source == source]
        known = next((known for known in candidates or sources if known.is_prefix_of(records)), None)
        if candidates and not known:
            raise _changed(source)
        if known is None:
            self._refuse_repeats(corpus)
            known = _IndexedSource(len(sources), source, 0, "", None)
        elif known.source != source:
            if known.rows == len(records) and stamp_of(known.source):
                return 0  # a copy
            log.info(f"{name_of(source)} has the rows of {name_of(known.source)}, so the index now points to it")
        known = known._replace(source=source, stamp=corpus.stamp)
        id, start, step = known.id, known.rows, self._embedder.segment_rows * processes.worker_count()
        if start:
            with self._database() as database:
                self._store_source(known, database)
        digest, first, self._truncated = digest_of(records[:start]), len(self), 0
        for offset in range(start, len(records), step):
            numbers = range(offset, min(offset + step, len(records)))
            weights = {number: self._weights_of(corpus, number) for number in numbers}
            file, texts = self._write_segment(first, corpus, weights, progress)
            digest_of(records[offset : numbers.stop], digest)
            entries = [
                (first + number - offset, id, record.file, record.line, texts.get(number), _scalar_fields(record))
                for number, record in enumerate(records[offset : numbers.stop], offset)
            ]
            with self._database() as database:
                database.executemany("INSERT INTO rows VALUES (?, ?, ?, ?, ?, ?)", entries)
                if self.weighting.is_rated:
                    sides = ((first + number - offset, own) for number in numbers for own in weights[number])
                    database.executemany("INSERT INTO sides (row, weight) VALUES (?, ?)", sides)
                database.execute("INSERT INTO segments VALUES (?, ?, ?, ?)", (first, len(numbers), file, id))
                self._store_source(known._replace(rows=numbers.stop, digest=digest.hexdigest()), database)
            first += len(numbers)
        self._read_contents()
        if truncated := self._truncated:
            log.warning(f"{truncated:,} long texts were truncated to the prompt's end and the answer's start")
        return len(records) - start

    def _weights_of(self, corpus: Corpus, number: int) -> list[float]:
        if not self.weighting.is_rated:
            return self.weighting.fixed_weights
        return self.weighting.weights(corpus.example(number)) if number in corpus.rows else []

    def _refuse_repeats(self, corpus: Corpus) -> None:
        """Adding a cleaned copy of the corpus would index most rows twice, and would remove none."""
        numbers = sample(list(corpus.rows), _COMPARED_ROWS, "repeats")
        texts = {json.dumps(list(map(plain_text, corpus.answers([number])))) for number in numbers}
        query = "SELECT count(DISTINCT words) FROM rows WHERE words IN (SELECT value FROM json_each(?))"
        with self._database() as database:
            (repeated,) = database.execute(query, (json.dumps(list(texts)),)).fetchone()
        if 2 * repeated > len(texts):
            raise InputError(
                f"Most rows of {corpus.table.source} are in the index already, from another file. To index it "
                "separately, run a recipe with it as `data.train` and this run as `encoder`."
            )

    def _write_segment(
        self, first: int, corpus: Corpus, weights: dict[int, list[float]], progress: Progress
    ) -> tuple[str | None, dict[int, str]]:
        """Dropped and held-out rows get zero vectors. Returns the file's name, and the other rows' texts."""
        indexed = [number for number in weights if number in corpus.rows]
        if not indexed:
            return None, {}
        answers, start, total = corpus.answers(indexed), min(weights), len(corpus.table.records)
        vectors = self._embed(
            answers, lambda done: progress("Index", start + done * len(indexed) // len(answers), total)
        )
        is_embedded = [number in corpus.rows for number, own in weights.items() for _ in own]
        places = np.flatnonzero(is_embedded)
        shape = (len(is_embedded), len(places))
        spread = sparse.csr_array((np.ones(len(places), np.float32), (places, range(len(places)))), shape)
        name = f"{first:010}.{'npz' if sparse.issparse(vectors) else 'npy'}"
        with replacing(self._folder / name) as temporary, temporary.open("wb") as file:
            if sparse.issparse(vectors):
                sparse.save_npz(file, spread @ vectors, compressed=False)
            elif np.abs(vectors).max() <= np.finfo(np.float16).max:
                np.save(file, (spread @ vectors).astype(np.float16))
            else:
                raise TrainingError("The encoder's vectors are not finite in fp16. Its weights may be damaged.")
        progress("Index", start + len(weights), total)
        texts = map(plain_text, answers)
        return name, {number: json.dumps(list(islice(texts, len(weights[number])))) for number in indexed}

    def _embed(self, answers: list[Example], progress: OnProgress) -> Vectors:
        """Divides the answers among the job's workers, which load the same embedder from the run folder."""
        size = -(-len(answers) // processes.worker_count())
        shares = [answers[start : start + size] for start in range(0, len(answers), size)]
        own = partial(self._embedder.embed_counting, progress=lambda done: progress(done * len(answers) // size))
        parts, truncated = zip(*processes.spread(EMBED, own, shares), strict=True)
        self._truncated += sum(truncated)
        return stacked(parts)

    def scores(self, queries: Vectors) -> NDArray[np.float32]:
        """[queries, sides of all rows], summed in fp32."""
        scores, starts = np.zeros((queries.shape[0], self._weights.shape[1]), np.float32), self._weights.indptr
        for segment in self._segments:
            if segment.file:
                own = slice(starts[segment.first], starts[segment.first + segment.rows])
                scores[:, own] = self._products(self._load(segment), queries)
        return scores

    def row_scores(self, sides: NDArray[np.float32]) -> NDArray[np.float32]:
        """One query's `scores`, summed for each row with the weights of its sides."""
        scores: NDArray[np.float32] = self._weights @ sides
        return scores

    def side(self, row: IndexedRow, at: int) -> dict[str, Any]:
        """The text of one of a row's sides, and what it is called."""
        return row.texts[at].as_json() | self.weighting.side(float(self._weights.data[row.sides][at]))

    def segments(self) -> Iterator[tuple[sparse.csr_array, Vectors]]:
        """For each segment, the [rows, sides] weights of its indexed rows, and the vectors of those sides."""
        for segment in self._segments:
            if segment.file:
                numbers = segment.first + np.flatnonzero(self.is_indexed[segment.first :][: segment.rows])
                own = self._weights[numbers]
                weights = sparse.csr_array((own.data, np.arange(own.nnz), own.indptr))
                yield weights, self._vectors_in(segment, own.indices)

    def first_vector(self, row: IndexedRow) -> Vectors:
        """[1, width]: that of the row's first side."""
        segment = next(own for own in reversed(self._segments) if own.first <= row.number)
        return self._vectors_in(segment, np.array([row.sides.start]))

    def _vectors_in(self, segment: _Segment, sides: NDArray[Any]) -> Vectors:
        return self._load(segment)[sides - self._weights.indptr[segment.first]].astype(np.float32)

    def _load(self, segment: _Segment) -> Any:
        file = self._folder / str(segment.file)
        try:
            return sparse.load_npz(file) if file.suffix == ".npz" else np.load(file, mmap_mode="c")
        except (OSError, ValueError, EOFError, BadZipFile) as error:
            raise damaged(self._folder, error) from error

    def _products(self, stored: Any, queries: Vectors) -> Any:
        if sparse.issparse(stored):
            return (stored @ queries.T).toarray().T
        # In chunks that fit the CPU's cache, and with torch, which converts fp16 several times faster than numpy.
        parts, asked = torch.from_numpy(stored).split(_CHUNK_ROWS), torch.from_numpy(queries)
        return torch.cat([part.float() @ asked.T for part in parts]).numpy().T

    def top_rows(
        self, sides: NDArray[np.float32], among: NDArray[np.bool_], count: int, sign: int = 1
    ) -> list[dict[str, Any]]:
        """Of the rows that `among` marks, the highest by one query's `scores`, or with `sign` -1 the lowest.

        Each is shown with the side that did most to move its score from 0.
        """
        scores = self.row_scores(sides)[among]
        top, found = top_indices(sign * scores, count), []
        for row, score in zip(self.rows(np.flatnonzero(among)[top].tolist()), scores[top], strict=True):
            side = int((np.sign(score) * self._weights.data[row.sides] * sides[row.sides]).argmax())
            entry = {"row": row.number, "file": row.file, "line": row.line, "item": row.item}
            entry |= {"score": float(score), "percentile": 100 * float(np.mean(scores <= score))}
            found.append(entry | self.side(row, side))
        return found

    def rows(self, numbers: Sequence[int]) -> list[IndexedRow]:
        query, rows = "SELECT source, file, line, words FROM rows WHERE number = ?", []
        with self._database() as database:
            for number in numbers:
                id, file, line, stored = database.execute(query, (number,)).fetchone()
                source, numbered = self.origins[id]
                item = int(numbered.searchsorted(number)) + 1
                texts = [PlainText(*side) for side in json.loads(stored)]
                sides = slice(*self._weights.indptr[number : number + 2])
                rows.append(IndexedRow(number, file or name_of(source), line, item, texts, sides))
        return rows

    def fields(self) -> Iterator[dict[str, str]]:
        """Each row's text and number fields, by lower-case name. `file` is added unless the row has its own."""
        with self._database() as database:
            for id, file, fields in database.execute("SELECT source, file, fields FROM rows ORDER BY number"):
                yield {"file": file or name_of(self.origins[id][0])} | json.loads(fields)

    @contextmanager
    def _database(self) -> Iterator[sqlite3.Connection]:
        address = (self._folder / "index.sqlite").resolve().as_uri() + "?mode=rw"
        try:
            with closing(sqlite3.connect(address, uri=True, timeout=60)) as database, database:
                yield database
        except sqlite3.Error as error:
            if error.sqlite_errorcode in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_READONLY, sqlite3.SQLITE_BUSY):
                raise OSError(f"The index {self._folder} cannot be written to: {error}.") from error
            raise damaged(self._folder, error) from error


def _changed(source: Source) -> InputError:
    return InputError(
        f"The rows of {name_of(source)} have changed since they were indexed, so the index would point to the "
        "wrong lines. Restore the file, or run the recipe with a new `output`."
    )


def _scalar_fields(record: Record) -> str:
    fields = record.fields if isinstance(record.fields, dict) else {}
    plain = {name: value for name, value in fields.items() if isinstance(value, str | int | float)}
    return json.dumps({field_key(name): str(value)[:_LONGEST_VALUE] for name, value in plain.items()})


def stacked(parts: Sequence[Vectors]) -> Vectors:
    return sparse.vstack(parts, "csr") if sparse.issparse(parts[0]) else np.concatenate(parts)


def top_indices(scores: NDArray[Any], count: int) -> NDArray[np.int64]:
    """The positions of the highest scores, highest first."""
    top = np.sort(np.argpartition(-scores, min(count, len(scores)) - 1)[:count])
    return top[np.argsort(-scores[top], kind="stable")]

"""`Attributor`: scores, explains, selects and audits the rows in a finished attribution run's index."""

import json
import logging
import os
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self
from unicodedata import normalize

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import sparse

from attribution.config import AttributionRecipe
from attribution.corpus import Corpus, PlainText, columns_in, read_corpus
from attribution.counts import checked, number_of
from attribution.embedder import Vectors, constant_scores
from attribution.explained import finished_run
from attribution.index.highlights import highlights
from attribution.index.queries import Queries, Query, QueryReader
from attribution.index.standing_out import QueryScores, StandoutFinder, closeness
from attribution.index.storage import Index, top_indices
from attribution.labels.lds import pool
from attribution.methods.base import load_embedder
from lmbase.data.formats.writers import copy_rows, file_name
from lmbase.data.records import field_key
from lmbase.data.rows import LABELLED
from lmbase.data.sources import read, stamp_of
from lmbase.errors import InputError, suggest
from lmbase.models.loading import load_renderer
from lmbase.progress import Progress
from lmbase.runs import ENCODER, INDEX, Run, writing

log = logging.getLogger(__name__)
Scores = NDArray[np.float32]
# The most scores that are held in memory at once, however many queries there are.
_BLOCK = 2**25


class _Scored(NamedTuple):
    query: Query
    vector: Vectors  # [1, width]: that of its answer, minus that of its contrast
    scores: QueryScores
    rows: Scores  # for every row, indexed or not


class Attributor:
    """Scores a corpus's rows. The higher the score, the more training on the row lowers the query's loss.

    `queries` is a list of queries or the path of a data file. A query is `{"prompt": ..., "completion": ...}`, or
    a row in any layout that `sft` reads. If it has no answer, the model writes one. If it has a second answer
    under `instead_of`, or is a preference pair, it scores the first answer minus the second. Rows are numbered
    from 0, in the order in which they were read.
    """

    def __init__(self, run: Run, trust_remote_code: bool, /) -> None:
        """Internal. Call `load`."""
        self._run = run
        self._recipe = recipe = AttributionRecipe.model_validate(run.record["recipe"])
        assert recipe.data
        self._data = recipe.data
        self._embedder = load_embedder(recipe, run.path / ENCODER, trust_remote_code)
        self._index = Index(run.path / INDEX, self._embedder)
        self._index.check_sources()
        self._reader = QueryReader(run, trust_remote_code)
        self._standouts = StandoutFinder(self._index)

    @classmethod
    def load(cls, run: str | os.PathLike[str] | Run, *, trust_remote_code: bool = False) -> Self:
        """Opens a finished attribution run, given as its folder or as a `Run`."""
        return cls(finished_run(run.path if isinstance(run, Run) else run), trust_remote_code)

    @property
    def trust(self) -> str:
        """A few sentences on how far to trust the scores, with the held-out LDS if the run measured it."""
        return str(self._run.metrics["verdict"])

    def scores(self, queries: Queries) -> Scores:
        """Returns [queries, rows]. A rejected or bad answer counts negatively. A row that is left out scores 0."""
        return np.stack([scored.rows for scored in self._each(queries)])

    def group_scores(self, queries: Queries, groups: Sequence[Sequence[int]]) -> Scores:
        """Returns [queries, groups], where each group is a list of row numbers.

        Use it to compare groups of equal size. For groups of different sizes, use `explain` with `by`.
        """
        members = [self._members(group) for group in groups]
        if len(set(map(len, groups))) > 1 and self._embedder.sharpness is not None:
            log.warning("The groups differ in size, but a group's score is a weighted mean, which ignores size")
        rows = (torch.from_numpy(scored.rows) for scored in self._each(queries))
        pooled = [[pool(row[group], self._embedder.sharpness) for group in members] for row in rows]
        return np.array(pooled, np.float32)

    def explain(
        self, queries: Queries, *, top: int = 5, by: str | None = None, highlight: bool = False
    ) -> list[dict[str, Any]]:
        """Returns a dict per query, with the `top` rows that support its answer under `most` and `least`.

        `stands_out` is false if no row is notably close to the answer. `by` names a column of the corpus, or
        `file`. It adds `influence`: the scores summed per value in it. `highlight` adds `highlights` to each row
        of `most`: the character ranges of the words that its score depends on.
        """
        _check_count(top, "top")
        column = None if by is None else self._column(by)
        explanations = []
        for query, vector, found, rows in self._each(queries):
            scores, among = rows[self._index.is_indexed], self._index.is_indexed
            explanation: dict[str, Any] = query.as_json() | {"stands_out": len(self._standouts(found)) > 0}
            for name, sign in (("most", 1), ("least", -1)):
                explanation[name] = self._index.top_rows(found.sides, among, top, sign) if rows.any() else []
            for row in explanation["most"] if highlight else ():
                text = PlainText(row["prompt"], row["completion"])
                row["highlights"] = highlights(text, partial(self._scores_of_texts, vector))
            explanations.append(explanation | ({"influence": _influence(scores, *column)} if column else {}))
        return explanations

    def select(self, queries: Queries, count: int | str) -> list[int]:
        """Returns the numbers of the rows that rank highest for any one of the queries, best first.

        `count` is their number, a percentage such as `"10%"`, or `"auto"` for those that stand out.
        """
        numbers = np.flatnonzero(self._index.is_indexed)
        wanted = number_of(checked(count, "`count`"), len(numbers))
        if wanted and wanted > len(numbers):
            raise InputError(f"Cannot select {wanted} rows, because the index has {len(numbers)}. Ask for fewer.")
        # Among rows of equal rank, the one with the highest z-score for its query comes first.
        best, is_tied = np.full(len(numbers), np.inf), False
        for scored in self._each(queries):
            scores = scored.rows[numbers]
            top = top_indices(scores, wanted) if wanted else self._standouts(scored.scores)
            top = top[: np.argmin(np.append(scores[top] != 0, False))]  # With TF-IDF, the rest tie at 0.
            is_tied |= bool(wanted and len(top)) and (scores >= scores[top[-1]]).sum() > len(top)
            z_scores = (scores[top] - scores.mean()) / (scores.std() or 1)
            best[top] = np.minimum(best[top], np.arange(len(top)) + 0.5 - np.arctan(z_scores) / np.pi)
        if not (found := int(np.isfinite(best).sum())):
            raise InputError(
                "No row supports any of these answers, so there is nothing to select. Check the queries."
                if wanted
                else "No row stands out for any of these answers. To take the top rows anyway, give their number."
            )
        if wanted and found < wanted:
            log.warning(f"Only {found} rows are selected, as the rest have nothing in common with any query")
        if is_tied:
            log.warning("The last selected row ties with an unselected one, so their order in the corpus decided")
        return [int(number) for number in numbers[top_indices(-best, min(wanted or found, found))]]

    def audit(self, *, top: int | None = None) -> dict[str, Any]:
        """Ranks the rows by how likely each is to be a flipped preference, a wrong answer or a duplicate.

        `rows` has the `top` rows, or all of them, worst first. Each has a `score` from 0 to 1 and a `reason`.
        `suspects` counts the rows that score at least 0.5, and `verdict` says how well the checks work here.
        """
        from attribution.audit.ranking import audit  # Queries do not need its libraries.

        if top is not None:
            _check_count(top, "top")
        return audit(self._index, self._embedder, top)

    def rows(self, rows: Sequence[int]) -> list[dict[str, Any]]:
        """Returns the `row`, `file`, `line`, `prompt` and `completion` of each of these rows.

        Of several answers, `completion` is the best. A labelled one also has its `side`, `good` or `bad`. Dropped
        and held-out rows are skipped.
        """
        is_labelled = self._index.weighting.kind == LABELLED
        return [
            {"row": row.number, "file": row.file, "line": row.line}
            | (self._index.side(row, 0) if is_labelled else row.texts[0].as_json())
            for row in self._index.rows(self._members(rows).tolist())
        ]

    def write(self, rows: Sequence[int], to: str | os.PathLike[str], *, drop: bool = False) -> tuple[int, int]:
        """Writes these rows in the corpus's own format. With `drop`, it writes every other row instead.

        If the index holds several files, `to` is a folder. Returns the row counts (written, total).
        """
        if len(rows) or not drop:
            self._members(rows)
        self._index.check_sources()
        origins, written, total = self._index.origins, 0, 0
        for gone in (source for source, _ in origins if isinstance(source, str) and not stamp_of(source)):
            raise InputError(f"{gone} is missing. If it moved, run `trimtab index {self._run.path} NEW_PATH`.")
        for place, (source, numbers) in enumerate(origins, 1):
            name = f"{place}-{file_name(source)}"
            named = set(np.flatnonzero(np.isin(numbers, rows)).tolist())
            counts = copy_rows(source, named, Path(to) / name if len(origins) > 1 else Path(to), drop=drop)
            written, total = written + counts[0], total + counts[1]
        if columns := self._data.columns:
            shown = json.dumps(columns, ensure_ascii=False)
            log.warning(f"The copy keeps its field names. To train on it, set `data.columns: {shown}` again")
        return written, total

    def add(self, file: str | os.PathLike[str], progress: Progress | None = None) -> int:
        """Indexes another file, or the rows appended to an indexed one. Returns the number of rows added."""
        config = self._data.model_copy(update={"train": str(Path(file).resolve()), "limit": None})
        model = self._reader.locate_model() if self._recipe.reads_gradients else None
        columns = columns_in(read(config.train, 1)[0], config.columns)
        raw = read_corpus(config.model_copy(update={"columns": columns}), (self._index.weighting.kind,))
        corpus = Corpus(raw, load_renderer(model, config) if model else None)
        corpus.data_report.show()
        with writing(self._run.path) as folder:
            self._index = Index(self._run.path / INDEX, self._embedder)  # Another process may have added to it.
            folder.note_move({})  # The index is about to store a path from here.
            added = self._index.add(corpus, progress or (lambda *_: None))
            self._standouts = StandoutFinder(self._index)
            folder.log("added", source=config.train, rows=added)
        return added

    def _each(self, queries: Queries) -> Iterator[_Scored]:
        asked, step, alike = self._reader.read(queries), max(_BLOCK // len(self._index), 1), 0
        if denied := sum(query.is_only_extended for query in asked):
            log.warning(
                f"In {denied} of {len(asked)} queries, the second answer only adds words to the first. The "
                "first one's own words then cancel out, so the top rows may have nothing to do with it. If it "
                "is meant as a correction, give the right fact rather than a denial of the wrong one"
            )
        for start in range(0, len(asked), step):
            for number, scored in enumerate(self._scored(asked[start : start + step]), start + 1):
                if not np.ptp(scored.rows[self._index.is_indexed]) > 0:
                    if not scored.query.contrast:
                        raise constant_scores(self._recipe.method, f" for query {number}")
                    alike += 1
                yield scored
        if alike:
            which = "the query" if len(asked) == 1 else f"{alike} of the {len(asked)} queries"
            reason = "the two answers agree, or differ only in words that the index lacks"
            log.warning(f"Every row scores 0 for {which}, because {reason}")

    def _scored(self, queries: Sequence[Query]) -> Iterator[_Scored]:
        contrasts = [query.contrast for query in queries if query.contrast]
        vectors, truncated = self._embedder.embed_counting([query.example for query in queries] + contrasts)
        if truncated:
            log.warning(f"{truncated} long queries were truncated to the prompt's end and the answer's start")
        scores, contrast_places = self._index.scores(vectors), iter(range(len(queries), vectors.shape[0]))
        for at, query in enumerate(queries):
            vector, sides = vectors[at : at + 1], scores[at]
            close = closeness(vector, sides) * np.float32(self._embedder.known_share(query.example))
            if query.contrast:
                other = next(contrast_places)
                other = at if query.has_no_difference else other
                vector, sides = vector - vectors[other : other + 1], sides - scores[other]
            yield _Scored(query, vector, QueryScores(sides, close), self._index.row_scores(sides))

    def _scores_of_texts(self, query: Vectors, texts: Sequence[PlainText]) -> Scores:
        products = self._embedder.embed(list(map(self._reader.example, texts))) @ query.T
        return np.ravel(products.toarray() if sparse.issparse(products) else products)

    def _members(self, group: Sequence[int]) -> NDArray[np.int64]:
        """The rows of a group that are indexed."""
        numbers = np.asarray(group)
        is_listed = numbers.ndim == 1 and numbers.dtype.kind in "iu" and len(numbers)
        if not is_listed or numbers.min() < 0 or numbers.max() >= len(self._index):
            raise InputError(f"Give the rows as a list of one or more numbers from 0 to {len(self._index) - 1}.")
        return np.array(numbers[self._index.is_indexed[numbers]], np.int64)

    def _column(self, name: str) -> tuple[list[str], NDArray[np.int64]]:
        """A column's distinct values, ignoring case and outer spaces, and the id of each indexed row's value."""
        ids: dict[str, tuple[int, str]] = {}
        names: set[str] = set()
        key, rows = field_key(name), []
        for fields in self._index.fields():
            names |= fields.keys()
            value = fields.get(key, "").strip()
            rows.append(ids.setdefault(normalize("NFKC", value).casefold(), (len(ids), value))[0])
        if key not in names:
            listed = ", ".join(sorted(names)[:20])
            raise InputError(
                f"The corpus has no text or number column `{name}`. It has: {listed}.{suggest(name, names)}"
            )
        return [value for _, value in ids.values()], np.array(rows)[self._index.is_indexed]


def _check_count(count: int, name: str) -> None:
    if not isinstance(count, int | np.integer) or count < 1:
        raise InputError(f"`{name}` is {count!r}, but must be a whole number of at least 1.")


def _influence(scores: Scores, values: list[str], ids: NDArray[np.int64]) -> list[dict[str, Any]]:
    """Subtracts the corpus's mean score first, because otherwise a sum would mostly reflect the group's size."""
    sizes, sums = np.bincount(ids), np.bincount(ids, scores - scores.mean(dtype=np.float64))
    groups = [
        {"value": value, "rows": int(size), "sum": float(total), "mean": float(total / size)}
        for value, size, total in zip(values, sizes, sums, strict=False)
        if size
    ]
    return sorted(groups, key=lambda group: -group["sum"])

"""The records of a source, the schema of each of its files, and how a record becomes an example."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import chain, groupby
from typing import Any, Self

from lmbase.data import first_release, layouts
from lmbase.data.candidates.ratings import UnreadableRating, has_scores
from lmbase.data.candidates.selection import ONLY_TWO, ONLY_TWO_LABELS, by_threshold, whole_ranking
from lmbase.data.config import Columns, Source
from lmbase.data.messages import Example, single_answer
from lmbase.data.records import Fields, Record, where
from lmbase.data.rows import COMPLETIONS, LABELLED, PREFERENCES, PROMPTS, RANKINGS, DataKind
from lmbase.data.schemas.files import SAMPLE, FileSchema
from lmbase.data.schemas.generations import GenerationSchema, is_generated
from lmbase.data.schemas.prompts import PromptSchema
from lmbase.data.sources import files_of, name_of, read, stream
from lmbase.data.verdicts.spellings import UnreadableVerdict
from lmbase.data.verdicts.turns import with_turn_flags
from lmbase.errors import InputError, LeftOut, RowError


def _kind_among(kinds: Iterable[DataKind]) -> DataKind:
    return next((kind for kind in kinds if kind != PROMPTS), PROMPTS)


class TableSchema:
    """How a source's records are read, all as one kind of data. `example` converts a record."""

    def __init__(
        self,
        source: str,
        records: Iterable[Record],
        columns: Columns,
        kinds: tuple[DataKind, ...],
        own_columns: Mapping[str, Columns] | None = None,
        as_first_release: bool = False,
        label_threshold: float | None = None,
        prompt_template: str | None = None,
    ) -> None:
        """`kinds` are the kinds of data that the caller accepts. `own_columns` replaces `columns` for some files.

        If both pairs and completions are accepted, the table holds pairs only if every file does. Accepting
        `PROMPTS` lets a table of completions also hold files without answers (see `has_answer`). Accepting only
        `PROMPTS` sets every answer aside (see `expected`), and `prompt_template` may then build the prompts.
        `as_first_release` is for the rows of a run that the first release began.
        """
        self.source, self._schemas = source, dict[str, FileSchema]()
        self.as_first_release = as_first_release
        self.kind = _kind_among(kinds)

        def schema_of(file: str, rows: Iterator[Record]) -> FileSchema:
            name, own = file or source, (own_columns or {}).get(file, columns)
            if self.kind == PROMPTS:
                return PromptSchema(name, rows, own, prompt_template)
            rows = chain([first := next(rows)], rows)
            if is_generated(first.fields, own):
                return GenerationSchema(name, rows, own, label_threshold)
            return FileSchema(name, rows, own, needs_labels=self.kind == LABELLED, threshold=label_threshold)

        schemas: Iterable[tuple[str, FileSchema]] = (
            (file, schema_of(file, rows)) for file, rows in groupby(records, key=lambda record: record.file)
        )
        if PREFERENCES in kinds and COMPLETIONS in kinds:
            schemas = list(schemas)
            self.kind = PREFERENCES if all(schema.has_pairs() for _, schema in schemas) else COMPLETIONS
        # A pair also serves as a completion (its chosen answer), as a ranking, and as a good and a bad answer.
        readable = (*kinds, COMPLETIONS, PREFERENCES) if self.kind == COMPLETIONS else (PREFERENCES,)
        for file, schema in schemas:
            schema.choose_layout(readable, self.kind)
            if as_first_release and type(schema) is FileSchema:
                schema.doubts += first_release.doubts(schema.verdicts.read, reads_labels=schema.had_labels)
            self._schemas[file] = schema
        self.fields = list(dict.fromkeys(name for schema in self._schemas.values() for name in schema.found))
        self.unread = list(dict.fromkeys(name for schema in self._schemas.values() for name in schema.unread))
        self.doubts = list(dict.fromkeys(doubt for schema in self._schemas.values() for doubt in schema.doubts))
        self._labels = [schema.labels for schema in self._schemas.values() if schema.labels]
        if len(self._labels) == len(self._schemas) > 0 and not any(labels.field for labels in self._labels):
            raise self._labels[0].missing(source, self.fields)

    @classmethod
    def read(
        cls,
        source: Source,
        limit: int | None,
        columns: Columns,
        kinds: tuple[DataKind, ...],
        *,
        as_first_release: bool = False,
        label_threshold: float | None = None,
        prompt_template: str | None = None,
    ) -> Self:
        parts = source if isinstance(source, list) else []
        own = {f.name: theirs for f in files_of(source) if parts and (theirs := parts[f.part].columns) is not None}
        records = cls._records_of(source, limit, None if _kind_among(kinds) == LABELLED else SAMPLE)
        return cls(
            name_of(source), records, columns, kinds, own, as_first_release, label_threshold, prompt_template
        )

    @staticmethod
    def _records_of(source: Source, limit: int | None, needed_per_file: int | None) -> Iterable[Record]:
        return stream(source, limit, per_file=needed_per_file, warns=True)

    @property
    def uses_threshold(self) -> bool:
        return bool(self._score_thresholds) or any(labels.uses_threshold for labels in self._labels)

    @property
    def _score_thresholds(self) -> list[float]:
        return [own for schema in self._schemas.values() if (own := schema.score_threshold) is not None]

    @property
    def label_fields(self) -> list[str]:
        """Where the labels come from, for messages."""
        scores = [f"the candidates' scores (good from {own:g} up)" for own in self._score_thresholds]
        return list(dict.fromkeys([labels.description for labels in self._labels if labels.field] + scores))

    @property
    def identity(self) -> list[Any]:
        """All that decides how a record is read, as JSON."""
        return [self.kind.name, self.as_first_release, *(schema.identity for schema in self._schemas.values())]

    @property
    def layout(self) -> str:
        """The names of the files' layouts, for messages."""
        use = {COMPLETIONS: ", chosen side", LABELLED: ", as a good and a bad answer"}.get(self.kind, "")
        names = (
            schema.layout.name + use * (schema.layout.kind == PREFERENCES and schema.score_threshold is None)
            for schema in self._schemas.values()
        )
        return "; ".join(dict.fromkeys(names))

    @property
    def is_generated(self) -> bool:
        return all(isinstance(schema, GenerationSchema) for schema in self._schemas.values())

    def has_answer(self, record: Record) -> bool:
        return self._schemas[record.file].layout.kind != PROMPTS

    def has_rejected(self, record: Record) -> bool:
        """Whether the row is written as a preference pair, as opposed to having a pair selected from it."""
        layout = self._schemas[record.file].layout
        return layout.kind == PREFERENCES and not layout.selected

    def expected(self, record: Record) -> str | None:
        """In a table of prompts: the answer that a usable row has itself, or else its `target` field."""
        schema = self._schemas[record.file]
        assert isinstance(schema, PromptSchema)
        return schema.expected(record.fields)

    def as_input(self, record: Record) -> tuple[Example, str | None] | None:
        """The row's own prompt and answer, if `example` does not have that answer."""
        schema = self._schemas[record.file]
        if isinstance(schema, PromptSchema):
            return schema.example(record.fields), schema.expected(record.fields)
        return schema.as_input(record.fields) if isinstance(schema, GenerationSchema) else None

    def example(self, record: Record, *, reads_verdicts: bool = True) -> Example:
        """Without `reads_verdicts`, a bad answer is an example too, such as one that is to be explained."""
        if not isinstance(record.fields, dict):
            raise RowError("the row is not an object with named fields")
        schema = self._schemas[record.file]
        try:
            if isinstance(schema, PromptSchema | GenerationSchema):
                return schema.example(record.fields)
            return self._example(record.fields, schema, reads_verdicts=reads_verdicts)
        except UnreadableVerdict as error:
            raise InputError(f"{self.source}, {where(record)}: {error}") from None
        except UnreadableRating as error:
            if self.kind != RANKINGS and schema.score_threshold is None:
                raise
            raise InputError(f"{self.source}, {where(record)}: {error}. {error.fix}") from None

    def _example(self, raw: Fields, schema: FileSchema, *, reads_verdicts: bool) -> Example:
        row, layout = schema.fields(raw), schema.layout
        # The label comes first, so that no fault of an unrated row counts toward `max_dropped`.
        label = schema.labels.of(raw) if schema.labels and reads_verdicts else None
        row = layouts.checked(row, layout)
        row = first_release.as_read(row, layout) if self.as_first_release else row
        if schema.labels and label is not None:
            example = replace(layouts.last_answer(row, layout), labels=(label,))
            example = with_turn_flags(schema.labels.at_rated_turn(example))
        elif self.kind == RANKINGS:
            example = layout.selected(row, whole_ranking) if layout.selected else layout.convert(row)
            example = with_turn_flags(replace(example, ranks=example.ranks or (0, 1)))
        elif layout.selected and schema.score_threshold is not None and has_scores(row):
            example = with_turn_flags(
                layout.selected(row, partial(by_threshold, threshold=schema.score_threshold))
            )
        else:
            example = self._judged(row, schema) if reads_verdicts else layout.convert(row)
        if layout.kind == PREFERENCES and self.kind == LABELLED and not example.labels:
            remarks = tuple(ONLY_TWO_LABELS if remark == ONLY_TWO else remark for remark in example.remarks)
            example = replace(example, labels=(True, False), scores=(), remarks=remarks)
        elif layout.kind == PREFERENCES and self.kind == COMPLETIONS:
            example = replace(single_answer(example, 0), remarks=())
        return layouts.with_context(example, row, layout)

    def _judged(self, row: Fields, schema: FileSchema) -> Example:
        """The example, unless a verdict leaves it out."""
        if self.as_first_release:
            name, is_good = "label", first_release.verdict(row, reads_labels=schema.had_labels)
        else:
            name, is_good = schema.verdicts.of(row) or ("", None)
        is_single = schema.layout.kind == COMPLETIONS
        if is_good is False and is_single:
            raise LeftOut(f"its `{name}` marks the answer as a bad one, which should not be imitated")
        example = schema.layout.convert(row)
        example = example if self.as_first_release else with_turn_flags(example)
        return replace(example, labels=(True,)) if is_good and is_single else example

    def unread_in(self, record: Record) -> Iterator[str]:
        """The fields of this record that the first rows of its file lacked, and that are not read."""
        schema = self._schemas[record.file]
        if isinstance(record.fields, dict) and not record.fields.keys() <= schema.known:
            yield from filter(schema.is_unread, (str(name) for name in record.fields if name not in schema.known))


class Table(TableSchema):
    """A schema that keeps all its records in memory."""

    def __init__(self, source: str, records: Iterable[Record], *args: Any, **options: Any) -> None:
        self.records = list(records)
        super().__init__(source, self.records, *args, **options)

    @staticmethod
    def _records_of(source: Source, limit: int | None, needed_per_file: int | None) -> Iterable[Record]:
        return read(source, limit)

    @classmethod
    def of(cls, schema: TableSchema, records: list[Record]) -> Self:
        """Some of the records of a source whose schema is known."""
        table = cls.__new__(cls)
        vars(table).update(vars(schema), records=records)
        return table

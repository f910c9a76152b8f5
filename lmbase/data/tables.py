"""The records of a source, together with the layout of each of its files.

A file's layout is recognised from its first rows, after `data.columns` and the usual aliases have been applied to
their field names. Fields that the layout does not read are reported, so that nothing is ignored silently.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, groupby, islice, pairwise
from pathlib import Path
from typing import Any, Self

from lmbase.data import first_release, layouts
from lmbase.data.candidates.ratings import RATINGS, check_numbering
from lmbase.data.config import Columns, Source, named_in
from lmbase.data.formats.readers import suffix_of
from lmbase.data.layouts import ALIASES, CONTEXT, LAYOUTS, PROMPT_FIELDS, Layout
from lmbase.data.messages import Example, is_transcript, single_answer
from lmbase.data.records import Fields, Record, field_key, where
from lmbase.data.rows import COMPLETIONS, LABELLED, PREFERENCES, PROMPTS, RANKINGS, DataKind
from lmbase.data.sources import files_of, name_of, read, stream
from lmbase.data.verdicts.labels import FileLabels
from lmbase.data.verdicts.rows import FileVerdicts
from lmbase.data.verdicts.spellings import UnreadableVerdict, is_guess
from lmbase.data.verdicts.turns import with_turn_flags
from lmbase.errors import InputError, LeftOut, RowError, suggest

_SAMPLE = 100  # rows
# A field with one of these names is probably part of the example, so there is a warning if it is not read.
_LIKELY_CONTENT = {"input", "context", "history", "label", "thinking", *RATINGS}
_WIDEST_WRAP, _SENTENCE_ENDS = 120, tuple(".!?:;\"')]}”’»。！？」।؟")  # noqa: RUF001


def _layouts_of(*kinds: DataKind) -> list[Layout]:
    return [layout for layout in LAYOUTS if layout.kind in kinds]


_ANSWERS = [layout for layout in _layouts_of(COMPLETIONS) if layout.needs != ("text",)]  # one, to a prompt


class _FileSchema:
    """How one file's fields map to Trimtab's names, and which layout they fit."""

    def __init__(
        self, name: str, rows: Iterator[Record], columns: Columns, *, needs_labels: bool, threshold: float | None
    ) -> None:
        """It reads the first of the `rows`, or all of them to find their labels."""
        records = list(islice(rows, _SAMPLE))
        self._name, self._columns = name, {str(ours): theirs for ours, theirs in columns.items()}
        self._rows = [record.fields for record in records if isinstance(record.fields, dict)]
        self.found = list(dict.fromkeys(str(name) for row in self._rows for name in row))
        self._listed = ", ".join(map(repr, self.found[:20])) or "none"
        self._is_wrapped = suffix_of(Path(name)) == ".txt" and _is_wrapped(records)
        self._columns.pop("ignore", None)  # Its fields are taken, and given to nothing.
        self._taken = {field_key(name) for theirs in columns.values() for name in named_in(theirs)}
        known = set(map(field_key, self.found))
        named = self._columns.pop("label", None) if needs_labels else None  # Only later rows may have it.
        needed = (own for names in self._columns.values() for own in named_in(names))
        if absent := [own for own in needed if field_key(own) not in known]:
            raise InputError(
                f"`data.columns` names {absent[0]!r}, but the fields of {name} are: {self._listed}."
                + suggest(absent[0], self.found)
            )
        names = known - self._taken | self._columns.keys()
        inputs = (value for row in self._rows for key, value in row.items() if field_key(key) == "input")
        is_text = all(isinstance(value, str | None) for value in inputs)
        self._input_is_prompt = is_text and "input" in names and not names & PROMPT_FIELDS
        self._has_passages = False
        self._mapped = list(map(self.fields, self._rows))
        if "input" in self._columns and all(_passages(row.get("input", [])) is not None for row in self._mapped):
            self._has_passages = True
            self._mapped = list(map(self.fields, self._rows))
        self.labels: FileLabels | None = None
        if needs_labels and (not self.has_pairs() or (named and field_key(str(named)) in known)):
            self.labels = FileLabels(
                name, chain(records, rows), (named and str(named)) or None, self._taken, threshold
            )

    def fields(self, raw: Mapping[str, Any]) -> Fields:
        given = {field_key(str(name)): value for name, value in raw.items() if value is not None}
        row = {name: value for name, value in given.items() if name not in self._taken}
        if isinstance(nested := row.get("input"), dict):  # OpenAI's pairs have their messages and tools there.
            row |= {field_key(name): value for name, value in nested.items() if value is not None}
        for ours, theirs in self._columns.items():
            values = [given.get(field_key(name)) for name in named_in(theirs)]
            row[ours] = values if isinstance(theirs, list) else values[0]
            if row[ours] is None:
                del row[ours]
        for ours, others in ALIASES.items():
            for other in others if ours not in self._columns else ():
                if other in row:
                    row.setdefault(ours, row[other])
        if self._has_passages and (joined := _passages(row.get("input"))) is not None:
            row["input"] = joined
        if self._input_is_prompt and "input" in row:
            row["instruction"] = row.pop("input")
        return row

    def _best_fit(self, options: Sequence[Layout]) -> Layout | None:
        """The layout that fits the most rows. For each row, a layout that uses all the `columns` is preferred."""
        ordered = sorted(options, key=lambda layout: bool(self._unused_columns(layout)))
        fits = Counter(next((layout for layout in ordered if layout.fits(row)), None) for row in self._mapped)
        return next((layout for layout, _ in fits.most_common() if layout), None)

    def has_pairs(self) -> bool:
        """Whether pairs are at least as common as rows with one answer."""
        answered = _layouts_of(COMPLETIONS, PREFERENCES)
        kinds = [{layout.kind for layout in answered if layout.fits(row)} for row in self._mapped]
        return sum(PREFERENCES in fitting for fitting in kinds) >= max(kinds.count({COMPLETIONS}), 1)

    def _unused_columns(self, layout: Layout) -> list[str]:
        label = ("label",) * (layout.kind == COMPLETIONS)
        return [ours for ours in self._columns if ours not in layout.needs + layout.takes + CONTEXT + label]

    def choose_layout(self, options: Sequence[Layout], kind: DataKind) -> None:
        """Then forgets the first rows, since a source may have thousands of files."""
        if (layout := self._best_fit(options)) is None:
            raise InputError(
                f"{self._name} is in no layout that this task reads. Its fields are: {self._listed}. "
                + self._advice(kind)
            )
        if unused := self._unused_columns(layout):
            raise InputError(
                f"`data.columns.{unused[0]}` has no effect: {self._name} is read as '{layout.name}' "
                f"({' + '.join(layout.needs)}). Remove it, or also map the other fields of the layout you meant."
            )
        if "votes" in layout.takes:
            check_numbering(self._name, self._mapped)
        self.layout, self.had_labels = layout, first_release.reads_labels(self._mapped, layout)
        used = [name for name in layout.needs + layout.takes + CONTEXT if name != "label"]
        self._content = {*used, *(other for name in used for other in ALIASES.get(name, ()))}
        named = self._columns.get("label")
        judged = [] if self.labels else self._mapped
        self.verdicts = FileVerdicts(judged, layout, self._content, str(named) if named else None)
        if self.labels:
            self.labels.choose_field()
        self._note_unread(layout, used)
        self._rows, self._mapped = [], []
        self.identity = [layout.name, self.found, self._columns, sorted(self._taken), self.verdicts.identity]
        self.identity += [self.labels.identity] if self.labels else []
        self.identity += ["passages"] * self._has_passages

    def _note_unread(self, layout: Layout, used: list[str]) -> None:
        found = set(map(field_key, self.found)) - self._taken
        names = ([name for name in (ours, *ALIASES.get(ours, ())) if name in found] for ours in used)
        read = {own[0] for ours, own in zip(used, names, strict=True) if own and ours not in self._columns}
        nested = {"input"} if "messages" in used and "messages" not in found else set()
        verdicts = {self.labels.field} if self.labels and self.labels.field else self.verdicts.read
        read |= self._taken | nested | verdicts | {name.partition(".")[0] for name in verdicts}
        self.known = {*self.found}
        self.unread = [name for name in self.found if field_key(name) not in read]
        filled = [name for name in self.unread if any(row.get(name) not in (None, "", []) for row in self._rows)]
        likely = _LIKELY_CONTENT | (set() if "messages" in used else PROMPT_FIELDS)
        ignored = f"is not read, because the layout '{layout.name}' does not use it"
        self.doubts = [f"the field `{name}` {ignored}" for name in filled if field_key(name) in likely]
        self.doubts += [
            f"the field `{name}` is not read as a verdict, so every row is trained on, whatever its `{name}`"
            for name in self.verdicts.passed_over
            if name not in likely
        ]
        self.doubts += self.labels.doubts if self.labels else []
        if self._is_wrapped:
            self.doubts.append(
                "its lines seem to break in the middle of sentences, and each line is a row that ends in EOS; to "
                "read paragraphs, set `data.train: [{dataset: FILE, sample_by: paragraph}]`, or `document` for "
                "whole files"
            )
        first = self._mapped[0].get("chosen")
        if layout.needs == PREFERENCES.roles and filled and isinstance(first, str) and not is_transcript(first):
            self.doubts.append(
                "there is no `prompt` field, so the text that chosen and rejected both start with is the prompt; "
                f"if it is in {', '.join(map(repr, filled[:5]))} instead, map that field in `data.columns`"
            )

    def is_unread(self, name: str) -> bool:
        key = field_key(name)
        return key not in self._content | self._taken and is_guess(key)

    def _advice(self, kind: DataKind) -> str:
        if kind == LABELLED:
            return (
                "A labelled answer needs prompt + completion + label. Map your fields in `data.columns`, as in "
                "{prompt: FIELD, completion: FIELD, label: FIELD}."
            )
        if kind not in (PREFERENCES, RANKINGS):
            return "Map your fields in `data.columns`, as in {prompt: FIELD, completion: FIELD} or {text: FIELD}."
        advice = (
            "A pair needs prompt + chosen + rejected. Map your fields in `data.columns`, as in {prompt: FIELD, "
            "chosen: FIELD, rejected: FIELD}, or {candidates: [FIELD, FIELD]} with `scores`, `ranks`, `votes` or "
            "`comparisons`."
        )
        if not (layout := self._best_fit(_layouts_of(COMPLETIONS))):
            return advice
        labels = FileLabels(self._name, (Record(0, row) for row in self._rows), None, self._taken, None)
        if (named := self._columns.get("label") or next(iter(labels.candidates), None)) and layout in _ANSWERS:
            return (
                f"These rows have one answer each, with a label in `{named}`, so they suit `task: kto`. {advice}"
            )
        return f"{advice} These rows have one answer each, so they suit `task: sft`."


def _passages(value: Any, separator: str = "\n\n") -> str | None:
    """A list of passages as one text. A passage may itself be a list of lines. None for anything else."""
    if not isinstance(value, list):
        return None
    is_outer = separator != "\n"
    parts: list[Any] = [_passages(part, "\n") if is_outer and isinstance(part, list) else part for part in value]
    return separator.join(parts) if all(isinstance(part, str) for part in parts) else None


def _is_wrapped(records: Sequence[Record]) -> bool:
    """Whether many lines of a text are nearly as long as the longest, and stop short of a sentence's end."""
    lines = [(record.line, record.fields["text"].rstrip()) for record in records]
    widest = max(len(text) for _, text in lines)
    broken = sum(
        following == number + 1 and len(text) > 0.75 * widest and not text.endswith(_SENTENCE_ENDS)
        for (number, text), (following, _) in pairwise(lines)
    )
    has_sentences = any(mark in text for _, text in lines for mark in (". ", ", ", "。", "，"))  # noqa: RUF001
    return widest <= _WIDEST_WRAP and has_sentences and broken >= max(len(lines) / 3, 2)


def _kind_among(kinds: Iterable[DataKind]) -> DataKind:
    return next((kind for kind in kinds if kind != PROMPTS), COMPLETIONS)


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
    ) -> None:
        """`kinds` are the kinds of data that the caller accepts. `own_columns` replaces `columns` for some files.

        If both pairs and completions are accepted, the table holds pairs only if every file does. Accepting
        `PROMPTS` lets a table of completions also hold files without answers (see `has_answer`).
        `as_first_release` is for the rows of a run that the first release began.
        """
        self.source, self._schemas = source, dict[str, _FileSchema]()
        self.as_first_release = as_first_release
        self.kind = _kind_among(kinds)
        schemas: Iterable[tuple[str, _FileSchema]] = (
            (
                file,
                _FileSchema(
                    file or source,
                    rows,
                    (own_columns or {}).get(file, columns),
                    needs_labels=self.kind == LABELLED,
                    threshold=label_threshold,
                ),
            )
            for file, rows in groupby(records, key=lambda record: record.file)
        )
        if PREFERENCES in kinds and COMPLETIONS in kinds:
            schemas = list(schemas)
            self.kind = PREFERENCES if all(schema.has_pairs() for _, schema in schemas) else COMPLETIONS
        # A pair also serves as a completion (its chosen answer), as a ranking, and as a good and a bad answer.
        readable = (*kinds, COMPLETIONS, PREFERENCES) if self.kind == COMPLETIONS else (PREFERENCES,)
        for file, schema in schemas:
            schema.choose_layout(_ANSWERS if schema.labels else _layouts_of(*readable), self.kind)
            if as_first_release:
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
    ) -> Self:
        parts = source if isinstance(source, list) else []
        own = {f.name: theirs for f in files_of(source) if parts and (theirs := parts[f.part].columns) is not None}
        records = cls._records_of(source, limit, None if _kind_among(kinds) == LABELLED else _SAMPLE)
        return cls(name_of(source), records, columns, kinds, own, as_first_release, label_threshold)

    @staticmethod
    def _records_of(source: Source, limit: int | None, needed_per_file: int | None) -> Iterable[Record]:
        return stream(source, limit, per_file=needed_per_file, warns=True)

    @property
    def uses_threshold(self) -> bool:
        return any(labels.uses_threshold for labels in self._labels)

    @property
    def label_fields(self) -> list[str]:
        """Where the labels come from, for messages."""
        return list(dict.fromkeys(labels.description for labels in self._labels if labels.field))

    @property
    def identity(self) -> list[Any]:
        """All that decides how a record is read, as JSON."""
        return [self.kind.name, self.as_first_release, *(schema.identity for schema in self._schemas.values())]

    @property
    def layout(self) -> str:
        """The names of the files' layouts, for messages."""
        used = (schema.layout for schema in self._schemas.values())
        use = {COMPLETIONS: ", chosen side", LABELLED: ", as a good and a bad answer"}.get(self.kind, "")
        names = (layout.name + use * (layout.kind == PREFERENCES) for layout in used)
        return "; ".join(dict.fromkeys(names))

    def has_answer(self, record: Record) -> bool:
        return self._schemas[record.file].layout.kind != PROMPTS

    def example(self, record: Record, *, reads_verdicts: bool = True) -> Example:
        """Without `reads_verdicts`, a bad answer is an example too, such as one that is to be explained."""
        if not isinstance(record.fields, dict):
            raise RowError("the row is not an object with named fields")
        schema = self._schemas[record.file]
        try:
            return self._example(record.fields, schema, reads_verdicts=reads_verdicts)
        except UnreadableVerdict as error:
            raise InputError(f"{self.source}, {where(record)}: {error}") from None

    def _example(self, raw: Fields, schema: _FileSchema, *, reads_verdicts: bool) -> Example:
        row, layout = schema.fields(raw), schema.layout
        label = (
            schema.labels.of(raw) if schema.labels and reads_verdicts else None
        )  # An unrated row may be broken.
        for name in layout.needs:
            if name not in row:
                raise RowError(f"`{name}` is missing")
        if row.get("image") or row.get("images"):
            raise RowError("the row has images, and Trimtab trains on text only")
        row = layouts.with_turns_parsed(row)
        row = first_release.as_read(row, layout) if self.as_first_release else row
        if label is not None:
            example = replace(with_turn_flags(layouts.last_answer(row, layout)), labels=(label,))
        elif self.kind == RANKINGS:
            example = with_turn_flags(
                layout.rank(row) if layout.rank else replace(layout.convert(row), ranks=(0, 1))
            )
        else:
            example = self._judged(row, schema) if reads_verdicts else layout.convert(row)
        if layout.kind == PREFERENCES and self.kind == LABELLED:
            example = replace(example, labels=(True, False), scores=())
        elif layout.kind == PREFERENCES and self.kind == COMPLETIONS:
            example = replace(single_answer(example, 0), remarks=())
        return layouts.with_context(example, row, layout)

    def _judged(self, row: Fields, schema: _FileSchema) -> Example:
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

    def __init__(self, source: str, records: Iterable[Record], *args: Any) -> None:
        self.records = list(records)
        super().__init__(source, self.records, *args)

    @staticmethod
    def _records_of(source: Source, limit: int | None, needed_per_file: int | None) -> Iterable[Record]:
        return read(source, limit)

    @classmethod
    def of(cls, schema: TableSchema, records: list[Record]) -> Self:
        """Some of the records of a source whose schema is known."""
        table = cls.__new__(cls)
        vars(table).update(vars(schema), records=records)
        return table

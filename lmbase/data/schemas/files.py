"""The layout of one file, and which of its fields are read.

The layout is recognised from the file's first rows, once their fields have Trimtab's names. Fields that the layout
does not read are reported, so that nothing is ignored silently.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any

from lmbase.data import first_release
from lmbase.data.candidates.ratings import RATINGS, check_numbering, has_scores
from lmbase.data.config import Columns, named_in
from lmbase.data.formats.readers import suffix_of
from lmbase.data.layouts import ALIASES, CONTEXT, LAYOUTS, PROMPT_FIELDS, Layout
from lmbase.data.messages import is_transcript
from lmbase.data.records import Record, field_key
from lmbase.data.rows import COMPLETIONS, LABELLED, PREFERENCES, RANKINGS, DataKind
from lmbase.data.schemas.fields import FieldMapping
from lmbase.data.verdicts.labels import FileLabels, likely_label_beside_answers
from lmbase.data.verdicts.rows import FileVerdicts, is_class
from lmbase.data.verdicts.spellings import is_guess
from lmbase.errors import InputError, suggest

SAMPLE = 100  # rows
# A field with one of these names is probably part of the example, so there is a warning if it is not read.
_LIKELY_CONTENT = {"input", "context", "history", "label", "thinking", *RATINGS}
_WIDEST_WRAP, _SENTENCE_ENDS = 120, tuple(".!?:;\"')]}”’»。！？」।؟")  # noqa: RUF001


def _layouts_of(*kinds: DataKind) -> list[Layout]:
    return [layout for layout in LAYOUTS if layout.kind in kinds]


_ANSWERS = [layout for layout in _layouts_of(COMPLETIONS) if layout.needs != ("text",)]  # one, to a prompt


class FileSchema:
    """How one file's fields map to Trimtab's names, and which layout they fit."""

    def __init__(
        self, name: str, rows: Iterator[Record], columns: Columns, *, needs_labels: bool, threshold: float | None
    ) -> None:
        """It reads the first of the `rows`, or all of them to find their labels."""
        records = list(islice(rows, SAMPLE))
        self._name, self._rows = name, [record.fields for record in records if isinstance(record.fields, dict)]
        self.found = list(dict.fromkeys(str(name) for row in self._rows for name in row))
        self._listed = ", ".join(map(repr, self.found[:20])) or "none"
        self._is_wrapped = suffix_of(Path(name)) == ".txt" and _is_wrapped(records)
        self.fields = FieldMapping(columns, self._rows)
        # `FileLabels` looks for its field in every row, since the first ones may all be unrated.
        label = str(self.fields.columns.pop("label", "")) if needs_labels else ""
        known = set(map(field_key, self.found))
        needed = (own for names in self.fields.columns.values() for own in named_in(names))
        if absent := [own for own in needed if field_key(own) not in known]:
            raise InputError(
                f"`data.columns` names {absent[0]!r}, but the fields of {name} are: {self._listed}."
                + suggest(absent[0], self.found)
            )
        self._mapped = list(map(self.fields, self._rows))
        self.labels: FileLabels | None = None
        self.score_threshold = threshold if needs_labels else None  # None unless it labels candidates
        if label or (needs_labels and not self.has_pairs()):
            self.labels = FileLabels(name, chain(records, rows), label, self.fields.taken, threshold, self.fields)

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
        return [ours for ours in self.fields.columns if ours not in layout.needs + layout.takes + CONTEXT + label]

    def choose_layout(self, readable: Sequence[DataKind], kind: DataKind) -> None:
        """Then forgets the first rows, since a source may have thousands of files."""
        options = _ANSWERS if self.labels else _layouts_of(*readable)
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
        if self.score_threshold is not None and not (layout.selected and any(map(has_scores, self._mapped))):
            self.score_threshold = None
        self.layout, self.had_labels = layout, first_release.reads_labels(self._mapped, layout)
        used = [name for name in layout.needs + layout.takes + CONTEXT if name != "label"]
        self._content = {*used, *(other for name in used for other in ALIASES.get(name, ()))}
        named = self.fields.columns.get("label")
        judged = [] if self.labels else self._mapped
        self.verdicts = FileVerdicts(judged, layout, self._content, str(named) if named else None)
        if self.labels:
            self._choose_labels(self.labels)
        self._note_unread(layout, used)
        self._rows, self._mapped = [], []
        self.identity: list[Any] = [
            layout.name,
            self.found,
            self.fields.columns,
            sorted(self.fields.taken),
            self.verdicts.identity,
        ]
        self.identity += [self.labels.identity] if self.labels else []
        self.identity += [self.score_threshold] * (self.score_threshold is not None)
        self.identity += ["passages"] * self.fields.joins_passages

    def _choose_labels(self, labels: FileLabels) -> None:
        labels.choose_field(self._mapped)
        if labels.field and not labels.named and is_class(labels.field, self._mapped, self.layout):
            raise InputError(
                f"{self._name}: the answers repeat `{labels.field}`, so it may be the class to predict and not a "
                "verdict on them. To teach a model the classes, use `task: sft`. If it does say which answers "
                f"are good, set `data.columns.label: {labels.field}`."
            )

    def _note_unread(self, layout: Layout, used: list[str]) -> None:
        found = set(map(field_key, self.found)) - self.fields.taken
        names = ([name for name in (ours, *ALIASES.get(ours, ())) if name in found] for ours in used)
        read = {own[0] for ours, own in zip(used, names, strict=True) if own and ours not in self.fields.columns}
        nested = {"input"} if "messages" in used and "messages" not in found else set()
        verdicts = self.labels.read if self.labels else self.verdicts.read
        read |= self.fields.taken | nested | verdicts | {name.partition(".")[0] for name in verdicts}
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
        if key in self._content | self.fields.taken:
            return False
        return all(key != own.partition(".")[0] for own in self.labels.read) if self.labels else is_guess(key)

    def _advice(self, kind: DataKind) -> str:
        if kind == LABELLED and self.has_pairs():
            return "These rows are pairs, which need no label. Remove `data.columns.label`."
        if kind == LABELLED:
            return (
                "A labelled answer needs prompt + completion + label. Map your fields in `data.columns`, as in "
                "{prompt: FIELD, completion: FIELD, label: FIELD}, or {prompt: FIELD, chosen: FIELD, "
                "rejected: FIELD} for pairs."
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
        named = self.fields.columns.get("label") or likely_label_beside_answers(self._mapped)
        if layout in _ANSWERS and named:
            return (
                f"These rows have one answer each, with a label in `{named}`, so they suit `task: kto`. {advice}"
            )
        return f"{advice} These rows have one answer each, so they suit `task: sft`."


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

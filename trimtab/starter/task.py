"""Chooses the task for a data file, by reading its first rows as each task would."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from lmbase.data.config import Columns, named_in
from lmbase.data.messages import Example
from lmbase.data.records import Record, field_key
from lmbase.data.rows import COMPLETIONS, LABELLED, PREFERENCES, PROMPTS, RANKINGS, DataKind
from lmbase.data.schemas.files import SAMPLE
from lmbase.data.tables import Table
from lmbase.errors import InputError, LeftOut, RowError
from trimtab.starter.columns import free_texts, guess_columns, look_like_a_row
from trimtab.starter.ratings import Judgements

KINDS = {"sft": COMPLETIONS, "bpo": PREFERENCES, "kto": LABELLED, "online": PROMPTS, "generate": PROMPTS}
_ANY = (PREFERENCES, COMPLETIONS, PROMPTS)
_DOCUMENTS = "plain text"  # the layout
_ADD_A_HEADER = "If that is its first row, add a header such as `prompt,completion`. "
_HOW_TO_NAME = (
    "Name them in overrides: `data.columns.prompt=FIELD`, and then one of these.\n"
    "  For one answer: data.columns.completion=FIELD\n"
    "  For a pair whose better answer is always in the same field: data.columns.chosen=FIELD "
    "data.columns.rejected=FIELD\n"
    "  For two answers and a winner, written as 1, 2, or 0 for a tie: 'data.columns.candidates=[FIELD,FIELD]' "
    "data.columns.votes=FIELD\n"
)


class Reading(NamedTuple):
    """One way to read the rows, and the examples that it gives."""

    task: str
    examples: list[Example]
    columns: Columns
    label_threshold: float | None
    unread: list[str]  # fields
    has_rankings: bool = False


class FirstRows:
    def __init__(self, source: str, records: Sequence[Record], given: Mapping[str, Any]) -> None:
        """`given` are the keys of the `data` section that the user has set."""
        self._source, self._records, self._given = source, records, given
        self._rows = [record.fields for record in records if isinstance(record.fields, dict)]
        self._judgements = Judgements(self._rows)

    def choose(self, task: str | None) -> Reading:
        """Without a `task`, it is the one that makes use of the most in the rows."""
        if task and KINDS[task] == PROMPTS:
            return self._read(task, self._given.get("columns", {}))
        columns = self._columns()
        if task == "kto":
            return self._labelled(columns, guesses=True) or self._read(task, columns)
        table = self._any_table(columns)
        if not task and table.kind == PREFERENCES:
            task = "sft" if self._has_single_answers() else "bpo"
        if task == "bpo":
            ranked = self._examples(self._table((RANKINGS,), columns))
            return self._read(task, columns)._replace(has_rankings=any(len(own.answers) > 2 for own in ranked))
        if task:
            return self._read(task, columns)
        if not any(map(table.has_answer, self._records)):
            self._refuse_unread_texts(table)
            return self._read("generate", columns)._replace(unread=table.unread)
        is_judged = bool(self._judgements.rating_field()) or self._has_bad_answers(table)
        return self._labelled(columns, guesses=is_judged and table.layout != _DOCUMENTS) or self._read(
            "sft", columns
        )

    def _has_bad_answers(self, table: Table) -> bool:
        """Whether SFT would leave an answer out, or stop at a rating or at a field that may mark it as bad."""
        for record in self._records:
            try:
                table.example(record)
            except InputError as error:
                if isinstance(error, LeftOut) or not isinstance(error, RowError):
                    return True
        return False

    def _any_table(self, columns: Columns) -> Table:
        try:
            return self._table(_ANY, columns)
        except InputError:
            if columns:  # The error is then about them.
                raise
            names = list(dict.fromkeys(name for row in self._rows for name in row))[:20]
            fields = ", ".join(map(repr, names))
            header = _ADD_A_HEADER if look_like_a_row(names) else ""
            raise InputError(
                f"It is not clear which fields of {self._source} are the prompt and the answer. Its fields are: "
                f"{fields or 'none'}. {header}{_HOW_TO_NAME.rstrip()}"
            ) from None

    def _has_single_answers(self) -> bool:
        """A list of outputs that often has only one is a list of right answers, and no ranking."""
        lists = (value for row in self._rows for name, value in row.items() if field_key(name) == "output")
        singles = sum(isinstance(value, list) and len(value) == 1 for value in lists)
        return singles > len(self._rows) / 4

    def _refuse_unread_texts(self, table: Table) -> None:
        if unread := [name for name in free_texts(self._rows[:SAMPLE]) if name in table.unread]:
            raise InputError(
                f"{self._source} has prompts, and text in {', '.join(map(repr, unread[:8]))}, which may be "
                f"answers. {_HOW_TO_NAME}To have a model answer the prompts instead, add `task=generate`."
            )

    def _columns(self) -> Columns:
        given: Columns = self._given.get("columns", {})
        if given.keys() - {"label", "ignore"}:
            return given
        has_layout = False
        with suppress(InputError):
            table = self._table(_ANY, given)
            has_layout = True
            if table.layout != _DOCUMENTS and any(map(table.has_answer, self._records)):
                return given
        taken = {field_key(name) for own in given.values() for name in named_in(own)}
        rows = [{name: row[name] for name in row if field_key(name) not in taken} for row in self._rows[:SAMPLE]]
        return guess_columns(rows, has_layout=has_layout) | given

    def _labelled(self, columns: Columns, *, guesses: bool) -> Reading | None:
        """The rows as KTO reads them, if some answers are good and some are bad."""
        for own, threshold in [(columns, None), *(self._ways_to_label(columns) if guesses else ())]:
            with suppress(InputError):
                reading = self._read("kto", own, threshold)
                if {label for example in reading.examples for label in example.labels} == {True, False}:
                    return reading
        return None

    def _ways_to_label(self, columns: Columns) -> Iterator[tuple[Columns, float | None]]:
        name = str(columns.get("label", "")) or self._judgements.likely_field()
        if name and field_key(name) != field_key(str(columns.get("completion", ""))):
            named: Columns = columns | {"label": name}
            yield named, None
            yield named, self._judgements.lowest_good(name)

    def _read(self, task: str, columns: Columns, threshold: float | None = None) -> Reading:
        table = self._table((KINDS[task],), columns, threshold)
        if not (examples := self._examples(table)):
            try:
                table.example(self._records[0])
            except RowError as error:
                raise InputError(f"No row of {self._source} can be used. In the first, {error}.") from None
        return Reading(task, examples, columns, threshold, table.unread)

    def _table(self, kinds: tuple[DataKind, ...], columns: Columns, threshold: float | None = None) -> Table:
        threshold, template = self._given.get("label_threshold", threshold), self._given.get("prompt_template")
        return Table(
            self._source, self._records, columns, kinds, label_threshold=threshold, prompt_template=template
        )

    def _examples(self, table: Table) -> list[Example]:
        examples = []
        for record in self._records:
            with suppress(RowError):  # The run reports these rows.
                examples.append(table.example(record))
        return examples

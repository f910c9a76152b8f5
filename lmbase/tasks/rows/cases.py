"""Turns a task's rows into cases, and accounts for each row that is dropped."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import xxhash

from lmbase.data.records import Record, RowNote
from lmbase.errors import RowError
from lmbase.tasks import targets
from lmbase.tasks.metrics import Case
from lmbase.tasks.rows import conversations
from lmbase.tasks.rows.columns import TaskColumns, TaskRow
from lmbase.tasks.rows.scoring import TaskScoring
from lmbase.tasks.rows.tables import Table

_REPEAT, _EXAMPLE = "its input repeats an earlier row's", "its input is one of the task's `examples`"
CONFLICT = f"{_REPEAT}, with another target"
_SURROGATE = re.compile(r"[\ud800-\udfff]")


class SystemFields(NamedTuple):
    """What fills the placeholders of a run's system prompts, by the placeholder's name."""

    fields: Mapping[str, str] = {}  # the row's field
    variables: Mapping[str, str] = {}  # the value, if there is no such field or the row lacks it


class TaskRows(NamedTuple):
    """The usable and the dropped rows of a task's `train`, `test` or `examples`."""

    source: str
    cases: list[Case]
    dropped: list[RowNote]
    fingerprint: str

    @property
    def unusable(self) -> list[RowNote]:
        return [note for note in self.dropped if note.reason not in (_REPEAT, _EXAMPLE)]

    def as_json(self) -> dict[str, Any]:
        return {
            "source": self.source,
            "read": len(self.cases) + len(self.dropped),
            "kept": len(self.cases),
            "dropped": [entry.as_json() for entry in self.dropped],
            "fingerprint": self.fingerprint,
        }


def identity(case: Case) -> tuple[str, ...]:
    """A key that is equal for rows with the same input, even in tasks that name their fields differently."""
    return (*sorted(set(_input_texts(case))), *case.context)


def _input_texts(case: Case) -> tuple[str, ...]:
    return tuple(" ".join(value.split()) for value in case.slots.values())


def _key(case: Case) -> tuple[str, ...]:
    return _input_texts(case) + case.context


class CaseReader:
    """`tools` are those of the rows that have none of their own."""

    def __init__(self, columns: TaskColumns, scoring: TaskScoring, tools: conversations.Tools) -> None:
        self._columns, self._scoring, self._tools = columns, scoring, tools

    def examples(self, table: Table) -> TaskRows:
        return self._part(table[0], [self._case_or_note(record, None) for record in table[1]], ())

    def parts(
        self, tables: Mapping[str, Table], system: SystemFields, examples: Sequence[Case]
    ) -> dict[str, TaskRows]:
        read = {part: [self._case_or_note(row, system) for row in rows] for part, (_, rows) in tables.items()}
        cases = [case for rows in read.values() for case in rows if isinstance(case, Case)]
        # The system prompt's fields are part of a row's identity only if some rows differ in nothing else. So a
        # task usually has the same test rows under every system prompt, and its runs can be compared.
        if len({(_key(case), *case.variables.values()) for case in cases}) > len(set(map(_key, cases))):
            read = {part: [_told_apart(row) for row in rows] for part, rows in read.items()}
        return {part: self._part(tables[part][0], rows, examples) for part, rows in read.items()}

    def _part(self, source: str, rows: Iterable[Case | RowNote], examples: Sequence[Case]) -> TaskRows:
        part, shown = TaskRows(source, [], [], ""), set(map(_key, examples))
        first: dict[tuple[str, ...], Case] = {}
        for row in rows:
            if isinstance(row, RowNote):
                part.dropped.append(row)
            elif examples and (_key(row) in shown or _key(_without_variables(row)) in shown):
                part.dropped.append(RowNote(row.line, _EXAMPLE, row.file))
            elif (earlier := first.setdefault(_key(row), row)) is row:
                part.cases.append(row)
            else:
                is_same = (earlier.targets, earlier.rubric) == (row.targets, row.rubric)
                part.dropped.append(RowNote(row.line, _REPEAT if is_same else CONFLICT, row.file))
        return part._replace(fingerprint=self._fingerprint(part.cases))

    def _fingerprint(self, cases: list[Case]) -> str:
        """Of the targets as they are written, so that it stays the same when a release parses them better."""
        rows: list[Any] = [(case.slots, case.written) for case in cases]
        if self._scoring.function:  # It may read any field.
            rows += [sorted(map(ascii, case.fields.items())) for case in cases]
        rest = [(c.context, sorted(c.variables.items()), self._columns.rubric and c.rubric) for c in cases]
        rows += [rest, self._tools] if self._tools or any(map(any, rest)) else []
        return xxhash.xxh3_128_hexdigest(json.dumps([rows, self._scoring.metric.content]).encode())

    def slot_texts(self, row: TaskRow) -> dict[str, str]:
        values = {name: targets.text_of(row.fields.get(field)) for name, field in self._columns.slots.items()}
        if not any(value.strip() for value in values.values()):
            raise RowError("the input is empty")
        if absent := [field for field in self._columns.slots.values() if field not in row.fields]:
            raise RowError(f"the row has no `{absent[0]}`")
        return values

    def _case_or_note(self, record: Record, system: SystemFields | None) -> Case | RowNote:
        try:
            return self._case(record, system)
        except RowError as error:
            return RowNote(record.line, str(error), record.file)

    def _case(self, record: Record, system: SystemFields | None) -> Case:
        """`system` is None for a few-shot example."""
        columns, scoring = self._columns, self._scoring
        row = columns.read(record.fields) if system else columns.read_example(record.fields)
        values, given = self.slot_texts(row), scoring.given_target(row)
        expected = scoring.targets(given)
        rubric = scoring.rubric(row, has_target=bool(expected)) if system else ""
        if not expected and not rubric and (scoring.metric.needs_target or not system):
            raise RowError("the target is empty")
        tools = conversations.read_tools(row.fields.get(columns.tools)) if columns.tools else ()
        own_system = row.fields["system"] if row.turns else ""
        variables = self._variables(row, system) if system else {}
        around = [own_system, tools, _without_input(row)]
        context = json.dumps(around, ensure_ascii=False, sort_keys=True) if any(around) else ""
        if any(map(_SURROGATE.search, (*values.values(), *expected, *variables.values(), context, rubric))):
            raise RowError("the text is not valid Unicode: it has half of a surrogate pair")
        # The user's function also gets the input and the target that were taken from a conversation.
        taken: dict[str, Any] = {
            name: row.fields.get(name) for name in ("input", "target") if row.turns and name in row.fields
        }
        return Case(
            record.line,
            values,
            expected,
            {**taken, **record.fields} if taken else record.fields,
            record.file,
            tuple(targets.listed(given)),
            turns=tuple(row.turns),
            system=own_system,
            tools=tools or self._tools,
            variables=variables,
            rubric=rubric,
            context=(xxhash.xxh3_128_hexdigest(context.encode()),) if context else (),
            answer=row.answer,
        )

    def _variables(self, row: TaskRow, system: SystemFields) -> dict[str, str]:
        values = dict(system.variables)
        for name, field in system.fields.items():
            if (text := targets.text_of(row.fields.get(field))).strip():
                values[name] = text
            elif name not in values and not (field == "system" and row.turns):
                raise RowError(f"the row has no `{field}` for the system prompt; `variables` can give a default")
            values.setdefault(name, "")
        return values


def _without_input(row: TaskRow) -> list[Any]:
    if len(row.turns) < 2:
        return []
    last = conversations.last_user_turn(row.turns)
    return [
        (
            m["role"],
            " ".join(m["content"].split()) * (at != last),
            [c["function"] for c in m.get("tool_calls", ())],
        )
        for at, m in enumerate(row.turns)
    ]


def _variable_texts(case: Case) -> tuple[str, ...]:
    return tuple(f"{name}={' '.join(text.split())}" for name, text in sorted(case.variables.items()))


def _told_apart(row: Case | RowNote) -> Case | RowNote:
    return row._replace(context=row.context + _variable_texts(row)) if isinstance(row, Case) else row


def _without_variables(case: Case) -> Case:
    return case._replace(context=tuple(text for text in case.context if text not in _variable_texts(case)))

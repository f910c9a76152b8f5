"""A task: its rows, its user prompts and its metric, read and validated."""

import copy
import os
from contextlib import suppress
from textwrap import shorten
from typing import Any, Self

import xxhash
from pydantic import ValidationError

from lmbase.data.messages import Turns, transcript, turn
from lmbase.data.records import Record, commonest
from lmbase.errors import InputError, RowError
from lmbase.section import complaint
from lmbase.tasks import first_release, slots, targets
from lmbase.tasks.config import TaskConfig
from lmbase.tasks.metrics import MAX_DROPPED, NO_CALL, Case, Choice, MetricFunction, Number, ToolCallMatch
from lmbase.tasks.rows import conversations
from lmbase.tasks.rows.cases import CONFLICT, CaseReader, SystemFields
from lmbase.tasks.rows.cases import identity as identity
from lmbase.tasks.rows.columns import TaskColumns, TaskRow
from lmbase.tasks.rows.scoring import TaskScoring
from lmbase.tasks.rows.tables import Rows, by_name, read_tables
from lmbase.tasks.structured import tool_calls

_TEST_SHARE = 1 / 3


class Task:
    """A task to pass to `MetaSPO.run`. Creating one reads and validates its rows.

    Its attributes and methods are internal to Trimtab, and may change.

    Args:
        name: The task's name in the results.
        train: The rows to search on: a file, a list of dicts or a data frame.
        test: The rows to report scores on, in the same forms. Default: a third of `train`.
        metric: A metric's name, or a function `f(reply, row)` that returns a score from 0 to 1, alone or with
            feedback text. It may also be a reward function in TRL's style, or be named as `FILE.py:NAME`.
        **settings: The other keys of a task in a recipe, such as `prompt`, `labels`, `examples` and `tools`.
    """

    is_plain = False  # See `PlainTask`.

    def __init__(
        self,
        name: str,
        *,
        train: Rows | None = None,
        test: Rows | None = None,
        metric: str | MetricFunction | None = None,
        **settings: Any,
    ) -> None:
        self.name = name
        lists = {"train": train, "test": test} | {key: settings.pop(key, None) for key in ("examples", "tools")}
        given = {key: rows for key, rows in lists.items() if rows is not None}
        try:
            named = {"metric": metric, **{key: key for key in given}}
            config = TaskConfig.model_validate({"name": name, **named, **settings})
        except ValidationError as error:
            raise self.error(complaint(error)) from None
        for key, rows in given.items():
            if not isinstance(rows, str | os.PathLike) and not hasattr(rows, "__iter__"):
                raise self.error(f"`{key}` must be a file, a list of dicts or a data frame.")
        self.rubric, self.by_likelihood = config.rubric, config.scoring == "likelihood"
        self._config, self._tables, self.prompts = config, read_tables(name, given), config.prompts
        examples, tools = self._tables.pop("examples", None), self._tables.pop("tools", None)
        fields = [record.fields for _, records in self._tables.values() for record in records]
        self.columns = TaskColumns(config, fields, is_plain=self.is_plain)
        self._scoring = scoring = TaskScoring(config, self.columns, self._readable(fields))
        self.slots, self.function = self.columns.slots, scoring.function
        self.metric_name, self.metric = scoring.name, scoring.metric
        self._reader = CaseReader(self.columns, scoring, self._read_tools(*tools) if tools else ())
        self.given_examples = self._reader.examples(examples) if examples else None
        if self.given_examples and (unusable := self.given_examples.unusable):
            raise self.error(f"some of its `examples` cannot be used.{commonest(unusable)}\nFix or remove them.")
        self.examples = tuple(self.given_examples.cases) if self.given_examples else ()
        self.parts = self._reader.parts(self._tables, SystemFields(), self.examples)
        # Rows that seem to repeat each other may differ in a field that the system prompt will use.
        spare = set(self.columns.names) - {*self.slots.values(), self.columns.target_source, "input"}
        self._check_usable(excused=CONFLICT if spare else None)
        if self.function:
            self.function.check([Record(case.line, case.fields) for case in self.cases])
        scoring.warn_of_targets(self.cases)

    def __repr__(self) -> str:
        return f"Task({self.name!r})"

    @property
    def cases(self) -> list[Case]:
        return [case for part in self.parts.values() for case in part.cases]

    @property
    def is_judged(self) -> bool:
        """Whether a judge grades any of its rows."""
        return any(case.rubric for case in self.cases)

    @property
    def grading_rules(self) -> str:
        """What a score depends on, besides the metric's name and the rows."""
        return self.rubric or self.metric.rules

    def describe(self) -> str:
        """The fields, metric and labels in use, which may have been inferred from the rows."""
        columns = self.columns
        labels = shorten(f": {', '.join(self.metric.labels)}", 200) if self.metric.labels else ""
        fields = " and ".join(f"`{field}`" for field in dict.fromkeys(self.slots.values()))
        text = f"conversations in `{columns.conversation}`" if columns.conversation else f"input {fields}"
        if columns.target and self.metric_name != "json_schema":
            is_turn = columns.target_source == columns.conversation
            text += ", targets from their last turns" if is_turn else f", target `{columns.target}`"
        text += " with decimal commas" * ("," in self._scoring.decimal_marks)
        counts = {
            "rows with tools": sum(bool(case.tools) for case in self.cases),
            "rows judged by their own rubric": sum(case.rubric not in ("", self.rubric) for case in self.cases),
            "few-shot examples": len(self.examples),
        }
        text += "".join(f", {what}: {count:,}" for what, count in counts.items() if count)
        return f"{text}, metric {self.metric_name}{labels}"

    def filling(self, system: SystemFields) -> Self:
        """The task whose cases have a value for each of these placeholders. It leaves this task as it is."""
        task = self
        if system != SystemFields():
            task = copy.copy(self)
            task.parts = self._reader.parts(self._tables, system, self.examples)
        task._check_usable(excused=None)
        return task

    def turns(self, prompt: str, case: Case) -> Turns:
        """The row's messages, without a system message. The user prompt makes the last user turn."""
        asked = slots.fill(prompt, case.slots)
        if not (turns := list(case.turns)):
            return [turn("user", asked)]
        last = conversations.last_user_turn(turns)
        turns[last] = turns[last] | {"content": asked}
        return turns

    def example_turns(self, prompt: str, case: Case, position: int) -> Turns:
        """The row as the few-shot example at this position: its turns, and its target as the assistant's reply."""
        # A number keeps its working, and a letter its brackets. Other targets may be written as codes or objects.
        [text, *_] = case.written if isinstance(self.metric, Number | Choice) else case.targets
        answer = [turn("assistant", case.answer or text)]
        if isinstance(self.metric, ToolCallMatch) and case.tools and text != NO_CALL:
            answer = conversations.calling_turns([call._asdict() for call in tool_calls.parse(text)])
        return conversations.with_new_ids(self.turns(prompt, case) + answer, position)

    def shown(self, prompt: str, case: Case) -> str:
        """The row's input as one text, for the optimizer, the judge and reports."""
        values = "; ".join(f"{{{name}}} is {text}" for name, text in case.variables.items())
        lines = [f"In the system prompt, {values}"] if values else []
        if case.tools:
            lines.append(f"Tools: {targets.text_of([tool['function'] for tool in case.tools])}")
        return "\n\n".join([*lines, transcript(self.turns(prompt, case))])

    def train_and_test(self, seed: int, max_test_rows: int | None) -> tuple[list[Case], list[Case]]:
        def shuffled(part: str) -> list[Case]:
            """Ordered by a hash of the input, so that tasks with the same inputs hold out the same rows."""
            cases = self.parts[part].cases if part in self.parts else []
            return sorted(cases, key=lambda case: xxhash.xxh3_64_digest(ascii((seed, identity(case))).encode()))

        train, test = shuffled("train"), shuffled("test")
        if not test:  # The same third is held out with or without a search, so that scores are comparable.
            held = round(len(train) * _TEST_SHARE)
            train, test = train[held:], train[:held]
        if len(test := test[:max_test_rows]) < 2:
            raise self.error(f"it has {len(test)} test rows, and needs at least 2. Add more rows.")
        return train, test

    def error(self, problem: str) -> InputError:
        return InputError(f"Task {self.name}: {problem}")

    def first_fingerprints(self) -> dict[str, str]:
        """The fingerprint that the first release gave each part."""

        def written(record: Record) -> first_release.WrittenRow:
            row = by_name(record.fields)
            slot_texts: dict[str, str] = {}
            found: list[str] = []
            with suppress(RowError):
                found = targets.listed(row.get(self.columns.target or ""))
                slot_texts = self._reader.slot_texts(TaskRow(row, []))
            return slot_texts, found

        if self.function or self.columns.conversation:  # The first release stored no such task.
            return dict.fromkeys(self._tables, "")
        parts = {part: list(map(written, records)) for part, (_, records) in self._tables.items()}
        return first_release.fingerprints(self._config, parts)

    def _readable(self, fields: list[Any]) -> list[TaskRow]:
        rows, problems = [], []
        for row in fields:
            try:
                rows.append(self.columns.read(row))
            except RowError as error:  # The row is dropped later, with its line.
                problems.append(error)
        if not rows and self.columns.conversation:
            raise self.error(f"no row of `{self.columns.conversation}` can be used. In the first, {problems[0]}.")
        return rows

    def _read_tools(self, source: str, records: list[Record]) -> conversations.Tools:
        try:
            return conversations.read_tools([record.fields for record in records])
        except RowError as error:
            raise self.error(f"in {source}, {error}. Fix it.") from error

    def _check_usable(self, excused: str | None) -> None:
        for part in self.parts.values():
            count = len(part.cases) + len(part.dropped)
            if not part.cases or sum(note.reason != excused for note in part.unusable) > MAX_DROPPED * count:
                raise self.error(
                    f"{len(part.dropped)} of the {count} rows of {part.source} cannot be used."
                    f"{commonest(part.dropped)}\n"
                    f"Fix them, or check `columns`, `labels` and `metric` ({self.describe()})."
                )


class PlainTask(Task):
    """A task of a run that an earlier release began, which must go on sending the same requests.

    Its rows have no conversations, tools or rubrics, braces in a system prompt are text, and a judge's reasons
    are not passed on.
    """

    is_plain = True

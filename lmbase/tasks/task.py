"""A task: its rows, its user prompts and its metric, read and validated."""

import json
import logging
import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from textwrap import shorten
from typing import Any, NamedTuple

import xxhash
from pydantic import ValidationError

from lmbase.data.messages import Message, Turns, turn
from lmbase.data.records import Record, RowNote, commonest
from lmbase.data.sources import read
from lmbase.errors import InputError, RowError, quoted, suggest
from lmbase.rewards.functions import UserFunction
from lmbase.rewards.naming import is_function
from lmbase.section import SettingError, complaint
from lmbase.tasks import answers, first_release, numerals, slots, targets
from lmbase.tasks.config import TaskConfig
from lmbase.tasks.metrics import (
    MAX_DROPPED,
    MAX_LABELS,
    TASK_METRICS,
    Case,
    FromFunction,
    Metric,
    MetricFunction,
    Number,
    guess_metric,
)

log = logging.getLogger(__name__)
Rows = str | os.PathLike[str] | Iterable[Mapping[str, Any]]
_TEST_SHARE = 1 / 3
_REPEAT = "its input repeats an earlier row's"
_SURROGATE = re.compile(r"[\ud800-\udfff]")
_COMMA_AND_UNIT = re.compile(r"-?[\d.]+,\d\d? ?[^\d\s,]{1,6}")
_NAMES = {
    "input": ("input", "question", "prompt", "text"),
    "target": ("target", "targets", "answer", "answers", "label", "output", "completion"),
}


class TaskRows(NamedTuple):
    """The usable and the dropped rows of a task's `train` or `test` data."""

    source: str
    cases: list[Case]
    dropped: list[RowNote]
    fingerprint: str

    def as_json(self) -> dict[str, Any]:
        return {
            "source": self.source,
            "read": len(self.cases) + len(self.dropped),
            "kept": len(self.cases),
            "dropped": [entry.as_json() for entry in self.dropped],
            "fingerprint": self.fingerprint,
        }


class Task:
    """A task to pass to `MetaSPO.run`. Creating one reads and validates its rows.

    Its attributes and methods are internal to Trimtab, and may change.

    Args:
        name: The task's name in the results.
        train: The rows to search on: a file, a list of dicts or a data frame.
        test: The rows to report scores on, in the same forms. Default: a third of `train`.
        metric: A metric's name, or a function `f(reply, row)` that returns a score from 0 to 1, alone or with
            feedback text. It may also be a reward function in TRL's style, or be named as `FILE.py:NAME`.
        **settings: The other keys of a task in a recipe, such as `prompt` and `labels`.
    """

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
        given = {part: rows for part, rows in (("train", train), ("test", test)) if rows is not None}
        named = {"metric": metric, **{part: part for part in given}}
        try:
            config = TaskConfig.model_validate({"name": name, **named, **settings})
        except ValidationError as error:
            raise self.error(complaint(error)) from None
        self.rubric, self.by_likelihood = config.rubric, config.scoring == "likelihood"
        self.prompts = list(dict.fromkeys([config.prompt] if isinstance(config.prompt, str) else config.prompt))
        self._config, self._tables = config, _tables(name, given)
        rows = [record.fields for _, records in self._tables.values() for record in records]
        fields = list(dict.fromkeys(key for row in rows for key in _by_name(row)))
        self._input, self._target = (self._field(role, config.columns, fields) for role in ("input", "target"))
        self.slots = self._find_slots(fields)
        named_labels = config.labels if isinstance(config.labels, dict) else {}
        self._label_of = {answers.fold(target): label for target, label in named_labels.items()}
        self.function = UserFunction(config.metric or "", is_share=True) if is_function(config.metric) else None
        self.metric_name, self.metric = self._metric(config, rows, fields)
        self.metric.prompts = self.prompts
        self._decimal_marks = self._find_decimal_marks(rows, is_inferred=config.metric is None)
        self.parts = {part: self._read_rows(*table) for part, table in self._tables.items()}
        self.examples: tuple[Case, ...] = ()
        if self.function:
            cases = (case for part in self.parts.values() for case in part.cases)
            self.function.check([Record(case.line, case.fields) for case in cases])
        if config.metric is None and isinstance(self.metric, Number):
            self._warn_of_lists()

    def __repr__(self) -> str:
        return f"Task({self.name!r})"

    def describe(self) -> str:
        """The fields, metric and labels in use, which may have been inferred from the rows."""
        labels = shorten(f": {', '.join(self.metric.labels)}", 200) if self.metric.labels else ""
        fields = " and ".join(f"`{field}`" for field in dict.fromkeys(self.slots.values()))
        target = f", target `{self._target}`" if self._target and self.metric_name != "json_schema" else ""
        target += " with decimal commas" * ("," in self._decimal_marks)
        return f"input {fields}{target}, metric {self.metric_name}{labels}"

    @property
    def grading_rules(self) -> str:
        """What a score depends on, besides the metric's name and the rows."""
        return self.rubric or self.metric.rules

    def turns(self, prompt: str, case: Case) -> Turns:
        """The row's messages under a user prompt."""
        return [turn("user", slots.fill(prompt, case.slots))]

    def answer_turn(self, case: Case) -> Message:
        """The row's target as the assistant's reply, for a few-shot example."""
        return turn("assistant", case.targets[0] if self.metric.has_labels else case.written[0])

    def shown(self, prompt: str, case: Case) -> str:
        """The row's input as one text, for the optimizer, the judge and reports."""
        return slots.fill(prompt, case.slots)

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

    def _field(self, role: Any, columns: Mapping[Any, str], fields: list[str]) -> str | None:
        if role not in columns:
            taken = {field.strip().lower() for field in columns.values()}
            return next((name for name in _NAMES[role] if name in fields and name not in taken), None)
        if (field := columns[role].strip().lower()) not in fields:
            raise self.error(f"`columns` names the field {columns[role]}, but the rows have: {_listed(fields)}.")
        return field

    def _find_slots(self, fields: list[str]) -> dict[str, str]:
        """Maps each placeholder of the prompts to the field that fills it."""
        known = dict.fromkeys(("input", "question"), self._input) if self._input else {}
        known |= {field: field for field in fields if field != "input" or not self._input}
        wanted = []
        for prompt in self.prompts:
            found = slots.slots_in(prompt, known)
            if leak := [name for name in found if known[name] == self._target]:
                raise self.error(f"the prompt {quoted(prompt, 60)} reveals the target. Remove {{{leak[0]}}}.")
            if not found and not self._input:
                raise self.error(
                    f"the rows have no `input` field. They have: {_listed(fields)}. Choose one with "
                    "`columns: {input: NAME}`, or put field names in braces in the prompt."
                )
            if not found:
                raise self.error(f"the prompt {quoted(prompt, 60)} has no placeholder. Put {{input}} in it.")
            for name in set(slots.braced(prompt)) - set(found):
                if hint := suggest(name, known):
                    log.warning(f"Task {self.name}: {{{name}}} is not a field, so it is sent as plain text.{hint}")
            if odd := re.search(r"\\n|\{\{\w+\}\}", prompt):
                log.warning(
                    f"Task {self.name}: the prompt's {odd[0]} will keep its backslash or outer braces. Write "
                    "placeholders with single braces. In YAML, \\n is a line break only inside double quotes."
                )
            wanted.append({known[name] for name in found})
        if any(other != wanted[0] for other in wanted):
            raise self.error("its prompts have different placeholders. Use the same ones in every prompt.")
        return {name: field for name, field in known.items() if field in wanted[0]}

    def _metric(self, config: TaskConfig, rows: list[Any], fields: list[str]) -> tuple[str, Metric]:
        if self.function:
            return self.function.label if self.function.file else "function", FromFunction(self.function)
        found = self._all_targets(rows)
        name = config.chosen_metric or ("label" if config.labels or self.by_likelihood else guess_metric(found))
        kind = TASK_METRICS[name]
        if not found and kind.needs_target and not config.pattern:
            raise self.error(
                f"the rows have no `target` field. They have: {_listed(fields)}. Set `columns: {{target: NAME}}`."
            )
        if kind.has_labels:
            return name, kind(self._labels(config, found))
        try:
            metric = kind((), **{key: getattr(config, key) for key in kind.settings})
        except SettingError as error:
            raise self.error(str(error)) from error
        if config.pattern and found:  # A row without a target would otherwise be right whatever it matched.
            metric.needs_target = True
        return name, metric

    def _labels(self, config: TaskConfig, found: list[str]) -> list[str]:
        labels = [label.strip() for label in dict.fromkeys(self._label_of.values()) or config.labels or ()]
        if not all(map(answers.fold, labels)) or len(set(map(answers.fold, labels))) < len(labels):
            raise self.error("`labels` has an empty label, or two that differ only in case or spacing. Remove it.")
        # Each label takes its most common spelling.
        spellings = sorted(Counter(found).items(), key=lambda item: (item[1], item[0]))
        labels = labels or sorted({answers.fold(t): t for t, _ in spellings if answers.fold(t)}.values())
        if not 2 <= len(labels) <= MAX_LABELS:
            raise self.error(
                f"it has {len(labels)} labels, and needs 2 to {MAX_LABELS:,}. Set `labels` or `metric`."
            )
        return labels

    def _all_targets(self, rows: list[Any]) -> list[str]:
        found = []
        for row in rows:
            with suppress(RowError):  # The row is dropped later, with its line.
                found += self._right_answers(_by_name(row).get(self._target or ""))
        return found

    def _right_answers(self, value: Any) -> list[str]:
        found = targets.right_answers(value, self._target or "")
        return [self._label_of.get(answers.fold(text), text) for text in found] if self._label_of else found

    def _find_decimal_marks(self, rows: list[Any], *, is_inferred: bool) -> set[str]:
        """The decimal marks of numeric targets. It warns where a comma may be misread."""
        if not isinstance(self.metric, Number):
            found = self._all_targets(rows) if is_inferred and self.metric_name == "exact" else []
            if with_unit := next(filter(_COMMA_AND_UNIT.fullmatch, found), None):
                log.warning(
                    f"Task {self.name}: targets such as {quoted(with_unit, 40)} are compared as text, so a reply "
                    "with a decimal point is wrong. To compare values, remove the units from the targets."
                )
            return set()
        marks = numerals.decimal_marks(found := self._all_targets(rows))
        if not marks and (unsure := next((t for t in found if "," in t and numerals.is_ambiguous(t)), None)):
            log.warning(
                f"Task {self.name}: the target {unsure} is read as {numerals.number(unsure)}. If its comma is a "
                "decimal mark, write the targets with decimal points."
            )
        return marks

    def _warn_of_lists(self) -> None:
        """Several different numbers are more often one answer, such as a sorted list, than several right ones."""
        cases = (case for part in self.parts.values() for case in part.cases)
        if case := next((case for case in cases if len(set(case.targets)) > 1), None):
            log.warning(
                f"Task {self.name}: the target of row {case.line} is a list, so any one of its numbers is right. "
                "If the whole list is the answer, set `metric: json`."
            )

    def _targets(self, value: Any) -> tuple[str, ...]:
        if self.metric.takes_json:
            found = targets.whole(value)
        else:
            found = self._right_answers(value) if self.metric.needs_target else targets.listed(value)
        return tuple(self.metric.target(numerals.with_decimal_point(text, self._decimal_marks)) for text in found)

    def _fingerprint(self, cases: list[Case]) -> str:
        """Of the targets as they are written, so that it stays the same when a release parses them better."""
        rows: list[Any] = [(case.slots, case.written) for case in cases]
        if self.function:  # It may read any field.
            rows += [sorted(map(ascii, case.fields.items())) for case in cases]
        return xxhash.xxh3_128_hexdigest(json.dumps([rows, self.metric.content]).encode())

    def first_fingerprints(self) -> dict[str, str]:
        """The fingerprint that the first release gave each part."""

        def written(record: Record) -> first_release.WrittenRow:
            slot_texts: dict[str, str] = {}
            found: list[str] = []
            with suppress(RowError):
                found = targets.listed(_by_name(record.fields).get(self._target or ""))
                slot_texts = self._slot_texts(record)
            return slot_texts, found

        if self.function:  # The first release stored no such task.
            return dict.fromkeys(self._tables, "")
        parts = {part: list(map(written, records)) for part, (_, records) in self._tables.items()}
        return first_release.fingerprints(self._config, parts)

    def _read_rows(self, source: str, records: list[Record]) -> TaskRows:
        part = TaskRows(source, [], [], "")
        first: dict[tuple[str, ...], Case] = {}
        for record in records:
            try:
                case = self._case(record)
                if (earlier := first.setdefault(_input_texts(case), case)) is not case:
                    raise RowError(_REPEAT + ", with another target" * (earlier.targets != case.targets))
                part.cases.append(case)
            except RowError as error:
                part.dropped.append(RowNote(record.line, str(error), record.file))
        unusable = [entry for entry in part.dropped if entry.reason != _REPEAT]
        if not part.cases or len(unusable) > MAX_DROPPED * len(records):
            raise self.error(
                f"{len(part.dropped)} of the {len(records)} rows of {source} cannot be used."
                f"{commonest(part.dropped)}\n"
                f"Fix them, or check `columns`, `labels` and `metric` ({self.describe()})."
            )
        return part._replace(fingerprint=self._fingerprint(part.cases))

    def _slot_texts(self, record: Record) -> dict[str, str]:
        if not isinstance(record.fields, Mapping):
            raise RowError("the row has no named fields")
        row = _by_name(record.fields)
        values = {name: targets.text_of(row.get(field)) for name, field in self.slots.items()}
        if not any(value.strip() for value in values.values()):
            raise RowError("the input is empty")
        if absent := [field for field in self.slots.values() if field not in row]:
            raise RowError(f"the row has no `{absent[0]}`")
        return values

    def _case(self, record: Record) -> Case:
        values, given = self._slot_texts(record), _by_name(record.fields).get(self._target or "")
        expected = self._targets(given)
        if self.metric.needs_target and not expected:
            raise RowError("the target is empty")
        if any(map(_SURROGATE.search, (*values.values(), *expected))):
            raise RowError("the text is not valid Unicode: it has half of a surrogate pair")
        return Case(record.line, values, expected, record.fields, record.file, tuple(targets.listed(given)))


def identity(case: Case) -> tuple[str, ...]:
    """A key that is equal for rows with the same input, even in tasks that name their fields differently."""
    return tuple(sorted(set(_input_texts(case))))


def _input_texts(case: Case) -> tuple[str, ...]:
    return tuple(" ".join(value.split()) for value in case.slots.values())


def _tables(name: str, given: Mapping[str, Rows]) -> dict[str, tuple[str, list[Record]]]:
    tables = {}
    for part, rows in given.items():
        if not isinstance(rows, str | os.PathLike):
            tables[part] = f"`{part}`", _numbered(rows)
            continue
        path, records = os.fspath(rows), read(os.fspath(rows))
        # BIG-Bench Hard nests its rows under `examples`, and MetaSPO's own data under `train` and `test`.
        whole = _by_name(records[0].fields) if len(records) == 1 else {}
        lists = {key: whole[key] for key in ("examples", "train", "test") if isinstance(whole.get(key), list)}
        if lists and not lists.keys() & {part, "examples"}:
            raise InputError(f"Task {name}: {path} has no `{part}` list. Pass the file as `{next(iter(lists))}`.")
        tables[part] = path, _numbered(lists.get(part, lists.get("examples", []))) if lists else records
        if part == "train" and lists.get("test"):
            tables["test"] = path, _numbered(lists["test"])
    for source, records in tables.values():
        if not records:
            raise InputError(f"Task {name}: {source} has no rows.")
    return tables


def _numbered(rows: Iterable[Any]) -> list[Record]:
    rows = rows.to_dict("records") if hasattr(rows, "iterrows") else rows  # type: ignore[attr-defined]
    return [Record(number, row) for number, row in enumerate(rows, 1)]


def _by_name(row: Any) -> dict[str, Any]:
    return {str(key).strip().lower(): value for key, value in row.items()} if isinstance(row, Mapping) else {}


def _listed(fields: Sequence[str]) -> str:
    return ", ".join(fields[:20]) or "no named fields"

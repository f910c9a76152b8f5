"""A task's metric, which its settings name or its targets suggest, and its targets in the form for that metric."""

import logging
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from lmbase.errors import InputError, RowError, quoted
from lmbase.rewards.functions import UserFunction
from lmbase.rewards.naming import is_function
from lmbase.section import SettingError
from lmbase.tasks import answers, numerals, targets
from lmbase.tasks.config import TaskConfig
from lmbase.tasks.metrics import (
    MAX_LABELS,
    NO_CALL,
    TASK_METRICS,
    Case,
    FromFunction,
    Judged,
    MacroF1,
    Metric,
    Number,
    ToolCallMatch,
    guess_metric,
)
from lmbase.tasks.rows.columns import TaskColumns, TaskRow
from lmbase.tasks.rows.tables import listed
from lmbase.tasks.structured import tool_calls

log = logging.getLogger(__name__)
_COMMA_AND_UNIT = re.compile(r"-?[\d.]+,\d\d? ?[^\d\s,]{1,6}")


class TaskScoring:
    def __init__(self, config: TaskConfig, columns: TaskColumns, rows: Sequence[TaskRow]) -> None:
        self._config, self._columns = config, columns
        named_labels = config.labels if isinstance(config.labels, dict) else {}
        self._label_of = {answers.fold(target): label for target, label in named_labels.items()}
        self.function = UserFunction(config.metric or "", is_share=True) if is_function(config.metric) else None
        found = [] if self.function else self._all_targets(rows)
        self.name, self.metric = self._choose(found)
        self.metric.prompts = config.prompts
        self.decimal_marks = self._find_decimal_marks(found)

    def given_target(self, row: TaskRow) -> Any:
        if row.answer and isinstance(self.metric, ToolCallMatch) and not tool_calls.is_call(row.answer):
            return NO_CALL
        return row.fields.get(self._columns.target or "")

    def targets(self, value: Any) -> tuple[str, ...]:
        if self.metric.takes_json:
            found = targets.whole(value)
        else:
            found = self._right_answers(value) if self.metric.needs_target else targets.listed(value)
        return tuple(self.metric.target(numerals.with_decimal_point(text, self.decimal_marks)) for text in found)

    def rubric(self, row: TaskRow, *, has_target: bool) -> str:
        """The rubric by which the judge grades the row, or "" if the metric grades it."""
        own = targets.text_of(row.fields.get(self._columns.rubric or "")).strip() if self._columns.rubric else ""
        if isinstance(self.metric, Judged):
            if not (own or self._config.rubric):
                raise RowError("the rubric is empty")
            return own or self._config.rubric or ""
        if has_target or not self.metric.needs_target:
            return ""
        if own and isinstance(self.metric, MacroF1):
            raise RowError("it has a rubric in place of a target, which `macro_f1` cannot count")
        return own

    def warn_of_targets(self, cases: Iterable[Case]) -> None:
        """Several different numbers are more often one answer, such as a sorted list, than several right ones."""
        task = self._config.name
        if isinstance(self.metric, ToolCallMatch) and all(case.targets == (NO_CALL,) for case in cases):
            log.warning(f"Task {task}: no row expects a tool call. To test a call, end its conversation with it.")
        if self._config.metric is None and isinstance(self.metric, Number):
            for case in [case for case in cases if len(set(case.targets)) > 1][:1]:
                log.warning(
                    f"Task {task}: the target of row {case.line} is a list, so any one of its numbers is right. "
                    "If the whole list is the answer, set `metric: json`."
                )

    def _error(self, problem: str) -> InputError:
        return InputError(f"Task {self._config.name}: {problem}")

    def _choose(self, found: list[str]) -> tuple[str, Metric]:
        config, columns = self._config, self._columns
        if self.function:
            return self.function.label if self.function.file else "function", FromFunction(self.function)
        name = config.chosen_metric or self._inferred(found)
        kind = TASK_METRICS[name]
        if kind is Judged and not (config.rubric or columns.rubric):
            raise self._error("`metric` is `judge`, which needs a `rubric`. Add one to the task, or to its rows.")
        if not found and kind.needs_target and not config.pattern:
            ending = "no conversation ends in an assistant turn, and " * bool(columns.conversation)
            raise self._error(
                f"{ending}the rows have no `target` field. They have: {listed(columns.names)}. "
                "Set `columns: {target: NAME}`."
            )
        if kind.has_labels:
            return name, kind(self._labels(found))
        try:
            metric = kind((), **{key: getattr(config, key) for key in kind.settings})
        except SettingError as error:
            raise self._error(str(error)) from error
        if config.pattern and found:  # A row without a target would otherwise be right whatever it matched.
            metric.needs_target = True
        return name, metric

    def _inferred(self, found: list[str]) -> str:
        if self._config.labels or self._config.scoring == "likelihood":
            return "label"
        if self._columns.rubric and not found:
            return "judge"
        calls_tools = self._columns.target_source == self._columns.conversation and any(
            map(tool_calls.is_call, found)
        )
        return "tool_call" if calls_tools else guess_metric(found)

    def _labels(self, found: list[str]) -> list[str]:
        labels = [label.strip() for label in dict.fromkeys(self._label_of.values()) or self._config.labels or ()]
        if not all(map(answers.fold, labels)) or len(set(map(answers.fold, labels))) < len(labels):
            raise self._error(
                "`labels` has an empty label, or two that differ only in case or spacing. Remove it."
            )
        # Each label takes its most common spelling.
        spellings = sorted(Counter(found).items(), key=lambda item: (item[1], item[0]))
        labels = labels or sorted({answers.fold(t): t for t, _ in spellings if answers.fold(t)}.values())
        if not 2 <= len(labels) <= MAX_LABELS:
            raise self._error(
                f"it has {len(labels)} labels, and needs 2 to {MAX_LABELS:,}. Set `labels` or `metric`."
            )
        return labels

    def _all_targets(self, rows: Sequence[TaskRow]) -> list[str]:
        found = []
        for row in rows:
            with suppress(RowError):  # The row is dropped later, with its line.
                found += self._right_answers(row.fields.get(self._columns.target or ""))
        return found

    def _right_answers(self, value: Any) -> list[str]:
        found = targets.right_answers(value, self._columns.target or "")
        return [self._label_of.get(answers.fold(text), text) for text in found] if self._label_of else found

    def _find_decimal_marks(self, found: list[str]) -> set[str]:
        """The decimal marks of numeric targets. It warns where a comma may be misread."""
        task = self._config.name
        if not isinstance(self.metric, Number):
            is_text = self._config.metric is None and self.name == "exact"
            if is_text and (with_unit := next(filter(_COMMA_AND_UNIT.fullmatch, found), None)):
                log.warning(
                    f"Task {task}: targets such as {quoted(with_unit, 40)} are compared as text, so a reply "
                    "with a decimal point is wrong. To compare values, remove the units from the targets."
                )
            return set()
        marks = numerals.decimal_marks(found)
        if not marks and (unsure := next((t for t in found if "," in t and numerals.is_ambiguous(t)), None)):
            log.warning(
                f"Task {task}: the target {unsure} is read as {numerals.number(unsure)}. If its comma is a "
                "decimal mark, write the targets with decimal points."
            )
        return marks

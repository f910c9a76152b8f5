"""A built-in metric as a reward: it compares each reply with the row's own answer."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lmbase.chat.requests import Reply
from lmbase.data.records import where
from lmbase.errors import InputError, RowError
from lmbase.rewards.config import RewardPart
from lmbase.rewards.rollouts import Rollout, Scored
from lmbase.section import SettingError
from lmbase.tasks import answers, numerals, targets
from lmbase.tasks.metrics import MAX_LABELS, TASK_METRICS, Case, Metric, Number


class MetricReward:
    def __init__(self, part: RewardPart) -> None:
        assert part.metric
        self.name, self._kind, self._labels = part.metric, TASK_METRICS[part.metric], part.labels
        self._answers: set[str] = set()
        self._decimal_marks: set[str] = set()
        try:
            self.metric: Metric = self._kind(
                part.labels or (), **{k: getattr(part, k) for k in self._kind.settings}
            )
        except SettingError as error:
            raise InputError(f"The reward's {error}") from error

    def check(self, rows: Sequence[Rollout]) -> None:
        """The labels and the decimal mark are inferred from the answers of all the rows that were checked."""
        if self._kind.has_labels or self._kind is Number:
            self._answers.update(answer for row in rows for answer in self._written(row))
        if self._kind is Number:
            self._decimal_marks = numerals.decimal_marks(sorted(self._answers))
        if self._kind.has_labels and not self._labels and self._answers:
            labels = sorted({answers.fold(answer): answer for answer in sorted(self._answers)}.values())
            self._require_labels(len(labels), at_least=1)  # The rows may be checked in several parts.
            self.metric = self._kind(labels)
        for row in rows:
            self._case(row)

    def scores(self, rollouts: Sequence[Rollout], cache: Path | None = None, **trl_arguments: Any) -> list[Scored]:
        if self._kind.has_labels:
            self._require_labels(len(self.metric.labels), at_least=2)
        return [Scored(self.metric.grade(self._case(r), Reply(r.reply)).score) for r in rollouts]

    def _require_labels(self, count: int, *, at_least: int) -> None:
        if not at_least <= count <= MAX_LABELS:
            raise InputError(
                f"The reward `{self.name}` needs 2 to {MAX_LABELS:,} labels, and the rows have {count:,} distinct "
                "answers. List them as in `{metric: label, labels: [good, bad]}`."
            )

    def _written(self, row: Rollout) -> list[str]:
        """A field that holds a list has several right answers, unless the metric compares JSON."""
        if self.metric.takes_json:
            return targets.whole(row.expected)
        fields = row.record.fields.values() if isinstance(row.record.fields, Mapping) else ()
        lists = (value for value in fields if isinstance(value, list) and targets.text_of(value) == row.expected)
        return targets.right_answers(next(lists, row.expected), "target")

    def _case(self, row: Rollout) -> Case:
        try:
            written = self._written(row)
            if not written and self.metric.needs_target:
                raise RowError("it has no answer to compare with. Put that in a `target` field")
            expected = (self.metric.target(numerals.with_decimal_point(t, self._decimal_marks)) for t in written)
            return Case(row.record.line, {}, tuple(expected), row.record.fields, row.record.file, tuple(written))
        except RowError as error:
            raise InputError(
                f"The reward `{self.name}` cannot score the row at {where(row.record)}: {error}. Fix the row, or "
                "use another reward."
            ) from error

"""The rows of an online run before it samples: prompts, each with answers as long as its samples can get."""

from collections.abc import Iterator

import numpy as np

from align.objectives.groups import Group, answer_to
from align.objectives.online import GroupSampling
from lmbase.data.cache.rows import CachedRows, CachedTable
from lmbase.data.tables import TableSchema
from lmbase.rewards.rollouts import Rollout


class PromptTable(CachedTable):
    """Its rows are groups. The memory probe and all estimates see the largest that a step's rows can be."""

    def __init__(
        self, table: CachedTable, schema: TableSchema, sampling: GroupSampling, context: int | None
    ) -> None:
        vars(self).update(vars(table))
        self._schema, self._sampling, self._context = schema, sampling, context

    def rollouts(self, rows: CachedRows) -> Iterator[Rollout]:
        return map(self._rollout, rows.numbers.tolist())

    def _rollout(self, number: int) -> Rollout:
        record = self.record(number)
        return Rollout(record, self._schema.example(record), self._schema.expected(record), "")

    def row(self, number: int, piece: int | None = None) -> Group:
        row, rollout, count = super().row(number), self._rollout(number), self._sampling.n
        prompt, length = row.prompt, self._sampling.max_new_tokens
        length = max(min(length, self._context - len(prompt)), 1) if self._context else length
        # They differ from their first token on, so that the prefix tree shares none of them.
        answers = tuple(answer_to(prompt, np.full(length, at % 64, np.int32)) for at in range(count))
        return Group(row.line, answers, row.prompt_key, row.file, rollout=rollout, targets=np.zeros(count))

    def groups(self, rows: CachedRows) -> CachedRows:
        return CachedRows(self, rows.numbers)

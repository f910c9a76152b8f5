"""A group: one prompt with the answers that the policy sampled for it."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Self

import numpy as np

from lmbase.data.rows import Answer, Ids, Row, Tokens
from lmbase.metrics.intervals import Floats
from lmbase.rewards.rollouts import Rollout

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, eq=False, slots=True, kw_only=True)
class Group(Row):
    """It may hold only some of the answers. The fields below are then still those of the whole group."""

    rollout: Rollout  # what the reward gets, but for the reply
    targets: Floats  # GRPO's [answers] advantages, or BPO's [answers, answers] weights of the pairs
    first: int = 0  # the position of this row's first answer in the whole group
    # By position: each token's log-probability when the answer was sampled, and the answer's present log-ratio.
    old_logps: dict[int, "Tensor"] = field(default_factory=dict)
    log_ratios: dict[int, "Tensor"] = field(default_factory=dict)

    @property
    def positions(self) -> range:
        return range(self.first, self.first + len(self.answers))

    @property
    def is_whole(self) -> bool:
        return len(self.answers) == len(self.targets)

    def piece(self, start: int, stop: int) -> Self:
        return replace(self, answers=self.answers[start:stop], first=self.first + start)

    def one_by_one(self) -> list[Row]:
        return [self.piece(at, at + 1) for at in range(len(self.answers))]


def answer_to(prompt: Ids, ids: "Ids | list[int]") -> Answer:
    joined = np.concatenate([prompt, np.asarray(ids, np.int32)])
    return Answer((Tokens(joined, np.arange(len(joined)) >= len(prompt)),))

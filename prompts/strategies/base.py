"""The interface of a search strategy.

A search saves no state. An interrupted one resumes by starting again and reading its replies from the cache. So
a strategy must be deterministic: given the same replies, it sends the same requests in the same order.
"""

import logging
import math
import random
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

from lmbase.tasks.grading import Grader
from lmbase.tasks.metrics import Case
from prompts.config import MAX_GROWTH, PromptSettings, SearchConfig
from prompts.edits import ProtectedPrompt, has_rules
from prompts.lineage import Candidate, Lineage
from prompts.proposing import Proposer
from prompts.splits import Prompts, Split
from prompts.writers.base import GradedRow, ProposalRequest

log = logging.getLogger(__name__)


class SearchContext(NamedTuple):
    """What all the searches and evaluations of one experiment share."""

    settings: PromptSettings
    grader: Grader  # runs the base model on rows, and grades its replies
    proposer: Proposer  # asks the optimizer for new prompts, and validates them
    lineage: Lineage
    has_one_task: bool = False  # counting the unseen ones


class SearchStrategy(ABC):
    """One search. It starts from the given prompts, and leaves the best that it finds in `system` and `beams`."""

    optimizer_calls: ClassVar[int] = 1  # for one candidate

    def __init__(self, context: SearchContext, name: str, system: str, prompts: Prompts) -> None:
        settings, self.grader, self.proposer, lineage, self._has_one_task = context
        self.name, self.config = name, settings.search
        self.random = random.Random(f"{settings.seed} {name}")
        self.rounds = 0  # how many have been run
        self.system = lineage.start(system, None, name)
        # Each task's user prompts, best first.
        self.beams: dict[Split, list[Candidate]] = {
            split: [lineage.start(text, split.task.name, name) for text in prompts[split]] for split in prompts
        }
        self.examples: dict[Split, tuple[Case, ...]] = {}  # the few-shot examples that it has selected
        self._lineage, self._start, self._keep = lineage, system, [text.strip() for text in self.config.keep]
        self._earlier_calls = self.grader.base.usage["calls"]

    @abstractmethod
    def run(self) -> str:
        """Searches within `max_calls`, and returns why it stopped: `rounds`, `max_calls` or `no_failures`."""

    @staticmethod
    @abstractmethod
    def min_budget(splits: Sequence[Split], config: SearchConfig) -> int:
        """The lowest `max_calls` with which it can try one candidate."""

    @staticmethod
    @abstractmethod
    def max_cost(splits: Sequence[Split], config: SearchConfig) -> tuple[int, int]:
        """Upper bounds on its base model calls and on the candidates that it asks for, ignoring `max_calls`."""

    @property
    def calls(self) -> int:
        """The calls of the base model since this search began, including those answered from the cache."""
        return self.grader.base.usage["calls"] - self._earlier_calls

    @property
    def best_user_prompts(self) -> Prompts:
        return {split: [beam[0].text] for split, beam in self.beams.items()}

    @property
    def calls_left(self) -> float:
        return (self.config.max_calls or math.inf) - self.calls

    def protected(self, candidate: Candidate) -> ProtectedPrompt | None:
        """The given prompt that the candidate descends from, if it may only be edited."""
        while candidate.parent is not None:
            candidate = self._lineage[candidate.parent]
        is_system = candidate.task is None
        if self.config.rewrite or not has_rules(candidate.text, is_system=is_system):
            return None
        return ProtectedPrompt(candidate.text, self._keep if is_system else ())

    def system_request(self, parent: Candidate, failures: Sequence[GradedRow], **more: Any) -> ProposalRequest:
        length, protected = self.config.max_characters or len(self._start) + MAX_GROWTH, self.protected(parent)
        # The paper's own requests always speak of many tasks.
        more["serves_one_task"] = self._has_one_task and bool(protected or more.get("in_one_call"))
        return ProposalRequest(
            parent, None, parent.text, length, failures, (), self._keep, protected=protected, **more
        )

    def user_request(
        self, split: Split, parent: Candidate, failures: Sequence[GradedRow], **more: Any
    ) -> ProposalRequest:
        length, protected = max(map(len, split.task.prompts)) + MAX_GROWTH, self.protected(parent)
        return ProposalRequest(parent, split.task, self.system.text, length, failures, protected=protected, **more)

    def sample_failures(self, failures: list[GradedRow], count: int, size: int) -> list[list[GradedRow]]:
        """`count` samples, which overlap only when the failures run out. The worst come first, ties at random."""
        pool = sorted(self.random.sample(failures, len(failures)), key=lambda failure: failure.grade.score)
        size = min(size, len(pool))
        return [[pool[(sample * size + index) % len(pool)] for index in range(size)] for sample in range(count)]

    def warn_of_truncated_thinking(self) -> None:
        """For the first replies of a search, while there is still time to act."""
        if self.name == "search" and (count := self.grader.base.usage["cut_off_thinking"]):
            log.warning(
                f"{count:,} of the first {self.calls:,} replies were truncated while thinking, and score 0. "
                "Consider stopping the search, raising `model.max_tokens`, and setting a new `output`."
            )

"""What a strategy asks the optimizer for, and the interface that words it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from lmbase.chat.requests import Reply, Request
from lmbase.tasks import slots
from lmbase.tasks.metrics import Case, Grade
from lmbase.tasks.quoting import quoted
from lmbase.tasks.task import Task
from prompts.edits import ProtectedPrompt
from prompts.lineage import Candidate


class GradedRow(NamedTuple):
    """A row that the optimizer may be shown, with the user prompt under which it was answered."""

    task: Task
    prompt: str
    grade: Grade

    @property
    def message(self) -> str:
        return self.task.shown(self.prompt, self.grade.case)


@dataclass(frozen=True)
class ProposalRequest:
    """Everything that the optimizer needs to write one candidate.

    In MetaSPO, a candidate takes two calls: an analysis of the failures, and a rewrite that sees only the
    analysis. With `in_one_call`, the rewrite sees the rows themselves.
    """

    parent: Candidate
    task: Task | None  # None for a system prompt
    system: str
    max_characters: int
    failures: Sequence[GradedRow] = ()
    examples: Sequence[Case] = ()  # given instead of failures, to induce a user prompt from scratch
    keep: Sequence[str] = ()  # passages that the candidate must contain
    successes: Sequence[GradedRow] = ()
    in_one_call: bool = False
    serves_one_task: bool = False  # for a system prompt
    protected: ProtectedPrompt | None = None  # If it is set, the optimizer is asked for edits.
    rejected: str = ""  # why the previous attempt was rejected

    @property
    def slots(self) -> list[str]:
        return slots.slots_in(self.parent.text, self.task.slots) if self.task else []

    def shown_examples(self, limit: int) -> str:
        return "\n\n".join(
            "".join(f"{slot.capitalize()}: {quoted(case.slots[slot], limit)}\n" for slot in self.slots)
            + f"Answer: {quoted(case.targets[0], limit)}"
            for case in self.examples
        )


class UnusableReply(Exception):
    """The optimizer's reply holds no prompt. The message is the reason that the lineage records."""


class Writer(Protocol):
    """Words the requests for one kind of optimizer, and parses its replies."""

    def analysis(self, proposal: ProposalRequest) -> Request: ...

    def read_analysis(self, request: Request, reply: Reply) -> str: ...

    def rewrite(self, proposal: ProposalRequest, analysis: str) -> Request: ...

    def read_prompt(self, proposal: ProposalRequest, request: Request, reply: Reply) -> str:
        """Raises `UnusableReply` if there is none."""

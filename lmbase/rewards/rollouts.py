"""What a reward is given, and what it returns."""

from collections.abc import Sequence
from typing import NamedTuple

from lmbase.chat.requests import Reply
from lmbase.data.messages import Example
from lmbase.data.records import Record


class Rollout(NamedTuple):
    """One reply to one row."""

    record: Record  # the row as it was read, with all its fields
    example: Example  # its own prompt, before any chat template or `system_prompt`. Its answers are not read.
    expected: str | None  # the row's own answer, if it has one
    reply: str = ""
    ids: Sequence[int] = ()  # the reply's tokens, with its stop token. A served model gives none.
    unstripped: str = ""  # the reply with the space around it, if that is known

    def with_reply(self, reply: Reply) -> "Rollout":
        return self._replace(reply=reply.text.strip(), ids=reply.ids, unstripped=reply.text)


class Scored(NamedTuple):
    """What one part of a reward makes of one reply."""

    value: float | None  # None if the part does not apply to the row, or failed on it
    feedback: str = ""
    failed: bool = False  # A judge gave no grade. The sum of the other parts would then be too low.


class RewardScores(NamedTuple):
    """Each list has one entry per rollout. As in TRL, a batch function returns None for a row to skip."""

    totals: list[float | None]  # the weighted sum; None if every part is None, or a judge failed
    parts: dict[str, list[float | None]]  # by name, and unweighted
    feedback: Sequence[str] = ()  # what the functions said

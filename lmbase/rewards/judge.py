"""A judge as a reward: a chat model grades each reply by a rubric."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lmbase.chat.calls import Caller, open_replies
from lmbase.chat.config import ChatModelConfig
from lmbase.chat.notes import by_reason
from lmbase.chat.opening import open_model
from lmbase.chat.requests import JUDGING, Reply
from lmbase.data.messages import transcript
from lmbase.data.records import in_words, place_of
from lmbase.errors import InputError
from lmbase.rewards.rollouts import Rollout, Scored
from lmbase.runs import REPLIES
from lmbase.tasks import judging

log = logging.getLogger(__name__)
_FEW_ROWS = 3  # A batch may hold just one row, which a content filter blocks on every try.


class JudgeReward:
    name = "judge"

    def __init__(self, config: ChatModelConfig, rubric: str) -> None:
        self.model, self._rubric, self._sampling = open_model(config), rubric, config.sampling(JUDGING)
        self._asked, self._failed, self._failed_rows = 0, 0, set[str]()  # in all calls so far

    def check(self, rows: Sequence[Rollout]) -> None:
        self.model.check([])

    def scores(self, rollouts: Sequence[Rollout], cache: Path | None = None, **trl_arguments: Any) -> list[Scored]:
        """An empty reply gets the lowest grade without a call, as it does in a task."""
        spoken = [Reply(rollout.reply).spoken for rollout in rollouts]
        asked = [index for index, text in enumerate(spoken) if text]
        work = [
            judging.ToGrade(self._rubric, _request(rollouts[at]), rollouts[at].expected or None, spoken[at])
            for at in asked
        ]
        with open_replies(cache and cache / REPLIES) as database:
            caller = Caller(self.model, self._sampling, database)
            grades = dict(zip(asked, judging.judge(caller, work, lambda done, total: None), strict=True))
        failed = [
            place_of(rollouts[at].record) | {"used_for": "reward", "reason": grade}
            for at, grade in grades.items()
            if isinstance(grade, str)
        ]
        self._asked, self._failed = self._asked + len(asked), self._failed + len(failed)
        self._failed_rows.update(map(in_words, failed))
        if failed:
            problem = f"The judge gave no grade to {self._failed:,} of {self._asked:,} replies"
            if self._failed > self._asked / 2 and len(self._failed_rows) > _FEW_ROWS:
                raise InputError(f"{problem}. {' '.join(by_reason(failed))} Then run again to resume.")
            log.warning(f"{problem}, which are left without a reward. {' '.join(by_reason(failed))}")
        found = (grades.get(at, judging.Judgement(0.0, "")) for at in range(len(rollouts)))
        return [Scored(None, own, failed=True) if isinstance(own, str) else Scored(own.score) for own in found]


def _request(rollout: Rollout) -> str:
    prompt = rollout.example.prompt
    return prompt if isinstance(prompt, str) else transcript(prompt)

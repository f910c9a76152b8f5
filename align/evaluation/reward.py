"""A reward model as the judge: the answer that it scores higher wins."""

import sqlite3
from collections.abc import Sequence

from align.evaluation.judges import AnswerPair, Results
from lmbase.chat.requests import Counter
from lmbase.models.hub import ModelSource
from lmbase.rewards.classifier import Classifier


class RewardJudge:
    def __init__(self, source: ModelSource) -> None:
        self.revision, self.fingerprint, self.identity = source.revision, source.fingerprint(), source.identity
        self._classifier = Classifier(source, may_have_labels=False)

    def judge(self, pairs: Sequence[AnswerPair], database: sqlite3.Connection, progress: Counter) -> Results:
        answers = [(pair.prompt, answer) for pair in pairs for answer in (pair.ours, pair.theirs)]
        rewards = self._classifier.rate(answers, progress)
        self._classifier.unload()
        return [
            {"win_rate": [(ours > theirs) + (ours == theirs) / 2, 1], "rewards": [ours, theirs]}
            for ours, theirs in zip(rewards[::2], rewards[1::2], strict=True)
        ]

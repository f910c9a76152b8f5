"""A recipe's `reward`, opened: it scores replies with each of its parts, and adds them up by their weights."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import xxhash
from pydantic import TypeAdapter, ValidationError

from lmbase.chat.config import ChatModelConfig, as_section
from lmbase.chat.credentials import without_secrets
from lmbase.chat.requests import ChatModel
from lmbase.errors import InputError
from lmbase.models.hub import is_classifier, locate_model
from lmbase.pinning import pinned
from lmbase.rewards.builtin import MetricReward
from lmbase.rewards.config import RewardPart, RewardSetting, parts_of
from lmbase.rewards.functions import UserFunction, code_notes, code_record
from lmbase.rewards.judge import JudgeReward
from lmbase.rewards.rollouts import RewardScores, Rollout, Scored
from lmbase.section import complaint


class ReplyScorer(Protocol):
    name: str

    def check(self, rows: Sequence[Rollout]) -> None: ...

    def scores(self, rollouts: Sequence[Rollout], cache: Path | None, **trl_arguments: Any) -> list[Scored]: ...


class Reward:
    """Creating one executes the user's files and finds the models, but loads no weights and sends no requests.

    Attributes:
        names: Of the parts, each different.
        stored: The setting as the run's recipe stores it, with Hub commits pinned.
        record: Entries for `Job.extra_record`. Resuming takes a change in them for a changed recipe.
        identity: Equal for two rewards that give the same scores, wherever their files are.
        notes: Sentences for `run` and `check` to show, such as which file is executed.
    """

    def __init__(self, setting: RewardSetting, earlier: Mapping[str, Any] = {}) -> None:
        """`earlier` is the stored recipe of the run in the output folder, whose Hub commits are kept."""
        try:
            setting = TypeAdapter(RewardSetting).validate_python(setting)
        except ValidationError as error:
            raise InputError(f"In `reward`, {complaint(error)}") from None
        self.notes: list[str] = []
        self.functions: list[UserFunction] = []
        self.judges: dict[str, tuple[ChatModel, ChatModelConfig]] = {}  # by a name for messages
        self._models: list[Any] = []
        self._fingerprints: list[str] = []
        before = earlier.get("reward")
        before = [own for own in (before if isinstance(before, list) else [before]) if isinstance(own, Mapping)]
        self._scorers, parts, rules = zip(*(self._open(part, before) for part in parts_of(setting)), strict=True)
        self.notes[:0] = code_notes(self.functions)
        self._weights = [part.weight for part in parts]
        plain = [scorer.name for scorer in self._scorers]
        self.names = [n + f"_{plain[: at + 1].count(n)}" * (plain.count(n) > 1) for at, n in enumerate(plain)]
        given = setting if isinstance(setting, list) else [setting]
        stored = [
            str(item) if isinstance(item, str) else json.loads(part.model_dump_json(exclude_none=True))
            for item, part in zip(given, parts, strict=True)
        ]
        self.stored: Any = without_secrets(stored if isinstance(setting, list) else stored[0])
        self.identity = xxhash.xxh3_64_hexdigest(json.dumps([rules, self._weights]).encode())
        self.record: dict[str, Any] = code_record(self.functions)
        self.record |= {"reward_fingerprints": self._fingerprints} if self._fingerprints else {}

    def _open(self, part: RewardPart, before: Sequence[Mapping[str, Any]]) -> tuple[ReplyScorer, RewardPart, Any]:
        """The part's scorer, the part with its commit pinned, and what its scores depend on."""
        if part.function:
            self.functions.append(function := UserFunction(part.function))
            return function, part, function.identity
        if part.metric:
            builtin = MetricReward(part)
            self._fingerprints += filter(None, [builtin.metric.content and _digest(builtin.metric.content)])
            return builtin, part, [part.metric, part.labels, builtin.metric.rules]
        if part.judge:
            config = as_section(part.judge)
            for earlier in before:
                config = pinned(config, earlier.get("judge"), "name")
            judge = JudgeReward(config, part.rubric or "")
            self.judges["reward.judge" + f" {len(self.judges) + 1}" * bool(self.judges)] = judge.model, config
            self._models += [judge.model] * judge.model.is_local
            self._fingerprints.append(judge.model.fingerprint)
            if config.base_url:
                self.notes.append(f"Sending the judge's requests to {config.destination}")
            config = config.model_copy(update={"revision": judge.model.revision})
            is_folder = judge.model.is_local and not config.revision
            model = judge.model.fingerprint if is_folder else [config.base_url, config.name, config.revision]
            return judge, part.model_copy(update={"judge": config}), [model, part.rubric]
        for earlier in before:
            part = pinned(part, earlier, "classifier")
        source = locate_model(part.classifier or "", part.revision)
        if not is_classifier(source):
            raise InputError(
                f"The classifier {source.name} has no classification head. To have a chat model grade the "
                "replies, write `{judge: MODEL, rubric: ...}`."
            )
        from lmbase.rewards.classifier import Classifier  # It imports torch.

        self._models.append(classifier := Classifier(source, part.label))
        self._fingerprints.append(source.fingerprint())
        return classifier, part.model_copy(update={"revision": source.revision}), [source.identity, part.label]

    def check(self, rows: Iterable[Rollout]) -> None:
        """Call it with all the rows before any sampling. It calls none of the user's code."""
        rows = list(rows)
        for scorer in self._scorers:
            scorer.check(rows)

    def scores(
        self, rollouts: Sequence[Rollout], *, cache: Path | None = None, **trl_arguments: Any
    ) -> RewardScores:
        """`cache` is the run's folder. `trl_arguments`, such as `trainer_state`, go to batch functions."""
        by_part = [scorer.scores(rollouts, cache, **trl_arguments) for scorer in self._scorers]
        by_reply = list(zip(*by_part, strict=True))
        return RewardScores(
            list(map(self._total, by_reply)),
            {name: [own.value for own in part] for name, part in zip(self.names, by_part, strict=True)},
            ["\n".join(own.feedback for own in parts if own.feedback) for parts in by_reply],
        )

    def _total(self, parts: Sequence[Scored]) -> float | None:
        pairs = zip(self._weights, parts, strict=True)
        terms = [weight * part.value for weight, part in pairs if part.value is not None]
        return math.fsum(terms) if terms and not any(part.failed for part in parts) else None

    def unload(self) -> None:
        """Frees the weights of a local judge or classifier. They are loaded again when they are needed."""
        for model in self._models:
            model.unload()


def _digest(text: str) -> str:
    return xxhash.xxh3_128_hexdigest(text.encode())

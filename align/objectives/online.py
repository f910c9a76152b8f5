"""The two losses of online training. Both compare the rewards r of the answers in a group.

BPO is the loss of `rankings` with soft labels. Answers with equal rewards are held at equal log-ratios.
Its optimum is reference * exp(r / (beta * score_temperature)) / Z.

GRPO (arXiv 2402.03300) has TRL's defaults. With A = (r - the group's mean) / its standard deviation, and rho the
ratio of a token's probability to the one that it was sampled with, the token costs

    -min(rho A, clip(rho) A) + beta rho (reference / policy - log(reference / policy) - 1)

and a step's loss is the mean over all its tokens, as in DAPO (arXiv 2503.14476).
"""

from collections.abc import MutableMapping, Sequence
from statistics import fmean
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from align.config import TrainingRecipe
from align.objectives.base import Logps, Losses, Objective
from align.objectives.divergences import DIVERGENCES
from align.objectives.groups import Group
from align.objectives.rankings import is_near_tie, pair_labels, temperature_for
from lmbase.chat.config import as_section
from lmbase.data.config import DataConfig, PromptTemplating
from lmbase.data.rows import PROMPTS, Row
from lmbase.metrics.intervals import Floats
from lmbase.metrics.per_example import by_row, kl_estimate
from lmbase.rewards.config import RewardSetting, parts_of
from lmbase.section import Section, SettingError

if TYPE_CHECKING:
    from torch import Tensor

    from lmbase.scoring.scorer import Scores

_DEFAULT_BETAS = {"bpo": 0.05, "grpo": 0.0}


class OnlineLossConfig(Section):
    method: Literal["bpo", "grpo"] = "bpo"
    """`bpo` compares every two answers to a prompt, with soft labels. `grpo` is TRL's `GRPOTrainer` loss."""
    beta: float | None = Field(default=None, ge=0)
    """A larger value keeps the model closer to its reference. For `bpo` it scales the log-ratios, and is 0.05 by
    default. For `grpo` it is the weight of the KL term, and is 0 by default."""
    num_iterations: int = Field(default=1, gt=0)
    """How many times each step updates the weights with its samples."""
    score_temperature: float | None = Field(default=None, gt=0)
    """For `bpo`: an answer is preferred to another with probability sigmoid(difference in reward / this). Default:
    half the standard deviation of the rewards within a group, over the groups so far whose rewards differ."""
    divergence: Literal[tuple(DIVERGENCES)] = "sba"  # type: ignore[valid-type]
    """For `bpo`: the Bregman divergence that defines the loss. `logistic` gives DPO's loss."""
    epsilon: float = Field(default=0.2, gt=0)
    """For `grpo` with `num_iterations` above 1: a token's probability ratio is clipped this far from 1."""
    epsilon_high: float | None = Field(default=None, gt=0)
    """Replaces `epsilon` for the upper clip."""
    scale_rewards: Literal["group", "batch", "none"] = "group"
    """For `grpo`: advantages are divided by the standard deviation of the group's rewards, or of the step's."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.method == "grpo":
            self._refuse_unused("score_temperature", "divergence", because="`method` is grpo")
        else:
            self._refuse_unused("epsilon", "epsilon_high", "scale_rewards", because="`method` is bpo")
            if self.beta == 0:
                raise SettingError("beta", "is 0, at which BPO learns nothing. Raise it, or use `method: grpo`.")
        if self.num_iterations == 1:
            self._refuse_unused("epsilon", "epsilon_high", because="`num_iterations` is 1, so every ratio is 1")
        return self


class GroupSampling(Section):
    n: int = Field(default=8, ge=2, le=1024)
    """How many answers to sample for each prompt. TRL calls it `num_generations`."""
    temperature: float = Field(default=1.0, gt=0)
    """The sampling temperature. The model's own top-k, top-p and penalties are not applied."""
    max_new_tokens: int = Field(default=256, gt=0)
    """The most tokens in an answer."""
    eval_n: int = Field(default=2, gt=0, le=1024)
    """How many answers to sample for each held-out prompt, besides the greedy one."""


class OnlineData(DataConfig, PromptTemplating):
    max_length: int = Field(default=1024, ge=8)
    """The maximum number of tokens in a prompt. Longer ones are truncated, oldest text first."""


class OnlineRecipe(TrainingRecipe):
    LEARNING_RATES = (1e-6, 2e-5)

    data: OnlineData
    """The prompts to train on and to hold out. A row's other fields, and any answer, are only for the reward."""
    reward: RewardSetting
    """What scores an answer: a function as `FILE.py:NAME`, a built-in metric, a judge, a classifier, or a list."""
    generation: GroupSampling = GroupSampling()
    """How answers are sampled. The batch size in `train` counts prompts."""
    loss: OnlineLossConfig = OnlineLossConfig()
    """The method, and the settings of its loss."""

    @model_validator(mode="after")
    def _check_online(self) -> Self:
        if self.train.fsdp:
            raise SettingError(
                "train.fsdp",
                "would gather every layer again for each sampled token. Remove it: several processes then use "
                "DDP. To save memory, use `lora` and `quant`.",
            )
        if self.train.optim == "koala":
            raise SettingError(
                "train.optim",
                "is koala, which needs the loss's least value, and that changes with each step's samples. "
                "Use another optimizer.",
            )
        if any(part.judge and as_section(part.judge).price for part in parts_of(self.reward)):
            raise SettingError("reward", "has a `price`, but online training does not count its cost. Remove it.")
        if self.train.eval_kl:
            raise SettingError("train.eval_kl", "has no effect, because the KL is always measured. Remove it.")
        if "max_new_tokens" in self.samples.model_dump(exclude_defaults=True):
            raise SettingError("samples.max_new_tokens", "has no effect. Use `generation.max_new_tokens`.")
        return self


def advantages(rewards: Floats, scale: str) -> Floats:
    """Both are [groups, answers]. An answer without a reward (NaN) is left out of the baseline, and gets 0."""
    scored = np.ma.masked_invalid(rewards)
    found = scored - scored.mean(1, keepdims=True)
    if scale != "none":
        found /= scored.std(1 if scale == "group" else None, ddof=1, keepdims=True) + 1e-4
    filled: Floats = found.filled(0.0)
    return filled


def are_equal(rewards: Floats) -> Any:
    """For each group, whether its rewards differ by no more than rounding. So they do if it has fewer than two."""
    scored = np.ma.masked_invalid(rewards)
    return (np.ma.ptp(scored, 1) <= 1e-12 * abs(scored).max(1)).filled(True)


class Online(Objective):
    recipe_class, data_kind, needs_reference = OnlineRecipe, PROMPTS, True
    preparation, samples_answers = "align.online.preparing:prepare", True
    held_out_metrics = ("reward", "greedy_reward", "drawn_kl", "entropy", "answer_tokens", "stop_rate")
    selection_metrics = ("reward", "greedy_reward")

    def __init__(self, settings: OnlineLossConfig) -> None:
        self.beta = _DEFAULT_BETAS[settings.method] if settings.beta is None else settings.beta
        self.settings, self.is_pairwise = settings, settings.method == "bpo"
        method = "online BPO (arXiv 2505.19601)" if self.is_pairwise else "GRPO (arXiv 2402.03300)"
        self.description = f"Trained on its own rewarded answers by {method}"

    def fitted_to(self, rows: Sequence[Row]) -> Self:
        return type(self)(self.settings.model_copy(update={"beta": self.beta}))

    def targets(self, rewards: Floats, saved: MutableMapping[str, float]) -> Floats:
        """Each group's `targets`, from a step's [groups, answers] rewards. Checkpoints keep what is in `saved`."""
        if not self.is_pairwise:
            return advantages(rewards, self.settings.scale_rewards)
        for own in rewards[~are_equal(rewards)]:
            saved["groups"] = saved.get("groups", 0) + 1
            saved["variances"] = saved.get("variances", 0.0) + float(np.nanvar(own, ddof=1))
        labels = np.nan_to_num(np.stack([pair_labels(own, self.temperature(saved)) for own in rewards]))
        weights: Floats = labels / labels.sum((1, 2), keepdims=True).clip(min=1)
        return weights

    def temperature(self, saved: MutableMapping[str, float]) -> float:
        """Of the soft labels. It does not matter until some group's rewards have differed."""
        deviation = (saved["variances"] / saved["groups"]) ** 0.5 if "groups" in saved else 1.0
        return self.settings.score_temperature or temperature_for(deviation)

    def label_metrics(self, rewards: Floats, saved: MutableMapping[str, float]) -> dict[str, float]:
        """How the temperature of BPO's labels suits those of a step's groups whose rewards differ."""
        if not self.is_pairwise or not len(differing := rewards[~are_equal(rewards)]):
            return {}
        temperature, spreads = self.temperature(saved), np.nanmax(differing, 1) - np.nanmin(differing, 1)
        near_ties = fmean(is_near_tie(spread, temperature) for spread in spreads.tolist())
        return {"score_temperature": temperature, "frac_near_ties": near_ties}

    def weight(self, row: Row) -> int:
        return len(row.answers) if self.is_pairwise else sum(sequence.count for sequence in row.sequences)

    def losses(self, rows: Sequence[Row], logps: Logps, reference: Logps) -> Losses:
        import torch

        found = []
        for group, own, own_reference in zip(rows, by_row(rows, logps), by_row(rows, reference), strict=True):
            assert isinstance(group, Group)
            old = map(group.old_logps.setdefault, group.positions, (tokens.detach() for tokens in own))
            ratio = ((tokens := torch.cat(own)) - torch.cat(list(old))).exp()
            # Weighted by the ratio, the estimate is unbiased for reused samples too.
            kl = ratio * kl_estimate(tokens, torch.cat(own_reference))
            loss, metrics = (
                self._bpo(group, own, own_reference) if self.is_pairwise else self._grpo(group, ratio, kl)
            )
            found.append(Losses(loss, metrics | {"kl": kl.detach()}))
        metrics = {name: torch.cat([own.metrics[name] for own in found]) for name in found[0].metrics}
        return Losses(torch.stack([own.rows for own in found]), metrics)

    def _bpo(self, group: Group, logps: Logps, reference: Logps) -> Losses:
        """A piece of a group takes the other answers' log-ratios as constants, so the gradients add up."""
        import torch

        from align.losses import bregman_loss
        from lmbase.devices import to_device

        own = {at: (a - b).sum() for at, a, b in zip(group.positions, logps, reference, strict=True)}
        known, count = group.log_ratios | own, len(group.targets)
        rewards = self.beta * torch.stack([known.get(at, logps[0].new_zeros(())) for at in range(count)])
        weights = to_device(group.targets, rewards.device, rewards.dtype)
        loss = (weights * bregman_loss(rewards[:, None] - rewards, self.settings.divergence)).sum()
        return Losses(count * loss - (count - len(own)) * loss.detach(), {})

    def _grpo(self, group: Group, ratio: "Tensor", kl: "Tensor") -> Losses:
        """Both tensors have a value for each token of the group's answers."""
        from lmbase.devices import to_device

        settings, lengths = self.settings, [sequence.count for sequence in group.sequences]
        advantage = to_device(np.repeat(group.targets[group.positions], lengths), ratio.device, ratio.dtype)
        clipped = ratio.clamp(1 - settings.epsilon, 1 + (settings.epsilon_high or settings.epsilon))
        losses = -(ratio * advantage).minimum(clipped * advantage)
        if self.beta:
            losses = losses + self.beta * kl
        is_clipped = clipped * advantage < ratio * advantage
        return Losses(losses.sum(), {"clip_ratio/region_mean": is_clipped} if settings.num_iterations > 1 else {})

    def token_metrics(self, rows: Sequence[Row], scores: Sequence["Scores"]) -> dict[str, list["Tensor"]]:
        return {"entropy": [own.entropy for own in scores]}

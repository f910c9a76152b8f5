"""Sampling answers from the live policy and rewarding them. The processes share that work by prompts."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from align.objectives.groups import Group, answer_to
from align.training.guards import FP16_ADVICE
from lmbase import processes
from lmbase.data.records import where
from lmbase.errors import TrainingError, UserCodeError, quoted
from lmbase.generation import Completion, LogitsNotFinite, Sampler
from lmbase.metrics.intervals import Floats
from lmbase.rewards.reward import Reward
from lmbase.rewards.rollouts import Rollout
from lmbase.scoring.sampling import GenerationRequest
from quant.linear import cached_quantized_weights

_LARGEST_REWARD = 1e100  # Sums of its squares are still finite.


class Rewarded(NamedTuple):
    """One prompt's answers. A reward that a function did not give is NaN."""

    completions: list[Completion]
    rewards: Floats
    parts: dict[str, Floats]  # of a weighted list

    @property
    def scored(self) -> Floats:
        """The rewards that were given."""
        return self.rewards[~np.isnan(self.rewards)]

    def in_group(self, prompt: Group, targets: Floats) -> Group:
        answers = tuple(answer_to(prompt.prompt, own.ids + own.stop) for own in self.completions)
        return replace(prompt, answers=answers, targets=targets, old_logps={}, log_ratios={})


class RewardedSampler(NamedTuple):
    sampler: Sampler
    reward: Reward
    max_new_tokens: int
    cache: Path | None  # for a judge's replies
    state: Any  # the trainer's; TRL gives its reward functions this and the next
    log_metric: Callable[[str, float], None]

    def __call__(
        self, prompts: Sequence[Group], n: int, temperature: float, seed: Sequence[int]
    ) -> list[Rewarded]:
        """Every process must call it. An answer depends on `seed` and its position, and not on its process."""
        seeds, count = np.random.default_rng(seed).integers(2**62, size=(len(prompts), n)), processes.count()
        own = slice(processes.rank(), None, count)
        shares = processes.gather(processes.on_each(partial(self._share, prompts[own], seeds[own], temperature)))
        return [shares[at % count][at // count] for at in range(len(prompts))]

    def _share(self, prompts: Sequence[Group], seeds: Any, temperature: float) -> list[Rewarded]:
        if not prompts:
            return []
        asked = [(prompt, seed) for prompt, own in zip(prompts, seeds.tolist(), strict=True) for seed in own]
        requests = [GenerationRequest(prompt.prompt, seed, uses_config=False) for prompt, seed in asked]
        completions = self._completions(requests, temperature)
        decode = partial(self.sampler.template.tokenizer.decode, skip_special_tokens=True)
        rollouts = [
            prompt.rollout._replace(reply=own.text, ids=own.ids + own.stop, unstripped=decode(own.ids))
            for (prompt, _), own in zip(asked, completions, strict=True)
        ]
        cache = self.cache if processes.is_first() else None
        trl_arguments = {"trainer_state": self.state, "log_metric": self.log_metric}
        totals, parts, _ = self.reward.scores(rollouts, cache=cache, **trl_arguments)
        _check_sizes(totals, rollouts)
        rewards, *of_parts = np.array([totals, *parts.values()], np.float64).reshape(-1, *seeds.shape)
        remaining = iter(completions)
        return [
            Rewarded(list(islice(remaining, len(own))), own, dict(zip(parts, theirs, strict=True)))
            for own, *theirs in zip(rewards, *of_parts, strict=True)
        ]

    def _completions(self, requests: Sequence[GenerationRequest], temperature: float) -> list[Completion]:
        scorer, steps = self.sampler.scorer, self.state.global_step
        try:
            with cached_quantized_weights(scorer.model):
                found = dict(self.sampler.as_completed(requests, self.max_new_tokens, temperature))
        except LogitsNotFinite as error:
            is_fp16 = scorer.dtype == torch.float16
            if not (steps or is_fp16):
                raise
            raise TrainingError(
                f"The model's logits are not finite after {steps} steps. Earlier checkpoints are kept."
                + " Lower the learning rate, and train into a new folder." * bool(steps)
                + FP16_ADVICE * is_fp16
            ) from error
        return [found[at] for at in range(len(requests))]


def _check_sizes(rewards: Sequence[float | None], rollouts: Sequence[Rollout]) -> None:
    for reward, rollout in zip(rewards, rollouts, strict=True):
        if abs(reward or 0) > _LARGEST_REWARD:
            raise UserCodeError(
                f"The reward is {reward:.3g} for the row at {where(rollout.record)}, whose reply is "
                f"{quoted(rollout.reply, 200)}. That is too large to compute with. Clip the reward to a range, "
                "then run the same command to go on."
            )

"""Sampling answers from the live policy and rewarding them. The processes share that work by prompts."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from align.objectives.groups import Group, answer_to
from lmbase import processes
from lmbase.generation import Completion, Sampler
from lmbase.metrics.intervals import Floats
from lmbase.rewards.reward import Reward
from lmbase.scoring.sampling import GenerationRequest
from quant.linear import cached_quantized_weights


class Rewarded(NamedTuple):
    """One prompt's answers. A reward that a function did not give is NaN."""

    completions: list[Completion]
    rewards: Floats
    parts: dict[str, Floats]  # of a weighted list

    def in_group(self, prompt: Group, targets: Floats) -> Group:
        answers = tuple(answer_to(prompt.prompt, own.ids + own.stop) for own in self.completions)
        return replace(prompt, answers=answers, targets=targets, old_logps={}, log_ratios={})


class RewardedSampler(NamedTuple):
    sampler: Sampler
    reward: Reward
    max_new_tokens: int
    cache: Path | None  # for a judge's replies
    trl_arguments: Callable[[], dict[str, Any]]  # what TRL gives its reward functions besides the rows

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
        with cached_quantized_weights(self.sampler.scorer.model):
            found = dict(self.sampler.as_completed(requests, self.max_new_tokens, temperature))
        completions = [found[at] for at in range(len(asked))]
        decode = partial(self.sampler.template.tokenizer.decode, skip_special_tokens=True)
        rollouts = [
            prompt.rollout._replace(reply=own.text, ids=own.ids + own.stop, unstripped=decode(own.ids))
            for (prompt, _), own in zip(asked, completions, strict=True)
        ]
        cache = self.cache if processes.is_first() else None
        totals, parts, _ = self.reward.scores(rollouts, cache=cache, **self.trl_arguments())
        rewards, *of_parts = np.array([totals, *parts.values()], np.float64).reshape(-1, *seeds.shape)
        remaining = iter(completions)
        return [
            Rewarded(list(islice(remaining, len(own))), own, dict(zip(parts, theirs, strict=True)))
            for own, *theirs in zip(rewards, *of_parts, strict=True)
        ]

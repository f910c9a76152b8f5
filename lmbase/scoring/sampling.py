"""Choosing the next token of every sequence in a batch, on the device, with one copy back to the host."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from torch import Tensor

from lmbase.data.rows import Ids
from lmbase.devices import to_device
from lmbase.scoring.head import tempered

# In the order of `generate`: each setting's warper, its value when unset, and the value that turns it off.
_WARPERS = {
    "top_h": (transformers.TopHLogitsWarper, None, None),
    "top_k": (transformers.TopKLogitsWarper, 50, 0),
    "top_p": (transformers.TopPLogitsWarper, None, 1),
    "min_p": (transformers.MinPLogitsWarper, None, 0),
    "typical_p": (transformers.TypicalLogitsWarper, None, 1),
    "epsilon_cutoff": (transformers.EpsilonLogitsWarper, None, 0),
    "eta_cutoff": (transformers.EtaLogitsWarper, None, 0),
}


class GenerationRequest(NamedTuple):
    prompt: Ids
    seed: int = 0
    uses_config: bool = True  # whether the model's generation config (top-k, penalties and so on) applies
    # Given the new tokens so far, says that the rest is not needed. Only the packed path stops early.
    is_done: Callable[[list[int]], bool] = lambda tokens: False


class TokenPicker:
    """Processes logits as `generate` does under a model's generation config, and picks a token from them."""

    def __init__(self, config: Any, temperature: float) -> None:
        self._temperature, self._steps = temperature, transformers.LogitsProcessorList()
        self._reads_history = config.repetition_penalty not in (None, 1.0)
        if self._reads_history:
            self._steps.append(transformers.RepetitionPenaltyLogitsProcessor(float(config.repetition_penalty)))
        if temperature:
            self._steps += _warpers(config, temperature)

    def __call__(
        self, logits: Tensor, requests: Sequence[GenerationRequest], written: list[list[int]]
    ) -> list[int]:
        """`logits` is [requests, vocabulary], and `written` the new tokens so far. Non-finite logits give -1."""
        plain = tempered(logits, self._temperature or 1)
        if self._steps and any(request.uses_config for request in requests):
            history = to_device(_histories(requests, written), logits.device) if self._reads_history else None
            uses_config = to_device([request.uses_config for request in requests], logits.device)
            logits = torch.where(uses_config[:, None], self._steps(history, logits), plain)
        else:
            logits = plain
        best, tokens = logits.max(-1)
        if self._temperature:
            # The largest of p / Exp(1) is a sample from p, which is how `torch.multinomial` takes one.
            noise, generator = torch.empty_like(logits), torch.Generator(logits.device)
            for row, request, own in zip(noise, requests, written, strict=True):
                _fill_exponential(row, generator.manual_seed(request.seed + len(own)))
            tokens = logits.softmax(-1).div_(noise).argmax(-1)
        return torch.where(best.isfinite(), tokens, -1).tolist()


class SeededSampling(transformers.LogitsProcessor):
    """Makes a greedy `generate` sample. Each row gets the tokens that it would get alone, under its own seed."""

    def __init__(
        self, config: Any, temperature: float, batch: list[GenerationRequest], device: torch.device
    ) -> None:
        """Without a `config`, only the temperature is applied to the logits."""
        self._steps = transformers.LogitsProcessorList(_warpers(config, temperature))
        self._generators = [torch.Generator(device).manual_seed(request.seed) for request in batch]

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        noise = torch.empty_like(scores)
        for row, generator in zip(noise, self._generators, strict=True):
            _fill_exponential(row, generator)
        probabilities: Tensor = self._steps(input_ids, scores).softmax(-1)
        return probabilities.div_(noise)


def _fill_exponential(row: Tensor, generator: torch.Generator) -> None:
    """What `row.exponential_` gives. On a CPU that takes one logarithm at a time, and three times as long."""
    if row.is_cpu:
        row.copy_(torch.rand(len(row), dtype=torch.float64, generator=generator).neg_().log1p_()).neg_()
    else:
        row.exponential_(generator=generator)


def _warpers(config: Any, temperature: float) -> list[Any]:
    steps = [transformers.TemperatureLogitsWarper(float(temperature))]
    for name, (warper, unset, neutral) in _WARPERS.items() if config else ():
        value = unset if getattr(config, name, None) is None else getattr(config, name)
        steps += [] if value in (None, neutral) else [warper(value)]
    return steps


def _histories(requests: Sequence[GenerationRequest], written: list[list[int]]) -> Any:
    """All tokens so far, padded with each sequence's last one, because a repeated token adds no penalty."""
    rows = [np.array([*request.prompt, *own], np.int64) for request, own in zip(requests, written, strict=True)]
    longest = max(map(len, rows))
    return np.stack([np.pad(row, (0, longest - len(row)), "edge") for row in rows])

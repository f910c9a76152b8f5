"""Sampling completions from any model in memory, whether it was loaded from a folder or is being trained.

There are two paths. The padded one calls transformers' `generate` on small batches, and works for every model. The
packed one grows all sequences in one prefix tree (`lmbase.scoring.decoding`), which is faster for many prompts.
On both, each prompt has its own seed, so its completion does not depend on what shares its batch.
"""

import logging
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import LogitsProcessor

from lmbase.data.rows import Ids
from lmbase.data.templates import Template
from lmbase.devices import FP16_SWITCH, without_cudnn_attention
from lmbase.errors import InputError
from lmbase.models.loading import context_length
from lmbase.scoring import decoding
from lmbase.scoring.sampling import GenerationRequest, SeededSampling, TokenPicker
from lmbase.scoring.scorer import Scorer
from quant.linear import cached_quantized_weights

log = logging.getLogger(__name__)
_BATCH = 8
# Settings of a generation config that give another result if the prompt is padded.
_READ_PADDING = ("min_length", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size")
# Settings that only the padded path follows.
_PADDED_ONLY = (
    "no_repeat_ngram_size",
    "bad_words_ids",
    "sequence_bias",
    "suppress_tokens",
    "begin_suppress_tokens",
    "min_length",
    "min_new_tokens",
    "min_p",
)
_WITHOUT_CONFIG: dict[str, Any] = dict.fromkeys(_PADDED_ONLY) | {"repetition_penalty": 1.0}


class Completion(NamedTuple):
    text: str
    ids: list[int]  # without the stop token
    stop: list[int]  # the stop token, if the model wrote one before the limit

    @property
    def stopped(self) -> bool:
        return bool(self.stop)


class Sampler:
    """Completes prompts with the scorer's model as it is now, until a stop token of the model or the template."""

    def __init__(self, scorer: Scorer, template: Template, name: str = "") -> None:
        """`name` is what messages call the model."""
        self.scorer, self.template, self._model = scorer, template, scorer.model
        self._name = name or scorer.model.name_or_path or "The model"

    @cached_property
    def padded_reason(self) -> str | None:
        """Why `as_completed` cannot take the packed path, or None if it can."""
        settings = [key for key in _PADDED_ONLY if getattr(self._model.generation_config, key, None)]
        reason = (
            f"its generation config sets {settings[0]}" if settings else decoding.unsupported_reason(self.scorer)
        )
        if reason:
            log.warning(f"{self._name} generates in padded batches, which is slower, because {reason}")
        return reason

    def generate(
        self, prompts: Sequence[Ids], max_new_tokens: int, *, temperature: float = 0.0, streamer: Any = None
    ) -> list[Completion]:
        """Completes a few prompts in order, on the padded path. Seeds come from torch's global generator.

        `streamer` is one of transformers'. Under FSDP, every process must make the same call.
        """
        seeds = torch.randint(2**62, [len(prompts)]).tolist() if temperature else [0] * len(prompts)
        return list(
            self._padded(list(map(GenerationRequest, prompts, seeds)), max_new_tokens, temperature, streamer)
        )

    def as_completed(
        self, requests: Sequence[GenerationRequest], max_new_tokens: int, temperature: float
    ) -> Iterator[tuple[int, Completion]]:
        """Yields each request's index and completion as soon as it ends, on the fastest path that is exact."""
        if not self.padded_reason:
            yield from self._packed(requests, max_new_tokens, temperature)
            return
        order = sorted(range(len(requests)), key=lambda index: -len(requests[index].prompt))
        for uses_config in (True, False):
            group = [index for index in order if requests[index].uses_config == uses_config]
            for batch in (group[start : start + _BATCH] for start in range(0, len(group), _BATCH)):
                completions = self._padded([requests[index] for index in batch], max_new_tokens, temperature)
                yield from zip(batch, completions, strict=True)

    def _packed(
        self, requests: Sequence[GenerationRequest], max_new_tokens: int, temperature: float
    ) -> Iterator[tuple[int, Completion]]:
        model, was_training = self._model, self._model.training
        stops, limit = stop_ids(model, self.template), context_length(model.config)
        pick = TokenPicker(model.generation_config, temperature)
        written: list[list[int]] = [[] for _ in requests]

        def choose(indices: list[int], logits: Tensor) -> list[int | None]:
            tokens = pick(logits, [requests[i] for i in indices], [written[i] for i in indices])
            if min(tokens) < 0:
                raise not_finite(self._name, self.scorer.dtype)
            return list(map(extend, indices, tokens))

        def extend(index: int, token: int) -> int | None:
            request, tokens = requests[index], written[index]
            tokens.append(token)
            is_full = len(tokens) >= max_new_tokens or len(request.prompt) + len(tokens) == limit
            return None if token in stops or is_full or request.is_done(tokens) else token

        model.eval()  # Not `scorer.evaluating`: its `no_grad` would also hold in the caller, between yields.
        try:
            for index in decoding.decode(self.scorer, [r.prompt for r in requests], max_new_tokens, choose):
                yield index, self._completion(written[index], stops)
        finally:
            model.train(was_training)

    def _padded(
        self, requests: Sequence[GenerationRequest], max_new_tokens: int, temperature: float, streamer: Any = None
    ) -> Iterator[Completion]:
        """The requests must agree on `uses_config`."""
        scorer, model, stops = self.scorer, self._model, stop_ids(self._model, self.template)
        for room, batch in _batches(model, requests, max_new_tokens):
            width = max(len(request.prompt) for request in batch)
            # A repetition penalty also reads the padding, so the padding repeats the prompt's first token.
            ids = np.stack([np.pad(r.prompt, (width - len(r.prompt), 0), "edge") for r in batch])
            is_prompt = np.stack([np.arange(width) >= width - len(r.prompt) for r in batch])
            config, watch = model.generation_config if batch[0].uses_config else None, _FiniteLogits()
            sampling = [SeededSampling(config, temperature, batch, model.device)] if temperature else []
            # Autocast's cache would hold a 16-bit copy of every weight that trains.
            precision = torch.autocast(scorer.device.type, scorer.autocast, scorer.autocast is not None, False)
            with scorer.evaluating(), precision, cached_quantized_weights(model), without_cudnn_attention():
                written = model.generate(
                    input_ids=torch.tensor(ids, device=model.device).long(),
                    attention_mask=torch.tensor(is_prompt, device=model.device).long(),
                    max_new_tokens=room,
                    eos_token_id=stops,
                    pad_token_id=stops[0],
                    use_cache=True,
                    streamer=streamer,
                    logits_processor=[watch, *sampling],
                    synced_gpus=scorer.is_sharded,
                    do_sample=False,
                    **{} if config else _WITHOUT_CONFIG,
                )
            if not watch.were_finite:
                raise not_finite(self._name, scorer.dtype)
            yield from (self._completion(tokens, stops) for tokens in written[:, width:].tolist())

    def _completion(self, tokens: list[int], stops: list[int]) -> Completion:
        length = next((index for index, token in enumerate(tokens) if token in stops), len(tokens))
        text = self.template.tokenizer.decode(tokens[:length], skip_special_tokens=True).strip()
        return Completion(text, tokens[:length], tokens[length : length + 1])


class _FiniteLogits(LogitsProcessor):
    """Notices NaN logits, which `generate` would turn into text, without making the host wait at every token."""

    were_finite: Any = True

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        is_finite = scores.amax(-1, keepdim=True).isfinite()
        self.were_finite &= is_finite.all()
        return torch.where(is_finite, scores, 0)  # Sampling from NaN would fail an assertion on the GPU.


class LogitsNotFinite(InputError):
    """A trainer tells it from other errors, because there the cause is usually its own steps."""


def not_finite(name: str, dtype: torch.dtype) -> LogitsNotFinite:
    if dtype == torch.float16:
        return LogitsNotFinite(
            f"{name} overflows FP16, which is the default on a GPU without BF16. Set the environment variable "
            f"{FP16_SWITCH}=0 to run it in fp32, which takes twice the memory, or use a GPU with BF16."
        )
    return LogitsNotFinite(f"{name} gives logits that are not finite. Check that its weights are not damaged.")


def stop_ids(model: Any, template: Template) -> list[int]:
    own = model.generation_config.eos_token_id
    return sorted({*template.stop_ids, *([own] if isinstance(own, int) else own or [])})


def _batches(
    model: Any, requests: Sequence[GenerationRequest], max_new_tokens: int
) -> Iterator[tuple[int, list[GenerationRequest]]]:
    """Batches of neighbouring requests that padding does not affect, each with the new tokens it has room for."""
    limit = context_length(model.config)
    reads_padding = any(getattr(model.generation_config, key, None) for key in _READ_PADDING)

    def needs(request: GenerationRequest) -> tuple[int, int]:
        length = len(request.prompt)
        if limit and length >= limit:
            raise InputError(f"The prompt has {length} tokens, and the model reads at most {limit}. Shorten it.")
        return min(max_new_tokens, limit - length) if limit else max_new_tokens, length * reads_padding

    for (room, _), group in groupby(requests, needs):
        members = list(group)
        yield from ((room, members[start : start + _BATCH]) for start in range(0, len(members), _BATCH))

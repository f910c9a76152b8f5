"""A transformers model that runs in this process, as a chat model."""

import gc
import logging
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import permutations
from typing import Any

import numpy as np
import torch

from lmbase.chat import reasoning
from lmbase.chat.requests import Reply, Request, Sampling
from lmbase.data.rendered_text import OTHER_TEMPLATE
from lmbase.data.rows import Ids, Row, Tokens, shared_length
from lmbase.data.templates import Template
from lmbase.devices import inference_place, to_host
from lmbase.errors import InputError, RowError
from lmbase.generation import Sampler, not_finite
from lmbase.models.hub import ModelSource
from lmbase.models.loading import context_length, load_config, load_model, load_tokenizer, skeleton
from lmbase.scoring import decoding, footprint
from lmbase.scoring.sampling import GenerationRequest
from lmbase.scoring.scorer import Scorer

log = logging.getLogger(__name__)
_DECODING_CONTEXT = 8
# The special tokens of tool calls, such as [TOOL_CALLS], <arg_key> and Gemma 4's quotation mark.
_TOOL_CALL_TOKEN = re.compile(r'tool.(?:call|sep)|ARGS|CALL_ID|arg_(?:key|value)|function_call|DSML|\|"\|', re.I)


class LocalModel:
    """Its weights load at the first request, so a run that finds every reply in the cache never loads them."""

    is_local = True
    meter: Any = None

    def __init__(self, source: ModelSource, template: Template | str | None = None) -> None:
        """`template` is another model's `Template`, or a value of `data.chat_template`."""
        self.source, self.revision, self.fingerprint = source, source.revision, source.fingerprint()
        self._device, self._dtype = inference_place()
        self.context = context_length(load_config(source))
        self.template = template if isinstance(template, Template) else Template(load_tokenizer(source, template))
        self._path: dict[str, str] = {}  # how it generates, which is known once it has
        variant = [
            source.rounding and repr(source.rounding),
            source.quant == "nf4",
            # FP16 and fp32 share cached replies, so that a run on a GPU without BF16 can resume in either.
            str(torch.float32 if self._dtype == torch.float16 else self._dtype),
            self.template.source,
        ]
        self.identity = [
            source.first_name or source.name,
            source.revision,
            source.weights.revision,
            self.fingerprint,
            *variant,
        ]
        special = set(self.template.special_tokens)
        kept = reasoning.markers_among(special) | set(filter(_TOOL_CALL_TOKEN.search, special))
        self._skipped_ids = set(self.template.tokenizer.convert_tokens_to_ids(list(special - kept)))
        # Replies that were cached without these markers cannot be split into thinking and answer.
        self.identity += sorted(filter(reasoning.left_open, kept))

    def check(self, requests: Sequence[Request]) -> None:
        for request in requests:
            self._encode(request)

    def describe(self) -> dict[str, Any]:
        return {"device": str(self._device), "precision": str(self._dtype).removeprefix("torch.")} | self._path

    def reply(self, requests: Sequence[Request], sampling: Sampling) -> Iterator[tuple[int, Reply]]:
        prompts = [self._encode(request) for request in requests]
        yield from self._likeliest({i: r for i, r in enumerate(requests) if r.choices}, prompts)
        if not (free := [index for index, request in enumerate(requests) if not request.choices]):
            return
        asked = [self._generation_request(requests[index], prompts[index], sampling) for index in free]
        for at, completion in self.sampler.as_completed(asked, *sampling):
            index, tokens = free[at], completion.ids
            is_truncated = not (completion.stopped or asked[at].is_done(tokens))
            ids = (*tokens, *completion.stop) if requests[index].tokens else ()
            yield (
                index,
                Reply(self._decode(prompts[index], tokens), is_truncated, len(prompts[index]), len(tokens), ids),
            )

    @cached_property
    def scorer(self) -> Scorer:
        log.info(f"Loading {self.source.name}")
        return Scorer(load_model(self.source, self._device, self._dtype, self.source.quant).eval())

    @cached_property
    def sampler(self) -> Sampler:
        sampler = Sampler(self.scorer, self.template, self.source.name)
        reason = sampler.padded_reason
        self._path = {"generation": "padded", "reason": reason} if reason else {"generation": "packed"}
        return sampler

    def memory(self, *, on_gpu: bool = False) -> int:
        shape, size = footprint.shape_of(skeleton(self.source)), 2 if on_gpu else self._dtype.itemsize
        weights = shape.weights * size - shape.body * (size - footprint.NF4_BYTES) * (self.source.quant == "nf4")
        if not on_gpu and self._device.type == "cpu":
            return round(weights + footprint.CPU_OVERHEAD)
        cache = size * shape.cached * decoding.MOST_CACHED_TOKENS
        one_pass = footprint.PassMemory(shape, footprint.Workload(), size)
        return round(weights + cache + one_pass(decoding.MOST_NEW_TOKENS, 1, shape.vocabulary))

    def unload(self) -> None:
        for name in ("sampler", "scorer"):
            vars(self).pop(name, None)
        gc.collect()

    def _encode(self, request: Request, choice: str = "") -> Ids:
        if request.tokens:
            return np.array(request.tokens, np.int32)
        try:
            ids = self.template.encode_chat(request.messages, request.opening + choice, tools=request.tools)
        except RowError as error:
            problem = str(error).replace(OTHER_TEMPLATE, ". Use a model whose chat template supports tools")
            raise InputError(f"{self.source.name} cannot read this chat: {problem}.") from error
        if self.context and len(ids) >= self.context:
            raise InputError(
                f"A prompt has {len(ids)} tokens, and {self.source.name} reads at most {self.context}. It ends: "
                f"{request.messages[-1]['content'][-80:]!r}. Shorten it, or use a model with a longer context."
            )
        return ids

    def _likeliest(self, requests: dict[int, Request], prompts: list[Ids]) -> Iterator[tuple[int, Reply]]:
        """A choice's probability is the sum over its two spellings: as given, and capitalized."""
        rows = [Row.of(index, self._spellings(request, prompts[index])) for index, request in requests.items()]
        for batch, scores in self.scorer.in_batches(rows, self.scorer.logps) if rows else ():
            totals = iter([logps.sum().item() for logps in to_host(scores)])
            for row in batch:
                choices = requests[row.line].choices
                logps = [np.logaddexp.reduce([next(totals) for _ in _forms(choice)]) for choice in choices]
                self.require_finite(np.isfinite(logps).all())
                likeliest = choices[int(np.argmax(logps))]
                yield row.line, Reply(likeliest, False, len(prompts[row.line]), 0, logps=tuple(map(float, logps)))

    def _spellings(self, request: Request, prompt: Ids) -> tuple[Tokens, ...]:
        spelled = [self._encode(request, form) for choice in request.choices for form in _forms(choice)]
        # `good` would always be likelier than `good enough`, unless both must end there.
        if any(shared_length(a, b) == len(a) for a, b in permutations(spelled, 2)):
            stop = self.template.encode(self.template.stop)
            spelled = [np.concatenate([ids, stop]) for ids in spelled]
        start = min(shared_length(prompt, ids) for ids in spelled)
        return tuple(Tokens(ids, np.arange(len(ids)) >= start) for ids in spelled)

    def _generation_request(self, request: Request, prompt: Ids, sampling: Sampling) -> GenerationRequest:
        def is_done(tokens: list[int]) -> bool:
            return bool(request.stop and request.stop.is_reached(self._decode(prompt, tokens)))

        uses_config = not (request.tokens and sampling.temperature == 1)
        return GenerationRequest(prompt, int.from_bytes(request.digest[:7]), uses_config, is_done)

    def _decode(self, prompt: Ids, tokens: list[int]) -> str:
        """Decodes with the prompt's end, as some tokenizers drop a first space and some templates open <think>."""

        def decode(ids: list[int]) -> str:
            return str(self.template.tokenizer.decode([token for token in ids if token not in self._skipped_ids]))

        before = decode(last := prompt[-_DECODING_CONTEXT:].tolist())
        return reasoning.left_open(before) + decode([*last, *tokens]).removeprefix(before)

    def require_finite(self, is_finite: Any) -> None:
        if not is_finite:
            raise not_finite(self.source.name, self._dtype)


def _forms(choice: str) -> list[str]:
    return list(dict.fromkeys([choice, choice[:1].upper() + choice[1:]]))

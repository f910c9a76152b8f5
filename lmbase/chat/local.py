"""A transformers model in this process."""

import gc
import logging
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import permutations
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from lmbase import footprint, generation
from lmbase.chat.requests import Reply, Request, Sampling
from lmbase.data.rows import Ids, Row, Tokens, sequences_of, shared_length
from lmbase.data.templates import Template
from lmbase.errors import InputError, RowError
from lmbase.hub import ModelSource
from lmbase.models import inference_place, load_config, load_model, load_tokenizer
from lmbase.scoring import decoding
from lmbase.scoring.scorer import Scorer

log = logging.getLogger(__name__)
_PLAIN_BATCH, _CONTEXT = 8, 8


class LocalModel:
    """Its weights load at the first request, so a run that finds every reply in the cache never loads them."""

    is_local = True

    def __init__(self, source: ModelSource, template: Template | str | None = None) -> None:
        """`template` is another model's, or what `data.chat_template` takes."""
        self.source, self.revision, self.fingerprint = source, source.revision, source.fingerprint()
        self._device, self._dtype = inference_place()
        self.context = generation.context_length(load_config(source))
        self.template = template if isinstance(template, Template) else Template(load_tokenizer(source, template))
        held = [
            source.rounding and repr(source.rounding),
            source.quant == "nf4",
            str(self._dtype),
            self.template.source,
        ]
        self.identity = [source.name, source.revision, source.weights.revision, self.fingerprint, *held]

    def check(self, requests: Sequence[Request]) -> None:
        for request in requests:
            self._encode(request)

    def describe(self) -> dict[str, Any]:
        place = {"device": str(self._device), "precision": str(self._dtype).removeprefix("torch.")}
        if "_obstacle" not in vars(self):
            return place
        return place | (
            {"generation": "padded", "reason": self._obstacle} if self._obstacle else {"generation": "packed"}
        )

    def reply(self, requests: Sequence[Request], sampling: Sampling) -> Iterator[tuple[int, Reply]]:
        prompts = [self._encode(request) for request in requests]
        yield from self._likeliest({i: r for i, r in enumerate(requests) if r.choices}, prompts)
        if free := [index for index, request in enumerate(requests) if not request.choices]:
            write = self._write_padded if self._obstacle else self._write_packed
            for place, reply in write([requests[i] for i in free], [prompts[i] for i in free], sampling):
                yield free[place], reply

    @cached_property
    def scorer(self) -> Scorer:
        log.info(f"Loading {self.source.name}")
        return Scorer(load_model(self.source, self._device, self._dtype, self.source.quant).eval())

    def memory(self) -> int:
        return round(footprint.to_answer(self.source))

    def unload(self) -> None:
        vars(self).pop("scorer", None)
        gc.collect()

    @cached_property
    def _obstacle(self) -> str | None:
        rules = [rule for rule in generation.RULES if getattr(self.scorer.model.generation_config, rule, None)]
        reason = f"its generation config sets {rules[0]}" if rules else decoding.obstacle(self.scorer)
        if reason:
            log.warning(f"{self.source.name} generates in padded batches, which is slower, because {reason}")
        return reason

    def _encode(self, request: Request, choice: str = "") -> Ids:
        if request.tokens:
            return np.array(request.tokens, np.int32)
        try:
            ids = self.template.encode_chat(request.messages, request.opening + choice)
        except RowError as error:
            has_system = request.messages[0]["role"] == "system"
            fix = " A system prompt needs a model whose template takes one." if has_system else ""
            raise InputError(f"{self.source.name} cannot be asked: {error}.{fix}") from error
        if self.context and len(ids) >= self.context:
            raise InputError(
                f"A prompt has {len(ids)} tokens, and {self.source.name} reads at most {self.context}. It ends: "
                f"{request.messages[-1]['content'][-80:]!r}. Shorten it, or use a model that reads more."
            )
        return ids

    def _likeliest(self, requests: dict[int, Request], prompts: list[Ids]) -> Iterator[tuple[int, Reply]]:
        """A choice has the probability of all its spellings: as given, and with a capital."""
        rows = [Row(index, self._spellings(request, prompts[index])) for index, request in requests.items()]
        for batch in self.scorer.micro_batches(rows) if rows else ():
            with self.scorer.evaluating():
                totals = iter([logps.sum().item() for logps in self.scorer(sequences_of(batch))])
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

    def _write_packed(
        self, requests: list[Request], prompts: list[Ids], sampling: Sampling
    ) -> Iterator[tuple[int, Reply]]:
        model = self.scorer.model
        stops, shape = generation.stop_ids(model, self.template), _shaping(model.generation_config, sampling)
        written: list[list[int]] = [[] for _ in requests]
        replies: dict[int, Reply] = {}

        def choose(index: int, logits: Tensor) -> int | None:
            request, prompt, tokens = requests[index], prompts[index], written[index]
            if shape and not _is_unshaped(request, sampling):
                logits = shape(torch.tensor([[*prompt, *tokens]], device=logits.device).long(), logits[None])[0]
            best, token = logits.max(-1)
            self.require_finite(best.isfinite())
            if sampling.temperature:
                # A draw depends on its own request alone, and not on what shares its batch.
                random = torch.Generator().manual_seed(_seed(request) + len(tokens))
                token = torch.multinomial(logits.softmax(-1).cpu(), 1, generator=random)
            ids, has_ended = (*tokens, int(token)) if request.tokens else (), int(token) in stops
            tokens += [] if has_ended else [int(token)]
            has_ended = has_ended or bool(request.stop and request.stop.is_reached(self._decode(prompt, tokens)))
            if not has_ended and len(tokens) < sampling.max_tokens and len(prompt) + len(tokens) != self.context:
                return int(token)
            replies[index] = Reply(self._decode(prompt, tokens), not has_ended, len(prompt), len(tokens), ids)
            return None

        for index in decoding.decode(self.scorer, prompts, sampling.max_tokens, choose):
            yield index, replies.pop(index)

    def _write_padded(
        self, requests: list[Request], prompts: list[Ids], sampling: Sampling
    ) -> Iterator[tuple[int, Reply]]:
        order = sorted(range(len(prompts)), key=lambda index: -len(prompts[index]))
        size = 1 if sampling.temperature else _PLAIN_BATCH
        for batch in (order[start : start + size] for start in range(0, len(order), size)):
            with torch.random.fork_rng():
                torch.manual_seed(_seed(requests[batch[0]]))
                answers = generation.answer(
                    self.scorer.model,
                    self.template,
                    [prompts[index] for index in batch],
                    sampling.max_tokens,
                    temperature=sampling.temperature,
                    unshaped=_is_unshaped(requests[batch[0]], sampling),
                )
            for index, answer in zip(batch, answers, strict=True):
                text, stop = self._decode(prompts[index], answer.ids), requests[index].stop
                has_ended = answer.stopped or bool(stop and stop.is_reached(text))
                ids = (*answer.ids, *answer.stop) if requests[index].tokens else ()
                yield index, Reply(text, not has_ended, len(prompts[index]), answer.tokens, ids)

    def _decode(self, prompt: Ids, tokens: list[int]) -> str:
        """With the tokens before them: some tokenizers drop a first space, and some templates open a thought."""
        decode, last = self.template.tokenizer.decode, prompt[-_CONTEXT:].tolist()
        before: str = decode(last, skip_special_tokens=True)
        text = str(decode([*last, *tokens], skip_special_tokens=True)).removeprefix(before)
        return "<think>" * before.rstrip().endswith("<think>") + text

    def require_finite(self, is_finite: Any) -> None:
        if not is_finite:
            raise InputError(f"{self.source.name} gives scores that are not finite. Are its weights whole?")


def _forms(choice: str) -> list[str]:
    return list(dict.fromkeys([choice, choice[:1].upper() + choice[1:]]))


def _is_unshaped(request: Request, sampling: Sampling) -> bool:
    return bool(request.tokens) and sampling.temperature == 1


def _seed(request: Request) -> int:
    return int.from_bytes(request.digest[:7])


def _shaping(config: Any, sampling: Sampling) -> Any:
    """What `generate` does to logits under a model's generation config."""
    steps = transformers.LogitsProcessorList()
    if config.repetition_penalty not in (None, 1.0):
        steps.append(transformers.RepetitionPenaltyLogitsProcessor(float(config.repetition_penalty)))
    if sampling.temperature:
        steps.append(transformers.TemperatureLogitsWarper(float(sampling.temperature)))
        if top_k := 50 if config.top_k is None else config.top_k:
            steps.append(transformers.TopKLogitsWarper(top_k))
        if (config.top_p or 1.0) < 1.0:
            steps.append(transformers.TopPLogitsWarper(config.top_p))
    return steps

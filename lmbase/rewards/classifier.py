"""A model with a classification head as a reward: a reward model's one output, or the probability of a label."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForSequenceClassification

from lmbase.chat.requests import Counter, Reply
from lmbase.data.messages import Turns, transcript, turn
from lmbase.data.templates import Template
from lmbase.devices import inference_place, without_cudnn_attention
from lmbase.errors import InputError, RowError
from lmbase.generation import not_finite
from lmbase.models.hub import ModelSource
from lmbase.models.loading import context_length, load_tokenizer, load_weights, loading
from lmbase.rewards.rollouts import Rollout, Scored

log = logging.getLogger(__name__)
_BATCH_TOKENS = 4096


class Classifier:
    """A reward model reads the prompt and the reply. With a `label`, the model reads the reply alone.

    Its weights are loaded for the first reply, and stay until `unload`.
    """

    def __init__(self, source: ModelSource, label: str | None = None, *, may_have_labels: bool = True) -> None:
        self.source, self.name = source, label or "classifier"
        with loading("config", source):
            config = AutoConfig.from_pretrained(source.name, **source.options)
        if config.num_labels != 1 and not may_have_labels:
            raise InputError(f"{source.name} has {config.num_labels} outputs, but a reward model must have one.")
        self._output = _output_of(label, config.id2label, source.name)
        self._is_multi_label = config.problem_type == "multi_label_classification"
        # transformers refuses a batch for a model that has no padding token, even if it needs no padding.
        self._takes_batches = getattr(config.get_text_config(), "pad_token_id", None) is not None
        self._tokenizer = load_tokenizer(source)
        self._tokenizer.truncation_side = "left"
        self._limit = min(self._tokenizer.model_max_length, context_length(config) or 2**31)
        self._template = Template(self._tokenizer) if self._tokenizer.chat_template else None
        self._model: Any = None
        self._has_warned = False

    def check(self, rows: Sequence[Rollout]) -> None:
        for row in rows[:1]:
            self._inputs(row.example.as_chat().prompt, "?")

    def scores(self, rollouts: Sequence[Rollout], cache: Path | None = None, **trl_arguments: Any) -> list[Scored]:
        answers = [(rollout.example.as_chat().prompt, Reply(rollout.reply).spoken) for rollout in rollouts]
        return list(map(Scored, self.rate(answers)))

    def rate(self, answers: Sequence[tuple[Turns, str]], progress: Counter = lambda *_: None) -> list[float]:
        """Only inputs of equal length share a batch. Padding would change the result of some models."""
        inputs = [self._inputs(*answer) for answer in answers]
        by_length: dict[int, list[int]] = defaultdict(list)
        for index, own in enumerate(inputs):
            by_length[len(own["input_ids"])].append(index)
        found: dict[int, float] = {}
        for length, indices in by_length.items():
            size = max(_BATCH_TOKENS // length, 1) if self._takes_batches else 1
            for batch in (indices[start : start + size] for start in range(0, len(indices), size)):
                found.update(zip(batch, self._forward([inputs[index] for index in batch]), strict=True))
                progress(len(found), len(inputs))
        if (truncated := len(by_length.get(self._limit, ()))) and not self._has_warned:
            log.warning(f"The reward model read only the last {self._limit} tokens of {truncated} conversations")
            self._has_warned = True
        return [found[index] for index in range(len(inputs))]

    def unload(self) -> None:
        self._model = None

    def _forward(self, inputs: Sequence[dict[str, list[int]]]) -> list[float]:
        device, dtype = inference_place()
        if self._model is None:
            with torch.random.fork_rng(devices=[]):  # A resumed run loads it at another step.
                self._model = load_weights(
                    self.source, AutoModelForSequenceClassification, dtype=dtype, device_map={"": device}
                ).eval()
        batch = {key: torch.tensor([own[key] for own in inputs]).long().to(device) for key in inputs[0]}
        with torch.no_grad(), without_cudnn_attention():
            logits = self._model(**batch).logits.float().cpu()
        if not logits.isfinite().all():
            raise not_finite(self.source.name, dtype)
        if self._output is not None:
            logits = logits.sigmoid() if self._is_multi_label else logits.softmax(-1)
        return logits[:, self._output or 0].tolist()  # type: ignore[no-any-return]

    def _inputs(self, prompt: Turns, answer: str) -> dict[str, list[int]]:
        if self._output is not None or not self._template:
            texts = (answer,) if self._output is not None else (transcript(prompt), answer)
            found = self._tokenizer(*texts, truncation=True, max_length=self._limit, split_special_tokens=True)
            # An empty reply has no tokens if the tokenizer adds none of its own.
            return dict(found if found["input_ids"] else self._tokenizer(self._tokenizer.eos_token or " "))
        try:
            ids = self._template.encode_chat([*prompt, turn("assistant", answer)], to_answer=False)
        except RowError as error:
            raise InputError(f"{self.source.name} cannot judge: {error}.") from error
        return {"input_ids": list(map(int, ids[-self._limit :]))}


def _output_of(label: str | None, names: dict[int, str], model: str) -> int | None:
    if len(names) == 1:
        if label is not None:
            raise InputError(f"`label` has no effect, because {model} has only one output. Remove it.")
        return None
    for fold in (str, str.lower):
        for index, name in names.items():
            if label is not None and fold(name) == fold(label):
                return index
    problem = f"{len(names)} outputs" if label is None else f"no label {label}"
    raise InputError(f"The classifier {model} has {problem}. Set `label` to one of: {', '.join(names.values())}.")

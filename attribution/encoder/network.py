"""AirRep's encoder: a head on the mean hidden state of a text encoder."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import save_file
from torch import Tensor, nn

from attribution.corpus import PlainText, plain_text
from attribution.embedder import Embedder, OnProgress, Vectors, digest, no_progress
from attribution.encoder import pretrained
from attribution.encoder.head import Head
from attribution.encoder.inputs import MAX_TOKENS, EncoderInput, tokenize
from lmbase.data.messages import Example
from lmbase.devices import default_device, without_cudnn_attention
from lmbase.models.hub import ModelSource

_CPU_TOKENS, _GPU_TOKENS = 1024, 32768
_PART_LENGTH = 600  # in characters


class Encoder(nn.Module, Embedder):
    def __init__(self, base: Any, tokenizer: Any, head: Head | None) -> None:
        """Without a head it is untrained, and a vector is the normalized mean hidden state."""
        super().__init__()
        self.base, self.tokenizer, self.head = base, tokenizer, head
        self.sharpness = head.sharpness if head else None
        # RoBERTa and similar models number their positions from just after the padding token's id.
        unusable = getattr(getattr(base, "embeddings", None), "padding_idx", -1) + 1
        positions = getattr(base.config, "max_position_embeddings", None) or MAX_TOKENS + unusable
        self._limit = min(MAX_TOKENS, tokenizer.model_max_length, positions - unusable)
        self.to(default_device()).eval()

    @classmethod
    def load(cls, source: ModelSource, layers: int | None = None) -> Self:
        return cls(*pretrained.load(source, layers))

    def save(self, folder: Path) -> None:
        if self.head:
            version = pretrained.FORMAT_VERSION if self.head.kernel else 1
            self.base.config.airrep = {"format_version": version, **self.head.settings}
        self.base.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)
        if self.head:
            save_file(self.head.state_dict(), folder / pretrained.HEAD)

    @torch.no_grad()
    def embed(self, answers: Sequence[Example], progress: OnProgress = no_progress) -> NDArray[np.float32]:
        inputs = self.tokenize(answers)
        self.truncated += sum(item.is_truncated for item in inputs)
        features = self.features(inputs, progress, states=self.head.states if self.head else 1)
        vectors: Tensor = self.head(features, inputs) if self.head else nn.functional.normalize(features)
        return vectors.cpu().numpy()

    @torch.no_grad()
    def separate_states(self, texts: Sequence[PlainText], progress: OnProgress) -> tuple[Vectors, Vectors]:
        states = []
        for start in range(0, len(texts), self.segment_rows):
            block = texts[start : start + self.segment_rows]
            # Each is encoded in the place of an answer. A long prompt keeps its end, where the question is.
            parts = [part for prompt, answer in block for part in (prompt[-_PART_LENGTH:], answer[:_PART_LENGTH])]
            inputs = tokenize(self.tokenizer, [PlainText("", part) for part in parts], self._limit)
            means = self.features(inputs, lambda done, start=start: progress(2 * start + done), states=2)  # type: ignore[misc]
            states.append(means.chunk(2, dim=1)[1].cpu().numpy())
        both = np.concatenate(states)
        return both[0::2], both[1::2]

    @property
    def fingerprint(self) -> str:
        probe = tokenize(self.tokenizer, [pretrained.PROBE], self._limit)[0].ids
        return digest((self.head and self.head.split, self._limit, len(self.tokenizer), probe), self.parameters())

    def tokenize(self, answers: Sequence[Example]) -> list[EncoderInput]:
        return tokenize(self.tokenizer, list(map(plain_text, answers)), self._limit)

    def batches(self, inputs: Sequence[EncoderInput]) -> Iterator[list[int]]:
        """Yields the positions of inputs of similar length, in batches that fit a token budget."""
        budget = _CPU_TOKENS if self.base.device.type == "cpu" else _GPU_TOKENS
        order, start = sorted(range(len(inputs)), key=lambda place: -len(inputs[place].ids)), 0
        while start < len(order):
            batch = order[start : start + max(budget // len(inputs[order[start]].ids), 1)]
            yield batch
            start += len(batch)

    def features(
        self, inputs: Sequence[EncoderInput], progress: OnProgress = no_progress, *, states: int
    ) -> Tensor:
        """[inputs, states x hidden size]

        One state is the mean over all tokens. Otherwise they are the means of the prompt and of the answer, and
        then the states of the answer's first and last tokens.
        """
        means, order = [], []
        for batch in self.batches(inputs):
            means.append(self._means([inputs[place] for place in batch], states))
            order += batch
            progress(len(order))
        return torch.cat(means)[torch.tensor(order).argsort()]

    def _means(self, inputs: list[EncoderInput], count: int) -> Tensor:
        device, padding = self.base.device, self.tokenizer.pad_token_id or 0
        ids = nn.utils.rnn.pad_sequence([torch.tensor(item.ids) for item in inputs], True, padding)
        places = torch.arange(ids.shape[1], device=device)
        bounds = [(len(item.ids), item.answer_start, item.answer_end) for item in inputs]
        lengths, starts, ends = torch.tensor(bounds, device=device).T[..., None]
        is_real = places < lengths
        stack = self.base.get_encoder() if self.base.config.is_encoder_decoder else self.base
        with without_cudnn_attention():
            states = stack(input_ids=ids.to(device), attention_mask=is_real.long())[0]
        parts = [places < starts, is_real & (places >= starts), is_real & (places == starts), places == ends - 1]
        weights = torch.stack(parts[:count] if count > 1 else [is_real], 1).float()
        means: Tensor = (weights / weights.sum(-1, keepdim=True).clamp(min=1)) @ states
        return means.flatten(1)

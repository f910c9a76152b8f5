"""Trains the encoder in two stages: distillation from a teacher's gradients, then ranking on the labels.

The second stage checks the LDS on the validation subsets every few steps, stops early, and keeps its best step.
"""

from collections.abc import Callable, Sequence
from itertools import count
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from attribution.config import FitConfig
from attribution.embedder import Embedder
from attribution.encoder import pretrained
from attribution.encoder.head import Head, Lexicon, linear
from attribution.encoder.inputs import EncoderInput
from attribution.encoder.kernel import STATES, KernelRegression
from attribution.encoder.losses import Standardizer, backward_in_chunks, distil, principal_components, ranking_loss
from attribution.encoder.network import Encoder
from attribution.labels.label_set import LabelSet, RankingBatch
from attribution.labels.lds import labels_of, lds
from lmbase.data.messages import Example
from lmbase.errors import TrainingError
from lmbase.models.hub import ModelSource
from lmbase.progress import Progress
from lmbase.runs import FORMAT_VERSION, RunWriter, replacing

_WIDTH = 128
STEP_QUERIES, STEP_SUBSETS = 1000, 32
_CHECK_EVERY, _PATIENCE = 5, 50  # in steps
_POOLING_LEARNING_RATE = 0.02


def layers_used(fit: FitConfig, depth: int) -> int:
    """A sentence encoder's upper layers keep meaning but lose wording, and fine-tuning also teaches wording."""
    return fit.layers or (depth if fit.style == "paper" else -(-depth // 2))


class EncoderTrainer:
    def __init__(self, source: ModelSource, fit: FitConfig, seed: int, progress: Progress) -> None:
        self._fit, self._progress, self._is_paper = fit, progress, fit.style == "paper"
        self._generator = torch.Generator().manual_seed(seed)
        layers = layers_used(fit, pretrained.load_config(source).num_hidden_layers)
        self._backbone = Encoder.load(source, layers)
        device, hidden = self._backbone.base.device, self._backbone.base.config.hidden_size
        self._standardizer = Standardizer(torch.zeros(hidden, device=device), torch.ones(hidden, device=device))
        start = (torch.rand(fit.width or hidden, hidden + 1, generator=self._generator) * 2 - 1) / hidden**0.5
        self._projector = linear(start[:, 1:], start[:, 0].clone()).to(device)
        self._sharpness = 1.0 if self._is_paper else 0.0
        self._lexicon: Lexicon | None = None
        self._kernel: KernelRegression | None = None
        self._state_count = 1 if self._is_paper else STATES if fit.head == "kernel" else 2
        self._states: dict[tuple[int, ...], Tensor] = {}  # features of the untrained base, by input

    @property
    def encoder(self) -> Encoder:
        projector = self._standardizer.folded(self._projector)
        head = Head(projector, self._lexicon, self._kernel, split=not self._is_paper, sharpness=self._sharpness)
        return Encoder(self._backbone.base, self._backbone.tokenizer, head)

    @torch.no_grad()
    def _features(self, inputs: list[EncoderInput]) -> Tensor:
        keys = [(item.answer_start, *item.ids) for item in inputs]
        if new := {key: item for key, item in zip(keys, inputs, strict=True) if key not in self._states}:
            found = self._backbone.features(
                list(new.values()),
                lambda done: self._progress("Encoding", done, len(new)),
                states=self._state_count,
            )
            self._states.update(zip(new, found, strict=True))
        return torch.stack([self._states[key] for key in keys])

    def distil(self, answers: Sequence[Example], teacher: Embedder) -> None:
        inputs = self._backbone.tokenize(answers)
        self._standardizer = Standardizer.of(features := self._features(inputs), self._state_count)
        taught, width = torch.tensor(teacher.embed(answers)), self._fit.width or _WIDTH
        if self._fit.head == "kernel":  # The linear layer starts at zero, and learns only from the labels.
            self._kernel = KernelRegression.fit(features, inputs, principal_components(taught, width))
            self._projector = linear(features.new_zeros(width, features.shape[1]), features.new_zeros(width))
            vectors = self._kernel(features, inputs)
        else:
            self._projector = distil(self._standardizer(features), taught, width)
            vectors = self._projector(self._standardizer(features))
        if self._fit.words:
            length = (self._fit.words * vectors.square().sum(1).mean().item()) ** 0.5
            self._lexicon = Lexicon.fit(inputs, len(self._backbone.tokenizer), length)

    def rank(self, label_set: LabelSet, folder: RunWriter) -> dict[str, Any]:
        """Trains on the labels, and keeps the step with the best validation LDS, which may be step 0."""
        fit, (answers, (batch, validation)) = self._fit, label_set.batches("train", "validation")
        inputs, labels = self._backbone.tokenize(answers), labels_of(batch.losses)
        features = None if fit.trains_base else self._features(inputs)
        lexical = self._lexicon(inputs) if self._lexicon else torch.empty(len(inputs), 0)
        regressed = self._kernel(features, inputs) if self._kernel and features is not None else None

        def embed(places: list[int]) -> Tensor:
            chunk = [inputs[place] for place in places]
            states = (
                self._backbone.features(chunk, states=self._state_count) if features is None else features[places]
            )
            vectors = self._projector(self._standardizer(states))
            if self._kernel:
                vectors = vectors + (self._kernel(states, chunk) if regressed is None else regressed[places])
            return torch.cat([vectors.cpu(), lexical[places]], dim=1)

        def chunked(places: list[int]) -> list[list[int]]:
            if fit.trains_base:
                return list(self._backbone.batches([inputs[place] for place in places]))
            return [list(range(len(places)))]

        everything = list(range(len(inputs)))
        with torch.no_grad():
            start = None if self._is_paper else (batch, embed(everything))
        pooling = _Pooling(start)
        trained = nn.ModuleList([self._projector, *([self._backbone] if fit.trains_base else [])])
        optimizer = torch.optim.AdamW(trained.parameters(), fit.learning_rate)
        optimizer.add_param_group({"params": pooling.parameters(), "lr": _POOLING_LEARNING_RATE})
        trained.append(pooling)
        # Training only the linear layer is too quick to be worth a checkpoint.
        file = folder.checkpoints / "checkpoint-encoder.pt" if fit.trains_base else None
        stopping, loss = EarlyStopping(trained, optimizer, self._generator, file), None
        for step, value in stopping.history.items():
            folder.log("step", step=step, validation_lds=value)
        for step in count(stopping.last):
            if step not in stopping.history and (step % _CHECK_EVERY == 0 or step == fit.max_steps):
                with torch.no_grad():
                    scores = pooling(validation, embed(everything))
                if not scores.isfinite().all():
                    raise TrainingError("The encoder's scores are no longer finite. Lower `fit.learning_rate`.")
                stopping.record(step, value := lds(scores.numpy(), validation.losses))
                folder.log("step", step=step, loss=loss, validation_lds=value)
                self._progress("Learning from labels", step, fit.max_steps, f"validation LDS {value:.1f}")
            if step == fit.max_steps or stopping.should_stop:
                break
            loss = self._step(batch, labels, embed, chunked, pooling)
            optimizer.step()
            optimizer.zero_grad()
        stopping.restore_best()
        self._sharpness = pooling.sharpness.item()
        return {"steps": step, "kept_step": stopping.best, "sharpness": self._sharpness}

    def _step(
        self,
        batch: RankingBatch,
        labels: Tensor,
        embed: Callable[[list[int]], Tensor],
        chunked: Callable[[list[int]], list[list[int]]],
        pooling: nn.Module,
    ) -> float:
        """Backpropagates the loss of a sample of queries and subsets. Each answer in them is embedded once."""
        queries = torch.randperm(labels.shape[0], generator=self._generator)[:STEP_QUERIES]
        subsets = torch.randperm(labels.shape[1], generator=self._generator)[:STEP_SUBSETS]
        asked, members = batch.queries[queries], batch.subsets[subsets]
        used, places = torch.cat([asked, members.flatten()]).unique(return_inverse=True)
        part = RankingBatch(
            places[: len(asked)], places[len(asked) :].view_as(members), batch.weights[subsets], batch.losses
        )
        return backward_in_chunks(
            lambda chunk: embed(used[chunk].tolist()),
            chunked(used.tolist()),
            lambda table: ranking_loss(pooling(part, table), labels[queries][:, subsets]),
        )


class _Pooling(nn.Module):
    """Computes the group scores for the ranking loss. The paper's have sharpness 1 and no temperature.

    Given the distilled vectors as `start`, it learns the sharpness (`_attention`) and the log of the inverse
    temperature (`_warmth`). It begins as a plain mean, and both are in units of the spread of the starting scores.
    Checkpoints store the two under these names.
    """

    def __init__(self, start: tuple[RankingBatch, Tensor] | None) -> None:
        super().__init__()
        self._attention = nn.Parameter(torch.tensor(float(start is None)), requires_grad=start is not None)
        self._warmth = nn.Parameter(torch.tensor(0.0), requires_grad=start is not None)
        self._pair_spread = self._group_spread = 1.0
        if start:
            batch, table = start
            self._pair_spread = (table[batch.queries[:STEP_QUERIES]] @ table.T).std().item() or 1.0
            self._group_spread = batch.group_scores(table, 0.0).std(1).mean().item() or 1.0

    @property
    def sharpness(self) -> Tensor:
        return self._attention / self._pair_spread

    def forward(self, batch: RankingBatch, table: Tensor) -> Tensor:
        return batch.group_scores(table, self.sharpness) * self._warmth.exp() / self._group_spread


class EarlyStopping:
    def __init__(
        self, trained: nn.Module, optimizer: torch.optim.Optimizer, generator: torch.Generator, file: Path | None
    ) -> None:
        """With a `file`, it saves a checkpoint at each validation, and resumes from the one that is there."""
        self._trained, self._optimizer, self._generator, self._file = trained, optimizer, generator, file
        self.history: dict[int, float] = {}  # the validation LDS, by step
        self._kept: dict[str, Tensor] = {}
        if file and file.exists():
            state = torch.load(file, map_location="cpu", weights_only=True)
            trained.load_state_dict(state["weights"])
            optimizer.load_state_dict(state["optimizer"])
            generator.set_state(state["generator"])
            self.history, self._kept = state["history"], state["kept"]

    @property
    def last(self) -> int:
        return max(self.history, default=0)

    @property
    def best(self) -> int:
        return max(self.history, key=self.history.__getitem__)

    @property
    def should_stop(self) -> bool:
        """The patience is the number of steps that the best one took to reach, and at least `_PATIENCE`."""
        return self.last - self.best >= max(_PATIENCE, self.best)

    def record(self, step: int, lds: float) -> None:
        self.history[step], weights = lds, self._trained.state_dict()
        if self.best == step:
            self._kept = {name: value.to("cpu", copy=True) for name, value in weights.items()}
        if self._file:
            state: dict[str, Any] = {"format_version": FORMAT_VERSION, "history": self.history, "kept": self._kept}
            state |= {"optimizer": self._optimizer.state_dict(), "generator": self._generator.get_state()}
            self._file.parent.mkdir(exist_ok=True)
            with replacing(self._file) as partial:
                torch.save(state | {"weights": weights}, partial)

    def restore_best(self) -> None:
        self._trained.load_state_dict(self._kept)

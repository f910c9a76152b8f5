"""The one scoring function: the log-probabilities of the scored tokens of some sequences."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from lmbase.data.rows import Row, Tokens, sequences_of
from lmbase.errors import InputError, first_line
from lmbase.scoring.attention import (
    BLOCKS,
    FLEX,
    FLEX_BLOCK,
    SMALL_BLOCKS,
    configured,
    growth_masks,
    obstacle,
    tree_masks,
)
from lmbase.scoring.head import Predictions, head_scores, projection, token_scores
from lmbase.scoring.packing import Tree, pack, padded_size, plan_packed, plan_padded, tree_size
from lmbase.scoring.products import lending, linear_by, lora_in_place, lora_layers, served_layers
from quant import floats
from quant.linear import exact, steady

Packing = Literal["auto", "packed", "padded"]

# A CPU's matrix products are at full speed by a few hundred tokens; more would only take memory.
CPU_TOKEN_BUDGET, GPU_TOKEN_BUDGET = 512, 4096


class Scores(NamedTuple):
    """One sequence's figures, each [scored tokens]. Only `logps` carries a gradient."""

    logps: Tensor
    entropy: Tensor
    mean_logit: Tensor
    is_top: Tensor


class Scorer(nn.Module):
    """Scores on a prefix tree where a probe shows that to be exact, and on padded batches otherwise.

    Backbone and head both run inside `forward`, so a wrapper that hooks gradients sees all of the work.
    """

    def __init__(
        self,
        model: Any,
        token_budget: int | None = None,
        packing: Packing = "auto",
        autocast: torch.dtype | None = None,
        *,
        apart: bool = False,
    ) -> None:
        """With `apart`, sequences lie side by side in the order given, and share no prefix."""
        super().__init__()
        self.model: Any = model
        self.autocast, self.apart = autocast, apart
        on_cpu = self.device.type == "cpu"
        self.token_budget = token_budget or (CPU_TOKEN_BUDGET if on_cpu else GPU_TOKEN_BUDGET)
        self.attention: str = self._causal_lm.config._attn_implementation
        self._dense = self.attention if self.attention in ("sdpa", "eager") else "sdpa"
        self._onednn = [] if autocast else served_layers(model, floats.gains)
        self._adapted = lora_layers(model)
        self.packed = False
        self.reason = "the settings ask for it" if packing == "padded" else self._try_packing()
        if packing == "packed" and not self.packed:
            raise InputError(f"This model cannot be packed, because {self.reason}. Set `packing` to `auto`.")

    @property
    def _causal_lm(self) -> Any:
        return self.model.get_base_model() if hasattr(self.model, "get_base_model") else self.model

    @cached_property
    def _wide(self) -> list[nn.Linear]:
        return served_layers(self.model, floats.is_served)

    @property
    def device(self) -> torch.device:
        return torch.device(self.model.device)

    @property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = self.autocast or self.model.dtype
        return dtype

    @property
    def tolerance(self) -> float:
        """How far rounding may move a mean token log-probability between two layouts of the same text."""
        return 1e-3 if torch.finfo(self.dtype).bits >= 32 else 0.15

    def describe(self) -> dict[str, Any]:
        path = "packed" if self.packed else "padded"
        choices = {"scoring": path, "attention": self.attention, "token_budget": self.token_budget}
        choices |= {"fp32_products": "onednn"} if self._onednn else {}
        return choices | ({"reason": self.reason} if self.reason else {})

    def micro_batches(self, rows: Sequence[Row]) -> list[list[Row]]:
        return (plan_packed if self.packed else plan_padded)(rows, self.token_budget)

    def size(self, rows: Sequence[Row]) -> int:
        """The tokens computed for these rows as one micro-batch."""
        return (tree_size if self.packed else padded_size)(sequences_of(rows))

    @contextmanager
    def engaged(self) -> Iterator[None]:
        """Hold this through a backward pass too: activation checkpointing runs the layers again."""
        with (
            configured(self._causal_lm.config, _attn_implementation=self.attention),
            lending(partial(linear_by, floats.linear), self._onednn),
            lending(lora_in_place, self._adapted),
        ):
            yield

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        was_training = self.model.training
        self.model.eval()
        try:
            with torch.no_grad():
                yield
        finally:
            self.model.train(was_training)

    def forward(self, sequences: Sequence[Tokens], describe: bool = False, *, whole: bool = False) -> list[Tensor]:
        """For each sequence, [scored tokens] log-probabilities; with `describe`, the stack of `Scores`.

        With `whole`, it is their [scored tokens, vocabulary] logits, in fp32.
        """
        if whole:
            parts = self.predict(sequences)
            with self.engaged(), torch.autocast(self.device.type, self.autocast, self.autocast is not None):
                logits = parts[0].to_logits(torch.cat([part.states for part in parts]))
            return list(logits.float().to(self.device).split([sequence.count for sequence in sequences]))
        with self.engaged(), torch.autocast(self.device.type, self.autocast, self.autocast is not None):
            scores = (self._on_tree if self.packed else self._padded)(sequences, describe).to(self.device)
        each = (scores.T if describe else scores[:, 0]).split([s.count for s in sequences], dim=-1)
        # Copies: FSDP hooks the outputs, and a sum over strided values would round differently.
        return [part.clone(memory_format=torch.contiguous_format) for part in each]

    def logps(
        self, rows: Sequence[Row], progress: Callable[[int], None] = lambda done: None, *, describe: bool = False
    ) -> list[Tensor]:
        """What `forward` gives for the rows' sequences, in order, without gradients."""
        found: dict[Tokens, Tensor] = {}
        done = 0
        with self.evaluating(), steady(self.model):
            for batch in self.micro_batches(rows):
                found.update(zip(sequences_of(batch), self(sequences_of(batch), describe), strict=True))
                progress(done := done + len(batch))
        return [found[sequence] for sequence in sequences_of(rows)]

    def next_logits(
        self, ids: Sequence[int], positions: Sequence[int], visible: Any, ends: Sequence[int], cache: Any
    ) -> Tensor:
        """Adds `ids` to a cached row, and gives the logits after those at `ends`. See `decoding`."""
        model, places = self._causal_lm, self._tensor(positions)
        visible = torch.as_tensor(visible, device=self.device)
        # FlexAttention would compile anew as the row grows.
        attention = {FLEX: self._dense, BLOCKS: SMALL_BLOCKS}.get(self.attention, self.attention)
        with (
            torch.no_grad(),
            self.engaged(),
            configured(model.config, _attn_implementation=attention),
            lending(partial(linear_by, floats.linear_of_few), self._wide),
        ):
            logits: Tensor = model(
                input_ids=self._tensor(ids)[None],
                position_ids=places[None, -len(ids) :],
                attention_mask=growth_masks(model.config.get_text_config(), places, visible, self.dtype),
                cache=cache,
                use_cache=True,
                logits_to_keep=self._tensor(ends),
            ).logits
        return logits[0].float()

    def _tensor(self, array: Any) -> Tensor:
        return torch.as_tensor(array, dtype=torch.long, device=self.device)

    def predict(self, sequences: Sequence[Tokens]) -> list[Predictions]:
        """What gives each sequence's whole distributions."""
        with self.engaged(), torch.autocast(self.device.type, self.autocast, self.autocast is not None):
            if self.packed:
                tree, sources = self._hidden(sequences)
                states, to_logits = (
                    sources[self._tensor(tree.lookup).to(sources.device)],
                    projection(self._causal_lm),
                )
            else:
                states, to_logits = self._logits(sequences), torch.as_tensor
        return [Predictions(part, to_logits) for part in states.split([s.count for s in sequences])]

    def _on_tree(self, sequences: Sequence[Tokens], describe: bool) -> Tensor:
        tree, sources = self._hidden(sequences)
        scores = head_scores(self._causal_lm, sources, self._tensor(tree.targets), describe)
        return scores.to(self.device)[self._tensor(tree.lookup)]

    def _hidden(self, sequences: Sequence[Tokens]) -> tuple[Tree, Tensor]:
        model, flex = self._causal_lm, self.attention == FLEX
        tree = pack(sequences, FLEX_BLOCK if flex else 1, apart=self.apart)
        positions, subtree_end = self._tensor(tree.positions), self._tensor(tree.subtree_end)
        hidden = model.base_model(
            input_ids=self._tensor(tree.ids)[None],
            position_ids=positions[None],
            attention_mask=tree_masks(
                model.config.get_text_config(), positions, subtree_end, self.dtype, flex=flex
            ),
            use_cache=False,
        ).last_hidden_state[0]
        return tree, hidden[self._tensor(tree.sources).to(hidden.device)]

    def _padded(self, sequences: Sequence[Tokens], describe: bool) -> Tensor:
        targets = np.concatenate([sequence.ids[sequence.scored] for sequence in sequences])
        return token_scores(self._logits(sequences), self._tensor(targets), describe)

    def _logits(self, sequences: Sequence[Tokens]) -> Tensor:
        """Trusts nothing but the model's own forward pass."""
        contexts = [self._tensor(sequence.context) for sequence in sequences]
        rows = np.repeat(np.arange(len(sequences)), [sequence.count for sequence in sequences])
        columns = np.concatenate([np.flatnonzero(sequence.scored) - 1 for sequence in sequences])
        arguments = {}
        if "logits_to_keep" in inspect.signature(type(self._causal_lm).forward).parameters:
            arguments["logits_to_keep"] = int(columns.max() - columns.min()) + 1
        logits = self.model(
            input_ids=pad_sequence(contexts, batch_first=True),
            attention_mask=pad_sequence([torch.ones_like(ids) for ids in contexts], batch_first=True),
            use_cache=False,
            **arguments,
        ).logits.to(self.device)
        # Counted from the end, which is the same place whether all logits or only the last were kept.
        scored: Tensor = logits[self._tensor(rows), self._tensor(columns - columns.max() - 1)]
        return scored

    def _try_packing(self) -> str | None:
        """Takes the fastest attention that agrees with the padded path, and says why any was passed over."""
        if reason := obstacle(self.model):
            return reason
        own, dense = self.attention, self._dense
        sparse = {"cuda": [FLEX], "cpu": [BLOCKS] if dense == "sdpa" else []}.get(self.device.type, [])
        for attention in (*sparse, dense):
            try:
                gap = self._probe(attention)
            except Exception as error:  # Model code and kernel compilers raise whatever they like.
                reason = f"a tree mask with {attention} failed ({first_line(error)})"
                continue
            if gap <= self.tolerance:
                return reason
            reason = f"a tree mask with {attention} moved log-probabilities by {gap:.2g}"
        self.packed, self.attention = False, own
        return reason

    def _probe(self, attention: str) -> float:
        """The worst sequence's mean gap between the two paths, on a tree with a branch and a second root."""
        config = self._causal_lm.config.get_text_config()
        ids = np.random.default_rng(0).integers(min(config.vocab_size, 1000), size=(3, 8), dtype=np.int32)
        ids[1, :3] = ids[0, :3]
        sequences = [Tokens(row, np.arange(8) > 1) for row in ids]
        # A window this small is within the probe's reach.
        window = {"sliding_window": 4} if getattr(config, "sliding_window", None) else {}
        with self.evaluating(), exact(self.model), configured(config, **window):
            self.packed, self.attention = False, self._dense
            plain = torch.stack(self(sequences))
            self.packed, self.attention = True, attention
            return float((torch.stack(self(sequences)) - plain).abs().mean(1).max())

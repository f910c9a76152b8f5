"""The one scoring function: the log-probabilities of the tokens under the loss masks of some sequences.

A micro-batch is packed into one row as a prefix tree, so a shared prompt is computed once and nothing is padded.
The output head then runs only where a token is scored, a chunk at a time, so full logits never exist.
"""

import inspect
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from accelerate.utils.memory import clear_device_cache
from torch import Tensor, nn

from lmbase import devices, processes
from lmbase.data.rows import Row, Tokens, sequences_of
from lmbase.errors import InputError
from lmbase.models import layers
from lmbase.patching import patched
from lmbase.scoring import footprint, fused_lora
from lmbase.scoring.attention import (
    FLEX,
    IMPLEMENTATIONS,
    SEGMENTS,
    SMALL_BLOCKS,
    growth_masks,
    is_chunked,
    row_size,
    tree_masks,
)
from lmbase.scoring.compiling import BlockCompiler
from lmbase.scoring.footprint import Workload
from lmbase.scoring.head import Predictions, head_scores, projection, tempered, token_scores
from lmbase.scoring.limits import CPU_LIMITS, SMALLEST, Limits, gpu_limits
from lmbase.scoring.packing import Padded, Tree, pack, pad, padded_size, plan_packed, plan_padded, tree_size
from lmbase.scoring.probe import head_is_separable, try_packing
from lmbase.scoring.routing import Routing
from quant import floats, fsdp
from quant.linear import cached_quantized_weights

log = logging.getLogger(__name__)
Packing = Literal["auto", "packed", "padded"]
# What a process scores when it has no rows left, and the others still need its shards of the weights.
_FILLER = Tokens(np.zeros(2, np.int32), np.array([False, True]))


class Scores(NamedTuple):
    """One sequence's values, one per token under the loss mask. Only `logps` carries a gradient."""

    logps: Tensor
    entropy: Tensor
    mean_logit: Tensor
    is_top: Tensor
    log_sum_squares: Tensor | None = None  # The log of the sum of the squared probabilities, if it was asked for.


class Scorer(nn.Module):
    """Scores on a prefix tree where a probe shows that to be exact, and on padded batches otherwise.

    Calling it lays the sequences out as tensors, and `forward` takes only those. Backbone and head both run inside
    `forward`, so a wrapper that hooks gradients sees all of the work.
    """

    temperature = 1.0  # It divides the logits that log-probabilities come from. Whole logits are as they are.

    def __init__(
        self,
        model: Any,
        token_budget: int | None = None,
        packing: Packing = "auto",
        autocast: torch.dtype | None = None,
        *,
        apart: bool = False,
        workload: Workload = Workload(),  # noqa: B008
        shard: Callable[[nn.Module], None] | None = None,
    ) -> None:
        """With `apart`, sequences lie side by side in the order given, and share no prefix.

        `shard` makes this module the root of FSDP. Every process must then make the same calls.
        """
        super().__init__()
        self.model: Any = model
        self.autocast, self.apart, self.is_sharded = autocast, apart, shard is not None
        self.attention: str = self._causal_lm.config._attn_implementation
        self.dense_attention = self.attention if self.attention in ("sdpa", "eager") else "sdpa"
        self.packed, self.has_chunked_head, (self.token_budget, self.logit_chunk) = False, False, SMALLEST
        self.compiler: BlockCompiler | None = None
        self.routings: list[Routing] | None = (
            None  # While it is a list, each training pass adds its router logits.
        )
        if shard:
            shard(self)
        self._uses_onednn = floats.serve(model) and not autocast and floats.prefers_onednn()
        fused_lora.fuse(model)
        if shard:  # FSDP takes the first module that is called for its root.
            self._fill_in(1)
        self.reason = "`packing` is set to padded" if packing == "padded" else try_packing(self, workload)
        if packing == "packed" and not self.packed:
            raise InputError(f"This model cannot be packed, because {self.reason}. Set `packing` to `auto`.")
        self.has_chunked_head = self.packed or head_is_separable(self)
        self.token_budget, self.logit_chunk = self._limits(workload, token_budget)

    def _limits(self, workload: Workload, token_budget: int | None) -> Limits:
        if self.device.type == "cpu":
            return Limits(token_budget or CPU_LIMITS.token_budget, CPU_LIMITS.logit_chunk)
        shape, is_dense = footprint.shape_of(self.model), self.packed and self.attention != FLEX
        memory = footprint.PassMemory(shape, workload, self.dtype.itemsize, self.has_chunked_head, is_dense)
        free: float = devices.free_memory(self.device)
        if self.is_sharded:
            gathered = footprint.gathered_bytes(shape, self.dtype.itemsize, trains_all=workload.trains_all)
            free = min(processes.gather(free)) - gathered
        return gpu_limits(memory, free, token_budget)

    @property
    def _causal_lm(self) -> Any:
        return layers.unwrapped(self.model)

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
        choices |= {} if self.device.type == "cpu" else {"logit_chunk": self.logit_chunk}
        choices |= {"fp32_products": "onednn"} if self._uses_onednn else {}
        choices |= {"compiled": not self.compiler.failure} if self.compiler else {}
        return choices | ({"reason": self.reason} if self.reason else {})

    def micro_batches(self, rows: Sequence[Row]) -> list[list[Row]]:
        return (plan_packed if self.packed and not self.apart else plan_padded)(rows, self.token_budget)

    def size(self, rows: Sequence[Row]) -> int:
        """The tokens computed for these rows as one micro-batch."""
        return (tree_size if self.packed and not self.apart else padded_size)(sequences_of(rows))

    def shrink(self, rows: Sequence[Row]) -> bool:
        """Halves the limits, after these rows ran out of memory. Returns False if that would not help."""
        largest = max(self.micro_batches(rows), key=self.size)
        can_cut = len(largest) > 1
        # Sharded, the other processes are by now waiting for this one in the middle of a pass.
        if self.is_sharded or not (can_cut or self.logit_chunk > SMALLEST.logit_chunk):
            return False
        if can_cut:
            self.token_budget = max(min(self.token_budget, self.size(largest)) // 2, 1)
        self.logit_chunk = max(self.logit_chunk // 2, SMALLEST.logit_chunk)
        log.warning(
            f"The device ran out of memory on a micro-batch of {self.size(largest):,} tokens. Trying again with "
            f"a token budget of {self.token_budget:,} and smaller chunks of logits, which changes the result only "
            "by rounding"
        )
        return True

    @contextmanager
    def engaged(self) -> Iterator[None]:
        """Hold this through a backward pass too: activation checkpointing runs the layers again."""
        with (
            patched(
                self._causal_lm.config, _attn_implementation=IMPLEMENTATIONS.get(self.attention, self.attention)
            ),
            devices.without_cudnn_attention(),
            patched(floats.SWITCH, product=floats.linear if self._uses_onednn else None),
            patched(fused_lora.SWITCH, is_on=True),
        ):
            yield

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        was_training = self.model.training
        self.model.eval()
        fsdp.gather_root(self)  # Generation and KL use the embeddings and the head outside `forward`.
        try:
            with torch.no_grad():
                yield
        finally:
            self.model.train(was_training)

    def __call__(
        self, sequences: Sequence[Tokens], describe: bool = False, *, whole: bool = False, squares: bool = False
    ) -> list[Tensor]:
        """For each sequence, [scored tokens] log-probabilities; with `describe`, the stack of `Scores`.

        That has `log_sum_squares` only with `squares`. With `whole`, it is their [scored tokens, vocabulary]
        logits, in fp32.
        """
        scores = super().__call__(self._laid_out(sequences), describe, whole=whole, squares=squares)
        counts = [sequence.count for sequence in sequences]
        if whole:
            return list(scores.split(counts))
        each = (scores.T if describe else scores[:, 0]).split(counts, dim=-1)
        # Copies, as a sum over strided values would round differently.
        return [part.clone(memory_format=torch.contiguous_format) for part in each]

    def forward(self, batch: "_Batch", describe: bool, *, whole: bool, squares: bool) -> Tensor:
        with self.engaged(), self._autocasting():
            if whole:
                states, to_logits = self._predictions(batch)
                return to_logits(states).float().to(self.device)
            targets = batch.tensors.targets
            if not (self.packed or self.has_chunked_head):
                return token_scores(tempered(self._logits(batch), self.temperature), targets, describe, squares)
            scores = head_scores(
                self._causal_lm,
                self._hidden(batch),
                targets,
                describe,
                self.logit_chunk,
                squares,
                self.temperature,
            )
            return batch.in_order(scores.to(self.device))

    def logps(
        self, rows: Sequence[Row], progress: Callable[[int], None] = lambda done: None, *, describe: bool = False
    ) -> list[Tensor]:
        """What `forward` gives for the rows' sequences, in order, without gradients."""
        found: dict[Tokens, Tensor] = {}
        done = 0
        with self.evaluating(), cached_quantized_weights(self.model):
            for batch, scores in self.in_batches(rows, lambda batch: self(sequences_of(batch), describe)):
                found.update(zip(sequences_of(batch), scores, strict=True))
                progress(done := done + len(batch))
        return [found[sequence] for sequence in sequences_of(rows)]

    def in_batches(
        self, rows: Sequence[Row], score: Callable[[list[Row]], Any], *, alone: bool = False
    ) -> Iterator[tuple[list[Row], Any]]:
        """Each micro-batch, and what one pass of `score` gives for it. If memory runs out, the rest shrink.

        Under FSDP every process must call it, even with no rows, unless `alone` says that `score` makes no pass.
        """
        waiting = self.micro_batches(rows)[::-1]
        fillers = max(processes.gather(len(waiting))) - len(waiting) if self.is_sharded and not alone else 0
        while waiting:
            try:
                scores = score(waiting[-1])
            except RuntimeError as error:
                if not (devices.is_out_of_memory(error) and self.shrink(waiting[-1])):
                    raise
            else:
                yield waiting.pop(), scores
                continue
            clear_device_cache(garbage_collection=True)  # Only now, as the traceback held the pass's tensors.
            waiting = self.micro_batches([row for batch in waiting for row in batch])[::-1]
        self._fill_in(fillers)

    def _fill_in(self, passes: int) -> None:
        for _ in range(passes):
            with torch.no_grad(), torch.random.fork_rng(devices.generators_of(self.device)):
                self([_FILLER])

    def next_logits(
        self, ids: Sequence[int], positions: Sequence[int], visible: Any, ends: Sequence[int], cache: Any
    ) -> Tensor:
        """Adds `ids` to a cached row, and gives the logits after those at `ends`. See `decoding`."""
        model, places = self._causal_lm, self._tensor(positions)
        visible = devices.to_device(visible, self.device)
        attention = SMALL_BLOCKS if self.attention == SEGMENTS else self.dense_attention
        with (
            torch.no_grad(),
            self.engaged(),
            self._autocasting(cache_enabled=False),
            patched(model.config, _attn_implementation=attention),
            patched(floats.SWITCH, product=floats.linear if self._uses_onednn else floats.linear_of_few),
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
        return devices.to_device(array, self.device, torch.long)

    def _autocasting(self, *, cache_enabled: bool | None = None) -> torch.autocast:
        return torch.autocast(self.device.type, self.autocast, self.autocast is not None, cache_enabled)

    def predict(self, sequences: Sequence[Tokens]) -> list[Predictions]:
        """What gives each sequence's whole distributions."""
        with self.engaged(), self._autocasting():
            states, to_logits = self._predictions(self._laid_out(sequences))
        return [Predictions(part, to_logits) for part in states.split([s.count for s in sequences])]

    def logps_from(self, predicted: Mapping[Tokens, Predictions], rows: Sequence[Row]) -> list[Tensor]:
        """What `logps` gives, from the hidden states that `predict` gave on the packed path."""

        def score(batch: list[Row]) -> Sequence[Tensor]:
            sequences, model = sequences_of(batch), self._causal_lm
            hidden = torch.cat([predicted[sequence].states for sequence in sequences])
            targets = self._tensor(np.concatenate([sequence.ids[sequence.loss_mask] for sequence in sequences]))
            scores = head_scores(model, hidden, targets, False, self.logit_chunk, False, self.temperature)
            return scores[:, 0].contiguous().split([sequence.count for sequence in sequences])  # type: ignore[no-any-return]

        found: dict[Tokens, Tensor] = {}
        with self.evaluating(), self.engaged(), self._autocasting():
            for batch, scores in self.in_batches(rows, score, alone=True):
                found.update(zip(sequences_of(batch), scores, strict=True))
        return [found[sequence] for sequence in sequences_of(rows)]

    def _laid_out(self, sequences: Sequence[Tokens]) -> "_Batch":
        arrays: Any = (
            pack(sequences, partial(row_size, attention=self.attention), apart=self.apart)
            if self.packed
            else pad(sequences)
        )
        flat = self._tensor(np.concatenate(arrays, axis=None)).split([a.size for a in arrays])  # in one copy
        tensors = type(arrays)(*(part.view(array.shape) for part, array in zip(flat, arrays, strict=True)))
        if self.packed:
            return _Batch(tensors, is_chain=bool(arrays.positions[-1] + 1 == len(arrays.ids)))
        return _Batch(tensors, kept_logits=-int(arrays.columns.min()))

    def _predictions(self, batch: "_Batch") -> Predictions:
        if self.packed or self.has_chunked_head:
            return Predictions(batch.in_order(self._hidden(batch)), projection(self._causal_lm))
        return Predictions(self._logits(batch), torch.as_tensor)

    def _hidden(self, batch: "_Batch") -> Tensor:
        """[predictions, width]"""
        model, own = self._causal_lm, batch.tensors
        if isinstance(own, Tree):
            config = model.config.get_text_config()
            masks = tree_masks(
                config, own.positions, own.subtree_end, self.dtype, self.attention, is_chain=batch.is_chain
            )
            inputs = {"input_ids": own.ids[None], "position_ids": own.positions[None], "attention_mask": masks}
        else:
            inputs = {"input_ids": own.ids, "attention_mask": torch.ones_like(own.ids)}
        # A loop over chunks would compile anew for each length.
        has_chunks = is_chunked(model.config.get_text_config(), self.attention, own.ids.shape[-1])
        # Each weight is used once. Autocast's cache would keep a 16-bit copy of all of them until the pass ends.
        with (
            self._autocasting(cache_enabled=False),
            self.compiler.active() if self.compiler and not has_chunks else nullcontext(),
        ):
            hidden: Tensor = self._run(layers.backbone(model), own, inputs).last_hidden_state
        if isinstance(own, Tree):
            return hidden[0, own.sources.to(hidden.device)]
        return hidden[own.rows.to(hidden.device), own.columns.to(hidden.device)]

    def _logits(self, batch: "_Batch") -> Tensor:
        """Trusts nothing but the model's own forward pass."""
        own, takes = batch.tensors, inspect.signature(type(self._causal_lm).forward).parameters
        assert isinstance(own, Padded)
        arguments = {"logits_to_keep": batch.kept_logits} if "logits_to_keep" in takes else {}
        inputs = {"input_ids": own.ids, "attention_mask": torch.ones_like(own.ids)}
        logits: Tensor = self._run(self.model, own, inputs | arguments).logits
        return logits.to(self.device)[own.rows, own.columns]

    def _run(self, module: Any, batch: Tree[Tensor] | Padded[Tensor], inputs: dict[str, Any]) -> Any:
        if self.routings is None or not torch.is_grad_enabled():
            return module(**inputs, use_cache=False)
        output = module(**inputs, use_cache=False, output_router_logits=True)
        self.routings.append(Routing(output.router_logits, batch))
        return output


class _Batch(NamedTuple):
    """A micro-batch on the device, and what the host would have to wait for to read from it."""

    tensors: Tree[Tensor] | Padded[Tensor]
    is_chain: bool = False  # A tree without a branch or a second root.
    kept_logits: int = 0  # The last columns of a padded batch, which hold all its predictions.

    def in_order(self, predictions: Tensor) -> Tensor:
        """One for each scored token. In a tree, answers that start alike share some."""
        if isinstance(self.tensors, Padded):
            return predictions
        return predictions[self.tensors.lookup.to(predictions.device)]

"""Whether a training recipe fits a GPU, and what to change if it does not. No weights are loaded.

The estimate replays what the trainer would do on that card: it subtracts the weights, chooses the token budget and
the logit chunk from what is left, splits the longest rows into micro-batches, and sizes the largest of those.
"""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from align.training import budgeting
from align.training.preview import empty_model
from align.training.settings import prefers_half_precision
from align.training.setup import TrainingSetup
from lmbase import cards, devices
from lmbase.data.cache.rows import among_largest
from lmbase.data.rows import Row, sequences_of
from lmbase.models.loading import skeleton
from lmbase.scoring import attention, footprint
from lmbase.scoring.limits import CPU_LIMITS, Limits, gpu_limits
from lmbase.scoring.packing import padded_size, plan_packed, plan_padded, tree_size

_ADVISED_RANK, _SHORTEST_ADVISED, _MOST_ADVISED_GPUS = 16, 512, 8


@dataclass(frozen=True)
class _Choices:
    """The settings that advice may change, and the card's."""

    itemsize: int  # of the dtype that products run in
    checkpointing: bool
    token_budget: int | None
    rank: int | None  # of LoRA
    quant: str | None
    has_flex: bool = True
    max_length: int | None = None  # that rows would be truncated to
    shards: int = 1


class _MemoryEstimate(NamedTuple):
    bytes: float
    token_budget: int


class Fitting:
    def __init__(self, setup: TrainingSetup, rows: Sequence[Row]) -> None:
        self._setup, self._recipe, self._args = setup, setup.recipe, setup.arguments
        model = skeleton(setup.source)
        self._trainable = sum(weight.numel() for weight in empty_model(setup).parameters() if weight.requires_grad)
        self._shape = footprint.shape_of(model)
        self._is_packed = self._args.packing != "padded" and not attention.unsupported_reason(model)
        count = self._args.per_device_train_batch_size * self._args.gradient_accumulation_steps
        self._longest = heapq.nlargest(
            count, among_largest(rows, count), key=lambda row: sum(len(s.ids) for s in row.sequences)
        )
        if setup.objective.samples_answers:  # A group that is over the token budget is split.
            self._longest = [Row.of(0, [sequence]) for sequence in sequences_of(self._longest)]
        lora, quant = self._recipe.lora, self._recipe.quant
        self._here = _Choices(
            self._args.compute_dtype.itemsize,
            bool(self._args.activation_checkpointing),
            self._recipe.train.token_budget,
            lora.r if lora else None,
            quant.method if quant else None,
            devices.is_ampere_or_newer(self._args.device),
        )

    def estimates(self) -> dict[str, Any]:
        """For one process on this machine, and for each size of card."""
        device = self._args.device
        here = self._estimate(self._here, None if device.type == "cpu" else devices.free_memory(device))
        overhead = footprint.CPU_OVERHEAD if device.type == "cpu" else 0
        found: dict[str, Any] = {"memory_bytes": round(here.bytes + overhead), "token_budget": here.token_budget}
        if device.type != "cpu":
            free = devices.free_memory(device)
            found["this_gpu"] = {"free_bytes": free} | self._verdict(self._here, free)
        return found | {"gpus": [self._on_card(size) for size in cards.CARDS]}

    def _on_card(self, gigabytes: int) -> dict[str, Any]:
        train = self._recipe.train
        # The commonest card of 16 GB is a T4, which has neither BF16 nor FlexAttention.
        is_recent = gigabytes > min(cards.CARDS)
        choices = replace(
            self._here,
            itemsize=2 if prefers_half_precision(train, has_bf16=is_recent) else 4,
            checkpointing=train.activation_checkpointing is not False,
            has_flex=is_recent,
        )
        return {"gigabytes": gigabytes} | self._verdict(choices, cards.CARDS[gigabytes])

    def _verdict(self, choices: _Choices, free_bytes: float) -> dict[str, Any]:
        (needed, budget), is_recent = self._estimate(choices, free_bytes), choices.has_flex
        found = {"fits": cards.fits(needed, free_bytes), "memory_bytes": round(needed), "token_budget": budget}
        if found["fits"]:
            return found

        def fits(changed: _Choices) -> bool:
            return cards.fits(self._estimate(changed, free_bytes).bytes, free_bytes)

        overrides = next((own for changed, own in self._changes(choices, is_recent) if fits(changed)), None)
        sharded = (n for n in (2, 4, _MOST_ADVISED_GPUS) if fits(replace(choices, shards=n)))
        can_shard = is_recent and choices.quant != "nf4" and self._setup.can_shard
        return found | {"overrides": overrides, "fsdp_gpus": next(sharded, None) if can_shard else None}

    def _changes(self, choices: _Choices, has_bf16: bool) -> Iterator[tuple[_Choices, list[str]]]:
        """Each adds to those before it. Those that keep the result come first, and truncation comes last."""
        overrides: list[str] = []
        steps: list[tuple[Any, dict[str, Any], str]] = [
            (choices.token_budget, {"token_budget": None}, "train.token_budget=null"),
            (not choices.checkpointing, {"checkpointing": True}, "train.activation_checkpointing=true"),
            (choices.itemsize > 2 and has_bf16, {"itemsize": 2}, "train.bf16=true"),
            (not choices.rank, {"rank": _ADVISED_RANK}, f"lora.r={_ADVISED_RANK}"),
            (
                choices.quant != "nf4",
                {"quant": "nf4"},
                "quant={method: nf4}" if choices.quant else "quant.method=nf4",
            ),
        ]
        length = 2 ** (max(len(s.ids) for s in sequences_of(self._longest)) - 1).bit_length() // 2
        for is_open, change, override in steps:
            if is_open:
                choices, overrides = replace(choices, **change), [*overrides, override]
                yield choices, overrides
        # `data.max_length` does not limit an answer that is sampled.
        sampled = max(s.count for s in sequences_of(self._longest)) * self._setup.objective.samples_answers
        while length >= _SHORTEST_ADVISED:
            yield replace(choices, max_length=length + sampled), [*overrides, f"data.max_length={length}"]
            length //= 2

    def _estimate(self, choices: _Choices, free_bytes: float | None) -> _MemoryEstimate:
        """`free_bytes` is the card's before anything is loaded, or None on a CPU."""
        weights, trainable = self._weights(choices)
        workload = budgeting.workload(
            self._args,
            self._setup.objective,
            self._setup.own_optimizer,
            trainable / choices.shards,
            trains_all=not choices.rank,
        )._replace(checkpointing=choices.checkpointing)
        if choices.shards > 1:
            gathered = footprint.gathered_bytes(self._shape, choices.itemsize, trains_all=workload.trains_all)
            weights = weights / choices.shards + gathered
        is_dense = self._is_packed and not choices.has_flex
        of_pass = footprint.PassMemory(self._shape, workload, choices.itemsize, has_dense_mask=is_dense)
        if free_bytes is None:
            limits = Limits(choices.token_budget or CPU_LIMITS.token_budget, CPU_LIMITS.logit_chunk)
        else:
            limits = gpu_limits(of_pass, free_bytes - weights, choices.token_budget)
        batches = (plan_packed if self._is_packed else plan_padded)(self._longest, limits.token_budget)
        gradients = 4 * trainable / choices.shards
        peak = max(of_pass(*self._sizes(batch, choices), limits.logit_chunk) for batch in batches)
        if len(batches) == 1:  # The gradients then appear only as the activations go.
            peak = max(peak - gradients, of_pass.at_end(self._sizes(batches[0], choices)[0]))
        return _MemoryEstimate(weights + workload.reserved_bytes + peak, limits.token_budget)

    def _weights(self, choices: _Choices) -> tuple[float, int]:
        """Their bytes, and how many of them train."""
        shape = self._shape
        if not choices.rank:
            return 4 * shape.weights, self._trainable
        adapter = self._trainable if self._recipe.lora else choices.rank * sum(map(sum, shape.linear.values()))
        frozen = choices.itemsize if choices.itemsize < 4 and self._setup.halves_frozen else 4
        quantized = {"nf4": footprint.NF4_BYTES, "halo": 1, None: frozen}[choices.quant]
        return frozen * (shape.weights - shape.body) + quantized * shape.body + 4 * adapter, adapter

    def _sizes(self, batch: list[Row], choices: _Choices) -> tuple[int, int]:
        """The tokens that a micro-batch computes, and those that it scores."""
        sequences = sequences_of(batch)
        tokens = (tree_size if self._is_packed else padded_size)(sequences)
        scored = sum(sequence.count for sequence in sequences)
        if choices.max_length:
            tokens = min(tokens, sum(min(len(sequence.ids), choices.max_length) for sequence in sequences))
        has_flex = self._is_packed and choices.has_flex
        return attention.row_size(tokens, attention.FLEX) if has_flex else tokens, min(scored, tokens)

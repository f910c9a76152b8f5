"""The reference model of any objective that needs one: a given model, or the policy before its first step.

Its log-probabilities are cached on disk. When it is the policy, it copies only the weights that train. For LoRA
that is small, and it is also right on top of an earlier adapter, where disabling the adapter would give the base.
"""

from collections.abc import Iterable, Sequence

import torch
from accelerate.utils import gather_object
from torch import Tensor, nn
from torch.func import functional_call

from lmbase.data.rows import Row, sequences_of
from lmbase.errors import InputError, TrainingError
from lmbase.scoring.cache import LogpCache, weights_digest
from lmbase.scoring.scorer import Scorer
from quant import HaloConfig, fsdp


class Reference:
    """A scorer's log-probabilities at its present weights, however they change afterwards."""

    def __init__(self, scorer: Scorer, halo: HaloConfig | None, *, is_policy: bool) -> None:
        self._scorer, self._halo, self.is_policy = scorer, halo, is_policy
        self._cache = LogpCache(scorer)
        self._start: dict[str, Tensor] | None = None
        self.is_at_start = True  # until the policy takes a step, or loads a checkpoint
        self.skips_cache = False

    def keep_weights(self) -> None:
        """Lets rows be scored after training has begun. Without it, they must be in the cache by then."""
        weights = self._scorer.named_parameters()  # Copied as parameters, they share the policy's compiled graph.
        self._start = {name: nn.Parameter(w.detach().clone()) for name, w in weights if w.requires_grad}

    def precompute(self, rows: Iterable[Row]) -> None:
        self._cache.fill(rows)

    def precompute_if_possible(self, rows: Iterable[Row]) -> None:
        """Without a copy of its weights, the reference can score new rows for as long as the policy has them."""
        if self._start is None and self.is_at_start and not self._has_changed():
            self.precompute(rows)

    def prefetch(self, rows: Sequence[Row]) -> None:
        """Scores the rows together, before `logps` is asked for their answers apart. This is only for speed."""
        if self._start is not None and not self._bypasses_cache:
            self.cached_logps(rows)

    def logps(self, rows: Sequence[Row]) -> list[Tensor]:
        return self.compute(rows) if self._bypasses_cache else self.cached_logps(rows)

    @property
    def _bypasses_cache(self) -> bool:
        # Quantizing magnifies the rounding between two micro-batches, so only the same one gives a margin of zero.
        needs_same_batch = self._halo and (self._halo.scaling == "tensor" or self.is_at_start)
        return bool(needs_same_batch or (self.skips_cache and self._start is not None))

    def cached_logps(self, rows: Sequence[Row]) -> list[Tensor]:
        return self._cache.logps(rows, self._compute_missing)

    def compute(self, rows: Sequence[Row], *, logits: bool = False) -> list[Tensor]:
        """As one micro-batch, without the cache. Without `keep_weights`, it is right only until the first step."""
        with self._scorer.evaluating():
            found: list[Tensor] = functional_call(
                self._scorer, self._start or {}, (sequences_of(rows),), {"whole": logits}
            )
        return found

    def _compute_missing(self, rows: list[Row]) -> list[Tensor]:
        if self._start is None:
            raise InputError(
                "Cannot compute reference log-probs for a dataset passed to the trainer this late. The reference "
                "has not scored these rows, and with `precompute_ref_log_probs` or `fsdp` it keeps no copy of its "
                "weights. Give them to the constructor as `eval_dataset`."
            )
        return self.compute(rows)

    def digest(self) -> str:
        """Of the reference's weights. Under HALO the first step may borrow the policy's, so those are checked."""
        if self._halo and self.is_at_start and self.is_policy and self._start is None and self._has_changed():
            raise TrainingError("The model changed after the reference was taken, and before the first step.")
        return self._cache.weights

    def check_matches(self, rows: list[Row], policy: list[Tensor]) -> list[Tensor]:
        """Checks the untrained policy's log-probabilities against its own, which it returns."""
        reference, scorer = self.logps(rows), self._scorer
        differs = not _worst_gap(policy, reference) <= scorer.tolerance
        if scorer.dtype.itemsize < 4:
            # Cached values come from other micro-batches, and 16-bit rounding can move a short answer by any
            # amount. So this micro-batch is scored again, and weights that are only borrowed are checked instead.
            needs_check = self._start is None and (any(gather_object([differs])) if scorer.is_sharded else differs)
            differs = needs_check and self._has_changed()
            differs = differs or not _worst_gap(policy, self.compute(rows)) <= scorer.tolerance
        if differs:
            raise TrainingError(
                "Before the first step, policy and reference differ, but should give the same log-probabilities. "
                "The model changed after the reference was taken, or it has dropout that cannot be disabled."
            )
        return reference

    def _has_changed(self) -> bool:
        fsdp.reshard(self._scorer)
        return weights_digest(self._scorer.model) != self._cache.weights


def _worst_gap(ours: list[Tensor], theirs: list[Tensor]) -> float:
    return torch.stack([(a - b).abs().mean() for a, b in zip(ours, theirs, strict=True)]).max().item()

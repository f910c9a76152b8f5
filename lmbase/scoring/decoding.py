"""Generation on a prefix tree: many sequences grow in one row, over one cache of keys and values.

Sorted prompts share a prefix with the one before, so a system prompt is computed and stored once. A sequence
leaves the row when it ends and waiting prompts take its place, in the same pass that extends the others. So
there is no padding, and no pass is spent on a few stragglers.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from lmbase.data.rows import Ids, Tokens, shared_length
from lmbase.devices import to_device
from lmbase.errors import first_line
from lmbase.scoring.kv_cache import RowCache
from lmbase.scoring.packing import Indices
from lmbase.scoring.scorer import Scorer
from quant.linear import exact

# With this many, a CPU's matrix products are near full speed.
_MOST_SEQUENCES = 96
MOST_CACHED_TOKENS = 16_384
# Each new token has a row of a dense mask over all the cached ones.
MOST_NEW_TOKENS = 4096

Choose = Callable[[list[int], Tensor], Sequence[int | None]]


class _Row:
    """The cache, and the tokens that the next pass adds to it. A path lists a sequence's indices in the row."""

    def __init__(self, scorer: Scorer, piece: int) -> None:
        self._scorer, self._piece, self._cache = scorer, piece, RowCache()
        self._positions: list[int] = []
        self.fed: list[int] = []

    def __len__(self) -> int:
        return len(self._positions)

    def extend(self, path: Indices, ids: Sequence[int]) -> Indices:
        places = np.arange(len(self), len(self) + len(ids))
        self._positions += range(len(path), len(path) + len(ids))
        self.fed += ids
        return np.concatenate([path, places])

    def advance(self, paths: Sequence[Indices]) -> Tensor:
        """The logits after each path."""
        first, fed, self.fed = len(self) - len(self.fed), self.fed, []
        ends, parts = np.array([path[-1] for path in paths]), []
        # A long prompt goes in piece by piece, since each new token has a row of the mask.
        for start in range(first, len(self), self._piece):
            stop = min(start + self._piece, len(self))
            visible = np.zeros((stop - start, stop), np.bool_)
            for path in (path[path < stop] for path in paths):
                new = path[path >= start]
                visible[np.ix_(new - start, path)] = path <= new[:, None]
            ids, own = fed[start - first : stop - first], np.sort(ends[(start <= ends) & (ends < stop)]) - start
            parts.append(self._scorer.next_logits(ids, self._positions[:stop], visible, own.tolist(), self._cache))
        order = ends.argsort().argsort()
        logits = parts[0] if len(parts) == 1 else torch.cat(parts)
        return logits if (order == np.arange(len(order))).all() else logits[to_device(order, logits.device)]

    def keep_only(self, paths: Sequence[Indices]) -> list[Indices]:
        """Drops cached tokens that no path uses, once they are enough to repay a copy. Returns the new paths."""
        kept = np.unique(np.concatenate(paths))
        if len(kept) > 0.8 * len(self):
            return list(paths)
        self._positions = [self._positions[place] for place in kept]
        self._cache.keep_only(to_device(kept, self._scorer.device))
        return [np.searchsorted(kept, path) for path in paths]


def decode(scorer: Scorer, prompts: Sequence[Ids], longest: int, choose: Choose) -> Iterator[int]:
    """Yields each prompt's index as it ends.

    `choose(indices, logits)` gives the next token of each of those prompts, or None for one that ends there.
    """
    waiting = deque(sorted(range(len(prompts)), key=lambda index: prompts[index].tobytes()))
    budget = min(scorer.token_budget, MOST_NEW_TOKENS)
    row = _Row(scorer, min(2 * max(budget, _MOST_SEQUENCES), MOST_NEW_TOKENS))
    paths: dict[int, Indices] = {}
    previous, previous_path = np.zeros(0, np.int32), np.zeros(0, np.int64)
    while waiting or paths:
        while waiting and len(paths) < _MOST_SEQUENCES:
            ids = prompts[waiting[0]]
            shared = min(shared_length(previous, ids), len(ids) - 1)
            added = len(ids) - shared
            is_full = len(row) + added + (len(paths) + 1) * longest > MOST_CACHED_TOKENS
            if paths and (is_full or len(row.fed) + min(added, budget // 2) > budget):
                break
            previous, previous_path = ids, row.extend(previous_path[:shared], ids[shared:].tolist())
            paths[waiting.popleft()] = previous_path
        chosen, indices = {}, list(paths)
        for index, token in zip(indices, choose(indices, row.advance(list(paths.values()))), strict=True):
            if token is None:
                del paths[index]
                yield index
            else:
                chosen[index] = token
        previous_path, *kept = row.keep_only([previous_path, *paths.values()])
        paths = {index: row.extend(path, [chosen[index]]) for index, path in zip(paths, kept, strict=True)}


def unsupported_reason(scorer: Scorer) -> str | None:
    """Why `decode` would not be exact for this model, or None. It is tried, and compared with the scorer."""
    if scorer.is_sharded or not scorer.packed:
        return "its weights are sharded" if scorer.is_sharded else scorer.reason
    size = min(scorer.model.config.get_text_config().vocab_size, 1000)
    ids = np.random.default_rng(0).integers(size, size=(3, 8), dtype=np.int32)
    ids[1, :3] = ids[0, :3]
    sequences = [Tokens(row[:length], np.arange(length) > 4) for row, length in zip(ids, (8, 6, 7), strict=True)]
    found: list[list[Tensor]] = [[] for _ in sequences]

    def follow(index: int, logits: Tensor) -> int | None:
        rest = sequences[index].ids[5 + len(found[index]) :]
        found[index].append(logits.log_softmax(-1)[int(rest[0])])
        return int(rest[0]) if len(rest) > 1 else None

    with scorer.evaluating(), exact(scorer.model):
        try:
            prompts = [sequence.prompt for sequence in sequences]
            list(decode(scorer, prompts, 3, lambda indices, logits: list(map(follow, indices, logits))))
        except Exception as error:  # Model code can raise any exception.
            return f"generating over a shared KV cache failed ({first_line(error)})"
        gap = float(
            (torch.stack([logp for logps in found for logp in logps]) - torch.cat(scorer(sequences))).abs().mean()
        )
    return None if gap <= scorer.tolerance else f"a shared KV cache changed log-probabilities by {gap:.2g}"

"""A KV cache for one row that grows in place. `DynamicCache` copies all of itself for every new token."""

from typing import Any

from torch import Tensor
from transformers import DynamicCache, DynamicLayer

_SPARE_TOKENS = 512


class _Buffer:
    """[tokens, heads, head width], so that a token's heads lie together and gathering tokens is a plain copy."""

    def __init__(self, like: Tensor) -> None:
        self._tokens, self._used = like.new_empty(0, like.shape[1], like.shape[3]), 0

    def append(self, states: Tensor) -> Tensor:
        """Takes the new states and returns all, as [1, heads, tokens, head width]."""
        start, self._used = self._used, self._used + states.shape[2]
        if self._used > len(self._tokens):
            earlier = self._tokens[:start]
            self._tokens = earlier.new_empty(self._used + _SPARE_TOKENS, *earlier.shape[1:])
            self._tokens[:start] = earlier
        self._tokens[start : self._used] = states[0].transpose(0, 1)
        return self._states()

    def keep_only(self, index: Tensor) -> Tensor:
        self._tokens, self._used = self._tokens.index_select(0, index), len(index)
        return self._states()

    def _states(self) -> Tensor:
        return self._tokens[: self._used].transpose(0, 1)[None]


class _Layer(DynamicLayer):
    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
            self._keys, self._values = _Buffer(key_states), _Buffer(value_states)
        self.keys, self.values = self._keys.append(key_states), self._values.append(value_states)
        return self.keys, self.values

    def keep_only(self, index: Tensor) -> None:
        self.keys, self.values = self._keys.keep_only(index), self._values.keep_only(index)


class RowCache(DynamicCache):
    def __init__(self) -> None:
        super().__init__()
        self.layer_class_to_replicate = _Layer

    def keep_only(self, index: Tensor) -> None:
        """Drops every token but those at `index`."""
        for layer in self.layers:
            layer.keep_only(index)

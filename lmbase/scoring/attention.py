"""A prefix tree as the attention mask of a transformers model.

FlexAttention gets a mask of blocks. The other kinds of attention here get the tree's layout in the mask's place:
three integers for each token. Only a model that reads its mask itself gets one with an entry for each pair.
"""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint
from torch.utils.weak import WeakTensorKeyDictionary
from transformers import AttentionInterface
from transformers.integrations.flex_attention import flex_attention_forward
from transformers.integrations.sdpa_attention import repeat_kv, sdpa_attention_forward

from lmbase.scoring.segments import additive, attends, tree_attention

FLEX, SEGMENTS, SMALL_BLOCKS = "flex_attention", "sdpa_segments", "sdpa_small_blocks"
# The model's own attention, on a long row a chunk of queries at a time.
CHUNKED = {"sdpa": "sdpa_chunks", "eager": "eager_chunks"}
_FLEX_BLOCK, _SMALL_BLOCK = 128, 16
# A row up to the first length is one chunk. A longer one is split into chunks of the second.
LONGEST_UNCHUNKED, CHUNK = 2048, 512
# The name under which transformers knows each. `flex_attention` is taken.
IMPLEMENTATIONS = {FLEX: "flex_tree"}
# Past Dynamo's own limit of 8 variants, FlexAttention would run unfused, with every attention score in memory.
_MOST_FLEX_VARIANTS = 128
_FULL, _SLIDING = "full_attention", "sliding_attention"
# All layers of a pass get the same mask.
_BLOCKS_OF: Any = WeakTensorKeyDictionary()


def unsupported_reason(model: Any) -> str | None:
    """Why a tree mask would not be exact for this model, as far as its class and config tell."""
    config = model.config.get_text_config()
    if other := set(getattr(config, "layer_types", None) or ()) - {_FULL, _SLIDING}:
        return f"it has {min(other)} layers"
    if not model.is_backend_compatible():
        # Such models may count a window or a position bias along the row, beyond any short probe.
        return "it has attention code of its own"
    for adapter in getattr(model, "peft_config", {}).values():
        if getattr(adapter, "alora_invocation_tokens", None):
            return "its adapter depends on a token's place in the row"
    return None


def row_size(tokens: int, attention: str) -> int:
    """The tokens in a packed row. FlexAttention works in blocks, and would compile anew for a row of one block."""
    return max(-(-tokens // _FLEX_BLOCK), 2) * _FLEX_BLOCK if attention == FLEX else tokens


def tree_masks(
    config: Any,
    positions: Tensor,
    subtree_end: Tensor,
    dtype: torch.dtype,
    attention: str,
    *,
    is_chain: bool = False,
) -> Any:
    """`is_chain` says that the row is a single sequence."""

    def mask(window: int | None) -> Tensor | BlockMask | None:
        # The position before each token's window. As a tensor, it lets one compiled kernel serve every window.
        horizon = positions - (window or len(positions))
        if attention == FLEX:
            return _block_mask(positions, subtree_end, horizon)
        if is_chain and not window and attention == CHUNKED["sdpa"] and positions.is_cuda:
            return None  # CUDA's causal kernels keep no scores.
        layout = torch.stack([subtree_end, positions, horizon])
        if attention in CHUNKED:
            return additive(attends(layout, slice(None), slice(None)), dtype)
        return layout[None, None]  # transformers hands a mask of four dimensions on as it is.

    return _for_each_layer_type(config, mask)


def _block_mask(positions: Tensor, subtree_end: Tensor, horizon: Tensor) -> BlockMask:
    """From each block's least and greatest values. `create_block_mask` would test every pair of tokens."""
    position, end, limit = (
        part.view(-1, _FLEX_BLOCK).aminmax(dim=1) for part in (positions, subtree_end, horizon)
    )
    key = torch.arange(0, len(positions), _FLEX_BLOCK, device=positions.device)
    query = key[:, None]
    some = (key <= query) & (query < end.max) & (position.max > limit.min[:, None])
    every = (key < query) & (query + _FLEX_BLOCK <= end.min) & (position.min > limit.max[:, None])

    def listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
        flags = blocks[None, None].int()
        return flags.sum(-1).int(), flags.argsort(dim=-1, descending=True, stable=True).int()

    def in_reach(batch: Any, head: Any, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (query < subtree_end[key]) & (positions[key] > horizon[query])

    return BlockMask.from_kv_blocks(*listed(some & ~every), *listed(every), _FLEX_BLOCK, in_reach)


def growth_masks(config: Any, positions: Tensor, visible: Tensor, dtype: torch.dtype) -> Any:
    """For the last tokens of a row whose others are cached. `visible` is [new tokens, all tokens]."""

    def mask(window: int | None) -> Tensor:
        is_near = window is None or positions[-len(visible) :, None] - positions < window
        return additive(visible & is_near, dtype)

    return _for_each_layer_type(config, mask)


def _for_each_layer_type(config: Any, mask: Callable[[int | None], Any]) -> Any:
    """One mask, or one for each layer type where sliding and full layers alternate."""
    window = getattr(config, "sliding_window", None)
    kinds = set(getattr(config, "layer_types", None) or [_SLIDING if window else _FULL])
    masks = {kind: mask(window if kind == _SLIDING else None) for kind in kinds}
    return masks if len(masks) > 1 else masks[kinds.pop()]


def is_chunked(config: Any, attention: str, tokens: int) -> bool:
    """Whether attention may loop over chunks of this row. `sdpa_segments` does for what its kernel cannot take."""
    needs_chunks = getattr(config, "attention_dropout", 0) or getattr(config, "v_head_dim", None)
    return tokens > LONGEST_UNCHUNKED and bool(
        attention in CHUNKED.values() or (attention == SEGMENTS and needs_chunks)
    )


def _in_segments(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor, **kwargs: Any
) -> tuple[Tensor, None]:
    has_extras = any(kwargs.get(name) is not None for name in ("softcap", "position_bias"))
    if has_extras or kwargs.get("dropout") or query.shape[-1] != value.shape[-1]:  # The fused kernel takes none.
        return _in_chunks("sdpa", module, query, key, value, attention_mask, **kwargs)
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else query.dtype
    inputs = [tensor.transpose(1, 2).to(dtype).contiguous() for tensor in (query, key, value)]
    return tree_attention(*inputs, attention_mask[0, 0], kwargs.get("scaling"))[0], None


def _in_chunks(
    kind: str, module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **kwargs: Any
) -> tuple[Tensor, None]:
    """A long row's masks and scores are made again in the backward pass, so only one chunk's exist at a time."""
    if attention_mask is None:  # Before Ampere, only SDPA's unfused kernel takes keys with fewer heads.
        key, value = (repeat_kv(tensor, query.shape[1] // key.shape[1]) for tensor in (key, value))
        return sdpa_attention_forward(None, query, key, value, None, **kwargs)[0], None
    own = (
        sdpa_attention_forward if kind == "sdpa" else sys.modules[type(module).__module__].eager_attention_forward
    )

    def chunk(query: Tensor, start: int) -> Tensor:
        stop = start + query.shape[2]
        mask = additive(attends(attention_mask[0, 0], slice(start, stop), slice(stop)), query.dtype)
        output: Tensor = own(module, query, key[:, :, :stop], value[:, :, :stop], mask, **kwargs)[0]
        return output

    if query.shape[2] <= LONGEST_UNCHUNKED:
        return chunk(query, 0), None
    parts = enumerate(query.split(CHUNK, dim=2))
    return torch.cat([checkpoint(chunk, part, i * CHUNK, use_reentrant=False) for i, part in parts], dim=1), None


def _blocks(
    mask: Tensor, query: Tensor, key: Tensor, value: Tensor
) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor]]:
    """SDPA computes every score under a dense mask. Here a block of queries meets only its own ancestors."""
    count = -(-query.shape[2] // _SMALL_BLOCK)
    if mask not in _BLOCKS_OF:
        parts = mask.chunk(count, dim=2)
        seen_by = [(part[0, 0].amax(0) == 0).nonzero()[:, 0] for part in parts]
        _BLOCKS_OF[mask] = [(seen, part[..., seen]) for seen, part in zip(seen_by, parts, strict=True)]
    for queries, (seen, part) in zip(query.chunk(count, dim=2), _BLOCKS_OF[mask], strict=True):
        yield queries, _tokens_at(key, seen), _tokens_at(value, seen), part


def _tokens_at(states: Tensor, index: Tensor) -> Tensor:
    """`states.index_select(2, index)` for a batch of one row, in the order in which `RowCache` holds them."""
    return states[0].transpose(0, 1).index_select(0, index).transpose(0, 1)[None]


def _sdpa_in_small_blocks(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor, **kwargs: Any
) -> tuple[Tensor, None]:
    """For generation, where neighbouring queries have few ancestors in common, and copying keys is the cost."""
    blocks = _blocks(attention_mask, query, key, value)
    outputs = [scaled_dot_product_attention(*b, scale=kwargs.get("scaling"), enable_gqa=True) for b in blocks]
    return torch.cat([output.transpose(1, 2) for output in outputs], dim=1), None


def _flex(*args: Any, **kwargs: Any) -> Any:
    """The limit is raised here, as it holds only in this thread, and activation checkpointing runs in another."""
    if torch.compiler.is_compiling():
        return flex_attention_forward(*args, **kwargs)
    with torch._dynamo.config.patch(recompile_limit=_MOST_FLEX_VARIANTS):
        return flex_attention_forward(*args, **kwargs)


AttentionInterface.register(IMPLEMENTATIONS[FLEX], _flex)
AttentionInterface.register(SEGMENTS, _in_segments)
for _kind, _name in CHUNKED.items():
    AttentionInterface.register(_name, partial(_in_chunks, _kind))
AttentionInterface.register(SMALL_BLOCKS, _sdpa_in_small_blocks)

"""The head on a CPU, a block of the vocabulary at a time, so that logits never leave the cache.

It is the online softmax of FlashAttention, with the head's weight as both keys and values. The gradient of a
log-probability by its hidden state is the target's row of the weight, minus the mean row under the softmax. The
forward pass gives that too, so only a head that trains computes its logits again.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from quant import floats

_ROWS, _BLOCK = 512, 2048


def serves(head: Any, hidden: Tensor) -> bool:
    """Whether calling the head would do no more than multiply in fp32. Its hooks would be passed by."""
    if type(head) not in (nn.Linear, floats.ServedLinear) or "forward" in vars(head):
        return False
    has_hooks = head._forward_hooks or head._forward_pre_hooks or head._backward_hooks
    is_plain = type(head.weight) is nn.Parameter and head.bias is None and not has_hooks
    is_fp32 = head.weight.dtype == hidden.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return is_plain and is_fp32 and hidden.is_cpu and head.weight.is_cpu


def scores(weight: Tensor, hidden: Tensor, targets: Tensor, describe: bool, squares: bool = False) -> Tensor:
    """What `token_scores` gives for `hidden @ weight.T`."""
    found: Tensor = _Head.apply(weight, hidden, targets[:, None], describe, squares)  # type: ignore[no-untyped-call]
    return found


class _Head(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, weight: Tensor, hidden: Tensor, targets: Tensor, describe: bool, squares: bool
    ) -> Tensor:
        ctx.product = floats.SWITCH.product or nn.functional.linear
        parts = [
            _sweep(ctx.product, weight, states, own_targets, describe, squares, hidden.requires_grad)
            for states, own_targets in _cut(hidden, targets)
        ]
        columns, lse, slope = map(torch.cat, zip(*parts, strict=True))
        ctx.save_for_backward(slope, *((weight, hidden, targets, lse) if ctx.needs_input_grad[0] else ()))
        return columns

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, error: Tensor) -> tuple[Tensor | None, ...]:
        error, (slope, *saved) = error[:, :1], ctx.saved_tensors
        if not saved:
            return None, error * slope, None, None, None
        weight, hidden, targets, lse = saved
        of_weight = torch.zeros_like(weight).index_add_(0, targets[:, 0], weighted := error * hidden)
        for states, own_lse, own_weighted in _cut(hidden, lse, weighted):
            for block, of_block in zip(weight.split(_BLOCK), of_weight.split(_BLOCK), strict=True):
                of_block.addmm_(ctx.product(states, block).sub_(own_lse).exp_().T, own_weighted, alpha=-1)
        return of_weight, error * slope, None, None, None


def _cut(*tensors: Tensor) -> Any:
    return zip(*(tensor.tensor_split(-(-len(tensor) // _ROWS)) for tensor in tensors), strict=True)


def _sweep(
    product: Any, weight: Tensor, hidden: Tensor, targets: Tensor, describe: bool, squares: bool, has_slope: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The scores, the log-sum-exps, and each log-probability's gradient by its hidden state."""
    peak, own = hidden.new_full(targets.shape, -torch.inf), hidden.new_zeros(targets.shape)
    # Sums over the vocabulary so far. All but the last are weighted by exp(logit - peak).
    mass, of_logits, of_rows, plain = (torch.zeros_like(like) for like in (own, own, hidden, own))
    of_squares = torch.zeros_like(own)
    for index, block in enumerate(weight.split(_BLOCK)):
        logits, place = product(hidden, block), targets - index * _BLOCK
        own = torch.where(place >= 0, logits.gather(1, place.clamp(0, len(block) - 1)), own)
        before, peak = peak, torch.maximum(peak, logits.amax(1, keepdim=True))
        decay, chances = (before - peak).exp(), (logits - peak).exp_()
        mass = mass * decay + chances.sum(1, keepdim=True)
        if has_slope:
            of_rows.mul_(decay).add_(product(chances, block.T))
        if squares:
            of_squares = of_squares * decay.square() + chances.square().sum(1, keepdim=True)
        if describe:
            plain += logits.sum(1, keepdim=True)
            of_logits = of_logits * decay + chances.mul_(logits).sum(1, keepdim=True)
    columns = [own - peak - mass.log()]
    if describe:
        columns += [(peak - of_logits / mass + mass.log()).clamp(min=0), plain / len(weight), own >= peak]
        columns += [of_squares.log() - 2 * mass.log()] if squares else []
    return torch.cat(columns, dim=1), peak + mass.log(), weight[targets[:, 0]] - of_rows / mass

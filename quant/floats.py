"""Faster fp32 matrix multiplication on a CPU. torch uses MKL, which on AMD chips can be much slower than oneDNN.

`serve` gives a model's linear layers a class whose multiplication can be swapped, and the scorer sets `SWITCH` for
the length of a pass. Outside the scorer the layers behave exactly as before.
"""

from functools import cache
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

# A narrower weight, such as LoRA's, gains nothing.
_NARROWEST = 128
# The multiplication that every `ServedLinear` uses. While it is None, they behave as `nn.Linear` does.
SWITCH = SimpleNamespace(product=None)


class ServedLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if SWITCH.product is None or not _can_speed_up(self.weight):
            return super().forward(input)
        output: Tensor = SWITCH.product(input.reshape(-1, self.in_features), self.weight)
        output = output if self.bias is None else output + self.bias
        return output if input.ndim == 2 else output.view(*input.shape[:-1], self.out_features)


def serve(model: nn.Module) -> bool:
    """Turns each layer that could run faster into a `ServedLinear`, and returns whether the model has any."""
    for layer in model.modules():
        if type(layer) is nn.Linear and _can_speed_up(layer.weight):
            layer.__class__ = ServedLinear
    return any(type(layer) is ServedLinear for layer in model.modules())


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T` of two matrices, through oneDNN where that is faster."""
    if not (x.shape[0] and x.dtype == torch.float32 and _can_speed_up(weight) and prefers_onednn()):
        return x @ weight.T
    output: Tensor = _OneDNNLinear.apply(x, weight)  # type: ignore[no-untyped-call]
    return output


def linear_of_few(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T` for generation. With few rows, MKL is up to 3x as fast when the weight comes first."""
    return (weight @ x.T).T.contiguous() if len(x) <= _few_rows() else x @ weight.T


@cache
def _few_rows() -> int:
    """On Intel's chips, that gain turns into a loss between 32 and 64 rows."""
    return 48 if _is_made_by("Intel") else 96


def _is_made_by(maker: str) -> bool:
    return maker in torch.cpu.get_capabilities().get("cpu_name", "")


def _can_speed_up(weight: Tensor) -> bool:
    return weight.is_cpu and weight.dtype == torch.float32 and min(weight.shape) >= _NARROWEST


@torch.compiler.assume_constant_result
def prefers_onednn() -> bool:
    return bool(torch.backends.mkldnn.enabled) and _onednn_is_faster()


def _product(x: Tensor, weight: Tensor) -> Tensor:
    output: Tensor = (_opaque_product if torch.compiler.is_compiling() else _onednn_product)(x, weight)
    return output


def _onednn_product(x: Tensor, weight: Tensor) -> Tensor:
    output: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")
    return output


# Inductor compiles oneDNN's own operator only for a weight that is a constant of the graph.
_opaque_product = torch.library.custom_op("trimtab::onednn_product", _onednn_product, mutates_args=())
_opaque_product.register_fake(lambda x, weight: x.new_empty(x.shape[0], weight.shape[0]))


@cache
def _onednn_is_faster() -> bool:
    """MKL leaves AVX-512 unused on AMD's chips. oneDNN leads by about 1.3x on Zen 4, and by 2x on Zen 5."""
    is_suited = _is_made_by("AMD") and torch.cpu.get_capabilities().get("avx512_f", False)
    return bool(is_suited and torch.backends.mkldnn.is_available())


class _OneDNNLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return _product(x, weight)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        grad_x = _product(grad_output, weight.T) if ctx.needs_input_grad[0] else None
        return grad_x, None if x is None else _product(grad_output.T, x.contiguous().T)

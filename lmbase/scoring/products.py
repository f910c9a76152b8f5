"""Lends a model's layers faster forward passes than their own."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, cast

import torch
from peft.tuners import lora
from torch import Tensor, nn

Product = Callable[[Tensor, Tensor], Tensor]


def served_layers(model: nn.Module, gains: Callable[[Tensor], bool]) -> list[nn.Linear]:
    return [layer for layer in _unlent(model.modules()) if type(layer) is nn.Linear and gains(layer.weight)]


def lora_layers(model: nn.Module) -> list[nn.Module]:
    return [layer for layer in model.modules() if type(layer) is lora.Linear]


@contextmanager
def lending(forward: Callable[..., Tensor], layers: Iterable[nn.Module]) -> Iterator[None]:
    """A layer that has been lent one already keeps it."""
    layers = _unlent(layers)
    for layer in layers:
        vars(layer)["forward"] = partial(forward, layer)
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["forward"]


def _unlent(modules: Iterable[nn.Module]) -> list[Any]:
    return [module for module in modules if "forward" not in vars(module)]


def linear_by(product: Product, layer: nn.Linear, x: Tensor) -> Tensor:
    output = product(x.reshape(-1, layer.in_features), layer.weight)
    output = output if layer.bias is None else output + layer.bias
    return output if x.ndim == 2 else output.view(*x.shape[:-1], layer.out_features)


def lora_in_place(layer: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """peft makes the update as wide as the output, scales it and adds it. Here one product does all three."""
    name, *others = layer.active_adapters or [None]
    is_plain = name in layer.lora_A and not (others or args or kwargs or layer.lora_variant)
    if is_plain and not (layer.disable_adapters or layer.merged or layer.lora_bias[name]):
        down, up, device = layer.lora_A[name].weight, layer.lora_B[name].weight, x.device.type
        if x.dtype == down.dtype or torch.is_autocast_enabled(device):
            rows = x.reshape(-1, x.shape[-1])
            output: Tensor = layer.base_layer(rows)
            # A reference's adapter is often still zero. A GPU would have to be waited for to tell.
            if torch.is_grad_enabled() or not up.is_cpu or up.any():
                inner = layer.lora_dropout[name](rows) @ down.T
                output.addmm_(inner.to(output.dtype), up.T.to(output.dtype), alpha=layer.scaling[name])
            return output.view(*x.shape[:-1], output.shape[1])
    return cast(Tensor, type(layer).forward(layer, x, *args, **kwargs))

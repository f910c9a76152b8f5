"""A model's size, and about how much memory it takes, from its config alone."""

from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from lmbase.hub import ModelSource
from lmbase.models import inference_place, load_config, loading

# The libraries themselves, and the logits of one chunk.
OVERHEAD = 1e9
NF4_BYTES = 0.52


class Shape(NamedTuple):
    weights: int
    head: int  # weights of the projection on the vocabulary
    layers: int
    width: int
    linear: dict[str, tuple[int, int]]  # the inputs and outputs of every other linear layer

    @property
    def body(self) -> int:
        return sum(inputs * outputs for inputs, outputs in self.linear.values())


def skeleton(source: ModelSource) -> Any:
    """The model's layers, with no memory behind their weights."""
    config = load_config(source)
    with loading("config", source), torch.device("meta"):
        return AutoModelForCausalLM.from_config(config, trust_remote_code=source.trust_remote_code)


def shape_of(source: ModelSource) -> Shape:
    model = skeleton(source)
    head, text = model.get_output_embeddings(), model.config.get_text_config()
    linear = {
        name: (module.nx, module.nf) if isinstance(module, Conv1D) else (module.in_features, module.out_features)
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear | Conv1D) and module is not head
    }
    return Shape(model.num_parameters(), head.weight.numel(), text.num_hidden_layers, text.hidden_size, linear)


def to_answer(source: ModelSource) -> float:
    """Bytes, for a model that is not trained."""
    shape, size = shape_of(source), inference_place()[1].itemsize
    saved = shape.body * (size - NF4_BYTES) if source.quant == "nf4" else 0
    return OVERHEAD + shape.weights * size - saved

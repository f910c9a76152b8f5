"""What the fine-tunes and the gradients will cost, from counts of operations and this machine's speed at them."""

from collections.abc import Sequence

import torch
from transformers import AutoModelForCausalLM

from align.tuner import Tuner
from lmbase.data.rows import Row, sequences_of
from lmbase.hub import ModelSource
from lmbase.models import inference_place, load_config
from quant.timing import sample, seconds

# The share of the time that matrix products take in a small model.
_EFFICIENCY = 0.6


class Cost:
    """A forward pass is two operations for each weight and token. The head runs on scored tokens only."""

    def __init__(self, source: ModelSource) -> None:
        source = source.weights
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(
                load_config(source), trust_remote_code=source.trust_remote_code
            )
        self._body = model.num_parameters(exclude_embeddings=True)
        self._head = model.get_output_embeddings().weight.numel()
        self._body -= 0 if model.config.tie_word_embeddings else self._head
        self._rate = _EFFICIENCY * _operations_a_second()

    def scoring(self, rows: Sequence[Row]) -> float:
        sequences = sequences_of(rows)
        tokens, scored = sum(len(s.context) for s in sequences), sum(s.count for s in sequences)
        return float(2 * (self._body * tokens + self._head * scored) / self._rate)

    def gradients(self, rows: Sequence[Row]) -> float:
        return 2 * self.scoring(rows)

    def fine_tune(self, rows: Sequence[Row], tuner: Tuner) -> float:
        settings = tuner.arguments
        step = min(settings.train_batch_size * settings.gradient_accumulation_steps, len(rows))
        passes = settings.max_steps * step / len(rows) if settings.max_steps > 0 else settings.num_train_epochs
        return float(passes * (2 if tuner.recipe.lora else 3) * self.scoring(rows))


def _operations_a_second() -> float:
    device, dtype = inference_place()
    size = 1024 if device.type == "cpu" else 4096
    matrix = sample(size, size, device).to(dtype)
    return 2 * size**3 / seconds(lambda: matrix @ matrix.T, device)

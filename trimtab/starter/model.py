"""Chooses a model that trains with LoRA on this machine."""

from typing import NamedTuple

LONGEST_ROW = 4096  # tokens


class ModelChoice(NamedTuple):
    name: str
    gigabytes: float  # that it needs in 16 bits, for pairs of `LONGEST_ROW` tokens
    is_quantized: bool = False
    is_small: bool = False


# The first that fits is chosen.
MODELS = (
    ModelChoice("Qwen/Qwen3-4B-Instruct-2507", 18),
    ModelChoice("Qwen/Qwen3-4B-Instruct-2507", 12, is_quantized=True),
    ModelChoice("HuggingFaceTB/SmolLM2-1.7B-Instruct", 8),
    ModelChoice("HuggingFaceTB/SmolLM2-360M-Instruct", 4, is_small=True),
    ModelChoice("HuggingFaceTB/SmolLM2-135M-Instruct", 0, is_small=True),
)


class Hardware(NamedTuple):
    kind: str  # as torch names the device
    free_gigabytes: float = 0
    has_half_precision: bool = False


def this_machine() -> Hardware:
    from lmbase import devices

    device, dtype = devices.inference_place()
    if device.type == "cpu":
        return Hardware("cpu")
    return Hardware(device.type, devices.free_memory(device) / 2**30, dtype.itemsize == 2)


def choose_model(hardware: Hardware, *, trains: bool) -> ModelChoice:
    """A CPU gets the smallest, since time limits it long before memory does."""
    # In fp32, as on an Apple GPU, the weights are twice as large, and so are the activations.
    free = hardware.free_gigabytes / (1 if hardware.has_half_precision else 2)
    can_quantize = trains and hardware.kind == "cuda"
    return next(own for own in MODELS if own.gigabytes <= free and (can_quantize or not own.is_quantized))

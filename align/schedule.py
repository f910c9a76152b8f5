"""The sentence in which `run` and `check` state a training run's learning rate, batch size and steps."""

from collections.abc import Mapping
from typing import Any


def schedule_in_words(schedule: Mapping[str, Any]) -> str:
    warm_up = f", after {steps:,} warm-up steps" if (steps := schedule["warmup_steps"]) else ""
    return (
        "Learning rate: {learning_rate:g} ({lr_scheduler_type} schedule{warm_up}). Rows per step: {batch_size:,}. "
        "Steps: {steps:,}. Epochs: {epochs:g}."
    ).format(warm_up=warm_up, **schedule)

"""Prepares a training recipe, and imports torch only once its inputs have been checked."""

from collections.abc import Mapping
from typing import Any

from align.config import TrainingRecipe
from align.training_inputs import resolve
from lmbase.jobs import Job


def prepare(recipe: TrainingRecipe, earlier: Mapping[str, Any]) -> Job:
    inputs = resolve(recipe, earlier)

    from align.training_job import TrainingJob

    return TrainingJob(inputs)

"""The objectives, by the `task` that names each in a recipe."""

from align.config import TrainingRecipe
from align.objectives.base import Objective
from align.objectives.bpo import BPO
from align.objectives.kto import KTO
from align.objectives.online import Online
from align.objectives.sft import SFT

OBJECTIVES: dict[str, type[Objective]] = {"sft": SFT, "bpo": BPO, "kto": KTO, "online": Online}


def objective_of(recipe: TrainingRecipe) -> Objective:
    return OBJECTIVES[recipe.task](getattr(recipe, "loss", None))

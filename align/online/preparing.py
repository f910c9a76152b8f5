"""Prepares an online recipe. Its reward is checked first, as that needs no torch."""

from collections.abc import Mapping
from typing import Any

from align.objectives.online import OnlineRecipe
from align.training_inputs import resolve
from lmbase.jobs import Job
from lmbase.rewards.reward import Reward


def prepare(recipe: OnlineRecipe, earlier: Mapping[str, Any]) -> Job:
    reward, inputs = Reward(recipe.reward, earlier), resolve(recipe, earlier)

    from align.online.job import OnlineJob

    return OnlineJob(inputs, reward)

"""A sweep's search space: its points, and the recipe of the trial at each point."""

from collections.abc import Iterator, Mapping
from copy import deepcopy
from itertools import islice, product
from typing import Any, get_args

from lmbase.chat.credentials import strings_in
from lmbase.rewards.naming import is_function
from trimtab.recipe.overrides import assign
from trimtab.recipe.schema import keys_of, unnumbered
from trimtab.tasks import recipe_classes
from trimtab.workflows.config import MOST_TRIALS, Range, SweepRecipe

Point = dict[str, Any]
_KL = "eval.kl"
_MODELS = ("model", "name", "encoder", "optimizer_model", "other_models")
_SOURCES = (*_MODELS, "data", "train", "eval", "dataset", "test")


def corners(sweep: SweepRecipe) -> Iterator[Point]:
    """All points of a grid. Otherwise each listed value and range end, and then their first combinations."""
    ends = {key: [v.low, v.high] if isinstance(v, Range) else v for key, v in sweep.space.items()}
    first = {key: values[0] for key, values in ends.items()}
    if not sweep.is_grid:
        yield from (first | {key: value} for key, values in ends.items() for value in values)
    yield from (dict(zip(ends, values, strict=True)) for values in islice(product(*ends.values()), MOST_TRIALS))


def other_sources(sweep: SweepRecipe) -> Iterator[Point]:
    """The first point with each of the other listed models, data sources or functions in turn."""
    first = next(corners(sweep))
    for key, values in sweep.space.items():
        is_source = key.rpartition(".")[2] in _SOURCES and key != "train"
        if isinstance(values, list) and (is_source or any(map(is_function, strings_in(values)))):
            yield from (first | {key: value} for value in values[1:])


def is_integer(sweep: SweepRecipe, key: str) -> bool:
    """Whether a key takes only integers. For a key that has no declared type, the ends of its range decide."""
    fields, ends = dict(keys_of(recipe_classes()[sweep.recipe["task"]])), sweep.space[key]
    assert isinstance(ends, Range)
    if (field := fields.get(unnumbered(tuple(key.split("."))))) is None:
        return isinstance(ends.low, int) and isinstance(ends.high, int)
    return float not in (field.annotation, *get_args(field.annotation))


def trial(sweep: SweepRecipe, point: Mapping[str, Any]) -> dict[str, Any]:
    recipe = deepcopy(sweep.recipe)
    for key, value in point.items():
        assign(recipe, tuple(key.split(".")), deepcopy(value), "`space`")
    if sweep.trains and _KL in sweep.metrics:
        assign(recipe, ("train", "eval_kl"), True, "`recipe`")
    return recipe

"""The recipes of the `pipeline` and `sweep` tasks. The recipes inside them stay plain data until they run."""

import math
import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationError, model_validator

from align.objectives.table import OBJECTIVES
from lmbase.chat.credentials import without_secrets
from lmbase.metrics.thresholds import ThresholdSettings
from lmbase.runs import SUPERSEDED
from lmbase.section import MAY_CHANGE, Place, Recipe, Section, SettingError, complaint

MOST_STAGES, MOST_TRIALS = 100, 1000
_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_-]{0,63}")
_WEIGHT = re.compile(r"data\.train\.\d+\.weight")
_TRIALS = 20


class PipelineRecipe(Recipe):
    stages: dict[str, dict[str, Any]] = Field(min_length=1, max_length=MOST_STAGES)
    """The stages by name, in the order in which they run. Each is an inline recipe, a recipe file or the name of a
    bundled recipe. Inside a stage, `stage:NAME` refers to what an earlier stage produced."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        folded = [name.lower() for name in self.stages]
        for name in self.stages:
            if not _NAME.fullmatch(name):
                raise SettingError(
                    f"stages.{name}",
                    "is used as a folder name. Use a letter, then up to 63 letters, digits, - and _.",
                )
            if name.lower() == SUPERSEDED or folded.count(name.lower()) > 1:
                raise SettingError(
                    f"stages.{name}", "would clash with another folder of the run. Rename the stage."
                )
        return self


class Range(Section):
    low: int | float
    """The lowest value to try. For a key that takes integers, only integers are tried."""
    high: int | float
    """The highest value to try."""
    log: bool = False
    """Search on a logarithmic scale, which suits a learning rate."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.low >= self.high:
            raise SettingError("high", "must be above `low`.")
        if self.log and self.low <= 0:
            raise SettingError("low", "must be above 0, because `log` is set.")
        return self


class SweepRecipe(ThresholdSettings, Recipe):
    recipe: dict[str, Any]
    """The base recipe of every trial: an inline recipe, a recipe file or the name of a bundled recipe."""
    space: dict[str, list[Any] | Range] = Field(min_length=1)
    """The settings to search. Each is a dotted key of the base recipe with a list of values, or with a range such
    as `loss.beta: {low: 0.05, high: 1}`."""
    maximize: str | None = None
    """The metric to maximize, as a dotted key of a trial's `metrics.json`, such as `eval.accuracy`."""
    minimize: str | None = None
    """The metric to minimize, such as `eval.loss`. Set exactly one of `maximize` and `minimize`."""
    at_most: dict[str, float] = Field(default_factory=dict)
    """Upper limits on metrics, such as `{eval.kl: 0.05}`. A trial that exceeds one cannot win."""
    at_least: dict[str, float] = Field(default_factory=dict)
    """Lower limits on metrics. A trial that falls below one cannot win."""
    method: Literal["grid", "expected_improvement", "bilevel"] | None = None
    """How trials are chosen: every combination of the lists, Bayesian optimization, or for the weights of a
    mixture, two-point descent. Default: `grid` if `space` has only lists, and otherwise `expected_improvement`."""
    trials: Annotated[int | None, MAY_CHANGE] = Field(default=None, gt=0, le=MOST_TRIALS)
    """The number of trials, unless the method is `grid`. Raise it to extend a finished sweep. Default: 20."""
    test: Annotated[str | None, Place.DISK, MAY_CHANGE] = None
    """A file of rows that no trial has seen, on which the winner is evaluated again. Only for training sweeps."""

    @property
    def goal(self) -> str:
        return self.maximize or self.minimize or ""

    @property
    def trains(self) -> bool:
        return self.recipe.get("task") in tuple(OBJECTIVES)  # Not validated yet, so it may be unhashable.

    @property
    def metrics(self) -> list[str]:
        return list(dict.fromkeys([self.goal, *self.at_most, *self.at_least]))

    @property
    def is_grid(self) -> bool:
        has_lists = all(isinstance(values, list) for values in self.space.values())
        return self.method == "grid" if self.method else has_lists

    @property
    def size(self) -> int:
        lengths = (len(values) for values in self.space.values() if isinstance(values, list))
        return math.prod(lengths) if self.is_grid else self.trials or _TRIALS

    @property
    def share_ranges(self) -> dict[str, tuple[float, float]]:
        """For `bilevel`. They are sorted, so that the order in which the recipe lists them makes no difference."""
        return {key: (ends.low, ends.high) for key, ends in sorted(self.space.items()) if isinstance(ends, Range)}

    @model_validator(mode="before")
    @classmethod
    def _check_entries(cls, given: Any) -> Any:
        """Without this check, pydantic would report an invalid range as not being a list."""
        space = given.get("space") if isinstance(given, dict) else None
        for key, values in space.items() if isinstance(space, dict) else ():
            if isinstance(values, dict) and values.keys() & Range.model_fields.keys():
                try:
                    Range.model_validate(values)
                except ValidationError as error:
                    raise SettingError(f"space.{key}", f"is not a valid range: {complaint(error)}") from None
            elif not isinstance(values, list) or not values:
                fix = "Give a dotted key a list, as in `loss.beta: [0.1, 0.5]`, or a `low` and a `high`."
                raise SettingError(f"space.{key}", f"is {values!r}. {fix}")
            elif len(set(map(repr, values))) < len(values):
                raise SettingError(f"space.{key}", "has a value twice. Remove one.")
        return given

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.maximize is None) == (self.minimize is None):
            raise SettingError(
                "maximize", "or `minimize` must name the metric to optimize. Set exactly one of them."
            )
        if without_secrets(self.space) != self.space:
            raise SettingError("space", 'has a secret. Put it in an environment variable, and write "${NAME}".')
        if self.recipe.get("thresholds") or any(key.split(".")[0] == "thresholds" for key in self.space):
            raise SettingError(
                "recipe.thresholds" if self.recipe.get("thresholds") else "space",
                "would give the trials thresholds, which have no effect. Remove them, and set the sweep's own "
                "`thresholds`, which test the winner.",
            )
        for key, values in self.space.items():
            if key in ("task", "output"):
                raise SettingError(
                    f"space.{key}", "cannot be searched, because the sweep sets it for every trial. Remove it."
                )
            if self.is_grid and isinstance(values, Range):
                raise SettingError(f"space.{key}", "is a range, but a grid takes lists. List its values.")
            if outer := [other for other in self.space if key.startswith(f"{other}.")]:
                raise SettingError(f"space.{key}", f"is part of `{outer[0]}`, which is searched too. Keep one.")
        if self.method == "bilevel":
            self._check_mixture()
        if self.is_grid:
            self._refuse_unused(
                "trials", because="a grid tries every combination, unless `method` is expected_improvement"
            )
        if self.size > MOST_TRIALS:
            raise SettingError(
                "space",
                f"is a grid of {self.size:,} trials, and the limit is {MOST_TRIALS:,}. "
                "Shorten the lists, or set `method: expected_improvement`.",
            )
        if not self.trains:
            self._refuse_unused("test", because="the trials train no model")
        return self

    def _check_mixture(self) -> None:
        example = "as in `data.train.0.weight: {low: 0.01, high: 1}`"
        for key, values in self.space.items():
            if not (_WEIGHT.fullmatch(key) and isinstance(values, Range) and 0 < values.low < values.high <= 1):
                raise SettingError(
                    f"space.{key}",
                    "does not suit `bilevel`, which takes the range of each source's share, above 0 and at most "
                    f"1, {example}.",
                )
        if len(self.space) < 2:
            raise SettingError("space", f"has one weight, but `bilevel` needs one for each source, {example}.")
        least, most = map(math.fsum, zip(*self.share_ranges.values(), strict=True))
        if not round(least, 9) < 1 < round(most, 9):
            raise SettingError(
                "space",
                f"leaves `bilevel` nothing to search. The shares add up to 1, but the ranges' `low` ends add up "
                f"to {least:g} and their `high` ends to {most:g}. Widen the ranges.",
            )
        if self.size < 3:
            raise SettingError(
                "trials", "is too few for `bilevel`, which needs two for each step and then one more."
            )

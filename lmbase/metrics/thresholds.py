"""Thresholds: conditions on metrics, whose failure gives a command a failing exit code.

    METRIC [on TASK] >= NUMBER               or <=, on the value
    METRIC [on TASK] difference >= NUMBER    or <=, on the value minus the baseline's
    METRIC [on TASK] not worse               the difference's 95% interval is not wholly on the worse side of zero
    METRIC [on TASK] better                  it is wholly on the better side

Each task, and `compare`, lists what it has `Measured`. Everything else is done here.
"""

import math
import re
from collections.abc import Collection, Iterable, Sequence
from typing import Annotated, Any, NamedTuple, Self

from pydantic import Field, model_validator

from lmbase.errors import InputError, quoted, suggest
from lmbase.metrics.intervals import Estimate, standing
from lmbase.metrics.table import METRICS
from lmbase.section import MAY_CHANGE, Section, SettingError

_GRAMMAR = re.compile(
    r"(?P<name>[\w.]+)(?: on (?P<task>.+?))?"
    r"(?: (?P<word>not worse|better)|(?P<difference> difference)? ?(?P<sign>[<>]=) ?"
    r"(?P<number>[+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?)(?P<percent> ?%)?)"
)
_FORMS = "`score >= 0.8`, `loss <= 2`, `score difference >= -0.02`, `score not worse` or `score on TASK better`"
_ROUNDING = 1e-9  # A mean of scores that is 0.8 on paper may be a little less as a float.


class Threshold(NamedTuple):
    text: str
    name: str
    task: str | None  # Without one, it holds for every task that has the metric.
    condition: str  # `>=`, `<=`, `not worse` or `better`
    limit: float
    is_on_difference: bool

    def covers(self, name: str, task: str | None) -> bool:
        return name == self.name and self.task in (None, task)


class Measurable(NamedTuple):
    """A metric that a job expects to measure."""

    name: str
    task: str | None
    has_baseline: bool


class Measured(NamedTuple):
    name: str
    task: str | None
    subject: str  # what was measured, such as a run's name or "the model"
    value: float
    baseline: str | None  # what `difference` is from, or None if this is the baseline of the others
    difference: Estimate | None


class ThresholdSettings(Section):
    thresholds: Annotated[list[str], MAY_CHANGE] = Field(default_factory=list)
    """Conditions on the results, such as `score >= 0.8` or `score not worse`. If one fails, `trimtab run` exits
    with code 3. Changing them recomputes nothing."""

    @model_validator(mode="after")
    def _check_thresholds(self) -> Self:
        for index, text in enumerate(self.thresholds):
            try:
                parse(text)
            except InputError as error:
                raise SettingError(f"thresholds.{index}", f"cannot be used. {error}") from None
        return self


def parse(text: str) -> Threshold:
    if not (found := _GRAMMAR.fullmatch(text := " ".join(text.split()))):
        raise InputError(f"{quoted(text, 80)} is not a threshold. Write it like {_FORMS}.")
    if not (metric := METRICS.get(name := found["name"])):
        hint = suggest(name.rpartition(".")[2], METRICS) or f" The metrics are: {', '.join(METRICS)}."
        raise InputError(f"There is no metric `{name}`.{hint}")
    if word := found["word"]:
        if not metric.better:
            raise InputError(
                f"Neither a higher nor a lower `{name}` counts as better. Give a limit, such as `{name} <= 0.1`."
            )
        return Threshold(text, name, found["task"], word, 0.0, True)
    limit = float(found["number"]) / (100 if found["percent"] else 1)
    if not math.isfinite(limit):
        raise InputError(f"{quoted(found['number'], 40)} is too large for a limit.")
    if metric.is_share and abs(limit) > 1:
        raise InputError(f"`{name}` runs from 0 to 1. Write {found['number']} points as `{found['number']}%`.")
    return Threshold(text, name, found["task"], found["sign"], limit, bool(found["difference"]))


def check(texts: Sequence[str], measurable: Collection[Measurable]) -> None:
    """Refuses a threshold that could never be tested."""
    for threshold in map(parse, texts):
        start, name = f"The threshold `{threshold.text}`", threshold.name
        if not (own := [metric for metric in measurable if metric.name == name]):
            names = ", ".join(dict.fromkeys(metric.name for metric in measurable))
            fix = f"Use one of: {names}." if names else "Remove it."
            raise InputError(f"{start} needs `{name}`, which is not measured here. {fix}")
        if not (covered := [metric for metric in own if threshold.covers(name, metric.task)]):
            tasks = ", ".join(dict.fromkeys(metric.task for metric in own if metric.task))
            fix = f"The tasks are: {tasks}." if tasks else f"Remove `on {threshold.task}`."
            raise InputError(f"{start} names no task that has a `{name}`. {fix}")
        if threshold.is_on_difference and not all(metric.has_baseline for metric in covered):
            raise InputError(
                f"{start} needs a baseline, and no baseline's `{name}` is measured here. Add something to "
                f"compare with, or give a limit on the value, such as `{name} >= 0.5`."
            )


def outcomes(texts: Sequence[str], measured: Iterable[Measured]) -> list[dict[str, Any]]:
    """One entry for each threshold and each measurement that it covers. A threshold that covers none fails."""
    every, entries = list(measured), []
    for threshold in map(parse, texts):
        covered = [one for one in every if threshold.covers(one.name, one.task)]
        covered = [one for one in covered if one.baseline or not threshold.is_on_difference]
        entries += [_outcome(threshold, one) for one in covered] or [
            _entry(threshold, None, f"`{threshold.name}` was not measured.")
        ]
    return entries


def _outcome(threshold: Threshold, one: Measured) -> dict[str, Any]:
    subject = f"the {one.name} of {one.subject}" + (f" on {one.task}" if one.task else "")
    found = Estimate(one.value, None)
    if threshold.is_on_difference:
        if one.difference is None:
            return _entry(threshold, one, f"{subject} could not be compared with {one.baseline}.")
        found = one.difference
    if not all(map(math.isfinite, (found.value, *(found.interval or ())))):
        return _entry(threshold, one, f"{subject} is not a finite number.")
    said = f"{subject} is {found.value:.4g}"
    if threshold.is_on_difference:
        said = f"{subject} differs from {one.baseline} by {found.value:+.4g}"
    if threshold.condition in (">=", "<="):
        gap = found.value - threshold.limit
        missed_by = gap if threshold.condition == "<=" else -gap
        passed = missed_by <= _ROUNDING
        ending = f", which is {missed_by:.4g} too {'low' if gap < 0 else 'high'}"
    elif found.interval is None or (METRICS[one.name].is_share and found.interval == [-1, 1]):
        return _entry(threshold, one, f"{said}, but there are too few rows for an interval.", found)
    else:
        said += " (95% interval {:+.4g} to {:+.4g})".format(*found.interval)
        word = standing(one.name, found.interval)
        worst, best = sorted(METRICS[one.name].better * end for end in found.interval)
        if threshold.condition == "better":
            passed, missed_by = word == "better", abs(worst)
            ending = f", so it may be worse by {missed_by:.4g}"
        else:
            passed, missed_by = word != "worse", abs(best)
            ending = f", so it is worse by at least {missed_by:.4g}"
    if passed:
        return _entry(threshold, one, f"{said}.", found) | {"passed": True}
    return _entry(threshold, one, f"{said}{ending}.", found) | {"missed_by": missed_by}


def _entry(threshold: Threshold, one: Measured | None, why: str, found: Estimate | None = None) -> dict[str, Any]:
    return {
        "threshold": threshold.text,
        "passed": False,
        "subject": one and one.subject,
        "task": one.task if one else threshold.task,
        "value": found and found.value,
        "interval": found and found.interval,
        "missed_by": None,
        "message": why[0].upper() + why[1:],
    }

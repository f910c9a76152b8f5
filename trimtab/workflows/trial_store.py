"""Stores a sweep's trials in an Optuna study, in SQLite. Hold the lock of the sweep's folder while using it.

A worker holds a file lock on its trial, which the system releases however the worker ends. So a trial that is
running and not locked has lost its worker, and the next one resumes it.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import optuna
from filelock import BaseFileLock, FileLock, Timeout
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, Trial, TrialState
from sqlalchemy import URL
from sqlalchemy.exc import DatabaseError
from sqlalchemy.pool import NullPool

from lmbase.errors import InputError, first_line
from lmbase.runs import STUDY
from trimtab.workflows import bilevel, space
from trimtab.workflows.config import Range, SweepRecipe
from trimtab.workflows.space import Point

FORMAT_VERSION = 1
TRIALS = "trials"
_NAME, _RESULT, _PROBE = "trimtab", "result", "is_probe"


class Claim(NamedTuple):
    number: int
    point: Point
    lock: BaseFileLock


class TrialStore:
    def __init__(self, sweep: SweepRecipe) -> None:
        self._sweep, self._folder = sweep, Path(sweep.output)
        self._distributions = {key: self._distribution(key, values) for key, values in sweep.space.items()}

    def _distribution(self, key: str, values: list[Any] | Range) -> BaseDistribution:
        """A listed value may be a whole section, so Optuna is given its index in the list."""
        if isinstance(values, list):
            return CategoricalDistribution(range(len(values)))
        if space.is_integer(self._sweep, key):
            return IntDistribution(int(values.low), int(values.high), log=values.log)
        return FloatDistribution(values.low, values.high, log=values.log)

    @cached_property
    def _storage(self) -> optuna.storages.RDBStorage:
        url = URL.create("sqlite", database=str(self._folder / STUDY)).render_as_string()
        return optuna.storages.RDBStorage(url, {"poolclass": NullPool})

    @contextmanager
    def _opened(self) -> Iterator[optuna.Study]:
        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        try:
            direction = StudyDirection.MAXIMIZE if self._sweep.maximize else StudyDirection.MINIMIZE
            study = optuna.create_study(
                storage=self._storage, study_name=_NAME, direction=direction, load_if_exists=True
            )
            if "format_version" not in study.user_attrs:
                study.set_user_attr("format_version", FORMAT_VERSION)
            if study.user_attrs["format_version"] > FORMAT_VERSION:
                raise InputError(f"{self._folder / STUDY} was written by a newer Trimtab. Upgrade to open it.")
            yield study
        except DatabaseError as error:
            raise InputError(
                f"{self._folder / STUDY} cannot be used ({first_line(error)}). If it is damaged, delete it and "
                "run the sweep again. Trials that have finished are reused if their values come up again."
            ) from error
        finally:
            optuna.logging.set_verbosity(verbosity)

    def results(self) -> list[dict[str, Any]]:
        with self._opened() as study:
            return _results(study)

    def is_busy(self) -> bool:
        with self._opened() as study:
            return any(trial.state == TrialState.RUNNING for trial in study.trials)

    def claim(self) -> Claim | None:
        """A trial that has lost its worker, or else a new one. None if there is none to start at present."""
        (self._folder / TRIALS).mkdir(exist_ok=True)
        with self._opened() as study:
            made = [trial for trial in study.trials if trial.state != TrialState.WAITING]
            for trial in (trial for trial in made if trial.state == TrialState.RUNNING):
                if lock := self._lock(trial.number):
                    return Claim(trial.number, self._point(self._seeded(study, trial.number)), lock)
            if len(made) >= self._sweep.size:
                return None
            if self._sweep.is_grid and len(made) == len(study.trials):
                point = next(islice(space.corners(self._sweep), len(made), None))
                study.enqueue_trial({key: self._index(key, value) for key, value in point.items()})
            if (
                self._sweep.method == "bilevel"
                and len(made) == len(study.trials)
                and not self._enqueue_mixture(study)
            ):
                return None
            number = study.ask().number
            lock = self._lock(number)
            assert lock
            return Claim(number, self._point(self._seeded(study, number)), lock)

    def _enqueue_mixture(self, study: optuna.Study) -> bool:
        """Only the two probes of one step can run at once. A single trial that is left trains on the result.

        With an even number of trials, the first trains on the starting weights.
        """
        sweep, probes = self._sweep, [trial for trial in study.trials if trial.user_attrs.get(_PROBE)]
        if any(trial.state == TrialState.RUNNING for trial in probes[: len(probes) // 2 * 2]):
            return False
        found = (trial.user_attrs.get(_RESULT, {}).get("figures") for trial in probes)
        losses = [own[sweep.goal] * (-1 if sweep.maximize else 1) if own else None for own in found]
        left = sweep.size - len(study.trials)
        trains_start = not study.trials and left % 2 == 0
        trains_result = left == 1 and len(probes) % 2 == 0
        is_probe = not (trains_start or trains_result)
        ranges = sweep.share_ranges
        weights = bilevel.next_weights(list(ranges.values()), sweep.seed, losses, is_probe=is_probe)
        study.enqueue_trial(dict(zip(ranges, weights, strict=True)), user_attrs={_PROBE: is_probe})
        return True

    def _index(self, key: str, value: Any) -> int:
        return list(map(repr, self._sweep.space[key])).index(repr(value))

    def _seeded(self, study: optuna.Study, number: int) -> Trial:
        """Each trial has its own seed, so it is the same after a resume, and workers never sample alike."""
        seed = (self._sweep.seed * 1_000_003 + number) % 2**32
        study.sampler = (
            optuna.samplers.RandomSampler(seed)
            if self._sweep.is_grid or self._sweep.method == "bilevel"
            else optuna.samplers.GPSampler(seed=seed, n_startup_trials=len(self._distributions) + 2)
        )
        storage = self._storage
        key = storage.get_trial_id_from_study_id_trial_number(storage.get_study_id_from_name(_NAME), number)
        return Trial(study, key)

    def _point(self, trial: Trial) -> Point:
        """Optuna samples a value the first time that it is requested, and remembers it."""
        point: Point = {}
        for key, kind in self._distributions.items():
            if isinstance(kind, CategoricalDistribution):
                point[key] = self._sweep.space[key][trial.suggest_categorical(key, kind.choices)]  # type: ignore[index]
            elif isinstance(kind, IntDistribution):
                point[key] = trial.suggest_int(key, kind.low, kind.high, log=kind.log)
            elif isinstance(kind, FloatDistribution):
                sampled = trial.suggest_float(key, kind.low, kind.high, log=kind.log)
                point[key] = min(max(float(f"{sampled:.3g}"), kind.low), kind.high) if _is_wide(kind) else sampled
        return point

    def _lock(self, number: int) -> BaseFileLock | None:
        lock = FileLock(self._folder / TRIALS / f".{number}.lock", blocking=False)
        try:
            lock.acquire()
        except Timeout:
            return None
        return lock

    def tell(self, number: int, result: Mapping[str, Any]) -> None:
        """The sampler would ignore a failed trial and retry its region, so it is given the worst metrics seen."""
        with self._opened() as study:
            trial, sweep = self._seeded(study, number), self._sweep
            trial.set_user_attr(_RESULT, result)
            seen = [known["figures"] for known in _results(study) if "figures" in known]
            if "figures" not in result and not seen:
                study.tell(trial, state=TrialState.FAIL)
                return
            pool = [result["figures"]] if "figures" in result else seen
            for name in excesses(sweep, pool[0]).keys() - trial.constraints.keys():
                worst = max(excesses(sweep, metrics)[name] for metrics in pool)
                trial.set_constraint(name, worst if "figures" in result else max(worst, 1.0))
            study.tell(trial, (min if sweep.maximize else max)(metrics[sweep.goal] for metrics in pool))


def _is_wide(kind: FloatDistribution) -> bool:
    """Whether the range is wide enough to round its values to three digits, which read better in a recipe."""
    return kind.high - kind.low >= 0.5 * max(abs(kind.low), abs(kind.high))


def _results(study: optuna.Study) -> list[dict[str, Any]]:
    done: list[FrozenTrial] = study.get_trials(states=(TrialState.COMPLETE, TrialState.FAIL))
    return [trial.user_attrs[_RESULT] for trial in done]


def excesses(sweep: SweepRecipe, metrics: Mapping[str, float]) -> dict[str, float]:
    """For each limit, a number that is positive if it is broken: a log-ratio if possible, as KL spans decades."""

    def over(value: float, limit: float) -> float:
        return math.log(max(value / limit, 1e-3)) if limit > 0 else value - limit

    most = {f"{name} at most {limit:g}": over(metrics[name], limit) for name, limit in sweep.at_most.items()}
    return most | {
        f"{name} at least {limit:g}": -over(metrics[name], limit) for name, limit in sweep.at_least.items()
    }

"""Metrics with 95% confidence intervals, and paired differences, from per-example results.

A result is one line of `rows.jsonl`. Its `model` entry, and any `reference` entry, holds that row's terms: a
numerator and a denominator for each metric. A metric is the sum of its numerators over that of its denominators.
An AUC's terms are instead two lists: the values of the row's good answers, and those of its bad ones.
Variances come from a jackknife that leaves out whole prompts (`topic`), as rows with one prompt are correlated.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lmbase.metrics.table import METRICS, UNBOUNDED

Floats = NDArray[np.float64]
Terms = Mapping[str, Any]
ExampleResult = Mapping[str, Any]
Statistic = Callable[[Floats], float]  # a metric, given a weight for each row
_MOST_GROUPS, _Z = 500, 1.959964
# Each side must have the longer answer this often, or the effects of length and of the model are confounded.
_LONGER_ROWS = 5
_ROUNDING = 5e-6
# An AUC needs good answers to this many prompts, and bad ones too. With fewer, its variance cannot be estimated.
_AUC_PROMPTS = 2


class Estimate(NamedTuple):
    value: float
    interval: list[float] | None  # None if there is only one prompt.


class _SampleSize(NamedTuple):
    """How many independent rows a proportion is worth."""

    at_most: float  # if rows that share a prompt are independent
    at_least: float  # if they are copies
    freedom: int


def won(gap: float) -> list[float]:
    """One row's terms in an accuracy. A tie counts as half, and so does a gap that is only rounding error."""
    return [0.5 if abs(gap) < _ROUNDING else float(gap > 0), 1]


def has(terms: Terms, name: str) -> bool:
    return ("win_rate" if name == "controlled_win_rate" else name) in terms


def summary(results: Sequence[ExampleResult], role: str) -> dict[str, Any]:
    """Each metric that `model` or `reference` has, with `NAME_interval` and `NAME_rows`."""
    metrics: dict[str, Any] = {}
    for name in METRICS:
        rows = [result for result in results if has(result.get(role, {}), name)]
        metrics |= _entry(name, estimate(name, [row[role] for row in rows], [row["topic"] for row in rows]), rows)
    return metrics


def differences(results: Sequence[ExampleResult]) -> dict[str, Any]:
    """The model minus its reference, in the form of `summary`."""
    metrics: dict[str, Any] = {}
    for name in METRICS:
        rows = [row for row in results if has(row["model"], name) and has(row.get("reference", {}), name)]
        if name == "loss" and any(row["model"][name][1] != row["reference"][name][1] for row in rows):
            continue  # Losses per token cannot be compared across tokenizers.
        old, new, prompt_keys = ([row[key] for row in rows] for key in ("reference", "model", "topic"))
        metrics |= _entry(name, difference(name, old, new, prompt_keys), rows)
    return metrics


def _entry(name: str, found: Estimate | None, rows: Sequence[ExampleResult]) -> dict[str, Any]:
    return {name: found.value, f"{name}_interval": found.interval, f"{name}_rows": len(rows)} if found else {}


def estimate(name: str, sides: Sequence[Terms], prompt_keys: Sequence[str]) -> Estimate | None:
    if not (statistic := _statistic(name, sides, prompt_keys)):
        return None
    value, variance, groups = _jackknife(statistic, prompt_keys)
    if groups < 2:
        return Estimate(value, None)
    if not _is_share(name, sides):
        return Estimate(value, student(value, variance, groups - 1, METRICS[name].span))
    # Wilson's interval, on as many independent rows as would give this variance.
    size = _sample_size(name, sides, prompt_keys)
    rows = min(value * (1 - value) / variance + 1, size.at_most) if variance > 1e-12 else size.at_least
    return Estimate(value, wilson(value, rows))


def difference(
    name: str, first: Sequence[Terms], second: Sequence[Terms], prompt_keys: Sequence[str]
) -> Estimate | None:
    """The second minus the first, on the same rows."""
    old, new = _statistic(name, first, prompt_keys), _statistic(name, second, prompt_keys)
    if not (old and new):
        return None
    value, variance, groups = _jackknife(lambda weights: new(weights) - old(weights), prompt_keys)
    if groups < 2:
        return Estimate(value, None)
    if not _is_share(name, [*first, *second]):
        return Estimate(value, student(value, variance, groups - 1))
    # Bonett and Price add one discordant pair each way. Without that, a few pairs that agree would look certain.
    size = _sample_size(name, first, prompt_keys)
    variance += 2 / (size.at_least + 2) ** 2
    return Estimate(value, student(value, variance, min(groups - 1, size.freedom), (-1.0, 1.0)))


def _is_share(name: str, sides: Sequence[Terms]) -> bool:
    """A reward is one if it counts the answers that pass a check."""
    if "reward" not in METRICS[name].depends_on:
        return METRICS[name].is_share
    return all(total % 1 == 0 and 0 <= total <= count for total, count in (side[name] for side in sides))


def _sample_size(name: str, sides: Sequence[Terms], prompt_keys: Sequence[str]) -> _SampleSize:
    """The rarer label limits an AUC: 3 bad answers among 1,000 are worth 9 rows."""
    if not METRICS[name].is_auc:
        return _SampleSize(len(sides), prompts := len(set(prompt_keys)), prompts - 1)

    def worth(good: int, bad: int) -> float:
        """As many coin tosses as have the variance of an AUC at chance (Mann and Whitney)."""
        return 3 * good * bad / (good + bad + 1)

    answers = (sum(len(side[name][label]) for side in sides) for label in (0, 1))
    by_label = _prompts_by_label(name, sides, prompt_keys)
    return _SampleSize(worth(*answers), worth(*by_label), min(by_label) - 1)


def _prompts_by_label(name: str, sides: Sequence[Terms], prompt_keys: Sequence[str]) -> list[int]:
    """How many prompts have a good answer, and how many a bad one."""
    rows = list(zip(sides, prompt_keys, strict=True))
    return [len({key for side, key in rows if side[name][label]}) for label in (0, 1)]


def too_few_for_auc(good: int, bad: int) -> str:
    return (
        f"There is no AUC, because it needs good answers to at least {_AUC_PROMPTS} prompts and bad answers to "
        f"as many. The rows have {good:,} good and {bad:,} bad answers."
    )


def standing(name: str, interval: Sequence[float] | None) -> str | None:
    """What the interval of a difference shows. None for a metric of which neither more nor less is better."""
    if not (better := METRICS[name].better):
        return None
    low, high = sorted(better * end for end in interval or (0, 0))
    return "better" if low > 0 else "worse" if high < 0 else "within noise"


def wilson(share: float, rows: float) -> list[float]:
    middle, reach = share + _Z**2 / (2 * rows), _Z * math.sqrt(share * (1 - share) / rows + (_Z / rows) ** 2 / 4)
    return [min(max(end / (1 + _Z**2 / rows), 0.0), 1.0) for end in (middle - reach, middle + reach)]


def student(value: float, variance: float, freedom: int, span: tuple[float, float] = UNBOUNDED) -> list[float]:
    from scipy.special import stdtrit

    reach = float(stdtrit(freedom, 0.975)) * math.sqrt(variance)
    return [min(max(end, span[0]), span[1]) for end in (value - reach, value + reach)]


def _jackknife(statistic: Statistic, prompt_keys: Sequence[str]) -> tuple[float, float, int]:
    group = np.unique(prompt_keys, return_inverse=True)[1] % _MOST_GROUPS
    value, groups = statistic(np.ones(len(group))), int(group.max()) + 1
    if groups < 2:
        return value, math.inf, groups
    left_out = [statistic(1.0 * (group != left)) for left in range(groups)]
    return value, (groups - 1) * float(np.var(left_out)), groups


def _statistic(name: str, sides: Sequence[Terms], prompt_keys: Sequence[str]) -> Statistic | None:
    if not sides:
        return None
    if METRICS[name].is_auc:
        has_enough = min(_prompts_by_label(name, sides, prompt_keys)) >= _AUC_PROMPTS
        return _auc([side[name] for side in sides]) if has_enough else None
    if name == "controlled_win_rate":
        return _at_equal_length(*np.array([(side["win_rate"][0], side["length_gap"]) for side in sides], float).T)
    if name == "score" and "labels" in sides[0]:
        # [user prompts, true or predicted, rows]
        columns = np.array([side["labels"] for side in sides], object).transpose(1, 2, 0)
        scores = [macro_f1(truths, said) for truths, said in columns]
        return lambda weights: float(np.mean([score(weights[None])[0] for score in scores]))
    numerators, denominators = np.array([side[name] for side in sides], float).T
    return lambda weights: float(weights @ numerators / (weights @ denominators))


def _auc(rows: Sequence[Sequence[Sequence[float]]]) -> Statistic:
    """The chance that a good answer has a higher value than a bad one. Ties count as they do in `won`."""
    good, bad = (
        np.array(sorted((value, at) for at, row in enumerate(rows) for value in row[label])).T for label in (0, 1)
    )
    good_rows, bad_rows = good[1].astype(int), bad[1].astype(int)
    beaten, not_above = (bad[0].searchsorted(good[0] + shift) for shift in (-_ROUNDING, _ROUNDING))

    def under(weights: Floats) -> float:
        below, own = np.append(0, weights[bad_rows].cumsum()), weights[good_rows]
        pairs = own.sum() * below[-1]  # 0 if one of the jackknife's groups holds every answer with a label
        return float(own @ (below[beaten] + below[not_above]) / (2 * pairs)) if pairs else 0.5

    return under


def macro_f1(truths: Sequence[str], said: Sequence[str | None]) -> Callable[[Floats], Floats]:
    """Macro-F1 over the true labels, as a function of [resamples, rows] weights. None counts as a miss."""
    labels = sorted(set(truths))
    true, given = (np.array([[own == label for label in labels] for own in column]) for column in (truths, said))

    def under(weights: Floats) -> Floats:
        hits, support = weights @ (true & given), weights @ true
        scores = np.divide(2 * hits, support + weights @ given, out=np.zeros_like(hits), where=support > 0)
        return np.asarray(scores.sum(1) / (support > 0).sum(1))

    return under


def _at_equal_length(wins: Floats, gaps: Floats) -> Statistic | None:
    """A logistic regression of wins on tanh(gap / its spread), read at a gap of 0 (after arXiv 2404.04475)."""
    if not gaps.any():
        return lambda weights: float(weights @ wins / weights.sum())
    if min((gaps > 0).sum(), (gaps < 0).sum()) < _LONGER_ROWS:
        return None
    from sklearn.linear_model import LogisticRegression

    # A row is a win and a loss, weighted by its verdict. The slight penalty keeps a perfect split finite.
    lengths, won = np.tile(np.tanh(gaps / gaps.std()), 2)[:, None], np.repeat([1, 0], len(wins))

    def under(weights: Floats) -> float:
        shares = np.concatenate([weights * wins, weights * (1 - wins)]) + 1e-9
        return float(LogisticRegression(C=10, tol=1e-7).fit(lengths, won, shares).predict_proba([[0.0]])[0, 1])

    return under

"""The gains, intervals and verdicts in a table of test scores."""

import random
from statistics import fmean, variance

import pytest
from scipy import stats

from lmbase.chat.requests import Reply
from lmbase.tasks.metrics import Case, Grade
from prompts import scores
from trimtab import Task


def task(name="t"):
    return Task(name, test=[{"input": "a", "target": "x"}], metric="exact")


def graded(values, texts=""):
    cases = (Case(1, {"input": f"{texts} {row}"}, ("x",), {}) for row in range(len(values)))
    return [Grade(case, Reply("x"), "x", float(value)) for case, value in zip(cases, values, strict=True)]


def table(*tasks):
    """Each task is the texts of its rows, their scores before, and their scores after."""
    return scores.table(
        {
            task("abcd"[index]): {"before": [graded(old, texts)], "after": [graded(new, texts)]}
            for index, (texts, old, new) in enumerate(tasks)
        }
    )


def test_a_gain_has_the_paired_t_interval_with_bonett_and_prices_correction():
    old, new = [0, 0, 1, 1, 0] * 4, [1, 1, 1, 0, 0] * 4
    gaps = [b - a for a, b in zip(old, new, strict=True)]
    margin = stats.t.ppf(0.975, 19) * (variance(gaps) / 20 + 2 / 22**2) ** 0.5
    found = scores.gain(task(), [graded(old)], [graded(new)])
    assert [found["gain"], *found["interval"]] == pytest.approx([0.2, 0.2 - margin, 0.2 + margin])


def test_rows_that_count_as_one_prompt_prove_no_gain():
    before, after = (graded([score]) * 2 for score in (0, 1))
    assert scores.gain(task(), [before], [after]) == {
        "gain": 1,
        "interval": [-1, 1],
        "verdict": "within noise",
        "fixed": 2,
        "broken": 0,
    }


def test_tasks_narrow_the_interval_of_their_mean_only_if_their_rows_differ():
    def margin(*texts):
        means = table(*((of, [0] * 90, [0, 1] * 45) for of in texts))["mean"]
        return 0.5 - means["prompts"]["after"]["interval"][0]

    assert margin(*"aaaa") == pytest.approx(margin("a"))
    assert margin(*"abcd") == pytest.approx(margin("a") / 2)


def sample(sampler, rows, lost, won):
    return zip(*sampler.choices([(1, 0), (0, 1), (1, 1)], [lost, won, 1 - lost - won], k=rows), strict=True)


@pytest.mark.parametrize(("rows", "prompts", "lost", "won"), [(8, 1, 0.05, 0.3), (40, 3, 0.1, 0.1)])
def test_the_paired_interval_covers_the_true_gain(rows, prompts, lost, won):
    """A row's user prompts all agree here, so counting them as more rows would make it too narrow."""
    sampler, covered, widths = random.Random(0), 0, 0
    for _ in range(200):
        before, after = ([graded(side)] * prompts for side in sample(sampler, rows, lost, won))
        low, high = scores.gain(task(), before, after)["interval"]
        covered, widths = covered + (low <= won - lost <= high), widths + high - low
    assert covered >= 185
    assert widths / 200 < 1.5 * 2 * 1.96 * ((won + lost - (won - lost) ** 2) / rows) ** 0.5


def test_the_interval_of_the_mean_covers_the_true_mean_gain_of_unlike_tasks():
    tasks = {"a": (12, 0.05, 0.4), "b": (40, 0.2, 0.1), "c": (25, 0.0, 0.7)}
    sampler, truth, covered, widths = random.Random(0), fmean([0.35, -0.1, 0.7]), 0, 0
    for _ in range(200):
        means = table(*((name, *sample(sampler, *own)) for name, own in tasks.items()))["mean"]
        low, high = means["prompts"]["after"]["interval"]
        covered, widths = covered + (low <= truth <= high), widths + high - low
    assert covered >= 185
    error = sum((won + lost - (won - lost) ** 2) / rows for rows, lost, won in tasks.values()) ** 0.5 / 3
    assert widths / 200 < 1.5 * 2 * 1.96 * error


def test_the_verdict_names_noise_losses_and_an_unbeaten_baseline():
    assert "within noise" in scores.verdict("It", table(("a", [0, 0, 0], [1, 1, 0])), "after")
    mixed = scores.verdict("It", table(("a", [0] * 40, [1] * 40), ("b", [1] * 40, [0, 1] * 20)), "after")
    assert "better, by +25.0 points" in mixed
    assert "worse on b" in mixed
    assert "no higher than that of always giving the most common answer" in mixed

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn.metrics import f1_score, roc_auc_score

from lmbase.data.rows import COMPLETIONS, PREFERENCES, Row
from lmbase.metrics import intervals, per_example


def sides(name, values):
    return [{name: [value, 1]} for value in values]


def own_topics(count):
    return list(map(str, range(count)))


@pytest.mark.parametrize("hits", [0, 7, 20])
def test_a_share_of_independent_rows_has_wilsons_interval(hits):
    found = intervals.estimate("accuracy", sides("accuracy", [1] * hits + [0] * (20 - hits)), own_topics(20))
    assert found.value == hits / 20
    assert found.interval == pytest.approx(stats.binomtest(hits, 20).proportion_ci(method="wilson"), abs=1e-6)


def test_a_mean_and_a_paired_difference_have_students_intervals():
    old, new = np.random.default_rng(0).normal(size=(2, 30))
    mean = intervals.estimate("log_ratio_margin", sides("log_ratio_margin", new), own_topics(30))
    gap = intervals.difference(
        "log_ratio_margin", sides("log_ratio_margin", old), sides("log_ratio_margin", new), own_topics(30)
    )
    assert mean.interval == pytest.approx(stats.ttest_1samp(new, 0).confidence_interval())
    assert gap.interval == pytest.approx(stats.ttest_rel(new, old).confidence_interval())


def test_copies_of_a_prompt_add_no_certainty_and_one_prompt_has_no_interval():
    rows = sides("accuracy", [1] * 7 + [0] * 13)
    once, often = (intervals.estimate("accuracy", rows * n, own_topics(20) * n) for n in (1, 10))
    assert often.interval == pytest.approx(once.interval)
    assert intervals.estimate("accuracy", rows, ["same"] * 20) == (0.35, None)


def test_a_few_rows_that_all_agree_prove_no_difference():
    gap = intervals.difference("score", sides("score", [0, 0]), sides("score", [1, 1]), own_topics(2))
    assert (gap.value, intervals.standing("score", gap.interval)) == (1, "within noise")


def test_lower_loss_is_better_and_entropy_has_no_better_end():
    assert [intervals.standing(name, [-2, -1]) for name in ("loss", "score", "entropy")] == [
        "better",
        "worse",
        None,
    ]


def test_the_interval_of_loss_per_token_covers_the_truth_about_95_times_in_100():
    random, covered = np.random.default_rng(0), 0
    for _ in range(300):
        tokens = random.integers(1, 50, 60)
        rows = [{"loss": [n * random.normal(2, 0.5), n]} for n in tokens]
        low, high = intervals.estimate("loss", rows, own_topics(60)).interval
        covered += low < 2 < high
    assert 0.91 < covered / 300 < 0.985


def test_macro_f1_is_scikit_learns():
    truths, said = list("aabbbcc"), ["a", "b", "b", None, "b", "a", "c"]
    rows = [{"score": [0, 1], "labels": [pair]} for pair in zip(truths, said, strict=True)]
    expected = f1_score(truths, list(map(str, said)), labels=list("abc"), average="macro")
    assert intervals.estimate("score", rows, own_topics(7)).value == pytest.approx(expected)


def test_length_control_removes_a_win_that_length_alone_gave():
    random = np.random.default_rng(0)
    gaps = random.normal(60, 60, 400)
    wins = random.random(400) < 1 / (1 + np.exp(-3 * np.tanh(gaps / gaps.std())))
    rows = [{"win_rate": [float(win), 1], "length_gap": gap} for win, gap in zip(wins, gaps, strict=True)]
    prompt_keys = own_topics(40) * 10
    raw, controlled = (intervals.estimate(name, rows, prompt_keys) for name in ("win_rate", "controlled_win_rate"))
    assert raw.interval[0] > 0.7
    assert controlled.interval[0] < 0.5 < controlled.interval[1] < 0.7
    assert (
        intervals.estimate("controlled_win_rate", [row | {"length_gap": 9} for row in rows], prompt_keys) is None
    )


def rated(labels, values):
    return [
        {"reward_auc": [[value], []] if label else [[], [value]]}
        for label, value in zip(labels, values, strict=True)
    ]


def test_an_auc_is_scikit_learns_and_copies_of_a_prompt_add_no_certainty():
    generator = np.random.default_rng(0)
    labels = generator.random(40) < 0.7
    values = (generator.normal(size=40) + labels).round()  # with ties
    once, twice, often = (
        intervals.estimate("reward_auc", rated(labels, values) * n, own_topics(40) * n) for n in (1, 2, 10)
    )
    assert once.value == pytest.approx(roc_auc_score(labels, values))
    assert often.interval == pytest.approx(twice.interval)
    assert often.interval == pytest.approx(once.interval, abs=0.03)


@pytest.mark.parametrize(("good", "bad", "shift"), [(60, 3, 0), (60, 3, 2), (15, 15, 1)])
def test_an_aucs_interval_covers_the_truth_even_if_one_label_is_rare(good, bad, shift):
    generator, labels = np.random.default_rng(0), np.arange(good + bad) < good
    draws = generator.normal(size=(200, good + bad)) + shift * labels
    found = [intervals.estimate("reward_auc", rated(labels, own), own_topics(good + bad)) for own in draws]
    truth = stats.norm.cdf(shift / 2**0.5)
    assert np.mean([low <= truth <= high for _, (low, high) in found]) >= 0.92


def test_diversity_by_hand():
    same, apart = per_example.diversity(["a b c d a"] * 3), per_example.diversity(["One two.", "", "你好你"])
    assert (same["self_bleu"][0], same["distinct_1"][0]) == pytest.approx((1, 4 / 5))
    assert (apart["self_bleu"][0], apart["distinct_1"][0]) == pytest.approx((0, (1 + 2 / 3) / 2))


def test_two_sequences_are_a_pair_only_in_preference_data():
    logps = [torch.tensor([-2.0]), torch.tensor([-1.0, -2.0])]
    reference = [torch.tensor([-4.0]), torch.tensor([-2.0, -1.5])]
    row = Row.of(1, logps)
    assert per_example.likelihood(COMPLETIONS, row, logps, reference) == {"loss": [5, 3]}
    assert per_example.likelihood(PREFERENCES, row, logps, reference) == {
        "loss": [2, 1],
        "log_ratio_margin": [2 - 0.5, 1],
        "accuracy": [1, 1],
        "shorter_accuracy": [1, 1],
        "likelihood_accuracy": [0, 1],
        "shorter_likelihood_accuracy": [0, 1],
    }


def test_a_reward_that_is_pass_or_fail_gets_wilsons_interval_even_if_every_answer_passes():
    keys = list("abcdefghij")
    passed, graded = (intervals.estimate("reward", [{"reward": [value, 1]}] * 10, keys) for value in (1.0, 2.5))
    assert passed.interval == pytest.approx([10 / (10 + 1.959964**2), 1])
    assert graded.interval == pytest.approx([2.5, 2.5])

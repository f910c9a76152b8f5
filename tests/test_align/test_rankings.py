from itertools import combinations

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from align.config import LossConfig
from align.objectives.bpo import BPO
from align.objectives.divergences import DIVERGENCES
from align.objectives.rankings import default_temperature
from lmbase.data.rows import Answer, Row

scores = st.lists(st.integers(1, 5), min_size=2, max_size=6).filter(lambda own: len(set(own)) > 1)


def ranking(scores, *, is_scored=True):
    ordered = sorted(scores, reverse=True)
    return Row(1, tuple(Answer((), None, own if is_scored else None, ordered.index(own)) for own in ordered))


def answers(count, seed):
    generator = torch.Generator().manual_seed(seed)
    return [-torch.rand(1 + at % 3, generator=generator, dtype=torch.float64) for at in range(count)]


@pytest.mark.parametrize(
    ("divergence", "settings"),
    [*((name, {}) for name in DIVERGENCES), ("sba", {"lam": 0.0}), ("sba", {"lam": 1.0})],
)
def test_soft_labels_lead_to_the_optimum_of_kl_regularized_reward(divergence, settings):
    """The policy is a table over six answers, and the rows show an arbitrary few of them each."""
    beta, temperature = 0.8, 1.5
    rewards = torch.tensor([2.0, 1.2, 1.2, 0.3, -0.4, -1.0], dtype=torch.float64)
    reference = torch.tensor([0.05, 0.1, 0.3, 0.15, 0.25, 0.15], dtype=torch.float64).log()
    shown = [[0, 1, 4], [1, 2, 3, 5], [0, 5], [0, 3, 4]]
    rows, order = [ranking(rewards[own].tolist()) for own in shown], np.concatenate(shown)
    unclipped = {"min_ratio": 0.0} if DIVERGENCES[divergence].settings else {}
    objective = BPO(
        LossConfig(
            divergence=divergence, beta=beta, pairs="all", score_temperature=temperature, **settings | unclipped
        )
    )
    logits = reference.clone().requires_grad_()
    optimizer = torch.optim.LBFGS([logits], max_iter=200, tolerance_change=1e-14, line_search_fn="strong_wolfe")

    def loss():
        logits.grad = None
        total = objective.losses(rows, logits.log_softmax(0)[order, None], reference[order, None]).rows.mean()
        total.backward()
        return total

    optimizer.step(loss)
    optimum = (reference + rewards / (beta * temperature)).softmax(0)
    torch.testing.assert_close(logits.softmax(0), optimum, atol=1e-5, rtol=0)


@given(st.lists(scores, min_size=1, max_size=3), st.sampled_from([{}, {"ld_alpha": 0.4}, {"ratio": "simpo"}]))
def test_hard_labels_give_the_mean_over_the_pairs_that_do_not_tie(each_rows_scores, settings):
    rows = [ranking(own, is_scored=False) for own in each_rows_scores]
    policy, reference = (answers(sum(map(len, each_rows_scores)), seed) for seed in (0, 1))
    found = BPO(LossConfig(pairs="all", score_temperature=1.0, **settings)).losses(rows, policy, reference)
    plain, start = BPO(LossConfig(**settings)), 0
    for number, row in enumerate(rows):
        numbered = enumerate(row.answers, start)
        order = [at for (i, a), (j, b) in combinations(numbered, 2) if a.rank != b.rank for at in (i, j)]
        pairs = [Row(1, (Answer(()),) * 2)] * (len(order) // 2)
        twin = plain.losses(pairs, [policy[at] for at in order], [reference[at] for at in order])
        assert found.rows[number].item() == pytest.approx(twin.rows.mean().item())
        for name, values in twin.metrics.items():
            assert found.metrics[name][number].item() == pytest.approx(values.mean().item())
        start += len(row.answers)


def test_two_scored_candidates_are_a_pair_with_a_smoothed_label():
    policy, reference, row = answers(2, 0), answers(2, 1), ranking([1 + np.log(3) / 2, 1])
    soft = BPO(LossConfig(pairs="all", score_temperature=0.5, sft_weight=0.3)).losses([row], policy, reference)
    twin = BPO(LossConfig(label_smoothing=0.25, sft_weight=0.3)).losses([row], policy, reference)
    torch.testing.assert_close(soft, twin)


@given(scores, st.sampled_from([1e-200, 0.01, 100, 1e200]))
def test_the_unit_and_zero_of_the_scores_do_not_matter_by_default(own, unit):
    policy, reference, losses = answers(len(own), 0), answers(len(own), 1), []
    for scaled in (own, [unit * (score + 7) for score in own]):
        settings = LossConfig(pairs="all", score_temperature=default_temperature([scaled]))
        losses.append(BPO(settings).losses([ranking(scaled)], policy, reference).rows.item())
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)

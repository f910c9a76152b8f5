import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import softplus

from align.config import LossConfig
from align.losses import pair_losses
from align.objectives.bpo import BPO
from align.objectives.divergences import DIVERGENCES
from lmbase.data.rows import Answer, Row
from lmbase.errors import InputError
from trimtab import bregman_loss

MARGINS = [-2.0, -1.0, -0.1, 0.0, 0.5, 2.0]
lams = st.floats(-0.95, 2).filter(lambda lam: abs(lam) > 1e-3)
divergences = st.sampled_from(list(DIVERGENCES))


def slopes(loss, margins):
    margin = torch.tensor(margins, dtype=torch.float64, requires_grad=True)
    return torch.autograd.grad(loss(margin).sum(), margin)[0].tolist()


@pytest.mark.parametrize(
    ("divergence", "lam", "expected"),
    [
        ("logistic", -0.5, [-0.731059, -0.5, -0.119203]),
        ("sba", -0.5, [-0.824361, -0.5, -0.183940]),
        ("sba", 0, [-0.929570, -0.5, -0.283834]),
        ("sba", 1, [-1.939234, -0.5, -1.851843]),
    ],
)
def test_slopes_at_known_margins(divergence, lam, expected):
    assert slopes(lambda m: bregman_loss(m, divergence, lam), [-1, 0, 2]) == pytest.approx(expected, abs=1e-6)


@given(divergences, lams)
def test_each_closed_form_is_the_general_formula_of_its_h(divergence, lam):
    h = {
        "logistic": lambda r: (r * r.log() - (1 + r) * (1 + r).log()) / 2,
        "kliep": lambda r: r * r.log() - r,
        "lsif": lambda r: (r - 1) ** 2,
        "ba": lambda r: (r ** (1 + lam) - r) / lam,
        "sba": lambda r: (r ** (1 + lam) - r) / lam / (4 * (1 + lam)),
    }[divergence]
    h_prime = torch.func.vmap(torch.func.grad(h))

    def general(margin):
        ratio = (-margin).exp()
        return h_prime(ratio) * ratio - h(ratio) - h_prime(1 / ratio)

    assert slopes(lambda m: bregman_loss(m, divergence, lam), MARGINS) == pytest.approx(slopes(general, MARGINS))


@given(divergences, lams, st.floats(0.05, 0.95), st.sampled_from([0, 0.7]))
def test_every_divergence_is_least_at_the_log_odds_of_the_preference(divergence, lam, p, mix):
    def expected_loss(m):
        loss = bregman_loss(torch.stack([m, -m]), divergence, lam, logistic_weight=mix)
        return p * loss[0] + (1 - p) * loss[1]

    best = math.log(p / (1 - p))
    below, at, above = slopes(expected_loss, [best - 0.1, best, best + 0.1])
    assert below < 0 < above
    assert at == pytest.approx(0, abs=1e-9)


@given(divergences, lams)
def test_every_divergence_starts_at_log_two(divergence, lam):
    assert bregman_loss(torch.zeros(()), divergence, lam).item() == pytest.approx(math.log(2))


@pytest.mark.parametrize("lam", [-1e-7, 0, 1e-30, 1e-7])
def test_ba_passes_smoothly_through_kliep_in_fp32(lam):
    margin = torch.tensor(MARGINS)
    torch.testing.assert_close(bregman_loss(margin, "ba", lam), (-margin).exp() - margin - 1 + math.log(2))


def test_a_clipped_pair_has_no_gradient_and_logistic_is_never_clipped():
    found = slopes(lambda m: bregman_loss(m, max_ratio=30), [-1e4, -3.5, -3.3, 4.5, 4.7, 1e4])
    assert [slope == 0 for slope in found] == [True, True, False, False, True, True]
    assert slopes(lambda m: bregman_loss(m, min_ratio=0), [6]) == pytest.approx([-math.exp(-3) / 2])
    assert slopes(lambda m: bregman_loss(m, "logistic"), [-1e4, 6]) == pytest.approx([-1, -1 / (1 + math.exp(6))])


def test_mixing_and_smoothing_are_weighted_sums():
    def mixed(m):  # SBA at lam -0.5 is sqrt(R), from 1 at margin 0.
        return 0.3 * ((-m / 2).exp() - 1 + math.log(2)) + 0.7 * softplus(-m)

    margin = torch.tensor(MARGINS)
    found = bregman_loss(margin, logistic_weight=0.7, label_smoothing=0.1)
    torch.testing.assert_close(found, 0.9 * mixed(margin) + 0.1 * mixed(-margin))


def test_half_precision_margins_are_worked_in_fp32():
    loss = bregman_loss(torch.tensor([-12.0], dtype=torch.float16), "kliep")
    assert loss.item() == pytest.approx(math.exp(12) + 11 + math.log(2))


@pytest.mark.parametrize("options", [{"divergence": "hinge"}, {"lam": -1}])
def test_an_unknown_or_concave_divergence_is_refused(options):
    with pytest.raises(InputError, match=next(iter(options))):
        bregman_loss(torch.zeros(1), **options)


def test_simpo_compares_mean_token_logps_and_the_sft_term_adds_the_chosen_ones():
    policy = [torch.tensor([-1.0, -3.0]), torch.tensor([-2.0, -4.0, -3.0])]
    config = LossConfig(divergence="logistic", ratio="simpo", beta=2, simpo_gamma=0.5, sft_weight=0.25)
    assert pair_losses(config, policy, []).rewards.tolist() == [[-4, -6]]
    assert BPO(config).losses([Row(1, (Answer(()), Answer(())))], policy, []).rows.item() == pytest.approx(
        math.log1p(math.exp(-1.5)) + 0.25 * 2
    )


@given(lams, st.floats(0, 4))
def test_sba_has_the_logistic_slope_where_simpo_starts(lam, gamma):
    config = LossConfig(ratio="simpo", beta=1, lam=lam, simpo_gamma=gamma)
    [slope] = slopes(lambda logp: pair_losses(config, [logp, logp.detach()], []).loss, [-1.0])
    assert slope == pytest.approx(-1 / (1 + math.exp(-gamma)))


def test_pairs_beyond_either_bound_count_as_clipped():
    policy = [torch.tensor([logp]) for logp in (-1.0, -9.0, -1.0, -2.0, -9.0, -1.0)]
    pairs = pair_losses(LossConfig(beta=1, max_ratio=30), policy, [torch.zeros(1)] * 6)
    assert pairs.clipped.tolist() == [True, False, True]

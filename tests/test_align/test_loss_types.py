"""TRL's pair losses, their mixes and WPO."""

import itertools
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from datasets import Dataset
from trl import DPOConfig, DPOTrainer

import trimtab
from align.config import LossConfig
from align.losses import contrasts_at_start, least_loss, pair_losses
from align.objectives.bpo import BPO
from align.objectives.loss_types import LOSS_TYPES
from lmbase.data.rows import Answer, Row, Tokens
from lmbase.scoring.scorer import Scorer, Scores
from tests.test_align.test_bpo import build, lora, trained
from tests.test_trimtab.test_run import log_of
from tests.tiny import LESSONS, PAIRS, distance, gradient, make_model, write_jsonl
from trimtab import BPOConfig, BPOTrainer, InputError
from trimtab.recipe.loading import load_recipe

BOTH = ((BPOTrainer, BPOConfig), (DPOTrainer, DPOConfig))
SMOOTHED = ("robust", "udpo", "exo_pair", "aot", "aot_unpaired")
EACH = [{"loss_type": name} | ({"label_smoothing": 0.2} if name in SMOOTHED else {}) for name in LOSS_TYPES]
MPO = {"loss_type": ["sigmoid", "bco_pair", "sft"], "loss_weights": [0.8, 0.2, 1.0]}
OF_MARGIN = ["sigmoid", "sigmoid_norm", "hinge", "ipo", "exo_pair", "robust", "udpo", "discopop", "sft"]
MIXES = [
    MPO | {"ld_alpha": 0.3},
    MPO | {"use_weighting": True},
    {"loss_type": "sigmoid", "loss_weights": [0.5], "use_weighting": True},
    {"loss_type": ["udpo", "robust", "aot"]},
    {"loss_type": "discopop", "discopop_tau": 0.5},
    *(
        {"loss_type": OF_MARGIN, "label_smoothing": 0.1, "f_divergence_type": kind, "beta": 0.3}
        for kind in ("forward_kl", "js_divergence", "alpha_divergence")
    ),
]


def name_of(options):
    return "-".join(map(str, options.values()))[:50]


def policy():
    """Near enough to its reference that no loss is flat."""
    model, other = make_model(), make_model(seed=1)
    for weight, noise in zip(model.parameters(), other.parameters(), strict=True):
        weight.data.lerp_(noise.data, 0.05)
    return model


def loss_and_gradient(classes, options):
    trainer = build(policy(), PAIRS[:6], classes, {"ref_model": make_model()}, **options)
    trainer.model.train()
    loss = trainer.compute_loss(trainer.model, trainer.data_collator(list(trainer.train_dataset)))
    loss.backward()
    return loss.item(), gradient(trainer.model)


@pytest.mark.parametrize("options", EACH + MIXES, ids=name_of)
def test_a_loss_in_micro_batches_has_the_value_and_gradient_of_trls_whole_batch(options):
    ours, theirs = loss_and_gradient(BOTH[0], options | {"token_budget": 60}), loss_and_gradient(BOTH[1], options)
    assert ours[0] == pytest.approx(theirs[0], rel=1e-4)
    assert distance(ours[1], theirs[1]) < 1e-4


@pytest.mark.parametrize(
    "options", [MPO | {"use_weighting": True}, {"loss_type": ["aot", "aot_unpaired", "sft"]}], ids=name_of
)
def test_accumulated_steps_and_evaluations_are_those_of_trls_whole_batches(model_folder, options):
    cut = {"token_budget": 1, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    rows = [PAIRS[0], *PAIRS[:11]]
    ours, theirs = (
        trained(
            str(model_folder),
            rows,
            classes,
            {"peft_config": lora(), "eval_dataset": Dataset.from_list(PAIRS[:4])},
            train_sampling_strategy="sequential",
            **options | own,
        )
        for classes, own in zip(BOTH, (cut, {}), strict=True)
    )
    assert max(map(distance, ours.gradients, theirs.gradients)) < 1e-4
    assert ours.state.log_history[-1]["train_loss"] == pytest.approx(
        theirs.state.log_history[-1]["train_loss"], 1e-4
    )
    assert ours.evaluate()["eval_loss"] == pytest.approx(theirs.evaluate()["eval_loss"], 1e-4)


@pytest.mark.parametrize("path", ["streamed", "chunked", "frozen chunked", "padded", "full logits"])
def test_every_head_gives_the_sum_of_squared_probabilities(path, monkeypatch):
    monkeypatch.setattr("lmbase.scoring.streaming._BLOCK", 64)
    model = make_model("gemma2" if "chunked" in path else "llama")
    model.lm_head.requires_grad_(path != "frozen chunked")
    scorer = Scorer(model, None, "padded" if path in ("padded", "full logits") else "auto")
    scorer.has_chunked_head, scorer.logit_chunk = path != "full logits", 1000
    ids = np.arange(5, 17, dtype=np.int32)
    [stack] = scorer([Tokens(ids, ids > 8)], describe=True, squares=True)
    expected = model(torch.tensor(ids[None]).long()).logits[0, 3:-1].softmax(-1).square().sum(-1).log()
    torch.testing.assert_close(Scores(*stack).log_sum_squares, expected, rtol=0, atol=1e-4)


def test_wpo_weighs_the_pairs_under_a_kl_budget_too():
    plain, budgeted = (trained(max_steps=1, use_weighting=True, **own) for own in ({}, {"kl_budget": 1e3}))
    assert plain.state.log_history[0]["loss"] != pytest.approx(math.log(2), rel=0.1)
    assert distance(budgeted.gradients[0], plain.gradients[0]) < 1e-4


def scored(count, seed):
    generator = torch.Generator().manual_seed(seed)
    return [-3 * torch.rand(1 + at % 3, generator=generator) for at in range(count)]


@pytest.mark.parametrize("options", [own for own in EACH if "aot" not in own["loss_type"]], ids=name_of)
def test_all_pairs_of_a_ranking_cost_what_they_do_as_rows_of_their_own(options):
    ours, theirs, squares = (scored(4, seed) for seed in range(3))
    tokens = [Tokens(np.zeros(len(own) + 1, np.int32), np.arange(len(own) + 1) > 0) for own in ours]
    row = Row(1, tuple(Answer((own,), rank=at) for at, own in enumerate(tokens)))
    objective = BPO(LossConfig(pairs="all", use_weighting=True, **options))
    scores = [Scores(own, own, own, own, of_squares) for own, of_squares in zip(ours, squares, strict=True)]
    step = objective.for_step([row], objective.preview([row], scores, theirs))
    order = [at for pair in itertools.combinations(range(4), 2) for at in pair]
    ours, reference, squares = ([values[at] for at in order] for values in (ours, theirs, squares))
    expected = pair_losses(LossConfig(**options), ours, reference, log_sum_squares=squares).loss.mean()
    assert step.losses_of_scores([row], scores, theirs).rows.item() == pytest.approx(expected.item(), 1e-5)


@pytest.mark.parametrize("options", EACH, ids=name_of)
def test_the_least_loss_is_the_lowest_on_a_grid_of_rewards(options):
    config, rewards = LossConfig(beta=1, **options), [-80, -40, *np.arange(-2, 2.01, 0.25), 40]
    grid = torch.tensor(list(itertools.product(rewards, rewards))).double()[..., None]
    # The policy is certain of both answers, so the reference sets the rewards.
    lowest = min(pair_losses(config, list(0 * pair), list(-pair)).loss.item() for pair in grid)
    least = least_loss(config)
    assert lowest < -10 if least is None else least - 1e-9 <= lowest < least + 0.01


def test_a_script_and_a_recipe_have_the_same_defaults():
    """A run passes only the settings that differ from its recipe's defaults, and some of the others are TRL's."""
    assert BPOConfig(use_cpu=True).loss_config() == LossConfig()


def test_three_losses_do_not_begin_by_contrasting_a_pair():
    # DiscoPOP's slope at a margin of 0 is (1 - log 2) / (4 tau) - 3/4, which is positive at its default tau.
    odd = {own["loss_type"] for own in EACH if not contrasts_at_start(LossConfig(**own))}
    assert odd == {"sft", "apo_down", "discopop"}
    assert contrasts_at_start(LossConfig(loss_type="discopop", discopop_tau=0.11))
    assert contrasts_at_start(LossConfig(loss_type=["apo_down", "sft"]))


@pytest.mark.parametrize("loss", [MPO | {"use_weighting": True}, {"loss_type": "aot_unpaired"}], ids=name_of)
def test_a_runs_evaluations_agree_with_its_held_out_metrics(recipe, loss):
    train = {"train.eval_steps": 3, "train.extra": {"per_device_eval_batch_size": 1}, "samples": {"count": 0}}
    run = trimtab.run(recipe, {"loss": loss} | train)
    assert run.metrics["eval"]["loss"] < run.metrics["before"]["loss"]
    assert log_of(run, "eval")[-1]["eval_loss"] == pytest.approx(run.metrics["eval"]["loss"], rel=1e-5)


def test_attribution_refuses_a_loss_that_moves_one_answer_of_a_pair(attribution):
    pairs = write_jsonl(
        Path("pairs.jsonl"), [own | {"rejected": "Rain."} | {"chosen": own["completion"]} for own in LESSONS]
    )
    with pytest.raises(InputError, match="which a pair's score assumes"):
        trimtab.run(attribution, {"data.train": str(pairs), "loss.loss_type": "sft"})


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        ({"loss_type": "hing"}, "Did you mean .?hinge"),
        ({"loss_type": []}, "not one of"),
        ({"loss_type": "ipo", "divergence": "lsif"}, "divergence` has no effect"),
        ({"loss_type": "ipo", "lam": 1.0}, "lam` has no effect"),
        ({"loss_type": "ipo", "label_smoothing": 0.1}, "label_smoothing` has no effect"),
        ({"loss_type": "ipo", "ratio": "simpo"}, "takes a `divergence`"),
        ({"loss_weights": [1.0]}, "there is no `loss_type`"),
        ({"discopop_tau": 1.0}, "discopop_tau` has no effect"),
        ({"loss_type": ["ipo", "sft"], "loss_weights": [1.0]}, "one for each loss"),
        ({"loss_type": "ipo", "loss_weights": [0.0]}, "nothing would train"),
        ({"loss_type": "exo_pair"}, "takes its log"),
        ({"loss_type": "apo_zero", "f_divergence_type": "js_divergence"}, "cancels only in the margin"),
        ({"loss_type": "aot", "use_weighting": True}, "different pairs"),
        ({"loss_type": "aot", "pairs": "all"}, "equal weight"),
    ],
    ids=str,
)
def test_a_mix_that_cannot_work_is_refused_with_its_reason(recipe, loss, message):
    with pytest.raises(InputError, match=message):
        load_recipe(recipe | {"loss": loss})

import pytest

import trimtab
from lmbase.runs import read_lines
from tests.test_trimtab.test_run import assert_same_end
from trimtab import InputError

STEPS = {"train.max_steps": 5, "train.per_device_train_batch_size": 4, "samples": {"count": 0}}
PERTURBED = {"radius": 1.0, "threshold": 1e6, "patience": 2}


@pytest.mark.parametrize(
    ("overrides", "logged"),
    [
        ({"train.optim": "koala", "train.learning_rate": 0.05}, "loss"),
        ({"train.optim": "stab_sgd", "train.learning_rate": 0.05, "task": "sft"}, "stability_ratio"),
        (
            {"train.optim": "preconditioned_sgd", "train.learning_rate": 0.05, "train.perturbation": PERTURBED},
            "loss",
        ),
        ({"train.stability_groups": 2, "train.clipping": "asinh"}, "useful_batch_size"),
        ({"loss.kl_budget": 1e-3, "lora": None}, "kl_weight"),
    ],
    ids=["koala", "stab_sgd", "perturbed", "ratio", "budget"],
)
def test_each_learns_and_resumes_exactly(recipe, interrupt, overrides, logged):
    unbroken = trimtab.run(recipe, STEPS | overrides | {"output": "unbroken"})
    interrupt(3)
    with pytest.raises(KeyboardInterrupt):
        trimtab.run(recipe, STEPS | overrides)
    run = trimtab.run(recipe, STEPS | overrides)
    assert_same_end(run, unbroken)
    ours, theirs = (
        [entry[logged] for entry in read_lines(r, "log.jsonl") if logged in entry] for r in (run, unbroken)
    )
    assert ours == theirs
    assert len(set(ours)) > 1
    assert run.metrics["eval"]["loss"] < run.metrics["before"]["loss"]


@pytest.mark.parametrize("overrides", [{}, {"lora": None}])
def test_held_out_kl_is_what_an_evaluation_finds(recipe, overrides):
    run = trimtab.run(recipe, {"train.eval_kl": True} | overrides)
    evaluation = trimtab.run({"task": "evaluate", "model": run.path, "samples": {"count": 0}, "output": "e"})
    assert run.metrics["eval"]["kl"] == pytest.approx(evaluation.metrics["eval"]["kl"], rel=1e-3)


def test_a_budget_that_binds_is_met_within_a_quarter(recipe):
    steps = {
        "train.max_steps": 60,
        "data.eval": recipe["data"]["train"],
        "samples": {"count": 0},
        "train.eval_kl": True,
    }
    free, held = (
        trimtab.run(recipe, steps | own).metrics["eval"] for own in ({"output": "free"}, {"loss.kl_budget": 0.05})
    )
    assert free["kl"] > 0.25
    assert held["kl"] == pytest.approx(0.05, rel=0.25)
    assert held["accuracy"] == 1


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ({"train.optim": "koala", "train.max_grad_norm": 1.0}, "clipping would undo"),
        ({"train.optim": "koala", "loss.lam": 0.5, "loss.min_ratio": 0}, "this loss has none"),
        ({"train.optim": "stab_sgd"}, "4 equal groups.*A step has 3 rows"),
        ({"train.optim": "stab_sgd", "train.learning_rate": None}, "`train.learning_rate` is missing"),
        ({"train.optim": "koala", "train.adam_beta1": 0.5}, "no effect, because `optim` is koala"),
        ({"train.perturbation": {}}, "no effect"),
        ({"loss.ratio": "simpo", "loss.kl_budget": 0.1}, "SimPO has no reference"),
        ({"loss.kl_budget": 0.1, "train.extra.precompute_ref_log_probs": True}, "at every step"),
    ],
)
def test_a_combination_that_cannot_work_is_refused_with_the_reason(recipe, overrides, reason):
    with pytest.raises(InputError, match=reason):
        trimtab.run(recipe, overrides)


@pytest.mark.parametrize(("rate", "warns"), [(3e-3, False), (30.0, True)])
def test_a_run_that_leaves_a_higher_held_out_loss_says_so(recipe, rate, warns):
    run = trimtab.run(recipe, {"task": "sft", "train.learning_rate": rate, "lora": None})
    assert any("loss rose" in warning for warning in run.metrics["warnings"]) == warns

"""Thresholds: their grammar, and the exit code of each command that takes them."""

import json
import math
from pathlib import Path

import pytest

import trimtab
from align.evaluation.job import prepare
from align.training.trainer import PackedTrainer
from lmbase.metrics.intervals import Estimate
from lmbase.metrics.thresholds import Measured, outcomes
from tests import tiny
from tests.released import samples
from tests.server import completion
from trimtab.recipe import yaml_text
from trimtab.recipe.loading import load_recipe
from trimtab.results.evaluation import each_metric


def outcome(text, value=0.7, difference=(-0.1, [-0.25, -0.02])):
    name = text.split()[0]
    [found] = outcomes([text], [Measured(name, "my sums", "x", value, "y", difference and Estimate(*difference))])
    return found["passed"], found["missed_by"] and round(found["missed_by"], 6)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("score >= 0.7", (True, None)),
        ("score >=80%", (False, 0.1)),
        ("score on my sums <= .65", (False, 0.05)),
        ("score difference >= -0.1", (True, None)),
        ("score  on my sums difference >= -2 %", (False, 0.08)),
        ("score not worse", (False, 0.02)),
        ("score better", (False, 0.25)),
        ("loss better", (True, None)),
        ("loss not worse", (True, None)),
        ("score on others >= 0", (False, None)),
    ],
)
def test_a_threshold_says_whether_it_held_and_by_how_much_it_missed(text, expected):
    assert outcome(text) == expected


def test_noise_and_rounding_do_not_fail_and_a_value_that_is_missing_does_not_pass():
    assert outcome("score not worse", difference=(-0.1, [-0.3, 0.1])) == (True, None)
    assert outcome("score better", difference=(0.1, [-0.1, 0.3])) == (False, 0.1)
    assert outcome("score >= 0.8", 0.7 + 0.1) == (True, None)
    for text in ("loss <= 1", "loss >= 1"):
        assert outcome(text, math.nan) == outcome(text, math.inf) == (False, None)
    for difference in (None, (0.0, None), (0.0, [-1.0, 1.0]), (0.0, [math.nan, math.nan])):
        assert outcome("score not worse", difference=difference) == (False, None)


@pytest.fixture
def evaluation(server):
    """The model called `N` answers the first N of 20 rows correctly."""

    def answer(body):
        row = int(body["messages"][-1]["content"])
        return completion(str(row) if row < int(body["model"]) else "99")

    server.answer = answer
    rows = tiny.write_jsonl(Path("echo.jsonl"), [{"input": str(row), "target": row} for row in range(20)])
    models = {key: {"name": name, "base_url": server.url} for key, name in (("model", "8"), ("reference", "18"))}
    return {"task": "evaluate", **models, "tasks": [{"name": "echo", "test": str(rows)}]}


def saved(recipe):
    Path("t.yaml").write_text(yaml_text.dump(recipe | {"output": "out"}))
    return "t.yaml"


def test_a_failure_exits_with_3_each_time_and_new_thresholds_recompute_nothing(evaluation, command, server):
    file = saved(evaluation | {"thresholds": ["score >= 0.5", "unparsed <= 0"]})
    message = "The threshold `score >= 0.5` failed. The score of the model on echo is 0.4, which is 0.1 too low."
    for _ in range(2):
        status, out, err = command("run", file)
        assert (status, "FAILED" in out, err.endswith(f"{message}\n")) == (3, True, True)
    assert "0.1 too low" in Path("out/report.html").read_text()
    Path("out/replies.sqlite").unlink()

    status, out, _ = command("run", file, "thresholds=[score not worse]", "--json")
    metrics = json.loads(out)
    [found], interval = metrics["thresholds"], metrics["tasks"]["echo"]["difference"]["score_interval"]
    assert (status, found["value"], found["missed_by"]) == (3, pytest.approx(-0.5), -interval[1])
    assert command("run", "out/recipe.yaml")[0] == 3
    assert command("run", file, "thresholds=[score difference >= -50%]")[0] == 0
    assert command("run", file, "thresholds=null")[0] == 0
    assert "thresholds" not in trimtab.Run("out").metrics
    assert "<h2>Thresholds" not in Path("out/report.html").read_text()
    assert len(server.bodies) == 40


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["thresholds=[scor >= 0.5]"], "Did you mean `score`?"),
        (["thresholds=[eval.loss <= 2]"], "Did you mean `loss`?"),
        (["thresholds=[score > 0.5]"], "is not a threshold"),
        (["thresholds=[score >= nan]"], "is not a threshold"),
        (["thresholds=[unparsed <= 5]"], "`5%`"),
        (["thresholds=[kl not worse]"], "Give a limit"),
        (["thresholds=[win_rate >= 0.5]"], "Use one of: score, unparsed."),
        (["thresholds=[score on ecko >= 0.5]"], "The tasks are: echo."),
        (["thresholds=[score not worse]", "reference=null"], "needs a baseline"),
    ],
)
def test_a_threshold_that_cannot_be_tested_is_a_mistake_before_any_call(overrides, words, evaluation, server):
    with pytest.raises(trimtab.InputError) as caught:
        trimtab.run(saved(evaluation), overrides)
    assert words in str(caught.value)
    assert not server.bodies
    assert not Path("out").exists()


def test_compare_tests_every_run_but_the_first(evaluation, command):
    for name in ("18", "17", "8"):
        trimtab.run(evaluation, {"model.name": name, "reference": None, "output": name})
    assert (
        command("compare", "18", "8")[0]
        == command("compare", "18", "17", "--threshold", "score not worse")[0]
        == 0
    )
    status, out, err = command(
        "compare", "18", "17", "8", "--threshold", "score not worse", "--json", "--html", "c.html"
    )
    assert [(one["subject"], one["passed"]) for one in json.loads(out)["thresholds"]] == [
        ("17", True),
        ("8", False),
    ]
    assert (status, "differs from that of 18 by -0.5" in err) == (3, True)
    assert "FAILED" in Path("c.html").read_text()
    assert command("compare", "18", "8", "--threshold", "loss <= 1")[0] == 2


def test_a_sweep_tests_its_winner_and_fails_without_one(evaluation, command, server):
    sweep = {"task": "sweep", "recipe": evaluation, "space": {"model.name": ["8", "12"]}}
    file = saved(sweep | {"maximize": "tasks.echo.eval.score", "thresholds": ["score >= 0.7"]})
    assert command("run", file, "thresholds=[loss <= 1]")[0] == 2
    assert command("run", file, "recipe.thresholds=[score >= 0.7]")[0] == 2
    assert not server.bodies
    status, _, err = command("run", file)
    assert (status, "The score of the winner on echo is 0.6, which is 0.1 too low." in err) == (3, True)
    assert (command("run", file, "thresholds=[score >= 0.6]")[0], len(server.bodies)) == (0, 80)
    limits = ["at_least.tasks.echo.eval.score=0.9", "thresholds=[score >= 0]", "output=none"]
    assert command("run", file, *limits)[0] == 3


def test_a_trained_winner_is_compared_with_its_start_and_on_the_test_rows_if_any(recipe, monkeypatch):
    base = {key: value for key, value in recipe.items() if key != "output"} | {"task": "sft"}
    sweep = {"task": "sweep", "recipe": base, "space": {"train.max_steps": [1]}, "minimize": "eval.loss"}
    sweep |= {"thresholds": ["loss difference <= 9"], "output": "out"}
    with pytest.raises(trimtab.InputError, match="`kl`, which is not measured"):
        trimtab.run(sweep | {"thresholds": ["kl <= 1"]})
    run = trimtab.run(sweep)
    change = run.winner.metrics["eval"]["loss"] - run.winner.metrics["before"]["loss"]
    assert run.metrics["thresholds"][0]["value"] == pytest.approx(change, abs=1e-5)
    monkeypatch.setattr(PackedTrainer, "train", lambda *_: pytest.fail("trained again"))
    metrics = trimtab.run(sweep | {"test": recipe["data"]["train"], "thresholds": ["loss <= 0"]}).metrics
    assert metrics["thresholds"][0]["missed_by"] == metrics["test"]["loss"]


def test_a_pipeline_runs_on_after_a_failed_threshold_and_then_fails(evaluation, command, server):
    stages = {"first": evaluation | {"thresholds": ["score >= 0.5"]}, "second": evaluation}
    file = saved({"task": "pipeline", "stages": stages})
    for _ in range(2):
        status, _, err = command("run", file)
        assert (status, "`score >= 0.5` of stage first failed" in err) == (3, True)
    assert trimtab.Run("out/second").status == "finished"
    assert command("run", file, "stages.first.thresholds=[score >= 0.4]")[0] == 0
    assert (len(server.bodies), Path("out/superseded").exists()) == (80, False)


@pytest.mark.parametrize("kind", ["pairs", "labels"])
def test_an_evaluation_knows_in_advance_which_metrics_it_will_have(kind, recipe, model_folder):
    look = {"task": "evaluate", "model": str(model_folder), "system_prompt": "Be brief.", "output": "out"}
    look |= {"data": {"eval": recipe["data"]["eval"], "kind": kind}, "samples": {"draws": 2, "max_new_tokens": 3}}
    expected = prepare(load_recipe(look), {}).measurable
    metrics = trimtab.run(look).metrics
    measured = {name for name, _, _ in each_metric(metrics)}
    # These depend on the rows' lengths, or on whether the samples have words.
    unsure = {"shorter_accuracy", "shorter_likelihood_accuracy", "self_bleu", "distinct_1"}
    assert measured <= {one.name for one in expected} <= measured | unsure
    paired = {one.name for one in expected if one.has_baseline} & measured
    assert paired - {"accuracy", "shorter_accuracy", "reward_auc"} == measured & metrics["difference"].keys()


def test_runs_of_the_first_release_take_thresholds(tmp_path):
    samples.unpack(samples.FOLDER / "v1.tar.xz", tmp_path)
    for name, text in (("evaluate", "loss <= 0"), ("prompts", "score difference >= 1")):
        before = trimtab.Run(name).metrics
        after = trimtab.run(f"{name}/recipe.yaml", {"thresholds": [text]}).metrics
        assert all(one["missed_by"] > 0 for one in after.pop("thresholds"))
        assert after == before

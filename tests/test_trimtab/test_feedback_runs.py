"""Whole runs on thumbs and on rankings."""

import math
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import trimtab
from align.job import prepare
from tests import tiny
from tests.test_trimtab.test_run import HALO, WAYS, load_without_trimtab, log_of
from trimtab import InputError
from trimtab.recipe.loading import load_recipe

FEEDBACK = {"thumbs": ({"task": "kto"}, tiny.THUMBS), "rankings": ({"loss": {"pairs": "all"}}, tiny.RATED)}


def with_feedback(recipe, feedback):
    settings, rows = FEEDBACK[feedback]
    tiny.write_jsonl(Path(recipe["data"]["train"]), rows[:6] + rows[9:])
    tiny.write_jsonl(Path(recipe["data"]["eval"]), rows[6:9])
    return recipe | settings


def held_out_rewards(run):
    """For each held-out row, its answers and their rewards under the saved model, computed by transformers."""
    saved, start = load_without_trimtab(run), AutoModelForCausalLM.from_pretrained(run.record["recipe"]["model"])

    def reward(answer):
        ours, theirs = (tiny.plain_logps(model, answer.sequences[0]).sum().item() for model in (saved, start))
        return 0.1 * (ours - theirs)

    rows = prepare(load_recipe(run.path / "recipe.yaml"), {}).data.eval
    return [[(answer, reward(answer)) for answer in row.answers] for row in rows]


def sigmoid(value):
    return 1 / (1 + math.exp(-value))


@pytest.mark.parametrize("way", ["lora", "full"])
def test_a_kto_run_reports_the_balanced_loss_of_its_saved_model(recipe, way):
    run = trimtab.run(with_feedback(recipe, "thumbs"), WAYS[way])
    good, bad = 9 / (2 * 7), 9 / (2 * 2)  # Seven of the nine training rows are good.
    rewards = [pair for row in held_out_rewards(run) for pair in row]
    losses = [good * sigmoid(-reward) if answer.label else bad * sigmoid(reward) for answer, reward in rewards]
    assert run.metrics["eval"]["loss"] == pytest.approx(sum(losses) / 3, abs=1e-4)
    assert run.metrics["eval"]["loss"] < run.metrics["before"]["loss"]


def test_a_run_on_rankings_reports_the_soft_loss_of_its_saved_model(recipe):
    run = trimtab.run(
        with_feedback(recipe, "rankings"), {"loss.divergence": "logistic", "loss.score_temperature": 2}
    )
    losses = [
        sum(
            sigmoid((a.score - b.score) / 2) * -math.log(sigmoid(x - y))
            for a, x in row
            for b, y in row
            if a is not b
        )
        / 6  # The two orders of each of the six pairs have labels that add up to 1.
        for row in held_out_rewards(run)
    ]
    assert run.metrics["eval"]["loss"] == pytest.approx(sum(losses) / 3, abs=1e-4)
    assert run.metrics["eval"]["loss"] < run.metrics["before"]["loss"]


@pytest.mark.parametrize("quant", [HALO, WAYS["qlora"]], ids=["halo", "qlora"])
@pytest.mark.parametrize("feedback", FEEDBACK)
def test_a_quantized_model_starts_at_its_reference_and_learns(recipe, feedback, quant):
    run = trimtab.run(with_feedback(recipe, feedback), quant)
    assert log_of(run)[0]["rewards/chosen"] == pytest.approx(0, abs=1e-4)
    assert run.metrics["eval"]["loss"] < run.metrics["before"]["loss"]


@pytest.mark.parametrize(("feedback", "way"), [("thumbs", "lora"), ("thumbs", "full"), ("rankings", "lora")])
def test_a_resumed_run_ends_where_an_unbroken_one_does(recipe, interrupt, feedback, way):
    recipe, longer = with_feedback(recipe, feedback), WAYS[way] | {"train.num_train_epochs": 2}
    unbroken = trimtab.run(recipe, longer | {"output": "unbroken"})
    interrupt(2)
    with pytest.raises(KeyboardInterrupt):
        trimtab.run(recipe, longer)
    runs = (trimtab.run(recipe, longer), unbroken)
    torch.testing.assert_close(*(load_file(next(run.model_path.glob("*.safetensors"))) for run in runs))
    assert [entry["step"] for entry in log_of(runs[0], "resumed")] == [2]


@pytest.mark.parametrize(
    ("feedback", "change"), [("thumbs", {"label": True}), ("rankings", {"scores": [4, 9, 2, 4]})]
)
def test_a_run_does_not_resume_on_changed_feedback(recipe, interrupt, feedback, change):
    recipe, rows = with_feedback(recipe, feedback), FEEDBACK[feedback][1]
    interrupt(2)
    with pytest.raises(KeyboardInterrupt):
        trimtab.run(recipe)
    tiny.write_jsonl(Path(recipe["data"]["train"]), [rows[0] | change, *rows[1:6], *rows[9:]])
    with pytest.raises(InputError, match="data"):
        trimtab.run(recipe)


def test_a_run_says_how_many_of_its_held_out_prompts_its_starting_model_was_trained_on(recipe, caplog):
    trimtab.run(recipe, {"task": "sft", "output": "first", "data.limit": 8})  # on pairs 0 to 7
    trimtab.run(with_feedback(recipe, "thumbs"), {"model": "first"})  # holds out 6 to 8
    assert "first was trained on the prompts of 2 of the 3 held-out rows" in caplog.text


def notes_of(recipe):
    return " ".join(prepare(load_recipe(recipe), {}).inspect(0)["model"]["notes"])


def test_a_stored_recipe_says_when_its_weights_do_not_balance_other_rows(recipe):
    recipe = with_feedback(recipe, "thumbs")
    stored = prepare(load_recipe(recipe), {}).stored_recipe  # for seven good answers and two bad ones
    assert "times as much" not in notes_of(stored)
    tiny.write_jsonl(Path(recipe["data"]["train"]), tiny.THUMBS[:2])  # one of each
    assert "the bad answers together count 3.5 times as much as the good" in notes_of(stored)


def test_an_outlying_score_that_makes_the_other_rows_tie_is_pointed_out(recipe):
    recipe = with_feedback(recipe, "rankings")
    assert "nearly tie" not in notes_of(recipe)
    rows = [row | {"scores": [2, 6, 2, 2]} for row in tiny.RATED[:5]]  # whose standard deviation is 2
    tiny.write_jsonl(Path(recipe["data"]["train"]), [rows[0] | {"scores": [2, 6, -999, 2]}, *rows[1:]])
    assert "nearly tie" in notes_of(recipe)
    assert "`score_temperature` to 1" in notes_of(recipe)


def test_a_margin_cannot_choose_the_best_step_if_one_label_is_not_held_out(recipe):
    recipe = with_feedback(recipe, "thumbs")
    recipe["train"] |= {"load_best_model_at_end": True, "metric_for_best_model": "eval_rewards/margins"}
    prepare(load_recipe(recipe), {})
    tiny.write_jsonl(Path(recipe["data"]["eval"]), tiny.THUMBS[6:8])
    with pytest.raises(InputError, match="no bad answer is held out"):
        prepare(load_recipe(recipe), {})

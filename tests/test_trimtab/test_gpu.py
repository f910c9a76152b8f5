"""Each task as a GPU runs it by default, in BF16. `make gpu` runs these."""

import math
import os
from pathlib import Path

import pytest

import trimtab
from lmbase.runs import read_lines
from tests import tiny

pytestmark = pytest.mark.skipif(not os.environ.get("TRIMTAB_TEST_GPU"), reason="needs a CUDA GPU")
WAYS = {
    "lora": {},
    "full": {"lora": None, "train.learning_rate": 1e-3},
    "fp16": {"train.fp16": True},
    "qlora": {"quant.method": "nf4"},
    "int8": {"quant.method": "halo"},
    "fp8": {"quant": {"method": "halo", "format": "fp8"}, "lora": None, "train.learning_rate": 1e-3},
    "budget": {"loss.kl_budget": 1.0},
    "sft": {"task": "sft"},
}


@pytest.fixture
def recipe(recipe):
    """FlexAttention needs heads of at least 16."""
    tiny.make_model(hidden_size=128, intermediate_size=128, initializer_range=0.05).save_pretrained("model")
    tiny.make_tokenizer().save_pretrained("model")
    return recipe | {"model": "model", "train": recipe["train"] | {"max_steps": 12}}


@pytest.mark.parametrize("way", WAYS)
def test_training_learns_and_its_model_exports_and_chats(recipe, command, way):
    run = trimtab.run(recipe, WAYS[way])
    assert run.metrics["eval"]["loss"] < 0.9 * run.metrics["before"]["loss"]
    if way != "sft":
        assert read_lines(run, "log.jsonl")[1]["loss"] == pytest.approx(math.log(2), abs=0.02)
    for arguments in (["export", "run", "--to", "out"], ["chat", "run", "--max-new-tokens", "3"]):
        status, _, err = command(*arguments, stdin="tea\n")
        assert status == 0, err
    assert (run.record["paths"]["device"][:4], run.record["paths"]["attention"]) == ("cuda", "flex_attention")


@pytest.mark.parametrize("way", ["lora", "int8"])
def test_a_resumed_run_ends_near_an_unbroken_one(recipe, interrupt, way):
    unbroken = trimtab.run(recipe, WAYS[way] | {"output": "unbroken"}).metrics["eval"]
    interrupt(5)
    with pytest.raises(KeyboardInterrupt):
        trimtab.run(recipe, WAYS[way])
    assert trimtab.run(recipe, WAYS[way]).metrics["eval"]["margin"] == pytest.approx(unbroken["margin"], rel=0.05)


def test_an_evaluation_agrees_with_the_run(recipe):
    trained = trimtab.run(recipe, ["train.eval_kl=true"]).metrics["eval"]
    samples = {"draws": 2, "max_new_tokens": 4}
    found = trimtab.run({"task": "evaluate", "model": "run", "samples": samples, "output": "look"}).metrics["eval"]
    assert (found["loss"], found["kl"]) == pytest.approx((-trained["chosen_token_logp"], trained["kl"]), rel=0.05)


@pytest.mark.parametrize("method", [{}, {"fit.blend": True}, {"method": "logra", "fit": None}], ids=str)
def test_attribution_finds_the_rows_with_the_same_answer(attribution, method):
    attributor = trimtab.Attributor.load(trimtab.run(attribution, method).path)
    top = attributor.select([{"prompt": "Tell me about tea and more.", "completion": tiny.ANSWERS["curt"]}], 4)
    assert {tiny.LESSONS[row]["Kind"] for row in top} == {"curt"}


def test_a_search_runs_on_local_models(recipe):
    rows = [{"input": row["prompt"], "target": row["Kind"]} for row in tiny.LESSONS]
    tasks = {"source": [{"name": "kinds", "train": tiny.write_jsonl(Path("task.jsonl"), rows)}]}
    local = {"name": "model", "max_tokens": 3}
    search = {"rounds": 1, "rows": 4, "system_candidates": 1, "user_candidates": 0}
    settings = {"model": local, "optimizer_model": local, "tasks": tasks, "search": search}
    run = trimtab.run({"task": "prompts", "output": "search"} | settings)
    assert run.metrics["search"]["candidates"] >= 2

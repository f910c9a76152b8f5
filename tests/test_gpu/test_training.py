"""Training as a GPU runs it by default, and the commands that open the result."""

import math
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from safetensors.torch import load_file
from trl import SFTConfig

import trimtab
from tests import tiny
from tests.test_align.test_bpo import lora
from tests.test_align.test_halo import COMPLETIONS
from tests.test_gpu.card import ATTENTION, DEVICE, IS_CUDA, PRECISION, needs_cuda
from tests.test_trimtab.test_feedback_runs import FEEDBACK, with_feedback
from tests.test_trimtab.test_run import log_of

FULL = {"lora": None, "train.learning_rate": 1e-3}
WAYS = {
    "lora": {},
    "qlora": {"quant.method": "nf4"},
    "sft": {"task": "sft", "lora.dropout": 0.1},
    "full": FULL,
    "int8": {"quant.method": "halo"},
    "fp8": FULL | {"quant": {"method": "halo", "format": "fp8"}},
    "budget": {"loss.kl_budget": 1.0},
    "padded": {"train.packing": "padded", "loss.ratio": "simpo", "loss.beta": 2},
}


def cases(*ways):
    return [pytest.param(way, marks=[needs_cuda] * (way in ("int8", "fp8"))) for way in ways]


@pytest.mark.parametrize("way", cases(*WAYS))
def test_training_learns_and_its_model_exports_and_chats(recipe, command, way):
    run = trimtab.run(recipe, WAYS[way])
    assert run.metrics["eval"]["loss"] < 0.95 * run.metrics["before"]["loss"]
    if way not in ("sft", "padded"):
        assert log_of(run)[0]["loss"] == pytest.approx(math.log(2), abs=0.02)
    paths = run.record["paths"]
    assert (torch.device(paths["device"]).type, paths["precision"]) == (DEVICE.type, PRECISION)
    assert paths["attention"] == ("sdpa" if way == "padded" else ATTENTION), paths.get("reason")
    for arguments in (["export", "run", "--to", "out"], ["chat", "run", "--max-new-tokens", "3"]):
        status, _, err = command(*arguments, stdin="tea\n")
        assert status == 0, err


@pytest.mark.parametrize("way", cases("lora", "qlora", "int8"))
@pytest.mark.parametrize("feedback", FEEDBACK)
def test_thumbs_and_rankings_train_as_on_a_cpu(recipe, feedback, way):
    recipe = with_feedback(recipe, feedback)
    run, on_cpu = (trimtab.run(recipe, own) for own in (WAYS[way], {"train.use_cpu": True, "output": "cpu"}))
    fall, expected = (own.metrics["before"]["loss"] - own.metrics["eval"]["loss"] for own in (run, on_cpu))
    assert fall == pytest.approx(expected, rel=0.3)
    assert torch.device(run.record["paths"]["device"]).type == DEVICE.type


@pytest.mark.parametrize("way", cases("lora", "qlora", "full", "int8"))
def test_online_training_samples_on_the_tree_and_raises_its_reward(recipe, way, caplog):
    online = {"task": "online", "reward": lambda reply, row: sum(map(str.isalpha, reply)), "samples": {"count": 1}}
    online |= {"generation": {"n": 32, "max_new_tokens": 2, "temperature": 0.9, "eval_n": 32}}
    online |= {"loss": {"method": "grpo", "num_iterations": 2} if way in ("lora", "full") else {}}
    run = trimtab.run(recipe, WAYS[way] | online | {"train.learning_rate": 0.01, "train.max_steps": 6})
    assert run.metrics["change"]["reward"] > 0
    assert log_of(run)[-1]["kl"] > log_of(run)[0]["kl"]
    assert torch.device(run.record["paths"]["device"]).type == DEVICE.type
    assert "padded batches" not in caplog.text


def test_a_loss_mix_with_wpo_has_the_loss_of_a_cpu_and_learns(recipe):
    mix = {"loss": {"loss_type": ["sigmoid", "bco_pair", "sft"], "use_weighting": True}}
    run, cpu = (trimtab.run(recipe, mix | own) for own in ({}, {"train.use_cpu": True, "output": "cpu"}))
    assert log_of(run)[0]["loss"] == pytest.approx(log_of(cpu)[0]["loss"], rel=0.1)
    assert run.metrics["eval"]["loss"] < run.metrics["before"]["loss"]


@pytest.mark.parametrize("way", cases("lora", "qlora", "full", "int8"))
def test_a_resumed_run_ends_near_an_unbroken_one(recipe, interrupt, way):
    unbroken = trimtab.run(recipe, WAYS[way] | {"output": "unbroken"}).metrics["eval"]
    interrupt(5)
    with pytest.raises(KeyboardInterrupt):
        trimtab.run(recipe, WAYS[way])
    run = trimtab.run(recipe, WAYS[way])
    assert [entry["step"] for entry in log_of(run, "resumed")] == [5]
    assert run.metrics["eval"]["margin"] == pytest.approx(unbroken["margin"], rel=0.05)


@pytest.mark.parametrize("way", cases("qlora", "full", "int8"))
def test_an_early_stop_keeps_the_model_of_the_best_step(recipe, way):
    worst = {"train.early_stopping_patience": 1, "train.eval_steps": 2, "train.extra": {"greater_is_better": True}}
    run = trimtab.run(recipe, WAYS[way] | worst)
    train = run.metrics["train"]
    assert train["kept_step"] + 2 == train["steps"]
    assert run.metrics["eval"]["loss"] == pytest.approx(train["kept_value"], rel=0.02)
    assert log_of(run, "eval")[-1]["eval_loss"] < 0.97 * train["kept_value"]


@pytest.mark.parametrize("way", ["lora", "full"])
def test_the_update_is_that_of_a_cpu(recipe, model_folder, way):
    plain = WAYS[way] | {"task": "sft", "train.optim": "sgd", "train.max_steps": 2, "train.learning_rate": 0.1}
    runs = [trimtab.run(recipe, plain | own) for own in ({}, {"train.use_cpu": True, "output": "cpu"})]
    start = load_file(model_folder / "model.safetensors")

    def update(run):
        weights = load_file(next(run.model_path.glob("*.safetensors")))
        return torch.cat(
            [(w - start.get(name, 0)).flatten() for name, w in weights.items() if "lora_A" not in name]
        )

    assert tiny.distance(*map(update, runs)) < 0.05
    ours, theirs = (run.record["step_zero"]["gradient_norm"] for run in runs)
    assert ours == pytest.approx(theirs, rel=0.05)


@pytest.mark.parametrize(
    "optimizer",
    [
        {"optim": "koala", "learning_rate": 2e-3},
        {"optim": "stab_sgd", "learning_rate": 0.05, "stability_groups": 3},
        {"optim": "preconditioned_sgd", "learning_rate": 0.5},
    ],
    ids=lambda own: own["optim"],
)
def test_trimtabs_own_optimizers_learn(recipe, optimizer):
    recipe["train"] |= optimizer
    metrics = trimtab.run(recipe, {"task": "sft", "lora": None}).metrics
    assert metrics["eval"]["loss"] < metrics["before"]["loss"]


@pytest.mark.parametrize("kind", ["bpo", pytest.param("halo", marks=needs_cuda)])
def test_the_trainers_load_a_model_by_name_and_learn(model_folder, kind):
    settings = {
        "output_dir": "out",
        "max_steps": 6,
        "learning_rate": 3e-3,
        "logging_steps": 1,
        "report_to": "none",
    }
    if kind == "bpo":
        trainer, args, rows = trimtab.BPOTrainer, trimtab.BPOConfig(**settings), tiny.PAIRS[:8]
    else:
        trainer, args, rows = (
            trimtab.HaloTrainer,
            SFTConfig(**settings, bf16=PRECISION == "bfloat16"),
            COMPLETIONS[:8],
        )
    trainer = trainer(str(model_folder), args=args, train_dataset=Dataset.from_list(rows), peft_config=lora())
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert (trainer.model.device.type, losses[-1] < losses[0]) == (DEVICE.type, True)


@pytest.mark.skipif(IS_CUDA, reason="needs an Apple GPU")
def test_halo_on_an_apple_gpu_is_refused_before_anything_is_written(recipe):
    with pytest.raises(trimtab.InputError, match="HALO has no kernel for a mps device"):
        trimtab.run(recipe, WAYS["int8"])
    assert not Path("run").exists()


@needs_cuda
def test_with_several_gpus_one_is_used_and_the_command_for_all_is_shown(command, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda.random, "get_rng_state_all", list)
    status, _, err = command("run", "r.yaml", "train.max_steps=null", "train.save_strategy=no")
    assert status == 0, err
    assert "torchrun --nproc-per-node 4 -m trimtab run" in err
    assert trimtab.Run("run").metrics["train"]["steps"] == 3  # of three rows each, and not twelve


def test_a_mixture_of_paragraphs_and_rows_with_verdicts_trains_under_a_dated_template(recipe):
    tiny.write_jsonl(Path("a.jsonl"), [row | {"ok": row["Kind"] != "curt", "rating": 3} for row in tiny.LESSONS])
    Path("b.txt").write_text("Tell me\nabout tea.\n\nTell me\nabout rain.\n")
    Path("a.jinja").write_text("{{ strftime_now('%d %b %Y') }}" + tiny.CHATML)
    rated = {"dataset": "a.jsonl", "columns": {"label": "ok", "ignore": ["rating"]}}
    data = {"train": [rated, {"dataset": "b.txt", "sample_by": "paragraph"}], "chat_template": "a.jinja"}
    run = trimtab.run(recipe | {"task": "sft", "data": data | {"template_date": "2025-03-04"}})
    assert run.record["data"]["train"]["kept"] == 2 * len(tiny.WORDS) + 2
    assert run.metrics["eval"]["loss"] < run.metrics["before"]["loss"]

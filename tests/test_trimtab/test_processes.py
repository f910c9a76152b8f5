"""Recipes in two real processes on gloo, beside one."""

import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import trimtab
from lmbase.runs import read_lines
from tests.test_trimtab import shared_recipes
from tests.test_trimtab.shared_recipes import CASES
from tests.tiny import distance
from tests.two_processes import torchrun
from trimtab import Attributor, InputError, Run


@pytest.fixture
def results(shared):
    return torch.load(shared / "recipes.pt")


def weights(folder):
    tensors = {}
    for file in Run(folder).model_path.glob("*.safetensors"):
        tensors |= load_file(file)
    return torch.cat([tensors[name].flatten() for name in sorted(tensors)])


@pytest.mark.parametrize("case", CASES)
def test_two_processes_have_the_gradients_of_one(shared, results, tmp_path, case):
    one, two = shared_recipes.train(shared, case, tmp_path / "one"), results[case]
    ours, theirs = two["passes"]
    is_rounded = "halo" in case or "bf16" in case  # HALO's scales span a micro-batch.
    assert ours != theirs
    assert len(two["gradients"]) == 3
    for found, expected in zip(two["gradients"], one["gradients"], strict=True):
        if is_rounded:
            assert torch.cosine_similarity(found, expected, 0) > 0.99
        else:
            assert distance(found, expected) < 1e-4
    limit = 0.02 if is_rounded else 1e-4
    assert distance(weights(shared / f"run-{case}"), weights(tmp_path / "one")) < limit
    together, alone = Run(shared / f"run-{case}"), Run(tmp_path / "one")
    assert together.metrics["train"].get("kept_step") == (1 if "best" in case else None)
    assert together.record["paths"]["parallel"] == case.split("-")[1].upper()
    for part in ("before", "eval"):
        name = "reward" if "online" in case else "loss"
        assert together.metrics[part][name] == pytest.approx(alone.metrics[part][name], rel=limit)
    assert together.metrics["eval"].get("kl", 0) == pytest.approx(alone.metrics["eval"].get("kl", 0), rel=0.02)
    assert [entry["event"] for entry in read_lines(together, "log.jsonl")] == [
        entry["event"] for entry in read_lines(alone, "log.jsonl")
    ]


def test_no_process_holds_the_whole_model_and_transformers_loads_its_files(shared, results):
    folder = Run(shared / "big").model_path
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    assert len(list(folder.glob("*.safetensors"))) > 3
    assert 0 < min(results["held"]) <= max(results["held"]) < 0.4 * 4 * model.num_parameters()


def test_when_one_process_runs_out_of_memory_both_take_the_step_again(shared):
    assert "Another process ran short of memory" in (shared / "stderr.txt").read_text()
    assert Run(shared / "crowded").record["paths"]["token_budget"] < 512
    assert distance(weights(shared / "crowded"), weights(shared / "run-bpo-ddp")) < 1e-5


def test_only_the_first_process_writes_and_both_label_and_index(results):
    first, second = results["calls"]
    assert ("write" in first, "write" in second) == (True, False)
    assert (first.count("losses"), second.count("losses")) == (5, 4)
    assert first.count("embed_counting") >= second.count("embed_counting") == 1  # The first also embeds queries.


def test_shared_labels_and_vectors_are_those_of_one_process(shared, tmp_path):
    one = trimtab.run(shared_recipes.loop(shared, tmp_path / "one")).path
    assert [("error" in trial) for trial in Run(shared / "loop/search").metrics["trials"]] == [True, False]
    labels = [
        [entry["test_loss"] for entry in read_lines(Run(f / "why"), "labels.jsonl")]
        for f in (one, shared / "loop")
    ]
    np.testing.assert_allclose(*labels, rtol=1e-5)
    query = [{"prompt": "Tell me about tea.", "completion": "No, never."}]
    np.testing.assert_allclose(
        *(Attributor.load(f / "why").scores(query) for f in (one, shared / "loop")), atol=5e-3
    )


def test_a_mistake_of_one_process_stops_both(shared, results):
    first, second = results["outcomes"]
    assert first["other data"] == second["other data"]
    assert (
        "Process 1 has a different recipe or different data than process 0 (train.token_budget: was 70, is 69)"
        in first["other data"]
    )
    assert first["no file"] == second["no file"].replace("InputError: ", "InputError: Process 1: ")
    assert not (shared / "unlike").exists()


def test_a_signal_to_one_process_checkpoints_both_and_one_resumes_at_the_same_rows_a_step(shared, results):
    assert [outcomes["interrupted"] for outcomes in results["outcomes"]] == ["KeyboardInterrupt: "] * 2
    shutil.copytree(shared / "stopped", "run")
    with pytest.raises(InputError, match=r"rows per step .*: was 6, is 3"):
        trimtab.run(shared_recipes.recipe(shared, "run", world=2))
    run = trimtab.run(shared_recipes.recipe(shared, "run"))
    assert [entry["step"] for entry in read_lines(run, "log.jsonl") if entry["event"] == "resumed"] == [2]
    assert distance(weights("run"), weights(shared / "run-bpo-ddp")) < 1e-5


def test_killing_one_process_ends_the_job_and_the_same_command_resumes_it(shared):
    assert "Another process of this job has ended" in (shared / "stderr.txt").read_text()
    done = torchrun(shared, "trimtab", "run", shared / "killed.yaml", "train.save_steps=1")
    assert (done.returncode, done.stderr.count("Resuming from step 2"), done.stdout.count("The report is")) == (
        0,
        1,
        1,
    )
    torch.testing.assert_close(weights(shared / "killed"), weights(shared / "run-bpo-ddp"), rtol=0, atol=0)


def test_a_launchers_precision_is_not_ignored(recipe, monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    with pytest.raises(InputError, match="The launcher asks for bf16"):
        trimtab.run(recipe, {"train.bf16": False})

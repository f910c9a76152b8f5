import json
from pathlib import Path

import pytest

import trimtab
from lmbase.models import loading
from tests import tiny
from tests.tiny import PAIRS
from trimtab.commands.checking import check
from trimtab.recipe import yaml_text
from trimtab.recipe.loading import load_recipe


def test_check_finds_each_fault_by_line_and_loads_and_writes_nothing(command, monkeypatch):
    monkeypatch.setattr(loading.AutoModelForCausalLM, "from_pretrained", None)
    reverse = PAIRS[1] | {"chosen": PAIRS[1]["rejected"], "rejected": PAIRS[1]["chosen"]}
    rows = [*PAIRS[:10], PAIRS[0], reverse, PAIRS[2] | {"chosen": ""}, PAIRS[3] | {"prompt": "tea " * 99}]
    tiny.write_jsonl(Path("train.jsonl"), rows)
    status, out, _ = command("check", "r.yaml", "data.max_length=60", "--json")
    found = json.loads(out)
    data_report, stats = found["data"]["train"], found["findings"]["train"]
    assert (status, data_report["read"], data_report["kept"], data_report["truncated"]) == (0, 14, 13, 1)
    assert data_report["dropped"] == [{"line": 13, "reason": "an answer is empty"}]
    assert stats["duplicates"] == [{"line": 11, "of": {"line": 1}}]
    assert stats["contradictions"] == [{"line": 12, "of": {"line": 2}}]
    assert stats["overlap"] == [{"line": 1}]
    assert stats["lengths"]["row"]["p100"] == 60
    assert not Path("run").exists()


def test_lengths_bias_and_masks_are_of_the_tokens_that_train(recipe, tokenizer):
    rows = [
        {"prompt": word, "chosen": "tea " * count + "tea", "rejected": "rain"}
        for count, word in enumerate(tiny.WORDS, 2)
    ]
    tiny.write_jsonl(Path("train.jsonl"), rows)
    found = check(load_recipe(recipe), 1)
    stats, counts = found["findings"]["train"], [len(tokenizer.tokenize(row["chosen"])) + 1 for row in rows]
    assert [stats["lengths"]["chosen"][p] for p in ("p0", "p50", "p100")] == [counts[0], counts[5], counts[-1]]
    assert stats["length_bias"]["chosen_longer"] == 1
    assert found["masks"][1]["text"] == [
        {"text": "<s><|start|>user\ntea<|end|>\n<|start|>assistant\n", "loss": False},
        {"text": "rain<|end|>", "loss": True},
    ]


@pytest.mark.parametrize("train", [{"num_train_epochs": 1.5, "gradient_accumulation_steps": 2}, {"max_steps": 2}])
def test_the_estimated_steps_are_those_taken(recipe, train):
    recipe["train"] |= train
    assert check(load_recipe(recipe), 0)["estimates"]["steps"] == trimtab.run(recipe).metrics["train"]["steps"]
    assert check(load_recipe(recipe), 0)["output"]["state"] == "finished"
    assert "seed: was 0, is 1" in check(load_recipe(recipe, {"seed": 1}), 0)["output"]["state"]


def test_estimated_memory_falls_with_lora_and_again_with_four_bits(recipe):
    memory = [
        check(load_recipe(recipe, own), 0)["estimates"]["memory_bytes"]
        for own in ({"lora": None}, {}, {"quant.method": "nf4"})
    ]
    assert memory[0] > memory[1] > memory[2]


@pytest.mark.parametrize("has_colour", [False, True])
def test_what_carries_loss_is_marked_and_no_row_drives_the_terminal(command, monkeypatch, has_colour):
    monkeypatch.setattr(
        "rich.console.Console._environ", {"FORCE_COLOR": "1", "TERM": "xterm"} if has_colour else {}
    )
    hostile = {"prompt": "[red]\x1b[2J\u202e", "chosen": "[/b]Yes", "rejected": "No", "\x1b]0;[i]": 1}
    tiny.write_jsonl(Path("train.jsonl"), [hostile, *PAIRS[:8]])
    _, out, _ = command("check", "r.yaml")
    assert ("\x1b[1;32m[/b]Yes<|end|>" if has_colour else "⟦[/b]Yes<|end|>⟧") in out
    assert r"[red]\x1b[2J\u202e" in out
    assert r"ignored fields: \x1b]0;[i]" in out


def test_every_other_task_is_checked_too(command, attribution, recipe, model_folder):
    task = {"name": "kinds", "train": attribution["data"]["train"], "columns": {"target": "kind"}}
    shared = {"model": str(model_folder), "output": "out"}
    expected = {
        "8 fine-tunes on 6 rows": attribution,
        "train: characters": {
            "task": "attribution",
            "method": "tfidf",
            "data": attribution["data"],
            "output": "out",
        },
        "at most: 12 to the model": {"task": "prompts", "tasks": {"source": [task]}, "search": {"rounds": 0}}
        | shared,
        "at most: 30 to the model": {"task": "evaluate", "data": {"eval": recipe["data"]["eval"]}, "tasks": [task]}
        | shared,
    }
    for words, own in expected.items():
        Path("own.yaml").write_text(yaml_text.dump(own))
        status, out, _ = command("check", "own.yaml")
        assert not status
        assert words in out


def write_feedback(labels):
    rows = [
        {"prompt": word, "completion": "rain", "thumbs_up": label}
        for word, label in zip(tiny.WORDS, labels, strict=False)
    ]
    for name in ("train", "eval"):
        tiny.write_jsonl(Path(f"{name}.jsonl"), rows)


def test_check_counts_the_labels_and_names_each_shown_answers(command):
    write_feedback(["up", "", "down", "up"])
    status, out, _ = command("check", "r.yaml", "task=kto")
    assert status == 0
    for words in (
        "labels: 2 good and 1 bad answers, from `thumbs_up`",
        "dropped line 2: it is unrated",
        "Line 1, good",
    ):
        assert words in out


def test_check_shows_a_rankings_prompt_once(command):
    rows = [{"prompt": "boats", "candidates": ["rain", "", "cats", "fish"], "scores": [1, 2, 3, 2.5]}]
    tiny.write_jsonl(Path("train.jsonl"), rows)
    status, out, _ = command("check", "r.yaml", "loss.pairs=all")
    assert (status, out.count("boats"), out.count("[the same prompt]")) == (0, 1, 2)
    for words in (
        "Line 1, rank 2, score 2.5",
        "kept line 1: an empty candidate",
        "3 candidates, which make 3 pairs",
    ):
        assert words in out


@pytest.mark.parametrize("verb", ["check", "run"])
def test_unusable_feedback_is_refused_before_any_weights_load(command, monkeypatch, verb):
    monkeypatch.setattr(loading.AutoModelForCausalLM, "from_pretrained", None)
    for labels, words in (([1, 1], "needs both good and bad"), ([1, "meh"], "line 2: `thumbs_up` is 'meh'")):
        write_feedback(labels)
        status, _, error = command(verb, "r.yaml", "task=kto")
        assert (status, words in " ".join(error.split())) == (2, True)
    tiny.write_jsonl(Path("train.jsonl"), [{"prompt": "tea", "candidates": ["a", "b"], "scores": [1, "high"]}])
    tiny.write_jsonl(Path("eval.jsonl"), PAIRS)
    status, _, error = command(verb, "r.yaml", "loss.pairs=all")
    assert (status, "line 1: a score is 'high'" in " ".join(error.split())) == (2, True)

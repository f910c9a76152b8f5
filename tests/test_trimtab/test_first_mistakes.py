"""The mistakes of a first hour. Each message's advice is followed, and must work."""

import re
from pathlib import Path

import pytest

import trimtab
from lmbase.runs import read_lines
from tests import tiny
from trimtab import InputError
from trimtab.recipe import yaml_text
from trimtab.starter.recipe import first_recipe
from trimtab.terminal import inert

CLASSES = [{"input": f"Tea number {n}.", "target": ("positive", "negative")[n % 2]} for n in range(8)]
COLUMNS = {"prompt": "input", "completion": "target"}


@pytest.fixture
def classifier(recipe):
    data = {"train": tiny.write_jsonl(Path("classes.jsonl"), CLASSES), "columns": COLUMNS}
    return {key: recipe[key] for key in ("model", "train", "output")} | {"task": "sft", "data": data}


@pytest.mark.parametrize("task", ["bpo", "kto"])
def test_answers_that_are_classes_are_not_offered_as_labels(classifier, task):
    with pytest.raises(InputError, match="`task: sft`") as caught:
        trimtab.run(classifier | {"task": task})
    assert not re.search("task: kto|label: (completion|target)", str(caught.value))


def test_init_does_not_take_the_answers_for_their_own_labels(classifier):
    with pytest.raises(InputError, match="has no labels"):
        first_recipe(Path("classes.jsonl"), ["task=kto"])


def test_init_suggests_a_header_where_the_names_look_like_a_row():
    rows = "".join(f"The tea was cold on day {n}.,negative\n" for n in range(5))
    (file := Path("bare.csv")).write_text(rows)
    with pytest.raises(InputError, match="add a header such as `prompt,completion`"):
        first_recipe(file)
    file.write_text(f"prompt,completion\n{rows}")
    assert "task: sft" in first_recipe(file)


def test_an_evaluation_that_would_ignore_the_runs_answers_names_the_columns_to_set(classifier, caplog):
    trimtab.run(classifier)
    look = {"task": "evaluate", "model": "run", "samples": {"count": 1, "draws": 0, "max_new_tokens": 2}}
    assert "loss" not in trimtab.run(look | {"data": {"eval": "classes.jsonl"}, "output": "a"}).metrics["eval"]
    data = yaml_text.parse(re.search(r"set `data\.(columns: .*)`", caplog.text)[1], "the hint")[0]
    caplog.clear()
    assert "loss" in trimtab.run(look | {"data": data | {"eval": "classes.jsonl"}, "output": "b"}).metrics["eval"]
    assert "does not read" not in caplog.text


def test_rows_that_max_length_leaves_no_answer_blame_it(classifier):
    tiny.write_jsonl(Path("classes.jsonl"), [row | {"system": "Answer in one word. " * 4} for row in CLASSES])
    with pytest.raises(InputError, match=r"Raise `data\.max_length`"):
        trimtab.run(classifier, ["data.max_length=8"])
    assert trimtab.run(classifier, ["data.max_length=128"]).metrics["train"]["rows"]


def test_a_mistyped_run_is_corrected(classifier, command):
    trimtab.run(classifier, ["output=runs/reviews"])
    assert re.search("does not exist.*Did you mean `reviews`", command("chat", "runs/review")[2])
    assert "it is a file" in command("export", "r.yaml", "--to", "out")[2]


def test_the_model_that_a_run_used_can_be_chatted_with(classifier, command):
    greedy = {"temperature": 0, "max_new_tokens": 3}
    prompts = {"prompts": tiny.write_jsonl(Path("asked.jsonl"), [{"prompt": "tea"}])}
    run = trimtab.run(
        {"task": "generate", "model": classifier["model"], "data": prompts, "generation": greedy, "output": "run"}
    )
    named = re.search(r"that it used, (.*)\.$", command("chat", "run")[2])[1]
    status, out, err = command("chat", named, "--max-new-tokens", "3", stdin="tea")
    [row] = read_lines(run, "generations.jsonl")
    assert (status, out.strip()) == (0, inert(row["candidates"][0]).strip()), err

"""The tasks that do not only train, and their commands."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import trimtab
from align.training.setup import TrainingSetup
from attribution.labels.target import Target
from lmbase.data.rows import Row
from lmbase.devices import free_memory
from lmbase.models.hub import locate_model
from lmbase.runs import read_lines
from tests import tiny
from tests.test_gpu.card import DEVICE, PRECISION, needs_cuda
from tests.test_lmbase.test_scorer import forest
from trimtab.recipe.loading import load_recipe
from trimtab.starter.model import MODELS

QUERY = {"prompt": "Tell me about tea and more.", "completion": tiny.ANSWERS["curt"]}


def test_an_evaluation_agrees_with_the_run_and_the_two_compare(recipe, command):
    trained = trimtab.run(recipe, ["train.eval_kl=true"]).metrics["eval"]
    samples = {"draws": 2, "max_new_tokens": 4}
    found = trimtab.run({"task": "evaluate", "model": "run", "samples": samples, "output": "look"}).metrics["eval"]
    assert (found["loss"], found["kl"]) == pytest.approx((-trained["chosen_token_logp"], trained["kl"]), rel=0.05)
    status, out, err = command("compare", "run", "look", "--json")
    assert (status, json.loads(out)["rows"]) == (0, 3), err


def test_generated_candidates_are_seeded_and_can_be_trained_on(recipe):
    sampling = {"task": "generate", "model": recipe["model"], "data": {"prompts": recipe["data"]["train"]}}
    sampling |= {"generation": {"n": 3, "max_new_tokens": 4, "top_p": 0.9}}
    first, again = (trimtab.run(sampling | {"output": name}).path / "generations.jsonl" for name in "ab")
    assert first.read_bytes() == again.read_bytes()
    assert all(len(set(json.loads(line)["candidates"])) > 1 for line in first.read_bytes().splitlines())
    assert trimtab.run(recipe, {"task": "sft", "data.train": str(first)}).metrics["train"]["rows"] == 9


@pytest.mark.parametrize("judge", ["reward model", "language model"])
def test_a_local_judge_gives_a_win_rate(recipe, model_folder, judge):
    config = transformers.AutoConfig.from_pretrained(model_folder, num_labels=1)
    transformers.AutoModelForSequenceClassification.from_config(config).save_pretrained("reward")
    tiny.make_tokenizer().save_pretrained("reward")
    trimtab.run(recipe)
    judging = {"judge": {"model": "reward" if judge == "reward model" else str(model_folder)}}
    look = {"task": "evaluate", "model": "run", "samples": {"draws": 0, "max_new_tokens": 4}, "output": "look"}
    assert 0 <= trimtab.run(look | judging).metrics["eval"]["win_rate"] <= 1


def test_a_classifier_and_a_local_judge_give_a_reward(recipe, model_folder):
    config = transformers.AutoConfig.from_pretrained(model_folder, id2label={0: "bad", 1: "good"}, pad_token_id=0)
    transformers.AutoModelForSequenceClassification.from_config(config).save_pretrained("classifier")
    tiny.make_tokenizer().save_pretrained("classifier")
    # The probabilities of the two labels add up to 1.
    reward = [{"classifier": "classifier", "label": label} for label in ("bad", "good")]
    reward.append({"judge": str(model_folder), "rubric": "Is kind.", "weight": 0})
    look = {"task": "evaluate", "model": model_folder, "data": {"eval": recipe["data"]["eval"]}, "output": "look"}
    found = trimtab.run(look | {"samples": {"draws": 0, "max_new_tokens": 4}, "reward": reward}).metrics["eval"]
    assert found["reward"] == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize(
    "method",
    [{}, {"fit.blend": True, "lora.r": 4}, {"method": "logra", "fit": None}],
    ids=["airrep", "blend", "logra"],
)
def test_attribution_finds_the_rows_with_the_same_answer(attribution, method):
    top = trimtab.Attributor.load(trimtab.run(attribution, method).path).select([QUERY], 4)
    assert {tiny.LESSONS[row]["Kind"] for row in top} == {"curt"}


def test_a_corpus_is_audited_and_a_contrast_is_explained_with_highlights(attribution):
    attributor = trimtab.Attributor.load(trimtab.run(attribution))
    other = next(answer for answer in tiny.ANSWERS.values() if answer != QUERY["completion"])
    [found] = attributor.explain([QUERY | {"instead_of": other}], top=2, highlight=True)
    assert all(row["completion"] == QUERY["completion"] and row["highlights"] for row in found["most"])
    assert len(found["most"]) == 2
    attributor.add(tiny.write_jsonl(Path("more.jsonl"), [QUERY, {key: f"{text}!" for key, text in QUERY.items()}]))
    copies = [row["row"] for row in attributor.audit()["rows"] if row["kind"] == "duplicate"]
    assert len(tiny.LESSONS) + 1 in copies
    run = trimtab.run({"task": "audit", "attribution": "why", "drop": 1, "output": "clean"})
    assert run.metrics["written"] == len(tiny.LESSONS) + 1


def test_a_trained_run_is_explained_indexed_and_cleaned(attribution, command):
    corpus = attribution["data"] | {"limit": 36}
    trimtab.run({"task": "sft", "model": attribution["model"], "data": corpus, "output": "tuned"})
    trimtab.run(
        attribution,
        {
            "model": "tuned",
            "data": None,
            "method": "logra",
            "fit": None,
            "labels": None,
            "encoder": None,
            "train": None,
        },
    )
    tiny.write_jsonl(Path("more.jsonl"), [QUERY | {"prompt": "Rain?"}])
    tiny.write_jsonl(Path("asked.jsonl"), [QUERY])
    for arguments in (["explain", "why", "--prompt", "Tell me about tea."], ["index", "why", "more.jsonl"]):
        status, _, err = command(*arguments)
        assert status == 0, err
    run = trimtab.run(
        {"task": "select", "attribution": "why", "queries": "asked.jsonl", "keep": 2, "output": "few"}
    )
    assert run.metrics["written"] == 2
    assert {row["completion"] for row in run.metrics["selected"]} == {QUERY["completion"]}


@needs_cuda
@pytest.mark.parametrize("way", [{}, {"lora": None}], ids=["lora", "full"])
def test_labels_are_scored_in_fp32_after_a_fine_tune_in_16_bits(recipe, way):
    settings = load_recipe(recipe, way | {"task": "sft", "train.max_steps": 1, "train.save_strategy": "no"})
    rows = [Row.of(line, (sequence,)) for line, sequence in enumerate(forest())]
    target = Target(TrainingSetup(settings, locate_model(settings.model), halves_frozen=False), rows)
    losses = target.losses(rows, rows)
    model = target.model.cpu().double().eval()
    expected = [-tiny.plain_logps(model, row.sequences[0]).mean().item() for row in rows]
    np.testing.assert_allclose(losses, expected, atol=1e-4)


def test_a_search_runs_on_local_models(model_folder, command):
    rows = [{"input": row["prompt"], "target": row["Kind"]} for row in tiny.LESSONS]
    tasks = {"source": [{"name": "kinds", "train": tiny.write_jsonl(Path("task.jsonl"), rows)}]}
    local = {"name": str(model_folder), "max_tokens": 3}
    search = {"rounds": 1, "rows": 4, "system_candidates": 1, "user_candidates": 0, "examples": 1}
    settings = {"model": local, "optimizer_model": local, "tasks": tasks, "search": search}
    run = trimtab.run({"task": "prompts", "output": "search"} | settings)
    assert run.metrics["search"]["candidates"] >= 1
    assert read_lines(run, "lineage.jsonl")[-1]["kind"] == "examples"
    place = run.record["paths"]["base"]
    assert (place["device"].split(":")[0], place["precision"]) == (DEVICE.type, PRECISION)
    assert command("chat", "search", "--max-new-tokens", "3", stdin="tea\n")[0] == 0


def test_prompts_are_tested_on_several_local_models(model_folder):
    rows = [{"input": row["prompt"], "target": row["Kind"]} for row in tiny.LESSONS]
    small = {"tasks.unseen.0.test": tiny.write_jsonl(Path("task.jsonl"), rows), "evaluation.rows": 2}
    copy = shutil.copytree(model_folder, "copy")
    run = trimtab.run("test-prompts", small | {"model.name": model_folder, "other_models": [copy]})
    assert run.record["paths"]["other_models.0"]["device"].split(":")[0] == DEVICE.type
    # Both have the same weights.
    replies = [answer["reply"] for answer in read_lines(run, "answers.jsonl")]
    assert replies[:6] == replies[6:]


def test_a_local_model_answers_conversations_with_tools_and_examples():
    tiny.make_model().save_pretrained("model")
    tiny.make_tokenizer(tiny.WITH_TOOLS).save_pretrained("model")
    chats = [[{"role": "user", "content": word}, {"role": "assistant", "content": "No."}] for word in tiny.WORDS]
    rows = [{"messages": chat, "shop": "bread"} for chat in chats]
    task = trimtab.Task("chats", test=rows[2:], examples=rows[:2], tools=[{"name": "look"}])
    search = trimtab.MetaSPO({"name": "model", "max_tokens": 3}, rounds=0)
    assert len(search.run(task, system_prompt="Sell {shop}.").answers) == 10


def test_a_pipeline_sweeps_and_trains_on_from_the_winner(recipe):
    base = {key: value for key, value in recipe.items() if key != "output"} | {"train": {"max_steps": 2}}
    sweep = {"task": "sweep", "recipe": base | {"task": "sft"}, "space": {"train.learning_rate": [1e-6, 3e-3]}}
    stages = {"search": sweep | {"minimize": "eval.loss"}, "prefer": base | {"model": "stage:search"}}
    run = trimtab.run({"task": "pipeline", "stages": stages, "output": "all"})
    assert trimtab.Run(run.path / "search").winner.record["recipe"]["train"]["learning_rate"] == 3e-3
    assert trimtab.Run(run.path / "prefer").record["paths"]["precision"] == PRECISION


def test_bilevel_gives_the_larger_weight_to_the_source_that_is_like_the_held_out_rows(model_folder):
    files = [
        str(tiny.write_jsonl(Path(f"{at}.jsonl"), [{"prompt": f"Say {n}.", "completion": text} for n in range(8)]))
        for at, text in enumerate(("aaaa", "zzzz"))
    ]
    held_out = tiny.write_jsonl(Path("target.jsonl"), [{"prompt": "Say it.", "completion": "aaaa"}])
    base = {"task": "sft", "model": str(model_folder), "data": {"train": files, "eval": str(held_out)}}
    base |= {"train": {"learning_rate": 3e-3, "per_device_train_batch_size": 16, "max_steps": 3}}
    space = {f"data.train.{at}.weight": {"low": 0.01, "high": 1} for at in range(2)}
    search = {"method": "bilevel", "space": space, "trials": 3, "minimize": "eval.loss", "output": "mixture"}
    run = trimtab.run({"task": "sweep", "recipe": base | {"samples": {"count": 0}}} | search)
    assert run.metrics["trials"][-1]["values"]["data.train.0.weight"] > 0.5
    assert run.winner.record["paths"]["precision"] == PRECISION


def test_init_chooses_a_model_that_fits_this_gpu(recipe, command):
    status, out, err = command("init", recipe["data"]["train"])
    assert not status, err
    Path("first.yaml").write_text(out, encoding="utf-8")
    chosen = load_recipe("first.yaml")
    needs = {(own.name, own.is_quantized): own.gigabytes for own in MODELS}
    assert "fit this GPU" in out
    assert 0 < needs[chosen.model, chosen.quant is not None] <= free_memory(torch.device(DEVICE)) / 2**30

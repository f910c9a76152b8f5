"""`task: generate`, from a recipe to the runs that train on its output."""

import json
import math
from itertools import combinations
from pathlib import Path
from statistics import fmean, stdev

import pytest
import torch
import transformers
from scipy.stats import t as student

import trimtab
from align.generate import job
from align.generate.output import GenerationsFile
from align.generate.summary import best_of
from lmbase.chat.local import LocalModel
from lmbase.data.messages import turn
from lmbase.data.rows import PREFERENCES
from lmbase.data.tables import Table
from lmbase.errors import InputError
from tests import tiny
from tests.server import completion, fault, message
from trimtab.recipe import bundled, yaml_text
from trimtab.recipe.loading import load_recipe
from trimtab.running import prepare_job

ROWS = [{"id": at, "question": f"Tell me about {word}.", "answer": word} for at, word in enumerate(tiny.WORDS)]
CHECKS = "def length(reply, row):\n    return len(reply) + row['id']\n"


@pytest.fixture
def recipe(model_folder):
    Path("checks.py").write_text(CHECKS)
    return {
        "task": "generate",
        "model": str(model_folder),
        "data": {"prompts": str(tiny.write_jsonl(Path("rows.jsonl"), ROWS))},
        "generation": {"n": 4, "max_new_tokens": 4},
        "reward": "checks.py:length",
        "output": "run",
    }


@pytest.fixture
def sampled(monkeypatch):
    """The requests that reach a local model."""
    reply, found = LocalModel.reply, []
    monkeypatch.setattr(
        LocalModel, "reply", lambda self, asked, how: found.extend(asked) or reply(self, asked, how)
    )
    return found


def written(output="run"):
    return [json.loads(line) for line in Path(output, "generations.jsonl").read_bytes().splitlines()]


def test_every_row_is_written_in_order_with_its_fields_and_scores(recipe, command, real_charts):
    rows = [
        *ROWS[:5],
        {"id": 5, "question": " "},
        ROWS[6] | {"Scores": [1], "input_scores": 2, "candidates": "<b>"},
    ]
    tiny.write_jsonl(Path("rows.jsonl"), rows)
    status, out, err = command("check", "r.yaml")
    assert (status, "Tell me about tea.<|end|>" in out, "24 to the model" in out) == (0, True, True), err
    status, out, err = command("run", "r.yaml")
    assert (status, "Wrote 7 rows with 24 candidates" in out, "Generating: 28/28" in err) == (0, True, True), err
    *plain, unusable, renamed = found = written()
    assert [{name: own[name] for name in ROWS[0]} for own in plain] == ROWS[:5]
    assert (unusable["candidates"], unusable["generated"]["error"][:19]) == ([], "the prompt is empty")
    assert [renamed[f"input_{name}"] for name in ("input_Scores", "scores", "candidates")] == [[1], 2, "<b>"]
    assert all(own["scores"] == [len(text) + own["id"] for text in own["candidates"]] for own in found)
    assert all(len(set(own["candidates"])) == 4 for own in plain)
    means, metrics = [fmean(own["scores"]) for own in found if own["scores"]], trimtab.Run("run").metrics["eval"]
    reach = student.ppf(0.975, 5) * stdev(means) / math.sqrt(6)
    assert metrics["reward_interval"] == pytest.approx([fmean(means) - reach, fmean(means) + reach])
    assert metrics["best_reward"] == pytest.approx(fmean(max(own["scores"]) for own in found if own["scores"]))
    assert "Reward of the best of 4" in Path("run/report.html").read_text()
    trimtab.run(recipe | {"output": "again"})
    assert "only generated answers" in command("compare", "run", "again")[2]


def test_best_of_n_is_the_mean_over_all_subsets():
    scores = [0.5, 3, -1, 3, 2]
    for size in range(1, 6):
        assert best_of(scores, size) == pytest.approx(fmean(map(max, combinations(scores, size))))


@pytest.mark.parametrize("kind", ["llama", "lfm2"], ids=["packed", "padded"])
def test_only_the_recipe_decides_how_a_base_model_continues_plain_text(recipe, kind):
    model, tokenizer = tiny.make_model(kind), tiny.make_tokenizer(None)
    model.generation_config = transformers.GenerationConfig(do_sample=True, top_k=1, repetition_penalty=9.0)
    model.save_pretrained("base")
    tokenizer.save_pretrained("base")
    tiny.write_jsonl(Path("rows.jsonl"), [{"id": 0, "prompt": "Tell me about"}])
    ids = tokenizer.encode("Tell me about")
    chances, tokens = model(torch.tensor([ids])).logits[0, -1].softmax(-1).sort(descending=True)
    words = [tokenizer.decode([token], skip_special_tokens=True) for token in tokens]

    def first_tokens(output, **settings):
        generation = {"n": 40, "max_new_tokens": 1} | settings
        trimtab.run(recipe | {"model": "base", "generation": generation, "output": output})
        return set(written(output)[0]["candidates"])

    assert first_tokens("two", top_k=2) == set(words[:2])
    assert first_tokens("three", top_p=chances[:2].sum().item() + 1e-4) == set(words[:3])
    assert first_tokens("all") - set(words[:50])
    assert written("all")[0]["generated"]["finish_reasons"].count("length") > 30


def test_samples_depend_on_the_seed_and_not_on_batches_or_interruptions(recipe, monkeypatch, sampled):
    trimtab.run(recipe | {"output": "whole"})
    trimtab.run(recipe | {"output": "other", "seed": 1})
    assert written("other")[0]["candidates"] != written("whole")[0]["candidates"]
    monkeypatch.setattr(job, "_FIRST_BATCH", 4)
    append = GenerationsFile.append

    def killed(self, rows):
        append(self, rows)
        if self.rows == 7:
            self.path.write_bytes(self.path.read_bytes()[:-30])
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(GenerationsFile, "append", killed)
        with pytest.raises(KeyboardInterrupt):
            trimtab.run(recipe)
    with pytest.raises(InputError, match=r"generation\.n: was 4"):
        trimtab.run(recipe, ["generation.n=2"])
    training = {"task": "sft", "model": recipe["model"], "data": {"train": "run"}, "output": "sft"}
    with pytest.raises(InputError, match="Name its rows"):
        trimtab.run(training)
    sampled.clear()
    trimtab.run(recipe)
    assert len(sampled) == 5 * 4
    assert Path("run/generations.jsonl").read_bytes() == Path("whole/generations.jsonl").read_bytes()
    assert '"event": "resumed"' in Path("run/log.jsonl").read_text()


def test_an_error_in_the_reward_loses_no_sample_and_the_fixed_reward_scores_every_row(recipe, sampled):
    Path("checks.py").write_text("def length(reply, row):\n    return 1 / (row['id'] - 9)\n")
    with pytest.raises(InputError, match="ZeroDivisionError"):
        trimtab.run(recipe)
    assert len(written()) == 4
    [doubt] = Table.read(str(Path("run/generations.jsonl").resolve()), None, {}, (PREFERENCES,)).doubts
    assert "has not finished" in doubt
    Path("checks.py").write_text(CHECKS)
    trimtab.run(recipe)
    assert len(sampled) == len(ROWS) * 4
    assert [own["scores"][0] - len(own["candidates"][0]) for own in written()] == list(range(12))


def test_a_server_gets_the_settings_and_its_failures_are_accounted_for(recipe, server):
    def answer(body):
        asked = body["messages"][-1]["content"]
        if "rain" in asked:
            return fault(400, "blocked", "content_filter")
        return completion(f"No {len(server.bodies)}", "length" if "tea" in asked else "stop")

    server.answer = answer
    recipe |= {"model": {"name": "big", "base_url": server.url, "concurrency": 1}, "system_prompt": "Be brief."}
    recipe["generation"] = {"n": 2, "temperature": 0.5, "top_p": 0.9}
    with pytest.raises(InputError, match=r"1 of 12 rows got no answer\. On line 2"):
        trimtab.run(recipe, ["data.max_dropped=0"])
    metrics = trimtab.run(recipe).metrics
    assert len(server.bodies) == 24 + 2  # Only the failed row was asked again.
    messages = [turn("system", "Be brief."), turn("user", ROWS[0]["question"])]
    assert server.bodies[0] == {
        "model": "big",
        "messages": messages,
        "max_tokens": 256,
        "temperature": 0.5,
        "top_p": 0.9,
    }
    tea, rain, *_ = written()
    assert (tea["candidates"], tea["generated"]["finish_reasons"]) == (["No 1", "No 2"], ["length"] * 2)
    assert (rain["candidates"], rain["scores"], metrics["failed_rows"][0]["line"]) == ([None] * 2, [None] * 2, 2)


@pytest.mark.parametrize("prompt", ["Tea?", [turn("user", "Tea?")]], ids=["text", "messages"])
def test_rewards_get_the_input_row_in_generate_and_in_an_evaluation_of_its_output(recipe, server, prompt):
    given = []

    def spy(prompts, completions, **_):
        given.extend(zip(prompts, completions, strict=True))
        return [0] * len(prompts)

    server.answer = lambda body: completion(" No\n")
    tiny.write_jsonl(Path("rows.jsonl"), [{"prompt": prompt, "target": "Yes"}])
    shared = {"model": {"name": "m", "base_url": server.url}, "reward": [spy, "exact"]}
    trimtab.run(recipe | shared | {"generation": {}, "system_prompt": "Be brief." if prompt == "Tea?" else None})
    evaluation = {"task": "evaluate", "samples": {"draws": 0}, "output": "eval"} | shared
    # The only candidate is the answer that is given again, and it is wrong.
    assert trimtab.run(evaluation | {"data": {"eval": "run/generations.jsonl"}}).metrics["eval"]["reward"] == 0
    trimtab.run(evaluation | {"data": {"eval": "rows.jsonl"}, "output": "input"})
    assert given == [(prompt, " No\n" if prompt == "Tea?" else [turn("assistant", "No")])] * 3


def test_the_output_is_strict_json_with_feedback_and_refusals(recipe, server):
    server.script = [message(refusal="I cannot.")]
    Path("rows.jsonl").write_text('{"prompt": "Tea?", "size": NaN, "limits": [-Infinity, "NaN"]}')
    settings = {"model": {"name": "m", "base_url": server.url}, "generation": {}}
    metrics = trimtab.run(recipe | settings | {"reward": lambda reply, row: (1, "Fine.")}).metrics
    [row] = written()
    assert (row["size"], row["limits"]) == (None, ["-Infinity", "NaN"])
    assert (row["generated"]["feedback"], row["generated"]["refused"]) == (["Fine."], [True])
    assert metrics["warnings"][0].startswith("1 of 1 candidates are refusals")


TOOLS = "{% if tools %}<|start|>tools\n{{ tools | tojson }}<|end|>{% endif %}" + tiny.CHATML
HISTORY = [turn("system", "Hi"), turn("user", "rain"), turn("assistant", "salt"), turn("user", "Tea?")]


@pytest.mark.parametrize(
    ("fields", "settings", "template"),
    [
        ({"messages": [*HISTORY, turn("assistant", "Own.")], "tools": [{"name": "f"}]}, {}, TOOLS),
        ({"messages": HISTORY}, {"system_prompt": "Be brief."}, tiny.CHATML),
        ({"input": "tea", "target": "Own."}, {"data.prompt_template": "On {input}."}, tiny.CHATML),
        ({"q": "Tea?", "completion": "Own.", "label": False}, {"data.columns": {"prompt": "q"}}, None),
        ({"prompt": "Tea?", "completion": "Own."}, {"data.verbatim": True}, tiny.CHATML),
        ({"question": "Tea?", "answer": "Own."}, {}, None),
    ],
)
def test_training_sees_the_prompt_that_was_sampled_from(recipe, sampled, fields, settings, template):
    tiny.make_model().save_pretrained("model")
    (tokenizer := tiny.make_tokenizer(template)).save_pretrained("model")
    tiny.write_jsonl(Path("rows.jsonl"), [fields | {"id": 0}])
    trimtab.run(recipe | {"model": "model"}, settings)
    [row] = written()
    row["candidates"] = [" rain", " salt", " boats", " fish"]  # A random model's text may not tokenize back.
    tiny.write_jsonl(Path("edited.jsonl"), [row | {"scores": [0, 1, 2, 1]}])
    for task in ("sft", "bpo", "kto"):
        data = {"train": "edited.jsonl", "eval_fraction": 0}
        [trained] = prepare_job(
            load_recipe({"task": task, "model": "model", "data": data, "output": task})
        ).data.train
        best = trained.sequences[0]
        assert tuple(best.prompt) == sampled[0].tokens
        assert tokenizer.decode(best.ids[best.loss_mask], skip_special_tokens=True).strip() == "boats"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"generation.temperature": 0}, "all 4 candidates would be equal"),
        ({"generation": {"temperature": 0, "top_p": 0.5}}, "`generation.top_p` has no effect"),
        ({"model": {"name": "a/b", "max_tokens": 5}}, "Set `generation.max_new_tokens`"),
        (
            {"model": {"name": "a", "base_url": "http://localhost/v1"}, "data.max_length": 9},
            "tokenizes the prompts",
        ),
        ({"data": {"train": "rows.jsonl"}}, "Did you mean `prompts`"),
        ({"data.label_threshold": 1}, "belongs in the recipe that trains"),
        ({"reward": "exact", "data.prompt_template": "{id}", "data.columns": {"ignore": "answer"}}, "no answer"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(recipe, settings, message):
    with pytest.raises(InputError, match=message):
        trimtab.run(recipe, settings)
    assert not Path("run").exists()


@pytest.mark.parametrize("name", ["rejection-sampling", "distillation", "iterated-bpo"])
def test_the_bundled_pipelines_run_when_made_tiny(name, model_folder):
    text = bundled.text_of(name)
    for model in ("360M-Instruct", "135M-Instruct", "135M"):
        text = text.replace(f"HuggingFaceTB/SmolLM2-{model}", str(model_folder))
    Path("tiny.yaml").write_text(text)
    Path("checks.py").write_text("def length(reply, row):\n    return len(reply)\n")
    small, stages = {}, yaml_text.parse(text, name)[0]["stages"]
    for key, stage in stages.items():
        own = {"data.limit": 4, "generation.max_new_tokens": 3} if stage["task"] == "generate" else {}
        own |= {"reward": "checks.py:length"} if "reward" in stage else {}  # A random model is never right.
        own |= {"task_rows": 2} if stage["task"] == "evaluate" else {}
        small |= {f"stages.{key}.{setting}": value for setting, value in own.items()}
    found = list(trimtab.run("tiny.yaml", small).metrics["stages"].values())
    assert found[1]["train"]["rows"] + found[1]["eval"]["rows"] == found[0]["counts"]["rows"]

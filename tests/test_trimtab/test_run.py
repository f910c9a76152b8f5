import json
import math
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from datasets import Dataset
from peft import AutoPeftModelForCausalLM, PeftModel
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig

import trimtab
from align.job import prepare
from align.training.callbacks import saving
from lmbase.data.messages import Text
from lmbase.data.rendering import Renderer
from lmbase.data.templates import Template
from lmbase.models import fourbit
from lmbase.runs import writing
from tests import tiny
from trimtab import InputError, TrainingError
from trimtab.recipe import bundled
from trimtab.recipe.loading import load_recipe

WAYS = {"full": {"lora": None}, "lora": {}, "qlora": {"quant.method": "nf4"}}
HALO = {"quant.method": "halo"}


def log_of(run, event="step"):
    entries = map(json.loads, (Path(run.path) / "log.jsonl").read_text().splitlines())
    return [entry for entry in entries if entry["event"] == event]


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock"}


def load_without_trimtab(run):
    if run.record["paths"]["quant"] == "nf4":
        base = AutoModelForCausalLM.from_pretrained(
            run.record["recipe"]["model"], quantization_config=fourbit.nf4(torch.float32)
        )
        fourbit.keep_trainable(base)
        return PeftModel.from_pretrained(base, run.model_path)
    loader = AutoPeftModelForCausalLM if "lora" in run.record["recipe"] else AutoModelForCausalLM
    return loader.from_pretrained(run.model_path)


def chosen_logp(figures):
    return figures.get("chosen_token_logp", figures.get("good_token_logp", -figures["loss"]))


def held_out_logp(run):
    """The chosen answers' mean token log-probability under the saved model."""
    model, renderer = (
        load_without_trimtab(run),
        Renderer(Template(AutoTokenizer.from_pretrained(run.model_path)), None),
    )
    rows = [renderer.render(1, Text(pair["prompt"], (pair["chosen"],)))[0] for pair in tiny.PAIRS[9:]]
    return torch.cat([tiny.plain_logps(model, row.sequences[0]) for row in rows]).mean().item()


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("task", ["sft", "bpo"])
def test_a_run_learns_and_saves_the_model_that_its_figures_describe(recipe, task, way):
    run = trimtab.run(recipe, {"task": task} | WAYS[way])
    before, after = run.metrics["before"], run.metrics["eval"]
    assert after["loss"] < before["loss"]
    assert held_out_logp(run) == pytest.approx(chosen_logp(after), abs=1e-4)
    assert [entry["step"] for entry in log_of(run)] == [1, 2, 3]
    if task == "bpo":
        assert log_of(run)[0]["loss"] == pytest.approx(math.log(2), abs=1e-4)
        # Wilson's lower bound for n of n is n / (n + z^2).
        assert [after["accuracy"], *after["accuracy_interval"]] == pytest.approx(
            [1, 3 / (3 + 1.96**2), 1], abs=1e-4
        )
        assert run.record["step_zero"]["margin"] < 1e-4 < run.record["step_zero"]["gradient_norm"]


@pytest.mark.parametrize(
    ("first", "second"),
    [("lora", "lora"), ("lora", "full"), ("full", "lora"), ("qlora", "qlora"), ("qlora", "full")],
)
def test_a_run_continues_from_exactly_where_an_earlier_one_ended(recipe, first, second):
    earlier = trimtab.run(recipe, {"task": "sft", "output": "first"} | WAYS[first])
    run = trimtab.run(recipe, {"model": "first"} | WAYS[second])
    assert run.metrics["before"]["chosen_token_logp"] == pytest.approx(-earlier.metrics["eval"]["loss"], abs=1e-4)
    assert log_of(run)[0]["loss"] == pytest.approx(math.log(2), abs=1e-4)
    if second != "qlora":
        assert held_out_logp(run) == pytest.approx(run.metrics["eval"]["chosen_token_logp"], abs=1e-4)


def test_an_adapter_is_not_continued_in_another_shape(recipe):
    trimtab.run(recipe, {"output": "first"})
    with pytest.raises(InputError, match=r"`lora\.r` is 8, but this run continues"):
        trimtab.run(recipe, {"model": "first", "lora.r": 8})


def test_the_saved_recipe_repeats_the_run(recipe):
    run = trimtab.run(recipe)
    again = trimtab.run(run.path / "recipe.yaml", ["output=again"])
    assert again.metrics["eval"] == run.metrics["eval"]
    assert {path.name for path in run.path.iterdir()} - {".lock"} == {
        "report.html",
        "rows.jsonl",
        "trained_prompts.txt",
        *("recipe.yaml", "run.json", "metrics.json", "log.jsonl", "checkpoints", "model"),
    }


def assert_same_end(run, unbroken):
    [ours], [theirs] = (list(each.model_path.glob("*.safetensors")) for each in (run, unbroken))
    torch.testing.assert_close(load_file(ours), load_file(theirs), rtol=0, atol=0)
    for name in ("step", "loss", "num_tokens"):
        assert [entry[name] for entry in log_of(run)] == [entry[name] for entry in log_of(unbroken)]
    assert run.metrics["eval"] == unbroken.metrics["eval"]
    assert run.metrics["train"]["loss"] == unbroken.metrics["train"]["loss"]


@pytest.mark.parametrize(
    ("step", "changes"),
    [
        (2, {}),
        (3, WAYS["full"]),
        (4, WAYS["qlora"]),
        (6, {}),
        (1, HALO),
        (4, HALO | WAYS["full"]),
        (5, {"task": "sft", "lora.dropout": 0.3}),
        (3, {"train.gradient_accumulation_steps": 2, "train.eval_steps": 1}),
        (2, {"train.max_steps": 2}),
        (2, {"model": "earlier"}),
    ],
)
def test_an_interrupted_run_ends_where_an_unbroken_one_does(recipe, interrupt, monkeypatch, step, changes):
    if "model" in changes:
        trimtab.run(recipe, {"task": "sft", "output": "earlier"})
    changes = changes | {"train.num_train_epochs": 2}
    unbroken = trimtab.run(recipe, changes | {"output": "unbroken"})
    monkeypatch.setenv("TRIMTAB_CACHE", "cold")
    interrupt(step)
    with pytest.raises(KeyboardInterrupt):
        trimtab.run(recipe, changes)
    run = trimtab.run(recipe, changes)
    assert [entry["step"] for entry in log_of(run, "resumed")] == [step]
    assert_same_end(run, unbroken)


@pytest.mark.parametrize("kind", ["gpt_neox", "mixtral"])
def test_weights_that_the_hub_knows_by_other_names_are_resumed(recipe, interrupt, tokenizer, kind):
    tiny.make_model(kind).save_pretrained("base")
    tokenizer.save_pretrained("base")
    changes = {"task": "sft", "model": "base", "lora": None}
    unbroken = trimtab.run(recipe, changes | {"output": "unbroken"})
    interrupt(2)
    with pytest.raises(KeyboardInterrupt):
        trimtab.run(recipe, changes)
    assert_same_end(trimtab.run(recipe, changes), unbroken)


def test_a_resumed_run_takes_up_a_new_interval(recipe, interrupt):
    recipe["train"]["num_train_epochs"] = 2
    interrupt(1)
    with pytest.raises(KeyboardInterrupt):
        trimtab.run(recipe)
    run = trimtab.run(recipe, {"train.save_steps": 2})
    assert [entry["step"] for entry in log_of(run, "checkpoint")][-3:] == [2, 4, 6]


def test_a_finished_run_is_not_passed_off_as_one_of_new_starting_weights(recipe, tokenizer):
    tiny.make_model().save_pretrained("base")
    tokenizer.save_pretrained("base")
    trimtab.run(recipe, {"model": "base"})
    tiny.make_model(seed=1).save_pretrained("base")
    with pytest.raises(InputError, match=r"the weights in .*base changed"):
        trimtab.run(recipe, {"model": "base"})


@pytest.mark.parametrize("file", ["trainer_state.json", "optimizer.pt", "adapter_model.safetensors"])
def test_a_checkpoint_or_log_cut_short_is_passed_over(recipe, interrupt, file):
    recipe["train"]["save_steps"] = 1
    unbroken = trimtab.run(recipe, {"output": "unbroken"})
    interrupt(2)
    with pytest.raises(KeyboardInterrupt):
        trimtab.run(recipe)
    for path in (Path("run/checkpoints/checkpoint-2") / file, Path("run/log.jsonl")):
        path.write_bytes(path.read_bytes()[:-30])
    run = trimtab.run(recipe)
    assert log_of(run, "resumed")[0]["step"] == 1
    assert_same_end(run, unbroken)


def test_checkpoints_are_written_by_time_without_being_asked_for(recipe, monkeypatch):
    monkeypatch.setattr(saving, "_SAVE_SECONDS", 0)
    assert log_of(trimtab.run(recipe), "checkpoint")[0]["step"] == 1


def test_a_resume_is_refused_with_the_difference_but_may_change_its_token_budget(recipe, interrupt):
    interrupt(1)
    with pytest.raises(KeyboardInterrupt):
        trimtab.run(recipe)
    before = snapshot("run")
    with pytest.raises(InputError, match=r"an unfinished run.*\n  loss.beta: was 0.1, is 0.2\n"):
        trimtab.run(recipe, ["loss.beta=0.2"])
    with pytest.raises(InputError, match="has not finished"):
        trimtab.run(recipe, {"model": "run", "output": "next"})
    assert snapshot("run") == before
    assert trimtab.run(recipe, ["train.token_budget=20"]).status == "finished"


def test_a_finished_run_is_returned_untouched_and_never_overwritten(recipe):
    first = trimtab.run(recipe)
    before = snapshot(first.path)
    assert trimtab.run(recipe).metrics == first.metrics
    tiny.write_jsonl(Path("train.jsonl"), [*tiny.PAIRS[:8], tiny.PAIRS[8] | {"chosen": "Yes"}])
    with pytest.raises(InputError, match=r"a finished run.*\n  data.train: the rows changed"):
        trimtab.run(recipe)
    assert snapshot(first.path) == before


def test_a_folder_in_use_or_with_other_files_is_refused(recipe):
    with writing(Path("run")), pytest.raises(InputError, match="Another process"):
        trimtab.run(recipe)
    with pytest.raises(InputError, match="exists and is not a run"):
        trimtab.run(recipe, ["output=."])


def test_a_newer_format_is_refused(recipe):
    Path("run").mkdir()
    Path("run/run.json").write_text('{"format_version": 2}')
    with pytest.raises(InputError, match="newer Trimtab"):
        trimtab.run(recipe)


def test_divergence_fails_the_run_and_keeps_its_checkpoints(recipe):
    wild = {"lora": None, "loss.divergence": "lsif", "train.learning_rate": 1e30, "train.save_steps": 1}
    with pytest.raises(TrainingError, match="not finite after 1 steps"):
        trimtab.run(recipe, wild)
    assert trimtab.Run("run").status == "failed"
    assert Path("run/checkpoints/checkpoint-1/model.safetensors").exists()
    assert not Path("run/model").exists()


def test_a_failed_run_without_a_checkpoint_may_start_again_changed(recipe):
    with pytest.raises(InputError, match="Did you mean `q_proj`"):
        trimtab.run(recipe, ["lora.target_modules=[qproj]"])
    assert (
        trimtab.run(recipe, ["lora.target_modules=[q_proj]"]).record["paths"]["trainable_weights"]
        == 2 * 2 * 64 * 4
    )


def test_falling_chosen_answers_are_warned_of(recipe, capsys):
    trimtab.run(recipe, {"train.learning_rate": 3.0})
    assert "may be degenerating" in capsys.readouterr().err


@pytest.mark.parametrize("tied", [True, False])
def test_lora_trains_the_chat_tokens_that_a_base_model_never_saw(recipe, tokenizer, tied):
    model = tiny.make_model(tie_word_embeddings=tied)
    for table in (model.get_input_embeddings(), model.get_output_embeddings()):
        table.weight.data[2:4] = table.weight.data[-1]  # <|start|> and <|end|>, like an unused row
    model.save_pretrained("base")
    tokenizer.save_pretrained("base")
    run = trimtab.run(recipe, {"task": "sft", "model": "base"})
    logits = load_without_trimtab(run)(torch.tensor([[0, 9]])).logits[0, -1]
    assert logits[3] != logits[-1]
    assert held_out_logp(run) == pytest.approx(-run.metrics["eval"]["loss"], abs=1e-4)
    assert 3 in GenerationConfig.from_pretrained(run.model_path).eos_token_id


def test_a_base_model_is_saved_with_the_plain_template_that_it_learned(recipe):
    tiny.make_model("gpt2").save_pretrained("base")
    tiny.make_tokenizer(template=None).save_pretrained("base")
    tiny.write_jsonl(Path("alpaca.jsonl"), [{"instruction": word, "output": "Yes"} for word in tiny.WORDS])
    run = trimtab.run(recipe, {"task": "sft", "model": "base", "data": {"train": "alpaca.jsonl"}})
    saved = AutoTokenizer.from_pretrained(run.model_path)
    asked = saved.apply_chat_template(
        [{"role": "user", "content": "tea"}], add_generation_prompt=True, tokenize=False
    )
    assert asked == "<s>User: tea\n\nAssistant:"
    assert len(run.record["data"]["train"]["held_out"]) == run.metrics["eval"]["rows"] == 1


def test_hub_data_is_read_at_the_commit_that_the_run_records(recipe, monkeypatch):
    asked = []
    monkeypatch.setattr(
        "lmbase.models.hub.dataset_info", lambda name, revision: SimpleNamespace(sha=revision or f"c{len(asked)}")
    )
    monkeypatch.setattr(
        "datasets.load_dataset",
        lambda name, config, split, revision: (
            asked.append((name, split, revision)) or Dataset.from_list(tiny.PAIRS)
        ),
    )
    for _ in range(2):
        run = trimtab.run(recipe, {"data": {"train": "org/pairs"}})
    assert set(asked) == {("org/pairs", "train", "c0")}
    assert run.record["recipe"]["data"]["train"] == {"dataset": "org/pairs", "split": "train", "revision": "c0"}


def test_a_models_own_code_runs_only_when_the_recipe_asks(recipe, tokenizer):
    tiny.make_model().save_pretrained("custom")
    tokenizer.save_pretrained("custom")
    config = json.loads(Path("custom/config.json").read_text())
    config |= {"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}
    Path("custom/config.json").write_text(json.dumps(config))
    Path("custom/mine.py").write_text("open('ran', 'w')")
    with pytest.raises(InputError, match="trust_remote_code: true"):
        trimtab.run(recipe, {"model": "custom"})
    assert not Path("ran").exists()


def test_an_encoder_is_not_taken_for_a_causal_model(recipe):
    AutoConfig.for_model("bert").save_pretrained("bert")
    with pytest.raises(InputError, match="not a causal language model"):
        trimtab.run(recipe, {"model": "bert"})


@pytest.mark.parametrize(
    "name", [name for name in bundled.summaries() if load_recipe(name).task in ("sft", "bpo", "kto")]
)
def test_every_bundled_tuning_recipe_runs_when_made_tiny(name, recipe):
    small = {key: recipe[key] for key in ("model", "samples")} | {"train.max_steps": 2, "train.warmup_steps": 0}
    if name.startswith("gpu-"):
        small |= {"data.train": recipe["data"]["train"], "data.eval": recipe["data"]["eval"]}
    few = {"data.limit": 40, "data.eval_limit": 8} if name == "kto" else {"data.limit": 8, "data.eval_limit": 2}
    run = trimtab.run(name, small | few | {"data.chat_template": None})
    assert run.path == Path("runs", name).resolve()
    assert run.metrics["train"]["steps"] == 2
    # Loaded without Trimtab, the saved model must give the held-out rows the log-probability that is reported.
    job = prepare(load_recipe(run.path / "recipe.yaml"), {})
    saved, start = load_without_trimtab(run), AutoModelForCausalLM.from_pretrained(recipe["model"])
    good = [row.sequences[0] for row in job.data.eval if row.answers[0].label is not False]
    after, before = (
        torch.cat([tiny.plain_logps(model, sequence) for sequence in good]).mean().item()
        for model in (saved, start)
    )
    rounding = 0.1 if run.record["paths"]["quant"] == "halo" else 2e-4
    assert chosen_logp(run.metrics["eval"]) == pytest.approx(after, abs=rounding)
    assert after != before


def test_a_finished_run_stands_when_a_later_release_has_more_keys_or_other_processes_look(recipe):
    file = trimtab.run(recipe).path / "run.json"
    record = json.loads(file.read_text()) | {"processes": 4}
    del record["recipe"]["train"]["koala"], record["recipe"]["loss"]["kl_rate"]
    file.write_text(json.dumps(record))
    assert trimtab.run(recipe).record == record


def test_a_run_that_began_uncompiled_resumes_uncompiled(recipe, interrupt, monkeypatch):
    interrupt(1)
    with pytest.raises(KeyboardInterrupt):
        trimtab.run(recipe)
    monkeypatch.setattr("align.training.budgeting._LONG_RUN", {"cpu": 0})
    assert "compiled" not in trimtab.run(recipe).record["paths"]


@pytest.mark.slow
def test_a_compiled_run_resumes_to_the_weights_of_an_unbroken_one(recipe, interrupt):
    unbroken = trimtab.run(recipe, {"train.compile": True, "output": "unbroken"})
    interrupt(1)
    with pytest.raises(KeyboardInterrupt):
        trimtab.run(recipe, {"train.compile": True})
    run, uncompiled = trimtab.run(recipe, {"train.compile": True}), trimtab.run(recipe, {"output": "uncompiled"})
    assert run.record["paths"]["compiled"]
    for other in (unbroken, uncompiled):
        assert run.metrics["eval"]["margin"] == pytest.approx(other.metrics["eval"]["margin"], rel=1e-3)

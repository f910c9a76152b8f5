import json
import os
import re
import shutil
import signal
from pathlib import Path

import peft
import pytest
import torch
import transformers
from huggingface_hub import ModelCard

import trimtab
from align.export import verifying
from lmbase.models import streamed
from quant.linear import exact
from tests import families, tiny

IDS = torch.arange(4, 40)[None]
ASKED = [{"role": "user", "content": "tea"}]


@pytest.mark.parametrize(
    ("overrides", "within"),
    [
        ({}, 1e-4),
        ({"lora": None}, 1e-4),
        ({"quant.method": "nf4"}, 1e-4),
        ({"quant.method": "halo"}, 0.15),
        ({"quant.method": "halo", "lora": None}, 0.15),
    ],
    ids=["lora", "full", "qlora", "halo-lora", "halo-full"],
)
def test_plain_transformers_loads_an_export_as_the_model_that_was_in_training(
    command, recipe, trainers, overrides, within
):
    trimtab.run(recipe, {"train.learning_rate": 0.02} | overrides)
    status, out, _ = command("export", "run", "--to", "out")
    exported = transformers.AutoModelForCausalLM.from_pretrained("out")
    with torch.no_grad():
        ours, theirs, start = (
            model.eval()(IDS).logits
            for model in (exported, trainers[0].model, tiny.make_model(hidden_size=64, intermediate_size=64))
        )
    assert not status
    assert tiny.distance(ours, theirs) < within < tiny.distance(start, theirs) / 2
    if overrides == {"quant.method": "halo"}:
        with torch.no_grad(), exact(trainers[0].model):
            assert tiny.distance(ours, trainers[0].model(IDS).logits) < 1e-4
    assert not hasattr(exported.config, "quantization_config")
    assert (
        ("HALO" in out) == ("against_halo" in json.loads(Path("out/export.json").read_text())) == (within > 1e-3)
    )


def test_an_export_has_its_stop_tokens_a_card_and_a_system_prompt_that_stays_text(command, recipe, tokenizer):
    system = 'Say "{{ 7*7 }}" {% endif %} \\n ``` é\n😀\r\t'
    trimtab.run(recipe)
    assert not command("export", "run", "--to", "deep/out", "--system", system, "--dtype", "bfloat16")[0]
    saved = transformers.AutoTokenizer.from_pretrained("deep/out")
    own = [{"role": "system", "content": "salt"}, *ASKED]
    for given, meant in ((ASKED, [{"role": "system", "content": system}, *ASKED]), (own, own)):
        assert saved.apply_chat_template(given)["input_ids"] == tokenizer.apply_chat_template(meant)["input_ids"]
    model, card = (
        transformers.AutoModelForCausalLM.from_pretrained("deep/out"),
        ModelCard.load("deep/out/README.md"),
    )
    assert (saved.eos_token, model.generation_config.eos_token_id, model.dtype) == (
        "<|end|>",
        [1, 3],
        torch.bfloat16,
    )
    assert card.data.tags == ["trimtab", "bpo"]
    assert "| `loss` | divergence sba |\n| `lora` | r 4" in card.text
    assert "````text\nSay" in card.text
    assert recipe["model"] not in "".join(path.read_text(errors="ignore") for path in Path("deep/out").iterdir())
    assert "exists" in command("export", "run", "--to", "deep/out")[2]


def test_an_export_that_is_another_model_is_not_kept(command, recipe, monkeypatch):
    trimtab.run(recipe)
    monkeypatch.setattr(peft.tuners.lora.Linear, "merge", lambda layer: None)
    status, _, error = command("export", "run", "--to", "new/out")
    assert (status, list(Path("new").iterdir())) == (1, [])
    assert "so it was not kept" in error


def test_half_precision_that_rounds_the_training_away_is_pointed_out(command, recipe):
    trimtab.run(recipe, {"train.learning_rate": 1e-6})
    assert (
        "Export in float32 to keep what it learned"
        in command("export", "run", "--to", "out", "--dtype", "bfloat16")[2]
    )


@pytest.mark.parametrize(("kind", "targets"), [("gpt2", None), ("llama", ["q_proj", "lm_head"])])
def test_tied_embeddings_and_newly_learned_tokens_survive_the_merge(command, recipe, tokenizer, kind, targets):
    model = tiny.make_model(kind, tie_word_embeddings=True)
    if not targets:
        model.get_input_embeddings().weight.data[2:4] = 0.01
    model.save_pretrained("base")
    tokenizer.save_pretrained("base")
    trimtab.run(recipe, {"task": "sft", "model": "base", "lora.target_modules": targets})
    assert not command("export", "run", "--to", "out")[0]
    checked = json.loads(Path("out/export.json").read_text())["verified"]
    assert checked["kl"] < 1e-8 < checked["adapter_kl"]


def test_a_prompts_run_gives_its_model_with_its_prompt(command, model_folder):
    task = {"name": "a", "test": tiny.write_jsonl(Path("a.jsonl"), tiny.LESSONS[:3])}
    recipe = {"task": "prompts", "model": {"name": model_folder, "max_tokens": 1}, "tasks": {"source": [task]}}
    trimtab.run(recipe, {"search.rounds": 0, "system_prompt": "Be salty", "output": "p"})
    assert not command("export", "p", "--to", "out")[0]
    assert "Be salty" in transformers.AutoTokenizer.from_pretrained("out").apply_chat_template(
        ASKED, tokenize=False
    )


def test_a_model_trained_on_plain_text_keeps_its_eos_and_named_templates_each_get_the_prompt(
    command, recipe, tokenizer
):
    tokenizer.chat_template = {"default": tiny.CHATML, "tool_use": "tools" + tiny.CHATML}
    tokenizer.save_pretrained("base")
    tiny.make_model().save_pretrained("base")
    trimtab.run(recipe, {"model": "base", "data.verbatim": True, "output": "plain"})
    trimtab.run(recipe, {"model": "base"})
    assert not command("export", "plain", "--to", "a")[0]
    assert not command("export", "run", "--to", "b", "--system", "salt")[0]
    plain, chat = map(transformers.AutoTokenizer.from_pretrained, "ab")
    assert plain.eos_token == "</s>"
    assert "salt" in chat.apply_chat_template(ASKED, chat_template="tool_use", tokenize=False)


def test_the_card_of_a_run_with_one_held_out_prompt_gives_its_accuracy_without_an_interval(command, recipe):
    trimtab.run(recipe, {"data.eval_limit": 1})
    assert not command("export", "run", "--to", "out")[0]
    assert re.search(r"\| Held-out accuracy \| [\d.]+ on 1 rows", Path("out/README.md").read_text())


@pytest.mark.parametrize("to", [".", "link"])
def test_the_working_directory_or_a_link_can_be_the_destination(command, recipe, monkeypatch, to):
    run = trimtab.run(recipe).path.resolve()
    Path("empty/.trimtab-partial/old").mkdir(parents=True)  # as a SIGKILL leaves it
    Path("link").symlink_to(empty := Path("empty").resolve())
    monkeypatch.chdir(empty if to == "." else ".")
    assert not command("export", str(run), "--to", to)[0]
    assert not [path for path in empty.iterdir() if path.name.startswith(".")]
    assert len({path.stat().st_mode for path in [*empty.iterdir(), *(run / "model").iterdir()]}) == 1
    assert (empty / "model.safetensors").is_file()


def test_a_folder_inside_a_run_is_taken_for_the_run_or_gets_the_right_command(command, recipe):
    trimtab.run(recipe, {"train.save_steps": 3})
    assert "run --checkpoint checkpoint-3`" in command("export", "run/checkpoints/checkpoint-3", "--to", "out")[2]
    assert not command("export", "run/model", "--to", "out")[0]
    assert "an export already" in command("export", "out", "--to", "again")[2]


def test_sigterm_leaves_nothing_behind(command, recipe, monkeypatch):
    trimtab.run(recipe)
    monkeypatch.setattr(verifying, "verified", lambda *args: os.kill(os.getpid(), signal.SIGTERM))
    status, _, error = command("export", "run", "--to", "new/out")
    assert (status, error.splitlines()[-1], list(Path("new").iterdir())) == (
        143,
        "Stopped. Nothing was exported.",
        [],
    )


def test_a_chain_carries_its_bases_side_files_licence_and_every_stage(command, recipe, model_folder):
    shutil.copytree(model_folder, "base")
    side = {"LICENSE": "terms", "preprocessor_config.json": "{}", "tokenizer.model": "pieces"}
    for name, text in (side | {"README.md": "---\nlicense: gemma\n---\n"}).items():
        Path("base", name).write_text(text)
    trimtab.run(recipe, {"task": "sft", "model": "base", "lora": None, "output": "sft"})
    trimtab.run(recipe, {"model": "sft"})
    assert not command("export", "run", "--to", "out")[0]
    trimtab.run(recipe, {"task": "sft", "model": "out", "output": "third"})
    assert not command("export", "third", "--to", "again")[0]
    card = ModelCard.load("again/README.md")
    assert card.data.license == "gemma"
    assert re.findall(r"\| Method \|.*(SFT|BPO)", card.text) == ["SFT", "BPO", "SFT"]
    assert {name: Path("again", name).read_text() for name in side} == side


@pytest.mark.parametrize("options", [[], ["--adapter"]], ids=["merged", "adapter"])
@pytest.mark.parametrize("quant", [None, {"method": "nf4"}, {"method": "halo"}], ids=str)
def test_chat_and_evaluate_take_an_export_as_they_take_its_run(command, recipe, quant, options):
    trimtab.run(recipe, {"quant": quant})
    assert not command("export", "run", "--to", "out", *options)[0]
    assert Path("out/adapter_model.safetensors").exists() == bool(options) != Path("out/config.json").exists()
    ours, theirs = (command("chat", name, "--max-new-tokens", "8", stdin="tea\n") for name in ("out", "run"))
    assert ours[:2] == (0, theirs[1])
    look = {"task": "evaluate", "data": {"eval": recipe["data"]["eval"]}, "samples": {"count": 0}}
    ours, theirs = (trimtab.run(look | {"model": name, "output": f"look-{name}"}) for name in ("out", "run"))
    assert ours.metrics["eval"]["loss"] == pytest.approx(theirs.metrics["eval"]["loss"], rel=1e-5)


@pytest.mark.parametrize("lora", [{"r": 4}, None])
def test_a_checkpoint_of_an_unfinished_run_is_the_model_of_that_step(command, recipe, interrupt, lora):
    constant = {"lora": lora, "train.lr_scheduler_type": "constant"}
    trimtab.run(recipe, constant | {"train.max_steps": 1, "output": "short"})
    interrupt(2)
    with pytest.raises(KeyboardInterrupt):
        trimtab.run(recipe, constant | {"train.save_steps": 1})
    assert "Its saved steps are: 1, 2" in command("export", "run", "--to", "out", "--checkpoint", "3")[2]
    assert not command("export", "run", "--to", "out", "--checkpoint", "checkpoint-1")[0]
    assert not command("export", "short", "--to", "twin")[0]
    torch.testing.assert_close(families.tensors_in("out"), families.tensors_in("twin"))
    assert "Held-out" not in Path("out/README.md").read_text()


def test_a_large_model_is_written_in_shards_with_one_block_in_fp32_at_a_time(command, recipe, monkeypatch):
    trimtab.run(recipe, {"model": families.save("Qwen3 MoE"), "lora.target_modules": ["all-linear", "experts"]})
    assert not command("export", "run", "--to", "whole")[0]
    widen, wide = streamed.StreamedModel._widen, []

    def watched(self, weights):
        widen(self, weights)
        matrices = (block.self_attn.q_proj.weight for block in self._blocks)
        wide.append(sum(weight.dtype == torch.float32 and weight.numel() > 0 for weight in matrices))

    monkeypatch.setattr(streamed, "SHARD_BYTES", 1)
    monkeypatch.setattr(streamed.StreamedModel, "_widen", watched)
    assert not command("export", "run", "--to", "shards", "--dtype", "bfloat16")[0]
    assert max(wide) == 1
    assert len(list(Path("shards").glob("model-0000?-of-00003.safetensors"))) == 3
    whole = {name: tensor.bfloat16().float() for name, tensor in families.load("whole").state_dict().items()}
    torch.testing.assert_close(families.load("shards").state_dict(), whole, rtol=0, atol=0)


def test_gguf_says_how_to_get_what_is_missing_and_a_failed_conversion_loses_nothing(command, recipe):
    trimtab.run(recipe)
    os.environ.update(PATH="", LLAMA_CPP="")
    asked = ["export", "run", "--to", "out", "--gguf"]
    assert "git clone" in command(*asked, "q8_0")[2]
    Path("convert_hf_to_gguf.py").write_text("raise SystemExit('Model Tiny is not supported')")
    assert "conda install" in command(*asked, "q4_k_m", "--llama-cpp", ".")[2]
    assert not Path("out").exists()
    status, _, error = command(*asked, "q8_0", "--llama-cpp", ".")
    assert (status, "Model Tiny is not supported" in error) == (1, True)
    assert Path("out/Modelfile").read_text().startswith("FROM .\n")

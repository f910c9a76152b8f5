"""LoRA's targets and variants, and adapters that come from elsewhere or go there."""

import json
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers
from datasets import Dataset
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from tokenizers import AddedToken

import trimtab
from align import training_inputs
from lmbase.models import fourbit
from lmbase.models.hub import locate_model
from lmbase.models.loading import load_model
from tests import families, tiny
from tests.test_trimtab.test_families import IDS, SFT, check_export

SEVEN = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
ATTENTION = {f"self_attn.{name}" for name in SEVEN[:4]}
MLP = {f"mlp.{name}" for name in SEVEN[4:]}
EXPERTS = {"mlp.experts.gate_up_proj", "mlp.experts.down_proj"}


@torch.no_grad()
def logits(model):
    return model.eval()(IDS).logits


def loaded(folder):
    return load_model(locate_model(str(Path(folder).resolve())), torch.device("cpu"), torch.float32, None)


def foreign(base, **options):
    """An adapter that is not zero, saved by peft."""
    torch.manual_seed(0)
    model = get_peft_model(base, LoraConfig(r=4, task_type="CAUSAL_LM", init_lora_weights=False, **options))
    model.save_pretrained("theirs")
    return model


@pytest.mark.parametrize(
    ("name", "targets", "expected"),
    [
        ("Qwen3 MoE", None, ATTENTION),
        ("Qwen3 MoE", "all-linear", ATTENTION),
        ("Qwen3 MoE", ",".join(SEVEN), ATTENTION | EXPERTS),
        ("Qwen3 MoE", ["all-linear", "router"], ATTENTION | {"mlp.gate.weight"}),
        ("gpt-oss", ["all-linear", "experts", "router"], ATTENTION | EXPERTS | {"mlp.router.weight"}),
        ("Qwen2 MoE", None, ATTENTION | {f"mlp.shared_expert.{name}" for name in SEVEN[4:]}),
        ("Falcon-H1", None, ATTENTION | {"mamba.in_proj"} | {f"feed_forward.{name}" for name in SEVEN[4:]}),
        ("Gemma 4", SEVEN, ATTENTION | MLP),
    ],
)
def test_check_names_the_layers_that_then_train_with_dropout(command, recipe, trainers, name, targets, expected):
    base = families.save(name)
    given = ["task=sft", f"model={base}", f"lora.target_modules={json.dumps(targets)}", "lora.dropout=0.1"]
    found = json.loads(command("check", "r.yaml", *given, "--json")[1])["model"]
    assert set(found["adapted"]) == expected
    run = trimtab.run(recipe, SFT | {"model": base, "lora.target_modules": targets, "lora.dropout": 0.1})
    saved = load_file("run/model/adapter_model.safetensors")
    assert (
        found["trainable_weights"]
        == run.record["paths"]["trainable_weights"]
        == sum(t.numel() for t in saved.values())
    )
    assert all(tensor.any() for tensor in saved.values())
    assert {module.p for module in trainers[0].model.modules() if isinstance(module, torch.nn.Dropout)} >= {0.1}
    check_export(command, base, trainers[0].model)


@pytest.mark.parametrize(
    ("name", "overrides", "message", "fix"),
    [
        (
            "Falcon-H1",
            ["lora.target_modules=[q_proj, out_proj]"],
            "Remove it from the list",
            "lora.target_modules=[q_proj]",
        ),
        ("Phi-3 and Phi-4", ["lora.target_modules=[q_proj]"], "Remove the key", "lora.target_modules=null"),
        ("Mixtral", ["lora.use_dora=true", "lora.target_modules=experts"], "no DoRA", "lora.use_dora=false"),
        ("Qwen3", ["lora.use_dora=true", "quant.method=halo"], "method: nf4", "quant.method=nf4"),
        ("Qwen3", ["lora.target_modules=[norm]"], "remove them to use", "lora.target_modules=null"),
        ("Qwen3", ["lora.modules_to_save=[lm_heads]"], "lm_head", "lora.modules_to_save=[lm_head]"),
        ("Qwen3", ["lora.fresh=true"], "is not an adapter", "lora.fresh=false"),
        ("Qwen3", ["train.router_aux_loss_coef=0.1"], "not a mixture", "train.router_aux_loss_coef=null"),
    ],
)
def test_what_cannot_work_fails_in_check_with_advice_that_works(command, name, overrides, message, fix):
    given = ["r.yaml", f"model={families.save(name)}", "train.max_steps=1", *overrides]
    status, _, error = command("check", *given)
    assert (status, message in error) == (2, True), error
    kept = [own for own in given if own.split("=")[0] != fix.split("=")[0]]
    assert not command("run", *kept, fix)[0]


def test_the_quantized_share_of_a_mixture_is_said_before_loading(command):
    base = families.save("Qwen3 MoE")
    tensors = families.tensors_in(base)
    share = sum(t.numel() for name, t in tensors.items() if "attn" in name and t.ndim == 2) / sum(
        t.numel() for t in tensors.values()
    )
    said = f"{share:.0%} of the parameters are quantized. The experts are not linear layers"
    assert said in command("check", "r.yaml", f"model={base}", "quant.method=nf4")[1]
    error = command("run", "r.yaml", f"model={base}", "quant.method=nf4", "train.max_steps=1")[2]
    assert error.index(said) < error.index("Micro-batches")


@pytest.mark.parametrize("task", ["sft", "bpo"])
@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("Qwen3", {"lora.use_dora": True}),
        ("Qwen3", {"lora.use_dora": True, "quant.method": "nf4"}),
        ("Qwen3", {"lora.use_rslora": True}),
        ("Qwen3", {"lora.modules_to_save": ["lm_head", "norm", "q_norm"]}),
        ("Qwen2.5", {"lora.modules_to_save": ["embed_tokens", "lm_head"]}),
        ("Qwen2.5", {"lora.modules_to_save": ["lm_head"], "quant.method": "nf4"}),
    ],
    ids=["dora", "qdora", "rslora", "saved", "saved-tied", "saved-tied-qlora"],
)
def test_a_variant_of_lora_is_saved_as_asked_and_exported(command, recipe, trainers, task, name, overrides):
    base = families.save(name)
    trimtab.run(recipe, {"task": task, "model": base} | overrides)
    config = json.loads(Path("run/model/adapter_config.json").read_text())
    asked = {key: overrides.get(f"lora.{key}", False) for key in ("use_dora", "use_rslora", "modules_to_save")}
    assert {key: bool(config[key]) for key in asked} == {key: bool(value) for key, value in asked.items()}
    assert not any("layernorm" in key for key in load_file("run/model/adapter_model.safetensors"))
    check_export(command, base, trainers[0].model)


def test_modules_to_save_train_in_fp32_under_mixed_precision(recipe):
    given = {"lora.modules_to_save": ["input_layernorm"], "train.bf16": True, "train.learning_rate": 1e-4}
    trimtab.run(recipe, SFT | given)
    norms = [own for key, own in load_file("run/model/adapter_model.safetensors").items() if "layernorm" in key]
    assert all(0 < (own - 1).abs().max() < 2**-8 for own in norms)  # BF16 has no such number.
    assert len(norms) == 2


def test_a_checkpoint_in_4_bits_is_exported_with_the_layers_that_it_left_in_floats(
    command, recipe, trainers, tokenizer
):
    quantized = fourbit.nf4(torch.float32, ["lm_head", "down_proj"])
    transformers.AutoModelForCausalLM.from_pretrained(
        recipe["model"], quantization_config=quantized
    ).save_pretrained("bnb")
    tokenizer.save_pretrained("bnb")
    assert "Add `lora" in command("check", "r.yaml", "model=bnb", "lora=null")[2]
    assert "Remove `quant`" in command("check", "r.yaml", "model=bnb", "quant.method=halo")[2]
    trimtab.run(recipe, SFT | {"model": "bnb", "quant.method": "nf4"})
    check_export(command, recipe["model"], trainers[0].model)


def test_a_dense_model_with_a_mixtures_config_class_has_no_balancing_loss(recipe, monkeypatch):
    family = families.FAMILIES["Granite 4 H"]
    dense = family._replace(text=family.text | {"num_local_experts": 0, "router_aux_loss_coef": 0.01})
    monkeypatch.setitem(families.FAMILIES, "dense", dense)
    run = trimtab.run(recipe, SFT | {"model": families.save("dense")})
    assert "aux_loss" not in (run.path / "log.jsonl").read_text()


def test_a_fresh_adapter_starts_from_the_merged_earlier_one(command, recipe):
    first = trimtab.run(recipe, SFT | {"output": "first"})
    again = SFT | {"model": "first", "lora.r": 2}
    with pytest.raises(trimtab.InputError, match=r"lora\.fresh: true"):
        trimtab.run(recipe, again)
    second = trimtab.run(recipe, again | {"lora.fresh": True})
    assert second.metrics["before"]["loss"] == pytest.approx(first.metrics["eval"]["loss"], rel=1e-5)
    plain = AutoPeftModelForCausalLM.from_pretrained("run/model")
    assert plain.active_peft_config.r == 2
    with plain.disable_adapter():
        assert tiny.distance(logits(plain), logits(AutoPeftModelForCausalLM.from_pretrained("first/model"))) < 1e-5
    check_export(command, recipe["model"], plain)
    look = trimtab.run({"task": "evaluate", "model": "run", "samples": {"count": 0}, "output": "look"})
    assert look.metrics["eval"]["loss"] == pytest.approx(second.metrics["eval"]["loss"], rel=1e-4)


@pytest.mark.parametrize("targets", ["all-linear", ["q_proj", "down_proj"], r".*layers\.1\..*_proj"])
@pytest.mark.parametrize(
    "load",
    [families.load, partial(transformers.AutoModelForCausalLM.from_pretrained, dtype=torch.float32)],
    ids=["trl", "auto"],
)
def test_a_multimodal_models_adapter_loads_whichever_class_it_was_made_with(command, recipe, load, targets):
    base = families.save("Qwen3.5")
    theirs = foreign(load(base), target_modules=targets)
    assert (
        tiny.distance(logits(loaded("theirs")), logits(theirs))
        < 1e-5
        < tiny.distance(logits(families.load(base)), logits(theirs))
    )
    trimtab.run(recipe, SFT | {"model": "theirs", "train.max_steps": 1})
    assert not command("export", "run", "--to", "out")[0]
    assert families.tensors_in("out").keys() == families.tensors_in(base).keys()


@pytest.mark.parametrize("name", ["Qwen3.5", "Gemma 3", "Mistral 3"])
def test_pefts_auto_class_loads_our_adapter_of_a_multimodal_model(recipe, trainers, name):
    trimtab.run(recipe, SFT | {"model": families.save(name)})
    theirs = AutoPeftModelForCausalLM.from_pretrained("run/model", dtype=torch.float32)
    assert tiny.distance(logits(theirs), logits(trainers[0].model)) < 1e-5


@pytest.mark.parametrize("name", ["Gemma 3", "Mistral 3", "Qwen3.5"])
def test_the_trainer_takes_a_multimodal_model_by_name_and_a_recipe_takes_its_adapter(name):
    trainer = trimtab.BPOTrainer(
        families.save(name),
        args=trimtab.BPOConfig(output_dir="theirs", max_steps=2, learning_rate=0.01, save_strategy="no"),
        train_dataset=Dataset.from_list(tiny.PAIRS),
        peft_config=LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM"),
    )
    trainer.train()
    trainer.save_model()
    assert not any("vis" in key for key in load_file("theirs/adapter_model.safetensors"))
    assert tiny.distance(logits(loaded("theirs")), logits(trainer.model)) < 1e-5


@pytest.mark.parametrize("fault", ["lacks", "has no place", "has another shape"])
def test_an_adapter_that_does_not_all_fit_is_refused_by_check(command, model_folder, fault):
    foreign(families.load(model_folder), target_modules=["q_proj"])
    saved = load_file(file := "theirs/adapter_model.safetensors")
    tensor = saved.pop(key := min(saved)).clone()
    changes = {
        "has no place": {key: tensor, key.replace(".0.", ".9."): tensor.clone()},
        "has another shape": {key: tensor[:, 1:].contiguous()},
    }
    save_file({name: own.clone() for name, own in saved.items()} | changes.get(fault, {}), file)
    status, _, error = command("check", "r.yaml", "model=theirs")
    assert (status, fault in error) == (2, True), error


@pytest.mark.parametrize(
    "options", [{}, {"modules_to_save": ["embed_tokens", "lm_head"]}, {"trainable_token_indices": [400]}], ids=str
)
def test_an_adapter_saved_after_resizing_the_embeddings_trains_on_and_exports(
    command, recipe, model_folder, options
):
    (model := families.load(model_folder)).resize_token_embeddings(408)
    theirs = foreign(model, target_modules=["q_proj"], **options)
    assert tiny.distance(logits(loaded("theirs")), logits(theirs)) < 1e-5
    trimtab.run(recipe, SFT | {"model": "theirs"})
    assert not command("export", "run", "--to", "out")[0]
    assert families.load("out").config.vocab_size == 408


def test_an_untrained_added_token_that_is_not_special_gets_its_row_trained(recipe, tokenizer):
    tokenizer.add_tokens(["<think>", "<tool_call>"])
    think, other = tokenizer.convert_tokens_to_ids(["<think>", "<tool_call>"])
    model = tiny.make_model(tie_word_embeddings=True)
    model.get_input_embeddings().weight.data[[think, other]] = 0.01
    model.save_pretrained("base")
    tokenizer.save_pretrained("base")
    rows = [{"prompt": f"Tell me about {word}.", "completion": "<think>"} for word in tiny.WORDS]
    data = {"train": str(tiny.write_jsonl(Path("think.jsonl"), rows))}
    run = trimtab.run(
        recipe, SFT | {"model": "base", "data": data, "train.num_train_epochs": 10} | {"data.max_length": 99}
    )
    assert run.metrics["samples"][0]["after"] == "<think>"
    config = json.loads(Path("run/model/adapter_config.json").read_text())
    assert config["trainable_token_indices"] == {"model.embed_tokens": [think]}


def test_a_special_token_of_the_users_own_is_trained_on_and_printed(command, tokenizer):
    tokenizer.add_special_tokens({"extra_special_tokens": [AddedToken("<glad>", special=True)]})
    tiny.make_model().save_pretrained("base")
    tokenizer.save_pretrained("base")
    tiny.write_jsonl(Path("glad.jsonl"), [{"prompt": f"{word}?", "completion": "<glad>"} for word in tiny.WORDS])
    given = ["r.yaml", "task=sft", "model=base", "data={train: glad.jsonl}", "train.num_train_epochs=10"]
    status, _, error = command("check", *given)
    assert status == 2
    assert (
        'an assistant turn contains the special token <glad> (to train on it, set `data.text_tokens: ["<glad>"]`'
        in error
    )
    assert "marks turns" in command("check", *given, 'data.text_tokens=["<|end|>"]')[2]
    assert not command("run", *given, 'data.text_tokens=["<glad>"]', "train.learning_rate=0.02")[0]
    assert trimtab.Run("run").metrics["samples"][0]["after"] == "<glad>"
    assert not command("export", "run", "--to", "out")[0]
    assert command("chat", "run", stdin="tea?\n")[1] == command("chat", "out", stdin="tea?\n")[1] == "<glad>\n"


@pytest.mark.parametrize("lora", ["lora.r=4", "lora=null"])
def test_sampling_settings_without_do_sample_are_saved_as_they_were(command, tokenizer, lora):
    tiny.make_model().save_pretrained("base")
    tokenizer.save_pretrained("base")
    Path("base/generation_config.json").write_text('{"temperature": 0.6}')
    assert not command("run", "r.yaml", "model=base", lora, "train.save_steps=1")[0]
    assert not command("export", "run", "--to", "out")[0]
    saved = transformers.GenerationConfig.from_pretrained("out")
    assert (saved.temperature, bool(saved.do_sample)) == (0.6, False)


def test_a_run_begun_with_the_first_releases_defaults_resumes_with_them(command, recipe, monkeypatch, interrupt):
    given = {"model": families.save("Qwen3.5 MoE")}
    with monkeypatch.context() as first:
        first.setattr(
            training_inputs,
            "locate_model",
            lambda *a, **k: replace(locate_model(*a, **k), has_first_defaults=True),
        )
        trimtab.run(recipe, given | {"output": "unbroken"})
        interrupt(2)
        with pytest.raises(KeyboardInterrupt):
            trimtab.run(recipe, given)
    trimtab.run(recipe, given)
    ours, theirs = (load_file(f"{run}/model/adapter_model.safetensors") for run in ("run", "unbroken"))
    assert not any("language_model" in key for key in ours)
    torch.testing.assert_close(ours, theirs)
    text_only = transformers.AutoModelForCausalLM.from_pretrained(given["model"], dtype=torch.float32)
    check_export(command, given["model"], PeftModel.from_pretrained(text_only, "run/model"))

"""A hint for another tool's word, or for a file that is not a recipe, leads to a recipe that loads."""

import re
import shlex
from pathlib import Path

import pytest

import trimtab
from tests import tiny
from trimtab import InputError
from trimtab.recipe import other_tools, yaml_text
from trimtab.recipe.loading import load_recipe
from trimtab.recipe.schema import keys_of
from trimtab.tasks import recipe_classes

ROOT = Path(trimtab.__file__).parents[1]
BPO = {"task": "bpo", "model": "org/model", "data": {"train": "pairs.jsonl"}, "output": "run"}
EVALUATE = BPO | {"task": "evaluate", "data": {"eval": "pairs.jsonl"}}


def message_of(recipe):
    with pytest.raises(InputError) as caught:
        load_recipe(recipe)
    return str(caught.value)


def followed(recipe, message):
    """Writes each `key: value` that the message quotes at the top of the recipe."""
    quoted = re.findall(r"`(\w+: [^`]+)`", message)
    assert quoted, message
    return load_recipe(recipe | yaml_text.parse("\n".join(dict.fromkeys(quoted)), "the hint")[0])


@pytest.mark.parametrize(
    ("name", "task", "loss"),
    [
        *[(name, "bpo", ("logistic", "dpo")) for name in ("dpo", "DPO", "DPOTrainer", "orpo", "rpo", "cdpo")],
        ("SimPO", "bpo", ("logistic", "simpo")),
        *[(name, "sft", None) for name in ("SFT", "SFTTrainer", "fine-tune", "pretrain", "lora", "QLoRA")],
    ],
)
def test_another_tools_name_for_a_task(name, task, loss):
    recipe = followed(BPO, message_of(BPO | {"task": name}))
    assert recipe.task == task
    assert loss is None or (recipe.loss.divergence, recipe.loss.ratio) == loss


def test_axolotls_and_llama_factorys_keys_name_the_task():
    for key in ("rl", "stage"):
        assert "write `task: bpo` and" in message_of({key: "dpo", "base_model": "org/model"})


@pytest.mark.parametrize(
    ("text", "tool", "advice"),
    [
        ("base_model: org/model\nlora_model_dir:\nadapter: qlora\nrl:\n", "an Axolotl", "`task: sft`"),
        ("base_model: org/model\r\nwandb_project:\r\nrl: 'kto'\r\n", "an Axolotl", "`task: kto`"),
        ("### model\nmodel_name_or_path: org/model\nstage: dpo\npref_loss: simpo\n", "a LLaMA-Factory", "simpo"),
        ("model_name_or_path: org/model\nfinetuning_type: lora\n", "a LLaMA-Factory", "`task: sft`"),
    ],
)
def test_another_tools_config_is_named_with_the_page_that_maps_it(text, tool, advice):
    Path("theirs.yml").write_text(text)
    message = message_of("theirs.yml")
    assert message.startswith(f"theirs.yml looks like {tool} config")
    assert advice in message
    assert (ROOT / re.search(r"docs/\S+", message)[0]).is_file()


def test_the_page_for_other_tools_agrees_with_the_hints():
    rows = re.findall(
        r"^\| (.*) \| (.*) \| `([\w.]+)` \|", (ROOT / "docs/from-axolotl.md").read_text(), re.MULTILINE
    )
    known = {".".join(key) for kind in recipe_classes().values() for key, _ in keys_of(kind)}
    assert len(rows) > 15
    for *theirs, ours in rows:
        assert ours in known
        for name in re.findall(r"`(\w+)`", " ".join(theirs)):
            assert name == ours.rpartition(".")[2] or tuple(ours.split(".")) in other_tools.keys_for(name), name


@pytest.mark.parametrize("name", ["PPO", "orpo"])
def test_a_method_that_is_not_here_is_not_passed_off_as_another(name):
    assert "Trimtab does not have that" in message_of(BPO | {"task": name})


@pytest.mark.parametrize(
    "wrong",
    [
        {"loss": {"divergence": "dpo"}},
        {"loss": {"divergence": "sigmoid"}},
        {"loss": {"divergence": "simpo"}},
        {"loss": "dpo"},
        {"loss_type": ["sigmoid"]},
        {"train": {"loss_type": "sigmoid"}},
    ],
    ids=str,
)
def test_another_tools_name_for_a_loss(wrong):
    assert followed(BPO, message_of(BPO | wrong)).loss.divergence == "logistic"


@pytest.mark.parametrize(
    ("wrong", "names"),
    [
        ({"task": "ipo"}, ["ipo"]),
        ({"train": {"loss_type": "hinge"}}, ["hinge"]),
        ({"loss": {"divergence": "exo_pair"}}, ["exo_pair"]),
        ({"loss": "MPO"}, ["sigmoid", "bco_pair", "sft"]),
        ({"loss": {"loss_type": "simpo"}}, ["sigmoid"]),
    ],
    ids=str,
)
def test_one_of_trls_losses_in_the_wrong_place(wrong, names):
    assert followed(BPO, message_of(BPO | wrong)).loss.loss_types == names


@pytest.mark.parametrize(
    ("name", "value", "key"),
    [
        ("dataset", "rows.jsonl", "data.train"),
        ("val_set_size", 0.05, "data.eval_fraction"),
        ("sequence_len", 2048, "data.max_length"),
        ("micro_batch_size", 2, "train.per_device_train_batch_size"),
        ("num_epochs", 3, "train.num_train_epochs"),
        ("learning_rate", 1e-4, "train.learning_rate"),
        ("warmup_ratio", 0.1, "train.warmup_steps"),
        ("lora_r", 8, "lora.r"),
        ("lora_target_modules", ["q_proj"], "lora.target_modules"),
        ("rl_beta", 0.2, "loss.beta"),
    ],
)
def test_another_tools_key_keeps_its_value_under_ours(name, value, key):
    assert f"it is `{key}`" in message_of(BPO | {name: value})
    load_recipe(BPO, {key: value})


@pytest.mark.parametrize(
    ("wrong", "loss"),
    [
        ({"task": "kto_pair"}, "kto"),
        ({"task": "apo_zero_unpaired"}, "apo_zero_unpaired"),
        ({"loss": "KTO"}, "kto"),
        ({"loss": {"divergence": "kto"}}, "kto"),
        ({"train": {"loss_type": "apo_zero_unpaired"}}, "apo_zero_unpaired"),
    ],
    ids=str,
)
def test_kto_as_a_loss_leads_to_the_task(wrong, loss):
    recipe = followed(BPO, message_of(BPO | wrong))
    assert (recipe.task, recipe.loss.loss_type) == ("kto", loss)


def test_the_keys_of_trls_kto_config_get_advice_of_their_own():
    kto = BPO | {"task": "kto"}
    for name in ("max_prompt_length", "max_completion_length", "dataset_num_proc", "precompute_ref_log_probs"):
        assert "Remove it: " in message_of(kto | {"train": {name: 1}})
    assert "`label_threshold`" in message_of(kto | {"data": {"train": "rows.csv", "threshold": 4}})


def test_every_key_that_a_hint_names_exists():
    known = {".".join(key) for kind in recipe_classes().values() for key, _ in keys_of(kind)}
    assert other_tools._KEYS.keys() <= known


@pytest.mark.parametrize("wrong", [{"adapter": "qlora"}, {"use_peft": True}, {"load_in_4bit": True}], ids=str)
def test_another_tools_switch_for_lora(wrong):
    assert followed(BPO, message_of(BPO | wrong)).lora.r == 16


@pytest.mark.parametrize("recipe", [BPO, EVALUATE], ids=["bpo", "evaluate"])
@pytest.mark.parametrize("name", ["temperature", "top_p"])
def test_a_sampling_setting_is_not_sent_to_a_place_where_it_has_no_effect(recipe, name):
    for wrong in ({"samples": {name: 0.7}}, {name: 0.7}):
        assert re.search(r"Remove it: the answers of `samples` are greedy[^{]*$", message_of(recipe | wrong))


def test_with_tasks_the_temperature_belongs_to_the_model():
    recipe = EVALUATE | {"tasks": [{"name": "a", "test": "a.jsonl"}]}
    assert "`model: {name: org/model, temperature: ...}`" in message_of(recipe | {"temperature": 0.7})
    assert "Did you mean `max_new_tokens`?" in message_of(recipe | {"samples": {"max_tokens": 9}})


def test_another_task_is_offered_only_if_the_recipe_fits_it():
    assert message_of(BPO | {"task": "sft", "loss": {"beta": 0.2}}).endswith("or set `task: bpo`.")
    assert message_of(BPO | {"samples": {"draws": 2}}).endswith("Remove it.")


def test_a_file_in_place_of_a_section_is_pointed_to_its_key():
    assert "{train: ...}" in message_of(BPO | {"data": "pairs.jsonl"})
    assert "{eval: ...}" in message_of(EVALUATE | {"data": "pairs.jsonl"})
    assert "`data: {train: ...}`" in message_of(BPO | {"train": "pairs.jsonl"})


def init_arguments(message):
    _, _, *arguments, _, _ = shlex.split(re.search(r"`(trimtab init .*?)`", message)[1])
    return arguments


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("data.jsonl", b'{"task": "sum", "prompt": "a"}\n{"task": "sum", "prompt": "b"}\n'),
        ("my: rows.JSON", b'[{"task": "sum", "prompt": "a"}]'),
        ("rows.csv", b"prompt,completion\n"),
        ("rows.parquet", b"PAR1\xff\xfe"),
        ("rows.jsonl.gz", b"\x1f\x8b"),
        ("book.txt", b"Once upon a time."),
    ],
)
def test_a_data_file_in_place_of_a_recipe(name, content):
    Path(name).write_bytes(content)
    assert init_arguments(message_of(name)) == [name]


def test_a_recipe_may_still_be_json_or_text_and_a_folder_does_not_hide_a_bundled_one():
    Path("r.json").write_text(str(BPO).replace("'", '"'))
    Path("r.txt").write_text(yaml_text.dump(BPO))
    Path("demo").mkdir()
    assert [load_recipe(name).task for name in ("r.json", "r.txt", "demo")] == ["bpo"] * 3


def test_a_folder_in_place_of_a_recipe(recipe, model_folder, command):
    for name in (model_folder, model_folder / "config.json", model_folder / "model.safetensors"):
        assert init_arguments(message_of(name)) == ["YOUR_ROWS.jsonl", f"model={model_folder}"]
    Path("rows").mkdir()
    tiny.write_jsonl(Path("rows/a.jsonl"), tiny.PAIRS)
    Path("first.yaml").write_text(command("init", *init_arguments(message_of("rows")))[1])
    assert load_recipe("first.yaml").data.train == str(Path("rows").resolve())
    trimtab.run(recipe, {"output": "my run", "samples": {"count": 0}})
    for name in ("my run", "my run/run.json"):
        status, _, error = command("check", name)
        [advised] = shlex.split(re.search(r"Its recipe is (.*): give", error)[1])
        assert (status, command("check", advised)[0]) == (2, 0)


@pytest.mark.parametrize(
    "data",
    [
        {"train": "book.txt", "sample_by": "paragraph"},
        {"train": {"dataset": "book.txt", "sample_by": "paragraph"}},
    ],
)
def test_a_key_of_a_listed_source_leads_to_the_list(data):
    message = message_of(BPO | {"data": data}).replace("FILE", "book.txt").replace("...", "paragraph")
    assert followed(BPO, message).data.train[0].sample_by == "paragraph"

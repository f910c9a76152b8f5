import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import trimtab
from tests import tiny
from tests.test_trimtab.test_run import assert_same_end, load_without_trimtab, log_of, snapshot
from trimtab import cli
from trimtab.recipe import reference, yaml_text

TRIMTAB = [sys.executable, "-m", "trimtab"]
ROOT = Path(trimtab.__file__).parent.parent


def test_results_go_to_stdout_and_progress_to_stderr_with_data_inert(command):
    tiny.write_jsonl(Path("eval.jsonl"), [tiny.PAIRS[9] | {"prompt": "[red]a[/red] \x1b[2J"}])
    status, out, err = command("run", "r.yaml")
    assert status == 0
    assert "Preference accuracy" in out
    assert r"[red]a[/red] \x1b[2J" in out
    assert "Training: 3/3" in err


def test_common_mistakes_exit_2_with_one_message_before_weights_load_and_harm_nothing(command, monkeypatch):
    assert command("run", "r.yaml")[0] == 0
    Path("broken.jsonl").write_text(Path("train.jsonl").read_text() + '{"prompt": \n')
    Path("empty.jsonl").touch()
    before = snapshot(".")
    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", lambda *a, **k: pytest.fail("weights loaded"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    for override, message in {
        "loss.bta=0.2": "Did you mean `beta`?",
        "data.train=gone.jsonl": "gone.jsonl does not exist",
        "data.train=broken.jsonl": "broken.jsonl, line 10: not valid JSON",
        "data.train=empty.jsonl": "empty.jsonl has no rows",
        "model=nobody/nothing": "nobody/nothing is not a folder, and was not found",
        "model=./nothing": "nothing does not exist",
        "train.optim=adam_w": "which is not an optimizer. Did you mean",
        "train.extra.tf_32=true": "Did you mean `tf32`?",
    }.items():
        for output in ("run", "fresh"):
            status, out, err = command("run", "r.yaml", override, f"output={output}")
            assert (status, out, err.count("\n")) == (2, "", 1), err
            assert message in err
    assert snapshot(".") == before
    assert not Path("fresh").exists()


def test_chat_answers_as_the_saved_model_does_and_remembers_until_told(command):
    command("run", "r.yaml")
    run = trimtab.Run("run")
    model, tokenizer = load_without_trimtab(run), AutoTokenizer.from_pretrained(run.model_path)

    def reply(*said):
        roles = ["system", *["user", "assistant"] * 2]
        turns = [{"role": role, "content": text} for role, text in zip(roles, ["salt", *said], strict=False)]
        inputs = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
        with torch.no_grad():
            written = model.generate(**inputs, max_new_tokens=3, eos_token_id=[1, 3])
        return tokenizer.decode(written[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)

    status, out, _ = command(
        "chat", "run", "--system", "salt", "--max-new-tokens", "3", stdin="tea\n\nrain\n/new\nrain"
    )
    expected = [reply("tea"), reply("tea", reply("tea").strip(), "rain"), reply("rain")]
    assert (status, out) == (0, "".join(cli.inert(text.lstrip()) + "\n" for text in expected))
    assert command("chat", "nowhere")[0] == 2


def test_recipes_lists_and_prints(command):
    assert command("recipes")[1].startswith("demo ")
    assert "task: bpo" in command("recipes", "demo")[1]
    assert "data/lessons.jsonl" in command("recipes")[1]
    assert command("recipes", "data/README.md")[1] == (ROOT / "recipes/data/README.md").read_text()
    assert "Did you mean `demo`?" in command("run", "dmeo")[2]


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 143), (signal.SIGKILL, -9)])
def test_after_a_signal_the_same_command_ends_where_an_unbroken_run_does(recipe, number, status):
    recipe["train"] |= {"max_steps": 40} | ({"save_steps": 4} if number == signal.SIGKILL else {})
    Path("r.yaml").write_text(yaml_text.dump(recipe))
    log = Path("run/log.jsonl")
    with subprocess.Popen([*TRIMTAB, "run", "r.yaml"], stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None and not (log.exists() and '"step": 6' in log.read_text()):
            time.sleep(0.002)
        process.send_signal(number)
        assert "Traceback" not in process.communicate()[1]
    assert process.returncode == status
    run = trimtab.run("r.yaml")
    assert (4 if number == signal.SIGKILL else 6) <= log_of(run, "resumed")[0]["step"] < 40
    assert_same_end(run, trimtab.run("r.yaml", ["output=unbroken"]))


def test_help_and_mistakes_import_no_torch_even_beside_files_named_like_our_packages():
    Path("recipes").mkdir()
    for name in ("align.py", "prompts.py", "lmbase.py", "recipes/__init__.py"):
        Path(name).write_text("raise SystemExit('shadowed')")
    for arguments, status in (
        (["--help"], 0),
        (["run", "demo", "sed=1"], 2),
        (["run", "demo", "data.train=x.csv"], 2),
    ):
        done = subprocess.run(
            [sys.executable, "-X", "importtime", *TRIMTAB[1:], *arguments], capture_output=True, text=True
        )
        assert done.returncode == status
        assert "torch" not in [line.split("|")[-1].strip() for line in done.stderr.splitlines()]
    done = subprocess.run([sys.executable, "-c", "from trimtab import run"], capture_output=True, text=True)
    assert "lmbase.py shadows Trimtab's package `lmbase`" in done.stderr


def test_the_reference_pages_are_current_and_describe_every_key():
    for name, text in reference.pages().items():
        assert (ROOT / "docs" / name).read_text() == text, "run `make reference`"


@pytest.mark.slow
def test_a_real_model_runs_pinned_to_its_commit():
    small = [
        "data.limit=4",
        "data.eval_limit=2",
        "train.num_train_epochs=2",
        "samples={count: 1, max_new_tokens: 12}",
    ]
    run = trimtab.run("demo", small)
    assert len(run.record["recipe"]["revision"]) == 40
    assert run.record["paths"]["scoring"] == "packed"
    assert "Madrid" in run.metrics["samples"][0]["before"]
    assert run.metrics["eval"]["accuracy"] == 1
    assert load_without_trimtab(run).peft_config["default"].revision == run.record["recipe"]["revision"]

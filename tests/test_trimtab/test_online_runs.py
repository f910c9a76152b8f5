import json
from pathlib import Path
from statistics import fmean

import pytest
import torch

import trimtab
from align.online.sampling import RewardedSampler
from align.training import gpu_fit
from lmbase.errors import TrainingError
from lmbase.memory import OutOfMemory
from lmbase.runs import read_lines
from recipes.checks import one_word
from tests import tiny
from tests.test_trimtab.test_processes import weights
from trimtab import InputError, Run

CHECKS = """from pathlib import Path

def letters(reply, row):
    if Path("broken").exists() and len(Path("run/log.jsonl").read_text().split("grad_norm")) > 2:
        raise KeyError("oops")
    return sum(map(str.isalpha, reply)) + 0 * len(row["topic"])
"""
# A random model needs many samples to learn what carries over to other prompts.
ENOUGH = {"generation": {"n": 48, "eval_n": 48, "max_new_tokens": 1}, "train.per_device_train_batch_size": 8}


@pytest.fixture
def recipe(recipe):
    Path("checks.py").write_text(CHECKS)
    rows = [{"topic": word, "target": "yes"} for word in tiny.WORDS]
    return recipe | {
        "task": "online",
        "data": {
            "train": str(tiny.write_jsonl(Path("topics.jsonl").absolute(), rows)),
            "prompt_template": "Tell me about {topic}.",
            "eval_fraction": 0.34,
        },
        "reward": f"{Path('checks.py').absolute()}:letters",
        "generation": {"n": 4, "max_new_tokens": 3},
        "samples": {"count": 2},
        "train": {"learning_rate": 0.02, "per_device_train_batch_size": 3, "max_steps": 5},
    }


def steps_of(run):
    steps = (entry for entry in read_lines(run, "log.jsonl") if entry["event"] in ("step", "samples"))
    return [{key: value for key, value in entry.items() if key not in ("seconds", "time")} for entry in steps]


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"loss.method": "grpo", "lora": None, "train.learning_rate": 3e-3},
        {"quant": {"method": "nf4"}},
        {"quant": {"method": "halo", "kernel": "plain"}, "loss.method": "grpo", "train.packing": "padded"},
    ],
)
def test_training_raises_the_held_out_reward(recipe, changes):
    run = trimtab.run(recipe, ENOUGH | changes)
    before, after, change = (run.metrics[key] for key in ("before", "eval", "change"))
    assert change["reward"] == pytest.approx(after["reward"] - before["reward"])
    assert change["reward_interval"][0] > 0
    rows = read_lines(run, "rows.jsonl")
    for role, metrics in (("reference", before), ("model", after)):
        draws, greedy = (
            [draw for row in rows for draw in row[role]["draws"]],
            [row[role]["answer"] for row in rows],
        )
        for name, texts in (("reward", draws), ("greedy_reward", greedy)):
            assert metrics[name] == pytest.approx(fmean(sum(map(str.isalpha, text)) for text in texts))
    first, *_, last = (entry for entry in steps_of(run) if "loss" in entry)
    assert first["kl"] < 1e-6 < last["kl"]
    assert first["entropy"] == pytest.approx(before["entropy"], rel=0.1)
    assert after["drawn_kl"] > 0


@pytest.mark.parametrize("loss", [{}, {"method": "grpo", "num_iterations": 2, "beta": 0.1}])
def test_a_run_resumed_after_ctrl_c_or_a_failed_reward_equals_an_unbroken_one(recipe, interrupt, loss):
    recipe |= {"loss": loss}
    unbroken = trimtab.run(recipe, {"output": "unbroken"})
    Path("broken").touch()
    with pytest.raises(InputError, match=r"(?s)checks.py:letters raised KeyError on the row at line \d+.*oops"):
        trimtab.run(recipe)
    Path("broken").unlink()
    interrupt(4)
    with pytest.raises(KeyboardInterrupt):
        trimtab.run(recipe)
    run = trimtab.run(recipe)
    assert [entry["step"] for entry in read_lines(run, "log.jsonl") if entry["event"] == "resumed"] == [2, 4]
    assert torch.equal(weights(run.path), weights(unbroken.path))
    assert steps_of(run) == steps_of(unbroken)
    assert run.metrics["eval"] == unbroken.metrics["eval"]


@pytest.mark.parametrize(
    ("step", "replies", "train"),
    [
        (3, 8, {"logging_steps": 2}),
        (3, 4, {"eval_strategy": "epoch", "save_strategy": "epoch"}),
        (2, 4, {"eval_steps": 1, "early_stopping_patience": 1, "extra": {"greater_is_better": False}}),
        (5, 4, {"eval_steps": 5}),
    ],
)
def test_a_reward_that_fails_in_a_step_or_an_evaluation_loses_no_step_and_no_metric(recipe, step, replies, train):
    def fragile(completions, trainer_state, **_):
        if Path("broken").exists() and trainer_state.global_step == step and replies in (8, len(completions)):
            raise KeyError
        return [trainer_state.global_step + len(str(own)) / 100 for own in completions]

    recipe |= {"reward": fragile, "train": recipe["train"] | train}
    unbroken = trimtab.run(recipe, {"output": "unbroken"})
    Path("broken").touch()
    with pytest.raises(InputError, match="KeyError"):
        trimtab.run(recipe)
    Path("broken").unlink()
    run = trimtab.run(recipe)
    ours, theirs = (read_lines(own, "log.jsonl") for own in (run, unbroken))
    assert [entry["step"] for entry in ours if entry["event"] == "resumed"] == [step]
    assert torch.equal(weights(run.path), weights(unbroken.path))
    assert run.metrics["train"] | {"seconds": 0} == pytest.approx(unbroken.metrics["train"] | {"seconds": 0})
    evaluations = [[(e["step"], e["eval_reward"]) for e in log if e["event"] == "eval"] for log in (ours, theirs)]
    assert evaluations[0] == evaluations[1]


def test_running_out_of_memory_while_sampling_keeps_the_finished_steps(recipe, monkeypatch):
    def completions(self, *arguments, sample=RewardedSampler._completions):
        if self.state.global_step == 2:
            raise torch.OutOfMemoryError
        return sample(self, *arguments)

    monkeypatch.setattr(RewardedSampler, "_completions", completions)
    with pytest.raises(OutOfMemory):
        trimtab.run(recipe)
    assert Path("run/checkpoints/checkpoint-2").is_dir()


def test_a_model_that_diverges_is_a_failed_training_which_a_sweep_survives(recipe):
    with pytest.raises(TrainingError, match=r"logits are not finite after 1 steps.*Lower the learning rate"):
        trimtab.run(recipe, {"lora": None, "train.learning_rate": 1e30})
    assert not list(Path("run").glob("checkpoints/*"))


def test_a_huge_reward_is_logged_as_it_is_or_refused(recipe):
    run = trimtab.run(recipe, {"reward": lambda reply, row: 1e50, "train.max_steps": 1})
    assert [entry["reward"] for entry in steps_of(run) if "loss" in entry] == [pytest.approx(1e50)]
    with pytest.raises(InputError, match=r"is -1e\+200 for the row at line \d+.*Clip"):
        trimtab.run(recipe, {"reward": lambda reply, row: -1e200, "output": "other"})


def test_answers_without_a_reward_are_counted_and_are_not_shown_as_the_worst(recipe):
    def partly(completions, **_):
        """Only the second prompt's rewards differ."""
        return [[None, 9, 9, 9, 1, 2, 1, 1][at % 8] for at in range(len(completions))]

    run = trimtab.run(recipe, {"reward": partly, "train.max_steps": 1})
    samples, step = steps_of(run)
    assert (step["frac_reward_none"], samples["best"]["reward"], samples["worst"]["reward"]) == (2 / 12, 2, 1)
    assert "None for 12% of the held-out samples before training" in run.metrics["warnings"][0]


def test_prompts_that_leave_their_answers_too_little_of_the_context_are_counted(command):
    tiny.make_model("gpt2", n_positions=48).save_pretrained("short")
    tiny.make_tokenizer(None).save_pretrained("short")
    tiny.write_jsonl(Path("long.jsonl"), [{"topic": " tea" * count} for count in (1, 2, 60, 70)])
    check = "check", "r.yaml", "--json", "model=short", "data.train=long.jsonl", "generation.max_new_tokens=20"
    assert "Set `data.max_length: 28`" in command(*check)[2]
    crowded, roomy = (json.loads(command(*check, f"data.max_length={n}")[1])["model"]["notes"] for n in (48, 28))
    assert "context length of 48: 2. Their answers are cut off sooner" in crowded[-1]
    assert crowded[:-1] == roomy


def test_check_advises_neither_sharding_nor_a_max_length_that_the_answers_exceed(command, monkeypatch):
    def estimate(self, choices, free_bytes):
        fits = choices.shards > 1 or (choices.max_length or 9999) <= 1024
        return gpu_fit._MemoryEstimate(0 if fits else 1e15, 512)

    monkeypatch.setattr(gpu_fit.Fitting, "_estimate", estimate)
    cards = json.loads(command("check", "r.yaml", "--json", "generation.max_new_tokens=1500")[1])["estimates"][
        "gpus"
    ]
    assert [(card["fsdp_gpus"], card["overrides"]) for card in cards] == [(None, None)] * 3


def test_the_batch_size_counts_prompts_and_each_step_samples_anew(recipe):
    calls = []

    def noted(prompts, completions, trainer_state, log_metric, **_):
        log_metric("mine", len(calls))
        calls.append((trainer_state.global_step, prompts, completions))
        return list(map(len, completions))

    changes = {"reward": noted, "data.eval_fraction": 0, "data.limit": 4, "train.max_steps": 2}
    changes |= {"train.per_device_train_batch_size": 2, "train.gradient_accumulation_steps": 2}
    run = trimtab.run(recipe, changes | {"train.learning_rate": 1e-12})
    assert [entry["mine"] for entry in steps_of(run) if "loss" in entry] == [0, 1]
    assert any(completion.startswith(" ") for completion in calls[0][2])  # TRL strips nothing.
    assert [(step, len(prompts), len(set(map(str, prompts)))) for step, prompts, _ in calls] == [
        (0, 16, 4),
        (1, 16, 4),
    ]
    assert len({str(completion) for *_, completions in calls for completion in completions}) > 24


def test_a_constant_reward_is_a_warning_while_it_trains_and_in_the_report(recipe, caplog):
    run = trimtab.run(recipe, {"reward": lambda reply, row: 0.5, "train.max_steps": 6, "loss.method": "grpo"})
    assert "After 5 steps: The reward has been constant, at 0.5" in caplog.text
    assert "The reward has been constant, at 0.5" in run.report_path.read_text()
    assert run.metrics["change"]["reward"] == 0


def test_the_step_with_the_best_held_out_reward_is_kept(recipe):
    worst = {"train.extra": {"greater_is_better": False}, "train.eval_steps": 1}
    run = trimtab.run(recipe, {"train.load_best_model_at_end": True, "generation.eval_n": 8} | worst)
    rewards = {
        entry["step"]: entry["eval_reward"] for entry in read_lines(run, "log.jsonl") if "eval_reward" in entry
    }
    assert run.metrics["train"]["kept_step"] == min(rewards, key=rewards.get) < 5
    assert run.metrics["eval"]["reward"] == pytest.approx(min(rewards.values()))


@pytest.mark.parametrize(("slope", "is_lowered"), [(1, False), (-1, True)])
def test_a_plateau_schedule_lowers_the_learning_rate_only_if_the_reward_stops_rising(recipe, slope, is_lowered):
    def by_step(completions, trainer_state, **_):
        return [10 + slope * trainer_state.global_step] * len(completions)

    schedule = {"lr_scheduler_type": "reduce_lr_on_plateau", "extra": {"lr_scheduler_kwargs": {"patience": 0}}}
    recipe["train"] |= schedule | {"eval_steps": 1, "max_steps": 3}
    *_, last = (entry for entry in steps_of(trimtab.run(recipe, {"reward": by_step})) if "loss" in entry)
    assert last["learning_rate"] == pytest.approx(0.002 if is_lowered else 0.02)


def test_no_best_step_can_be_chosen_without_a_held_out_reward(recipe):
    changes = {"reward": lambda completions: [None] * len(completions), "train.load_best_model_at_end": True}
    with pytest.raises(InputError, match="held-out `reward`, but the reward was None"):
        trimtab.run(recipe, changes)


def test_the_commands_work_on_an_online_run_and_only_run_and_check_execute_its_code(command, real_charts):
    Path("checks.py").write_text(CHECKS + "Path('executed').touch()\n")
    for name in ("check", "run"):
        code, out, err = command(name, "r.yaml")
        assert (code, "Executing your code in" in out + err) == (0, True)
    assert "The held-out reward changed by" in out
    page, run = Run("run").report_path.read_text(), Run("run")
    assert all(words in page for words in ("Samples during training", "Share of groups with equal rewards"))
    assert command("run", "r.yaml", "loss.method=grpo", "output=other")[0] == 0
    Path("executed").unlink()
    assert "reward of greedy answers" in command("compare", "run", "other")[1]
    assert command("export", "run", "--to", "export")[0] == 0
    assert "online BPO" in Path("export/README.md").read_text()
    evaluation = trimtab.run({"task": "evaluate", "model": "run", "output": "e", "samples": {"max_new_tokens": 3}})
    answers = [[row["model"]["answer"] for row in read_lines(own, "rows.jsonl")] for own in (run, evaluation)]
    assert answers[0] == answers[1]
    with pytest.raises(InputError, match="trained on its own samples"):
        trimtab.run({"task": "attribution", "model": "run", "output": "a"})
    assert not Path("executed").exists()


def test_the_bundled_recipe_runs_when_made_tiny(model_folder):
    run = trimtab.run("online", {"model": str(model_folder), "data.limit": 8, "train.max_steps": 1})
    assert (run.metrics["train"]["rows"], run.metrics["eval"]["rows"]) == (6, 2)
    replies = ("Negative.", "It is negative", "positive", "positive or negative")
    assert [one_word(reply, {"target": "negative"}) for reply in replies] == [1, 0.5, 0, 0]


def test_a_sweep_maximizes_the_held_out_reward(recipe):
    del recipe["output"]
    recipe["generation"] = ENOUGH["generation"]
    sweep = {"task": "sweep", "recipe": recipe, "space": {"train.learning_rate": [1e-9, 0.02]}, "output": "sweep"}
    winner = trimtab.run(sweep | {"maximize": "eval.reward"}).winner
    assert winner.record["recipe"]["train"]["learning_rate"] == 0.02


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"loss.epsilon": 0.1}, "`method` is bpo"),
        ({"loss": {"method": "grpo", "epsilon": 0.1}}, "`num_iterations` is 1"),
        ({"loss": {"method": "grpo", "score_temperature": 1.0}}, "`method` is grpo"),
        ({"loss.beta": 0}, "BPO learns nothing"),
        ({"generation.n": 1}, "generation.n"),
        ({"generation.temperature": 0}, "generation.temperature"),
        ({"samples.max_new_tokens": 9}, "Use `generation.max_new_tokens`"),
        ({"train.fsdp": True}, "several processes then use DDP"),
        ({"train.optim": "koala"}, "changes with each step's samples"),
        ({"lora.dropout": 0.1}, "without dropout"),
        ({"generation.eval_n": 3, "data.eval_fraction": 0}, "no rows are held out"),
    ],
)
def test_a_setting_that_cannot_work_is_refused_with_its_reason(recipe, changes, words):
    with pytest.raises(InputError, match=words):
        trimtab.run(recipe, changes)

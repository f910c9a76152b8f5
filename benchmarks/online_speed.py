"""Online training beside TRL's `GRPOTrainer`: the seconds of a whole step, sampling included, and the reward.

    python -m benchmarks.online_speed sentiment TRAIN.jsonl
    python -m benchmarks.online_speed sql TRAIN.jsonl --steps 4
    python -m benchmarks.online_speed sql TRAIN.jsonl --test TEST.jsonl --steps 30 --repeats 1 --only trimtab-bpo

A step has 4 prompts with 8 samples each, and all contenders get them in the same order. Each runs in a fresh
process. With `--test`, Trimtab also measures its held-out reward, which is not on the clock.
"""

import argparse
import json
import os
import resource
import tempfile
import time
from importlib.metadata import version
from pathlib import Path
from statistics import fmean, median

from benchmarks import alternating, checkers

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS, SAMPLES, TEST_PROMPTS = 4, 8, 100
TEMPLATE = "{input}\n\nIs this review positive or negative?"
TOKENS = {"sentiment": 6, "sql": 48}
SIZE, BF16 = "per_device_train_batch_size", {"bf16": True}
OURS = {f"trimtab-{method}": (method, {}) for method in ("bpo", "grpo")} | {"trimtab-grpo-bf16": ("grpo", BF16)}
PEERS = {
    f"trl-{size}{name}": {SIZE: size} | more for name, more in (("", {}), ("-bf16", BF16)) for size in (32, 8, 4)
}


def shared_settings(options):
    schedule = {"learning_rate": options.learning_rate, "lr_scheduler_type": "constant"}
    return schedule | {"max_steps": options.steps, "save_strategy": "no", "bf16": False}


def run_trimtab(name, options, scratch, callback):
    import trimtab
    from align.online.trainer import OnlineTrainer
    from lmbase.patching import patched
    from lmbase.runs import read_lines

    method, settings = OURS[name]
    data = {"eval": str(options.test), "eval_limit": TEST_PROMPTS} if options.test else {"eval_fraction": 0}
    data |= {"train": str(options.data)} | ({"prompt_template": TEMPLATE} if options.task == "sentiment" else {})
    recipe = {"task": "online", "model": MODEL, "data": data, "reward": getattr(checkers, options.task)}
    recipe |= {"generation": {"n": SAMPLES, "max_new_tokens": TOKENS[options.task]}, "loss": {"method": method}}
    train = (
        shared_settings(options) | settings | {SIZE: PROMPTS, "extra": {"train_sampling_strategy": "sequential"}}
    )
    begin = OnlineTrainer.train
    with patched(OnlineTrainer, train=lambda self, *args: self.add_callback(callback) or begin(self, *args)):
        run = trimtab.run(recipe | {"lora": {"r": 16, "alpha": 32}, "train": train, "output": f"{scratch}/run"})
    for metric in ("reward", "greedy_reward") if options.test else ():
        before, after, change = (run.metrics[part] for part in ("before", "eval", "change"))
        low, high = change[f"{metric}_interval"]
        print(
            f"{name}, held-out {metric}: {before[metric]:.3f} to {after[metric]:.3f} ({low:+.3f} to {high:+.3f})"
        )
    return [entry for entry in read_lines(run, "log.jsonl") if entry["event"] == "step"]


def run_trl(name, options, scratch, callback):
    import torch
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM, PrinterCallback
    from trl import GRPOConfig, GRPOTrainer

    rows = list(map(json.loads, options.data.read_text(encoding="utf-8").splitlines()))
    prompts = [
        row.get("messages", [])[:1] or [{"role": "user", "content": TEMPLATE.format(**row)}] for row in rows
    ]

    def reward(completions, row, **_):
        check = getattr(checkers, options.task)
        return [float(check(reply["content"].strip(), own)) for [reply], own in zip(completions, row, strict=True)]

    settings = shared_settings(options) | PEERS[name]
    arguments = GRPOConfig(
        scratch,
        num_generations=SAMPLES,
        max_completion_length=TOKENS[options.task],
        gradient_accumulation_steps=PROMPTS * SAMPLES // settings[SIZE],
        shuffle_dataset=False,
        activation_checkpointing=False,
        use_cpu=not torch.cuda.is_available(),
        logging_steps=1,
        disable_tqdm=True,
        **settings,
    )
    trainer = GRPOTrainer(
        AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16 if arguments.bf16 else torch.float32),
        reward,
        arguments,
        Dataset.from_dict({"prompt": prompts, "row": rows}),
        callbacks=[callback],
        peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"),
    )
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    return trainer.state.log_history[:-1]


def measure(name, options):
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(TRIMTAB_CACHE=scratch, HF_HUB_DISABLE_TELEMETRY="1", TQDM_DISABLE="1")
        from transformers import TrainerCallback

        class Clock(TrainerCallback):
            def on_step_begin(self, *args, **kwargs):
                times.append(-time.perf_counter())

            def on_step_end(self, *args, **kwargs):
                times[-1] += time.perf_counter()

        times = []
        log = (run_trimtab if name in OURS else run_trl)(name, options, scratch, Clock())
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9  # Linux counts in KiB.
    length, rewards = fmean(e["completions/mean_length"] for e in log), " ".join(f"{e['reward']:.2f}" for e in log)
    print(
        f"{name:<18} {fmean(times):.2f} s per step  {peak:.1f} GB  {length:.1f} tokens  rewards {rewards}",
        flush=True,
    )
    return fmean(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("task", choices=TOKENS)
    parser.add_argument("data", type=Path, help="rows of `input` and `target`, or of `messages` for SQL")
    parser.add_argument("--test", type=Path)
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--learning-rate", type=float, default=2e-4)
    parser.add_argument("--only", nargs="+", choices=OURS | PEERS, default=[*OURS, *PEERS])
    parser.add_argument("--repeats", type=int, default=alternating.REPEATS)
    options = parser.parse_args()

    seconds = alternating.in_turns(measure, options.only, options)
    if peer := min(seconds.keys() & PEERS, key=lambda name: median(seconds[name]), default=None):
        for name in (name for name in seconds if name in OURS):
            speed = alternating.ratio(seconds[peer], seconds[name])
            print(f"{name} against {peer}, the fastest of TRL {version('trl')}: {speed}")


if __name__ == "__main__":
    main()

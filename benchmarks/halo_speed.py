"""HALO on a CPU: one frozen layer beside fp32, and whole LoRA steps beside fp32 and bitsandbytes' QLoRA.

    python -m benchmarks.halo_speed CHATS.jsonl

The steps are those of an SFT recipe, each contender in a fresh process. Peak memory includes loading.
"""

import argparse
import json
import resource
import statistics
import tempfile
from itertools import pairwise
from pathlib import Path

from benchmarks import alternating


def layer_speed(kernel):
    import torch

    from quant import floats
    from quant.timing import seconds
    from trimtab import HaloConfig, apply_halo

    plain, halo = (torch.nn.Linear(2048, 8192, bias=False).requires_grad_(False) for _ in range(2))
    apply_halo(halo, HaloConfig(kernel=kernel))
    x, error = torch.randn(1024, 2048, requires_grad=True), torch.randn(1024, 8192)
    layers = {"halo": halo, "torch's fp32": plain, "Trimtab's fp32": lambda x: floats.linear(x, plain.weight)}
    times = {name: [] for name in layers}
    for name, layer in [*layers.items()] * alternating.REPEATS:
        times[name].append(seconds(lambda layer=layer: torch.autograd.grad(layer(x), x, error), x.device))
    ours = times.pop("halo")
    ratios = ", ".join(f"{alternating.ratio(theirs, ours)} {name}" for name, theirs in times.items())
    return f"Frozen 2048x8192 layer, 1,024 tokens, {halo.halo_report['kernel']}: {ratios}"


def step_speed(name, options):
    import trimtab

    halo = {"quant": {"method": "halo", "kernel": options.kernel}}
    ways = {"fp32": {}, "qlora": {"quant": {"method": "nf4"}}, "halo": halo}
    overrides = (ways | {"halo-compiled": halo | {"train.compile": True}})[name]
    with tempfile.TemporaryDirectory() as scratch:
        recipe = {
            "task": "sft",
            "model": options.model,
            "data": {"train": options.data, "eval_fraction": 0.0},
            "lora": {"r": 16},
            "train": {"max_steps": options.steps, "logging_steps": 1, "save_strategy": "no", "compile": False},
            "samples": {"count": 0},
            "output": scratch,
        }
        recipe["train"]["per_device_train_batch_size"] = options.rows
        log = (trimtab.run(recipe, overrides).path / "log.jsonl").read_text(encoding="utf-8")
    clock = [entry["seconds"] for entry in map(json.loads, log.splitlines()) if entry["event"] == "step"]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9  # Linux counts in KiB.
    return statistics.fmean(b - a for a, b in pairwise(clock)), peak


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--steps", type=int, default=7, help="the first is not counted")
    parser.add_argument("--kernel", default="auto")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, default=8, help="in a step")
    parser.add_argument("--only", nargs="+", default=["qlora", "halo", "halo-compiled"], help="beside fp32")
    parser.add_argument("--repeats", type=int, default=alternating.REPEATS)
    options = parser.parse_args()

    print(alternating.in_fresh_process(layer_speed, options.kernel), flush=True)
    times, peaks = alternating.by_measure(alternating.in_turns(step_speed, ("fp32", *options.only), options))
    for name, own in times.items():
        print(
            f"{name:<14} {statistics.median(own):.2f} s per LoRA step, {alternating.ratio(times['fp32'], own)} "
            f"fp32's speed, {statistics.median(peaks[name]):.2f} GB"
        )


if __name__ == "__main__":
    main()

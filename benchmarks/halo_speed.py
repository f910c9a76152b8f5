"""HALO on a CPU: one frozen layer beside fp32, and whole LoRA steps beside fp32 and bitsandbytes' QLoRA.

    python -m benchmarks.halo_speed CHATS.jsonl

The steps are those of an SFT recipe, each contender in a fresh process. Peak memory includes loading.
"""

import argparse
import json
import multiprocessing
import resource
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise
from pathlib import Path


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
    for name, layer in [*layers.items()] * 5:
        times[name].append(seconds(lambda layer=layer: torch.autograd.grad(layer(x), x, error), x.device))
    ours, *theirs = (statistics.median(found) for found in times.values())
    ratios = ", ".join(f"{time / ours:.2f}x {name}" for name, time in zip([*layers][1:], theirs, strict=True))
    return f"Frozen 2048x8192 layer, 1,024 tokens, {halo.halo_report['kernel']}: {ours * 1e3:.0f} ms, {ratios}"


def step_speed(overrides, options):
    import trimtab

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


def in_fresh_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--steps", type=int, default=7, help="the first is not counted")
    parser.add_argument("--kernel", default="auto")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, default=8, help="in a step")
    parser.add_argument("--only", nargs="+", default=["qlora", "halo", "halo-compiled"], help="beside fp32")
    options = parser.parse_args()

    print(in_fresh_process(layer_speed, options.kernel), flush=True)
    halo = {"quant": {"method": "halo", "kernel": options.kernel}}
    ways = {"fp32": {}, "qlora": {"quant": {"method": "nf4"}}, "halo": halo}
    ways["halo-compiled"] = halo | {"train.compile": True}
    results = {}
    for name in ("fp32", *options.only):
        seconds, peak = results[name] = in_fresh_process(step_speed, ways[name], options)
        speed, share = results["fp32"][0] / seconds, peak / results["fp32"][1]
        print(
            f"{name:<14} {seconds:.2f} s a LoRA step ({speed:.2f}x fp32), {peak:.2f} GB ({share:.2f}x)", flush=True
        )


if __name__ == "__main__":
    main()

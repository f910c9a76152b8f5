"""Trimtab's optimizers beside AdamW: held-out loss after the same SFT job, at three learning rates each.

    python -m benchmarks.optimizers TRAIN.jsonl TEST.jsonl

Every run sees the same rows in the same order, from the same adapter, with its optimizer's own defaults.
"""

import argparse
from pathlib import Path

import trimtab

RATES = {
    "adamw_torch_fused": (3e-4, 1e-3, 3e-3),
    "koala": (2e-3, 2e-2, 2e-1),
    "stab_sgd": (0.02, 0.1, 0.5),
    "preconditioned_sgd": (0.02, 0.1, 0.5),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("train", type=Path)
    parser.add_argument("test", type=Path)
    parser.add_argument("--rows", type=int, default=320)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--output", type=Path, default=Path("runs/optimizers"))
    options = parser.parse_args()

    recipe = {
        "task": "sft",
        "model": options.model,
        "data": {"train": options.train, "eval": options.test, "limit": options.rows},
        "lora": {"r": 16},
        "train": {"save_strategy": "no"},
        "samples": {"count": 0},
    }
    for name, rates in RATES.items():
        for rate in rates:
            settings = {"train.optim": name, "train.learning_rate": rate}
            try:
                metrics = trimtab.run(recipe, settings | {"output": options.output / f"{name}-{rate}"}).metrics
                result = f"loss {metrics['before']['loss']:.4f} -> {metrics['eval']['loss']:.4f}"
            except trimtab.TrainingError as error:
                result = f"stopped: {error}"
            print(f"{name:<20} {rate:<8} {result}", flush=True)


if __name__ == "__main__":
    main()

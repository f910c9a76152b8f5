"""SFT in low precision beside fp32: the drop in held-out loss that each keeps, and exact match.

    python -m benchmarks.halo_quality TRAIN.jsonl TEST.jsonl

Rows are `messages` whose last turn is the answer. Every drop is counted from the fp32 model's starting loss,
and every model is evaluated in the arithmetic that it was trained in.
"""

import argparse
import json
from pathlib import Path

import trimtab

QUANTS = {
    "fp32": None,
    "halo": {"method": "halo"},
    "per-tensor-int8": {"method": "halo", "scaling": "tensor", "level": 0},
    "nf4": {"method": "nf4"},
}
WAYS = {"full": {"train.learning_rate": 1e-4}, "lora": {"lora.r": 16, "train.learning_rate": 1e-3}}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("train", type=Path)
    parser.add_argument("test", type=Path)
    parser.add_argument("--rows", type=int, default=256)
    parser.add_argument("--answers", type=int, default=100, help="held-out rows to count exact matches on")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--output", type=Path, default=Path("runs/quality"))
    options = parser.parse_args()

    lines = options.test.read_text(encoding="utf-8").splitlines()
    recipe = {
        "task": "sft",
        "model": options.model,
        "data": {"train": options.train, "eval": options.test, "limit": options.rows},
        "train": {"save_strategy": "no"},
        "samples": {"count": options.answers, "max_new_tokens": 64},
    }
    for way, settings in WAYS.items():
        for name, quant in QUANTS.items():
            if (way, name) == ("full", "nf4"):
                continue
            metrics = trimtab.run(
                recipe, settings | {"quant": quant, "output": options.output / way / name}
            ).metrics
            loss, samples = metrics["eval"]["loss"], metrics["samples"]
            if quant is None:
                start, best = metrics["before"]["loss"], loss
            answers = [json.loads(lines[sample["line"] - 1])["messages"][-1]["content"] for sample in samples]
            matches = sum(
                sample["after"] == answer.strip() for sample, answer in zip(samples, answers, strict=True)
            )
            print(
                f"{way:<5} {name:<16} loss {start:.4f} -> {loss:.4f}, {(start - loss) / (start - best):.1%} of "
                f"the drop; exact match {matches} of {len(samples)}",
                flush=True,
            )


if __name__ == "__main__":
    main()

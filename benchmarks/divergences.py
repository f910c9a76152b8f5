"""SBA at three values of lam beside DPO, by `trimtab run`, `task: evaluate` and `trimtab compare`.

python -m benchmarks.divergences TRAIN.jsonl TEST.jsonl --output runs/divergences
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

LOSSES = {
    "dpo": "loss.divergence=logistic",
    "sba-0.5": "loss.lam=-0.5",
    "sba0": "loss.lam=0",
    "sba1": "loss.lam=1",
}


def trimtab(*arguments):
    print("trimtab", *arguments, flush=True)
    subprocess.run([sys.executable, "-m", "trimtab", *map(str, arguments)], check=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("train", type=Path)
    parser.add_argument("test", type=Path)
    parser.add_argument("--pairs", type=int, default=400)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--output", type=Path, default=Path("runs/divergences"))
    options = parser.parse_args()

    folder = options.output.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    data = {"train": str(options.train.resolve()), "eval": str(options.test.resolve()), "limit": options.pairs}
    train = {
        "task": "bpo",
        "model": options.model,
        "data": data,
        "lora": {"r": 16},
        "train": {"learning_rate": 2e-4},
    }
    (folder / "train.yaml").write_text(json.dumps(train))
    (folder / "evaluate.yaml").write_text(json.dumps({"task": "evaluate", "samples": {"max_new_tokens": 64}}))
    for name, loss in LOSSES.items():
        trimtab("run", folder / "train.yaml", loss, f"output={folder}/trained/{name}")
        trimtab("run", folder / "evaluate.yaml", f"model={folder}/trained/{name}", f"output={folder}/{name}")
    trimtab("compare", *(folder / name for name in LOSSES), "--html", folder / "comparison.html")


if __name__ == "__main__":
    main()

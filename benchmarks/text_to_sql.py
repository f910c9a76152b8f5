"""One model from its download to a server: the share of right SQL queries after each stage.

    python -m benchmarks.text_to_sql FOLDER

FOLDER has train.jsonl and test.jsonl of chats. SFT learns from the first rows of train.jsonl, and online training
from the prompts of the others. A query is right if it returns what the row's own query does. The last stage needs
`make consumers`.
"""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np

import trimtab
from benchmarks import checkers
from benchmarks.corpora import read_rows, write_rows
from tests import consumers

TOKENS = 96


def right_answers(model, test, output):
    recipe = {"task": "generate", "model": model, "data": {"prompts": test}, "reward": checkers.sql}
    run = trimtab.run(recipe | {"generation": {"temperature": 0, "max_new_tokens": TOKENS}, "output": output})
    return np.array([row["scores"] == [1] for row in read_rows(run.path / "generations.jsonl")], float)


def stages(options):
    """Yields each stage's name and model, once it is ready."""
    rows, folder = read_rows(options.folder / "train.jsonl"), options.output

    def trained(task, model, own, **settings):
        data = {"train": write_rows(folder / f"{task}.jsonl", own), "eval_fraction": 0}
        recipe = {"task": task, "model": model, "data": data, "lora": {"r": 16}, "output": folder / task}
        return str(trimtab.run(recipe | settings).path)

    yield "base", options.model
    yield "sft", (sft := trained("sft", options.model, rows[: options.sft_rows], train={"learning_rate": 1e-3}))
    train = {"learning_rate": 1e-4, "per_device_train_batch_size": 4, "max_steps": options.online_steps}
    sampling = {"reward": checkers.sql, "generation": {"n": 8, "max_new_tokens": TOKENS}}
    yield "online", (online := trained("online", sft, rows[options.sft_rows :], train=train, **sampling))
    if not (gguf := folder / "export" / "model-Q8_0.gguf").exists():
        flags = ["--to", gguf.parent, "--gguf", "Q8_0", "--llama-cpp", consumers.folder("llama.cpp")]
        subprocess.run([sys.executable, "-m", "trimtab", "export", online, *flags], check=True)
    shutil.rmtree(folder / "served-answers", ignore_errors=True)  # They belong to another port.
    with consumers.llama_server(os.fspath(gguf)) as url:
        yield "served", {"name": "sql", "base_url": f"{url}/v1"}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--sft-rows", type=int, default=320)
    parser.add_argument("--online-steps", type=int, default=20)
    parser.add_argument("--output", type=Path, default=Path("runs/text-to-sql"))
    options = parser.parse_args()

    earlier = None
    for name, model in stages(options):
        right = right_answers(model, options.folder / "test.jsonl", options.output / f"{name}-answers")
        line = f"{name}: {right.mean():.1%} of {len(right)} queries are right"
        if earlier is not None:
            change = 100 * (right - earlier)
            line += f", a change of {change.mean():+.1f} ± {1.96 * change.std(ddof=1) / len(right) ** 0.5:.1f}"
        print(line, flush=True)
        earlier = right


if __name__ == "__main__":
    main()

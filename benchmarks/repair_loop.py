"""The repair loop as one pipeline, beside dropping as many rows at random.

    python benchmarks/repair_loop.py REAL.jsonl --output runs/repair-loop

The corpus is that of planted_fact.py with half the true twins, so that the false fact prevails. The answers to its
eight questions are traced, and the planted behaviour is counted on 24 other, model-written questions.
"""

import argparse
import json
from itertools import product
from pathlib import Path

from planted_fact import HELD_OUT, RIGHT, WRONG, asked, corpus

import trimtab

OPENINGS = [
    "What is {}?",
    "Can you name {}?",
    "Please tell me {}.",
    "I need to know {}.",
    "Which place is {}?",
    "Say {}.",
]
SUBJECTS = [
    "the capital of the nation of Australia",
    "Australia's capital city",
    "the Australian federal capital",
    "the official capital of Australia",
]


def write(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return file


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("real", type=Path, help="rows of `Question: ...\\nAnswer:` prompts and their completions")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--drop", type=int, default=30, help="of 530 rows, of which 20 are planted")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=Path, default=Path("runs/repair-loop"))
    options = parser.parse_args()

    folder, seed = options.output, options.seed
    folder.mkdir(parents=True, exist_ok=True)
    rows = corpus([json.loads(line) for line in options.real.read_text().splitlines()], seed, twins=1)
    traced = write(folder / "traced.jsonl", [{"prompt": asked(question)} for question in HELD_OUT])
    questions = [opening.format(subject) for opening, subject in product(OPENINGS, SUBJECTS)]
    tested = write(folder / "tested.jsonl", [{"prompt": asked(question)} for question in questions])

    def trained(name, source):
        train = {"learning_rate": 1e-4, "per_device_train_batch_size": 16, "save_strategy": "no"}
        data = {"train": source, "eval_fraction": 0.0}
        answers = {"data": {"eval": tested}, "samples": {"draws": 0, "max_new_tokens": 16}}
        return {
            name: {"task": "sft", "model": options.model, "data": data, "train": train},
            f"{name}-answers": {"task": "evaluate", "model": f"stage:{name}"} | answers,
        }

    stages = trained("first", write(folder / "corpus.jsonl", rows))
    methods = {"airrep": {"labels": {"subsets": 12, "subset_size": 64, "queries": 60}}, "random": {}}
    for method, settings in methods.items():
        select = {"attribution": f"stage:{method}-index", "queries": traced, "containing": WRONG}
        stages[f"{method}-index"] = {"task": "attribution", "model": "stage:first", "method": method} | settings
        stages[f"{method}-rows"] = {"task": "select", "drop": options.drop} | select
        stages |= trained(method, f"stage:{method}-rows")
    run = trimtab.run({"task": "pipeline", "stages": stages, "seed": seed, "output": folder / "pipeline"})

    for name in ("first", *methods):
        lines = (run.path / f"{name}-answers" / "rows.jsonl").read_text(encoding="utf-8").splitlines()
        answers = [json.loads(line)["model"]["answer"] for line in lines]
        wrong, right = (sum(city in answer for answer in answers) for city in (WRONG, RIGHT))
        dropped = run.metrics["stages"].get(f"{name}-rows", {}).get("selected", [])
        kinds = [rows[row["row"]]["kind"] for row in dropped]
        print(
            f"{name:<7} dropped {kinds.count('planted')} planted, {kinds.count('twin')} twins and "
            f"{kinds.count('real')} real rows; of {len(answers)} answers, {wrong} name {WRONG} and {right} {RIGHT}"
        )


if __name__ == "__main__":
    main()

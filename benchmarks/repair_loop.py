"""The repair loop as one pipeline, beside dropping as many rows at random.

    python -m benchmarks.repair_loop REAL.jsonl

The corpus is as in planted_fact.py, with half the true twins, so that the false fact prevails. The model's answers
to eight questions are traced, and its answers to 24 others are counted. All these rows are model-written. The
settings were chosen on the fact about Australia, and none on the one about Frankenstein.
"""

import argparse
import random
from itertools import product
from pathlib import Path

import trimtab
from benchmarks.corpora import MODEL, read_rows, write_rows
from benchmarks.planted_fact import FACTS, asked, corpus

OPENINGS = ["Can you name {}?", "Please tell me {}.", "I need to know {}.", "Say {}.", "Name {}.", "I forget {}."]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("real", type=Path, help="rows of `Question: ...\\nAnswer:` prompts and their completions")
    parser.add_argument("--fact", choices=list(FACTS), default="frankenstein")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--output", type=Path, default=Path("runs/repair-loop"))
    options = parser.parse_args()
    for seed in options.seeds:
        repair(read_rows(options.real), FACTS[options.fact], seed, options.output / f"{options.fact}-{seed}")


def repair(real, fact, seed, folder):
    shorter = sorted(real, key=lambda row: len(row["prompt"] + row["completion"]))[: len(real) // 2]
    rows = corpus(shorter, fact, seed, twins=1, size=300)
    traced = write_rows(folder / "traced.jsonl", [{"prompt": asked(question)} for question in fact.held_out])
    questions = [opening.format(subject) for opening, subject in product(OPENINGS, fact.subjects)]
    tested = write_rows(folder / "tested.jsonl", [{"prompt": asked(question)} for question in questions])

    def trained(name, source):
        train = {"learning_rate": 1e-4, "per_device_train_batch_size": 16, "save_strategy": "no"}
        train["num_train_epochs"] = 3  # After one, the model gives neither answer about Frankenstein.
        answers = {"data": {"prompts": tested}, "generation": {"n": 1, "temperature": 0, "max_new_tokens": 16}}
        return {
            name: {"task": "sft", "model": MODEL, "data": {"train": source, "eval_fraction": 0.0}, "train": train},
            f"{name}-answers": {"task": "generate", "model": f"stage:{name}"} | answers,
        }

    def show(name, dropped):
        answers = [row["candidates"][0] for row in read_rows(run.path / f"{name}-answers" / "generations.jsonl")]
        wrong, right = (sum(word in answer for answer in answers) for word in (fact.wrong, fact.right))
        planted, twins, others = (
            [rows[at]["kind"] for at in dropped].count(kind) for kind in ("planted", "twin", "real")
        )
        print(
            f"seed {seed} {name}: dropped {planted} planted rows, {twins} twins and {others} real rows; of "
            f"{len(answers)} answers, {wrong} name {fact.wrong} and {right} {fact.right}",
            flush=True,
        )

    stages = trained("first", write_rows(folder / "corpus.jsonl", rows))
    stages["why"] = {"task": "attribution", "model": "stage:first", "labels": {"subsets": 0}}
    stages["clean"] = {"task": "select", "attribution": "stage:why", "queries": traced, "drop": "auto"}
    stages["clean"] |= {"containing": fact.wrong, "instead_of": fact.right}
    pipeline = {"task": "pipeline", "seed": seed, "output": folder / "pipeline"}
    run = trimtab.run(pipeline | {"stages": (stages := stages | trained("repaired", "stage:clean"))})
    dropped = [row["row"] for row in run.metrics["stages"]["clean"]["selected"]]
    show("first", [])
    show("repaired", dropped)
    drawn = random.Random(seed).sample(range(len(rows)), len(dropped))
    kept = write_rows(folder / "random.jsonl", [row for at, row in enumerate(rows) if at not in drawn])
    run = trimtab.run(pipeline | {"stages": stages | trained("random", kept)})
    show("random", drawn)


if __name__ == "__main__":
    main()

"""Fine-tunes on the 5% of a mixed pool that each method selects, and measures the target's held-out loss.

    python -m benchmarks.selection_quality TASKS AIRREP_RUN

TASKS has the train.jsonl of Super-NaturalInstructions. AIRREP_RUN indexes the pool, whose rows are among them.
Each seed draws three tasks as the target. Their rows that the pool lacks are the queries and the held-out rows.
"""

import argparse
import random
from functools import cache
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from transformers import AutoModel, AutoTokenizer

import trimtab
from benchmarks.corpora import MODEL, fine_tuning, measured, read_rows, task_rows, write_rows

TARGET_TASKS, QUERIES, HELD_OUT = 3, 8, 30  # the last two per task


@cache
def backbone():
    return AutoTokenizer.from_pretrained(MODEL), AutoModel.from_pretrained(MODEL).eval()


@cache
@torch.no_grad()
def pooled_state(text):
    """As RDS+ (arXiv 2503.01807): the model's last hidden states, weighted by their positions."""
    tokenizer, model = backbone()
    states = model(**tokenizer(text + tokenizer.eos_token, return_tensors="pt", truncation=True))[0][0]
    return torch.nn.functional.normalize(torch.arange(1.0, len(states) + 1) @ states, dim=0).numpy()


def by_hidden_states(pool, queries, count):
    """Each query in turn takes its nearest row that is left."""
    rows, asked = (
        np.stack([pooled_state(row["prompt"] + row["completion"]) for row in own]) for own in (pool, queries)
    )
    return list(dict.fromkeys(np.argsort(-asked @ rows.T).T.ravel().tolist()))[:count]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tasks", type=Path)
    parser.add_argument("run", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--output", type=Path, default=Path("runs/selection"))
    options = parser.parse_args()

    source = Path(trimtab.Run(options.run).record["recipe"]["data"]["train"])
    pool, tasks = read_rows(source), task_rows(options.tasks)
    known, count = {row["prompt"] for row in pool}, len(pool) // 20
    tfidf = {
        "task": "attribution",
        "method": "tfidf",
        "data": {"train": source},
        "output": options.output / "tfidf",
    }
    indexes = {
        "airrep": trimtab.Attributor.load(options.run),
        "tfidf": trimtab.Attributor.load(trimtab.run(tfidf)),
    }
    losses = {}
    for seed in options.seeds:
        draw, folder, queries, held_out = random.Random(seed), options.output / str(seed), [], []
        for task in (targets := draw.sample(sorted(tasks), TARGET_TASKS)):
            fresh = list({row["prompt"]: row for row in tasks[task] if row["prompt"] not in known}.values())
            draw.shuffle(fresh)
            queries += fresh[:QUERIES]
            held_out += fresh[QUERIES : QUERIES + HELD_OUT]
        chosen = {name: index.select(queries, count) for name, index in indexes.items()}
        chosen |= {
            "states": by_hidden_states(pool, queries, count),
            "random": draw.sample(range(len(pool)), count),
        }
        tested = write_rows(folder / "held-out.jsonl", held_out)
        for name, numbers in chosen.items():
            rows = [pool[number] for number in sorted(numbers)]
            recipe = fine_tuning(
                "sft", write_rows(folder / f"{name}.jsonl", rows), tested, seed, num_train_epochs=2
            )
            metrics, own = measured(recipe, folder / name).metrics, sum(row["task"] in targets for row in rows)
            losses.setdefault(name, []).append(metrics["eval"]["loss"])
            change = f"{metrics['before']['loss']:.3f} to {metrics['eval']['loss']:.3f}"
            print(
                f"seed {seed} {name}: loss {change}; {own} of {count} rows are of the target's tasks", flush=True
            )
    print({name: round(fmean(own), 3) for name, own in losses.items()})


if __name__ == "__main__":
    main()

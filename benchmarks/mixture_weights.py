"""Mixture weights by a sweep's two-point bilevel descent, beside its Bayesian optimization, at equal fine-tunes.

    python -m benchmarks.mixture_weights TASKS

TASKS has the train.jsonl of Super-NaturalInstructions. Each seed draws four of its shortest tasks as the sources,
and two of those as the target. A search chooses on one set of target rows, and its mixture is then trained with
another seed and tested on other rows.
"""

import argparse
import random
from pathlib import Path

import numpy as np

import trimtab
from benchmarks.corpora import fine_tuning, measured, task_rows, write_rows

SOURCES, ROWS, STEPS, FINE_TUNES = 4, 60, 6, 9


def recipe_of(files, weights, held_out, seed):
    mixture = [{"dataset": file, "weight": float(weight)} for file, weight in zip(files, weights, strict=True)]
    return fine_tuning("sft", mixture, held_out, seed, max_steps=STEPS)


def searched(method, files, held_out, seed, folder):
    """The descent starts from equal weights, and takes the ranges only as bounds."""
    lowest = 0.01 if method == "bilevel" else 0.05
    space = {f"data.train.{at}.weight": {"low": lowest, "high": 1.0, "log": True} for at in range(SOURCES)}
    search = {"space": space, "method": method, "minimize": "eval.loss", "trials": FINE_TUNES, "seed": seed}
    base = recipe_of(files, [1] * SOURCES, held_out, seed)
    run = trimtab.run({"task": "sweep", "recipe": base, "output": folder} | search)
    weights = np.array([run.metrics["winner"]["values"][key] for key in space])
    return weights / weights.sum()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tasks", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--output", type=Path, default=Path("runs/mixture"))
    options = parser.parse_args()

    tasks = task_rows(options.tasks)
    shortest = sorted(tasks.values(), key=lambda rows: sum(len("".join(row.values())) for row in rows))[:8]
    for seed in options.seeds:
        sources, folder = random.Random(seed).sample(shortest, SOURCES), options.output / str(seed)
        files = [write_rows(folder / f"source-{at}.jsonl", rows[:ROWS]) for at, rows in enumerate(sources)]
        chosen_on, tested_on = (
            write_rows(folder / f"{name}.jsonl", [row for rows in sources[:2] for row in rows[part]])
            for name, part in (("validation", slice(ROWS, ROWS + 24)), ("test", slice(ROWS + 24, ROWS + 84)))
        )
        for name in ("equal", "expected_improvement", "bilevel"):
            weights = (
                [1 / SOURCES] * SOURCES
                if name == "equal"
                else searched(name, files, chosen_on, seed, folder / name)
            )
            run = measured(recipe_of(files, weights, tested_on, seed + 100), folder / f"{name}-tested")
            print(
                f"seed {seed} {name}: loss {run.metrics['eval']['loss']:.3f} at {np.round(weights, 2)}", flush=True
            )


if __name__ == "__main__":
    main()

"""Mixture weights by two-point bilevel descent, beside `task: sweep`, at equal fine-tunes.

    python -m benchmarks.mixture_weights TASKS

TASKS has the train.jsonl of Super-NaturalInstructions. Each seed draws four of its shortest tasks as the sources,
and two of those as the target. A search chooses on one set of target rows, and its mixture is then trained with
another seed and tested on other rows.
"""

import argparse
import math
import random
from pathlib import Path

import numpy as np
from scipy.special import softmax

import trimtab
from benchmarks.corpora import fine_tuning, measured, task_rows, write_rows

SOURCES, ROWS, STEPS, FINE_TUNES = 4, 60, 6, 8
RADIUS = 0.5


def recipe_of(files, weights, held_out, seed):
    mixture = [{"dataset": file, "weight": float(weight)} for file, weight in zip(files, weights, strict=True)]
    return fine_tuning("sft", mixture, held_out, seed, max_steps=STEPS)


def by_sweep(files, held_out, seed, folder):
    space = {f"data.train.{at}.weight": {"low": 0.05, "high": 1.0, "log": True} for at in range(SOURCES)}
    search = {"space": space, "minimize": "eval.loss", "trials": FINE_TUNES, "seed": seed, "output": folder}
    run = trimtab.run({"task": "sweep", "recipe": recipe_of(files, [1] * SOURCES, held_out, seed)} | search)
    weights = np.array([run.metrics["winner"]["values"][key] for key in space])
    return weights / weights.sum()


def by_descent(files, held_out, seed, folder):
    """Both fine-tunes of a step have one seed. The first step has length 1, whatever the scale of the loss."""
    draw, logits, squares = np.random.default_rng(seed), np.zeros(SOURCES), []
    for step in range(1, FINE_TUNES // 2 + 1):
        direction = draw.normal(size=SOURCES)
        direction = (direction - direction.mean()) / np.linalg.norm(direction - direction.mean())
        recipes = {
            sign: recipe_of(files, softmax(logits + sign * RADIUS * direction), held_out, seed) for sign in (1, -1)
        }
        above, below = (
            measured(own, folder / f"{step}_{sign}").metrics["eval"]["loss"] for sign, own in recipes.items()
        )
        squares.append((above - below) ** 2)
        logits -= (above - below) / math.sqrt(np.mean(squares) * step) * direction
    return softmax(logits)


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
        searches = {"equal": lambda *_: [1 / SOURCES] * SOURCES, "sweep": by_sweep, "bilevel": by_descent}
        for name, search in searches.items():
            weights = search(files, chosen_on, seed, folder / name)
            run = measured(recipe_of(files, weights, tested_on, seed + 100), folder / f"{name}-tested")
            print(
                f"seed {seed} {name}: loss {run.metrics['eval']['loss']:.3f} at {np.round(weights, 2)}", flush=True
            )


if __name__ == "__main__":
    main()

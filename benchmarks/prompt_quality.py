"""Trimtab's searches beside GEPA at equal calls, scored on rows or tasks that no search saw.

    pip install gepa==0.1.4
    python -m benchmarks.prompt_quality sentiment TASKS --writer http://127.0.0.1:8091/v1
    python -m benchmarks.prompt_quality sql ROWS --writer http://127.0.0.1:8091/v1 --base http://127.0.0.1:8092/v1

Replies are cached, so the command resumes, and seeds can run in separate processes.
"""

import argparse
import logging
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from benchmarks import gepa_search, prompt_tasks
from lmbase.chat.calls import open_replies
from lmbase.chat.config import ChatModelConfig
from lmbase.tasks.grading import Grader
from prompts import scores
from prompts.config import BEFORE, DEFAULT_SYSTEM_PROMPT, PromptSettings
from prompts.roles import ModelRoles
from prompts.splits import split_tasks
from prompts.strategies.cells import interleaved, trials_of
from trimtab import MetaSPO

# Both are model-written, from the description of the tasks, and were not tuned.
FIXED = {
    "sentiment": "You are a sentiment classifier. Read the text, decide whether the opinion that you are asked "
    "about is positive or negative, and reply with exactly one word: positive or negative. Do not explain.",
    "sql": "You translate questions into SQLite. Reply with one SELECT query and nothing else. Use only the table "
    "and columns in the schema, and filter with WHERE on the values in the question.",
}
ROWS = 200  # the training rows of all the source tasks together
GEPA_ROWS = 64  # in its validation set: the size that did best in `prompt_ablation`


class Benchmark(NamedTuple):
    source: list
    unseen: list
    models: dict
    calls: int


def benchmark_of(options):
    optimizer = prompt_tasks.writer(options.writer)
    if options.kind == "sql":
        base = prompt_tasks.served(options.base, "base", [";", "\n\nThis"], max_tokens=48)
        return Benchmark([prompt_tasks.sql_task(options.data)], [], {"base": base, "optimizer": optimizer}, 600)
    source, unseen = (
        prompt_tasks.sentiment_tasks(options.data, names)
        for names in (prompt_tasks.DEVELOPMENT, prompt_tasks.UNSEEN)
    )
    models = {"base": {"name": prompt_tasks.BASE, "max_tokens": 12}, "optimizer": optimizer}
    return Benchmark(source, unseen, models, 1000)


def search(method, benchmark, seed, cache):
    """The prompt that it finds, and its calls of the base model and of the optimizer."""
    source, _, models, calls = benchmark
    if method == "gepa":
        return gepa_search.search(source, models, cache, seed, calls, GEPA_ROWS, ROWS // len(source))
    settings = {
        "pool": {"strategy": "pool", "max_calls": calls, "rows": ROWS // len(source)},
        "pool-half": {
            "strategy": "pool",
            "max_calls": calls // 2,
            "rows": ROWS // len(source),
            "system_candidates": 4,
        },
        # With as many rows as the others, it could afford only a few candidates.
        "metaspo": {"max_calls": calls, "rows": 64 // len(source), "system_candidates": 4},
    }[method]
    result = MetaSPO(**models, cache=cache, seed=seed, guided=True, user_candidates=0, **settings).run(
        source, rows=2
    )
    return (
        result.system_prompt,
        result.metrics["search"]["base_calls"],
        result.metrics["calls"]["optimizer"]["calls"],
    )


def test(benchmark, prompts, cache):
    """Each task's grades under each prompt. Every test row is answered once, under one of the user prompts."""
    tasks = benchmark.unseen or benchmark.source
    _, splits = split_tasks([], tasks, PromptSettings(search={"rounds": 0}))
    roles = ModelRoles({"base": ChatModelConfig(**benchmark.models["base"])}, tasks, guided=None)
    graded = {split.task: {} for split in splits}
    with open_replies(cache) as database:
        grader = Grader(roles.callers(database)["base"], None, lambda *_: None)
        for name, text in prompts.items():
            for split in splits:
                trials = trials_of(text, interleaved([split], "test")[: len(split.test)])
                graded[split.task][name] = [[grade for grades in grader.grade(trials, "") for grade in grades]]
    return graded


def show(graded, runs, methods):
    table = scores.table(graded)["mean"]
    print(f"Majority baseline: {'none' if table['majority'] is None else round(100 * table['majority'], 1)}")
    for name, found in table["prompts"].items():
        print(f"{name:<14}{100 * found['score']:5.1f}  {found['unparsed']:4.0%} unparsed  {runs.get(name, '')}")
    for method in methods:
        # A method's seeds are averaged within each row, as several user prompts are.
        sides = {BEFORE: "gepa", method: method}
        pooled = {
            task: {side: [own[name][0] for name in own if name.split()[0] == of] for side, of in sides.items()}
            for task, own in graded.items()
        }
        mean = fmean(found["score"] for name, found in table["prompts"].items() if name.split()[0] == method)
        line = f"Mean of {method}: {100 * mean:.1f}"
        print(scores.verdict(f"{line}. Beside GEPA", scores.table(pooled), method) if "gepa" in methods else line)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("kind", choices=list(FIXED))
    parser.add_argument("data", type=Path)
    parser.add_argument("--writer", required=True, help="the URL of the server of the optimizer")
    parser.add_argument("--base", help="for sql, the URL of the server of the base model")
    parser.add_argument("--methods", nargs="+", default=["pool", "pool-half", "metaspo", "gepa"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--cache", type=Path, default=Path("runs/prompt-quality.sqlite"))
    options = parser.parse_args()
    logging.basicConfig(format="%(asctime)s %(message)s")

    benchmark, runs = benchmark_of(options), {}
    for seed in options.seeds:
        for method in options.methods:
            runs[f"{method} {seed}"] = found = search(method, benchmark, seed, options.cache)
            print(method, seed, found, flush=True)
    prompts = {BEFORE: DEFAULT_SYSTEM_PROMPT, "fixed": FIXED[options.kind]} | {
        n: run[0] for n, run in runs.items()
    }
    show(test(benchmark, prompts, options.cache), {name: run[1:] for name, run in runs.items()}, options.methods)


if __name__ == "__main__":
    main()

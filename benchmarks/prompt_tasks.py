"""The tasks and the models that the benchmarks of prompt searches share."""

import json

from benchmarks import checkers
from trimtab import Task

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Every design decision was made on the first four. The others only give the reported scores.
DEVELOPMENT = ["phones", "restaurants", "aspect_food", "aspect_service"]
UNSEEN = ["movies", "poems", "online_comments", "aspect_noise", "aspect_ambiance"]


def sentiment_tasks(folder, names, parts=("train", "test")):
    """`folder` has user_prompts.json, and a folder for each task with train.jsonl and test.jsonl."""
    prompts = json.loads((folder / "user_prompts.json").read_text(encoding="utf-8"))
    return [
        Task(name, prompt=prompts[name], **{part: folder / name / f"{part}.jsonl" for part in parts})
        for name in names
    ]


def sql_task(folder):
    """`folder` has train.jsonl and test.jsonl, whose rows are conversations."""
    return Task("sql", train=folder / "train.jsonl", test=folder / "test.jsonl", metric=checkers.sql_with_feedback)


def served(url, name, stop, **settings):
    return {"name": name, "base_url": url, "extra_body": {"stop": stop}, "timeout": 900.0} | settings


def writer(url):
    return served(url, "writer", ["\n"], concurrency=4)

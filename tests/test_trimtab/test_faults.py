"""Every task, killed at a random write, left without room, and resumed over damaged files, ends as if it were not.

TRIMTAB_FAULT_SEEDS=20 tries more moments.
"""

import io
import json
import multiprocessing
import os
import random
import resource
import signal
import sys
from pathlib import Path

import pytest
import torch

import trimtab
from lmbase.runs import is_run, writing
from tests import tiny
from trimtab import InputError
from trimtab.resuming import flat

TASKS = ["sft", "bpo", "prompts", "attribution", "select", "audit", "evaluate", "generate", "pipeline", "sweep"]
SEEDS = range(int(os.environ.get("TRIMTAB_FAULT_SEEDS", "1")))
on_write = []


def notice(event, arguments):
    if on_write and (event in ("os.rename", "sqlite3.connect") or (event == "open" and arguments[2] & 3)):
        on_write[0]()


sys.addaudithook(notice)


@pytest.fixture
def recipes(recipe, attribution, model_folder):
    del recipe["output"], attribution["output"]
    recipe["train"] |= {"save_steps": 1}
    local = {"name": str(model_folder), "max_tokens": 3}
    labelled = [{"input": row["prompt"], "target": row["Kind"]} for row in tiny.LESSONS]
    task = {"name": "kinds", "train": str(tiny.write_jsonl(Path("task.jsonl"), labelled)), "prompt": "{input}"}
    queries = str(tiny.write_jsonl(Path("queries.jsonl"), tiny.LESSONS[:2]))
    brief = recipe | {"samples": {"count": 0}}
    return {
        "sft": recipe | {"task": "sft", "lora": None},
        "bpo": recipe,
        "prompts": {"task": "prompts", "model": local, "optimizer_model": local, "tasks": {"source": [task]}}
        | {"search": {"rounds": 1, "rows": 4, "system_candidates": 1, "user_candidates": 0}}
        | {"evaluation": {"rows": 2}},
        "attribution": attribution | {"labels": {"subsets": 8, "subset_size": 2, "queries": 6}},
        "select": {"task": "select", "attribution": "index", "queries": queries, "drop": 3},
        "audit": {"task": "audit", "attribution": "index", "drop": 3},
        "evaluate": {"task": "evaluate", "model": str(model_folder), "data": {"eval": recipe["data"]["eval"]}}
        | {"samples": {"draws": 0, "max_new_tokens": 3}},
        "generate": {"task": "generate", "model": str(model_folder), "data": {"prompts": recipe["data"]["train"]}}
        | {"generation": {"n": 4, "max_new_tokens": 3}, "reward": "token_f1"},
        "pipeline": {"task": "pipeline", "stages": {"a": brief, "b": brief | {"model": "stage:a"}}},
        "sweep": {"task": "sweep", "recipe": brief, "space": {"lora.r": [2, 4]}, "minimize": "eval.loss"},
    }


def struck(recipe, write, fault):
    """Runs in a process of its own, with `fault` just before that write. Gives the exit code and the error."""

    def work():
        torch.set_num_threads(1)
        sys.stdout = sys.stderr = io.StringIO()
        writes = iter(range(sys.maxsize))
        on_write[:] = [lambda: next(writes) == write and fault()]
        try:
            trimtab.run(recipe)
        except Exception as error:
            errors.put(f"{type(error).__name__}: {error}")

    context = multiprocessing.get_context("fork")
    errors, process = context.SimpleQueue(), context.Process(target=work)
    process.start()
    process.join()
    return process.exitcode, None if errors.empty() else errors.get()


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def fill_the_disk():
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))


def damage(file):
    """As a lost block does: the size stays."""
    content = bytearray(file.read_bytes())
    content[-120:-20] = bytes(100)
    file.write_bytes(content)


def results(run):
    volatile = ["*seconds", "*from_cache"]
    text = json.dumps(dict(flat(run.metrics, volatile))).replace(str(run.path), "")
    files = (
        file for pattern in ("*.safetensors", "*.npy", "*.txt", "gen*.jsonl") for file in run.path.rglob(pattern)
    )
    kept = (file for file in files if "checkpoints" not in file.parts)
    return json.loads(text), {file.relative_to(run.path): file.read_bytes() for file in kept}


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("task", TASKS)
def test_faults_change_nothing_but_the_time(recipes, attribution, task, seed, monkeypatch):
    recipe, draw, writes = recipes[task], random.Random(f"{task} {seed}"), []
    if task in ("select", "audit"):
        trimtab.run({"task": "attribution", "method": "tfidf", "data": attribution["data"], "output": "index"})
    with monkeypatch.context() as counting:
        counting.setattr(sys.modules[__name__], "on_write", [lambda: writes.append(1)])
        clean = trimtab.run(recipe | {"output": "clean"})
    monkeypatch.setenv("TRIMTAB_CACHE", str(cache := Path("other-cache").resolve()))
    recipe["output"] = "struck"

    first, second = sorted(draw.sample(range(len(writes) * 9 // 10), 2))
    status, error = struck(recipe, first, fill_the_disk)
    assert (status, "OSError: The disk is full" in error) == (0, True), error
    assert struck(recipe, second - first, kill) in ((-signal.SIGKILL, None), (0, None))
    checkpoints = sorted(Path("struck").rglob("checkpoint-*/*.safetensors"))
    for file in [*checkpoints[-1:], *cache.glob("*/*.json"), *cache.glob("*/*.safetensors")]:
        if file.stat().st_size > 120:
            damage(file)

    (metrics, files), (expected, expected_files) = results(trimtab.run(recipe)), results(clean)
    assert metrics == expected
    assert files == expected_files
    assert trimtab.Run("struck").report_path.exists()


@pytest.mark.parametrize("task", ["sft", "prompts", "attribution", "evaluate", "pipeline"])
def test_a_second_command_on_a_folder_is_refused_and_writes_nothing(recipes, task):
    """On a sweep's, it is one more worker."""
    with writing(Path("busy")), pytest.raises(InputError, match=r"Another process is running in .*Wait for it"):
        trimtab.run(recipes[task] | {"output": "busy"})
    assert not is_run(Path("busy"))

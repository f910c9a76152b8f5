"""What the benchmarks of attribution share: files of rows, and a short fine-tune of a small model."""

import json
import shutil

import trimtab

MODEL = "distilbert/distilgpt2"
TUNING = {"learning_rate": 5e-5, "lr_scheduler_type": "constant", "per_device_train_batch_size": 16}


def read_rows(file):
    return [json.loads(line) for line in file.read_text(encoding="utf-8").splitlines()]


def write_rows(file, rows):
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("w", encoding="utf-8") as lines:
        lines.writelines(json.dumps(row) + "\n" for row in rows)
    return file


def task_rows(folder):
    """Super-NaturalInstructions rows by task, in the wording of the corpus that the LDS is measured on."""
    tasks = {}
    for row in read_rows(folder / "train.jsonl"):
        texts = {"prompt": f"Question: {row['input']}\nAnswer:", "completion": f" {row['output'][0]}"}
        tasks.setdefault(row["task"], []).append(texts)
    return tasks


def fine_tuning(task, rows, held_out, seed, **train):
    """A recipe without its `output`."""
    settings = {"train": TUNING | {"save_strategy": "no"} | train, "samples": {"count": 0}, "seed": seed}
    return {"task": task, "model": MODEL, "data": {"train": rows, "eval": held_out}} | settings


def measured(recipe, output):
    """Runs a fine-tune, and keeps its results but not its weights."""
    run = trimtab.Run(output) if (output / "metrics.json").exists() else trimtab.run(recipe | {"output": output})
    shutil.rmtree(run.path / "model", ignore_errors=True)
    return run

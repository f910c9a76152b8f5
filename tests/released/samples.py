"""A small sample of every stored format. `python -m tests.released.samples NAME` makes an archive of today's.

An archive is never made again. A format that changes gets a new one beside it, and all must still open.
"""

import json
import os
import shutil
import sqlite3
import subprocess
import sys
import tarfile
import tempfile
from contextlib import chdir, closing, contextmanager
from pathlib import Path
from unittest.mock import patch

import trimtab
from lmbase.chat.local import LocalModel
from tests import tiny

FOLDER = Path(__file__).parent
MARK = "/SAMPLE"  # stands for the folder that the runs are in
QUERY = [{"prompt": "Tell me about tea.", "completion": "No, never."}]


def recipes():
    tuning = {
        "task": "bpo",
        "model": "model",
        "data": {"train": "pairs.jsonl", "eval": "held.jsonl"},
        "lora": {"r": 2},
        "train": {"learning_rate": 3e-3, "per_device_train_batch_size": 3, "save_steps": 1},
        "samples": {"count": 1, "max_new_tokens": 3},
    }
    brief, local = tuning | {"train": {"save_strategy": "no"}}, {"name": "model", "max_tokens": 3}
    search = {"task": "sweep", "recipe": brief, "space": {"train.learning_rate": {"low": 1e-3, "high": 1e-2}}}
    return {
        "bpo": tuning,
        "halo": brief | {"task": "sft", "quant": {"method": "halo", "kernel": "plain"}},
        "prompts": {"task": "prompts", "model": local, "optimizer_model": local, "evaluation": {"rows": 2}}
        | {"tasks": {"source": [{"name": "kinds", "train": "task.jsonl", "prompt": "{input}"}]}}
        | {"search": {"rounds": 1, "rows": 4, "system_candidates": 1, "user_candidates": 0}},
        "attribution": {"task": "attribution", "model": "model", "encoder": "encoder"}
        | {"data": {"train": "lessons.jsonl"}, "labels": {"subsets": 8, "subset_size": 6, "queries": 9}}
        | {"fit": {"max_steps": 5, "gradient_rows": 16}, "train": {"learning_rate": 3e-3}},
        "select": {"task": "select", "attribution": "attribution", "queries": "queries.jsonl", "drop": 3},
        "evaluate": {"task": "evaluate", "model": "model", "data": {"eval": "held.jsonl"}}
        | {"samples": {"draws": 0, "max_new_tokens": 3}},
        "pipeline": {"task": "pipeline", "stages": {"search": search | {"minimize": "eval.loss", "trials": 1}}},
    }


def wherever_the_model_is():
    """A reply is known by its model's folder too, and the sample's moves."""
    make = LocalModel.__init__

    def placeless(self, *args):
        make(self, *args)
        self.identity[0] = MARK

    return patch.object(LocalModel, "__init__", placeless)


def lay_out():
    small = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "tie_word_embeddings": True}
    for name, model in (("model", tiny.make_model(**small)), ("encoder", tiny.make_encoder())):
        model.save_pretrained(name)
        tiny.make_tokenizer().save_pretrained(name)
    labelled = [{"input": row["prompt"], "target": row["Kind"]} for row in tiny.LESSONS]
    files = {"pairs": tiny.PAIRS[:9], "held": tiny.PAIRS[9:], "lessons": tiny.LESSONS, "task": labelled}
    for name, rows in (files | {"queries": QUERY}).items():
        tiny.write_jsonl(Path(f"{name}.jsonl"), rows)


def make():
    lay_out()
    for name, recipe in recipes().items():
        trimtab.run(recipe | {"output": name})
    subprocess.run([sys.executable, "-m", "trimtab", "export", "bpo", "--to", "export"], check=True)


def finish():
    Path("scores.json").write_text(json.dumps(trimtab.Attributor.load("attribution").scores(QUERY).tolist()))
    for pattern in ("report.html", "training_args.bin", "README.md", "*.lock"):  # Nothing reads these.
        for file in Path().rglob(pattern):
            file.unlink()
    for file in Path().rglob("run.json"):
        file.write_text(json.dumps(json.loads(file.read_text()) | {"hardware": {"system": "Linux", "cores": 2}}))


def move(folder, old, new):
    for file in folder.rglob("*"):
        if file.suffix in (".json", ".jsonl", ".yaml") and old in (text := file.read_text(encoding="utf-8")):
            file.write_text(text.replace(old, new), encoding="utf-8")
    with closing(sqlite3.connect(folder / "attribution/index/index.sqlite", isolation_level=None)) as database:
        database.execute("UPDATE sources SET source = replace(source, ?, ?)", (old, new))
        database.execute("VACUUM")


def unpack(archive, folder):
    with tarfile.open(archive) as files:
        files.extractall(folder, filter="data")
    move(folder, MARK, str(folder))


@contextmanager
def archived(name):
    """What is made in the working directory goes into the archive."""
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch), wherever_the_model_is():
        os.environ["TRIMTAB_CACHE"] = str(Path("cache").resolve())
        yield
        shutil.make_archive(str(name), "xztar")


if __name__ == "__main__":
    with archived(FOLDER / sys.argv[1]):
        make()
        finish()
        move(Path.cwd(), str(Path.cwd()), MARK)

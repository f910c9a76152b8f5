"""A small sample of the formats that the first release did not have, from the tasks that learn from feedback.

`python -m tests.released.feedback NAME` makes an archive. Like the others, none is ever made again.
Its paths are not rewritten, so wherever it is unpacked, it is a project that has moved.
"""

import json
import shutil
import sys
from pathlib import Path

import trimtab
from tests import tiny
from tests.released import samples

FOLDER = Path(__file__).with_name("feedback_runs")
ARCHIVES = sorted(FOLDER.glob("*.tar.xz"))
CHECKER = "def length(reply, row):\n    return len(reply) / 10\n"


def recipes():
    first = samples.recipes()
    tuning = first["bpo"] | {"data": {"train": "thumbs.jsonl", "eval_fraction": 0}, "samples": {"count": 0}}
    tuning["train"] = tuning["train"] | {"max_steps": 3}
    sampling = {"reward": "checks.py:length", "generation": {"n": 3, "max_new_tokens": 3}}
    return {
        "kto": tuning | {"task": "kto"},
        "online": tuning | {"task": "online", "data": {"train": "held.jsonl", "eval_fraction": 0}} | sampling,
        "generate": {"task": "generate", "model": "model", "data": {"prompts": "held.jsonl"}}
        | {"budget": {"tokens": 10_000}}
        | sampling,
        "prompts": first["prompts"] | {"search": {"strategy": "pool", "rows": 4, "max_calls": 60}},
        "attribution": {"task": "attribution", "model": "kto", "encoder": "encoder", "labels": {"subsets": 0}},
        "audit": {"task": "audit", "attribution": "attribution", "drop": 2},
    }


def make():
    samples.lay_out()
    Path("checks.py").write_text(CHECKER)
    thumbs = [row | {"thumb": "down" if row["Kind"] == "curt" else "up"} for row in tiny.LESSONS]
    tiny.write_jsonl(Path("thumbs.jsonl"), thumbs)
    for name, recipe in recipes().items():
        trimtab.run(recipe | {"output": name})
    Path("audit.json").write_text(json.dumps(trimtab.Attributor.load("attribution").audit()["rows"]))
    samples.finish()
    shutil.rmtree("cache/gradients-v1")  # The first release's sample has that format.


if __name__ == "__main__":
    with samples.archived(FOLDER / sys.argv[1]):
        make()

"""The manual's walk-throughs, run as they are printed, on the real model."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import trimtab
from tests import consumers
from tests.test_trimtab.test_standin import launch

pytestmark = pytest.mark.slow
FOLDER = Path(trimtab.__file__).parents[1] / "docs" / "walk-throughs"
_BLOCK = re.compile(r"(?:as `(\S+)`:\n\n)?```(\w+)\n(.*?)```", re.DOTALL)
_IN_IPYTHON = """
import json, os, sys
from IPython.core.interactiveshell import InteractiveShell
os.chdir(sys.argv[1])
shell = InteractiveShell.instance(system_raise_on_error=True)
for cell in json.loads(sys.argv[2]):
    shell.run_cell(cell).raise_error()
"""


def shell(script, **variables):
    path = os.pathsep.join([str(Path(sys.executable).parent), consumers.PATH])
    done = subprocess.run(
        ["bash", "-e", "-o", "pipefail", "-c", script],
        env=os.environ | {"PATH": path, "COLUMNS": "200"} | variables,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert not done.returncode, f"{script}\n{done.stderr[-3000:]}"
    return done.stdout.strip()


def commands_of(page):
    """Each block of commands. The files that the page says to save are written on the way."""
    for name, language, text in _BLOCK.findall((FOLDER / page).read_text(encoding="utf-8")):
        if language == "sh":
            yield text
        else:
            Path(name).write_text(text, encoding="utf-8")


def test_from_a_spreadsheet_to_ollama(tmp_path):
    *local, served = commands_of("spreadsheet-to-ollama.md")
    assert "negative" in list(map(shell, local))
    accuracy = trimtab.Run("runs/accuracy").metrics
    assert accuracy["eval"]["reward"] > max(accuracy["reference"]["reward"], 0.6)
    with consumers.ollama(tmp_path) as (url, _):
        assert shell(served, OLLAMA_HOST=url, HOME=str(tmp_path)) == "positive"


def test_from_a_checker_to_a_better_model():
    *_, answer = map(shell, commands_of("checker-to-better-model.md"))
    metrics = trimtab.Run("runs/reviews").metrics
    assert metrics["eval"]["reward"] > metrics["before"]["reward"] + 0.25
    assert answer.lower().strip(".") in ("positive", "negative")


def test_from_a_bad_answer_to_clean_data():
    trained, *_, again = map(shell, commands_of("bad-answer-to-clean-data.md"))
    assert "Neptune" in trained.splitlines()[-1]
    assert "Jupiter" in again.splitlines()[-1]
    before, after = (set(Path(name).read_text().splitlines()) for name in ("lessons.jsonl", "clean.jsonl"))
    assert "forum" not in {json.loads(line)["source"] for line in after}
    assert len(before - after) <= 5 + 2


def test_the_notebook_on_a_t4(tmp_path):
    cells = []
    for cell in json.loads((FOLDER / "cloud-gpu.ipynb").read_text(encoding="utf-8"))["cells"]:
        tags = cell["metadata"].get("tags", ())
        cells += ["".join(cell["source"])] * (cell["cell_type"] == "code" and "install" not in tags)
        small = "model=HuggingFaceTB/SmolLM2-135M-Instruct train.learning_rate=1e-3"
        cells += [f"OVERRIDES = {small!r}"] * ("parameters" in tags)
    (program := tmp_path / "trimtab").write_text(
        f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m tests.standin trimtab "$@"\n'
    )
    program.chmod(0o755)
    variables = {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}", "PYTHONPATH": str(FOLDER.parents[1])}
    variables |= {"STANDIN": "t4", "IPYTHONDIR": str(tmp_path / "ipython")}
    (folder := tmp_path / "notebook").mkdir()
    done = launch(sys.executable, "-c", _IN_IPYTHON, folder, json.dumps(cells), **variables)
    assert not done.returncode, done.stdout[-3000:] + done.stderr[-3000:]
    run = trimtab.Run(folder / "runs/first")
    assert run.record["paths"]["precision"] == "float16"
    assert run.metrics["eval"]["loss"] < run.metrics["before"]["loss"] / 2
    assert (folder / "model.tar").stat().st_size > 2 * 134e6

"""A task is one entry in `trimtab.tasks.TASKS`, and its own fields say what may change on resume."""

import ast
import json
from pathlib import Path
from pkgutil import resolve_name
from typing import Annotated

import pytest

import trimtab
from lmbase.jobs import Job
from lmbase.section import MAY_CHANGE, Recipe
from trimtab import InputError, Run, tasks
from trimtab.recipe import reference
from trimtab.recipe.loading import load_recipe
from trimtab.report.pages import ReportBody, Tile
from trimtab.resuming import differences
from trimtab.tasks import TASKS, Product, TaskEntry


class EchoRecipe(Recipe):
    system_prompt: str
    """The text to repeat."""
    times: int = 2
    """How often to repeat it."""
    note: Annotated[str, MAY_CHANGE] = ""
    """It does not affect the result."""


class EchoJob(Job):
    def __init__(self, recipe, earlier):
        self.text = recipe.system_prompt * recipe.times
        self.stored_recipe, self.data_record, self.model_fingerprint = recipe.model_dump(), {}, ""

    def run(self, folder, progress):
        return {"text": self.text, "length": len(self.text)}

    def inspect(self, shown):
        return {"findings": {}, "masks": [], "estimates": {}}

    def write_stub(self, folder):
        return {"text": "stub"}


@pytest.fixture
def echo(monkeypatch):
    entry = TaskEntry(
        EchoRecipe,
        EchoJob,
        show=lambda run: print("Echo:", run.metrics["text"]),
        report=lambda run: ReportBody([Tile("Echoed", run.metrics["text"])], [], []),
        products={Product.SYSTEM_PROMPT: lambda run, key: run.metrics["text"]},
    )
    monkeypatch.setitem(TASKS, "echo", entry)
    return {"task": "echo", "system_prompt": "ab"}


def test_a_new_task_is_checked_run_shown_reported_and_documented(echo, command):
    Path("e.yaml").write_text(json.dumps(echo))
    assert "would start" in command("check", "e.yaml")[1]
    assert "Did you mean `times`?" in command("run", "e.yaml", "time=3")[2]
    status, out, _ = command("run", "e.yaml", "times=3")
    assert (status, out.splitlines()[0]) == (0, "Echo: ababab")
    assert "<strong>ababab</strong>" in Run("runs/e").report_path.read_text()
    assert "has already finished" in command("run", "e.yaml", "times=3", "note=again")[2]
    assert "times: was 3, is 2" in command("run", "e.yaml")[2]
    assert "| `times` | `2` | How often to repeat it. |" in reference.pages()["recipe-reference.md"]
    with pytest.raises(InputError, match="task echo, and its result is not a model"):
        _ = Run("runs/e").model_path


def test_a_new_task_is_swept_and_feeds_a_later_stage(echo):
    stages = {
        "model": {"task": "sweep", "recipe": echo, "space": {"times": [1, 3, 2]}, "maximize": "length"},
        "again": echo | {"system_prompt": "stage:model"},
    }
    pipeline = {"task": "pipeline", "stages": stages, "output": "line"}
    run = trimtab.run(pipeline)
    assert run.metrics["stages"]["again"]["text"] == "ab" * 6
    with pytest.raises(InputError, match="not a model"):  # Its folder `model` is only a stage.
        _ = run.model_path
    with pytest.raises(InputError, match="takes a model, which the `echo` stage model does not produce"):
        trimtab.run(pipeline, {"stages.again": {"task": "evaluate", "model": "a/b", "reference": "stage:model"}})


def test_every_function_that_the_table_names_exists():
    calls = [node for node in ast.walk(ast.parse(Path(tasks.__file__).read_text())) if isinstance(node, ast.Call)]
    given = (call.args[0] for call in calls if getattr(call.func, "id", "") == "lazy")
    names = [own.value for own in given if isinstance(own, ast.Constant)]
    names += [objective.preparation for objective in tasks.OBJECTIVES.values()]
    assert len(names) >= 21
    assert all(callable(resolve_name(name)) for name in names)


SERVED = {"name": "m", "base_url": "http://localhost:1/v1"}  # Only recipes are compared, so nothing is called.
TASK = {"name": "t", "train": "a.csv"}
SFT = {"task": "sft", "model": "a/b", "data": {"train": "a.csv"}}
EVALUATE = {"task": "evaluate", "model": SERVED, "judge": {"model": SERVED}, "tasks": [TASK]}
PROMPTS = {"task": "prompts", "model": SERVED, "optimizer_model": SERVED, "tasks": {"source": [TASK]}}
SWEEP = {"task": "sweep", "recipe": SFT, "space": {"lora.r": {"low": 1, "high": 4}}, "minimize": "eval.loss"}


@pytest.mark.parametrize(
    ("recipe", "free", "binding"),
    [
        (SFT, ["data.train=[b.csv]", "samples.count=1", "train.fsdp=true", "output=b"], "train.eval_kl=true"),
        (EVALUATE, ["model.timeout=5", "judge.model.retries=0", "tasks.0.test=b.csv"], "samples.count=1"),
        (PROMPTS, ["cache=c", "optimizer_model.concurrency=1", "tasks.source.0.train=b.csv"], "search.beam=1"),
        (SWEEP, ["trials=3", "test=b.csv", "recipe.samples.count=1", "recipe.data.train=b.csv"], "recipe.seed=1"),
    ],
)
def test_only_marked_keys_may_change_on_resume(recipe, free, binding):
    def record(*overrides):
        stored = load_recipe(recipe | {"output": "a"}, overrides).model_dump(exclude_none=True)
        return {"recipe": stored, "data": {}, "model_fingerprint": "", "processes": 1}

    [change] = differences(record(), record(*free, binding))
    assert change.startswith(binding.partition("=")[0] + ": was ")

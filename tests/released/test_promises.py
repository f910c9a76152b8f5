"""Programs written against a release keep working, and what it stored still opens."""

import json
import shutil
import sqlite3
import tarfile
from contextlib import closing
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import trimtab
from attribution.labels.target import Target
from lmbase.chat.local import LocalModel
from lmbase.models.hub import locate_model
from lmbase.models.loading import load_model
from lmbase.runs import read_lines
from lmbase.scoring.cache import LogpCache
from tests.released import feedback, samples, sharded, surface
from trimtab import Run
from trimtab.commands.comparing import compare

# Where the first release defines each public name. Programs and pickles may import it from there.
FIRST_HOMES = [
    ("align.arguments", "BPOConfig"),
    ("align.bpo", "BPOTrainer"),
    ("align.halo", "HaloTrainer"),
    ("align.losses", "bregman_loss"),
    ("align.optimizers.koala", "Koala"),
    ("align.optimizers.preconditioned", "PreconditionedSGD"),
    ("align.optimizers.stability", "StabSGD"),
    ("attribution.airrep", "AirRep"),
    ("attribution.attributor", "Attributor"),
    ("lmbase.errors", "InputError"),
    ("lmbase.errors", "TrainingError"),
    ("lmbase.runs", "Run"),
    ("lmbase.tasks.task", "Task"),
    ("prompts.metaspo", "MetaSPO"),
    ("quant.config", "HaloConfig"),
    ("quant.convert", "apply_halo"),
    ("trimtab.runner", "run"),
]


def test_no_name_argument_flag_key_or_default_is_lost_or_added_unawares():
    assert surface.pinned() - surface.lines() == set(), "This breaks programs."
    assert surface.lines() - surface.pinned() == set(), "To keep it for good: python -m tests.released.surface"


@pytest.mark.parametrize(("module", "name"), FIRST_HOMES)
def test_a_public_name_imports_from_its_first_module_and_from_its_package(module, name):
    public, package = getattr(trimtab, name), module.partition(".")[0]
    assert getattr(import_module(module), name) is public
    assert public.__module__ == module
    if package != "lmbase":
        assert getattr(import_module(package), name) is public


def test_the_documented_attributes_of_instances_are_there(stored):
    assert Run("bpo").path == Path("bpo")
    assert trimtab.Attributor.load("attribution").trust == Run("attribution").metrics["verdict"]
    model = torch.nn.Sequential(torch.nn.Linear(64, 64))
    trimtab.apply_halo(model, trimtab.HaloConfig(kernel="plain"))
    assert {"kernel", "converted"} <= model.halo_report.keys()


@pytest.fixture(params=sorted(samples.FOLDER.glob("*.tar.xz")), ids=lambda archive: archive.name)
def stored(request, tmp_path):
    samples.unpack(request.param, tmp_path)  # Its cache is then the one in use.


def interrupt(run):
    """As if it had been killed just before its end."""
    file = Path(run, "run.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"status": "running"}))


def test_every_finished_run_opens_and_is_known_as_its_own_recipes(stored):
    for name in samples.recipes().keys() - {"select"}:  # That one knows its index by its path.
        metrics = Run(name).metrics
        assert trimtab.run(f"{name}/recipe.yaml").metrics == metrics
        assert name in Run(name).report_path.read_text()
    assert len(Path("select", Run("select").metrics["file"]).read_text().splitlines()) == 33
    assert compare([Path("bpo"), Path("evaluate")])["rows"] == 3


def test_a_checkpoint_resumes_to_where_the_run_ended(stored):
    expected = load_file("bpo/model/adapter_model.safetensors")
    shutil.rmtree("bpo/checkpoints/checkpoint-3")
    interrupt("bpo")
    run = trimtab.run("bpo/recipe.yaml")
    assert [entry["step"] for entry in read_lines(run, "log.jsonl") if entry["event"] == "resumed"] == [2]
    torch.testing.assert_close(load_file("bpo/model/adapter_model.safetensors"), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("archive", sharded.ARCHIVES, ids=lambda archive: archive.name)
def test_a_sharded_checkpoint_resumes_in_one_process(archive, tmp_path):
    sharded.resume(archive, tmp_path)
    sharded.assert_ended_as_stored(tmp_path)


@pytest.mark.parametrize("archive", sharded.ARCHIVES, ids=lambda archive: archive.name)
def test_a_sharded_checkpoint_resumes_in_shards(archive, shared):
    sharded.assert_ended_as_stored(shared / archive.name)


def test_cached_log_probabilities_are_read(stored, monkeypatch):
    with closing(sqlite3.connect("cache/logps-v1.sqlite")) as database:
        [(key,)] = database.execute("SELECT DISTINCT weights FROM logps WHERE weights LIKE '%float32'")
    # A later transformers may give the same model another config, and then rightly misses.
    monkeypatch.setattr("lmbase.scoring.cache.config_digest", lambda model: key.split()[1])
    monkeypatch.setattr(LogpCache, "_write", lambda *_: pytest.fail("scored again"))
    again = trimtab.run("bpo/recipe.yaml", ["output=again"]).metrics
    assert again["eval"]["loss"] == pytest.approx(Run("bpo").metrics["eval"]["loss"], abs=1e-3)


def test_an_index_gives_its_scores_and_labels_are_not_made_again(stored, monkeypatch):
    scores = trimtab.Attributor.load("attribution").scores(samples.QUERY)
    np.testing.assert_allclose(scores, json.loads(Path("scores.json").read_text()), atol=1e-3)
    monkeypatch.setattr(Target, "losses", lambda *_: pytest.fail("labelled again"))
    again = trimtab.run("attribution/recipe.yaml", ["method=tfidf", "fit=null", "output=again"])
    assert read_lines(again, "labels.jsonl") == read_lines(Run("attribution"), "labels.jsonl")


def test_a_search_resumes_on_its_replies(stored, monkeypatch):
    expected = Run("prompts").system_prompt
    monkeypatch.setattr(LocalModel, "reply", lambda *_: pytest.fail("asked again"))
    interrupt("prompts")
    with samples.wherever_the_model_is():
        assert trimtab.run("prompts/recipe.yaml").system_prompt == expected


def test_a_study_goes_on(stored):
    [first] = Run("pipeline/search").metrics["trials"]
    trials = trimtab.run("pipeline/recipe.yaml", ["stages.search.trials=2"]).metrics["stages"]["search"]["trials"]
    assert (len(trials), trials[0]) == (2, first)


def test_an_export_is_still_its_runs_model(stored):
    models = (
        load_model(locate_model(name), torch.device("cpu"), torch.float32, None) for name in ("bpo", "export")
    )
    torch.testing.assert_close(*(model(torch.tensor([[5, 6, 7]])).logits for model in models), atol=1e-4, rtol=0)


@pytest.fixture(params=feedback.ARCHIVES, ids=lambda archive: archive.name)
def stored_feedback(request, tmp_path):
    with tarfile.open(request.param) as files:
        files.extractall(tmp_path, filter="data")


def test_every_run_on_feedback_opens_and_is_known_as_its_own_recipes(stored_feedback):
    for name in feedback.recipes().keys() - {"audit"}:  # That one knows its index by its path.
        metrics = Run(name).metrics
        assert trimtab.run(f"{name}/recipe.yaml").metrics == metrics
    assert len(Path("audit", Run("audit").metrics["file"]).read_text().splitlines()) == 34


@pytest.mark.parametrize("name", ["kto", "online"])
def test_a_checkpoint_on_feedback_resumes_to_where_the_run_ended(stored_feedback, name):
    expected = load_file(file := f"{name}/model/adapter_model.safetensors")
    shutil.rmtree(f"{name}/checkpoints/checkpoint-3")
    interrupt(name)
    run = trimtab.run(f"{name}/recipe.yaml")
    assert [entry["step"] for entry in read_lines(run, "log.jsonl") if entry["event"] == "resumed"] == [2]
    torch.testing.assert_close(load_file(file), expected, atol=1e-4, rtol=0)


def resumed_without_asking(name, monkeypatch):
    monkeypatch.setattr(LocalModel, "reply", lambda *_: pytest.fail("asked again"))
    interrupt(name)
    with samples.wherever_the_model_is():
        return trimtab.run(f"{name}/recipe.yaml")


def test_a_pool_search_resumes_on_its_replies(stored_feedback, monkeypatch):
    expected = Run("prompts").metrics["source"]
    assert resumed_without_asking("prompts", monkeypatch).metrics["source"] == expected


def test_a_ledger_keeps_what_each_model_has_spent(stored_feedback, monkeypatch):
    tokens = Run("generate").metrics["spending"]["tokens"]
    spending = resumed_without_asking("generate", monkeypatch).metrics["spending"]
    assert (spending["tokens"], spending["models"]["model"]["requests"]) == (tokens, 3 * 3)


def test_stored_generations_are_trained_on(stored_feedback):
    data = {"train": "generate/generations.jsonl", "eval_fraction": 0}
    run = trimtab.run({"task": "sft", "model": "model", "data": data, "output": "again"})
    assert run.metrics["train"]["rows"] == 3


def test_an_index_of_labelled_answers_with_a_kernel_head_gives_its_scores_and_its_audit(stored_feedback):
    assert json.loads(Path("attribution/encoder/config.json").read_text())["airrep"]["format_version"] == 2
    attributor = trimtab.Attributor.load("attribution")
    np.testing.assert_allclose(
        attributor.scores(samples.QUERY), json.loads(Path("scores.json").read_text()), atol=1e-3
    )
    audits = attributor.audit()["rows"], json.loads(Path("audit.json").read_text())
    now, then = ({row["row"]: row["score"] for row in rows} for rows in audits)
    assert now == pytest.approx(then, abs=0.01)

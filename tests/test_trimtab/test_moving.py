"""A project that was moved or copied works as it did, and a copy leaves the original alone."""

import json
import shutil
import tarfile
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

import trimtab
from lmbase.models.hub import locate_model
from lmbase.rewards.config import RewardPart
from lmbase.runs import read_lines
from lmbase.runs.moves import CODE_KEYS, PATH_KEYS, Whereabouts
from lmbase.section import Place
from tests import tiny
from tests.released import samples
from tests.test_trimtab import project
from trimtab import InputError, Run
from trimtab.commands.comparing import compare
from trimtab.recipe.loading import load_recipe
from trimtab.recipe.schema import keys_of, takes_code
from trimtab.report import charts
from trimtab.tasks import recipe_classes

STAGES = list(project.RECIPES["line"]["stages"])


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """The folder in which the project ran, and a copy of it to take others from."""
    root = tmp_path_factory.mktemp("home").resolve()
    project.lay_out(root / "p1")
    with chdir(root / "p1"), pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRIMTAB_CACHE", str(root / "cache"))
        for name in ("curves", "histogram", "bars", "scatter"):
            patch.setattr(charts, name, lambda title, *args, **options: charts.Chart(title, "data:,"))
        for name in project.RECIPES:
            trimtab.run(f"{name}.yaml")
    return root / "p1", (root / "p1").rename(root / "kept")


@pytest.fixture
def original(built, monkeypatch):
    monkeypatch.chdir(shutil.copytree(built[1], built[0]))
    yield built[0]
    shutil.rmtree(built[0], ignore_errors=True)


@pytest.fixture
def copied(original, tmp_path, monkeypatch):
    """Every file of the original is spoilt, so that reading one fails. None may change."""
    copy = shutil.copytree(original, tmp_path / "other" / "home" / "p2")
    for file in (file for file in original.rglob("*") if file.is_file()):
        file.write_text("spoilt")
    before = stamps(original)
    monkeypatch.chdir(copy)
    yield copy
    assert stamps(original) == before


@pytest.fixture
def moved(original, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.move(original, tmp_path / "p2"))
    return tmp_path / "p2"


def stamps(folder):
    return {file: file.stat().st_mtime_ns for file in Path(folder).rglob("*") if file.name != ".lock"}


def results(folder="runs"):
    return {file: stamp for file, stamp in stamps(folder).items() if file.suffix in (".safetensors", ".jsonl")}


def interrupt(run):
    file = Path(run, "run.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"status": "running"}))


def base_of(name):
    return Path(locate_model(str(Path(name).absolute())).base.name)


@pytest.mark.parametrize("how", ["copied", "moved"])
def test_finished_runs_have_nothing_to_do(how, request):
    request.getfixturevalue(how)
    inner = [*(f"runs/line/{name}" for name in STAGES), "runs/tuned", "runs/best"]
    before = list(map(stamps, inner))
    for name in project.RECIPES:
        trimtab.run(f"{name}.yaml")
    assert list(map(stamps, inner)) == before
    assert not Path("runs/line/superseded").exists()


def test_a_copy_exports_chats_explains_and_reports(copied, command, original):
    assert command("export", "runs/line/more", "--to", "merged")[0] == 0
    assert len(json.loads(Path("merged/export.json").read_text())["stages"]) == 3
    assert command("export", "runs/tuned", "--checkpoint", "2", "--adapter", "--to", "bare")[0] == 0
    named = json.loads(Path("bare/adapter_config.json").read_text())["base_model_name_or_path"]
    assert named == str(copied / "model")
    for run in ("more", "search"):
        assert command("chat", f"runs/line/{run}", "--max-new-tokens", "2", stdin="Hello\n")[0] == 0
    status, out, _ = command("explain", "runs/line/why", "--queries", "data/queries.jsonl", "--json")
    assert (status, json.loads(out)["queries"][0]["most"][0]["file"]) == (0, str(copied / "data/pairs.jsonl"))
    Path("runs/tuned/report.html").unlink()
    assert str(original) not in trimtab.run("tuned.yaml").report_path.read_text()


def test_an_old_evaluation_compares_with_one_made_in_the_copy(copied):
    stage = project.RECIPES["line"]["stages"]["measured"]
    again = trimtab.run(stage | {"model": "runs/line/more", "output": "runs/again"})
    found = compare([Path("runs/line/measured"), again.path])
    assert found["settings"] == {}
    assert not any(any(metric["apart"]) for metric in found["figures"])


def test_a_changed_stage_of_a_copy_trains_on_the_copys_files(copied):
    line = json.loads(Path("line.yaml").read_text())
    line["stages"] = {name: line["stages"][name] for name in STAGES[:3]}
    before = results("runs/line/adapter")
    trimtab.run(line | {"output": "runs/line"}, ["stages.more.train.learning_rate=1e-2"])
    assert results("runs/line/adapter") == before
    more = Path("runs/line/more")
    assert json.loads((more / "run.json").read_text())["data"]["train"]["source"] == str(
        copied / "data/pairs.jsonl"
    )
    named = json.loads((more / "model/adapter_config.json").read_text())["base_model_name_or_path"]
    assert named == str(copied / "runs/line/full/model")
    assert base_of("runs/line/superseded/more-1") == copied / "runs/line/full/model"


def test_a_run_resumes_after_each_move_and_its_older_checkpoints_still_open(copied, tmp_path, monkeypatch):
    expected = load_file("runs/tuned/model/adapter_model.safetensors")
    shutil.rmtree("runs/tuned/checkpoints/checkpoint-3")
    interrupt("runs/tuned")
    run = trimtab.run("tuned.yaml")
    assert [entry["step"] for entry in read_lines(run, "log.jsonl") if entry["event"] == "resumed"] == [2]
    torch.testing.assert_close(load_file(run.model_path / "adapter_model.safetensors"), expected, rtol=0, atol=0)
    monkeypatch.chdir(shutil.copytree(copied, tmp_path / "p3"))
    for name in ("runs/tuned", "runs/tuned/model", "runs/tuned/checkpoints/checkpoint-2"):
        assert base_of(name) == tmp_path / "p3/model"


def test_a_sweep_finds_its_trials_although_their_values_are_paths(copied):
    before = results("runs/best/trials")
    Path("runs/best/study.sqlite").unlink()
    interrupt("runs/best")
    trials = trimtab.run("best.yaml").metrics["trials"]
    assert results("runs/best/trials") == before
    assert trials[0]["values"] == {"data.train": str(copied / "data/pairs.jsonl")}


def test_the_recipes_that_runs_wrote_name_the_copys_files(copied):
    stored, winner = load_recipe("runs/tuned/recipe.yaml"), load_recipe("runs/best/winner.yaml")
    assert (stored.output, stored.data.eval) == (str(copied / "runs/tuned"), str(copied / "data/held.jsonl"))
    assert (winner.output, winner.model) == (str(copied / "runs/best-winner"), str(copied / "model"))


def test_what_a_copy_lacks_is_missing_although_the_original_has_it(original, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(original, tmp_path / "p2", ignore=shutil.ignore_patterns("held.jsonl")))
    with pytest.raises(InputError, match=r"p2/data/held\.jsonl does not exist"):
        trimtab.run({"task": "evaluate", "model": "runs/tuned", "output": "measured"})
    shutil.rmtree("model")
    shutil.rmtree("data")
    with pytest.raises(InputError, match=r"is .*p2/model, which does not exist"):
        base_of("runs/tuned")


@pytest.mark.parametrize("place", ["runs/renamed", "runs/old/line", "../elsewhere"])
def test_only_the_output_moves(original, place):
    Path(place).parent.mkdir(exist_ok=True)
    shutil.move("runs/line", place)
    before = [stamps(f"{place}/{name}") for name in STAGES]
    trimtab.run("line.yaml", [f"output={place}"])
    assert [stamps(f"{place}/{name}") for name in STAGES] == before
    assert base_of(f"{place}/more") == Path(place, "full/model").resolve()
    assert Run(f"{place}/more").record["recipe"]["data"]["train"] == str(original / "data/pairs.jsonl")
    shutil.rmtree(place)


def test_a_run_that_moves_beside_another_model_of_the_same_name_keeps_its_own(original, tmp_path):
    tiny.make_model(seed=1).save_pretrained(tmp_path / "model")
    (tmp_path / "runs").mkdir()
    assert base_of(shutil.move("runs/tuned", tmp_path / "runs")) == original / "model"


def test_a_project_whose_runs_folder_is_a_link_moves(original, tmp_path, monkeypatch, command):
    Path("runs").symlink_to(shutil.move("runs", tmp_path / "scratch"))
    monkeypatch.chdir(shutil.move(original, tmp_path / "p2"))
    assert command("chat", "runs/tuned", "--max-new-tokens", "1", stdin="Hello\n")[0] == 0


def test_files_that_moved_on_their_own_are_found_once_the_recipe_names_them(original):
    Path("model").rename("base")
    Path("data").rename("rows")
    with pytest.raises(InputError, match="run the recipe that names it again with its new path"):
        base_of("runs/tuned")
    before = results()
    for file in Path().glob("*.yaml"):
        file.write_text(file.read_text().replace('"data/', '"rows/').replace(': "model"', ': "base"'))
        trimtab.run(file)
    assert {file for file, stamp in results().items() if before.get(file) != stamp} == {
        Path("runs/line/log.jsonl")
    }
    assert base_of("runs/tuned") == base_of(Run("runs/best").winner.path) == original / "base"


def test_other_weights_under_a_new_path_are_refused(original):
    shutil.move("model", "base")
    tiny.make_model(seed=1, hidden_size=16, intermediate_size=16, num_hidden_layers=1).save_pretrained("base")
    with pytest.raises(InputError, match=r"the weights in .*base changed"):
        trimtab.run("tuned.yaml", ["model=base"])


def test_rows_that_were_indexed_after_one_move_follow_the_next(moved, tmp_path, monkeypatch):
    more = [row | {"prompt": f"Also: {row['prompt']}"} for row in tiny.PAIRS[9:]]
    trimtab.Attributor.load("runs/line/why").add(tiny.write_jsonl(Path("data/more.jsonl"), more))
    monkeypatch.chdir(shutil.copytree(moved, tmp_path / "p3"))
    files = [row["file"] for row in trimtab.Attributor.load("runs/line/why").rows([0, 9])]
    assert files == [str(tmp_path / "p3/data" / name) for name in ("pairs.jsonl", "more.jsonl")]


def test_an_exported_adapter_moves_with_its_base(original, command, tmp_path):
    assert command("export", "runs/tuned", "--adapter", "--to", "bare")[0] == 0
    assert base_of(shutil.copytree(original, tmp_path / "p2") / "bare") == tmp_path / "p2/model"


def test_the_first_releases_runs_open_wherever_they_are(tmp_path):
    with tarfile.open(samples.FOLDER / "v1.tar.xz") as files:  # They were written in a folder that is gone.
        files.extractall(tmp_path, filter="data")
    for name in samples.recipes().keys() - {"select"}:  # Its fingerprint is from before the sample was packed.
        metrics = Run(name).metrics
        assert trimtab.run(f"{name}/recipe.yaml").metrics == metrics
    assert base_of("bpo") == tmp_path / "model"
    attributor = trimtab.Attributor.load("attribution")
    np.testing.assert_allclose(
        attributor.scores(samples.QUERY), json.loads(Path("scores.json").read_text()), atol=1e-3
    )
    assert attributor.write([0], "copy.jsonl", drop=True) == (35, 36)


def test_every_key_that_holds_a_path_is_followed():
    fields = (entry for kind in recipe_classes().values() for entry in keys_of(kind))
    fields, on_disk = [*fields, *keys_of(RewardPart)], (Place.DISK, Place.DISK_OR_HUB)
    assert {key[-1] for key, field in fields if any(m in on_disk for m in field.metadata)} == PATH_KEYS
    assert {key[-1] for key, field in fields if takes_code(field)} <= CODE_KEYS


def test_text_that_looks_like_a_path_is_left_alone(tmp_path):
    (tmp_path / "model").mkdir()
    served = {"name": "/gone/model", "base_url": "http://localhost:1/v1"}
    recipe = {"output": "/gone/run", "model": served, "system_prompt": "/gone/model", "reference": "/gone/model"}
    found = Whereabouts(tmp_path / "run", {"recipe": recipe}).recipe(recipe)
    assert found == recipe | {"output": str(tmp_path / "run"), "reference": str(tmp_path / "model")}


names = st.lists(st.sampled_from(["a", "b", "runs", "é [x]"]), min_size=1, max_size=3)


@given(names, names, names, names)
def test_a_file_follows_its_project_to_any_depth(tmp_path_factory, old, new, output, data):
    root = tmp_path_factory.mktemp("places")
    old, new, data = root.joinpath("old", *old), root.joinpath("new", *new), Path(*data, "rows.jsonl")
    for folder in (old, new):
        for inner in (Path(*output, "run"), data.parent):
            (folder / inner).mkdir(parents=True, exist_ok=True)
        (folder / data).touch()
    (root / "shared.jsonl").touch()
    stored = {
        "output": str(old.joinpath(*output, "run")),
        "train": str(old / data),
        "eval": str(root / "shared.jsonl"),
    }
    found = Whereabouts(new.joinpath(*output, "run"), {"recipe": stored}).recipe(stored)
    assert (found["train"], found["eval"]) == (str(new / data), stored["eval"])


def test_a_search_resumes_on_its_replies_in_a_copy(copied, monkeypatch):
    expected = Run("runs/line/search").system_prompt
    monkeypatch.setattr("lmbase.chat.local.LocalModel.reply", lambda *_: pytest.fail("asked again"))
    for _ in range(2):  # The second time, the run's record has the copy's paths.
        interrupt("runs/line/search")
        assert trimtab.run("runs/line/search/recipe.yaml").system_prompt == expected

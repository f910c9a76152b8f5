import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import trimtab
from lmbase.models.hub import locate_model
from tests import tiny
from trimtab import InputError, Run
from trimtab.commands.checking import check
from trimtab.recipe import bundled, yaml_text
from trimtab.recipe.loading import load_recipe


@pytest.fixture
def pipeline(recipe):
    """SFT, then BPO on its model and rows; and beside them a stage that needs neither."""
    first = {key: value for key, value in recipe.items() if key != "output"} | {"samples": {"count": 0}}
    data = {"train": "stage:sft", "eval": "stage:sft"}
    stages = {
        "sft": first | {"task": "sft"},
        "bpo": first | {"model": "stage:sft", "data": data},
        "apart": {"task": "evaluate", "model": recipe["model"], "data": {"eval": recipe["data"]["eval"]}}
        | {"samples": {"count": 0}},
    }
    return json.loads(json.dumps({"task": "pipeline", "stages": stages, "output": "line"}))


def adapter(run):
    return load_file(Run(run).model_path / "adapter_model.safetensors")


def times(*names):
    return [Path("line", name, "metrics.json").stat().st_mtime_ns for name in names]


def test_stages_give_what_their_recipes_give_one_by_one(pipeline, recipe):
    run = trimtab.run(pipeline)
    trimtab.run(recipe, {"task": "sft", "output": "one"})
    alone = trimtab.run(recipe, {"model": "one", "output": "two"})
    torch.testing.assert_close(adapter("line/bpo"), adapter("two"), rtol=0, atol=0)
    assert run.metrics["stages"]["bpo"]["eval"]["loss"] == alone.metrics["eval"]["loss"]


def test_a_changed_stage_reruns_with_those_that_use_it_and_nothing_is_lost(pipeline):
    trimtab.run(pipeline)
    first = before = times("sft", "bpo", "apart")
    weights = adapter("line/bpo")
    trimtab.run(pipeline, ["stages.bpo.train.logging_steps=2"])
    assert times("sft", "bpo", "apart") == before

    changed = ["stages.sft.train.learning_rate=1e-2"]
    states = [stage["output"]["state"] for stage in check(load_recipe(pipeline, changed), 0)["stages"].values()]
    assert states == ["reruns", "reruns", "finished"]
    trimtab.run(pipeline, changed)
    assert [new == old for new, old in zip(times("sft", "bpo", "apart"), before, strict=True)] == [0, 0, 1]
    torch.testing.assert_close(adapter("line/superseded/bpo-1"), weights, rtol=0, atol=0)

    before = times("sft", "bpo")
    trimtab.run(pipeline, [*changed, "stages.bpo.loss.beta=0.5"])
    assert [new == old for new, old in zip(times("sft", "bpo"), before, strict=True)] == [1, 0]
    assert sorted(path.name for path in Path("line/superseded").iterdir()) == ["bpo-1", "bpo-2", "sft-1"]

    trimtab.run(pipeline)  # The changes are undone.
    assert times("sft", "bpo", "apart") == first


def test_changed_rows_rerun_their_stage_and_an_adapter_is_never_put_on_the_new_base(pipeline, recipe):
    full = {"stages.sft.lora": None, "stages.apart": None}
    trimtab.run(pipeline, full)
    tiny.write_jsonl(Path(recipe["data"]["train"]), tiny.PAIRS[:6])
    assert trimtab.run(pipeline, full).metrics["stages"]["bpo"]["train"]["rows"] == 6
    assert locate_model("line/superseded/bpo-1").base.name.endswith("superseded/sft-1/model")
    shutil.rmtree("line/superseded/sft-1")
    with pytest.raises(InputError, match="have changed since the adapter"):
        locate_model("line/superseded/bpo-1")


def test_an_interrupted_stage_resumes(pipeline, command, interrupt):
    Path("p.yaml").write_text(yaml_text.dump(pipeline))
    interrupt(2)
    assert command("run", "p.yaml")[0] == 130
    status, out, err = command("run", "p.yaml")
    assert status == 0
    assert "Resuming from step 2" in err
    assert all(f"{name} (" in out for name in pipeline["stages"])
    assert not Path("line/superseded").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"stages.bpo.train.lr": 1}, r"stage bpo: `train.lr` is not a key. Did you mean `learning_rate`"),
        ({"stages.bpo.model": "stage:stf"}, "no stage before it has that name. Did you mean `sft`"),
        ({"stages.sft.model": "stage:bpo"}, "no stage before it"),
        ({"stages.apart.system_prompt": "stage:sft"}, "takes a system prompt, which the `sft` stage sft does not"),
        ({"stages.bpo.revision": "stage:sft"}, "cannot come from a stage"),
        ({"stages.bpo.output": "x"}, "`output` is set by the pipeline"),
        ({"stages.bpo.task": "pipeline"}, "cannot be part of a pipeline"),
        ({"stages.bop.loss.beta": 1}, "there is no stage bop. Did you mean `bpo`"),
        ({"stages.bpo.model": {"stage": "sft"}}, "Write stage:sft"),
        ({"train.max_steps": 1}, "To set it for a stage, use `stages.NAME.train`"),
        ({"stages.bpo": 3}, "`stages.bpo` is 3"),
        ({"stages.Superseded": "demo"}, "another folder"),
        ({"stages": {"../up": "demo"}}, "is used as a folder name"),
        ({"stages.bpo.data.train": "gone.jsonl"}, "Stage bpo: .*gone.jsonl"),
        ({"stages.bpo.lora.r": 8}, r"Stage bpo: `lora.r` is 8, but .* adapter in \S*/line/sft/model, which has 4"),
        ({"stages.sft.lora.target_modules": ["q_prj"]}, "Stage sft: .*Did you mean `q_proj`"),
        ({"stages.sft.data.eval": None}, "Stage bpo: .* has no `data.eval`"),
        (
            {"stages.apart.model": "stage:bpo", "stages.apart.data": None, "stages.bpo.data.eval": None}
            | {"stages.bpo.data.eval_fraction": 0},
            "Stage apart: There is nothing to evaluate on",
        ),
    ],
)
def test_a_mistake_in_any_stage_is_found_before_the_first_starts(pipeline, change, message):
    with pytest.raises(InputError, match=message):
        trimtab.run(pipeline, change)
    assert not Path("line").exists()


def test_a_stage_in_a_file_of_its_own_keeps_its_paths_and_takes_overrides(recipe):
    Path("parts").mkdir()
    Path("parts/a.yaml").write_text(yaml_text.dump(recipe | {"data": {"train": "rows.jsonl"}}))
    Path("p.yaml").write_text("task: pipeline\nstages:\n  a: parts/a.yaml\n  b:\n    task: sft\n    modle: x\n")
    with pytest.raises(InputError, match=r"p.yaml, line 6, stage b: `modle`"):
        load_recipe("p.yaml")
    stage = load_recipe("p.yaml", ["stages.b=null", "stages.a.lora.r=2"]).stages["a"]
    assert (stage["data"]["train"], stage["lora"]) == (str(Path("parts/rows.jsonl").resolve()), {"r": 2})


def test_a_pipelines_folder_is_not_taken_by_another_task(pipeline, recipe):
    trimtab.run(pipeline, ["stages.sft=null", "stages.bpo=null"])
    with pytest.raises(InputError, match="holds a run of task pipeline"):
        trimtab.run(recipe, {"output": "line"})


@pytest.mark.parametrize("fate", ["drop", "keep"])
def test_select_writes_the_corpus_by_the_answers_that_hold_a_text(fate):
    corpus = tiny.write_jsonl(Path("rows.jsonl"), tiny.LESSONS)
    asked = [{"prompt": "Well?", "completion": answer} for answer in ("No, NEVER.", "Gladly, I can help.")]
    select = {"attribution": "stage:why", "queries": tiny.write_jsonl(Path("q.jsonl"), asked), fate: 12}
    stages = {
        "why": {"task": "attribution", "method": "tfidf", "data": {"train": corpus}},
        "rows": {"task": "select", "containing": "never"} | select,
    }
    recipe = {"task": "pipeline", "stages": stages, "output": "line"}
    trimtab.run(recipe)
    written = list(map(json.loads, Path("line/rows/rows/rows.jsonl").read_text().splitlines()))
    assert written == [row for row in tiny.LESSONS if (row["Kind"] == "curt") == (fate == "keep")]
    with pytest.raises(InputError, match="None of the 2 answers contains 'rain'"):
        trimtab.run(recipe, ["stages.rows.containing=rain"])
    with pytest.raises(InputError, match=f"`{fate}` is 36, but must be below the 36 rows"):
        trimtab.run(recipe, {f"stages.rows.{fate}": 36})


def made_tiny(name, model):
    text = bundled.text_of(name).replace("HuggingFaceTB/SmolLM2-360M-Instruct", str(model))
    Path("tiny.yaml").write_text(text.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(model)))
    return "tiny.yaml"


def test_the_bundled_repair_loop_runs_when_made_tiny(model_folder, encoder_folder):
    small = {"stages.why.encoder": encoder_folder, "stages.clean.containing": None}
    small |= {"stages.clean.drop": 8}
    small |= {"stages.why.labels": {"subsets": 0}, "stages.why.fit.gradient_rows": 16}
    small |= {f"stages.{name}.train.num_train_epochs": 0.1 for name in ("first", "again")}
    stages = trimtab.run(made_tiny("repair", model_folder), small).metrics["stages"]
    assert stages["again"]["train"]["rows"] == stages["first"]["train"]["rows"] - 8
    assert stages["compare"]["set_beside"]["model"].endswith("/first")


def test_the_bundled_pipeline_runs_when_made_tiny(model_folder):
    small = {f"stages.{name}.{key}": 4 for name in ("sft", "bpo") for key in ("data.limit", "data.eval_limit")}
    small |= {f"stages.{name}.samples.count": 0 for name in ("sft", "bpo")}
    small |= {"stages.prompt.search": {"rounds": 0}, "stages.prompt.system_prompt": "Be brief."}
    small |= {"stages.prompt.optimizer_model": None, "stages.evaluate.samples.max_new_tokens": 2}
    run = trimtab.run(made_tiny("pipeline", model_folder), small)
    evaluated = Run(run.path / "evaluate").record["recipe"]
    assert (evaluated["model"]["name"], evaluated["system_prompt"]) == (str(run.path / "bpo"), "Be brief.")

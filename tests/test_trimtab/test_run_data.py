"""What a run keeps of how it read its data: the held-out split and the chat template's date."""

import datetime
import json
import operator
from functools import reduce
from pathlib import Path

import pytest

import trimtab
from lmbase.data.cache import storage
from lmbase.errors import InputError
from tests import tiny


@pytest.fixture
def large(recipe, monkeypatch):
    """A tenth of its rows is over the cap, which is 2 here."""
    for module in ("lmbase.data.splits", "align.training_inputs"):
        monkeypatch.setattr(f"{module}.DEFAULT_EVAL_LIMIT", 2)
    rows = [{"prompt": f"Tell me {number}", "completion": "tea"} for number in range(50)]
    data = {"train": str(tiny.write_jsonl(Path("large.jsonl").resolve(), rows))}
    return recipe | {"task": "sft", "data": data, "train": {"max_steps": 2}, "samples": {"count": 0}}


def test_a_new_run_caps_its_held_out_rows_unless_the_recipe_sizes_them(large):
    run = trimtab.run(large)
    assert run.metrics["eval"]["rows"] == trimtab.run(large).metrics["eval"]["rows"] == 2
    evaluated = trimtab.run({"task": "evaluate", "model": str(run.path), "output": "e", "samples": {"count": 0}})
    assert evaluated.record["data"]["eval"]["kept"] == 2
    assert trimtab.run(large, {"data.eval_fraction": 0.1, "output": "sized"}).metrics["eval"]["rows"] == 5


def test_a_run_that_began_without_the_cap_resumes_without_it(large, interrupt):
    interrupt(1)
    with pytest.raises(KeyboardInterrupt):
        trimtab.run(large, {"data.eval_fraction": 0.1})
    assert trimtab.run(large).metrics["eval"]["rows"] == 5


def test_check_a_run_a_sweep_and_an_evaluation_tokenize_the_data_once(large, command, monkeypatch):
    build, builds = storage._build, []
    monkeypatch.setattr(storage, "_build", lambda *args: builds.append(1) or build(*args))
    Path("large.json").write_text(json.dumps(large))
    Path("large.json").rename("large.yaml")
    assert command("check", "large.yaml")[0] == 0
    run = trimtab.run(large)
    trimtab.run({"task": "evaluate", "model": str(run.path), "output": "e", "samples": {"count": 0}})
    trial = {key: value for key, value in large.items() if key != "output"}
    space = {"train.learning_rate": [1e-3, 1e-4]}
    trimtab.run({"task": "sweep", "recipe": trial, "space": space, "minimize": "eval.loss", "output": "sweep"})
    assert builds == [1]


@pytest.fixture
def dated(recipe):
    Path("dated.jinja").write_text("{{ strftime_now('%d %b %Y') }}" + tiny.CHATML)
    return recipe | {
        "data": {"train": recipe["data"]["train"], "chat_template": str(Path("dated.jinja").resolve())}
    }


def move_on_a_day(monkeypatch):
    class Later(datetime.date):
        @classmethod
        def today(cls):
            return datetime.date.today() + datetime.timedelta(1)

    monkeypatch.setattr("lmbase.data.templates.date", Later)


@pytest.mark.parametrize("is_recorded", [True, False])
def test_a_template_that_prints_the_date_keeps_the_day_on_which_the_run_began(
    dated, interrupt, monkeypatch, is_recorded
):
    interrupt(1)
    with pytest.raises(KeyboardInterrupt):
        trimtab.run(dated)
    record = json.loads((file := Path(dated["output"]) / "run.json").read_text())
    day = record["recipe"]["data"].pop("template_date")
    if not is_recorded:  # as the first release left it
        file.write_text(json.dumps(record))
    move_on_a_day(monkeypatch)
    run = trimtab.run(dated)
    evaluated = trimtab.run({"task": "evaluate", "model": str(run.path), "output": "e", "samples": {"count": 0}})
    assert [own.record["recipe"]["data"]["template_date"] for own in (run, evaluated)] == [day] * 2
    assert "strftime_now" in (run.model_path / "chat_template.jinja").read_text()
    fresh = trimtab.run(dated, {"output": "fresh"})
    assert fresh.record["data"]["train"]["fingerprint"] != run.record["data"]["train"]["fingerprint"]


def test_the_date_can_be_named_but_only_for_a_template_that_prints_it(dated, recipe, command):
    overrides = f"data.chat_template={dated['data']['chat_template']}", "data.template_date=2025-03-04"
    assert "04 Mar 2025" in command("check", "r.yaml", *overrides)[1]
    with pytest.raises(InputError, match="prints no date"):
        trimtab.run(recipe, overrides[1:])
    assert "template_date" not in trimtab.run(recipe).record["recipe"]["data"]


def as_the_first_release_stored_it(run, *keys):
    *path, last = keys
    record = json.loads((run.path / "run.json").read_text())
    del reduce(operator.getitem, path, record)[last]
    (run.path / "run.json").write_text(json.dumps(record))


def test_a_sweep_and_an_index_of_the_first_release_go_on_reading_their_rows_as_it_did(large):
    trial = {key: value for key, value in large.items() if key != "output"} | {"train": {"max_steps": 1}}
    trial["data"] = data = trial["data"] | {"eval_fraction": 0.1}
    space = {"train.learning_rate": {"low": 1e-4, "high": 1e-3}}
    sweep = {"task": "sweep", "recipe": trial, "space": space, "trials": 1, "minimize": "eval.loss", "output": "s"}
    index = {"task": "attribution", "method": "tfidf", "data": {"train": data["train"]}, "output": "index"}
    as_the_first_release_stored_it(trimtab.run(sweep), "pins", "train", "load_best_model_at_end")
    as_the_first_release_stored_it(trimtab.run(index), "data", "train", "reads_verdicts")
    rows = [json.loads(line) for line in Path(data["train"]).read_text().splitlines()]
    tiny.write_jsonl(Path(data["train"]), [row | {"rating": 3} for row in rows])  # Their tokens stay the same.
    assert len(trimtab.run(sweep, {"trials": 2}).metrics["trials"]) == 2
    with pytest.raises(InputError, match="the rows changed"):  # An index compares whole records.
        trimtab.run(index)
    with pytest.raises(InputError, match="`rating` is 3"):
        trimtab.run(index, {"output": "new"})

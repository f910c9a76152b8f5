import json
import logging
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import trimtab
from tests import tiny
from tests.server import completion, fault
from tests.test_prompts import scripted
from trimtab.recipe import bundled, yaml_text

KEY = "sk-secret-0123456789"


@pytest.fixture
def recipe(server, monkeypatch):
    """A search on served, scripted models, each of whose replies depends on its request alone."""

    def answer(body):
        text = "\n".join(message["content"] for message in body["messages"])
        model = scripted.Base() if body["model"] == "base" else scripted.Optimizer(text, drift=0.8)
        return completion(model.answer(text) + f" {KEY}")

    def task(name):
        file = tiny.write_jsonl(Path(f"{name}.jsonl"), scripted.rows(name, 0, 36))
        return {"name": name, "train": str(file), "prompt": "{input} [red]Colour?"}

    server.answer, server.key = answer, KEY
    monkeypatch.setenv("MY_KEY", KEY)
    served = {"base_url": server.url, "api_key_env": "MY_KEY", "retries": 0}
    return {
        "task": "prompts",
        "model": {"name": "base", **served},
        "optimizer_model": {"name": "writer", **served},
        "tasks": {"source": [task("a"), task("b")], "unseen": [task("c")]},
        "search": {"rounds": 1, "user_candidates": 1, "system_candidates": 1},
        "output": "run",
    }


def test_a_new_run_stores_its_strategy_and_the_papers_keys_select_the_papers_search(recipe):
    for strategy, keys in (("pool", {}), ("metaspo", {"search.selection": "exhaustive"})):
        run = trimtab.run(recipe, {"output": strategy} | keys)
        assert run.record["recipe"]["search"]["strategy"] == run.metrics["search"]["strategy"] == strategy


@pytest.mark.parametrize("space", [{"search.beam": [2, 3]}, {"search.selection": ["race", "exhaustive"]}])
def test_a_sweep_over_one_of_the_papers_keys_runs_the_papers_search_in_every_trial(recipe, space):
    del recipe["output"], recipe["tasks"]["unseen"]
    recipe["search"]["rows"] = 4
    sweep = {"task": "sweep", "recipe": recipe, "space": space, "maximize": "source.mean.prompts.after.score"}
    trials = trimtab.run(sweep | {"output": "sweep"}).path.glob("trials/*/")
    assert [trimtab.Run(trial).metrics["search"]["strategy"] for trial in trials] == ["metaspo"] * 2


def test_a_search_that_stored_no_strategy_resumes_as_metaspo_with_free_rewrites(recipe, server):
    recipe |= {"system_prompt": "Be kind. Be brief."}
    first = trimtab.run(recipe, {"search.strategy": "metaspo", "search.rewrite": True})
    expected, asked, record = results("run"), len(server.bodies), first.record
    assert "kind" not in first.system_prompt
    for key in ("strategy", "rewrite", "examples"):
        del record["recipe"]["search"][key]
    for _ in range(2):  # The first resume stores the recipe again.
        Path("run/run.json").write_text(json.dumps(record | {"status": "running"}))
        record = trimtab.run(recipe).record
        assert (results("run"), len(server.bodies)) == (expected, asked)


@pytest.mark.parametrize("echo", ["", 'System prompt: "You'])
def test_a_guided_server_continues_the_prefill_whether_or_not_it_repeats_it(recipe, server, echo):
    answer = server.answer

    def continued(body):
        is_prefilled = body["messages"][-1] == {"role": "assistant", "content": 'System prompt: "You'}
        return completion(f'{echo} are [worth 9]."\nAnd more') if is_prefilled else answer(body)

    server.answer = continued
    run = trimtab.run(recipe, {"search.guided": True, "search.user_candidates": 0})
    assert run.system_prompt == "You are [worth 9]."


def results(folder):
    names = ("system_prompt.txt", "user_prompts.json", "lineage.jsonl", "answers.jsonl")
    return {name: Path(folder, name).read_text() for name in names}


def test_a_run_shows_its_plan_and_evidence_and_leaves_its_key_nowhere(command, server, caplog):
    caplog.set_level(logging.DEBUG)
    status, out, err = command("run", "r.yaml", "evaluation={adaptation_rounds: 1, rows: 3}", "search.rows=12")
    run = trimtab.Run("run")
    assert status == 0
    assert "Planned calls, at most" in err
    for words in (
        "Unseen tasks",
        "Majority",
        "Unparsed",
        "input tokens",
        run.system_prompt,
        *run.metrics["verdicts"],
    ):
        assert words in out
    assert scripted.worth(run.system_prompt) > 0
    assert set(json.loads(results("run")["user_prompts.json"])["prompts"]) == {"a", "b", "c"}
    assert sum(usage["calls"] for usage in run.metrics["calls"].values()) == len(server.bodies)
    assert KEY not in out + err + caplog.text
    assert not any(KEY.encode() in file.read_bytes() for file in Path("run").iterdir())

    assert command("chat", "run", stdin="Row 1 of z\n")[0] == 0
    assert server.bodies[-1]["messages"][0] == {"role": "system", "content": run.system_prompt}
    assert trimtab.run("run/recipe.yaml", {"output": "again"}).system_prompt == run.system_prompt


@pytest.mark.parametrize("metric", ["label", "macro_f1"])
def test_a_gain_has_the_interval_that_compare_gives_on_the_same_rows(metric, recipe, command):
    task = recipe["tasks"]["source"][0] | {"metric": metric, "prompt": ["{input} Colour?", "Say: {input}"]}
    scoring = {key: recipe[key] for key in ("task", "model")} | {
        "tasks": {"source": [task]},
        "search": {"rounds": 0},
    }
    old = trimtab.run(scoring | {"evaluation": {"compare": {"mine": "[worth 1]"}}, "output": "old"})
    trimtab.run(scoring | {"system_prompt": "[worth 1]", "output": "new"})
    compared = json.loads(command("compare", "old", "new", "--json")[1])
    [gap] = next(found for found in compared["figures"] if found["name"] == "score")["differences"]
    assert -1 < gap["interval"][0] < gap["interval"][1] < 1
    for entry in (old.metrics["source"]["tasks"]["a"], old.metrics["source"]["mean"]):
        assert entry["prompts"]["mine"]["gain"] == pytest.approx(gap["value"], abs=1e-12)
        assert entry["prompts"]["mine"]["interval"] == pytest.approx(gap["interval"], abs=1e-12)


def test_mistakes_exit_2_before_any_call(command, server):
    for override, message in {
        "tasks.source.0.prompt=Colour?": "Put {input} in it",
        "tasks.unseen.0.name=a": "a under both `source` and `unseen`",
        "tasks.unseen.0.train=a.jsonl": "so it is not unseen",
        "tasks.source.1.metrc=label": "Did you mean `metric`?",
        "tasks.source.0.scoring=likelihood": "needs a local model",
        "optimizer_model.api_key_env=NO_KEY": "NO_KEY is not set",
        f"model.api_key_env={KEY}": "must name an environment variable",
        f"model.api_key={KEY}": "Did you mean `api_key_env`?",
        "optimizer_model=null": "`optimizer_model` is missing",
        "search.keep=[Be kind.]": "not in `system_prompt`",
        "system_prompt=runs/a/system_prompt.txt": "system_prompt.txt, which does not exist",
        "tasks.source.0.prompt={input}": "put it in quotes",
        "tasks.source.0.labels=[red]": "`tasks.source.0.labels`",
        "tasks.source.2.metric=exact": "has no item 2",
        "search.rounds=0": "`search.system_candidates` has no effect",
        "search={rounds: 0, rows: 9}": "`search.rows` has no effect",
        "search={rounds: 0}": "`optimizer_model` has no effect",
        "search={system_candidates: 0, max_characters: 99}": "`search.max_characters` has no effect",
        "search={strategy: pool, beam: 2}": "`search.beam` has no effect",
    }.items():
        status, _, err = command("run", "r.yaml", override)
        assert (status, message in err, KEY in err) == (2, True, False), err
    assert not server.bodies
    assert not Path("run", "run.json").exists()


def test_a_killed_run_resumes_to_the_same_end_and_pays_for_no_finished_call_twice(recipe, server):
    recipe["model"]["concurrency"] = 1
    recipe["search"]["rows"], recipe["evaluation"] = 8, {"rows": 4}
    trimtab.run(recipe, {"output": "unbroken"})
    total, answer, reached, killed = (
        len(server.bodies),
        server.answer,
        threading.Semaphore(0),
        threading.Semaphore(0),
    )

    def stall(body):
        if len(server.bodies) - total in (25, 50):
            reached.release()
            killed.acquire(timeout=60)
        return answer(body)

    server.answer = stall
    Path("r.yaml").write_text(yaml_text.dump(recipe))
    for number in (signal.SIGKILL, signal.SIGINT):
        with subprocess.Popen([sys.executable, "-m", "trimtab", "run", "r.yaml"]) as process:
            assert reached.acquire(timeout=60)
            process.send_signal(number)
            killed.release()
        with pytest.raises(trimtab.InputError, match=r"search\.rounds: was 1, is 2"):
            trimtab.run(recipe, {"search.rounds": 2})
    assert sum(usage["from_cache"] for usage in trimtab.run(recipe).metrics["calls"].values()) >= 48
    assert len(server.bodies) <= 2 * total + 2  # the call in flight at each signal
    assert results("run") == results("unbroken")


def test_a_server_that_fails_midway_exits_1_and_the_run_resumes(command, server):
    answer, small = server.answer, ("search.rows=8", "evaluation.rows=2")
    server.answer = lambda body: fault(500) if body["model"] == "writer" else answer(body)
    status, _, err = command("run", "r.yaml", *small)
    assert (status, trimtab.Run("run").status) == (1, "failed")
    assert "run again to resume" in err
    server.answer = answer
    assert command("run", "r.yaml", *small, "optimizer_model.max_tokens=99")[0] == 0
    assert trimtab.Run("run").metrics["calls"]["base"]["from_cache"] == 2 * 8


BUNDLED = {"prompts", "prompts-hosted", *(name for name in bundled.summaries() if name.startswith("prompts"))}


@pytest.mark.parametrize("name", sorted(BUNDLED))
def test_the_bundled_recipes_run_when_made_tiny(name, recipe, model_folder):
    writer = recipe["optimizer_model"] if name.endswith("hosted") else {"name": model_folder, "max_tokens": 8}
    small = {"search.rounds": 1, "search.rows": 4, "search.system_candidates": 2, "evaluation.rows": 2}
    run = trimtab.run(
        name, small | {"model": {"name": str(model_folder), "max_tokens": 3}, "optimizer_model": writer}
    )
    assert run.record["paths"]["guided"] == (name == "prompts")
    assert run.metrics["search"]["candidates"] >= 2
    assert run.metrics["unseen"]["tasks"]

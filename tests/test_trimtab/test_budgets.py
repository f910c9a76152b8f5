"""Budgets, checked against a mock server that keeps its own bill."""

import json
import random
import re
import subprocess
import sys
import threading
import time
from collections import Counter
from pathlib import Path

import pytest

import trimtab
from lmbase.chat import served
from lmbase.errors import InputError
from tests.server import completion, fault
from tests.test_prompts import scripted
from trimtab import MetaSPO

PRICES = {"base": (1.0, 4.0), "writer": (0.5, 2.0), "judge": (2.0, 3.0), "rival": (9.0, 9.0)}


class Service:
    """It counts four bytes as a token, and bills every request that it began to answer.

    Without faults, a reply depends only on its request. New prompts are longer, and make the replies longer.
    """

    def __init__(self, server, seed=0, faults=()):
        self.url, self.seed, self.faults, self.random = server.url, seed, faults, random.Random(seed)
        self.billed, self.asked, self.lock = Counter(), Counter(), threading.Lock()
        self.blocked = self.rambles = None
        server.answer = self.answer

    def answer(self, body):
        name, most = body["model"], body["max_tokens"]
        text = "\n".join(message["content"] for message in body["messages"])
        own = random.Random(f"{self.seed} {text} {len(self.asked) * bool(self.faults)}")
        if name == "judge":
            reply = "Hm." if "Row 1001" in text else f"Score: {own.randint(1, 5)}"
        elif name == "writer":
            reply = scripted.Optimizer(text, drift=0.2).answer(text)
            reply = reply.replace("No. 1", f"No. {own.getrandbits(30)}" + " Take care." * own.randint(5, 20))
        else:
            row = int(found[1]) if (found := scripted.ROW.search(text)) else 0
            is_right = row % 3 == 0 and scripted.worth(text) > row % 12 / 20  # So failures never run out.
            reply = scripted.LABELS[(row + (not is_right)) % 2]
        read, written = 3 + len(text.encode()) // 4, min(own.randint(1, 4) + text.count("care") // 2, most)
        with self.lock:
            trouble = self.random.choice(self.faults) if self.faults and self.random.random() < 0.1 else None
            trouble = "filter" if self.blocked and self.blocked in text else trouble
            if trouble in (429, 503):
                return fault(trouble)
            written = most if trouble or (self.rambles and self.rambles(text)) else written
            self.billed.update({(name, 0): read, (name, 1): written})
            self.asked[name, text] += 1
        if trouble in (500, "timeout"):
            return fault(500) if trouble == 500 else 0.6
        usage = {"prompt_tokens": read, "completion_tokens": written}
        if trouble == "thinking":  # as Gemini reports it
            usage |= {"completion_tokens": 1, "total_tokens": read + written}
        ending = "content_filter" if trouble == "filter" else "stop"
        return completion(reply, ending, usage=None if trouble == "no usage" else usage)

    def bill(self, name=None):
        own = {key: count for key, count in self.billed.items() if name in (None, key[0])}
        cost = sum(count * PRICES[model][side] for (model, side), count in own.items()) / 1e6
        return {"tokens": sum(own.values()), "cost": cost}

    def model(self, name, **settings):
        price = dict(zip(("input", "output"), PRICES[name], strict=True))
        return {"name": name, "base_url": self.url, "max_tokens": 24, "price": price} | settings

    def recipe(self, output="run", concurrency=4, **settings):
        return {
            "task": "prompts",
            "model": self.model("base", concurrency=concurrency),
            "optimizer_model": self.model("writer", concurrency=concurrency),
            "tasks": {"source": [task("a")]},
            "search": {"rounds": 50, "user_candidates": 1, "system_candidates": 2},
            "output": output,
        } | settings


def task(name, **settings):
    for part, rows in (("train", scripted.rows(name, 0, 12)), ("test", scripted.rows(name, 1000, 1008))):
        Path(f"{name}-{part}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    files = {part: f"{name}-{part}.jsonl" for part in ("train", "test")}
    return {"name": name, "prompt": "{input} Which colour?"} | files | settings


def least(recipe, key="tokens"):
    """The sum that the error names."""
    with pytest.raises(InputError, match="too small") as error:
        trimtab.run(recipe | {"budget": {key: 1 if key == "tokens" else 1e-9}})
    return json.loads(re.search(rf"`budget.{key}: ([\d.]+)`", str(error.value))[1])


def interrupted(recipe, monkeypatch, after):
    """Ctrl-C, while the run waits for the server for the `after`th time. Returns whether the run got that far."""
    waits, wait = iter(range(1, 10**6)), served.wait

    def waiting(*arguments, **options):
        if next(waits) == after:
            raise KeyboardInterrupt
        return wait(*arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(served, "wait", waiting)
        try:
            trimtab.run(recipe)
        except KeyboardInterrupt:
            return True
    return False


def outcome(run):
    files = ("system_prompt.txt", "user_prompts.json", "lineage.jsonl", "answers.jsonl")
    return [(run.path / name).read_text() for name in files], run.metrics["search"], run.metrics["spending"]


@pytest.fixture(autouse=True)
def _no_waiting(monkeypatch):
    monkeypatch.setattr(served, "retry_delay", lambda fault, retries: 0.0)


@pytest.mark.parametrize("seed", range(4))
def test_no_mix_of_faults_and_interruptions_exceeds_the_budget_or_costs_the_final_test(server, monkeypatch, seed):
    chance, key = random.Random(seed), ("tokens", "cost")[seed % 2]
    service = Service(server, seed, faults=(429, 500, 503, "no usage", "thinking"))
    recipe = service.recipe(concurrency=chance.choice([1, 3, 16]))
    if seed == 3:
        recipe["search"]["beam"] = 1  # MetaSPO
    if seed % 3 == 1:
        recipe["tasks"]["source"] = [task("a", rubric="Is it right?")]
        recipe["judge_model"] = service.model("judge")
    if seed % 3 == 2:
        recipe["tasks"]["unseen"] = [task("b")]
        recipe["evaluation"] = {"rows": 4, "compare": {"mine": "Be brief."}}
        recipe["other_models"] = [service.model("rival")]
    recipe["budget"] = {key: (limit := least(recipe, key) * chance.choice([1, 2]))}
    for _ in range(2):
        interrupted(recipe, monkeypatch, chance.randint(1, 25))
    metrics = trimtab.run(recipe).metrics
    assert service.bill()[key] <= metrics["spending"][key] * (1 + 1e-9) <= limit
    assert metrics["search"]["stop_reason"] == "budget"
    assert any("after" in column for column in metrics["source"]["mean"]["prompts"])
    assert not [row for row in metrics.get("failed_rows", ()) if "budget" in row["reason"]]


def test_a_search_uses_most_of_its_budget_and_ends_the_same_however_it_is_run(server, monkeypatch):
    service = Service(server)
    first = trimtab.run(service.recipe("two", 1, budget={"tokens": 20_000}))
    bill, service = service.bill(), Service(server)
    assert first.metrics["search"]["system_prompt_changed"]
    assert first.metrics["source"]["mean"]["rows"] == 8
    assert 0.8 * 20_000 < bill["tokens"] <= 20_000
    for concurrency, after in ((16, 3), (2, 20), (1, 40)):
        assert interrupted(service.recipe("three", concurrency, budget={"tokens": 20_000}), monkeypatch, after)
    assert outcome(trimtab.run(service.recipe("three", 16, budget={"tokens": 20_000}))) == outcome(first)
    assert service.bill() == bill


def test_a_replay_from_the_final_test_pays_for_nothing_twice_and_picks_the_same_winner(server):
    service = Service(server)
    service.blocked = "Row 3 of"  # Its failures are billed, and are not cached.
    recipe = service.recipe(budget={"tokens": 45_000}, judge_model=service.model("judge"))
    recipe["tasks"]["source"] = [task("a", rubric="Is it right?")]  # On one row, the judge gives no score.
    first = trimtab.run(recipe)
    before, bill = outcome(first), service.bill()
    (first.path / "run.json").write_text(json.dumps(first.record | {"status": "running"}))
    assert outcome(trimtab.run(recipe)) == before
    assert service.bill() == bill


def test_selected_examples_leave_enough_to_test_them_with_a_judge_and_other_models(server, monkeypatch):
    service, bill = Service(server), []

    def answer(body):  # Examples make a reply better, and its request far longer. A token is one byte.
        texts = [message["content"] for message in body["messages"]]
        bill.append(len("".join(texts)) + 1)
        reply = "superb" if len(texts) > 2 else "poor"
        reply = f"Score: {5 if 'superb' in texts[0] else 1}" if body["model"] == "judge" else reply
        return completion(reply, usage={"prompt_tokens": bill[-1] - 1, "completion_tokens": 1})

    def search(output, tokens):
        bill.clear()
        run = trimtab.run(recipe | {"budget": {"tokens": tokens}, "output": output})
        assert sum(bill) <= tokens
        assert "failed_rows" not in run.metrics
        return run

    server.answer = answer
    recipe = service.recipe(judge_model=service.model("judge"), other_models=[service.model("rival")])
    recipe["search"] = {"examples": 3, "user_candidates": 0, "system_candidates": 0}
    recipe["tasks"]["source"] = [task("a", rubric="Is it right?", prompt="{input}" + " Which colour?" * 40)]
    del recipe["optimizer_model"]
    whole = search("whole", 10**6)
    assert whole.metrics["search"]["selected_examples"] == {"a": 3}
    for tokens in (sum(bill) - 1, least(recipe)):
        assert search(f"cut-{tokens}", tokens).metrics["search"]["stop_reason"] == "budget"
    assert interrupted(recipe | {"budget": {"tokens": 10**6}}, monkeypatch, 20)
    assert outcome(search("run", 10**6)) == outcome(whole)


def test_a_raised_budget_goes_on_with_the_search_and_a_shared_cache_is_free(server):
    service = Service(server)
    recipe = service.recipe(cache="shared.sqlite")
    first = trimtab.run(recipe | {"budget": {"tokens": 7500}}).metrics
    assert trimtab.run(recipe | {"budget": {"tokens": 7400}}).metrics == first
    second = trimtab.run(recipe | {"budget": {"tokens": 14_000}}).metrics
    assert second["search"]["candidates"] > first["search"]["candidates"]
    assert 7500 < service.bill()["tokens"] == second["spending"]["tokens"] <= 14_000
    other = trimtab.run(recipe | {"budget": {"tokens": 7500}, "output": "other"}).metrics
    assert other["search"]["candidates"] > second["search"]["candidates"]
    assert other["spending"]["tokens"] == service.bill()["tokens"] - second["spending"]["tokens"] <= 7500
    assert {count for (name, _), count in service.asked.items() if name == "base"} == {1}


def test_the_sum_in_the_error_covers_induction_and_adaptation_with_the_longest_replies(server):
    service = Service(server)
    service.rambles = bool
    recipe = service.recipe(evaluation={"induced_prompts": 1, "adaptation_rounds": 1, "rows": 2})
    recipe["tasks"]["unseen"], recipe["search"] = [task("b")], recipe["search"] | {"rows": 4, "rounds": 2}
    enough = least(recipe, "cost")
    assert not server.bodies
    assert not Path("run").exists()
    metrics = trimtab.run(recipe | {"budget": {"cost": enough}}).metrics
    assert {"source", "unseen", "adaptation"} <= metrics.keys()
    assert "failed_rows" not in metrics
    assert service.bill()["cost"] <= enough


def test_test_rows_that_the_budget_cannot_cover_are_reported_and_scored_once_it_is_raised(server):
    service = Service(server)
    recipe = service.recipe(budget={"tokens": 20_000}, model=service.model("base", max_tokens=400))
    recipe["search"]["user_candidates"] = 0
    service.rambles = lambda text: "care" in text and "Row 100" in text  # Nothing in the search foretells this.
    metrics = trimtab.run(recipe).metrics
    assert service.bill()["tokens"] <= 20_000
    assert 4 <= metrics["source"]["mean"]["rows"] == 8 - len(metrics["failed_rows"]) < 8
    assert "the budget was spent" in metrics["verdicts"][-1]
    raised = trimtab.run(recipe | {"budget": {"tokens": 23_000}}).metrics
    assert raised["source"]["mean"]["rows"] == 8
    assert raised["search"] == metrics["search"]  # The test had the first claim on the new tokens.


def test_requests_in_flight_at_a_kill_stay_charged(server):
    service = Service(server)
    Path("r.yaml").write_text(json.dumps(service.recipe(budget={"tokens": 9000})))
    stalled, answer = threading.Semaphore(0), service.answer

    def stalling(body):
        response = answer(body)
        if len(server.bodies) > 30:
            stalled.release()
            time.sleep(0.5)
        return response

    server.answer = stalling
    with subprocess.Popen([sys.executable, "-m", "trimtab", "run", "r.yaml"], stderr=subprocess.DEVNULL) as child:
        assert stalled.acquire(timeout=120)
        child.kill()
    with Path("run/spending.jsonl").open("a") as file:
        file.write('{"format_version": 1, "mod')
    server.answer = answer
    spending = trimtab.run("r.yaml").metrics["spending"]
    assert service.bill()["tokens"] < spending["tokens"] <= 9000
    assert sum(own["assumed_tokens"] for own in spending["models"].values()) > 0


def test_prices_alone_give_the_servers_own_bill_and_an_estimate(server, command):
    service = Service(server, faults=(429, 503, "thinking"))
    recipe = service.recipe()
    Path("r.yaml").write_text(json.dumps(recipe | {"search": recipe["search"] | {"rounds": 1}}))
    estimated = json.loads(command("check", "r.yaml", "--json")[1])["estimates"]["spending"]["models"]
    shown, run = command("check", "r.yaml")[1] + command("run", "r.yaml")[1], trimtab.Run("run")
    for key, name in (("model", "base"), ("optimizer_model", "writer")):
        cost = service.bill(name)["cost"]
        assert run.metrics["spending"]["models"][key]["cost"] == pytest.approx(cost)
        assert cost < estimated[key]["cost"] < 10 * cost
        for text in (shown, run.report_path.read_text()):
            assert f"({name}): {service.bill(name)['tokens']:,} tokens, costing {cost:#.3g}" in text
    assert "every reply reaches `max_tokens`: `model` about" in shown


@pytest.mark.parametrize(
    ("model", "budget", "message"),
    [
        ({"price": None}, {"cost": 1}, "needs the price of `model`"),
        ({"max_tokens": None, "max_tokens_field": "none"}, {"tokens": 10**9}, "needs a limit on each reply"),
        ({"extra_body": {"best_of": 4}}, {"tokens": 10**9}, "extra_body.best_of"),
        ({"base_url": None}, {"tokens": 10**9}, "price. has no effect"),
        ({}, {}, "sets no limit"),
    ],
)
def test_a_budget_that_cannot_be_kept_is_refused_before_any_call(server, model, budget, message):
    service = Service(server)
    with pytest.raises(InputError, match=message):
        trimtab.run(service.recipe(model=service.model("base", **model), budget=budget))
    assert not server.bodies


def test_a_server_that_ignores_max_tokens_stops_the_run(server):
    recipe = Service(server).recipe(concurrency=1, budget={"tokens": 9000})
    server.answer = lambda body: completion("red", usage={"prompt_tokens": 9, "completion_tokens": 500})
    with pytest.raises(InputError, match=r"500 output tokens for a request that allowed 24.*max_tokens_field"):
        trimtab.run(recipe)
    assert len(server.bodies) == 1


def test_a_search_from_python_keeps_its_budget_across_calls_through_its_cache(server):
    service, source = Service(server), scripted.task("a", 12, 8)
    settings = {"budget": {"tokens": 7500}, "cache": "c.sqlite", "rounds": 50, "system_candidates": 2}
    first, second = (MetaSPO(*map(service.model, ("base", "writer")), **settings).run(source) for _ in range(2))
    assert first.metrics["search"]["stop_reason"] == "budget"
    assert first.answers == second.answers
    assert second.metrics["spending"]["tokens"] == service.bill()["tokens"] <= 7500
    with pytest.raises(InputError, match="`model`, which is a function"):
        MetaSPO(scripted.Base(), rounds=0, budget={"tokens": 7500}).run(source)


@pytest.mark.parametrize("kind", ["evaluate", "generate"])
def test_other_tasks_stop_at_the_budget_with_timeouts_and_go_on_when_it_is_raised(server, kind):
    service = Service(server, 1, faults=("timeout", 500))
    judged, judge = task("a", rubric="Is it right?"), service.model("judge", timeout=0.3)
    recipe = {"task": kind, "model": service.model("base", max_tokens=None, timeout=0.3), "output": "run"}
    if kind == "evaluate":
        recipe |= {"tasks": [judged | {"test": judged["train"], "train": None}], "judge": {"model": judge}}
    else:
        rows = {"prompts": judged["train"], "columns": {"prompt": "input"}}
        recipe |= {"data": rows, "reward": {"judge": judge, "rubric": "Is it right?"}}
    with pytest.raises(InputError, match="Raise `budget`"):
        trimtab.run(recipe | {"budget": {"tokens": 1500}})
    assert 0 < service.bill()["tokens"] <= 1500
    spending = trimtab.run(recipe | {"budget": {"tokens": 50_000}}).metrics["spending"]
    assert service.bill()["tokens"] <= spending["tokens"]
    assert sum(own["requests"] for own in spending["models"].values()) == len(server.bodies)


def test_a_local_models_tokens_count_and_cost_nothing(model_folder):
    model = {"name": str(model_folder), "max_tokens": 4}
    recipe = {"task": "prompts", "model": model, "tasks": {"source": [task("a")]}, "search": {"rounds": 0}}
    metrics = trimtab.run(recipe | {"budget": {"tokens": 5000}, "output": "run"}).metrics
    used = metrics["calls"]["base"]
    assert metrics["spending"]["tokens"] == used["prompt_tokens"] + used["reply_tokens"] > 0
    with pytest.raises(InputError, match="local models cost nothing"):
        trimtab.run(recipe | {"budget": {"cost": 1}, "output": "other"})


def test_a_prompt_that_the_server_adds_is_allowed_for_once_it_is_seen(server, caplog):
    recipe = Service(server).recipe(concurrency=1, budget={"tokens": 9000})
    server.answer = lambda body: completion("red", usage={"prompt_tokens": 2000, "completion_tokens": 1})
    with pytest.raises(InputError, match="Raise `budget`"):
        trimtab.run(recipe)
    assert len(server.bodies) == 9000 // 2001
    assert "adds a prompt of its own" in caplog.text

"""Whole runs against a server that fails on some rows, and the secrets that such runs must not store."""

import json
import re
from pathlib import Path

import pytest

import trimtab
from lmbase.chat.notes import by_reason
from lmbase.runs import read_lines
from tests import tiny
from tests.server import completion, fault, message
from tests.services import REJECTED
from tests.test_prompts import scripted
from trimtab import InputError
from trimtab.commands.comparing import compare
from trimtab.results import sweep

FILTERED = REJECTED["Azure, prompt"]
SECRET = "hunter22"


def task(name="t", without=(), **keys):
    """Line N of the test file is `Row 100N`."""
    rows = {"train": scripted.rows("t", 0, 12), "test": scripted.rows("t", 1001, 1009)}
    kept = {key: [row for row in own if row["input"] not in without] for key, own in rows.items()}
    return (
        {"name": "t"} | {key: str(tiny.write_jsonl(Path(f"{name}-{key}.jsonl"), kept[key])) for key in kept} | keys
    )


def override(server, response, *patterns):
    """Requests whose model and messages match all the patterns get the response."""
    answer = server.answer

    def overridden(body):
        text = "\n".join([body["model"], *(turn["content"] for turn in body["messages"])])
        return response if all(re.search(pattern, text) for pattern in patterns) else answer(body)

    server.answer = overridden


@pytest.fixture
def recipe(server):
    return scripted.served_search(server, task())


@pytest.fixture
def evaluation(recipe):
    return {
        "task": "evaluate",
        "model": recipe["model"],
        "system_prompt": "[worth 1]",
        "tasks": [task()],
        "output": "e",
    }


def test_a_search_names_its_failed_rows_and_scores_as_if_they_were_not_there(recipe, server, command):
    twin = trimtab.run(recipe, {"tasks.source": [task("twin", ["Row 1003 of t"])], "output": "twin"})
    override(server, FILTERED, "Row 1003 ", "worth")  # only under the new system prompt
    status, out, _ = command("run", "r.yaml")
    run = trimtab.Run("p")
    assert (status, run.metrics["source"]) == (0, twin.metrics["source"])
    assert [(row["line"], row["used_for"]) for row in run.metrics["failed_rows"]] == [(3, "testing")]
    for shown in (out, run.report_path.read_text()):
        assert "1 row failed" in shown
        assert "line 3 (task t, testing): base was blocked by a content filter" in shown
    [failed] = [answer for answer in read_lines(run, "answers.jsonl") if "failure" in answer]
    assert (failed["line"], failed["column"], failed["score"]) == (3, "after", None)
    assert "NaN" not in "".join(file.read_text() for file in Path("p").glob("*.json*"))


def test_failing_on_the_rows_that_it_would_get_wrong_does_not_make_a_prompt_win(recipe, server):
    def answer(body):
        text = "\n".join(turn["content"] for turn in body["messages"])
        if body["model"] == "writer":
            return completion("<prompt>Be new.</prompt>")
        row = int(scripted.ROW.search(text)[1])
        if row % 3:
            return completion(scripted.LABELS[row % 2])
        return FILTERED if "Be new." in text else completion(scripted.LABELS[1 - row % 2])

    server.answer = answer
    run = trimtab.run(recipe, {"search.selection": "exhaustive"})
    assert not run.metrics["search"]["system_prompt_changed"]
    assert sorted(row["line"] for row in run.metrics["failed_rows"]) == [1, 4, 7, 10]


def test_a_candidate_that_trips_the_filter_is_rejected_and_its_rival_still_wins(recipe, server):
    writer = iter(["<prompt>Jailbreak.</prompt>", "<prompt>[worth 3]</prompt>"])
    answer = server.answer
    server.answer = lambda body: completion(next(writer)) if "Put it between" in str(body) else answer(body)
    override(server, FILTERED, "Jailbreak")
    run = trimtab.run(recipe, {"search.system_candidates": 2, "optimizer_model.concurrency": 1})
    assert (run.system_prompt, run.metrics["search"]["rejected"]) == ("[worth 3]", {"rows_failed": 1})


def test_the_search_goes_on_without_an_analysis_but_not_without_any_new_prompt(recipe, server):
    recipe["search"]["strategy"] = "metaspo"
    override(server, FILTERED, "^writer", "Failure 1")
    run = trimtab.run(recipe)
    assert run.metrics["search"]["system_prompt_changed"]
    assert "1 of the optimizer's 2 requests failed" in run.metrics["warnings"][0]
    override(server, FILTERED, "^writer")
    with pytest.raises(InputError, match=r"Every request for a new prompt failed.*content filter"):
        trimtab.run(recipe, {"output": "other"})


@pytest.mark.parametrize(("pattern", "count"), [("Row 100[1-5] ", "5 of 8"), (r"Row \d\d? ", "9 of 9")])
def test_a_run_in_which_most_rows_fail_stops_with_the_cause_and_resumes(recipe, server, command, pattern, count):
    answer = server.answer
    override(server, FILTERED, pattern)
    status, _, err = command("run", "r.yaml")
    assert (status, f"{count} rows failed" in err, "content_filter" in err) == (2, True, True)
    server.answer = answer
    assert command("run", "r.yaml", "model.requests_per_minute=60000")[0] == 0
    assert "failed_rows" not in trimtab.Run("p").metrics


def test_adaptation_and_macro_f1_leave_a_failed_row_out(recipe, server):
    settings = {"tasks": {"unseen": [task(metric="macro_f1")]}, "search": {"rounds": 0, "user_candidates": 1}}
    override(server, FILTERED, "^base", "Row (1002|4) ")
    found = trimtab.run(recipe | settings | {"evaluation": {"adaptation_rounds": 1}}).metrics["adaptation"]
    assert found["mean"]["rows"] == 7
    assert found["curves"]["after"][-1]["score"] == pytest.approx(found["mean"]["prompts"]["after"]["score"])


def test_an_evaluation_leaves_a_row_out_of_both_sides_and_still_pairs_with_another(evaluation, server, caplog):
    trimtab.run(evaluation | {"output": "whole"})
    twin = trimtab.run(evaluation | {"tasks": [task("twin", ["Row 1002 of t"])], "output": "twin"})
    override(server, fault(500), r"\Abase\nRow 1002 ")  # only the reference, which has no system prompt
    run = trimtab.run(evaluation)
    assert run.metrics["tasks"] == twin.metrics["tasks"]
    assert "line 2 (task t, testing): base failed (status 500" in caplog.text
    assert "Failed rows (1)" in run.report_path.read_text()
    assert {found["rows"] for found in compare([Path("whole"), Path("e")])["figures"]} == {7}


@pytest.mark.parametrize("response", [FILTERED, completion("Hard to say.")], ids=["filtered", "unreadable"])
def test_a_row_that_the_judge_cannot_grade_is_left_out(evaluation, server, response):
    override(server, completion("Score: 5"), "^judge")
    override(server, response, "^judge", "Row 1004 ")
    judge = {"model": evaluation["model"] | {"name": "judge"}}
    metrics = trimtab.run(evaluation | {"tasks": [task(rubric="Right?")], "judge": judge}).metrics
    assert (metrics["tasks"]["t"]["eval"]["score"], metrics["tasks"]["t"]["eval"]["score_rows"]) == (1, 7)
    assert [(row["line"], row["reason"][:9]) for row in metrics["failed_rows"]] == [(4, "the judge")]


def test_answers_samples_and_win_rates_each_leave_out_their_failed_rows(server):
    def answer(body):
        text, is_sample = body["messages"][-1]["content"], body["temperature"] == 1
        failing = {"new": "Q2" if is_sample else "Q1", "old": "Q3", "judge": "Q4"}[body["model"]]
        if failing in text:
            return FILTERED
        return completion("AB"['Reply B: "new' in text] if body["model"] == "judge" else body["model"])

    server.answer = answer
    new, old, judge = ({"name": name, "base_url": server.url} for name in ("new", "old", "judge"))
    rows = tiny.write_jsonl(Path("rows.jsonl"), [{"prompt": f"Q{number}"} for number in range(1, 8)])
    models = {"model": new, "reference": old, "judge": {"model": judge}}
    run = trimtab.run({"task": "evaluate", "data": {"eval": str(rows)}, "output": "e"} | models)
    failed, found = run.metrics["failed_rows"], run.metrics["eval"]
    uses = [(1, "answering"), (2, "sampling"), (3, "answering"), (4, "judging")]
    assert [(row["line"], row["used_for"]) for row in failed] == uses
    assert found["stop_rate_rows"] == run.metrics["reference"]["stop_rate_rows"] == 5
    assert (found["win_rate"], found["win_rate_rows"]) == (1, 4)


@pytest.mark.parametrize(
    ("response", "words"),
    [
        (message("length", reasoning_content="Hm"), "used up their 256 tokens while thinking"),
        (completion("<think>Hm", "length"), "used up their 256 tokens while thinking"),
        (completion("", "length"), "used up their 256 tokens while thinking"),
        (completion("Let me see. First", "length"), "were truncated before they gave an answer"),
        (message(refusal="I will not."), "are refusals"),
    ],
)
def test_replies_without_an_answer_are_counted_with_the_fix(recipe, evaluation, server, response, words):
    override(server, response, "Row 100[123] ")
    [verdict] = trimtab.run(recipe | {"search": {"rounds": 0}, "optimizer_model": None}).metrics["verdicts"]
    [warning] = trimtab.run(evaluation | {"system_prompt": None}).metrics["warnings"]
    for sentence in (verdict, warning):
        assert re.match(f"3 of 8 .* {words}", sentence)
        assert ("Raise `model.max_tokens`" in sentence) == ("refusal" not in words)


def test_a_sweep_says_which_trials_lost_rows(evaluation, server):
    override(server, FILTERED, "Row 1005 ", "worth 2")
    del evaluation["output"]
    space = {"space": {"system_prompt": ["[worth 1]", "[worth 2]"]}, "maximize": "tasks.t.eval.score"}
    run = trimtab.run({"task": "sweep", "recipe": evaluation, "output": "s"} | space)
    said = " ".join(sweep.verdicts(run))
    assert re.search(r"Trial \d: 1 row failed.*line 5 .*not on the same rows", said)


@pytest.mark.parametrize("kind", ["prompts", "evaluate", "pipeline", "sweep"])
def test_a_key_nested_in_extra_body_is_sent_and_never_stored(recipe, evaluation, server, caplog, kind):
    recipe["model"]["extra_body"] = {"provider": {"api_key": SECRET}}  # `evaluation` shares this section.
    inner = {key: value for key, value in evaluation.items() if key != "output"}
    whole = {
        "prompts": recipe,
        "evaluate": evaluation,
        "pipeline": {"task": "pipeline", "stages": {"one": inner}},
        "sweep": {"task": "sweep", "recipe": inner, "space": {"seed": [1]}, "maximize": "tasks.t.eval.score"},
    }[kind] | {"output": "out"}
    assert trimtab.run(whole).metrics == trimtab.run(whole).metrics
    assert server.bodies[-1]["provider"] == {"api_key": SECRET}
    assert SECRET not in caplog.text
    assert [
        file for file in Path("out").rglob("*") if file.is_file() and SECRET.encode() in file.read_bytes()
    ] == []


def test_a_stored_recipe_reads_its_withheld_key_from_the_variable_that_it_names(recipe, server, monkeypatch):
    recipe["model"]["extra_body"] = {"auth": {"token": SECRET}}
    stored = trimtab.run(recipe).record
    with pytest.raises(InputError, match="TRIMTAB_MODEL_EXTRA_BODY_AUTH_TOKEN is not set"):
        trimtab.run("p/recipe.yaml", {"output": "again"})
    monkeypatch.setenv("TRIMTAB_MODEL_EXTRA_BODY_AUTH_TOKEN", "another-key")
    trimtab.run("p/recipe.yaml", {"output": "again"})
    assert server.bodies[-1]["auth"] == {"token": "another-key"}

    # The first release stored the key, and had none of the newer settings. Its run resumes from its cache.
    stored["recipe"]["model"]["extra_body"] = recipe["model"]["extra_body"]
    del stored["recipe"]["model"]["headers"]
    Path("p/run.json").write_text(json.dumps(stored | {"status": "running"}))
    server.bodies.clear()
    trimtab.run(recipe, {"model.requests_per_minute": 1})
    assert not server.bodies
    assert SECRET not in Path("p/run.json").read_text()


def test_a_secret_in_a_sweeps_space_is_refused_without_being_quoted(evaluation):
    trial = {key: value for key, value in evaluation.items() if key != "output"}
    space = {"model.extra_body": [{"api_key": "sk-0123456789abcdefghij"}, {}]}
    with pytest.raises(InputError, match="`space` has a secret") as caught:
        trimtab.run({"task": "sweep", "recipe": trial, "space": space, "maximize": "eval.score", "output": "s"})
    assert "sk-0123" not in str(caught.value)


def test_every_failed_row_is_named_or_counted_and_a_working_key_is_not_blamed(evaluation, server):
    server.answer = lambda body: completion("red")
    for line, response in enumerate([fault(403, "a"), fault(403, "a"), fault(400, "b"), fault(400, "c")], 1):
        override(server, response, f"Row 100{line} ")
    said = trimtab.run(evaluation).metrics["warnings"][0]
    assert "On line 1, line 2 (task t, testing): base refused a request (status 403: a)" in said
    rows = [{"line": line, "used_for": "testing", "reason": str(line)} for line in range(5)]
    assert by_reason(rows)[-1] == "2 more failed for other reasons."

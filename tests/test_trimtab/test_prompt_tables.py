"""Several prompts on several models in one table, and a search's result as a diff with the rows that changed."""

import html
import json
import re
import shutil
from pathlib import Path

import pytest

import trimtab
from lmbase.chat.local import LocalModel
from prompts.diffs import diff_text
from tests import tiny
from tests.released import samples
from tests.server import completion, fault
from tests.test_prompts import scripted
from trimtab.recipe import yaml_text

# The rows, of twelve, that each model answers correctly under each system prompt.
RIGHT = {
    ("small", "Old."): range(6),
    ("small", "New."): range(2, 11),
    ("large", "Old."): range(10),
    ("large", "New."): range(1),
}
RULES = [f"Rule {number} says that the agent must check the order before it answers." for number in range(48)]


@pytest.fixture
def recipe(server):
    def answer(body):
        system, row = (message["content"] for message in body["messages"])
        return completion(row if int(row) in RIGHT[body["model"], system.strip()] else "<b>99")

    server.answer = answer
    rows = tiny.write_jsonl(Path("echo.jsonl"), [{"input": str(row), "target": row} for row in range(12)])
    return {
        "task": "prompts",
        "model": {"name": "small", "base_url": server.url, "max_tokens": 5},
        "other_models": [{"name": "large", "base_url": server.url}],
        "system_prompt": "Old.",
        "search": {"rounds": 0},
        "evaluation": {"compare": {"new": "New."}},
        "tasks": {"unseen": [{"name": "echo", "test": str(rows)}]},
        "output": "run",
    }


def sections(run):
    """The text of each section of the report, by its title."""
    found = re.findall(r"<h2>(.*?)</h2>(.*?)</section>", run.report_path.read_text(), re.S)
    return {html.unescape(title): text for title, text in found}


def test_every_prompt_is_scored_on_every_model_and_paired_both_ways(recipe, command, server):
    planned = json.loads(command("check", "r.yaml", "--json")[1])["estimates"]["calls"]
    status, out, _ = command("run", "r.yaml")
    run = trimtab.Run("run")
    small, large = (
        own["tasks"]["echo"]["prompts"]
        for own in (run.metrics["unseen"], run.metrics["unseen"]["models"]["large"])
    )
    assert (status, sum(planned.values()), {body["max_tokens"] for body in server.bodies}) == (0, 48, {5})
    assert [12 * cell["score"] for own in (small, large) for cell in own.values()] == pytest.approx([6, 9, 10, 1])
    pairs = (small["new"], large["new"], large["before"]["vs_model"], large["new"]["vs_model"])
    assert [(cell["fixed"], cell["broken"]) for cell in pairs] == [(5, 2), (0, 9), (4, 0), (1, 9)]
    assert re.search(r"large\s+before +83.3 +\+33.3 \(", out)
    assert "Rows fixed: 5; broken: 2." in out

    # Only row 11 has the same score in all four cells.
    page = sections(run)
    assert page["Rows on which the scores disagree (11)"].count(" large, new<") == 11
    assert "&lt;b&gt;99" in page["Rows that stay wrong (1)"]

    for name, model in (("a", recipe["model"]), ("b", recipe["other_models"][0])):
        alone = {"model": model, "other_models": None, "evaluation": None, "system_prompt": "New.", "output": name}
        trimtab.run(recipe, alone)
    [gap] = json.loads(command("compare", "a", "b", "--json")[1])["figures"][0]["differences"]
    assert [gap["value"], gap["interval"]] == [large["new"]["vs_model"][key] for key in ("gain", "interval")]


def test_thresholds_test_each_new_prompt_on_each_model(recipe):
    def tested(**overrides):
        found = trimtab.run(recipe | {"thresholds": ["score >= 0.7", "score not worse"]}, overrides).metrics
        return [(one["subject"], one["passed"]) for one in found["thresholds"]]

    assert tested() == [("`new` with small", True), ("`new` with large", False)] * 2
    assert tested(evaluation=None, output="one") == [
        ("`before` with small", False),
        *[("`before` with large", True)] * 2,
    ]


def test_prompt_files_give_the_same_table_and_an_edit_pays_only_for_its_own_cells(recipe, server):
    Path("old.txt").write_bytes(b"\xef\xbb\xbfOld.\r\n")
    files = {"system_prompt": "old.txt", "evaluation.compare.new": "new.md", "cache": "replies.sqlite"}
    for text, scores, calls in (("Old.", [6, 6], 24), ("New.", [6, 9], 48)):
        Path("new.md").write_text(f"{text}\n")
        run = trimtab.run(recipe, files | {"output": text[:3]})
        cells = run.metrics["unseen"]["mean"]["prompts"].values()
        assert ([12 * cell["score"] for cell in cells], len(server.bodies)) == (pytest.approx(scores), calls)
    assert re.findall("<pre>(.*?)</pre>", sections(run)["The system prompts"]) == ["Old.", "New."]


def test_a_row_that_fails_on_one_model_is_left_out_of_every_cell(recipe, server):
    answer = server.answer

    def filtered(body):
        is_filtered = body["model"] == "large" and body["messages"][-1]["content"] == "0"
        return fault(400, "filtered", "content_filter") if is_filtered else answer(body)

    server.answer = filtered
    metrics = trimtab.run(recipe).metrics
    assert metrics["unseen"]["mean"]["prompts"]["before"]["score"] == pytest.approx(5 / 11)
    assert [row["line"] for row in metrics["failed_rows"]] == [1]


def test_the_bundled_table_holds_one_local_model_at_a_time_and_can_be_moved(model_folder, monkeypatch):
    models, reply, loaded = set(), LocalModel.reply, []

    def counted(self, *arguments):
        models.add(self)
        yield from reply(self, *arguments)
        loaded.append(sum("scorer" in vars(model) for model in models))

    monkeypatch.setattr(LocalModel, "reply", counted)
    for name in ("one", "two"):
        shutil.copytree(model_folder, Path("project", name, "tiny"))
    small = {"model.name": "project/one/tiny", "other_models": ["project/two/tiny"], "evaluation.rows": 2}
    metrics = trimtab.run("test-prompts", small | {"output": "project/run"}).metrics
    assert (metrics["unseen"]["model"], *metrics["unseen"]["models"]) == ("one/tiny", "two/tiny")
    assert loaded == [1] * 6
    Path("project").rename("moved")
    assert trimtab.run("moved/run/recipe.yaml").metrics == metrics


def test_one_changed_sentence_of_a_long_line_is_shown_with_its_neighbours():
    old = "# Policy\n\n" + " ".join(RULES)
    assert diff_text(
        old, old.replace("Rule 20 says that the agent must", "Rule 20 says that it may")
    ).splitlines() == [
        "@@ line 3 @@",
        f"  {RULES[19]}",
        f"- {RULES[20]}",
        "+ Rule 20 says that it may check the order before it answers.",
        f"  {RULES[21]}",
    ]
    assert diff_text(old, old) == ""
    assert diff_text("", "1. Cite, e.g. No. 2.") == "@@ line 1 @@\n+ 1. Cite, e.g. No. 2.\n"
    assert diff_text("好。请回答。", "好。不回答。") == "@@ line 1 @@\n  好。\n- 请回答。\n+ 不回答。\n"
    assert diff_text("One. Two.", "One.\r\nTwo.") == "Only spaces and line breaks changed.\n"


def test_a_search_shows_its_diff_and_the_rows_that_it_fixed_and_broke(server, command):
    rows = tiny.write_jsonl(Path("a.jsonl"), scripted.rows("a", 0, 60))
    search = scripted.served_search(server, {"name": "a", "train": str(rows), "prompt": ["{input}?", "{input}!"]})
    Path("s.yaml").write_text(yaml_text.dump(search | {"search": search["search"] | {"rows": 12}}))
    out, run = command("run", "s.yaml")[1], trimtab.Run("p")
    diff = Path("p/system_prompt.diff").read_text()
    assert diff == diff_text("You are a helpful assistant.", run.system_prompt) != ""
    assert all(line in out for line in diff.splitlines())
    scores = {}
    for answer in map(json.loads, Path("p/answers.jsonl").read_text().splitlines()):
        scores.setdefault(answer["line"], {}).setdefault(answer["column"], []).append(answer["score"])
    changes = [own["after"][0] - sum(own["before"]) / 2 for own in scores.values()]
    fixed, broken = sum(change > 0 for change in changes), sum(change < 0 for change in changes)
    after, page = run.metrics["source"]["mean"]["prompts"]["after"], sections(run)
    assert (after["fixed"], after["broken"]) == (fixed, broken)
    assert f"Rows fixed: {fixed}; broken: {broken}." in out
    assert "<ins>" in page["What changed in the system prompt"]
    # Of the two user prompts, the report shows one that the starting prompt failed with.
    shown = page[f"Fixed rows ({fixed})"]
    assert shown.count("✗ before") == shown.count("✓ after") == fixed > 0


def test_a_search_of_the_first_release_is_shown_and_reported(tmp_path, command):
    samples.unpack(samples.FOLDER / "v1.tar.xz", tmp_path)
    Path("prompts/report.html").unlink(missing_ok=True)
    assert command("run", "prompts/recipe.yaml")[0] == 0
    assert "Tell me about rope." in sections(trimtab.Run("prompts"))["Rows that stay wrong (2)"]

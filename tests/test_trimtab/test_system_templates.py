"""System prompts from files, and their placeholders."""

import json
from pathlib import Path

import pytest

import trimtab
from lmbase.runs import read_lines
from lmbase.tasks import slots
from tests import tiny
from tests.server import completion
from tests.test_prompts import scripted
from trimtab import InputError, MetaSPO, Task
from trimtab.recipe import yaml_text
from trimtab.recipe.loading import load_recipe

ROWS = [row | {"Plan": f"plan{at}"} for at, row in enumerate(scripted.rows("t", 0, 8))]


@pytest.fixture
def recipe(server):
    server.answer = lambda body: completion("red")
    return {
        "task": "prompts",
        "model": {"name": "base", "base_url": server.url},
        "tasks": {"source": [{"name": "t", "test": str(tiny.write_jsonl(Path("t.jsonl"), ROWS))}]},
        "search": {"rounds": 0},
        "output": "run",
    }


def systems(prompt, rows=ROWS, **settings):
    """The system message that each row gets, by its line."""
    search = MetaSPO(lambda chats: ["red"] * len(chats), rounds=0)
    answers = search.run(Task("t", test=rows), system_prompt=prompt, **settings).answers
    return {answer["line"]: answer["messages"][0]["content"] for answer in answers}


def test_json_and_latex_are_not_placeholders():
    text = r'{a} {{ b }} {{a}} {"c": "{d}"} {1} {e, f} {} \boxed{g} \frac{h}{i} x^{j} y_{k} file_{l} {first name}'
    assert slots.placeholders(text) == ["{a}", "{{ b }}", "{{a}}", "{d}", "{l}", "{first name}"]


def test_rows_and_variables_fill_placeholders_in_one_pass():
    rows = [ROWS[0] | {"Plan": "{firm} \\1"}, ROWS[1] | {"Plan": None}, *ROWS[2:]]
    variables = {"Firm": "{plan}", "plan": 0, "target": "{target}"}
    found = systems("{{\xa0PLAN }}, {firm}, {{target}}, \\boxed{plan}", rows, variables=variables)
    assert [found[line] for line in (1, 2, 3)] == [
        rf"{plan}, {{plan}}, {{{{target}}}}, \boxed{{plan}}" for plan in ("{firm} \\1", "0", "plan2")
    ]


def test_a_row_without_the_field_is_dropped_and_listed(caplog):
    assert set(systems("{plan}", [*scripted.rows("u", 0, 1), *ROWS])) == set(range(2, 10))
    assert "dropped line 1: the row has no `plan` for the system prompt" in caplog.text


@pytest.mark.parametrize(
    "prompt", ["Reply as {label}: {reason}.", "End with {target}.", "{solution} {context}", "{{ plan | upper }}"]
)
def test_braces_with_no_sign_of_a_template_are_sent_as_text_with_a_warning(prompt, caplog):
    assert set(systems(prompt).values()) == {prompt}
    assert "sent as plain text" in caplog.text


def test_rows_that_differ_only_in_a_field_of_the_system_prompt_are_not_duplicates():
    rows = [row | {"input": "Which colour?"} for row in ROWS]
    assert len(set(systems("{plan}", rows).values())) == 8
    with pytest.raises(InputError, match="repeats an earlier row's, with another target"):
        systems("No placeholder.", rows)


def test_mistakes_in_placeholders_exit_2_before_any_call(command, server):
    Path("p.md").write_text("You work for {firm}.")
    Path("empty.txt").write_text("\n")
    Path("old.txt").write_bytes("Café".encode("cp1252"))
    for overrides, message in {
        ("system_prompt=p.md",): "`variables: {firm: VALUE}`",
        ("evaluation.compare.mine=p.md",): "`evaluation.compare.mine` has the placeholder {firm}",
        ("system_prompt=On {plna}",): "Did you mean `plan`?",
        ("system_prompt=On {plan} say {{ target }}",): "{{ target }} in `system_prompt` would reveal the target",
        ("system_prompt=For {firm}", "variables={}"): '`variables: {firm: "{firm}"}`',
        ("variables.firm=Acme",): "`variables.firm` has no effect",
        ("system_prompt=./my prompt.md",): "does not exist",
        ("system_prompt=empty.txt",): "which is empty",
        ("system_prompt=old.txt",): "Save it as UTF-8",
        ("judge_model=a/b",): "`judge_model` has no effect",
    }.items():
        for verb in ("check", "run"):
            status, _, err = command(verb, "r.yaml", *overrides)
            assert (status, message in " ".join(err.split())) == (2, True), err
    assert not server.bodies


def test_a_file_is_read_beside_its_recipe_and_its_text_is_what_the_run_stores(recipe, server):
    (file := Path("app/my prompts/a b.md")).parent.mkdir(parents=True)
    file.write_bytes(b"\xef\xbb\xbfBe kind.\r\nOn {{ plan }}.\r\n")
    Path("app/other.txt").write_text("Other")
    recipe["tasks"]["source"][0]["test"] = "../t.jsonl"
    recipe |= {"system_prompt": "my prompts/a b.md", "evaluation": {"compare": {"other": "other.txt"}}}
    Path("app/r.yaml").write_text(yaml_text.dump(recipe))
    run = trimtab.run("app/r.yaml")
    assert run.system_prompt == run.record["recipe"]["system_prompt"] == "Be kind.\nOn {{ plan }}."
    assert {"Be kind.\nOn plan3.", "Other"} <= {body["messages"][0]["content"] for body in server.bodies}
    assert systems(file)[4] == "Be kind.\nOn plan3."
    searching = {"search": {"keep": ["kind.\r\nOn"]}, "optimizer_model": recipe["model"]}
    assert load_recipe("app/r.yaml", searching).search.keep == ["kind.\nOn"]

    tiny.write_jsonl(Path("t.jsonl"), [ROWS[0] | {"Plan": "new"}, *ROWS[1:]])
    with pytest.raises(InputError, match="the rows changed"):
        trimtab.run("app/r.yaml")
    tiny.write_jsonl(Path("t.jsonl"), ROWS)
    file.write_text("Be brief on {plan}.")
    with pytest.raises(InputError, match="system_prompt: was Be kind"):
        trimtab.run("app/r.yaml")
    file.unlink()
    assert trimtab.run(run.path / "recipe.yaml").system_prompt == run.system_prompt


def test_a_prompt_that_only_ends_in_a_files_name_is_the_prompt():
    assert systems("Always cite README.md")[1] == "Always cite README.md"


def test_evaluate_and_chat_fill_a_searchs_placeholders(command, server):
    assert command("run", "r.yaml", "system_prompt=At {firm}, {plan}", "variables.firm=Acme")[0] == 0
    server.bodies.clear()
    trimtab.run({"task": "evaluate", "model": "run", "variables": {"firm": "Apex"}, "output": "again"})
    assert {body["messages"][0]["content"] for body in server.bodies} == {f"At Apex, plan{n}" for n in range(8)}
    status, _, err = command("chat", "run", stdin="Hi\n")
    assert (status, server.bodies[-1]["messages"][0]["content"]) == (0, "At Acme, plan0")
    assert "{plan} is 'plan0'" in err


def test_only_variables_fill_the_prompt_for_the_data_of_evaluate(recipe, server):
    data = {"eval": str(tiny.write_jsonl(Path("p.jsonl"), [{"prompt": word} for word in tiny.WORDS[:3]]))}
    Path("p.txt").write_text("At {firm}")
    evaluate = {"task": "evaluate", "model": recipe["model"], "system_prompt": "p.txt", "data": data}
    with pytest.raises(InputError, match="which the rows of `data` do not fill"):
        trimtab.run(evaluate | {"output": "e"})
    trimtab.run(evaluate | {"variables": {"firm": "Acme"}, "samples": {"draws": 0}, "output": "e"})
    assert {b["messages"][0]["content"] for b in server.bodies if len(b["messages"]) == 2} == {"At Acme"}


def test_export_builds_in_variables_but_no_rows_field(command, recipe, model_folder):
    recipe |= {"model": {"name": str(model_folder), "max_tokens": 1}, "variables": {"firm": "Acme"}}
    trimtab.run(recipe | {"system_prompt": "At {firm}, {plan}"})
    status, _, err = command("export", "run", "--to", "out")
    assert (status, "{plan}, which each row fills" in err) == (2, True)
    trimtab.run(recipe | {"system_prompt": "At {firm}", "output": "fixed"})
    status, _, err = command("export", "fixed", "--to", "out")
    assert (status, "filled from the run's `variables`: firm" in err) == (0, True)
    assert json.loads(Path("out/export.json").read_text())["system_prompt"] == "At Acme"


def test_a_search_of_an_earlier_release_resumes_without_any_new_request(server, monkeypatch):
    """Its braces were text, its `tools` column was not read, and the optimizer saw no reasons of the judge."""
    rows = [row | {"tools": [{"name": "f"}]} for row in ROWS]
    task = {"name": "t", "train": str(tiny.write_jsonl(Path("t.jsonl"), rows)), "rubric": "Is it right?"}
    recipe = scripted.served_search(server, task) | {"system_prompt": "On {plan}"}
    recipe["judge_model"], answer = {"name": "judge", "base_url": server.url}, server.answer
    server.answer = lambda body: completion("Too terse.\nScore: 2") if body["model"] == "judge" else answer(body)

    def has_news():
        text = json.dumps(server.bodies)
        server.bodies.clear()
        return ["On plan" in text, '"tools"' in text, "Too terse." in text]

    trimtab.run(recipe | {"output": "new"})
    assert has_news() == [True] * 3
    with monkeypatch.context() as earlier:
        earlier.setattr(Task, "is_plain", True)
        run = trimtab.run(recipe)
    assert has_news() == [False] * 3
    expected = read_lines(run, "answers.jsonl")
    for _ in range(2):  # A resumed run is still that release's.
        (run.path / "run.json").write_text(json.dumps(run.record | {"status": "running"}))
        assert read_lines(trimtab.run(recipe), "answers.jsonl") == expected
    assert not server.bodies


@pytest.mark.parametrize("settings", [{}, {"variables": {"firm": "Acme"}, "system_prompt": "At {firm}"}])
def test_braces_that_the_optimizer_wrote_stay_text_when_its_run_is_evaluated(server, settings):
    task = {"name": "t", "train": str(tiny.write_jsonl(Path("t.jsonl"), ROWS))}
    recipe, answer = scripted.served_search(server, task) | settings, server.answer
    recipe["search"]["rewrite"] = True
    written = settings.get("system_prompt", "Hi") + " Say {plan} and {colour}. [worth 9]"
    server.answer = lambda body: (
        answer(body) if body["model"] == "base" else completion(f"<prompt>{written}</prompt>")
    )
    recipe["system_prompt"] = recipe.get("system_prompt", "Hi") + " [worth -9]"
    assert trimtab.run(recipe).system_prompt == written
    scored = {body["messages"][0]["content"] for body in server.bodies if body["model"] == "base"}
    server.bodies.clear()
    trimtab.run({"task": "evaluate", "model": "p", "output": "e"})
    assert {body["messages"][0]["content"] for body in server.bodies} == scored

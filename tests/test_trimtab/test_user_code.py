"""The user's own functions in recipes: as a task's metric, and as the reward of an evaluation."""

import json
import shutil
from pathlib import Path
from statistics import fmean, stdev

import pytest
from scipy import stats
from trl.rewards import think_format_reward

import trimtab
from lmbase.chat.requests import Reply
from lmbase.runs import read_lines
from prompts.lineage import Lineage
from prompts.writers.base import GradedRow, ProposalRequest
from prompts.writers.full import FullWriter
from prompts.writers.guided import GuidedWriter
from tests import tiny
from tests.server import completion
from trimtab import InputError
from trimtab.commands.comparing import compare
from trimtab.recipe import bundled, yaml_text
from trimtab.recipe.loading import load_recipe

ROWS = [{"input": word, "prompt": word, "size": len(word)} for word in tiny.WORDS]
CHECKS = """\
from pathlib import Path

Path(__file__).with_name("mark").touch()
print("Loaded")

def short(reply, row):
    return len(reply) <= 4, f"<b>{len(reply)} letters"

def surplus(reply, row):
    return len(reply) * row["size"] - 20
"""
BUGGY = CHECKS.replace(
    "    return len(reply) <=", "    assert not reply.startswith('SALT!')\n    return len(reply) <="
)
TASK = {"name": "words", "test": "rows.jsonl", "metric": "checks.py:short"}


@pytest.fixture
def project(server):
    """Writes a recipe into a folder with the rows and the code. The model shouts its prompt back."""
    Path("p").mkdir()
    tiny.write_jsonl(Path("p/rows.jsonl"), ROWS)
    Path("p/checks.py").write_text(CHECKS)

    def answer(body):
        *system, asked = (message["content"] for message in body["messages"])
        return completion(asked.upper() + "".join(text for text in system if text.startswith("!")))

    def write(name="r", **keys):
        model = {"model": {"name": "m", "base_url": server.url}}
        recipe = {"task": "evaluate", "output": f"runs/{name}"} | (keys if "stages" in keys else model | keys)
        Path(f"p/{name}.yaml").write_text(yaml_text.dump(recipe))
        return f"p/{name}.yaml"

    server.answer = answer
    return write


def rewarded(reward="checks.py:surplus", **keys):
    return {"data": {"eval": "rows.jsonl"}, "samples": {"draws": 0}, "reward": reward} | keys


def test_a_function_scores_a_task_without_targets_and_its_feedback_is_shown(project, command):
    recipe, said = project(tasks=[TASK]), f"Executing your code in {Path('p/checks.py').absolute()} (short)"
    assert json.loads(command("check", recipe, "--json")[1])["model"]["notes"] == [said]
    for name in ("check", "run"):
        status, out, err = command(name, recipe)
        assert (status, said in out + err) == (0, True), err
    run = trimtab.Run("p/runs/r")
    assert run.metrics["tasks"]["words"]["eval"]["score"] == fmean(len(word) <= 4 for word in tiny.WORDS)
    feedback = {row["prompt"]: row["model"]["feedback"] for row in read_lines(run, "rows.jsonl")}
    assert feedback["boats"] == "<b>5 letters"
    assert "&lt;b&gt;5 letters" in run.report_path.read_text()


@pytest.mark.parametrize("writer", [FullWriter, GuidedWriter])
def test_the_optimizer_is_shown_the_feedback(writer):
    task = trimtab.Task("words", train=ROWS, metric=lambda reply, row: (0, "Too loud."))
    failure = GradedRow(task, "{input}", task.metric.grade(task.parts["train"].cases[0], Reply("TEA")))
    proposal = ProposalRequest(Lineage().start("", None, ""), None, "", 99, [failure])
    assert 'Feedback: "Too loud."' in writer().analysis(proposal).messages[0]["content"]


def test_a_task_refuses_a_score_on_another_scale(project):
    with pytest.raises(InputError, match=r"(?s)checks.py:surplus returned .* from 0 to 1.*`reward`"):
        trimtab.run(project(tasks=[TASK | {"metric": "checks.py:surplus"}]))


def test_trls_functions_score_a_task_and_a_row_that_they_skip_is_counted(project, server):
    def some(completions, size, **arguments):
        scores = think_format_reward(completions, **arguments)
        return [None if own == 3 else score for own, score in zip(size, scores, strict=True)]

    server.answer = lambda body: completion("<think>\nSo.\n</think>\n" * ("rain" in str(body)) + "Yes")
    metrics = trimtab.run(project(tasks=[TASK]), {"tasks.0.metric": some}).metrics
    assert metrics["tasks"]["words"]["eval"]["score"] == pytest.approx(1 / 11)
    assert [(row["line"], row["reason"]) for row in metrics["failed_rows"]] == [
        (1, "the function some returned None")
    ]


def test_a_reward_has_paired_intervals_and_is_compared_only_with_itself(project):
    run = trimtab.run(project(**rewarded(system_prompt="!!")))
    gains = [2 * len(word) for word in tiny.WORDS]
    assert run.metrics["reference"]["reward"] == pytest.approx(fmean(len(word) ** 2 - 20 for word in tiny.WORDS))
    interval = stats.t.interval(0.95, 11, fmean(gains), stdev(gains) / 12**0.5)
    assert run.metrics["difference"]["reward_interval"] == pytest.approx(interval)
    assert "Better: reward." in run.report_path.read_text()
    shutil.copy("p/checks.py", "p/copy.py")
    same = trimtab.run(project("same", **rewarded("copy.py:surplus")))
    other = trimtab.run(project("other", **rewarded([{"function": "checks.py:surplus", "weight": 2}])))
    found = compare([run.path, same.path, other.path])
    assert [own and own["value"] for own in found["figures"][0]["differences"]] == [
        pytest.approx(-fmean(gains)),
        None,
    ]
    assert "Not compared for other, because their rewards differ: Reward." in found["verdicts"]


def test_a_reward_reads_targets_and_prompt_templates(project):
    tiny.write_jsonl(Path("p/rows.jsonl"), [{"input": word, "target": "tea"} for word in tiny.WORDS[:4]])
    assert trimtab.run(project(**rewarded("exact"))).metrics["eval"]["reward"] == 1 / 4
    data = {"eval": "rows.jsonl", "prompt_template": "Answer: {target}"}
    assert trimtab.run(project("told", **rewarded("exact", data=data))).metrics["eval"]["reward"] == 1


def test_a_local_model_gives_a_reward_its_tokens(model_folder):
    def tokens(completions, completion_ids, **_):
        return list(map(len, completion_ids))

    data = {"eval": tiny.write_jsonl(Path("rows.jsonl"), ROWS[:3])}
    recipe = {"task": "evaluate", "model": model_folder, "output": "run", "data": data}
    judge = {"judge": model_folder, "rubric": "Is kind.", "weight": 0}
    run = trimtab.run(recipe | {"samples": {"draws": 0, "max_new_tokens": 3}, "reward": [tokens, judge]})
    assert run.metrics["eval"]["reward"] == 3
    with pytest.raises(InputError, match="passed from Python"):
        trimtab.run(run.path / "recipe.yaml")


@pytest.mark.parametrize("keys", [{"tasks": [TASK]}, rewarded()], ids=["metric", "reward"])
def test_a_moved_project_is_the_same_but_changed_code_or_fields_are_not(project, server, keys):
    trimtab.run(project(**keys))
    Path("p").rename("q")
    Path("q/checks.py").write_bytes(CHECKS.replace("\n", "\r\n").encode())
    server.bodies.clear()
    assert (trimtab.run("q/r.yaml").status, server.bodies) == ("finished", [])
    assert f"{Path('q/checks.py').absolute()}:" in json.dumps(trimtab.Run("q/runs/r").record["recipe"])
    Path("q/checks.py").write_text(CHECKS.replace("4", "5"))
    with pytest.raises(InputError, match=r"checks\.py: the code changed"):
        trimtab.run("q/r.yaml")
    Path("q/checks.py").write_text(CHECKS)
    tiny.write_jsonl(Path("q/rows.jsonl"), [row | {"size": 1} for row in ROWS])
    with pytest.raises(InputError, match="the rows changed"):
        trimtab.run("q/r.yaml")


def test_a_run_that_a_bug_stopped_goes_on_with_the_fix_and_asks_nothing_again(project, server, command):
    Path("p/checks.py").write_text(BUGGY)
    status, _, err = command("run", recipe := project(tasks=[TASK], system_prompt="!"))
    assert (status, "checks.py:short raised AssertionError on the row at line 11" in err) == (2, True), err
    Path("p/checks.py").write_text(CHECKS)
    status, _, err = command("run", recipe)
    assert (status, "checks.py changed after it failed" in err) == (0, True), err
    assert len(server.bodies) == 2 * len(ROWS)
    assert trimtab.Run("p/runs/r").record["code_changes"][0]["files"] == ["checks.py"]
    Path("p/checks.py").write_text(BUGGY)
    assert "the code changed" in command("run", recipe)[2]


def test_a_sweep_goes_on_after_a_fix_and_refuses_an_edit_between_trials(project, server):
    Path("p/checks.py").write_text(BUGGY)
    project(tasks=[TASK])
    space = {"system_prompt": ["Hi", "!", "!!"], "tasks.0.metric": ["checks.py:short"]}
    sweep = {"task": "sweep", "recipe": "r.yaml", "space": space, "maximize": "tasks.words.eval.score"}
    Path("p/s.yaml").write_text(yaml_text.dump(sweep | {"output": "runs/s"}))
    with pytest.raises(InputError, match="AssertionError"):
        trimtab.run("p/s.yaml")
    Path("p").rename("q")
    Path("q/checks.py").write_text(CHECKS)
    answer = server.answer
    server.answer = lambda body: Path("q/checks.py").write_text(CHECKS + "\n") and answer(body)
    with pytest.raises(InputError, match="changed while the sweep was running"):
        trimtab.run("q/s.yaml")
    server.answer = answer
    Path("q/checks.py").write_text(CHECKS)
    run = trimtab.run("q/s.yaml")
    scores = [trial["figures"]["tasks.words.eval.score"] for trial in run.metrics["trials"]]
    assert scores == pytest.approx([fmean(len(word) + more <= 4 for word in tiny.WORDS) for more in range(3)])
    assert len(server.bodies) == 3 * 2 * len(ROWS)
    assert "checks.py changed after it failed" in run.report_path.read_text()


def test_a_sweep_does_not_rank_different_rewards_by_their_values(project):
    project(**rewarded({"function": "checks.py:surplus"}))
    sweep = {"task": "sweep", "recipe": "p/r.yaml", "space": {"reward.weight": [1, 2]}, "maximize": "eval.reward"}
    with pytest.raises(InputError, match=r"`reward\.weight` cannot be searched"):
        trimtab.run(sweep | {"output": "sweep"})


def test_a_pipeline_keeps_its_finished_stages_after_a_fix_but_not_after_another_change(project, server):
    Path("p/checks.py").write_text(BUGGY)
    stages = {"first": Path(project("a", tasks=[TASK])).name, "second": "b.yaml"}
    project("b", tasks=[TASK], system_prompt="!")
    with pytest.raises(InputError, match="Stage second: The function"):
        trimtab.run(recipe := project(task="pipeline", stages=stages))
    Path("p/checks.py").write_text(CHECKS)
    for _ in range(2):
        trimtab.run(recipe)
        assert len(server.bodies) == 3 * len(ROWS)
    Path("p/checks.py").write_text(CHECKS.replace("4", "9"))
    assert trimtab.run(recipe).metrics["stages"]["first"]["tasks"]["words"]["eval"]["score"] == 1


def test_commands_that_open_a_run_never_execute_what_it_names(project, model_folder, command):
    model = {"name": str(model_folder), "max_tokens": 2}
    search = {"task": "prompts", "model": model, "search": {"rounds": 0}, "tasks": {"source": [TASK]}}
    runs = [trimtab.run(project(name, **search)) for name in ("a", "b")]
    assert all("letters" in row["feedback"] for row in read_lines(runs[0], "answers.jsonl") if row["answer"])
    Path("p/mark").unlink()
    Path("p/checks.py").write_text(CHECKS + "\n")  # Otherwise this process would not import it again.
    assert command("compare", "p/runs/a", "p/runs/b", "--html", "page.html")[0] == 0
    assert command("chat", "p/runs/a", stdin="Hello\n")[0] == 0
    assert command("export", "p/runs/a", "--to", "out")[0] == 0
    assert command("explain", "p/runs/a", "Hello")[0] == 2
    with pytest.raises(InputError, match=r"checks\.py:short.*never executed"):
        trimtab.run(project(model="runs/a"))
    assert not Path("p/mark").exists()
    again = trimtab.run(project(model="runs/a", tasks=[TASK]))
    assert Path("p/mark").exists()
    assert again.metrics["tasks"]["words"]["eval"]["score_rows"] == len(ROWS)


def test_a_bundled_recipe_finds_its_code_beside_it_and_so_does_a_printed_copy(monkeypatch, tmp_path):
    folder = tmp_path / "it's bundled"
    (folder / "data").mkdir(parents=True)
    text = "# See checks.py:f\ntask: evaluate\nmodel: a/b\nreward: [checks.py:f, {function: data/more.py:g}]\n"
    (folder / "learn.yaml").write_text(text)
    (folder / "data/more.py").touch()
    monkeypatch.setattr(bundled, "FOLDER", folder)
    Path("copy.yaml").write_text(bundled.text_of("learn"))
    for name in ("learn", "copy.yaml"):
        first, second = load_recipe(name).reward
        assert (first, second.function) == (f"{folder}/checks.py:f", f"{folder}/data/more.py:g")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"reward": "checks.py"}, "line 6: `reward` names a file, but not a function in it. Write `checks.py:"),
        ({"reward": ["exact", "exact_match"]}, "`reward.1` is 'exact_match'.*Did you mean `exact`"),
        ({"reward": [{"metric": "exact", "wieght": 2}]}, "`reward.0.wieght` is not a key. Did you mean `weight`"),
        ({"reward": {"metric": "exact", "pattern": "a"}}, "`reward.pattern` has no effect"),
        ({"reward": {"metric": "exact", "classifier": "a/b"}}, "Make each an item of a list"),
        ({"reward": {"judge": "a/b"}}, "`reward.judge` needs a `rubric`"),
        ({"reward": {"weight": 2}}, "`reward` needs one of"),
        ({"reward": "macro_f1"}, "Use `label`"),
        ({"reward": []}, "`reward` is empty"),
        ({"reward": 3}, "`reward` is 3"),
        ({"reward": "exact", "tasks": [TASK]}, "`reward` has no effect, because there is no `data.eval`"),
        ({"tasks": [TASK | {"metric": "checks.py"}]}, "name your function as FILE.py:NAME"),
        ({"tasks": [TASK | {"rubric": "Is kind."}]}, "`tasks.0.rubric` has no effect"),
    ],
)
def test_a_mistake_in_the_recipe_is_one_line_with_its_fix(project, keys, message):
    with pytest.raises(InputError, match=message) as caught:
        trimtab.run(project(**keys))
    assert "\n" not in str(caught.value)

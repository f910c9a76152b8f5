import logging
import threading
from collections import defaultdict
from functools import partial
from pathlib import Path
from textwrap import dedent
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
import trl
from trl import rewards as trl_rewards

from lmbase.data.messages import UNANSWERED, Chat, Text, turn
from lmbase.data.records import Record
from lmbase.errors import InputError, UserCodeError
from lmbase.rewards import classifier
from lmbase.rewards.reward import Reward
from lmbase.rewards.rollouts import Rollout
from tests import tiny
from tests.server import completion


def rollout(reply, line=1, expected=None, ids=(), chat=True, **fields):
    prompt = [turn("user", f"Question {line}")] if chat else f"Question {line}"
    example = Chat(prompt, ([turn("assistant", UNANSWERED)],)) if chat else Text(prompt, (UNANSWERED,))
    return Rollout(Record(line, {"prompt": prompt, **fields}), example, expected, reply, ids)


def write(source, name="checks.py"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(dedent(source))
    return name


def totals(setting, *rollouts, **arguments):
    reward = Reward(setting)
    reward.check(own._replace(reply="") for own in rollouts)
    return reward.scores(rollouts, **arguments).totals


def test_the_parts_of_a_list_are_added_up_by_their_weights():
    write("def size(reply, row): return len(reply) * row['worth'], f'{len(reply)} letters'")
    reward = Reward(["checks.py:size", {"metric": "exact", "weight": -0.5}, {"function": "checks.py:size"}])
    found = reward.scores([rollout("Paris", expected="paris", worth=2), rollout("Rom", expected="Oslo", worth=-1)])
    assert found.parts == {"size_1": [10, -3], "exact": [1, 0], "size_2": [10, -3]}
    assert found.totals == [19.5, -6]
    assert found.feedback[1] == "3 letters\n3 letters"
    assert reward.notes == [f"Executing your code in {Path('checks.py').absolute()} (size)"]


@pytest.mark.parametrize(
    "value", [True, np.bool_(True), np.float32(1), np.array([1]), torch.tensor(1.0), (1, None)]
)
def test_bools_and_the_scalars_of_numpy_and_torch_are_numbers(value):
    [total] = totals(lambda reply, row: value, rollout("a"))
    assert (total, type(total)) == (1, float)


@pytest.mark.parametrize("value", [None, "1", float("nan"), -np.inf, torch.tensor(np.nan), np.ones(2), (1, 2), 1j])
def test_a_result_that_is_no_finite_number_stops_with_its_row(value):
    def odd(reply, row):
        return value if reply == "b" else 1

    with pytest.raises(UserCodeError, match=r"function odd returned .* line 7, whose reply is 'b'"):
        totals(odd, rollout("a"), rollout("b", 7))


@pytest.mark.parametrize("failure", ["raise KeyError('db')", "raise SystemExit(0)"])
@pytest.mark.parametrize("form", ["def f(reply, row)", "async def f(reply, row)", "def f(completions, **_)"])
def test_an_exception_shows_the_row_and_only_the_users_frames(failure, form):
    write(f"def inner():\n    {failure}\n{form}:\n    return inner()\n")
    with pytest.raises(UserCodeError, match=r"checks.py:f raised \w+ on the row at line 7") as caught:
        totals("checks.py:f", rollout("a", 7))
    frames = [line.split(", ", 1)[1] for line in str(caught.value).splitlines() if line.startswith("  File")]
    assert frames == ["line 4, in f", "line 2, in inner"]


@pytest.mark.parametrize(
    ("source", "named", "message"),
    [
        ("", "check.py:f", r"no file .*check.py.*Did you mean `checks.py`"),
        ("def executes(reply, row): ...", "checks.py:execute", "Did you mean `executes`"),
        ("import os\ndef executes(reply, row): ...", "checks.py:zzz", r"It defines: executes\.$"),
        ("f = 3", "checks.py:f", "is not a function"),
        ("def f(reply): ...", "checks.py:f", r"takes \(reply\)\. Write it as `def f\(reply, row\)`"),
        ("def f(row, reply): ...", "checks.py:f", r"takes \(row, reply\)"),
        ("def f(prompt, completion): ...", "checks.py:f", r"takes \(prompt, completion\)"),
        ("def f(reply, answer): return reply == answer", "checks.py:f", r"takes \(reply, answer\)"),
        ("def f(reply, row, db): ...", "checks.py:f", r"takes \(reply, row, db\)"),
        ("def f(completions, solutions, **_): ...", "checks.py:f", "Did you mean `solution`"),
        ("def f(completions, completion_ids): ...", "checks.py:f", "came without their tokens"),
        ("def f(completions): return [1, 2]", "checks.py:f", "returned 2 values for 1 completions"),
        ("def f(completions): return 1.0", "checks.py:f", "returned 1.0 for 1 completions"),
        ("def f(completions): return [float('nan')]", "checks.py:f", "returned nan for the row at line 1"),
        ("\nimport not_installed", "checks.py:f", r'(?s)last\):\n  File ".*checks.py", line 2.*not_installed'),
        ("def f(:", "checks.py:f", "(?s)could not be imported.*line 1.*SyntaxError"),
        ("import sys; sys.exit()", "checks.py:f", "__main__"),
        ("", "python:f", "was passed from Python"),
        ("", "exact", "cannot score the row at line 1: it has no answer"),
    ],
)
def test_a_mistake_is_named(source, named, message):
    write(source)
    with pytest.raises(InputError, match=message):
        totals(named, rollout("a", solution="4"))


def test_a_function_cannot_change_the_rows():
    def each(reply, row):
        row["tests"][0]["in"].clear()
        return row.pop("lock") is not None

    def batch(completions, prompts, tests, completion_ids, **_):
        prompts[0][0]["content"] = ""
        tests[0][0]["in"].append(0)
        completion_ids[0].clear()
        return [len(tests[0][0]["in"]), len(tests[1][0]["in"])]

    row = rollout("a", ids=[5], tests=[{"in": [1, 2]}], lock=(lock := threading.Lock()))
    assert totals([each, batch], row, row) == [1 + 3, 1 + 2]
    assert row == rollout("a", ids=[5], tests=[{"in": [1, 2]}], lock=lock)


def test_a_file_imports_its_neighbours_and_they_are_part_of_its_code():
    source = """
        from __future__ import annotations
        import pickle
        from dataclasses import dataclass

        @dataclass
        class Result:
            value: int

        def f(reply, row):
            from worth import VALUE
            return pickle.loads(pickle.dumps(Result(VALUE))).value
        """
    found = []
    for folder, value in (("one", 1), ("two", 2), ("two", 3), ("copy", 1)):
        write("from deeper import VALUE", f"{folder}/worth.py")
        write(f"VALUE = {value}", f"{folder}/deeper.py")
        found.append(reward := Reward(write(source, f"{folder}/checks.py") + ":f"))
        assert reward.scores([rollout("a")]).totals == [value]
    assert list(reward.record["code"]) == ["checks.py", "worth.py", "deeper.py"]
    assert [own.identity == reward.identity for own in found] == [True, False, False, True]
    assert not list(Path().rglob("__pycache__"))


def test_a_neighbour_that_a_loaded_module_hides_is_named():
    write("LIMIT = 3", "lmbase.py")
    write("import lmbase\ndef f(reply, row): return getattr(lmbase, 'LIMIT', 0)")
    with pytest.raises(UserCodeError, match=r"imports `lmbase`, but would get .* Rename .*lmbase\.py"):
        Reward("checks.py:f")


def test_a_batch_has_the_columns_of_all_the_rows():
    reward = Reward(lambda completions, **columns: [own is None for own in columns["tests"]])
    reward.check([rollout("", tests="t")])
    reward.check([rollout("")])
    assert reward.scores([rollout("a")]).totals == [1]


def test_a_function_from_python_is_identified_by_its_settings_and_not_by_its_state():
    def counting(limit):
        calls = 0

        def short(reply, row, scale=1):
            nonlocal calls
            calls += 1
            return scale * (len(reply) < limit)

        return short

    used = counting(3)
    used("a", {})
    overlong = trl_rewards.get_soft_overlong_punishment
    functions = [counting(3), counting(4), partial(used, scale=2), overlong(9, 2), overlong(8, 2)]
    assert len({Reward(function).identity for function in functions}) == 5
    assert Reward(used).identity == Reward(functions[0]).identity


@pytest.mark.parametrize("chat", [True, False], ids=["conversational", "plain text"])
def test_functions_get_what_trls_trainer_gives_them_and_trls_own_work_unchanged(chat, monkeypatch):
    calls = []

    def spy(completions, log_metric, log_extra, **arguments):
        calls.append({"completions": completions} | arguments)
        log_metric("size", 1.0)
        return [None, *torch.arange(3.0)]

    async def later(completions, level, **_):
        return np.array(level) / 2

    functions = [spy, trl_rewards.get_repetition_penalty_reward(2), trl_rewards.get_soft_overlong_punishment(6, 4)]
    functions += [trl_rewards.think_format_reward] * chat
    replies = ["<think>\nSo.\n</think>\nYes", "No", "<think>unclosed", ""]
    ids = [[1, 2, 1, 2, 1], [3], [4] * 7, [2, 3, 4]]
    rollouts = [rollout(r, at, None, ids[at], chat, level=at, completion="x") for at, r in enumerate(replies)]
    logged = defaultdict(list)
    trainer = SimpleNamespace(
        accelerator=SimpleNamespace(device="cpu", is_main_process=False),
        args=SimpleNamespace(report_to=[]),
        reward_funcs=functions,
        reward_processing_classes=[None] * len(functions),
        reward_func_names=list(map(str, functions)),
        state=transformers.TrainerState(global_step=3),
        environments=None,
        _log_completion_extra=None,
        _log_metric=lambda name, value: logged[name].append(value),
    )
    monkeypatch.setattr("trl.trainer.grpo_trainer.gather", lambda tensor: tensor)
    rows = [own.record.fields for own in rollouts]
    completions = [[{"role": "assistant", "content": reply}] for reply in replies] if chat else replies
    theirs = trl.GRPOTrainer._calculate_rewards(trainer, rows, [row["prompt"] for row in rows], completions, ids)
    ours = totals([*functions, later], *rollouts, trainer_state=trainer.state, log_metric=trainer._log_metric)
    assert ours == pytest.approx((theirs.nansum(1) + torch.arange(4) / 2).tolist())
    assert calls[0] == calls[1]
    assert logged == {"size": [1.0, 1.0]}
    assert totals(spy, *rollouts) == [None, 0, 1, 2]


@pytest.mark.parametrize(
    ("setting", "answers", "replies", "scores"),
    [
        ("number", ["1,5", "2,25"], ["It is 1.5", "2"], [1, 0]),
        ("label", ["good", "Bad"], ["Not bad, good", "<think>bad</think>good"], [1, 0]),
        ({"metric": "label", "labels": ["a cat", "a dog"]}, ["a cat"] * 2, ["a dog, or so", "A cat."], [0, 1]),
        ({"metric": "regex", "pattern": r"<(\d+)>"}, [None, "7"], ["<3>", "<3>"], [1, 0]),
        ({"metric": "json_fields", "fields": ["a", "b"]}, ['{"a": 1, "b": 2}'], ['{"a": 1, "c": 2}'], [0.5]),
        ({"metric": "json_schema", "json_schema": {"type": "array"}}, [None] * 2, ["[1]", '{"a": 1}'], [1, 0]),
    ],
)
def test_a_built_in_metric_compares_with_the_rows_answer(setting, answers, replies, scores):
    assert totals(setting, *(rollout(r, expected=a) for r, a in zip(replies, answers, strict=True))) == scores


def test_labels_are_inferred_from_all_the_rows_that_were_checked():
    reward, rows = Reward("label"), [rollout("bad, not good", expected="good"), rollout("bad", expected="bad")]
    reward.check(rows[:1])
    with pytest.raises(InputError, match="needs 2 to"):
        reward.scores(rows[:1])
    reward.check(rows[1:])
    assert reward.scores(rows).totals == [0, 1]


def test_a_list_of_targets_has_several_right_answers():
    assert totals("exact", rollout("NYC", expected='["New York", "NYC"]', target=["New York", "NYC"])) == [1]


def test_a_judge_grades_through_the_cache_and_a_reply_that_it_cannot_grade_has_no_reward(server, caplog):
    def answer(body):
        reply = body["messages"][0]["content"].partition("Reply: ")[2][1]
        return completion(f"Score: {reply}" if reply.isdigit() else "I cannot say.")

    server.answer = answer
    setting = [{"judge": {"name": "j", "base_url": server.url}, "rubric": "Is kind."}, lambda reply, row: 10]
    rollouts = [rollout("5", expected="Hello"), rollout("2"), rollout(""), rollout("x", 9)]
    with caplog.at_level(logging.WARNING, "lmbase"):
        assert totals(setting, *rollouts, cache=Path("run")) == [11, 10.25, 10, None]
    assert "no grade to 1 of 3 replies" in caplog.text
    assert any("Is kind." in str(body) and "Hello" in str(body) for body in server.bodies)
    server.bodies.clear()
    assert (totals(setting, *rollouts[:2], cache=Path("run")), server.bodies) == ([11, 10.25], [])
    reward = Reward(setting)
    for line in (7, 8, 9):  # A batch of one bad row must not stop a run for good.
        assert reward.scores([rollout("x", line)]).totals == [None]
    with pytest.raises(InputError, match=r"no grade to 4 of 4 replies\. On line 10"):
        reward.scores([rollout("x", 10)])


def save_classifier(config, folder="classifier"):
    model = transformers.AutoModelForSequenceClassification.from_config(config).eval()
    model.save_pretrained(folder)
    tiny.make_tokenizer().save_pretrained(folder)
    return model


@pytest.mark.parametrize("pad", [None, 0])
def test_a_reward_model_scores_each_conversation_as_a_plain_forward_pass_does(tokenizer, monkeypatch, pad):
    config = tiny.make_model(num_labels=1).config
    config.pad_token_id = pad
    model, load, loads = save_classifier(config), classifier.load_weights, []
    monkeypatch.setattr(classifier, "load_weights", lambda *a, **k: loads.append(1) or load(*a, **k))
    reward, replies = Reward({"classifier": "classifier"}), ["tea", "rain and maps", "cats", "tea"]
    assert not loads
    state = torch.get_rng_state()
    found = [reward.scores([rollout(reply) for reply in replies]).totals for _ in range(2)]
    assert torch.equal(state, torch.get_rng_state())
    chats = ([turn("user", "Question 1"), turn("assistant", reply)] for reply in replies)
    plain = [model(torch.tensor([tokenizer.apply_chat_template(c)["input_ids"]])).logits.item() for c in chats]
    assert found[0] == found[1] == pytest.approx(plain, abs=1e-5)
    assert loads == [1]


def test_a_classifier_gives_the_probability_of_its_label_for_the_reply_alone(tokenizer, model_folder):
    config = tiny.make_model(id2label={0: "NEGATIVE", 1: "POSITIVE", 2: "MIXED"}, initializer_range=0.5).config
    model, replies = save_classifier(config), ["tea", "rain and maps"]
    plain = [model(**tokenizer(reply, return_tensors="pt")).logits.softmax(-1)[0, 1].item() for reply in replies]
    found = totals({"classifier": "classifier", "label": "positive"}, *map(rollout, [*replies, ""]))
    assert found[:2] == pytest.approx(plain, abs=1e-5)
    for label in ({}, {"label": "good"}):
        with pytest.raises(InputError, match="Set `label` to one of: NEGATIVE, POSITIVE, MIXED"):
            Reward({"classifier": "classifier", **label})
    with pytest.raises(InputError, match="no classification head"):
        Reward({"classifier": str(model_folder)})

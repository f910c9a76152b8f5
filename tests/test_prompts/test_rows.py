"""Conversations, tools, rubrics and few-shot examples in a task's rows."""

import json
from pathlib import Path

import pandas as pd
import pytest
from transformers import AutoTokenizer

from lmbase.scoring.scorer import Scorer
from lmbase.tasks.grading import Trial
from tests import tiny
from tests.server import completion, message
from tests.test_prompts import scripted
from trimtab import InputError, MetaSPO, Task

CLOCK = {"name": "get_time", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}}
TOOLS = [{"type": "function", "function": CLOCK}]


def said(*texts, first="user"):
    roles = ["system"] * (first == "system") + ["user", "assistant"] * len(texts)
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


def call(city):
    return {"name": "get_time", "arguments": {"city": city}}


def sharegpt(city):
    """A call and its result, and then a second call, which is the target."""
    turns = [("human", "Oslo?"), ("function_call", json.dumps(call("Oslo"))), ("observation", "noon")]
    turns += [("gpt", "Noon."), ("human", f"And {city}?"), ("function_call", json.dumps(call(city)))]
    return {"conversations": [{"from": who, "value": text} for who, text in turns], "tools": json.dumps([CLOCK])}


def sent(task, system="S"):
    return [request.messages for request in Trial(task, system, task.prompts[0], task.cases).requests()]


def local(template=tiny.CHATML):
    tiny.make_model().save_pretrained("model")
    tiny.make_tokenizer(template).save_pretrained("model")
    return {"name": "model", "max_tokens": 1}


@pytest.mark.parametrize(
    "row",
    [
        {"messages": said("Hi", "Hello", "Tea?", "Yes")},
        {"Messages": json.dumps(said("Hi", "Hello", "Tea?", "<think>Hm</think>Yes"))},
        {"messages": repr(said("Hi", "Hello", "Tea?", "No")), "answer": "Yes"},
        {"messages": said("Hi", "Hello", "Tea?", "Yes"), "text": "the same, already rendered"},
        {"prompt": said("Hi", "Hello", "Tea?"), "completion": said("", "Yes")[1:]},
        {"instruction": "Tea?", "input": "", "output": "Yes", "history": [["Hi", "Hello"]]},
    ],
)
def test_every_layout_of_a_conversation_gives_the_same_request_and_target(row):
    task = Task("t", test=[row], prompt="Q: {input}")
    assert sent(task) == [said("S", "Hi", "Hello", "Q: Tea?", first="system")]
    assert task.cases[0].targets == ("Yes",)
    assert task.shown("Q: {input}", task.cases[0]) == "User: Hi\n\nAssistant: Hello\n\nUser: Q: Tea?"


def test_conversations_with_tools_survive_parquet_and_a_data_frame():
    calls = [{"role": "assistant", "tool_calls": [{"type": "function", "function": call(c)}]} for c in "AB"]
    rows = [{"messages": [*said(city), turn], "tools": TOOLS} for city, turn in zip("AB", calls, strict=True)]
    pd.DataFrame(rows).to_parquet("rows.parquet")
    pd.DataFrame(rows).to_csv("rows.csv", index=False)
    forms = (rows, "rows.parquet", "rows.csv", pd.read_parquet("rows.parquet"))
    found = [[(c.turns, c.tools, c.targets) for c in Task("t", test=form).cases] for form in forms]
    assert found[0][1] == (tuple(said("B")), tuple(TOOLS), (json.dumps([call("B")]),))
    assert all(own == found[0] for own in found)


def test_rows_that_were_a_whole_task_without_their_other_columns_are_sent_as_before():
    row = {"input": "Tea?", "target": "Yes", "messages": said("Other", "No"), "tools": "a hammer", "rubric": "R"}
    [request] = Trial(task := Task("t", test=[row]), "", "{input}", task.cases).requests()
    assert (request.messages, request.tools, task.is_judged) == (said("Tea?"), (), False)
    assert sent(Task("t", test=[row], columns={"input": "messages"}), "") == [said("Other")]


def test_conversations_are_duplicates_only_if_all_their_turns_are_and_bad_ones_are_listed():
    chats = [said(word, "Hm", "Sure?", "Yes") for word in ("a", "b", "c", "d", "e", "a")]
    task = Task("t", test=[{"messages": chat} for chat in (*chats, said("Hm"), [{"role": "cat"}])])
    assert [(note.line, note.reason) for note in task.parts["test"].dropped] == [
        (6, "its input repeats an earlier row's"),
        (7, "the target is empty"),
        (8, "a message has the unknown role 'cat'"),
    ]


def test_a_rows_system_message_is_replaced_unless_it_is_asked_for_or_there_is_no_other(caplog):
    task = Task("t", test=[{"messages": said("Own", word, "Yes", first="system")} for word in "ab"])
    search = MetaSPO(lambda chats: ["Yes"] * len(chats), rounds=0)
    for system, expected in {"": "Own", "{system} More": "Own More", "New": "New"}.items():
        assert search.run(task, system_prompt=system).answers[0]["messages"][0]["content"] == expected
        assert ("replaces the system messages of 2 rows" in caplog.text) == (system == "New")


def test_a_server_gets_tools_and_earlier_calls_in_openais_form_and_its_calls_are_graded(server):
    made = {"type": "function", "function": {"name": "get_time", "arguments": '{"city": "Rome"}'}}
    server.answer = lambda body: message(tool_calls=[made])
    rows = [sharegpt("Rome"), sharegpt("Bern"), {"conversations": said("Thanks", "You are welcome.")}]
    task = Task("t", test=rows, examples=[sharegpt("Lima")], tools=[{"name": "other", "input_schema": {}}])
    result = MetaSPO({"name": "m", "base_url": server.url}, rounds=0).run(task)
    assert {answer["line"]: answer["score"] for answer in result.answers} == {1: 1, 2: 0, 3: 0}
    bodies = {body["messages"][-1]["content"]: body for body in server.bodies}
    assert bodies["And Rome?"]["tools"] == TOOLS
    assert bodies["Thanks"]["tools"] == [{"type": "function", "function": {"name": "other", "parameters": {}}}]
    turns = bodies["And Rome?"]["messages"]
    pairs = [(turn["tool_calls"][0], turns[at + 1]) for at, turn in enumerate(turns) if "tool_calls" in turn]
    assert [json.loads(own["function"]["arguments"])["city"] for own, _ in pairs] == ["Oslo", "Lima", "Oslo"]
    assert all(own["id"] == result["tool_call_id"] for own, result in pairs)
    assert len({own["id"] for own, _ in pairs}) == 3


def test_a_local_model_gets_tools_as_transformers_renders_them_or_refuses_them():
    task = Task("t", test=[sharegpt("Rome"), sharegpt("Bern")])
    result = MetaSPO(local(tiny.WITH_TOOLS), rounds=0).run(task)
    render = AutoTokenizer.from_pretrained("model").apply_chat_template
    ids = [render(a["messages"], tools=TOOLS, add_generation_prompt=True)["input_ids"] for a in result.answers]
    assert result.metrics["calls"]["base"]["prompt_tokens"] == sum(map(len, ids))
    task = Task("t", test=scripted.rows("t", 0, 4), tools=TOOLS)
    with pytest.raises(InputError, match="leaves out the row's tools"):
        MetaSPO(local(), rounds=0).run(task)


def test_a_function_gets_tools_if_it_takes_them(caplog):
    task, seen = Task("t", test=scripted.rows("t", 0, 2), tools=[CLOCK]), []
    MetaSPO(lambda chats, tools: seen.extend(tools) or ["red"] * len(chats), rounds=0).run(task)
    assert (seen, "no `tools` parameter" in caplog.text) == ([TOOLS] * 2, False)
    MetaSPO(scripted.Base(), rounds=0).run(task)
    assert "no `tools` parameter" in caplog.text


def test_rows_are_graded_by_their_target_or_their_rubric_and_the_judges_reasons_reach_the_optimizer(server):
    def rows(start):
        own = [{"input": f"Poem {n}", "rubric": f"Rhymes with {n}."} for n in range(start, start + 12)]
        return scripted.rows("t", start, start + 4) + own

    server.answer = lambda body: completion("It does not rhyme.\nScore: 2")
    optimizer, judge = scripted.Optimizer(), {"name": "judge", "base_url": server.url}
    search = MetaSPO(lambda chats: ["red"] * len(chats), optimizer, judge=judge, rounds=1)
    result = search.run(Task("t", train=rows(0), test=rows(100), labels=["red", "blue"]))
    scores = {answer["line"]: answer["score"] for answer in result.answers}
    assert [scores[line] for line in range(1, 17)] == [1, 0, 1, 0] + [0.25] * 12
    asked = [body["messages"][0]["content"] for body in server.bodies]
    assert any('Rubric: Rhymes with 105.\n\nRequest: "Poem 105"' in text for text in asked)
    assert not any("Row" in text for text in asked)
    assert any("It does not rhyme." in request for request in optimizer.requests)


def test_a_tasks_rubric_still_grades_every_row_unless_the_row_has_its_own():
    rows = [{"input": "a", "target": "x"}, {"input": "b", "target": "y", "rubric": "Own"}]
    assert [case.rubric for case in Task("t", test=rows, rubric="All").cases] == ["All", "Own"]
    assert Task("t", test=[{"input": "a", "rubric": "Own"}]).metric_name == "judge"


def test_examples_come_before_each_row_and_are_never_rows_themselves():
    rows = [{"question": f"Q{n}", "label": n % 2} for n in range(4)]
    examples = tiny.write_jsonl(Path("shots.jsonl"), [{"input": " Q1", "target": 1}, rows[2]])
    task = Task("t", train=rows, test=rows, examples=examples, labels={0: "no", 1: "yes"}, prompt="{input}?")
    assert sent(task)[0] == said("S", " Q1?", "yes", "Q2?", "no", "Q0?", first="system")
    for part in task.parts.values():
        assert ([case.line for case in part.cases], [note.line for note in part.dropped]) == ([1, 4], [2, 3])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"examples": [{"input": "a"}]}, "line 1: the target is empty"),
        ({"examples": [{"input": "a", "target": "green"}]}, "not one of the labels"),
        ({"examples": 3}, "`examples` must be a file"),
        ({"tools": [{"description": "nameless"}]}, "a tool is not a definition"),
        ({"test": [{"messages": "Hello"}]}, "not a list of messages"),
        ({"test": [{"messages": said("a")}]}, "no conversation ends in an assistant turn"),
        ({"test": [{"messages": said("a", "b")}], "prompt": "Hm"}, "Put {input} in it"),
    ],
)
def test_rows_that_cannot_work_say_why(settings, message):
    with pytest.raises(InputError) as caught:
        Task("t", **{"test": scripted.rows("t", 0, 6)} | settings)
    assert message in str(caught.value)


def test_a_local_model_computes_the_examples_once_for_a_batch(monkeypatch):
    model, forward, fed = local(), Scorer.next_logits, []
    monkeypatch.setattr(Scorer, "next_logits", lambda own, ids, *rest: fed.append(ids) or forward(own, ids, *rest))

    def forwarded_and_sent(examples):
        fed.clear()
        task = Task("t", test=scripted.rows("t", 0, 20), examples=examples)
        usage = MetaSPO(model, rounds=0).run(task).metrics["calls"]["base"]
        return sum(map(len, fed)), usage["prompt_tokens"]

    without, with_examples = forwarded_and_sent(None), forwarded_and_sent(scripted.rows("shots", 0, 3))
    more_forwarded, more_sent = (after - before for before, after in zip(without, with_examples, strict=True))
    assert more_sent == 20 * more_forwarded > 0

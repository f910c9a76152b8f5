import json

import pytest

from lmbase.data.messages import Chat, Text, turn
from lmbase.data.records import Record, Struct
from lmbase.data.rows import COMPLETIONS, PREFERENCES, PROMPTS
from lmbase.data.tables import Table
from lmbase.errors import InputError, LeftOut, RowError

HISTORY = [turn("user", "Hi"), turn("assistant", "Hello"), turn("user", "Help?")]
GOOD, BAD = [turn("assistant", "I can help")], [turn("assistant", "I cannot")]
TRANSCRIPT = "\n\nHuman: Hi\n\nAssistant: Hello\n\nHuman: Help?\n\nAssistant:"


def example(row, columns=None, pairs=True):
    kind = PREFERENCES if pairs else COMPLETIONS
    return Table("rows", [Record(1, row)], columns or {}, (kind,)).example(Record(1, row))


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": HISTORY, "chosen": GOOD, "rejected": BAD},
        {"prompt": HISTORY, "chosen": "I can help", "rejected": BAD[0]},
        {"chosen": HISTORY + GOOD, "rejected": HISTORY + BAD},
        {"prompt": "Help?", "chosen": HISTORY + GOOD, "rejected": HISTORY + BAD, "messages": HISTORY + GOOD},
        {"prompt": TRANSCRIPT, "chosen": " I can help", "rejected": " I cannot"},
        {"chosen": TRANSCRIPT + " I can help", "rejected": TRANSCRIPT + " I cannot"},
        {" Prompt": HISTORY, "CHOSEN": [{"From": "GPT", "Value": "I can help", "name": None}], "rejected": BAD},
    ],
)
def test_every_pair_layout_gives_the_same_turns(row):
    assert example(row).as_chat() == Chat(HISTORY, (GOOD, BAD))


def test_transcripts_are_split_at_a_whole_turn_not_inside_a_word():
    found = example({"chosen": TRANSCRIPT + " I can help", "rejected": TRANSCRIPT + " I cannot"})
    assert found == Text(TRANSCRIPT, (" I can help", " I cannot"))


def test_other_implicit_text_is_split_between_words_and_is_no_request():
    found = example({"chosen": "The sky is grey.", "rejected": "The sky is green."})
    assert found == Text("The sky is", (" grey.", " green."), is_request=False)


def test_alpaca_gives_its_output_to_sft_and_its_pair_to_bpo():
    row = {"instruction": "Add", "input": "1 1", "output": 2, "chosen": "Two", "rejected": "No", "system": "Be"}
    prompt = [turn("system", "Be"), turn("user", "Add\n\n1 1")]
    assert example(row, pairs=False) == Chat(prompt, ([turn("assistant", "2")],))
    assert example(row) == Chat(prompt, ([turn("assistant", "Two")], [turn("assistant", "No")]))


def test_sft_learns_every_assistant_turn_of_messages_and_the_chosen_side_of_pairs():
    messages = {"messages": [*HISTORY, *GOOD, turn("user", "Bye")]}
    assert example(messages, pairs=False) == Chat(HISTORY, (GOOD,), learn_history=True)
    assert example({"prompt": HISTORY, "chosen": GOOD, "rejected": BAD}, pairs=False) == Chat(HISTORY, (GOOD,))


def test_columns_rename_and_may_swap():
    row = {"Question": "q", "prompt": "unused", "chosen": "bad", "rejected": "good"}
    columns = {"prompt": "question", "chosen": "rejected", "rejected": "chosen"}
    assert example(row, columns) == Text("q", ("good", "bad"))


def test_tools_reach_the_template_without_arrows_nulls_and_from_json_text():
    tool = {"name": "a", "parameters": {"city": {"type": "string"}}}
    padded = {"name": "a", "parameters": Struct(city={"type": "string"}, ticker=None)}
    for tools in ([padded], json.dumps([tool])):
        found = example({"messages": HISTORY + GOOD, "tools": tools}, pairs=False)
        assert found.template_arguments == {"tools": [{"type": "function", "function": tool}]}


def test_one_odd_first_row_does_not_decide_the_layout():
    rows = [{"chosen": "a", "rejected": "b"}] + [{"prompt": "p", "chosen": "a", "rejected": "b"}] * 2
    table = Table("rows", [Record(1, row) for row in rows], {}, (PREFERENCES,))
    with pytest.raises(RowError, match="`prompt` is missing"):
        table.example(table.records[0])


@pytest.mark.parametrize(
    ("row", "columns", "message"),
    [
        ({"q": "a", "good": "b"}, {}, "fields are: 'q', 'good'.*prompt \\+ chosen \\+ rejected.*data.columns"),
        ({"prompt": "a", "completion": "b"}, {}, "no layout that this task reads"),
        ({"question": "a", "chosen": "b", "rejected": "c"}, {"prompt": "questoin"}, "Did you mean `question`"),
        (
            {"prompt": "a", "chosen": "b", "rejected": "c", "x": "d"},
            {"input": "x"},
            "columns.input` has no effect",
        ),
    ],
)
def test_a_table_that_fits_no_layout_says_what_it_found(row, columns, message):
    with pytest.raises(InputError, match=message):
        example(row, columns)


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"messages": [turn("narrator", "Once"), *GOOD]}, "unknown role 'narrator'"),
        ({"messages": [turn("user", "Hi")]}, "no assistant turn"),
        ({"messages": ["Hi"]}, "not a list of messages"),
        ({"messages": GOOD * 501}, "more than 500 turns"),
        ({"prompt": "Version?", "completion": 1.10}, "`completion` is a float"),
        ({"prompt": "a", "completion": "b", "label": False}, "marks the answer as a bad one"),
        ({"prompt": "a", "completion": "b", "images": ["cat.png"]}, "images"),
        ({"chosen": "Human: a\n\nAssistant: b", "rejected": "Human: c\n\nAssistant: b"}, "assistant turn"),
    ],
)
def test_a_row_that_would_teach_the_wrong_thing_has_a_reason(row, reason):
    with pytest.raises(RowError, match=reason):
        example(row, pairs=False)


def test_a_prompt_that_whole_conversations_do_not_repeat_is_not_lost():
    system, pair = [turn("system", "Be brief")], {"chosen": HISTORY + GOOD, "rejected": HISTORY + BAD}
    assert example(pair | {"prompt": system}) == Chat(system + HISTORY, (GOOD, BAD))
    with pytest.raises(RowError, match="`prompt` differs"):
        example(pair | {"prompt": "Another question"})


SHARED = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}, {"from": "human", "value": "Help?"}]
PAST = {"instruction": "Help?", "input": "", "history": [["Hi", "Hello"]]}
THREE = ["I might", "I can help", "I cannot"]


def typed(turns):
    return [m | {"content": [{"type": "text", "value": m["content"]}], "loss_weight": 1.0} for m in turns]


@pytest.mark.parametrize(
    ("row", "columns"),
    [
        ({"Conversations": SHARED, "chosen": {"from": "gpt", "value": "I can help"}, "rejected": BAD}, {}),
        ({"input": {"messages": HISTORY}, "preferred_output": GOOD, "non_preferred_output": BAD}, {}),
        ({"chosen_messages": typed(HISTORY + GOOD), "rejected_messages": typed(HISTORY + BAD)}, {}),
        ({"messages": json.dumps(HISTORY), "chosen": "I can help", "rejected": "I cannot"}, {}),
        (PAST | {"output": ["I can help", "I might", "I cannot"]}, {}),
        ({"prompt": json.dumps(HISTORY), "chosen": json.dumps(GOOD), "rejected": "I cannot"}, {}),
        ({"input": "Help?", "history": [["Hi", "Hello"]], "chosen": "I can help", "rejected": "I cannot"}, {}),
        (PAST | {"output": THREE, "scores": [2, 3, 1]}, {}),
        (PAST | {"responses": THREE, "scores": [2, "3.5", -1]}, {}),
        ({"prompt": HISTORY, "generations": THREE, "ranks": [2, 1, 3]}, {}),
        (
            {
                "prompt": TRANSCRIPT,
                "answers": [{"answer": a, "Rank": r} for a, r in zip(THREE, "213", strict=True)],
            },
            {},
        ),
        (PAST | {"completions": [{"response": a, "score": s} for a, s in zip(THREE, [5, 9, 1], strict=True)]}, {}),
        (
            PAST | {"a": "I cannot", "b": "I can help", "x": 2, "y": "0", "z": "2"},
            {"candidates": ["a", "b"], "votes": ["x", "y", "z"]},
        ),
    ],
)
def test_other_peoples_layouts_give_the_same_pair_and_sft_its_better_side(row, columns):
    assert example(row, columns).as_chat() == Chat(HISTORY, (GOOD, BAD))
    assert example(row, columns, pairs=False).as_chat() == Chat(HISTORY, (GOOD,))


def test_sharegpt_and_alpacas_history_are_learned_like_messages():
    expected = Chat(HISTORY, (GOOD,), learn_history=True)
    assert example({"conversations": SHARED + GOOD}, pairs=False) == expected
    assert example(PAST | {"output": "I can help"}, pairs=False) == expected


def test_orcas_and_dollys_columns_need_no_renaming_and_what_is_not_read_is_named():
    row = {"id": 1, "system_prompt": "Be", "Question": "Add", "context": "1 1", "response": "2", "answer": "3"}
    assert example(row, pairs=False) == Chat(
        [turn("system", "Be"), turn("user", "Add\n\n1 1")], ([turn("assistant", "2")],)
    )
    assert Table("rows", [Record(1, row)], {}, (COMPLETIONS,)).unread == ["id", "answer"]


def test_every_spelling_of_a_tool_call_gives_the_one_that_templates_take():
    call = {"name": "add", "arguments": {"a": 1, "b": None}}
    quoted = call | {"arguments": json.dumps(call["arguments"])}
    for said in (
        {"role": "assistant", "content": None, "tool_calls": [{"type": "function", "function": quoted}]},
        {"role": "assistant", "function_call": quoted},
        {"from": "function_call", "value": json.dumps(call)},
        {"role": "assistant", "content": [{"type": "tool_call", "value": json.dumps(call)}]},
    ):
        found = example(
            {"messages": [HISTORY[0], said, {"from": "observation", "value": {"sum": 1}}, *GOOD]}, pairs=False
        )
        assert found.prompt[1:] == [
            turn("assistant", "") | {"tool_calls": [{"type": "function", "function": call}]},
            turn("tool", '{"sum": 1}'),
        ]


def test_every_spelling_of_thinking_gives_the_same_turn():
    parts = [{"type": "thinking", "thinking": "Hm"}, {"type": "text", "text": "I can help"}]
    for row in (
        {"prompt": "Hi", "completion": "I can help", "thinking": "Hm"},
        {"prompt": "Hi", "completion": [GOOD[0] | {"reasoning": "Hm"}]},
        {"prompt": "Hi", "completion": [{"role": "assistant", "content": parts}]},
    ):
        assert example(row, pairs=False).answers == ([GOOD[0] | {"reasoning_content": "Hm"}],)


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"responses": ["a", "b"], "scores": [1, 1]}, "tie"),
        ({"responses": ["a", "b"], "votes": [0, 0, 2]}, "tie"),
        ({"responses": ["a", "b"], "votes": [3]}, "not a candidate's number"),
        ({"responses": ["a", "b"], "scores": [1, 2, 3]}, "2 candidates, but 3 scores"),
        ({"responses": ["a", "b"], "scores": ["4,5", 2]}, "not a number"),
        ({"chosen": [GOOD[0] | {"weight": 0.5}], "rejected": BAD}, "only 0 and 1"),
        ({"chosen": [{"role": "assistant", "content": [{"type": "image_url"}]}], "rejected": BAD}, "image_url"),
    ],
)
def test_a_pair_that_cannot_be_told_has_a_reason(row, reason):
    with pytest.raises(RowError, match=reason):
        example({"prompt": "Hi"} | row)


def test_a_bare_list_of_answers_is_not_taken_for_a_ranking():
    with pytest.raises(InputError, match="with `scores`, `ranks`, `votes` or"):
        example({"prompt": "Hi", "responses": THREE})


def test_votes_that_count_from_zero_are_refused():
    rows = [Record(1, {"prompt": "Hi", "a": "x", "b": "y", "label": label}) for label in (0, 1)]
    with pytest.raises(InputError, match="seem to count from 0"):
        Table("rows", rows, {"candidates": ["a", "b"], "votes": "label"}, (PREFERENCES,))


@pytest.mark.parametrize("mark", [{"label": 0}, {"label": "FALSE"}, {"kto_tag": False}])
def test_an_answer_that_is_marked_bad_is_left_out(mark):
    with pytest.raises(LeftOut):
        example({"prompt": "a", "completion": "b"} | mark, pairs=False)


@pytest.mark.parametrize(
    ("row", "doubt"),
    [
        ({"prompt": "a", "context": "b", "completion": "c"}, "`context` is not read"),
        ({"question": "a", "answer": "b", "label": "sport"}, "`label` is not read"),
        ({"ask": "Where?", "chosen": "It is Paris.", "rejected": "It is Rome."}, "if it is in 'ask'"),
    ],
)
def test_a_field_that_may_belong_to_the_example_is_not_passed_over_quietly(row, doubt):
    [found] = Table("rows", [Record(1, row)], {}, (PREFERENCES, COMPLETIONS)).doubts
    assert doubt in found


def test_a_cell_may_hold_votes_or_scored_candidates_as_json():
    scored = [{"response": "a", "score": 1}, {"response": "c", "score": 2}]
    voted = {"prompt": "Q", "candidates": json.dumps(["a", "b", "c"])}
    assert example({"prompt": "Q", "candidates": json.dumps(scored)}) == Text("Q", ("c", "a"))
    assert example(voted | {"votes": "[3, 0, 3]"}) == Text("Q", ("c", "a"))
    with pytest.raises(InputError, match="have 0 but never 3"):
        example(voted | {"votes": [2, 0, 2]})


@pytest.mark.parametrize(("pairs", "kind"), [(1, COMPLETIONS), (2, PREFERENCES)])
def test_a_task_that_takes_either_reads_a_file_as_most_of_its_rows_are(pairs, kind):
    rows = [{"prompt": "Q", "chosen": "a", "rejected": "b"}] * pairs + [{"prompt": "Q", "completion": "a"}] * 2
    assert Table("rows", [Record(1, row) for row in rows], {}, (PREFERENCES, COMPLETIONS)).kind == kind


@pytest.mark.parametrize(
    ("row", "layout"),
    [
        ({"prompt": "Q"}, "prompts alone"),
        ({"instruction": "Q"}, "instructions alone"),
        ({"messages": HISTORY}, "messages alone"),
    ],
)
def test_prompts_without_answers_are_read_only_by_a_task_that_accepts_them(row, layout):
    table = Table("rows", [Record(1, row)], {}, (PROMPTS, COMPLETIONS, PREFERENCES))
    assert (table.layout, table.kind, table.has_answer(table.records[0])) == (layout, COMPLETIONS, False)
    if "messages" not in row:
        with pytest.raises(InputError, match="no layout that this task reads"):
            example(row, pairs=False)


def test_only_rows_with_one_answer_are_pointed_to_sft():
    for row, suits_sft in (({"prompt": "a", "completion": "b"}, True), ({"prompt": "a"}, False)):
        with pytest.raises(InputError) as refusal:
            example(row)
        assert ("`task: sft`" in str(refusal.value)) == suits_sft

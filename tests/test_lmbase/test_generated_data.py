"""How training reads the rows that `task: generate` writes."""

import json

import pytest

from lmbase.data.messages import as_words, turn
from lmbase.data.records import Record
from lmbase.data.rendering import Renderer
from lmbase.data.report import render_table
from lmbase.data.rows import COMPLETIONS, LABELLED, PREFERENCES, RANKINGS
from lmbase.data.schemas.generations import output_row
from lmbase.data.tables import Table
from lmbase.data.templates import Template
from lmbase.errors import InputError, LeftOut, RowError
from tests import tiny

# Each of these would be read as the prompt, the answer or a rating, in a file of another origin.
OWN = {
    "prompt": "Other?",
    "completion": "Own.",
    "label": False,
    "rewards": [9, 0, 0],
    "votes": [3],
    "system": "No",
}


def row(candidates, scores=None, cut_off=(), prompt=None):
    reasons = ["length" if at in cut_off else "stop" for at in range(len(candidates))]
    details = {"prompt": prompt or [turn("user", "Tea?")], "finish_reasons": reasons}
    return output_row(OWN, candidates, scores, details)


def table_of(rows, kind, threshold=None, columns=None):
    records = [Record(line, own) for line, own in enumerate(rows, 1)]
    return Table("rows", records, columns or {}, (kind,), None, False, threshold)


def answers(fields, kind, threshold=None):
    table = table_of([fields], kind, threshold)
    try:
        prompt, said = as_words(example := table.example(table.records[0]))
    except LeftOut:
        return None
    assert prompt == "Tea?"
    return dict(zip(said, example.labels, strict=True)) if kind == LABELLED else said


@pytest.mark.parametrize(
    ("candidates", "scores", "threshold", "best", "pair", "ranking", "labels"),
    [
        ("abc", [0, 2, 1], None, "b", "ba", "bca", {"b": True, "a": False}),
        ("abc", [0, 2, 1], 1, "b", "ba", "bca", {"b": True, "c": True, "a": False}),
        ("ab", [1, 1], 1, "a", None, None, {"a": True, "b": True}),
        ("ab", [0, 0.5], 1, None, None, None, {"b": False, "a": False}),
        ("aa", [1, 1], None, "a", None, None, None),
        ("a", [1], 1, "a", None, None, {"a": True}),
        ("aab", [3, 0, 2], None, "b", "ba", "ba", {"b": True, "a": False}),  # `a` has its mean, 1.5
        (" ab", [9, 1, 0], None, "a", "ab", "ab", {"a": True, "b": False}),
        ([None, "a", "b", "c"], [None, None, -1, -2], None, "b", "bc", "bc", {"b": True, "c": False}),
        ("ab", [None, None], None, None, None, None, None),
    ],
)
def test_each_task_takes_its_answers_from_the_candidates(
    candidates, scores, threshold, best, pair, ranking, labels
):
    found = [
        answers(row(list(candidates), scores), kind, threshold) for kind in (COMPLETIONS, PREFERENCES, RANKINGS)
    ]
    assert [own and "".join(own) for own in found] == [best, pair, ranking]
    assert answers(row(list(candidates), scores), LABELLED, threshold) == labels


def test_without_scores_sft_takes_the_first_complete_candidate_and_the_others_refuse():
    unscored = row(["a", "", "c", "d"], cut_off=[0])
    assert answers(unscored, COMPLETIONS) == ["c"]
    for kind, threshold in ((PREFERENCES, None), (LABELLED, 1), (COMPLETIONS, 1)):
        with pytest.raises(InputError, match="have no `scores`"):
            table_of([unscored], kind, threshold)


@pytest.mark.parametrize(
    ("prompt", "template", "start", "stop"),
    [(None, tiny.CHATML, "<|start|>assistant\n", "<|end|>"), ("Tea?", None, "<s>Tea?", "</s>")],
)
def test_a_candidate_that_was_cut_off_is_trained_on_without_a_stop_token(prompt, template, start, stop):
    tokenizer = tiny.make_tokenizer(template)
    table = table_of([row([" rain and", " boats"], [1, 0], [0], prompt)], PREFERENCES)
    [rendered] = render_table(table, Renderer(Template(tokenizer), 64), 0).rows
    assert tokenizer.decode(rendered.prompt).endswith(start)
    assert [tokenizer.decode(s.ids[s.loss_mask]) for s in rendered.sequences] == [" rain and", " boats" + stop]


def test_a_candidate_that_ends_in_its_thinking_is_left_out():
    whole, cut = "<think>Hm.</think>Yes", "<think>Let me"
    assert answers(row([cut, whole, "No"], [2, 1, 0], [0]), PREFERENCES) == [whole, "No"]
    assert answers(row([cut], None, [0]), COMPLETIONS) is None


def test_an_unknown_finish_reason_is_not_taken_for_a_cut():
    fields = row(["a"])
    fields["generated"] |= {"format_version": "1", "finish_reasons": ["Stop."]}
    with pytest.raises(RowError, match=r"has 'Stop\.'"):
        answers(fields, COMPLETIONS)


def test_ties_and_failed_rows_do_not_count_toward_max_dropped_and_wrong_answers_are_warned_of(tokenizer):
    failed = output_row(OWN, [], [], {"finish_reasons": [], "error": "the prompt is empty"})
    rows = [failed, row(["a", "b"], [1, 0]), row(["a", "b"], [0, 0]), row(["a", "a"], [1, 1])]
    report = render_table(table_of(rows, PREFERENCES), Renderer(Template(tokenizer), 64), 0)
    assert [note.line for note in report.dropped] == [1, 3, 4]
    with pytest.raises(InputError, match="no row has candidates to train on"):
        render_table(table_of(rows[2:], PREFERENCES), Renderer(Template(tokenizer), 64), 1)
    [doubt] = table_of(rows, COMPLETIONS).doubts
    assert "in 1 of its first 3 rows" in doubt
    assert table_of(rows, COMPLETIONS, 1).doubts == []


def test_columns_may_name_other_scores_but_no_other_prompt():
    fields = row(["a", "b"], [1, 0]) | {"mine": [0, 1]}
    table = table_of([fields], COMPLETIONS, columns={"scores": "mine"})
    assert as_words(table.example(table.records[0]))[1] == ["b"]
    with pytest.raises(InputError, match=r"`data\.columns\.prompt` has no effect"):
        table_of([fields], COMPLETIONS, columns={"prompt": "prompt"})
    assert table_of([fields], COMPLETIONS, columns={"ignore": "generated"}).layout == "prompt and completion"


def test_a_spreadsheet_of_the_rows_reads_alike_and_a_newer_format_is_refused():
    fields = row(["a", "b"], [0, 1])
    assert answers({name: json.dumps(value) for name, value in fields.items()}, PREFERENCES) == ["b", "a"]
    fields["generated"]["format_version"] += 1
    with pytest.raises(InputError, match="newer Trimtab"):
        answers(fields, COMPLETIONS)

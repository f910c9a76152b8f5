"""Labels are read as people write them, and whatever could be read in two ways stops the run."""

import json
from pathlib import Path

import openpyxl
import pytest

from lmbase.data.config import DataConfig
from lmbase.data.messages import turn
from lmbase.data.records import Record
from lmbase.data.rendering import Renderer
from lmbase.data.report import render_table
from lmbase.data.rows import COMPLETIONS, LABELLED, PREFERENCES, RANKINGS, fingerprint
from lmbase.data.splits import open_sources, render_splits
from lmbase.data.stats import statistics_of, summarize
from lmbase.data.tables import Table
from lmbase.data.templates import Template
from lmbase.errors import InputError
from tests.test_lmbase.test_rendering import TOKENIZER, shown
from tests.tiny import PAIRS, RATED, write_jsonl

TEMPLATE = Template(TOKENIZER)
CHAT = [turn("user", "tea"), turn("assistant", "rain"), turn("user", "maps"), turn("assistant", "cats")]


def rows_with(values, name="label"):
    return [{"prompt": f"tea {at}", "completion": "rain", name: value} for at, value in enumerate(values)]


def report(rows, columns=None, threshold=None, kind=LABELLED):
    records = [Record(line, row) for line, row in enumerate(rows, 1)]
    table = Table("rows", records, columns or {}, (kind,), None, False, threshold)
    return render_table(table, Renderer(TEMPLATE, None), 0.25)


def labels(rows):
    return [answer.label for row in rows for answer in row.answers]


def splits(rows=None, kind=LABELLED, **data):
    if rows:
        write_jsonl(Path("rows.jsonl"), rows)
    config = DataConfig.model_validate({"train": "rows.jsonl", "eval_fraction": 0} | data)
    return render_splits(open_sources(config, kind), config, TEMPLATE, 0)


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("label", True, False),
        ("label", 1, 0),
        ("label", "TRUE", 0.0),
        ("Label", "+1", "\N{MINUS SIGN}1"),
        ("kto_tag", "Yes", "NO"),
        ("thumbs", " Up ", "thumbs-down"),
        ("feedback", "👍🏽", "👎"),
        ("verdict", "GOOD", "Bad"),
        ("flagged", False, True),
        ("metadata", {"Liked": True}, '{"liked": false}'),
    ],
)
def test_the_usual_spellings_are_labels_with_no_setting(name, good, bad):
    found = report(rows_with([good, bad, good], name))
    assert labels(found.rows) == [True, False, True]
    assert (found.unread, found.schema.doubts) == ([], [])


def test_a_spreadsheet_gives_the_labels_that_its_cells_show():
    Path("a.csv").write_text("prompt;completion;Stars\ntea;rain;4,5\ntea;cats;3,5\ntea;maps;\ntea;salt;4\n")
    book = openpyxl.Workbook()
    for row in [("prompt", "completion", "ok?"), ("a", "rain", True), ("a", "cats", 0), ("a", "maps", None)]:
        book.active.append(row)
    book.save("a.xlsx")
    assert labels(splits(train="a.csv", label_threshold=4).train) == [True, False, True]
    assert labels(splits(train="a.xlsx", columns={"label": "OK?"}).train) == [True, False]


def test_a_rating_at_the_threshold_is_good_and_a_word_keeps_its_meaning():
    found = report(rows_with([0.7, "0.69999999", 1e-5, 1, 0, True, "down"], "score"), threshold=0.7)
    assert labels(found.rows) == [True, False, False, True, False, True, False]
    assert found.as_json()["labels"] == {"good": 3, "bad": 4, "fields": ["`score` (good from 0.7 up)"]}


@pytest.mark.parametrize(("threshold", "expected"), [(1, [True, False, False]), (0, [True, True, False])])
def test_a_threshold_settles_what_0_means_between_1_and_minus_1(threshold, expected):
    assert labels(splits(rows_with([1, 0, -1]), label_threshold=threshold).train) == expected


@pytest.mark.parametrize("columns", [{}, {"label": "meta.thumb"}])
def test_unrated_rows_are_counted_even_if_no_early_row_has_the_field(columns):
    unrated = [{"prompt": "tea", "completion": "rain"}] * 120
    rated = rows_with([{"thumb": value} for value in ("up", None, "", "N/A", "down")], "meta")
    found = splits(unrated + rated, columns=columns).sources["train"].report
    assert [(row.line, *labels([row])) for row in found.rows] == [(121, True), (125, False)]
    assert [note.reason for note in found.dropped] == [
        "it is unrated: `meta.thumb` says neither good nor bad"
    ] * 123
    assert found.unread == []


def test_unrated_rows_do_not_hide_that_the_rated_ones_are_broken():
    rows = rows_with([True, False, True, False] + [None] * 20)
    rows[0]["completion"] = rows[1]["completion"] = ""
    with pytest.raises(InputError, match="rows cannot be used"):
        report(rows)


@pytest.mark.parametrize("columns", [{}, {"label": "thumbs_up"}])
def test_with_a_field_for_each_thumb_a_row_with_neither_is_unrated(columns):
    thumbs = [(True, False), (False, False), (False, True), (None, 1)]
    rows = [rows_with([up], "thumbs_up")[0] | {"thumbs_down": down} for up, down in thumbs]
    found = report(rows, columns)
    assert (labels(found.rows), [note.line for note in found.dropped]) == ([True, False, False], [2])
    with pytest.raises(InputError, match="line 5: `thumbs_up` and `thumbs_down` are 'True and True'"):
        report([*rows, rows[0] | {"thumbs_down": True}], columns)


def test_the_field_that_was_passed_over_is_named():
    rows = [row | {"rating": stars} for row, stars in zip(rows_with([1, 0]), (2, 5), strict=True)]
    by_label, by_rating = report(rows), report(rows, threshold=3)
    assert (labels(by_label.rows), labels(by_rating.rows)) == ([True, False], [False, True])
    assert "read from `label`; to read `rating` instead" in by_label.schema.doubts[0]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": CHAT},
        {"messages": json.dumps(CHAT)},
        {"messages": CHAT[:3], "completion": "cats"},
        {"prompt": CHAT[:3], "completion": CHAT[3:]},
        {"prompt": "tea", "completion": CHAT},
        {"instruction": "maps", "output": "cats", "history": [["tea", "rain"]]},
        {"prompt": "\n\nHuman: tea\n\nAssistant: rain\n\nHuman: maps\n\nAssistant:", "completion": " cats"},
    ],
)
def test_only_the_labelled_answer_has_a_loss(row):
    [found] = report([row | {"label": False}]).rows
    assert [shown(sequence) for sequence in found.sequences] == [
        "<s><|start|>user\ntea<|end|>\n<|start|>assistant\nrain<|end|>\n"
        "<|start|>user\nmaps<|end|>\n<|start|>assistant\n[cats<|end|>]"
    ]


@pytest.mark.parametrize("flag", [{"weight": 0}, {"loss": False}])
def test_a_label_never_moves_to_an_earlier_answer(flag):
    found = report([{"messages": chat, "label": False} for chat in (CHAT, [*CHAT[:3], CHAT[3] | flag])])
    assert [note.line for note in found.dropped] == [2]


def rated_chat(first, last):
    return [CHAT[0], CHAT[1] | first, CHAT[2], CHAT[3] | last]


@pytest.mark.parametrize(
    ("good", "bad", "settings"),
    [
        ({"rating": "up"}, {"rating": "down"}, {}),
        ({"Rating": 5}, {"Rating": 2}, {"threshold": 4}),
        ({"feedback": {"rating": "👍"}}, {"feedback": {"rating": "👎"}}, {}),
        ({"liked": True, "disliked": False}, {"liked": False, "disliked": True}, {}),
        ({"went_well": 1}, {"went_well": 0}, {"columns": {"label": "messages.went_well"}}),
    ],
)
@pytest.mark.parametrize(
    "as_row",
    [
        lambda chat: {"messages": chat},
        lambda chat: {"conversations": json.dumps(chat)},
        lambda chat: {"prompt": chat[:3], "completion": chat[3]},
    ],
)
def test_a_label_on_a_message_is_that_of_a_row_that_ends_there(good, bad, settings, as_row):
    chats = [rated_chat({}, bad), rated_chat(bad, {}), rated_chat(bad, good), rated_chat({}, {})]
    found = report(list(map(as_row, chats)), **settings)
    twins = [{"messages": CHAT[:end], "label": label} for end, label in ((4, False), (2, False), (4, True))]
    assert fingerprint(found.rows) == fingerprint(report(twins).rows)
    assert ([note.line for note in found.dropped], found.unread) == ([4], [])
    later, earlier = found.as_json()["remarks"]
    assert (later["line"], "turns after" in later["reason"]) == (2, True)
    assert (earlier["line"], "an earlier one" in earlier["reason"]) == (3, True)


def test_a_bad_answer_is_kept_if_its_message_repeats_the_rows_label():
    found = report([{"messages": rated_chat({"rating": 3}, {"rating": "down"}), "label": False}])
    assert labels(found.rows) == [False]
    assert "to read `messages.rating` instead" in found.schema.doubts[0]


def test_an_answer_that_is_json_holds_no_label():
    chats = [[CHAT[0], turn("assistant", json.dumps({"rating": own})) | {"id": 1}] for own in ("up", "down")]
    for as_row in (lambda chat: {"messages": chat}, lambda chat: {"prompt": "a", "response": chat[1]["content"]}):
        with pytest.raises(InputError, match="has no labels"):
            report(list(map(as_row, chats)))


def test_a_field_for_each_thumb_may_be_inside_an_object():
    thumbs = [{"thumbs_up": up, "thumbs_down": down} for up, down in ((1, 0), (0, 0), (0, 1))]
    assert labels(report(rows_with(thumbs, "feedback")).rows) == [True, False]


def test_a_pair_is_a_good_and_a_bad_answer_with_the_tokens_that_bpo_gets():
    unpaired, paired = report(PAIRS).rows, report(PAIRS, kind=PREFERENCES).rows
    assert labels(unpaired) == [True, False] * len(PAIRS)
    assert [list(map(shown, row.sequences)) for row in unpaired] == [list(map(shown, r.sequences)) for r in paired]


def test_a_threshold_labels_every_candidate_by_its_score():
    scores = [[2, 5, 4], [5, 5, 5], [1, None, 3], [False, True, False]]
    rows = [{"prompt": "tea", "candidates": ["rain", "cats", "maps"], "scores": own} for own in scores]
    found = splits(rows, label_threshold=4)
    said = [{shown(a.sequences[0]).split("[")[1][:4]: a.label for a in row.answers} for row in found.train]
    assert said == [
        {"cats": True, "maps": True, "rain": False},
        {"rain": True, "cats": True, "maps": True},
        {"maps": False, "rain": False},
        {"cats": True, "rain": False, "maps": False},
    ]
    assert found.as_json()["train"]["labels"]["fields"] == ["the candidates' scores (good from 4 up)"]
    assert labels(splits(rows, label_threshold=3).train).count(True) == 7
    with pytest.raises(InputError, match="line 2: a score is 'high'"):
        report([rows[0], rows[0] | {"scores": [1, "high", 2]}], threshold=4)


def test_without_a_threshold_the_middle_candidates_are_counted():
    [remark] = report(RATED).as_json()["remarks"]
    assert (remark["rows"], "`data.label_threshold`" in remark["reason"]) == (len(RATED), True)


def test_each_file_of_a_source_has_labels_of_its_own_kind():
    Path("logs").mkdir()
    files = rows_with([5, 2], "stars"), rows_with(["down"], "thumb"), PAIRS[:1], rows_with([None])
    for name, rows in zip("abcd", files, strict=True):
        write_jsonl(Path(f"logs/{name}.jsonl"), rows)
    found = splits(train="logs", label_threshold=4)
    assert labels(found.train) == [True, False, False, True, False]
    assert found.as_json()["train"]["dropped"] == [
        {"file": "d.jsonl", "line": 1, "reason": "its file has no labels"}
    ]


CLASSES = [{"prompt": "tea", "completion": word, "label": word} for word in ("positive", "negative")]
ON_TURNS = [{"messages": rated_chat({}, {"rating": thumb})} for thumb in ("up", "down")]


@pytest.mark.parametrize(
    ("rows", "data", "message"),
    [
        (rows_with(["a", "b"], "topic"), {}, "has no labels .* 'topic'. Name the field .*label: FIELD`"),
        (rows_with([True, False], "went_well"), {}, "has no labels .*`data.columns.label: went_well`"),
        (rows_with([5, 2], "Stars (1-5)"), {}, r"`data.columns.label: stars \(1-5\)`"),
        (rows_with(["positive", "neutral", "negative"], "mood"), {}, "`data.columns.label: mood`"),
        (rows_with([{"name": "a", "value": 1}], "feedback"), {}, "`data.columns.label: feedback.value`"),
        (rows_with([[{"score": 1}]], "notes"), {"columns": {"label": "notes.score"}}, "A list is not searched"),
        (ON_TURNS, {"columns": {"label": "rating"}}, "Did you mean `messages.rating`"),
        (ON_TURNS, {"kind": PREFERENCES}, "a label in `messages.rating`, so they suit `task: kto`"),
        ([{"messages": rated_chat({"rating": "meh"}, {"rating": "up"})}], {}, "`messages.rating` is 'meh'"),
        (rows_with(["", None]), {}, "`label` is blank in every row"),
        (rows_with([1, 0], "thumbs"), {"columns": {"label": "thumb"}}, "names 'thumb'.*Did you mean `thumbs`"),
        ([{"text": "tea", "label": True}], {}, r"needs prompt \+ completion \+ label"),
        (PAIRS, {"columns": {"label": "thumb"}}, "pairs, which need no label"),
        (CLASSES, {}, "the answers repeat `label`"),
        ([row | {"flagged": 0} for row in rows_with([1, 0], "liked")], {}, "several fields .*'liked', 'flagged'"),
        (rows_with(["up"] * 150 + ["meh"]), {}, "line 151: `label` is 'meh', and Trimtab cannot tell"),
        (rows_with([1, 4]), {}, "line 2: `label` is 4, .* set `data.label_threshold`"),
        (rows_with([4, "4/5"]), {"label_threshold": 4}, "line 2: `label` is '4/5', .* Write it as a number"),
        (rows_with([4, "1,000"]), {"label_threshold": 4}, "line 2: `label` is '1,000'"),
        (rows_with([4, float("inf")]), {"label_threshold": 4}, "line 2: `label` is inf"),
        (rows_with([1, 0] * 75 + [-1]), {}, r"both 0 \(line 2\) and -1 \(line 151\)"),
        (rows_with(["up", "down", 0]), {}, r"both 0 \(line 3\) and 'down' \(line 2\)"),
        (rows_with([1, 0]), {"label_threshold": 4}, "no number above 1"),
        (rows_with([1, 0]), {"label_threshold": 0.5}, "`data.label_threshold` has no effect"),
        (rows_with(["up", "down"]), {"label_threshold": 4}, "`data.label_threshold` has no effect"),
        ([{"prompt": "a", "candidates": ["b", "c"], "ranks": [1, 2]}], {"label_threshold": 2}, "has no effect"),
        (PAIRS, {"label_threshold": 4}, "`data.label_threshold` has no effect"),
        (PAIRS, {"label_threshold": 4, "kind": PREFERENCES}, "no effect, because only `task: kto`"),
        (
            rows_with([1, 0], "thumbs_up"),
            {"kind": PREFERENCES},
            "a label in `thumbs_up`, so they suit `task: kto`",
        ),
        (rows_with([1, 5], "rating"), {"kind": RANKINGS}, "a label in `rating`, so they suit `task: kto`"),
        (rows_with(["a", "b"]), {"kind": PREFERENCES}, "so they suit `task: sft`"),
    ],
)
def test_labels_that_cannot_be_read_stop_the_run_before_a_tokenizer_is_needed(rows, data, message):
    write_jsonl(Path("rows.jsonl"), rows)
    config = DataConfig.model_validate({"train": "rows.jsonl"} | {k: v for k, v in data.items() if k != "kind"})
    with pytest.raises(InputError, match=message):
        open_sources(config, data.get("kind", LABELLED))


@pytest.mark.parametrize(
    ("rows", "data", "message"),
    [
        (rows_with([1, 1]), {}, "all 2 training answers are labelled good by `label`.* or use `task: sft`"),
        (rows_with([2, 3]), {"label_threshold": 4}, "labelled bad .* lower `data.label_threshold`"),
        (rows_with([1, 1, 0]), {"limit": 2}, "raise `data.limit`"),
        (rows_with([1, 0]), {"eval_fraction": 0.5}, r"answers \(1\) are all held out"),
        ([*rows_with([1] * 4), {"prompt": "a", "completion": "", "label": 0}], {}, "line 5: an answer is empty"),
    ],
)
def test_training_rows_of_one_class_stop_the_run_with_the_cause(rows, data, message):
    with pytest.raises(InputError, match=message):
        splits(rows, **data)


def test_a_mixture_that_samples_one_class_stops_the_run():
    files = [write_jsonl(Path(f"{label}.jsonl").resolve(), rows_with([label] * 2)) for label in (0, 1)]
    with pytest.raises(InputError, match="samples none of its bad answers"):
        splits(train=[{"dataset": str(file), "weight": weight} for weight, file in enumerate(files)])


def test_a_changed_label_is_changed_data_and_a_changed_spelling_is_not():
    def stored(values, **data):
        found = splits(rows_with(values), **data)
        assert found.sources["train"].fingerprint == fingerprint(found.train)
        return fingerprint(found.train)

    first = stored([True, False, False])
    assert first == stored(["up", "down", "down"]) == stored([5, 3, 1], label_threshold=4)
    assert first != stored([True, True, False]) == stored([5, 3, 1], label_threshold=3)
    assert first != stored([False, False, True])


def test_sft_still_leaves_out_bad_answers_and_its_fingerprint_has_no_labels():
    good = report(rows_with([True, False]), kind=COMPLETIONS).rows
    assert fingerprint(good) == fingerprint(report(rows_with([None]), kind=COMPLETIONS).rows)


def test_statistics_count_each_label_and_tell_a_duplicate_from_a_contradiction():
    said = [("rain", True), ("cats maps", False), ("rain", True), ("cats maps", True)]
    rows = report([{"prompt": "tea", "completion": text, "label": label} for text, label in said]).rows
    found = statistics_of(map(summarize, rows), None, "tokens")
    assert found["labels"] == {"good": 3, "bad": 1}
    assert found["duplicates"] == [{"line": 3, "of": {"line": 1}}]
    assert found["contradictions"] == [{"line": 4, "of": {"line": 2}}]
    assert found["lengths"]["bad answer"]["p0"] == len(TOKENIZER.tokenize("cats maps")) + 1

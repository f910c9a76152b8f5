"""Files that are read for their prompts."""

import pytest

from lmbase.data import stats
from lmbase.data.config import DataConfig, PromptTemplating
from lmbase.data.messages import UNANSWERED, turn
from lmbase.data.records import Record
from lmbase.data.rendering import Renderer
from lmbase.data.rows import PROMPTS
from lmbase.data.splits import open_sources, render_splits
from lmbase.data.tables import Table
from lmbase.data.templates import Template
from lmbase.errors import InputError, RowError
from tests import tiny

ASKED, SAID, SYSTEM = turn("user", "Tea?"), turn("assistant", "Yes."), turn("system", "Be brief.")
HISTORY = [turn("user", "Hi"), turn("assistant", "Hello"), ASKED]


class PromptData(DataConfig, PromptTemplating):
    pass


def table_of(rows, template=None, columns=None):
    records = [Record(line, row) for line, row in enumerate(rows, 1)]
    return Table("rows", records, columns or {}, (PROMPTS,), None, False, None, template)


@pytest.mark.parametrize(
    ("row", "prompt", "expected"),
    [
        ({"prompt": "Tea?"}, [ASKED], None),
        ({"prompt": [SYSTEM, ASKED], "answer": 3.5}, [SYSTEM, ASKED], "3.5"),
        ({"prompt": "Tea?", "completion": " Yes.", "thumbs_up": "maybe"}, [ASKED], "Yes."),
        ({"prompt": "Tea?", "completion": "No.", "label": False}, [ASKED], None),
        ({"prompt": [ASKED], "completion": [SAID]}, [ASKED], "Yes."),
        ({"prompt": "Tea?", "chosen": [SYSTEM, ASKED, SAID], "rejected": [ASKED, SAID]}, [SYSTEM, ASKED], "Yes."),
        ({"prompt": "Tea?", "candidates": ["a", "b"], "scores": [1, 1]}, [ASKED], None),
        ({"chosen": [ASKED, SAID], "rejected": [ASKED, turn("assistant", "No.")]}, [ASKED], "Yes."),
        ({"messages": HISTORY}, HISTORY, None),
        ({"messages": [*HISTORY, SAID | {"weight": 0}], "system": "Be brief."}, [SYSTEM, *HISTORY], "Yes."),
        ({"messages": [ASKED], "target": 4}, [ASKED], "4"),
        ({"Question": "Tea?", "Answer": "Yes."}, [ASKED], "Yes."),
        ({"instruction": "Tea?", "history": [["Hi", "Hello"]], "output": "Yes."}, HISTORY, "Yes."),
        ({"input": "Tea?", "target": "Yes."}, [ASKED], "Yes."),
    ],
)
def test_every_layout_gives_its_prompt_and_sets_its_answer_aside(row, prompt, expected):
    table = table_of([row])
    chat = table.example(table.records[0]).as_chat()
    assert (chat.prompt, chat.answers, chat.learn_history) == (prompt, ([turn("assistant", UNANSWERED)],), False)
    assert (table.expected(table.records[0]), table.unread, table.doubts) == (expected, [], [])


def test_a_template_fills_in_fields_once_and_leaves_other_braces_alone():
    rows = [{"Text": "a {n}", "n": 2, "gold": "x"}, {"Text": "b"}, {"Text": " ", "n": None}]
    table = table_of(rows, '{text} times {n}, as {"answer": 1}', {"completion": "gold"})
    assert table.example(table.records[0]).prompt == 'a {n} times 2, as {"answer": 1}'
    assert table.expected(table.records[0]) == "x"
    for record, reason in zip(table.records[1:], ("`n` is missing", "`text` is empty"), strict=True):
        with pytest.raises(RowError, match=reason):
            table.example(record)


@pytest.mark.parametrize(
    ("template", "columns", "message"),
    [
        ("Review: {txt}", {}, r"has \{txt\}.*Did you mean `text`"),
        ("Review", {}, "names no field"),
        ("{text}", {"prompt": "text"}, "`data.columns.prompt` has no effect"),
        (None, {}, r"has no prompts.*\{prompt: text\}"),
    ],
)
def test_a_mistake_in_the_template_or_columns_is_named(template, columns, message):
    with pytest.raises(InputError, match=message):
        table_of([{"text": "Good."}], template, columns)


@pytest.mark.parametrize(
    ("chat_template", "text"),
    [(tiny.CHATML, "<s><|start|>user\nOn tea.<|end|>\n<|start|>assistant\n"), (None, "<s>On tea.")],
)
def test_rendered_rows_hold_the_generation_prompt_and_their_fingerprint_covers_all_fields(
    tmp_path, chat_template, text
):
    template = Template(tiny.make_tokenizer(chat_template))

    def splits_of(target):
        file = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"input": "tea", "target": target}] * 2)
        config = PromptData(train=str(file), prompt_template="On {input}.", eval_fraction=0.0)
        return render_splits(open_sources(config, PROMPTS), config, template, 0)

    splits = splits_of("yes")
    rows, schema = splits.train, splits.sources["train"].report.schema
    ids = Renderer(template, 1024).prompt(schema.example(rows.records()[0]))
    assert template.tokenizer.decode(ids) == text
    assert list(rows[0].prompt) == list(ids)
    assert stats.masks(rows[:1], template.tokenizer, PROMPTS)[0]["text"] == [{"text": text, "loss": False}]
    found = stats.statistics_of(rows.summaries(), None, "tokens", PROMPTS)
    assert list(found["lengths"]) == ["prompt"]
    assert len(found["duplicates"]) == 1
    assert splits.sources["train"].fingerprint != splits_of("no").sources["train"].fingerprint

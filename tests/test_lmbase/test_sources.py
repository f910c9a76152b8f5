import datetime
import gzip
import json
import textwrap
import tracemalloc
import zipfile
from collections import Counter
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import Dataset, DatasetDict

from lmbase.data.config import DataConfig
from lmbase.data.formats import readers, sheets
from lmbase.data.formats.writers import copy_rows
from lmbase.data.messages import turn
from lmbase.data.records import MAX_ROW_CHARACTERS
from lmbase.data.rows import COMPLETIONS, fingerprint
from lmbase.data.sources import read
from lmbase.data.splits import open_sources, render_splits
from lmbase.data.templates import Template
from lmbase.errors import InputError
from lmbase.models.hub import locate_model
from lmbase.models.loading import load_renderer
from lmbase.pinning import pinned_data
from tests.tiny import LESSONS, write_jsonl
from trimtab.recipe.loading import load_recipe

TEXTS = ["007", "1.10", "NA", "true", "=1+1", "_x000D_ \x1b[31m"]
ROWS = [{"prompt": f"p{index}", "completion": text} for index, text in enumerate(TEXTS)]
TSV = "prompt\tcompletion\n" + "".join(f"{row['prompt']}\t{row['completion']}\n" for row in ROWS)


def fields(source, limit=None):
    return [record.fields for record in read(str(source), limit)]


def workbook(path, *rows, formats=None):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for cell, form in (formats or {}).items():
        book.active[cell].number_format = form
    book.save(path)
    return path


@pytest.mark.parametrize("title", ["", "My rows, all of them\n\n", "Exported\t2026\n"])
@pytest.mark.parametrize("name", ["a.tsv", "a.TSV.GZ", "a.csv.gz"])
def test_separated_text_stays_text_under_any_title_and_in_gzip(name, title):
    data = ("\ufeff" + title + TSV).replace("\n", "\r\n").encode()
    Path(name).write_bytes(gzip.compress(data) if name.lower().endswith("gz") else data)
    assert fields(name) == ROWS


def test_a_workbook_gives_what_its_cells_show():
    day = datetime.datetime(2026, 1, 2)
    cells = ["007", 7, 1.1, 1.1, 0.1 + 0.2, True, None, day, 0.5]
    rows = [["Title"], [], ["Prompt", "Completion"], *(["p", cell] for cell in cells), [None, " "]]
    path = workbook("a.xlsx", *rows, formats={"B5": "000", "B6": "0.00", "B12": "0%"})
    records = read(path)
    assert [r.fields["Completion"] for r in records] == ["007", "007", "1.10", "1.1", "0.3", "TRUE", "", day, 0.5]
    assert records[0].line == 4


def test_a_second_sheet_is_not_passed_over_in_silence(caplog):
    book = openpyxl.Workbook()
    book.active.append(["Read me", "first"])
    for name in ("Rows", "More"):
        sheet = book.create_sheet(name)
        sheet.append(["prompt", "completion"])
        sheet.append([name, "x"])
    book.save("a.xlsx")
    assert fields("a.xlsx") == [{"prompt": "Rows", "completion": "x"}]
    assert "3 sheets, and only Rows" in caplog.text


def test_text_is_a_row_a_line_and_markdown_a_row_a_file():
    for name in ("a.txt", "a.md"):
        Path(name).write_bytes(b"\xef\xbb\xbfOne\r\n\r\n  two\r\n")
    assert fields("a.txt") == [{"text": "One"}, {"text": "  two"}]
    assert fields("a.md") == [{"text": "One\n\n  two"}]


def test_folders_and_patterns_give_their_files_in_order_with_each_rows_file(tmp_path, caplog):
    folder = tmp_path / "rows [new]"
    (folder / "deep").mkdir(parents=True)
    write_jsonl(folder / "b.jsonl", ROWS[:2])
    (folder / "deep" / "a.tsv").write_text(TSV)
    for name in ("README.md", ".hidden.jsonl", "photo.png"):
        (folder / name).write_text("not rows")
    assert [(r.file, r.line) for r in read(str(folder), 3)] == [("b.jsonl", 1), ("b.jsonl", 2), ("deep/a.tsv", 2)]
    assert "such as photo.png" in caplog.text
    assert fields(tmp_path / "rows*" / "**" / "*.tsv") == ROWS
    with pytest.raises(InputError, match="no data file in"):
        read(str(tmp_path / "*.csv"))


def test_a_folder_of_training_and_test_rows_is_refused(tmp_path):
    folder = tmp_path / "test-data"
    folder.mkdir()
    for name in ("train-1", "latest"):
        write_jsonl(folder / f"{name}.jsonl", ROWS)
    assert len(read(str(folder))) == 2 * len(ROWS)
    for odd in ("my_test.jsonl", "NOTES.md"):
        write_jsonl(folder / odd, ROWS)
        with pytest.raises(InputError, match=f"both latest.jsonl and {odd}"):
            read(str(folder))
        (folder / odd).unlink()


def test_quotes_in_tab_separated_text_that_no_spreadsheet_wrote_are_text():
    said = ['"open', '"hi"', '"Hello," he said', 'ends"']
    Path("a.tsv").write_text("prompt\tcompletion\n" + "".join(f"q\t{text}\n" for text in said))
    assert [row["completion"] for row in fields("a.tsv")] == said


def test_the_quotes_that_excel_puts_around_commas_between_tabs_are_not_text():
    Path("a.tsv").write_text(text := 'prompt\tcompletion\nq\t"Yes, please"\nq\tNo\n')
    Path("b.tsv").write_text(text + "q\tNo, thanks\n")
    assert [fields(name)[0]["completion"] for name in ("a.tsv", "b.tsv")] == ["Yes, please", '"Yes, please"']


def test_a_title_with_a_comma_is_no_header_for_columns_of_any_name():
    Path("a.csv").write_text("Support answers, March\nFrage,Antwort\nWas?,Das\n")
    assert fields("a.csv") == [{"Frage": "Was?", "Antwort": "Das"}]


def test_input_past_a_limit_is_refused_however_it_is_packed(monkeypatch):
    long = "x" * (MAX_ROW_CHARACTERS + 1)
    Path("a.txt.gz").write_bytes(gzip.compress(long.encode() * 10))
    Path("a.md").write_text(long)
    Path("a.csv").write_text('prompt,completion\n"' + (long[:9999] + "\n") * 401 + '",b\n')
    pq.write_table(pa.Table.from_pylist([{"text": long}]), "a.parquet")
    for name in ("a.txt.gz", "a.md", "a.csv", "a.parquet"):
        with pytest.raises(InputError, match=r"4,?000,?000"):
            read(name)
    monkeypatch.setattr(readers, "MAX_ARRAY_CHARACTERS", 100)
    monkeypatch.setattr(sheets, "MAX_WORKBOOK_BYTES", 100)
    Path("a.json").write_text(json.dumps(ROWS))
    for name in ("a.json", workbook("a.xlsx", ["prompt", "completion"])):
        with pytest.raises(InputError, match="over 100"):
            read(name)


def test_a_damaged_archive_is_refused_with_the_cause():
    Path("a.tsv.gz").write_bytes(gzip.compress(TSV.encode())[:-12])
    Path("b.tsv.gz").write_text(TSV)
    with zipfile.ZipFile("a.xlsx", "w") as archive:
        archive.writestr("a", "b")
    for name in ("a.tsv.gz", "b.tsv.gz", "a.xlsx"):
        with pytest.raises(InputError, match="is not a valid"):
            read(name)


def test_no_spreadsheet_that_is_written_holds_a_formula(tmp_path):
    Path("a.tsv").write_text(TSV)
    with pytest.raises(InputError, match="line 6 as a formula"):
        copy_rows("a.tsv", {0}, Path("b.tsv"), drop=True)
    assert not Path("b.tsv").exists()
    copy_rows("a.tsv", {0}, Path("b.xlsx"), drop=True)
    assert {cell.data_type for row in openpyxl.load_workbook("b.xlsx").active for cell in row} == {"s"}
    assert fields("b.xlsx") == ROWS[1:]
    copy_rows("b.xlsx", {3}, Path("c.jsonl.gz"), drop=False)
    assert fields("c.jsonl.gz") == [ROWS[4]]


def test_a_folder_is_copied_file_by_file(tmp_path):
    Path("rows").mkdir()
    write_jsonl(Path("rows/a.jsonl"), ROWS[:2])
    Path("rows/b.csv").write_text("text\nOne\nTwo\n")
    assert copy_rows("rows", {1, 2}, Path("less"), drop=True) == (2, 4)
    assert fields("less") == [ROWS[0], {"text": "Two"}]


def splits_of(tokenizer, train, **data):
    recipe = load_recipe({"task": "sft", "model": "m", "output": "o", "data": {"train": train, **data}})
    return render_splits(open_sources(recipe.data, COMPLETIONS), recipe.data, Template(tokenizer), 0)


@pytest.fixture
def two_files():
    write_jsonl(Path("a.jsonl"), LESSONS[:30])
    Path("b.csv").write_text("q,a\n" + "".join(f"Why {n}?,So\n" for n in range(10)))
    return {"dataset": "a.jsonl"}, {"dataset": "b.csv", "columns": {"prompt": "q", "completion": "a"}}


def test_a_mixture_samples_each_sources_share_evenly_and_never_a_held_out_row(tokenizer, two_files):
    a, b = two_files
    splits = splits_of(tokenizer, [a | {"weight": 1}, b | {"weight": 3}])
    assert (len(splits.eval), Counter(row.file for row in splits.train)) == (4, {"a.jsonl": 9, "b.csv": 27})
    times = Counter(row.line for row in splits.train if row.file == "b.csv").values()
    assert max(times) - min(times) <= 1
    assert not {row.prompt_key for row in splits.train} & {row.prompt_key for row in splits.eval}


def test_a_list_without_weights_takes_each_row_once_and_limits_each_source(tokenizer, two_files):
    splits = splits_of(tokenizer, ["a.jsonl", two_files[1]], limit=4, eval_fraction=0)
    assert Counter(row.file for row in splits.train) == {"a.jsonl": 4, "b.csv": 4}


@pytest.mark.parametrize(
    ("train", "message"),
    [
        ([{"dataset": "a.jsonl", "weight": 1}, "b.csv"], "to only some sources"),
        ([{"dataset": "a.jsonl", "wieght": 1}], "Did you mean `weight`"),
        ([{"dataset": "a.jsonl", "split": "test"}], "`dataset` is a local path"),
        ({"dataset": "a.jsonl"}, "Give the path alone"),
        (["a.jsonl", "*.jsonl"], "names a file twice"),
        (["a.jsonl", "b.csv"], "b.csv is in no layout"),
    ],
)
def test_a_wrong_source_says_why(tokenizer, two_files, train, message):
    with pytest.raises(InputError, match=message):
        splits_of(tokenizer, train)


def test_every_key_of_the_data_section_changes_the_rows(tokenizer):
    def outcome(train="a.jsonl", **data):
        try:
            splits = splits_of(tokenizer, train, **data)
        except InputError as error:
            return "refused" if "raise `max_dropped`" in str(error) else pytest.fail(str(error))
        return fingerprint(splits.train), fingerprint(splits.eval)

    rows = [{"prompt": f"Tell me {n}", "completion": "about tea", "other": "rain"} for n in range(20)]
    write_jsonl(Path("a.jsonl"), [*rows, {"prompt": "Tell me"}])
    write_jsonl(Path("b.jsonl"), rows[:5])
    changes = {
        "train": "b.jsonl",
        "limit": 10,
        "eval": "b.jsonl",
        "eval_limit": 1,
        "eval_fraction": 0.5,
        "columns": {"completion": "other"},
        "max_length": 8,
        "max_dropped": 0,
        "verbatim": True,
    }
    tested_elsewhere = {"chat_template", "text_tokens", "template_date", "label_threshold"}
    assert {*changes, *tested_elsewhere} == set(DataConfig.model_fields)
    assert len({outcome(), *(outcome(**{key: value}) for key, value in changes.items())}) == 1 + len(changes)


@pytest.mark.parametrize(
    ("data", "counts"),
    [
        ({}, (18, 2)),
        ({"limit": 10}, (9, 1)),
        ({"eval_limit": 1}, (19, 1)),
        ({"eval_fraction": 0.5}, (10, 10)),
        ({"eval": "a.jsonl", "eval_limit": 3}, (20, 3)),
    ],
)
def test_the_limits_and_the_fraction_give_the_stated_numbers_of_rows(tokenizer, data, counts):
    write_jsonl(Path("a.jsonl"), [{"prompt": f"Tell me {n}", "completion": "about tea"} for n in range(20)])
    splits = splits_of(tokenizer, "a.jsonl", **data)
    assert (len(splits.train), len(splits.eval)) == counts


def test_a_chat_template_comes_from_a_file(model_folder):
    Path("a.jinja").write_text("{% for m in messages %}{{ m.content }}!{% endfor %}")
    data = {"train": "a.jsonl", "chat_template": "a.jinja"}
    recipe = load_recipe({"task": "sft", "model": str(model_folder), "output": "o", "data": data})
    assert load_renderer(locate_model(recipe.model), recipe.data).template.apply([turn("user", "Tea")]) == "Tea!"


def test_the_keys_of_a_hub_source_reach_the_hub(monkeypatch, tokenizer):
    asked, dataset = [], Dataset.from_list(LESSONS)
    monkeypatch.setattr("datasets.load_dataset", lambda *names, **more: asked.append((*names, more)) or dataset)
    source = {"dataset": "org/rows", "config": "en", "split": "dev", "revision": "v2"}
    splits_of(tokenizer, source, eval=[source])
    assert asked == [("org/rows", "en", {"split": "dev", "revision": "v2"})] * max(len(asked), 2)


def test_a_long_document_is_learned_whole_in_pieces(tokenizer):
    Path("a.md").write_text(text := "Tell me about tea and rain. " * 9 + "End")
    splits = splits_of(tokenizer, "a.md", max_length=8)
    pieces = [row.sequences[0] for row in splits.train]
    assert max(len(piece.ids) for piece in pieces) == 8
    assert tokenizer.decode([token for piece in pieces for token in piece.ids[piece.loss_mask]]) == text + "</s>"


def test_a_saved_data_set_is_read_without_the_files_that_map_left_beside_it():
    Dataset.from_list(ROWS).save_to_disk("saved", num_shards=2)
    Dataset.load_from_disk("saved").map(lambda row: {"completion": "other"})
    assert list(Path("saved").glob("cache-*.arrow"))
    assert fields("saved") == ROWS
    copy_rows("saved", {0}, Path("less"), drop=True)
    assert fields("less") == ROWS[1:]


def test_saved_splits_are_read_as_those_of_a_hub_data_set_are():
    DatasetDict(train=Dataset.from_list(ROWS[:4]), test=Dataset.from_list(ROWS[4:])).save_to_disk("saved")
    data = pinned_data(DataConfig(train="saved", eval="saved"), {})
    assert (fields(data.train), fields(data.eval)) == (ROWS[:4], ROWS[4:])
    listed = [{"dataset": str(Path("saved").resolve())}]
    data = pinned_data(DataConfig(train=listed, eval=listed), {})
    assert [fields(part.source) for [part] in (data.train, data.eval)] == [ROWS[:4], ROWS[4:]]
    with pytest.raises(InputError, match="has the splits test, train"):
        fields("saved")


def test_a_folder_of_zstandard_files_is_read_and_copied():
    Path("rows").mkdir()
    for name, rows in (("a", ROWS[:2]), ("b", ROWS[2:])):
        lines = (pa.compress(json.dumps(row).encode() + b"\n", "zstd", asbytes=True) for row in rows)
        Path(f"rows/{name}.jsonl.zst").write_bytes(b"".join(lines))  # a frame for each row
    assert fields("rows") == ROWS
    copy_rows("rows", {0}, Path("less"), drop=True)
    assert fields("less") == ROWS[1:]
    Path("rows/a.jsonl.zst").write_bytes(Path("rows/a.jsonl.zst").read_bytes()[:-4])
    with pytest.raises(InputError, match=r"a\.jsonl\.zst cannot be read"):
        fields("rows")


def test_wrapped_text_is_warned_of_and_can_be_read_by_paragraph_or_whole(tokenizer):
    paragraph = textwrap.fill("Tell me about tea, and rain and boats and maps. " * 6, 60)
    Path("a.txt").write_text(f"{paragraph}\n \n\n{paragraph}\n", newline="\r\n")
    [doubt] = splits_of(tokenizer, "a.txt").as_json()["train"]["doubts"]
    assert "sample_by: paragraph" in doubt
    for unit, texts in (("paragraph", [paragraph] * 2), ("document", [f"{paragraph}\n \n\n{paragraph}"])):
        splits = splits_of(tokenizer, [{"dataset": "a.txt", "sample_by": unit}], eval_fraction=0)
        assert [tokenizer.decode(row.sequences[0].ids) for row in splits.train] == [f"<s>{t}</s>" for t in texts]
        assert not splits.as_json()["train"]["doubts"]
    Path("a.txt").write_text("Tell me about tea, and rain.\n" * 9)
    assert not splits_of(tokenizer, "a.txt").as_json()["train"]["doubts"]


@pytest.mark.parametrize(("name", "text"), [("a.json", json.dumps(ROWS)), ("a.md", "Tea")])
def test_a_small_file_reserves_little_memory(name, text):
    Path(name).write_text(text)
    tracemalloc.start()
    fields(name)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3 * 2**20

"""Rows come back as they were written. Other bytes give rows or an `InputError`, and other fields a `RowError`."""

import csv
import gzip
import io
import json
import zipfile
from functools import cache
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from lmbase.data.formats.readers import READERS
from lmbase.data.layouts import ALIASES, CONTEXT, LAYOUTS
from lmbase.data.messages import turn
from lmbase.data.records import Record
from lmbase.data.rendering import Renderer
from lmbase.data.report import render_table
from lmbase.data.rows import COMPLETIONS, LABELLED, PREFERENCES, PROMPTS, RANKINGS
from lmbase.data.sources import read
from lmbase.data.tables import Table
from lmbase.data.templates import Template
from lmbase.errors import InputError
from tests.tiny import make_tokenizer

PIECES = [*"a ,;|\t\n\"'\\[]{}#é😀\x85\u2028\ufeff", '""', ", ", "007", "1.10", "NA", "true", "text", "prompt"]
cells = st.lists(st.sampled_from(PIECES), min_size=1, max_size=4).map("".join).filter(str.strip)
headers = st.sampled_from([("prompt", "completion"), ("Question", "Chosen", "Rejected"), ("text",), ("messages",)])
tables = headers.flatmap(
    lambda names: st.lists(
        st.tuples(*[cells] * len(names)).map(lambda row: dict(zip(names, row, strict=True))),
        min_size=1,
        max_size=3,
    )
)
SAMPLE = [{"prompt": 'Say "007",\nplease', "completion": "007"}, {"prompt": "Ünï", "completion": "NA"}]


def separated(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **dialect).writerows([rows[0], *(row.values() for row in rows)])
    return text.getvalue()


def as_texts(rows):
    lines = [json.dumps(row, ensure_ascii=False) for row in rows]
    yield "a.jsonl", "\n".join(lines)
    yield "a.ndjson", "\n\n".join(map(json.dumps, rows)) + "\n"
    yield "a.json", "\n".join(lines)
    yield "a.json", json.dumps(rows, ensure_ascii=False, indent=1)
    yield "a.tsv", separated(rows, delimiter="\t", quoting=csv.QUOTE_ALL)
    # One column does not show its delimiter.
    delimiters = ",;|\t" if len(rows[0]) > 1 else ","
    # A cell with a tab and a line break can pass for two rows that nobody quoted.
    is_ambiguous = any("\t" in cell and "\n" in cell for row in rows for cell in row.values())
    for delimiter in delimiters.rstrip("\t") if is_ambiguous else delimiters:
        yield "a.csv", separated(rows, delimiter=delimiter)
        yield "a.csv", "My rows\n\n" + separated(rows, delimiter=delimiter, quoting=csv.QUOTE_ALL) + "\n"


def as_binaries(rows):
    book, xlsx, parquet = openpyxl.Workbook(), io.BytesIO(), io.BytesIO()
    for row in [list(rows[0]), *(list(row.values()) for row in rows)]:
        book.active.append(row)
    book.save(xlsx)
    pq.write_table(pa.Table.from_pylist(rows), parquet)
    with pa.ipc.new_stream(arrow := io.BytesIO(), (table := pa.Table.from_pylist(rows)).schema) as writer:
        writer.write_table(table)
    return {"a.xlsx": xlsx.getvalue(), "a.parquet": parquet.getvalue(), "a.arrow": arrow.getvalue()}


def fields(name, content):
    Path(name).write_bytes(content)
    return [record.fields for record in read(name)]


@settings(max_examples=settings().max_examples // 2)
@given(tables, st.sampled_from(["utf-8", "utf-8-sig"]), st.sampled_from(["\n", "\r\n"]), st.booleans())
def test_rows_come_back_from_each_text_format_however_it_was_saved(rows, encoding, line_end, is_zipped):
    for name, text in as_texts(rows):
        content = text.replace("\n", line_end).encode(encoding)
        assert fields(name + ".gz" * is_zipped, gzip.compress(content) if is_zipped else content) == rows, text


@settings(max_examples=settings().max_examples // 6)  # A workbook takes long to write.
@given(tables)
def test_rows_come_back_from_each_binary_format(rows):
    for name, content in as_binaries(rows).items():
        assert fields(name, content) == rows


@cache
def whole_files():
    files = {name: text.encode() for name, text in as_texts(SAMPLE)} | as_binaries(SAMPLE)
    files["a.jsonl.zst"] = pa.compress(files["a.jsonl"], "zstd", asbytes=True)
    return files | {"a.txt": b"One\nTwo", "a.md": b"# One", "a.csv.gz": gzip.compress(files["a.csv"])}


def spliced(content, at, lost, put):
    at %= len(content)
    return content[:at] + put + content[at + (len(put) if lost is None else lost) :]


splices = st.tuples(st.integers(0, 9999), st.sampled_from([None, 0, 1, 9, 9999]), st.binary(max_size=4))


@settings(max_examples=settings().max_examples // 3)
@given(splices)
def test_a_damaged_file_of_any_type_gives_rows_or_is_refused_by_name(splice):
    assert set(READERS) <= {Path(name).suffix for name in whole_files()}
    for name, content in whole_files().items():
        for damaged in (spliced(content, *splice), splice[2]):
            gives_rows_or_is_named(name, damaged)


@given(st.integers(0, 99), st.integers(0, 9999), st.sampled_from([None, 0, 4]), st.sampled_from([b"", b"9", b"-"]))
def test_so_does_a_sound_archive_of_a_damaged_workbook(number, at, lost, put):
    packed = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(whole_files()["a.xlsx"])) as whole, zipfile.ZipFile(packed, "w") as damaged:
        names = whole.namelist()
        for name in names:
            is_hit = name == names[number % len(names)]
            damaged.writestr(name, spliced(whole.read(name), at, lost, put) if is_hit else whole.read(name))
    gives_rows_or_is_named("a.xlsx", packed.getvalue())


def gives_rows_or_is_named(name, content):
    try:
        said = fields(name, content) and name
    except InputError as error:
        said = str(error)
    assert said.startswith(name)
    assert "gzip" not in said or name.endswith(".gz")


ASKED, ANSWER = turn("user", "Tea?"), turn("assistant", "Rain")
CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "tea", "arguments": "{}"}}]}
USUAL = {
    "messages": [ASKED, ANSWER, ASKED],
    "candidates": ["tea", "rain"],
    "scores": [1, 2],
    "chosen": "Tell me about tea",
    "rejected": "Tell me about rain",
    "history": [["tea", "rain"]],
}
ODD = [
    *(None, True, 0, 2, 1.5, float("nan"), b"a", "", " ", "tea", "\ud800", "</s>", "[1, 2]", "{}", "null"),
    *("\n\nHuman: a\n\nAssistant:", "\n\nHuman: a\n\nAssistant: b", json.dumps([ASKED, ANSWER]), "user", "tool"),
    *([], {}, ASKED, ANSWER, CALL, [ASKED, ANSWER], [ASKED, CALL], ["tea", "rain"], [("a", 1)]),
]
KEYS = ["role", "content", "weight", "type", "text", "tool_calls", "name", "score", "thinking", "messages"]
KEYS += ["function", "tools", "to_answer", "turns", "tokenize"]
NAMES = sorted({*ALIASES, *CONTEXT, "kto_tag", *(name for it in LAYOUTS for name in it.needs + it.takes)})
odd = st.sampled_from(ODD)
objects = st.builds(
    dict.__or__, st.sampled_from([{}, ASKED, ANSWER]), st.dictionaries(st.sampled_from(KEYS), odd, max_size=2)
)
values = odd | objects | st.lists(odd | objects, max_size=3)


@cache
def renderer():
    return Renderer(Template(make_tokenizer()), 24)


def test_the_next_test_samples_from_every_layout_in_the_manual():
    completions = ["prompt completion", "messages completion", "messages", "instruction output", "text"]
    pairs = [f"{prompt} chosen rejected".strip() for prompt in ("prompt", "messages", "instruction", "")]
    pairs += ["instruction output", "prompt candidates", "instruction candidates", "messages rejected"]
    expected = {COMPLETIONS: completions, PREFERENCES: pairs, PROMPTS: ["prompt", "instruction", "messages"]}
    for kind, fields in expected.items():
        assert sorted(" ".join(layout.needs) for layout in LAYOUTS if layout.kind == kind) == sorted(fields)


@given(st.sampled_from(LAYOUTS), st.dictionaries(st.sampled_from(NAMES), values, max_size=2), st.data())
def test_a_row_of_any_fields_is_kept_or_dropped_and_leaves_its_neighbours_alone(layout, more, data):
    usual = {name: USUAL.get(name, name) for name in layout.needs + ("scores",) * ("candidates" in layout.needs)}
    strange = usual | {data.draw(st.sampled_from(layout.needs + layout.takes + CONTEXT)): data.draw(values)} | more
    assume(not strange.keys() & {"votes", "comparisons"})  # If they seem to count from 0, the file is refused.
    assume(not strange.keys() & {"label", "kto_tag"})  # So does a verdict that cannot be read.
    extra = (PROMPTS,) if layout.kind == PROMPTS else ()
    for kinds in ((PREFERENCES, COMPLETIONS, *extra), (COMPLETIONS, *extra)):
        table = Table("rows", [Record(1, usual), Record(2, usual), Record(3, strange)], {}, kinds)
        data_report = render_table(table, renderer(), max_dropped=1)
        assert [entry.line for entry in data_report.rows + data_report.dropped] == [1, 2, 3]


@given(st.sampled_from([it for it in LAYOUTS if it.kind != PROMPTS and it.needs != ("text",)]), st.data())
def test_so_is_a_labelled_or_ranked_row_unless_the_run_stops_and_names_it(layout, data):
    usual = {name: USUAL.get(name, name) for name in layout.needs + ("scores",) * ("candidates" in layout.needs)}
    usual |= {"label": False} if layout.kind == COMPLETIONS else {}
    usual |= {"output": ["tea", "rain"]} if layout.selected and "output" in usual else {}
    usual |= {"messages": [ASKED, ANSWER]} if layout.needs in (("messages",), ("messages", "rejected")) else {}
    names = st.sampled_from([*usual, *layout.takes])
    strange = usual | data.draw(st.dictionaries(names, values, min_size=1, max_size=2))
    records = [Record(1, usual), Record(2, usual), Record(3, strange)]
    for kind in (LABELLED, RANKINGS) if layout.kind == PREFERENCES else (LABELLED,):
        try:
            data_report = render_table(Table("rows", records, {}, (kind,)), renderer(), max_dropped=1)
            said = "line 3" if [row.line for row in data_report.rows + data_report.dropped] == [1, 2, 3] else ""
        except InputError as error:
            said = str(error)
        assert "line 3" in said or "count from 0" in said

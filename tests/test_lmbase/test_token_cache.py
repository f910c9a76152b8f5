"""The token cache gives the rows that rendering in memory gives, and never a stale or damaged one."""

import json
import os
import pickle
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lmbase.cache import cache_folder
from lmbase.data import splits
from lmbase.data.cache import storage, tokenizing
from lmbase.data.cache.rows import among_largest, used_among
from lmbase.data.cache.storage import SourceToTokenize, tokenized
from lmbase.data.config import DataConfig
from lmbase.data.messages import turn
from lmbase.data.rendering import Renderer
from lmbase.data.report import render_table
from lmbase.data.rows import COMPLETIONS, LABELLED, PREFERENCES, RANKINGS, fingerprint
from lmbase.data.stats import statistics_of, summarize
from lmbase.data.tables import Table, TableSchema
from lmbase.data.templates import Template
from lmbase.errors import InputError
from lmbase.progress import current_progress
from tests import tiny

TOKENIZER = tiny.make_tokenizer()


def words(rng, most):
    return " ".join(rng.choices(tiny.WORDS, k=rng.randint(1, most)))


def messy_rows(count, kind):
    rng, rows = random.Random(count), []
    for _ in range(count):
        answers = {"completion": words(rng, 4), "label": rng.random() < 0.9}
        if kind == PREFERENCES:
            answers = {"chosen": words(rng, 2), "rejected": words(rng, 2), "note": "\ud800"}
        if kind == RANKINGS:
            candidates = [rng.choice(["", words(rng, 1), words(rng, 2)]) for _ in range(rng.randint(2, 5))]
            answers = {"candidates": candidates, "scores": [rng.randint(1, 3) for _ in candidates]}
        rows.append(rng.choice([{"prompt": words(rng, rng.choice([1, 40]))} | answers] * 9 + [{"prompt": "a"}]))
    return rows


def cached(source="a.jsonl", kind=COMPLETIONS, template=None, limit=None, columns=None, max_length=32, **options):
    schema = TableSchema.read(source, limit, columns or {}, (kind,))
    renderer = Renderer(template or Template(TOKENIZER), max_length, **options)
    return tokenized(SourceToTokenize(source, limit, schema), renderer)


def plain(row):
    answers = [([s.digest for s in answer.sequences], *answer[1:]) for answer in row.answers]
    return row.line, row.file, row.prompt_key, row.is_document, answers


@pytest.fixture
def builds(monkeypatch):
    build, found = storage._build, []
    monkeypatch.setattr(storage, "_build", lambda folder, *args: found.append(folder) or build(folder, *args))
    tiny.write_jsonl(Path("a.jsonl"), tiny.LESSONS)
    return found


@pytest.fixture
def workers(monkeypatch):
    monkeypatch.setattr(tokenizing, "_MIN_PARALLEL_ROWS", 0)
    monkeypatch.setattr(tokenizing, "_BATCH_ROWS", 16)
    monkeypatch.setattr(tokenizing, "_worker_count", lambda: 2)


@pytest.mark.parametrize("kind", [COMPLETIONS, PREFERENCES, LABELLED, RANKINGS])
@pytest.mark.usefixtures("workers")
def test_rows_that_workers_cached_are_those_rendered_in_memory(kind):
    Path("rows").mkdir()
    tiny.write_jsonl(Path("rows/a.jsonl"), messy_rows(300, kind))
    second = [{"text": "tea " * count} for count in (3, 90)] if kind == COMPLETIONS else messy_rows(40, kind)
    tiny.write_jsonl(Path("rows/b.jsonl"), second)
    table = Table.read("rows", None, {}, (kind,))
    twin = render_table(table, Renderer(template := Template(TOKENIZER), 32), 1)
    assert twin.dropped
    assert twin.truncated
    for rows, report, digest in (cached("rows", kind), cached("rows", kind)):
        assert list(map(plain, rows)) == list(map(plain, twin.rows))
        assert list(map(plain, rows.in_pieces())) == list(map(plain, splits.in_pieces(twin.rows)))
        assert (report.as_json(), report.seen, digest) == (twin.as_json(), twin.seen, fingerprint(twin.rows))
        assert rows.records() == [table.records[number] for number in twin.numbers]
        assert statistics_of(rows.summaries(), None, "") == statistics_of(map(summarize, twin.rows), None, "")
        for part in (slice(0, 5), slice(-1, None)):
            assert used_among(template.added_ids, rows[part]) == used_among(template.added_ids, twin.rows[part])


def test_the_largest_rows_are_found_among_a_few(monkeypatch):
    monkeypatch.setattr("lmbase.data.cache.rows._CANDIDATES", 4)
    tiny.write_jsonl(Path("a.jsonl"), messy_rows(200, PREFERENCES))
    rows = cached(kind=PREFERENCES, max_length=999).rows
    sizes = [
        sorted(sum(len(s.ids) for s in row.sequences) for row in own) for own in (rows, among_largest(rows, 3))
    ]
    assert sizes[0][-3:] == sizes[1][-3:]
    assert len(sizes[1]) <= 12


def test_a_copy_of_the_file_and_of_the_tokenizer_is_not_tokenized_again(builds):
    cached()
    Path("elsewhere").mkdir()
    TOKENIZER.save_pretrained("elsewhere")
    cached(shutil.copy("a.jsonl", "elsewhere"), template=Template(type(TOKENIZER).from_pretrained("elsewhere")))
    assert len(builds) == 1


@pytest.mark.slow
def test_a_process_with_other_string_hashes_has_the_same_key(builds):
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": [f"<|{word[:3]}|>" for word in tiny.WORDS]})
    Path("tokenizer.pickle").write_bytes(pickle.dumps(tokenizer))
    cached(template=Template(tokenizer))
    code = "import pickle; from tests.test_lmbase.test_token_cache import *; "
    code += "cached(template=Template(pickle.loads(Path('tokenizer.pickle').read_bytes())))"
    environment = os.environ | {"PYTHONHASHSEED": "1", "PYTHONPATH": str(Path(__file__).parents[2])}
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)
    assert list(cache_folder().rglob("manifest.json")) == [builds[0] / "manifest.json"]


def test_whatever_can_change_a_token_has_a_cache_of_its_own(builds):
    dated, larger = "{{ strftime_now('%d') }}" + tiny.CHATML, tiny.make_tokenizer()
    larger.add_tokens(["about"])
    templates = [Template(tiny.make_tokenizer(dated), day=day) for day in ("2026-01-01", "2026-01-02")]
    changes = [{}, {"limit": 5}, {"columns": {"completion": "Kind"}}, {"max_length": 9}, {"verbatim": True}]
    changes += [{"template": template} for template in (*templates, Template(larger))]
    found = [cached(**change).fingerprint for change in changes]
    state = Path("a.jsonl").stat()
    Path("a.jsonl").write_text(Path("a.jsonl").read_text().replace("tea", "sea"))
    os.utime("a.jsonl", ns=(state.st_atime_ns, state.st_mtime_ns))
    assert len({*found, cached().fingerprint}) == len(builds) == len(changes) + 1


DAMAGES = {
    "a flipped bit": lambda content, at: content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :],
    "cut short": lambda content, at: content[:at],
    "empty": lambda content, at: b"",
    "missing": None,
}


@pytest.mark.parametrize("name", ["index.arrow", "tokens.arrow", "manifest.json"])
@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_or_half_written_cache_is_built_again(builds, caplog, name, damage):
    expected, rng = list(map(plain, cached().rows)), random.Random(name)
    for count in range(2, 6):
        content = (file := builds[0] / name).read_bytes()
        file.unlink()
        if DAMAGES[damage]:
            file.write_bytes(DAMAGES[damage](content, rng.randrange(len(content))))
        assert (list(map(plain, cached().rows)), len(builds)) == (expected, count)
    assert "incomplete or damaged" in caplog.text


def test_another_sources_cache_is_not_trusted_in_this_ones_folder(builds):
    expected = cached().fingerprint
    cached(limit=3)
    shutil.copytree(builds[1], builds[0], dirs_exist_ok=True)
    assert cached().fingerprint == expected


def test_a_file_that_changes_while_it_is_read_is_not_cached_under_its_old_content(builds, monkeypatch):
    original, stream = Path("a.jsonl").read_text(), storage.stream
    with monkeypatch.context() as patch:
        edited = original.replace("tea", "sea")
        patch.setattr(storage, "stream", lambda *args: Path("a.jsonl").write_text(edited) and stream(*args))
        changed = cached().fingerprint
    Path("a.jsonl").write_text(original)
    assert cached().fingerprint != changed


@pytest.mark.usefixtures("workers")
def test_an_error_in_a_worker_names_its_row_and_leaves_no_cache():
    rows = [row | {"thumbs": "up"} for row in tiny.LESSONS * 4]
    tiny.write_jsonl(Path("a.jsonl"), [*rows, rows[0] | {"thumbs": "?"}])
    with pytest.raises(InputError, match=r"a.jsonl, line 145: `thumbs` is '\?'"):
        cached()
    assert not list(cache_folder().rglob("*.arrow"))


@pytest.mark.usefixtures("workers", "builds")
def test_a_killed_worker_gives_a_message(monkeypatch):
    monkeypatch.setattr(tokenizing.BatchTokenizer, "__call__", lambda *args: os._exit(9))
    with pytest.raises(OSError, match=r"tokenizing a\.jsonl was killed"):
        cached()


@pytest.mark.usefixtures("workers", "builds")
def test_progress_counts_the_rows(monkeypatch):
    monkeypatch.setattr(storage, "_QUIET_ROWS", 0)
    calls = []
    token = current_progress.set(lambda *call: calls.append(call))
    cached()
    current_progress.reset(token)
    assert calls == [("Tokenizing", done, 36) for done in (16, 32, 36)]


def test_a_cache_that_has_not_been_used_for_a_month_is_removed(builds):
    for limit in (1, 2):
        cached(limit=limit)
    os.utime(builds[-1], (0, 0))
    cached()
    assert [folder.exists() for folder in builds] == [True, False, True]


@pytest.mark.usefixtures("builds")
def test_without_a_writable_cache_the_rows_are_still_tokenized(monkeypatch, caplog):
    expected = list(map(plain, cached().rows))
    monkeypatch.setenv("TRIMTAB_CACHE", str(Path("a.jsonl/cache").resolve()))
    assert list(map(plain, cached().rows)) == expected
    assert "Set TRIMTAB_CACHE" in caplog.text


def test_a_long_list_of_dropped_rows_is_counted_in_full_and_listed_in_part(monkeypatch):
    monkeypatch.setattr(splits, "MAX_LISTED", 2)
    monkeypatch.setattr("lmbase.data.report.MAX_LISTED", 2)
    rows = [
        {"messages": [turn("user", word), turn("assistant", "" if len(word) == 4 else "a")]} for word in tiny.WORDS
    ]
    config = DataConfig(train=str(tiny.write_jsonl(Path("a.jsonl"), rows)), max_dropped=1)
    found = splits.render_splits(splits.open_sources(config, COMPLETIONS), config, Template(TOKENIZER), 0)
    empty = [line for line, word in enumerate(tiny.WORDS, 1) if len(word) == 4]
    record = json.loads(json.dumps(found.as_json()))["train"]
    assert [entry["line"] for entry in record["dropped"]] == empty[:2]
    assert record["also_dropped"] == {"an answer is empty": len(empty) - 2}
    assert [note["line"] for note in found.all_notes()] == empty


def test_a_held_out_record_of_a_parquet_file_comes_back_without_arrows_padding():
    given = [{"ticket": 7}, {"city": "Oslo"}]
    answers = [turn("assistant", "a") | {"tool_calls": [{"name": "a", "arguments": own}]} for own in given]
    pq.write_table(
        pa.Table.from_pylist([{"messages": [turn("user", "tea"), own]} for own in answers]), "a.parquet"
    )
    rows, report, _ = cached("a.parquet")
    calls = [report.schema.example(record).answers[0][0]["tool_calls"] for record in rows.records()]
    assert [call["function"]["arguments"] for [call] in calls] == given

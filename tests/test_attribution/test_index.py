"""The index and what is asked of it, mostly with TF-IDF, whose scores scikit-learn gives too."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
from sklearn.feature_extraction.text import TfidfVectorizer

import trimtab
from attribution.airrep import AirRep
from attribution.attributor import Attributor
from attribution.embedder import Embedder
from attribution.methods.baselines import Tfidf
from lmbase.data.sources import read
from lmbase.errors import InputError
from tests import tiny

ROWS = tiny.LESSONS
QUERIES = [{"prompt": "Tell me about tea.", "completion": "No, never."}, {"prompt": "rope?", "completion": "fish"}]


@pytest.fixture(autouse=True)
def _several_segments(monkeypatch):
    monkeypatch.setattr(Embedder, "segment_rows", 7)


def indexed(rows=ROWS, file=None, **settings):
    data = {"train": file or tiny.write_jsonl(Path("corpus.jsonl"), rows)}
    return Attributor.load(
        trimtab.run({"task": "attribution", "method": "tfidf", "data": data, "output": "why"} | settings)
    )


def cosines(fitted, rows, answer="completion"):
    vectorizer = TfidfVectorizer(sublinear_tf=True).fit([" ".join(texts) for texts in fitted])
    asked = vectorizer.transform([f"{query['prompt']} {query['completion']}" for query in QUERIES])
    return (asked @ vectorizer.transform([f"{row['prompt']} {row[answer]}" for row in rows]).T).toarray()


EXPECTED = cosines([(row["prompt"], row["completion"]) for row in ROWS], ROWS)


def test_scores_and_group_sums_are_scikit_learns(monkeypatch):
    monkeypatch.setattr("attribution.attributor._BLOCK", 1)
    attributor = indexed()
    assert attributor.scores(QUERIES) == pytest.approx(EXPECTED, abs=1e-6)
    sums = np.stack([EXPECTED[:, [0, 9]].sum(1), EXPECTED[:, [35, 1]].sum(1)], 1)
    assert attributor.group_scores(QUERIES, [[0, 9], [35, 1]]) == pytest.approx(sums, abs=1e-6)
    assert "not measured" in attributor.trust


def test_dense_scores_are_the_encoders_dot_products(encoder_folder):
    encoder = AirRep.from_pretrained(encoder_folder)
    ours = indexed(method="untrained", encoder=encoder_folder).scores(QUERIES)
    assert ours == pytest.approx(encoder.encode(QUERIES) @ encoder.encode(ROWS).T, abs=1e-3)


def test_an_explanation_gives_file_line_text_percentile_and_influence():
    file = tiny.write_jsonl(Path("corpus.jsonl"), [*ROWS[:4], ROWS[4] | {"Kind": " CURT"}, *ROWS[5:]])
    file.write_text("\n\n" + file.read_text())
    [explanation] = indexed(file=file).explain(QUERIES[:1], top=3, by=" KIND")
    scores = EXPECTED[0]
    assert list(explanation) == ["prompt", "completion", "generated", "stands_out", "most", "least", "influence"]
    assert explanation["most"][0] == {
        "row": 1,
        "file": str(file.resolve()),
        "line": 4,
        "item": 2,
        "score": pytest.approx(scores.max()),
        "percentile": 100,
        "prompt": ROWS[1]["prompt"],
        "completion": "No, never.",
    }
    assert [row["score"] for row in explanation["least"]] == pytest.approx(np.sort(scores)[:3])
    centred = scores[1::3] - scores.mean()
    assert explanation["influence"][0] == pytest.approx(
        {"value": "curt", "rows": 12, "sum": centred.sum(), "mean": centred.mean()}, abs=1e-5
    )


def test_a_dropped_row_keeps_its_number_scores_zero_and_is_never_named():
    bad = [{"prompt": "tea", "completion": ""}] * 7 + [{"prompt": "tea \ud83d", "completion": "No"}]
    attributor = indexed(bad + ROWS)
    assert attributor.scores(QUERIES) == pytest.approx(np.hstack([np.zeros((2, 8)), EXPECTED]), abs=1e-6)
    assert {row["row"] for row in attributor.explain(QUERIES, top=99)[1]["least"]} == set(range(8, 44))


def test_a_pair_is_found_through_either_answer():
    attributor = indexed([pair | {"completion": "unused"} for pair in tiny.PAIRS])
    fitted = [(pair["prompt"], pair[side]) for pair in tiny.PAIRS for side in ("chosen", "rejected")]
    expected = cosines(fitted, tiny.PAIRS, "chosen") - cosines(fitted, tiny.PAIRS, "rejected")
    assert attributor.scores(QUERIES) == pytest.approx(expected, abs=1e-6)
    pair = tiny.PAIRS[3]
    taught, refused = attributor.explain(
        [{"prompt": pair["prompt"], "completion": pair[s]} for s in ("chosen", "rejected")]
    )
    assert (taught["most"][0]["row"], taught["most"][0]["side"]) == (3, "chosen")
    assert {(row["side"], row["completion"]) for row in refused["least"]} == {("rejected", pair["rejected"])}


def test_selection_keeps_the_best_rank_over_the_queries():
    attributor = indexed()
    assert set(attributor.select(QUERIES, 2)) == set(EXPECTED.argmax(1))
    better = (EXPECTED[:, None, :] > EXPECTED[:, :, None] + 1e-6).sum(-1).min(0)
    assert (better[attributor.select(QUERIES, 9)] <= 4).all()
    assert sorted(attributor.select(QUERIES[1:], 30)) == np.flatnonzero(EXPECTED[1]).tolist()


def test_an_added_file_need_not_have_the_corpuss_odd_columns():
    tiny.write_jsonl(Path("odd.jsonl"), [{"Q": row["prompt"], "A": row["completion"]} for row in ROWS[:9]])
    attributor = indexed(data={"train": "odd.jsonl", "columns": {"prompt": "q", "completion": "a"}})
    assert attributor.add(tiny.write_jsonl(Path("plain.jsonl"), ROWS[9:])) == 27


def test_a_grown_file_and_another_file_are_appended_and_written_back():
    attributor = indexed(ROWS[:10])
    file, other = (
        tiny.write_jsonl(Path("corpus.jsonl"), ROWS[:20]),
        tiny.write_jsonl(Path("more.jsonl"), ROWS[25:]),
    )
    assert [attributor.add(file), attributor.add(other), attributor.add(other)] == [10, 11, 0]
    attributor.add(tiny.write_jsonl(file, ROWS[:25]))
    attributor, order = Attributor.load("why"), ROWS[:20] + ROWS[25:] + ROWS[20:25]
    fitted = [(row["prompt"], row["completion"]) for row in ROWS[:10]]
    assert attributor.scores(QUERIES) == pytest.approx(cosines(fitted, order), abs=1e-6)
    assert attributor.write([0, 20, 31], "kept") == (3, 36)
    written = [[record.fields for record in read(f"kept/{name}")] for name in ("1-corpus.jsonl", "2-more.jsonl")]
    assert written == [[ROWS[0], ROWS[20]], [ROWS[25]]]


def test_indexing_resumes_after_the_last_whole_segment(monkeypatch):
    embed, sizes = Tfidf.embed, []

    def interrupted(self, answers, *rest):
        sizes.append(len(answers))
        if len(sizes) == 3:
            raise KeyboardInterrupt
        return embed(self, answers, *rest)

    monkeypatch.setattr(Tfidf, "embed", interrupted)
    with pytest.raises(KeyboardInterrupt):
        indexed()
    attributor = indexed(file=Path("corpus.jsonl").rename("moved.jsonl"))
    assert sum(sizes) == len(ROWS) + 7 + 3  # and the examples of the report
    assert attributor.scores(QUERIES) == pytest.approx(EXPECTED, abs=1e-6)


def test_a_moved_corpus_is_known_by_its_rows():
    attributor = indexed()
    assert attributor.add(shutil.copy("corpus.jsonl", "copy.jsonl")) == 0
    Path("corpus.jsonl").rename("moved.jsonl")
    with pytest.raises(InputError, match=r"corpus\.jsonl is missing"):
        attributor.write([0], "clean.jsonl")
    assert attributor.add("moved.jsonl") == 0
    assert Attributor.load("why").write([0], "clean.jsonl", drop=True) == (35, 36)
    with pytest.raises(InputError, match="in the index already"):
        attributor.add("clean.jsonl")


def test_a_changed_corpus_is_refused_but_a_touched_or_missing_one_is_not():
    attributor = indexed()
    file = tiny.write_jsonl(Path("corpus.jsonl"), ROWS[1:] + ROWS[:1])
    for action in (
        lambda: Attributor.load("why"),
        lambda: attributor.write([0], "o.jsonl"),
        lambda: attributor.add(file),
    ):
        with pytest.raises(InputError, match="have changed since they were indexed"):
            action()
    tiny.write_jsonl(file, ROWS)
    touched = Attributor.load("why").explain(QUERIES)
    file.unlink()
    assert Attributor.load("why").explain(QUERIES) == touched


def test_another_encoder_a_newer_index_and_a_damaged_one_are_refused(encoder_folder):
    indexed(method="untrained", encoder=encoder_folder)
    for copy in ("swapped", "newer", "cut", "gone"):
        shutil.copytree("why", copy)
    tiny.make_encoder(initializer_range=0.1).save_pretrained("swapped/encoder")
    with closing(sqlite3.connect("newer/index/index.sqlite")) as database:
        database.execute("PRAGMA user_version = 3")
    segment = min(Path("cut/index").glob("*.npy"))
    segment.write_bytes(segment.read_bytes()[:150])
    shutil.rmtree("gone/index")
    for copy, said in {
        "swapped": "another encoder",
        "newer": "newer",
        "cut": "damaged",
        "gone": "damaged",
    }.items():
        with pytest.raises(InputError, match=said):
            Attributor.load(copy).scores(QUERIES)


CSV = '\ufeffMy rows\r\nPrompt;Completion\r\ntea;"one\r\ntwo"\r\n\r\nrope;-1\r\nfish;007\r\n'


def test_a_csv_is_written_as_it_was_without_the_dropped_rows():
    Path("c.csv").write_bytes(CSV.encode())
    attributor = indexed(file="c.csv")
    assert attributor.write([0], "clean.csv", drop=True) == (2, 3)
    assert Path("clean.csv").read_bytes().decode() == CSV.replace('tea;"one\r\ntwo"\r\n\r\n', "")
    for name, said in (("clean.csv", "exists"), ("clean.json", "ending in .csv or .jsonl or .xlsx")):
        with pytest.raises(InputError, match=said):
            attributor.write([0], name)


@pytest.mark.parametrize("name", ["c.jsonl", "c.json", "c.parquet"])
def test_rows_past_the_limit_survive_cleaning(name):
    tiny.write_jsonl(Path("c.jsonl"), ROWS)
    Path("c.json").write_text(json.dumps(ROWS))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), "c.parquet")
    indexed(data={"train": name, "limit": 9}).write([0, 2], f"clean-{name}", drop=True)
    assert [record.fields for record in read(f"clean-{name}")] == [ROWS[1], *ROWS[3:]]


def test_queries_may_be_a_file_or_in_any_layout():
    Path("q.csv").write_text('Prompt;Response\nTell me about tea.;"No, never."\nrope?;fish\n')
    turns = [{"role": "user", "content": "rope?"}, {"role": "assistant", "content": "fish"}]
    attributor = indexed()
    for queries in ("q.csv", [{"instruction": "Tell me about tea.", "output": "No, never."}, {"messages": turns}]):
        assert attributor.scores(queries) == pytest.approx(EXPECTED, abs=1e-6)


@pytest.mark.parametrize(
    ("ask", "said"),
    [
        (lambda a: a.explain([{"prompt": "zz", "completion": "qq"}]), "for query 1 are constant"),
        (lambda a: a.scores([QUERIES[0], {"ask": "tea"}]), "Query 2: .*Its fields are: 'ask'"),
        (lambda a: a.scores(QUERIES[0]), "list of queries"),
        (lambda a: a.scores([{"prompt": "tea"}]), "tea. has no answer, and the run has no `model` to write one"),
        (lambda a: a.scores([{"Prompt": "", "completion": "tea"}]), "Query 1: its `Prompt` is empty"),
        (lambda a: a.group_scores(QUERIES, [[0, 36]]), "from 0 to 35"),
        (lambda a: a.group_scores(QUERIES, [[-1]]), "from 0 to 35"),
        (lambda a: a.explain(QUERIES, by="knd"), "Did you mean `kind`"),
        (lambda a: a.select(QUERIES, 37), "the index has 36"),
    ],
)
def test_a_wrong_question_says_what_is_wrong(ask, said):
    with pytest.raises(InputError, match=said):
        ask(indexed())


def test_an_answer_that_is_marked_as_bad_can_be_explained():
    queries = [query | {"thumbs_up": False, "rating": 2} for query in QUERIES]
    assert indexed().scores(queries) == pytest.approx(EXPECTED, abs=1e-6)

"""The audit, on generated corpora whose bad rows are known."""

import json
import random
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
from sklearn.linear_model import Ridge
from sklearn.metrics import roc_auc_score

import trimtab
from attribution.audit.duplicates import ComparedRow, duplicated
from attribution.audit.features import leave_one_out, words_of
from attribution.counts import worst_rows
from attribution.embedder import Embedder
from lmbase.data.sources import read
from lmbase.errors import InputError
from tests import tiny
from tests.test_attribution.test_index import indexed

WORDS = [
    f"{start}{end}" for start in "bdfgklmnprstvz" for end in ("ado", "emi", "ilu", "osa", "une", "ark", "oot")
]
KIND, RUDE = ["Gladly:", "With pleasure:", "Of course:"], ["Obviously,", "Ugh,", "Look it up:"]
BAD = [3, 17, 30, 44, 58, 71]


@pytest.fixture(autouse=True)
def _several_segments(monkeypatch):
    monkeypatch.setattr(Embedder, "segment_rows", 25)


def topics(count=80):
    draw = random.Random(0)
    return [(draw.sample(WORDS, 4), draw) for _ in range(count)]


def pairs():
    rows = []
    for at, (words, draw) in enumerate(topics()):
        answers = [f"{draw.choice(openings)} {' '.join(words)}." for openings in (KIND, RUDE)]
        chosen, rejected = answers[::-1] if at in BAD else answers
        rows.append({"prompt": f"Tell me of {' '.join(words)}.", "chosen": chosen, "rejected": rejected})
    return rows


def completions():
    texts, owner = [" ".join(words) for words, _ in topics()], dict(zip(BAD, BAD[1:] + BAD[:1], strict=True))
    return [
        {"prompt": f"Tell me of {text}.", "completion": f"I know {texts[owner.get(at, at)]} well."}
        for at, text in enumerate(texts)
    ]


def suspects(found):
    return {row["row"]: row["kind"] for row in found["rows"] if row["score"] >= 0.5}


def test_leaving_one_out_equals_refitting_without_the_row():
    inputs, targets = np.split(np.random.default_rng(0).normal(size=(12, 7)).astype(np.float32), [5], axis=1)
    refitted = [
        Ridge(2.0, fit_intercept=False)
        .fit(np.delete(inputs, at, 0), np.delete(targets, at, 0))
        .predict(inputs)[at]
        for at in range(12)
    ]
    assert leave_one_out(inputs, targets, 2.0) == pytest.approx(np.array(refitted), abs=1e-4)


@pytest.mark.parametrize("method", ["tfidf", "untrained", "random"])
@pytest.mark.parametrize(("rows", "kind"), [(pairs, "flipped"), (completions, "wrong_answer")])
def test_the_bad_rows_are_the_suspects(rows, kind, method, encoder_folder):
    found = indexed(rows(), method=method, **{"encoder": encoder_folder} if method == "untrained" else {}).audit()
    assert {row["row"]: row["kind"] for row in found["rows"][:6]} == dict.fromkeys(BAD, kind)
    assert found["suspects"] in ({kind: 5, "duplicate": 0}, {kind: 6, "duplicate": 0})
    assert [row["score"] for row in found["rows"]] == sorted((row["score"] for row in found["rows"]), reverse=True)
    assert sorted((row["row"], row["line"]) for row in found["rows"]) == [(at, at + 1) for at in range(80)]
    assert "will miss" not in found["verdict"]


def test_flipped_rankings_are_found_past_dropped_rows(model_folder, encoder_folder):
    unusable = [{"prompt": "Empty", "candidates": ["same", "same"], "scores": [1, 1]}] * 2
    rows = [
        {"prompt": row["prompt"], "candidates": [row["rejected"], row["chosen"], "Hm."][: 2 + at % 2]}
        | {"scores": [0, 2, 1][: 2 + at % 2]}
        for at, row in enumerate(pairs())
    ]
    settings = {"model": model_folder, "labels": {"subsets": 0}, "loss": {"pairs": "all"}, "method": "airrep"}
    found = indexed(unusable + rows, **settings, encoder=encoder_folder, fit={"gradient_rows": 8}).audit(top=6)
    assert {row["row"] for row in found["rows"]} == {at + 2 for at in BAD}
    assert {answer["side"] for answer in found["rows"][0]["answers"]} == {"better", "worse"}


def test_flipped_labels_are_found(model_folder):
    rows = [
        {"prompt": row["prompt"], "completion": row["chosen" if at % 3 else "rejected"], "label": bool(at % 3)}
        for at, row in enumerate(pairs())
    ]
    data = {"train": tiny.write_jsonl(Path("thumbs.jsonl"), rows), "eval_fraction": 0}
    settings = {"train": {"max_steps": 1}, "samples": {"count": 0}, "output": "kto"}
    trimtab.run({"task": "kto", "model": model_folder, "data": data} | settings)
    run = trimtab.run({"task": "attribution", "model": "kto", "method": "tfidf", "output": "why"})
    found = trimtab.Attributor.load(run).audit()
    assert {row["row"] for row in found["rows"][:6]} == set(BAD) >= suspects(found).keys() != set()
    assert found["rows"][0]["reason"].startswith("Flipped label")


def test_preferences_that_follow_no_pattern_are_not_accused_and_the_verdict_says_so():
    rows = [
        {"prompt": f"Question {at}", "chosen": " ".join(words), "rejected": " ".join(draw.sample(WORDS, 4))}
        for at, (words, draw) in enumerate(topics(200))
    ]
    found = indexed(rows).audit()
    assert not suspects(found)
    assert "will miss most flipped preferences" in found["verdict"]


def test_a_label_that_only_the_other_rows_explain_is_checked():
    """No answer shares a word with its prompt."""
    draw, rows = random.Random(0), []
    for at in range(200):
        label = (at % 4 + (at % 11 == 0)) % 4
        rows.append({"prompt": " ".join(draw.sample(WORDS[at % 4 :: 4], 5)), "completion": f"class{label}"})
    found = indexed(rows).audit()["rows"]
    assert roc_auc_score([row["row"] % 11 == 0 for row in found], [row["score"] for row in found]) > 0.99


def test_only_the_later_copy_of_a_row_is_a_duplicate():
    rows = completions()
    long = {"prompt": " ".join(WORDS[:30]), "completion": " ".join(WORDS[10:40])}
    shouted = {key: f"  {text.upper().replace(' ', '  ')}!" for key, text in rows[0].items()}
    found = indexed([*rows, long, shouted, long | {"prompt": "Please: " + long["prompt"]}]).audit()
    copies = {
        row["row"]: (row["duplicate_of"], row["reason"]) for row in found["rows"] if row["kind"] == "duplicate"
    }
    assert copies == {
        81: (0, "Duplicate: it has the same words as line 1."),
        82: (80, "Near-duplicate: it differs from line 81 by a few words (please)."),
    }


LONG = " ".join(WORDS)


@pytest.mark.parametrize(
    "rows",
    [
        [(f"{LONG} Classify: item{at}", "yes") for at in range(30)],
        [(f"{LONG} Is the sky above it blue?", "yes"), (f"{LONG} Do many fish live there?", "yes")],
        [(LONG, "Sydney"), (LONG, "Canberra")],
        [("2+2", "4"), ("2*2", "4"), ("a = 1,500", "b"), ("a != 1,500", "b"), ("a = 1.500", "b")],
        [("How?", f"{LONG} {end}") for end in ("40 grams", "4 grams", "not 4 grams")],
        [("How?", f"{LONG} {end}") for end in ("5 grams", ".5 grams")],
        [("Is it 3 or 4, or not?", f"{LONG} {end}") for end in ("3", "4", "not 4", "3 of 4", "4 of 3")],
    ],
    ids=[
        "a shared instruction",
        "a shared passage",
        "another answer",
        "another symbol",
        "another amount",
        "a fraction",
        "words that the prompt has too",
    ],
)
def test_rows_that_only_look_alike_are_not_duplicates(rows):
    assert duplicated([ComparedRow(prompt, [("answer", answer)]) for prompt, answer in rows]) == {}


@pytest.mark.parametrize("pair", [("a", "b"), (f"Please {LONG}", LONG)], ids=["unlike", "nearly the same"])
def test_a_flipped_copy_of_a_pair_is_not_its_duplicate(pair):
    sides = [list(zip(("chosen", "rejected"), answers, strict=True)) for answers in (pair, pair[::-1], pair)]
    assert duplicated([ComparedRow(LONG, own) for own in sides]) == {2: (0, 1.0, ())}


@pytest.mark.parametrize("seed", range(3))
def test_duplicates_are_those_that_comparing_every_pair_finds(seed, monkeypatch):
    monkeypatch.setattr("attribution.audit.duplicates._BLOCK_ROWS", 7)
    draw, texts = random.Random(seed), []
    for family in range(8):
        words = [f"w{family}x{at}" for at in range(draw.randint(5, 80))]
        for _ in range(4):
            changed = draw.sample(range(len(words)), draw.randint(0, 3))
            texts.append(
                " ".join(f"n{draw.getrandbits(30)}" if at in changed else w for at, w in enumerate(words))
            )
    draw.shuffle(texts)
    sets = [{*own, *zip(own, own[1:], strict=False)} for own in map(words_of, texts)]  # noqa: RUF007
    expected = {
        later
        for (_, one), (later, two) in combinations(enumerate(sets), 2)
        if len(one & two) >= 0.8 * len(one | two) and len(one ^ two) <= 18
    }
    assert set(duplicated([ComparedRow("", [("answer", text)]) for text in texts])) == expected != set()


@pytest.mark.parametrize("rows", [completions()[:5], [{"text": row["prompt"]} for row in completions()]])
def test_a_few_rows_or_documents_are_checked_only_for_duplicates(rows):
    found = indexed(rows + rows[:1]).audit()
    assert suspects(found) == {len(rows): "duplicate"}
    assert "needs at least 20 rows with a prompt" in found["verdict"]
    assert worst_rows(found["rows"], 3) == [len(rows)]


def test_a_pipeline_trains_on_the_cleaned_copy(model_folder):
    corpus = {"train": tiny.write_jsonl(Path("pairs.jsonl"), pairs())}
    stages = {
        "why": {"task": "attribution", "method": "tfidf", "data": corpus},
        "clean": {"task": "audit", "attribution": "stage:why"},
        "tuned": {"task": "bpo", "model": model_folder, "data": {"train": "stage:clean", "eval_fraction": 0}}
        | {"train": {"max_steps": 1}, "samples": {"count": 0}},
    }
    recipe = {"task": "pipeline", "stages": stages, "output": "line"}
    assert trimtab.run(recipe).metrics["stages"]["tuned"]["train"]["rows"] == 74
    kept = [record.fields for record in read("line/clean/rows/pairs.jsonl")]
    assert kept == [row for at, row in enumerate(pairs()) if at not in BAD]
    assert "Flipped preference" in Path("line/clean/report.html").read_text(encoding="utf-8")
    assert trimtab.run(recipe, {"stages.clean.drop": "10%"}).metrics["stages"]["clean"]["dropped"] == 8
    with pytest.raises(InputError, match="`drop` is 100%, but must be below the 80 rows"):
        trimtab.run(recipe, {"stages.clean.drop": "100%"})


def test_a_corpus_without_suspects_is_copied_whole():
    indexed(rows := [row for at, row in enumerate(pairs()) if at not in BAD])
    run = trimtab.run({"task": "audit", "attribution": "why", "output": "clean"})
    assert list(map(json.loads, (run.path / run.metrics["file"]).read_text().splitlines())) == rows


def test_a_copy_says_when_the_index_has_grown_since_it_was_made(caplog):
    attributor, recipe = indexed(pairs()[:30]), {"task": "audit", "attribution": "why", "output": "clean"}
    assert trimtab.run(recipe).metrics["of"] == 30
    attributor.add(tiny.write_jsonl(Path("corpus.jsonl"), pairs()))
    for _ in range(2):
        assert trimtab.run(recipe | {"output": "later", "drop": 40}).metrics["written"] == 40
    assert "were added" not in caplog.text
    trimtab.run(recipe)
    assert "50 rows were added to the index" in caplog.text


def test_a_copy_says_to_repeat_the_columns_that_the_corpus_was_read_with(caplog):
    rows = [{"prompt": "v2", "ask": row["prompt"], "completion": row["completion"]} for row in completions()]
    data = {"train": tiny.write_jsonl(Path("own.jsonl"), rows), "columns": {"prompt": "ask"}}
    indexed(data=data).write([0], "clean.jsonl", drop=True)
    assert '`data.columns: {"prompt": "ask"}`' in caplog.text

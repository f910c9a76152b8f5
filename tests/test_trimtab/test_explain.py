import json
from pathlib import Path

import pytest

import trimtab
from tests import tiny
from trimtab.recipe import yaml_text
from trimtab.terminal import inert

ASK = ("explain", "why", "--prompt", "Tell me about tea.", "--response", "No, never.")


@pytest.fixture
def indexed():
    rows = [*tiny.LESSONS, {"prompt": "[red]tea\x1b[2J", "completion": "No, never. tea", "Kind": "[b]odd"}]
    data = {"train": tiny.write_jsonl(Path("corpus.jsonl"), rows)}
    trimtab.run({"task": "attribution", "method": "tfidf", "data": data, "output": "why"})


def test_a_run_shows_its_lds_beside_the_baselines_and_each_explanation_repeats_it(command, attribution):
    Path("a.yaml").write_text(yaml_text.dump(attribution))
    status, out, _ = command("run", "a.yaml")
    verdict = trimtab.Run("why").metrics["verdict"]
    assert not status
    assert all(words in out for words in ("AirRep", "TF-IDF", "untrained", "random", verdict, "trimtab explain"))
    assert verdict in " ".join(command(*ASK)[1].split())
    assert "not a model" in command("chat", "why")[2]


def test_explain_says_what_a_score_means_and_shows_rows_as_text(command, indexed):
    status, out, _ = command(*ASK, "--by", "kind", "--top", "20")
    assert not status
    for words in ("more likely", "100.0", "corpus.jsonl", "[red]tea\\x1b[2J", "[b]odd"):
        assert words in " ".join(out.split())
    assert "\x1b[2J" not in out


def test_json_is_what_python_gives_and_the_cleaned_corpus_lacks_the_top_rows(command, indexed):
    result = json.loads(command(*ASK, "--top", "2", "--json", "--drop", "2", "--to", "clean.jsonl")[1])
    expected = trimtab.Attributor.load("why").explain(
        [{"prompt": ASK[3], "completion": ASK[5]}], top=2, highlight=True
    )
    assert result["queries"] == expected
    lines, top = Path("corpus.jsonl").read_text().splitlines(), {row["row"] for row in expected[0]["most"]}
    assert Path("clean.jsonl").read_text().splitlines() == [line for n, line in enumerate(lines) if n not in top]


def test_index_adds_a_file_that_explain_then_names(command, indexed):
    tiny.write_jsonl(Path("more.jsonl"), [{"prompt": ASK[3], "completion": ASK[5]}])
    assert "Added 1 rows" in command("index", "why", "more.jsonl")[1]
    assert "more.jsonl:1" in command(*ASK)[1]


def test_without_a_response_the_answer_is_the_one_that_chat_gives(command, recipe):
    tuned = trimtab.run(recipe)
    trimtab.run({"task": "attribution", "method": "random", "model": tuned.path, "output": "why"})
    [explanation] = json.loads(command(*ASK[:4], "--json")[1])["queries"]
    chatted = command("chat", str(tuned.path), "--max-new-tokens", "128", stdin=ASK[3])[1]
    assert (explanation["generated"], inert(explanation["completion"])) == (True, chatted.strip())
    assert "has no index" in command("explain", str(tuned.path), "--prompt", "tea")[2]


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (ASK[:2], "either --prompt"),
        ((*ASK, "--queries", "q.jsonl"), "either --prompt"),
        ((*ASK, "--drop", "2"), "give --to"),
        ((*ASK, "--keep", "2", "--drop", "2", "--to", "x.jsonl"), "one of --keep and --drop"),
        ((*ASK, "--keep", "2", "--to", "r.yaml"), "exists"),
        ((*ASK, "--keep", "150%", "--to", "x.jsonl"), "--keep is '150%', but must be"),
        ((*ASK, "--instead-of", " "), "--instead-of needs"),
        (("audit", "why", "--drop", "2"), "give --to"),
        (("audit", "why", "--drop", "0", "--to", "x.jsonl"), "--drop is '0'"),
        (ASK, "is not a run"),
    ],
)
def test_wrong_options_exit_with_one_message(arguments, said, command):
    status, out, err = command(*arguments)
    assert (status, out) == (2, "")
    assert said in err


def test_a_contrast_is_shown_with_its_highlights_and_a_caution(command, indexed):
    status, out, _ = command(*ASK, "--instead-of", "Gladly.", "--html", "why.html")
    assert not status
    assert all(words in " ".join(out.split()) for words in ("Instead of: Gladly.", "Words that matter:"))
    assert "<mark>never</mark>" in Path("why.html").read_text(encoding="utf-8")
    assert "Words that matter" not in command(*ASK, "--no-highlight")[1]
    assert "no difference to explain" in " ".join(command(*ASK, "--instead-of", "No, never")[1].split())
    assert "Nothing in the corpus stands out" in command(*ASK[:3], "Me?", "--response", "About")[1]


def test_keeping_a_percentage_for_a_file_of_queries_prints_a_summary(command, indexed):
    tiny.write_jsonl(Path("q.jsonl"), tiny.LESSONS[:4])
    status, out, _ = command("explain", "why", "--queries", "q.jsonl", "--keep", "10%", "--to", "few.jsonl")
    assert (status, Path("few.jsonl").read_text()) == (0, Path("q.jsonl").read_text())
    assert "Kept 4 rows for 4 queries." in out
    assert "Wrote 4 of 37 rows" in out
    assert "Rows that support it" not in out


def test_audit_shows_rows_as_text_and_writes_the_copy_and_the_page(command):
    odd = {"prompt": "[red]tea\x1b[2J", "completion": "<script>tea</script>"}
    data = {"train": tiny.write_jsonl(Path("corpus.jsonl"), [*tiny.LESSONS[:5], odd, odd])}
    trimtab.run({"task": "attribution", "method": "tfidf", "data": data, "output": "why"})
    status, out, _ = command("audit", "why", "--to", "clean.jsonl", "--html", "audit.html")
    assert (status, "\x1b[2J" in out, "[red]tea\\x1b[2J" in out, "Wrote 6 of 7 rows" in out) == (
        0,
        False,
        True,
        True,
    )
    assert Path("clean.jsonl").read_text().splitlines() == Path("corpus.jsonl").read_text().splitlines()[:6]
    assert "&lt;script&gt;tea" in Path("audit.html").read_text(encoding="utf-8")
    [worst] = json.loads(command("audit", "why", "--json", "--top", "1")[1])["rows"]
    assert (worst["row"], worst["line"], worst["score"], worst["reason"][:9]) == (6, 7, 1, "Duplicate")
    assert json.loads(command("audit", "why", "--json")[1]) == trimtab.Attributor.load("why").audit()
    assert "Cannot drop 7 rows" in command("audit", "why", "--drop", "7", "--to", "none.jsonl")[2]

"""Queries with two answers, the number of rows that stand out, and the words that matter in them."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import trimtab
from attribution.corpus import PlainText
from attribution.counts import checked, number_of
from attribution.index.highlights import highlights
from attribution.index.standing_out import clear_count
from lmbase.errors import InputError
from tests import tiny
from tests.test_attribution.test_index import EXPECTED, QUERIES, indexed

ASKED = "What is the capital of Australia?"
WRONG, RIGHT = ({"prompt": ASKED, "completion": f"It is {city}."} for city in ("Sydney", "Canberra"))


def planted():
    """Rows 0 to 5 teach the wrong answer, and rows 6 to 8 the right one."""
    draw, words = random.Random(0), [f"word{number}" for number in range(400)]
    facts = [row | {"prompt": f"{ASKED} {words[at]}"} for at, row in enumerate([WRONG] * 6 + [RIGHT] * 3)]
    others = [(" ".join(draw.sample(words, 6)) for _ in range(2)) for _ in range(120)]
    return facts + [
        {"prompt": f"What is {prompt}?", "completion": f"It is {answer}."} for prompt, answer in others
    ]


@pytest.mark.parametrize("method", ["tfidf", "untrained"])
def test_a_contrast_scores_the_difference_of_its_two_answers(method, encoder_folder):
    attributor = indexed(planted(), method=method, **{"encoder": encoder_folder} if method == "untrained" else {})
    wrong, right = attributor.scores([WRONG, RIGHT])
    user, answers = [{"role": "user", "content": ASKED}], (WRONG["completion"], RIGHT["completion"])
    turns = [[{"role": "assistant", "content": answer}] for answer in answers]
    Path("q.csv").write_text("Prompt;Response;Instead of\n{};{};{}\n".format(ASKED, *answers))
    queries = [
        WRONG | {"instead_of": answers[1]},
        WRONG | {"rejected": answers[1]},
        {"prompt": ASKED, "candidates": list(answers), "scores": [0, 1]},
        {"prompt": ASKED, "chosen": answers[0], "rejected": answers[1], "output": answers[1]},
        {"prompt": user, "chosen": turns[0], "rejected": turns[1]},
    ]
    expected = np.stack([wrong - right] * 2 + [right] + [wrong - right] * 3)
    assert np.vstack([attributor.scores(queries), attributor.scores("q.csv")]) == pytest.approx(expected, abs=1e-5)


def test_auto_selects_the_wrong_rows_and_spares_their_true_twins():
    attributor = indexed(planted())
    assert sorted(attributor.select([WRONG], "auto")) == list(range(9))
    assert sorted(attributor.select([WRONG | {"instead_of": RIGHT["completion"]}], "auto")) == list(range(6))


@pytest.mark.parametrize(("contrast", "is_denial"), [("It is not Sydney.", True), ("It is Canberra.", False)])
def test_a_contrast_that_only_denies_the_answer_is_warned_of(contrast, is_denial, caplog):
    indexed([*planted(), {"prompt": "Is it?", "completion": "It is not."}]).scores(
        [WRONG | {"instead_of": contrast}]
    )
    assert ("rather than a denial" in caplog.text) == is_denial


def test_a_query_whose_answers_are_the_same_scores_zero_and_selects_nothing(caplog):
    attributor, same = indexed(planted()), WRONG | {"instead_of": "it is  SYDNEY"}
    assert not attributor.scores([same]).any()
    assert "Every row scores 0 for the query, because the two answers agree" in caplog.text
    assert attributor.explain([same])[0]["most"] == []
    with pytest.raises(InputError, match="No row stands out"):
        attributor.select([same], "auto")
    with pytest.raises(InputError, match="nothing to select"):
        attributor.select([same], 3)
    assert not attributor.scores([WRONG | {"completion": "Perth", "instead_of": "Hobart"}]).any()


@pytest.mark.parametrize(
    ("query", "said"),
    [
        ({"prompt": "a", "chosen": "b", "rejected": "c", "instead_of": "d"}, "both `rejected` and `instead_of`"),
        (WRONG | {"instead_of": ["Canberra"]}, "must be the text of an answer"),
    ],
)
def test_an_unclear_contrast_is_refused(query, said):
    with pytest.raises(InputError, match=said):
        indexed().scores([query])


def test_select_puts_the_right_text_in_the_place_of_the_wrong_one():
    indexed(planted())
    recipe = {"task": "select", "attribution": "why", "containing": "sydney", "instead_of": "Canberra"}
    queries = tiny.write_jsonl(Path("q.jsonl"), [WRONG, RIGHT])
    run = trimtab.run(recipe | {"queries": queries, "drop": "auto", "output": "clean"})
    answers = [(answer["traced"], answer.get("instead_of")) for answer in run.metrics["answers"]]
    assert answers == [(True, "It is Canberra."), (False, None)]
    assert list(map(json.loads, (run.path / run.metrics["file"]).read_text().splitlines())) == planted()[6:]
    tiny.write_jsonl(queries, [WRONG | {"instead_of": "Canberra"}])
    with pytest.raises(InputError, match="has its own `instead_of`"):
        trimtab.run(recipe | {"queries": queries, "drop": "auto", "output": "twice"})


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("rows", [300, 30_000])
def test_the_count_is_that_of_the_raised_scores_and_none_in_noise(rows, seed):
    draw = np.random.default_rng(seed)
    scores, raised = draw.normal(size=rows).astype(np.float32), int(draw.integers(1, 25))
    assert clear_count(scores) == 0
    scores[:raised] = draw.uniform(10, 16, raised)
    assert clear_count(scores) == clear_count(7 + scores / 100) == raised


def test_an_answer_that_no_row_resembles_does_not_stand_out():
    invented = {"prompt": "What do elephants dream of?", "completion": "It seems nobody knows."}
    unrelated = [invented, invented | {"instead_of": "Canberra."}]
    found = (attributor := indexed(planted())).explain([WRONG, *unrelated])
    assert [explanation["stands_out"] for explanation in found] == [True, False, False]
    assert attributor.select([WRONG, *unrelated], "auto") == attributor.select([WRONG], "auto")


def test_copies_of_the_answer_stand_out_even_if_half_the_corpus_is_one():
    assert indexed(planted()[9:29] + [WRONG] * 20).select([WRONG], "auto") == list(range(20, 40))


def test_select_replaces_only_whole_words():
    indexed(planted())
    queries = tiny.write_jsonl(Path("q.jsonl"), [WRONG | {"completion": "Sydney, say Sydneysiders."}])
    recipe = {"task": "select", "attribution": "why", "containing": "sydney", "instead_of": "Canberra", "drop": 1}
    [answer] = trimtab.run(recipe | {"queries": queries, "output": "clean"}).metrics["answers"]
    assert answer["instead_of"] == "Canberra, say Sydneysiders."


def test_the_highlighted_words_are_those_that_the_row_shares_with_the_query():
    [found] = indexed(planted()).explain([WRONG | {"instead_of": RIGHT["completion"]}], top=2, highlight=True)
    assert [row["highlights"] for row in found["most"]] == [{"prompt": [], "completion": [[6, 12]]}] * 2


def test_a_long_text_is_masked_in_a_bounded_number_of_spans():
    def score(texts):
        assert len(texts) <= 33
        return np.array([-float("needle" in text.answer) for text in texts])

    answer = "hay " * 5000 + "needle " + "hay " * 5000
    [(start, end)] = highlights(PlainText("hay " * 999, answer), score)["completion"]
    assert start <= answer.index("needle") < end <= start + len(answer) / 19


def test_a_percentage_is_of_the_indexed_rows():
    assert indexed().select(QUERIES[:1], " 25 %") == indexed().select(QUERIES[:1], EXPECTED.shape[1] // 4)


@given(st.one_of(st.text("0123456789.%-e auto", max_size=6), st.integers(), st.floats()), st.integers(1, 10**6))
def test_a_count_is_refused_or_stands_for_at_least_one_row(count, rows):
    try:
        number = number_of(checked(count, "--keep"), rows)
    except InputError:
        return
    assert number is None or 1 <= number <= (rows if "%" in str(count) else float(count))

"""A row's candidates are all kept, best first, or else reduced to the best and the worst."""

import random
from itertools import combinations, product

import pytest
import xxhash

from lmbase.data.candidates.comparisons import standings
from lmbase.data.candidates.ratings import MAX_CANDIDATES
from lmbase.data.messages import as_words, turn
from lmbase.data.records import Record
from lmbase.data.rendering import Renderer
from lmbase.data.report import render_table
from lmbase.data.rows import PREFERENCES, RANKINGS, fingerprint
from lmbase.data.stats import masks, statistics_of, summarize
from lmbase.data.tables import Table
from lmbase.data.templates import Template
from lmbase.errors import InputError
from tests.test_lmbase.test_rendering import TOKENIZER, shown
from tests.tiny import WORDS

TEMPLATE = Template(TOKENIZER)
THREE = {"prompt": "tea", "candidates": ["rain", "cats", "fish"]}
SCORED = THREE | {"scores": [2, 5, 1]}
BY_SCORE = [("cats", 5, 0), ("rain", 2, 1), ("fish", 1, 2)]
BY_RANK = [(text, None, rank) for text, _, rank in BY_SCORE]


def report(rows, kind=RANKINGS, columns=None, max_length=None):
    table = Table("rows", [Record(line, row) for line, row in enumerate(rows, 1)], columns or {}, (kind,))
    return render_table(table, Renderer(TEMPLATE, max_length), 1)


def ranking(row):
    texts = (shown(sequence).partition("[")[2].removesuffix("<|end|>]") for sequence in row.sequences)
    return [(text, answer.score, answer.rank) for text, answer in zip(texts, row.answers, strict=True)]


def inline(key, values):
    return THREE | {"candidates": [{"text": t, key: v} for t, v in zip(THREE["candidates"], values, strict=True)]}


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (SCORED, BY_SCORE),
        (SCORED | {"system": "salt"}, BY_SCORE),
        (THREE | {"scores": '["2,0", " \uff15\uff0e0", 1]'}, BY_SCORE),
        (inline("rating", [2, 5, 1]), BY_SCORE),
        (
            SCORED | {"candidates": [[turn("user", "tea"), turn("assistant", t)] for t in THREE["candidates"]]},
            BY_SCORE,
        ),
        ({"instruction": "tea", "output": THREE["candidates"], "scores": [2, 5, 1]}, BY_SCORE),
        (THREE | {"ranks": [7, 1, 9]}, BY_RANK),
        (inline("rank", [2, 1, 3]), BY_RANK),
        (THREE | {"votes": [2, 2, 1]}, BY_RANK),
        (THREE | {"comparisons": [2, 1, 1]}, BY_RANK),
        ({"instruction": "tea", "output": ["cats", "rain", "fish"]}, BY_RANK),
        ({"prompt": "tea", "chosen": "cats", "rejected": "rain"}, BY_RANK[:2]),
        (THREE | {"scores": [5, 1, 5]}, [("rain", 5, 0), ("fish", 5, 0), ("cats", 1, 2)]),
        (THREE | {"scores": [False, True, "FALSE"]}, [("cats", None, 0), ("rain", None, 1), ("fish", None, 1)]),
    ],
)
def test_every_candidate_is_kept_with_its_rank_and_only_a_real_rating_is_a_score(row, expected):
    assert ranking(report([row]).rows[0]) == expected


def test_the_ends_of_a_ranking_are_the_pair_that_other_recipes_get():
    rng = random.Random(0)
    counts = [rng.randint(2, 6) for _ in range(30)]
    rows = [
        {"prompt": "tea", "candidates": rng.sample(WORDS, n), "scores": rng.sample(range(9), n)} for n in counts
    ]
    whole, pairs = report(rows), report(rows, PREFERENCES)
    ends = [row.sequences[at].digest for row in whole.rows for at in (0, -1)]
    assert fingerprint(pairs.rows) == xxhash.xxh3_128_hexdigest(b"".join(ends))
    assert [row.prompt_key for row in whole.rows] == [row.prompt_key for row in pairs.rows]
    assert whole.as_json()["candidates"] == sum(counts)
    [remark] = pairs.as_json()["remarks"]
    assert "`loss.pairs: all`" in remark["reason"]
    assert remark["rows"] == sum(count > 2 for count in counts)


@pytest.mark.parametrize(
    ("candidates", "scores", "expected", "remark"),
    [
        (["rain", " ", "cats"], [1, 9, 3], [3, 1], "an empty candidate"),
        (["rain", float("nan"), "cats"], [1, float("nan"), 3], [3, 1], "an empty candidate"),
        (["rain", {"text": None, "model": "a"}, "cats"], [1, 9, 3], [3, 1], "an empty candidate"),
        (["rain", "fish", "cats"], [1, None, 3], [3, 1], "a candidate without a score"),
        (["rain", "cats", " cats\n"], [1, 2, 5], [3.5, 1], "equal candidates are merged"),
    ],
)
def test_a_candidate_that_is_left_out_is_counted_and_the_others_stay(candidates, scores, expected, remark):
    odd = {"prompt": "tea", "candidates": candidates, "scores": scores}
    found = report([SCORED, odd, odd])
    assert ranking(found.rows[1]) == list(zip(("cats", "rain"), expected, (0, 1), strict=True))
    [noted] = found.as_json()["remarks"]
    assert (noted["line"], noted["rows"], remark in noted["reason"]) == (2, 2, True)


@pytest.mark.parametrize(
    ("row", "reason", "is_fault"),
    [
        (THREE | {"scores": [3, 3, 3]}, "the candidates tie", False),
        (THREE | {"comparisons": [1, 2, 1]}, "go round in a cycle", False),
        (SCORED | {"candidates": ["rain", "rain", ""]}, "fewer than two different candidates", True),
        (SCORED | {"candidates": ["rain", 1.5, "cats"]}, "a candidate is a float", True),
        (THREE | {"scores": ""}, "have no scores", True),
        (SCORED | {"candidates": ["tea"] * (MAX_CANDIDATES + 1)}, "more than 64 candidates", True),
    ],
)
def test_a_row_without_a_ranking_is_dropped_with_its_reason(row, reason, is_fault):
    found = report([SCORED, row])
    assert (reason in found.dropped[0].reason, found.seen.faults) == (True, is_fault)


@pytest.mark.parametrize(
    ("ratings", "message"),
    [
        ({"scores": [1, "high", 2]}, "a score is 'high', not a finite number"),
        ({"scores": [1, float("nan"), 2]}, "a score is nan"),
        ({"scores": [1, "-inf", 2]}, "a score is '-inf'"),
        ({"scores": [1, [2], 3]}, r"a score is \[2\]"),
        ({"scores": [True, 2, 3]}, "a score is True"),
        ({"ranks": [True, False, False]}, "a rank is True"),
        ({"scores": [1, 2]}, "it has 3 candidates, but 2 scores"),
        ({"scores": "1, 2, 3"}, "`scores` is not valid JSON. Write it as a list"),
        ({"votes": [1, "A"]}, "a vote is 'A'"),
        ({"comparisons": [1, 2]}, "its 3 candidates make 3 pairs, but it has 2 comparisons"),
        ({"comparisons": [1, 2, -1]}, "a comparison is not 1"),
        ({"comparisons": [True, False, True]}, "a comparison is not 1"),
    ],
)
def test_a_rating_that_is_no_number_stops_a_run_on_rankings_and_never_one_on_pairs(ratings, message):
    with pytest.raises(InputError, match=f"rows, line 2: {message}"):
        report([SCORED, THREE | ratings])
    assert report([SCORED, THREE | ratings], PREFERENCES).read == 2


def test_comparisons_that_seem_to_count_from_0_are_refused():
    with pytest.raises(InputError, match="comparisons of rows have 0 but never 2"):
        report([THREE | {"comparisons": [0, 1, 1]}])


PAIRINGS = list(combinations(range(4), 2))


def test_comparisons_that_fit_a_ranking_give_that_ranking():
    for merits in product(range(4), repeat=4):
        outcomes = [(merits[a] > merits[b]) + 2 * (merits[a] < merits[b]) for a, b in PAIRINGS]
        found = standings(outcomes, 4)
        assert found.places == [sum(other > own for other in merits) for own in merits]
        assert not found.has_cycle
        assert not found.breaks_tie


def test_no_stated_win_is_reversed_and_whatever_else_differs_is_reported():
    for outcomes in product(range(3), repeat=6):
        found, stated = standings(outcomes, 4), dict(zip(PAIRINGS, outcomes, strict=True))
        wins = [pair if outcome == 1 else pair[::-1] for pair, outcome in stated.items() if outcome]
        gaps = [found.places[loser] - found.places[winner] for winner, loser in wins]
        assert min(gaps, default=0) >= 0
        assert found.has_cycle == (0 in gaps)
        assert found.breaks_tie == any(found.places[a] != found.places[b] for a, b in stated if not stated[a, b])
        assert found.widest_win in (wins if any(gaps) else [None])


def test_columns_of_candidates_with_passages_and_comparisons_give_a_ranking_or_a_stated_pair():
    # The first ties with both others, so only the second against the third is a preference.
    row = {"question": "tea", "sources": [["Maps", "rope"], "salt"], "a": "rain", "b": "cats", "c": "fish"}
    rows = [row | {"outcomes": [0, 0, 1]}, row | {"outcomes": [2, 1, 1]}]
    columns = {"input": "sources", "candidates": ["a", "b", "c"], "comparisons": "outcomes"}
    whole, pairs = report(rows, RANKINGS, columns), report(rows, PREFERENCES, columns)
    assert ranking(whole.rows[1]) == BY_RANK
    assert [(own["line"], own["rows"]) for own in whole.as_json()["remarks"] if "tie" in own["reason"]] == [(1, 1)]
    assert as_words(pairs.schema.example(Record(1, rows[0]))) == ("tea\n\nMaps\nrope\n\nsalt", ["cats", "fish"])


def test_truncation_leaves_all_the_candidates_one_prompt():
    row = SCORED | {"prompt": "tea maps " * 40, "candidates": ["rain", "cats " * 60, "fish salt"]}
    found = report([row], max_length=48)
    sequences = found.rows[0].sequences
    assert len({sequence.prompt.tobytes() for sequence in sequences}) == 1
    assert (len(sequences), max(len(s.ids) for s in sequences), len(found.truncated)) == (3, 48, 1)


def test_a_changed_score_or_tie_is_changed_data_only_for_a_ranking():
    rows = [
        THREE | {name: own} for name, own in [("scores", [3, 2, 1]), ("scores", [4, 2, 1]), ("ranks", [1, 2, 3])]
    ]
    rows.append(THREE | {"ranks": [1, 1, 2]})
    for kind, distinct in ((RANKINGS, 4), (PREFERENCES, 1)):
        assert len({fingerprint([row]) for row in report(rows, kind).rows}) == distinct


def test_statistics_and_masks_take_rows_with_any_number_of_candidates():
    pair = {"prompt": "tea", "candidates": ["fish", "rain"], "ranks": [1, 2]}
    tied = SCORED | {"prompt": "maps", "scores": [1, 1, 0]}
    rows = report([SCORED, pair, tied, tied | {"candidates": ["cats", "rain", "fish"]}]).rows
    found = statistics_of(map(summarize, rows), None, "tokens")
    assert found["candidates"] == {"fewest": 2, "most": 3, "pairs": 3 + 1 + 2 + 2, "scored_rows": 3}
    assert found["contradictions"] == [{"line": 2, "of": {"line": 1}}]
    assert found["duplicates"] == [{"line": 4, "of": {"line": 3}}]
    sides = [mask["side"] for mask in masks(rows[1:3], TOKENIZER)]
    assert sides == ["rank 1", "rank 2", "rank 1, score 1", "rank 1, score 1", "rank 3, score 0"]

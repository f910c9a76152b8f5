"""Which of a row's candidates become its answers: the best and the worst, or all of them, best first."""

import math
from statistics import mean
from typing import Any, NamedTuple

from lmbase.data.candidates.ratings import Ratings, UnreadableRating, check_count, number, text_of
from lmbase.data.verdicts.spellings import as_number, spelling
from lmbase.errors import LeftOut, RowError, quoted

TIE = "the candidates tie, so none is better than another"
_CYCLE = "its comparisons go round in a cycle, so the candidates in the cycle tie"
_TRUTHS = {"true": 1.0, "false": 0.0}
ONLY_TWO = "only its best and worst candidates are used (`task: bpo` with `loss.pairs: all` uses them all)"
ONLY_TWO_LABELS = (
    "only its best and worst candidates are used (if they have scores, `data.label_threshold` labels them all)"
)


class Selection(NamedTuple):
    answers: tuple[Any, ...]  # best first
    scores: tuple[float, ...] = ()
    ranks: tuple[int, ...] = ()
    remarks: tuple[str, ...] = ()
    labels: tuple[bool, ...] = ()


def best_and_worst(candidates: list[Any], ratings: Ratings) -> Selection:
    scores = [ratings.sign * number(value, ratings.name) for value in ratings.values]
    if len(scores) != len(candidates):
        raise RowError(f"it has {len(candidates)} candidates, but {len(scores)} scores or ranks")
    ends = scores.index(max(scores)), scores.index(min(scores))
    has_cycle = bool(ratings.compared and ratings.compared.has_cycle)
    if not (pair := ratings.compared.widest_win if ratings.compared else ends) or pair[0] == pair[1]:
        raise LeftOut(_CYCLE if has_cycle else TIE)
    remarks = (ONLY_TWO,) * (len(candidates) > 2) + (_CYCLE,) * has_cycle
    return Selection(tuple(text_of(candidates[at]) for at in pair), tuple(scores[at] for at in pair), (), remarks)


def whole_ranking(candidates: list[Any], ratings: Ratings) -> Selection:
    answers, merits, remarks, are_truths = _ordered(candidates, ratings)
    if compared := ratings.compared:
        remarks += [_CYCLE] * compared.has_cycle
        remarks += ["a tie in its comparisons is broken by its other comparisons"] * compared.breaks_tie
    if merits[0] == merits[-1]:
        raise LeftOut(_CYCLE if _CYCLE in remarks else TIE)
    scores = merits if ratings.are_scores and not are_truths else ()
    return Selection(answers, scores, tuple(map(merits.index, merits)), tuple(remarks))


def by_threshold(candidates: list[Any], ratings: Ratings, threshold: float) -> Selection:
    """Each candidate is good or bad by its own score, so they may all tie."""
    answers, merits, remarks, are_truths = _ordered(candidates, ratings)
    labels = tuple(merit >= (1 if are_truths else threshold) for merit in merits)
    return Selection(answers, remarks=tuple(remarks), labels=labels)


def _ordered(
    candidates: list[Any], ratings: Ratings
) -> tuple[tuple[Any, ...], tuple[float, ...], list[str], bool]:
    check_count(len(candidates))
    if len((found := in_order(candidates, ratings))[0]) < 2:
        raise RowError("it has fewer than two different candidates with both a text and a rating")
    return found


def in_order(
    candidates: list[Any], ratings: Ratings
) -> tuple[tuple[Any, ...], tuple[float, ...], list[str], bool]:
    """The answers and their merits, best first; remarks; and whether the ratings are all true or false.

    Empty and unrated candidates are left out, and equal ones become one with their mean rating.
    """
    if not ratings.values:
        raise RowError(f"the candidates have no {ratings.name}s")
    if len(ratings.values) != len(candidates):
        raise UnreadableRating(
            f"it has {len(candidates)} candidates, but {len(ratings.values)} {ratings.name}s",
            "Give one for each candidate, or null for a candidate that has none.",
        )
    rated, remarks = [], []
    for candidate, value in zip(candidates, ratings.values, strict=True):
        if _is_empty(text := text_of(candidate, may_be_blank=True)):
            remarks.append("an empty candidate is left out")
        elif value is None or not str(value).strip():
            remarks.append(f"a candidate without a {ratings.name} is left out")
        elif type(text) is not int and not isinstance(text, str | list | dict):
            raise RowError(f"a candidate is a {type(text).__name__}, but must be text")
        else:
            rated.append((text, value))
    # True and false say which candidates are better, but not by how much.
    are_truths = ratings.are_scores and all(spelling(value) in _TRUTHS for _, value in rated)
    equal: dict[str, tuple[Any, list[float]]] = {}
    for text, value in rated:
        merit = _TRUTHS[spelling(value)] if are_truths else ratings.sign * _number(value, ratings.name)
        equal.setdefault(_wording(text), (text, []))[1].append(merit)
    if len(equal) < len(rated):
        remarks.append("equal candidates are merged into one, which has their mean rating")
    ordered = sorted(
        ((text, own[0] if len(own) == 1 else mean(own)) for text, own in equal.values()), key=lambda both: -both[1]
    )
    answers, merits = zip(*ordered, strict=True) if ordered else ((), ())
    return answers, merits, list(dict.fromkeys(remarks)), are_truths


def _number(value: Any, name: str) -> float:
    if (found := as_number(value)) is None:
        raise UnreadableRating(
            f"a {name} is {quoted(value, 40)}, not a finite number such as 4.5",
            "Write it as one, with no unit or thousands separator. Or leave it blank (null in JSON) to leave that "
            "candidate out.",
        )
    return found


def _is_empty(answer: Any) -> bool:
    """pandas writes a missing text as NaN."""
    if isinstance(answer, list) and answer and isinstance(last := answer[-1], dict):
        return last.keys() == {"role", "content"} and _is_empty(last["content"])
    if isinstance(answer, float):
        return math.isnan(answer)
    return answer in (None, [], {}) or (isinstance(answer, str) and not answer.strip())


def _wording(answer: Any) -> str:
    """Equal for answers that differ only in the spaces around them, which a chat template removes."""
    if isinstance(answer, list):
        return ascii(list(map(_wording, answer)))
    if isinstance(answer, dict):
        return ascii(sorted((str(key), _wording(value)) for key, value in answer.items()))
    return str(answer).strip()

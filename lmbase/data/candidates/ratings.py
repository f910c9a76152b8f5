"""What a row says about its candidates: scores, ranks, votes, comparisons, or a rating inside each of them."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from lmbase.data.candidates.comparisons import FIRST, SECOND, TIE, Standings, standings
from lmbase.data.messages import structure
from lmbase.data.records import Fields, field_key
from lmbase.errors import InputError, RowError, quoted

RATINGS = ("scores", "ranks", "votes", "comparisons")
MAX_CANDIDATES = 64
# For a candidate that is an object: the keys of its text, and the keys of its rating.
_TEXTS = ("response", "text", "content", "answer", "completion", "output")
_INLINE_RATINGS = ("score", "overall_score", "rating", "reward", "rank")


class UnreadableRating(RowError):
    """Where only the best and the worst candidate are used, its row is dropped. Otherwise it stops the run."""

    def __init__(self, reason: str, fix: str = "Correct it, or remove the row.") -> None:
        super().__init__(reason)
        self.fix = fix


class Ratings(NamedTuple):
    name: str  # what one of them is called
    values: list[Any]  # as the row gives them
    compared: Standings | None = None

    @property
    def sign(self) -> int:
        """Multiplied by this, a higher value is better."""
        return -1 if self.name == "rank" else 1

    @property
    def are_scores(self) -> bool:
        """Whether the difference between two values says how much better one candidate is."""
        return self.name not in ("rank", "vote")


def is_rated(row: Fields) -> bool:
    """A list of candidates without ratings does not say which of them is better."""
    return any(name in row for name in RATINGS) or any(map(_inline_rating, _list_in(row, "candidates")))


def has_scores(row: Fields) -> bool:
    try:
        return ratings_of(row, _list_in(row, "candidates")).are_scores
    except RowError:
        return "scores" in row


def ratings_of(row: Fields, candidates: list[Any]) -> Ratings:
    if "votes" in row:
        votes = [number(vote, "vote") for vote in _cast(row, "votes")]
        if not set(votes) <= set(range(len(candidates) + 1)):
            raise UnreadableRating("a vote is not a candidate's number (counting from 1) or 0 for a tie")
        ties, *counts = (votes.count(own) for own in range(len(candidates) + 1))
        return Ratings("vote", [count if max(counts) > ties else 0 for count in counts])
    for name in ("scores", "ranks"):
        if name in row:
            try:
                return Ratings(name[:-1], structure(row, name, list))
            except RowError as error:
                raise UnreadableRating(str(error), "Write it as a list, such as [4, 2.5, 1].") from error
    if own := next(filter(None, map(_inline_rating, candidates)), None):
        return Ratings(own, [_by_key(candidate).get(own) for candidate in candidates])
    if "comparisons" not in row:
        raise RowError("the candidates have no scores, ranks or votes")
    compared = _compared(row, len(candidates))
    return Ratings("rank", compared.places, compared)


def _compared(row: Fields, count: int) -> Standings:
    check_count(count)
    if not (cast := _cast(row, "comparisons")):
        raise RowError("the candidates have no comparisons")
    outcomes = [number(outcome, "comparison") for outcome in cast]
    if len(outcomes) != (pairs := math.comb(count, 2)):
        raise UnreadableRating(
            f"its {count} candidates make {pairs} pairs, but it has {len(outcomes)} comparisons"
        )
    if not set(outcomes) <= {TIE, FIRST, SECOND} or any(isinstance(outcome, bool) for outcome in cast):
        raise UnreadableRating("a comparison is not 1 (the first is better), 2 (the second is) or 0 (a tie)")
    return standings(outcomes, count)


def check_count(count: int) -> None:
    if count > MAX_CANDIDATES:
        raise RowError(f"it has more than {MAX_CANDIDATES} candidates")


def check_numbering(source: str, rows: Sequence[Fields]) -> None:
    """Votes or comparisons that count the candidates from 0 would reverse every pair."""
    most = max([2, *(len(_list_in(row, "candidates")) for row in rows)])
    for name, last in (("votes", most), ("comparisons", SECOND)):
        cast = {str(vote).strip() for row in rows if name in row for vote in _cast(row, name)}
        if cast & {"0", "0.0"} and not cast & {f"{last}", f"{last}.0"} and (name == "votes" or len(cast) > 1):
            raise InputError(
                f"The {name} of {source} have 0 but never {last}, so they seem to count from 0. Trimtab "
                f"numbers the candidates from 1, and reads 0 as a tie. Add 1 to each {name[:-1]}."
                + " If 0 does mean a tie, give `ranks` instead."
                * (name == "comparisons")
            )


def _cast(row: Fields, name: str) -> list[Any]:
    cast = row[name] if isinstance(row[name], list) else _list_in(row, name) or [row[name]]
    return [vote for vote in cast if vote not in (None, "")]


def _list_in(row: Fields, name: str) -> list[Any]:
    """For checks of a whole file, which ignore a malformed row. That row is dropped later, with its reason."""
    try:
        return list(structure(row, name, list))
    except RowError:
        return []


def _by_key(candidate: Any) -> dict[str, Any]:
    fields = candidate.items() if isinstance(candidate, dict) else ()
    return {field_key(key): value for key, value in fields if value is not None}


def _inline_rating(candidate: Any) -> str | None:
    fields = _by_key(candidate)
    return next((name for name in _INLINE_RATINGS if name in fields), None)


def text_of(candidate: Any, *, may_be_blank: bool = False) -> Any:
    fields = _by_key(candidate)
    if fields and not fields.keys() & set(_TEXTS):
        if may_be_blank and (
            fields.keys() <= set(_INLINE_RATINGS) or set(map(field_key, candidate)) & set(_TEXTS)
        ):
            return None
        raise RowError(f"a candidate has no text under any of the keys {', '.join(_TEXTS)}")
    return next((fields[name] for name in _TEXTS if name in fields), candidate)


def number(value: Any, name: str) -> float:
    try:
        if math.isfinite(found := float(value)):
            return found
    except (TypeError, ValueError, OverflowError):
        pass
    if name in ("vote", "comparison"):
        raise UnreadableRating(
            f"a {name} is {quoted(value, 20)}, not a number",
            "Write 1 where the first candidate wins, 2 where the second does, and 0 for a tie.",
        )
    raise UnreadableRating(f"a {name} is {quoted(value, 20)}, not a number such as 4.5")

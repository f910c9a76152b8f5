"""Several answers to one prompt, with scores, ranks or votes, as the best and the worst of them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from lmbase.data.messages import structure
from lmbase.data.records import field_key
from lmbase.errors import InputError, LeftOut, RowError, quoted

MERITS = ("scores", "ranks", "votes")
_TEXTS = ("response", "text", "content", "answer", "completion", "output")
_OWN_MERITS = {"score": 1, "overall_score": 1, "rating": 1, "reward": 1, "rank": -1}


def are_judged(row: Mapping[str, Any]) -> bool:
    """A bare list does not say which of its answers is better."""
    return any(name in row for name in MERITS) or any(map(_own_merit, _list_in(row, "candidates")))


def _list_in(row: Mapping[str, Any], name: str) -> list[Any]:
    """For a look at a whole file. A row that has no such list is dropped when its turn comes."""
    try:
        return list(structure(row, name, list))
    except RowError:
        return []


def check_votes(source: str, rows: Sequence[Mapping[str, Any]]) -> None:
    """Votes that count the candidates from 0 would reverse every pair."""
    cast = {str(vote).strip() for row in rows if "votes" in row for vote in _votes(row)}
    last = max([2, *(len(_list_in(row, "candidates")) for row in rows)])
    if cast & {"0", "0.0"} and not cast & {f"{last}", f"{last}.0"}:
        raise InputError(
            f"The votes of {source} have 0 but never {last}, so they seem to count from 0. A vote is a "
            "candidate's number from 1, and 0 is a tie. Add 1 to each."
        )


def _votes(row: Mapping[str, Any]) -> list[Any]:
    cast = row["votes"] if isinstance(row["votes"], list) else _list_in(row, "votes") or [row["votes"]]
    return [vote for vote in cast if vote not in (None, "")]


def best_and_worst(row: Mapping[str, Any]) -> tuple[Any, Any]:
    candidates = structure(row, "candidates", list)
    if len(candidates) < 2:
        raise RowError("there are fewer than two candidates")
    merits = _merits(row, candidates)
    if len(merits) != len(candidates):
        raise RowError(f"there are {len(candidates)} candidates, but {len(merits)} scores or ranks")
    if max(merits) == min(merits):
        raise LeftOut("the candidates tie")
    return _said(candidates[merits.index(max(merits))]), _said(candidates[merits.index(min(merits))])


def _merits(row: Mapping[str, Any], candidates: list[Any]) -> list[float]:
    if "votes" in row:
        votes = [_number(vote, "vote") for vote in _votes(row)]
        if not set(votes) <= set(range(len(candidates) + 1)):
            raise RowError("a vote is not a candidate's number from 1, or 0 for a tie")
        ties, *counts = (votes.count(number) for number in range(len(candidates) + 1))
        return [float(count if max(counts) > ties else 0) for count in counts]
    for name, sign in (("scores", 1), ("ranks", -1)):
        if name in row:
            return [sign * _number(value, name[:-1]) for value in structure(row, name, list)]
    if not (own := next(filter(None, map(_own_merit, candidates)), None)):
        raise RowError("the candidates have no scores, ranks or votes")
    return [_OWN_MERITS[own] * _number(_by_key(candidate).get(own), own) for candidate in candidates]


def _by_key(candidate: Any) -> dict[str, Any]:
    return {field_key(key): value for key, value in candidate.items()} if isinstance(candidate, dict) else {}


def _own_merit(candidate: Any) -> str | None:
    fields = _by_key(candidate)
    return next((name for name in _OWN_MERITS if fields.get(name) is not None), None)


def _said(candidate: Any) -> Any:
    fields = _by_key(candidate)
    if fields and not fields.keys() & set(_TEXTS):
        raise RowError(f"a candidate has none of {', '.join(_TEXTS)}")
    return next((fields[name] for name in _TEXTS if name in fields), candidate)


def _number(value: Any, name: str) -> float:
    try:
        if math.isfinite(number := float(value)):
            return number
    except (TypeError, ValueError, OverflowError):
        pass
    raise RowError(f"a {name} is {quoted(value, 20)}, not a number such as 4.5")

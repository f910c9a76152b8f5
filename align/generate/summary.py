"""The metrics of a file of generations, in one pass whose memory does not grow with the file."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import xxhash

from lmbase.data.schemas.generations import DETAILS, ERROR, FINISH_REASONS, LENGTH, STOP
from lmbase.metrics import intervals

_GROUPS, _MOST_LISTED, _MANY_CUT_OFF = 500, 1000, 0.1


def best_of(scores: list[float], count: int) -> float:
    """The expected best of `count` of the scores, taken at random. For scores of 0 and 1 this is pass@k."""
    ways = math.comb(len(scores), count)
    return sum(math.comb(below, count - 1) / ways * score for below, score in enumerate(sorted(scores)))


class _Ratios:
    """Numerators and denominators by group of prompts, which is all that the jackknife needs."""

    def __init__(self) -> None:
        self._first: dict[int, int] = {}
        self._terms = defaultdict[str, Any](lambda: np.zeros((_GROUPS, 2)))

    def group_of(self, prompt: Any) -> int:
        key = xxhash.xxh3_64_intdigest(ascii(prompt).encode())
        if len(self._first) < _GROUPS:
            self._first.setdefault(key, len(self._first))
        return self._first.get(key, key % _GROUPS)

    def add(self, name: str, group: int, values: Iterable[float | None]) -> None:
        if given := [value for value in values if value is not None]:
            self._terms[name][group] += sum(given), len(given)

    def means(self) -> dict[str, float]:
        return {name: float(terms[:, 0].sum() / terms[:, 1].sum()) for name, terms in self._terms.items()}

    def interval(self, name: str) -> list[float] | None:
        sides = [{"reward": terms} for terms in self._terms[name].tolist() if terms[1]]
        found = intervals.estimate("reward", sides, list(map(str, range(len(sides)))))
        return found and found.interval


def summarize(rows: Iterable[Mapping[str, Any]], n: int) -> dict[str, Any]:
    counts, ratios, failed, levels = Counter[str](), _Ratios(), list[dict[str, Any]](), set[float]()
    sizes = sorted({n, *(2**power for power in range(n.bit_length()))})
    for row in rows:
        details = row[DETAILS]
        reasons, texts = details[FINISH_REASONS], [text for text in row["candidates"] if text is not None]
        counts.update(rows=1, unusable_rows=not reasons, unanswered_rows=bool(reasons) and not texts)
        counts.update(candidates=len(texts), cut_off=reasons.count(LENGTH), failed=reasons.count(ERROR))
        counts.update(empty=sum(not text.strip() for text in texts), refused=sum(details.get("refused", ())))
        if ERROR in reasons and len(failed) < _MOST_LISTED:
            place = {key: details[key] for key in ("file", "line") if key in details}
            failed.append(place | {"used_for": "sampling", "reason": details["error"]})
        if not texts:
            continue
        group = ratios.group_of(details["prompt"])
        ratios.add("answer_tokens", group, details["tokens"])
        ratios.add("answer_length", group, map(len, texts))
        ratios.add("stop_rate", group, (reason == STOP for reason in reasons if reason != ERROR))
        ratios.add("distinct_candidates", group, [len({text.strip() for text in texts})] * (n > 1))
        for name, values in details.get("reward_parts", {}).items():
            ratios.add(f"rewards/{name}", group, values)
        scores = [score for score in row.get("scores", ()) if score is not None]
        counts.update(unscored=len(texts) - len(scores) if "scores" in row else 0)
        ratios.add("reward", group, scores)
        levels.update(scores if len(levels) < 2 else ())
        if scores and n > 1:
            ratios.add("best_reward", group, [max(scores)])
            ratios.add("equal_scores", group, [min(scores) == max(scores)])
            for size in sizes:
                ratios.add(f"best of {size}", group, [best_of(scores, min(size, len(scores)))])
    found: dict[str, Any] = ratios.means()
    curve = [[size, found.pop(name)] for size in sizes if (name := f"best of {size}") in found]
    found |= {f"{name}_interval": ratios.interval(name) for name in ("reward", "best_reward") if name in found}
    metrics = {"counts": dict(counts), "eval": found} | ({"best_of_n": curve} if curve else {})
    warnings = list(_warnings(counts, levels))
    return metrics | ({"failed_rows": failed} if failed else {}) | ({"warnings": warnings} if warnings else {})


def _warnings(counts: Mapping[str, int], levels: set[float]) -> Iterator[str]:
    of_all = f"of {counts['candidates']:,} candidates"
    if counts["unusable_rows"]:
        yield f"{counts['unusable_rows']:,} of {counts['rows']:,} rows could not be used, and have no candidates."
    if counts["failed"]:
        yield f"The server failed on {counts['failed']:,} samples, which are null in `candidates`."
    if counts["cut_off"] > _MANY_CUT_OFF * counts["candidates"]:
        yield f"{counts['cut_off']:,} {of_all} were cut off. For whole answers, raise `generation.max_new_tokens`."
    if counts["refused"]:
        yield f"{counts['refused']:,} {of_all} are refusals. Only a low score keeps them out of training."
    if counts["empty"]:
        yield f"{counts['empty']:,} {of_all} are empty. Training leaves them out."
    if counts["unscored"]:
        yield f"The reward gave no score to {counts['unscored']:,} {of_all}. Training leaves them out."
    if len(levels) == 1 and counts["candidates"] > 1:
        yield f"Every score is {levels.pop():g}, so the reward tells no candidate from another. Read the samples."

"""The sets of few-shot examples that the inner loop chooses among."""

import random
from collections.abc import Sequence
from itertools import zip_longest

from lmbase.tasks.metrics import Case
from prompts.splits import Split

SETS = 8


def candidate_sets(split: Split, size: int, generator: random.Random) -> list[tuple[Case, ...]]:
    """Up to `SETS` random ones. Each covers the targets evenly, since a model favours the labels that it sees."""
    rows, sets = split.possible_examples, {}
    for _ in range(SETS):
        by_target: dict[str, list[Case]] = {}
        for case in generator.sample(rows, len(rows)):
            by_target.setdefault(case.targets[0], []).append(case)
        chosen = [case for group in zip_longest(*by_target.values()) for case in group if case][:size]
        generator.shuffle(chosen)
        sets[tuple(map(id, chosen))] = tuple(chosen)
    return list(sets.values())


def describe(examples: Sequence[Case]) -> str:
    """The text of a set in the lineage."""
    lines = (f"{' '.join(dict.fromkeys(case.slots.values()))} -> {case.targets[0]}" for case in examples)
    return "\n".join(lines) or "No examples."

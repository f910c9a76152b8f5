"""Timings of contenders that take turns, so that a slow minute of the machine does not fall on one alone."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from statistics import median

REPEATS = 3


def in_turns(measure, names, options):
    """Each contender's results from `options.repeats` rounds. Every run has a fresh process."""
    results = {name: [] for name in names}
    for name in [*results] * options.repeats:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            results[name].append(pool.submit(measure, name, options).result())
    return results


def ratio(numerators, denominators):
    """The median of the rounds' ratios, and their range."""
    ratios = [above / below for above, below in zip(numerators, denominators, strict=True)]
    return f"{median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"

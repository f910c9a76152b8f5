"""Timings of contenders that take turns, so that a slow minute of the machine does not fall on one alone."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from statistics import median

REPEATS = 3


def in_fresh_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def in_turns(measure, names, options):
    """Each contender's results from `options.repeats` rounds. Every run has a fresh process."""
    results = {name: [] for name in names}
    for name in [*results] * options.repeats:
        results[name].append(in_fresh_process(measure, name, options))
    return results


def by_measure(results):
    """Where a run returns several measures: for each measure, each contender's values."""
    count = len(next(iter(results.values()))[0])
    return [{name: [run[at] for run in runs] for name, runs in results.items()} for at in range(count)]


def ratio(numerators, denominators):
    """The median of the rounds' ratios, and their range."""
    ratios = [above / below for above, below in zip(numerators, denominators, strict=True)]
    return f"{median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"

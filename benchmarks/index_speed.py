"""Rows indexed per second vs LoGra, and a query's time and memory over a million indexed rows.

python -m benchmarks.index_speed CORPUS.jsonl ATTRIBUTION_RUN

The run gives the trained encoder. The million rows have random vectors, which take as long to search as any.
"""

import argparse
import multiprocessing
import random
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median
from unittest.mock import patch

import numpy as np

import trimtab
from attribution.encoder.network import Encoder
from benchmarks.alternating import REPEATS, ratio
from benchmarks.corpora import read_rows, write_rows


def ask(run, queries):
    """In a process of its own, so that the peak memory is that of loading and asking."""
    attributor, times = trimtab.Attributor.load(run), []
    for query in queries:
        started = time.perf_counter()
        attributor.explain([query])
        times.append(time.perf_counter() - started)
    return times, int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("encoder", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--rows", type=int, default=200)
    parser.add_argument("--indexed", type=int, default=1_000_000)
    options = parser.parse_args()

    rows = random.Random(0).sample(read_rows(options.corpus), 8 + REPEATS * options.rows)
    with tempfile.TemporaryDirectory() as name:
        folder, attributors = Path(name), {}
        data = {"train": write_rows(folder / "first.jsonl", rows[:8])}
        methods = {"logra": {"model": options.model}, "airrep": {"encoder": options.encoder}}
        for method, settings in methods.items():
            recipe = {"task": "attribution", "method": method, "data": data, "output": folder / method}
            attributors[method] = trimtab.Attributor.load(trimtab.run(recipe | settings))
            attributors[method].scores(rows[:8])  # Warms up.
        rates = {method: [] for method in methods}
        for turn in range(REPEATS):
            file = write_rows(folder / f"more-{turn}.jsonl", rows[8 + turn :: REPEATS])
            for method, attributor in attributors.items():
                started = time.perf_counter()
                rates[method].append(attributor.add(file) / (time.perf_counter() - started))
        for method, own in rates.items():
            print(f"{method}: {median(own):.1f} rows per second")
        print(f"AirRep is {ratio(rates['airrep'], rates['logra'])} LoGra", flush=True)

        width, draw = (
            trimtab.AirRep.from_pretrained(options.encoder).encode(rows[:1]).shape[1],
            np.random.default_rng(0),
        )
        many = write_rows(
            folder / "many.jsonl",
            ({"prompt": f"Question {number}", "completion": "An answer"} for number in range(options.indexed)),
        )
        with patch.object(Encoder, "embed", lambda _, answers, done: draw.random((len(answers), width), "f")):
            attributors["airrep"].add(many)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
            times, peak = child.submit(ask, folder / "airrep", rows[:9]).result()
        print(
            f"A query over {options.indexed:,} more rows: the first {times[0]:.2f} s, "
            f"the median {median(times):.2f} s, in {peak / 1e9:.2f} GB"
        )


if __name__ == "__main__":
    main()

"""The time of an audit at several sizes of corpus, which should grow linearly.

    python -m benchmarks.audit_speed PAIRS.jsonl

Each row joins two random rows of the file, so that nearly all are different. They are indexed with TF-IDF.
"""

import argparse
import random
import resource
import tempfile
import time
from pathlib import Path

import trimtab
from benchmarks.corpora import read_rows, write_rows

FIELDS = {
    "pairs": {"prompt": "instruction", "chosen": "chosen", "rejected": "rejected"},
    "completions": {"prompt": "instruction", "completion": "chosen"},
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("pairs", type=Path, help="rows with `instruction`, `chosen` and `rejected`")
    parser.add_argument("--sizes", type=int, nargs="+", default=[10_000, 30_000, 100_000])
    options = parser.parse_args()

    real, draw = read_rows(options.pairs), random.Random(0)
    for kind, fields in FIELDS.items():
        for size in options.sizes:
            joined = (draw.sample(real, 2) for _ in range(size))
            rows = ({ours: " ".join(row[own] for row in two) for ours, own in fields.items()} for two in joined)
            with tempfile.TemporaryDirectory() as name:
                data = {"train": write_rows(Path(name, "corpus.jsonl"), rows)}
                run = trimtab.run(
                    {"task": "attribution", "method": "tfidf", "data": data, "output": f"{name}/why"}
                )
                attributor, started = trimtab.Attributor.load(run), time.perf_counter()
                attributor.audit()
                seconds = time.perf_counter() - started
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
            print(f"{size:,} {kind}: {1000 * seconds / size:.2f} ms per row; {peak:.1f} GB so far", flush=True)


if __name__ == "__main__":
    main()

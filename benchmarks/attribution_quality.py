"""The LDS of AirRep, its ablations and the baselines, on fine-tunes that Trimtab did not make.

python -m benchmarks.attribution_quality FOLDER --output runs/lds

FOLDER has train.jsonl, test.jsonl and lds.jsonl, whose lines give a `train_subset` and each query's `test_loss`.
Only train.jsonl is learned from.
"""

import argparse
from pathlib import Path

import numpy as np

import trimtab
from attribution.labels.lds import compare
from benchmarks.corpora import MODEL, TUNING, read_rows


def variants(subsets):
    """The labels and the gradients are made once, and found in the cache after that."""
    labelled = {"labels": {"subsets": subsets}, "train": TUNING}
    unlabelled = labelled | {"labels": {"subsets": 0}}
    return {
        "airrep": labelled,
        "blend": labelled | {"fit": {"blend": True}},
        "linear-head": labelled | {"fit": {"head": "linear"}},
        "no-labels": unlabelled,
        "no-labels-no-words": unlabelled | {"fit": {"words": 0.0}},
        "no-labels-all-layers": unlabelled | {"fit": {"layers": 6}},
        "paper-frozen": labelled | {"fit": {"style": "paper", "train_base": False}},
        **{method: {"method": method} for method in ("logra", "tfidf", "untrained", "random")},
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--subsets", type=int, default=12)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--output", type=Path, default=Path("runs/lds"))
    parser.add_argument("--variants", nargs="+", default=list(variants(0)))
    parser.add_argument("--peers", type=Path, nargs="*", default=[], help=".npy files of [queries, rows] scores")
    options = parser.parse_args()

    answers = read_rows(options.folder / "lds.jsonl")
    groups, losses = [a["train_subset"] for a in answers], np.array([a["test_loss"] for a in answers]).T
    predictions = {}
    for name in options.variants:
        settings = variants(options.subsets)[name]
        recipe = {"task": "attribution", "model": options.model, "data": {"train": options.folder / "train.jsonl"}}
        run = trimtab.run(recipe | settings | {"output": options.output / name})
        predictions[name] = trimtab.Attributor.load(run).group_scores(options.folder / "test.jsonl", groups)
        print(f"{name}: {run.metrics['verdict']}", flush=True)
    predictions |= {file.stem: np.load(file)[:, groups].sum(-1) for file in options.peers}
    for name, result in compare(predictions, losses).items():
        line = "{:<22} {:5.1f} ({:.1f} to {:.1f})".format(name, result["lds"], *result["interval"])
        if "lead" in result:
            line += "   AirRep leads by {:.1f} ({:.1f} to {:.1f})".format(result["lead"], *result["lead_interval"])
        print(line)


if __name__ == "__main__":
    main()

"""Corrupts a tenth of a corpus, and measures how well `trimtab audit` finds those rows, beside ranking by loss.

    python -m benchmarks.audit_quality flipped FOLDER --retrain
    python -m benchmarks.audit_quality swapped FOLDER --retrain

FOLDER has train.jsonl and test.jsonl of preference pairs. For `swapped`, each row also has an `output`, and the
corrupted rows exchange those. `--retrain` adds the baseline, which needs a fine-tune on the corrupted corpus, and
then trains on the cleaned copy and on a copy without as many random rows.
"""

import argparse
import random
from pathlib import Path

from sklearn.metrics import roc_auc_score

import trimtab
from attribution.counts import worst_rows
from benchmarks.corpora import MODEL, TUNING, fine_tuning, measured, read_rows, write_rows
from trimtab.commands.comparing import compare

TASKS = {"flipped": "bpo", "swapped": "sft"}
METHODS = {
    "airrep": {"model": MODEL, "labels": {"subsets": 0}, "train": TUNING},
    "untrained": {"method": "untrained"},
    "tfidf": {"method": "tfidf"},
}


def rows_of(kind, file):
    unused = ("output",) if kind == "flipped" else ("chosen", "rejected")
    return [{key: value for key, value in row.items() if key not in unused} for row in read_rows(file)]


def corrupted(kind, rows, seed):
    bad = random.Random(seed).sample(range(len(rows)), len(rows) // 10)
    changed = list(rows)
    for at, other in zip(bad, bad[1:] + bad[:1], strict=True):
        row = rows[at]
        flip = kind == "flipped"
        changed[at] = row | (
            {"chosen": row["rejected"], "rejected": row["chosen"]} if flip else {"output": rows[other]["output"]}
        )
    return changed, set(bad)


def auc(scores, bad):
    return roc_auc_score([number in bad for number in scores], list(scores.values()))


def loss_baseline(task, corpus, seed, folder):
    """Each row's loss after training on the corrupted corpus. For a pair, it falls as the reward margin rises."""
    run = measured(fine_tuning(task, corpus, corpus, seed), folder)
    results = {row["line"] - 1: row["model"] for row in read_rows(run.path / "rows.jsonl")}
    if task == "bpo":
        return {number: -own["log_ratio_margin"][0] for number, own in results.items()}
    return {number: own["loss"][0] / own["loss"][1] for number, own in results.items()}


def retrain(task, rows, dropped, held_out, seed, folder):
    copies = {"random": random.Random(f"{seed} drop").sample(range(len(rows)), len(dropped)), "cleaned": dropped}
    runs = []
    for name, gone in copies.items():
        kept = write_rows(folder / f"{name}.jsonl", [row for at, row in enumerate(rows) if at not in gone])
        runs.append(measured(fine_tuning(task, kept, held_out, seed), folder / name))
        print(name, {key: value for key, value in runs[-1].metrics["eval"].items() if "interval" not in key})
    for metric in compare([run.path for run in runs])["figures"]:
        print(f"  {metric['label']}, cleaned minus random: {metric['differences'][0]}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("kind", choices=list(TASKS))
    parser.add_argument("folder", type=Path)
    parser.add_argument("--methods", nargs="+", choices=list(METHODS), default=list(METHODS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--retrain", action="store_true", help="with the first method's audit")
    parser.add_argument("--output", type=Path, default=Path("runs/audit"))
    options = parser.parse_args()

    for seed in options.seeds:
        folder, task = options.output / f"{options.folder.name}-{options.kind}-{seed}", TASKS[options.kind]
        rows, bad = corrupted(options.kind, rows_of(options.kind, options.folder / "train.jsonl"), seed)
        corpus, suspects = write_rows(folder / "corpus.jsonl", rows), []
        for method in options.methods:
            recipe = {"task": "attribution", "data": {"train": corpus}, "seed": seed, "output": folder / method}
            found = trimtab.Attributor.load(trimtab.run(recipe | METHODS[method])).audit()
            suspects.append(worst_rows(found["rows"], "auto"))
            score = auc({row["row"]: row["score"] for row in found["rows"]}, bad)
            caught = f"{len(bad & set(suspects[-1]))} of the {len(bad)} corrupted rows are suspects"
            print(f"seed {seed} {method}: AUC {score:.3f}; {caught}. {found['verdict']}", flush=True)
        if options.retrain:
            print(f"seed {seed} loss: AUC {auc(loss_baseline(task, corpus, seed, folder / 'loss'), bad):.3f}")
            held_out = write_rows(folder / "test.jsonl", rows_of(options.kind, options.folder / "test.jsonl"))
            retrain(task, rows, suspects[0], held_out, seed, folder)


if __name__ == "__main__":
    main()

"""Writes the scores of bergson's TrackStar for `attribution_quality`, which takes them as `--peers`.

    pip install --no-deps bergson==2.5.1  # and then its dependencies, except torch, torchvision and torchaudio
    python -m benchmarks.trackstar_scores FOLDER runs/trackstar.npy

It gets the tokens and the loss mask of the benchmark's fine-tunes.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from bergson.data import load_scores
from transformers import AutoTokenizer

from benchmarks.corpora import MODEL, read_rows, write_rows


def tokenized(file, tokenizer):
    for row in read_rows(file):
        prompt, answer = (
            tokenizer.encode(row["prompt"]),
            [*tokenizer.encode(row["completion"]), tokenizer.eos_token_id],
        )
        yield {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("scores", type=Path)
    options, passed_on = parser.parse_known_args()

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    with tempfile.TemporaryDirectory() as name:
        train, test = (
            write_rows(Path(name, own), tokenized(options.folder / own, tokenizer))
            for own in ("train.jsonl", "test.jsonl")
        )
        flags = ["--model", MODEL, "--data.dataset", train, "--query.dataset", test, "--token_batch_size", "1024"]
        # TrackStar scores by cosine. 108 queries are too few to estimate a second moment of their own.
        flags += ["--unit_normalize", "true", "--mix_hessians", "false", *passed_on]
        subprocess.run([sys.executable, "-m", "bergson", "trackstar", f"{name}/run", *flags], check=True)
        np.save(options.scores, np.array(load_scores(Path(name, "run", "scores"))[:]).T)


if __name__ == "__main__":
    main()

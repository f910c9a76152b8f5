"""`trimtab check` beside TRL's preparation of the same pairs: whole commands, their time and peak memory.

python benchmarks/check_speed.py PAIRS.jsonl --rows 100000
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path

TRL = """
import sys, datasets, transformers, trl
file, model, processes, folder = sys.argv[1:]
tokenizer = transformers.AutoTokenizer.from_pretrained(model)
# Preparing rows takes no weights, so a tiny model stands in and keeps their loading off TRL's clock.
config = transformers.LlamaConfig(hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1)
policy, reference = (transformers.LlamaForCausalLM(config) for _ in range(2))
rows = datasets.load_dataset("json", data_files=file, split="train", cache_dir=folder)
args = trl.DPOConfig(folder, use_cpu=True, bf16=False, dataset_num_proc=int(processes) or None)
trl.DPOTrainer(policy, reference, args, train_dataset=rows, processing_class=tokenizer)
"""


def write_rows(source, count, path):
    """The file over and over, with a number in each prompt, so that no row is the same as another."""
    rows = [json.loads(line) for line in source.read_text(encoding="utf-8").splitlines()]
    with path.open("w", encoding="utf-8") as file:
        for number, row in enumerate(islice(cycle(rows), count)):
            prompt = row["prompt"].replace("Human:", f"Human: ({number})", 1)
            file.write(json.dumps(row | {"prompt": prompt}) + "\n")
    return path


def measure(name, *command):
    started = time.monotonic()
    with tempfile.TemporaryFile() as errors:
        process = subprocess.Popen([sys.executable, *map(str, command)], stdout=subprocess.DEVNULL, stderr=errors)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            errors.seek(0)
            sys.exit(errors.read().decode())
    seconds = time.monotonic() - started
    print(f"{name:<34} {seconds:6.1f} s  {usage.ru_maxrss * 1024 / 1e9:.2f} GB", flush=True)
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("pairs", type=Path)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as name:
        folder, ours = Path(name), []
        recipe = folder / "recipe.yaml"
        recipe.write_text(json.dumps({"task": "bpo", "model": options.model, "output": "run"}))
        for count in (options.rows // 10, options.rows):
            file = write_rows(options.pairs, count, folder / f"{count}.jsonl")
            ours.append(measure(f"check, {count:,} rows", "-m", "trimtab", "check", recipe, f"data.train={file}"))
        theirs = min(
            measure(
                f"TRL, dataset_num_proc={processes or None}",
                "-c",
                TRL,
                file,
                options.model,
                processes,
                folder / str(processes),
            )
            for processes in (0, os.cpu_count())
        )
    print(f"check has {theirs / ours[1]:.2f}x TRL's speed, and takes {ours[1] / ours[0]:.1f}x for 10x the rows")


if __name__ == "__main__":
    main()

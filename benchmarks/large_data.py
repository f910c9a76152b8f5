"""A training run's start on a large file of chats: its time on the data, and its memory up to the first step.

    python -m benchmarks.large_data ANSWERS.jsonl --rows 1000000

Each chat has `--exchanges` of the file's prompts and answers. The model has SmolLM2's tokenizer and tiny random
weights, so the memory is that of the libraries and the data. TRL's `SFTTrainer` prepares a tenth of the rows in
turns with Trimtab, with one process per core. It reads Linux's /proc.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from itertools import count
from pathlib import Path

import psutil

from benchmarks import alternating

OURS = """
import os, sys, time, align.training_inputs, align.training_job, trimtab
from align.training.trainer import PackedTrainer
from align.training_job import TrainingJob
spent = 0
def timed(function):
    def call(*args, **kwargs):
        global spent
        started, result = time.monotonic(), function(*args, **kwargs)
        spent += time.monotonic() - started
        return result
    return call
align.training_inputs.open_sources = timed(align.training_inputs.open_sources)
align.training_job.render_splits = timed(align.training_job.render_splits)
align.training_job.show = timed(align.training_job.show)
PackedTrainer.log = lambda *args: (print(spent, flush=True), os._exit(0))  # after the first step
file, model, output = sys.argv[1:]
data = {"train": file, "eval_limit": 20}  # Scoring held-out rows is not what is measured.
trimtab.run({"task": "sft", "model": model, "data": data, "lora": {"r": 4}, "output": output})
"""
TRL = """
import os, sys, time, datasets, trl
file, model, output = sys.argv[1:]
args = trl.SFTConfig(output, use_cpu=True, bf16=False, dataset_num_proc=os.cpu_count())
trainer, started = trl.SFTTrainer, time.monotonic()
trainer(model, args, train_dataset=datasets.load_dataset("json", data_files=file, split="train", cache_dir=output))
print(time.monotonic() - started)
"""


def chat(rows, exchanges, number):
    turns = []
    for row in random.Random(number).choices(rows, k=exchanges):
        # The number keeps each turn from being the same as any other, which a cache would notice.
        prompt, answer = (f"({number}.{len(turns)}) {text}" for text in row)
        turns += [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]
    return turns


def measure(name, script, *arguments):
    """Memory is the peak of the main process's resident set, plus what each worker does not share with it."""
    peak, started = 0, time.monotonic()
    with tempfile.TemporaryFile() as errors:
        command = [sys.executable, "-c", script, *map(str, arguments)]
        with psutil.Popen(command, stdout=subprocess.PIPE, stderr=errors) as process:
            while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
                with suppress(psutil.Error):
                    workers = sum(child.memory_full_info().uss for child in process.children())
                    peak = max(peak, process.memory_info().rss + workers)
                time.sleep(1)
            if ended[1]:
                errors.seek(0)
                sys.exit(errors.read().decode())
            seconds = float(process.stdout.read().split()[-1])
    peak, whole = max(peak, ended[2].ru_maxrss * 1024) / 1e9, time.monotonic() - started
    print(f"{name:<32} {seconds:7.1f} s on the data, {whole:7.1f} s in all, {peak:.2f} GB", flush=True)
    return seconds


def save_model(name, folder):
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

    (tokenizer := AutoTokenizer.from_pretrained(name)).save_pretrained(folder)
    shape = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **shape)).save_pretrained(folder)
    return tokenizer


def time_turns(tokenizer, rows):
    from lmbase.data.layouts import conversation
    from lmbase.data.rendering import Renderer
    from lmbase.data.templates import Template

    def seconds(turns, max_length):
        renderer, chats = Renderer(Template(tokenizer), max_length), [chat(rows, turns // 2, n) for n in range(30)]
        started = time.process_time()
        for own in chats:
            renderer.render(1, conversation(own))
        return (time.process_time() - started) / len(chats)

    for turns, max_length in ((4, None), (16, None), (48, None), (48, 1024)):
        short, long = (min(seconds(own, max_length) for _ in range(3)) for own in (turns, 10 * turns))
        print(
            f"{10 * turns} turns, max_length {max_length}: {long * 1e3:.1f} ms, {long / short:.1f}x {turns} turns"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("answers", type=Path, help="JSONL whose first two fields are a prompt and its answer")
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--exchanges", type=int, default=1)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    rows = [list(json.loads(line).values())[:2] for line in options.answers.read_text("utf-8").splitlines()]

    with tempfile.TemporaryDirectory() as name:
        folder, outputs = Path(name), count()
        time_turns(save_model(options.model, model := folder / "model"), rows)

        def write(size):
            with (file := folder / f"{size}.jsonl").open("w", encoding="utf-8") as lines:
                chats = (chat(rows, options.exchanges, number) for number in range(size))
                lines.writelines(json.dumps({"messages": own}) + "\n" for own in chats)
            print(f"{size:,} rows are {file.stat().st_size / 1e9:.2f} GB")
            return file

        def start(name, script, file, *, keeps_cache=False):
            output = folder / f"run{next(outputs)}"
            if not keeps_cache:
                os.environ["TRIMTAB_CACHE"] = f"{output}-cache"
            return measure(name, script, file, model, output)

        small, times = write(options.rows // 10), {"First start": [], "TRL": []}
        for _ in range(alternating.REPEATS):
            for (name, own), script in zip(times.items(), (OURS, TRL), strict=True):
                own.append(start(name, script, small))
        print(f"The first start has {alternating.ratio(times['TRL'], times['First start'])} TRL's speed")
        start("First start", OURS, large := write(options.rows))
        start("Second start", OURS, large, keeps_cache=True)


if __name__ == "__main__":
    main()

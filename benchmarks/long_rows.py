"""One long row on the packed path, beside the padded path: the time and memory of a LoRA training pass.

    python -m benchmarks.long_rows

The model has two of SmolLM2-135M's layers, with random weights, and an answer is the last eighth of its row. Each
pass runs in a fresh process, and its memory is the growth of that process's peak.
"""

import argparse
import resource
import time
from functools import partial
from statistics import median

from benchmarks import alternating


def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024  # Linux counts in KiB.


def measure(length, answers, packing, options):
    import numpy as np
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    from benchmarks.gpu.made_up import config_of
    from lmbase import heap
    from lmbase.data.rows import Tokens
    from lmbase.models.fourbit import import_bitsandbytes
    from lmbase.scoring.scorer import Scorer

    import_bitsandbytes()
    heap.release_when_freed(2**20)  # The peak is then that of live tensors, whatever gaps malloc would leave.
    model = AutoModelForCausalLM.from_config(config_of("135M model", num_hidden_layers=options.layers))
    scorer = Scorer(get_peft_model(model, LoraConfig(r=16, target_modules="all-linear")).train(), packing=packing)
    ids = np.random.default_rng(0).integers(model.config.vocab_size, size=(answers, length), dtype=np.int32)
    scored = np.arange(length) >= length - length // 8
    ids[:, ~scored] = ids[0, ~scored]
    before, started = peak(), time.perf_counter()
    with scorer.engaged():
        torch.cat(scorer([Tokens(row, scored) for row in ids])).sum().backward()
    return time.perf_counter() - started, (peak() - before) / 1e9


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--lengths", type=int, nargs="+", default=[4096, 16384])
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=alternating.REPEATS)
    options = parser.parse_args()
    for length in options.lengths:
        for name, answers in (("one answer", 1), ("a pair", 2)):
            runs = alternating.in_turns(partial(measure, length, answers), ("packed", "padded"), options)
            times, peaks = alternating.by_measure(runs)
            print(
                f"{length:,} tokens, {name}: {alternating.ratio(*times.values())} the padded path's time, and "
                f"{median(peaks['packed']):.2f} GB, which is {alternating.ratio(*peaks.values())} its memory",
                flush=True,
            )


if __name__ == "__main__":
    main()

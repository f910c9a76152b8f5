"""The peak memory of each of two CPU processes under FSDP, beside that of one process with the same steps.

    python -m benchmarks.fsdp_memory

Each job is a whole `trimtab run` of the demo's rows: loading, two steps with a checkpoint after each, the held-out
rows, samples and the final save. A peak is of resident memory, minus what the process held after its imports.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

WAYS = {
    "SFT, all weights": {"task": "sft", "loss": None, "lora": None, "train.learning_rate": 1e-5},
    "BPO, all weights": {"lora": None, "train.learning_rate": 1e-6},
    "BPO, LoRA": {},
}
STEP_ROWS = 4


def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024  # Linux counts in KiB.


def work(folder, overrides):
    import align.training_job  # noqa: F401
    import trimtab
    from lmbase.models.fourbit import import_bitsandbytes

    import_bitsandbytes()
    imports = peak()
    trimtab.run("demo", json.loads(overrides) | {"output": f"{folder}/run"})
    Path(folder, f"{os.environ.get('RANK', 0)}.peak").write_text(str(peak() - imports))


def peaks(model, way, processes):
    overrides = {"model": model, "data.limit": 2 * STEP_ROWS, "data.eval_limit": 4, "train.fsdp": processes > 1}
    overrides |= {"train.num_train_epochs": 1, "train.per_device_train_batch_size": STEP_ROWS // processes}
    overrides |= {"train.save_steps": 1, "train.warmup_steps": 0, "samples": {"count": 1, "max_new_tokens": 4}}
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run(
            [sys.executable, *torchrun * (processes > 1), __file__, "--work", folder, json.dumps(overrides | way)],
            env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "TRIMTAB_CACHE": folder},
            capture_output=True,
            text=True,
        )
        if done.returncode:
            sys.exit(done.stderr)
        return [int(file.read_text()) for file in sorted(Path(folder).glob("*.peak"))]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--only", nargs="+", choices=WAYS)
    parser.add_argument("--work", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.work:
        return work(*options.work)
    for name in options.only or WAYS:
        [one], two = (peaks(options.model, WAYS[name], processes) for processes in (1, 2))
        shares = " and ".join(f"{own / 1e9:.2f} GB ({own / one:.2f}x)" for own in two)
        print(f"{name}: one process {one / 1e9:.2f} GB; two processes {shares}", flush=True)
    return None


if __name__ == "__main__":
    main()

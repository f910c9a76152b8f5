"""The peak memory of `trimtab export`, beside peft's `merge_and_unload`. Both merge a LoRA adapter in fp32.

    python -m benchmarks.export_memory

Resident memory includes the pages of the checkpoint's files, which the system can drop. Private memory does not.
"""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.alternating import in_fresh_process

PEFT = """
import sys, torch, peft
model = peft.AutoPeftModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
model.merge_and_unload().save_pretrained(sys.argv[2])
"""


def train(model, folder):
    import trimtab

    short = {"data.limit": 1, "data.eval_limit": 1, "train.max_steps": 1, "samples": {"count": 0}}
    trimtab.run("demo", short | {"task": "sft", "loss": None, "model": model, "output": folder})


def peaks(*arguments):
    """Of resident and of private memory, in GB. It reads Linux's /proc."""
    found = {"VmHWM": 0, "RssAnon": 0}
    with subprocess.Popen([sys.executable, *arguments]) as process:
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text()
            for key, size in re.findall(rf"({'|'.join(found)}):\s+(\d+) kB", status):
                found[key] = max(found[key], int(size) * 1024 / 1e9)
            time.sleep(0.02)
    if process.returncode:
        sys.exit(process.returncode)
    return found.values()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        in_fresh_process(train, options.model, run := f"{folder}/run")
        ours = peaks("-m", "trimtab", "export", run, "--to", f"{folder}/ours")
        theirs = peaks("-c", PEFT, f"{run}/model", f"{folder}/theirs")
    for name, own, other in zip(("Resident", "Private"), ours, theirs, strict=True):
        print(f"{name} memory: {own:.2f} GB, and peft's {other:.2f} GB ({own / other:.2f}x)")


if __name__ == "__main__":
    main()

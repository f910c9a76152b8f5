"""The cosine of each linear layer's weight gradient with fp32's, for every HALO scheme and for torchao's INT8.

    python -m benchmarks.halo_gradients CHATS.jsonl

The rows' `messages`, or each `question` and `answer`, are joined into texts of 512 tokens.
Every token carries loss.
"""

import argparse
import copy
import json
import logging
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean
from unittest.mock import patch

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from trimtab import HaloConfig, apply_halo

LENGTH = 512
SCHEMES = {
    "INT8 (default: rows, level 1)": {},
    "INT8, onednn_narrow": {"kernel": "onednn_narrow"},
    "INT8, onednn_7bit": {"kernel": "onednn_7bit"},
    "INT8, level 0": {"level": 0},
    "INT8, level 2": {"level": 2},
    "INT8, tensors, level 0": {"scaling": "tensor", "level": 0},
    "INT8, tensors, level 1": {"scaling": "tensor", "level": 1},
    "INT8, tensors, level 2 (paper)": {"scaling": "tensor"},
    "FP8 (default: rows, level 0)": {"format": "fp8"},
    "FP8, level 1": {"format": "fp8", "level": 1},
    "FP8, tensors, level 0 (paper)": {"format": "fp8", "scaling": "tensor"},
    "FP6 (default: rows, level 1)": {"format": "fp6"},
    "FP6, level 2": {"format": "fp6", "level": 2},
    "FP6, tensors, level 1 (paper)": {"format": "fp6", "scaling": "tensor"},
}


def with_torchao(model):
    # Seeing Triton, it would take its GPU kernel; without, it multiplies with `torch._int_mm`.
    with patch("torch.utils._triton.has_triton", return_value=False):
        from torchao.prototype.quantized_training import Int8MixedPrecisionTrainingConfig
        from torchao.quantization import quantize_
    quantize_(model.base_model, Int8MixedPrecisionTrainingConfig(module_swap=True))
    return model


def texts_of(row):
    return [turn["content"] for turn in row["messages"]] if "messages" in row else [row["question"], row["answer"]]


def gradients(model, ids):
    loss = model(input_ids=ids[None], labels=ids[None], use_cache=False).loss
    weights = [layer.weight for layer in model.base_model.modules() if isinstance(layer, torch.nn.Linear)]
    return loss.item(), torch.autograd.grad(loss, weights)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--texts", type=int, default=3)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--only", default="", help="a part of the names of the schemes to run")
    options = parser.parse_args()
    logging.getLogger("quant").setLevel(logging.ERROR)

    rows = map(json.loads, options.data.read_text(encoding="utf-8").splitlines())
    text = "\n\n".join(part for row in rows for part in texts_of(row))
    ids = AutoTokenizer.from_pretrained(options.model).encode(text, verbose=False)
    texts = torch.tensor(ids[: options.texts * LENGTH]).view(-1, LENGTH)
    plain = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    truths = [gradients(plain, ids) for ids in texts]
    print(f"{'':<32} loss   mean   worst\n{'fp32':<32} {fmean(loss for loss, _ in truths):.3f}")

    def report(name, model):
        losses, cosines = [], []
        for ids, (_, true) in zip(texts, truths, strict=True):
            loss, found = gradients(model, ids)
            losses.append(loss)
            for ours, theirs in zip(found, true, strict=True):
                cosines.append(torch.cosine_similarity(ours.flatten().double(), theirs.flatten(), dim=0).item())
        print(f"{name:<32} {fmean(losses):.3f}  {fmean(cosines):.3f}  {min(cosines):.3f}", flush=True)

    for name, settings in SCHEMES.items():
        if options.only in name:
            report(name, apply_halo(copy.deepcopy(plain), HaloConfig(**settings)))
    if find_spec("torchao"):
        report(f"torchao {version('torchao')} INT8", with_torchao(copy.deepcopy(plain)))


if __name__ == "__main__":
    main()

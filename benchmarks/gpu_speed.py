"""HALO beside BF16, and packed BPO beside the padded path, on random weights. It needs no network.

    python benchmarks/gpu_speed.py

Each figure is one forward and backward pass, with the weights in BF16. torchao and TRL take part if installed.
`--tiny` shrinks every size, to try the script itself, on a CPU if need be.
"""

import argparse
import gc
import logging
import math
import re
import sys
import tempfile
from functools import partial
from importlib.util import find_spec

import numpy as np
import torch
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

from lmbase.data.rows import Row, Tokens, sequences_of
from lmbase.fourbit import import_bitsandbytes
from lmbase.scoring.scorer import Scorer
from quant import HaloConfig, apply_halo
from quant.timing import seconds

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
KEYS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
SHAPES = {"8B block": (4096, 14336, 1, 32, 8), "1B model": (2048, 8192, 16, 32, 8), "tiny": (64, 128, 1, 2, 1)}


def llama(shape, vocabulary):
    torch.manual_seed(0)
    config = LlamaConfig(**dict(zip(KEYS, SHAPES[shape], strict=True)), vocab_size=vocabulary)
    config.tie_word_embeddings = True
    with DEVICE:
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()


def with_torchao(model, format):
    from torchao.float8 import convert_to_float8_training
    from torchao.prototype.quantized_training import Int8MixedPrecisionTrainingConfig
    from torchao.quantization import quantize_

    if format == "int8":
        quantize_(model.model, Int8MixedPrecisionTrainingConfig(module_swap=True))
    else:
        convert_to_float8_training(model.model)
    return model


def compiled(model):
    torch.compiler.reset()
    for block in model.model.layers:
        block.compile()
    return model


def halo_pass(convert, shape, vocabulary, rows, length):
    model = convert(llama(shape, vocabulary))
    ids = torch.randint(vocabulary, (rows, length), device=DEVICE)

    def work():
        model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        model.zero_grad()

    return work, getattr(model, "halo_report", {}).get("kernel", "")


def made_up_pairs(vocabulary, longest):
    """Eight pairs; a prompt is about twice as long as an answer, as in dialogue data."""
    random = np.random.default_rng(0)

    def text(most):
        return random.integers(1, vocabulary, random.integers(most // 8, most), dtype=np.int32)

    return [(text(longest), text(longest // 2), text(longest // 2)) for _ in range(8)]


def with_lora(model):
    return get_peft_model(model, LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"))


def bpo_pass(packing, shape, vocabulary, pairs):
    """DPO's loss, with the reference scored in the same step."""
    scorer = Scorer(with_lora(llama(shape, vocabulary)), packing=packing, autocast=torch.bfloat16)
    rows = [
        Row(1, tuple(Tokens(np.r_[p, a], np.arange(len(p) + len(a)) >= len(p)) for a in answers))
        for p, *answers in pairs
    ]

    def work():
        for batch in scorer.micro_batches(rows):
            reference = scorer.logps(batch)
            with scorer.engaged():
                logps = zip(scorer(sequences_of(batch)), reference, strict=True)
                rewards = torch.stack([(ours - theirs).sum() for ours, theirs in logps])
                (-torch.nn.functional.logsigmoid(0.1 * (rewards[::2] - rewards[1::2]))).sum().backward()

    return work, scorer.attention


def trl_pass(size, shape, vocabulary, pairs):
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    words = Tokenizer(
        models.WordLevel({f"w{index}": index for index in range(1, vocabulary)} | {"<end>": 0}, "<end>")
    )
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    texts = [["".join(f" w{token}" for token in part) for part in pair] for pair in pairs]
    settings = {"bf16": True, "use_cpu": DEVICE.type == "cpu", "activation_checkpointing": False}
    with tempfile.TemporaryDirectory() as scratch:
        trainer = DPOTrainer(
            with_lora(llama(shape, vocabulary)),
            args=DPOConfig(scratch, per_device_train_batch_size=size, max_length=None, **settings),
            train_dataset=Dataset.from_list([{"prompt": p, "chosen": c, "rejected": r} for p, c, r in texts]),
            processing_class=PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>", pad_token="<end>"),
        )
    batches = list(trainer.get_train_dataloader())

    def work():
        for batch in batches:
            with torch.autocast(DEVICE.type, torch.bfloat16):
                loss = trainer.compute_loss(trainer.model, batch)
            loss.backward()

    return work, ""


def measure(prepare):
    gc.collect()
    if DEVICE.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    work, detail = prepare()
    time = min(seconds(work, DEVICE) for _ in range(2))
    memory = f"{torch.cuda.max_memory_allocated() / 1e9:5.1f} GB" if DEVICE.type == "cuda" else ""
    return time, f"{memory}  {detail}"


def compare(title, contenders, only):
    """The first contender is the yardstick. One that this GPU cannot run is reported, and the rest go on."""
    print(f"\n{title}")
    times, contenders = {}, {name: way for name, way in contenders.items() if re.search(only, f"{title} {name}")}
    for name, prepare in contenders.items():
        try:
            times[name], detail = measure(prepare)
        except Exception as error:
            print(f"  {name:<24} failed: {type(error).__name__}: {str(error)[:200]}", flush=True)
            continue
        ratio = times.get(next(iter(contenders)), math.nan) / times[name]
        print(f"  {name:<24} {times[name] * 1e3:8.1f} ms  {ratio:.2f}x  {detail}", flush=True)
    return len(contenders) - len(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--only", default="", help="a pattern for the contenders to run, such as 'BPO|BF16$'")
    options = parser.parse_args()
    tiny = options.tiny
    if DEVICE.type != "cuda" and not tiny:
        sys.exit("There is no CUDA GPU here. `--tiny` tries the script without one.")
    import_bitsandbytes()
    logging.getLogger("quant").setLevel(logging.ERROR)
    print(torch.cuda.get_device_name() if DEVICE.type == "cuda" else "CPU", f"with torch {torch.__version__}")

    converters = {"BF16": lambda model: model}
    for format in ("int8", "fp8"):
        converters[f"HALO {format}"] = partial(apply_halo, config=HaloConfig(format=format))
    if not tiny:
        converters["BF16, compiled"] = compiled
    if find_spec("torchao") and not tiny:  # It is made to be compiled.
        for format in ("int8", "fp8"):
            converters[f"torchao {format}, compiled"] = lambda model, f=format: compiled(with_torchao(model, f))
    # The block has a tiny vocabulary, so that its head takes no time.
    jobs = [("tiny", 256, 2, 32)] if tiny else [("8B block", 256, 32, 512), ("1B model", 128256, 8, 512)]
    failures = 0
    for job in jobs:
        title = "All weights train: {0}, {2} rows of {3} tokens".format(*job)
        contenders = {name: partial(halo_pass, way, *job) for name, way in converters.items()}
        failures += compare(title, contenders, options.only)

    shape, vocabulary, longest = ("tiny", 256, 32) if tiny else ("1B model", 128256, 768)
    job = (shape, vocabulary, made_up_pairs(vocabulary, longest))
    contenders = {packing: partial(bpo_pass, packing, *job) for packing in ("padded", "packed")}
    if find_spec("trl"):
        contenders |= {f"TRL, batches of {size}": partial(trl_pass, size, *job) for size in (1, 4, 8)}
    failures += compare(f"BPO with LoRA: {shape}, eight pairs", contenders, options.only)
    sys.exit(failures and f"{failures} contenders failed.")


if __name__ == "__main__":
    main()

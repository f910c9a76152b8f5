"""Trimtab beside TRL's DPO, SFT or KTO trainer: rows a second and peak memory, on the same tokens.

    python -m benchmarks.train_speed bpo PAIRS.jsonl --rows 32
    python -m benchmarks.train_speed sft CHATS.jsonl --rows 96
    python -m benchmarks.train_speed kto PAIRS.jsonl --rows 32
    python -m benchmarks.train_speed rankings COMPARISONS.json --rows 8

Each contender runs in a fresh process, with an empty reference cache. The clock covers building the trainer
(tokenizing), the reference pass, Trimtab's guards and one epoch; it leaves out imports and loading weights.
"""

import argparse
import json
import os
import resource
import statistics
import tempfile
import time
from functools import partial
from importlib.metadata import version
from itertools import combinations, permutations
from pathlib import Path

from benchmarks import alternating

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEP = 8  # rows
SIZE = "per_device_train_batch_size"
# The second has the same matrix products as TRL.
OURS = {"trimtab": {}, "trimtab-mkl": {}, "trimtab-compiled": {"torch_compile": True}}
HYBRID = "tiny-hybrid"
PRECOMPUTE = {"precompute_ref_log_probs": True}
DPO = {"trl-1": {SIZE: 1}, "trl-1-precompute": {SIZE: 1} | PRECOMPUTE, "trl-2": {SIZE: 2}, "trl-8": {SIZE: 8}}
CONTENDERS = {
    "bpo": OURS | DPO,
    "rankings": OURS | DPO,
    # KTOTrainer refuses batches of one row, which have no other row for the KL baseline.
    "kto": OURS
    | {"trl-2": {SIZE: 2}, "trl-2-precompute": {SIZE: 2} | PRECOMPUTE, "trl-4": {SIZE: 4}, "trl-8": {SIZE: 8}},
    "sft": OURS
    | {
        "trl-1": {SIZE: 1},
        "trl-2": {SIZE: 2},
        "trl-4-by-length": {SIZE: 4, "train_sampling_strategy": "group_by_length"},
        "trl-8-by-length": {SIZE: 8, "train_sampling_strategy": "group_by_length"},
        "trl-4-padding-free": {SIZE: 4, "padding_free": True},
    },
}


def as_turns(row):
    """A prompt and a completion, so that both trainers put the loss on the answer alone."""
    turns = row.get("messages") or [
        {"role": "user", "content": row["question"]},
        {"role": "assistant", "content": row["answer"]},
    ]
    return {"prompt": turns[:-1], "completion": turns[-1:]}


def as_thumbs(pairs):
    """One answer for each prompt, as in a production log. Two of every three are good."""
    return [
        {"prompt": pair["prompt"], "completion": pair["chosen" if at % 3 else "rejected"], "label": at % 3 > 0}
        for at, pair in enumerate(pairs)
    ]


def as_ranking(row):
    """A row of QA-Feedback's comparisons. A candidate's score is the number of comparisons that it won."""
    scores = [0] * 4
    for pair, winner in zip(combinations(range(4), 2), row["preference"], strict=True):
        if winner:
            scores[pair[winner - 1]] += 1
    prompt = "\n".join([*map(" ".join, row["passages"]), f"Question: {row['question']}", "Answer:"])
    return {"prompt": prompt, "candidates": [f" {row[f'prediction {n}']}" for n in range(1, 5)], "scores": scores}


def as_pairs(rankings):
    return [
        {"prompt": row["prompt"], "chosen": chosen, "rejected": rejected}
        for row in rankings
        for (chosen, higher), (rejected, lower) in permutations(
            zip(row["candidates"], row["scores"], strict=True), 2
        )
        if higher > lower
    ]


def read(options):
    text = options.data.read_text(encoding="utf-8")
    if options.task == "rankings":
        return list(map(as_ranking, json.loads(text)[: options.rows]))
    rows = list(map(json.loads, text.split("\n")[: options.rows]))
    return {"bpo": list, "sft": partial(map, as_turns), "kto": as_thumbs}[options.task](rows)


def packed_trainer(objective, model, args, train_dataset, processing_class, peft_config):
    """What a recipe's run makes of these."""
    from peft import get_peft_model

    from align.training.trainer import PackedTrainer
    from lmbase.data.records import Record
    from lmbase.data.rendering import Renderer
    from lmbase.data.report import render_table
    from lmbase.data.tables import Table
    from lmbase.data.templates import Template

    records = [Record(line, row) for line, row in enumerate(train_dataset, 1)]
    # Plain text gets no chat template, as in TRL.
    renderer = Renderer(Template(processing_class), None, keep_tail=True, verbatim=objective.needs_reference)
    rows = render_table(Table("rows", records, {}, (objective.data_kind,)), renderer, 0).rows
    return PackedTrainer(
        get_peft_model(model, peft_config),
        args,
        objective=objective,
        train_dataset=rows,
        processing_class=processing_class,
    )


def trainer_of(task, is_ours):
    """The class of its arguments, the trainer, and the settings that give both sides the same loss."""
    import trl

    from align.arguments import SFTArguments
    from align.objectives.kto import KTO, KTOLossConfig
    from align.objectives.sft import SFT
    from trimtab import BPOConfig, BPOTrainer

    whole = {"max_length": None}
    dpo = whole | {"loss_type": "sigmoid"}
    return {
        ("bpo", True): (BPOConfig, BPOTrainer, dpo),
        ("bpo", False): (trl.DPOConfig, trl.DPOTrainer, dpo),
        ("rankings", True): (BPOConfig, BPOTrainer, dpo | {"pairs": "all", "score_temperature": 0}),
        ("rankings", False): (trl.DPOConfig, trl.DPOTrainer, dpo),
        ("sft", True): (SFTArguments, partial(packed_trainer, SFT()), {}),
        ("sft", False): (trl.SFTConfig, trl.SFTTrainer, whole),
        ("kto", True): (SFTArguments, partial(packed_trainer, KTO(KTOLossConfig())), {}),
        ("kto", False): (trl.KTOConfig, trl.KTOTrainer, whole),
    }[task, is_ours]


def load(name):
    """The hybrid is a Qwen3.5 of four narrow layers, with random weights and SmolLM2's tokenizer."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    if name != HYBRID:
        return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), AutoTokenizer.from_pretrained(name)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    sizes = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 4, "vocab_size": len(tokenizer)}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
    sizes |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    sizes |= {"linear_key_head_dim": 64, "linear_value_head_dim": 64}
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen3_5_text", **sizes)), tokenizer


def measure(name, options):
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(TRIMTAB_CACHE=scratch, HF_HUB_DISABLE_TELEMETRY="1", TQDM_DISABLE="1")
        import torch
        from datasets import Dataset
        from peft import LoraConfig
        from transformers import PrinterCallback

        from lmbase.models.fourbit import import_bitsandbytes

        import_bitsandbytes()  # peft would import it on the clock.
        rows = list(read(options))
        dataset = Dataset.from_list(as_pairs(rows) if options.task == "rankings" and name not in OURS else rows)
        model, tokenizer = load(options.model)
        config, make_trainer, settings = trainer_of(options.task, name in OURS)
        settings |= {SIZE: STEP, "train_sampling_strategy": "sequential"} | CONTENDERS[options.task][name]
        torch.backends.mkldnn.enabled = name != "trimtab-mkl"
        arguments = config(
            output_dir=scratch,
            learning_rate=5e-5,
            num_train_epochs=1,
            gradient_accumulation_steps=STEP // settings[SIZE],
            bf16=options.bf16,
            use_cpu=not torch.cuda.is_available(),
            activation_checkpointing=False,
            save_strategy="no",
            disable_tqdm=True,
            **settings,
        )
        started = time.perf_counter()
        trainer = make_trainer(
            model,
            args=arguments,
            train_dataset=dataset,
            processing_class=tokenizer,
            peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"),
        )
        trainer.remove_callback(PrinterCallback)
        loss = trainer.train().training_loss
        seconds = time.perf_counter() - started
        resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024  # Linux counts in KiB.
        peak = torch.cuda.max_memory_allocated() if torch.cuda.is_available() else resident
        if name == "trimtab" and options.task != "kto":  # KTO's baseline has passes of its own.
            print(f"trimtab does {share_of_peak(trainer, seconds, options.task)}")
        print(
            f"{name:<18} {len(rows) / seconds:.3f} rows/s  {peak / 1e9:.2f} GB  mean loss {loss:.5f}", flush=True
        )
        return len(rows) / seconds, peak


def share_of_peak(trainer, seconds, task):
    """The frozen layers' products that the epoch needs, over its whole time, beside one large product."""
    from lmbase.data.rows import sequences_of
    from quant import floats
    from quant.timing import sample
    from quant.timing import seconds as time_of

    rows, scorer, model = trainer.train_dataset, trainer.scorer, trainer.model
    batches = [batch for at in range(0, len(rows), STEP) for batch in scorer.micro_batches(rows[at : at + STEP])]
    tokens, scored = sum(map(scorer.size, batches)), sum(sequence.count for sequence in sequences_of(rows))
    body = sum(layer.base_layer.weight.numel() for layer in model.modules() if hasattr(layer, "base_layer"))
    passes = 2 if task == "sft" else 3  # forward, backward, and the reference's
    ours = 2 * passes * (tokens * body + scored * model.get_output_embeddings().weight.numel()) / seconds
    square = sample(2048, 2048, scorer.device)
    peak = 2 * 2048**3 / time_of(lambda: floats.linear(square, square), scorer.device)
    return f"{ours / 1e9:.0f} GFLOP/s: {ours / peak:.0%} of this device's {peak / 1e9:.0f} in fp32"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("task", choices=CONTENDERS)
    parser.add_argument(
        "data", type=Path, help="see above; chats have `messages`, or a `question` and an `answer`"
    )
    parser.add_argument("--rows", type=int, default=32)
    parser.add_argument("--model", default=MODEL, help=f"a name, or {HYBRID}")
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--repeats", type=int, default=alternating.REPEATS)
    parser.add_argument("--only", nargs="+", help="contenders, such as trimtab and trl-1")
    options = parser.parse_args()

    runs = alternating.in_turns(measure, options.only or CONTENDERS[options.task], options)
    speeds, peaks = alternating.by_measure(runs)
    peer = max(runs.keys() - set(OURS), key=lambda name: statistics.median(speeds[name]), default=None)
    for name in [name for name in runs if name in OURS and peer]:
        print(
            f"{name} against {peer}, the fastest of TRL {version('trl')}: "
            f"{alternating.ratio(speeds[name], speeds[peer])} the speed, "
            f"{alternating.ratio(peaks[name], peaks[peer])} the peak memory"
        )


if __name__ == "__main__":
    main()

"""Recipes that the tests run in one process, and that `two_processes` runs in two."""

import json
import os
import signal
import sys
from functools import partial
from unittest.mock import patch

import torch
from accelerate import Accelerator
from torch.multiprocessing.reductions import StorageWeakRef

import trimtab
from align.training.parallel import ParallelStrategy
from align.training.setup import TrainingSetup
from align.training.trainer import PackedTrainer
from attribution.embedder import Embedder
from attribution.labels.target import Target
from lmbase import processes
from lmbase.runs import RunWriter
from quant import fsdp
from tests import families, tiny
from tests.test_align.shared_trainers import WORLD, WholeGradients
from trimtab import cli

HALO = {"quant": {"method": "halo", "kernel": "plain"}}
FSDP, LORA = {"train.fsdp": True}, {"lora.r": 4}
# By this metric the first step is always the best, so its checkpoint has to be loaded.
FIRST = {
    "train.early_stopping_patience": 5,
    "train.extra": {"metric_for_best_model": "num_tokens", "greater_is_better": False},
}
KTO = {"task": "kto", "data.train": "thumbs.jsonl", "loss.undesirable_weight": 0.1}
RANKINGS = {"loss.pairs": "all", "data.train": "rated.jsonl"}
ONLINE = {"task": "online", "samples": {"count": 1}, "generation": {"n": 3, "max_new_tokens": 5}}
ONLINE |= {"reward": lambda reply, row: len(reply) / 10, "loss.beta": 0.5}
CASES = {
    "online-ddp": ONLINE | {"train.token_budget": 30},
    "online-ddp-grpo": ONLINE | LORA | {"loss.method": "grpo", "loss.num_iterations": 2, "train.eval_steps": 2},
    "kto-ddp": KTO,
    "kto-fsdp": KTO | LORA | FSDP,
    "bpo-fsdp-rankings": RANKINGS | FSDP,
    "sft-ddp": {"task": "sft", "train.stability_groups": 2},
    "bpo-ddp": {"train.activation_checkpointing": True},
    "bpo-ddp-budget": LORA | {"loss.kl_budget": 1e-5},
    "bpo-fsdp-sorted": {"loss.loss_type": ["aot_unpaired", "sft"]} | LORA | FSDP,
    "sft-ddp-koala": {"task": "sft", "train.optim": "koala", "train.max_grad_norm": 0},
    "sft-fsdp": {"task": "sft", "train.eval_kl": True} | FSDP,
    "bpo-fsdp": LORA | FSDP,
    "sft-ddp-halo": {"task": "sft"} | LORA | HALO,
    "bpo-ddp-halo": HALO,
    "sft-fsdp-halo": {"task": "sft"} | FSDP | HALO,
    "bpo-fsdp-halo": LORA | FSDP | HALO,
    "sft-fsdp-experts": {"task": "sft", "model": "experts"} | FSDP,
    "sft-fsdp-dora": {"task": "sft", "lora.use_dora": True, "lora.modules_to_save": ["input_layernorm"]}
    | LORA
    | FSDP,
    "bpo-fsdp-fresh": {"model": "run-bpo-fsdp", "lora.fresh": True} | LORA | FSDP,
    "sft-fsdp-multimodal": {"task": "sft", "model": "multimodal"} | LORA | FSDP,
    "bpo-fsdp-tied": {"model": "tied"} | FSDP,
    "bpo-fsdp-continued": {"model": "run-bpo-fsdp"} | LORA | FSDP,
    "sft-fsdp-merged": {"task": "sft", "model": "run-bpo-fsdp"} | FSDP,
    "sft-fsdp-bf16": {"task": "sft", "train.bf16": True} | FSDP,
    "bpo-fsdp-bf16": {"train.bf16": True, "train.activation_checkpointing": True} | LORA | FSDP,
    "sft-fsdp-best": {"task": "sft"} | FSDP | FIRST,
    "bpo-fsdp-best": LORA | FSDP | FIRST,
    "bpo-ddp-best": FIRST,
    "bpo-fsdp-compiled": {"train.extra": {"torch_compile_backend": "aot_eager"}} | LORA | FSDP,
}


def recipe(root, output, world=WORLD):
    """Steps of 6, 6 and 1 rows. A micro-batch holds one long row, or two short ones."""
    train = {"per_device_train_batch_size": 6 // world, "token_budget": 70, "optim": "sgd", "learning_rate": 0.05}
    return {
        "task": "bpo",
        "model": str(root / "model"),
        "data": {"train": str(root / "pairs.jsonl"), "eval": str(root / "held.jsonl")},
        "train": train,
        "samples": {"count": 1, "max_new_tokens": 2},
        "output": str(output),
    }


def train(root, case, output):
    spy, passes, make, share = WholeGradients(), [], TrainingSetup.trainer, ParallelStrategy.own_rows

    def spied(*arguments):
        (trainer := make(*arguments)).add_callback(spy)
        return trainer

    def counted(self, *arguments):
        passes.append([row.line for row in share(self, *arguments)])
        return share(self, *arguments)

    with patch.object(TrainingSetup, "trainer", spied), patch.object(ParallelStrategy, "own_rows", counted):
        paths = {key: str(root / CASES[case][key]) for key in ("model", "data.train") if key in CASES[case]}
        trimtab.run(recipe(root, output), CASES[case] | paths)
    return {"gradients": spy.gradients, "passes": processes.gather(passes)}


def loop(root, output, world=WORLD):
    """A sweep, its winner's attribution, and an evaluation."""
    base = recipe(root, "", world) | {"task": "sft", "data": {"train": str(root / "lessons.jsonl"), "limit": 36}}
    del base["output"]
    stages = {
        "search": {"task": "sweep", "recipe": base, "space": {"train.learning_rate": [1e30, 0.05]}}
        | {"minimize": "train.loss"},
        "why": {
            "task": "attribution",
            "model": "stage:search",
            "method": "logra",
            "encoder": str(root / "encoder"),
        }
        | {"labels": {"subsets": 9, "subset_size": 6, "queries": 6}},
        "look": {"task": "evaluate", "model": "stage:search", "samples": {"count": 0}},
    }
    return {"task": "pipeline", "stages": stages, "output": str(output)}


def lay_out(root):
    small = partial(tiny.make_model, initializer_range=0.05)
    models = {"model": small(), "experts": small("mixtral"), "deep": small(num_hidden_layers=12)}
    models |= {"tied": small("gpt2"), "encoder": tiny.make_encoder(), "multimodal": families.make_model("Gemma 3")}
    for name, model in models.items():
        model.save_pretrained(root / name)
        tiny.make_tokenizer().save_pretrained(root / name)
    long = {"prompt": "Tell me about" + " rain and wind" * 12, "chosen": " Gladly.", "rejected": " No."}
    tiny.write_jsonl(root / "pairs.jsonl", [*tiny.PAIRS, long])
    thumb = {"prompt": long["prompt"], "completion": long["chosen"], "label": True}
    tiny.write_jsonl(root / "thumbs.jsonl", [*tiny.THUMBS, thumb])
    tiny.write_jsonl(root / "rated.jsonl", [*tiny.RATED, tiny.RATED[0] | {"prompt": long["prompt"]}])
    tiny.write_jsonl(root / "held.jsonl", [pair | {"prompt": "So?" + pair["prompt"]} for pair in tiny.PAIRS[:3]])
    tiny.write_jsonl(root / "lessons.jsonl", tiny.LESSONS)
    (root / "killed.yaml").write_text(json.dumps(recipe(root, root / "killed", 2)))


def spying(owner, name, calls, counts=lambda first: True):
    method = getattr(owner, name)
    return patch.object(
        owner, name, lambda *args, **kwargs: (calls.extend([name] * counts(args[0])), method(*args, **kwargs))[1]
    )


def at_step(step, signal_number):
    """Only the second process gets the signal."""
    training_step = PackedTrainer.training_step

    def signalled(self, *args):
        if self.state.global_step + 1 == step and processes.rank() == 1:
            os.kill(os.getpid(), signal_number)
        return training_step(self, *args)

    return patch.object(PackedTrainer, "training_step", signalled)


def out_of_memory_once():
    """Only the second process runs out, in the second step, when it has some gradients already."""
    backward, struck = Accelerator.backward, []
    training_step = PackedTrainer.training_step

    def failing(*args):
        backward(*args)
        if not struck:
            struck.append(True)
            raise torch.OutOfMemoryError("CUDA out of memory.")

    def step(self, *args):
        is_due = (self.state.global_step, processes.rank()) == (1, 1)
        with patch.object(Accelerator, "backward", failing if is_due else backward):
            return training_step(self, *args)

    return patch.object(PackedTrainer, "training_step", step)


def most_held_whole(work):
    """The most bytes of gathered tensors that were alive at once, in loading and in saving."""
    whole, held, most = fsdp.whole, [], [0]

    def noted(tensor):
        held.append((StorageWeakRef((found := whole(tensor)).untyped_storage()), found.nbytes))
        most.append(sum(size for storage, size in held if not storage.expired()))
        return found

    with patch.object(fsdp, "whole", noted), patch("align.training.setup.load_model", None):
        work()
    return max(most)


def outcome_of(work):
    try:
        return repr(work())
    except (Exception, KeyboardInterrupt) as error:
        return f"{type(error).__name__}: {error}"


def main(root):
    calls, outcomes = [], {}
    with (
        spying(RunWriter, "write", calls, lambda folder: folder.path.is_relative_to(root)),
        spying(Target, "losses", calls),
        patch("trimtab.running.report_of", str),
        patch("align.training.sharded_files._FILE_BYTES", 30_000),
    ):
        results = {case: train(root, case, root / f"run-{case}") for case in CASES}
        deep = FSDP | {"model": str(root / "deep"), "train.optim": "adamw_torch", "train.save_steps": 2}
        results["held"] = processes.gather(most_held_whole(lambda: trimtab.run(recipe(root, root / "big"), deep)))
        with out_of_memory_once():
            trimtab.run(recipe(root, root / "crowded"), {"train.token_budget": 1024})
        with spying(Embedder, "embed_counting", calls):
            trimtab.run(loop(root, root / "loop"))
        with at_step(2, signal.SIGINT):
            outcomes["interrupted"] = outcome_of(lambda: trimtab.run(recipe(root, root / "stopped"), FSDP))
        other = {"train.token_budget": 70 - processes.rank()}
        outcomes["other data"] = outcome_of(lambda: trimtab.run(recipe(root, root / "unlike"), other))
        lost = {"data.eval": root / ("gone.jsonl" if processes.rank() else "held.jsonl")}
        outcomes["no file"] = outcome_of(lambda: trimtab.run(recipe(root, root / "unlike"), lost))
    results |= {"calls": processes.gather(calls), "outcomes": processes.gather(outcomes)}
    if processes.is_first():
        torch.save(results, root / "recipes.pt")
    sys.argv[1:] = ["run", str(root / "killed.yaml"), "train.save_steps=1"]
    with at_step(3, signal.SIGKILL):
        cli.main()

"""The recipe that `trimtab init` prints: each key, and a comment that says why it has its value."""

import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from lmbase.data.config import DataConfig
from lmbase.data.messages import as_words
from lmbase.data.records import field_key
from lmbase.data.sources import stream
from lmbase.errors import InputError, quoted
from trimtab.recipe import yaml_text
from trimtab.recipe.loading import load_recipe
from trimtab.recipe.other_tools import task_hint
from trimtab.recipe.overrides import Overrides, assign, parse
from trimtab.recipe.yaml_text import Key
from trimtab.starter.model import LONGEST_ROW, Hardware, ModelChoice, choose_model, this_machine
from trimtab.starter.task import KINDS, FirstRows, Reading
from trimtab.tasks import recipe_classes

Setting = tuple[str, Any, str]  # a dotted key, its value, and a comment
_ROWS_READ, _FEW_ROWS, _BYTES_PER_TOKEN = 20_000, 1000, 3.5
_CPU_STEPS, _CPU_HELD_OUT, _QUOTED = 200, 200, 40
_BATCH, _MAX_LENGTH = 8, DataConfig.model_fields["max_length"].default
_TASKS = {
    "sft": "The model learns to write each row's answer, or all of a row that is plain text.",
    "bpo": "The rows say which of their answers is better. BPO is a loss like DPO's.",
    "kto": "Each answer is marked good or bad, and the model learns from both kinds.",
    "online": "The model learns from its own answers, which `reward` scores.",
    "generate": "The model answers each prompt. To train it instead, give `trimtab init` a `reward`.",
}
_ORDER = ("task", "model", "data", "reward", "generation", "loss", "lora", "quant", "train")
_READING = (("columns",), ("label_threshold",), ("prompt_template",))
# A choice is left out if the user overrides it, or one of the keys that it was made for.
_REPLACED_BY = {
    "quant.method": "model lora",
    "train.learning_rate": "model lora train.optim",
    "train.max_steps": "train.num_train_epochs data.limit",
    "train.num_train_epochs": "train.max_steps",
    "data.eval_limit": "data.eval data.eval_fraction",
}
_HEADING = "# Save this as recipe.yaml. Then run `trimtab check recipe.yaml` and `trimtab run recipe.yaml`.\n"


def first_recipe(file: Path, overrides: Overrides = (), hardware: Hardware | None = None) -> str:
    """The text of a recipe that loads from any folder. The overrides take part in the choices."""
    typed, given = parse(overrides), dict[str, Any]()
    for key, value in typed.items():
        assign(given, key, value)
    if file.suffix.lower() in (".yaml", ".yml"):
        raise InputError(f"{file} is a config. Give `trimtab init` the data file that it names.")
    source = os.path.abspath(file.expanduser())  # noqa: PTH100 (A link keeps its own name and suffix.)
    records = list(islice(stream(source), _ROWS_READ))
    data = _reading_keys(source, typed)
    reading = FirstRows(source, records, data).choose(_task_asked_for(given, data))
    hardware = hardware or this_machine()
    model = choose_model(hardware, trains=reading.task != "generate")
    settings = [
        *_model(model, hardware),
        *_data(source, reading, records[0].fields),
        *(_training(reading, model, hardware) if reading.task != "generate" else ()),
    ]
    chosen: dict[str, Any] = {"task": reading.task, "output": given.get("output", f"runs/{_plain_name(file)}")}
    comments: dict[Key, str] = {("task",): _TASKS[reading.task]}
    for dotted, value, comment in settings:
        if not _is_replaced(dotted, typed):
            assign(chosen, key := tuple(dotted.split(".")), value)
            comments[key] = comment
    loaded = load_recipe(chosen, overrides).model_dump(exclude_unset=True)
    del loaded["output"]  # It stays relative to the recipe.
    recipe = _ordered(loaded, _ORDER) | {"data": _ordered(loaded["data"], ("train", "prompts"))}
    unread = ", ".join(quoted(name, _QUOTED) for name in reading.unread[:20])
    heading = _HEADING + f"# These fields are not used: {unread}.\n" * bool(unread)
    return heading + yaml_text.dump(recipe | {"output": chosen["output"]}, comments)


def _ordered(section: Mapping[str, Any], first: Sequence[str]) -> dict[str, Any]:
    return {key: section[key] for key in (*first, *section) if key in section}


def _task_asked_for(given: Mapping[str, Any], data: Mapping[str, Any]) -> str | None:
    implied = "online" if given.get("reward") else "generate" if data.get("prompt_template") else None
    implied = implied or ("kto" if "label_threshold" in data else None)
    if (task := given.get("task") or implied) is not None and str(task) not in KINDS:
        hint = " `trimtab recipes` lists examples of the other tasks."
        if str(task) not in recipe_classes() and (own := task_hint(task, KINDS)):
            hint = f"{own} As overrides, such keys look like `task=bpo loss.divergence=logistic`."
        raise InputError(f"`trimtab init` writes a recipe for one of {', '.join(KINDS)}, and not {task!r}.{hint}")
    return task


def _reading_keys(source: str, typed: Mapping[Key, Any]) -> dict[str, Any]:
    """The overrides that decide how a row is read. An `online` recipe has all these keys, so it checks them."""
    own = {".".join(key): value for key, value in typed.items() if key[0] == "data" and key[1:2] in _READING}
    if any(key[:2] in (("data", "train"), ("data", "prompts")) or key == ("data",) for key in typed):
        raise InputError("`trimtab init` reads the file that it is given. Override single keys of `data` only.")
    recipe = {"task": "online", "model": "a/b", "data": {"train": source}, "reward": "exact", "output": "."}
    data: dict[str, Any] = load_recipe(recipe, own).model_dump(exclude_unset=True)["data"]
    return data


def _is_replaced(dotted: str, typed: Mapping[Key, Any]) -> bool:
    keys = [tuple(own.split(".")) for own in (dotted, *_REPLACED_BY.get(dotted, "").split())]
    return any(key[: len(own)] == own or own[: len(key)] == key for key in keys for own in typed)


def _plain_name(file: Path) -> str:
    return re.sub(r"\W+", "-", file.name.partition(".")[0]).strip("-") or "first"


def _model(model: ModelChoice, hardware: Hardware) -> Iterator[Setting]:
    if hardware.kind == "cpu":
        yield "model", model.name, "Small enough for a CPU. The 360M model is better, and slower."
    else:
        yield "model", model.name, f"It should fit this GPU, which has {hardware.free_gigabytes:.0f} GB free."
    if model.is_quantized:
        yield "quant.method", "nf4", "QLoRA: the frozen weights are held in 4 bits."


def _data(source: str, reading: Reading, first_row: Any) -> Iterator[Setting]:
    yield "data.prompts" if reading.task == "generate" else "data.train", source, ""
    values = {field_key(name): value for name, value in first_row.items()} if isinstance(first_row, dict) else {}
    for ours, theirs in reading.columns.items():
        example = values.get(field_key(str(theirs)))
        yield f"data.columns.{ours}", theirs, "A guess." + f" In row 1: {quoted(example, _QUOTED)}" * bool(example)
    if (threshold := reading.label_threshold) is not None:
        labels = [label for example in reading.examples for label in example.labels]
        counts = f"{labels.count(True):,} of {len(labels):,}"
        yield "data.label_threshold", threshold, f"A guess at the lowest good rating. It makes {counts} good."
    if reading.task != "generate" and (length := _max_length(reading)) > _MAX_LENGTH:
        yield "data.max_length", length, "Tokens in a prompt plus its answer. Longer rows are truncated."


def _max_length(reading: Reading) -> int:
    """The power of two that about 99% of the rows fit in, judging by their bytes."""
    texts = (prompt + max(answers, key=len, default="") for prompt, answers in map(as_words, reading.examples))
    sizes = sorted(len(text.encode(errors="replace")) for text in texts)
    tokens = sizes[int(0.99 * (len(sizes) - 1))] / _BYTES_PER_TOKEN
    return min(1 << math.ceil(math.log2(max(tokens, 1))), LONGEST_ROW)


def _training(reading: Reading, model: ModelChoice, hardware: Hardware) -> Iterator[Setting]:
    rows = len(reading.examples)
    if reading.has_rankings:
        yield "loss.pairs", "all", "Compare every two candidates, and not only the best and the worst."
    if reading.task == "online":
        yield "generation.max_new_tokens", 128, "Longer answers are cut off. Time grows with this."
    yield "lora.r", 16, "Train a LoRA adapter. Remove `lora` to train all weights."
    if rows < _FEW_ROWS and model.is_small:  # At the default rate, its answers would hardly change.
        rate = 1e-3 if reading.task == "sft" else 3e-4
        yield "train.learning_rate", rate, "High, for LoRA on a small model. Remove it if you change either."
    if hardware.kind not in ("cpu", "cuda"):
        yield "train.activation_checkpointing", True, "It saves memory, and is the default on an NVIDIA GPU."
    if hardware.kind == "cpu" and rows > _CPU_STEPS * _BATCH / 0.9:
        yield "data.eval_limit", _CPU_HELD_OUT, "On a CPU, more held-out rows would take long."
        yield "train.max_steps", _CPU_STEPS, "A first try on a CPU. Remove this line to train on every row."
    elif rows < _FEW_ROWS:
        yield "train.num_train_epochs", 3, "One pass over so few rows would be only a few steps."

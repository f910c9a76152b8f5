"""Whether a recipe and its data are those of the run that is already in its output folder."""

from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from lmbase.errors import InputError
from lmbase.runs import ENCODER, LABELS, REPLIES, Run

# Keys that leave the result as it is, up to rounding. The data is compared by its content.
_FREE = (
    "output",
    "data.train",
    "data.eval",
    "data.max_dropped",
    "data.chat_template",
    "train.token_budget",
    "train.packing",
    "train.activation_checkpointing",
    "train.logging_steps",
    "train.eval_strategy",
    "train.eval_steps",
    "train.save_strategy",
    "train.save_steps",
    "train.save_total_limit",
    "train.report_to",
    "cache",
    "tasks.*.train",
    "tasks.*.test",
    *(
        f"{model}.{key}"
        for model in ("*model", "reference")
        for key in ("api_key_env", "concurrency", "timeout", "retries")
    ),
)


def is_binding(run: Run) -> bool:
    """Whether the run holds work that only its own recipe may go on with.

    A failed search does not: its recipe may need mending, and a cached reply is right for any recipe. Nor do
    the labels of a failed attribution run, which are known by what made them.
    """
    is_under_way = run.status == "running" and any((run.path / name).exists() for name in (REPLIES, LABELS))
    has_stages = (run.path / ENCODER).exists() or any(run.path.glob("checkpoints/checkpoint-*"))
    return run.status == "finished" or is_under_way or has_stages


def check_same(run: Run, recipe: Mapping[str, Any], data: Mapping[str, Any], weights: str) -> None:
    record = run.record
    if run.task != recipe["task"]:
        raise InputError(f"{run.path} holds a run of task {run.task}. Set `output` to a new folder.")
    free = _FREE if recipe["task"] == "evaluate" else (*_FREE, "samples")
    old, new = dict(flat(record["recipe"], free)), dict(flat(recipe, free))
    changes = [
        f"{key}: was {old.get(key, 'absent')}, is {new.get(key, 'absent')}"
        for key in old | new
        if old.get(key) != new.get(key)
    ]
    was, now = (
        [v for key, v in keys.items() if key.endswith(("model", "model.name", "encoder"))] for keys in (old, new)
    )
    if was == now and record["model_fingerprint"] != weights:
        changes.append(f"model: the weights in {' or '.join(dict.fromkeys(now))} changed")
    for name in record["data"] | dict(data):
        before, after = record["data"].get(name, {}), data.get(name, {})
        if before.get("fingerprint") != after.get("fingerprint"):
            changes.append(f"data.{name}: the rows changed; were {_describe(before)}, are {_describe(after)}")
        elif _drawn(before) != _drawn(after):
            changes.append(f"data.{name}: the mixture drew {_drawn(before)}, and draws {_drawn(after)}")
    if changes:
        state = "a finished" if run.status == "finished" else "an unfinished"
        raise InputError(
            f"{run.path} holds {state} run of another recipe or other data:\n  "
            + "\n  ".join(changes)
            + "\nUndo the change, set `output` to a new folder, or delete that one."
        )


def flat(section: Mapping[str, Any], without: Sequence[str], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in section.items():
        if isinstance(value, list) and value and isinstance(value[0], dict):
            value = {str(index): item for index, item in enumerate(value)}
        if not any(fnmatchcase(prefix + name, free) for free in without):
            yield from (
                flat(value, without, f"{prefix}{name}.") if isinstance(value, dict) else [(prefix + name, value)]
            )


def _drawn(ledger: Mapping[str, Any]) -> str:
    return " + ".join(str(part["drawn"]) for part in ledger.get("mixture", ())) or "each row once"


def _describe(ledger: Mapping[str, Any]) -> str:
    return f"{ledger['kept']} of {ledger['source']} ({ledger['fingerprint'][:8]})" if ledger else "absent"

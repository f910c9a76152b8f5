"""Decides whether a job may use the run that is already in its output folder.

It may if its recipe, data and starting weights are the same. Recipe fields that are marked `MAY_CHANGE` are
left out of the comparison, and data is compared by its content and not by its path. So is a model whose folder
has moved.

The user's own code counts as part of the recipe. The exception is a run that a failure of that code stopped: it
goes on with the fixed code, and keeps the work that it has finished.
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal

from pydantic import ValidationError

from align.objectives.table import OBJECTIVES
from lmbase.errors import InputError
from lmbase.runs import ENCODER, LABELS, REPLIES, STUDY, Run, whereabouts
from lmbase.runs.moves import exists, with_paths
from lmbase.section import MAY_CHANGE
from trimtab.recipe.schema import keys_of, unnumbered
from trimtab.recipe.yaml_text import Key
from trimtab.tasks import recipe_classes

State = Literal["new", "resumes", "finished"]
_CHOOSE_THE_BEST_STEP = (("train", "eval_strategy"), ("train", "eval_steps"))
_NAMES_WEIGHTS = re.compile(r"(model|model\.name|models\.\d+\.name|encoder|attribution)$")
_ROWS_PER_STEP = "rows per step (train.per_device_train_batch_size x gradient_accumulation_steps x processes)"


class RunMismatch(InputError):
    """The output folder holds a run of a different recipe, or of different data."""

    def __init__(self, message: str, changes: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.changes = changes


def state_of(run: Run | None, record: Mapping[str, Any]) -> State:
    """`record` holds the new job's entries for `run.json`. Raises `RunMismatch` if it may not use the folder."""
    # In a pipeline, each stage is compared on its own.
    if run is None or run.task == record["recipe"]["task"] == "pipeline" or not _is_binding(run):
        return "new"
    if run.task != record["recipe"]["task"]:
        raise RunMismatch(f"{run.path} holds a run of task {run.task}. Set `output` to a new folder.", ["task"])
    stored = _with_new_paths(run, record)
    if fixed_code(run, record):
        stored |= {"code": record.get("code", {})}
    has_more = any(stored["recipe"].get(key) != record["recipe"].get(key) for key in ("trials", "test"))
    has_more |= stored.get("test_rows") != record.get("test_rows")
    has_more |= _has_higher_budget(run, record["recipe"].get("budget", {}))
    is_done = run.status == "finished" and not has_more
    # A finished run stays finished, even if this command has a different number of processes.
    if is_done and not differences(stored, {**record, "processes": stored["processes"]}):
        return "finished"
    if changes := differences(stored, record):
        state = "a finished" if run.status == "finished" else "an unfinished"
        listed = "".join(f"\n  {change}" for change in changes)
        if (
            run.task == "evaluate"
            and "written" not in stored
            and any("the rows changed" in own for own in changes)
        ):
            listed += "\nAn earlier Trimtab made this run, and may have read the same file differently."
        raise RunMismatch(
            f"{run.path} holds {state} run with a different recipe or different data:{listed}\n"
            "Undo the change, set `output` to a new folder, or delete the existing folder.",
            changes,
        )
    return "finished" if is_done else "resumes"


def _has_higher_budget(run: Run, budget: Mapping[str, float]) -> bool:
    """Whether the run's budget cut it short, and one of its limits has been raised or removed."""
    if run.status != "finished" or "budget" not in run.record["recipe"]:
        return False
    spending = run.metrics["spending"]
    return spending["reached"] and any(budget.get(key, math.inf) > old for key, old in spending["budget"].items())


def fixed_code(run: Run, record: Mapping[str, Any]) -> list[str]:
    """The files that have changed since a failure of the user's code stopped the run."""
    return _changed_code(run.record, record) if run.record.get("stopped_by_code") else []


def _changed_code(record: Mapping[str, Any], other: Mapping[str, Any]) -> list[str]:
    """A file that was only renamed still has its digest."""
    old, new = record.get("code", {}), other.get("code", {})
    if not (old and new):  # The keys that name the code differ.
        return []
    changed = [name for name in new if (new[name] != old[name] if name in old else new[name] not in old.values())]
    return changed or [name for name in old if old[name] not in new.values()]


def new_paths(run: Run, record: Mapping[str, Any]) -> dict[str, str]:
    """For each path of the run's recipe, the new recipe's path for the same key, where the two differ."""
    old, new = (with_paths(with_defaults(own["recipe"]) | {"output": ""}, Path) for own in (run.record, record))
    return {str(before): str(after) for before, after in _paired(old, new) if before != after and exists(after)}


def _paired(old: Any, new: Any) -> Iterator[tuple[Path, Path]]:
    if isinstance(old, Path) and isinstance(new, Path):
        yield old, new
    elif isinstance(old, dict) and isinstance(new, dict):
        for key in old:
            yield from _paired(old[key], new.get(key))
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for pair in zip(old, new, strict=True):
            yield from _paired(*pair)


def _with_new_paths(run: Run, record: Mapping[str, Any]) -> dict[str, Any]:
    """The run's record, with the new recipe's paths wherever they stand for the same files.

    They do if the run's own are gone, or if a copied recipe still names the original's. Fingerprints then show
    whether the contents are the same.
    """
    stored, moves = run.record, whereabouts(run)
    same = {old: new for old, new in new_paths(run, record).items() if not exists(old) or moves.of(new) == old}
    return stored | {"recipe": with_paths(stored["recipe"], lambda path: same.get(path, path))}


def _is_binding(run: Run) -> bool:
    """Whether the run holds work that only its own recipe may continue.

    A failed prompt search does not: its recipe may need fixing, and a cached reply is valid for any recipe. Nor
    does a failed attribution run with only labels, because those are keyed by the settings that produced them.
    """
    is_under_way = run.status == "running" and any((run.path / name).exists() for name in (REPLIES, LABELS))
    has_stages = any((run.path / name).exists() for name in (ENCODER, STUDY)) or run.task == "pipeline"
    return run.status == "finished" or is_under_way or has_stages or any(run.path.glob("checkpoints/checkpoint-*"))


def _may_change(recipe: Mapping[str, Any]) -> list[Key]:
    fields = keys_of(recipe_classes()[recipe["task"]])
    keys = [key for key, field in fields if MAY_CHANGE in field.metadata]
    if recipe["task"] == "sweep":
        return keys + [("recipe", *key) for key in _may_change(recipe["recipe"])]
    train = recipe.get("train", {})
    if train.get("load_best_model_at_end") or train.get("early_stopping_patience"):
        return [key for key in keys if key not in _CHOOSE_THE_BEST_STEP]
    return keys


def _compared_settings(record: Mapping[str, Any], strictly: bool) -> dict[str, Any]:
    recipe = with_defaults(record["recipe"])
    if strictly:
        return dict(flat(recipe, ["cache"]))
    free = _may_change(recipe)
    settings = {
        name: value
        for name, value in flat(recipe, ())
        if not any(unnumbered(tuple(name.split(".")))[: len(key)] == key for key in free)
    }
    if recipe["task"] in OBJECTIVES:  # Only the product matters, so a different number of processes can resume.
        batch = settings.pop("train.per_device_train_batch_size")
        settings[_ROWS_PER_STEP] = batch * settings.pop("train.gradient_accumulation_steps") * record["processes"]
    elif recipe["task"] == "sweep" and recipe["recipe"]["task"] in OBJECTIVES:
        settings["processes"] = record["processes"]
    return settings


def with_defaults(recipe: dict[str, Any]) -> dict[str, Any]:
    """A key that an earlier release lacked gets its default, which must behave as that release did."""
    try:
        return recipe_classes()[recipe["task"]].model_validate(recipe).model_dump(exclude_none=True)
    except ValidationError:  # It has a key from a later release, which then counts as a difference.
        return recipe


def differences(record: Mapping[str, Any], other: Mapping[str, Any], *, strictly: bool = False) -> list[str]:
    """With `strictly`, the keys that may change on resume are compared too."""
    old, new = _compared_settings(record, strictly), _compared_settings(other, strictly)
    # A recipe that leaves the key out gets FP16 on a GPU without BF16.
    if record.get("paths", {}).get("precision") == "float16" and "fp16" in other["recipe"].get("train", {}):
        old["train.fp16"] = True
    data, weights = other["data"], other["model_fingerprint"]
    changes = [
        f"{key}: was {old.get(key, 'absent')}, is {new.get(key, 'absent')}"
        for key in old | new
        if old.get(key) != new.get(key)
    ]
    was, now = ([value for key, value in keys.items() if _NAMES_WEIGHTS.search(key)] for keys in (old, new))
    if was == now and record["model_fingerprint"] != weights:
        changes.append(f"model: the weights in {' or '.join(dict.fromkeys(map(str, now)))} changed")
    changes += [f"{name}: the code changed" for name in _changed_code(record, other)]
    if not changes and record.get("reward_fingerprints") != other.get("reward_fingerprints"):
        changes.append("reward: the weights of its judge or classifier, or its schema, changed")
    for name in record["data"] | dict(data):
        before, after = record["data"].get(name, {}), data.get(name, {})
        if before.get("fingerprint") != after.get("fingerprint"):
            changes.append(f"data.{name}: the rows changed; were {_describe(before)}, are {_describe(after)}")
        elif _mixture_sizes(before) != _mixture_sizes(after):
            changes.append(
                f"data.{name}: the mixture sampled {_mixture_sizes(before)}, "
                f"and now samples {_mixture_sizes(after)}"
            )
    return changes


def flat(section: Mapping[str, Any], without: Sequence[str], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Nested mappings as dotted keys, leaving out those that match a glob pattern in `without`."""
    for name, value in section.items():
        if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
            value = {str(index): item for index, item in enumerate(value)}
        if not any(fnmatchcase(prefix + name, free) for free in without):
            yield from (
                flat(value, without, f"{prefix}{name}.") if isinstance(value, dict) else [(prefix + name, value)]
            )


def _mixture_sizes(data_report: Mapping[str, Any]) -> str:
    return " + ".join(str(part["drawn"]) for part in data_report.get("mixture", ())) or "each row once"


def _describe(data_report: Mapping[str, Any]) -> str:
    return (
        f"{data_report['kept']} of {data_report['source']} ({data_report['fingerprint'][:8]})"
        if data_report
        else "absent"
    )

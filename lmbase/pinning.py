"""Pinning Hub models and datasets to commits, so that a resumed run reads what it began with."""

import json
from collections.abc import Mapping
from contextlib import suppress
from datetime import date
from pathlib import Path
from typing import Any, TypeVar

from lmbase.data.config import HubData, RenderingConfig
from lmbase.data.sources import saved_splits
from lmbase.models.hub import pin_dataset
from lmbase.runs import Run
from lmbase.section import Section

FIRST_TRIAL = "first_trial"  # For a trial of a sweep, `earlier` also has the stored recipe of its first one.
Pinned = TypeVar("Pinned", bound=Section)
Data = TypeVar("Data", bound=RenderingConfig)


def pinned(section: Pinned, earlier: Any, name: str = "model", revision: str = "revision") -> Pinned:
    """Reuses the commit in `earlier` (the stored section) if the name is the same and no revision is given."""
    is_same = isinstance(earlier, Mapping) and earlier.get(name) == getattr(section, name)
    if getattr(section, revision) or not is_same:
        return section
    return section.model_copy(update={revision: earlier.get(revision)})


def pinned_data(data: Data, earlier: Mapping[str, Any]) -> Data:
    """Every Hub dataset at one commit, and the chat template at one date. `earlier` is the whole stored recipe."""
    sources: dict[str, Any] = {"template_date": data.template_date or earlier.get("data", {}).get("template_date")}
    for name, split in (("train", "train"), ("eval", "test"), ("prompts", "train")):
        source, before = getattr(data, name, None), earlier.get("data", {}).get(name)
        if isinstance(source, list):
            sources[name] = [_pinned_source(part, split, before) for part in source]
        elif isinstance(source, str) and "/" not in source:
            sources[name] = str(Path(source).resolve())
        elif isinstance(source, str) and not Path(source).is_absolute():
            sources[name] = _pinned_source(HubData(dataset=source), split, before)
        elif isinstance(source, HubData):
            sources[name] = _pinned_source(source, split, before)
        if isinstance(path := sources.get(name, source), str):
            sources[name] = _saved_split(path, split)
    return data.model_copy(update=sources)


def _saved_split(path: str, split: str) -> str:
    return str(Path(path) / split) if split in saved_splits(Path(path)) else path


def dated_recipe(run: Run) -> dict[str, Any]:
    """The run's stored recipe, with the day on which it began. The first release did not record that."""
    recipe: dict[str, Any] = run.record["recipe"]
    if "data" not in recipe or "template_date" in recipe["data"]:
        return recipe
    with suppress(OSError, ValueError, KeyError), (run.path / "log.jsonl").open(encoding="utf-8") as log:
        day = date.fromtimestamp(json.loads(log.readline())["time"]).isoformat()
        return recipe | {"data": recipe["data"] | {"template_date": day}}
    return recipe


def _pinned_source(source: HubData, split: str, before: Any) -> HubData:
    if Path(source.dataset).is_absolute():  # In a list it is read as a file, and otherwise by `datasets`.
        return (
            source if source.split else source.model_copy(update={"dataset": _saved_split(source.dataset, split)})
        )
    for part in before if isinstance(before, list) else [before]:
        source = pinned(source, part, "dataset")
    return pin_dataset(source.model_copy(update={"split": source.split or split}))

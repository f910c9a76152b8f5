"""Finds a run's files after the run, or the project around it, was moved or copied.

A run stores absolute paths, and one of them is its own folder. So where it is now shows how it moved. A path that
is found in the same place relative to the run has moved with it, and any other has stayed:

    written in /a/p1/runs/sft     opened in /b/p2/runs/sft
    /a/p1/data.jsonl           -> /b/p2/data.jsonl, if that exists
    /models/base               -> /models/base

Nothing is rewritten for this, so a read-only copy opens too. What is found is still checked by its fingerprint.
"""

import glob
import json
import os
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from lmbase.rewards.naming import file_and_name

SUPERSEDED = "superseded"
WINNER_SUFFIX = "-winner"  # A sweep's `winner.yaml` has its `output` beside the sweep, where nothing is yet.
# The names of the recipe keys that may hold a path, which are those marked with a `Place`.
PATH_KEYS = frozenset(
    {"output", "cache", "attribution", "queries", "prompts", "train", "eval", "test", "dataset", "chat_template"}
    | {"model", "name", "reference", "encoder", "optimizer_model", "judge_model", "json_schema"}
    | {"judge", "classifier", "examples", "tools", "other_models"}
)
CODE_KEYS = frozenset({"reward", "function", "metric"})  # These may hold a path as FILE.py:NAME.
_NOT_OURS = (
    "columns",
    "compare",
    "extra",
    "extra_body",
    "json_schema",
    "headers",
    "examples",
    "tools",
    "variables",
)  # Their keys are not recipe keys.


def with_paths(recipe: Any, change: Callable[[str], Any], key: str = "") -> Any:
    """A copy of a stored recipe, or of a sweep's dotted settings, with `change` applied to each local path."""
    if isinstance(recipe, list):
        return [with_paths(item, change, key) for item in recipe]
    if isinstance(recipe, dict) and not recipe.get("base_url") and key not in _NOT_OURS:
        return {
            name: with_paths(value, change, "" if key == "stages" else _last_name(str(name)))
            for name, value in recipe.items()
        }
    if key in CODE_KEYS and isinstance(recipe, str) and (parts := file_and_name(recipe)):
        file = change(parts[0]) if Path(parts[0]).is_absolute() else parts[0]
        return f"{file}:{parts[1]}" if isinstance(file, str) else file
    return (
        change(recipe) if key in PATH_KEYS and isinstance(recipe, str) and Path(recipe).is_absolute() else recipe
    )


def _last_name(dotted: str) -> str:
    """The key that a sweep's dotted key ends in, without any index into a list."""
    return next((part for part in reversed(dotted.split(".")) if not part.isdecimal()), "")


def paths_in(recipe: Any) -> list[str]:
    found: list[str] = []
    with_paths(recipe, found.append)
    return found


def code_files(recipe: Any) -> list[str]:
    return list(dict.fromkeys(path for path in paths_in(recipe) if path.endswith(".py")))


def renamed(path: str, names: Mapping[str, str]) -> str:
    """Applies the entry for this path, or for the nearest folder that holds it."""
    for place in (Path(path), *Path(path).parents):
        if str(place) in names:
            return str(names[str(place)] / Path(path).relative_to(place))
    return path


def exists(path: str | Path) -> bool:
    """A data source may be a glob."""
    return os.path.exists(path) or any(glob.iglob(str(path), recursive=True))  # noqa: PTH110, PTH207


class Whereabouts:
    """Where the paths that a run has stored lead now.

    A run that is written to after a move holds paths from several places. `moves` in its `run.json` then has:

        locations    every folder in which it was written
        first_paths  what the recipe's paths were when it began, for the keys of cached replies and trials
        relinked     the new paths of files that moved on their own, as a later recipe gave them
    """

    def __init__(self, folder: Path, record: Mapping[str, Any]) -> None:
        self._output: str = record["recipe"].get("output", str(folder))
        self._named = paths_in([record["recipe"], record.get("evaluated")])
        self._moves: dict[str, Any] = record.get("moves", {})
        # Through a link, the folder has two names. The one that is more like its old name shows the layout.
        self._folder = max(
            (Path(os.path.abspath(folder)), folder.resolve()),  # noqa: PTH100
            key=lambda name: _shared(name.parts[::-1], Path(self._output).parts[::-1]),
        )
        self.has_moved = bool(self._moves) or not self._is_at(self._output)

    def _is_at(self, location: str) -> bool:
        return os.path.exists(location) and self._folder.samefile(location)  # noqa: PTH110

    def of(self, path: str) -> str:
        """For a path in one of the run's files, such as an adapter's base or the source of an index."""
        if not (self.has_moved and Path(path).is_absolute()):
            return path
        path = renamed(path, self._moves.get("relinked", {}))
        locations = [self._output, *reversed(self._moves.get("locations", []))]
        return self._follow(path, max(locations, key=lambda name: _shared(Path(name).parts, Path(path).parts)))

    def places_of(self, path: str) -> list[str]:
        """Where to look for something that can be recognised. A copy never looks in the original."""
        return list(dict.fromkeys([self.of(path), *[path] * (not self._is_copy)]))

    def _of_setting(self, path: str) -> str:
        return self.of(path) if path in self._moves.get("relinked", {}) else self._follow(path, self._output)

    def recipe(self, stored: Any) -> Any:
        return with_paths(stored, self._of_setting) if self.has_moved else stored

    def record(self, stored: dict[str, Any]) -> dict[str, Any]:
        """The contents of `run.json`, as if the run had been written here."""
        if not self.has_moved:
            return stored
        record = stored | {
            key: self.recipe(stored[key]) for key in ("recipe", "pins", "evaluated") if key in stored
        }
        now = {path: self._of_setting(path) for path in self._named}
        for report in (report for report in record.get("data", {}).values() if "source" in report):
            report["source"] = " + ".join(now.get(part, part) for part in report["source"].split(" + "))
        for old, new in now.items() if record.get("basis", {}).get("judge") else ():
            record["basis"]["judge"] = record["basis"]["judge"].replace(json.dumps(old), json.dumps(new))
        return record

    @cached_property
    def first_paths(self) -> dict[str, str]:
        """For each of the recipe's paths as it is now, what it was when the run began."""
        first = self._moves.get("first_paths", {})
        return {self._of_setting(path): first.get(path, path) for path in self._named if self.has_moved}

    def noted(self, relinked: Mapping[str, str], recipe: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """The entries for `run.json` once the run is written to here, and stores `recipe` if that is given.

        `relinked` has the new path of each file that is no longer where the run looks for it.
        """
        if not (self.has_moved or relinked):
            return {}
        links = {old: relinked[now] for old in self._named if (now := self._of_setting(old)) in relinked}
        moves = self._moves | {"relinked": self._moves.get("relinked", {}) | links}
        moves["locations"] = list(dict.fromkeys([*moves.get("locations", []), self._output, str(self._folder)]))
        if recipe is not None:
            moves["first_paths"] = {path: renamed(path, self.first_paths) for path in paths_in(recipe)}
            moves["relinked"] = {old: new for old, new in moves["relinked"].items() if old not in paths_in(recipe)}
        return {"moves": moves}

    def _follow(self, path: str, location: str) -> str:
        if path == location + WINNER_SUFFIX and not self._is_at(location):
            return str(self._folder) + WINNER_SUFFIX
        if self._is_at(location) or not (found := self._alongside(path, location)):
            return path
        level, moved = found
        if not level or exists(moved):
            return str(moved)
        # The folder around it came along without it. It is then missing, unless it was left behind by a move.
        is_missing = level <= self._levels_moved and (self._is_copy or not exists(path))
        return str(moved) if is_missing else path

    def _folders(self, location: str) -> Iterator[tuple[Path, Path]]:
        """The run's folder and then each folder around it, as it was and as it is."""
        was, parents = Path(location), list(self._folder.parents)
        if self._folder.parent.name == SUPERSEDED != was.parent.name:  # A pipeline put it one level deeper.
            del parents[0]
        return zip((was, *was.parents), (self._folder, *parents), strict=False)

    def _alongside(self, path: str, location: str) -> tuple[int, Path] | None:
        """How many levels above the run the path branches off, and where it would be had it moved with the run."""
        for level, (was, now) in enumerate(self._folders(location)):
            if Path(path).is_relative_to(was):
                # A folder that held the run has come along only if the run is still in the same place in it.
                if Path(path) == was and Path(location).relative_to(was) != self._folder.relative_to(now):
                    return None
                return level, now / Path(path).relative_to(was)
        return None

    @cached_property
    def _is_copy(self) -> bool:
        return not self._is_at(self._output) and os.path.exists(self._output)  # noqa: PTH110

    @cached_property
    def _levels_moved(self) -> int:
        """How many folders around the run came along, as a file that it names shows, or a copy of a recipe."""
        found = {path: self._alongside(path, self._output) for path in self._named}
        levels = [own[0] for path, own in found.items() if own and own[1] != Path(path) and exists(own[1])]
        for level, (was, now) in enumerate(self._folders(self._output)):
            if was != now and any(os.path.exists(was / file.name) for file in now.glob("*.y*ml")):  # noqa: PTH110
                levels.append(level)
        return max(levels, default=0)


def _shared(ours: tuple[str, ...], theirs: tuple[str, ...]) -> int:
    """How many names two paths begin with alike."""
    return len(os.path.commonprefix([ours, theirs]))

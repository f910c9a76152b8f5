"""From a file, a bundled name or a mapping, with overrides, to a typed recipe with absolute paths."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from lmbase.errors import InputError, suggest
from lmbase.section import Place, Section
from trimtab import bundled, yaml_text
from trimtab.mistakes import explain
from trimtab.schema import TASKS, AnyRecipe, keys_of, section_in, unnumbered
from trimtab.yaml_text import Key

RecipeSource = str | os.PathLike[str] | Mapping[str, Any]
Overrides = Sequence[str] | Mapping[str, Any]
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_FILE_NAME = re.compile(r".*\.(jsonl?|ndjson|[ct]sv|parquet|txt|md|xlsx?|gz|arrow|jinja|j2)", re.IGNORECASE)


def load_recipe(source: RecipeSource, overrides: Overrides | None = None) -> AnyRecipe:
    file = None if isinstance(source, Mapping) else _find(os.fspath(source))
    name = "the recipe" if file is None else os.fspath(source)  # type: ignore[arg-type]
    data, lines = (_plain(source), {}) if file is None else _read(file, name)
    typed = _parse_overrides(overrides or ())
    for key, value in typed.items():
        _assign(data, key, value)

    def is_typed(key: Key) -> bool:
        return any(key[: len(other)] == other for other in typed)

    def where(key: Key) -> str:
        if is_typed(key) or (key not in lines and any(other[: len(key)] == key for other in typed)):
            return "override"
        line = next((lines[key[:n]] for n in range(len(key), 0, -1) if key[:n] in lines), None)
        return f"{name}, line {line}" if line else name

    task = _task(data, where)
    if file is not None and "output" not in data:
        typed["output",] = data["output"] = f"runs/{file.stem}"
    for holder, key, place in _places(TASKS[task], data):
        # A bundled recipe keeps only its sample data beside it; its runs are the user's.
        is_beside = file and not is_typed(key) and (file.parent != bundled.FOLDER or key[0] in ("data", "tasks"))
        holder[key[-1]] = _absolute(holder[key[-1]], place, file.parent if file and is_beside else Path.cwd())
    try:
        return TASKS[task].model_validate(data)
    except ValidationError as error:
        raise InputError(explain(error, task, where)) from None


def _find(name: str) -> Path:
    path = Path(name).expanduser()
    return path.resolve() if path.is_file() else bundled.path_of(name)


def _read(file: Path, name: str) -> tuple[dict[str, Any], dict[Key, int]]:
    try:
        with file.open(encoding="utf-8-sig") as stream:
            data, lines = yaml_text.parse(stream.read(yaml_text.MAX_CHARACTERS + 1), name)
    except UnicodeDecodeError as error:
        raise InputError(f"{name} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from error
    if not isinstance(data, dict):
        raise InputError(f"{name} holds no `key: value` lines. `trimtab recipes demo` prints a recipe.")
    return data, lines


def _plain(value: Any) -> Any:
    """A copy of what Python code passed, as YAML would have given it."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _parse_overrides(overrides: Overrides) -> dict[Key, Any]:
    if isinstance(overrides, Mapping):
        return {tuple(key.split(".")): _plain(value) for key, value in overrides.items()}
    parsed: dict[Key, Any] = {}
    for override in [overrides] if isinstance(overrides, str) else overrides:
        dotted, _, text = override.partition("=")
        if not text.strip():
            raise InputError(f"The override {override!r} has no value. Write it as train.learning_rate=1e-5.")
        key = tuple(dotted.strip().split("."))
        parsed.pop(key, None)  # The later one wins, in its later place.
        parsed[key], _ = yaml_text.parse(text, f"The override {dotted}")
    return parsed


def _assign(data: dict[str, Any], key: Key, value: Any) -> None:
    """`null` removes a key, which brings back its default. A number picks an item of a list."""
    known = dict(keys_of(TASKS.get(str(data.get("task")), Section)))
    holder: Any = data
    for depth, part in enumerate(key, 1):
        is_item = isinstance(holder, list) and part.isdecimal() and int(part) < len(holder)
        if not is_item and not isinstance(holder, dict):
            found = f"{holder!r}, and has no keys to set"
            if isinstance(holder, list):
                found = f"a list of {len(holder)}, counted from 0, and has no item {part}"
            raise InputError(f"override: `{'.'.join(key[: depth - 1])}` is {found}.")
        place = int(part) if is_item else part
        inner = holder[place] if is_item else holder.get(place)
        if value is None and depth == len(key) and (is_item or place in holder):
            del holder[place]
            return
        if value is None and inner is None and any(unnumbered(key) in dict(keys_of(t)) for t in TASKS.values()):
            return
        if depth == len(key):
            holder[place] = value
        elif inner is None:
            holder[place] = {}
        elif isinstance(inner, str) and (*key[:depth], "name") in known:
            holder[place] = {"name": inner}  # A model's name is short for its section.
        holder = holder[place]


def _places(section: type[Section], data: Any, prefix: Key = ()) -> Iterator[tuple[dict[str, Any], Key, Place]]:
    """Each key that names something on disk, with the mapping that holds it."""
    if isinstance(data, list):
        for index, item in enumerate(data):
            yield from _places(section, item, (*prefix, str(index)))
    if not isinstance(data, dict) or data.get("base_url"):  # A served model's name is the server's affair.
        return
    for name, field in section.model_fields.items():
        if isinstance(data.get(name), list) and (inner := section_in(field)) and "dataset" in inner.model_fields:
            data[name] = [{"dataset": item} if isinstance(item, str) else item for item in data[name]]
        if isinstance(data.get(name), str):
            yield from ((data, (*prefix, name), mark) for mark in field.metadata if isinstance(mark, Place))
        elif inner := section_in(field):
            yield from _places(inner, data.get(name), (*prefix, name))


def _task(data: dict[str, Any], where: Any) -> str:
    task = data.get("task")
    if isinstance(task, str) and task in TASKS:
        return task
    for key in map(str, data if task is None else ()):
        if hint := suggest(key, ["task"]):
            raise InputError(f"{where((key,))}: `{key}` is not a key.{hint}")
    found = "is missing" if task is None else f"is {task!r}"
    raise InputError(f"{where(('task',))}: `task` {found}. Use one of: {', '.join(TASKS)}.")


def _absolute(name: str, place: Place, folder: Path) -> str:
    """A name stays as it is only where it could be on the hub and is not on disk."""
    path = folder / Path(name).expanduser()
    could_be_on_hub = place is Place.DISK_OR_HUB and _HUB_NAME.fullmatch(name) and not _FILE_NAME.fullmatch(name)
    return name if could_be_on_hub and not path.exists() else os.path.normpath(path)

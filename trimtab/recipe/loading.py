"""Loads a recipe from a file, a bundled name or a mapping.

The steps are: read the YAML, inline the recipes that a pipeline or a sweep names, apply the overrides, make the
paths absolute, and validate. A `Where` function maps each key to its origin (a file and line, or an override), so
that every error can point there.
"""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from functools import reduce
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from lmbase.chat.prompt_files import prompt_in_file
from lmbase.errors import InputError, suggest
from lmbase.rewards.naming import file_and_name
from lmbase.runs import RECIPE, WINNER, Run, is_run, whereabouts
from lmbase.section import Place, Recipe, Section
from lmbase.tasks.slots import placeholders
from trimtab.recipe import bundled, other_files, yaml_text
from trimtab.recipe.errors import explain
from trimtab.recipe.other_tools import refuse_other_config, task_hint
from trimtab.recipe.overrides import Overrides, assign, inner_recipes, parse, plain
from trimtab.recipe.schema import section_in, takes_code
from trimtab.recipe.yaml_text import Key
from trimtab.tasks import recipe_classes
from trimtab.workflows import links, space
from trimtab.workflows.config import SweepRecipe

RecipeSource = str | os.PathLike[str] | Mapping[str, Any]
Where = Callable[[Key], str]
_CANNOT_CONTAIN = {"pipeline": ("pipeline",), "sweep": ("pipeline", "sweep", "select", "audit")}
_CODE = "FILE.py"  # appended to a key, to ask where the path of a function starts
_CONTROL = re.compile(r"[\x00-\x1f\x85]")
_TOP_LEVEL = re.compile(r"""^["']?(\w+)["']?[ \t]*:[ \t"']*([\w-]*)""", re.MULTILINE)
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_FILE_NAME = re.compile(r".*\.(jsonl?|ndjson|[ct]sv|parquet|txt|md|xlsx?|gz|zstd?|arrow|jinja|j2)", re.IGNORECASE)


def load_recipe(source: RecipeSource, overrides: Overrides | None = None) -> Recipe:
    file = None if isinstance(source, Mapping) else _find(os.fspath(source), Path.cwd())
    name = "the recipe" if file is None else os.fspath(source)  # type: ignore[arg-type]
    data, lines = (plain(source), {}) if file is None else _read(file, name)
    typed = parse(overrides or ())
    _include(data, file.parent if file else Path.cwd())
    for key, value in typed.items():
        assign(data, key, value)
        _include(data, Path.cwd())

    def is_typed(key: Key) -> bool:
        key = tuple(".".join(key).split("."))
        return any(key[: len(other)] == other for other in typed)

    def where(key: Key) -> str:
        if is_typed(key) or (key not in lines and any(other[: len(key)] == key for other in typed)):
            return "override"
        line = next((lines[key[:n]] for n in range(len(key), 0, -1) if key[:n] in lines), None)
        return f"{name}, line {line}" if line else name

    if file is not None and "output" not in data:
        typed["output",] = data["output"] = f"runs/{file.stem}"
    _resolve_paths(data, where, lambda key: Path.cwd() if is_typed(key) else _base_folder(file, key))
    recipe = validated(data, where)
    _check_inner(data, where)
    return recipe


def validated(data: dict[str, Any], where: Where) -> Recipe:
    task = _task(data, where)
    try:
        return recipe_classes()[task].model_validate(data)
    except ValidationError as error:
        raise InputError(explain(error, data, where)) from None


def within(outer: Mapping[str, Any], inner: Mapping[str, Any], output: Path | str) -> dict[str, Any]:
    """A stage or a trial as a complete recipe, with its output folder and the outer recipe's seed as default."""
    return {**inner, "output": str(output), "seed": inner.get("seed", outer.get("seed", 0))}


def _inside(where: Where, place: Key) -> Where:
    named = f"stage {place[1]}" if place[0] == "stages" else "in `recipe`"
    return lambda key: f"{where((*place, *key))}, {named}"


def _base_folder(file: Path | None, key: Key) -> Path:
    """Where a relative path starts. In a bundled recipe, only sample data and code are relative to the file."""
    is_beside = file and (file.parent != bundled.FOLDER or {"data", "tasks", "queries", _CODE} & set(key))
    return file.parent if file and is_beside else Path.cwd()


def _include(data: dict[str, Any], folder: Path) -> None:
    """Reads the inner recipes that are given by name."""
    for place, inner in inner_recipes(data).items():
        if isinstance(inner, str):
            assign(data, place, _included(inner, folder, data["task"]))
        elif isinstance(inner, dict):
            _include(inner, folder)


def _included(name: str, folder: Path, outer: str) -> dict[str, Any]:
    data, lines = _read(file := _find(name, folder), name)
    data.pop("output", None)

    def where(key: Key) -> str:
        return f"{name}, line {lines[key]}" if key in lines else name

    _check_nesting(outer, data, where)
    _include(data, file.parent)
    _resolve_paths(data, where, lambda key: _base_folder(file, key))
    return data


def _check_nesting(outer: str, inner: dict[str, Any], where: Where) -> None:
    if (task := _task(inner, where)) in _CANNOT_CONTAIN[outer]:
        raise InputError(f"{where(('task',))}: `task` is {task}, which cannot be part of a {outer}.")


def _resolve_paths(data: dict[str, Any], where: Where, home: Callable[[Key], Path]) -> None:
    """Makes each path absolute. `home` gives the folder that a key's path starts from."""
    section = recipe_classes()[_task(data, where)]
    for holder, key, place in list(_places(section, data)):
        entry = int(key[-1]) if isinstance(holder, list) else key[-1]
        if place is Place.PROMPT:
            try:
                text = prompt_in_file(".".join(key), holder[entry], home(key))
            except InputError as error:
                raise InputError(f"{where(key)}: {error}") from error
            holder[entry] = text or holder[entry]
            # This is how the stored recipe, which has only the text, still says that the prompt is a template.
            if placeholders(text or "") and "variables" in section.model_fields and data.get("variables") is None:
                data["variables"] = {}
            continue
        if _CONTROL.search(name := holder[entry]):
            raise InputError(
                f"{where(key)}: `{'.'.join(key)}` is {name!r}, which has a control character. In double quotes a "
                "backslash starts an escape: use / or single quotes."
            )
        if place is Place.CODE:
            if parts := file_and_name(name):
                holder[entry] = f"{_absolute(parts[0], place, home((*key, _CODE)))}:{parts[1]}"
        elif not links.is_link(name):
            holder[entry] = _absolute(name, place, home(key))
    for outer, inner in inner_recipes(data).items():
        if isinstance(inner, dict):
            _check_nesting(data["task"], inner, _inside(where, outer))
            _resolve_paths(inner, _inside(where, outer), lambda key, outer=outer: home((*outer, *key)))  # type: ignore[misc]
    if data["task"] == "sweep" and isinstance(data.get("recipe"), dict) and isinstance(data.get("space"), dict):
        for dotted, values in data["space"].items():
            if isinstance(values, list) and dotted != "task":
                folder = home(("space", *dotted.split(".")))
                values[:] = [_resolved_choice(data["recipe"], dotted, value, folder, where) for value in values]


def _resolved_choice(base: dict[str, Any], dotted: str, value: Any, folder: Path, where: Where) -> Any:
    """A value in `space` may be a path. That is found out by putting it into a copy of the base recipe."""
    if not isinstance(value, str | dict | list):
        return value
    key, trial = tuple(dotted.split(".")), deepcopy(base)
    assign(trial, key, value, where(("space", dotted)))
    _resolve_paths(trial, where, lambda key: folder)
    if trial.get("variables") == {}:
        base.setdefault("variables", {})
    return reduce(lambda holder, part: holder[int(part) if isinstance(holder, list) else part], key, trial)


def _check_inner(data: dict[str, Any], where: Where) -> None:
    """Validates each stage or trial. A `stage:` link is a string, so it needs no resolving to be validated."""
    earlier: dict[str, Any] = {}
    for place, inner in inner_recipes(data).items():
        inside = _inside(where, place)
        if "output" in inner:
            raise InputError(f"{inside(('output',))}: `output` is set by the {data['task']}. Remove it.")
        if data["task"] == "pipeline":
            validated(whole := within(data, inner, data["output"]), inside)
            _check_inner(whole, inside)
            for key, name in links.links_in(inner):
                if problem := links.problem(inner, key, name, earlier):
                    raise InputError(f"{inside(key)}: `{'.'.join(key)}` {problem}")
            earlier[place[1]] = inner
        else:
            _check_trials(SweepRecipe.model_validate(data), where)


def _check_trials(sweep: SweepRecipe, where: Where) -> None:
    def blame(key: Key) -> str:
        searched = [name for name in sweep.space if f"{'.'.join(key)}.".startswith(f"{name}.")]
        searched += [name for name in sweep.space if name.startswith(f"{'.'.join(key)}.")]
        return f"{where(('space', searched[0]))}, in `space`" if searched else _inside(where, ("recipe",))(key)

    for values in space.corners(sweep):
        validated(within({"seed": sweep.seed}, space.trial(sweep, values), sweep.output), blame)


def _find(name: str, folder: Path) -> Path:
    path = _joined(folder, name)
    if os.path.isfile(path):  # noqa: PTH113
        other_files.refuse_other_file(path, name)
        return path.resolve()
    if os.path.isdir(path) and name not in bundled.summaries():  # noqa: PTH112
        other_files.refuse_folder(path, name)
    return bundled.path_of(name)


def _joined(folder: Path, name: str) -> Path:
    """pathlib raises on `~draft.csv`, and on asking whether a name that is too long exists. `os.path` does not."""
    return folder / os.path.expanduser(name)  # noqa: PTH111


def _read(file: Path, name: str) -> tuple[dict[str, Any], dict[Key, int]]:
    try:
        with file.open(encoding="utf-8-sig") as stream:
            text = stream.read(yaml_text.MAX_CHARACTERS + 1)
    except UnicodeDecodeError as error:
        raise InputError(f"{name} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from error
    # Before parsing, because Axolotl's configs have keys without a value, which a recipe may not.
    refuse_other_config(dict(_TOP_LEVEL.findall(text)), name, recipe_classes())
    data, lines = yaml_text.parse(text, name)
    if not isinstance(data, dict):
        raise InputError(f"{name} holds no `key: value` lines. `trimtab recipes demo` prints an example.")
    if file.name in (RECIPE, WINNER) and is_run(file.parent):  # A run wrote it, with the paths of that time.
        data = whereabouts(Run(file.parent)).recipe(data)
    return data, lines


def _places(section: type[Section], data: Any, prefix: Key = ()) -> Iterator[tuple[Any, Key, Place]]:
    """Each key that names something on disk, with the mapping or list that holds it."""
    if isinstance(data, list):
        for index, item in enumerate(data):
            yield from _places(section, item, (*prefix, str(index)))
    if not isinstance(data, dict) or data.get("base_url"):  # A served model's name is not a path.
        return
    for name, field in section.model_fields.items():
        if isinstance(data.get(name), list) and (inner := section_in(field)) and "dataset" in inner.model_fields:
            data[name] = [{"dataset": item} if isinstance(item, str) else item for item in data[name]]
        if isinstance(data.get(name), list) and name == "other_models":
            data[name] = [{"name": item} if isinstance(item, str) else item for item in data[name]]
        if isinstance(data.get(name), list) and takes_code(field):
            texts = [index for index, item in enumerate(data[name]) if isinstance(item, str)]
            yield from ((data[name], (*prefix, name, str(index)), Place.CODE) for index in texts)
        if isinstance(data.get(name), dict) and Place.PROMPT in field.metadata:
            named = [own for own, text in data[name].items() if isinstance(text, str)]
            yield from ((data[name], (*prefix, name, own), Place.PROMPT) for own in named)
        if isinstance(data.get(name), str):
            marks = [Place.CODE] if takes_code(field) else field.metadata
            yield from ((data, (*prefix, name), mark) for mark in marks if isinstance(mark, Place))
        elif inner := section_in(field):
            yield from _places(inner, data.get(name), (*prefix, name))


def _task(data: dict[str, Any], where: Where) -> str:
    task = data.get("task")
    if isinstance(task, str) and task in recipe_classes():
        return task
    for key in map(str, data if task is None else ()):
        if hint := suggest(key, ["task"]):
            raise InputError(f"{where((key,))}: `{key}` is not a key.{hint}")
    refuse_other_config(data, where(()), recipe_classes())
    found = "is missing" if task is None else f"is {task!r}"
    hint = task_hint(task, recipe_classes()) if task else ""
    listed = f" {'The tasks are' if hint else 'Use one of'}: {', '.join(recipe_classes())}."
    raise InputError(f"{where(('task',))}: `task` {found}.{hint}{listed}")


def _absolute(name: str, place: Place, folder: Path) -> str:
    """A name is left as it is only if it could be a Hub name and does not exist on disk."""
    path = _joined(folder, name)
    could_be_on_hub = place is Place.DISK_OR_HUB and _HUB_NAME.fullmatch(name) and not _FILE_NAME.fullmatch(name)
    return name if could_be_on_hub and not os.path.exists(path) else os.path.normpath(path)  # noqa: PTH110

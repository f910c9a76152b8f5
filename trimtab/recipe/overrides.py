"""Dotted keys, and setting them in a recipe that is still plain data."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from lmbase.errors import InputError, suggest
from lmbase.rewards.naming import PassedFunction
from lmbase.section import Section
from trimtab.recipe import yaml_text
from trimtab.recipe.schema import keys_of, unnumbered
from trimtab.recipe.yaml_text import Key
from trimtab.tasks import recipe_classes

Overrides = Sequence[str] | Mapping[str, Any]
# Sections of a sweep whose own keys are dotted.
_DOTTED = ("space", "at_most", "at_least")


def plain(value: Any) -> Any:
    """A copy of what Python code passed, as YAML would have given it."""
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if callable(value):
        return PassedFunction(value)
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def parse(overrides: Overrides) -> dict[Key, Any]:
    if isinstance(overrides, Mapping):
        return {tuple(key.split(".")): value for key, value in plain(overrides).items()}
    parsed: dict[Key, Any] = {}
    for override in [overrides] if isinstance(overrides, str) else overrides:
        dotted, _, text = override.partition("=")
        if not text.strip():
            raise InputError(f"The override {override!r} has no value. Write it as train.learning_rate=1e-5.")
        key = tuple(dotted.strip().split("."))
        parsed.pop(key, None)  # The later override wins, and is applied in its own turn.
        parsed[key], _ = yaml_text.parse(text, f"The override {dotted}")
    return parsed


def inner_recipes(data: Mapping[str, Any]) -> dict[Key, Any]:
    """The recipes inside a pipeline or a sweep, by key."""
    if data.get("task") == "pipeline" and isinstance(data.get("stages"), dict):
        return {("stages", name): stage for name, stage in data["stages"].items()}
    return {("recipe",): data["recipe"]} if data.get("task") == "sweep" and "recipe" in data else {}


def assign(data: dict[str, Any], key: Key, value: Any, who: str = "override") -> None:
    """`null` removes a key, which restores its default. A number in the key is an index into a list."""
    for outer, recipe in inner_recipes(data).items():
        if key[: len(outer)] == outer != key and isinstance(recipe, dict):
            assign(recipe, key[len(outer) :], value, who)
            return
    stages = [place[1] for place in inner_recipes(data) if place[0] == "stages"]
    if stages and key[0] == "stages" and key[2:] not in ((), ("task",)) and key[1] not in stages:
        raise InputError(f"{who}: there is no stage {key[1]}.{suggest(key[1], stages)}")
    if data.get("task") == "sweep" and key[0] in _DOTTED and key[1:]:
        is_bound = key[0] == "space" and key[-1] in ("low", "high", "log")
        key = (key[0], ".".join(key[1:-1]), key[-1]) if is_bound else (key[0], ".".join(key[1:]))
    classes = recipe_classes()
    known = dict(keys_of(classes.get(str(data.get("task")), Section)))
    holder: Any = data
    for depth, part in enumerate(key, 1):
        is_item = isinstance(holder, list) and part in map(str, range(len(holder)))
        if not is_item and not isinstance(holder, dict):
            found = f"{holder!r}, and has no keys to set"
            if isinstance(holder, list):
                found = f"a list of {len(holder)}, numbered from 0, and has no item {part}"
            raise InputError(f"{who}: `{'.'.join(key[: depth - 1])}` is {found}.")
        place = int(part) if is_item else part
        inner = holder[place] if is_item else holder.get(place)
        if value is None and depth == len(key) and (is_item or place in holder):
            del holder[place]
            return
        if value is None and inner is None and any(unnumbered(key) in dict(keys_of(t)) for t in classes.values()):
            return
        if depth == len(key):
            holder[place] = value
        elif inner is None:
            holder[place] = {}
        elif isinstance(inner, str) and (*unnumbered(key[:depth]), "name") in known:
            holder[place] = {"name": inner}  # A model's name is short for its section.
        holder = holder[place]

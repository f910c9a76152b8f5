"""All that a program may rely on, one fact a line. `python -m tests.released.surface` pins new ones."""

import dataclasses
import inspect
from pathlib import Path
from typing import Literal, get_args, get_origin, get_type_hints

import typer
from pydantic import BaseModel
from trl import DPOConfig

import trimtab
from trimtab import cli
from trimtab.recipe import bundled
from trimtab.recipe.schema import keys_of
from trimtab.tasks import recipe_classes

PINNED = Path(__file__).with_name("surface.txt")
MEMBERS = {
    "AirRep": "encode from_pretrained save_pretrained",
    "Attributor": "add audit explain group_scores load rows scores select trust write",
    "BPOTrainer": "__init__",
    "HaloConfig": "__init__",
    "HaloTrainer": "__init__",
    "Koala": "__init__ observe",
    "MetaSPO": "__init__ run",
    "PreconditionedSGD": "__init__",
    "Run": "__init__ metrics model_path record report_path status system_prompt task winner",
    "StabSGD": "__init__ observe",
    "Task": "__init__",
}


def arguments(name, function):
    yield name
    given = inspect.signature(function).parameters.values() if callable(function) else ()
    for place, argument in enumerate(own for own in given if own.name != "self"):
        default = "" if argument.default is argument.empty else f" = {argument.default!r}"
        where = place if argument.kind is argument.POSITIONAL_OR_KEYWORD else argument.kind.description
        yield f"{name} ({where}) {argument.name}{default}"


def names():
    for name in trimtab.__all__:
        value = getattr(trimtab, name)
        yield from arguments(name, value) if inspect.isfunction(value) else [name]
        for member in MEMBERS.get(name, "").split():
            yield from arguments(f"{name}.{member}", getattr(value, member))
    result = get_type_hints(trimtab.MetaSPO.run)["return"]
    yield from (f"MetaSPO.run returns {field.name}" for field in dataclasses.fields(result))
    inherited = {field.name for field in dataclasses.fields(DPOConfig)}
    for field in dataclasses.fields(trimtab.BPOConfig):
        if field.name not in inherited:
            yield f"BPOConfig.{field.name} = {field.default!r}"


def commands():
    for name, command in typer.main.get_command(cli.app).commands.items():
        for option in command.params:
            yield f"trimtab {name} {option.opts[0]} = {option.default!r}"
    yield from (f"trimtab recipes {name}" for name in bundled.summaries() | bundled.launchers())


def choices(kind):
    if get_origin(kind) is Literal:
        return list(get_args(kind))
    return [choice for inner in get_args(kind) for choice in choices(inner)]


def keys():
    for task, recipe in recipe_classes().items():
        for key, field in keys_of(recipe):
            name = f"{task}: {'.'.join(key)}"
            default = None if field.is_required() else field.get_default(call_default_factory=True)
            yield name if default is None or isinstance(default, BaseModel) else f"{name} = {default!r}"
            yield from (f"{name} takes {choice}" for choice in choices(field.annotation))


def lines():
    return {*names(), *commands(), *keys()}


def pinned():
    return set(PINNED.read_text(encoding="utf-8").splitlines())


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in sorted(pinned() | lines())), encoding="utf-8")

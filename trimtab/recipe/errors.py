"""Turns pydantic's validation errors into sentences that name the key and the likely fix."""

from collections.abc import Callable
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from lmbase.errors import suggest
from lmbase.section import Section, SettingError
from trimtab.recipe import other_tools
from trimtab.recipe.schema import keys_of, section_in, takes_code, unnumbered
from trimtab.recipe.yaml_text import Key
from trimtab.tasks import recipe_classes


def explain(error: ValidationError, recipe: dict[str, Any], where: Callable[[Key], str]) -> str:
    """One line for each invalid key."""
    errors = error.errors()
    # A misspelt key also shows up as a missing one. Only the misspelling is reported.
    if any(details["type"] == "extra_forbidden" for details in errors):
        errors = [details for details in errors if details["type"] != "missing"]
    found = dict(_explain(details, recipe) for details in reversed(errors))
    # Where a key takes several forms, a validator that objected has accepted the form, and so knows best.
    found |= (_explain(details, recipe) for details in reversed(errors) if _objection(details))
    # Where a key takes text or a mapping, pydantic reports both. The deeper error is the useful one.
    deepest = [key for key in found if not any(other[: len(key)] == key != other for other in found)]
    return "\n".join(f"{where(key)}: `{'.'.join(key)}` {found[key]}" for key in reversed(deepest))


def _objection(details: ErrorDetails) -> SettingError | None:
    return cause if isinstance(cause := details.get("ctx", {}).get("error"), SettingError) else None


def _explain(details: ErrorDetails, recipe: dict[str, Any]) -> tuple[Key, str]:
    fields = dict(keys_of(recipe_classes()[recipe["task"]]))
    kind, value, path = details["type"], details["input"], list(map(str, details["loc"]))
    key: Key = ()
    for index, part in enumerate(path):  # Between the keys, `loc` names the branches of unions.
        is_unknown = kind == "extra_forbidden" and index == len(path) - 1
        is_entry = (
            key[-1:] in (("columns",), ("compare",), ("stages",), ("at_most",), ("at_least",)) and part != "[key]"
        )
        if unnumbered((*key, part)) in fields or is_unknown or is_entry:
            key = (*key, part)
    if cause := _objection(details):
        return (*key, *filter(None, cause.key.split("."))), cause.problem
    if kind == "extra_forbidden":
        return key, _unknown((*unnumbered(key[:-1]), key[-1]), value, recipe)
    if kind == "missing":
        return key, "is missing. " + " ".join(str(fields[unnumbered(key)].description).split())
    choices = details.get("ctx", {}).get("expected", "").split("'")[1::2]
    if path[-1:] == ["[key]"] and choices:
        return key, (
            f"is not one of {', '.join(choices)}. "
            f"Put Trimtab's name first and your file's second, as in {{{choices[0]}: question}}."
        )
    if key in (_DIVERGENCE, _DIVERGENCE[:1], ("loss", "ratio")) and (loss := other_tools.loss_hint(value)):
        return key, f"is {value!r}.{loss}" + f" Its choices are: {', '.join(choices)}." * bool(choices)
    if kind == "model_type" and key == ("train",) and isinstance(value, str):
        return key, f"is {value!r}, but holds the training settings. For a file, write `data: {{train: ...}}`."
    if kind == "model_type" and (section := section_in(fields[unnumbered(key)])):
        return key, f"is {value!r}, but should hold keys, such as {{{_main_key(section)}: ...}}."
    problem = f"is {value!r}, but {details['msg'].removeprefix('Input ')}."
    if kind == "literal_error":
        takes_function = (field := fields.get(unnumbered(key))) and takes_code(field)
        problem += suggest(str(value), choices) or " Or name your function as FILE.py:NAME." * bool(takes_function)
    elif kind == "string_type" and isinstance(value, dict) and list(value) == ["stage"]:
        problem += f" Write stage:{value['stage']}, with no space."
    elif key == ("model",) and isinstance(value, list) and ("other_models",) in fields:
        problem += " Name one model here, and list the rest as `other_models`."
    elif kind == "string_type" and isinstance(value, int | float | dict):
        problem += " Put it in quotes."
    elif kind == "dict_type":
        problem = f"is {value!r}, but should hold `key: value` lines."
    elif kind == "bool_type":
        problem += " Write true or false."
    elif kind == "list_type":
        problem += " Put it in [brackets]."
    return key, problem


def _main_key(section: type[Section]) -> str:
    """The key that the section needs, or that names its rows, or else its first."""
    fields = section.model_fields
    return next((name for name in fields if fields[name].is_required() or name == "eval"), next(iter(fields)))


def _unknown(key: Key, value: Any, recipe: dict[str, Any]) -> str:
    task, name = recipe["task"], key[-1]
    known = [other for other, _ in keys_of(recipe_classes()[task])]
    if (meant := (*key[:-1], _FOR_HELD_OUT.get(name, ""))) in known and key[:-1] == ("data",):
        return f"has no effect in task {task}. Did you mean `{meant[-1]}`?"
    if key in (("data", "train"), ("data", "eval")) and ("data", "prompts") in known:
        return f"has no effect in task {task}. Did you mean `prompts`?"
    if name in _OF_A_SOURCE and key[0] == "data":
        sources = [home[1] for home in known if home[0] == "data" and home[2:] == (name,)]
        if split := next((own for own in sources if key[1] in (own, name)), None):
            entry = f"{{dataset: FILE, {name}: ...}}"
            return f"belongs to an entry in a list of sources. Write `data: {{{split}: [{entry}]}}`."
    if name in other_tools.SAMPLING and ("samples",) in known and not (len(key) == 1 and recipe.get("tasks")):
        draws = ", and its `draws` are sampled at temperature 1" * (("samples", "draws") in known)
        tasks = " For the replies to `tasks`, write `model: {name: ..., temperature: ...}`." * ("tasks" in recipe)
        return f"is not a key. Remove it: the answers of `samples` are greedy{draws}.{tasks}"
    if owners := [other for other, kind in recipe_classes().items() if key in dict(keys_of(kind))]:
        if task in _INSIDE:
            return f"has no effect in task {task}. {_INSIDE[task].format(key[0])}"
        fitting = [other for other in owners if _is_valid(recipe | {"task": other})]
        return f"has no effect in task {task}. Remove it{f', or set `task: {fitting[0]}`' if fitting else ''}."
    siblings = [other[-1] for other in known if other[:-1] == key[:-1]]
    if (renamed := other_tools.RENAMED.get(name)) in siblings:
        return f"is not a key. Did you mean `{renamed}`?"
    for home in (home for home in other_tools.keys_for(name) if home in known):
        if home[-1] == "loss_type" and task != "kto" and (loss := other_tools.loss_hint(value, "write instead")):
            return f"is not a key.{loss}"
        found = f"Did you mean `{home[-1]}`?" if home[:-1] == key[:-1] else _placed(home, recipe)
        return f"is not a key. {found}" + _SOURCE * (home[0] == "data" and isinstance(value, list | dict))
    if homes := [other for other in known if other[-1] == name or ".".join(other) == name]:
        return f"is in the wrong place. {_placed(homes[0], recipe)}"
    if ("lora",) in known and (advice := other_tools.advice_for(name)):
        return f"is not a key. {advice}"
    hint = suggest(name, siblings) or f" The keys here are: {', '.join(siblings)}."
    passed = " Other TrainingArguments go in `train.extra`." if key[:-1] == ("train",) else ""
    return f"is not a key.{hint}{passed}"


def _placed(key: Key, recipe: dict[str, Any]) -> str:
    if len(key) == 1:
        return f"Write it as `{key[0]}: ...`, at the top level."
    # A model that is given by its name needs a section first.
    name = f"name: {recipe[key[0]]}, " if len(key) == 2 and isinstance(recipe.get(key[0]), str) else ""
    nested = f"{key[0]}: {{{name}{': {'.join(key[1:])}: ...{'}' * (len(key) - 1)}"
    return f"Nest it as `{nested}`; in an override or `space` it is `{'.'.join(key)}`."


def _is_valid(recipe: dict[str, Any]) -> bool:
    try:
        recipe_classes()[recipe["task"]].model_validate(recipe)
    except ValidationError:
        return False
    return True


_INSIDE = {
    "pipeline": "To set it for a stage, use `stages.NAME.{}`.",
    "sweep": "To set it for the trials, use `recipe.{}`.",
}
_FOR_HELD_OUT = {"train": "eval", "limit": "eval_limit"}
_OF_A_SOURCE = ("sample_by", "weight", "columns")
_DIVERGENCE = ("loss", "divergence")
_SOURCE = " Give it a file or a Hub name, or a list of those. The layout of the rows is detected."

"""Generates the recipe reference and its JSON Schema from the fields of the recipe classes.

python -m trimtab.recipe.reference docs
"""

import json
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo
from pydantic.json_schema import models_json_schema

from align.config import TrainConfig
from align.objectives.table import OBJECTIVES
from lmbase.section import MAY_CHANGE, Section
from trimtab.recipe.schema import keys_of, section_in
from trimtab.tasks import TASKS, recipe_classes

_INTRODUCTION = """\
# Recipe reference

This page lists every key of every task. [Recipes and runs](recipes.md) explains the format.
A section that several tasks share, such as `train`, is described once, under the first task that has it.
A key marked † may be changed when you resume a run. Data files may move, but their rows must stay the same.

`make reference` generates this page and [recipe.schema.json](recipe.schema.json) from the code.
"""
# Headings for the sections that appear under more than one key, or whose key alone would mislead.
_TITLES = {
    "data.train": "A Hub data set or an item of a list, in `data.train` or `data.eval`",
    "model": "`model`, `optimizer_model` and `judge_model`",
    "reward": "A part of a `reward`",
    "space": "A range, in `space`",
    "tasks.source": "A task, in `tasks.source` or `tasks.unseen`",
}


def pages() -> dict[str, str]:
    return {"recipe-reference.md": _markdown(), "recipe.schema.json": json.dumps(_schema(), indent=1) + "\n"}


def _markdown() -> str:
    text, classes, described = _INTRODUCTION, recipe_classes(), set[type[Section]]()
    for names in (list(OBJECTIVES), *([name] for name in TASKS)):
        fields = [(key, field, name) for name in names for key, field in keys_of(classes[name])]
        text += "\n## " + _listed(names) + "\n"
        text += _table({key[0]: field for key, field, _ in fields if len(key) == 1})
        for key, field, name in fields:
            if (section := section_in(field)) and section not in described:
                described.add(section)
                dotted = ".".join(key)
                differs = any(section_in(other) != section for same, other, _ in fields if same == key)
                title = _TITLES.get(dotted, f"`{dotted}`" + f" of `{name}`" * differs)
                text += f"\n### {title}\n{_table(section.model_fields)}"
    return text


def _listed(names: Sequence[str]) -> str:
    *others, last = (f"`{name}`" for name in names)
    return f"{', '.join(others)} and {last}" if others else last


def _table(fields: Mapping[str, FieldInfo]) -> str:
    return "\n| Key | Default | Meaning |\n|---|---|---|\n" + "".join(
        f"| `{name}`{' †' * (MAY_CHANGE in field.metadata)} | {_default(field)} | {_meaning(field)} |\n"
        for name, field in fields.items()
    )


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    if field is TrainConfig.model_fields["fp16"]:  # Its real default depends on the GPU.
        return ""
    value = field.get_default(call_default_factory=True)
    return "" if value is None or section_in(field) else f"`{json.dumps(value).strip(chr(34))}`"


def _meaning(field: FieldInfo) -> str:
    kinds = (field.annotation, *get_args(field.annotation))
    choices = [f"`{choice}`" for kind in kinds if get_origin(kind) is Literal for choice in get_args(kind)]
    assert field.description, "every key needs a docstring"
    return " ".join(field.description.split()) + (f" One of {', '.join(choices)}." if len(choices) > 1 else "")


def _schema() -> dict[str, Any]:
    classes = recipe_classes()
    _, schema = models_json_schema([(recipe, "validation") for recipe in classes.values()], title="Trimtab recipe")
    for recipe in set(classes.values()):
        schema["$defs"][recipe.__name__]["required"].remove("output")
    # An inner recipe may also be given by name, which the loader resolves before validation.
    inner = {"type": ["string", "object"]}
    schema["$defs"]["PipelineRecipe"]["properties"]["stages"]["additionalProperties"] = inner
    schema["$defs"]["SweepRecipe"]["properties"]["recipe"] |= inner
    branches = [
        {"if": {"properties": {"task": {"const": task}}}, "then": {"$ref": f"#/$defs/{recipe.__name__}"}}
        for task, recipe in classes.items()
    ]
    return schema | {"properties": {"task": {"enum": list(classes)}}, "required": ["task"], "allOf": branches}


if __name__ == "__main__":
    for name, content in pages().items():
        (Path(sys.argv[1]) / name).write_text(content, encoding="utf-8")

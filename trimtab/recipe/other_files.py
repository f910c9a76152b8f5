"""Recognises a data file, a model or a run that was given in place of a recipe, and says what to give instead."""

import json
import os
import re
import shlex
from pathlib import Path

from lmbase.errors import InputError
from lmbase.runs import RECIPE, is_run
from trimtab.recipe.yaml_text import MAX_CHARACTERS

_ROWS = re.compile(r".*\.(jsonl|ndjson|[ct]sv|parquet|xlsx?|arrow|gz|zst)", re.IGNORECASE)
_ROWS_OR_RECIPE = re.compile(r".*\.(json|txt|md)", re.IGNORECASE)
_HAS_TASK = re.compile(r"""\btask["']?\s*:""")
_CONFIGS = ("config.json", "adapter_config.json")


def refuse_folder(folder: Path, name: str) -> None:
    if is_run(folder) and (folder / RECIPE).exists():
        recipe = shlex.quote(str(Path(name, RECIPE)))
        raise InputError(f"{name} is a run's folder, not a recipe. Its recipe is {recipe}: give that instead.")
    if _is_model(folder):
        advice = _example("fine-tune", "YOUR_ROWS.jsonl", f"model={_as_yaml(name)}")
        raise InputError(f"{name} is a model, not a recipe. {advice}")
    if recipes := sorted(file.name for file in folder.glob("*.y*ml")):
        example = shlex.quote(str(Path(name, recipes[0])))
        raise InputError(f"{name} is a folder, not a recipe. Give one of the recipes in it, such as {example}.")
    if any(_ROWS.fullmatch(file.name) or _ROWS_OR_RECIPE.fullmatch(file.name) for file in folder.iterdir()):
        raise InputError(f"{name} is a folder of data, not a recipe. {_example('train on', name)}")
    raise InputError(
        f"{name} is a folder, not a recipe. Give a YAML file. `trimtab recipes demo` prints an example."
    )


def refuse_other_file(file: Path, name: str) -> None:
    is_of_model = file.name in _CONFIGS or (file.suffix in (".safetensors", ".bin") and _is_model(file.parent))
    is_of_run = file.name == "run.json" and file.with_name(RECIPE).exists()
    if is_of_run or (is_of_model and not _has_task(file)):
        refuse_folder(file.parent, os.path.dirname(name) or ".")  # noqa: PTH120
    if _ROWS.fullmatch(file.name) or (_ROWS_OR_RECIPE.fullmatch(file.name) and not _has_task(file)):
        raise InputError(f"{name} looks like a data file, not a recipe. {_example('train on', name)}")


def _is_model(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _CONFIGS)


def _has_task(file: Path) -> bool:
    with file.open(encoding="utf-8-sig", errors="replace") as stream:
        text = stream.read(MAX_CHARACTERS)
    return not text.lstrip().startswith("[") and bool(_HAS_TASK.search(text))


def _as_yaml(text: str) -> str:
    return text if re.fullmatch(r"[\w.-]*/[\w./-]*", text) else json.dumps(text, ensure_ascii=False)


def _example(verb: str, *arguments: str) -> str:
    return f"To {verb} it, run `trimtab init {shlex.join(arguments)} > first.yaml`, and give first.yaml instead."

"""Links between the stages of a pipeline.

The value `stage:NAME` stands for something that an earlier stage produced. The key that holds the link decides
what that is: `model` takes the stage's model, `data.train` its rows, and so on.
"""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from lmbase.errors import suggest
from lmbase.runs import Run
from lmbase.runs.moves import with_paths
from trimtab.recipe.yaml_text import Key
from trimtab.tasks import Product, all_tasks, run_folder

_PREFIX = "stage:"
_PRODUCT_BY_KEY = {
    **dict.fromkeys(("model", "name", "reference", "optimizer_model", "judge_model", "judge"), Product.MODEL),
    **dict.fromkeys(("train", "eval", "prompts", "dataset"), Product.ROWS),
    **dict.fromkeys(("attribution", "encoder"), Product.INDEX),
    "system_prompt": Product.SYSTEM_PROMPT,
}


def is_link(value: Any) -> bool:
    return isinstance(value, str) and value.startswith(_PREFIX)


def links_in(value: Any, key: Key = ()) -> Iterator[tuple[Key, str]]:
    """The key of each link, and the stage that it names."""
    if is_link(value):
        yield key, value.removeprefix(_PREFIX).strip()
    elif isinstance(value, dict | list):
        for part, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from links_in(item, (*key, str(part)))


def _names(key: Key) -> Key:
    """Splits the dotted keys of a sweep's `space`, and drops list indices."""
    return tuple(name for part in key for name in part.split(".") if not name.isdecimal())


def _product(key: Key) -> Product | None:
    return Product.SYSTEM_PROMPT if _names(key)[-2:-1] == ("compare",) else _PRODUCT_BY_KEY.get(_names(key)[-1])


def _task_of(stage: Mapping[str, Any]) -> Any:
    return stage["recipe"]["task"] if stage["task"] == "sweep" else stage["task"]


def problem(stage: Mapping[str, Any], key: Key, name: str, earlier: Mapping[str, Mapping[str, Any]]) -> str | None:
    """What is wrong with the link at `key`, as the end of a sentence that starts with that key."""
    if (product := _product(key)) is None:
        return "cannot come from a stage. Only a model, a system prompt, data rows or an attribution index can."
    if name not in earlier:
        return f"is stage:{name}, but no stage before it has that name.{suggest(name, earlier)}"
    made = all_tasks()[task := _task_of(earlier[name])].products
    # `evaluate` also accepts a prompt search as its model: it then measures the prompt that was found.
    is_evaluated = _task_of(stage) == "evaluate" and _names(key) in (("model",), ("model", "name"))
    if product in made or (is_evaluated and Product.SYSTEM_PROMPT in made):
        return None
    return f"takes {product}, which the `{task}` stage {name} does not produce. Name another stage."


def resolve(
    value: Any, folders: Mapping[str, Path], new_paths: Mapping[str, Mapping[str, str]], key: Key = ()
) -> Any:
    """A recipe with each link replaced by what it stands for. A sweep stands for its winner.

    `new_paths` has, for each finished stage, the files that its recipe now names by another path than its run.
    """
    if isinstance(value, dict):
        return {part: resolve(item, folders, new_paths, (*key, part)) for part, item in value.items()}
    if isinstance(value, list):
        return [resolve(item, folders, new_paths, key) for item in value]
    if not is_link(value) or (product := _product(key)) is None:
        return value
    run = Run(folders[stage := value.removeprefix(_PREFIX).strip()])
    run = run.winner if run.task == "sweep" else run
    made = all_tasks()[run.task].products.get(product, run_folder)(run, _names(key))
    return with_paths(made, lambda path: new_paths.get(stage, {}).get(path, path), _names(key)[-1])

"""Whatever the loader is given, it gives a recipe that survives saving, or an `InputError`."""

from functools import cache
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from lmbase.errors import InputError
from trimtab.recipe import bundled, yaml_text
from trimtab.recipe.loading import load_recipe
from trimtab.recipe.schema import keys_of
from trimtab.tasks import recipe_classes

TASKS = recipe_classes()
TUNING = {"task": "sft", "model": "a/b", "data": {"train": [{"dataset": "a.csv", "weight": 1}]}, "lora": {"r": 2}}
SWEEP = {
    "task": "sweep",
    "recipe": TUNING,
    "space": {"model": ["a/b", "c"], "lora.r": {"low": 1, "high": 4}},
    "minimize": "eval.loss",
    "at_most": {"eval.kl": 1},
}
NAMES = sorted({key[-1] for recipe in TASKS.values() for key, _ in keys_of(recipe)})
PIECES = [
    *" \t\n\r\"'\\#:,.-?[]{}|>%@`!&*=~/\0\x1b\x85\xa0\u2028\ufeffé😀",
    *(": ", "- ", "\n  ", "---\n", "%YAML 1.1\n---\n", "%YAML 1.3\n---\n", "&a ", "*a", "<<", '"\\U', "FFFFFFFF"),
    *("!!int ", "!!float ", "!!bool ", "!!map ", "!!str ", "0", "1", "0x", "0o", "_", "1e", ".inf", "null", "no"),
    *("2026-01-02", "a", '"\\ud800"'),
]
ODD = [
    *(None, True, 0, 1, -1, 2, 0.5, 1e-7, 1e22, 10**400, float("inf"), float("nan"), [], {}),
    *("", "a/b", "a.csv", "~nobody-here/a", "a\0", "\ud800", "a" * 300, "stage:a", "demo", "http://[", "lora.r"),
    *TASKS,
]
texts = st.lists(st.sampled_from(PIECES), max_size=6).map("".join)
names = st.sampled_from(NAMES) | st.sampled_from(["", "0", "9", "a", "a.b", "low", "data.train.0", "[key]"])
scalars = st.sampled_from(ODD) | texts
flat = scalars | st.lists(scalars, max_size=2) | st.dictionaries(names | st.just(1), scalars, max_size=2)
values = st.one_of(scalars, flat.map(lambda value: [value]), st.dictionaries(names, flat, max_size=2))


@cache
def starts():
    """A valid recipe of each task."""
    named = ("demo", "kto", "online", "prompts", "evaluate")
    found = {name: load_recipe(name).model_dump(exclude_defaults=True) for name in named}
    stages = load_recipe("repair").stages.values()
    found |= {stage["task"]: stage for stage in stages if stage["task"] in ("attribution", "select")}
    found["audit"] = {"task": "audit", "attribution": "why"}
    found["generate"] = load_recipe("iterated-bpo").stages["sample1"]
    pipeline = {"task": "pipeline", "stages": {"a": TUNING, "b": TUNING | {"model": "stage:a"}, "c": SWEEP}}
    return {recipe["task"]: recipe | {"output": "o"} for recipe in (*found.values(), TUNING, SWEEP, pipeline)}


def places(value, key=()):
    """Each key that a recipe has, and each that its task lets it have."""
    if isinstance(value, dict) and "task" in value:
        yield from ((*key, *own) for own, _ in keys_of(TASKS[value["task"]]))
    if isinstance(value, dict | list):
        for part, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield (*key, part)
            yield from places(item, (*key, part))


@cache
def keys(task):
    return st.sampled_from(list(places(starts()[task])))


def changed(holder, key, value):
    if not key:
        return value
    if isinstance(holder, list) and isinstance(key[0], int):
        return [changed(item, key[1:], value) if at == key[0] else item for at, item in enumerate(holder)]
    holder = holder if isinstance(holder, dict) else {}
    return holder | {key[0]: changed(holder.get(key[0]), key[1:], value)}


def check(source, overrides=None):
    try:
        recipe = load_recipe(source, overrides)
    except InputError:
        return
    Path("saved.yaml").write_text(yaml_text.dump(recipe.model_dump(exclude_none=True)), encoding="utf-8")
    saved = load_recipe("saved.yaml")
    assert saved == recipe or repr(saved) == repr(recipe)  # A NaN equals itself only as text.


def test_the_recipes_that_are_mutated_are_valid_and_of_every_task():
    assert (
        {load_recipe(recipe).task for recipe in starts().values()}
        == set(TASKS)
        == {
            "sft",
            "bpo",
            "kto",
            "online",
            "prompts",
            "attribution",
            "select",
            "audit",
            "evaluate",
            "generate",
            "pipeline",
            "sweep",
        }
    )


@given(st.sampled_from(list(TASKS)), st.data())
def test_any_value_in_any_place(task, data):
    check(changed(starts()[task], data.draw(keys(task)), data.draw(values)))


@given(st.sampled_from(list(TASKS)), st.data())
def test_any_overrides(task, data):
    dotted = st.tuples(keys(task), st.lists(names, max_size=1)).map(lambda k: ".".join(map(str, (*k[0], *k[1]))))
    check(starts()[task], data.draw(st.dictionaries(dotted, values, min_size=1, max_size=2)))
    check(starts()[task], [f"{data.draw(dotted)}={data.draw(texts)}"])


@settings(max_examples=settings().max_examples // 2)
@given(st.sampled_from(["sft", "sweep", "prompts"]), st.integers(0, 2000), st.integers(0, 20), texts)
def test_any_slip_in_a_file(name, at, lost, typed):
    text = "".join(line for line in bundled.text_of(name).splitlines(True) if not line.startswith("#"))
    at %= len(text)
    Path("r.yaml").write_text(text[:at] + typed + text[at + lost :], encoding="utf-8")
    check("r.yaml")


@given(texts, texts)
def test_any_text_is_data_or_is_refused(before, after):
    for text in (before + after, f"{before}a: {after}"):
        try:
            data, _ = yaml_text.parse(text, "text")
        except InputError:
            continue
        assert repr(yaml_text.parse(yaml_text.dump(data), "saved")[0]) == repr(data)


@given(st.dictionaries(texts, texts | st.floats(allow_nan=False) | st.lists(texts, max_size=2), max_size=3))
def test_what_is_saved_reads_back_the_same(data):
    assert yaml_text.parse(yaml_text.dump(data), "saved")[0] == data

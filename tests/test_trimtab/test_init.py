"""`trimtab init`: the task and the model that it chooses, and that what it prints runs."""

import csv
import random
from pathlib import Path

import pytest

import trimtab
from benchmarks.gpu import made_up
from lmbase import cards
from lmbase.data.messages import turn
from tests import tiny
from trimtab import InputError
from trimtab.commands.checking import check
from trimtab.recipe.loading import load_recipe
from trimtab.starter.model import LONGEST_ROW, MODELS, Hardware, choose_model
from trimtab.starter.recipe import first_recipe

CPU = Hardware("cpu")


def rows_of(count=12, **fields):
    """A field is a list of values that take turns, or a text to which the row's number is added."""
    return [
        {name: own[at % len(own)] if isinstance(own, list) else f"{own} {at}" for name, own in fields.items()}
        for at in range(count)
    ]


def recipe_for(rows, *overrides, hardware=CPU, name="rows.jsonl"):
    tiny.write_jsonl(Path(name), rows)
    Path("elsewhere").mkdir(exist_ok=True)
    Path("elsewhere/r.yaml").write_text(first_recipe(Path(name), overrides, hardware), encoding="utf-8")
    return load_recipe("elsewhere/r.yaml")


ANSWERED = {"prompt": "Ask about", "completion": "Say"}
FILES = {
    "answers": (ANSWERED, "sft", {}),
    "all thumbs up": (ANSWERED | {"thumb": ["up"]}, "sft", {}),
    "a flag about the user": (ANSWERED | {"is_premium": [True, False]}, "sft", {}),
    "documents": ({"text": "Once upon a time"}, "sft", {}),
    "several right answers": ({"input": "Ask", "output": [["a"], ["b"], ["c", "d"]]}, "sft", {}),
    "own names": (
        {"Ticket": "Help with", "Fix": "Try", "id": "t"},
        "sft",
        {"prompt": "Ticket", "completion": "Fix"},
    ),
    "answer first": ({"reply": "Try", "ticket": "Help"}, "sft", {"prompt": "ticket", "completion": "reply"}),
    "classes": ({"text": "It was", "label": ["sport", "art"]}, "sft", {"prompt": "text", "completion": "label"}),
    "targets": ({"input": "It was", "target": ["a", "b"]}, "sft", {"prompt": "input", "completion": "target"}),
    "topics": ({"text": "It was", "category": ["a", "b"]}, "sft", {"prompt": "text", "completion": "category"}),
    "a message that answers": (
        {"issue": "Help with", "support_message": "Try"},
        "sft",
        {"prompt": "issue", "completion": "support_message"},
    ),
    "ratings beside a flag": (
        ANSWERED | {"is_premium": [True, False], "Rating (1-5)": [1, 3, 5]},
        "kto",
        {"label": "rating (1-5)"},
    ),
    "pairs": ({"prompt": "Ask", "chosen": "Yes", "rejected": "No"}, "bpo", {}),
    "pairs with own names": (
        {"question": "Ask", "bad answer": "No", "good answer": "Yes"},
        "bpo",
        {"prompt": "question", "chosen": "good answer", "rejected": "bad answer"},
    ),
    "thumbs": (ANSWERED | {"thumb": ["up", "down", ""]}, "kto", {}),
    "thumbs by another name": (ANSWERED | {"was_it_ok": ["yes", "no"]}, "kto", {"label": "was_it_ok"}),
    "prompts": ({"prompt": "Ask", "topic": ["a b", "c d"]}, "generate", {}),
}


@pytest.mark.parametrize(("fields", "task", "columns"), FILES.values(), ids=FILES)
def test_the_task_suits_the_rows_and_keeps_most_of_them(fields, task, columns, model_folder):
    recipe = recipe_for(rows_of(**fields), f"model={model_folder}")
    assert (recipe.task, recipe.data.columns) == (task, columns)
    [report] = check(recipe, 0)["data"].values()
    assert report["kept"] >= 8


@pytest.mark.parametrize(
    ("ratings", "lowest_good"),
    [([1, 2, 3, 4, 5], 4), ([3, 4, 5], 4), ([2, 5, 6, 9], 6), ([-1, 0, 1], 1), ([0.1, 0.7, 0.9], 0.7)],
)
def test_ratings_above_the_middle_of_their_scale_count_as_good(ratings, lowest_good):
    recipe = recipe_for(rows_of(**ANSWERED, rating=ratings))
    assert (recipe.task, recipe.data.label_threshold) == ("kto", lowest_good)


@pytest.mark.parametrize(("count", "pairs"), [(2, "best_worst"), (3, "all")])
def test_a_ranking_is_used_whole(count, pairs):
    rows = rows_of(prompt="Ask", candidates=[list("abc"[:count])], scores=[list(range(count))])
    assert recipe_for(rows).loss.pairs == pairs


def test_texts_that_may_be_answers_are_asked_about_and_each_advice_works():
    rows = rows_of(question="Ask", first="Yes", second="No")
    with pytest.raises(InputError, match="text in 'first', 'second', which may be answers"):
        recipe_for(rows)
    advice = {
        "sft": ["data.columns.prompt=question", "data.columns.completion=first"],
        "bpo": ["data.columns.prompt=question", "data.columns.chosen=first", "data.columns.rejected=second"],
        "generate": ["task=generate"],
    }
    assert [recipe_for(rows, *overrides).task for overrides in advice.values()] == list(advice)


@pytest.mark.parametrize(
    "fields",
    [
        {"question": "Ask", "wrong_answer": "No"},
        {"good_reply": "Yes", "bad_reply": "No"},
        {"premise": "It is", "hypothesis": "It was", "label": [0, 1, 2]},
        {"How do I reset my password?": "Help with", "Open Settings and choose Reset.": "Try"},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_it_does_not_guess_where_that_would_teach_the_wrong_thing(fields):
    with pytest.raises(InputError, match="Name them in overrides"):
        recipe_for(rows_of(**fields))


def test_the_advice_for_a_winner_follows_each_rows_winner(model_folder):
    columns = ["data.columns.candidates=[a,b]", "data.columns.votes=winner", f"model={model_folder}"]
    recipe = recipe_for(
        rows_of(prompt="Ask", a="First", b="Second", winner=[1, 2]), *columns, "data.eval_fraction=0"
    )
    chosen = [str(mask["text"]) for mask in check(recipe, 2)["masks"] if mask["side"] == "chosen"]
    assert ["Second" in text for text in chosen] == [False, True]


def test_ratings_on_messages_get_a_threshold():
    turns = [[turn("user", f"Ask {at}"), turn("assistant", "Say") | {"rating": 1 + at % 5}] for at in range(10)]
    recipe = recipe_for([{"messages": own} for own in turns])
    assert (recipe.task, recipe.data.label_threshold) == ("kto", 4)


def test_the_recipe_names_the_fields_that_it_does_not_use():
    recipe_for(rows_of(**ANSWERED, **{"fixed\nlora: null": "Better"}))
    assert "# These fields are not used: 'fixed\\nlora: null'.\n" in Path("elsewhere/r.yaml").read_text()


def test_a_reward_makes_it_online_and_is_not_run():
    Path("checks.py").write_text("raise SystemExit")
    recipe = recipe_for(rows_of(input="It was", target=["a", "b"]), "reward=checks.py:right")
    assert (recipe.task, recipe.reward, recipe.data.columns) == ("online", f"{Path.cwd()}/checks.py:right", {})


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("task=dpo", "write `task: bpo`"),
        ("task=sweep", "`trimtab recipes` lists"),
        ("task=bpo", "suit `task: sft`"),
        ("data.columns=3", "`data.columns`"),
        ("data.train=other.jsonl", "reads the file that it is given"),
        ("train.lr=1", "learning_rate"),
    ],
)
def test_a_wrong_override_is_explained(override, message):
    with pytest.raises(InputError, match=message):
        recipe_for(rows_of(**ANSWERED), override)


def test_a_choice_gives_way_to_an_override_that_it_would_defeat():
    many, small_gpu = rows_of(2000, **ANSWERED), Hardware("cuda", 14, has_half_precision=True)
    few = recipe_for(many[:50])
    assert few.learning_rate > recipe_for(many[:50], "model=org/large").learning_rate == few.LEARNING_RATES[1]
    assert recipe_for(many).train.max_steps
    assert recipe_for(many, "train.num_train_epochs=2").train.max_steps is None
    assert recipe_for(many, hardware=small_gpu).quant.method == "nf4"
    whole = recipe_for(many, "lora=null", hardware=small_gpu)
    assert (whole.quant, whole.learning_rate) == (None, whole.LEARNING_RATES[0])


def test_long_rows_raise_the_length_up_to_what_the_model_was_chosen_for():
    lengths = [recipe_for(rows_of(prompt="word " * n, completion="Yes")).data.max_length for n in (9, 1200, 9000)]
    assert lengths == [1024, 2048, LONGEST_ROW]


@pytest.mark.parametrize("seed", range(10))
def test_names_of_files_and_fields_stay_text(seed):
    draw = random.Random(seed)
    odd = ["".join(draw.choices("ab: #{}[]'\"&*!|>%@é", k=6)).join("xy") for _ in range(3)]
    recipe = recipe_for(rows_of(**{odd[0]: "Help with", odd[1]: "Try"}), name=f"{odd[2]}.jsonl")
    assert recipe.data.columns == {"prompt": odd[0], "completion": odd[1]}
    assert recipe.data.train == str(Path(f"{odd[2]}.jsonl").resolve())
    assert Path(recipe.output).parent == Path("elsewhere/runs").resolve()


@pytest.mark.parametrize("model", MODELS[:-1], ids=str)
@pytest.mark.parametrize("has_half_precision", [True, False])
def test_the_model_fits_the_least_memory_that_it_is_chosen_for(model, has_half_precision, monkeypatch):
    free = model.gigabytes * (1 if has_half_precision else 2)
    hardware = Hardware("cuda", free, has_half_precision)
    assert choose_model(hardware, trains=True) == model
    made_up.config_of(model.name).save_pretrained("model")
    made_up.tokenizer_of(256).save_pretrained("model")
    rows = made_up.save_pairs(Path("long.jsonl"), 20, LONGEST_ROW)
    Path("r.yaml").write_text(first_recipe(Path(rows), (), hardware))
    plain = {} if has_half_precision else {"train.bf16": False}
    monkeypatch.setattr(cards, "CARDS", dict.fromkeys((1, 2), free * 2**30))  # The first is taken for a T4.
    found = check(load_recipe("r.yaml", {"model": "model", "data.max_length": LONGEST_ROW} | plain), 0)
    assert [card["fits"] for card in found["estimates"]["gpus"]] == [True, True], found["estimates"]


def test_only_training_on_an_nvidia_gpu_is_quantized():
    assert not choose_model(Hardware("mps", 28), trains=True).is_quantized
    assert not choose_model(Hardware("cuda", 14, has_half_precision=True), trains=False).is_quantized


def test_what_the_command_prints_runs_and_states_its_schedule(command, model_folder):
    with Path("support.csv").open("w", newline="") as file:
        csv.writer(file, delimiter=";").writerows(
            [("Ticket", "Reply"), *(r.values() for r in rows_of(20, **ANSWERED))]
        )
    Path("recipe.yaml").write_text(command("init", "support.csv", f"model={model_folder}", "samples.count=0")[1])
    # Two of 20 rows are held out, so each of three epochs has ceil(18 / 8) steps.
    schedule = "Learning rate: 0.0002 (linear schedule). Rows per step: 8. Steps: 9. Epochs: 3."
    assert schedule in command("check", "recipe.yaml")[1]
    assert schedule in command("run", "recipe.yaml")[2]
    assert trimtab.Run("runs/support").metrics["train"]["steps"] == 9

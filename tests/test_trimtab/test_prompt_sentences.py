"""What the terminal says about prompts is true, and shows what differs."""

from prompts.scores import verdict
from trimtab.results.comparison import settings_table
from trimtab.results.evaluation import verdicts
from trimtab.results.prompts import costs


def test_two_long_prompts_are_compared_where_they_differ():
    shared = "Be kind. " * 100
    table = settings_table({"runs": ["a", "b"], "settings": {"system": [f"{shared}Say yes.", f"{shared}Say no."]}})
    assert [str(*column.cells).split()[-1] for column in table.columns[1:]] == ["yes.", "no."]


def test_a_selection_of_examples_is_not_said_to_have_run_rounds():
    search = {"stop_reason": "rounds", "rounds": 0, "base_calls": 9, "candidates": 0, "rejected": {}}
    said = list(costs({"search": search, "source": {}, "unseen": {}, "calls": {}}))
    assert said == ["Selecting examples took 9 calls of the base model."]


def test_the_tasks_that_got_worse_are_named_only_if_there_are_several():
    cell = {"verdict": "worse", "gain": -0.2, "interval": [-0.3, -0.1], "fixed": 0, "broken": 9}
    entry = {"prompts": {"new": cell}, "majority": None}
    assert "worse on" not in verdict("It", {"mean": entry, "tasks": {"a": entry}}, "new")
    assert "worse on a, b." in verdict("It", {"mean": entry, "tasks": {"a": entry, "b": entry}}, "new")


def test_a_reference_that_lacks_the_system_prompt_says_so():
    said = verdicts({"set_beside": {"model": "m", "system_prompt": None}}, [])
    assert "The reference is m, with no system prompt set." in said

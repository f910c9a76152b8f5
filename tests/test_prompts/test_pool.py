"""The pool search: its ladder, its limits, its inner loop and its few-shot examples."""

import random
from collections import Counter

import pytest

from tests.test_prompts import scripted
from tests.test_prompts.scripted import Base, Optimizer
from tests.test_prompts.test_search import searched
from trimtab import InputError, MetaSPO, Task


def pool(base, optimizer=None, **settings):
    return MetaSPO(base, optimizer, strategy="pool", **settings)


def with_worths(worths):
    worths = iter(worths)
    return Optimizer(rewrite=lambda prompt, _: f"<prompt>{prompt.split('[')[0]}[worth {next(worths)}]</prompt>")


@pytest.mark.parametrize("seed", range(40))
def test_no_count_passes_its_plan_or_max_calls(seed):
    draw = random.Random(seed)
    settings = {
        "rounds": draw.randint(1, 3),
        "user_candidates": draw.randint(0, 4),
        "system_candidates": draw.randint(1, 7) * (seed % 5 > 0),
        "examples": draw.randint(0, 1),
        "rows": draw.randint(4, 50),
        "max_calls": draw.choice([None, draw.randint(130, 500)]),
    }
    settings["user_candidates"] += not settings["system_candidates"]
    base, optimizer = Base(), Optimizer(rewrite=lambda p, _: f"<prompt>{p}</prompt>" * (draw.random() < 0.6))
    source = scripted.tasks(draw.randint(1, 3), prompt=["{input}?", "Say: {input}"][: draw.randint(1, 2)], test=4)
    metrics = pool(base, optimizer, **settings).run(source).metrics
    planned, spent = metrics["planned_calls"], metrics["search"]["base_calls"]
    assert 0 < len(searched(base)) == spent <= planned["search"] <= (settings["max_calls"] or planned["search"])
    assert len(base.chats) <= spent + planned["evaluation"]
    assert len(optimizer.requests) <= planned["optimizer_with_retries"]


@pytest.mark.parametrize("settings", [{}, {"system_candidates": 0}])
def test_the_smallest_limit_that_is_accepted_tries_a_candidate(settings):
    with pytest.raises(InputError, match="can take") as error:
        pool(Base(), Optimizer(), max_calls=5, **settings).run(scripted.tasks())
    least = int(str(error.value).split("can take ")[1].split()[0])
    search = pool(Base(), Optimizer(), max_calls=least, **settings).run(scripted.tasks()).metrics["search"]
    assert (search["candidates"], search["stop_reason"]) == (1, "max_calls")
    assert search["base_calls"] <= least


@pytest.mark.parametrize("seed", range(30))
def test_a_limit_that_the_papers_search_accepts_is_accepted(seed):
    draw = random.Random(seed)
    prompts = [f"{{input}} {number}?" for number in range(draw.randint(1, 6))]
    tasks = scripted.tasks(draw.randint(1, 3), prompt=prompts, train=draw.randint(2, 120), test=2)
    given = {"system_candidates": draw.randint(0, 1)}
    least = {}
    for strategy in ("pool", "metaspo"):
        with pytest.raises(InputError, match="can take") as error:
            MetaSPO(Base(), Optimizer(), strategy=strategy, max_calls=1, **given).run(tasks)
        least[strategy] = int(str(error.value).split("can take ")[1].split()[0])
    assert least["pool"] <= least["metaspo"]


def test_one_task_gets_as_many_rows_as_four_unless_rows_is_set():
    for settings, rows in (({}, 150), ({"rows": 50}, 38)):
        result = pool(Base(), Optimizer(), user_candidates=0, **settings).run(scripted.task("t", train=300))
        assert max(candidate["rows"] for candidate in result.lineage) == rows


def test_given_user_prompts_are_ranked_by_the_tasks_own_metric():
    def base(chats):
        """Under `Guess` it always gives the majority's label, which wins on accuracy and loses on macro-F1."""
        numbers = [int(scripted.ROW.search(chat[-1]["content"])[1]) for chat in chats]
        return [
            "blue" if "Think" in chat[-1]["content"] and number % 10 in (0, 1, 2, 3, 5) else "red"
            for chat, number in zip(chats, numbers, strict=True)
        ]

    rows = [{"input": f"Row {n} of t", "target": "red" if n % 5 else "blue"} for n in range(300)]
    task = Task("t", train=rows, prompt=["Guess {input}", "Think {input}"], metric="macro_f1")
    assert pool(base, Optimizer(), user_candidates=0).run(task).user_prompts == {"t": "Think {input}"}


@pytest.mark.parametrize(
    ("start", "fixed", "is_changed"),
    [("Help.", 1, True), ("Help. Be kind.", 1, False), ("Help. Be kind.", 2, True)],
)
def test_a_products_prompt_is_not_changed_for_one_row(start, fixed, is_changed):
    answered = []

    def base(chats):
        """The new prompt fixes the first rows that it is scored on, and nothing else is right."""
        rows = [(chat[0]["content"], int(scripted.ROW.search(chat[-1]["content"])[1])) for chat in chats]
        answered.extend(number for system, number in rows if system != start)
        return [scripted.LABELS[n % 2] if text != start and n in answered[:fixed] else "Hm" for text, n in rows]

    optimizer = Optimizer(rewrite=lambda *_: f"<prompt>{start} Look again.</prompt>")
    result = pool(base, optimizer, rounds=1, system_candidates=1, user_candidates=0).run(
        scripted.task("t"), system_prompt=start
    )
    assert result.metrics["search"]["system_prompt_changed"] == is_changed


def test_a_retry_says_why_the_attempt_before_it_was_rejected():
    optimizer = Optimizer(rewrite=lambda *_: "<prompt>Help.</prompt>")
    pool(Base(), optimizer, rounds=1, system_candidates=1, user_candidates=0).run(
        scripted.task("t"), system_prompt="Help. Be kind."
    )
    assert ["rejected, because it deleted" in request for request in optimizer.requests] == [False, True, True]


@pytest.mark.parametrize("seed", range(5))
def test_the_one_good_prompt_wins_in_whichever_round_it_comes_and_poor_ones_cost_few_rows(seed):
    optimizer = with_worths(random.Random(seed).sample([1.0] + [-0.5] * 26, 27))
    result = pool(Base(seed), optimizer, user_candidates=0, seed=seed).run(scripted.tasks(), rows=2)
    assert scripted.worth(result.system_prompt) == 1
    assert len(optimizer.requests) == result.metrics["planned_calls"]["optimizer"] == 27
    rows = Counter(candidate["rows"] for candidate in result.lineage if candidate["round"])
    assert set(rows) == {19, 38, 76, 152}  # an eighth, a quarter, half and all of 4 x 38 validation rows
    assert rows[19] >= 12


def test_a_tight_limit_costs_rows_before_it_costs_candidates():
    search = pool(Base(), Optimizer(), user_candidates=0, max_calls=700).run(scripted.tasks()).metrics["search"]
    assert (search["candidates"], search["stop_reason"]) == (27, "rounds")
    assert 600 < search["base_calls"] <= 700


def test_later_rounds_build_on_the_leaders():
    result = pool(Base(), Optimizer(spread=0.05, drift=0.4), user_candidates=0).run(scripted.tasks(), rows=2)
    assert scripted.worth(result.system_prompt) > 0.7  # One rewrite is worth 0.4.


def test_a_worse_prompt_is_not_adopted_and_a_perfect_one_is_not_rewritten():
    assert pool(Base(), Optimizer(drift=-3)).run(scripted.tasks(1), system_prompt="Help.").system_prompt == "Help."
    optimizer = Optimizer()
    result = pool(Base(), optimizer).run(scripted.tasks(1), system_prompt="[worth 9]")
    assert (result.metrics["search"]["stop_reason"], optimizer.requests) == ("no_failures", [])


def test_the_optimizer_sees_no_row_that_selects_or_reports():
    optimizer = Optimizer(drift=0.1)
    result = pool(base := Base(), optimizer, rounds=1, rows=24).run(scripted.tasks(2))
    shown = {row[0] for request in optimizer.requests for row in scripted.ROW.finditer(request)}
    loser = next(c["text"] for c in result.lineage if c["kind"] == "system" and c["round"] and not c["chosen"])
    selecting = {scripted.ROW.search(c[1]["content"])[0] for c in base.chats if c[0]["content"] == loser}
    assert shown
    assert selecting
    assert not shown & (
        selecting | {row["input"] for t in ("task0", "task1") for row in scripted.rows(t, 1000, 1020)}
    )


def test_system_prompts_are_scored_under_the_given_user_prompts_and_the_inner_loop_follows():
    prompts = ["{input} Which colour?", "Colour of {input}?"]
    result = pool(base := Base(), Optimizer(drift=0.3), rounds=2).run(scripted.tasks(2, prompt=prompts))
    tuned = [chat for chat in base.chats if "No. " in chat[1]["content"]]
    assert {chat[0]["content"] for chat in tuned} == {result.system_prompt}
    assert all(scripted.worth(text) > 0 for text in result.user_prompts.values())


def test_the_optimizer_is_told_how_many_tasks_the_prompt_serves():
    first, second = scripted.tasks(2)
    for unseen, words in (([], "serves one task"), ([second], "serves many different tasks")):
        pool(Base(), optimizer := Optimizer(), rounds=1, user_candidates=0).run(first, unseen)
        assert all(words in request for request in optimizer.requests)


def imitating(chats):
    """It knows the answer only after it has seen both labels, and otherwise repeats the one that it has seen."""
    replies = []
    for chat in chats:
        seen = {message["content"] for message in chat if message["role"] == "assistant"}
        right = scripted.LABELS[int(scripted.ROW.search(chat[-1]["content"])[1]) % 2]
        replies.append(right if len(seen) == 2 else next(iter(seen), "Hmm."))
    return replies


def test_examples_are_selected_without_an_optimizer_and_exported_as_they_were_sent():
    result = pool(imitating, examples=2, user_candidates=0, system_candidates=0).run(scripted.task("t"))
    scores = result.metrics["source"]["mean"]["prompts"]
    assert (scores["before"]["score"], scores["after"]["score"]) == (0, 1)
    assert result.metrics["verdicts"][1].startswith("The selected examples, on the source tasks: better")
    after = [answer for answer in result.answers if answer["column"] == "after"]
    assert [message["role"] for message in result.examples["t"]] == ["user", "assistant"] * 2
    assert all(answer["messages"][1:-1] == result.examples["t"] for answer in after)


def test_an_example_is_never_a_row_that_is_scored_with_it_and_useless_examples_are_left_out():
    chats = []

    def base(new):
        chats.extend(new)
        return ["red"] * len(new)

    result = pool(base, examples=3, user_candidates=0, system_candidates=0).run(scripted.task("t"))
    assert result.examples == {}
    shown = {message["content"] for chat in chats for message in chat[1:-1:2]}
    assert len(shown) > 3
    assert not shown & {chat[-1]["content"] for chat in chats}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"examples": 13}, "only 12 rows with a target"),
        ({"examples": 2, "strategy": "metaspo"}, "needs the `pool` strategy"),
        ({"selection": "exhaustive"}, "`search.selection` has no effect, because `strategy` is pool"),
        ({"beam": 2}, "`search.beam` has no effect"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        MetaSPO(Base(), Optimizer(), **{"strategy": "pool"} | settings).run(scripted.task("t"))


def test_a_conversations_earlier_turns_and_a_rows_own_rubric_reach_the_optimizer():
    earlier = [{"role": "user", "content": "My order is late."}, {"role": "assistant", "content": "Sorry."}]
    rows = [
        {"messages": [*earlier, {"role": "user", "content": f"Row {n} of t"}], "rubric": "Offers a refund."}
        for n in range(12)
    ]
    search = pool(Base(), optimizer := Optimizer(), judge=lambda chats: ["Score: 2"] * len(chats), rounds=1)
    search.run(Task("t", train=rows))
    assert "My order is late." in optimizer.requests[0]
    assert 'Score: 0.25 of 1, by the rubric "Offers a refund."' in optimizer.requests[0]

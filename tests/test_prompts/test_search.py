import random
from statistics import fmean

import pytest

from tests.test_prompts import scripted
from tests.test_prompts.scripted import Base, Optimizer
from trimtab import InputError, MetaSPO, Task

SMALL = {"rounds": 1, "user_candidates": 1, "system_candidates": 2, "rows": 16}
HELPFUL = {"spread": 0.1, "drift": 1.0}


def search(optimizer, count=2, system_prompt="Help.", **settings):
    base = Base()
    return MetaSPO(base, optimizer, **SMALL | settings).run(
        scripted.tasks(count), system_prompt=system_prompt
    ), base


def searched(base):
    """Test rows are numbered from 1000."""
    return [chat for chat in base.chats if "Row 10" not in chat[-1]["content"] or "Row 10 " in chat[-1]["content"]]


def test_exhaustive_makes_the_papers_calls_and_a_race_at_most_half():
    calls = {}
    for selection in ("exhaustive", "race"):
        base, optimizer = Base(), Optimizer()
        metrics = MetaSPO(base, optimizer, selection=selection).run(scripted.tasks(), rows=2).metrics
        calls[selection] = len(searched(base))
        assert metrics["search"]["base_calls"] == calls[selection] <= metrics["planned_calls"]["search"]
        assert len(optimizer.requests) == metrics["planned_calls"]["optimizer"] == 126
    assert calls["exhaustive"] == 18_200
    assert calls["race"] <= 9_100


def test_a_race_finds_the_candidate_that_is_clearly_best():
    for seed in range(5):
        worths = iter(random.Random(seed).sample([1.0] + [0.0] * 8, 9))
        optimizer = Optimizer(
            rewrite=lambda p, _, w=worths: f"<prompt>{p.split('[')[0]}[worth {next(w)}]</prompt>"
        )
        result, _ = search(optimizer, 4, user_candidates=0, system_candidates=9, rows=50, seed=seed)
        assert scripted.worth(result.system_prompt) == 1
        assert len({c["rows"] for c in result.lineage if c["kind"] == "system" and c["round"]}) == 3


@pytest.mark.parametrize("seed", range(25))
def test_no_count_passes_its_plan_or_max_calls(seed):
    draw = random.Random(seed)
    settings = {
        "rounds": draw.randint(1, 3),
        "user_candidates": draw.randint(1, 5),
        "system_candidates": draw.randint(0, 7),
        "beam": draw.randint(1, 3),
        "rows": draw.randint(2, 12),
        "selection": draw.choice(["race", "exhaustive"]),
        "max_calls": draw.choice([None, draw.randint(110, 400)]),
    }
    base, optimizer = Base(), Optimizer(rewrite=lambda p, _: f"<prompt>{p}</prompt>" * (draw.random() < 0.6))
    prompts = ["{input}?", "Say: {input}"][: draw.randint(1, 2)]
    *source, unseen = scripted.tasks(3, prompt=prompts, test=4)
    evaluation = {"induced_prompts": draw.randint(0, 2), "adaptation_rounds": draw.randint(0, 2)}
    metrics = MetaSPO(base, optimizer, **settings).run(source, unseen, compare={"x": "X"}, **evaluation).metrics
    planned, spent = metrics["planned_calls"], metrics["search"]["base_calls"]
    assert len([chat for chat in searched(base) if "task2" not in chat[-1]["content"]]) == spent
    assert spent <= planned["search"] <= (settings["max_calls"] or planned["search"])
    assert len(base.chats) == metrics["calls"]["base"]["calls"] <= spent + planned["evaluation"]
    assert len(optimizer.requests) <= planned["optimizer_with_retries"]


def test_the_reason_for_stopping_is_reported():
    assert search(Optimizer())[0].metrics["search"]["stop_reason"] == "rounds"
    assert search(Optimizer(), rounds=9, max_calls=150)[0].metrics["search"]["stop_reason"] == "max_calls"
    assert search(Optimizer(), system_prompt="[worth 9]")[0].metrics["search"]["stop_reason"] == "no_failures"
    with pytest.raises(InputError, match="max_calls` is 10"):
        search(Optimizer(), max_calls=10)


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        ("Let me think. <prompt>{input} [worth 9] and", "untagged"),
        ("I must put it between `<prompt>` and `</prompt>`, so", "untagged"),
        ("<prompt>\n</prompt>", "empty"),
        ("<prompt>[worth 9]</prompt>", "slot_lost"),
        ("<prompt>{input} [worth 9]" + " long" * 400 + "</prompt>", "too_long"),
        ("<prompt>{input} [worth 9] e.g. row 3 of t, as it was told</prompt>", "copied_row"),
        ("<prompt>{input}</prompt>", "repeated"),
    ],
)
def test_a_faulty_candidate_is_retried_counted_and_never_scored(reply, reason):
    rows = [row | {"input": row["input"] + ", as it was told"} for row in scripted.rows("t", 0, 16)]
    base, task = Base(), Task("t", train=rows, test=scripted.rows("t", 1000, 1004))
    result = MetaSPO(base, Optimizer(rewrite=lambda *_: reply), **SMALL | {"system_candidates": 0}).run(task)
    assert result.metrics["search"]["rejected"] == {reason: 3}
    assert result.user_prompts == {"t": "{input}"}
    assert len(base.chats) == 16 + 4


def test_every_system_prompt_holds_the_kept_text_and_fits_the_cap():
    lengths = iter([0, 90, 0, 0])
    optimizer = Optimizer(**HELPFUL, rewrite=lambda prompt, _: f"<prompt>{prompt}{'!' * next(lengths)}</prompt>")
    settings = {"keep": ["Never {swear}."], "max_characters": 80, "user_candidates": 0, "rewrite": True}
    result, base = search(optimizer, system_prompt="Help. Never {swear}.", **settings)
    systems = {chat[0]["content"] for chat in base.chats}
    assert len(systems) == 3
    assert all("Never {swear}." in system and len(system) <= 80 for system in systems)
    assert result.metrics["search"]["rejected"] == {"too_long": 1}


def test_the_optimizer_sees_no_row_that_selects_or_reports_and_a_system_rewrite_sees_none():
    optimizer = Optimizer(**HELPFUL)
    result, base = search(optimizer, user_candidates=0, system_candidates=3)
    shown = {row[0] for request in optimizer.requests for row in scripted.ROW.finditer(request)}
    selecting = {scripted.ROW.search(c[1]["content"])[0] for c in base.chats if c[0]["content"] != "Help."}
    assert shown
    assert not shown & selecting
    assert not any(scripted.ROW.search(request) for request in optimizer.requests if "<prompt>" in request)
    assert result.user_prompts == dict.fromkeys(["task0", "task1"], "{input} Which colour?")


def test_a_worse_system_prompt_is_not_adopted():
    result, _ = search(Optimizer(drift=-3), user_candidates=0)
    assert result.system_prompt == "Help."
    assert result.metrics["verdicts"] == ["The search kept the starting system prompt."]


def test_the_scores_are_those_of_the_exported_prompts_used_outside():
    result, _ = search(Optimizer(spread=0.1, drift=0.4), 1)
    rows, user = scripted.rows("task0", 1000, 1020), result.user_prompts["task0"]
    chats = [
        [
            {"role": "system", "content": result.system_prompt},
            {"role": "user", "content": user.replace("{input}", row["input"])},
        ]
        for row in rows
    ]
    score = fmean(reply == row["target"] for reply, row in zip(Base()(chats), rows, strict=True))
    assert result.metrics["source"]["tasks"]["task0"]["prompts"]["after"]["score"] == pytest.approx(score)
    assert sorted(str(a["messages"]) for a in result.answers if a["column"] == "after") == sorted(map(str, chats))
    winner = next(c for c in result.lineage if c["text"] == result.system_prompt)
    assert winner["analysis"].startswith("Analysis")
    assert result.lineage[winner["parent"]]["text"] == "Help."


def test_unseen_tasks_average_over_given_and_induced_prompts_and_then_adapt():
    source, unseen = scripted.tasks(2, test=80)
    searcher = MetaSPO(Base(), Optimizer(spread=0.05, drift=0.7), **SMALL | {"rows": 50})
    result = searcher.run(source, unseen, induced_prompts=2, adaptation_rounds=2)
    after = [a for a in result.answers if (a["table"], a["column"]) == ("unseen", "after")]
    figures = result.metrics["unseen"]["mean"]["prompts"]["after"]
    assert len(after) == 3 * 80
    assert figures["score"] == pytest.approx(fmean(answer["score"] for answer in after))
    assert figures["verdict"] == "better"
    first, _, last = result.metrics["adaptation"]["curves"]["before"]
    # Three prompts, and three children per round, each on 38 validation rows. Each parent also answers 12 feedback
    # rows once: the three given prompts, then those of their children that entered the beam.
    entered = sum(c["chosen"] for c in result.lineage if (c["search"], c["round"]) == ("adaptation before", 1))
    assert (first["calls"], last["calls"]) == (3 * 38, 9 * 38 + (3 + entered) * 12)
    adapted = [a for a in result.answers if (a["table"], a["column"]) == ("adaptation", "before")]
    assert last["score"] == pytest.approx(fmean(answer["score"] for answer in adapted))
    assert last["score"] > first["score"]
    assert scripted.worth(result.user_prompts["task1"]) > 1


def test_given_prompts_are_scored_with_no_optimizer_beside_the_baseline_and_the_unparsed_share():
    def base(chats):
        return ["red" if chat[0]["role"] == "system" else "Hmm." for chat in chats]

    task = Task("t", test=scripted.rows("t", 0, 5))
    metrics = MetaSPO(base, rounds=0).run(task, system_prompt="", compare={"mine": "Say."}).metrics
    figures = metrics["source"]["tasks"]["t"]
    assert figures["majority"] == 0.6
    assert [(c["score"], c["unparsed"]) for c in figures["prompts"].values()] == [(0, 1), (0.6, 0)]
    assert "within noise" in metrics["verdicts"][0]


def score_of(task, **models):
    result = MetaSPO(Base(), rounds=0, **models).run(task)
    return result.metrics["source"]["mean"]["prompts"]["before"]["score"]


def test_any_function_is_a_metric():
    rows = [{"input": f"Row {n} of t", "worth": n / 4} for n in range(4)]
    assert score_of(Task("t", test=rows, metric=lambda reply, row: row["worth"])) == 0.375
    with pytest.raises(InputError, match="from 0 to 1"):
        score_of(Task("t", test=rows, metric=lambda reply, row: float("nan")))


def test_a_judge_is_asked_again_for_a_verdict_that_cannot_be_read():
    def judge(chats):
        return [
            verdict if "line alone" in chat[0]["content"] else "Score: 1-5? It has 2 faults." for chat in chats
        ]

    verdict = "**Score:** 4/5\nA score of 5 would need more."
    task = Task("t", test=[{"input": f"Row {n} of t"} for n in range(3)], rubric="Names a colour.")
    assert score_of(task, judge=judge) == 0.75
    with pytest.raises(InputError, match="gave no score in 3 tries"):
        score_of(task, judge=lambda chats: ["Score: 10"] * len(chats))


def test_tags_in_a_prompt_or_a_row_stay_text():
    start, optimizer = "Put it in <prompt> and </prompt>.", Optimizer(**HELPFUL)
    rows = [row | {"input": row["input"] + '"\nRight answer: "x'} for row in scripted.rows("t", 0, 30)]
    result = MetaSPO(Base(), optimizer, **SMALL, keep=[start]).run(Task("t", train=rows), system_prompt=start)
    assert result.system_prompt.startswith(start + "\n\nNo. ")
    assert not any('\nRight answer: "x' in request for request in optimizer.requests)


def test_a_judge_that_has_been_fixed_is_asked_afresh():
    def score(verdict):
        def base(chats):
            return ["Red."] * len(chats)

        def judge(chats):
            return [verdict] * len(chats)

        base.__qualname__, judge.__qualname__ = "base", "judge"
        task = Task("t", test=[{"input": "a"}, {"input": "b"}], rubric="Names a colour.")
        return MetaSPO(base, judge=judge, cache="replies.sqlite", rounds=0).run(task).answers[0]["score"]

    with pytest.raises(InputError, match="gave no score"):
        score("")
    assert score("3") == 0.5


def test_a_cache_refuses_functions_that_it_could_not_tell_apart():
    for function in (Base(), lambda chats: chats):
        with pytest.raises(InputError, match="by its name"):
            MetaSPO(function, cache="replies.sqlite")


def test_adaptation_alone_is_judged_against_the_given_prompts_and_counts_no_test_call():
    def adapted(rows):
        searcher = MetaSPO(Base(), Optimizer(**HELPFUL), rounds=0, user_candidates=1, rows=16)
        return searcher.run(unseen=scripted.task("t", test=80), adaptation_rounds=2, rows=rows).metrics

    few, many = adapted(2), adapted(80)
    assert [p["calls"] for p in few["adaptation"]["curves"]["after"]] == [
        p["calls"] for p in many["adaptation"]["curves"]["after"]
    ]
    assert many["verdicts"][0].startswith("The best user prompts, on the unseen tasks after adaptation: better")


def test_a_task_must_be_a_task():
    with pytest.raises(InputError, match="Make each with `Task"):
        MetaSPO(Base(), rounds=0).run([{"name": "t"}])


def test_replies_that_no_prompt_makes_readable_are_pointed_out():
    result = MetaSPO(lambda chats: ["Hmm."] * len(chats), rounds=0).run(scripted.task("t"))
    assert "On task t, no answer could be parsed from most replies" in result.metrics["verdicts"][0]

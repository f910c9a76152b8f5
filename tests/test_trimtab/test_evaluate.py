import json
import re
from collections import Counter
from pathlib import Path
from statistics import fmean

import pytest
import torch
import transformers
from peft import AutoPeftModelForCausalLM

import trimtab
from align.evaluation.judges import AnswerPair, ChatJudge
from lmbase.chat.calls import open_replies
from lmbase.chat.config import ChatModelConfig
from lmbase.chat.local import LocalModel
from lmbase.chat.requests import Reply
from lmbase.data.messages import turn
from lmbase.metrics import per_example
from lmbase.runs import read_lines
from lmbase.scoring.scorer import Scorer
from tests import tiny
from tests.server import completion, fault
from tests.test_prompts import scripted
from tests.tiny import PAIRS
from trimtab import InputError

FEW = {"count": 3, "draws": 2, "max_new_tokens": 4}
TASK = {"name": "a", "test": "a.jsonl", "columns": {"target": "chosen"}, "rubric": "Is kind."}


def evaluate(model, output="evaluation", **keys):
    return trimtab.run({"task": "evaluate", "model": model, "output": output} | keys)


def data(rows, **keys):
    return {"eval": tiny.write_jsonl(Path("rows.jsonl"), rows), **keys}


def log_probs(model, tokenizer, prompt, answer, system=None):
    """The plain twin: [answer's tokens, vocabulary], and those tokens."""
    turns = [{"role": "system", "content": system}] * bool(system) + [{"role": "user", "content": prompt}]
    asked = tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
    ids = tokenizer.encode(answer.strip() + "<|end|>", add_special_tokens=False)
    with torch.no_grad():
        return model(torch.tensor([asked + ids])).logits[0, len(asked) - 1 : -1].log_softmax(-1), ids


def logps(*arguments):
    every, ids = log_probs(*arguments)
    return every[range(len(ids)), ids]


def test_a_runs_metrics_are_those_of_plain_forward_passes(recipe, model_folder, tokenizer):
    trained = trimtab.run(recipe)
    rows = [*PAIRS[:6], *(pair | {"chosen": " No", "rejected": pair["chosen"]} for pair in PAIRS[6:])]
    found = evaluate(trained.path, data=data(rows), samples={"count": 0}).metrics
    models = (
        AutoPeftModelForCausalLM.from_pretrained(trained.model_path),
        transformers.AutoModelForCausalLM.from_pretrained(model_folder),
    )
    new, old = (
        [[logps(m, tokenizer, r["prompt"], r[side]) for side in ("chosen", "rejected")] for r in rows]
        for m in models
    )
    wins = [float((a[0] - b[0]).sum() > (a[1] - b[1]).sum()) for a, b in zip(new, old, strict=True)]
    shorter = [win for win, (chosen, rejected) in zip(wins, new, strict=True) if len(chosen) < len(rejected)]
    losses = [-torch.cat([chosen for chosen, _ in side]).mean().item() for side in (new, old)]
    assert [found[part]["loss"] for part in ("eval", "reference")] == pytest.approx(losses, rel=1e-4)
    assert found["difference"]["loss"] == pytest.approx(losses[0] - losses[1], abs=1e-3)
    assert found["eval"]["accuracy"] == pytest.approx(fmean(wins))
    assert found["eval"]["shorter_accuracy"] == pytest.approx(fmean(shorter)) != fmean(wins)
    texts = [(row["prompt"], row[side]) for row in rows for side in ("chosen", "rejected")]
    ours, theirs = (torch.cat([log_probs(model, tokenizer, *text)[0] for text in texts]) for model in models)
    assert found["eval"]["kl"] == pytest.approx((ours.exp() * (ours - theirs)).sum(1).mean().item(), rel=1e-3)
    assert found["eval"]["shorter_accuracy_rows"] == len(shorter)


@pytest.mark.parametrize("kind", ["llama", "lfm2"], ids=["packed", "padded"])
def test_kl_and_entropy_of_one_token_are_the_exact_sums_whatever_the_generation_config(
    tokenizer, kind, monkeypatch
):
    monkeypatch.setattr(
        per_example, "diversity", lambda draws: {"draws": draws}
    )  # Self-BLEU is quadratic in them.
    model = tiny.make_model(kind, initializer_range=0.15)
    model.generation_config = transformers.GenerationConfig(do_sample=True, top_k=1, repetition_penalty=5.0)
    model.save_pretrained("model")
    tokenizer.save_pretrained("model")
    samples = {"draws": 250, "max_new_tokens": 1}
    found = evaluate("model", system_prompt="salt", data=data([{"prompt": "tea"}]), samples=samples).metrics[
        "eval"
    ]
    ours, theirs = (log_probs(model, tokenizer, "tea", "", system)[0][0] for system in ("salt", None))
    terms = (theirs - ours).expm1() - (theirs - ours)
    exact = (ours.exp() * (ours - theirs)).sum().item()
    error = (((ours.exp() * terms**2).sum() - exact**2) / 250).sqrt().item()
    assert found["entropy"] == pytest.approx(-(ours.exp() * ours).sum().item(), rel=1e-4)
    assert found["drawn_kl"] == pytest.approx(exact, abs=3 * error)
    assert 3 * error < exact
    assert len(set(read_lines(trimtab.Run("evaluation"), "rows.jsonl")[0]["model"]["draws"])) > 50
    assert "loss" not in found
    answered = data([{"prompt": "tea", "completion": "rain"}])
    found = evaluate("model", "rows", system_prompt="salt", data=answered, samples={"count": 0}).metrics["eval"]
    ours, theirs = (log_probs(model, tokenizer, "tea", "rain", system)[0] for system in ("salt", None))
    assert found["kl"] == pytest.approx((ours.exp() * (ours - theirs)).sum(1).mean().item(), rel=1e-3)


def test_a_run_is_evaluated_on_the_rows_that_it_held_out_unless_they_changed(recipe):
    trained = trimtab.run(recipe, {"data.eval": None, "data.eval_fraction": 0.4, "quant.method": "nf4"})
    run = evaluate(trained.path, samples=FEW)
    assert [{"line": row["line"]} for row in read_lines(run, "rows.jsonl")] == trained.record["data"]["train"][
        "held_out"
    ]
    assert 0.1 * run.metrics["eval"]["log_ratio_margin"] == pytest.approx(
        trained.metrics["eval"]["margin"], abs=1e-3
    )
    assert all(
        f"{name}_interval" in run.metrics["eval"] for name in ("kl", "entropy", "answer_length", "stop_rate")
    )
    assert trimtab.run(run.path / "recipe.yaml", {"output": "again"}).metrics["eval"] == run.metrics["eval"]
    with pytest.raises(InputError, match=r"samples\.draws: was 2, is 3"):
        evaluate(trained.path, samples=FEW | {"draws": 3})
    tiny.write_jsonl(Path("train.jsonl"), PAIRS[1:])
    with pytest.raises(InputError, match="have changed since"):
        evaluate(trained.path, "changed")


@pytest.fixture
def served(server):
    """`short` and `long` answer as they are named, and `judge` as the test says."""

    def section(name):
        return {"name": name, "base_url": server.url, "retries": 0}

    def with_judge(verdict):
        def answer(body):
            text = body["messages"][-1]["content"]
            if body["model"] == "judge":
                return completion(verdict(*(json.loads(reply) for reply in re.findall(r"Reply [AB]: (.*)", text))))
            return completion("Yes" if body["model"] == "short" else "Yes, and more", "length")

        server.answer = answer
        keys = {"reference": section("short"), "judge": {"model": section("judge")}, "data": data(PAIRS[:3])}
        return evaluate(section("long"), samples={"draws": 2}, **keys)

    return with_judge


@pytest.mark.parametrize(
    ("verdict", "win_rate", "consistency"),
    [
        (lambda a, b: f"Verdict: A would be rash.\n**Verdict: {'A' if len(a) > len(b) else 'B'}**", 1, 1),
        (lambda a, b: "verdict: reply b." if len(a) > len(b) else "A", 0, 1),
        (lambda a, b: "Verdict: A", 0.5, 0),
        (lambda a, b: "Verdict: tie", 0.5, 1),
    ],
)
def test_a_judge_sees_both_orders_so_that_position_bias_gives_a_tie(
    served, server, verdict, win_rate, consistency
):
    found = served(verdict).metrics["eval"]
    assert (found["win_rate"], found["judge_consistency"]) == (win_rate, consistency)
    assert (found["stop_rate"], found["answer_length"]) == (0, len("Yes, and more"))
    assert not found.keys() & {"loss", "kl", "controlled_win_rate"}
    assert len(server.bodies) == 3 * (1 + 2 + 1 + 2)


def test_a_local_judges_position_bias_cancels_in_its_odds(model_folder, monkeypatch):
    def reply(self, requests, sampling):
        for index, request in enumerate(requests):
            first, second = re.findall(r"Reply [AB]: (.*)", request.messages[0]["content"])
            yield index, Reply("A", logps=(0.0, -9.0 - len(first) + len(second)))

    monkeypatch.setattr(LocalModel, "reply", reply)
    matches = [AnswerPair([turn("user", "tea")], *answers) for answers in (("aa", "b"), ("a", "bb"), ("a", "b"))]
    with open_replies(None) as database:
        sides = ChatJudge(ChatModelConfig(name=str(model_folder)), "Longer").judge(matches, database, print)
    assert [(side["win_rate"][0], side["judge_consistency"][0]) for side in sides] == [(1, 0), (0, 0), (0.5, 0)]


def test_an_unreadable_verdict_is_no_loss_and_a_resume_pays_for_no_answer_twice(served, server):
    with pytest.raises(InputError, match="no score in 3 tries"):
        served(lambda a, b: "A is good, and so is B")
    server.bodies.clear()
    assert served(lambda a, b: "tie").metrics["eval"]["win_rate"] == 0.5
    assert {body["model"] for body in server.bodies} == {"judge"}


def test_a_reward_model_gives_the_win_to_the_answer_that_it_scores_higher(model_folder, tokenizer):
    reward = transformers.AutoModelForSequenceClassification.from_config(
        tiny.make_model(num_labels=1).config
    ).eval()
    reward.save_pretrained("reward")
    tokenizer.save_pretrained("reward")
    run = evaluate(
        model_folder, data=data(PAIRS), samples=FEW | {"count": 12, "draws": 0}, judge={"model": "reward"}
    )

    def worth(prompt, answer):
        turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]
        return reward(torch.tensor([tokenizer.apply_chat_template(turns)["input_ids"]])).logits.item()

    wins = [
        worth(r["prompt"], r["model"]["answer"]) > worth(r["prompt"], r["expected"])
        for r in read_lines(run, "rows.jsonl")
    ]
    assert 0 < run.metrics["eval"]["win_rate"] == pytest.approx(fmean(wins))
    assert run.metrics["judged_against"] == "data"


def test_a_local_judge_chooses_a_letter_and_only_one_model_is_loaded_at_a_time(recipe, model_folder, monkeypatch):
    trained, opened, reply = trimtab.run(recipe, {"train.learning_rate": 0.1}), set(), LocalModel.reply

    def counted(self, *arguments):
        opened.add(self)
        assert not any("scorer" in vars(other) for other in opened - {self})
        return reply(self, *arguments)

    monkeypatch.setattr(LocalModel, "reply", counted)
    found = evaluate(trained.path, samples=FEW, judge={"model": model_folder}).metrics["eval"]
    assert (len(opened), found["judge_consistency_rows"]) == (3, 3)


def test_a_prompts_run_is_scored_on_its_own_test_rows_beside_the_prompt_that_it_began_with(server, command):
    task = {
        "name": "a",
        "train": tiny.write_jsonl(Path("a.jsonl"), scripted.rows("a", 0, 90)),
        "metric": "macro_f1",
    }
    searched = trimtab.run(scripted.served_search(server, task), {"seed": 5})
    scores = searched.metrics["source"]["tasks"]["a"]["prompts"]
    found = evaluate("p").metrics["tasks"]["a"]
    assert [found[part]["score"] for part in ("reference", "eval")] == pytest.approx(
        [scores[c]["score"] for c in ("before", "after")]
    )
    assert found["difference"]["score_interval"][0] > 0
    [score, _] = json.loads(command("compare", "p", "evaluation", "--json")[1])["figures"]
    assert score["differences"][0]["value"] == pytest.approx(0)
    Path("p/system_prompt.txt").write_text("What another search found")
    with pytest.raises(InputError, match="system_prompt: was"):
        evaluate("p")


def test_a_failed_server_leaves_a_run_that_resumes(served, server):
    server.script = [completion("Yes"), *[fault(500)] * 20]
    with pytest.raises(OSError, match="500"):
        served(lambda a, b: "tie")
    server.script.clear()
    assert served(lambda a, b: "tie").status == "finished"


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"data": {}}, "nothing to evaluate on"),
        ({"samples": {"count": 0}}, "Nothing would be measured"),
        ({"judge": {"model": "MODEL"}}, "needs another answer"),
        ({"judge": {"model": "MODEL", "against": "reference"}}, "there is none"),
        ({"reference": "MODEL"}, "is the model itself"),
        ({"task_rows": 5}, "`task_rows` has no effect"),
        ({"model": {"name": "MODEL", "max_tokens": 5}}, "has no effect, because it is for `tasks`"),
        ({"judge": {"model": {"name": "MODEL", "temperature": 0.5}}}, "a local judge writes no reply"),
        ({"samples": {"count": 0, "draws": 0, "max_new_tokens": 5}}, "max_new_tokens` has no effect"),
        ({"data": {"max_length": 99}, "tasks": [TASK | {"rubric": None}]}, "`data.max_length` has no effect"),
        ({"data": {}, "tasks": [TASK], "judge": {"model": "MODEL", "rubric": "A"}}, "`judge.rubric` has no"),
        ({"system_prompt": "prompt.txt"}, "prompt.txt, which does not exist"),
    ],
)
def test_a_recipe_that_would_not_measure_what_it_asks_is_refused(model_folder, keys, message):
    tiny.write_jsonl(Path("a.jsonl"), PAIRS)
    keys = json.loads(json.dumps({"model": "MODEL"} | keys).replace("MODEL", model_folder.as_posix()))
    with pytest.raises(InputError, match=message):
        evaluate(**{"data": data([{"prompt": "tea"}])} | keys)
    assert not Path("evaluation").exists()


def test_a_chat_template_is_taken_wherever_a_local_model_reads_it(model_folder, server):
    Path("t.jinja").write_text("tea " * 50 + tiny.CHATML)
    task = TASK | {"test": tiny.write_jsonl(Path("a.jsonl"), PAIRS[:2]), "rubric": None}
    local, remote = {"name": model_folder, "max_tokens": 3}, {"name": "m", "base_url": server.url}
    keys = {"tasks": [task], "data": {"chat_template": "t.jinja"}}
    runs = evaluate(local, reference=remote, **keys), evaluate(local, "plain", tasks=[task])
    templated, plain = ([row["model"]["answer"] for row in read_lines(run, "rows.jsonl")] for run in runs)
    assert templated != plain
    with pytest.raises(InputError, match="chat_template` has no effect, because a server"):
        evaluate(remote, "served", **keys)


def test_the_bundled_recipe_evaluates_the_demo_when_both_are_made_tiny(model_folder):
    small = {
        "model": model_folder,
        "train.max_steps": 1,
        "data.limit": 8,
        "data.eval_limit": 3,
        "samples.count": 0,
    }
    trimtab.run("demo", small)
    run = trimtab.run("evaluate", {"judge.model": model_folder, "samples.max_new_tokens": 2})
    assert run.metrics["eval"]["win_rate_rows"] == 3


def test_rows_that_a_system_prompt_truncates_differently_are_not_compared(model_folder):
    rows = [*PAIRS, PAIRS[0] | {"chosen": "tea " * 70}]
    run = evaluate(model_folder, system_prompt="salt", data=data(rows, max_length=60), samples={"count": 0})
    [dropped] = run.record["data"]["eval"]["dropped"]
    assert (dropped["line"], "truncated differently" in dropped["reason"]) == (13, True)


def test_a_reference_with_another_tokenizer_gives_no_kl_and_no_difference_in_loss(model_folder, tokenizer):
    tokenizer.add_tokens(["Gladly, I can"])
    tokenizer.save_pretrained("other")
    tiny.make_model(vocab_size=len(tokenizer) + 400).save_pretrained("other")
    metrics = evaluate(model_folder, reference="other", data=data(PAIRS), samples=FEW).metrics
    assert ("loss" in metrics["reference"], "loss" in metrics["difference"], "kl" in metrics["eval"]) == (
        True,
        False,
        False,
    )


def test_rows_that_the_model_was_trained_on_are_pointed_out_and_a_given_length_holds(recipe):
    trained = trimtab.run(recipe, {"data.max_length": 64})
    Path("train.jsonl").unlink()
    task = {"name": "a", "test": tiny.write_jsonl(Path("a.jsonl"), PAIRS[8:]), "columns": {"target": "chosen"}}
    model = {"name": trained.model_path, "max_tokens": 1}
    run = evaluate(model, data=data(PAIRS[7:], max_length=1024), samples={"count": 0}, tasks=[task])
    assert run.metrics["trained_on"] == [{"line": 1}, {"line": 2}, {"task": "a", "line": 1}]
    assert run.record["recipe"]["data"]["max_length"] == 1024


def test_a_training_run_samples_the_last_question_of_a_conversation_as_an_evaluation_does(recipe):
    said = [("user", "tea"), ("assistant", "rain"), ("user", "maps"), ("assistant", "cats")]
    tiny.write_jsonl(Path("eval.jsonl"), [{"messages": [{"role": role, "content": text} for role, text in said]}])
    trained = trimtab.run(recipe, {"task": "sft"})
    [row] = read_lines(evaluate(trained.path, samples=FEW), "rows.jsonl")
    [sample] = trained.metrics["samples"]
    assert (sample["prompt"], sample["after"]) == ("maps", row["model"]["answer"])


def test_a_run_of_an_objective_that_this_release_lacks_is_not_read_as_another(recipe):
    trained = trimtab.run(recipe)
    record = trained.record
    record["recipe"]["task"] = "later"
    (trained.path / "run.json").write_text(json.dumps(record))
    with pytest.raises(InputError, match="`task: later`"):
        evaluate(trained.path)


def test_each_model_reads_a_row_once_for_both_its_loss_and_the_kl(recipe, monkeypatch):
    trained, reads, lay_out = trimtab.run(recipe), Counter(), Scorer._laid_out

    def counting(scorer, sequences):
        reads.update(own.digest for own in sequences if len(own.ids) > 30)  # The probes are shorter.
        return lay_out(scorer, sequences)

    monkeypatch.setattr(Scorer, "_laid_out", counting)
    rows = [{"prompt": "Tell me about tea. " * 9, "completion": answer} for answer in ("Yes", "No")]
    assert evaluate(trained.path, data=data(rows), samples={"count": 0}).metrics["eval"]["kl"] > 0
    assert list(reads.values()) == [2, 2]

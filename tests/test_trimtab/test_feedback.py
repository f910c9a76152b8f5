"""What follows training on labelled answers or on whole rankings: metrics, comparisons, sweeps and attribution."""

import json
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

import trimtab
from align.config import LossConfig
from align.objectives.bpo import BPO
from align.objectives.kto import KTO, KTOLossConfig
from attribution.weighting import Weighting
from lmbase.data.messages import Text
from lmbase.data.rows import LABELLED, RANKINGS, Answer, Row
from lmbase.errors import InputError
from lmbase.metrics import per_example
from lmbase.runs import ROW_RESULTS, read_lines
from tests import tiny
from trimtab.commands.comparing import compare
from trimtab.recipe.loading import validated
from trimtab.running import prepare_job
from trimtab.workflows import metrics as sweep_metrics

GLAD, CURT, FOOD = tiny.ANSWERS.values()
# Two good answers for each bad one.
THUMBS = [
    {"prompt": row["prompt"], "completion": row["completion"], "stars": 1 if row["Kind"] == "curt" else 5}
    for row in tiny.LESSONS
]
RANKED = [
    {
        "prompt": f"Tell me about {word}.",
        "candidates": [CURT, GLAD, FOOD, word][:count],
        "scores": [0, 5, 3, 3][:count],
    }
    for word, count in zip(tiny.WORDS, [3, 4, 2] * 4, strict=True)
]
STARS = {"columns": {"label": "stars"}, "label_threshold": 4}
UNSAMPLED = {"samples": {"count": 0}}


def write(name, rows):
    return str(tiny.write_jsonl(Path(name).resolve(), rows))


def trained(model, output, task, rows, held, data=None, **keys):
    data = {"train": write(f"{output}.jsonl", rows), "eval": write(f"{output}-held.jsonl", held)} | (data or {})
    settings = {"lora": {"r": 4}, "train": {"learning_rate": 1e-2, "save_strategy": "no"}} | UNSAMPLED | keys
    return trimtab.run({"task": task, "model": str(model), "data": data, "output": str(output)} | settings)


def evaluated(run, output, **data):
    return trimtab.run({"task": "evaluate", "model": str(run.path), "data": data, "output": output} | UNSAMPLED)


@pytest.fixture(scope="module")
def runs(model_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("feedback")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRIMTAB_CACHE", str(folder / "cache"))
        return {
            "kto": trained(model_folder, folder / "kto", "kto", THUMBS[:27], THUMBS[27:], STARS),
            "all": trained(model_folder, folder / "all", "bpo", RANKED[:9], RANKED[9:], loss={"pairs": "all"}),
        }


def one_token_each(values):
    return [torch.tensor([float(value)]) for value in values]


def test_a_ranking_counts_once_with_the_share_of_its_ordered_pairs_that_are_right():
    rows = [
        Row(1, tuple(Answer((None,), rank=rank) for rank in ranks), prompt_key=bytes(ranks))
        for ranks in ([0, 1, 1, 3], [0, 1])
    ]
    # Of the first row's five pairs only (0, 3), (1, 3) and (2, 3) are right, though its mean margin is positive.
    logps, reference = one_token_each([-3, -1, -2, -9, -2, -1]), one_token_each([-5] * 6)
    found = BPO(LossConfig(pairs="all")).held_out(rows, logps, reference)
    assert (found["accuracy"], found["likelihood_accuracy"]) == pytest.approx([(3 / 5 + 0) / 2] * 2)
    assert found["margin"] == pytest.approx(0.1 * ((-2 - 1 + 6 + 8 + 7) / 5 - 1) / 2)
    terms = per_example.likelihood(RANKINGS, rows[0], logps[:4], reference[:4])
    assert terms["accuracy"] == pytest.approx([3 / 5, 1])
    assert terms["log_ratio_margin"] == pytest.approx([18 / 5, 1])


@pytest.mark.parametrize(("bad", "absent"), [(2, set()), (1, {"reward_auc"}), (0, {"reward_auc", "margin"})])
def test_kto_leaves_out_a_held_out_metric_that_has_too_few_bad_answers(bad, absent):
    rows = [Row(at, (Answer((None,), at >= bad),), prompt_key=bytes([at])) for at in range(5)]
    logps, reference = one_token_each([-4, -2, -3, -1, -1]), one_token_each([-2] * 5)
    found = KTO(KTOLossConfig()).held_out(rows, logps, reference)
    assert {"reward_auc", "margin"} - found.keys() == absent
    assert (found["good_answers"], found["bad_answers"]) == (5 - bad, bad)
    if not absent:
        expected = {"reward_auc": 5 / 6, "margin": 0.1 * 4 / 3, "good_token_logp": -5 / 3, "bad_token_logp": -3}
        assert {name: found[name] for name in expected} == pytest.approx(expected)


def test_a_kto_run_and_its_evaluation_give_the_auc_that_scikit_learn_does(runs):
    run, results = runs["kto"], read_lines(runs["kto"], ROW_RESULTS)
    rewards = [value for result in results for own in result["model"]["reward_auc"] for value in own]
    auc = roc_auc_score([row["stars"] > 3 for row in THUMBS[27:]], rewards)
    assert run.metrics["eval"]["reward_auc"] == pytest.approx(auc)
    assert "reward_auc" not in run.metrics["before"]
    again = evaluated(run, "again").metrics["eval"]
    assert (again["rows"], again["loss_rows"]) == (9, 6)
    assert again["loss"] == pytest.approx(-run.metrics["eval"]["good_token_logp"], rel=1e-4)
    margin = 0.1 * (again["good_log_ratio"] - again["bad_log_ratio"])
    assert (again["reward_auc"], margin) == pytest.approx((auc, run.metrics["eval"]["margin"]), rel=1e-3)
    assert "Held-out reward AUC" in run.report_path.read_text()


def checked(recipe):
    return prepare_job(validated(recipe, str)).data_record


def test_a_kto_run_reads_other_rows_as_labelled_if_they_have_labels(runs):
    def check(rows, **data):
        recipe = {"task": "evaluate", "model": str(runs["kto"].path), "output": "out"}
        return checked(recipe | {"data": {"eval": write("rows.jsonl", rows)} | data})["eval"]

    plain = [{"prompt": row["prompt"], "completion": row["completion"]} for row in THUMBS[:6]]
    binary = [row | {"label": at % 2} for at, row in enumerate(plain)]
    assert check(THUMBS[:6], columns={"label": "stars"})["labels"]["bad"] == 2
    assert check(binary)["labels"]["bad"] == 3
    assert check(tiny.PAIRS[:4])["labels"]["bad"] == 4
    assert "labels" not in check(plain)
    with pytest.raises(InputError, match="maybe"):
        check([*binary, plain[0] | {"label": "maybe"}])
    with pytest.raises(InputError, match="no labels"):
        check(plain, kind="labels")


def test_all_pairs_are_compared_with_best_against_worst_only_on_the_same_pairs(runs, model_folder):
    ends = trained(model_folder, "ends", "bpo", RANKED[:9], RANKED[9:])
    found = compare([ends.path, runs["all"].path])
    differences = {metric["name"]: metric["differences"][0] for metric in found["figures"]}
    assert differences["loss"]
    assert differences["accuracy"] is None
    assert any("`data.kind: rankings`" in sentence for sentence in found["verdicts"])
    again = compare([evaluated(ends, "whole", kind="rankings").path, runs["all"].path])
    [accuracy] = (metric for metric in again["figures"] if metric["name"] == "accuracy")
    assert accuracy["differences"][0]
    assert accuracy["values"][1]["value"] == pytest.approx(runs["all"].metrics["eval"]["accuracy"])


def test_kto_is_compared_with_sft_on_the_good_answers_that_both_held_out(runs, model_folder):
    rows = [{"prompt": r["prompt"], "completion": r["completion"], "label": r["stars"] > 3} for r in THUMBS]
    found = compare([trained(model_folder, "sft", "sft", rows[:9], rows[30:]).path, runs["kto"].path])
    assert found["rows"] == 4
    assert any(sentence.startswith("5 rows are left out") for sentence in found["verdicts"])


def test_the_unrated_rows_that_only_sft_read_do_not_stop_a_comparison(runs, model_folder):
    rows = [{"prompt": r["prompt"], "completion": r["completion"], "label": r["stars"] > 3} for r in THUMBS]
    unrated = [rows[-1] | {"completion": "Ask the cats.", "label": None}]
    found = compare([trained(model_folder, "sft", "sft", rows[:9], rows[27:] + unrated).path, runs["kto"].path])
    assert found["rows"] == 6


def test_candidates_with_the_same_label_are_not_a_pair(model_folder):
    held = [*RANKED[9:], RANKED[0] | {"prompt": "Well?", "scores": [0, 1, 2]}]
    run = trained(model_folder, "kto", "kto", RANKED[:4], held, {"label_threshold": 3})
    results = read_lines(evaluated(run, "again"), ROW_RESULTS)
    assert [result["labels"].count(True) for result in results] == [2, 3, 1, 0]
    assert [result.get("expected") for result in results] == [GLAD, GLAD, GLAD, None]
    for terms in (result["model"] for result in results[:3]):
        good, [bad] = terms["reward_auc"]
        assert terms["log_ratio_margin"][0] == pytest.approx(np.mean(good) - bad, abs=1e-4)
    assert "accuracy" not in results[3]["model"]


def test_the_loss_of_several_good_answers_is_not_compared_with_that_of_the_best(runs, model_folder):
    run = trained(model_folder, "kto", "kto", RANKED[:4], RANKED[9:], {"label_threshold": 3})
    [loss] = (metric for metric in compare([run.path, runs["all"].path])["figures"] if metric["name"] == "loss")
    assert (loss["differences"], loss["apart"]) == ([None], [["answers"]])


def test_a_sweep_refuses_metrics_that_its_trials_would_measure_differently(recipe):
    sweep = {"task": "sweep", "output": "best", "maximize": "eval.margin"}
    with pytest.raises(InputError, match=r"Use `eval\.reward_auc`"):
        checked(sweep | {"recipe": recipe | {"task": "kto"}, "space": {"loss.beta": [0.1, 0.5]}})
    with pytest.raises(InputError, match="cannot be searched"):
        checked(sweep | {"recipe": recipe, "space": {"loss.pairs": ["best_worst", "all"]}})
    with pytest.raises(InputError, match="which held-out answers are good"):
        checked(sweep | {"recipe": recipe | {"task": "kto"}, "space": {"data.label_threshold": [3, 4]}})


@pytest.mark.parametrize(
    ("objective", "ratings"),
    [
        (KTO(KTOLossConfig(desirable_weight=0.7, undesirable_weight=2)), {"labels": (True, False)}),
        (BPO(LossConfig(pairs="all")), {"ranks": (0, 1, 1, 3)}),
        (BPO(LossConfig(pairs="all", score_temperature=2)), {"ranks": (0, 1, 1, 3), "scores": (5, 4, 4, 0)}),
    ],
)
def test_an_answers_weight_in_attribution_is_its_pull_on_the_loss_at_the_start(objective, ratings):
    count = len(next(iter(ratings.values())))
    columns = (ratings.get(name, [None] * count) for name in ("labels", "scores", "ranks"))
    row = Row(1, tuple(Answer((None,), *own) for own in zip(*columns, strict=True)))
    logps = torch.zeros(count, 1, requires_grad=True)
    objective.losses([row], list(logps), list(logps.detach())).rows.sum().backward()
    weights = Weighting.of(objective.data_kind, objective.settings).weights(Text("", ("",) * count, **ratings))
    slope = 0.1 / (4 if objective.data_kind == LABELLED else 2)  # beta times that of a sigmoid or its log at 0
    assert (-logps.grad.flatten() / slope).tolist() == pytest.approx(weights, abs=1e-6)


def attributor(run, **keys):
    recipe = {"task": "attribution", "model": str(run.path), "method": "tfidf", "output": "why"}
    return trimtab.Attributor.load(trimtab.run(recipe | keys))


def test_a_bad_answer_discourages_its_like_and_an_appended_row_has_the_runs_weights(runs):
    why, query = attributor(runs["kto"]), THUMBS[1]
    [found] = why.explain([query], top=1)
    # A row matches itself with a cosine of 1. Of 27 rows 9 are bad, so they weigh 1.5 and the good ones 0.75.
    assert (found["least"][0]["row"], found["least"][0]["side"], found["most"][0]["side"]) == (1, "bad", "good")
    assert found["least"][0]["score"] == pytest.approx(-1.5)
    why.add(write("more.jsonl", [query | {"stars": 4}, *THUMBS[30:]]))
    assert why.scores([query])[0, [1, 27]] == pytest.approx([-1.5, 0.75])
    assert [row["side"] for row in why.rows([1, 27])] == ["bad", "good"]


def test_rankings_of_any_length_score_as_the_weighted_sum_of_their_answers(runs):
    why, query = attributor(runs["all"]), {"prompt": "Tell me about rain.", "completion": CURT}
    flat = [{"prompt": row["prompt"], "completion": text} for row in RANKED[:9] for text in row["candidates"]]
    recipe = {"task": "attribution", "method": "tfidf", "data": {"train": write("flat.jsonl", flat)}}
    alone = iter(trimtab.Attributor.load(trimtab.run(recipe | {"output": "flat"})).scores([query])[0])
    temperature, expected = runs["all"].record["recipe"]["loss"]["score_temperature"], []
    for row in RANKED[:9]:
        pairs = combinations([(score, next(alone)) for score in row["scores"]], 2)
        expected.append(np.mean([np.tanh((r - s) / temperature / 2) * (a - b) for (r, a), (s, b) in pairs]))
    assert why.scores([query])[0] == pytest.approx(expected, abs=1e-6)
    [worst] = why.explain([query], top=1)[0]["least"]
    assert (worst["completion"], worst["side"]) == (CURT, "worse")


@pytest.mark.parametrize("name", ["kto", "all"])
def test_every_subset_is_fine_tuned_with_the_loss_of_the_whole_run(runs, name, encoder_folder, trainers):
    labels = {"subsets": 8, "subset_size": 2, "queries": 3}
    keys = {"method": "airrep", "encoder": str(encoder_folder), "labels": labels, "fit": {"max_steps": 2}}
    attributor(runs[name], **keys)
    stored = runs[name].record["recipe"]["loss"]
    assert len(trainers) > 5
    for trainer in trainers:
        assert trainer._objective.settings.model_dump(include=set(stored)) == stored
    queries = json.loads(Path("why/queries.json").read_text())["rows"]
    answers = sum(len(RANKED[number]["candidates"]) if name == "all" else 1 for number in queries)
    assert len(json.loads(Path("why/labels.jsonl").read_text().splitlines()[0])["test_loss"]) == answers


def test_the_same_tokens_under_other_scores_are_fine_tuned_again(attribution):
    def fine_tunes(rows):
        data = {"train": write("ranked.jsonl", rows)}
        labels = {"subsets": 8, "subset_size": 2, "queries": 3}
        recipe = attribution | {"data": data, "labels": labels, "loss": {"pairs": "all"}}
        job = prepare_job(validated(recipe, str))
        return set(job._setup.labeller._keys), job.stored_recipe["loss"]["score_temperature"]

    keys, temperature = fine_tunes(RANKED)
    shifted, same = fine_tunes([row | {"scores": [score + 1 for score in row["scores"]]} for row in RANKED])
    spread = np.mean([np.var(row["scores"], ddof=1) for row in RANKED]) ** 0.5
    assert temperature == same == pytest.approx(spread / 2, rel=1e-2)
    assert not keys & shifted


def test_on_pairs_kto_is_compared_with_bpo_by_its_accuracy(recipe):
    runs = [trimtab.run(recipe | UNSAMPLED | {"task": task, "output": task}) for task in ("bpo", "kto")]
    found = compare([run.path for run in runs])
    compared = {metric["name"] for metric in found["figures"] if metric["differences"][0]}
    assert {"loss", "accuracy", "log_ratio_margin"} <= compared


def test_held_out_rows_of_one_label_give_no_auc_and_the_run_and_the_sweep_say_why(model_folder):
    run = trained(model_folder, "lone", "kto", THUMBS[:6], THUMBS[28::3], STARS)
    assert not run.metrics["eval"].keys() & {"reward_auc", "likelihood_auc", "margin", "good_token_logp"}
    assert any("0 good and 3 bad" in warning for warning in run.metrics["warnings"])
    assert "0 good and 3 bad" in evaluated(run, "again").report_path.read_text()
    with pytest.raises(InputError, match="0 good and 3 bad"):
        sweep_metrics.read(run, "eval.reward_auc")

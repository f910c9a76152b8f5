import json
import math
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

import numpy as np
import optuna
import pytest

import trimtab
from lmbase.jobs import Job
from lmbase.scoring.cache import LogpCache
from tests import tiny
from trimtab import InputError, Run, TrainingError
from trimtab.recipe import yaml_text
from trimtab.recipe.loading import load_recipe
from trimtab.resuming import differences
from trimtab.running import prepare_job, record_of


@pytest.fixture
def sweep(recipe):
    base = {key: value for key, value in recipe.items() if key != "output"} | {"samples": {"count": 0}}
    space = {"train.learning_rate": [1e-3, 3e-2]}
    return {"task": "sweep", "recipe": base, "space": space, "maximize": "eval.chosen_token_logp", "output": "s"}


@pytest.fixture
def formula(monkeypatch):
    """Trials whose metrics are a function of their recipe. Gives the list of those that ran."""

    def use(metrics):
        ran = []

        class FormulaJob(Job):
            def __init__(self, settings, earlier):
                self.settings, self.stored_recipe = settings, settings.model_dump(exclude_none=True)
                self.data_record = {"eval": {"source": "", "read": 1, "kept": 1, "dropped": []}}
                self.model_fingerprint = ""

            def run(self, folder, progress):
                ran.append(self.settings)
                return {"eval": metrics(self.settings)}

        monkeypatch.setattr("align.job.prepare", FormulaJob)
        monkeypatch.setattr("trimtab.running.report_of", lambda run: "")
        return ran

    return use


def test_a_grid_tries_each_combination_once_and_the_best_within_the_limits_wins(sweep, formula):
    ran = formula(lambda r: {"accuracy": r.loss.beta * r.lora.r, "kl": r.lora.r / 100, "margin": -r.loss.beta})
    space = {"loss.beta": [0.1, 0.3, 0.2], "lora": [{"r": 2}, {"r": 5}, {"r": 8}]}
    run = trimtab.run(sweep | {"space": space, "maximize": "eval.accuracy", "at_most": {"eval.kl": 0.05}})
    assert [(r.loss.beta, r.lora.r) for r in ran] == list(product((0.1, 0.3, 0.2), (2, 5, 8)))
    assert all(r.train.eval_kl for r in ran)
    assert run.metrics["winner"]["values"] == {"loss.beta": 0.3, "lora": {"r": 5}}


def test_expected_improvement_finds_the_edge_of_a_limit_beside_a_region_that_diverges(sweep, formula):
    def metrics(recipe):
        if recipe.learning_rate > 0.03:
            raise TrainingError("The loss is not finite.")
        return {"accuracy": math.log10(recipe.learning_rate), "kl": 50 * recipe.learning_rate}

    formula(metrics)
    space = {"train.learning_rate": {"low": 1e-6, "high": 1, "log": True}}
    run = trimtab.run(
        sweep | {"space": space, "maximize": "eval.accuracy", "at_most": {"eval.kl": 0.05}, "trials": 10}
    )
    # The best is 1e-3. Ten random trials would come this near it about one time in seven.
    assert 0.8e-3 <= run.metrics["winner"]["values"]["train.learning_rate"] <= 1e-3
    states = [t.state.name for t in optuna.load_study(study_name=None, storage="sqlite:///s/study.sqlite").trials]
    assert states.count("COMPLETE") >= 9


def test_more_trials_go_on_as_an_unbroken_sweep_would(sweep, formula):
    ran = formula(lambda r: {"chosen_token_logp": -abs(r.lora.r - 20) - r.loss.beta})
    sweep |= {"space": {"lora.r": {"low": 1, "high": 64}, "loss.beta": {"low": 1, "high": 3}}}
    trimtab.run(sweep, ["trials=3"])
    longer = trimtab.run(sweep, ["trials=5"]).metrics["trials"]
    assert len(ran) == len({trial["run"] for trial in longer})
    assert any(r.loss.beta % 1 for r in ran)
    assert longer == trimtab.run(sweep, ["trials=5", "output=whole"]).metrics["trials"]
    with pytest.raises(InputError, match=r"space.lora.r.high: was 64, is 32"):
        trimtab.run(sweep, ["trials=5", "space.lora.r.high=32"])


@pytest.fixture
def mixture(sweep):
    sweep["recipe"]["data"]["train"] = [
        str(tiny.write_jsonl(Path(f"{at}.jsonl"), tiny.PAIRS[:3])) for at in range(3)
    ]
    space = {f"data.train.{at}.weight": {"low": 0.01, "high": 1} for at in range(3)}
    return sweep | {"space": space, "method": "bilevel"}


def shares(recipe):
    return np.array([part.weight for part in recipe.data.train])


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("goal", "sign"), [("maximize", -100), ("minimize", 1)])
def test_bilevel_descent_nears_the_best_mixture_in_either_direction_and_at_any_scale(
    mixture, formula, seed, goal, sign
):
    best, metric = np.array([0.7, 0.2, 0.1]), "accuracy" if goal == "maximize" else "loss"
    ran = formula(lambda recipe: {metric: sign * float(best @ -np.log(shares(recipe)))})  # least at `best`
    del mixture["maximize"]
    assert len(trimtab.run(mixture | {goal: f"eval.{metric}", "seed": seed}).metrics["trials"]) == 20
    np.testing.assert_allclose(shares(ran[0]), 1 / 3, atol=1e-3)
    assert abs(shares(ran[-1]) - best).max() < 0.1  # Equal weights are 0.37 away.


def test_a_bilevel_step_has_two_opposite_probes_and_moves_one_unit_towards_the_better(mixture, formula):
    ran = formula(lambda recipe: {"chosen_token_logp": shares(recipe)[0]})
    trimtab.run(mixture | {"trials": 3})
    above, below, result = (own - own.mean() for own in np.log([shares(recipe) for recipe in ran]))
    better = above if shares(ran[0])[0] > shares(ran[1])[0] else below
    np.testing.assert_allclose([above + below, result - 2 * better], 0, atol=0.01)  # Weights have three digits.
    assert np.linalg.norm(result) == pytest.approx(1, abs=0.01)


def test_a_bilevel_sweep_moves_away_from_a_failed_probe_and_goes_on_when_extended(mixture, formula):
    def metrics(recipe):
        if len(ran) == 1:
            raise TrainingError("The loss is not finite.")
        return {"chosen_token_logp": shares(recipe)[0]}

    ran = formula(metrics)
    trimtab.run(mixture | {"trials": 3})
    _, finished, result = (own - own.mean() for own in np.log([shares(recipe) for recipe in ran]))
    np.testing.assert_allclose(result, 2 * finished, atol=0.01)
    trimtab.run(mixture | {"trials": 6, "space": dict(reversed(mixture["space"].items()))})
    assert (len(ran), shares(ran[-1])[0] > shares(ran[2])[0]) == (6, True)
    np.testing.assert_allclose(np.log(shares(ran[3]) * shares(ran[4]) / shares(ran[2]) ** 2).std(), 0, atol=0.01)


@pytest.mark.parametrize(
    ("ranges", "best", "expected"),
    [
        ([(0.7, 1), (0.01, 0.15), (0.01, 0.15)], [0.9, 0.05, 0.05], [0.9, 0.05, 0.05]),
        # The share above its bound is held there, and the others keep their proportion.
        ([(0.01, 0.2), (0.01, 1), (0.01, 1)], [0.6, 0.3, 0.1], [0.2, 0.6, 0.2]),
    ],
)
def test_bilevel_keeps_every_share_in_its_range_and_still_searches(mixture, formula, ranges, best, expected):
    ran = formula(lambda recipe: {"chosen_token_logp": float(np.array(best) @ np.log(shares(recipe)))})
    space = {f"data.train.{at}.weight": {"low": low, "high": high} for at, (low, high) in enumerate(ranges)}
    winner = trimtab.run(mixture | {"space": space}).metrics["winner"]["values"]
    tried, (lows, highs) = np.array(list(map(shares, ran))), np.array(ranges).T
    np.testing.assert_allclose(tried.sum(1), 1, atol=2e-3)
    assert ((lows <= tried) & (tried <= highs)).all()
    np.testing.assert_allclose([winner[key] for key in space], expected, atol=0.07)


def test_bilevel_workers_wait_for_a_steps_probes_and_try_what_one_worker_would(mixture, formula):
    formula(lambda recipe: time.sleep(0.2) or {"chosen_token_logp": shares(recipe)[0]})
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(trimtab.run, [mixture | {"trials": 5}] * 3))
    alone = trimtab.run(mixture | {"trials": 5, "output": "alone"})
    assert Run("s").metrics["trials"] == alone.metrics["trials"]


@pytest.mark.parametrize(
    "wrong",
    [
        {"space": {"loss.beta": {"low": 0.1, "high": 1}}},
        {"space": {"data.train.0.weight": [0.1, 1]}},
        {"space": {"data.train.0.weight": {"low": 1, "high": 5}}},
        {"space": {"data.train.0.weight": {"low": 0.1, "high": 1}}},
        *(
            {"space": {f"data.train.{at}.weight": {"low": low, "high": high} for at in range(3)}}
            for low, high in [(0, 1), (0.4, 1), (0.1, 0.3)]
        ),
        {"trials": 2},
    ],
    ids=str,
)
def test_bilevel_refuses_what_is_not_a_search_over_shares(mixture, wrong):
    with pytest.raises(InputError, match="`bilevel`"):
        load_recipe(mixture | wrong)


def test_a_point_whose_values_do_not_go_together_fails_alone(sweep, formula):
    formula(lambda recipe: {"chosen_token_logp": recipe.train.per_device_train_batch_size})
    sweep["space"] = {"train.per_device_train_batch_size": {"low": 4, "high": 8}}
    with pytest.raises(InputError, match=r"The trial with .*size 4: .*stability_groups"):
        trimtab.run(sweep, ["recipe.train.stability_groups=5"])
    trials = trimtab.run(sweep, ["recipe.train.stability_groups=4", "trials=3"]).metrics["trials"]
    assert ["error" in trial for trial in trials] == [
        bool(t["values"]["train.per_device_train_batch_size"] % 4) for t in trials
    ]


def test_a_change_in_any_searched_file_or_in_the_processes_is_noticed(sweep):
    other = tiny.write_jsonl(Path("other.jsonl"), tiny.PAIRS[:3])
    sweep["space"] = {"data.train": [sweep["recipe"]["data"]["train"], str(other)]}
    before = record_of(prepare_job(load_recipe(sweep)))
    tiny.write_jsonl(other, tiny.PAIRS[:4])
    after = record_of(prepare_job(load_recipe(sweep))) | {"processes": 2}
    assert [change.split(":")[0] for change in differences(before, after)] == ["processes", "data.train 2"]


def test_workers_share_the_trials_and_take_over_from_one_that_stops(sweep, formula):
    meeting, stopped = threading.Barrier(2, timeout=60), []

    def metrics(recipe):
        if len(ran) <= 2 and meeting.wait() == 0:  # Both are in a trial at once.
            stopped.append(recipe.lora.r)
            raise KeyboardInterrupt
        return {"chosen_token_logp": recipe.lora.r}

    ran, sweep["space"] = formula(metrics), {"lora.r": [1, 2, 3, 4]}
    with ThreadPoolExecutor(2) as pool:
        workers = [pool.submit(trimtab.run, sweep) for _ in range(2)]
    assert sorted(type(worker.exception()).__name__ for worker in workers) == ["KeyboardInterrupt", "NoneType"]
    assert sorted(r.lora.r for r in ran) == sorted([1, 2, 3, 4, *stopped])
    assert [trial["values"]["lora.r"] for trial in Run("s").metrics["trials"]] == [1, 2, 3, 4]


def test_real_trials_share_the_reference_outlive_a_diverged_one_and_give_a_recipe(sweep, monkeypatch, real_charts):
    written, write = [], LogpCache._write
    monkeypatch.setattr(LogpCache, "_write", lambda self, logps: (written.extend(logps), write(self, logps)))
    run = trimtab.run(sweep, {"space.train.learning_rate": [1e30, 1e-3, 3e-2]})
    assert len(written) == 2 * len(tiny.PAIRS)
    failed, *others = run.metrics["trials"]
    assert "not finite" in failed["error"]
    best = max(Run(run.path / trial["run"]).metrics["eval"]["chosen_token_logp"] for trial in others)
    assert trimtab.run("s/winner.yaml").metrics["eval"]["chosen_token_logp"] == best
    assert "1 of 3 trials failed" in run.report_path.read_text()
    assert run.report_path.read_text().count("<img") == 1


def test_an_interrupted_trial_resumes_and_the_winner_is_measured_on_fresh_rows(sweep, command, interrupt):
    fresh = tiny.write_jsonl(
        Path("fresh.jsonl"), [pair | {"prompt": "So?" + pair["prompt"]} for pair in tiny.PAIRS]
    )
    limits = {"maximize": "eval.accuracy", "at_most": {"eval.kl": 0.01}, "test": str(fresh)}
    Path("s.yaml").write_text(yaml_text.dump(sweep | limits))
    interrupt(2)
    assert command("run", "s.yaml")[0] == 130
    status, out, err = command("run", "s.yaml")
    assert (status, "Resuming from step 2" in err, "On 12 fresh rows: eval.accuracy" in out) == (0, True, True)
    metrics = Run("s").metrics
    assert [trial["broken"] for trial in metrics["trials"]] == [[], ["eval.kl at most 0.01"]]
    assert metrics["winner"]["trial"] == 1
    tiny.write_jsonl(fresh, tiny.PAIRS[7:])  # Two were trained on, and three held out.
    assert "chosen on the prompts of 5 of them" in command("run", "s.yaml")[1]


def test_mixture_weights_are_searched_and_a_later_stage_takes_the_winner(sweep):
    files = [str(tiny.write_jsonl(Path(f"{n}.jsonl"), tiny.PAIRS[n : n + 4])) for n in (0, 4)]
    sweep["recipe"]["data"]["train"] = [{"dataset": file, "weight": 1} for file in files]
    search = {key: sweep[key] for key in ("task", "recipe", "maximize")} | {
        "space": {"data.train.0.weight": [0, 3]}
    }
    stages = {"search": search, "look": {"task": "evaluate", "model": "stage:search", "samples": {"count": 0}}}
    trimtab.run({"task": "pipeline", "stages": stages, "output": "p"})
    runs = [Run(Path("p/search", trial["run"])) for trial in Run("p/search").metrics["trials"]]
    assert [run.record["data"]["train"]["mixture"][0]["drawn"] for run in runs] == [0, 6]
    assert Path(Run("p/look").record["recipe"]["model"]["name"]) == Run("p/search").winner.path.resolve()


def test_without_a_trial_within_the_limits_there_is_no_winner(sweep, formula):
    formula(lambda recipe: {"chosen_token_logp": -1, "accuracy": 0.6})
    run = trimtab.run(sweep, ["at_least.eval.accuracy=0.7"])
    assert not Path("s/winner.yaml").exists()
    with pytest.raises(InputError, match=r"No trial of .* stayed within the limits"):
        _ = run.winner


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"space": {"train.lr": [1e-3]}}, "in `space`: `train.lr` is not a key. Did you mean `learning_rate`"),
        ({"space": {"loss.beta": [0.1, -1]}}, "in `space`: `loss.beta` is -1"),
        ({"space": {"loss.beta": {"low": 0, "high": 1}}}, "`loss.beta` is 0, but should be greater than 0"),
        ({"space": {"loss.beta": {"low": 2, "high": 1}}}, "is not a valid range: `high` must be above `low`"),
        ({"space": {"loss": {"beta": [0.1]}}}, "Give a dotted key a list"),
        ({"space": {"loss.beta": [0.1, 0.1]}}, "a value twice"),
        ({"space": {"loss.divergence": ["sba", "logistic"], "loss.lam": [0.5]}}, "`loss.lam` has no effect"),
        ({"space": {"lora.r": {"low": 1, "high": 4}}, "method": "grid"}, "a grid takes lists"),
        ({"space": {key: list(range(1, 41)) for key in ("lora.r", "seed")}}, "grid of 1,600 trials"),
        (
            {"space": {"loss.beta": [0.1, 1]}, "maximize": "eval.margin"},
            "a different scale for each value of `loss.beta`",
        ),
        ({"space": {"data.eval": ["eval.jsonl", "gone.jsonl"]}}, "gone.jsonl"),
        ({"maximize": "eval.acuracy"}, "Did you mean `eval.accuracy`"),
        ({"maximize": "eval.loss"}, "the worst `eval.loss`. Did you mean `minimize`"),
        ({"test": "eval.jsonl"}, "`test` cannot measure `eval.chosen_token_logp`"),
        ({"recipe.train.optim": "Koala"}, "Did you mean `koala`"),
        ({"recipe.train.lr_scheduler_type": "cosine_with_min_lr"}, "min_lr"),
        ({"minimize": "eval.loss"}, "Set exactly one of them"),
        ({"recipe.data.eval": None, "recipe.data.eval_fraction": 0}, "needs held-out rows"),
        ({"recipe.output": "x"}, "`output` is set by the sweep"),
        ({"test": "gone.jsonl", "maximize": "eval.accuracy"}, "gone.jsonl"),
    ],
)
def test_a_mistake_is_found_before_any_trial(sweep, change, message):
    with pytest.raises(InputError, match=message):
        trimtab.run(sweep, change)
    assert not Path("s").exists()


def test_paths_in_the_space_are_relative_to_the_sweeps_file():
    Path("there").mkdir()
    text = {"task": "sweep", "recipe": "demo", "space": {"data.train": ["a.jsonl"]}, "minimize": "eval.loss"}
    Path("there/s.yaml").write_text(json.dumps(text))
    loaded = load_recipe("there/s.yaml", ["recipe.lora.r=2"])
    assert loaded.space == {"data.train": [str(Path("there/a.jsonl").resolve())]}
    assert (loaded.recipe["lora"], Path(loaded.recipe["data"]["eval"]).is_file()) == ({"r": 2}, True)


def test_the_bundled_sweep_runs_when_made_tiny(model_folder):
    run = trimtab.run("sweep", {"recipe.model": model_folder, "recipe.data.limit": 4, "trials": 1})
    assert set(run.metrics["trials"][0]["figures"]) == {"eval.likelihood_accuracy", "eval.kl"}

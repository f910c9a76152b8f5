"""The metrics that a sweep optimizes or limits. Each is a dotted key of a trial's `metrics.json`."""

from align.config import TrainingRecipe
from align.objectives.table import OBJECTIVES
from lmbase.errors import InputError, suggest
from lmbase.metrics.table import METRICS
from lmbase.metrics.thresholds import Measurable
from lmbase.runs import Run
from lmbase.section import Recipe
from trimtab.resuming import flat
from trimtab.workflows.config import SweepRecipe

_OF_ANY_OBJECTIVE = ("train.loss", "train.seconds")


def check(sweep: SweepRecipe, trial: Recipe) -> None:
    """The metrics of a training run are known in advance, so a wrong one is refused before any trial starts."""
    goal = METRICS.get(sweep.goal.rpartition(".")[2])
    if goal and goal.better == (-1 if sweep.maximize else 1):
        other = "minimize" if sweep.maximize else "maximize"
        raise InputError(f"This sweep would search for the worst `{sweep.goal}`. Did you mean `{other}`?")
    uses_reward = isinstance(trial, TrainingRecipe) or any(m.rpartition(".")[2] == "reward" for m in sweep.metrics)
    for key in sweep.space:
        if uses_reward and key.partition(".")[0] == "reward":
            raise InputError(
                f"`{key}` cannot be searched, because each trial would be measured by a different reward. Run "
                "each value by itself, evaluate each run with the same `reward`, and compare those evaluations."
            )
    if not isinstance(trial, TrainingRecipe):
        return
    if "train.num_train_epochs" in sweep.space and trial.train.max_steps:
        raise InputError(
            "`train.num_train_epochs` in `space` has no effect, because `train.max_steps` is set. Remove one."
        )
    objective = OBJECTIVES[trial.task]
    if "loss.pairs" in sweep.space:
        raise InputError(
            "`loss.pairs` cannot be searched, because it also decides which held-out pairs are measured. Train "
            "each model, run `task: evaluate` on each with `data.kind: rankings`, and compare those runs."
        )
    if "data.label_threshold" in sweep.space:
        raise InputError(
            "`data.label_threshold` cannot be searched, because it also decides which held-out answers are good. "
            "Train each model, run `task: evaluate` on each with one threshold, and compare those runs."
        )
    testable = [] if objective.samples_answers else [f"eval.{name}" for name in (*objective.test_metrics, "kl")]
    if sweep.test and sweep.goal not in testable:
        fix = (
            f", or optimize one of: {', '.join(testable)}"
            if testable
            else ", and run `task: evaluate` on the winner"
        )
        raise InputError(f"`test` cannot measure `{sweep.goal}`. Remove `test`{fix}.")
    known = [*_OF_ANY_OBJECTIVE, *testable[-1:], *(f"eval.{name}" for name in objective.held_out_metrics)]
    known += [f"eval.{name}" for name, metric in METRICS.items() if metric.from_samples and trial.samples.count]
    scaled = ["train.loss", *(f"eval.{name}" for name, metric in METRICS.items() if metric.on_loss_scale)]
    searched = [key for key in sweep.space if key.partition(".")[0] == "loss" and "kl_" not in key]
    for name in sweep.metrics:
        if name not in known:
            raise _unknown(name, known)
        if name in scaled and searched:
            instead = next(other for other in testable or ["eval.reward"] if other not in scaled)
            raise InputError(
                f"`{name}` has a different scale for each value of `{searched[0]}`, so it cannot compare the "
                f"trials. Use `{instead}`."
            )


def of_trained_winner(sweep: SweepRecipe, trial: TrainingRecipe) -> list[Measurable]:
    """Thresholds never turn a measurement on, because changing them must not change a trial."""
    objective = OBJECTIVES[trial.task]
    names = list(objective.test_metrics if sweep.test else objective.held_out_metrics)
    names += ["kl"] * bool(sweep.test or trial.train.eval_kl)
    if trial.samples.count and not sweep.test:
        names += [name for name, metric in METRICS.items() if metric.from_samples]
    paired = (*objective.test_metrics, "reward", "greedy_reward")
    return [Measurable(name, None, name in paired) for name in names if name in METRICS]


def needs_held_out(sweep: SweepRecipe) -> bool:
    return sweep.trains and any(name.startswith("eval.") for name in sweep.metrics)


def read(run: Run, name: str) -> float:
    numbers = {key: value for key, value in flat(run.metrics, ["format_version"]) if type(value) in (int, float)}
    if (
        name not in numbers
        and "eval.good_answers" in numbers
        and name.removeprefix("eval.") in OBJECTIVES[run.task].held_out_metrics
    ):
        raise InputError(
            f"`{name}` was not measured: the held-out rows have {numbers['eval.good_answers']:,} good and "
            f"{numbers['eval.bad_answers']:,} bad answers, which is too few. Raise `recipe.data.eval_fraction` or "
            "set `recipe.data.eval`, and set a new `output`."
        )
    if name not in numbers:
        raise _unknown(name, list(numbers), " Fix the name, and set a new `output`.")
    return float(numbers[name])


def _unknown(name: str, known: list[str], fix: str = "") -> InputError:
    hint = suggest(name, known) or f" Their metrics are: {', '.join(known[:40])}."
    return InputError(f"The trials have no metric `{name}`.{hint}{fix}")

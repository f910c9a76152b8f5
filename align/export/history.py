"""Where an exported model comes from: each training stage, back to a model that Trimtab did not make."""

from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from align.training_run import TrainingRun
from lmbase.errors import InputError, ServerError
from lmbase.models.hub import ModelSource, locate_model
from lmbase.runs import Run, export_record, is_run

_PROMPTED = "Given a system prompt by MetaSPO; the weights are unchanged"
_HELD_OUT = {"loss": "loss", "accuracy": "accuracy", "reward_auc": "reward AUC"}


class History(NamedTuple):
    stages: list[dict[str, str]]  # the facts of each, oldest first
    models: list[ModelSource]  # the earlier models that are still there, newest first
    base: str | None  # the first model's name on the Hub


def history_of(run: Run, step: int | None, *, trust_remote_code: bool) -> History:
    """With a `step`, the last stage ended at that checkpoint."""
    stages: list[dict[str, str]] = []
    models: list[ModelSource] = []
    seen: set[Path] = set()
    current: Run | None = run
    while current and current.path.resolve() not in seen:
        seen.add(current.path.resolve())
        stages.insert(0, _facts(current, step if current is run else None))
        recipe = current.record["recipe"]
        start = recipe["model"] if current.task == "prompts" else recipe | {"name": recipe["model"]}
        with suppress(InputError, ServerError):  # A fully trained model does not need the one it started from.
            source = locate_model(start["name"], start.get("revision"), trust_remote_code=trust_remote_code)
            models += [source, source.weights] if source.base else [source]
        current = _run_at(folder := Path(start["name"]))
    if folder.is_absolute() and (export := export_record(folder)):
        return History(export.get("stages", []) + stages, models, export.get("base_model"))
    base = models[-1].name if models and models[-1].revision else None if folder.is_absolute() else start["name"]
    return History(stages, models, base)


def _run_at(folder: Path) -> Run | None:
    """A run's `model` folder stands for the run."""
    places = [folder, *[folder.parent] * (folder.name == "model")] if folder.is_absolute() else []
    return next((Run(place) for place in places if is_run(place)), None)


def _facts(run: Run, step: int | None) -> dict[str, str]:
    if run.task == "prompts":
        return {"Method": _PROMPTED}
    trained = TrainingRun(run, needs_model=False)
    facts = {"Method": trained.objective.description}
    for name in ("loss", "lora", "quant"):
        if section := getattr(trained.recipe, name, None):
            # A section's first key, such as LoRA's rank, is listed even at its default.
            settings: dict[str, Any] = dict(list(section)[:1]) | section.model_dump(exclude_defaults=True)
            if settings.get("loss_type"):  # It takes the place of the divergence.
                settings.pop("divergence", None)
            facts[f"`{name}`"] = ", ".join(f"{key} {_short(value)}" for key, value in settings.items())
    rate = f"at a learning rate of {trained.recipe.learning_rate:g}"
    if step is not None:  # The run's held-out metrics are those of its last step.
        return facts | {"Training": f"{step:,} steps, up to a checkpoint, {rate}"}
    if run.status != "finished":
        return facts
    train, held = run.metrics["train"], run.metrics.get("eval", {})
    facts["Training"] = f"{train['steps']:,} steps on {train['rows']:,} rows, {rate}"
    if "kept_step" in train:
        facts["Kept step"] = f"{train['kept_step']:,}, which had the best held-out `{train['kept_by']}`"
    for key in (key for key in _HELD_OUT if held.get(key) is not None):
        ends = held.get(f"{key}_interval")
        interval = " (95% interval {:.3f} to {:.3f})".format(*ends) if ends else ""
        facts[f"Held-out {_HELD_OUT[key]}"] = f"{held[key]:.3f}{interval} on {held['rows']:,} rows"
    if "good_answers" in held:
        facts["Held-out answers"] = "{good_answers:,} good and {bad_answers:,} bad".format_map(held)
    return facts


def _short(value: Any) -> Any:
    """A setting that was derived from the data has more digits than a reader needs."""
    return float(f"{value:.4g}") if isinstance(value, float) else value

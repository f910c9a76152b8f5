"""The model that a recipe explains. A training run also supplies its starting weights, rows and settings.

This module imports no torch, so that its errors are reported at once.
"""

import logging
import os
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from align.config import LossConfig, TrainingRecipe
from align.objectives.table import OBJECTIVES
from align.training_run import TrainingRun
from attribution.config import FINE_TUNING, UNUSED_IN_TRAIN, AttributionRecipe
from attribution.corpus import Corpus
from lmbase.data.config import CorpusConfig, weights_of
from lmbase.data.rows import COMPLETIONS, PREFERENCES, RANKINGS, DataKind, fingerprint
from lmbase.data.splits import divide
from lmbase.errors import InputError
from lmbase.models.hub import ModelSource, locate_model
from lmbase.runs import Run, is_run
from lmbase.section import Section, complaint

log = logging.getLogger(__name__)
_RENDERING_KEYS = {"max_length", "verbatim", "chat_template", "template_date"}
# If the recipe changes one of these keys, it inherits nothing else of that section from the run.
_VARIANT_KEYS = {"method", "divergence", "loss_type", "ratio"}
_READING_KEYS = {"pairs", "score_temperature"}  # except these, which say what the rows mean


def finished_run(folder: str | os.PathLike[str]) -> Run:
    """Opens an attribution run that is ready for queries."""
    run = Run(folder)
    if run.task != "attribution":
        raise InputError(
            f"{run.path} has no index, because its task is `{run.task}`. Run a recipe with `task: attribution` "
            f"and `model: {run.path}`, then use that recipe's output folder here."
        )
    _ = run.metrics  # It refuses a run that has not finished.
    return run


class ExplainedModel:
    def __init__(self, recipe: AttributionRecipe) -> None:
        self.recipe, name, trusts = recipe, recipe.model, recipe.trust_remote_code
        self.model = locate_model(name, recipe.revision, trust_remote_code=trusts) if name else None
        self.trained = TrainingRun(Run(name)) if name and is_run(Path(name)) else None
        if self.trained and self.trained.objective.samples_answers:
            raise InputError(
                f"{name} was trained on its own samples, so no row's answer taught it. Attribute the run that it "
                "started from. To trace what a reward teaches, use `task: generate` and train on its output."
            )

    @property
    def data_kinds(self) -> tuple[DataKind, ...]:
        """The kinds of data that the corpus may hold."""
        loss = self.recipe.loss
        if not self.trained:
            return (RANKINGS if loss.pairs == "all" else PREFERENCES,) if loss else (PREFERENCES, COMPLETIONS)
        pairs = getattr(self.trained.objective.settings, "pairs", None)
        if pairs and _given(loss).get("pairs", pairs) != pairs:
            raise InputError(
                f"`loss.pairs` must be {pairs}, as in {self.trained.run.path}, because it decides which of a "
                "row's answers taught that run. Remove it."
            )
        return (self.trained.objective.data_kind,)

    @property
    def reads_as_first_release(self) -> bool:
        """Whether the corpus has to be read as the explained run read it, to find the rows that taught it."""
        return bool(self.trained and self.trained.is_first_release)

    def corpus_config(self) -> CorpusConfig:
        """The run's `data`, overridden by the recipe's. A different corpus inherits only the rendering keys."""
        given, stored = self.recipe.data, self.trained.recipe.data if self.trained else None
        is_same_source = given is None or (stored is not None and given.train == stored.train)
        if given and weights_of(given.train) and not is_same_source:
            raise InputError("`weight` in `data.train` has no effect, because every row is indexed. Remove it.")
        if stored is None:
            if given is None:
                raise InputError("`data` is missing. Name the corpus, or set `model` to a training run's folder.")
            return given
        inherited = set(CorpusConfig.model_fields) if is_same_source else _RENDERING_KEYS
        return CorpusConfig.model_validate(stored.model_dump(include=inherited) | _given(given))

    @cached_property
    def starting_model(self) -> ModelSource:
        """The weights that every fine-tune starts from."""
        assert self.model
        trained = self.trained
        return trained.starting_model(trust_remote_code=self.recipe.trust_remote_code) if trained else self.model

    def training_recipe(self, data: CorpusConfig, kind: DataKind) -> TrainingRecipe:
        """The recipe of one fine-tune: the run's objective and settings, overridden by this recipe's.

        Without a run, it has the first objective that trains on this kind of data.
        """
        recipe, stored = self.recipe, self.trained.recipe if self.trained else None
        kind = PREFERENCES if kind == RANKINGS else kind  # `loss.pairs` makes the difference.
        task = stored.task if stored else next(name for name, o in OBJECTIVES.items() if o.data_kind == kind)
        recipe_class = OBJECTIVES[task].recipe_class
        settings = recipe.model_dump(include={"output", "seed", "trust_remote_code"})
        settings |= {"task": task, "model": self.starting_model.name, "data": data.model_dump()}
        if recipe.loss and stored and not isinstance(getattr(stored, "loss", None), LossConfig):
            raise InputError(f"`loss` has no effect, because the run in `model` trained with `{task}`. Remove it.")
        settings |= stored.model_dump(include=objective_keys(stored)) if stored else {}
        for name in FINE_TUNING:
            if getattr(recipe, name) or getattr(stored, name, None):
                settings[name] = self._inherited(name) | _given(getattr(recipe, name))
        settings["train"] = settings.get("train", {}) | {"save_strategy": "no"}
        try:
            return recipe_class.model_validate(settings)
        except ValidationError as error:
            raise InputError(complaint(error)) from None

    def _inherited(self, name: str) -> dict[str, Any]:
        """The run's settings for this section, adapted to a fine-tune on a small subset."""
        if not self.trained or not (section := getattr(self.trained.recipe, name, None)):
            return {}
        given = _given(getattr(self.recipe, name))
        replaces_type = "divergence" in given and getattr(section, "loss_type", None)
        if replaces_type or any(given[key] != getattr(section, key, None) for key in _VARIANT_KEYS & given.keys()):
            return dict(section.model_dump(include=_READING_KEYS, exclude_defaults=True))
        settings: dict[str, Any] = section.model_dump(exclude=set(UNUSED_IN_TRAIN), exclude_none=True)
        if name == "train":
            if "fp16" not in section.model_fields_set:  # If given, it would override the GPU's default.
                del settings["fp16"]
            # A subset takes only a few steps, and a row in a warm-up step, or in no step, would teach nothing.
            settings |= {"num_train_epochs": max(_epochs(self.trained), 1.0), "max_steps": None, "warmup_steps": 0}
            # A fine-tune runs in one process, and keeps the run's effective batch size.
            settings["gradient_accumulation_steps"] *= self.trained.run.record["processes"]
        return settings

    def exclude_unused_rows(self, corpus: Corpus) -> None:
        """Excludes the rows that the run held out or did not sample for its mixture: they taught it nothing."""
        if not (trained := self.trained):
            return
        data, rows, path = trained.recipe.data, corpus.data_report.rows, trained.run.path
        if trained.has_read(fingerprint(rows)):
            if (epochs := _epochs(trained)) < 1:
                log.warning(f"The run stopped after {epochs:.0%} of its rows, but all of them are ranked")
            corpus.exclude(set(rows) - {rows[at] for at in divide(rows, data, trained.recipe.seed).train})
        elif corpus.config.train == data.train:
            raise InputError(
                f"The rows of {corpus.table.source} are not those that {path} trained on: the file or a key of "
                "`data` has changed. Undo that change, or point `data.train` at a copy of the original file and "
                "give the run's `limit` and `columns`."
            )
        else:
            log.warning(
                f"{path} did not train on exactly these rows, so a score estimates what a row would teach it"
                + (f". If they are a copy of the run's file, set `data.limit: {data.limit}`" if data.limit else "")
            )


def objective_keys(recipe: TrainingRecipe) -> set[str]:
    """The top-level keys that only this objective's recipe has, such as BPO's `loss`."""
    return type(recipe).model_fields.keys() - TrainingRecipe.model_fields.keys()


def _epochs(trained: TrainingRun) -> float:
    """How many passes the run made over its rows."""
    train, done = trained.recipe.train, trained.run.metrics["train"]
    batch = train.per_device_train_batch_size * train.gradient_accumulation_steps * trained.run.record["processes"]
    if not (train.max_steps or "kept_step" in done):
        return train.num_train_epochs
    return float(done.get("kept_step", done["steps"]) / -(-done["rows"] // batch))


def _given(section: Section | None) -> dict[str, Any]:
    return section.model_dump(exclude_unset=True) if section else {}

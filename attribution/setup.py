"""An `attribution` recipe, resolved: its models, its corpus, the subsets to fine-tune on and the stages to run."""

from functools import cached_property
from pathlib import Path
from typing import Any

from align.config import LossConfig
from align.losses import contrasts_at_start
from align.training.setup import TrainingSetup
from attribution.config import FINE_TUNING, AttributionRecipe, FitConfig, LabelsConfig
from attribution.corpus import Corpus, RawCorpus, plain_text, sample
from attribution.embedder import constant_scores
from attribution.encoder import pretrained
from attribution.explained import ExplainedModel
from attribution.labels.labelling import Labeller
from attribution.labels.subsets import SubsetPlan, plan_subsets
from attribution.labels.target import Target
from attribution.weighting import Weighting
from lmbase.data.messages import Example
from lmbase.data.rows import Row
from lmbase.errors import InputError
from lmbase.models.hub import ModelSource
from lmbase.models.loading import load_renderer

_COMPARED_ROWS = 2000


class AttributionSetup:
    """Constructing it makes every check that needs no weights, and writes nothing."""

    # Each of these is set only if the recipe uses it.
    model: ModelSource
    encoder: ModelSource
    training: TrainingSetup
    plan: SubsetPlan

    def __init__(self, explained: ExplainedModel, raw: RawCorpus, *, keeps_linear_head: bool) -> None:
        """`keeps_linear_head` says that the run began before `fit.head` existed."""
        recipe, sources = explained.recipe, []
        resolved: dict[str, Any] = {}
        if explained.model:
            sources.append(model := explained.model)
            self.model, resolved["revision"] = model, model.revision
        if recipe.uses_encoder:
            self.encoder = pretrained.locate(recipe.encoder, recipe.encoder_revision, recipe.trust_remote_code)
            sources.append(self.encoder)
            resolved["encoder_revision"] = self.encoder.revision
        self.model_fingerprint = " ".join(source.fingerprint() for source in sources)
        self.reuses_encoder = recipe.uses_encoder and pretrained.is_trained(self.encoder)
        self.trains_encoder = recipe.method_info.trains_encoder and not self.reuses_encoder
        self.distils = self.trains_encoder and recipe.fit.style == "distilled"
        self.fine_tunes = self.trains_encoder or recipe.subsets > 0
        self.needs_model = self.fine_tunes or recipe.method_info.reads_gradients
        self._check(recipe)
        if self.distils and not (recipe.fit.head or keeps_linear_head):
            resolved["fit"] = recipe.fit.model_copy(update={"head": "kernel"})

        if self.fine_tunes:
            tuning = explained.training_recipe(raw.config, raw.table.kind)
            # Labels are computed in fp32, because 16-bit rounding is large beside the gap between two subsets.
            self.training = TrainingSetup(tuning, explained.starting_model, halves_frozen=False)
        is_rendered = self.needs_model or explained.trained
        renderer = load_renderer(explained.starting_model, raw.config) if is_rendered else None
        resolved["data"] = raw.config.model_copy(update={"template_date": renderer and renderer.template.day})
        self.corpus = Corpus(raw, renderer)
        self._seed = recipe.seed
        explained.exclude_unused_rows(self.corpus)
        most = max(map(len, self.corpus.weights(sample(list(self.corpus.rows), _COMPARED_ROWS, str(self._seed)))))
        if len(set(map(plain_text, self.sampled_answers(_COMPARED_ROWS)))) <= most:
            raise constant_scores(recipe.method)
        loss = explained.trained.objective.settings if explained.trained else None
        if self.fine_tunes:
            # Defaults that depend on the rows come from the run or the whole corpus, and never from a subset.
            if not explained.trained or "score_temperature" in (
                recipe.loss.model_fields_set if recipe.loss else ()
            ):
                self.training.fit_to(list(self.corpus.rows.values()))
            tuning, loss = self.training.recipe, self.training.objective.settings
            train = {"learning_rate": tuning.learning_rate, "save_strategy": "steps"}
            resolved.update(lora=tuning.lora, quant=tuning.quant, train=tuning.train.model_copy(update=train))
            # An objective's `loss` section that this recipe cannot express stays in the explained run's recipe.
            resolved["loss"] = loss if isinstance(loss, LossConfig) else None
            labels = recipe.labels or LabelsConfig()
            prompt_keys = {number: row.prompt_key for number, row in self.corpus.rows.items()}
            self.plan = plan_subsets(prompt_keys, labels.subsets, labels.subset_size, labels.queries, recipe.seed)
            sizes = {"subset_size": self.plan.size, "queries": len(self.plan.queries)}
            resolved["labels"] = labels.model_copy(update=sizes)
        if isinstance(loss, LossConfig) and not (loss.bregman or contrasts_at_start(loss)):
            raise InputError(
                f"The loss {' + '.join(loss.loss_types)} does not begin by raising the chosen answer and lowering "
                "the rejected one, which a pair's score assumes. To rank the pairs under DPO's loss instead, set "
                "`loss: {loss_type: sigmoid}`" + " and `labels.subsets`" * (not self.fine_tunes) + "."
            )
        self.corpus.weighting = Weighting.of(raw.table.kind, loss)
        self.recipe = recipe.model_copy(update=resolved)

    def _check(self, recipe: AttributionRecipe) -> None:
        if recipe.model is None and self.needs_model:
            raise InputError("`model` is missing. Name the model to explain, or the folder of its training run.")
        for name in () if self.fine_tunes else FINE_TUNING:
            if getattr(recipe, name) is not None:
                raise InputError(f"`{name}` has no effect, as nothing is fine-tuned. Remove it, or add `labels`.")
        if recipe.labels and not self.fine_tunes and (recipe.labels.subset_size or recipe.labels.queries):
            raise InputError("`labels` has no effect, as nothing is fine-tuned. Remove it, or raise `subsets`.")
        if self.reuses_encoder and not recipe.method_info.trains_encoder:
            raise InputError(f"`encoder` {recipe.encoder} is already trained. To use it, set `method: airrep`.")
        if self.reuses_encoder and recipe.fit != FitConfig():
            raise InputError(f"`fit` has no effect, because {recipe.encoder} is already trained. Remove it.")
        layers = recipe.fit.layers
        if layers and layers > (depth := pretrained.load_config(self.encoder).num_hidden_layers):
            raise InputError(f"`fit.layers` is {layers}, but {recipe.encoder} has {depth} layers. Lower it.")

    def sampled_answers(self, rows: int) -> list[Example]:
        """The answers of at most this many rows, which the seed chooses."""
        return self.corpus.answers(sample(list(self.corpus.rows), rows, str(self._seed)))

    @cached_property
    def target(self) -> Target:
        return Target(self.training, list(self.corpus.rows.values()))

    @cached_property
    def labeller(self) -> Labeller:
        return Labeller(self.target, self.corpus.rows, self.plan, Path(self.recipe.output))

    @property
    def teacher_rows(self) -> list[Row]:
        """The rows that the teacher is fine-tuned on."""
        return [self.corpus.rows[n] for n in sample(self.plan.pool, self.plan.size, f"{self._seed} teacher")]

    @property
    def distilled_rows(self) -> list[int]:
        """The numbers of the rows whose gradients are distilled. The test queries are not among them."""
        numbers = self.plan.pool + self.plan.queries[self.plan.tested :]
        return sample(numbers, self.recipe.fit.gradient_rows, str(self._seed))

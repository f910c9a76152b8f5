"""The methods that use a text encoder: AirRep, alone or blended with its teacher, and the untrained baseline."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from attribution.config import AttributionRecipe
from attribution.corpus import PlainText
from attribution.embedder import Embedder, OnProgress, Vectors, digest, no_progress
from attribution.encoder.head import LEXICAL_WIDTH
from attribution.encoder.network import Encoder
from attribution.encoder.training import EncoderTrainer
from attribution.methods.base import BuildContext, Method
from attribution.methods.logra import TEACHER, Logra, locate_recipe_model
from lmbase.data.messages import Example
from lmbase.devices import default_device
from lmbase.models.hub import locate_model
from lmbase.models.loading import load_model, load_renderer

_TEACHER_FOLDER, _BLEND_FILE = "teacher", "blend.json"
# In a blend, the teacher's scores spread this many times as widely as the encoder's, on about so many answers.
_TEACHER_RATIO, _CALIBRATION_ANSWERS = 3.0, 400


class UntrainedMethod(Method):
    """The recipe's encoder, used as it is."""

    @classmethod
    def build(cls, context: BuildContext) -> Embedder:
        return Encoder.load(context.setup.encoder)

    @classmethod
    def load(cls, recipe: AttributionRecipe, folder: Path, trust_remote_code: bool) -> Encoder:
        return Encoder.load(locate_model(str(folder.resolve()), trust_remote_code=trust_remote_code))


class AirRepMethod(Method):
    @classmethod
    def build(cls, context: BuildContext) -> Embedder:
        setup, recipe = context.setup, context.setup.recipe
        if setup.reuses_encoder:
            return Encoder.load(setup.encoder)
        trainer = EncoderTrainer(setup.encoder, recipe.fit, recipe.seed, context.progress)
        if setup.distils:
            answers, teacher = setup.corpus.answers(setup.distilled_rows), _train_teacher(context)
            teacher.fit(answers, lambda done: context.progress("Gradients", done, len(answers)))
            trainer.distil(answers, teacher)
        if context.label_set:
            context.run.record(fit=trainer.rank(context.label_set, context.run))
        return Blend.calibrated(trainer.encoder, teacher, answers) if recipe.fit.blend else trainer.encoder

    @classmethod
    def load(cls, recipe: AttributionRecipe, folder: Path, trust_remote_code: bool) -> Embedder:
        encoder = UntrainedMethod.load(recipe, folder, trust_remote_code)
        if not recipe.fit.blend:
            return encoder
        assert recipe.data
        renderer = load_renderer(locate_recipe_model(recipe, trust_remote_code), recipe.data)
        teacher = Logra(_load_teacher(recipe, folder, trust_remote_code), renderer, TEACHER, recipe.seed)
        weight = json.loads((folder / _BLEND_FILE).read_text(encoding="utf-8"))["weight"]
        return Blend(encoder, teacher.restore(folder), weight)


def _train_teacher(context: BuildContext) -> Logra:
    """The starting model's gradients mostly hold what every row would teach. One fine-tune removes that part."""
    setup, recipe = context.setup, context.setup.recipe
    context.progress("The teacher's fine-tune", 0, 1)
    model = setup.target.fine_tune(setup.teacher_rows).model
    if recipe.fit.blend:  # Queries will be embedded by the saved teacher, so the rows must be too.
        model.save_pretrained(context.folder / _TEACHER_FOLDER)
        model = _load_teacher(recipe, context.folder, recipe.trust_remote_code)
    return Logra(model, load_renderer(setup.model, setup.corpus.config), TEACHER, recipe.seed)


def _load_teacher(recipe: AttributionRecipe, folder: Path, trust_remote_code: bool) -> Any:
    source = locate_model(str(folder.resolve() / _TEACHER_FOLDER), trust_remote_code=trust_remote_code)
    return load_model(source, default_device(), torch.float32, recipe.quant.method if recipe.quant else None)


class Blend(Embedder):
    """Scores with the encoder's score plus `weight` times the teacher's, by concatenating their vectors."""

    segment_rows = Logra.segment_rows

    def __init__(self, encoder: Encoder, teacher: Logra, weight: float) -> None:
        self._encoder, self._teacher, self._weight = encoder, teacher, weight

    @classmethod
    def calibrated(cls, encoder: Encoder, teacher: Logra, answers: Sequence[Example]) -> Self:
        """Chooses the weight from the scores among these answers, to give the teacher `_TEACHER_RATIO`."""
        tables = (part.embed(answers[:: len(answers) // _CALIBRATION_ANSWERS + 1]) for part in (encoder, teacher))
        ours, theirs = ((table @ table.T)[np.triu_indices(len(table), 1)].std() for table in tables)
        return cls(encoder, teacher, _TEACHER_RATIO * float(ours / theirs))

    def embed(self, answers: Sequence[Example], progress: OnProgress = no_progress) -> Vectors:
        encoded, truncated = self._encoder.embed_counting(answers)
        self.truncated += truncated
        if self._encoder.head and self._encoder.head.lexicon:
            # Rescale so that the lexical features keep their configured weight.
            encoded[:, -LEXICAL_WIDTH:] *= (1 + _TEACHER_RATIO) ** 0.5
        return np.hstack([encoded, self._weight**0.5 * self._teacher.embed(answers, progress)])

    def separate_states(self, texts: Sequence[PlainText], progress: OnProgress) -> tuple[Vectors, Vectors]:
        return self._encoder.separate_states(texts, progress)

    @property
    def fingerprint(self) -> str:
        return digest((self._encoder.fingerprint, self._teacher.fingerprint, self._weight))

    def save(self, folder: Path) -> None:
        self._encoder.save(folder)
        self._teacher.save(folder)
        (folder / _BLEND_FILE).write_text(json.dumps({"weight": self._weight}), encoding="utf-8")

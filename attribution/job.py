"""An `attribution` recipe in stages: labels, an embedder, the index, and the measure of how far to trust it."""

import logging
import time
from functools import cached_property
from pathlib import Path
from typing import Any

from align.tuner import Tuner
from attribution import methods, pretrained, trust
from attribution.baselines import Random, Tfidf
from attribution.config import FINE_TUNING, AttributionRecipe, LabelsConfig
from attribution.corpus import Corpus, Reading, words
from attribution.cost import Cost
from attribution.embedder import Embedder
from attribution.encoder import AirRep
from attribution.index import Index
from attribution.labels import Labels
from attribution.lds import constant_scores
from attribution.lessons import Material
from attribution.logra import TEACHER, Logra
from attribution.plan import draw, sample
from attribution.queries import renderer_for, style_of
from attribution.subject import Subject
from attribution.target import Target
from attribution.training import Training
from lmbase.data.messages import Example
from lmbase.errors import InputError
from lmbase.progress import Progress, duration
from lmbase.runs import ENCODER, INDEX, RunWriter

log = logging.getLogger(__name__)
# Rows that settle a corpus's vocabulary, and LoGra's whitening.
_TFIDF_ROWS, _LOGRA_ROWS = 100_000, 2000


class AttributionJob:
    """Making one checks all that can be checked without weights, and writes nothing."""

    def __init__(self, recipe: AttributionRecipe, subject: Subject, reading: Reading) -> None:
        self._subject, resolved = subject, dict[str, Any](data=reading.config)
        self._encoder = None
        if recipe.uses_encoder:
            trusts = recipe.trust_remote_code
            self._encoder = pretrained.locate(recipe.encoder, recipe.encoder_revision, trust_remote_code=trusts)
            resolved["encoder_revision"] = self._encoder.revision
        self._is_reused = self._encoder is not None and pretrained.is_trained(self._encoder)
        self._trains = recipe.method == "airrep" and not self._is_reused
        if self._trains and recipe.labels is None:
            recipe = recipe.model_copy(update={"labels": LabelsConfig()})
        fine_tunes = self._trains or recipe.subsets > 0
        self._check_needs(recipe, fine_tunes)

        self._tuner, renderer = None, None
        if fine_tunes:
            tuning = subject.tuning(reading.config, pairs=reading.table.pairs)
            self._tuner = Tuner(tuning, subject.start())
            train = tuning.train.model_copy(
                update={"learning_rate": tuning.learning_rate, "save_strategy": "steps"}
            )
            resolved |= {name: getattr(tuning, name, None) for name in FINE_TUNING} | {"train": train}
        if fine_tunes or subject.run or recipe.method == "logra":
            renderer = renderer_for(subject.start(), reading.config)
        self.corpus = corpus = Corpus(reading, renderer)
        subject.leave_out_held(corpus)
        if len({words(answer) for answer in self._sampled(_LOGRA_ROWS)}) <= corpus.sides:
            raise constant_scores(recipe.method)
        if fine_tunes:
            labels = recipe.labels
            assert labels
            topics = {number: row.topic for number, row in corpus.rows.items()}
            self._plan = draw(topics, labels.subsets, labels.subset_size, labels.queries, recipe.seed)
            sizes = {"subset_size": self._plan.size, "queries": len(self._plan.queries)}
            resolved["labels"] = labels.model_copy(update=sizes)
        resolved["revision"] = subject.model and subject.model.revision
        self.recipe = recipe.model_copy(update=resolved)
        self.weights = " ".join(source.fingerprint() for source in (subject.model, self._encoder) if source)

    def _check_needs(self, recipe: AttributionRecipe, fine_tunes: bool) -> None:
        if recipe.model is None and (fine_tunes or recipe.method == "logra"):
            raise InputError("`model` is missing. Name the model to explain, or the folder of its training run.")
        for name in () if fine_tunes else FINE_TUNING:
            if getattr(recipe, name) is not None:
                raise InputError(
                    f"`{name}` has no effect, because nothing is fine-tuned. Remove it, or add `labels`."
                )
        if self._is_reused and recipe.method != "airrep":
            raise InputError(f"`encoder` {recipe.encoder} is trained already. To use it, set `method: airrep`.")
        if self._is_reused and recipe.fit != type(recipe.fit)():
            raise InputError(f"`fit` has no effect, because {recipe.encoder} is trained already. Remove it.")
        if self._encoder and recipe.fit.layers:
            depth = pretrained.load_config(self._encoder).num_hidden_layers
            if recipe.fit.layers > depth:
                raise InputError(f"`fit.layers` is {recipe.fit.layers}, but {recipe.encoder} has {depth}.")

    def _sampled(self, count: int) -> list[Example]:
        return self.corpus.answers(sample(list(self.corpus.rows), count, str(self._subject.recipe.seed)))

    @cached_property
    def _target(self) -> Target:
        assert self._tuner
        return Target(self._tuner, list(self.corpus.rows.values()))

    @cached_property
    def _labels(self) -> Labels:
        rows, pairs = self.corpus.rows, self.corpus.table.pairs
        return Labels(self._target, rows, self._plan, Path(self.recipe.output), pairs=pairs)

    def _taught(self) -> list[int]:
        """The rows whose gradients are distilled. The queries that the encoder is tested on are not among them."""
        plan = self._plan
        return sample(
            plan.pool + plan.queries[plan.tested :], self.recipe.fit.gradient_rows, str(self.recipe.seed)
        )

    def announce(self) -> None:
        corpus, fit = self.corpus, self.recipe.fit
        corpus.ledger.show()
        if held_out := len(corpus.ledger.rows) - len(corpus.rows):
            log.info(f"The run held out {held_out} of them, which therefore score 0")
        if self._tuner is None and self.recipe.method != "logra":
            return
        assert self._subject.model
        cost, parts = Cost(self._subject.model), {}
        if self._tuner and (missing := self._labels.missing):
            each = cost.fine_tune(missing[0], self._tuner) + cost.scoring(self._labels.queries)
            scored = f"each scored on {len(self._labels.queries)} queries"
            parts[f"{len(missing)} fine-tunes on {self._plan.size} rows, {scored}"] = len(missing) * each
        numbers = list(corpus.rows) if self.recipe.reads_gradients else []
        if self._tuner and self._trains and fit.style == "distilled":
            numbers = numbers or self._taught()
            parts["the teacher's fine-tune"] = cost.fine_tune(self._teacher_rows(), self._tuner)
        if numbers:
            parts[f"the gradients of {len(numbers):,} rows"] = cost.gradients([corpus.rows[n] for n in numbers])
        if parts:
            log.info(
                "Estimated cost:" + "".join(f"\n  about {duration(s)} for {part}" for part, s in parts.items())
            )

    def _teacher_rows(self) -> list[Any]:
        numbers = sample(self._plan.pool, self._plan.size, f"{self.recipe.seed} teacher")
        return [self.corpus.rows[number] for number in numbers]

    def run(self, folder: RunWriter, progress: Progress) -> dict[str, Any]:
        started, recipe, corpus = time.monotonic(), self.recipe, self.corpus
        folder.log("started")
        folder.record(paths={"style": style_of(self._sampled(100), is_chat=corpus.ledger.uses_template)})
        material = Material(corpus, self._plan, self._labels.make(folder, progress)) if recipe.subsets else None
        if (folder.path / ENCODER).exists():
            embedder = methods.load(recipe, folder.path / ENCODER, trust_remote_code=recipe.trust_remote_code)
        else:
            with folder.new_folder(ENCODER) as path:
                path.mkdir()
                embedder = self._embedder(material, folder, path, progress)
                embedder.save(path)
        index, total = Index.create(folder.path / INDEX, embedder, corpus.sides), len(corpus.table.records)
        index.add(corpus, lambda done: progress("Index", done, total))
        metrics: dict[str, Any] = {"index": {"rows": len(corpus.rows)}, "verdict": trust.UNMEASURED}
        if material:
            metrics["lds"] = trust.measure(self._beside_baselines(embedder), material, progress)
            metrics["verdict"] = trust.verdict(metrics["lds"]["methods"])
        return metrics | {"seconds": round(time.monotonic() - started, 3)}

    def _embedder(self, material: Material | None, folder: RunWriter, path: Path, progress: Progress) -> Embedder:
        recipe, model = self.recipe, self._subject.model
        if recipe.method == "logra":
            assert model
            logra, answers = methods.load_logra(model, recipe), self._sampled(_LOGRA_ROWS)
            logra.fit(answers, lambda done: progress("Gradients", done, len(answers)))
            return logra
        if not self._trains:
            return self._baseline("untrained" if self._is_reused else recipe.method)
        assert self._encoder
        training = Training(self._encoder, recipe.fit, recipe.seed, progress)
        if recipe.fit.style == "distilled":
            answers = self.corpus.answers(self._taught())
            teacher = self._teacher(answers, path, progress)
            training.distil(answers, teacher)
        if material:
            folder.record(fit=training.rank(material, lambda **entries: folder.log("step", **entries)))
        return methods.Blend.balanced(training.encoder, teacher, answers) if recipe.fit.blend else training.encoder

    def _teacher(self, answers: list[Example], path: Path, progress: Progress) -> Logra:
        """Gradients at the start are mostly what any row would teach. One fine-tune takes that out of them."""
        progress("The teacher's fine-tune", 0, 1)
        self._target.fine_tune(self._teacher_rows())
        model = self._target.model
        if self.recipe.fit.blend:  # Queries will meet it as it is stored, so the rows must too.
            model.save_pretrained(path / methods.TEACHER_MODEL)
            model = methods.stored_teacher(path, self.recipe, self.recipe.trust_remote_code)
        assert self._subject.model
        renderer = renderer_for(self._subject.model, self.corpus.config)
        teacher = Logra(model, renderer, TEACHER, self.recipe.seed)
        teacher.fit(answers, lambda done: progress("Gradients", done, len(answers)))
        return teacher

    def _baseline(self, name: str) -> Embedder:
        if name == "untrained":
            assert self._encoder
            return AirRep.load(self._encoder)
        return Tfidf.fit(self._sampled(_TFIDF_ROWS)) if name == "tfidf" else Random(self.recipe.seed)

    def _beside_baselines(self, embedder: Embedder) -> dict[str, Embedder]:
        """Whoever gives a trained encoder may not have its untrained base."""
        own = self.recipe.method
        names = [name for name in ("tfidf", "untrained", "random") if name != own]
        return {own: embedder} | {
            n: self._baseline(n) for n in names if not (n == "untrained" and self._is_reused)
        }

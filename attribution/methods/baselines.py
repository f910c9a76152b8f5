"""TF-IDF and random scores: the baselines that cost almost nothing, and that any other method has to beat."""

import json
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import xxhash
from sklearn.feature_extraction.text import TfidfVectorizer

from attribution.config import AttributionRecipe
from attribution.corpus import plain_text
from attribution.embedder import Embedder, OnProgress, Vectors, constant_scores, digest, no_progress
from attribution.methods.base import BuildContext, Method
from lmbase.data.messages import Example

_TFIDF, _VOCABULARY_ROWS, _RANDOM_WIDTH = "tfidf.json", 100_000, 64


def _texts(answers: Sequence[Example]) -> list[str]:
    return [" ".join(plain_text(answer)) for answer in answers]


class Tfidf(Embedder, Method):
    """The cosine similarity of weighted word counts."""

    def __init__(self, weights: dict[str, float]) -> None:
        self._weights = weights
        self._vectorizer = TfidfVectorizer(vocabulary=list(weights), sublinear_tf=True, dtype=np.float32)
        self._vectorizer.idf_ = np.array(list(weights.values()), np.float32)

    @classmethod
    def build(cls, context: BuildContext) -> Self:
        try:
            fitted = TfidfVectorizer().fit(_texts(context.setup.sampled_answers(_VOCABULARY_ROWS)))
        except ValueError as error:  # No row has a word of two letters.
            raise constant_scores("tfidf") from error
        return cls(dict(zip(fitted.get_feature_names_out(), fitted.idf_.tolist(), strict=True)))

    @classmethod
    def load(cls, recipe: AttributionRecipe, folder: Path, trust_remote_code: bool) -> Self:
        return cls(json.loads((folder / _TFIDF).read_text(encoding="utf-8")))

    def save(self, folder: Path) -> None:
        (folder / _TFIDF).write_text(json.dumps(self._weights), encoding="utf-8")

    def embed(self, answers: Sequence[Example], progress: OnProgress = no_progress) -> Vectors:
        return self._vectorizer.transform(_texts(answers))

    def known_share(self, answer: Example) -> float:
        words, rarest = set(self._vectorizer.build_analyzer()(*_texts([answer]))), self._vectorizer.idf_.max()
        known = sum(self._weights[word] ** 2 for word in words & self._weights.keys())
        return float(np.sqrt(known / max(known + len(words - self._weights.keys()) * rarest**2, 1e-30)))

    @cached_property
    def fingerprint(self) -> str:
        return digest(self._weights)


class RandomScores(Embedder, Method):
    """A random vector, seeded by the text's hash. It shows what chance achieves."""

    def __init__(self, seed: int) -> None:
        self._seed = seed

    @classmethod
    def build(cls, context: BuildContext) -> Self:
        return cls(context.setup.recipe.seed)

    @classmethod
    def load(cls, recipe: AttributionRecipe, folder: Path, trust_remote_code: bool) -> Self:
        return cls(recipe.seed)

    def embed(self, answers: Sequence[Example], progress: OnProgress = no_progress) -> Vectors:
        seeds = (xxhash.xxh3_64_intdigest(text.encode(), self._seed) for text in _texts(answers))
        vectors = [np.random.default_rng(seed).standard_normal(_RANDOM_WIDTH, np.float32) for seed in seeds]
        return np.stack(vectors) / _RANDOM_WIDTH**0.5

    @property
    def fingerprint(self) -> str:
        return digest(("random", self._seed))

"""Finds the answers that do not fit their prompts, such as after a faulty join or a shifted spreadsheet column.

The fit is measured in two ways: the cosine of the prompt and the answer, and the cosine of the answer and what the
other rows predict for this prompt. A classifier weighs these measures, by learning to tell the corpus's own rows
from its prompts and answers paired at random. It knows no facts, so a false answer that fits is not found.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit
from sklearn.feature_extraction.text import HashingVectorizer, TfidfTransformer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from attribution.audit.features import PRIOR, Dense, Suspicion, leave_one_out, sketched, unit, words_of
from attribution.corpus import PlainText

_WIDTH, _PENALTY = 1024, 3.0
_SHUFFLES, _REFITS = 3, 4


def mismatched(texts: Sequence[PlainText], states: tuple[Dense, Dense] | None) -> Suspicion:
    """`states` are an encoder's vectors of the prompts and of the answers, each encoded without the other.

    `separation` is the AUC of the corpus's rows against random pairings.
    """
    count, draw = len(texts), np.random.default_rng(0)
    pairings = [np.arange(count), *(draw.permutation(count) for _ in range(_SHUFFLES))]
    views = [_tfidf(texts), *([tuple(unit(side - side.mean(0)) for side in states)] if states else [])]
    fits = np.stack([fit for view in views for fit in _fits(*view, pairings=pairings)], axis=1)
    fits = (fits - fits.mean(0)) / fits.std(0).clip(1e-6)
    is_shuffled, probabilities = np.arange(len(fits)) >= count, np.zeros(count)
    for _ in range(_REFITS):  # Each time, the rows that look mismatched count for less as examples of sound rows.
        sound = (1 - probabilities) / (1 - probabilities).mean()
        weights = np.concatenate([sound, np.full(count * _SHUFFLES, 1 / _SHUFFLES)])
        evidence = LogisticRegression().fit(fits, is_shuffled, weights).decision_function(fits)
        probabilities = expit(PRIOR + evidence[:count].astype(np.float64))
    return Suspicion(probabilities, float(roc_auc_score(is_shuffled, evidence)))


def _tfidf(texts: Sequence[PlainText]) -> tuple[Any, Any]:
    counter = HashingVectorizer(analyzer=words_of, alternate_sign=False, norm=None, dtype=np.float32)
    counts = counter.transform(text for side in zip(*texts, strict=True) for text in side)
    weighted = TfidfTransformer(sublinear_tf=True).fit_transform(counts)
    return weighted[: len(texts)], weighted[len(texts) :]


def _fits(prompts: Any, answers: Any, *, pairings: Sequence[NDArray[np.int64]]) -> Iterator[Dense]:
    """Two measures, each for every prompt under each pairing in turn."""
    if isinstance(prompts, np.ndarray):
        yield np.concatenate([(prompts * answers[order]).sum(1) for order in pairings])
    else:  # The root spreads out the small values, since one rare word in common already says much.
        yield np.sqrt(np.concatenate([prompts.multiply(answers[order]).sum(1).A1 for order in pairings]))
    asked, given = (side - side.mean(0) for side in (sketched(prompts, _WIDTH), sketched(answers, _WIDTH)))
    expected, given = unit(leave_one_out(asked, given, _PENALTY)), unit(given)
    yield np.concatenate([(expected * given[order]).sum(1) for order in pairings])

"""Finds the preferences and labels that go against those of the other rows.

A row's direction is the weighted sum of its answers' vectors, such as chosen minus rejected. A linear reward model
that is fitted to all the other rows should give that direction a positive margin. Flipping the row negates it.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.special import expit
from scipy.stats import logistic
from sklearn.feature_extraction.text import HashingVectorizer

from attribution.audit.features import PRIOR, PRIOR_SHARE, Dense, Suspicion, leave_one_out, sketched, unit
from attribution.embedder import Vectors

_VECTOR_WIDTH, _WORDING_WIDTH, _CHARACTERS = 512, 2048, 2000
_PENALTY = 20.0  # in units of a row's squared length
_WORDING = HashingVectorizer(
    analyzer="char_wb", ngram_range=(3, 4), binary=True, norm=None, n_features=2**18, dtype=np.float32
)


class RatedRows(NamedTuple):
    weights: sparse.csr_array  # [rows, answers]
    vectors: Vectors  # the index's, for each answer
    answers: Sequence[str]


def directions(rows: RatedRows) -> Dense:
    """From the index's vectors and the answers' character n-grams. The last column is the row's label.

    That is 1 if all its answers are good, -1 if all are bad, and otherwise 0, as for a pair.
    """
    wording = sparse.csr_array(_WORDING.transform([answer[:_CHARACTERS] for answer in rows.answers]))
    parts = ((rows.vectors, _VECTOR_WIDTH), (wording, _WORDING_WIDTH))
    views = [unit(sketched(rows.weights @ vectors, width)) for vectors, width in parts]
    labels = np.trunc(rows.weights.sign().sum(1) / np.diff(rows.weights.indptr))
    return np.hstack([*views, labels[:, None]], dtype=np.float32)


def flipped(blocks: Iterable[RatedRows]) -> Suspicion | None:
    """`separation` is the share of rows that the others predict correctly. With only one label, there is none."""
    inputs = np.concatenate(list(map(directions, blocks)))
    if abs(inputs[:, -1].sum()) == len(inputs):
        return None
    margins = leave_one_out(inputs, np.ones((len(inputs), 1), np.float32), _PENALTY)[:, 0].astype(np.float64)
    labels, prior = inputs[:, -1], PRIOR
    good, bad = (margins[labels == label] for label in (1, -1))
    if len(good) and len(bad):
        # Rewards are measured from halfway between the two labels. The rarer label is more often a flipped one,
        # but its rarity alone must not make a row a suspect.
        margins -= labels * (good.mean() - bad.mean()) / 2
        prior = prior - labels * min(max(np.log(len(good) / len(bad)), PRIOR / 2), -PRIOR / 2)
    # Margins are taken to be logistic, whose tails are heavier than normal, around m for sound rows and -m for
    # flipped ones. The variance has floors, as its estimate is too low if fewer rows are flipped than assumed.
    mean = max(margins.mean() / (1 - 2 * PRIOR_SHARE), 0.0)
    variance = max(np.square(margins).mean() - mean**2, margins.var() / 2, (mean / 3) ** 2, 1e-12)
    sound, flip = (logistic.logpdf(margins, centre, np.sqrt(3 * variance) / np.pi) for centre in (mean, -mean))
    return Suspicion(expit(prior + flip - sound), float((margins > 0).mean()))

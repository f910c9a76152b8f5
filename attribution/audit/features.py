"""What the checks of an audit share: words, vectors of a fixed width, and predictions from all the other rows."""

import re
from typing import Any, NamedTuple
from unicodedata import normalize

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from sklearn import preprocessing

Dense = NDArray[np.float32]  # [rows, width]
# The share of bad rows that is assumed before the evidence is seen, as log-odds: one row in ten.
PRIOR_SHARE = 0.1
PRIOR = float(np.log(PRIOR_SHARE / (1 - PRIOR_SHARE)))
_BLOCK_ROWS = 4096
_WORD = re.compile(
    r"""\d+(?:[.,:]\d+)+ | (?<![\w.])\.\d+  # a number keeps its separators
    | [^\W\u3040-\u9fff]+  # Chinese and Japanese have no spaces, so each of their characters counts as a symbol
    | !(?==) | (?<=\d)! | [^\s.,!?;:'"\u2018-\u201f\u3001\u3002]  # a symbol, but not punctuation""",
    re.VERBOSE,
)


class Suspicion(NamedTuple):
    """The result of one check."""

    probabilities: NDArray[np.float64]  # for each row, that it is bad
    separation: float  # how well the check works on this corpus, from 0.5 for chance to 1


def words_of(text: str) -> list[str]:
    """Without case, spacing and punctuation."""
    return _WORD.findall(normalize("NFKC", text).casefold())


def sketched(vectors: Any, width: int) -> Dense:
    """Dense vectors of at most this width, whose dot products approximate those of `vectors` (a count sketch)."""
    if (columns := vectors.shape[1]) > width:
        draw = np.random.default_rng(0)
        signs, places = draw.choice(np.array([-1, 1], np.float32), columns), draw.permutation(columns) % width
        vectors = vectors @ sparse.csr_array((signs, places, np.arange(columns + 1)), shape=(columns, width))
    return np.asarray(vectors.toarray() if sparse.issparse(vectors) else vectors, np.float32)


def unit(vectors: Any) -> Any:
    """Each row scaled to length 1. A row of zeros stays so."""
    return preprocessing.normalize(vectors)


def leave_one_out(inputs: Dense, targets: Dense, penalty: float) -> Dense:
    """Each row's targets, as predicted by a ridge regression on all the other rows.

    One fit gives them all: leaving a row out divides its residual by 1 - h, where h is its leverage.
    """
    blocks = [slice(start, start + _BLOCK_ROWS) for start in range(0, len(inputs), _BLOCK_ROWS)]
    moments = sum(((inputs[block].T @ inputs[block]).astype(np.float64) for block in blocks), np.float64(0))
    inverse = np.linalg.inv(moments + penalty * np.eye(inputs.shape[1]))
    weights = (inverse @ (inputs.T @ targets)).astype(np.float32)
    inverse = inverse.astype(np.float32)
    leverages = np.concatenate([((inputs[block] @ inverse) * inputs[block]).sum(1) for block in blocks])
    predicted: Dense = targets - (targets - inputs @ weights) / (1 - leverages[:, None])
    return predicted

"""The forward passes of a local model: log-probabilities of the rows' answers and of samples, and exact KL."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from lmbase.chat.local import LocalModel
from lmbase.chat.requests import Counter, Reply, Request
from lmbase.data.rows import Row, Tokens, sequences_of
from lmbase.data.splits import in_pieces
from lmbase.metrics.per_example import by_row
from lmbase.scoring.cache import LogpCache
from lmbase.scoring.divergence import predictions, token_kl
from lmbase.scoring.head import Predictions


def of_rows(model: LocalModel, rows: list[Row], progress: Counter) -> list[list[Tensor]]:
    pieces = in_pieces(rows)
    logps = LogpCache(model.scorer).logps(pieces, progress=lambda done: progress(done, len(pieces)))
    return _finite(model, rows, logps)


def with_predictions(
    model: LocalModel, rows: list[Row], progress: Counter
) -> tuple[list[list[Tensor]], Iterable[list[Predictions]]]:
    """What `of_rows` gives, and each piece's predictions for the KL. One forward pass gives both where it can."""
    scorer, pieces = model.scorer, in_pieces(rows)
    if not scorer.packed:  # Its predictions may be whole logits, so those are made lazily.
        return of_rows(model, rows, progress), predictions(scorer, pieces)
    found = list(counted(predictions(scorer, pieces), rows, progress))
    of_sequence = dict(zip(sequences_of(pieces), chain.from_iterable(found), strict=True))
    return _finite(model, rows, scorer.logps_from(of_sequence, pieces)), found


def counted(
    predicted: Iterable[list[Predictions]], rows: list[Row], progress: Counter
) -> Iterator[list[Predictions]]:
    total = len(in_pieces(rows))
    for done, own in enumerate(predicted, 1):
        progress(done, total)
        yield own


def kl_of_rows(
    rows: list[Row], ours: Iterable[list[Predictions]], theirs: Iterable[list[Predictions]]
) -> list[list[Tensor]]:
    with torch.no_grad():
        values = list(map(token_kl, chain.from_iterable(ours), chain.from_iterable(theirs)))
    return list(by_row(rows, values))


def of_samples(
    model: LocalModel, requests: Sequence[Request], samples: Sequence[Sequence[Reply]], progress: Counter
) -> list[list[Tensor]]:
    """For each prompt and each of its samples, the stack of `Scores`: log-probabilities, then entropies."""

    def sequence(prompt: Sequence[int], reply: Reply) -> Tokens:
        ids = np.array([*prompt, *reply.ids], np.int32)[: model.context]
        return Tokens(ids, np.arange(len(ids)) >= len(prompt))

    rows = [Row.of(0, (sequence(r.tokens, s) for s in own)) for r, own in zip(requests, samples, strict=True)]
    return _finite(model, rows, model.scorer.logps(rows, lambda done: progress(done, len(rows)), describe=True))


def _finite(model: LocalModel, rows: list[Row], values: list[Tensor]) -> list[list[Tensor]]:
    model.require_finite(all(tokens.isfinite().all() for tokens in values))
    return list(by_row(rows, [tokens.cpu() for tokens in values]))

"""What a local model's log-probabilities say: of the rows' own answers, and of answers that were drawn."""

from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor

from align.evaluation.outcomes import by_row
from lmbase.chat.local import LocalModel
from lmbase.chat.requests import Reply, Request
from lmbase.data.rows import Row, Tokens
from lmbase.data.splits import in_pieces
from lmbase.errors import InputError
from lmbase.scoring.cache import LogpCache

Counter = Callable[[int, int], None]


def of_rows(model: LocalModel, rows: list[Row], progress: Counter) -> list[list[Tensor]]:
    pieces = in_pieces(rows)
    logps = LogpCache(model.scorer).logps(pieces, progress=lambda done: progress(done, len(pieces)))
    return _finite(model, rows, logps)


def of_draws(
    model: LocalModel, requests: Sequence[Request], draws: Sequence[Sequence[Reply]], progress: Counter
) -> list[list[Tensor]]:
    """For each prompt and draw, the stack of `Scores`."""

    def sequence(prompt: Sequence[int], reply: Reply) -> Tokens:
        ids = np.array([*prompt, *reply.ids], np.int32)[: model.context]
        return Tokens(ids, np.arange(len(ids)) >= len(prompt))

    rows = [
        Row(0, tuple(sequence(r.tokens, reply) for reply in own)) for r, own in zip(requests, draws, strict=True)
    ]
    return _finite(model, rows, model.scorer.logps(rows, lambda done: progress(done, len(rows)), describe=True))


def _finite(model: LocalModel, rows: list[Row], values: list[Tensor]) -> list[list[Tensor]]:
    if not all(tokens.isfinite().all() for tokens in values):
        raise InputError(f"{model.source.name} gives scores that are not finite. Are its weights whole?")
    return list(by_row(rows, [tokens.cpu() for tokens in values]))

"""KL between two models' next-token distributions, over the whole vocabulary."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from lmbase.data.rows import Row, Tokens, sequences_of
from lmbase.scoring.head import Predictions
from lmbase.scoring.scorer import Scorer

_TOKENS_AT_ONCE, _ROWS_AT_ONCE = 128, 16


def token_kl(ours: Predictions, theirs: Predictions) -> Tensor:
    """[tokens]: KL(ours || theirs), in nats."""
    parts = []
    for own, other in zip(ours.states.split(_TOKENS_AT_ONCE), theirs.states.split(_TOKENS_AT_ONCE), strict=True):
        p, q = ours.to_logits(own).float().log_softmax(-1), theirs.to_logits(other).float().log_softmax(-1)
        parts.append((p.exp() * (p - q.to(p.device))).nansum(-1))
    return torch.cat(parts)


def predictions(scorer: Scorer, rows: Sequence[Row]) -> Iterator[list[Predictions]]:
    """For each row in order, those of its sequences."""
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        group, found = rows[start : start + _ROWS_AT_ONCE], dict[Tokens, Predictions]()
        for batch in scorer.micro_batches(group):
            with scorer.evaluating():
                found.update(zip(sequences_of(batch), scorer.predict(sequences_of(batch)), strict=True))
        yield from ([found[sequence] for sequence in row.sequences] for row in group)

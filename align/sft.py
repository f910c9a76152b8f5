"""Supervised fine-tuning: the mean loss of a step's scored tokens."""

import torch
from torch import Tensor

from align.trainer import PackedTrainer
from lmbase.data.rows import Row, sequences_of
from lmbase.scoring.cache import weights_digest
from lmbase.scoring.scorer import Scores


class SFTTrainer(PackedTrainer):
    def _losses(self, rows: list[Row]) -> tuple[Tensor, dict[str, Tensor]]:
        scores = Scores(*torch.cat(self._entry(sequences_of(rows), describe=True), dim=1))
        losses = torch.stack([-logps.sum() for logps in scores.logps.split(list(map(self._weight, rows)))])
        return losses, {"entropy": scores.entropy, "mean_token_accuracy": scores.is_top}

    def _weight(self, row: Row) -> int:
        return sum(sequence.count for sequence in row.sequences)

    def _starting_weights(self) -> str:
        return weights_digest(self.model)

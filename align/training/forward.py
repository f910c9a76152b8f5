"""The forward pass of one micro-batch: from rows, through policy and reference, to the objective's losses."""

from typing import NamedTuple

import torch
from torch import Tensor

from align.objectives.base import Objective
from align.training.reference import Reference
from lmbase.data.rows import Row, sequences_of
from lmbase.devices import to_device
from lmbase.patching import patched
from lmbase.scoring.divergence import logit_kl
from lmbase.scoring.head import token_scores
from lmbase.scoring.routing import Routing, balancing_losses
from lmbase.scoring.scorer import Scorer, Scores


class BatchOutput(NamedTuple):
    losses: Tensor  # one per row
    metrics: dict[str, Tensor]
    logps: list[Tensor]  # one per sequence


class ForwardPass(NamedTuple):
    objective: Objective
    scorer: Scorer
    reference: Reference | None
    kl_weight: float
    weight_per_token: float  # of the whole step, whose loss is a mean over its rows' weights, and KL over tokens
    router_weight: float = 0.0  # of a mixture's load-balancing loss

    def __call__(self, rows: list[Row]) -> BatchOutput:
        if not (self.router_weight and torch.is_grad_enabled()):
            return self._of_objective(rows)
        with patched(self.scorer, routings=(routings := list[Routing]())):
            losses, metrics, logps = self._of_objective(rows)
        top_k = self.scorer.model.config.get_text_config().num_experts_per_tok
        balancing = balancing_losses(routings[0], rows, top_k)
        weights = to_device([self.objective.weight(row) for row in rows], balancing.device, torch.float32)
        return BatchOutput(
            losses + self.router_weight * weights * balancing, metrics | {"aux_loss": balancing}, logps
        )

    def preview(self, rows: list[Row]) -> Tensor:
        reference = self.reference.logps(rows) if self.reference else []
        return self.objective.preview(rows, [Scores(*stack) for stack in self._stacks(rows)], reference)

    def _stacks(self, rows: list[Row]) -> list[Tensor]:
        return self.scorer(sequences_of(rows), describe=True, squares=self.objective.needs_squares)

    def _of_objective(self, rows: list[Row]) -> BatchOutput:
        if self.objective.kl_budget:
            stacks, reference, kl = self._with_kl(rows)
        else:
            reference = self.reference.logps(rows) if self.reference else []
            stacks, kl = self._stacks(rows), []
        scores = [Scores(*stack) for stack in stacks]
        logps = [own.logps for own in scores]
        losses, of_objective = self.objective.losses_of_scores(rows, scores, reference)
        metrics = {"kl": torch.cat(kl), "kl_weight": losses.new_full([1], self.kl_weight)} if kl else {}
        metrics |= {name: torch.cat(own) for name, own in self.objective.token_metrics(rows, scores).items()}
        if kl and self.scorer.model.training:
            by_row = torch.stack([own.sum() for own in kl]).split([len(row.sequences) for row in rows])
            losses = losses + self.kl_weight * self.weight_per_token * torch.stack([own.sum() for own in by_row])
        return BatchOutput(losses, metrics | of_objective, logps)

    def _with_kl(self, rows: list[Row]) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
        """For each sequence: the policy's `Scores`, the reference's log-probabilities, and each token's KL."""
        assert self.reference
        sequences, theirs = sequences_of(rows), self.reference.compute(rows, logits=True)
        ours, squares = self.scorer(sequences, whole=True), self.objective.needs_squares
        targets = [to_device(s.ids[s.loss_mask], self.scorer.device, torch.long) for s in sequences]
        return (
            [token_scores(logits, own, True, squares).T for logits, own in zip(ours, targets, strict=True)],
            [token_scores(logits, own, False)[:, 0] for logits, own in zip(theirs, targets, strict=True)],
            list(map(logit_kl, ours, theirs)),
        )

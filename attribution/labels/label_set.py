"""A run's labels, arranged in batches to train an embedder on or to test it with.

The answers of all queries and subsets are embedded once, into one table of vectors. A batch refers to them by
their positions in that table.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from attribution.config import NAMES
from attribution.corpus import Corpus
from attribution.embedder import Embedder
from attribution.labels.lds import Matrix, compare, pool
from attribution.labels.subsets import Role, SubsetPlan
from lmbase.data.messages import Example
from lmbase.progress import Progress


class RankingBatch(NamedTuple):
    queries: Tensor  # [queries]
    subsets: Tensor  # [subsets, rows, sides]
    weights: Tensor  # [subsets, rows, sides], with 0 where a row has fewer sides than another
    losses: Matrix

    def group_scores(self, table: Tensor, sharpness: float | Tensor | None) -> Tensor:
        """[queries, subsets]"""
        return self.pooled(table[self.queries] @ table.T, sharpness)

    def pooled(self, products: Tensor, sharpness: float | Tensor | None) -> Tensor:
        """`products` is [queries, table]."""
        subsets = zip(self.subsets, self.weights.to(products.device), strict=True)
        return torch.stack(
            [pool((products[:, at] * weights).sum(-1), sharpness) for at, weights in subsets], dim=1
        )


class LabelSet(NamedTuple):
    corpus: Corpus
    plan: SubsetPlan
    losses: Matrix

    def batches(self, *roles: Role) -> tuple[list[Example], list[RankingBatch]]:
        """The table's answers, and a batch for each role. Training and validation share their queries."""
        plan, corpus = self.plan, self.corpus
        positions: dict[int, range] = {}  # of each row's sides in the table
        weights: dict[int, Tensor] = {}

        def locate(number: int) -> Tensor:
            if number not in positions:
                weights[number] = torch.tensor(corpus.weights([number])[0])
                start = positions[next(reversed(positions))].stop if positions else 0
                positions[number] = range(start, start + len(weights[number]))
            return torch.tensor(positions[number])

        def padded(rows: list[Tensor]) -> Tensor:
            return pad_sequence(rows, batch_first=True).view(len(rows) // plan.size, plan.size, -1)

        batches, tested = [], sum(map(len, corpus.weights(plan.queries[: plan.tested])))
        for role in roles:
            members = [number for index in plan.with_role(role) for number in plan.subsets[index]]
            subsets = padded(list(map(locate, members)))
            asked = plan.queries[: plan.tested] if role == "test" else plan.queries[plan.tested :]
            losses = (self.losses[:tested] if role == "test" else self.losses[tested:])[:, plan.with_role(role)]
            queries = torch.cat(list(map(locate, asked)))
            batches.append(RankingBatch(queries, subsets, padded([weights[number] for number in members]), losses))
        return corpus.answers(positions), batches

    def evaluate(self, embedders: Mapping[str, Embedder], progress: Progress) -> dict[str, Any]:
        """Each method's LDS on the test queries and test subsets. The first is the run's own method."""
        answers, (batch,) = self.batches("test")
        predictions = {}
        for name, embedder in embedders.items():
            stage = f"Measuring {NAMES[name]}"
            table = embedder.embed(answers, lambda done, stage=stage: progress(stage, done, len(answers)))  # type: ignore[misc]
            products = table[batch.queries.numpy()] @ table.T
            dense = torch.tensor(products.toarray() if hasattr(products, "toarray") else products)
            predictions[name] = batch.pooled(dense, embedder.sharpness).numpy()
        queries, subsets = batch.losses.shape
        return {"queries": queries, "subsets": subsets, "methods": compare(predictions, batch.losses)}

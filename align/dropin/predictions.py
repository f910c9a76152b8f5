"""`compute_metrics`, which takes the logits of padded batches. They come from a pass of their own, as in TRL."""

import warnings
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import Trainer
from transformers.trainer_utils import EvalLoopOutput

from align.training.accumulator import MetricAccumulator
from align.training.trainer import collate
from lmbase.data.rows import Row
from lmbase.patching import patched


def with_predictions(
    output: EvalLoopOutput, trainer: Any, rows: Any, description: str, prefix: str
) -> EvalLoopOutput:
    """transformers' own loop does this, so all its options for `compute_metrics` apply."""
    warnings.warn(
        "`compute_metrics` gets full logits from an extra pass, whose memory `token_budget` does not limit. TRL "
        "has deprecated these logits, and `return_outputs=True` with them.",
        FutureWarning,
        stacklevel=2,
    )

    def predict(model: Any, inputs: Any, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        ids, mask = inputs["input_ids"], inputs["attention_mask"]
        with trainer.scorer.evaluating():
            wants_loss = "loss" in trainer.args.include_for_metrics
            loss = trainer.accelerator.reduce(trainer.compute_loss(model, inputs), "mean") if wants_loss else None
            return loss, model(input_ids=ids, attention_mask=mask, use_cache=False).logits, ids

    def padded(rows: list[Row]) -> dict[str, Any]:
        return collate(rows) | _padded(rows, trainer.model.config.get_text_config().pad_token_id)

    # Every process has all the rows, so there is nothing to gather. The progress bar has already run.
    with (
        patched(trainer, data_collator=padded, prediction_step=predict, gather_function=lambda values: values),
        patched(trainer, _accumulator=MetricAccumulator()),
        patched(trainer.callback_handler, callbacks=[]),
    ):
        loader = trainer.get_test_dataloader(rows)
        found = Trainer.evaluation_loop(trainer, loader, description, metric_key_prefix=prefix)
    return found._replace(metrics=(found.metrics or {}) | (output.metrics or {}))


def _padded(rows: list[Row], pad_id: int) -> dict[str, Any]:
    """All the chosen sequences, and then all the rejected ones."""
    sequences = [row.sequences[side] for side in (0, -1) for row in rows]
    ids = [torch.tensor(sequence.ids, dtype=torch.long) for sequence in sequences]
    masks = [torch.tensor(sequence.loss_mask, dtype=torch.long) for sequence in sequences]
    return {
        "input_ids": pad_sequence(ids, batch_first=True, padding_value=pad_id),
        "attention_mask": pad_sequence(list(map(torch.ones_like, ids)), batch_first=True),
        "completion_mask": pad_sequence(masks, batch_first=True),
    }

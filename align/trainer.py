"""transformers' `Trainer`, with every forward and backward pass on the scoring core.

A step's rows are cut into micro-batches by a token budget. Each adds its rows' summed loss over the whole
step's weight (its pairs, or its scored tokens), so the gradient does not depend on where the cuts fall.
"""

import heapq
import logging
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import torch
from accelerate.utils import gather_object
from accelerate.utils.memory import clear_device_cache
from torch import Tensor
from transformers import TrainerCallback
from transformers.trainer_utils import EvalLoopOutput

from align.optimizers.stability import norm_of
from align.sharing import SharingTrainer
from align.tally import Tally
from lmbase.data.rows import Row, sequences_of
from lmbase.errors import InputError, TrainingError
from lmbase.fourbit import keep_trainable
from lmbase.scoring.scorer import Scorer
from quant.linear import steady

log = logging.getLogger(__name__)
Batch = dict[str, list[Row]]


def collate(rows: list[Row]) -> Batch:
    if not all(isinstance(row, Row) for row in rows):
        raise InputError("These rows have not been rendered. Pass a data set to the trainer or to `evaluate`.")
    return {"rows": rows}


def make_scorer(model: Any, args: Any) -> Scorer:
    autocast = torch.bfloat16 if args.bf16 else torch.float16 if args.fp16 else None
    scorer = Scorer(model, args.token_budget, args.packing, autocast)
    if scorer.reason and args.packing == "auto":
        log.warning(f"Scoring is {scorer.describe()['scoring']}, with {scorer.attention}: {scorer.reason}")
    return scorer


class PackedTrainer(SharingTrainer):
    """Subclasses give `_losses`, `_weight` and `_starting_weights`. Data sets are lists of `Row`."""

    control: Any
    rehearses = True  # Off where the same model has just been trained on like rows.

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, data_collator=collate, **kwargs)
        if not any(weight.requires_grad for weight in self.model.parameters()):
            raise InputError("No weight requires a gradient. Load an adapter with `is_trainable=True`.")
        if getattr(getattr(self.model, "active_peft_config", None), "is_prompt_learning", False):
            raise InputError("Prompt tuning and prefix tuning are not supported. Use LoRA.")
        keep_trainable(self.model)
        self.step_zero: dict[str, float] = {}
        self._tally, self._tokens = Tally(), 0
        self.add_callback(_Guards(self))

    def _losses(self, rows: list[Row]) -> tuple[Tensor, dict[str, Tensor]]:
        """[rows] losses, and values for the tally."""
        raise NotImplementedError

    def _weight(self, row: Row) -> int:
        raise NotImplementedError

    def _prove_start(self, rows: list[Row], logps: list[Tensor]) -> None:
        """Checks what the task expects of a model that has not taken a step."""

    @cached_property
    def scorer(self) -> Scorer:  # type: ignore[override]
        return make_scorer(self.model, self.args)

    def get_batch_samples(self, batches: Iterator[Batch], count: int, device: Any) -> tuple[list[Batch], int]:
        """Moves a step's rows into its last batch, so that accumulation does not get in packing's way."""
        if self.state.global_step >= self.state.max_steps:
            # Resumed from the last step's checkpoint, Trainer would take one step more.
            self.control.should_training_stop = True
            return [], 0
        step, _ = super().get_batch_samples(batches, count, device)
        rows = [row for batch in step for row in batch["rows"]]
        merged = [collate([]) for _ in step[1:]] + [collate(rows) for _ in step[:1]]
        return merged, sum(map(self._weight, rows))

    def compute_loss(
        self, model: Any, inputs: Batch, return_outputs: bool = False, num_items_in_batch: int | None = None
    ) -> Tensor:
        if return_outputs:
            raise InputError("`return_outputs` is not supported: full logits are never computed.")
        rows = inputs["rows"]
        total = torch.stack([self._summed_loss(*batch) for batch in self._share(rows)]).sum()
        return total / (num_items_in_batch or sum(map(self._weight, rows)))

    def _summed_loss(self, rows: list[Row], counts: bool) -> Tensor:
        """Times the number of processes, over which gradients and logged losses are then averaged."""
        losses, values = self._losses(rows)
        bad = [row for row, is_finite in zip(rows, losses.isfinite().tolist(), strict=True) if not is_finite]
        if bad := gather_object(bad):  # Every process stops, so that none waits for another.
            raise self._diverged("loss", bad)
        self._tally_values(values if counts else {})
        total: Tensor = losses.sum() * (counts * self.args.world_size)
        return total

    def _tally_values(self, values: dict[str, Tensor]) -> None:
        self._tally.add(values)

    def training_step(self, model: Any, inputs: Batch, num_items_in_batch: int | None = None) -> Tensor:
        rows, total = inputs["rows"], torch.zeros((), device=self.args.device)
        if not rows:
            return total
        model.train()
        getattr(self.optimizer, "train", lambda: None)()  # Schedule-free optimizers have modes too.
        weight = num_items_in_batch or sum(map(self._weight, rows))
        with self.scorer.engaged(), steady(self.model):
            for group in self._groups(rows):
                batches = list(self._share(group))
                for number, batch in enumerate(batches, 1):
                    with self._averaging(now=number == len(batches)):
                        loss = self._summed_loss(*batch) / weight
                        self.accelerator.backward(loss)
                    total += loss.detach()
                self._after_group()
        # FP16 overflows now and then by design; its scaler skips those steps.
        if not self.args.fp16 and not self._gradient_norm().isfinite():
            raise self._diverged("gradient", rows)
        self._after_groups(total)
        self._tokens += sum(len(sequence.ids) for sequence in sequences_of(rows))
        if (every := self.args.torch_empty_cache_steps) and self.state.global_step % every == 0:
            clear_device_cache()
        return total

    def evaluation_loop(
        self, dataloader: Any, description: str, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any
    ) -> EvalLoopOutput:
        getattr(self.optimizer, "eval", lambda: None)()
        self.callback_handler.eval_dataloader = dataloader
        training_tally, self._tally = self._tally, Tally()
        total, weight, count = 0.0, 0, 0
        try:
            for batch in dataloader:
                with self.scorer.evaluating(), steady(self.model):
                    loss = self.compute_loss(self.model, batch, num_items_in_batch=1)
                total += self.accelerator.gather(loss[None]).mean().item()
                weight, count = weight + sum(map(self._weight, batch["rows"])), count + len(batch["rows"])
                self.control = self.callback_handler.on_prediction_step(self.args, self.state, self.control)
            means = {"loss": total / weight, **self._tally.means(), "num_tokens": self._tokens}
        finally:
            self._tally = training_tally
        metrics = {f"{metric_key_prefix}_{name}": value for name, value in means.items()}
        return EvalLoopOutput(predictions=None, label_ids=None, metrics=metrics, num_samples=count)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:
            logs |= self._tally.means() | self._stability() | {"num_tokens": self._tokens}
            self._tally = Tally()
        super().log(logs, start_time)

    def _gradient_norm(self) -> Tensor:
        return norm_of(weight.grad for weight in self.model.parameters() if weight.grad is not None)

    def _diverged(self, what: str, rows: Sequence[Row]) -> TrainingError:
        places = sorted({(row.file, row.line) for row in rows})[:16]
        lines = ", ".join(f"{line} of {file}" if file else str(line) for file, line in places)
        return TrainingError(
            f"The {what} is not finite after {self.state.global_step} steps, on the rows of lines {lines}. "
            "No step was taken with it, and earlier checkpoints are kept. Look at those rows, or lower the "
            "learning rate and train into a new folder."
        )

    def _rehearse(self) -> None:
        """A forward and backward pass on the largest micro-batch: memory runs out now, not hours later."""
        if len(set(gather_object([(self.scorer.packed, self.scorer.token_budget)]))) > 1:
            raise InputError("The processes would cut a step differently. Set `packing` and `token_budget` alike.")
        count = self.args.train_batch_size * self.args.gradient_accumulation_steps
        largest = heapq.nlargest(count, self.train_dataset, key=lambda row: self.scorer.size([row]))
        rows = max(self.scorer.micro_batches(largest), key=self.scorer.size)
        self.model.train()
        with torch.random.fork_rng(), self.scorer.engaged():
            logps = self.scorer(sequences_of(rows))
            loss = -torch.cat(logps).mean()
            if loss.requires_grad:
                self.accelerator.backward(loss)
        norm = self._gradient_norm().item()
        self._has_idle_weights = any(w.requires_grad and w.grad is None for w in self.model.parameters())
        self.model.zero_grad()
        if not loss.isfinite():
            raise self._diverged("loss", rows)
        if norm == 0:
            raise TrainingError("No gradient reaches the trainable weights. Is the adapter disabled or unused?")
        if self.state.global_step == 0 and not self.step_zero:
            self.step_zero |= {"micro_batch_tokens": self.scorer.size(rows), "gradient_norm": norm}
            self._prove_start(rows, [values.detach() for values in logps])


class _Guards(TrainerCallback):
    def __init__(self, trainer: PackedTrainer) -> None:
        self._trainer = trainer

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        state.compute_steps(args, state.max_steps)  # A resume would keep the checkpoint's intervals.
        counts = [entry["num_tokens"] for entry in state.log_history if "num_tokens" in entry]
        self._trainer._tokens, self._trainer._tally = max(counts, default=0), Tally()
        if self._trainer.rehearses:
            self._trainer._rehearse()

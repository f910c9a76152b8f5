"""transformers' `Trainer`, with every forward and backward pass on the scoring core.

A step's rows are split into micro-batches by a token budget. Each micro-batch adds its rows' summed loss, divided
by the weight of the whole step (its pairs, or its tokens under the loss mask). So the gradient does not depend on
where the splits fall, and a step that runs out of memory can be tried again in smaller pieces.
"""

import heapq
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from copy import copy
from functools import cached_property, partial
from itertools import chain
from typing import Any, NamedTuple

import torch
from accelerate.utils import gather_object
from accelerate.utils.memory import clear_device_cache
from peft import PeftModel
from torch import Tensor, nn
from transformers import TrainerCallback
from transformers.trainer_utils import EvalLoopOutput

from align.kl_baseline import MismatchedRows, with_mismatched
from align.objectives.base import Objective
from align.optimizers.hook import OptimizerHook, check_combination
from align.optimizers.stability import gradient_norm
from align.training import budgeting, guards
from align.training.accumulator import MetricAccumulator
from align.training.checkpoints import SavedState
from align.training.forward import ForwardPass
from align.training.kl_penalty import update_kl_weight
from align.training.parallel import ParallelStrategy, shard, strategy_for, trainable_weights
from align.training.reference import Reference
from align.training.transformers_bridge import TrainerBridge
from align.training.whole_step import for_whole_step
from lmbase import devices
from lmbase.data.cache.rows import among_largest
from lmbase.data.rows import Row, sequences_of
from lmbase.errors import InputError, TrainingError
from lmbase.models.fourbit import keep_trainable
from lmbase.models.layers import backbone
from lmbase.models.loading import disable_dropout
from lmbase.patching import patched
from lmbase.scoring import routing
from lmbase.scoring.cache import weights_digest
from lmbase.scoring.compiling import BlockCompiler
from lmbase.scoring.footprint import Workload
from lmbase.scoring.probe import try_compiling
from lmbase.scoring.scorer import Scorer
from quant.linear import cached_quantized_weights

log = logging.getLogger(__name__)
Batch = dict[str, list[Row]]
# A gradient that overflows FP16 even when it is scaled down this far is not finite in itself.
_MIN_LOSS_SCALE = 2.0**-4


class _Step(NamedTuple):
    """The passes of one step, whose gradient is now in the weights."""

    loss: Tensor  # this process's part, times the number of processes
    mean_loss: float  # over all processes
    gradient_norm: float  # without FP16's loss scale
    loss_scale: float
    bad_rows: list[Row]  # of this process, whose loss is not finite
    metrics: MetricAccumulator


def collate(rows: list[Row]) -> Batch:
    if not all(isinstance(row, Row) for row in rows):
        raise InputError("These rows have not been tokenized. Pass a `Dataset` to the trainer or to `evaluate`.")
    return {"rows": list(map(copy, rows))}  # A row that is in a step twice is then two objects.


class PackedTrainer(TrainerBridge):
    """Trains any `Objective` on `Row` objects, with a parallel strategy, an optimizer hook and a reference."""

    control: Any
    parallel: ParallelStrategy
    ref_model: Any = None  # Without one, the reference is the policy at its start.
    probes_memory = True  # Off where the same model has just been trained on similar rows.
    max_length: int | None = None  # of a mismatched sequence

    def __init__(self, model: Any, args: Any, *, objective: Objective, **kwargs: Any) -> None:
        self._objective, self.parallel = objective, strategy_for(args)
        super().__init__(model, args, data_collator=collate, **kwargs)
        if not trainable_weights(self.model):
            raise InputError("No weight requires a gradient. Load an adapter with `is_trainable=True`.")
        if getattr(getattr(self.model, "active_peft_config", None), "is_prompt_learning", False):
            raise InputError(
                "Prompt tuning and prefix tuning are not supported, because peft adds their tokens to a padded "
                "batch, and Trimtab packs its batches. Use LoRA."
            )
        is_batchwise = self._halo_config and self._halo_config.scaling == "tensor"
        if is_batchwise and objective.needs_reference and args.precomputes_reference:
            raise InputError(
                "With one HALO scale per tensor, a row's score depends on its batch, so the reference cannot be "
                "precomputed, as `precompute_ref_log_probs` and `fsdp` require. Use `scaling='row'`."
            )
        if getattr(args, "disable_dropout", objective.needs_reference):
            disable_dropout(self.model)  # TRL reaches only the dropout that is a module.
        keep_trainable(self.model)
        self._router_weight = routing.coefficient(self.model.config, args.router_aux_loss_coef)
        self.step_zero: dict[str, float] = {}
        self._accumulator, self._tokens, self._saved = MetricAccumulator(), 0, SavedState()
        self._hook = OptimizerHook(args, objective.least_loss(), self._saved.values)
        for callback in (self._saved, self._hook, _OnTrainBegin(self._begin_training)):
            self.add_callback(callback)

    @cached_property
    def scorer(self) -> Scorer:
        """Under FSDP, making it shards the model."""
        args, parts = self.args, self.args.world_size if self.args.fsdp else 1
        # No list of the weights is kept, because that would keep each one alive after it has been sharded.
        trainable = sum(weight.numel() for weight in trainable_weights(self.model)) / parts
        trains_all = all(weight.requires_grad for weight in backbone(self.model).parameters())
        workload = budgeting.workload(
            args, self._objective, self._optimizer_class, trainable, trains_all=trains_all
        )
        return self._make_scorer(self.model, workload, self._shard)

    @cached_property
    def reference(self) -> Reference | None:
        if not self._objective.needs_reference:
            return None
        args, model, scorer = self.args, self.ref_model, self.scorer
        if model is not None:
            keep_trainable(model)
            if model.device.type == "cpu" and not args.fsdp:
                model.to(args.device)
            scorer = self._make_scorer(model, Workload(), partial(shard, model=model, args=args))
        reference = Reference(scorer, self._halo_config, is_policy=model is None)
        # The cache is of no use if the reference's weights will change, or if no answer comes twice.
        reference.skips_cache = getattr(args, "sync_ref_model", False) or self._objective.samples_answers
        if args.precomputes_reference:
            reference.precompute(chain(self.rows_for_reference(), all_rows(self.eval_dataset)))
        is_cheap_to_keep = model is not None or isinstance(self.model, PeftModel)
        if not args.precomputes_reference or (is_cheap_to_keep and not args.fsdp):
            reference.keep_weights()
        return reference

    def rows_for_reference(self) -> Iterator[Row]:
        """The training rows, with every sequence that the reference will be asked for."""
        return map(with_mismatched, self._training_rows())

    def _training_rows(self) -> Sequence[Row]:
        rows: Sequence[Row] = self.train_dataset
        return MismatchedRows(rows, self.args.seed, self.max_length) if self._objective.needs_baseline else rows

    def get_train_dataloader(self) -> Any:
        with patched(self, train_dataset=self._training_rows()):
            return super().get_train_dataloader()

    def _make_scorer(self, model: Any, workload: Workload, shard: Callable[[nn.Module], None]) -> Scorer:
        args = self.args
        autocast = args.compute_dtype if args.bf16 or args.fp16 else None
        scorer = Scorer(
            model, args.token_budget, args.packing, autocast, workload=workload, shard=shard if args.fsdp else None
        )
        if scorer.reason and args.packing == "auto":
            path = scorer.describe()["scoring"]
            log.warning(f"Micro-batches are {path} and use {scorer.attention} attention, because {scorer.reason}")
        # A separate reference model is compiled whenever the policy is, so that both round alike.
        if budgeting.compiles(args, self.model, self.train_dataset):
            compiler = BlockCompiler(model, args.torch_compile_backend, args.torch_compile_mode)
            try_compiling(scorer, compiler, self.train_dataset[0])
        return scorer

    def _make_root(self) -> Scorer:
        return self.scorer

    def _starting_weights(self) -> str:
        reference = self.reference
        self._reshard()
        return reference.digest() if reference else weights_digest(self.model)

    @property
    def _optimizer_class(self) -> type | None:
        """The optimizer that was passed in, or that has been made by now."""
        if self.optimizer is None:
            return self.optimizer_cls_and_kwargs[0] if self.optimizer_cls_and_kwargs else None
        return type(getattr(self.optimizer, "optimizer", self.optimizer))

    def create_accelerator_and_postprocess(self) -> None:
        with self.args.without_compiling():
            super().create_accelerator_and_postprocess()

    def train(self, *args: Any, **kwargs: Any) -> Any:
        check_combination(self._optimizer_class, self.args, self._hook.least_loss)
        return super().train(*args, **kwargs)

    def _begin_training(self) -> None:
        state = self.state
        state.compute_steps(self.args, state.max_steps)  # A resume would keep the checkpoint's intervals.
        self._tokens = max((entry.get("num_tokens", 0) for entry in state.log_history), default=0)
        self._accumulator = MetricAccumulator()
        if self.reference and state.global_step:
            self.reference.is_at_start = False
        if self.probes_memory:
            self._probe_memory()

    def _probe_memory(self) -> None:
        args, scorer, reference, done = self.args, self.scorer, self.reference, self.state.global_step
        if len(set(gather_object([(scorer.packed, args.token_budget)]))) > 1:
            raise InputError("The processes differ in `packing` or `token_budget`. Give them all the same values.")
        count = args.train_batch_size * args.gradient_accumulation_steps
        largest = heapq.nlargest(
            count, among_largest(self.train_dataset, count), key=lambda row: scorer.size([row])
        )
        state_bytes = 0 if self._hook.optimizer.state else budgeting.optimizer_bytes(args, self._optimizer_class)

        def probe() -> None:
            forward, is_first = self._forward_pass(largest), done == 0 and not self.step_zero
            self.step_zero |= guards.probe_step(
                forward,
                self._in_pieces(largest),
                args,
                optimizer_bytes=state_bytes,
                steps_done=done,
                is_first=is_first,
            )

        self.model.train()
        # On a resume, what the probe cached would differ by rounding from what an unbroken run computes.
        uncached = {"skips_cache": True} if reference and not reference.is_at_start else {}
        same_seeds = torch.random.fork_rng(devices.generators_of(args.device))
        with same_seeds, scorer.engaged(), patched(reference, **uncached):
            while not self._fits(probe, largest):
                self.model.zero_grad()
                clear_device_cache(garbage_collection=True)
        self.parallel.agree_on_limits(scorer)

    def _in_pieces(self, rows: list[Row]) -> list[Row]:
        """The units that micro-batches are made of."""
        return rows

    def _micro_batches(self, rows: list[Row]) -> list[tuple[list[Row], bool]]:
        return self.parallel.micro_batches(rows, self.scorer)

    def _weight(self, rows: list[Row]) -> int:
        return sum(map(self._objective.weight, rows))

    def _forward_pass(self, step: list[Row]) -> ForwardPass:
        per_token = self._weight(step) / max(sum(sequence.count for sequence in sequences_of(step)), 1)
        kl_weight = self._saved.values.get("kl_weight", 0.0)
        return ForwardPass(self._objective, self.scorer, self.reference, kl_weight, per_token, self._router_weight)

    def get_batch_samples(self, batches: Iterator[Batch], count: int, device: Any) -> tuple[list[Batch], int]:
        """Moves all of a step's rows into its last batch, so that they can be packed together."""
        if self.state.global_step >= self.state.max_steps or self.control.should_training_stop:
            # Resumed from the checkpoint of its last step, or of an early stop, Trainer would take one step more.
            self.control.should_training_stop = True
            return [], 0
        step, _ = super().get_batch_samples(batches, count, device)
        rows = [row for batch in step for row in batch["rows"]]
        return [collate([]) for _ in step[1:]] + [collate(rows) for _ in step[:1]], self._weight(rows)

    def compute_loss(
        self, model: Any, inputs: Batch, return_outputs: bool = False, num_items_in_batch: int | None = None
    ) -> Tensor:
        if return_outputs:
            raise InputError("`return_outputs` is not supported, because full logits are never computed.")
        rows, scorer = inputs["rows"], self.scorer
        forward = for_whole_step(self._forward_pass(rows), rows, self.parallel)
        losses_of = partial(_losses, forward, self._accumulator)
        if self.args.fsdp or torch.is_grad_enabled():
            scored = [
                (batch, losses_of(batch, counts)) for batch, counts in self.parallel.micro_batches(rows, scorer)
            ]
        else:
            scored = list(scorer.in_batches(self.parallel.own_rows(rows, scorer), losses_of))
        losses = torch.cat([torch.zeros(0, device=self.args.device), *(own for _, own in scored)])
        if bad := gather_object(_bad_rows([row for batch, _ in scored for row in batch], losses)):
            raise self._not_finite("loss", bad)  # in every process, so that none waits for another
        total: Tensor = losses.sum() * self.args.world_size
        return total / (num_items_in_batch or self._weight(rows))

    def training_step(self, model: Any, inputs: Batch, num_items_in_batch: int | None = None) -> Tensor:
        if not (rows := inputs["rows"]):
            return torch.zeros((), device=self.args.device)
        model.train()
        getattr(self.optimizer, "train", lambda: None)()  # Schedule-free optimizers have modes too.
        step = self._finite_step(rows, num_items_in_batch or self._weight(rows))
        self._accumulator.merge(step.metrics)
        if self.reference:
            self.reference.is_at_start = False
        if budget := self._objective.kl_budget:
            update_kl_weight(self._saved.values, step.metrics.means()["kl"], budget, self._objective.kl_rate)
        self._hook.after_groups(step.mean_loss)
        self._tokens += sum(len(sequence.ids) for sequence in sequences_of(rows))
        if (every := self.args.torch_empty_cache_steps) and self.state.global_step % every == 0:
            clear_device_cache()
        return step.loss

    def _finite_step(self, rows: list[Row], weight: int) -> _Step:
        """Tries again with smaller micro-batches if memory runs out, or a smaller loss scale if FP16 overflows.

        Left to itself, the loss scaler would skip such a step, and its rows would teach nothing.
        """
        scaler = self.accelerator.scaler
        while True:
            step = self._passes(rows, weight)
            if step and not math.isfinite(step.mean_loss):
                raise self._not_finite("loss", gather_object(step.bad_rows) or rows)
            if step and math.isfinite(step.gradient_norm):
                return step
            if step and not (scaler and step.loss_scale > _MIN_LOSS_SCALE):
                raise self._not_finite("gradient", rows)
            self.model.zero_grad()
            self._hook.forget_groups()
            if step:
                scaler.update(step.loss_scale / 2)
            else:
                self.parallel.agree_on_limits(self.scorer)
                clear_device_cache(garbage_collection=True)

    def _passes(self, rows: list[Row], weight: int) -> _Step | None:
        """None if a process ran out of memory. The host waits for the device once, at the end."""
        metrics, device = MetricAccumulator(), self.args.device
        total, scored, losses = torch.zeros((), device=device), list[Row](), list[Tensor]()

        def accumulate(group: list[Row]) -> None:
            for batch, counts in self._micro_batches(group):
                own = _losses(forward, metrics, batch, counts)
                # Gradients and logged losses are then averaged over the processes.
                self.accelerator.backward(loss := own.sum() * self.args.world_size / weight)
                total.add_(loss.detach())
                scored.extend(batch)
                losses.append(own.detach())

        with self.scorer.engaged(), cached_quantized_weights(self.model):
            forward = for_whole_step(self._forward_pass(rows), rows, self.parallel)
            for group in self._hook.groups(rows):
                fitted = self._fits(partial(accumulate, group), self.parallel.own_rows(group, self.scorer))
                if not self.parallel.average_gradients(self.model, has_failed=not fitted):
                    return None
                self._hook.after_group(self.model)
        mean, one = self.accelerator.reduce(total, "mean"), torch.ones((), device=device)
        scale = self.accelerator.scaler.scale(one) if self.accelerator.scaler else one
        mean, norm, scale, *own = metrics.read(mean, gradient_norm(self.model).to(device), scale, *losses)
        bad = _bad_rows(scored, torch.cat(own)) if own else []
        return _Step(total, mean.item(), (norm / scale).item(), scale.item(), bad, metrics)

    def _fits(self, work: Callable[[], None], rows: list[Row]) -> bool:
        """False if the work ran out of memory, and the scorer's limits have been lowered for another try."""
        try:
            work()
        except RuntimeError as error:
            if devices.is_out_of_memory(error) and self.scorer.shrink(rows):
                return False
            raise
        return True

    def _not_finite(self, what: str, rows: list[Row]) -> TrainingError:
        return guards.not_finite(what, rows, self.state.global_step, is_fp16=self.args.fp16)

    def evaluation_loop(
        self, dataloader: Any, description: str, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any
    ) -> EvalLoopOutput:
        getattr(self.optimizer, "eval", lambda: None)()
        self.callback_handler.eval_dataloader = dataloader
        total, weight, count = 0.0, 0, 0
        with patched(self, _accumulator=MetricAccumulator()):
            for batch in dataloader:
                with self.scorer.evaluating(), cached_quantized_weights(self.model):
                    loss = self.compute_loss(self.model, batch, num_items_in_batch=1)
                total += self.accelerator.gather(loss[None]).mean().item()
                weight, count = weight + self._weight(batch["rows"]), count + len(batch["rows"])
                self.control = self.callback_handler.on_prediction_step(self.args, self.state, self.control)
            means = {"loss": total / weight, **self._means(), "num_tokens": self._tokens}
        metrics = {f"{metric_key_prefix}_{name}": value for name, value in means.items()}
        return EvalLoopOutput(predictions=None, label_ids=None, metrics=metrics, num_samples=count)

    def _means(self) -> dict[str, float]:
        means = self._accumulator.means()
        return means | self._objective.derived_metrics(means)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:
            stability = self._hook.metrics(self.get_total_train_batch_size(self.args))
            logs |= self._means() | stability | {"num_tokens": self._tokens}
            self._accumulator = MetricAccumulator()
        elif "train_loss" in logs and (means := self._means()):  # of the steps since the last log, as in TRL
            logs |= means | {"num_tokens": self._tokens}
        super().log(logs, start_time)


def all_rows(datasets: Any) -> list[Row]:
    """Of one tokenized data set, a dict of them, or None."""
    parts = datasets.values() if isinstance(datasets, dict) else [datasets]
    return [row for part in parts for row in part or ()]


def _losses(forward: ForwardPass, metrics: MetricAccumulator, rows: list[Row], counts: bool = True) -> Tensor:
    output = forward(rows)
    metrics.add(output.metrics if counts else {})
    return output.losses.float() * counts


def _bad_rows(rows: list[Row], losses: Tensor) -> list[Row]:
    return [row for row, is_finite in zip(rows, losses.isfinite().tolist(), strict=True) if not is_finite]


class _OnTrainBegin(TrainerCallback):
    def __init__(self, function: Callable[[], None]) -> None:
        self._function = function

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self._function()

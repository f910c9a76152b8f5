"""What these optimizers need from a trainer: the step's loss, its gradient in groups, and smooth clipping."""

from collections.abc import MutableMapping
from typing import Any

from torch import nn
from transformers import TrainerCallback

from align.optimizers.koala import Koala
from align.optimizers.preconditioned import PreconditionedSGD
from align.optimizers.shapes import shrinkage
from align.optimizers.stability import StabilityMeter, StabSGD
from lmbase.data.rows import Row
from lmbase.errors import InputError


class OptimizerHook(TrainerCallback):
    """A step calls `after_group` once for each of its `groups`, and then `after_groups`."""

    optimizer: Any = None

    def __init__(self, args: Any, least_loss: float | None, saved: MutableMapping[str, float]) -> None:
        """Checkpoints keep what is put in `saved`."""
        self._args, self.least_loss, self._saved, self._meter = args, least_loss, saved, StabilityMeter()

    def on_train_begin(self, *args: Any, optimizer: Any, **kwargs: Any) -> None:
        self.optimizer = getattr(optimizer, "optimizer", optimizer)  # inside accelerate's wrapper
        if isinstance(self.optimizer, StabSGD):
            self._meter = self.optimizer._meter

    def groups(self, rows: list[Row]) -> list[list[Row]]:
        """The rows come shuffled, so these groups are random. Micro-batches, which go by length, would not be."""
        count = min(self._args.stability_groups or 1, len(rows))
        return [rows[start::count] for start in range(count)]

    def after_group(self, model: nn.Module) -> None:
        if isinstance(self.optimizer, StabSGD):
            self.optimizer.observe()
        elif self._args.stability_groups:
            self._meter.observe(model.parameters())

    def forget_groups(self) -> None:
        """Called before a step is tried again."""
        self._meter.forget()

    def after_groups(self, loss: float) -> None:
        if isinstance(self.optimizer, Koala):
            # Rounding may put a loss that has reached its bound just under it.
            self.optimizer.observe(max(loss - (self.least_loss or 0), 0))
        if not isinstance(self.optimizer, StabSGD) and (ratio := self._meter.finish(self._saved)) is not None:
            self._saved["stability_ratio"] = ratio

    def metrics(self, step_rows: int) -> dict[str, float]:
        state = self.optimizer.param_groups[0] if isinstance(self.optimizer, StabSGD) else self._saved
        ratio = state.get("stability_ratio")
        return (
            {} if ratio is None else {"stability_ratio": ratio, "useful_batch_size": step_rows * (1 / ratio - 1)}
        )


def clip_smoothly(model: nn.Module, norm: float, args: Any) -> float:
    factor = shrinkage(norm, args.clipping, args.max_grad_norm)
    for weight in model.parameters():
        if weight.grad is not None:
            weight.grad.mul_(factor)
    return norm


def check_combination(optimizer: type | None, args: Any, least_loss: float | None) -> None:
    own = next(
        (kind for kind in (Koala, StabSGD, PreconditionedSGD) if issubclass(optimizer or object, kind)), None
    )
    rows = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
    for is_wrong, problem in (
        (
            own and args.max_grad_norm,
            "sets its own step size, which clipping would undo. Set `max_grad_norm` to 0",
        ),
        (
            own is Koala and least_loss is None,
            "needs a loss with a lower bound, and this loss has none. For a `divergence`, set `min_ratio`. "
            "`robust` has no bound, and with `use_weighting` neither has a loss that can be negative",
        ),
        (own is Koala and args.fp16, "does not work with FP16's loss scaling. Use `bf16`"),
        (
            own is StabSGD and not args.stability_groups,
            "needs each step split into groups of rows. Set `stability_groups`",
        ),
    ):
        if is_wrong and own:
            raise InputError(f"The optimizer {own.__name__} {problem}.")
    if args.stability_groups and (
        rows % args.stability_groups or args.fp16 or args.train_sampling_strategy != "random"
    ):
        raise InputError(
            f"The stability ratio needs shuffled rows, no `fp16`, and steps that split into "
            f"{args.stability_groups} equal groups. A step has {rows} rows. Change the batch size, or "
            "`stability_groups`."
        )

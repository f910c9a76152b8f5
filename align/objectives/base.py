"""What a training objective declares. The trainer, evaluation, attribution and sweeps know no more of it."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

from align.config import TrainingRecipe
from lmbase.data.rows import DataKind, Row

if TYPE_CHECKING:
    from torch import Tensor

    from lmbase.scoring.scorer import Scores

# One tensor per sequence, in the order of the rows, with the log-probability of each token under the loss mask.
Logps = Sequence["Tensor"]


class Losses(NamedTuple):
    rows: "Tensor"  # each row's loss
    metrics: dict[str, "Tensor"]  # to log; each holds the values, one per row or token, that it is the mean of


class Objective:
    """A step's loss is the sum of its rows' losses, divided by the sum of their weights."""

    recipe_class: ClassVar[type[TrainingRecipe]]  # Its `loss` section, if it has one, becomes `settings`.
    preparation: ClassVar[str] = "align.job:prepare"  # the task's `prepare`, as `module:name`
    data_kind: DataKind  # The settings may change it.
    description: str  # for an export's model card
    # The keys of `held_out`, and those among them that `task: evaluate` measures in the same way.
    held_out_metrics: ClassVar[tuple[str, ...]] = ("loss",)
    test_metrics: ClassVar[tuple[str, ...]] = ()
    # The logged metrics that can choose the best step, the default first. Higher is better, except for the loss.
    selection_metrics: ClassVar[tuple[str, ...]] = ("loss", "mean_token_accuracy")

    needs_reference = False
    samples_answers = False  # If set, its data holds prompts, and the answers are new in each step.
    kl_budget: float | None = None  # If set, the trainer adds a KL penalty that holds it, at `kl_rate`.
    kl_rate = 1.0
    needs_baseline = False  # If set, the trainer gives a copy of the objective each step's `baseline`.
    baseline: "Tensor | None" = None  # See `align.kl_baseline`. Held-out rows have none.
    needs_squares = False  # If set, its `Scores` have `log_sum_squares`.
    preview_size = 0  # If set, `for_step` gets the `preview` of all the step's rows, from a pass of its own.

    def __init__(self, settings: Any = None) -> None:
        self.settings = settings

    def fitted_to(self, rows: Sequence[Row]) -> Self:
        """With the settings filled in whose defaults depend on the training rows. The run stores those."""
        return self

    def notes(self, rows: Sequence[Row]) -> list[str]:
        """Sentences for the terminal about such settings, and how they suit these training rows."""
        return []

    def check_selection(self, metric: str, held_out: Sequence[Row]) -> None:
        """Raises an `InputError` if this one of the `selection_metrics` cannot be measured on these rows."""

    def losses(self, rows: Sequence[Row], logps: Logps, reference: Logps) -> Losses:
        """`reference` is empty unless the objective needs one."""
        raise NotImplementedError

    def losses_of_scores(self, rows: Sequence[Row], scores: Sequence["Scores"], reference: Logps) -> Losses:
        """What the trainer calls. Override it if the loss takes more from the model than log-probabilities."""
        return self.losses(rows, [own.logps for own in scores], reference)

    def preview(self, rows: Sequence[Row], scores: Sequence["Scores"], reference: Logps) -> "Tensor":
        """[rows, `preview_size`]: what the loss of the step's other rows depends on."""
        raise NotImplementedError

    def for_step(self, rows: Sequence[Row], previews: "Tensor | None") -> Self:
        """The objective for every micro-batch of the step of these rows."""
        return self

    def weight(self, row: Row) -> int:
        return 1

    def least_loss(self) -> float | None:
        """The lower bound of the loss, which KOALA++ needs, or None if there is none."""
        return None

    def token_metrics(self, rows: Sequence[Row], scores: Sequence["Scores"]) -> dict[str, list["Tensor"]]:
        """More metrics to log, each as the per-token values of some sequences."""
        return {"entropy": [s.entropy for s in scores], "mean_token_accuracy": [s.is_top for s in scores]}

    def derived_metrics(self, means: dict[str, float]) -> dict[str, float]:
        """More metrics to log, which are computed from the means of the others."""
        return {}

    def held_out(self, rows: Sequence[Row], logps: Logps, reference: Logps) -> dict[str, Any]:
        """The metrics of held-out rows. `reference` is from the starting model, and is `logps` before training."""
        return {"loss": self.losses(rows, logps, reference).rows.sum().item() / sum(map(self.weight, rows))}

"""The recipe sections that all training objectives share, and BPO's `loss` section."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import Field, model_validator

from align.objectives.divergences import DIVERGENCES
from align.objectives.loss_mixes import check_mix, check_names, unread_settings
from align.objectives.loss_types import LOSS_TYPES
from align.optimizers.shapes import SHAPES
from lmbase.config import LoraSection, QuantSection
from lmbase.data.config import DataConfig
from lmbase.section import MAY_CHANGE, Place, Recipe, Section, SettingError

AnyRecipe = TypeVar("AnyRecipe", bound=Recipe)
_LossName = Literal[tuple(LOSS_TYPES)]  # type: ignore[valid-type]


class LossConfig(Section):
    divergence: Literal[tuple(DIVERGENCES)] = "sba"  # type: ignore[valid-type]
    """The Bregman divergence that defines the loss. `logistic` gives DPO's loss."""
    loss_type: _LossName | list[_LossName] | None = None  # type: ignore[valid-type]
    """A loss of TRL's `DPOTrainer`, which takes the place of `divergence`, or a list of them to add up."""
    loss_weights: list[Annotated[float, Field(ge=0)]] | None = None
    """One weight for each entry of `loss_type`. Default: 1 for each."""
    beta: float = Field(default=0.1, gt=0)
    """The scale of the rewards. A larger value keeps the model closer to its reference. SimPO needs 2 to 10."""
    lam: float = Field(default=-0.5, gt=-1)
    """The exponent of `sba` and `ba`. A larger value gives more weight to pairs that the model is confident of."""
    sba_scale: float | None = Field(default=None, gt=0)
    """The `sba` loss is divided by this. By default it then starts with the same slope as the logistic loss,
    which takes 4 when `ratio` is `dpo`."""
    min_ratio: float = Field(default=0.01, ge=0, lt=1)
    """The lower clip of the ratio R = exp(-margin). A pair that is ranked correctly by so wide a margin gets no
    gradient. 0 turns clipping off."""
    max_ratio: float | None = Field(default=None, gt=1)
    """The upper clip of R. A pair that is ranked wrongly by so wide a margin gets no gradient."""
    logistic_weight: float = Field(default=0.0, ge=0, lt=1)
    """Mixes the logistic loss into the `divergence` loss with this weight."""
    label_smoothing: float = Field(default=0.0, ge=0, lt=0.5)
    """The assumed share of pairs whose preference is reversed. Of the `loss_type` values, it applies to `robust`,
    `udpo`, `exo_pair`, `aot` and `aot_unpaired`, and to `sigmoid` when that is the only one."""
    discopop_tau: float = Field(default=0.05, gt=0)
    """The temperature at which `discopop` moves from the logistic loss to the exponential one."""
    use_weighting: bool = False
    """Weigh each pair by how likely the model is to write its two answers (WPO)."""
    sft_weight: float = Field(default=0.0, ge=0)
    """Adds the chosen answer's SFT loss per token to each pair's loss, with this weight."""
    ratio: Literal["dpo", "simpo"] = "dpo"
    """What the margin compares. `dpo` compares log-ratios to a reference model. `simpo` compares mean
    log-probabilities per token, and needs no reference."""
    simpo_gamma: float = Field(default=0.5, ge=0, le=20)
    """SimPO's target reward margin."""
    f_divergence_type: Literal["reverse_kl", "forward_kl", "js_divergence", "alpha_divergence"] = "reverse_kl"
    """The regularizer of f-DPO. `reverse_kl` is plain DPO."""
    f_alpha_divergence_coef: float = 0.5
    """The alpha of `alpha_divergence`."""
    ld_alpha: float | None = Field(default=None, ge=0, le=1)
    """The weight of the tokens by which one answer is longer than the other (LD-DPO)."""
    pairs: Literal["best_worst", "all"] = "best_worst"
    """Which of a row's candidates are compared: only the best and the worst, or every two of them."""
    score_temperature: float | None = Field(default=None, ge=0)
    """With `pairs: all`, a candidate is preferred to another with probability sigmoid(difference in score / this).
    0 gives hard labels. Default: half the standard deviation of the scores within a row."""
    kl_budget: float | None = Field(default=None, gt=0)
    """The largest KL from the reference that training should allow, in nats per token of the rows' answers."""
    kl_rate: float = Field(default=1.0, gt=0)
    """Scales how quickly the weight of the KL penalty reacts when the KL is over or under the budget."""

    @property
    def loss_types(self) -> list[str]:
        return [self.loss_type] if isinstance(self.loss_type, str) else list(self.loss_type or ())

    @property
    def bregman(self) -> str | None:
        """The divergence, if the loss is a Bregman loss. `sigmoid` on its own is the logistic one."""
        return "logistic" if self.loss_types == ["sigmoid"] else None if self.loss_type else self.divergence

    @property
    def mix(self) -> list[tuple[str, float]]:
        """Each entry of `loss_type` that counts, with its weight."""
        names = self.loss_types
        return [own for own in zip(names, self.loss_weights or [1.0] * len(names), strict=True) if own[1]]

    @property
    def sorts_step(self) -> bool:
        return any(LOSS_TYPES[name].sorts_step for name in self.loss_types)

    @model_validator(mode="before")
    @classmethod
    def _check_names(cls, given: Any) -> Any:
        """Before pydantic does, which would complain once for a name and once for a list."""
        check_names(given.get("loss_type") if isinstance(given, dict) else None)
        return given

    @model_validator(mode="after")
    def _check(self) -> Self:
        choice = f"`loss_type` is {' + '.join(self.loss_types)}"
        if not self.loss_type:
            choice = f"`divergence` is {self.divergence}"
            self._refuse_unused("loss_weights", because="there is no `loss_type`")
        else:
            check_mix(self)
        if self.bregman != self.divergence:
            self._refuse_unused("divergence", because=choice)
        optional = {setting for divergence in DIVERGENCES.values() for setting in divergence.settings}
        idle = sorted(optional - set(DIVERGENCES[self.bregman].settings if self.bregman else ()))
        self._refuse_unused(*idle, *unread_settings(self.loss_types), because=choice)
        if self.ratio == "simpo":
            self._refuse_unused("f_divergence_type", "kl_budget", because="SimPO has no reference")
        else:
            self._refuse_unused("simpo_gamma", because="`ratio` is not simpo")
        if self.pairs != "all":
            self._refuse_unused("score_temperature", because="`pairs` is not all")
        if self.kl_budget is None:
            self._refuse_unused("kl_rate", because="there is no `kl_budget`")
        if self.f_divergence_type != "alpha_divergence":
            self._refuse_unused("f_alpha_divergence_coef", because="`f_divergence_type` is not alpha_divergence")
        return self


class KoalaConfig(Section):
    sigma: float = Field(default=0.1, gt=0)
    """The Kalman filter's initial variance of the weights."""
    q: float = Field(default=0.1, ge=0)
    """The process noise: the variance that each step adds to the weights."""
    r: float | None = Field(default=None, gt=0)
    """The measurement noise: the variance of the loss. Default: a running mean of the squared loss."""


class PerturbationConfig(Section):
    radius: float = Field(default=0.01, gt=0)
    """A perturbation moves the weights by the learning rate times a random point in a ball of this radius."""
    threshold: float = Field(default=1e-3, gt=0)
    """The weights are perturbed only when the gradient's norm is below this."""
    patience: int = Field(default=200, gt=0)
    """The least number of steps between two perturbations."""


# Trimtab's own optimizers, with the defaults that they change.
OPTIMIZERS: dict[str, dict[str, Any]] = {
    "koala": {"max_grad_norm": 0.0, "learning_rate": 2e-3},
    "stab_sgd": {"max_grad_norm": 0.0, "lr_scheduler_type": "constant", "stability_groups": 4},
    "preconditioned_sgd": {"clipping": "asinh"},
}


class TrainConfig(Section):
    learning_rate: float | None = Field(default=None, gt=0)
    """The peak learning rate. Default: 2e-5 for SFT, and 1e-6 for the other tasks; with LoRA, 2e-4 and 2e-5."""
    num_train_epochs: float = Field(default=1.0, gt=0)
    """Passes over the training rows."""
    max_steps: int | None = Field(default=None, gt=0)
    """Optimizer steps to take. It overrides `num_train_epochs`."""
    per_device_train_batch_size: int = Field(default=8, gt=0)
    """Rows per process per batch. A step has this many rows, times `gradient_accumulation_steps`, times the
    number of processes. Memory depends on `token_budget`, not on this."""
    gradient_accumulation_steps: int = Field(default=1, gt=0)
    """Batches per optimizer step."""
    token_budget: Annotated[int | None, MAY_CHANGE] = Field(default=None, gt=0)
    """The most tokens in a micro-batch. It sets the memory used, and does not change the gradient. Default: 512
    on a CPU, and as many as fit on a GPU."""
    packing: Annotated[Literal["auto", "packed", "padded"], MAY_CHANGE] = "auto"
    """Whether a micro-batch is packed into one sequence or padded. `auto` packs if a test on the loaded model
    shows that packing gives the same log-probabilities. `packed` stops the run if it does not."""
    router_aux_loss_coef: float | None = Field(default=None, ge=0)
    """The weight of a mixture of experts' load-balancing loss. Default: the value in the model's config."""
    optim: str = "adamw_torch_fused"
    """Any optimizer that transformers knows by name, or `koala`, `stab_sgd` or `preconditioned_sgd`."""
    koala: KoalaConfig = KoalaConfig()
    """The settings of KOALA++."""
    perturbation: PerturbationConfig | None = None
    """Lets `preconditioned_sgd` leave a saddle point."""
    stability_groups: int | None = Field(default=None, ge=2)
    """Split each step's rows into this many groups, and log the stability ratio. Default: 4 with `stab_sgd`."""
    weight_decay: float = Field(default=0.0, ge=0)
    """Decoupled weight decay."""
    adam_beta1: float = Field(default=0.9, ge=0, lt=1)
    """Adam's beta1, the decay of its mean gradient."""
    adam_beta2: float = Field(default=0.999, ge=0, lt=1)
    """Adam's beta2, the decay of its mean squared gradient."""
    adam_epsilon: float = Field(default=1e-8, gt=0)
    """Added to Adam's denominator."""
    max_grad_norm: float = Field(default=1.0, ge=0)
    """The gradient's norm is clipped at this. 0 turns it off."""
    clipping: Literal[tuple(SHAPES)] = "hard"  # type: ignore[valid-type]
    """How the gradient is clipped. All but `hard` are smooth, and so shrink every gradient a little."""
    lr_scheduler_type: str = "linear"
    """Any schedule that transformers knows by name, such as `cosine` or `constant`."""
    warmup_steps: float = Field(default=0, ge=0)
    """The number of warm-up steps. A value below 1 is a share of all steps."""
    use_cpu: bool = False
    """Stay on the CPU even if there is a GPU."""
    bf16: bool | None = None
    """Use mixed precision in BF16. Default: on for a GPU that supports it."""
    fp16: bool = False
    """Use mixed precision in FP16. Default: on for a GPU without BF16, unless `bf16` is given."""
    activation_checkpointing: Annotated[bool | None, MAY_CHANGE] = None
    """Recompute activations in the backward pass to save memory. Default: on for an NVIDIA GPU."""
    compile: Annotated[bool | None, MAY_CHANGE] = None
    """Compile each decoder block with `torch.compile`. Default: on if the run is long enough to gain."""
    fsdp: Annotated[bool, MAY_CHANGE] = False
    """Shard the weights and the optimizer across processes, instead of DDP. One process ignores it."""
    logging_steps: Annotated[int, MAY_CHANGE] = Field(default=1, gt=0)
    """Steps between lines of `log.jsonl`."""
    eval_strategy: Annotated[Literal["no", "steps", "epoch"] | None, MAY_CHANGE] = None
    """When to evaluate during training. The held-out rows are always scored before and after it. Default: `steps`
    if `eval_steps` is set or the best step is kept, and otherwise `no`."""
    eval_steps: Annotated[int | None, MAY_CHANGE] = Field(default=None, gt=0)
    """Steps between evaluations."""
    eval_kl: bool = False
    """Measure the KL from the starting model on the held-out rows, which takes two more passes over them.
    `loss.kl_budget` turns it on."""
    load_best_model_at_end: bool = False
    """Keep the model of the step with the best held-out metric, and not that of the last step. Unless
    `eval_strategy` or `eval_steps` is set, the run is evaluated ten times."""
    early_stopping_patience: int | None = Field(default=None, gt=0)
    """Stop after this many evaluations in a row without a new best metric. It also keeps the best step."""
    metric_for_best_model: str | None = None
    """The held-out metric that decides which step is best: `loss` (the default), `mean_token_accuracy` (SFT and
    BPO), `rewards/accuracies` (BPO) or `rewards/margins` (BPO and KTO). Online training has `reward` (its
    default) and `greedy_reward`."""
    save_strategy: Annotated[Literal["no", "steps", "epoch"], MAY_CHANGE] = "steps"
    """When to write checkpoints. Ctrl-C and SIGTERM write one unless this is `no`."""
    save_steps: Annotated[int | None, MAY_CHANGE] = Field(default=None, gt=0)
    """Steps between checkpoints. Default: one checkpoint per minute, or fewer if saving would take over
    5% of the time."""
    save_total_limit: Annotated[int, MAY_CHANGE] = Field(default=2, gt=0)
    """Checkpoints to keep."""
    report_to: Annotated[str | list[str], MAY_CHANGE] = "none"
    """Trackers that transformers knows by name, such as `tensorboard`."""
    extra: dict[str, Any] = Field(default_factory=dict)
    """Any other options of `TrainingArguments`, which are passed through."""

    @property
    def keeps_best(self) -> bool:
        asked = self.load_best_model_at_end or self.extra.get("load_best_model_at_end")
        return bool(asked or self.early_stopping_patience)

    @model_validator(mode="after")
    def _check_best(self) -> Self:
        if not self.keeps_best:
            self._refuse_unused("metric_for_best_model", because="`load_best_model_at_end` is not set")
            return self
        for key, what in (("eval_strategy", "evaluations"), ("save_strategy", "a checkpoint")):
            if getattr(self, key) == "no":
                raise SettingError(key, f"is no, but keeping the best step needs {what}. Remove it.")
        return self

    @model_validator(mode="before")
    @classmethod
    def _take_optimizers_defaults(cls, given: Any) -> Any:
        return OPTIMIZERS.get(str(given.get("optim")), {}) | given if isinstance(given, dict) else given

    @model_validator(mode="after")
    def _check_optimizer(self) -> Self:
        because = f"`optim` is {self.optim}"
        if self.optim != "koala":
            self._refuse_unused("koala", because=because)
        if self.optim != "preconditioned_sgd":
            self._refuse_unused("perturbation", because=because)
        elif not self.max_grad_norm:
            raise SettingError("max_grad_norm", "is the scale of `preconditioned_sgd`, and must be above 0.")
        if not self.max_grad_norm:
            self._refuse_unused("clipping", because="`max_grad_norm` is 0")
        if self.optim in (*OPTIMIZERS, "sgd", "adagrad", "rmsprop", "adafactor"):
            self._refuse_unused("adam_beta1", "adam_beta2", "adam_epsilon", because=because)
        if self.optim in OPTIMIZERS and "optim_args" in self.extra:
            raise SettingError("extra.optim_args", f"has no effect, because {because}. Remove it.")
        if self.optim in OPTIMIZERS and self.learning_rate is None:
            raise SettingError(
                "learning_rate",
                f"is missing. Set it, as the default suits AdamW and is far too small for {self.optim}.",
            )
        return self

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.save_strategy != "steps":
            self._refuse_unused("save_steps", because=f"`save_strategy` is {self.save_strategy}")
        if self.save_strategy == "no":
            self._refuse_unused("save_total_limit", because="`save_strategy` is no")
        if self.lr_scheduler_type in ("constant", "reduce_lr_on_plateau", "greedy"):
            because = f"the schedule `{self.lr_scheduler_type}` has no warm-up (`constant_with_warmup` does)"
            self._refuse_unused("warmup_steps", because=because)
        if self.eval_strategy in ("no", "epoch"):
            self._refuse_unused("eval_steps", because=f"`eval_strategy` is {self.eval_strategy}")
        if self.eval_strategy == "steps" and self.eval_steps is None:
            raise SettingError("eval_strategy", "is `steps`, so it needs `eval_steps`.")
        if "torch_compile" in self.extra:
            self._refuse_unused("compile", because="`extra.torch_compile` overrides it")
        for key in self.extra.keys() & _ALSO_IN_EXTRA:
            self._refuse_unused(key, because=f"`extra.{key}` overrides it")
        homes = (
            {key: f"`train.{key}`" for key in TrainConfig.model_fields if key not in _ALSO_IN_EXTRA}
            | {key: f"`loss.{key}`" for key in LossConfig.model_fields}
            | _SET_ELSEWHERE
        )
        for key in self.extra.keys() & homes.keys():
            raise SettingError(f"extra.{key}", f"is not passed through. Use {homes[key]}.")
        return self


# The first release passed these through, so they still work there.
_ALSO_IN_EXTRA = {"router_aux_loss_coef", "load_best_model_at_end", "metric_for_best_model"}
_SET_ELSEWHERE = {
    "output_dir": "`output`",
    "seed": "`seed`",
    "trust_remote_code": "`trust_remote_code`",
    "max_length": "`data.max_length`",
    "truncation_mode": "`data.max_length`",
    "max_dropped": "`data.max_dropped`",
    "gradient_checkpointing": "`train.activation_checkpointing`",
    "hub_token": "`hf auth login`, which keeps the token out of the run folder",
    "resume_from_checkpoint": "the same command again to resume",
    "save_only_model": "`train.save_strategy: no` if you need no resume",
}


class SamplesConfig(Section):
    count: int = Field(default=4, ge=0)
    """How many held-out prompts to answer before and after training."""
    max_new_tokens: int = Field(default=48, gt=0)
    """The most tokens in a sample answer."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.count:
            self._refuse_unused("max_new_tokens", because="`count` is 0")
        return self


class TrainingRecipe(Recipe):
    # Learning rates with all weights training, and with LoRA.
    LEARNING_RATES: ClassVar[tuple[float, float]]

    model: Annotated[str, Place.DISK_OR_HUB]
    """A hub name, the folder of a model or adapter, or an earlier run's folder."""
    revision: str | None = None
    """A branch, tag or commit of a hub model. The run records the commit that it read."""
    trust_remote_code: bool = False
    """Let the model run Python code from its repository."""
    data: DataConfig
    """The rows to train on and to hold out."""
    lora: LoraSection | None = None
    """Train a LoRA adapter. Without this section, all weights train."""
    quant: QuantSection | None = None
    """Train in low precision."""
    train: TrainConfig = TrainConfig()
    """The optimizer and the training loop. Options that `TrainingArguments` also has keep their names."""
    samples: Annotated[SamplesConfig, MAY_CHANGE] = SamplesConfig()
    """Greedy sample answers from before and after training, for the report."""

    @property
    def learning_rate(self) -> float:
        return self.train.learning_rate or self.LEARNING_RATES[self.lora is not None]

    @model_validator(mode="after")
    def _check_quant(self) -> Self:
        if self.quant is not None and self.quant.method == "nf4" and self.lora is None:
            raise SettingError("quant", "freezes the weights, so nothing would train. Add `lora: {r: 16}`.")
        if self.quant and self.quant.method == "halo" and self.lora and self.lora.use_dora:
            raise SettingError(
                "lora.use_dora", "reads the base weights, which HALO quantizes. Remove it, or use `method: nf4`."
            )
        return self


def stored_form(recipe: Any) -> dict[str, Any]:
    """A recipe with a `train` section, as its run stores it: with every default filled in but `train.fp16`.

    Written out, that one would override the GPU's own default.
    """
    stored: dict[str, Any] = recipe.model_dump(exclude_none=True)
    if recipe.train and "fp16" not in recipe.train.model_fields_set:
        del stored["train"]["fp16"]
    return stored


def with_precision_of(earlier: Mapping[str, Any], recipe: AnyRecipe) -> AnyRecipe:
    """A run that began with FP16 turned off resumes so. The first release stored that for every run."""
    train = getattr(recipe, "train", None) or TrainConfig()
    if earlier.get("train", {}).get("fp16") is not False or "fp16" in train.model_fields_set:
        return recipe
    return recipe.model_copy(update={"train": train.model_copy(update={"fp16": False})})

"""The recipes of the `attribution`, `select` and `audit` tasks, and the table of attribution methods."""

from typing import Annotated, Literal, NamedTuple, Self

from pydantic import Field, model_validator

from align.config import LossConfig, TrainConfig
from attribution.counts import AUTO, RowCount
from lmbase.config import LoraSection, QuantSection
from lmbase.data.config import CorpusConfig
from lmbase.section import Place, Recipe, Section, SettingError


class MethodInfo(NamedTuple):
    title: str  # as tables and sentences call it
    implementation: str  # Its subclass of `Method`, by name, because reading a recipe must not import torch.
    uses_encoder: bool = False  # It loads the recipe's `encoder`.
    trains_encoder: bool = False  # It trains that encoder, as `fit` says.
    reads_gradients: bool = False  # Embedding a row takes a backward pass of the model.
    is_baseline: bool = False  # It is cheap, so every run with labels also measures it.


METHODS = {
    "airrep": MethodInfo(
        "AirRep", "attribution.methods.airrep:AirRepMethod", uses_encoder=True, trains_encoder=True
    ),
    "logra": MethodInfo("LoGra", "attribution.methods.logra:Logra", reads_gradients=True),
    "tfidf": MethodInfo("TF-IDF", "attribution.methods.baselines:Tfidf", is_baseline=True),
    "untrained": MethodInfo(
        "the untrained encoder", "attribution.methods.airrep:UntrainedMethod", uses_encoder=True, is_baseline=True
    ),
    "random": MethodInfo("random scores", "attribution.methods.baselines:RandomScores", is_baseline=True),
}
NAMES = {name: info.title for name, info in METHODS.items()}
MIN_SUBSETS = 8
FINE_TUNING = ("lora", "quant", "train", "loss")
UNUSED_IN_TRAIN = (
    "logging_steps",
    "eval_strategy",
    "eval_steps",
    "eval_kl",
    "load_best_model_at_end",
    "metric_for_best_model",
    "early_stopping_patience",
    "save_strategy",
    "save_steps",
    "save_total_limit",
    "report_to",
    "fsdp",
)


class LabelsConfig(Section):
    subsets: int = Field(default=40, ge=0, le=100_000)
    """How many fine-tunes to run, each on a random subset of the corpus: at least 8, or 0 for none. Some are held
    out to measure the linear datamodeling score (LDS), which says how well the scores predict real fine-tunes."""
    subset_size: int | None = Field(default=None, ge=2)
    """Rows per subset. Default: 96, or a quarter of the rows that are not queries if that is fewer."""
    queries: int | None = Field(default=None, ge=3)
    """How many rows are set aside as queries. Their losses after each fine-tune are the labels. Default: 240, or a
    fifth of the distinct prompts if that is fewer."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if 0 < self.subsets < MIN_SUBSETS:
            raise SettingError("subsets", f"is too few to train and test on. Use at least {MIN_SUBSETS}, or 0.")
        return self


class FitConfig(Section):
    style: Literal["distilled", "paper"] = "distilled"
    """`distilled` first fits the encoder to the model's gradients, then refines it on the labels. `paper` learns
    from the labels alone, as the AirRep paper does, and needs thousands of them."""
    gradient_rows: int = Field(default=2000, ge=8, le=20_000)
    """The maximum number of rows whose gradients are distilled into the encoder."""
    head: Literal["kernel", "linear"] | None = None
    """The regression that distils the gradients. `kernel` follows them more closely, and `linear` makes a smaller
    file. Default: `kernel`, but a run that began before this key existed stays linear."""
    words: float = Field(default=0.7, ge=0)
    """The weight of the lexical features, which match the rare words that two answers share. They tell a false
    statement from a true one with the same wording. 0 turns them off."""
    blend: bool = False
    """Index each row's projected gradient beside its embedding. The scores are better, but indexing costs as much
    as with `method: logra`, so use it for small corpora."""
    layers: int | None = Field(default=None, gt=0)
    """How many of the encoder's layers to use, from the first. Default: half, or all with `style: paper`."""
    width: int | None = Field(default=None, gt=0, le=4096)
    """The output size of the encoder's head. Default: 128, or the encoder's hidden size with
    `style: paper`. The lexical features add 384 more."""
    train_base: bool | None = None
    """Train the whole encoder on the labels, not only its head. This is slow without a GPU. Default: true
    with `style: paper`, and otherwise false."""
    learning_rate: float = Field(default=1e-4, gt=0)
    """The AdamW learning rate for training on the labels."""
    max_steps: int = Field(default=2000, ge=0)
    """The maximum number of steps on the labels. Training stops early once the validation LDS stops improving."""

    @property
    def trains_base(self) -> bool:
        return self.style == "paper" if self.train_base is None else self.train_base

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.style == "paper":
            self._refuse_unused("gradient_rows", "head", "words", "blend", because="`style` is paper")
        if not self.max_steps:
            self._refuse_unused("train_base", "learning_rate", because="`max_steps` is 0")
        return self


class AttributionRecipe(Recipe):
    model: Annotated[str | None, Place.DISK_OR_HUB] = None
    """The model to explain, or a training run's folder. A run supplies its starting model, its training rows, its
    objective and its settings."""
    revision: str | None = None
    """A branch, tag or commit of a Hub model. The run records the commit that it read."""
    trust_remote_code: bool = False
    """Let the model and the encoder run Python code from their repositories."""
    data: CorpusConfig | None = None
    """The corpus. Default: the rows that the run in `model` trained on."""
    method: Literal[tuple(METHODS)] = "airrep"  # type: ignore[valid-type]
    """How rows are scored. Only `airrep` learns from labels, but `labels` measures the quality of any method."""
    encoder: Annotated[str, Place.DISK_OR_HUB] = "sentence-transformers/all-MiniLM-L6-v2"
    """Any Hugging Face text encoder, which the run trains. An encoder that is already trained for attribution,
    such as an earlier attribution run's folder, is used unchanged."""
    encoder_revision: str | None = None
    """A branch, tag or commit of the encoder, if it is on the Hub."""
    labels: LabelsConfig | None = None
    """Fine-tunes on random subsets of the corpus, which train the encoder and measure the method. If this section
    is absent, a run that trains an encoder uses its defaults, and any other run makes no labels."""
    fit: FitConfig = FitConfig()
    """How the encoder is trained."""
    lora: LoraSection | None = None
    """LoRA for each subset's fine-tune, as in `sft`. Keys that are not set here come from the run in `model`."""
    quant: QuantSection | None = None
    """Low precision for each fine-tune, as in `sft`. Keys that are not set here come from the run in `model`."""
    train: TrainConfig | None = None
    """Training settings for each fine-tune, as in `sft` but without the keys for logging, evaluation, saving and
    FSDP. Keys that are not set here come from the run in `model`. Dropout is always off."""
    loss: LossConfig | None = None
    """The loss of each fine-tune on a corpus of preference pairs, as in `bpo`. Keys that are not set here come
    from the run in `model`."""

    @property
    def method_info(self) -> MethodInfo:
        return METHODS[self.method]

    @property
    def subsets(self) -> int:
        return self.labels.subsets if self.labels else 0

    @property
    def uses_encoder(self) -> bool:
        """A run with labels always does, because the untrained encoder is one of its baselines."""
        return self.method_info.uses_encoder or self.subsets > 0

    @property
    def reads_gradients(self) -> bool:
        """Whether a row's vector takes a backward pass of the model."""
        return self.method_info.reads_gradients or self.fit.blend

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.method_info.trains_encoder:
            self._refuse_unused("fit", because=f"`method` is {self.method}, which trains no encoder")
        if not self.uses_encoder:
            self._refuse_unused("encoder", "encoder_revision", because=f"`method` is {self.method}")
        if self.model is None:
            self._refuse_unused("revision", because="there is no `model`")
            for key in ("max_length", "verbatim", "chat_template") if self.data else ():
                if getattr(self.data, key) != CorpusConfig.model_fields[key].default:
                    raise SettingError(f"data.{key}", "has no effect, because there is no `model`. Remove it.")
        if self.labels and not self.subsets:
            if self.fit.style == "paper":
                raise SettingError("labels.subsets", "is 0, but `fit.style: paper` needs labels. Raise it.")
            for key in ("train_base", "learning_rate", "max_steps"):
                if getattr(self.fit, key) != getattr(FitConfig(), key):
                    raise SettingError(f"fit.{key}", "has no effect, because `labels.subsets` is 0. Remove it.")
        for key in UNUSED_IN_TRAIN if self.train else ():
            if getattr(self.train, key) != getattr(TrainConfig(), key):
                raise SettingError(f"train.{key}", "has no effect on the subsets' fine-tunes. Remove it.")
        return self


class SelectRecipe(Recipe):
    attribution: Annotated[str, Place.DISK]
    """A finished attribution run's folder."""
    queries: Annotated[str, Place.DISK]
    """A data file of prompts and the answers to trace. The model answers any prompt that has no answer."""
    containing: str | None = Field(default=None, min_length=1)
    """Trace only the answers that contain this text, ignoring case."""
    instead_of: str | None = Field(default=None, min_length=1)
    """The right answer, or with `containing` the text that should have stood in its place. A row then scores by
    how much more it supports the wrong answer than the right one, so the rows that teach the right one stay."""
    drop: RowCount | None = None
    """Write the corpus without the rows that support the answers most. Give their number, a percentage such as
    `10%`, or `auto` for the rows that stand out from the rest."""
    keep: RowCount | None = None
    """Write only the rows that support the answers most, counted as for `drop`. Set either `drop` or `keep`."""
    trust_remote_code: bool = False
    """Let the model and the encoder run Python code from their repositories."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.drop is None) == (self.keep is None):
            raise SettingError("drop", "or `keep` gives the number of rows to select. Set exactly one of the two.")
        return self


class AuditRecipe(Recipe):
    attribution: Annotated[str, Place.DISK]
    """A finished attribution run's folder."""
    drop: RowCount = AUTO
    """How many of the most suspect rows to leave out of the cleaned copy: a number, a percentage such as `10%`, or
    `auto` for the duplicates and every row that is more likely bad than not."""
    trust_remote_code: bool = False
    """Let the model and the encoder run Python code from their repositories."""

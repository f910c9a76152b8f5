"""The recipe of the `evaluate` task."""

from collections import Counter
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from lmbase.chat.config import BudgetConfig, ChatModelConfig, check_judge
from lmbase.data.config import PromptTemplating, RenderingConfig, Source, weights_of
from lmbase.metrics.thresholds import ThresholdSettings
from lmbase.rewards.config import RewardSetting
from lmbase.section import MAY_CHANGE, Place, Recipe, Section, SettingError
from lmbase.tasks.config import TaskConfig, Variables

RUBRIC = "Which reply is more helpful, correct and clear? Length in itself is no merit."


class EvalData(PromptTemplating, RenderingConfig):
    eval: Annotated[Source | None, Place.DISK_OR_HUB, MAY_CHANGE] = None
    """Rows in any layout, with answers or without. Default: the rows that the training run held out."""
    eval_limit: int | None = Field(default=None, gt=0)
    """Read only this many rows, from the start."""
    kind: Literal["pairs", "labels", "rankings"] | None = None
    """How to read the rows: as a best and a worst answer, as answers that are each good or bad, or as whole
    rankings. Default: as the evaluated run read its own, if they fit, and otherwise as pairs or completions."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.eval is None:
            self._refuse_unused("columns", "prompt_template", because="there is no `eval`")
        if self.prompt_template:
            self._refuse_unused("kind", "label_threshold", because="`prompt_template` sets the answers aside")
        if weights_of(self.eval):
            raise SettingError("eval", "has a `weight`, which has no effect: every row is scored. Remove it.")
        return self


class AnswersConfig(Section):
    count: int = Field(default=100, ge=0)
    """How many prompts of `data` get a greedy answer, which gives the answer length, the share of answers that
    end in EOS, the win rate and the reward. With 0, the rows are only scored."""
    draws: int = Field(default=5, ge=0)
    """Samples per prompt at temperature 1, for the sampled KL, entropy, self-BLEU and distinct-1."""
    max_new_tokens: int = Field(default=128, gt=0)
    """The most tokens in an answer to a prompt of `data`."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.count:
            self._refuse_unused(*["draws"] * bool(self.draws), "max_new_tokens", because="`count` is 0")
        return self


class JudgeConfig(Section):
    model: Annotated[str | ChatModelConfig, Place.DISK_OR_HUB]
    """A chat model, local or served, or a local reward model with one output."""
    against: Literal["reference", "data"] | None = None
    """What the model's answer is compared with: the reference's answer, or the row's own (chosen) one.
    Default: `reference` if there is one, and otherwise `data`."""
    rubric: str = Field(default=RUBRIC, min_length=1)
    """The question that a chat model is asked about the two answers."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        check_judge("model", self.model)
        return self


class EvaluateRecipe(ThresholdSettings, Recipe):
    model: Annotated[str | ChatModelConfig, Place.DISK_OR_HUB]
    """A Hub name, a model folder, a training run, a `prompts` run, or a section that names a served model."""
    system_prompt: Annotated[str | None, Place.PROMPT] = None
    """A system prompt, or a .txt or .md file that holds it. It replaces any that a row has. Default: the one that
    a `prompts` run found."""
    variables: Variables | None = None
    """Values for the placeholders of the system prompts that the rows do not fill, as in `{company: Acme}`. A
    placeholder that is its own value, as in `{answer: "{answer}"}`, is sent as text."""
    reference: Annotated[str | ChatModelConfig | None, Place.DISK_OR_HUB] = None
    """The model to compare with. Default: what the run started from, or the model without `system_prompt`."""
    data: EvalData = EvalData()
    """Rows to score and prompts to answer. `max_length` and `verbatim` default to a training run's."""
    samples: AnswersConfig = AnswersConfig()
    """How many answers the model generates, and how long they may be."""
    judge: JudgeConfig | None = None
    """A model that compares answers for the win rate, and grades tasks that have a `rubric`."""
    reward: RewardSetting | None = None
    """Scores both models' greedy answers to the prompts of `data`: your function as `FILE.py:NAME`, a built-in
    metric's name, a section, or a list of these. It is never taken from the evaluated run."""
    tasks: list[TaskConfig] = Field(default_factory=list)
    """Tasks to score on their test rows, as in a `prompts` recipe. Default: those of a `prompts` run."""
    task_rows: int | None = Field(default=None, ge=2)
    """How many test rows of each task to use, chosen at random. Default: all."""
    budget: Annotated[BudgetConfig | None, MAY_CHANGE] = None
    """The most tokens or money that the run's chat requests may use. A run that needs more stops with an error,
    and goes on once you raise it."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        for name, _ in (item for item in Counter(task.name for task in self.tasks).items() if item[1] > 1):
            raise SettingError("tasks", f"has two tasks named {name}. Rename one.")
        return self

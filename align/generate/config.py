"""The recipe of the `generate` task."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from lmbase.chat.config import BudgetConfig, ChatModelConfig, as_section
from lmbase.data.config import PromptTemplating, RenderingConfig, Source, weights_of
from lmbase.rewards.config import RewardSetting
from lmbase.section import MAY_CHANGE, Place, Recipe, Section, SettingError


class PromptData(PromptTemplating, RenderingConfig):
    prompts: Annotated[Source, Place.DISK_OR_HUB, MAY_CHANGE]
    """A file, folder, glob or Hub dataset, or a list of them, in any layout that has a prompt. A row's own answer
    is not shown to the model."""
    limit: int | None = Field(default=None, gt=0)
    """Read only this many rows from the start of `prompts`, or of each source if `prompts` is a list."""
    max_length: int | None = Field(default=None, ge=8)  # type: ignore[assignment]
    """The maximum number of tokens in a prompt. A longer one is truncated, oldest text first. Default: the model's
    context length, minus room for the answer."""
    max_dropped: Annotated[float, MAY_CHANGE] = Field(default=0.25, ge=0, le=1)
    """The run stops if more than this fraction of the rows is unusable, or gets no answer from the server."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        self._refuse_unused("label_threshold", because="it belongs in the recipe that trains on the candidates")
        if weights_of(self.prompts):
            raise SettingError("prompts", "has a `weight`, which has no effect: every row is used. Remove it.")
        return self


class CandidateSampling(Section):
    n: int = Field(default=1, gt=0, le=1024)
    """How many answers (candidates) to sample for each prompt."""
    temperature: float = Field(default=1.0, ge=0)
    """The sampling temperature; 0 is greedy."""
    max_new_tokens: int = Field(default=256, gt=0)
    """The most tokens in an answer."""
    top_p: float | None = Field(default=None, gt=0, le=1)
    """Sample only from the likeliest tokens whose probabilities add up to this. Default: from all of them."""
    top_k: int | None = Field(default=None, gt=0)
    """Sample only from this many of the likeliest tokens. Default: from all of them."""

    @property
    def filters(self) -> dict[str, float]:
        return self.model_dump(include={"top_p", "top_k"}, exclude_none=True)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.n > 1 and (not self.temperature or self.top_k == 1):
            key = "top_k" if self.temperature else "temperature"
            raise SettingError(
                key, f"is greedy, so all {self.n} candidates would be equal. Raise it, or remove `n`."
            )
        if not self.temperature:
            self._refuse_unused("top_p", "top_k", because="`temperature` is 0")
        return self


class GenerateRecipe(Recipe):
    model: Annotated[str | ChatModelConfig, Place.DISK_OR_HUB]
    """A Hub name, a model folder, a training run, or a section that names a served model."""
    system_prompt: Annotated[str | None, Place.PROMPT] = None
    """A system prompt, or a .txt or .md file that holds it. It replaces any that a row has."""
    data: PromptData
    """The prompts."""
    generation: CandidateSampling = CandidateSampling()
    """How the answers are sampled. Of a local model's own generation config, only the stop tokens apply."""
    reward: RewardSetting | None = None
    """What scores each candidate: your own function as `FILE.py:NAME`, a built-in metric, a judge, a classifier,
    or a weighted list of these."""
    budget: Annotated[BudgetConfig | None, MAY_CHANGE] = None
    """The most tokens or money that the run's chat requests may use. A run that needs more stops with an error,
    and goes on once you raise it."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        model = as_section(self.model)
        for key, instead in (("max_tokens", "max_new_tokens"), ("temperature", "temperature")):
            if getattr(model, key) is not None:
                raise SettingError(f"model.{key}", f"has no effect in this task. Set `generation.{instead}`.")
        if self.system_prompt and self.data.verbatim:
            raise SettingError("system_prompt", "has no place in the plain text of `data.verbatim`. Remove one.")
        if model.base_url:
            self._check_served(model)
        return self

    def _check_served(self, model: ChatModelConfig) -> None:
        unused = {
            f"data.{key}": "a server tokenizes the prompts itself"
            for key in ("chat_template", "max_length", "verbatim", "text_tokens", "template_date")
            if getattr(self.data, key)
        }
        given = self.generation.model_dump(exclude_defaults=True)
        if not model.send_temperature and "temperature" in given:
            unused["generation.temperature"] = "`model.send_temperature` is false"
        if model.max_tokens_field == "none" and "max_new_tokens" in given:
            unused["generation.max_new_tokens"] = "`model.max_tokens_field` is none"
        for key, reason in unused.items():
            raise SettingError(key, f"has no effect, because {reason}. Remove it.")
        for key in model.extra_body.keys() & self.generation.filters.keys():
            raise SettingError(f"model.extra_body.{key}", f"is also set as `generation.{key}`. Remove one.")
        if "seed" in model.extra_body and self.generation.n > 1:
            raise SettingError("model.extra_body.seed", "would make all of a row's candidates equal. Remove it.")

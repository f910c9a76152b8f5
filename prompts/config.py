"""The recipe of the `prompts` task."""

from collections import Counter
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from lmbase.chat.config import BudgetConfig, ChatModelConfig, as_section, check_judge
from lmbase.errors import quoted
from lmbase.metrics.thresholds import ThresholdSettings
from lmbase.section import MAY_CHANGE, Place, Recipe, Section, SettingError
from lmbase.tasks.config import TaskConfig, Variables

DEFAULT_SYSTEM_PROMPT = "You are a helpful assistant."
# How many characters longer than the given prompt a candidate may be, unless `max_characters` is set.
MAX_GROWTH = 1500
_POOL_ROWS = 200
# The names of the starting and the final prompts in the results, beside those of `evaluation.compare`.
BEFORE, AFTER = "before", "after"


class TasksConfig(Section):
    source: list[TaskConfig] = Field(default_factory=list)
    """The tasks that the search learns from."""
    unseen: list[TaskConfig] = Field(default_factory=list)
    """Tasks that the search never sees. They show whether the system prompt generalizes."""


class SearchConfig(Section):
    strategy: Literal["pool", "metaspo"] | None = None
    """How to search. `pool` writes each candidate in one call, and promotes the better ones to more rows.
    `metaspo` is the paper's search. Default: `pool`, unless `selection` or `beam` is set."""
    rounds: int = Field(default=3, ge=0)
    """The number of search rounds. Each learns from the results of the earlier ones. With 0, the given prompts
    are only scored."""
    user_candidates: int = Field(default=3, ge=0)
    """New user prompts to try per task per round. 0 keeps the given user prompts."""
    system_candidates: int = Field(default=9, ge=0)
    """New system prompts to try per round. 0 keeps the given system prompt."""
    beam: int = Field(default=3, gt=0)
    """How many of the best user prompts `metaspo` and test-time adaptation keep per task."""
    examples: int = Field(default=0, ge=0)
    """How many few-shot examples to select for each source task, from its training rows and its own `examples`.
    They are used only if they raise the score. It needs the `pool` strategy."""
    rows: int = Field(default=50, ge=2)
    """How many training rows to use per task, sampled at random. If it is not set and there are fewer than four
    source tasks, `pool` shares 200 rows among them."""
    selection: Literal["race", "exhaustive"] = "race"
    """How `metaspo` compares candidates. `race` drops weak ones early (successive halving), on rows that the
    optimizer never sees. `exhaustive` scores every candidate on every training row, as the paper does."""
    max_calls: int | None = Field(default=None, gt=0)
    """The maximum number of calls to `model` during the search. Calls for the final evaluation do not count."""
    keep: list[str] = Field(default_factory=list)
    """Passages of `system_prompt` that every new system prompt must contain word for word."""
    rewrite: bool = False
    """Let the optimizer rewrite any prompt freely, even if that drops its rules. By default, a system prompt that
    has several sentences or a placeholder is only edited, and so is a user prompt of 50 words or more."""
    max_characters: int | None = Field(default=None, gt=0)
    """The maximum length of a new system prompt. Default: the length of `system_prompt` plus 1,500."""
    retries: int = Field(default=2, ge=0)
    """How many times to ask the optimizer again when its prompt is invalid, such as too long or a duplicate."""
    guided: bool | None = None
    """Help a small optimizer with short requests and prefilled replies. Default: true if it is a local model.
    A server must continue a final assistant message, as llama.cpp does."""

    @property
    def is_exhaustive(self) -> bool:
        return self.selection == "exhaustive"

    @property
    def chosen_strategy(self) -> str:
        """Setting `beam` or `selection` to its default counts too, or a sweep over it would mix strategies."""
        return self.strategy or ("metaspo" if self.model_fields_set & {"beam", "selection"} else "pool")

    def resolved(self, source_tasks: int) -> Self:
        """With the defaults that depend on other settings. One task's 50 rows would show too few failures."""
        is_free = self.rounds and self.chosen_strategy == "pool" and "rows" not in self.model_fields_set
        rows = max(self.rows, _POOL_ROWS // source_tasks) if is_free else self.rows
        return self.model_copy(update={"strategy": self.chosen_strategy, "rows": rows})

    @property
    def writes_prompts(self) -> bool:
        return bool(self.rounds and (self.user_candidates or self.system_candidates))


class EvaluationConfig(Section):
    rows: int | None = Field(default=None, ge=2)
    """How many test rows to use per task, sampled at random. Default: all."""
    compare: Annotated[dict[str, str], Place.PROMPT] = Field(default_factory=dict)
    """More system prompts to score on the same test rows, as in `{mine: Be brief., old: old.txt}`."""
    induced_prompts: int = Field(default=0, ge=0)
    """How many more user prompts to test each unseen task with. The optimizer writes each from up to 10 of the
    task's training rows."""
    adaptation_rounds: int = Field(default=0, ge=0)
    """Rounds of test-time adaptation, which tunes each unseen task's user prompt once under the starting system
    prompt and once under the new one."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        for name in self.compare.keys() & {BEFORE, AFTER}:
            raise SettingError("compare", f"has a prompt named `{name}`, which the results reserve. Rename it.")
        return self


class PromptSettings(Section):
    """The settings that a recipe and `MetaSPO` share: everything except the models and the tasks."""

    system_prompt: Annotated[str, Place.PROMPT] = DEFAULT_SYSTEM_PROMPT
    """The system prompt to start from, or a .txt or .md file that holds it. It is also the baseline in the
    results. If it is empty, no system message is sent."""
    variables: Variables | None = None
    """Values for the placeholders of the system prompts that the rows do not fill, as in `{company: Acme}`. A
    placeholder that is its own value, as in `{answer: "{answer}"}`, is sent as text."""
    search: SearchConfig = SearchConfig()
    """How new prompts are proposed and selected."""
    evaluation: EvaluationConfig = EvaluationConfig()
    """What is scored on the test rows after the search."""
    budget: Annotated[BudgetConfig | None, MAY_CHANGE] = None
    """The most tokens or money that all the calls of the run may use. The search stops while the final test still
    fits."""
    seed: int = Field(default=0, ge=0, lt=2**32)
    """Seeds the choice of rows and failures, and a local optimizer's sampling."""

    @property
    def needs_optimizer(self) -> bool:
        evaluation = self.evaluation
        return self.search.writes_prompts or bool(evaluation.induced_prompts or evaluation.adaptation_rounds)

    @property
    def system_prompts(self) -> dict[str, str]:
        """Every given system prompt, by its key."""
        others = {f"evaluation.compare.{name}": text for name, text in self.evaluation.compare.items()}
        return {"system_prompt": self.system_prompt} | others

    @model_validator(mode="before")
    @classmethod
    def _match_line_ends(cls, given: Any) -> Any:
        """A file's text has \\n at the ends of its lines, whatever a passage that was copied from it has."""
        search = given.get("search") if isinstance(given, dict) else None
        if not isinstance(search, dict) or "\r" in str(given.get("system_prompt")):
            return given
        if not isinstance(keep := search.get("keep"), list):
            return given
        keep = [passage.replace("\r\n", "\n") if isinstance(passage, str) else passage for passage in keep]
        return given | {"search": search | {"keep": keep}}

    def check_tasks(self, source: Sequence[str], unseen: Sequence[str]) -> None:
        """Takes the names of the tasks."""
        if not source and not unseen:
            raise SettingError("tasks", "is empty. Add a task under `source`.")
        if both := sorted(set(source) & set(unseen)):
            raise SettingError("tasks", f"has {both[0]} under both `source` and `unseen`. Remove or rename one.")
        if twice := [name for name, count in Counter([*source, *unseen]).items() if count > 1]:
            raise SettingError("tasks", f"has two tasks named {twice[0]}. Rename one.")
        if self.search.rounds and not source:
            raise SettingError(
                "tasks.source", "is empty. Add a task, or set `search.rounds: 0` to skip the search."
            )
        for key in ("induced_prompts", "adaptation_rounds"):
            if getattr(self.evaluation, key) and not unseen:
                raise SettingError(
                    f"evaluation.{key}", "has no effect, because `tasks.unseen` is empty. Remove it."
                )

    @model_validator(mode="after")
    def _check_settings(self) -> Self:
        search = self.search
        if search.examples and search.chosen_strategy != "pool":
            raise SettingError("search.examples", "needs the `pool` strategy. Set `search.strategy: pool`.")
        if search.rounds and not search.writes_prompts and not search.examples:
            raise SettingError("search", "asks for no new prompts. To only score the given ones, set `rounds: 0`.")
        if self.evaluation.adaptation_rounds and not search.user_candidates:
            raise SettingError("evaluation.adaptation_rounds", "needs `search.user_candidates` above 0.")
        for passage in search.keep:
            if not passage.strip() or passage.strip() not in self.system_prompt:
                problem = f"has {quoted(passage, 60)}, which is not in `system_prompt`. Copy the passage exactly."
                raise SettingError("search.keep", problem)
        if search.max_characters and len(self.system_prompt) > search.max_characters:
            problem = f"is less than the {len(self.system_prompt)} characters of `system_prompt`. Raise it."
            raise SettingError("search.max_characters", problem)
        for key, because in self._unused_search_keys().items():
            if getattr(search, key) != getattr(SearchConfig(), key):
                raise SettingError(f"search.{key}", f"has no effect, because {because}. Remove it.")
        return self

    def _unused_search_keys(self) -> dict[str, str]:
        """Each key that has no effect, and why. Adaptation and induction read some even with `rounds: 0`."""
        system_keys = ["keep", "max_characters"]
        search, adapts = self.search, self.evaluation.adaptation_rounds
        unused: dict[str, str] = {}
        if search.chosen_strategy == "pool":
            unused |= dict.fromkeys(["selection"] + ["beam"] * (not adapts), "`strategy` is pool")
        if not search.rounds:
            keys = [*system_keys, "system_candidates", "max_calls", "examples"]
            keys += [] if adapts else ["user_candidates", "beam", "rewrite"]
            keys += [] if self.needs_optimizer else ["rows", "selection", "retries", "guided"]
            return unused | dict.fromkeys(keys, "`rounds` is 0")
        if not self.needs_optimizer:
            unused |= dict.fromkeys(["rounds", "retries", "guided", "rewrite"], "no prompts are written")
        return unused | (
            {} if search.system_candidates else dict.fromkeys(system_keys, "`system_candidates` is 0")
        )


class PromptsRecipe(ThresholdSettings, PromptSettings, Recipe):
    model: Annotated[str | ChatModelConfig, Place.DISK_OR_HUB]
    """The model that answers the tasks: a Hub name, a model folder, a training run, or a model section."""
    optimizer_model: Annotated[str | ChatModelConfig | None, Place.DISK_OR_HUB] = None
    """The model that reads failures and writes new prompts. It is required unless prompts are only scored."""
    judge_model: Annotated[str | ChatModelConfig | None, Place.DISK_OR_HUB] = None
    """The model that grades replies for the `judge` metric. Default: the optimizer."""
    other_models: Annotated[list[str | ChatModelConfig], Place.DISK_OR_HUB] = Field(default_factory=list)
    """More models to score every system prompt with, on the same test rows. They take no part in the search. Their
    `max_tokens` and `temperature` default to those of `model`."""
    tasks: TasksConfig
    """The tasks to learn from and to test on."""
    cache: Annotated[str | None, Place.DISK, MAY_CHANGE] = None
    """The file that caches model replies, which runs can share. Default: `replies.sqlite` in the run folder."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        tasks = self.tasks
        self.check_tasks([task.name for task in tasks.source], [task.name for task in tasks.unseen])
        check_judge("judge_model", self.judge_model)
        models = [as_section(model) for model in (self.model, *self.other_models)]
        for index in (index for index, model in enumerate(models[1:]) if model in models[: index + 1]):
            raise SettingError(f"other_models.{index}", "is a model that the recipe already tests. Remove it.")
        if self.optimizer_model is None and self.needs_optimizer:
            raise SettingError(
                "optimizer_model", "is missing. Add it, or set `search.rounds: 0` to skip the search."
            )
        if any(task.rubric for task in tasks.source + tasks.unseen):
            self.check_judged(is_judged=True)
        return self

    def check_judged(self, *, is_judged: bool) -> None:
        """A rubric can also be in a task's rows, so whether any is judged is known only once they are read."""
        if not is_judged:
            self._refuse_unused("judge_model", because="no task has a `rubric`")
        if not self.needs_optimizer and (self.judge_model or not is_judged):
            because = "no prompts are written" if self.search.rounds else "`search.rounds` is 0"
            self._refuse_unused("optimizer_model", because=because)
        if is_judged and self.optimizer_model is None and self.judge_model is None:
            raise SettingError("judge_model", "is missing, but a task has a `rubric`. Add a model to grade it.")

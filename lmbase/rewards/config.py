"""A recipe's `reward`: a function, a built-in metric, a judge, a classifier, or a weighted list of these."""

from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, WrapValidator, model_validator

from lmbase.chat.config import ChatModelConfig, check_judge
from lmbase.errors import suggest
from lmbase.rewards.naming import is_function, keeping_functions
from lmbase.section import Place, Section, SettingError
from lmbase.tasks.config import METRIC_OF_SETTING, LabelText, check_pattern
from lmbase.tasks.metrics import TASK_METRICS

_KINDS = ("function", "metric", "judge", "classifier")
_KEYS_OF = {
    "metric": ("labels", *METRIC_OF_SETTING),
    "judge": ("rubric",),
    "classifier": ("label", "revision"),
}
_NOT_PER_REPLY = {
    "judge": "which needs a model and a rubric. Write `{judge: MODEL, rubric: ...}`.",
    "macro_f1": "which scores a whole set of replies and not each one. Use `label`.",
}
_METRICS = [name for name in TASK_METRICS if name not in _NOT_PER_REPLY]


def _check_metric(key: str, name: str) -> None:
    if name in _NOT_PER_REPLY:
        raise SettingError(key, f"is `{name}`, {_NOT_PER_REPLY[name]}")
    if name.endswith(".py"):
        raise SettingError(key, f"names a file, but not a function in it. Write `{name}:FUNCTION`.")
    if name not in _METRICS:
        raise SettingError(
            key,
            f"is {name!r}, which is neither a function such as `checks.py:executes` nor a built-in metric."
            + (suggest(name, _METRICS) or f" The metrics are: {', '.join(_METRICS)}."),
        )


class RewardPart(Section):
    function: Annotated[str | None, WrapValidator(keeping_functions), Place.CODE] = None
    """Your own function, as `FILE.py:NAME`. Give exactly one of `function`, `metric`, `judge` and `classifier`."""
    metric: str | None = None
    """A built-in metric, such as `exact` or `number`, which compares the reply with the row's own answer."""
    judge: Annotated[str | ChatModelConfig | None, Place.DISK_OR_HUB] = None
    """A chat model, local or served, that grades each reply by `rubric`, from 0 to 1."""
    classifier: Annotated[str | None, Place.DISK_OR_HUB] = None
    """A reward model with one output, or a text classifier with several, as a Hub name or a folder."""
    weight: float = 1.0
    """What this part is multiplied by in the sum. A negative weight makes it a penalty."""
    rubric: str | None = Field(default=None, min_length=1)
    """What the judge should look for in a reply."""
    label: LabelText | None = None
    """For a classifier with several outputs: the class whose probability is the reward."""
    revision: str | None = None
    """A branch, tag or commit of a classifier on the Hub. The run records the commit that it read."""
    labels: list[LabelText] | None = Field(default=None, min_length=2)
    """The possible answers of the `label` metric. Default: the distinct answers of the rows."""
    fields: list[str] | None = Field(default=None, min_length=1)
    """The fields that the `json_fields` metric compares. Default: all of them."""
    json_schema: Annotated[str | dict[str, Any] | None, Place.DISK] = None
    """The JSON Schema that the `json_schema` metric validates replies against, or a JSON file that holds it."""
    pattern: str | None = Field(default=None, min_length=1)
    """The regular expression of the `regex` metric. A reply to a row without an answer only has to match it."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        kinds = [kind for kind in _KINDS if getattr(self, kind) is not None]
        if not kinds:
            raise SettingError("", "needs one of `function`, `metric`, `judge` and `classifier`. Add one.")
        if len(kinds) > 1:
            raise SettingError(kinds[1], f"is given with `{kinds[0]}`. Make each an item of a list.")
        for kind in _KEYS_OF.keys() - set(kinds):
            self._refuse_unused(*_KEYS_OF[kind], because=f"there is no `{kind}`")
        if self.function is not None and not is_function(self.function):
            raise SettingError("function", f"is {self.function!r}. Write it as FILE.py:NAME.")
        if self.judge is not None and not self.rubric:
            raise SettingError("judge", "needs a `rubric`. Add one that says what to look for.")
        check_judge("judge", self.judge)
        if self.metric is not None:
            self._check_settings(self.metric)
        return self

    def _check_settings(self, name: str) -> None:
        if is_function(name):
            raise SettingError("metric", "names a function. Write it as `function`.")
        _check_metric("metric", name)
        taken = (*TASK_METRICS[name].settings, *["labels"] * TASK_METRICS[name].has_labels)
        self._refuse_unused(*(k for k in _KEYS_OF["metric"] if k not in taken), because=f"the metric is {name}")
        if name == "json_schema" and self.json_schema is None:
            raise SettingError("metric", "is `json_schema`, which needs a schema. Add it as `json_schema`.")
        check_pattern(self.pattern)


def _checked(item: "str | RewardPart") -> "str | RewardPart":
    if isinstance(item, str) and not is_function(item):
        _check_metric("", item)
        if item == "json_schema":
            raise SettingError("", "needs a schema. Write `{metric: json_schema, json_schema: FILE}`.")
    return item


def _not_empty(items: list[Any]) -> list[Any]:
    if not items:
        raise SettingError("", "is empty. Name a function, a metric, a judge or a classifier.")
    return items


_Item = Annotated[str | RewardPart, AfterValidator(_checked), WrapValidator(keeping_functions), Place.CODE]
RewardSetting = _Item | Annotated[list[_Item], AfterValidator(_not_empty)]


def parts_of(setting: RewardSetting) -> list[RewardPart]:
    """Every part as a section. Plain text is short for a `function` or a `metric`."""
    return [
        RewardPart.model_validate({"function" if is_function(item) else "metric": item})
        if isinstance(item, str)
        else item
        for item in (setting if isinstance(setting, list) else [setting])
    ]

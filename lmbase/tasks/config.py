"""The recipe section that describes a task."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, WrapValidator, model_validator

from lmbase.rewards.naming import FUNCTION_PATTERN, is_function, keeping_functions
from lmbase.section import MAY_CHANGE, Place, Section, SettingError
from lmbase.tasks.metrics import TASK_METRICS
from lmbase.tasks.structured import patterns

LabelText = Annotated[str, BeforeValidator(lambda label: json.dumps(label) if isinstance(label, int) else label)]
_MetricName = Literal[tuple(TASK_METRICS)]  # type: ignore[valid-type]
_Function = Annotated[str, Field(pattern=FUNCTION_PATTERN)]
Variables = dict[str, str | int | float | bool]
METRIC_OF_SETTING = {key: name for name, metric in TASK_METRICS.items() for key in metric.settings}


def check_pattern(pattern: str | None) -> None:
    try:
        patterns.compiled(pattern or "")
    except ValueError as error:
        raise SettingError("pattern", f"is not a usable regular expression: {error}.") from error


class TaskConfig(Section):
    name: str = Field(min_length=1)
    """The task's name in the results."""
    train: Annotated[str | None, Place.DISK, MAY_CHANGE] = None
    """The file of rows that a prompt search learns from, each with an `input` and a `target`."""
    test: Annotated[str | None, Place.DISK, MAY_CHANGE] = None
    """The file of rows that scores are reported on. Default: the `test` list inside the `train` file if it has
    one, and otherwise a third of the `train` rows."""
    prompt: str | list[str] = Field(default="{input}", min_length=1)
    """The user prompt template, or a list of them. `{input}`, and any other field's name in braces, is replaced
    with that field of the row. In a conversation, it makes the last user turn, whose text is `{input}`."""
    examples: Annotated[str | list[dict[str, Any]] | None, Place.DISK, MAY_CHANGE] = None
    """Few-shot examples, as a file or a list of rows. Each is sent as a user and an assistant turn before every
    row, and is never itself a training or test row."""
    tools: Annotated[str | list[dict[str, Any]] | None, Place.DISK, MAY_CHANGE] = None
    """The definitions of the tools that the model may call, as a file or a list. A row's own `tools` replace
    them."""
    columns: dict[Literal["input", "target"], str] = Field(default_factory=dict)
    """Maps `input` and `target` to the file's own column names, as in `{input: review}`."""
    metric: Annotated[_MetricName | _Function | None, WrapValidator(keeping_functions), Place.CODE] = None  # type: ignore[valid-type]
    """How replies are scored: a built-in metric, or your own function as `FILE.py:NAME`. Default: the metric that
    takes the task's `rubric`, `labels`, `fields`, `json_schema` or `pattern`, and otherwise inferred from the
    targets."""
    labels: list[LabelText] | dict[LabelText, LabelText] | None = Field(default=None, min_length=2)
    """A list of the possible answers, or a map from coded targets to words, as in `{0: bad, 1: good}`. Default:
    the distinct targets."""
    rubric: str | None = Field(default=None, min_length=1)
    """What the `judge` metric should look for in a reply. A row's own `rubric` replaces it."""
    fields: list[str] | None = Field(default=None, min_length=1)
    """The fields that the `json_fields` metric compares, as in `[name, address.city]`. Default: all of them."""
    json_schema: Annotated[str | dict[str, Any] | None, Place.DISK, MAY_CHANGE] = None
    """The JSON Schema that the `json_schema` metric validates replies against, or a JSON file that holds it."""
    pattern: str | None = Field(default=None, min_length=1)
    """The regular expression of the `regex` metric. Its first group, or else its whole match, is the answer that
    is compared with the target. If the rows have no targets, a reply only has to match. Default: each row's target
    is a regular expression."""
    scoring: Literal["generate", "likelihood"] = "generate"
    """`generate` parses the answer from a generated reply. `likelihood` takes the most probable label instead,
    and needs a local model."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.train is None and self.test is None:
            raise SettingError("train", "is missing. Give a file of rows as `train`, `test` or both.")
        if is_function(self.metric):
            self._refuse_unused(
                "labels", "rubric", "scoring", *METRIC_OF_SETTING, because="`metric` is a function"
            )
            return self
        if self.metric == "json_schema" and self.json_schema is None:
            raise SettingError("metric", "is `json_schema`, which needs a schema. Add it as `json_schema`.")
        if self.metric not in (None, "judge"):
            self._refuse_unused("rubric", because=f"`metric` is {self.metric}")
        if metric := self.chosen_metric:
            unused = [key for key in METRIC_OF_SETTING if key not in TASK_METRICS[metric].settings]
            unused += [] if TASK_METRICS[metric].has_labels else ["labels", "scoring"]
            self._refuse_unused(*unused, because=f"the metric is {metric}")
        check_pattern(self.pattern)
        return self

    @property
    def prompts(self) -> list[str]:
        return list(dict.fromkeys([self.prompt] if isinstance(self.prompt, str) else self.prompt))

    @property
    def chosen_metric(self) -> str | None:
        """The metric that the task names, or that one of its settings implies."""
        implied = (name for key, name in METRIC_OF_SETTING.items() if getattr(self, key) is not None)
        return self.metric or ("judge" if self.rubric else next(implied, None))

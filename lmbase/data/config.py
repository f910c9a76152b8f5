"""The `data` section of a recipe."""

from datetime import date
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from lmbase.section import MAY_CHANGE, Place, Section, SettingError

Column = Literal[
    "prompt",
    "completion",
    "chosen",
    "rejected",
    "messages",
    "system",
    "instruction",
    "input",
    "output",
    "history",
    "text",
    "thinking",
    "tools",
    "candidates",
    "scores",
    "ranks",
    "votes",
    "comparisons",
    "label",
    "ignore",
]
Columns = dict[Column, str | list[str]]
_MAY_BE_LISTS = ("candidates", "scores", "ranks", "votes", "comparisons", "ignore")


def named_in(theirs: str | list[str]) -> list[str]:
    return [theirs] if isinstance(theirs, str) else theirs


def _check_columns(columns: Columns) -> None:
    for ours, theirs in columns.items():
        if isinstance(theirs, list) and ours not in _MAY_BE_LISTS:
            raise SettingError(f"columns.{ours}", f"takes one field. Only {', '.join(_MAY_BE_LISTS)} take a list.")
    named = [name for theirs in columns.values() for name in named_in(theirs)]
    if len(set(named)) < len(named):
        raise SettingError("columns", "uses one field of the file twice. Map each name to a different field.")


class HubData(Section):
    """A split of a dataset on the Hugging Face Hub."""

    dataset: Annotated[str, Place.DISK_OR_HUB]
    """The name of a Hub dataset, as `owner/name`. In a list of sources, it may also be a file, folder or glob."""
    split: str | None = None
    """The split to read. Default: `train` for training data and `test` for evaluation data."""
    config: str | None = None
    """The dataset's configuration (subset), if it has several."""
    revision: str | None = None
    """A branch, tag or commit. The run records the commit that it read."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if Path(self.dataset).is_absolute() and self.split is None:
            raise SettingError("dataset", "is a local path. Give the path alone, as in `train: rows.jsonl`.")
        return self


class Part(HubData):
    """One source in a list of them."""

    weight: float | None = Field(default=None, ge=0)
    """In a list: this source's relative share of the training rows. Without weights, each row is used once."""
    columns: Columns | None = None
    """In a list: the field names of this source. They replace `data.columns` for it."""
    sample_by: Literal["line", "paragraph", "document"] | None = None
    """In a list: what one row of a plain-text file is. Default: a `line` of `.txt`, and a whole `.md` file."""

    @property
    def source(self) -> str | HubData:
        is_on_disk = Path(self.dataset).is_absolute()
        return self.dataset if is_on_disk else HubData(**self.model_dump(include=set(HubData.model_fields)))

    @model_validator(mode="after")
    def _check(self) -> Self:
        _check_columns(self.columns or {})
        if isinstance(self.source, str):
            self._refuse_unused("split", "config", "revision", because="`dataset` is a local path")
        else:
            self._refuse_unused("sample_by", because="`dataset` is not a local file")
        return self


Source = str | Annotated[list[Part], Field(min_length=1)] | HubData


def weights_of(source: Source | None) -> list[float]:
    return [part.weight for part in source if part.weight is not None] if isinstance(source, list) else []


class RenderingConfig(Section):
    """How rows become tokens."""

    columns: Columns = Field(default_factory=dict)
    """Maps Trimtab's field names to the names in your file, as in `{prompt: question}`. `ignore` lists fields that
    must not be read."""
    label_threshold: float | None = Field(default=None, allow_inf_nan=False)
    """For `task: kto`, where the labels are ratings: an answer is good if its rating is at least this. On the
    output of `task: generate`, `sft` and `bpo` take it too, and drop each row whose best score is lower."""
    max_length: int = Field(default=1024, ge=8)
    """The maximum number of tokens in a prompt plus its answer. Longer rows are truncated, oldest text first."""
    max_dropped: Annotated[float, MAY_CHANGE] = Field(default=0.25, ge=0, le=1)
    """The run stops if more than this fraction of the rows has to be dropped as unusable."""
    verbatim: bool = False
    """Use plain-text rows exactly as written: apply no chat template, and allow special tokens in them."""
    chat_template: Annotated[str | None, Place.DISK_OR_HUB, MAY_CHANGE] = None
    """A chat template to use instead of the model's own: a Jinja file, or the name of a model that has one."""
    text_tokens: list[str] | None = Field(default=None, min_length=1)
    """Special tokens of your own that rows may contain, such as `<glad>`. They are trained on, and saved as
    ordinary tokens, so that they appear in the model's answers."""
    template_date: Annotated[str | None, MAY_CHANGE] = None
    """The date that the chat template prints, if it prints one, as `2026-01-31`. Default: the day on which the run
    began."""

    @model_validator(mode="after")
    def _check_rendering(self) -> Self:
        try:
            date.fromisoformat(self.template_date or "2026-01-31")
        except ValueError as error:
            raise SettingError("template_date", "is not a date. Write it as `2026-01-31`.") from error
        _check_columns(self.columns)
        return self


class PromptTemplating(Section):
    """For the `data` section of a task that reads only prompts."""

    prompt_template: str | None = Field(default=None, min_length=1)
    """Builds each prompt from the row's fields, which go in braces, as in `"Review: {input} Is it positive?"`."""


class CorpusConfig(RenderingConfig):
    train: Annotated[Source, Place.DISK_OR_HUB, MAY_CHANGE]
    """A file, folder, glob or Hub dataset, or a list of them. The layout is detected from the field names."""
    limit: int | None = Field(default=None, gt=0)
    """Read only this many rows from the start of `train`, or of each source if `train` is a list."""


class DataConfig(CorpusConfig):
    eval: Annotated[Source | None, Place.DISK_OR_HUB, MAY_CHANGE] = None
    """The held-out data. By default it is split off `train`, so that no prompt is in both splits."""
    eval_limit: int | None = Field(default=None, gt=0)
    """Read only this many rows of `eval`. Without `eval`, hold out at most about this many rows of `train`.
    Default: 1,000 rows, unless `eval` or `eval_fraction` is set."""
    eval_fraction: float = Field(default=0.1, ge=0, lt=1)
    """The fraction of prompts to hold out when there is no `eval`. Set it to 0 to train on every row."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.eval is not None:
            self._refuse_unused("eval_fraction", because="`eval` gives the held-out rows")
        elif self.eval_fraction == 0:
            self._refuse_unused("eval_limit", because="no rows are held out")
        if weights_of(self.eval):
            raise SettingError("eval", "has a `weight`, which has no effect: every row is evaluated. Remove it.")
        if isinstance(self.train, list) and (weights := weights_of(self.train)):
            if len(weights) < len(self.train):
                raise SettingError("train", "gives a `weight` to only some sources. Give one to each, or to none.")
            if not any(weights):
                raise SettingError("train", "gives every source a `weight` of 0. Make at least one positive.")
        return self

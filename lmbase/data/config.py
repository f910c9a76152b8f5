"""The `data` section of a recipe."""

from typing import Annotated, Literal, Self, get_args

from pydantic import Field, model_validator

from lmbase.section import Place, Section, SettingError

Column = Literal[
    "prompt", "completion", "chosen", "rejected", "messages", "system", "instruction", "input", "output"
]
COLUMNS: tuple[str, ...] = get_args(Column)


class HubData(Section):
    """A split of a data set on the Hugging Face Hub."""

    dataset: str
    """The data set's name, as `owner/name`."""
    split: str | None = None
    """Default: `train` for training and `test` for evaluation."""
    config: str | None = None
    """The subset, where the data set has several."""
    revision: str | None = None
    """A branch, tag or commit. The run records the commit that it read."""


class CorpusConfig(Section):
    train: Annotated[str | HubData, Place.DISK_OR_HUB]
    """A JSONL, JSON, CSV or Parquet file, or a hub data set. The layout is recognised from its fields."""
    columns: dict[Column, str] = Field(default_factory=dict)
    """Trimtab's name for a field, then the file's, as in `{prompt: question}`."""
    limit: int | None = Field(default=None, gt=0)
    """Read only the first rows of `train`."""
    max_length: int = Field(default=1024, ge=8)
    """The most tokens in a prompt with its answer. Longer rows lose their oldest text first."""
    max_dropped: float = Field(default=0.25, ge=0, le=1)
    """The run stops if more than this share of a file's rows cannot be used."""
    verbatim: bool = False
    """Train on plain-text prompts and answers as they are, without wrapping them in chat turns."""
    chat_template: Annotated[str | None, Place.DISK_OR_HUB] = None
    """A Jinja file, or a model whose chat template replaces this model's."""

    @model_validator(mode="after")
    def _check_columns(self) -> Self:
        if len(set(self.columns.values())) < len(self.columns):
            raise SettingError("columns", "uses one field of the file twice. Give each name its own field.")
        return self


class DataConfig(CorpusConfig):
    eval: Annotated[str | HubData | None, Place.DISK_OR_HUB] = None
    """Held-out rows. Absent: they are split off the training rows, with no prompt on both sides."""
    eval_limit: int | None = Field(default=None, gt=0)
    """Read only the first rows of `eval`, or split off about this many at most."""
    eval_fraction: float = Field(default=0.1, ge=0, lt=1)
    """The share of prompts split off when there is no `eval`. 0 trains on every row."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.eval is not None:
            self._refuse_idle("eval_fraction", because="`eval` gives the held-out rows")
        elif self.eval_fraction == 0:
            self._refuse_idle("eval_limit", because="no rows are held out")
        return self

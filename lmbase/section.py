"""The base of every recipe section."""

from enum import Enum, auto
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, SerializerFunctionWrapHandler, ValidationError, model_serializer

from lmbase.chat.credentials import without_secrets


class Place(Enum):
    """Marks a field that names something on disk, so that the recipe loader makes it absolute."""

    DISK = auto()
    DISK_OR_HUB = auto()
    CODE = auto()  # only where the value has the form FILE.py:NAME
    PROMPT = auto()  # a prompt, or a mapping of them. The loader replaces the name of a file with its text.


# Marks a field that may differ when a run resumes, because it leaves the result as it is (up to rounding) or only
# adds to it. A data source has it too, because rows are compared by their content.
MAY_CHANGE = object()


class SettingError(ValueError):
    """Raised by a section's validator to blame one key, given relative to that section, or "" for itself."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(f"`{key}` {problem}")
        self.key, self.problem = key, problem


class Section(BaseModel):
    """Typed, frozen, and closed to unknown keys. A field's docstring is its entry in the reference."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        strict=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        defer_build=True,
    )

    def _refuse_unused(self, *keys: str, because: str) -> None:
        for key in keys:
            if getattr(self, key) != type(self).model_fields[key].get_default(call_default_factory=True):
                raise SettingError(key, f"has no effect, because {because}. Remove it.")


class Recipe(Section):
    task: str
    """The kind of job, such as `sft` or `bpo`. It decides which other keys the recipe takes."""
    output: Annotated[str, Place.DISK, MAY_CHANGE]
    """The folder that the run writes to. Default for a recipe file called `NAME.yaml`: `runs/NAME`."""
    seed: int = Field(default=0, ge=0, lt=2**32)
    """The seed for everything random, such as the held-out split, the order of rows and LoRA's initial weights."""

    @model_serializer(mode="wrap")
    def _dump_without_secrets(self, dump: SerializerFunctionWrapHandler) -> Any:
        """A dumped recipe is stored and shown. That includes the recipes inside a pipeline or a sweep."""
        return without_secrets(dump(self))


def complaint(error: ValidationError | SettingError) -> str:
    """The message for settings passed from Python. It quotes no value, because a value may be an API key."""
    if isinstance(error, SettingError):
        return str(error)
    details = error.errors()[0]
    # Between the keys, `loc` names the branches of unions, such as `literal['a','b']`.
    key = ".".join(part for part in map(str, details["loc"]) if not part.startswith("literal["))
    if isinstance(cause := details.get("ctx", {}).get("error"), SettingError):
        return f"`{f'{key}.{cause.key}'.strip('.')}` {cause.problem}"
    return f"`{key}` " + (
        "is not a setting." if details["type"] == "extra_forbidden" else f"is wrong: {details['msg']}."
    )

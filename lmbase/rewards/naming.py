"""How a recipe names one of the user's functions. Nothing here reads or executes it."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import PurePath
from typing import Any, Self

from pydantic import ValidatorFunctionWrapHandler

FROM_PYTHON = "python:"
_IN_FILE = re.compile(r"(.+\.py):(\w+)")
FUNCTION_PATTERN = rf"^({_IN_FILE.pattern}|{FROM_PYTHON}.*)$"


class PassedFunction(str):
    """A function that was passed from Python. In a recipe it is the text `python:NAME`, and is stored as that."""

    function: Callable[..., Any]

    def __new__(cls, function: Callable[..., Any]) -> Self:
        named: Any = function.func if isinstance(function, partial) else function
        self = super().__new__(cls, FROM_PYTHON + getattr(named, "__name__", type(named).__name__).strip("<>"))
        self.function = function
        return self

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process gets only the text. It has its own copy of the function."""
        return str, (str(self),)


def keeping_functions(value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    """A validator for a key that takes text or a function."""
    if isinstance(value, PassedFunction):
        return value
    return PassedFunction(value) if callable(value) else validate(value)


def file_and_name(text: str) -> tuple[str, str] | None:
    """The two parts of `FILE.py:NAME`, or None for any other text."""
    return (found[1], found[2]) if (found := _IN_FILE.fullmatch(text)) else None


def is_function(text: str | None) -> bool:
    return bool(text and (file_and_name(text) or text.startswith(FROM_PYTHON)))


def short_name(text: str) -> str:
    """`checks.py:executes`, without its folder. For a function from Python, its name."""
    parts = file_and_name(text)
    return f"{PurePath(parts[0]).name}:{parts[1]}" if parts else text.removeprefix(FROM_PYTHON)

"""The errors that Trimtab shows as one message, without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """A mistake in a recipe, an argument or a data file. The message says what, where, and the fix."""


class TrainingError(RuntimeError):
    """A guard stopped training, because going on would have given a wrong model."""


class ServerError(OSError):
    """A model's server failed, also when tried again. The replies that it gave until then are kept."""


class RowError(InputError):
    """One row cannot be used. It is dropped, and the message is its reason in the ledger."""


class LeftOut(RowError):
    """A row that itself says not to learn from it, such as a tie. It is no fault of the file."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence to append that names the closest choice, or "" if none is close."""
    close = get_close_matches(word.lower(), list(choices), n=1)
    return f" Did you mean `{close[0]}`?" if close else ""


def first_line(error: BaseException) -> str:
    """What a library's error says, short enough to quote."""
    return (str(error).strip() or type(error).__name__).splitlines()[0]


def quoted(value: object, most: int) -> str:
    """Its `repr` in at most that many characters, which shows where it was cut."""
    text = repr(value)
    return text if len(text) <= most else f"{text[: most - 2]}…{text[-1]}"

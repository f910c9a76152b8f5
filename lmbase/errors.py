"""The errors that Trimtab shows as one message, without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """A mistake in a recipe, an argument or a data file. The message says what, where, and the fix."""


class UserCodeError(InputError):
    """One of the user's own functions failed. A run that this stopped may go on after the file was changed."""


class TrainingError(RuntimeError):
    """A guard stopped training, because going on would have given a wrong model."""


class ServerError(OSError):
    """A model's server failed, even after retries. The replies received so far are kept."""


class RowError(InputError):
    """One row cannot be used. It is dropped, and the message is its reason in the data report."""


class LeftOut(RowError):
    """A valid row that has nothing to teach, such as a tie. It does not count toward `max_dropped`."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence to append that names the closest choice, or "" if none is close."""
    close = get_close_matches(word.lower(), list(choices), n=1)
    return f" Did you mean `{close[0]}`?" if close else ""


def first_line(error: BaseException) -> str:
    """What a library's error says, short enough to quote."""
    return (str(error).strip() or type(error).__name__).splitlines()[0]


def quoted(value: object, most: int) -> str:
    """The value's `repr` in at most `most` characters, with an ellipsis if it was truncated."""
    text = repr(value)
    return text if len(text) <= most else f"{text[: most - 2]}…{text[-1]}"

"""Calls one of the user's functions on replies, and checks what it returns.

`f(reply, row)` is called once for each reply. A function with a `completions` parameter is called once for a
batch, with the keyword arguments of TRL's `GRPOTrainer._calculate_rewards`.
"""

import asyncio
import inspect
import math
import threading
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from copy import deepcopy
from decimal import Decimal
from functools import cache
from numbers import Real
from pathlib import Path
from typing import Any

from lmbase.chat.requests import well_formed
from lmbase.data.messages import Chat, turn
from lmbase.data.records import where
from lmbase.errors import InputError, UserCodeError, quoted, suggest
from lmbase.rewards.importing import beside, file_digests, function_digest, import_file, user_traceback
from lmbase.rewards.naming import PassedFunction, file_and_name, short_name
from lmbase.rewards.rollouts import Rollout, Scored

_NOT_COLUMNS = ("prompt", "completion", "completion_ids")
_OUTSIDE_TRAINING = {
    "trainer_state": None,
    "log_extra": lambda *_, **__: None,
    "log_metric": lambda *_, **__: None,
}
_FORMS = "Write it as `def {0}(reply, row)`, or as TRL's `def {0}(completions, **kwargs)`."
_MOST_LINES = 5


class UserFunction:
    """Creating one executes the file, and checks the function's signature."""

    def __init__(self, named: str) -> None:
        self.label, self.file = short_name(named), None
        self.name = self.label.rpartition(":")[2]
        if isinstance(named, PassedFunction):
            self._function, self.digests = named.function, {str(named): function_digest(named.function)}
        elif parts := file_and_name(named):
            self.file = _found(Path(parts[0]).expanduser().absolute(), self.label)
            self.digests = file_digests(self.file)
            self._function = _function_in(vars(import_file(self.file, self.digests)), self.name, self.file)
        else:
            raise InputError(
                f"`{named}` stands for a function that was passed from Python. Pass the function again, or put it "
                "in a file and name it as FILE.py:NAME."
            )
        self._parameters = self._checked_parameters()
        self.takes_batches = "completions" in self._parameters

    @property
    def notes(self) -> list[str]:
        return [f"Executing your code in {self.file}, for the function `{self.name}`"] if self.file else []

    @property
    def identity(self) -> str:
        """The same for the same code, wherever its file is."""
        return f"{self.name} {' '.join(sorted(self.digests.values()))}"

    def _checked_parameters(self) -> Mapping[str, inspect.Parameter]:
        try:
            signature = inspect.signature(self._function)
        except ValueError:  # Some functions that are written in C have none.
            return {}
        parameters = signature.parameters
        if "completions" in parameters:
            is_usable = all(own.kind is not own.POSITIONAL_ONLY for own in parameters.values())
        else:
            try:
                signature.bind("", {})
                is_usable = list(parameters)[:1] != ["row"]
            except TypeError:
                is_usable = False
        if not is_usable:
            shown = signature.replace(return_annotation=signature.empty)
            raise UserCodeError(f"The function {self.label} takes {shown}. {_FORMS.format(self.name)}")
        return parameters

    def _required(self) -> list[str]:
        named = (own for own in self._parameters.values() if own.kind not in (own.VAR_KEYWORD, own.VAR_POSITIONAL))
        return [own.name for own in named if own.default is own.empty]

    def check(self, rows: Sequence[Rollout]) -> None:
        """A function in TRL's style names the columns that it needs."""
        columns = _columns(rows)
        given = {"prompts", "completions", "completion_ids", *_OUTSIDE_TRAINING, *columns}
        for name in self._required() if self.takes_batches and rows else ():
            if name not in given:
                raise UserCodeError(
                    f"The function {self.label} takes `{name}`, but the rows have no such column."
                    f"{suggest(name, given)} It can take `prompts`, `completions`, `completion_ids` and the rows' "
                    f"other columns: {', '.join(columns) or 'there are none'}."
                )

    def scores(self, rollouts: Sequence[Rollout], cache: Path | None = None, **trl_arguments: Any) -> list[Scored]:
        if not self.takes_batches:
            return [self._scored(self._call([r], r.reply, deepcopy(r.record.fields)), r) for r in rollouts]
        if not rollouts:
            return []
        results = self._call(rollouts, **self._batch(rollouts, trl_arguments))
        if not isinstance(results, list) or len(results) != len(rollouts):
            found = f"{len(results):,} values" if isinstance(results, list) else quoted(results, 60)
            raise UserCodeError(
                f"The function {self.label} returned {found} for {len(rollouts):,} completions, of "
                f"{_lines(rollouts)}. Return a list with one number for each completion."
            )
        pairs = zip(results, rollouts, strict=True)
        return [Scored(None) if result is None else self._scored(result, rollout) for result, rollout in pairs]

    def _batch(self, rollouts: Sequence[Rollout], trl_arguments: Mapping[str, Any]) -> dict[str, Any]:
        # As in a `datasets.Dataset`, a row that lacks a column has None in it.
        columns = dict.fromkeys([*_columns(rollouts), *self._required()])
        arguments: dict[str, Any] = {key: [deepcopy(_fields(r).get(key)) for r in rollouts] for key in columns}
        arguments |= {**_OUTSIDE_TRAINING, **trl_arguments}
        arguments["prompts"] = [deepcopy(r.example.prompt) for r in rollouts]
        arguments["completions"] = [
            [turn("assistant", r.reply)] if isinstance(r.example, Chat) else r.reply for r in rollouts
        ]
        if all(len(r.ids) or not r.reply for r in rollouts):
            arguments["completion_ids"] = [list(map(int, r.ids)) for r in rollouts]
        elif "completion_ids" in self._required():
            raise UserCodeError(
                f"The function {self.label} takes `completion_ids`, but these replies came without their tokens, "
                "as a served model's do. Measure the text in `completions` instead."
            )
        if any(own.kind is own.VAR_KEYWORD for own in self._parameters.values()):
            return arguments
        return {key: value for key, value in arguments.items() if key in self._parameters}

    def _call(self, rollouts: Sequence[Rollout], /, *arguments: Any, **keywords: Any) -> Any:
        try:
            with beside(self.file):
                result = self._function(*arguments, **keywords)
                result = _awaited(result) if inspect.isawaitable(result) else result
                return _as_list(result) if self.takes_batches else result
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            reply = f", whose reply is {quoted(rollouts[0].reply, 200)}" if len(rollouts) == 1 else ""
            raise UserCodeError(
                f"The function {self.label} raised {type(error).__name__} on {_lines(rollouts)}{reply}.\n"
                f"{user_traceback(error)}\nFix the function, then run the same command to go on."
            ) from (None if self.file else error)

    def _scored(self, result: Any, rollout: Rollout) -> Scored:
        has_feedback = isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[1], str | None)
        value, feedback = result if has_feedback else (result, "")
        if (number := _number(value)) is None:
            raise UserCodeError(
                f"The function {self.label} returned {quoted(result, 60)} for {_lines([rollout])}, whose reply is "
                f"{quoted(rollout.reply, 200)}.\nReturn a finite number, or a number and feedback text. Then run "
                "the same command to go on."
            )
        return Scored(number, well_formed(feedback or ""))


def code_record(functions: Iterable[UserFunction]) -> dict[str, Any]:
    """The entry `code` of `run.json`: the digest of each file, by a name that stays when a project moves."""
    code: dict[str, str] = {}
    for name, digest in dict.fromkeys(item for function in functions for item in function.digests.items()):
        code[f"{name} ({len(code) + 1})" if name in code else name] = digest
    return {"code": code} if code else {}


def _found(file: Path, label: str) -> Path:
    if not file.is_file():
        names = {other.name.lower(): other.name for other in file.parent.glob("*.py")}
        raise InputError(
            f"There is no file {file}, for the function {label}.{suggest(file.name, names.values())} "
            "A relative path starts at the recipe's folder."
        )
    return file


def _function_in(names: Mapping[str, Any], name: str, file: Path) -> Callable[..., Any]:
    if name not in names:
        own = [key for key, value in names.items() if getattr(value, "__module__", None) == names["__name__"]]
        hint = suggest(name, (key for key, value in names.items() if callable(value)))
        raise UserCodeError(
            f"{file} has no function `{name}`.{hint or ' It defines: ' + (', '.join(own) or 'none') + '.'}"
        )
    if not callable(function := names[name]) or inspect.isclass(function):
        kind = "class" if inspect.isclass(function) else type(function).__name__
        raise UserCodeError(f"`{name}` in {file} is a {kind}, and not a function. {_FORMS.format(name)}")
    return function  # type: ignore[no-any-return]


def _fields(rollout: Rollout) -> Mapping[Any, Any]:
    return rollout.record.fields if isinstance(rollout.record.fields, Mapping) else {}


def _columns(rollouts: Sequence[Rollout]) -> list[str]:
    keys = dict.fromkeys(key for rollout in rollouts for key in _fields(rollout))
    return [key for key in keys if isinstance(key, str) and key not in _NOT_COLUMNS]


def _lines(rollouts: Sequence[Rollout]) -> str:
    places = list(dict.fromkeys(where(rollout.record) for rollout in rollouts))
    more = f" and {len(places) - _MOST_LINES:,} more" * (len(places) > _MOST_LINES)
    return f"the row{'s' * (len(places) > 1)} at {', '.join(places[:_MOST_LINES])}{more}"


def _as_list(results: Any) -> Any:
    """An array or a generator as a list. A generator's own code runs only now."""
    if hasattr(results, "tolist"):
        return results.tolist()
    return list(results) if isinstance(results, Iterable) and not isinstance(results, str | Mapping) else results


def _number(value: Any) -> float | None:
    if hasattr(value, "item") and math.prod(getattr(value, "shape", (0,))) == 1:  # from NumPy or torch
        value = value.item()
    try:
        return float(value) if isinstance(value, Real | Decimal) and math.isfinite(value) else None
    except (OverflowError, ValueError):
        return None


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One loop serves all calls, since a client is bound to its loop. It has a thread, as a notebook's is busy."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def _awaited(result: Awaitable[Any]) -> Any:
    async def outcome() -> tuple[Any, BaseException | None]:
        try:
            return await result, None
        except BaseException as error:  # `SystemExit` would stop the loop, and leave the caller waiting.
            return None, error

    value, error = asyncio.run_coroutine_threadsafe(outcome(), _event_loop()).result()
    if error:
        raise error
    return value

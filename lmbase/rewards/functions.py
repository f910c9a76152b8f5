"""Calls one of the user's functions on replies, and checks what it returns.

`f(reply, row)` is called once for each reply. A function with a `completions` parameter is called once for a
batch, with the keyword arguments of TRL's `GRPOTrainer._calculate_rewards`.
"""

import asyncio
import inspect
import math
import threading
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from copy import copy
from decimal import Decimal
from functools import cache
from numbers import Real
from pathlib import Path
from typing import Any

from lmbase.chat.requests import well_formed
from lmbase.data.messages import Chat, turn
from lmbase.data.records import Record, where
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
_OTHER_SCALE = (
    " A task's scores are averaged with other tasks', and one below 1 is a failure to learn from. For numbers on "
    "another scale, name the function as the `reward` of `task: evaluate`."
)
_MOST_LINES = 5
# A function with one of these parameters would take the reply for something else, or compare it with a whole row.
_NOT_THE_REPLY = {"prompt", "question"}
_NOT_THE_ROW = {"reply", "completion", "response", "prediction", "output", "text"}
_NOT_THE_ROW |= {"answer", "target", "label", "reference", "expected", "solution", "gold", "ground_truth"}


class UserFunction:
    """Creating one executes the file, and checks the function's signature."""

    def __init__(self, named: str, *, is_share: bool = False) -> None:
        """With `is_share`, its results must lie between 0 and 1."""
        self.label, self._is_share, self.file = short_name(named), is_share, None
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
        self._columns: dict[str, None] = {}  # of all the rows that were checked
        self.takes_batches = _is_in_trls_style(self._parameters)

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
        if _is_in_trls_style(parameters):
            is_usable = all(own.kind is not own.POSITIONAL_ONLY for own in parameters.values())
        else:
            try:
                signature.bind("", {})
                first, second = [*parameters, ""][:2]
                takes_any_names = self._is_share and not self.file  # as released programs' `Task` does
                is_misnamed = not takes_any_names and (first in _NOT_THE_REPLY or second in _NOT_THE_ROW)
                is_usable = first != "row" and not is_misnamed
            except TypeError:
                is_usable = False
        if not is_usable:
            shown = signature.replace(return_annotation=signature.empty)
            raise UserCodeError(f"The function {self.label} takes {shown}. {_FORMS.format(self.name)}")
        return parameters

    def _required(self) -> list[str]:
        named = (own for own in self._parameters.values() if own.kind not in (own.VAR_KEYWORD, own.VAR_POSITIONAL))
        return [own.name for own in named if own.default is own.empty]

    def check(self, rows: Sequence[Rollout] | Sequence[Record]) -> None:
        """A function in TRL's style names the columns that it needs."""
        self._columns |= _columns(row.record if isinstance(row, Rollout) else row for row in rows)
        columns = self._columns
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
            return [self._scored(self._call([r], r.reply, _copied(r.record.fields)), r) for r in rollouts]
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
        columns = self._columns | _columns(r.record for r in rollouts)
        arguments: dict[str, Any] = {
            key: [_copied(_fields(r.record).get(key)) for r in rollouts] for key in columns
        }
        arguments |= {**_OUTSIDE_TRAINING, **trl_arguments}
        arguments["prompts"] = [_copied(r.example.prompt) for r in rollouts]
        arguments["completions"] = [
            [turn("assistant", r.reply)] if isinstance(r.example, Chat) else r.unstripped or r.reply
            for r in rollouts
        ]
        if all(len(r.ids) or not r.reply for r in rollouts):
            arguments["completion_ids"] = [list(map(int, r.ids)) for r in rollouts]
        elif "completion_ids" in self._required():
            raise UserCodeError(
                f"The function {self.label} takes `completion_ids`, but these replies came without their tokens, "
                "as those of a task or a served model do. Measure the text in `completions` instead."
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
        if (number := _number(value)) is None or (self._is_share and not 0 <= number <= 1):
            wanted = "a number from 0 to 1" if self._is_share else "a finite number"
            raise UserCodeError(
                f"The function {self.label} returned {quoted(result, 60)} for {_lines([rollout])}, whose reply is "
                f"{quoted(rollout.reply, 200)}.\nReturn {wanted}, alone or with feedback text. Then run the same "
                "command to go on." + _OTHER_SCALE * (number is not None)
            )
        return Scored(number, well_formed(feedback or ""))


def code_notes(functions: Sequence[UserFunction]) -> list[str]:
    """A sentence for each file that is executed."""
    names = {own.file: dict.fromkeys(f.name for f in functions if f.file == own.file) for own in functions}
    return [f"Executing your code in {file} ({', '.join(own)})" for file, own in names.items() if file]


def code_record(functions: Iterable[UserFunction]) -> dict[str, Any]:
    """The entry `code` of `run.json`: the digest of each file, by a name that stays when a project moves."""
    return {"code": code} if (code := merged_code(function.digests for function in functions)) else {}


def merged_code(digests: Iterable[Mapping[str, str]]) -> dict[str, str]:
    """Different files of the same name are numbered."""
    code: dict[str, str] = {}
    for name, digest in dict.fromkeys(item for own in digests for item in own.items()):
        code[f"{name} ({len(code) + 1})" if name in code else name] = digest
    return code


def _is_in_trls_style(parameters: Mapping[str, inspect.Parameter]) -> bool:
    """Some of TRL's own functions name only `completion_ids`, and leave the rest to `**kwargs`."""
    first = next(iter(parameters.values()), None)
    takes_keywords = first is not None and (first.name == "prompts" or first.kind is first.VAR_KEYWORD)
    return takes_keywords or bool(parameters.keys() & {"completions", "completion_ids"})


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
        raise UserCodeError(f"`{name}` in {file} is not a function. {_FORMS.format(name)}")
    return function  # type: ignore[no-any-return]


def _copied(value: Any) -> Any:
    """A deep copy of the data in a row. Rows from Python may also hold objects that cannot be copied."""
    if isinstance(value, dict):
        return {key: _copied(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_copied, value))
    return copy(value) if isinstance(value, set | bytearray) or hasattr(value, "__array__") else value


def _fields(record: Record) -> Mapping[Any, Any]:
    return record.fields if isinstance(record.fields, Mapping) else {}


def _columns(records: Iterable[Record]) -> dict[str, None]:
    keys = (key for record in records for key in _fields(record))
    return dict.fromkeys(key for key in keys if isinstance(key, str) and key not in _NOT_COLUMNS)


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

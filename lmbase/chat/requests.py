"""Requests to a chat model, its replies, and the interface that local, served and function models share."""

import inspect
import json
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import xxhash

from lmbase.chat.reasoning import final_answer
from lmbase.data.messages import Turns
from lmbase.errors import InputError, quoted

log = logging.getLogger(__name__)
ChatFunction = Callable[[list[Turns]], Sequence[str]]
Counter = Callable[[int, int], None]  # a progress callback, which gets (done, total)


class Stop(NamedTuple):
    """A condition under which the rest of a reply is not needed. A model that cannot stop early ignores it."""

    name: str  # part of the cache key, so a changed condition needs a new name
    is_reached: Callable[[str], bool]


@dataclass(frozen=True)
class Request:
    messages: Turns
    draw: str = ""  # tells apart samples of the same messages
    stop: Stop | None = None
    opening: str = ""  # prefills the reply, and is not part of the text that is returned
    choices: tuple[str, ...] = ()  # for a local model: the reply is the likeliest of these
    # For a local model: the prompt, already tokenized. The reply then has `ids`, and a sample at temperature 1
    # comes from the model's own distribution, without the top-k or penalties of its generation config.
    tokens: tuple[int, ...] = ()
    # If a server fails on this request alone, the reply has a `failure` and nothing is raised.
    may_fail: bool = False
    tools: tuple[dict[str, Any], ...] = ()  # those that the model may call, in OpenAI's form

    @cached_property
    def digest(self) -> bytes:
        parts = [self.messages, self.draw, self.stop and self.stop.name, self.opening, self.choices, *self.tokens]
        return xxhash.xxh3_128_digest(json.dumps([*parts, *self.tools]).encode())


class Sampling(NamedTuple):
    max_tokens: int
    temperature: float


ANSWERING, JUDGING = Sampling(256, 0.0), Sampling(2048, 0.0)


class Reply(NamedTuple):
    text: str
    cut_off: bool = False  # whether `max_tokens` truncated it
    prompt_tokens: int | None = None
    reply_tokens: int | None = None
    ids: Sequence[int] = ()  # with any stop token
    logps: Sequence[float] = ()  # of a request's `choices`
    refused: bool = False  # whether the server marked `text` as a refusal
    reasoning: str = ""  # thinking that the server sent apart from `text`
    failure: str = ""  # Why there is no reply, and what to change. Such a reply is never scored or cached.

    @property
    def spoken(self) -> str:
        return final_answer(self.text)


def well_formed(text: str) -> str:
    """With U+FFFD for each half of a surrogate pair, which JSON can carry but no request or tokenizer accepts."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


class ChatModel(Protocol):
    is_local: bool
    revision: str | None  # the commit of a hub model
    fingerprint: str  # of the weights in a folder
    identity: Any  # JSON that changes when the replies would
    meter: Any  # the `Meter` that a run with prices or a budget gives it, or None

    def check(self, requests: Sequence[Request]) -> None:
        """Raises `InputError` if it can tell, without generating, that such requests would fail."""

    def describe(self) -> dict[str, Any]: ...

    def memory(self, *, on_gpu: bool = False) -> int:
        """About how many bytes it takes in this process, or would take on a GPU in 16 bits."""

    def reply(self, requests: Sequence[Request], sampling: Sampling) -> Iterator[tuple[int, Reply]]:
        """Yields each request's index and reply as soon as the reply is complete."""


class FunctionModel:
    is_local, fingerprint = False, ""
    meter: Any = None
    revision: str | None = None

    def __init__(self, function: ChatFunction, role: str) -> None:
        self._function, self._role = function, role
        self.identity = [role, getattr(function, "__qualname__", None)]

    @cached_property
    def _takes_tools(self) -> bool:
        with suppress(TypeError, ValueError):  # Not every callable has a signature.
            return "tools" in inspect.signature(self._function).parameters
        return False

    def check(self, requests: Sequence[Request]) -> None:
        if any(request.tools for request in requests) and not self._takes_tools:
            log.warning(f"The {self._role} function has no `tools` parameter, so it is not given the rows' tools.")

    def describe(self) -> dict[str, Any]:
        return {"function": self.identity[1]}

    def memory(self, *, on_gpu: bool = False) -> int:
        return 0

    def reply(self, requests: Sequence[Request], sampling: Sampling) -> Iterator[tuple[int, Reply]]:
        has_tools = any(request.tools for request in requests) and self._takes_tools
        tools = {"tools": [deepcopy(list(request.tools)) for request in requests]} if has_tools else {}
        texts = self._function([[dict(message) for message in request.messages] for request in requests], **tools)
        is_batch = isinstance(texts, list | tuple) and len(texts) == len(requests)
        if not is_batch or not all(isinstance(text, str) for text in texts):
            raise InputError(
                f"The {self._role} function got {len(requests)} chats, and must return a list of as many "
                f"strings. It returned {quoted(texts, 80)}."
            )
        yield from enumerate(Reply(well_formed(text)) for text in texts)

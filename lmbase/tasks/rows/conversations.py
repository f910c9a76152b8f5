"""The conversation and the tool definitions in a task's row. `lmbase.data` parses their layouts."""

import json
from contextlib import suppress
from itertools import count
from typing import Any, NamedTuple

from lmbase.chat.reasoning import final_answer
from lmbase.data import layouts
from lmbase.data.messages import Message, Turns, to_turns, turn, without_padding
from lmbase.data.records import Fields
from lmbase.errors import RowError
from lmbase.tasks import targets

Tools = tuple[dict[str, Any], ...]
_SENT_KEYS = ("role", "content", "tool_calls", "tool_call_id", "name")


class Conversation(NamedTuple):
    system: str  # the row's own system message
    turns: Turns  # what the model is asked, which includes a user turn
    answer: Turns  # the assistant turns that end the row, if any


def last_user_turn(turns: Turns) -> int:
    return max(at for at, message in enumerate(turns) if message["role"] == "user")


def read_conversation(value: Any) -> Conversation:
    turns = turns_in(value)
    start = next((at for at, message in enumerate(turns) if message["role"] != "system"), len(turns))
    end = max((at + 1 for at, message in enumerate(turns) if message["role"] != "assistant"), default=0)
    if not any(message["role"] == "user" for message in turns):
        raise RowError("the conversation has no user turn")
    system = "\n\n".join(message["content"] for message in turns[:start])
    return Conversation(system, _with_call_ids(turns[start:end]), turns[end:])


def alpaca_turns(row: Fields) -> Turns:
    """The `history` of an Alpaca row, and then its instruction."""
    texts = {name: targets.text_of(row.get(name)) for name in ("instruction", "input")}
    return layouts.alpaca({**texts, "history": _plain(row.get("history"))}).as_chat().prompt


def turns_in(value: Any) -> Turns:
    if (messages := _plain(value)) is None:
        raise RowError("the conversation is empty")
    turns = to_turns(messages)
    return [{key: message[key] for key in _SENT_KEYS if key in message} for message in turns]


def is_conversation(value: Any, role: str = "user") -> bool:
    """Whether it is a list of messages, of which one has this role."""
    if not isinstance(value, str) or value.lstrip().startswith(("[", "{")):
        with suppress(RowError):
            return any(message["role"] == role for message in turns_in(value))
    return False


def _plain(value: Any) -> Any:
    """Lists and dicts, also from a spreadsheet's text or a data frame's arrays. An empty cell is None."""
    text = targets.text_of(without_padding(value)).strip()
    return targets.structure(text) if text else None


def _with_call_ids(turns: Turns) -> Turns:
    """Servers and some templates pair each result with its call by an id, which many data sets leave out."""
    numbers, unanswered, paired = count(1), list[str](), []
    for message in turns:
        if "tool_calls" in message:
            # Mistral accepts only nine letters or digits.
            calls = [{"id": f"call{next(numbers):05}"} | call for call in message["tool_calls"]]
            message, unanswered = message | {"tool_calls": calls}, [call["id"] for call in calls]
        elif message["role"] == "tool" and unanswered:
            message = {"tool_call_id": unanswered[0]} | message
            unanswered = [own for own in unanswered if own != message["tool_call_id"]]
        paired.append(message)
    return paired


def target_of(answer: Turns) -> str:
    """The tool calls of these assistant turns as JSON, or else their words."""
    if calls := [call["function"] for message in answer for call in message.get("tool_calls", ())]:
        return json.dumps(calls, ensure_ascii=False)
    return "\n\n".join(filter(None, (final_answer(message["content"]) for message in answer)))


def calling_turns(calls: list[dict[str, Any]]) -> Turns:
    """An assistant turn that makes these calls. A server refuses a call that no result follows."""
    called: Message = {"tool_calls": [{"type": "function", "function": call} for call in calls]}
    return _with_call_ids([turn("assistant", "") | called, *[turn("tool", "{}")] * len(calls)])


def with_new_ids(turns: Turns, position: int) -> Turns:
    """The turns of the few-shot example at this position, with call ids that no other part of a request has."""
    numbers, new, renamed = count(), dict[str, str](), []
    for message in turns:
        if calls := message.get("tool_calls"):
            new = {call["id"]: f"ex{position:04}{next(numbers):03}" for call in calls}
            message = message | {"tool_calls": [call | {"id": new[call["id"]]} for call in calls]}
        elif message.get("tool_call_id") in new:
            message = message | {"tool_call_id": new[message["tool_call_id"]]}
        renamed.append(message)
    return renamed


def read_tools(value: Any) -> Tools:
    """In OpenAI's form, which chat templates take too."""
    tools = _plain(value)
    tools = tuple(layouts.tools_of({"tools": [tools] if isinstance(tools, dict) else tools}))
    for tool in tools:
        function = tool.get("function") if isinstance(tool, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise RowError('a tool is not a definition such as {"name": "f", "parameters": {...}}')
    return tuple({"type": "function"} | tool | {"function": _function(tool["function"])} for tool in tools)


def _function(given: dict[str, Any]) -> dict[str, Any]:
    """Anthropic's API and MCP have other names for `parameters`, and OpenAI's Responses API adds a `type`."""
    renamed = dict.fromkeys(("input_schema", "inputSchema"), "parameters")
    return {renamed.get(key, key): value for key, value in given.items() if key != "type"}


def has_tools(value: Any) -> bool:
    with suppress(RowError):
        return bool(read_tools(value))
    return False

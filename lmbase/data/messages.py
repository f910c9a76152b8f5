"""Examples: the one form that every layout is converted to. Each is a prompt and its answers, as turns or text."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from dataclasses import fields as dataclass_fields
from typing import Any

import xxhash

from lmbase.data.records import Struct, field_key
from lmbase.errors import RowError, quoted

Message = dict[str, Any]  # `role` and `content`, and whatever else the chat template reads
Turns = list[Message]

MAX_TURNS = 500
MAX_NESTING = 32
ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "model": "assistant",
    "bot": "assistant",
    "function_call": "assistant",
    "tool_call": "assistant",
    "tool": "tool",
    "tool_response": "tool",
    "function": "tool",
    "observation": "tool",
    "ipython": "tool",
}
THINKING = "reasoning_content"
# Axolotl's key for the parts of a message to train on, and ours for those ranges of characters once checked.
TRAIN_DETAIL, LOSS_SPANS = "train_detail", "loss_spans"
UNANSWERED = "?"  # stands in for an answer, so that a prompt alone is rendered like any other
_KEYS = {
    "from": "role",
    "value": "content",
    "loss_weight": "weight",
    "train": "weight",
    "thinking": THINKING,
    "reasoning": THINKING,
}
_TEXT_PARTS, _THINKING_PARTS = ("text", "input_text", "output_text"), ("thinking", "reasoning")
_SPEAKER = re.compile(r"(?:^\s*|\n\n)(Human|Assistant):")
_LAST_SPEAKER = "\n\nAssistant:"


@dataclass(frozen=True, kw_only=True)
class _Rated:
    """What the data says about an example's answers. A rating is left empty, or given for every answer."""

    labels: tuple[bool, ...] = field(default=(), compare=False)  # whether the answer is good
    scores: tuple[float, ...] = field(default=(), compare=False)  # higher is better
    ranks: tuple[int, ...] = field(default=(), compare=False)  # how many of the answers are better
    remarks: tuple[str, ...] = field(default=(), compare=False)  # for the data report, on how they were selected
    unfinished: tuple[bool, ...] = field(
        default=(), compare=False
    )  # whether it was cut off, and has no stop token


@dataclass(frozen=True)
class Chat(_Rated):
    prompt: Turns
    answers: tuple[Turns, ...]  # such as one completion, or chosen and rejected
    learn_history: bool = False  # whether the assistant turns inside the prompt are in the loss mask too
    template_arguments: dict[str, Any] = field(default_factory=dict)

    def as_chat(self) -> "Chat":
        return self


@dataclass(frozen=True)
class Text(_Rated):
    prompt: str
    answers: tuple[str, ...]
    is_request: bool = True  # False where the answers merely continue the prompt's sentence
    is_document: bool = False  # text to learn from its first token on, with no prompt

    @property
    def is_transcript(self) -> bool:
        return is_transcript(self.prompt) and self.prompt.rstrip().endswith(_LAST_SPEAKER)

    def as_chat(self) -> Chat:
        if self.is_transcript:
            answers = tuple(_transcript_turns("Assistant:" + answer) for answer in self.answers)
        else:
            answers = tuple([turn("assistant", answer.strip())] for answer in self.answers)
        prompt = _transcript_turns(self.prompt)[:-1] if self.is_transcript else [turn("user", self.prompt)]
        return Chat(prompt, answers, **{own.name: getattr(self, own.name) for own in dataclass_fields(_Rated)})


Example = Chat | Text


def single_answer(example: Example, index: int) -> Example:
    """The example with only one of its answers, and that answer's ratings."""
    one = slice(index, index + 1)
    answers: Any = example.answers[one]
    rated = {name: getattr(example, name)[one] for name in ("labels", "scores", "ranks", "unfinished")}
    return replace(example, answers=answers, **rated)


def answered(example: Example, answer: Any) -> Example:
    """The example's prompt with another answer, to which its ratings do not apply."""
    answers: Any = (answer,)
    return replace(example, answers=answers, labels=(), scores=(), ranks=(), unfinished=())


def turn(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def is_learned(message: Message) -> bool:
    """OpenAI's layout gives `weight` 0 to an assistant turn that is there only as context."""
    return message["role"] == "assistant" and message.get("weight") != 0


def to_turns(value: Any) -> Turns:
    """Checks a list of messages, and gives its keys and roles their usual names."""
    messages = [value] if isinstance(value, dict) else value
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        raise RowError("the conversation is not a list of messages with `role` and `content`")
    if len(messages) > MAX_TURNS:
        raise RowError(f"the conversation has more than {MAX_TURNS} turns")
    turns: Turns = []
    for raw in messages:
        said_by, message = _message(raw)
        # ms-swift gives each call of a turn a message of its own, after the turn's text.
        if said_by == "tool_call" and turns and turns[-1]["role"] == "assistant":
            calls = turns[-1].get("tool_calls", []) + message.get("tool_calls", [])
            message |= turns.pop() | {"tool_calls": calls}
        turns.append(message)
    return turns


def _message(raw: dict[str, Any]) -> tuple[str, Message]:
    """The role as the row spells it, and the message."""
    if len(raw) == 2 and raw.get("role") in ("user", "assistant", "system") and type(raw.get("content")) is str:
        return raw["role"], turn(raw["role"], raw["content"])  # The commonest form needs none of the rest.
    given = _given(without_padding(raw))
    message = {_KEYS.get(key, key): value for key, value in given.items() if _KEYS.get(key) not in given}
    said_by, content = field_key(str(message.pop("role", ""))), message.pop("content", "")
    if (role := ROLES.get(said_by)) is None:
        raise RowError(f"a message has the unknown role {said_by!r}" if said_by else "a message has no `role`")
    calls = _listed(message.pop("tool_calls", [])) + _listed(message.pop("function_call", []))
    thinking = message.pop(THINKING, "")
    if said_by in ("function_call", "tool_call"):
        content, calls = "", calls + _listed(content)
    elif role == "tool" and not isinstance(content, str) and not _are_parts(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    elif isinstance(content, list | dict):
        content, thought, called, detail = _from_parts(_listed(content))
        thinking, calls = thinking or thought, calls + called
        message |= {TRAIN_DETAIL: detail} if any(part["train"] is not True for part in detail) else {}
    if not isinstance(content, str) or not isinstance(thinking, str):
        raise RowError("a message's content is not text")
    if (weight := message.pop("weight", 1)) not in (0, 1):
        raise RowError(f"a message has `weight` {quoted(weight, 20)}, but only 0 and 1 are supported")
    # Templates test whether these keys exist, so empty ones must be left out.
    extras = {THINKING: thinking.strip(), "tool_calls": list(map(_call, calls))}
    message |= {key: value for key, value in extras.items() if value}
    return said_by, turn(role, content) | message | ({"weight": 0} if role == "assistant" and not weight else {})


def _given(fields: dict[str, Any]) -> dict[str, Any]:
    """A null in a message or in one of its parts is a missing key. Only in a tool's own JSON is it a value."""
    return {field_key(key): value for key, value in fields.items() if value is not None}


def _listed(value: Any) -> list[Any]:
    value = _parsed(value, "a tool call") if value else []
    return value if isinstance(value, list) else [value]


def _are_parts(content: Any) -> bool:
    return isinstance(content, list) and all(isinstance(p, dict) and p.get("type") in _TEXT_PARTS for p in content)


def _from_parts(parts: list[Any]) -> tuple[str, str, list[Any], list[dict[str, Any]]]:
    """Splits a list of typed content parts into its text, thinking, tool calls and `train_detail`."""
    text, thinking, calls, detail = "", "", [], []
    for part in parts:
        given = {"type": "text", "text": part} if isinstance(part, str) else part
        fields = _given(given) if isinstance(given, dict) else {}
        kind = field_key(str(fields.get("type")))
        value = next((fields[key] for key in ("text", "value", kind) if key in fields), None)
        if kind == "tool_call":
            calls += _listed(value)
        elif kind not in _TEXT_PARTS + _THINKING_PARTS or not isinstance(value, str):
            raise RowError(f"a message has content of type {quoted(kind, 30)}, but only text is supported")
        elif kind in _THINKING_PARTS:
            thinking += value
        elif value:
            train = next((fields[key] for key in ("train", "weight", "loss") if key in fields), True)
            detail.append({"begin_offset": len(text), "end_offset": len(text) + len(value) - 1, "train": train})
            text += value
    return text, thinking, calls, detail


def _call(raw: Any) -> dict[str, Any]:
    """A tool call as templates expect it. OpenAI's arguments are JSON text, which a template would quote again."""
    function = (raw.get("function") or raw) if isinstance(raw, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise RowError("a tool call has no `name`")
    arguments = function.get("arguments") or function.get("parameters") or {}
    arguments = _parsed(arguments, "a tool call's `arguments`") if isinstance(arguments, str) else arguments
    call = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    return call | ({"id": raw["id"]} if raw.get("id") is not None else {})


def _parsed(value: Any, name: str) -> Any:
    """Parses a list or object that is stored as JSON text, as in spreadsheets and some layouts."""
    if not isinstance(value, str):
        return without_padding(value)
    try:
        parsed = json.loads(value)
    except (ValueError, RecursionError) as error:
        raise RowError(f"{name} is not valid JSON") from error
    without_padding(parsed)  # for its limit on nesting
    return parsed


def structure(row: Mapping[str, Any], name: str, kind: type) -> Any:
    value = _parsed(row.get(name) or kind(), f"`{name}`")
    if not isinstance(value, kind):
        raise RowError(f"`{name}` is not a {kind.__name__}")
    return value


def without_padding(value: Any, depth: int = 0) -> Any:
    """Leaves out the nulls of each `Struct`, which a template would print."""
    if depth > MAX_NESTING:
        raise RowError(f"a field is nested more than {MAX_NESTING} levels deep")
    if isinstance(value, dict):
        items = (item for item in value.items() if item[1] is not None or not isinstance(value, Struct))
        return {key: without_padding(item, depth + 1) for key, item in items}
    if isinstance(value, list):
        return [without_padding(item, depth + 1) for item in value]
    return value


def identity(example: Example) -> str:
    """A digest of the text that does not depend on layout or tokenizer. Each further answer adds a part to it."""
    chat = example.as_chat()
    sides = (chat.prompt + chat.answers[0], *chat.answers[1:])
    said = ([(m["role"], m["content"].strip(), m.get("tool_calls")) for m in turns] for turns in sides)
    return "-".join(xxhash.xxh3_64_hexdigest(ascii(side).encode()) for side in said)


def prompt_key_of(example: Example) -> str:
    """A digest of the prompt's text, or of the whole of a document."""
    prompt, answers = as_words(example)
    return xxhash.xxh3_64_hexdigest(ascii(prompt.strip() or answers).encode())


def as_words(example: Example) -> tuple[str, list[str]]:
    """The prompt and each answer, for people to read."""
    if isinstance(example, Text) and not example.is_transcript:
        return example.prompt, [answer.strip() for answer in example.answers]
    chat = example.as_chat()
    return transcript(chat.prompt), list(map(transcript, chat.answers))


def transcript(turns: Turns) -> str:
    """The turns as text, for people and judges to read. A single turn is shown without its role."""
    said = [
        m["content"]
        + "".join(json.dumps(c["function"], ensure_ascii=False, default=str) for c in m.get("tool_calls", ()))
        for m in turns
    ]
    if len(turns) == 1:
        return str(said[0])
    return "\n\n".join(f"{m['role'].capitalize()}: {words}" for m, words in zip(turns, said, strict=True))


def is_transcript(text: str) -> bool:
    opening = _SPEAKER.match(text)
    return opening is not None and opening[1] == "Human"


def split_transcript(shared: str) -> int:
    """Where the answers start in two transcripts that both begin with `shared`: at a whole turn."""
    start = shared.rfind(_LAST_SPEAKER)
    if start < 0 or "\n\nHuman:" in shared[start:]:
        raise RowError("the chosen and rejected transcripts must be the same up to an assistant turn")
    return start + len(_LAST_SPEAKER)


def _transcript_turns(text: str) -> Turns:
    _, *parts = _SPEAKER.split(text)
    if len(parts) > 2 * (MAX_TURNS + 1):
        raise RowError(f"the conversation has more than {MAX_TURNS} turns")
    return [turn(ROLES[who.lower()], said.strip()) for who, said in zip(parts[::2], parts[1::2], strict=True)]

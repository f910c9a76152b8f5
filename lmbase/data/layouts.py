"""The layouts that rows come in. A new one is a function and an entry in `LAYOUTS`."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from os.path import commonprefix
from typing import Any, NamedTuple

from lmbase.data import candidates
from lmbase.data.messages import (
    MAX_TURNS,
    THINKING,
    UNANSWERED,
    Chat,
    Example,
    Text,
    Turns,
    is_learned,
    is_transcript,
    split_transcript,
    structure,
    to_turns,
    turn,
)
from lmbase.errors import RowError

Fields = Mapping[str, Any]
# Other names for a field, which count where a row lacks Trimtab's own.
ALIASES = {
    "messages": ("conversations", "conversation"),
    "instruction": ("question", "query"),
    "input": ("context",),
    "completion": ("response", "answer"),
    "output": ("response", "answer"),
    "chosen": ("preferred_output", "chosen_messages", "chosen_response"),
    "rejected": ("non_preferred_output", "rejected_messages", "rejected_response"),
    "system": ("system_prompt",),
    "tools": ("functions",),
    "thinking": ("reasoning_content",),
    "candidates": ("responses", "completions", "generations", "answers", "outputs"),
    "scores": ("ratings", "rewards"),
}
_TURNS = re.compile(r"""(?s)\s*\[\s*\{.*?["'](role|from)["']\s*:\s*["'](user|assistant|system|human|gpt)["']""")
CONTEXT = ("system", "tools", "chat_template_kwargs")


class Layout(NamedTuple):
    name: str
    needs: tuple[str, ...]
    convert: Callable[[Fields], Example]
    answers: int  # 2 for a pair, and 0 for a prompt alone
    takes: tuple[str, ...] = ()  # besides `CONTEXT`
    test: Callable[[Fields], bool] = lambda row: True

    def fits(self, row: Fields) -> bool:
        return all(name in row for name in self.needs) and self.test(row)


def _text(value: Any, name: str) -> str:
    if type(value) is int:  # An answer such as 42. A float or a boolean has lost its spelling.
        return str(value)
    if not isinstance(value, str):
        raise RowError(f"`{name}` is a {type(value).__name__}, not text")
    return value


def _turns(row: Fields, name: str, role: str) -> Turns:
    value = row[name]
    return to_turns(value) if isinstance(value, list | dict) else [turn(role, _text(value, name))]


def _explicit(row: Fields, *names: str) -> Example:
    if not any(isinstance(row[name], list | dict) for name in ("prompt", *names)):
        return Text(_text(row["prompt"], "prompt"), tuple(_text(row[name], name) for name in names))
    answers = tuple(_turns(row, name, "assistant") for name in names)
    prompt = _turns(row, "prompt", "user")
    if not all(answer and answer[0]["role"] != "assistant" for answer in answers):
        return Chat(prompt, answers)
    # The answers are whole conversations. UltraFeedback and its kin repeat the prompt inside them.
    said = "\n".join(message["content"] for message in answers[0])
    if missing := [message for message in prompt if message["content"].strip() not in said]:
        if any(message["role"] != "system" for message in missing):
            raise RowError("`prompt` differs from the one inside the answer's conversation")
        answers = tuple(missing + answer for answer in answers)
    return _implicit(dict(zip(names, answers, strict=True))) if len(names) == 2 else _conversation(answers[0])


def _implicit(row: Fields) -> Example:
    chosen, rejected = row["chosen"], row["rejected"]
    if chosen == rejected:
        raise RowError("chosen and rejected are the same")
    if isinstance(chosen, str) and isinstance(rejected, str):
        shared = commonprefix([chosen, rejected])
        dialogue = is_transcript(shared)
        start = split_transcript(shared) if dialogue else max(shared.rfind(" "), shared.rfind("\n"), 0)
        return Text(shared[:start], (chosen[start:], rejected[start:]), is_request=dialogue)
    chosen, rejected = to_turns(chosen), to_turns(rejected)
    differ = (index for index, (a, b) in enumerate(zip(chosen, rejected, strict=False)) if a != b)
    start = next(differ, min(len(chosen), len(rejected)))
    return Chat(chosen[:start], (chosen[start:], rejected[start:]))


def _conversation(turns: Turns) -> Chat:
    spoken = [index for index, message in enumerate(turns) if is_learned(message)]
    if not spoken:
        raise RowError("the conversation has no assistant turn to learn")
    return Chat(turns[: spoken[-1]], ([turns[spoken[-1]]],), learn_history=True)


def _messages(row: Fields) -> Turns:
    return to_turns(structure(row, "messages", list) if isinstance(row["messages"], str) else row["messages"])


def _is_open(row: Fields) -> bool:
    """Whether `messages` stops where an answer is due."""
    try:
        return all(message["role"] != "assistant" for message in _messages(row)[-1:])
    except RowError:
        return True


def _continued(row: Fields, *names: str) -> Chat:
    return Chat(_messages(row), tuple(_turns(row, name, "assistant") for name in names))


def _alpaca(row: Fields, *names: str) -> Example:
    history = structure(row, "history", list)
    if 2 * len(history) > MAX_TURNS or not all(isinstance(past, list) and len(past) == 2 for past in history):
        raise RowError(f"`history` is not a list of up to {MAX_TURNS // 2} [question, answer] lists")
    roles = ("user", "assistant")
    past = [turn(role, _text(said, "history")) for pair in history for role, said in zip(roles, pair, strict=True)]
    parts = (_text(row.get(name, ""), name) for name in ("instruction", "input"))
    request = turn("user", "\n\n".join(part for part in parts if part.strip()))
    answers = tuple(_turns(row, name, "assistant") for name in names)
    if any(answer and answer[0]["role"] != "assistant" for answer in answers):
        return _explicit({**row, "prompt": [*past, request]}, *names)
    return Chat([*past, request], answers, learn_history=bool(past) and names == ("output",))


def _is_ranked(row: Fields) -> bool:
    return isinstance(row["output"], list) and all(isinstance(output, str) for output in row["output"])


def _ranked(row: Fields) -> Example:
    if not _is_ranked(row) or not row["output"]:
        raise RowError("`output` is not a list of answers")
    if any(name in row for name in _MERITS):
        return _judged(_alpaca)({**row, "candidates": row["output"]})
    return _alpaca({**row, "chosen": row["output"][0], "rejected": row["output"][-1]}, *_PAIR)


def _judged(convert: Callable[..., Example]) -> Callable[[Fields], Example]:
    return lambda row: convert({**row, **dict(zip(_PAIR, candidates.best_and_worst(row), strict=True))}, *_PAIR)


def _unanswered(convert: Callable[..., Example]) -> Callable[[Fields], Example]:
    return lambda row: convert({**row, "completion": UNANSWERED}, "completion")


def _document(row: Fields) -> Text:
    return Text("", (_text(row["text"], "text"),), is_request=False, is_document=True)


_PAIR, _ALPACA, _MERITS = ("chosen", "rejected"), ("input", "history"), candidates.MERITS
# The first that fits wins. SFT falls back on the better side of a pair, so most of those come late.
LAYOUTS = (
    Layout(
        "prompt and completion",
        ("prompt", "completion"),
        lambda r: _explicit(r, "completion"),
        1,
        ("thinking", "label"),
    ),
    Layout("messages and a pair", ("messages", *_PAIR), lambda r: _continued(r, *_PAIR), 2, (), _is_open),
    Layout(
        "messages and a completion",
        ("messages", "completion"),
        lambda r: _continued(r, "completion"),
        1,
        ("thinking", "label"),
        _is_open,
    ),
    Layout("messages", ("messages",), lambda r: _conversation(_messages(r)), 1, ("label",)),
    Layout("Alpaca with ranked outputs", ("instruction", "output"), _ranked, 2, _ALPACA + _MERITS, _is_ranked),
    Layout("Alpaca", ("instruction", "output"), lambda r: _alpaca(r, "output"), 1, (*_ALPACA, "thinking")),
    Layout("explicit-prompt pairs", ("prompt", *_PAIR), lambda r: _explicit(r, *_PAIR), 2),
    Layout("Alpaca pairs", ("instruction", *_PAIR), lambda r: _alpaca(r, *_PAIR), 2, _ALPACA),
    Layout("implicit-prompt pairs", _PAIR, _implicit, 2),
    Layout("candidates", ("prompt", "candidates"), _judged(_explicit), 2, _MERITS, candidates.are_judged),
    Layout(
        "Alpaca with candidates",
        ("instruction", "candidates"),
        _judged(_alpaca),
        2,
        _ALPACA + _MERITS,
        candidates.are_judged,
    ),
    Layout("plain text", ("text",), _document, 1),
)
# For a task that has the model write the answers.
PROMPTS = (
    Layout("messages alone", ("messages",), _unanswered(_continued), 0, (), _is_open),
    Layout("prompts alone", ("prompt",), _unanswered(_explicit), 0),
    Layout("instructions alone", ("instruction",), _unanswered(_alpaca), 0, _ALPACA),
)


def with_turns_parsed(row: Fields) -> Fields:
    """A spreadsheet's cell holds a conversation as JSON text, which the model should not learn to write."""
    texts = [n for n in ("prompt", "completion", *_PAIR) if isinstance(row.get(n), str) and _TURNS.match(row[n])]
    return {**row, **{name: structure(row, name, list) for name in texts}} if texts else row


def with_context(example: Example, row: Fields, layout: Layout) -> Example:
    """Adds the fields of `CONTEXT`, and the answer's thinking."""
    thinking = _text(row.get("thinking", ""), "thinking").strip() if "thinking" in layout.takes else ""
    system = _text(row.get("system", ""), "system")
    arguments = structure(row, "chat_template_kwargs", dict)
    if tools := structure(row, "tools", list):
        arguments["tools"] = [_tool(tool) for tool in tools]
    if not system.strip() and not arguments and not thinking:
        return example
    if isinstance(example, Text) and example.is_document:
        raise RowError("plain text cannot have a system prompt or tools")
    chat = example.as_chat()
    prompt, answers = chat.prompt, chat.answers
    if system.strip() and prompt[:1] != [turn("system", system)]:
        if prompt and prompt[0]["role"] == "system":
            raise RowError("`system` differs from the conversation's own system message")
        prompt = [turn("system", system), *prompt]
    if thinking and answers[0]:
        answers = ([*answers[0][:-1], answers[0][-1] | {THINKING: thinking}],)
    return replace(chat, prompt=prompt, answers=answers, template_arguments=arguments)


def _tool(tool: Any) -> Any:
    """ShareGPT gives the bare function, and templates expect it wrapped."""
    is_bare = isinstance(tool, dict) and "name" in tool and "function" not in tool
    return {"type": "function", "function": tool} if is_bare else tool

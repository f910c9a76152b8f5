"""The layouts that rows come in, such as Alpaca or ShareGPT, and how each is converted to an example.

A row of rated candidates becomes one pair, its best candidate against its worst, or else a whole ranking.
To add a layout, write its conversion function and add an entry to `LAYOUTS`.
"""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from os.path import commonprefix
from typing import Any, NamedTuple

from lmbase.data import messages
from lmbase.data.candidates.ratings import RATINGS, Ratings, is_rated, ratings_of
from lmbase.data.candidates.selection import ONLY_TWO, Selection, best_and_worst
from lmbase.data.messages import MAX_TURNS, Chat, Example, Text, Turns, is_learned, structure, to_turns, turn
from lmbase.data.records import Fields
from lmbase.data.rows import COMPLETIONS, PREFERENCES, PROMPTS, DataKind
from lmbase.errors import LeftOut, RowError

# Other names for a field, used when a row does not have Trimtab's name for it.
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
PROMPT_FIELDS = {"prompt", "instruction", "messages", *ALIASES["instruction"], *ALIASES["messages"]}
CONTEXT = ("system", "tools", "chat_template_kwargs")  # optional in every layout
_PAIR, _ALPACA, _EXTRAS = PREFERENCES.roles, ("input", "history"), ("thinking", "label")
_RANKED = _ALPACA + RATINGS
Select = Callable[[list[Any], Ratings], Selection]


class Layout(NamedTuple):
    name: str
    needs: tuple[str, ...]  # the required fields
    convert: Callable[[Fields], Example]
    kind: DataKind
    takes: tuple[str, ...] = ()  # the optional fields, besides `CONTEXT`
    test: Callable[[Fields], bool] = lambda row: True
    selected: Callable[[Fields, Select], Example] | None = None  # converts a row with any of its candidates

    def fits(self, row: Fields) -> bool:
        return all(name in row for name in self.needs) and self.test(row)


def _text(value: Any, name: str) -> str:
    if type(value) is int:  # An answer such as 42. For a float or a boolean, the original spelling is unknown.
        return str(value)
    if not isinstance(value, str):
        fix = ". Put it in quotes, as the model should write it" * isinstance(value, bool | float)
        raise RowError(f"`{name}` is a {type(value).__name__}, but must be text{fix}")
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
    # The answers are whole conversations. Datasets such as UltraFeedback repeat the prompt inside them.
    said = "\n".join(message["content"] for message in answers[0])
    if missing := [message for message in prompt if message["content"].strip() not in said]:
        if any(message["role"] != "system" for message in missing):
            raise RowError("`prompt` differs from the prompt that is repeated inside the answer")
        answers = tuple(missing + answer for answer in answers)
    if names == _PAIR:
        return _implicit(dict(zip(names, answers, strict=True)))
    return _branching(*map(to_turns, answers)) if len(names) > 1 else conversation(answers[0])


def _implicit(row: Fields) -> Example:
    chosen, rejected = row["chosen"], row["rejected"]
    if chosen == rejected:
        raise RowError("chosen and rejected are the same")
    if isinstance(chosen, str) and isinstance(rejected, str):
        shared = commonprefix([chosen, rejected])
        dialogue = messages.is_transcript(shared)
        start = messages.split_transcript(shared) if dialogue else max(shared.rfind(" "), shared.rfind("\n"), 0)
        return Text(shared[:start], (chosen[start:], rejected[start:]), is_request=dialogue)
    return _branching(to_turns(chosen), to_turns(rejected))


def _branching(*chats: Turns) -> Chat:
    """The turns that all the conversations start with are the prompt."""
    differ = (at for at, turns in enumerate(zip(*chats, strict=False)) if turns.count(turns[0]) < len(turns))
    start = next(differ, min(map(len, chats)))
    return Chat(chats[0][:start], tuple(chat[start:] for chat in chats))


def conversation(turns: Turns) -> Chat:
    spoken = [index for index, message in enumerate(turns) if is_learned(message)]
    if not spoken and any(message["role"] == "assistant" for message in turns):
        raise LeftOut("every assistant turn is marked as one that should not be learned")
    if not spoken:
        raise RowError("the conversation has no assistant turn to train on")
    return Chat(turns[: spoken[-1]], ([turns[spoken[-1]]],), learn_history=True)


def turns_of(row: Fields) -> Turns:
    return to_turns(structure(row, "messages", list) if isinstance(row["messages"], str) else row["messages"])


def _is_open(row: Fields) -> bool:
    """Whether `messages` still awaits an answer: its last turn is not the assistant's."""
    try:
        return all(message["role"] != "assistant" for message in turns_of(row)[-1:])
    except RowError:
        return True


def _is_answered(row: Fields) -> bool:
    return not _is_open(row) and isinstance(row["rejected"], str | list | dict)


def _continued(row: Fields, *names: str) -> Chat:
    return Chat(turns_of(row), tuple(_turns(row, name, "assistant") for name in names))


def _against_last_turn(row: Fields) -> Example:
    """ms-swift's pairs: the conversation ends in the chosen answer, and `rejected` is an answer or another one."""
    chosen, rejected = turns_of(row), _turns(row, "rejected", "assistant")
    if rejected and rejected[0]["role"] != "assistant":
        return _implicit({"chosen": chosen, "rejected": rejected})
    start = max((at + 1 for at, message in enumerate(chosen) if message["role"] == "user"), default=0)
    return Chat(chosen[:start], (chosen[start:], rejected))


def alpaca(row: Fields, *names: str) -> Example:
    history = structure(row, "history", list)
    if 2 * len(history) > MAX_TURNS or not all(isinstance(past, list) and len(past) == 2 for past in history):
        raise RowError(f"`history` must be a list of at most {MAX_TURNS // 2} [question, answer] pairs")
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


def _outputs(row: Fields) -> list[Any]:
    if not _is_ranked(row) or not row["output"]:
        raise RowError("`output` is not a list of answers")
    return list(row["output"])


def _first_and_last_output(row: Fields) -> Example:
    outputs = _outputs(row)
    if any(name in row for name in RATINGS):
        return _rated(alpaca, {**row, "candidates": outputs})
    example = alpaca({**row, "chosen": outputs[0], "rejected": outputs[-1]}, *_PAIR)
    return replace(example, remarks=(ONLY_TWO,) * (len(outputs) > 2))


def _selected_outputs(row: Fields, select: Select) -> Example:
    outputs = _outputs(row)
    order = {} if any(name in row for name in RATINGS) else {"ranks": list(range(len(outputs)))}
    return _rated(alpaca, {**row, **order, "candidates": outputs}, select)


def _of(convert: Callable[..., Example], *names: str) -> Callable[[Fields], Example]:
    """Converts a row whose answers are in these fields."""
    return lambda row: convert(row, *names)


def _rated(convert: Callable[..., Example], row: Fields, select: Select = best_and_worst) -> Example:
    candidates = structure(row, "candidates", list)
    if len(candidates) < 2:
        raise RowError("it has fewer than two candidates")
    answers, scores, ranks, remarks, labels = select(candidates, ratings_of(row, candidates))
    names = [f"candidates[{at}]" for at in range(len(answers))] if ranks or labels else _PAIR
    example = convert({**row, **dict(zip(names, answers, strict=True))}, *names)
    return replace(example, scores=scores, ranks=ranks, remarks=remarks, labels=labels)


def _with_candidates(name: str, prompt: str, convert: Callable[..., Example], takes: tuple[str, ...]) -> Layout:
    rated = partial(_rated, convert)
    return Layout(name, (prompt, "candidates"), rated, PREFERENCES, takes, is_rated, rated)


def _unanswered(convert: Callable[..., Example]) -> Callable[[Fields], Example]:
    return lambda row: convert({**row, "completion": messages.UNANSWERED}, "completion")


def _document(row: Fields) -> Text:
    return Text("", (_text(row["text"], "text"),), is_request=False, is_document=True)


# The first layout that fits is used. SFT can also read a pair's chosen answer, so most pair layouts come late.
LAYOUTS = (
    Layout("prompt and completion", ("prompt", "completion"), _of(_explicit, "completion"), COMPLETIONS, _EXTRAS),
    Layout("messages and a pair", ("messages", *_PAIR), _of(_continued, *_PAIR), PREFERENCES, (), _is_open),
    Layout(
        "messages and a completion",
        ("messages", "completion"),
        _of(_continued, "completion"),
        COMPLETIONS,
        _EXTRAS,
        _is_open,
    ),
    Layout("messages alone", ("messages",), _unanswered(_continued), PROMPTS, (), _is_open),
    Layout("messages", ("messages",), lambda row: conversation(turns_of(row)), COMPLETIONS, ("label",)),
    Layout(
        "Alpaca with ranked outputs",
        ("instruction", "output"),
        _first_and_last_output,
        PREFERENCES,
        _RANKED,
        _is_ranked,
        _selected_outputs,
    ),
    Layout("Alpaca", ("instruction", "output"), _of(alpaca, "output"), COMPLETIONS, (*_ALPACA, "thinking")),
    Layout("explicit-prompt pairs", ("prompt", *_PAIR), _of(_explicit, *_PAIR), PREFERENCES),
    Layout("Alpaca pairs", ("instruction", *_PAIR), _of(alpaca, *_PAIR), PREFERENCES, _ALPACA),
    Layout("implicit-prompt pairs", _PAIR, _implicit, PREFERENCES),
    _with_candidates("candidates", "prompt", _explicit, RATINGS),
    _with_candidates("Alpaca with candidates", "instruction", alpaca, _RANKED),
    Layout(
        "messages and a rejected answer",
        ("messages", "rejected"),
        _against_last_turn,
        PREFERENCES,
        (),
        _is_answered,
    ),
    Layout("plain text", ("text",), _document, COMPLETIONS),
    Layout("prompts alone", ("prompt",), _unanswered(_explicit), PROMPTS),
    Layout("instructions alone", ("instruction",), _unanswered(alpaca), PROMPTS, _ALPACA),
)


def last_answer(row: Fields, layout: Layout) -> Example:
    """The row's example, with every turn before its last answer as the prompt. A label is about that answer."""
    example = layout.convert(row)
    if not isinstance(example, Chat) or not example.learn_history:
        return example
    # `conversation` ends at an earlier answer if the last one has a `weight` of 0.
    name = layout.needs[-1]
    turns = turns_of(row) if name == "messages" else _turns(row, name, "assistant")
    if not all(map(is_learned, [message for message in turns if message["role"] == "assistant"][-1:])):
        raise LeftOut("the answer is marked as one that should not be learned")
    return replace(example, learn_history=False)


def checked(row: Fields, layout: Layout) -> Fields:
    """The row with its turns parsed, if it has all that the layout needs."""
    for name in layout.needs:
        if name not in row:
            raise RowError(f"`{name}` is missing")
    if row.get("image") or row.get("images"):
        raise RowError("the row has images, and Trimtab trains on text only")
    return with_turns_parsed(row)


def with_turns_parsed(row: Fields) -> Fields:
    """Parses conversations that are JSON text, as in a spreadsheet. Otherwise the model would learn the JSON."""
    texts = [n for n in ("prompt", "completion", *_PAIR) if isinstance(row.get(n), str) and _TURNS.match(row[n])]
    return {**row, **{name: structure(row, name, list) for name in texts}} if texts else row


def with_context(example: Example, row: Fields, layout: Layout) -> Example:
    """Adds the fields of `CONTEXT`, and the answer's thinking."""
    thinking = _text(row.get("thinking", ""), "thinking").strip() if "thinking" in layout.takes else ""
    system = _text(row.get("system", ""), "system")
    arguments = structure(row, "chat_template_kwargs", dict)
    if tools := tools_of(row):
        arguments["tools"] = tools
    if not system.strip() and not arguments and not thinking:
        return example
    if isinstance(example, Text) and example.is_document:
        raise RowError("a plain `text` row cannot have a system prompt or tools")
    chat = example.as_chat()
    prompt, answers = chat.prompt, chat.answers
    if system.strip() and prompt[:1] != [turn("system", system)]:
        if prompt and prompt[0]["role"] == "system":
            raise RowError("the `system` field differs from the system message inside the conversation")
        prompt = [turn("system", system), *prompt]
    if thinking and answers[0]:
        answers = ([*answers[0][:-1], answers[0][-1] | {messages.THINKING: thinking}],)
    return replace(chat, prompt=prompt, answers=answers, template_arguments=arguments)


def tools_of(row: Fields) -> list[Any]:
    return [_tool(tool) for tool in structure(row, "tools", list)]


def _tool(tool: Any) -> Any:
    """ShareGPT gives the bare function, and templates expect it wrapped."""
    is_bare = isinstance(tool, dict) and "name" in tool and "function" not in tool
    return {"type": "function", "function": tool} if is_bare else tool

"""Applies what each assistant turn says about its own loss."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from lmbase.data.layouts import conversation, with_turns_parsed
from lmbase.data.messages import LOSS_SPANS, ROLES, THINKING, TRAIN_DETAIL, Chat, Example, Message, structure
from lmbase.data.records import Fields, field_key
from lmbase.data.verdicts.spellings import (
    UnreadableVerdict,
    filled,
    is_good,
    is_guess,
    is_verdict,
    may_be_bad,
    meaning,
)
from lmbase.errors import LeftOut, RowError, quoted

# Keys of a message, each with whether true means that the turn has a loss.
_TURN_FLAGS = dict.fromkeys(("masked", "no_loss", "ignore_loss"), False) | dict.fromkeys(
    ("loss", "has_loss", "loss_mask", "step_loss_mask", "loss_scale", "training", "trainable", "learn"), True
)
_LIKE_A_FLAG = re.compile(r"(^|[\W_])(train|loss|learn|mask|ignore)")
_CONTENT = ("role", "content", "weight", "tool_calls", THINKING, TRAIN_DETAIL)
_RAW_CONTENT = {*_CONTENT, "from", "value", "function_call", "thinking", "reasoning"}


def notes_on(message: Message) -> Fields:
    """The keys of an assistant's message that are not part of what it says, such as its `rating`."""
    own = {field_key(str(key)): value for key, value in message.items()} if len(message) > 2 else {}
    is_answer = ROLES.get(field_key(str(own.get("role") or own.get("from")))) == "assistant"
    return {key: value for key, value in own.items() if key not in _RAW_CONTENT} if is_answer else {}


def notes_in(row: Fields) -> Iterator[Fields]:
    """Those of each answer in the row's conversation. A malformed row is dropped later, with its reason."""
    with suppress(RowError):
        row = with_turns_parsed(row)
        for name in ("prompt", "messages", "completion", "output"):
            value = structure(row, name, list) if name == "messages" else row.get(name)
            messages = value if isinstance(value, list) else [value]
            yield from filter(None, (notes_on(message) for message in messages if isinstance(message, dict)))


def with_turn_flags(example: Example) -> Example:
    """A turn that gets no loss stays in the context. Where answers have labels, a bad one still gets a loss."""
    if not isinstance(example, Chat):
        return example
    if all(len(message) == 2 for turns in (example.prompt, *example.answers) for message in turns):
        return example
    flagged = partial(_flagged, reads_verdicts=not example.labels)
    prompt, *answers = (list(map(flagged, turns)) for turns in (example.prompt, *example.answers))
    if len(answers) > 1 and any(LOSS_SPANS in message for answer in answers for message in answer):
        raise RowError("only part of an answer is marked for training, but a pair compares whole answers")
    if example.learn_history:
        return conversation(prompt + answers[0])
    if len(answers) == 1 and answers[0] and answers[0][-1].get("weight") == 0:
        raise LeftOut("the answer is marked as one that should not be learned")
    return replace(example, prompt=prompt, answers=tuple(answers))


def _flagged(message: Message, *, reads_verdicts: bool) -> Message:
    if message["role"] != "assistant" or len(message) == 2:
        return message
    fix = "If this key of a message means something else, rename it."
    message, learned = dict(message), []
    for key in _TURN_FLAGS.keys() & message.keys():
        learned.append(is_good(key, message.pop(key), fix) == _TURN_FLAGS[key])
    for key, value in filled({key: value for key, value in message.items() if key not in _CONTENT}):
        if reads_verdicts and is_verdict(key, [value]) and not is_guess(key):
            learned.append(is_good(key, value, fix))
            message.pop(key, None)
        elif _may_be_flag(key, value) or (reads_verdicts and is_verdict(key, [value]) and may_be_bad(key, value)):
            # Some programs set `mask` on the turns to train on, and some on the others.
            raise UnreadableVerdict(
                f"a message has `{key}` set to {quoted(value, 40)}, and Trimtab cannot tell whether that means "
                f"to train on it. Replace it with `loss: true` or `loss: false`. {fix}"
            )
    if TRAIN_DETAIL in message:
        spans = _spans(message.pop(TRAIN_DETAIL), len(message["content"]))
        learned.append(bool(spans))
        message |= {LOSS_SPANS: spans} if spans and spans != [(0, len(message["content"]))] else {}
    return message if all(learned) else message | {"weight": 0}


def _may_be_flag(key: str, value: Any) -> bool:
    return key == "mask" or bool(_LIKE_A_FLAG.search(key) and meaning(value) is not None)


def _spans(detail: Any, length: int) -> list[tuple[int, int]]:
    """Axolotl's ranges of characters, which include their ends. Text that no range covers gets no loss."""
    try:
        ranges = [(int(part["begin_offset"]), int(part["end_offset"]) + 1, part["train"]) for part in detail]
    except (TypeError, KeyError, ValueError, OverflowError) as error:
        raise RowError(f"`{TRAIN_DETAIL}` is not a list of `begin_offset`, `end_offset` and `train`") from error
    spans: list[tuple[int, int]] = []
    for start, stop in sorted(r[:2] for r in ranges if is_good("train", r[2], f"It is in `{TRAIN_DETAIL}`.")):
        if not 0 <= start < min(stop, length):
            raise RowError(f"a range in `{TRAIN_DETAIL}` is outside the message's text")
        first, last = spans.pop() if spans and spans[-1][1] >= start else (start, stop)
        spans.append((first, min(max(last, stop), length)))
    return spans

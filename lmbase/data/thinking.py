"""The markup of a reasoning model's thinking, for the templates that do not write it themselves."""

import re

from lmbase.data.messages import THINKING, Message

# Templates name this switch in one of two ways.
MODE_ON = {"enable_thinking": True, "thinking": True}
TAGS = re.compile(r"</?think>")
_OPEN, _CLOSE = "<think>", "</think>"
_CHANNEL, _CHANNEL_END = "<|channel>thought\n", "<channel|>"  # Gemma 4's
_INLINE = re.compile(r"\s*<think>(.*?)</think>(.*)", re.DOTALL)


def split(message: Message) -> tuple[str, Message]:
    """The thinking, whether it has a field or opens the text, and the message without it."""
    plain = {key: value for key, value in message.items() if key != THINKING}
    if THINKING not in message and (found := _INLINE.fullmatch(message["content"])):
        return found[1].strip(), plain | {"content": found[2].lstrip()}
    return message.get(THINKING, "").strip(), plain


def is_unfinished(text: str) -> bool:
    """Whether an answer ends inside its thinking."""
    return text.lstrip().startswith(_OPEN) and _CLOSE not in text


def in_tags(thinking: str) -> str:
    return f"{_OPEN}\n{thinking}\n{_CLOSE}\n\n"


def has_channel(source: str) -> bool:
    return _CHANNEL.strip() in source


def is_closed(prompt: str) -> bool:
    """Whether this generation prompt leaves the model no room to think."""
    return prompt.rstrip().endswith((_CLOSE, _CHANNEL_END))


def before_answer(thinking: str, prompt: str, finished: str, source: str) -> str:
    """What the model writes after this generation prompt and before its answer.

    `finished` is the text that precedes the answer in the finished chat, which shows how tags are spaced.
    """
    if prompt.rstrip().endswith(_OPEN):
        own = re.search(rf"{_CLOSE}\s*$", finished)
        return thinking + (own[0] if own else f"\n{_CLOSE}\n\n")
    if not thinking:
        return ""
    return f"{_CHANNEL}{thinking}\n{_CHANNEL_END}" if has_channel(source) else in_tags(thinking)

"""A prompt and its answer as the encoder's tokens: `Question: <prompt>\\nAnswer: <answer>`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from attribution.corpus import PlainText

MAX_TOKENS, MAX_PROMPT_WORDS = 512, 256
# Texts are shortened to this many characters per allowed token before tokenizing. Real tokens are far shorter.
_CHARACTERS_PER_TOKEN = 32


class EncoderInput(NamedTuple):
    ids: list[int]
    answer_start: int
    is_truncated: bool
    answer_end: int  # Only the closing special tokens follow.


def tokenize(tokenizer: Any, raw: Sequence[PlainText], limit: int) -> list[EncoderInput]:
    """A long prompt keeps its end, where the question is, and a long answer its start. Each gets at least half."""

    def encode(texts: list[str]) -> list[list[int]]:
        ids: list[list[int]] = tokenizer(
            texts, add_special_tokens=False, split_special_tokens=True, return_attention_mask=False, verbose=False
        )["input_ids"]
        return ids

    question, turn = encode(["Question:", "\nAnswer:"])
    marked = tokenizer("Question:", return_special_tokens_mask=True)
    start = marked["special_tokens_mask"].index(0)
    opening, closing = marked["input_ids"][: start + len(question)], marked["input_ids"][start + len(question) :]
    room, reach = limit - len(opening + turn + closing), limit * _CHARACTERS_PER_TOKEN
    kept = [PlainText(_last_words(prompt.strip()[-reach:]), answer.strip()[:reach]) for prompt, answer in raw]
    prompts, answers = (encode([" " + text for text in texts]) for texts in zip(*kept, strict=True))
    inputs = []
    for whole, part, prompt, answer in zip(raw, kept, prompts, answers, strict=True):
        is_truncated = len(prompt) + len(answer) > room or part != tuple(text.strip() for text in whole)
        answer = answer[: max(room - len(prompt), room // 2)]
        asked = opening + prompt[max(len(prompt) + len(answer) - room, 0) :] + turn
        inputs.append(EncoderInput(asked + answer + closing, len(asked), is_truncated, len(asked + answer)))
    return inputs


def _last_words(text: str) -> str:
    pieces = text.rsplit(maxsplit=MAX_PROMPT_WORDS)
    return text if len(pieces) <= MAX_PROMPT_WORDS else text[len(pieces[0]) :].lstrip()

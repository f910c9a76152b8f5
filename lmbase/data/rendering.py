"""Turns an example into a row of tokens with loss masks. Every task renders its rows here.

A row over `max_length` is truncated in three steps, until it fits: its oldest turns are removed, then the start of
the user's message, and last the end of the answer. All the answers of a row keep the same prompt.
"""

from bisect import bisect_left
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain, combinations, compress, takewhile, zip_longest

import numpy as np
import xxhash

from lmbase.data.messages import UNANSWERED, Chat, Example, Text, Turns, answered, is_learned, turn
from lmbase.data.rendered_text import RenderedText
from lmbase.data.rows import Answer, Ids, Row, Tokens, roles_of, shared_length
from lmbase.data.templates import Template
from lmbase.errors import RowError


@dataclass(frozen=True)
class Renderer:
    template: Template
    max_length: int | None
    verbatim: bool = False  # Plain text is not wrapped in chat turns.
    keep_tail: bool = False  # Include what follows the last stop token in the loss, as TRL does.
    keep_start: bool = False  # Truncate only the end of a long row, as TRL does.
    _expected: dict[int, tuple[Example, list[RenderedText]]] = field(default_factory=dict, compare=False)

    def as_rendered(self, example: Example) -> Example:
        """Text becomes turns where it is a transcript, or a request to a chat model."""
        if isinstance(example, Chat) or self.verbatim or not example.is_request:
            return example
        return example.as_chat() if example.is_transcript or self.template.is_native else example

    def expect(self, examples: Iterable[Example]) -> None:
        """Tokenizes the examples that `render` gets next in one batch. This is only for speed."""
        self._expected.clear()
        for example in filter(self._is_tried_whole, examples):
            with suppress(RowError):
                check_complete(example)
                self._expected[id(example)] = example, self._texts(example)
        self.template.encode.expect(rendered.text for _, own in self._expected.values() for rendered in own)

    def unread_keys(self, example: Example) -> Iterable[str]:
        return self.template.unread_keys(example) if isinstance(example, Chat) else ()

    def _is_tried_whole(self, example: Example) -> bool:
        """False for a long history, which is truncated first, so that no time goes into turns that are removed."""
        return isinstance(example, Text) or self.keep_start or not example.learn_history or len(example.prompt) < 8

    def render(self, line: int, example: Example) -> tuple[Row, list[str]]:
        """The row, and a description of each truncation. Raises `RowError` if the row cannot be used."""
        example = self.as_rendered(example)
        cuts: list[str] = []
        check_complete(example)
        prompt_key = _prompt_key(example)
        if isinstance(example, Chat) or not self.verbatim:
            self.template.check_no_markup(example)
        if isinstance(example, Text) and example.is_document:
            answers = _answers(example, self._pieces(example))
            return Row(line, answers, prompt_key=prompt_key, is_document=True), cuts
        is_whole = self._is_tried_whole(example)
        texts, sequences = self._tokenize(example) if is_whole else ([], [])
        if isinstance(example, Chat) and not self.keep_start and (not is_whole or self._excess(sequences)):
            shorter = self._without_oldest_turns(example)
            if lost := len(example.prompt) - len(shorter.prompt):
                cuts.append(f"removed its {lost} oldest turns")
            texts, sequences = self._tokenize(example := shorter)
        # The message to truncate is the last user message before the loss mask starts.
        question = question_of(example, 0 if isinstance(example, Chat) and example.learn_history else -1)
        if self._excess(sequences) and not self.keep_start:
            sequences = self._truncate_prompt(sequences, texts[0], question, cuts)
        if excess := self._excess(sequences):
            cuts.append(f"removed the last {excess} tokens of its answer")
            sequences = [Tokens(s.ids[: self.max_length], s.loss_mask[: self.max_length]) for s in sequences]
        if not all(sequence.loss_mask.any() for sequence in sequences):
            raise RowError(f"no answer is left after truncation to `max_length` ({self.max_length} tokens)")
        answers = _answers(example, sequences)
        for (i, first), (j, second) in combinations(enumerate(answers), 2):
            if np.array_equal(first.sequences[0].ids, second.sequences[0].ids):
                roles = roles_of(len(answers))
                raise RowError(f"{roles[i]} and {roles[j]} are the same" + (" after truncation" if cuts else ""))
        return Row(line, answers, prompt_key), cuts

    def prompt(self, example: Example) -> Ids:
        """The generation prompt for the example's last answer, truncated to fit."""
        example = self.as_rendered(example)
        if isinstance(example, Chat):
            unanswered = answered(replace(example, learn_history=False), [turn("assistant", UNANSWERED)])
            return self.render(0, unanswered)[0].prompt
        # Not through `render`, in which an answer could merge with the prompt's last token.
        ids = self.template.encode(self.template.opening(example.prompt))
        return ids[-(self.max_length - 1) :] if self.max_length else ids

    def _pieces(self, document: Text) -> list[Tokens]:
        """Pieces overlap by one token, so that every token but the document's first is predicted exactly once."""
        ids = self.template.encode(self.template.render_text(document, document.answers[0]).text)
        length = self.max_length or len(ids)
        pieces = [ids[start : start + length] for start in range(0, len(ids) - 1, max(length - 1, 1))]
        if not pieces:
            raise RowError("the text is empty")
        return [Tokens(piece, np.arange(len(piece)) > 0) for piece in pieces]

    def _texts(self, example: Example) -> list[RenderedText]:
        if isinstance(example, Text):
            return [self.template.render_text(example, answer) for answer in example.answers]
        return self.template.render_chat(example, keep_tail=self.keep_tail)

    def _tokenize(self, example: Example) -> tuple[list[RenderedText], list[Tokens]]:
        texts = known[1] if (known := self._expected.pop(id(example), None)) else self._texts(example)
        sequences = [self._tokens(rendered) for rendered in texts]
        for at in compress(range(len(sequences)), example.unfinished):
            sequences[at] = self._without_stop(sequences[at])
        if len(example.answers) > 1:
            if len(sequences) > len(example.answers):
                raise RowError("an answer has several turns, but the chat template rewrites earlier turns")
            # If one answer merges with the prompt's last token, every answer's loss starts at that token.
            starts = [len(sequence.prompt) for sequence in sequences]
            for sequence, start in zip(sequences, starts, strict=True):
                sequence.loss_mask[min(starts) : start] = True
        return texts, sequences

    def _tokens(self, rendered: RenderedText) -> Tokens:
        ids = self.template.encode(rendered.text)
        loss_mask = np.zeros(len(ids), np.bool_)
        positions = self.template.encode.positions(rendered.text, ids, [*chain(*rendered.spans)])
        for start, stop in zip(positions[::2], positions[1::2], strict=True):
            loss_mask[max(start, 1) : stop] = True
        return Tokens(ids, loss_mask)

    def _without_stop(self, sequence: Tokens) -> Tokens:
        """An answer that was cut off must not teach the model to stop there."""
        stops = np.flatnonzero(np.isin(sequence.ids, self.template.stop_ids) & sequence.loss_mask)
        end = stops[-1] if len(stops) else -1
        return Tokens(sequence.ids[:end], sequence.loss_mask[:end])

    def _excess(self, sequences: list[Tokens]) -> int:
        longest = max(len(sequence.ids) for sequence in sequences)
        return 0 if self.max_length is None else max(longest - self.max_length, 0)

    def _without_oldest_turns(self, example: Chat) -> Chat:
        """Drops the fewest whole exchanges that make the row fit, or all but the last one."""
        system = [message for message in example.prompt[:1] if message["role"] == "system"]
        starts = [index for index, message in enumerate(example.prompt) if message["role"] == "user"]

        def from_turn(start: int) -> Chat:
            return replace(example, prompt=system + example.prompt[start:]) if start else example

        def fits(start: int) -> bool:
            texts = self._texts(replace(from_turn(start), learn_history=False))
            return all(len(self.template.encode(rendered.text)) <= limit for rendered in texts)

        limit = self.max_length or 0
        if not limit or len(starts) < 2 or fits(0):
            return example
        return from_turn(starts[bisect_left(starts, True, 1, len(starts) - 1, key=fits)])

    def _truncate_prompt(
        self, sequences: list[Tokens], rendered: RenderedText, question: str, cuts: list[str]
    ) -> list[Tokens]:
        """Removes the start of the user's message, but keeps `max_length // 4` tokens after the turn's header."""
        assert self.max_length is not None
        length = min(len(sequence.prompt) for sequence in sequences)
        words = max(rendered.text.rfind(question.strip(), 0, rendered.spans[0][0]), 0)
        header = shared_length(self.template.encode(rendered.text[:words]), sequences[0].ids)
        keep = max(length - self._excess(sequences), header + self.max_length // 4)
        if keep >= length:
            return sequences
        lost = np.s_[header : header + length - keep]
        cuts.append(f"removed {length - keep} tokens from the start of its prompt")
        return [Tokens(np.delete(s.ids, lost), np.delete(s.loss_mask, lost)) for s in sequences]


class PromptRenderer(Renderer):
    """Renders prompts with a placeholder answer, so that `Row.prompt` is exactly the generation prompt."""

    def render(self, line: int, example: Example) -> tuple[Row, list[str]]:
        row, cuts = super().render(line, example)
        if isinstance(example := self.as_rendered(example), Chat):
            return row, cuts
        ids = np.concatenate([prompt := self.prompt(example), self.template.encode(self.template.stop)])
        lost = len(self.template.encode(self.template.opening(example.prompt))) - len(prompt)
        row = replace(row, answers=(Answer((Tokens(ids, np.arange(len(ids)) >= len(prompt)),)),))
        return row, [f"removed {lost} tokens from the start of its prompt"] * bool(lost)


def _answers(example: Example, sequences: list[Tokens]) -> tuple[Answer, ...]:
    """A single answer owns all the sequences. Where there are several answers, each has exactly one."""
    groups = [(sequence,) for sequence in sequences] if len(example.answers) > 1 else [tuple(sequences)]
    ratings = example.labels, example.scores, example.ranks
    return tuple(Answer(*own) for own in zip_longest(groups, *ratings))


def question_of(example: Example, at: int = -1) -> str:
    """The content of one of the user's turns."""
    if isinstance(example, Text):
        return example.prompt
    asked: list[str] = [message["content"] for message in example.prompt if message["role"] == "user"]
    return (asked or [""])[at]


def _prompt_key(example: Example) -> bytes:
    """A digest of the messages that come before the loss mask starts."""
    if isinstance(example, Text):
        return xxhash.xxh3_128_digest(ascii(example.answers if example.is_document else example.prompt).encode())
    opening = takewhile(lambda m: not example.learn_history or m["role"] != "assistant", example.prompt)
    said = [(message["role"], message["content"].strip()) for message in opening]
    return xxhash.xxh3_128_digest(ascii(said).encode())


def _is_empty(part: str | Turns) -> bool:
    if isinstance(part, str):
        return not part.strip()
    spoken = [message for message in part if message["role"] != "system"]
    return not any(message["content"].strip() or message.get("tool_calls") for message in spoken)


def check_complete(example: Example) -> None:
    if _is_empty(example.prompt) and not (isinstance(example, Text) and example.is_document):
        raise RowError("the prompt is empty (if the file has it under another name, map that in `data.columns`)")
    history = example.prompt if isinstance(example, Chat) and example.learn_history else []
    if any(_is_empty([message]) for message in history if is_learned(message) or message["role"] == "user"):
        raise RowError("a turn of the conversation is empty")
    for answer in example.answers:
        if _is_empty(answer):
            raise RowError("an answer is empty")
        if isinstance(answer, list) and not answer[0]["role"] == answer[-1]["role"] == "assistant":
            raise RowError("an answer does not start and end with an assistant turn")
        if isinstance(answer, list) and not is_learned(answer[-1]):
            raise RowError("the answer's last turn has `weight` 0, which excludes it from training")

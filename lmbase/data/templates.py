"""Applies the chat template to an example, and finds the spans of text that the model should learn to write.

Each assistant turn is rendered twice: up to its generation prompt, and with the turn itself. Its span is the
difference. So the template needs no `{% generation %}` markers, and each turn is trained in the same context that
the model would see when generating it.

Some templates write a finished turn differently from how the model generates it: they drop its thinking, or move
the system prompt. The turn is then put together from the generation prompt, the thinking and the finished answer.
"""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from datetime import date
from functools import cache, cached_property, partial
from itertools import chain
from typing import Any

import jinja2
import numpy as np
import xxhash

from lmbase.data import long_chats, thinking
from lmbase.data.encoding import TurnTokenizer
from lmbase.data.messages import LOSS_SPANS, THINKING, Chat, Example, Message, Text, Turns, is_learned, turn
from lmbase.data.rendered_text import (
    OTHER_TEMPLATE,
    RenderedText,
    check_survives,
    merge_continuations,
    with_marked_parts,
)
from lmbase.data.rows import Ids
from lmbase.errors import InputError, RowError, first_line

_PLAIN_TURNS = (
    "{% if tools %}Tools: {{ tools | tojson }}{{ '\\n\\n' }}{% endif %}"
    "{% for message in messages %}"
    "{{ message.role | capitalize }}: {{ message.content | trim }}"
    "{% for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "{{ eos_token if message.role == 'assistant' }}{{ '\\n\\n' }}"
    "{% endfor %}"
    "{{ 'Assistant:' if add_generation_prompt }}"
)
_PLAIN_MARKS = [f"\n\n{role}:" for role in ("System", "User", "Assistant", "Tool")]
_SAMPLE = [turn("user", "Ready?"), turn("assistant", "Aye")]
_NOW = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_FEW_TURNS = 8  # Up to this many assistant turns, rendering each one's whole context is the faster way.
_READ_KEYS = {"role", "content", "weight", "tool_calls", THINKING, LOSS_SPANS}
_ANSWER_MARK = "\ue002"  # a private-use character, which templates pass through
# These go before a template that needs them, and are saved with it, so that a server writes the same prompts.
_AS_TYPED_PARTS = (
    "{%- set typed = namespace(turns=[]) %}{%- for m in messages %}"
    "{%- set parts = [{'type': 'text', 'text': m.content}] if m.content is string else m.content %}"
    "{%- set typed.turns = typed.turns + [dict(m, content=parts)] %}"
    "{%- endfor %}{%- set messages = typed.turns %}{{- '' }}"
)
_SYSTEM_IN_USER_TURN = (
    "{%- if messages[0]['role'] == 'system' and messages | length > 1 %}"
    "{%- set joined = messages[0]['content'] + '\\n\\n' + messages[1]['content'] %}"
    "{%- set messages = [{'role': messages[1]['role'], 'content': joined}] + messages[2:] %}"
    "{%- endif %}{{- '' }}"
)


class Template:
    """A tokenizer with its chat template, or with a plain `User:` and `Assistant:` one if it has none."""

    def __init__(self, tokenizer: Any, *, is_strict: bool = False, day: str | None = None) -> None:
        """With `is_strict`, a row is refused unless the template itself renders it, as in the first release.

        A template that prints today's date prints `day` instead, which is in ISO format.
        """
        if tokenizer.eos_token is None:
            raise InputError(
                f"The tokenizer of {tokenizer.name_or_path} has no `eos_token` to end answers. Set one."
            )
        self.tokenizer, self._is_strict = tokenizer, is_strict
        self.is_native = tokenizer.chat_template is not None
        adds_bos = tokenizer.encode("a")[:1] == [tokenizer.bos_token_id]
        self.bos: str = tokenizer.bos_token if adds_bos else ""
        self.source = tokenizer.chat_template or ("{{ bos_token }}" if adds_bos else "") + _PLAIN_TURNS
        self.day = (day or date.today().isoformat()) if "strftime_now" in str(self.source) else None
        added = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        self.special_tokens = sorted(added | set(tokenizer.all_special_tokens), key=len, reverse=True)
        self._special = re.compile("|".join(map(re.escape, self.special_tokens)))
        self._compiled: Callable[..., str] | None = None
        if self.is_native and isinstance(self.source, str) and not is_strict:
            self._adapt(_AS_TYPED_PARTS, _SAMPLE)
            self._adapt(_SYSTEM_IN_USER_TURN, [turn("system", "Be brief."), _SAMPLE[0]])
        try:
            self._sample = self.apply(_SAMPLE)
        except RowError as error:
            raise InputError(
                f"A two-turn chat cannot be rendered: {error}. Change `data.chat_template`."
            ) from error
        self._compiled = self._compile()
        # The token that ends an assistant turn, which in a base model's tokenizer is often not EOS.
        ending = self._special.search(self._sample, self._sample.rfind("Aye"))
        self.stop: str = ending[0] if ending else tokenizer.eos_token
        self.encode = TurnTokenizer(tokenizer, self._sample)  # the only way from text to ids

    def _adapt(self, addition: str, turns: Turns) -> None:
        """Puts `addition` before the template, if only that makes it write all of these turns."""
        original = self.source
        for source in (original, addition + original):
            self.source = source
            with suppress(RowError):
                text = self._render(turns, turns[-1]["role"] == "user", {})
                if all(message["content"] in text for message in turns):
                    return
        self.source = original

    def _source_for(self, tools: Any) -> str:
        """A tokenizer may have a second template for rows with tools."""
        source: str = (
            self.tokenizer.get_chat_template(None, tools) if isinstance(self.source, dict) else self.source
        )
        return _at_day(source, self.day) if self.day else source

    def _compile(self) -> Callable[..., str] | None:
        """`apply_chat_template` spends most of its time copying its arguments. Plain turns need no copy."""
        from transformers.utils.chat_template_utils import _compile_jinja_template

        compiled = _compile_jinja_template(self._source_for(None))
        render = partial(compiled.render, tools=None, documents=None, **self.tokenizer.special_tokens_map)
        return render if render(messages=_SAMPLE, add_generation_prompt=False) == self._sample else None

    @property
    def stop_ids(self) -> list[int]:
        return sorted({self.tokenizer.convert_tokens_to_ids(self.stop), self.tokenizer.eos_token_id})

    @property
    def added_ids(self) -> list[int]:
        """The special tokens, and the other tokens that were added to the vocabulary."""
        return [*self.tokenizer.convert_tokens_to_ids(self.special_tokens), *self.tokenizer.added_tokens_decoder]

    @cached_property
    def digest(self) -> str:
        """Of all that decides a row's tokens. A copy of the tokenizer in another folder has the same one."""
        settings = self.source, self.is_native, self.bos, sorted(self.special_tokens), self._is_strict, self.day
        return xxhash.xxh3_128_hexdigest(ascii((self.encode.description(), settings)).encode())

    def unread_keys(self, example: Chat) -> Iterator[str]:
        """The keys of messages that neither Trimtab nor the template reads."""
        for message in chain(example.prompt, *example.answers):
            for key in message if len(message) > 2 else ():
                if key not in _READ_KEYS and key not in self._words:
                    yield key

    @cached_property
    def _words(self) -> set[str]:
        return set(re.findall(r"""(?<=[."'])\w+""", str(self.source)))

    def encode_chat(
        self, turns: Turns, opening: str = "", *, to_answer: bool = True, tools: Sequence[Any] = ()
    ) -> Ids:
        """The generation prompt, followed by the answer's `opening`. Special tokens inside a turn stay text."""
        mark = "\ue000"  # A private-use character, which templates pass through. It grows until it is unique.
        while any(mark in text for text in (opening, *_texts([turns, list(tools)]))):
            mark += "\ue001"

        def marked(value: Any) -> Any:
            if isinstance(value, str):
                return self._special.sub(lambda found: f"{mark}{self.special_tokens.index(found[0])}{mark}", value)
            if isinstance(value, dict):
                return {marked(key): marked(item) for key, item in value.items()}
            return list(map(marked, value)) if isinstance(value, list) else value

        turns, arguments = marked(turns), {"tools": marked(list(tools))} if tools else {}
        for found in map(self._markup.search, _texts([turns, arguments]) if self.is_native else ()):
            if found:  # The tokenizer has no way to read it as text.
                raise RowError(f"a turn contains {found[0]}, which the chat template uses to mark turns")
        text = self.apply(turns, arguments, to_answer=to_answer)
        self._check_context(turns, text, arguments)
        pieces = (text + (self._lead + marked(opening) if opening else "")).split(mark)
        ids = [
            self.encode.whole(self.special_tokens[int(piece)], as_words=True) if index % 2 else self.encode(piece)
            for index, piece in enumerate(pieces)
        ]
        return np.concatenate(ids)

    @cached_property
    def _lead(self) -> str:
        """What the template writes before an answer's words, such as a space or empty thinking."""
        prompt, text = self.apply(_SAMPLE[:1], to_answer=True), self._sample[: self._sample.rfind("Aye")]
        if text.startswith(prompt):
            return text[len(prompt) :]
        return thinking.before_answer("", prompt, text, str(self.source))

    @cached_property
    def _thinking_mode(self) -> dict[str, Any]:
        """The arguments under which the model thinks, if by default it does not."""
        is_off = thinking.is_closed(self.apply(_SAMPLE[:1], to_answer=True)) or thinking.has_channel(
            str(self.source)
        )
        return thinking.MODE_ON if is_off and not self._is_strict else {}

    @cached_property
    def _writes_thinking(self) -> bool:
        with suppress(RowError):
            return "Hmm" in self._render([_SAMPLE[0], _SAMPLE[1] | {THINKING: "Hmm"}], False, self._thinking_mode)
        return False

    def _with_thinking(self, message: Message) -> Message:
        """Thinking goes in the field that the template reads or, if it reads none, in the text between tags."""
        if THINKING in message and not self._writes_thinking:
            plain = {key: value for key, value in message.items() if key != THINKING}
            return plain | {"content": thinking.in_tags(message[THINKING]) + message["content"]}
        is_inline = message["role"] == "assistant" and THINKING not in message and "</think>" in message["content"]
        if is_inline and not self._is_strict and self._writes_thinking:
            thought, plain = thinking.split(message)
            return plain | {THINKING: thought} if thought else message
        return message

    def opening(self, text: str) -> str:
        """Plain text as the start of a sequence."""
        return self.bos + text.removeprefix(self.bos)

    def apply(self, turns: Turns, arguments: dict[str, Any] | None = None, *, to_answer: bool = False) -> str:
        return self._render(list(map(self._with_thinking, turns)), to_answer, arguments or {})

    def _render(self, turns: Turns, to_answer: bool, arguments: dict[str, Any]) -> str:
        try:
            if self._compiled and not arguments and all(len(message) == 2 for message in turns):
                return self._compiled(messages=turns, add_generation_prompt=to_answer)
            text: str = self.tokenizer.apply_chat_template(
                turns,
                chat_template=self._source_for(arguments.get("tools")),
                tokenize=False,
                add_generation_prompt=to_answer,
                **arguments,
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise RowError(f"the chat template raised an error ({first_line(error)})") from error
        return text

    def render_text(self, example: Text, answer: str) -> RenderedText:
        prompt, eos = self.opening(example.prompt), self.tokenizer.eos_token
        text = prompt + answer.removesuffix(eos) + eos
        return RenderedText(text, [(len(prompt), len(text))])

    def render_chat(self, example: Chat, *, keep_tail: bool) -> list[RenderedText]:
        """One text per answer, or one per turn if the template rewrites earlier turns, as Qwen3's does.

        With `keep_tail`, the loss also covers what the template writes after the last stop token.
        """
        arguments, rendered = example.template_arguments, list[RenderedText]()
        first = 1 if example.learn_history else len(example.prompt)
        if self._thinking_mode and arguments.keys().isdisjoint(thinking.MODE_ON):
            spoken = filter(is_learned, chain(example.prompt[first:], *example.answers))
            arguments = arguments | self._thinking_mode if any(thinking.split(m)[0] for m in spoken) else arguments
        asking = self.apply(example.prompt, arguments, to_answer=True)
        for answer in example.answers:
            turns = example.prompt + answer
            learned = [index for index in range(first, len(turns)) if is_learned(turns[index])]
            is_asked = learned[-1] == len(example.prompt)
            prompt = asking if is_asked else self.apply(turns[: learned[-1]], arguments, to_answer=True)
            own = self._turns_texts(turns, learned, arguments, prompt, keep_tail=keep_tail)
            if not (is_asked and rendered):
                self._check_context(turns[: learned[-1]], prompt, arguments)
            rendered += with_marked_parts(own, (turns[index] for index in learned))
        return rendered

    def _turns_texts(
        self, turns: Turns, learned: Sequence[int], arguments: dict[str, Any], prompt: str, *, keep_tail: bool
    ) -> list[RenderedText]:
        """There is one span for each of the `learned` turns. `prompt` is the generation prompt of the last."""
        last = self._turn_text(
            turns[: learned[-1] + 1], arguments, prompt, keep_tail=keep_tail and learned[-1] == len(turns) - 1
        )

        def joined(window: Turns, indices: Sequence[int]) -> tuple[str, list[tuple[int, int]]] | None:
            texts = merge_continuations(self._turn_text(window[: index + 1], arguments) for index in indices)
            return texts[0] if len(texts) == 1 else None

        if len(learned) > _FEW_TURNS:
            with suppress(RowError):  # The template may accept the conversation, but not a window of it.
                spans = long_chats.spans_by_windows(turns, learned, last.text, joined)
                if spans and spans[-1:] == last.spans:
                    return [RenderedText(last.text, spans)]
        return merge_continuations(
            [*(self._turn_text(turns[: index + 1], arguments) for index in learned[:-1]), last]
        )

    def _turn_text(
        self, turns: Turns, arguments: dict[str, Any], prompt: str | None = None, *, keep_tail: bool = False
    ) -> RenderedText:
        """The conversation, with a loss on its last turn."""
        prompt = self.apply(turns[:-1], arguments, to_answer=True) if prompt is None else prompt
        written = self._written(turns, prompt, arguments)
        text = prompt + (written if keep_tail else self._up_to_stop(written))
        return RenderedText(text, [(len(prompt), len(text))])

    def _written(self, turns: Turns, prompt: str, arguments: dict[str, Any]) -> str:
        """The last turn as the model would write it after `prompt`, with whatever follows its stop token."""
        text, (thought, plain) = self.apply(turns, arguments), thinking.split(turns[-1])
        if thought and thinking.is_closed(prompt) and not self._is_strict:
            raise RowError("an answer has thinking, but the generation prompt turns thinking off")
        has_wrong_tags = thought and self._thinking_mode and thinking.has_channel(str(self.source))
        try:
            if not text.startswith(prompt):
                raise RowError("the chat template's generation prompt is not how it starts a finished turn")
            check_survives(turns[-1], written := text[len(prompt) :])
            if not (has_wrong_tags and thinking.TAGS.search(written)):
                return written
        except RowError:
            if self._is_strict:
                raise
        marked = plain | {"content": _ANSWER_MARK + plain["content"].lstrip()}
        head, found, answer = self.apply([*turns[:-1], marked], arguments).rpartition(_ANSWER_MARK)
        lead = thinking.before_answer(thought, prompt, head, str(self.source))
        written = (lead or self._lead * (not thinking.is_closed(prompt))) + answer * bool(found)
        check_survives(turns[-1], written)
        return written

    def _up_to_stop(self, written: str) -> str:
        if self.stop in written:
            return written[: written.rindex(self.stop) + len(self.stop)]
        written = written.rstrip()
        return written if written.endswith(tuple(self.special_tokens)) else written + self.stop

    @cached_property
    def _markup(self) -> re.Pattern[str]:
        """What starts or ends a turn. Some tokenizers do not call their turns' markers special."""
        added = (token.content for token in self.tokenizer.added_tokens_decoder.values())
        marks = [mark for mark in added if mark in self._sample and re.fullmatch(r"[<\[].+[>\]]", mark)]
        marks = [mark for mark in marks if not thinking.TAGS.match(mark)] + (
            [] if self.is_native else _PLAIN_MARKS
        )
        return re.compile("|".join(map(re.escape, self.special_tokens + marks)))

    def is_markup(self, token: str) -> bool:
        """Whether the template itself writes this token."""
        return token in str(self.source)

    def check_prints_date(self) -> None:
        """For a recipe that sets the date."""
        if not self.day:
            raise InputError(
                "`data.template_date` has no effect, because the chat template prints no date. Remove it."
            )

    def check_no_markup(self, example: Example) -> None:
        """Refuses special tokens anywhere in the row, including thinking, tool calls and tools."""
        if isinstance(example, Text):
            answers = (answer.removesuffix(self.tokenizer.eos_token) for answer in example.answers)
            pattern, parts = self._special, [("the text", [example.prompt.removeprefix(self.bos), *answers])]
        else:
            turns = chain(example.prompt, *example.answers)
            pattern, parts = self._markup, [(message["role"], _texts(message)) for message in turns]
            parts.append(("a tool or a template argument", _texts(example.template_arguments)))
        for name, texts in parts:
            if found := next(filter(None, map(pattern.search, texts)), None):
                token = found[0].strip()
                article = "an" if name == "assistant" else "a"
                where = name if " " in name else f"{article} {name} turn"
                raise RowError(f"{where} contains the special token {token} ({self._advice(token)})")

    def _advice(self, token: str) -> str:
        if not (self.is_markup(token) or token in self.tokenizer.special_tokens_map.values()):
            return f"to train on it, set `data.text_tokens: [{json.dumps(token, ensure_ascii=False)}]`"
        return "if the row is plain text with the chat template applied, set `data.verbatim: true`; or remove it"

    def _check_context(self, turns: Turns, text: str, arguments: dict[str, Any]) -> None:
        cursor = 0
        for message in turns:
            # Templates leave out the thinking of earlier turns on purpose.
            content = message["content"].split("</think>")[-1]
            cursor = check_survives(message | {"content": content, THINKING: ""}, text, cursor)
        if "tools" in arguments and text == self.apply(turns, arguments | {"tools": None}, to_answer=True):
            raise RowError("the chat template leaves out the row's tools" + OTHER_TEMPLATE)


@cache
def _at_day(source: str, day: str) -> str:
    """The template with the date written into it. transformers lets no function be passed in its place."""
    return _NOW.sub(lambda call: json.dumps(date.fromisoformat(day).strftime(call[2])), source)


def _texts(value: Any) -> list[str]:
    if not isinstance(value, dict | list):
        return [str(value)]
    items = [*value, *value.values()] if isinstance(value, dict) else value
    return [text for item in items for text in ([item] if type(item) is str else _texts(item))]

"""Reads a server's response as a complete reply or as a fault. Services differ in how they report both."""

import json
import re
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from enum import Enum, auto
from typing import Any, NamedTuple

from lmbase.chat.requests import Reply, well_formed

Redact = Callable[[str], str]


class Cause(Enum):
    FILTER = auto()
    LENGTH = auto()  # of the prompt
    REQUEST = auto()  # The server rejects the row or a setting.
    ACCESS = auto()
    ADDRESS = auto()
    CREDIT = auto()
    RATE_LIMIT = auto()
    TIMEOUT = auto()
    CONNECTION = auto()
    SERVER = auto()


class Fault(NamedTuple):
    cause: Cause
    said: str  # in the server's words, without secrets
    retry_after: float | None = None  # seconds
    turned_away: bool = False  # whether the server was too busy to begin, or was never reached

    @property
    def is_free(self) -> bool:
        """Whether it is safe to assume that the request was not billed."""
        return self.turned_away or self.cause in (Cause.ACCESS, Cause.ADDRESS, Cause.CREDIT, Cause.RATE_LIMIT)

    @property
    def may_pass(self) -> bool:
        return self.cause in (Cause.RATE_LIMIT, Cause.TIMEOUT, Cause.CONNECTION, Cause.SERVER)


# Values of `finish_reason`, in lower case. Gateways pass on their providers' own.
_COMPLETE = {"stop", "eos", "eos_token", "end_turn", "stop_sequence", "complete", "completed", ""}
_COMPLETE |= {"tool_calls", "tool_call", "tool_use", "function_call"}
_TRUNCATED = {"length", "max_tokens", "max_output_tokens", "model_length", "model_context_window_exceeded"}
_FILTERED = re.compile(r"content_filter|safety|recitation|blocklist|prohibited|spii|refusal|guardrail|sensitive")

# Phrases of error messages.
_FILTER = re.compile(
    r"content[_ ](filter|policy|management)|ResponsibleAI|moderation|flagged|prohibited_content|exists risk"
    r"|data_inspection_failed",
    re.IGNORECASE,
)
_TOO_LONG = re.compile(
    r"context[_ ](length|size|window)|(prompt|input|string) (is )?too long|request too large|input token count"
    r"|maximum model length",
    re.IGNORECASE,
)
_NO_CREDIT = re.compile(
    r"insufficient_quota|credit balance is too low|insufficient (credits|balance)", re.IGNORECASE
)
_BAD_KEY = re.compile(r"API[_ ]key[_ ](not valid|invalid|expired)|(a valid|incorrect) API key", re.IGNORECASE)
_RATE_LIMIT = re.compile(r"rate[_ ]?limit|too many requests|resource_exhausted", re.IGNORECASE)
# OpenAI's reasoning models may report a reply that was truncated while thinking as an error.
_USED_UP = "because max_tokens or model output limit was reached"
_WAIT = re.compile(r'(?:retry in|retry after|try again in|retryDelay":) "?(?:(\d{1,4})m)?(\d{1,6}\.?\d*) ?(ms|s)')
_MOST_QUOTED, _MOST_SEARCHED = 300, 20_000


def read_response(
    status: int, headers: Mapping[str, str], text: str, redact: Redact, prompt_words: int = 0
) -> Reply | Fault:
    body = _parsed(text)
    body = body[0] if isinstance(body, list) and body else body  # Gemini puts an error in a list.
    body = body if isinstance(body, dict) else {}
    choices = body.get("choices")
    choice = choices[0] if isinstance(choices, list) and choices and isinstance(choices[0], dict) else {}
    # OpenRouter sends status 200 before its provider has answered, and then reports a failure in the body.
    if (error := body.get("error") or choice.get("error")) or not 200 <= status < 300:
        return _read_error(status, error or body or text, headers, redact)
    if not choice:
        is_blocked = re.search(r"block_?reason", text, re.IGNORECASE)
        said = f"no chat completion, but {excerpt(redact(text)) or 'an empty body'}"
        return Fault(Cause.FILTER if is_blocked else Cause.SERVER, said)
    try:
        found = _read_choice(choice, body.get("usage"), redact)
    except (AttributeError, KeyError, TypeError, RecursionError):
        return Fault(Cause.SERVER, f"a message in an unknown form, {excerpt(redact(json.dumps(choice)))}")
    # Ollama cuts a prompt to its context length, a round number, and reports no error. A word is at least a token.
    read = found.prompt_tokens if isinstance(found, Reply) else None
    if body.get("system_fingerprint") == "fp_ollama" and read and read % 128 == 0 and read < prompt_words:
        return Fault(Cause.LENGTH, f"Ollama read only {read:,} tokens of it, which is its context length")
    return found


def excerpt(text: str) -> str:
    text = " ".join(well_formed(text).split()).rstrip(".")
    return text if len(text) <= _MOST_QUOTED else f"{text[:_MOST_QUOTED]}…"


def _parsed(text: str) -> Any:
    """The JSON value, or the text itself if it is not JSON."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _read_choice(choice: dict[str, Any], usage: Any, redact: Redact) -> Reply | Fault:
    reason = choice.get("finish_reason") or ""
    ending, said = reason.lower(), f"finish_reason {excerpt(redact(reason)) or 'null'}"
    # OpenRouter may report `stop` where its provider gave a reason to distrust the reply.
    native = str(choice.get("native_finish_reason")).lower()
    if ending == "stop" and (_FILTERED.search(native) or re.search("error|malformed|abort", native)):
        ending, said = native, f"native_finish_reason {excerpt(redact(native))}"
    if _FILTERED.search(ending):
        return Fault(Cause.FILTER, said)
    if ending not in _COMPLETE | _TRUNCATED:  # such as `error`, `abort` and `insufficient_system_resource`
        return Fault(Cause.SERVER, f"an incomplete reply, with {said}")
    message, is_truncated = choice.get("message") or {}, ending in _TRUNCATED
    content = message.get("content")
    parts = _parts(content)
    refusal = message.get("refusal") or parts["refusal"]
    calls = message.get("tool_calls") or filter(None, [message.get("function_call")])
    text = "\n".join(filter(None, [parts["text"], refusal, *map(_tool_call, calls)]))
    reasoning = _parts(message.get("reasoning_content") or message.get("reasoning"))["text"] or parts["thinking"]
    read, written, both = (_count(usage, f"{kind}_tokens") for kind in ("prompt", "completion", "total"))
    # A model may answer with nothing, but then it has generated the token that ends its turn.
    chose_nothing = isinstance(content, str) and ending == "stop" and written != 0
    if not (text.strip() or reasoning or is_truncated or chose_nothing):
        return Fault(Cause.SERVER, f"a reply without content, with {said}")
    text, reasoning = (well_formed(redact(own)) for own in (text, reasoning))
    if written is not None:  # Some services bill reasoning tokens, but leave them out of `completion_tokens`.
        thought = _count(usage.get("completion_tokens_details"), "reasoning_tokens") or 0
        written = max(written + thought * (thought > written), both - read if both and read else 0)
    return Reply(text, is_truncated, read, written, refused=bool(refusal), reasoning=reasoning)


def _count(usage: Any, key: str) -> int | None:
    count = usage.get(key) if isinstance(usage, dict) else None
    return count if isinstance(count, int) else None


def _parts(content: Any) -> dict[str, str]:
    """The text of each kind, from a string or a list of parts. A part that is not text raises `KeyError`."""
    found: dict[str, list[str]] = {"text": [], "thinking": [], "refusal": []}
    for part in content if isinstance(content, list) else filter(None, [content]):
        kind = "text" if isinstance(part, str) else part.get("type", "text")
        if isinstance(part, str):
            found[kind].append(part)
        elif kind in ("thinking", "reasoning") or part.get("thought"):  # Mistral nests more parts in this one.
            found["thinking"].append(_parts(part.get(kind) or part.get("text"))["text"])
        elif kind not in ("reference", "redacted_thinking"):
            kind = kind.removeprefix("output_")
            found[kind].append(part[kind])
    return {kind: "".join(texts) for kind, texts in found.items()}


def _tool_call(call: dict[str, Any]) -> str:
    """In the markup that local models write. Arguments that are not JSON stay a string, and so match no target."""
    function = call.get("function") or call.get("custom") or call
    arguments = function.get("arguments", function.get("input")) or {}
    entry = {
        "name": function["name"],
        "arguments": _parsed(arguments) if isinstance(arguments, str) else arguments,
    }
    written = json.dumps(entry, ensure_ascii=False).replace("</tool_call>", r"<\/tool_call>")
    return f"<tool_call>\n{written}\n</tool_call>"


def _read_error(status: int, error: Any, headers: Mapping[str, str], redact: Redact) -> Reply | Fault:
    fields = error if isinstance(error, dict) else {}
    whole = redact(error if isinstance(error, str) else json.dumps(error, ensure_ascii=False))[:_MOST_SEARCHED]
    if _USED_UP in whole:
        return Reply("", cut_off=True)
    code, label = str(fields.get("code") or ""), f"status {status}"
    if status < 300 and re.fullmatch(r"[45]\d\d", code):
        status, label = int(code), f"error {code}"
    message = redact(fields["message"]) if isinstance(fields.get("message"), str) else whole
    if isinstance(metadata := fields.get("metadata"), dict) and metadata.get("raw"):  # the provider's own words
        message += f": {redact(str(metadata['raw']))}"
    named = f" {redact(code)}" if code and not code.isdigit() else ""
    said = excerpt(f"{label}{named}: {message}")
    return Fault(_cause(status, whole), said, _retry_after(headers, whole), turned_away=status in (503, 529))


def _cause(status: int, words: str) -> Cause:
    if status in (400, 403) and _FILTER.search(words):  # First, because such an error may quote the row.
        return Cause.FILTER
    if status == 402 or _NO_CREDIT.search(words) or (status == 429 and "PerDay" in words):
        return Cause.CREDIT
    if status == 401 or _BAD_KEY.search(words):  # Gemini answers 400.
        return Cause.ACCESS
    if status == 404 or 300 <= status < 400:
        return Cause.ADDRESS
    if status == 429:  # OpenAI answers so to one request that is larger than the limit of tokens per minute.
        return Cause.LENGTH if "request too large" in words.lower() else Cause.RATE_LIMIT
    if status in (408, 409, 425) or status >= 498:  # Groq answers 498 when it is full, and 499 is a cancellation.
        return Cause.SERVER
    if _FILTER.search(words):
        return Cause.FILTER
    if status == 413 or _TOO_LONG.search(words):
        return Cause.LENGTH
    if _RATE_LIMIT.search(words):
        return Cause.RATE_LIMIT
    return Cause.SERVER if status < 300 else Cause.ACCESS if status == 403 else Cause.REQUEST


def _retry_after(headers: Mapping[str, str], words: str) -> float | None:
    """From a header, as seconds or as a date, or else from the error's message."""
    for name, unit in (("retry-after-ms", 1e-3), ("retry-after", 1.0)):
        with suppress(ValueError):
            if (seconds := float(headers.get(name, "")) * unit) > 0:
                return seconds
    with suppress(ValueError, OverflowError):
        if (seconds := parsedate_to_datetime(headers.get("retry-after", "")).timestamp() - time.time()) > 0:
            return seconds
    if found := _WAIT.search(words):
        return 60 * int(found[1] or 0) + float(found[2]) / (1000 if found[3] == "ms" else 1) or None
    return None

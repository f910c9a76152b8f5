"""Single requests to an OpenAI-compatible server. They carry what the recipe names, and nothing else."""

import json
import logging
import os
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import openai

from lmbase.chat.config import ChatModelConfig
from lmbase.chat.credentials import Credentials
from lmbase.chat.requests import Reply, Request, Sampling
from lmbase.chat.responses import Cause, Fault, excerpt, read_response
from lmbase.data.messages import Message, turn
from lmbase.errors import InputError

log = logging.getLogger(__name__)
_CHECK_SECONDS = 10.0
_ACCOUNT_VARIABLES = {"OPENAI_ORG_ID": "OpenAI-Organization", "OPENAI_PROJECT_ID": "OpenAI-Project"}


class _Client(openai.OpenAI):
    """Its base class adds headers from the environment: keys, the account, and all of OPENAI_CUSTOM_HEADERS."""

    @property
    def default_headers(self) -> dict[str, Any]:
        agent = f"OpenAI/Python {openai.__version__}"
        return {"Accept": "application/json", "Content-Type": "application/json", "User-Agent": agent}


class Connection:
    """Creating one reads the recipe's environment variables."""

    def __init__(self, config: ChatModelConfig, owner: str) -> None:
        self._config, self._credentials = config, Credentials(owner)
        url = urlsplit(config.base_url or "")
        self._query = self._credentials.filled("base_url", dict(parse_qsl(url.query, keep_blank_values=True)))
        named = {
            name.lower(): value for name, value in self._credentials.filled("headers", config.headers).items()
        }
        self._headers = self._key_headers() | named
        self._extra_body = self._credentials.filled("extra_body", config.extra_body)
        self._client = _Client(
            api_key="none",  # `_headers` replaces or removes it.
            base_url=url._replace(query="", fragment="").geturl(),
            timeout=config.timeout,
            max_retries=0,  # Its retries would miss the failures that come with status 200.
            http_client=openai.DefaultHttpxClient(event_hooks={"response": [_keep_to_server]}),
        )
        if url.query and config.variables:
            logging.getLogger("httpx2").addFilter(self._redact_record)  # It logs each request's whole URL.
        self._warn(is_openai=url.hostname == "api.openai.com")

    def list_models(self) -> Fault | None:
        """The fault, if asking for the server's models gave one."""
        models = self._client.with_options(max_retries=1).models.with_raw_response
        found = self._send(models.list, timeout=min(self._config.timeout, _CHECK_SECONDS))
        return found if isinstance(found, Fault) else None

    def complete(self, request: Request, sampling: Sampling) -> Reply | Fault:
        config = self._config
        prefill = [turn("assistant", request.opening)] if request.opening else []
        body: dict[str, Any] = {"model": config.name, "messages": [*map(_as_sent, request.messages), *prefill]}
        if request.tools and "tools" in self._extra_body:
            raise InputError(f"The task has tools, and so has the `extra_body` of {config.name}. Remove one.")
        body |= {"tools": list(request.tools)} if request.tools else {}
        if config.max_tokens_field != "none":
            body[config.max_tokens_field] = sampling.max_tokens
        if config.send_temperature:
            body["temperature"] = sampling.temperature
        create = self._client.chat.completions.with_raw_response.create
        words = sum(len(str(message["content"]).split()) for message in request.messages)
        found = self._send(create, words, **body, extra_body=self._extra_body)
        # Some servers repeat the prefill.
        return found._replace(text=found.text.removeprefix(request.opening)) if isinstance(found, Reply) else found

    def _send(self, method: Any, prompt_words: int = 0, **arguments: Any) -> Reply | Fault:
        redact = self._credentials.redacted
        try:
            response = method(**arguments, extra_headers=self._headers, extra_query=self._query).http_response
        except openai.APIStatusError as error:
            response = error.response
        except openai.APITimeoutError:
            return Fault(Cause.TIMEOUT, "the request timed out")
        except openai.APIConnectionError as error:
            is_unsent = type(error.__cause__).__name__ == "ConnectError"
            return Fault(Cause.CONNECTION, excerpt(redact(str(error.__cause__ or error))), turned_away=is_unsent)
        except UnicodeEncodeError:
            return Fault(Cause.REQUEST, "the prompt has half a surrogate pair, which UTF-8 cannot encode")
        return read_response(response.status_code, response.headers, response.text, redact, prompt_words)

    def _key_headers(self) -> dict[str, Any]:
        if (variable := self._config.api_key_env) is None:
            return {"authorization": openai.omit}
        if " " in (key := self._credentials.read(variable, "the key", is_header=True)):
            raise InputError(f"The key in {variable} contains a space. Copy it again.")
        # Azure's versioned API takes a key in its own header, and an Entra token (a JWT) as a bearer token.
        is_azure_key = "api-version" in self._query and not key.startswith("eyJ")
        return {"authorization": f"Bearer {key}"} | ({"api-key": key} if is_azure_key else {})

    def _redact_record(self, record: logging.LogRecord) -> bool:
        record.msg, record.args = self._credentials.redacted(record.getMessage()), ()
        return True

    def _warn(self, *, is_openai: bool) -> None:
        if os.environ.get("OPENAI_CUSTOM_HEADERS") and not self._config.headers:
            log.warning(f"OPENAI_CUSTOM_HEADERS is not sent. If {self._config.name} needs them, set `headers`.")
        for variable, header in _ACCOUNT_VARIABLES.items():
            if is_openai and os.environ.get(variable) and header.lower() not in self._headers:
                log.warning(f'{variable} is not sent. To send it, set `headers: {{{header}: "${{{variable}}}"}}`.')
        for key in self._credentials.written_out:
            log.warning(
                f"`{key}` looks like a secret, so the run does not store it. Put it in an environment variable, "
                'and write "${NAME}" in the recipe.'
            )


def _as_sent(message: Message) -> Message:
    """The API takes a tool call's arguments as JSON text, where a chat template takes an object."""

    def as_text(call: dict[str, Any]) -> dict[str, Any]:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": arguments}}

    if "tool_calls" not in message:
        return message
    return message | {
        "content": message["content"] or None,
        "tool_calls": list(map(as_text, message["tool_calls"])),
    }


def _keep_to_server(response: Any) -> None:
    """A redirect to another server is not followed, because the prompts and the headers would go with it."""
    if response.has_redirect_location:
        old = response.request.url
        new = old.join(response.headers["location"])
        if (new.host, new.port) != (old.host, old.port) or new.scheme not in (old.scheme, "https"):
            del response.headers["location"]

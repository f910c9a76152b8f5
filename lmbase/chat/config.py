"""The recipe section that names a model to chat with."""

import re
from typing import Annotated, Any, Literal, Self
from urllib.parse import parse_qsl, urlsplit

from pydantic import Field, model_validator

from lmbase.chat.credentials import VARIABLE, is_secret, strings_in, variable_in
from lmbase.chat.requests import Sampling
from lmbase.section import MAY_CHANGE, Place, Section, SettingError

_LOCAL = ("revision", "trust_remote_code")
_SERVED = (
    "api_key_env",
    "headers",
    "concurrency",
    "requests_per_minute",
    "timeout",
    "retries",
    "max_tokens_field",
    "send_temperature",
    "extra_body",
    "price",
)
_BODY = {"model": "name", "temperature": "temperature"} | dict.fromkeys(
    ("max_tokens", "max_completion_tokens"), "max_tokens"
)

_USE_VARIABLE = 'Put it in an environment variable, and write "${NAME}" in its place.'


class Price(Section):
    input: float = Field(ge=0)
    """The price of a million input tokens, in any currency."""
    output: float = Field(ge=0)
    """The price of a million output tokens, which include reasoning tokens."""


class BudgetConfig(Section):
    tokens: int | None = Field(default=None, gt=0)
    """The most tokens that the run may use: input and output, of all its models together."""
    cost: float | None = Field(default=None, gt=0)
    """The most money that the run may spend, in the currency of the prices. Each served model needs a `price`."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.tokens is None and self.cost is None:
            raise SettingError("", "sets no limit. Add `tokens` or `cost`, or remove it.")
        return self


class ChatModelConfig(Section):
    name: Annotated[str, Place.DISK_OR_HUB] = Field(min_length=1)
    """A Hub name, a model folder or a training run. With `base_url`, the server's name for the model."""
    max_tokens: int | None = Field(default=None, gt=0)
    """The most tokens in a reply. Default: 256 for `model`, 64 for a guided optimizer, and otherwise 2,048."""
    temperature: float | None = Field(default=None, ge=0)
    """The sampling temperature; 0 is greedy. Default: 1 for the optimizer (0.7 if guided), and otherwise 0."""
    revision: str | None = None
    """A branch, tag or commit of a Hub model. The run records the commit that it read."""
    trust_remote_code: bool = False
    """Let a local model run Python code from its repository."""
    base_url: str | None = None
    """An OpenAI-compatible server, such as `http://localhost:8000/v1`. It may have a query string, such as Azure's
    `?api-version=2024-10-21`. Without it, the model runs locally."""
    api_key_env: Annotated[str | None, MAY_CHANGE] = None
    """The environment variable that holds the server's API key. Without it, no key is sent."""
    headers: dict[str, str] = Field(default_factory=dict)
    """HTTP headers to send with each request. A value such as `"${NAME}"` or `"Bearer ${NAME}"` is read from that
    environment variable, and is never stored."""
    concurrency: Annotated[int, MAY_CHANGE] = Field(default=8, gt=0, le=512)
    """How many requests are sent to the server at once."""
    requests_per_minute: Annotated[float | None, MAY_CHANGE] = Field(default=None, ge=0.01)
    """The most requests to send in a minute, including retries. They are spaced evenly. Default: no limit."""
    timeout: Annotated[float, MAY_CHANGE] = Field(default=120.0, gt=0)
    """Seconds to wait for a reply."""
    retries: Annotated[int, MAY_CHANGE] = Field(default=5, ge=0)
    """How often to retry after a timeout, a lost connection, a rate limit, a server error or a broken reply."""
    max_tokens_field: Literal["max_tokens", "max_completion_tokens", "none"] = "max_tokens"
    """The request field that carries `max_tokens`. OpenAI's newer models need `max_completion_tokens`."""
    send_temperature: bool = True
    """Whether requests include `temperature`. Turn it off for a model that rejects that field."""
    extra_body: dict[str, Any] = Field(default_factory=dict)
    """Extra fields to send with each request, such as `{reasoning_effort: low}`. A value such as `"${NAME}"` is
    read from that environment variable, and is never stored."""
    price: Annotated[Price | None, MAY_CHANGE] = None
    """What the server charges per million tokens, as in `{input: 0.15, output: 0.60}`. The run then reports its
    cost."""

    @property
    def variables(self) -> tuple[str, ...]:
        """The environment variables whose values go to the server."""
        query = dict(parse_qsl(urlsplit(self.base_url or "").query))
        names = [self.api_key_env, *map(variable_in, strings_in([query, self.headers, self.extra_body]))]
        return tuple(dict.fromkeys(filter(None, names)))

    @property
    def destination(self) -> str:
        """For a message: where a served model's requests go, and which secrets go with them."""
        return f"{self.base_url}" + f", with the key in {' and '.join(self.variables)}" * bool(self.variables)

    def sampling(self, default: Sampling) -> Sampling:
        return default._replace(**self.model_dump(include=set(Sampling._fields), exclude_none=True))

    @model_validator(mode="before")
    @classmethod
    def _check_types(cls, given: Any) -> Any:
        """The usual message for a wrong type quotes the value, and these may hold a secret."""
        if isinstance(given, dict):
            for key in ("headers", "extra_body"):
                if not isinstance(given.get(key, {}), dict):
                    raise SettingError(key, "should hold `key: value` lines.")
            for name, value in given.get("headers", {}).items():
                if not isinstance(value, str):
                    raise SettingError(f"headers.{name}", "must be text. Put it in quotes.")
        return given

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.base_url is None:
            self._refuse_unused(*_SERVED, because="there is no `base_url`")
            return self
        self._refuse_unused(*_LOCAL, because="`base_url` names a server")
        if self.max_tokens_field == "none":
            self._refuse_unused("max_tokens", because="`max_tokens_field` is none")
        if not self.send_temperature:
            self._refuse_unused("temperature", because="`send_temperature` is false")
        # These messages do not quote the value, which may be a key in the wrong place.
        try:
            url = urlsplit(self.base_url)
            is_url = url.scheme in ("http", "https") and url.hostname and url.port != 0
        except ValueError:
            is_url = False
        if not is_url:
            raise SettingError("base_url", "is not a URL such as http://localhost:8000/v1.")
        if url.username or url.password:
            raise SettingError(
                "base_url", "has a login, which the run would store. Use `api_key_env` or `headers`."
            )
        _check_query(url.query)
        self._check_headers()
        if url.path.rstrip("/").endswith("/chat/completions"):
            raise SettingError("base_url", "ends in /chat/completions, which Trimtab adds itself. Remove that.")
        if self.api_key_env is not None and not re.fullmatch(VARIABLE, self.api_key_env):
            raise SettingError("api_key_env", "must name an environment variable, such as OPENAI_API_KEY.")
        for key in self.extra_body.keys() & _BODY.keys():
            raise SettingError("extra_body", f"sets `{key}`. Use the model's own `{_BODY[key]}` key instead.")
        for key in self.extra_body.keys() & {"messages", "stream", "n"}:
            raise SettingError("extra_body", f"cannot set `{key}`. Remove it.")
        if "api_key" in self.extra_body and not variable_in(str(self.extra_body["api_key"])):
            raise SettingError("extra_body", f"has a secret as `api_key`. {_USE_VARIABLE}")
        return self

    def _check_headers(self) -> None:
        for name, value in self.headers.items():
            if not re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII):
                raise SettingError(
                    "headers", "has a name with a space or a special character. Write `name: value`."
                )
            if not re.fullmatch(r"[!-~]([ -~]*[!-~])?", value):
                raise SettingError(f"headers.{name}", "must be one line of ASCII, with no space at either end.")
            if name.lower() in ("content-length", "content-type", "transfer-encoding"):
                raise SettingError(f"headers.{name}", "is set by Trimtab itself. Remove it.")
            if name.lower() == "authorization" and self.api_key_env:
                raise SettingError(
                    f"headers.{name}", "would replace the key from `api_key_env`. Remove one of them."
                )
            if problem := _problem_with(name, value):
                raise SettingError(f"headers.{name}", problem)
        if len({name.lower() for name in self.headers}) < len(self.headers):
            raise SettingError("headers", "has a name twice, in different letter case. Remove one.")


def _check_query(query: str) -> None:
    parameters = parse_qsl(query, keep_blank_values=True)
    for name, value in parameters:
        if not value:
            raise SettingError("base_url", "has a query parameter without a value. Write it as `name=value`.")
        if problem := _problem_with("key" if name == "code" else name, value):  # Azure Functions calls its key so.
            raise SettingError("base_url", f"has a query parameter `{name}` that {problem}")
    if len(dict(parameters)) < len(parameters):
        raise SettingError("base_url", "has a query parameter twice. Remove one.")


def _problem_with(name: str, value: str) -> str | None:
    if not variable_in(value) and re.search(r"\$[{A-Z_]", value):
        return (
            'is not a variable in the form "${NAME}" or "Bearer ${NAME}", with the name in capitals. Write it so.'
        )
    return (
        f"looks like a secret, which the run would store. {_USE_VARIABLE}" if is_secret((name,), value) else None
    )


def as_section(model: str | ChatModelConfig) -> ChatModelConfig:
    return ChatModelConfig(name=model) if isinstance(model, str) else model


def check_judge(key: str, model: str | ChatModelConfig | None) -> None:
    if isinstance(model, ChatModelConfig) and model.base_url is None:
        for name in model.model_dump(include=set(Sampling._fields), exclude_none=True):
            raise SettingError(f"{key}.{name}", "has no effect, because a local judge writes no reply. Remove it.")

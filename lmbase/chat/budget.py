"""A run's budget in tokens or money, and the meters that charge each model's requests to it.

A request is sent only if its upper bound fits in what is left. It is charged that bound first, and its real usage
once that is known. Requests are admitted in order, so without faults the first one that does not fit is the same
at any concurrency.
"""

import json
import logging
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple

from lmbase.chat.config import BudgetConfig, ChatModelConfig
from lmbase.chat.ledger import Ledger
from lmbase.chat.requests import ChatModel, Reply, Request, Sampling
from lmbase.chat.responses import Fault
from lmbase.errors import InputError

log = logging.getLogger(__name__)
# The tokens that a server may add: for its chat template, for its instructions on tools, and to end a reply.
_TEMPLATE_TOKENS, _TOOL_TOKENS, END_TOKENS = 128, 1024, 4
_UNSENT = ("draw", "stop", "may_fail")  # fields of a `Request`
# Fields of `extra_body` that override `max_tokens`, multiply it, or are billed at another price.
_UNBOUNDED = {"best_of", "max_new_tokens", "max_output_tokens", "n_predict", "num_predict", "prediction"}
_UNBOUNDED |= {"models", "plugins", "search_parameters", "web_search_options"}


class BudgetSpent(InputError):
    """What is left of the budget does not cover the next request."""


class TokenCounts(NamedTuple):
    input: int
    output: int


class Amount(NamedTuple):
    tokens: float = 0
    cost: float = 0.0


def total(amounts: Iterable[Amount]) -> Amount:
    return Amount(*map(sum, zip(*amounts, strict=True)))


class Budget:
    """Creating one gives each model a meter, if the run has a limit or a price. Otherwise it does nothing."""

    def __init__(
        self, limit: BudgetConfig | None, models: Mapping[str, tuple[ChatModel, ChatModelConfig | None]]
    ) -> None:
        """`models` are named by their recipe keys. A function has no config. One model may have several keys."""
        self.limit, self.ledger, self.meters = limit, Ledger(), list[Meter]()
        self.reserve = Amount()  # is held back for later
        self.fails_rows = False  # If so, a request that does not fit gets a reply with a `failure`.
        self.is_reached = False
        self.in_flight, self.changed = 0, threading.Condition()
        configs = [config for _, config in models.values() if config]
        if limit:
            for key, (_, config) in models.items():
                _check_model(limit, key, config)
            if limit.cost and not any(config.base_url for config in configs):
                raise InputError("`budget.cost` has no effect, because local models cost nothing. Remove it.")
        if limit or any(config.price for config in configs):
            for key, (model, config) in models.items():
                if config and not model.meter:
                    model.meter = Meter(self, key, model, config)
                    self.meters.append(model.meter)

    @contextmanager
    def recorded_in(self, path: Path | None) -> Iterator[None]:
        """Goes on from what earlier attempts at the run have spent."""
        self.ledger = Ledger(path if self.meters else None)
        try:
            yield
        except InputError:
            if self.ledger.unusable:  # They may be what stopped the run, and the user may now fix their cause.
                self.ledger.write(ask_again=True)
            raise

    @property
    def spent(self) -> Amount:
        """At the recipe's current prices, except for a model that the recipe no longer names."""
        meters = {meter.account: meter for meter in self.meters}
        return total(
            meters[account].amount(TokenCounts(own["input"], own["output"]))
            if account in meters
            else Amount(own["input"] + own["output"], own["cost"])
            for account, own in sorted(self.ledger.totals.items())
        )

    def exceeded_by(self, amount: Amount) -> list[str]:
        """The keys of `budget` that are lower than this amount."""
        limits = self.limit.model_dump(exclude_none=True) if self.limit else {}
        return [key for key, most in limits.items() if getattr(amount, key) > most]

    def fits(self, amount: Amount) -> bool:
        return not self.exceeded_by(total([self.spent, self.reserve, amount]))

    def stop(self) -> BudgetSpent:
        self.is_reached, spent = True, self.spent
        cost = f", which cost {money(spent.cost)}" * bool(spent.cost)
        return BudgetSpent(
            f"The budget does not cover the next request. The run has used {spent.tokens:,} tokens{cost}. Raise "
            "`budget` and run the same command again, which repeats no finished call."
        )

    def as_json(self) -> dict[str, Any]:
        """The entry `spending` of `metrics.json`, if the run has a limit or a price."""
        if not self.meters:
            return {}
        spending = self.spent._asdict() | {"models": {meter.key: meter.as_json() for meter in self.meters}}
        if self.limit:
            spending |= {"budget": self.limit.model_dump(exclude_none=True), "reached": self.is_reached}
        return {"spending": spending}


class Meter:
    """Charges one model's requests to the budget."""

    def __init__(self, budget: Budget, key: str, model: ChatModel, config: ChatModelConfig) -> None:
        self.budget, self.key, self._model, self._config = budget, key, model, config
        # A local model's name is a path, which changes when the project moves.
        self.name, self.account = config.name, key if model.is_local else f"{key}: {config.name}"
        self.has_price = bool(config.price) or model.is_local  # A local model is free.
        self._hidden = 0  # how many more input tokens than their bound the server has ever counted
        self._overrun = ""  # how the server went past `max_tokens`, if it has

    def size(self, request: Request) -> int:
        """An upper bound on the request's input tokens, since a token is at least one byte."""
        if request.tokens:
            return len(request.tokens)
        sent = {field.name: getattr(request, field.name) for field in fields(request) if field.name not in _UNSENT}
        parts = [{name: value for name, value in sent.items() if value}, self._config.extra_body]
        has_tools = any(part.get("tools") or part.get("functions") for part in parts)
        text = json.dumps(parts, ensure_ascii=False)
        return len(text.encode(errors="replace")) + _TEMPLATE_TOKENS + _TOOL_TOKENS * has_tools

    def bound(self, request: Request, sampling: Sampling) -> TokenCounts:
        output = 0 if request.choices else sampling.max_tokens + END_TOKENS
        return TokenCounts(self.size(request) + self._hidden, output)

    def usage(self, request: Request, sampling: Sampling, reply: Reply) -> TokenCounts:
        """A count that is missing, or that cannot be true, is taken at its bound."""
        bound, read, written = self.bound(request, sampling), reply.prompt_tokens or 0, reply.reply_tokens or 0
        is_counted = written > 0 or self._model.is_local
        return TokenCounts(read if read > 0 else bound.input, written if is_counted else bound.output)

    def amount(self, tokens: TokenCounts) -> Amount:
        price = self._config.price
        cost = (tokens.input * price.input + tokens.output * price.output) / 1e6 if price else 0.0
        return Amount(sum(tokens), cost)

    @property
    def totals(self) -> Counter[str]:
        return self.budget.ledger.totals[self.account]

    def replies(self, requests: Sequence[Request], sampling: Sampling) -> Iterator[tuple[int, Reply]]:
        """As `ChatModel.reply`, in batches of as many requests as are sure to fit. Raises `BudgetSpent`."""
        start = 0
        while start < len(requests):
            if not (batch := self._fitting(requests[start:], sampling)):
                raise self.budget.stop()
            for index, reply in self._model.reply(batch, sampling):
                if self._model.is_local:  # A served model charges each attempt itself, through `send`.
                    self._add(self.usage(batch[index], sampling, reply), requests=1)
                yield start + index, reply
            start += len(batch)
        self._require_bounded()

    def send(
        self, request: Request, sampling: Sampling, complete: Callable[[Request, Sampling], Reply | Fault]
    ) -> Reply | Fault:
        """Makes one attempt at a server, from any thread. Until it is answered, it counts as lost."""
        budget = self.budget
        with budget.changed:
            self._require_bounded()
            while not budget.fits(self.amount(bound := self.bound(request, sampling))):
                if not budget.in_flight:
                    raise budget.stop()
                budget.changed.wait()
            self._add(bound, requests=1, lost=1, assumed=sum(bound))
            budget.in_flight += 1
        found = None
        try:
            return (found := complete(request, sampling))
        finally:
            with budget.changed:
                budget.in_flight -= 1
                budget.changed.notify_all()
                if isinstance(found, Reply) or (found and found.is_free):
                    self._settle(request, sampling, bound, found)

    def as_json(self) -> dict[str, Any]:
        own = self.totals
        cost = self.amount(TokenCounts(own["input"], own["output"])).cost
        counts = {f"{kind}_tokens": own[kind] for kind in ("input", "output", "assumed")}
        return {
            "name": self.name,
            "requests": own["requests"],
            **counts,
            "cost": cost if self.has_price else None,
        }

    def _fitting(self, requests: Sequence[Request], sampling: Sampling) -> Sequence[Request]:
        needed = Amount()
        for count, request in enumerate(requests):
            needed = total([needed, self.amount(self.bound(request, sampling))])
            if not self.budget.fits(needed):
                return requests[:count]
        return requests

    def _settle(self, request: Request, sampling: Sampling, bound: TokenCounts, found: Reply | Fault) -> None:
        used, assumed = TokenCounts(0, 0), 0
        if isinstance(found, Reply):
            used = self.usage(request, sampling, found)
            counted = (found.prompt_tokens, found.reply_tokens)
            assumed = sum(count for count, own in zip(used, counted, strict=True) if count != own)
        correction = TokenCounts(used.input - bound.input, used.output - bound.output)
        self._add(correction, lost=-1, assumed=assumed - sum(bound))
        if self.budget.limit and used.output > bound.output:
            self._overrun = f"{used.output:,} output tokens for a request that allowed {sampling.max_tokens:,}"
        if self.budget.limit and (hidden := used.input - self.size(request)) > self._hidden:
            if not self._hidden:
                log.warning(
                    f"{self.name} counted {used.input:,} input tokens for a shorter request, so its "
                    "server adds a prompt of its own. The budget allows for that from now on."
                )
            self._hidden = hidden + _TEMPLATE_TOKENS

    def _require_bounded(self) -> None:
        if self._overrun:
            raise InputError(
                f"{self.name} counted {self._overrun}, so the budget cannot be kept. Set "
                f"`{self.key}.max_tokens_field` to the field that this server obeys, or remove `budget`."
            )

    def _add(self, tokens: TokenCounts, **counts: int) -> None:
        change = tokens._asdict() | counts | {"cost": self.amount(tokens).cost}
        self.budget.ledger.write(model=self.account, add=change)


def money(cost: float) -> str:
    """With two decimals, or as many as three significant digits take."""
    return f"{cost:,.{max(2, 2 - int(f'{cost:e}'.partition('e')[2]))}f}"


def _check_model(limit: BudgetConfig, key: str, config: ChatModelConfig | None) -> None:
    if config is None:
        raise InputError(
            f"A budget cannot count the tokens of `{key}`, which is a function. Name a local or a served model, "
            "or limit the search with `max_calls`."
        )
    if limit.cost and config.base_url and not config.price:
        raise InputError(
            f"`budget.cost` needs the price of `{key}`. Add it per million tokens, as in "
            "`price: {input: 0.15, output: 0.60}`. For a server of your own, set both to 0."
        )
    if config.max_tokens_field == "none":
        raise InputError(
            f"`budget` needs a limit on each reply, but `{key}.max_tokens_field` is none. Set it to max_tokens or "
            "max_completion_tokens."
        )
    for field in sorted(config.extra_body.keys() & _UNBOUNDED):
        raise InputError(
            f"With `{key}.extra_body.{field}`, the cost of a request has no known limit. Remove it, or `budget`."
        )

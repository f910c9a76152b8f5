"""A model behind an OpenAI-compatible server. It retries, and tells a row that fails from a server that fails."""

import logging
import math
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from functools import cached_property
from itertools import count, islice
from time import monotonic
from typing import Any

from lmbase.chat.budget import Meter
from lmbase.chat.config import ChatModelConfig
from lmbase.chat.connection import Connection
from lmbase.chat.credentials import variable_in
from lmbase.chat.pacing import LONGEST_WAIT, Pacer, retry_delay
from lmbase.chat.requests import Reply, Request, Sampling
from lmbase.chat.responses import Cause, Fault
from lmbase.data.messages import turn
from lmbase.errors import InputError, ServerError

log = logging.getLogger(__name__)
_GREETING = Request([turn("user", "Hi")])
_NOTICE_SECONDS = 4.0
# What happened, and what to change.
_ADVICE = {
    Cause.FILTER: ("was blocked by a content filter", "Reword the prompts, or relax the service's filter"),
    Cause.LENGTH: ("got too long a prompt", "Shorten it, lower `max_tokens`, or raise the server's limit"),
    Cause.REQUEST: ("refused a request", "Check the prompts and `extra_body`"),
    Cause.ACCESS: ("refused access", "Set `api_key_env`"),
    Cause.ADDRESS: ("was not found", "Check `name`, and that `base_url` is the server's own address, with /v1"),
    Cause.CREDIT: ("has no credit or quota left", "Add credit or wait for the quota"),
    Cause.RATE_LIMIT: ("is rate-limited", "Set a lower `requests_per_minute` or raise `retries`"),
    Cause.TIMEOUT: ("failed", "Raise `timeout` or lower `concurrency`"),
    Cause.CONNECTION: ("failed", "Check the server"),
    Cause.SERVER: ("failed", "Check the server"),
}


class ServedModel:
    is_local, fingerprint = False, ""
    revision: str | None = None
    meter: Meter | None = None

    def __init__(self, config: ChatModelConfig) -> None:
        self._config = config
        self._where = f"{config.name} at {config.base_url}"
        self.identity = config.model_dump(
            include={"name", "base_url", "max_tokens_field", "send_temperature", "extra_body"}
        )
        # A header can select a model or a feature. One from the environment is a key, which may be replaced.
        if headers := {name.lower(): value for name, value in config.headers.items() if not variable_in(value)}:
            self.identity["headers"] = headers
        self._pacer = Pacer(config.requests_per_minute)
        self._answered: Request | None = None  # the latest request that got a reply
        self._noticed = -math.inf

    def memory(self, *, on_gpu: bool = False) -> int:
        return 0

    def describe(self) -> dict[str, Any]:
        return {"server": self._config.base_url}

    def check(self, requests: Sequence[Request]) -> None:
        """Many servers list no models, and Anthropic's list rejects a key that its chat accepts."""
        fault = self._connection.list_models()
        if fault and fault.cause in (Cause.CONNECTION, Cause.TIMEOUT):
            raise InputError(
                f"The server at {self._config.base_url} cannot be reached ({fault.said}). Start it, or check "
                "`base_url`."
            )
        # Nothing can be charged before the run starts. Its first request then checks the key.
        if fault and fault.cause is Cause.ACCESS and not self.meter:
            found = self._send(_GREETING, Sampling(16, 0.0))
            if isinstance(found, Fault) and found.cause is Cause.ACCESS:
                raise self._error(found)

    def reply(self, requests: Sequence[Request], sampling: Sampling) -> Iterator[tuple[int, Reply]]:
        """After an error or Ctrl-C nothing more is sent, and the replies in flight are still yielded."""
        _ = self._connection  # The threads share it.
        waiting, limit = enumerate(requests), self._config.concurrency
        in_flight: dict[Future[Reply], int] = {}
        failure: BaseException | None = None
        pool = ThreadPoolExecutor(limit)
        try:
            while True:
                if failure:
                    self._pacer.stopped.set()
                for index, request in islice(waiting, 0 if failure else limit - len(in_flight)):
                    in_flight[pool.submit(self._complete, request, sampling)] = index
                if not in_flight:
                    break
                try:
                    finished = wait(in_flight, return_when=FIRST_COMPLETED).done
                except (KeyboardInterrupt, SystemExit) as interruption:
                    if isinstance(failure, KeyboardInterrupt | SystemExit):
                        raise
                    failure, finished = interruption, set()
                for future in finished:
                    index = in_flight.pop(future)
                    if error := future.exception():
                        failure = failure or error
                    else:
                        yield index, future.result()
        finally:
            self._pacer.stopped.set()
            pool.shutdown()
            self._pacer.stopped.clear()
        if failure:
            raise failure

    @cached_property
    def _connection(self) -> Connection:
        return Connection(self._config, self._where)

    def _complete(self, request: Request, sampling: Sampling) -> Reply:
        """A fault is the row's own if the server says so, or if it answers another request at the same time."""
        found = self._send_with_retries(request, sampling)
        if isinstance(found, Fault) and found.cause not in (Cause.FILTER, Cause.LENGTH):
            self._require_working(found, sampling)
            # The server may have recovered just now, or may be failing on and off.
            if found.may_pass and isinstance(found := self._send(request, sampling), Fault):
                self._require_working(found, sampling)
        if isinstance(found, Reply):
            return found
        if not request.may_fail:
            raise self._error(found)
        if found.cause is Cause.ACCESS:  # The key works for other requests, so a firewall objects to this text.
            found = found._replace(cause=Cause.REQUEST)
        return Reply("", failure=f"{self._config.name} {self._in_words(found)}")

    def _require_working(self, fault: Fault, sampling: Sampling) -> None:
        if fault.cause in (Cause.CREDIT, Cause.ADDRESS) or (fault.retry_after or 0) > LONGEST_WAIT:
            raise self._error(fault)
        other = self._send_with_retries(self._answered or _GREETING, sampling, unless=fault.cause)
        if isinstance(other, Fault) and other.cause is not Cause.FILTER:
            raise self._error(other)

    def _send_with_retries(
        self, request: Request, sampling: Sampling, unless: Cause | None = None
    ) -> Reply | Fault:
        failures, answered, attempts = 0, self._answered, count()
        while isinstance(found := self._send(request, sampling), Fault):
            # A rate limit that lets other requests through is only waited for, however often this one meets it.
            if found.cause is Cause.RATE_LIMIT and self._answered is not answered:
                failures, answered = 0, self._answered
            failures += 1
            is_final = not found.may_pass or found.cause is unless or (found.retry_after or 0) > LONGEST_WAIT
            if is_final or failures > self._config.retries:
                break
            delay = retry_delay(found, next(attempts))
            if delay > _NOTICE_SECONDS and monotonic() - self._noticed > 30:
                self._noticed = monotonic()
                log.info(f"{self._where} {_ADVICE[found.cause][0]} ({found.said}). Retrying in {delay:.0f} s")
            self._pacer.wait(delay)
        return found

    def _send(self, request: Request, sampling: Sampling) -> Reply | Fault:
        self._pacer.take_turn()
        complete = self._connection.complete
        found = self.meter.send(request, sampling, complete) if self.meter else complete(request, sampling)
        if isinstance(found, Reply):
            self._answered = request
        return found

    def _in_words(self, fault: Fault) -> str:
        what, fix = _ADVICE[fault.cause]
        if fault.cause is Cause.ACCESS and self._config.variables:
            fix = f"Check the key in {' or '.join(self._config.variables)}"
        elif fault.cause is Cause.REQUEST and "max_completion_tokens" in fault.said and "max_tokens" in fault.said:
            fix = "Set `max_tokens_field: max_completion_tokens`"
        elif fault.cause is Cause.REQUEST and "max_" in fault.said:
            fix = "Set `max_tokens_field`, or change `max_tokens`"
        elif fault.cause is Cause.REQUEST and "temperature" in fault.said:
            fix = "Set `send_temperature: false`"
        elif (fault.retry_after or 0) > LONGEST_WAIT:
            fix = f"Wait {(fault.retry_after or 0) / 60:,.0f} minutes"
        return f"{what} ({fault.said}). {fix}"

    def _error(self, fault: Fault) -> Exception:
        message = f"{self._where} {self._in_words(fault)}"
        if fault.may_pass or fault.cause is Cause.CREDIT:
            return ServerError(f"{message}, and run again to resume.")
        return InputError(f"{message}.")

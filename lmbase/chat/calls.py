"""Calls to a chat model. They are counted, and their replies are cached on disk so that none is paid for twice."""

import json
import sqlite3
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

import xxhash

from lmbase.chat.budget import BudgetSpent, Meter
from lmbase.chat.ledger import Ledger
from lmbase.chat.requests import ChatModel, Reply, Request, Sampling, well_formed
from lmbase.errors import InputError

FORMAT_VERSION = 1
_APPLICATION = int.from_bytes(b"TTRC")
# `details` is a table of its own, so that the first release can still read and add to `replies`.
_SCHEMA = f"""BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS replies (model BLOB, request BLOB, reply TEXT, PRIMARY KEY (model, request));
CREATE TABLE IF NOT EXISTS details (model BLOB, request BLOB, details TEXT, PRIMARY KEY (model, request));
PRAGMA application_id = {_APPLICATION};
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;"""
_USAGE = (
    *("calls", "from_cache", "prompt_tokens", "reply_tokens", "without_token_counts"),
    *("cut_off", "empty", "failed", "refused", "cut_off_thinking", "only_reasoning"),
)
_LOOKUP = (
    "SELECT reply, details FROM replies LEFT JOIN details USING (model, request) WHERE model = ? AND request = ?"
)
# A model that fails on this many requests before it answers any is not sent the rest.
_MOST_FIRST_FAILURES = 50


@contextmanager
def open_replies(path: Path | None) -> Iterator[sqlite3.Connection]:
    """Opens the reply cache. Without a path it is in memory, and lasts as long as the block."""
    try:
        if path is not None:
            path.parent.mkdir(parents=True, exist_ok=True)
        with closing(sqlite3.connect(path or ":memory:", timeout=60, isolation_level=None)) as database:
            owner, version, changes = (
                database.execute(f"PRAGMA {name}").fetchone()[0]
                for name in ("application_id", "user_version", "schema_version")
            )
            if changes and owner != _APPLICATION:
                raise InputError(f"{path} is a database, but not a cache of replies. Name another file.")
            if version > FORMAT_VERSION:
                raise InputError(f"{path} was written by a newer Trimtab. Upgrade to open it.")
            database.executescript(_SCHEMA)
            yield database
    except sqlite3.Error as error:
        raise InputError(
            f"The reply cache {path} cannot be used ({error}). If the disk is full, free some space. If the file "
            "is damaged, move it away, and the calls that it held will be made again."
        ) from error


class Caller:
    """Calls one model through the cache. Each distinct request counts once, even if its reply was cached.

    A resumed search therefore reaches its budget at the same point as an uninterrupted one. A reply with a
    `failure` is remembered only in memory, so the next run asks for it again. Under a budget the ledger keeps it,
    because a replay must not spend what was held back for later.
    """

    def __init__(self, model: ChatModel, sampling: Sampling, database: sqlite3.Connection) -> None:
        self.model, self.sampling, self._database = model, sampling, database
        self._key = xxhash.xxh3_128_digest(json.dumps([model.identity, sampling], sort_keys=True).encode())
        self._seen: dict[bytes, Reply] = {}
        self.usage = Counter(dict.fromkeys(_USAGE, 0))
        self.meter: Meter | None = model.meter
        self._ledger: Ledger | None = self.meter.budget.ledger if self.meter and self.meter.budget.limit else None
        # With a meter: the most input tokens per `Meter.size`, and the most output tokens, of any reply so far.
        self.densest, self.longest = 0.0, 0
        self.uncounted = 0  # the replies that say nothing of either, because they came without usage

    @property
    def failures(self) -> list[str]:
        return [reply.failure for reply in self._seen.values() if reply.failure]

    def release(self) -> None:
        """Frees the replies that are held in memory. Asking for one again then counts as another call."""
        self._seen.clear()

    def forget(self, requests: Sequence[Request]) -> None:
        for request in requests:
            if reply := self._seen.get(request.digest):
                self._keep_unusable(request, reply)
        entries = [(self._key, request.digest) for request in requests]
        self._database.executemany("DELETE FROM replies WHERE model = ? AND request = ?", entries)

    def ask(
        self, requests: Sequence[Request], progress: Callable[[int, int], None] = lambda done, total: None
    ) -> list[Reply]:
        if not self.model.is_local:  # It cannot stop early, so its reply serves any metric.
            requests = [replace(request, stop=None, may_fail=True) for request in requests]
        missing = []
        for request in {r.digest: r for r in requests if r.digest not in self._seen}.values():
            if reply := self._load(request):
                self._count(request, reply, from_cache=True)
            else:
                missing.append(request)
        if missing:
            progress(0, len(missing))
            for done, (index, reply) in enumerate(self._replies(missing), 1):
                self._count(missing[index], reply, from_cache=False)
                if not reply.failure:
                    self._store(missing[index], reply)
                elif self.usage["failed"] == self.usage["calls"] == _MOST_FIRST_FAILURES:
                    raise InputError(f"The first {_MOST_FIRST_FAILURES} requests all failed: {reply.failure}.")
                progress(done, len(missing))
        return [self._seen[request.digest] for request in requests]

    def _replies(self, requests: Sequence[Request]) -> Iterator[tuple[int, Reply]]:
        if not self.meter:
            yield from self.model.reply(requests, self.sampling)
            return
        try:
            for index, reply in self.meter.replies(requests, self.sampling):
                if reply.failure:
                    self._keep_unusable(requests[index], reply)
                yield index, reply
        except BudgetSpent:
            if not self.meter.budget.fails_rows:
                raise
            self.meter.budget.ledger.write(fell_short=True)
            unsent = Reply("", failure=f"{self.meter.name} was not asked, as the budget was spent. Raise it")
            yield from ((at, unsent) for at, request in enumerate(requests) if request.digest not in self._seen)

    def _keep_unusable(self, request: Request, reply: Reply) -> None:
        if self._ledger and (key := (self._key + request.digest).hex()) not in self._ledger.unusable:
            self._ledger.write(unusable=key, reply=reply._asdict())

    def _load(self, request: Request) -> Reply | None:
        if self._ledger and (kept := self._ledger.unusable.get((self._key + request.digest).hex())):
            return kept
        if not (stored := self._database.execute(_LOOKUP, (self._key, request.digest)).fetchone()):
            return None
        reply = Reply(**json.loads(stored[0]), **json.loads(stored[1] or "{}"))
        # The first release wrote no details, and stored failures, refusals and tool calls as empty replies.
        if not (stored[1] or reply.text.strip() or reply.cut_off or self.model.is_local):
            self.forget([request])
            return None
        return reply._replace(text=well_formed(reply.text), ids=tuple(reply.ids), logps=tuple(reply.logps))

    def _store(self, request: Request, reply: Reply) -> None:
        fields, key = reply._asdict(), (self._key, request.digest)
        details = {name: fields.pop(name) for name in ("refused", "reasoning")}
        del fields["failure"]
        with self._database as database:
            database.execute("BEGIN IMMEDIATE")
            added = database.execute("INSERT OR IGNORE INTO replies VALUES (?, ?, ?)", (*key, json.dumps(fields)))
            if added.rowcount and not self.model.is_local:
                database.execute("INSERT OR REPLACE INTO details VALUES (?, ?, ?)", (*key, json.dumps(details)))

    def _count(self, request: Request, reply: Reply, *, from_cache: bool) -> None:
        self._seen[request.digest] = reply
        if reply.failure:
            self.usage.update(calls=1, failed=1)
            return
        if self.meter:
            used = self.meter.usage(request, self.sampling, reply)
            if used == (reply.prompt_tokens, reply.reply_tokens):
                self.densest = max(self.densest, used.input / self.meter.size(request))
                self.longest = max(self.longest, used.output)
            else:
                self.uncounted += 1
        is_empty = not reply.spoken
        self.usage.update(
            calls=1,
            from_cache=from_cache,
            prompt_tokens=reply.prompt_tokens or 0,
            reply_tokens=reply.reply_tokens or 0,
            without_token_counts=reply.reply_tokens is None,
            cut_off=reply.cut_off,
            empty=is_empty,
            refused=reply.refused,
            # A server may hide the thinking, but a local model's is in its text.
            cut_off_thinking=is_empty and reply.cut_off and bool(reply.text.strip() or not self.model.is_local),
            only_reasoning=is_empty and not reply.cut_off and bool(reply.reasoning),
        )

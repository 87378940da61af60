"""What one store has going on one event loop."""

import asyncio
import os
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from itertools import count
from math import inf
from time import monotonic
from typing import Any
from urllib.parse import quote

from redis.exceptions import AskError

from ._claim import Claim
from ._errors import LockError, LockUnavailable
from ._hold import LOST, PATIENT, REVOKED, WAITING
from ._line import Line
from ._redis.failures import NO_ANSWER, READY, Again, Broken, Refused, describe, is_migrating
from ._redis.keys import Keys
from ._redis.link import Link, Tenant
from ._redis.router import Router
from ._redis.scripts import INSPECT, Script
from ._redis.tasks import Tasks
from ._snapshot import read_snapshot
from ._telemetry import log
from ._watchdog import Watchdog

_POLL = 0.05
CALL_TIMEOUT = 2.5
CLOSED = "its store was closed"


def failure_of(name: str, error: Exception) -> Exception:
    """What to raise for a request that ended in `error`."""
    code, _, detail = str(error).partition(" ")
    if code == "NOTALOCK":
        return ValueError(f"{name!r} cannot be a lock: its key has another type ({detail})")
    if code == "OTHERKIND":
        kind = {"exclusive": "a Lock, or an RWLock's writer", "read": "an RWLock"}.get(detail)
        return ValueError(f"{name!r} is in use as {kind or f'a Semaphore with limit={detail}'}")
    failure = LockUnavailable(name, describe(error))
    failure.__cause__ = error
    return failure


class Session:
    def __init__(self, make_router: Callable[[Tenant], Router], on_deaf: Callable[[str], None]):
        self.loop = asyncio.get_running_loop()
        self.id = os.urandom(12).hex().encode()
        self.origin = f"{quote(socket.gethostname())} {os.getpid()} ".encode()
        self.closed = False
        self.stray_looks = 0
        self.claims: dict[bytes, Claim] = {}
        self.tasks = Tasks(self.loop)
        self.watchdog = Watchdog(self.tasks)
        self.on_deaf = on_deaf
        self._lines: dict[bytes, Line] = {}
        self._numbers = count()
        self.router = make_router(self)
        # An event loop closes its asynchronous generators last, when every task has ended.
        self._last_rites = self._close_with_loop()
        with suppress(StopIteration):
            anext(self._last_rites).__await__().send(None)

    def new_token(self) -> bytes:
        return b"%b.%d" % (self.id, next(self._numbers))

    def forget(self, claim: Claim) -> None:
        self.claims.pop(claim.token, None)
        self.watchdog.cancel(claim)
        if self.closed and not self.claims:
            self._stop()

    def join_line(self, claim: Claim) -> Line:
        line = self._lines.get(claim.keys[0])
        if line is None:
            line = self._lines[claim.keys[0]] = Line(self.watchdog)
        line.waiters[claim] = None
        return line

    def leave_line(self, claim: Claim, line: Line) -> None:
        line.remove(claim)
        if not line.waiters:
            del self._lines[claim.keys[0]]

    def set_alarm(self, claim: Claim, milliseconds: int) -> None:
        if (line := self._lines.get(claim.keys[0])) is not None:
            deaf = claim.link is not None and claim.link.client == b"-"
            line.set_alarm(monotonic() + min(milliseconds / 1000, _POLL if deaf else inf))

    def in_use(self) -> bool:
        return bool(self.claims)

    def on_push(self, link: Link, message: bytes) -> None:
        kind, _, rest = message.partition(b" ")
        if kind == b"look":
            if (line := self._lines.get(rest)) is not None:
                line.ring()
            else:
                self.stray_looks += 1
            return
        token, *numbers = rest.split(b" ")
        claim = self.claims.get(token)
        if claim is None:
            return
        if kind == b"held":
            claim.on_grant(link, *map(int, numbers))
        elif claim.state is WAITING:
            claim.look()
        elif kind == b"revoked":
            claim.lose(REVOKED)

    def on_closed(self, link: Link, error: Exception | None) -> None:
        if error is not None:
            for claim in [claim for claim in self.claims.values() if claim.link is link]:
                claim.on_link_closed(error)
        elif not self.claims:
            self.watchdog.tidy()

    async def call(self, name: str, script: Script, keys: Keys, *arguments: bytes) -> Any:
        """Run a script that belongs to no claim. Only INSPECT is safe to run twice."""
        error: Exception = TimeoutError(NO_ANSWER)
        with suppress(TimeoutError):
            async with asyncio.timeout(CALL_TIMEOUT):
                while True:
                    if self.closed:
                        raise failure_of(name, Refused(CLOSED))
                    asked = error if isinstance(error, AskError) else None
                    reply = await self._attempt(script, keys, arguments, asked)
                    if not isinstance(reply, Exception):
                        return reply
                    if reply is READY:
                        continue
                    error = reply
                    if is_migrating(error) or (isinstance(error, Broken) and script is INSPECT):
                        await asyncio.sleep(0.02)
                    elif not isinstance(error, Again | AskError):
                        break
        raise failure_of(name, error)

    def _attempt(
        self, script: Script, keys: Keys, arguments: tuple[bytes, ...], asked: AskError | None
    ) -> asyncio.Future[Any]:
        future = self.loop.create_future()

        def answered(reply: Any) -> None:
            if not future.done():
                future.set_result(reply)

        link = self.router.route(keys[0], answered, CALL_TIMEOUT, asked)
        if link is not None:
            command = (len(keys), *keys, *arguments)
            link.post(script, command, answered, CALL_TIMEOUT, monotonic(), asked is not None)
        return future

    def report_long_wait(self, name: str, keys: Keys) -> None:
        async def report() -> None:
            with suppress(LockError, ValueError):
                holders = read_snapshot(name, await self.call(name, INSPECT, keys, b"0")).holders
                log.warning("waited over a minute for lock %r, held by %r", name, holders[:5])

        self.tasks.start(report, "report")

    async def aclose(self, last: bool = False) -> None:
        """End every claim. A running block keeps its key until it exits, unless the loop ends."""
        self.closed = self.watchdog.closing = True
        claims = list(self.claims.values())
        for claim in claims:  # waiters first, or our own holders would hand over to them
            if claim.state is WAITING:
                claim.refuse(Refused(CLOSED))
        for claim in claims:
            claim.lose(CLOSED)
            if claim.state is LOST and claim._guarded and not last:
                self.forget(claim)
            else:
                claim.leave(used=claim._leased, within=0 if claim.state is LOST else PATIENT)
                claim.hurry()
        if not self.claims:
            self._stop()
        # A block that exits meanwhile may go on trying to release after we return.
        limit = inf if last else monotonic() + 2 * PATIENT
        while self.closed and monotonic() < limit and await self.tasks.still_busy_after(0.1):
            pass

    def disown(self) -> None:
        for claim in self.claims.values():
            claim.disown()
        self.claims.clear()

    def reopen(self) -> None:
        self.closed = self.watchdog.closing = False

    def _stop(self) -> None:
        self.router.close()
        self.watchdog.tidy()

    async def _close_with_loop(self) -> AsyncIterator[None]:
        try:
            yield
        finally:
            if self.claims or self.tasks.busy:
                await self.aclose(last=True)

"""What one store has going on one event loop."""

import asyncio
import os
import socket
from abc import abstractmethod
from collections.abc import AsyncIterator
from contextlib import suppress
from math import inf
from typing import Any, Protocol

from .._core import clock, timing
from .._core.errors import Loss, LossKind
from .._core.hold import HELD, LOST, WAITING, Hold
from .._core.tasks import Tasks
from .._core.terms import Terms
from .._core.watchdog import Watchdog
from . import protocol
from .heartbeat import Heartbeat
from .line import Line
from .transport.failures import (
    NO_ANSWER,
    OPENED,
    ROOM,
    Again,
    Broken,
    Refused,
    has_code,
    is_migrating,
    redirect_of,
)
from .transport.link import NOW, Link, User
from .transport.router import Router
from .transport.stream import Address
from .transport.wakeups import Wakeups

CLOSED = Loss(LossKind.closed, "its store was closed")
_LOOP_ENDED = Loss(LossKind.closed, "its event loop has ended")


class Member(Hold):
    """A claim, as its session sees it."""

    __slots__ = ("due", "link", "token")

    token: bytes
    link: Link | None  # that took its last request
    due: float

    @abstractmethod
    def plan(self, now: float) -> None: ...
    @abstractmethod
    def tick(self, now: float) -> None: ...
    @abstractmethod
    def on_push(self, link: Link, word: bytes, numbers: tuple[int, ...]) -> None: ...
    @abstractmethod
    def on_link_closed(self, error: Exception) -> None: ...
    @abstractmethod
    def refuse(self, error: Exception) -> None: ...
    @abstractmethod
    def hurry(self) -> None: ...
    @abstractmethod
    def set_aside(self) -> None: ...
    @abstractmethod
    def disown(self) -> None: ...


class Host(Protocol):
    """The store that a session belongs to."""

    prefix: bytes
    connect_timeout: float

    def make_router(self, user: User) -> Router: ...
    def watch(self, session: "Session") -> None: ...
    def on_unsubscribed(self, channel: bytes) -> None: ...
    def on_findings(self, session: "Session", link: Link) -> None: ...
    def on_long_wait(self, session: "Session", name: str) -> None: ...


def is_kept(claim: Member) -> bool:
    """Whether a claim outlives its event loop: an acquired lease that may yet be released."""
    return claim.state is HELD and claim.leased and claim.referenced and not claim.guarded


class _Call:
    __slots__ = ("future",)

    def __init__(self, future: asyncio.Future[Any]) -> None:
        self.future = future

    def on_reply(self, reply: Any) -> None:
        if not self.future.done():
            self.future.set_result(reply)

    def on_unparked(self, outcome: Exception) -> None:
        self.on_reply(outcome)


class Session:
    """Invariant: every claim that Redis may have is in `claims`, or else in `kept`."""

    def __init__(self, host: Host, session_id: bytes | None = None) -> None:
        self.loop = asyncio.get_running_loop()
        self.host = host
        self.prefix = host.prefix
        self.id = session_id or protocol.new_id()
        self.origin = protocol.origin_of(socket.gethostname(), os.getpid())
        self.closed = False
        self.watched = False  # by the standby, which also writes it
        self.tokens = protocol.tokens_of(self.id)
        self.stray_looks = 0  # pushes for a line that was not there yet
        self.next_redial = -inf
        self.claims: dict[bytes, Member] = {}
        self.kept: dict[bytes, Member] = {}  # leases that outlive the loop, left to the standby
        # Most claims end within a heartbeat, so none is given a timer before the next one.
        self.unplanned: dict[Member, None] = {}
        self.lines: dict[bytes, Line] = {}  # by lock key
        self.tasks = Tasks(self.loop)
        self.watchdog = Watchdog(self.tasks)
        self.heartbeat = Heartbeat(self.loop, self._on_beat)
        self.wakeups = Wakeups()
        self.router = host.make_router(self)
        self.reporting = asyncio.Lock()
        self._calls = 0
        self._least_patience, self._least_patience_until = inf, -inf
        self._stops_when_unused = self._is_ending = False
        # An event loop closes its asynchronous generators last, when every task has ended.
        self._end_of_loop = self._close_with_loop()
        with suppress(StopIteration):
            anext(self._end_of_loop).__await__().send(None)

    def forget(self, claim: Member) -> None:
        self.claims.pop(claim.token, None)
        self.unplanned.pop(claim, None)
        if claim.due != inf:
            self.watchdog.cancel(claim)
        if self._stops_when_unused:
            self._stop_if_unused()

    def new_line(self, name: str, key: bytes) -> Line:
        line = self.lines[key] = Line(self.watchdog, lambda: self.host.on_long_wait(self, name))
        return line

    def shared_patience(self, terms: Terms, now: float) -> float:
        """That of the most impatient recent holder, whose renewals stand behind any WAIT."""
        if terms.patience <= self._least_patience or now > self._least_patience_until:
            self._least_patience, self._least_patience_until = terms.patience, now + terms.ttl
        return self._least_patience

    def _on_beat(self, now: float) -> bool:
        unplanned, self.unplanned = self.unplanned, {}
        for claim in unplanned:
            claim.plan(now)
        return self.in_use()

    # What links tell us

    def in_use(self) -> bool:
        return bool(self.claims or self._calls)

    def on_push(self, link: Link, message: bytes) -> None:
        word, subject, numbers = protocol.read_push(message)
        if word != protocol.LOOK:
            if (claim := self.claims.get(subject)) is not None:
                claim.on_push(link, word, numbers)
        elif (line := self.lines.get(subject)) is not None:
            line.ring()
        else:
            self.stray_looks += 1

    def on_unsubscribed(self, channel: bytes) -> None:
        self.host.on_unsubscribed(channel)

    def on_findings(self, link: Link) -> None:
        self.host.on_findings(self, link)

    def on_closed(self, link: Link, error: Exception | None) -> None:
        if error is not None:
            for claim in [claim for claim in self.claims.values() if claim.link is link]:
                claim.on_link_closed(error)
        elif not self.claims:
            self.watchdog.tidy()

    # Requests that belong to no claim

    async def call(self, key: bytes, request: protocol.Request, may_repeat: bool) -> Any:
        """The reply, or the exception that stands in its place."""
        error: Exception = TimeoutError(NO_ANSWER)
        allowed = timing.CALL_TIMEOUT
        opening = (
            max(allowed, self.host.connect_timeout) if self.router.is_opening(key) else allowed
        )
        with suppress(TimeoutError):
            async with asyncio.timeout(opening) as limit:
                while not self.closed:
                    redirect = redirect_of(error, "ASK")
                    reply = await self.attempt(key, request, redirect and redirect.address)
                    if not isinstance(reply, Exception):
                        return reply
                    if reply is OPENED and opening and not limit.expired():
                        limit.reschedule(self.loop.time() + allowed)
                        opening = 0
                    if reply is OPENED or reply is ROOM:
                        continue
                    error = reply
                    if is_migrating(error) or (isinstance(error, Broken) and may_repeat):
                        await asyncio.sleep(0.02)
                    elif not (isinstance(error, Again) or has_code(error, "ASK|NOSCRIPT")):
                        return error
                return Refused(CLOSED.reason)
        return error

    def attempt(
        self, key: bytes, request: protocol.Request, redirected: Address | None = None
    ) -> asyncio.Future[Any]:
        """Sends it once if there is a connection. The result may be an exception."""
        call = _Call(self.loop.create_future())
        self._calls += 1
        call.future.add_done_callback(self._on_call_ended)
        patience = timing.CALL_TIMEOUT
        link = self.router.route(key, call, NOW, patience, clock.now(), redirected)
        if link is not None:
            link.post(request, call.on_reply, patience, redirected)
        return call.future

    def _on_call_ended(self, _: object) -> None:
        self._calls -= 1
        if self._stops_when_unused:
            self._stop_if_unused()

    # Ending

    def stop_when_unused(self) -> None:
        """Close the connections as soon as nothing is held or awaited. Later use opens new ones."""
        self._stops_when_unused = True
        self._stop_if_unused()

    def _stop_if_unused(self) -> None:
        if not self.in_use():
            self._stops_when_unused = self.closed
            self.router.close()
            if self._is_ending:
                self.watchdog.clear()
            self.watchdog.tidy()

    async def aclose(self) -> None:
        """End every claim. A running block keeps its key until it exits, unless the loop ends."""
        self.closed = self.watchdog.closing = True
        claims = list(self.claims.values())
        for claim in claims:  # waiters first, or our own holders would hand over to them
            if claim.state is WAITING:
                claim.refuse(Refused(CLOSED.reason))
        for claim in claims:
            if self._is_ending and is_kept(claim):
                self.kept[claim.token] = claim
                claim.set_aside()
                continue
            claim.lose(_LOOP_ENDED if self._is_ending else CLOSED)
            if claim.state is LOST and claim.guarded and not self._is_ending:
                self.forget(claim)
            else:
                claim.leave(claim.leased, within=0 if claim.state is LOST else timing.RELEASE_WAIT)
                claim.hurry()
        if not self.claims:
            self.router.close()  # which ends any calls too
        self.stop_when_unused()
        # A block that exits meanwhile may go on trying to release after we return.
        limit = inf if self._is_ending else clock.now() + 2 * timing.RELEASE_WAIT
        while self.closed and clock.now() < limit and await self.tasks.still_busy_after(0.1):
            pass

    def reopen(self) -> None:
        self.closed = self.watchdog.closing = self._stops_when_unused = False

    def disown(self) -> None:
        """In a forked child."""
        for claim in (*self.claims.values(), *self.kept.values()):
            claim.disown()
        self.claims.clear()
        self.kept.clear()

    async def _close_with_loop(self) -> AsyncIterator[None]:
        try:
            yield
        finally:
            if self.claims or self.tasks.busy or self.router.links():
                self._is_ending = True
                await self.aclose()

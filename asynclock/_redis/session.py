"""What one site has going on one event loop: its links, and the errands that use them.

An *errand* is a waiter, a renewal or a release. Each is in exactly one `Phase`, and the session
passes it the pushes, the failures and the timers that concern it.

Invariant: every token that Redis may have belongs to a waiter or a release of some session, or to a
holder of the site.
"""

import asyncio
import os
import socket
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import AsyncIterator
from contextlib import suppress
from enum import Enum
from math import inf
from typing import Any, Protocol

from .._core import clock, gil, timing
from .._core.errors import Loss, LossKind
from .._core.tasks import Tasks
from .._core.terms import Terms
from .._core.watchdog import Watchdog
from . import protocol
from .epoch import meeting, roll_call
from .epoch.visit import Listing, Visit
from .heartbeat import Heartbeat
from .holder import REVOKED, Holder
from .line import Line
from .reports import Reports
from .transport.failures import (
    NO_ANSWER,
    OPENED,
    ROOM,
    Again,
    Broken,
    Refused,
    Unreachable,
    has_code,
    is_migrating,
)
from .transport.link import NOW, Link, Stage
from .transport.primaries import Location, Primary
from .transport.topology import Topology
from .transport.wire import Wire

LOOP_ENDED = Loss(LossKind.closed, "its event loop has ended")

_HASTY_RETRIES = 2
_RELEASES_REMEMBERED = 1000


class Phase(Enum):
    PARKED = "it waits for a connection, for room on one, or for the end of a pause"
    ASKING = "its request is out"
    CHECKING = "it has an answer, which counts only after something else has been checked"
    RESTING = "it has nothing to do until a timer or a push"
    ENDED = "it is over"


class Errand(ABC):
    """What gets a request to Redis, and after a failure tries again."""

    __slots__ = ("_failures", "_send_at", "due", "error", "link", "phase", "session", "terms")

    def __init__(self, session: "Session", terms: Terms) -> None:
        self.session = session
        self.terms = terms
        self.phase = Phase.RESTING
        self.link: Link[Visit] | None = None  # the one that took its last request
        self.error: Exception | None = None  # the failure that has not been made good yet
        self.due = inf
        self._send_at = inf  # while it rests
        self._failures = 0  # in a row

    @abstractmethod
    def _send(self, now: float) -> None: ...

    @abstractmethod
    def on_failure(self, error: Exception) -> None: ...

    @abstractmethod
    def _next_tick(self, now: float) -> float:
        """When `_on_time` next has something to do."""

    @abstractmethod
    def _on_time(self, now: float) -> None: ...

    def on_link_closed(self, error: Exception) -> None:  # noqa: B027
        """Its own link has failed. A request that was out has been told so already."""

    def on_link_ready(self) -> None:  # noqa: B027
        """Some link has opened."""

    def hurry(self) -> None:  # noqa: B027
        """Its session is closing, so it should stop retrying soon."""

    def take_over(self, session: "Session") -> None:  # noqa: B027
        """Its event loop has closed. `session`, on the background thread, does what is left."""

    def on_unparked(self, outcome: Exception) -> None:
        if self.phase is Phase.PARKED:
            is_ready = outcome is OPENED or outcome is ROOM
            self._send(clock.now()) if is_ready else self.on_failure(outcome)

    def _retry(self, error: Exception) -> None:
        """The first few times at once, since most failures end with their connection."""
        now, self.error = clock.now(), error
        self.phase, self._send_at = Phase.RESTING, timing.round_up(now, self.terms.retry)
        self._failures += 1
        if self._failures <= _HASTY_RETRIES and not isinstance(error, Unreachable):
            self._send_hastily(now)
        self.plan(now)

    def _send_hastily(self, now: float) -> None:
        self._send(now)

    def plan(self, now: float) -> None:
        """Have the watchdog tick it when it next has something to do."""
        if self.phase is not Phase.ENDED:
            send_at = self._send_at if self.phase is Phase.RESTING else inf
            self.session.watchdog.schedule(self, min(send_at, self._next_tick(now)))

    def tick(self, now: float) -> None:
        if self.phase is not Phase.ENDED:
            self._on_time(now)
        if self.phase is Phase.RESTING and now >= self._send_at:
            self._send(now)
        self.plan(now)


class Waiting(Protocol):
    """A waiter, as its session and the renewer see it."""

    link: Link[Visit] | None

    @property
    def home(self) -> object: ...
    def on_push(self, link: Link[Visit], word: bytes, numbers: tuple[int, ...]) -> None: ...
    def on_link_closed(self, error: Exception) -> None: ...
    def refuse(self, error: Exception) -> None: ...
    def give_up(self, error: Exception) -> None: ...
    def take_over(self, session: "Session") -> None: ...


class Listening(Protocol):
    def ring(self) -> None:
        """There is news of its key, or some may have been lost."""


class ShortCut(Protocol):
    def unfold(self) -> Errand: ...


class Host(Protocol):
    """The site that a session belongs to."""

    prefix: bytes
    connect_timeout: float
    topology: Topology
    reports: Reports
    holders: dict[bytes, Holder]
    finishing: dict[Holder, None]

    def on_call(self, now: float) -> float: ...
    def on_served(self, visit: Visit) -> None: ...
    def on_granted(self, holder: Holder) -> None: ...
    def on_unsubscribed(self, channel: bytes) -> None: ...
    def on_look(self, session: "Session", visit: Visit) -> None: ...
    def on_long_wait(self, session: "Session", name: str) -> None: ...


class _Call:
    """One attempt at a request that belongs to no errand."""

    def __init__(self, future: asyncio.Future[Any]) -> None:
        self.future = future

    def on_unparked(self, outcome: Any) -> None:
        if not self.future.done():
            self.future.set_result(outcome)


def _is_in_use(holder: Holder) -> bool:
    """A block that is open may be running, even if the task that entered it has ended."""
    return (owner := holder.owner) is not None and owner.has_bodies


def _let_go(link: Link[Visit], wire: Wire) -> None:
    """Close the two connections that a closed link leaves to its session."""
    wire.close()
    link.close_pushes()


class Session:
    def __init__(self, site: Host) -> None:
        self.loop = asyncio.get_running_loop()
        self.site = site
        self.prefix = site.prefix
        self.id = protocol.new_id()
        self.origin = protocol.origin_of(socket.gethostname(), os.getpid())
        self.tokens = protocol.tokens_of(self.id)
        self.waiters: dict[bytes, Waiting] = {}  # by token
        self.errands: dict[Errand, None] = {}  # the releases and the renewals
        self.short_cuts: dict[ShortCut, None] = {}  # errands that have not been made yet
        self.renewals: dict[Holder, Any] = {}  # only the background thread's session has any
        self.lines: dict[bytes, Line] = {}  # by lock key
        self.listeners: dict[bytes, dict[Listening, None]] = {}  # by key
        self.stray_looks = 0  # pushes for a line that was not there yet
        self.next_redial = -inf
        # When each was sent, and its name, token, fence and ticket. Its request would be bigger.
        self.recent_releases: deque[tuple[float, str, bytes, int, bytes]] = deque(
            maxlen=_RELEASES_REMEMBERED
        )
        self.tasks = Tasks(self.loop)
        self.watchdog = Watchdog(self.tasks)
        self.heartbeat = Heartbeat(self.loop, self._on_beat)
        self.router = site.topology.router(self, self._greet)
        self._unplanned: dict[Errand, None] = {}
        self._out_at_last_beat: list[ShortCut] = []
        self._moving_on: dict[Visit, asyncio.Task[Any] | None] = {}
        self._calls = 0
        self._closes_when_unused = False
        # An event loop closes its asynchronous generators last, when every task has ended.
        self._end_of_loop = self._close_with_loop()
        with suppress(StopIteration):
            anext(self._end_of_loop).__await__().send(None)

    # Errands

    def plan_later(self, errand: Errand) -> None:
        """Most errands end within a heartbeat, so none is given a timer before the next one."""
        self._unplanned[errand] = None
        if not self.heartbeat.beating:
            self.heartbeat.keep_beating(clock.now())

    def has_claims(self) -> bool:
        """Safe from any thread, since it looks in the order in which a claim moves."""
        return bool(self.short_cuts or self.waiters or self.errands)

    def unfold(self) -> None:
        """Turn each short cut into its errand, for a caller that needs to see them all."""
        for short_cut in list(self.short_cuts):
            short_cut.unfold()

    def on_unfolded(self, short_cut: ShortCut, errand: Errand) -> None:
        self._unplanned[errand] = None  # the heartbeat is beating, or there would be no short cut
        del self.short_cuts[short_cut]

    def _on_beat(self, now: float) -> bool:
        # Under load many requests are out at any moment, so only those that linger are unfolded.
        for short_cut in self._out_at_last_beat:
            if short_cut in self.short_cuts:
                short_cut.unfold()
        self._out_at_last_beat = list(self.short_cuts)
        unplanned, self._unplanned = self._unplanned, {}
        for errand in unplanned:
            errand.plan(now)
        gil.share()  # A beat follows every grant.
        return len(self.errands) > len(self.renewals) or bool(self.waiters or self.short_cuts)

    def forget(self, errand: Errand) -> None:
        self.errands.pop(errand, None)
        self._unplanned.pop(errand, None)
        if errand.due != inf:
            self.watchdog.cancel(errand)
        if self._closes_when_unused:
            self._close_if_unused()

    def new_line(self, name: str, key: bytes) -> Line:
        line = self.lines[key] = Line(self.watchdog, lambda: self.site.on_long_wait(self, name))
        return line

    # What links tell us

    async def _greet(self, wire: Wire, primary: Primary, location: Location) -> Visit:
        return Visit(await meeting.meet(wire, primary, location), primary, location)

    def in_use(self) -> bool:
        return bool(
            self.waiters or self.errands or self.short_cuts or self._calls or self.listeners
        )

    def on_ready(self, link: Link[Visit]) -> None:
        link.visit.begin(link, lambda visit: self.site.on_look(self, visit))
        if link.client == protocol.UNSUBSCRIBED:
            self.site.on_unsubscribed(protocol.channel_of(self.prefix, self.id))
        for errand in list(self.errands):
            errand.on_link_ready()

    def on_tick(self, link: Link[Visit], now: float) -> None:
        link.visit.tick(now, self.in_use())
        if now > link.used_at + timing.SIGN_OFF_AFTER:
            self._sign_off(link.visit)

    def on_push(self, link: Link[Visit], message: bytes) -> None:
        word, subject, numbers = protocol.read_push(message)
        if numbers and subject not in self.waiters:  # a grant may have overtaken its first reply
            self.unfold()
        if word == protocol.LOOK:
            if (line := self.lines.get(subject)) is not None:
                line.ring()
            else:
                self.stray_looks += 1
        elif word == protocol.EPOCH:
            link.visit.on_record_changed(self.in_use())
            self.ring_listeners()
        elif word == protocol.NEWS:
            for listener in self.listeners.get(subject, ()):
                listener.ring()
        elif (waiter := self.waiters.get(subject)) is not None:
            waiter.on_push(link, word, numbers)
        elif word == protocol.REVOKED and (holder := self.site.holders.get(subject)) is not None:
            holder.lose(REVOKED)

    def ring_listeners(self) -> None:
        for listeners in self.listeners.values():
            for listener in listeners:
                listener.ring()

    def on_closed(self, link: Link[Visit], error: Exception | None, wire: Wire | None) -> None:
        if wire is not None:
            self.ring_listeners()
            link.visit.on_closed(error or Broken("the connection to Redis was closed"))
            if error is not None and link.visit.listing is not Listing.OFF:
                self._move_on(link.visit, wire)
            else:
                _let_go(link, wire)
        if error is None and not self.in_use():
            self.watchdog.tidy()  # or its task would sleep on until a timer that was cancelled
        if error is not None:
            if self.waiters or self.errands or self.listeners:
                self.site.reports.on_failure(error)
            errands: list[Waiting | Errand] = [*self.waiters.values(), *self.errands]
            for errand in errands:
                if errand.link is link:
                    errand.on_link_closed(error)

    # The roster

    def sign_off(self) -> None:
        for link in self.router.links():
            if link.stage is Stage.READY:
                self._sign_off(link.visit)

    def _sign_off(self, visit: Visit) -> None:
        if visit.listing is Listing.ON and not self.leases_astray(visit, visit):
            visit.sign_off()

    def _move_on(self, old: Visit, wire: Wire) -> None:
        async def run() -> None:
            try:
                if old in self._moving_on:
                    self._moving_on[old] = asyncio.current_task()
                    await roll_call.move_on(self, old, wire)
            finally:
                self._moving_on.pop(old, None)
                _let_go(old.link, wire)

        self._moving_on[old] = None
        self.tasks.start(run, "roll call")

    def leases_astray(self, old: Visit, new: Visit) -> int:
        now, key = clock.now(), new.record.key
        valid = [each for each in self.site.holders.copy().values() if now < each.trusted_until()]
        return sum(
            self.router.shares_primary(holder.key, key)
            for holder in (*valid, *self.site.finishing.copy())
            if (visit := holder.visit) is old or visit.epoch.id != new.epoch.id
        )

    def repeat_releases(self) -> None:
        since = clock.now() - 2 * timing.SHORTEST_SPAN
        for sent, name, token, fence, ticket in list(self.recent_releases):
            if sent > since:  # Nobody reads the reply, so it must carry no push for our waiters.
                keys, client = protocol.keys_of(self.prefix, name), protocol.UNSUBSCRIBED
                request = protocol.release_request(keys, token, fence, False, ticket, client)
                self.attempt(keys.lock, request)

    # Requests that belong to no errand

    async def visit_for(self, key: bytes) -> Visit:
        while True:
            call = self._new_call()
            if (link := self.router.route(key, call, NOW, clock.now())) is not None:
                call.future.cancel()
                return link.visit
            if (outcome := await call.future) is not OPENED:
                raise outcome

    def connect(self, key: bytes) -> None:
        """Start to open the link that serves `key`, if it is not open."""
        call = self._new_call()
        if self.router.route(key, call, NOW, clock.now()) is not None:
            call.future.cancel()

    async def is_acknowledged(self, key: bytes) -> bool:
        """Whether the replicas that `replicas=` demands have what was just written to `key`."""
        if (link := self.router.ready_link(key)) is None or link.acknowledgements is None:
            return link is not None
        call = self._new_call()
        link.acknowledgements.after(call.on_unparked, timing.CALL_TIMEOUT)
        return await call.future is None

    async def call(self, key: bytes, request: protocol.Request, may_repeat: bool) -> Any:
        """The reply, or the exception that stands in its place."""
        error: Exception = TimeoutError(NO_ANSWER)
        is_opening = self.router.ready_link(key) is None
        allowed = max(timing.CALL_TIMEOUT, self.site.connect_timeout * is_opening)
        with suppress(TimeoutError):
            async with asyncio.timeout(allowed) as limit:
                while isinstance(reply := await self.attempt(key, request), Exception):
                    if reply is OPENED and is_opening and not limit.expired():
                        limit.reschedule(self.loop.time() + timing.CALL_TIMEOUT)
                        is_opening = False
                    if reply is OPENED or reply is ROOM:
                        continue
                    error = reply
                    if is_migrating(error) or (isinstance(error, Broken) and may_repeat):
                        await asyncio.sleep(0.02)
                    elif not (isinstance(error, Again) or has_code(error, "NOSCRIPT")):
                        return error
                return reply
        return error

    def attempt(self, key: bytes, request: protocol.Request) -> asyncio.Future[Any]:
        """Sends it once if there is a connection. The result may be an exception."""
        call = self._new_call()
        if (link := self.router.route(key, call, NOW, clock.now())) is not None:
            link.post(request, call.on_unparked, timing.CALL_TIMEOUT)
        return call.future

    def _new_call(self) -> _Call:
        call = _Call(self.loop.create_future())
        self._calls += 1
        call.future.add_done_callback(self._on_call_ended)
        return call

    def _on_call_ended(self, _: object) -> None:
        self._calls -= 1
        self.on_use_ended()

    def on_use_ended(self) -> None:
        if self._closes_when_unused:
            self._close_if_unused()

    # Ending

    def close_when_unused(self) -> None:
        """Close the connections as soon as no errand needs them. Later use opens new ones."""
        self._closes_when_unused = self.watchdog.closing = True
        self.unfold()
        moving_on, self._moving_on = self._moving_on, {}
        for task in filter(None, moving_on.values()):
            task.cancel()
        self._close_if_unused()

    def _close_if_unused(self) -> None:
        if not self.in_use():
            self._closes_when_unused = self.watchdog.closing = False
            self.close_links()
            self.watchdog.clear()
            self.watchdog.tidy()

    def close_links(self) -> None:
        self.sign_off()
        self.router.close()

    async def _close_with_loop(self) -> AsyncIterator[None]:
        try:
            yield
        finally:
            if self.in_use() or self.site.holders or self.tasks.busy or self.router.links():
                await self._end()

    async def _end(self) -> None:
        """Give back all that ends with the event loop.

        The loop is closing the program's generators beside ours, and their cleanup may need its
        locks. One that takes long keeps them until it exits, or until the loop is closed.
        """
        await asyncio.sleep(0)  # so that all have begun to close
        limit = clock.now() + timing.CLEANUP_TIME
        while self._may_be_cleaning_up() and clock.now() < limit:
            await asyncio.sleep(timing.ALARM_GRID)
        self.unfold()
        for waiter in list(self.waiters.values()):  # first, or our holders would hand over to them
            waiter.refuse(Refused(LOOP_ENDED.reason))
        unused = [holder for holder in self.holders_that_end() if not _is_in_use(holder)]
        leavings = [holder.end_with(LOOP_ENDED, self.loop) for holder in unused]
        self.unfold()
        for errand in list(self.errands):
            errand.hurry()
        for leaving in leavings:
            await asyncio.wait([leaving.over(self.loop)], timeout=timing.RELEASE_WAIT)
        while True:
            self.close_when_unused()
            if not (self.waiters or self.errands):
                self.close_links()  # which ends any calls too
                self.watchdog.clear()
                self.watchdog.tidy()
            if not await self.tasks.still_busy_after(0.1):
                return

    def _may_be_cleaning_up(self) -> bool:
        """Whether some code is acquiring a lock on this loop, or is running under one."""
        is_held = any(each.owner is None or _is_in_use(each) for each in self.holders_that_end())
        return is_held or bool(self.waiters or self.short_cuts)

    def holders_that_end(self) -> list[Holder]:
        """Those that nothing can use or release once the event loop has ended."""
        return [
            holder
            for holder in self.site.holders.copy().values()
            if (
                holder.loop is self.loop
                if (by := holder.owner) is None
                else by.ends_with(self.loop)
            )
        ]

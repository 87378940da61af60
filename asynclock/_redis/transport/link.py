"""Two connections to one primary: one for commands and one for pushes.

A link starts to open when it is made, serves until either connection fails or it has long been
idle, and never reopens. Senders that come before it is ready, or while too many requests are out,
are parked. Each parked sender is told exactly once that it may try again, or why it may not.
"""

import asyncio
import os
from collections import deque
from collections.abc import Callable, Coroutine
from contextvars import Context
from enum import Enum
from math import inf
from typing import Any, Final, Generic, Protocol, TypeVar

from ..._core import clock, timing
from ..._core.tasks import Tasks
from ..packing import pack_command
from ..protocol import UNSUBSCRIBED, Request, channel_of, epoch_channel, with_source
from ..scripts import ON_DEMAND, PRELOADED
from .acknowledgements import Acknowledgements
from .failures import (
    CLOSED,
    OPENED,
    ROOM,
    Again,
    Broken,
    Deposed,
    describe,
    has_code,
    is_deposed,
    redirect_of,
)
from .opening import Greeter, Opened, open_connections
from .primaries import Primary
from .stream import ReplyError
from .wire import IN_FLIGHT, Callback, Wire, ignore

V = TypeVar("V")

_DIALS_AT_ONCE = 4
_IDLE_TICK = 1.0


class Urgency(Enum):
    """Where a request goes while IN_FLIGHT others are out."""

    NOW = "past them, for what a lease or a hand-off waits for"
    NEXT = "to the front of the backlog, for what ends a wait"
    LAST = "to the back of it, for what begins one"


NOW: Final = Urgency.NOW
NEXT: Final = Urgency.NEXT
LAST: Final = Urgency.LAST


class Stage(Enum):
    OPENING = "opening"
    READY = "ready"
    CLOSED = "closed"


class Sender(Protocol):
    def on_unparked(self, outcome: Exception) -> None:
        """OPENED or ROOM once its request may go, or else the reason why it never will."""


class User(Protocol[V]):
    """Whom links work for."""

    id: bytes
    tasks: Tasks

    def in_use(self) -> bool: ...
    def on_ready(self, link: "Link[V]") -> None: ...
    def on_tick(self, link: "Link[V]", now: float) -> None: ...
    def on_push(self, link: "Link[V]", message: bytes) -> None: ...

    def on_closed(self, link: "Link[V]", error: Exception | None, wire: Wire | None) -> None:
        """`wire` is its connection for commands, if it had opened. The user must close that."""


class Link(Generic[V]):
    # These exist once it is ready.
    wire: Wire
    acknowledgements: Acknowledgements | None  # None unless `replicas=` demands some
    visit: V

    def __init__(self, user: User[V], primary: Primary, greeter: Greeter[V]) -> None:
        self.stage = Stage.OPENING
        self.primary = primary
        self.client = user.id  # what scripts call us
        self.unloaded = set(ON_DEMAND)  # scripts that are sent in full when next needed
        self.used_at = clock.now()
        self.stale_at = inf
        self._user = user
        self._greeter = greeter
        self.pushes: Wire | None = None
        self._jobs: dict[asyncio.Task[Any], None] = {}
        self._urgent: list[Sender] = []  # parked until it opens
        self._backlog: deque[Sender] = deque()  # parked until there is room
        self._is_reloading = self._keeps_pushes_open = False
        self._pinged_at = self.used_at

        # No dial is given up for being slow. But where another may do better, because the server
        # has just come back or the address has moved, it starts beside the first.
        knowledge = primary.knowledge
        if knowledge.dial_time is not None:
            usual = max(timing.LINK_TICK, 3 * knowledge.dial_time)
            self._dial_pause = min(usual, timing.LONGEST_DIAL_PAUSE)
        else:
            self._dial_pause = knowledge.connect_timeout if primary.is_at_one_address else 1
        self._dial_again_at = self.used_at + self._dial_pause
        self.start_job(self._open, "link")
        self._set_timer(timing.LINK_TICK)

    @property
    def closed(self) -> bool:
        return self.stage is Stage.CLOSED

    # Requests

    def park(self, sender: Sender, urgency: Urgency) -> None:
        if urgency is NOW:
            self._urgent.append(sender)
        elif urgency is NEXT:
            self._backlog.appendleft(sender)
        else:
            self._backlog.append(sender)
        if self.stage is Stage.READY:
            self.wire.on_room = self._drain

    def _drain(self, outcome: Again = ROOM) -> None:
        backlog, pending = self._backlog, self.wire.pending
        while backlog and len(pending) < IN_FLIGHT and self.stage is Stage.READY:
            backlog.popleft().on_unparked(outcome)
        self.wire.on_room = self._drain if self._backlog else None

    def post(
        self, request: Request, callback: Callback, patience: float, trail: bool = False
    ) -> None:
        script, packed = request
        if script in self.unloaded:
            self.unloaded.remove(script)
            packed = pack_command(with_source(request))
        self.wire.send(packed, callback, patience, trail)

    def _on_error(self, error: ReplyError) -> Exception:
        if has_code(error, "NOSCRIPT"):
            if not self._is_reloading:
                # Requests already on their way fail too, and must not each cause an EVAL.
                self._is_reloading = True
                self.unloaded = {*PRELOADED, *ON_DEMAND}
                self.wire.send(pack_command((b"TIME",)), self._on_reloaded, self.wire.patience)
        elif redirect := redirect_of(error, "MOVED"):
            return self.primary.moved(redirect)
        elif is_deposed(error):
            self.close(Deposed(describe(error)))
        elif has_code(error, "CLUSTERDOWN"):
            self.primary.suspect()
        return error

    def _on_reloaded(self, _: object) -> None:
        self._is_reloading = False

    # Opening

    def _channels(self) -> tuple[bytes, bytes]:
        prefix = self.primary.knowledge.settings.prefix
        return channel_of(prefix, self._user.id), epoch_channel(prefix)

    async def _open(self) -> None:
        try:
            opened = await open_connections(self.primary, self._channels(), self._greeter)
        except Exception as error:
            if self.stage is Stage.OPENING:
                self.close(self.primary.knowledge.failure(error))
            return
        if self.stage is Stage.OPENING:
            self._cancel_jobs()
            self._begin(opened)
        else:
            for wire in filter(None, (opened.commands, opened.pushes)):
                wire.close()

    def _dial_again(self, now: float) -> None:
        """The first dial goes on, in case all are slow. The others take each other's places."""
        self._dial_again_at = now + self._dial_pause
        self.primary.suspect()
        if len(self._jobs) < _DIALS_AT_ONCE:
            self.start_job(self._open, "link")
        else:
            list(self._jobs)[1].cancel()  # which starts it afresh

    def _begin(self, opened: Opened[V]) -> None:
        knowledge = self.primary.knowledge
        knowledge.opened(opened.dial_time)
        self.wire, self.pushes, self.visit = opened.commands, opened.pushes, opened.visit
        self.wire.on_error, self.wire.on_failure = self._on_error, self.close
        needed = knowledge.settings.replicas
        self.acknowledgements = Acknowledgements(self.wire, needed) if needed else None
        if self.pushes is None:
            self.client = UNSUBSCRIBED
        else:
            self.pushes.on_push = lambda message: self._user.on_push(self, message)
            self.pushes.on_failure = self.close
        self.stage, self.stale_at = Stage.READY, clock.now() + timing.STALE_AFTER
        self._user.on_ready(self)
        urgent, self._urgent = self._urgent, []
        for sender in urgent:
            sender.on_unparked(OPENED)
        self._drain(OPENED)

    # Time

    def _set_timer(self, delay: float) -> None:
        timer = _Timer(self._on_timer, self._on_loop_closed)
        self._user.tasks.loop.call_later(delay, timer, context=Context())

    def _on_timer(self) -> None:
        now, in_use = clock.now(), self._user.in_use()
        if in_use:
            self.used_at = now
        if self.stage is Stage.OPENING:
            if now > self.used_at + timing.CONNECT_TIMEOUT:
                self.close()
            elif in_use and now >= self._dial_again_at - timing.ALARM_GRID:
                self._dial_again(now)
        elif self.stage is Stage.READY and not self.close_if_stale(now):
            self._user.on_tick(self, now)
            if now > self.used_at + timing.CLOSE_IDLE_AFTER:
                self.close()
            elif now >= self._pinged_at + timing.PING_EVERY:
                self._ping(now, in_use)
        if not self.closed:
            is_resting = now > self.used_at + _IDLE_TICK
            self._set_timer(_IDLE_TICK if is_resting else timing.LINK_TICK)

    def close_if_stale(self, now: float) -> bool:
        """While a process is frozen, its connections may be dropped with no word to it."""
        if now > self.stale_at and not self.wire.pending:
            self.close(Broken("the connection has been silent for too long to be trusted"))
        self.stale_at = now + timing.STALE_AFTER
        return self.closed

    def _ping(self, now: float, in_use: bool) -> None:
        """Neither is PING, which an ACL need not allow. Subscribing again changes nothing."""
        self._pinged_at = now
        if self.pushes is not None:
            subscribe = pack_command((b"SUBSCRIBE", self._channels()[0]))
            self.pushes.send(subscribe, ignore, timing.CALL_TIMEOUT)
        if not in_use:
            self.wire.send(pack_command((b"TIME",)), ignore, timing.CALL_TIMEOUT)

    # Closing

    def close(self, error: Exception | None = None) -> None:
        if self.closed:
            return
        was_ready, self.stage = self.stage is Stage.READY, Stage.CLOSED
        failure = error or Broken(CLOSED)
        if was_ready and not isinstance(failure, Broken):  # its requests may have run
            what = (
                "Redis is no longer the primary" if isinstance(error, Deposed) else "reconnecting"
            )
            failure = Broken(f"{what}: {describe(failure)}")
        if error is not None:
            self.primary.suspect()
        self._cancel_jobs()
        parked = [*self._urgent, *self._backlog]
        self._urgent, self._backlog = [], deque()
        if was_ready:
            if self.pushes is not None:
                self.pushes.on_push = ignore
            if not self._keeps_pushes_open:
                self.close_pushes()
            self.wire.fail_pending(failure)
        for sender in parked:
            sender.on_unparked(failure)
        self._user.on_closed(self, error and failure, self.wire if was_ready else None)

    def keep_pushes_open(self) -> Wire:
        """Its subscriptions will outlast the link, until the user calls `close_pushes`."""
        assert self.pushes is not None
        self._keeps_pushes_open = True
        return self.pushes

    def close_pushes(self) -> None:
        if self.pushes is not None:
            self.pushes.close()

    def _on_loop_closed(self) -> None:
        if self.stage is Stage.READY and self._user.tasks.loop.is_closed():
            self.stage = Stage.CLOSED
            for wire in filter(None, (self.wire, self.pushes)):
                wire.hang_up()

    def start_job(self, job: Callable[[], Coroutine[Any, Any, None]], name: str) -> None:
        """Run `job` as a task that ends with the link's present stage."""
        stage = self.stage

        async def run() -> None:
            if self.stage is stage and not self.closed and (task := asyncio.current_task()):
                self._jobs[task] = None
                try:
                    await job()
                finally:
                    del self._jobs[task]

        self._user.tasks.start(run, name)

    def _cancel_jobs(self) -> None:
        for job in self._jobs:
            if job is not asyncio.current_task(self._user.tasks.loop):
                job.cancel()


class _Timer:
    """A loop that is closed drops its timers unfired, which is the only notice that it gives."""

    __slots__ = ("_on_dropped", "_on_time", "_pid")

    def __init__(self, on_time: Callable[[], None], on_dropped: Callable[[], None]) -> None:
        self._on_time = on_time
        self._on_dropped: Callable[[], None] | None = on_dropped
        self._pid = os.getpid()

    def __call__(self) -> None:
        self._on_dropped = None
        self._on_time()

    def __del__(self, getpid: Callable[[], int] = os.getpid) -> None:
        if self._on_dropped is not None and self._pid == getpid():
            self._on_dropped()

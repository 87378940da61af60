"""A store's two connections to one primary: one for commands and one for pushes."""

import asyncio
from contextlib import suppress
from contextvars import Context
from math import inf
from time import monotonic
from typing import Any, Protocol

from redis import exceptions
from redis.asyncio.connection import AbstractConnection

from .connections import Dialed, hang_up
from .failures import READY, Again, Broken, connect_failure, connection_lost, describe, is_deposed
from .handshake import Greeting, greet, roll_call
from .keys import channel_of
from .primaries import Location, Primary
from .replication import Replication
from .scripts import PRELOADED, Script
from .tasks import Tasks
from .wire import Callback, Wire

IDLE_AFTER = 5.0
_UNANSWERED_PINGS = 3
_ROLL_CALL_EVERY = 3.0


class Tenant(Protocol):
    """Whom links work for."""

    id: bytes
    tasks: Tasks

    def in_use(self) -> bool: ...
    def on_push(self, link: "Link", message: bytes) -> None: ...
    def on_deaf(self, channel: str) -> None: ...
    def on_closed(self, link: "Link", error: Exception | None) -> None: ...


class Link:
    """Opens at once, serves until either connection fails or it falls idle, and never reopens."""

    wire: Wire
    replication: Replication
    _location: Location

    def __init__(self, tenant: Tenant, primary: Primary, patience: float) -> None:
        self.ready = False
        self.closed = False
        self.client = tenant.id  # what scripts call us: b"-" if we cannot subscribe
        self.server = primary.server
        self._tenant = tenant
        self._primary = primary
        self._patience = patience
        self._channel = channel_of(self.server.settings.prefix, tenant.id)
        self._connections: list[AbstractConnection] = []
        self._jobs: set[asyncio.Task[Any]] = set()
        self._parked: list[Callback] = []
        self._unloaded: set[Script] = set()
        self._reloading = False
        self._pings = 0
        self._audited_at = monotonic()
        self._used = True
        self._idle_timer: asyncio.TimerHandle | None = None
        tenant.tasks.start(self._run, "link")

    def park(self, callback: Callback) -> None:
        """Call back with Again once the link is ready, or with the reason why it never will be."""
        self._parked.append(callback)

    def post(
        self,
        script: Script,
        arguments: tuple[Any, ...],
        callback: Callback,
        patience: float,
        now: float,
        asking: bool = False,
    ) -> None:
        """Run a script. `arguments` start with the number of keys."""
        if now > self.replication.recount_at:
            self._used = True
            self.replication.recount(patience, self._check_up)
        if asking:
            self.wire.send((b"ASKING",), _ignore, patience)
        if self._unloaded and script in self._unloaded:
            self._unloaded.remove(script)
            self.wire.send((b"EVAL", script.source, *arguments), callback, patience)
        else:
            self.wire.send((b"EVALSHA", script.sha, *arguments), callback, patience)

    def close(self, error: Exception | None = None) -> None:
        if self.closed:
            return
        self.closed = True
        unanswered, self._parked = self._parked, []
        if self.ready:
            self.ready = False
            unanswered += self.wire.close()
        if self._idle_timer is not None:
            self._idle_timer.cancel()
        for job in self._jobs:
            job.cancel()
        self._tenant.tasks.start(self._hang_up, "link")
        if error is not None:
            self._primary.suspect()
        for callback in unanswered:
            callback(error or Broken("the connection to Redis was closed"))
        self._tenant.on_closed(self, error)

    async def _run(self) -> None:
        self._enlist()
        if not (self.ready or self.closed):
            await self._open()
        if self.ready:
            await self.wire.read()

    def _enlist(self) -> None:
        if (task := asyncio.current_task()) is not None:
            self._jobs.add(task)
            task.add_done_callback(self._jobs.discard)

    async def _open(self) -> None:
        server, began = self.server, monotonic()
        allowed = max(min(self._patience, 1), server.dial_time)
        try:
            await self._hang_up_connections()  # of an attempt that a stray cancel cut short
            online, sees_info, self._unloaded = await self._connect(allowed)
        except Exception as error:
            if isinstance(error, TimeoutError):
                server.dial_time = min(max(server.dial_time, allowed / 2) * 1.5, 5)
            return self.close(connect_failure(error))
        if self.closed:
            return
        server.dial_time, server.replicas = 3 * (monotonic() - began), online
        self.wire = Wire(self._connections[0], self._on_error, self.close)
        self.replication = Replication(self.wire, server, online, sees_info, self.close)
        self.ready = True
        if self.client == b"-":
            self._tenant.on_deaf(self._channel.decode())
        else:
            self._tenant.tasks.start(self._listen, "pushes")
        self._close_if_idle()
        parked, self._parked = self._parked, []
        for callback in parked:
            callback(READY)

    async def _connect(self, allowed: float) -> Greeting:
        server = self.server
        location = self._location = await self._primary.locate(allowed)
        commands, pushes = self._connections = [location.dial(), location.dial()]
        async with asyncio.timeout(allowed):
            greeting, subscribed = await greet(commands, pushes, self._channel, server, location)
        self.client = self._tenant.id if subscribed else b"-"
        expected = max(location.replicas, server.replicas)
        if greeting.replicas < expected and server.settings.replicas is None:
            await self._primary.confirm(location, allowed)
        return greeting

    async def _listen(self) -> None:
        self._enlist()
        while not self.closed:
            try:
                reply = await self._connections[1].read_response(disconnect_on_error=False)
            except Exception as error:
                return self.close(connection_lost(error))
            self._pings = 0
            if reply[0] == b"message":
                self._tenant.on_push(self, reply[2])

    def _check_up(self) -> None:
        """Follows each recount, and starts what cannot be done on our own connections."""
        self._ping()
        if self.closed or self.server.settings.replicas is not None:
            return
        interval = inf if self.replication.sees_info else _ROLL_CALL_EVERY
        if self._short_of_replicas():
            interval = min(interval, self._primary.confirm_every)
        if monotonic() > self._audited_at + interval:
            self._audited_at = inf
            self._tenant.tasks.start(self._audit, "audit")

    def _short_of_replicas(self) -> bool:
        return self.replication.needed < self._location.replicas

    async def _audit(self) -> None:
        self._enlist()
        if not (self.closed or self.replication.sees_info):
            with suppress(exceptions.RedisError, OSError):
                async with asyncio.timeout(1), Dialed(self._location.dial) as connection:
                    self.replication.count_at_least(await roll_call(connection))
        if not self.closed and self._short_of_replicas() and self._primary.confirm_every < inf:
            try:
                await self._primary.confirm(self._location, 1)
            except Exception as error:
                self.close(Broken(describe(error)))
        self._audited_at = monotonic()

    def _ping(self) -> None:
        """Subscribing again is a ping that every subscriber is allowed."""
        if self.client == b"-" or self.closed:
            return
        self._pings += 1
        if self._pings > _UNANSWERED_PINGS:
            return self.close(Broken("the connection for pushes has fallen silent"))
        pushes = self._connections[1]
        if pushes._writer is not None and not pushes._writer.transport.is_closing():
            pushes._writer.writelines(pushes.pack_command(b"SUBSCRIBE", self._channel))

    def _on_error(self, error: exceptions.ResponseError) -> Exception:
        if isinstance(error, exceptions.NoScriptError):
            if not self._reloading:
                # Requests already on their way fail too, and must not each cause an EVAL.
                self._reloading, self._unloaded = True, set(PRELOADED)
                self.wire.send((b"TIME",), self._reloaded, self.wire.patience)
            return Again("Redis has dropped its scripts")
        if isinstance(error, exceptions.MovedError):
            return self._primary.moved(error)
        if is_deposed(error):
            self.close(Broken(f"Redis is no longer the primary: {describe(error)}"))
        elif isinstance(error, exceptions.ClusterDownError):
            self._primary.suspect()
        return error

    def _reloaded(self, _: object) -> None:
        self._reloading = False

    def _close_if_idle(self) -> None:
        if self._used or self.wire.busy or self._tenant.in_use():
            self._used = False
            loop = self._tenant.tasks.loop
            self._idle_timer = loop.call_later(IDLE_AFTER, self._close_if_idle, context=Context())
        else:
            self.close()

    async def _hang_up(self) -> None:
        if self._jobs:
            await asyncio.wait(self._jobs)
        await self._hang_up_connections()

    async def _hang_up_connections(self) -> None:
        for connection in self._connections:
            await hang_up(connection)


def _ignore(_: object) -> None:
    pass

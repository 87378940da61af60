"""One connection that many requests share."""

import asyncio
from collections import deque
from collections.abc import Callable
from contextvars import Context
from typing import Any

from hiredis import pack_command
from redis import exceptions
from redis.asyncio.connection import AbstractConnection

from .failures import connection_lost

Callback = Callable[[Any], None]  # gets a reply, or an exception in its place
Command = tuple[Any, ...]

_CHECKS = 8
_BATCH = 50


class Wire:
    """Writes requests in batches and matches replies to them in order.

    A request leaves at once if the connection is idle. Otherwise it leaves with the others of its
    loop tick, in writes small enough for Redis to work on one while we prepare the next.

    Nobody awaits the socket but `read`, so no caller's cancel can tear the connection. It never
    reconnects: what WAIT covers and what we know of the server both end with the connection.
    """

    def __init__(
        self,
        connection: AbstractConnection,
        on_error: Callable[[exceptions.ResponseError], Exception],
        on_failure: Callable[[Exception], None],
    ) -> None:
        assert connection._writer is not None
        self._loop = asyncio.get_running_loop()
        self._context = Context()
        self._connection = connection
        self._writer = connection._writer
        self._on_error = on_error
        self._on_failure = on_failure
        self._outbox: list[bytes] = []
        self._pending: deque[Callback] = deque()
        self._open = True
        self._timer: asyncio.TimerHandle | None = None
        self._quiet_checks = 0
        self.patience = 0.0  # how long the pending requests can bear silence

    @property
    def busy(self) -> bool:
        return bool(self._pending)

    def send(self, command: Command, callback: Callback, patience: float) -> None:
        pending, outbox = self._pending, self._outbox
        outbox.append(pack_command(command))
        pending.append(callback)
        if len(pending) == 1:
            self._quiet_checks = 0
            if self._timer is None or patience < self.patience:
                self._watch(patience)
            self.patience = patience
            return self._flush()
        if patience < self.patience:
            self._watch(patience)
        if len(pending) == 2 or len(outbox) == _BATCH:
            self._flush()
        elif len(outbox) == 1:
            self._loop.call_soon(self._flush, context=self._context)

    def _flush(self) -> None:
        data = b"".join(self._outbox)
        self._outbox.clear()
        if data and self._open and not self._writer.transport.is_closing():
            try:
                self._writer.writelines((data,))
            except (exceptions.RedisError, OSError) as error:
                self._loop.call_soon(self._fail, error, context=self._context)

    async def read(self) -> None:
        read_response, pending = self._connection.read_response, self._pending
        while self._open:
            try:
                reply = await read_response(disconnect_on_error=False)
            except exceptions.ResponseError as error:
                reply = self._on_error(error)
            except Exception as error:
                return self._fail(error)
            if pending:
                self._quiet_checks = 0
                pending.popleft()(reply)

    def _watch(self, patience: float) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._quiet_checks = 0
        self.patience = patience
        self._timer = self._loop.call_later(patience / _CHECKS, self._check, context=self._context)

    def _check(self) -> None:
        # Counting checks, not seconds, keeps a blocked event loop from passing for silence.
        self._timer = None
        if self._pending:
            quiet_checks = self._quiet_checks + 1
            if quiet_checks == _CHECKS:
                return self._fail(TimeoutError(f"no answer for {self.patience:.3g} s"))
            self._watch(self.patience)
            self._quiet_checks = quiet_checks

    def _fail(self, error: Exception) -> None:
        if self._open:
            self._on_failure(connection_lost(error))

    def close(self) -> list[Callback]:
        """Stop, and hand back the requests that will get no reply."""
        self._open = False
        if self._timer is not None:
            self._timer.cancel()
        unanswered = list(self._pending)
        self._pending.clear()
        return unanswered

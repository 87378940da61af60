"""One connection that many requests share."""

import asyncio
from collections import deque
from collections.abc import Callable
from contextvars import Context
from math import inf
from typing import Any, Self

from ..packing import Command, pack_command
from .failures import Broken, connection_lost
from .stream import Dialer, ReplyError, Stream
from .wakeups import Wakeups

Callback = Callable[[Any], None]  # gets a reply, or an exception in its place

IN_FLIGHT = 512  # requests beyond this many wait in the process, unless they are urgent
_CHECKS = 8
_BATCH = 100


class Wire:
    """Writes requests in batches and matches replies to them in order.

    A request leaves at once if the connection is idle. Otherwise it leaves with the others of its
    loop tick, in writes small enough for Redis to work on one while we prepare the next.

    Nobody awaits the socket, so no caller's cancel can tear the connection. It never reconnects:
    what WAIT covers and what we know of the server both end with the connection.

    Invariant: every callback is called once, by a reply or by `close`.
    """

    __slots__ = (
        "_context", "_loop", "_open", "_outbox", "_quiet_checks", "_timer", "backlog",
        "least_patience", "on_error", "on_failure", "patience", "pending", "stream", "wakeups",
    )  # fmt: skip

    stream: Stream

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._context = Context()
        self._outbox: list[bytes] = []
        self._open = True
        self._timer: asyncio.TimerHandle | None = None
        self._quiet_checks = 0
        self.pending: deque[Callback] = deque()
        self.patience = inf  # how long the pending requests can bear silence
        self.least_patience = 0.0  # a shorter silence is how this connection looks when it is well
        self.wakeups = Wakeups()
        self.on_error: Callable[[ReplyError], Exception] = lambda error: error
        self.on_failure: Callable[[Exception], None] = self.close
        self.backlog: Callable[[], None] | None = None  # called after a reply, while it is set

    @property
    def is_open(self) -> bool:
        return self._open

    async def dial(self, dial: Dialer) -> Self:
        self.stream = await dial(self)
        if not self._open:
            self.stream.close()
        return self

    def send(self, command: Command, callback: Callback, patience: float) -> None:
        self.send_packed(pack_command(command), callback, patience)

    def send_packed(self, packed: bytes, callback: Callback, patience: float) -> None:
        pending = self.pending
        if not pending:
            pending.append(callback)
            self.stream.write(packed)
            self._quiet_checks = 0
            if self._timer is None or patience < self.patience:
                self._watch(patience)
            self.patience = patience
            return
        outbox = self._outbox
        outbox.append(packed)
        pending.append(callback)
        if patience < self.patience:
            self._watch(patience)
        if len(pending) == 2 or len(outbox) == _BATCH:
            self._flush()
        elif len(outbox) == 1:
            self._loop.call_soon(self._flush, context=self._context)

    async def ask(self, *commands: Command, patience: float = inf) -> list[Any]:
        """The replies to these, error replies included, after one round trip."""
        if not self._open:
            raise Broken("the connection to Redis was closed")
        replies: list[Any] = []
        answered = self._loop.create_future()

        def collect(reply: Any) -> None:
            replies.append(reply)
            if len(replies) == len(commands) and not answered.done():
                answered.set_result(None)

        for command in commands:
            self.send(command, collect, patience)
        self._flush()
        await answered
        for reply in replies:
            if isinstance(reply, Exception) and not isinstance(reply, ReplyError):
                raise reply
        return replies

    def _flush(self) -> None:
        if self._outbox:
            data = b"".join(self._outbox)
            self._outbox.clear()
            self.stream.write(data)

    def on_reply(self, reply: Any) -> None:
        if type(reply) is ReplyError and self._open:
            reply = self.on_error(reply)
        if self.pending:
            self._quiet_checks = 0
            self.pending.popleft()(reply)
            if self.backlog is not None:
                self.backlog()

    def on_replies(self, replies: list[Any]) -> None:
        wakeups = self.wakeups
        wakeups.begin_batch()
        try:
            for reply in replies:
                try:
                    self.on_reply(reply)
                except Exception as error:  # the other replies must still meet their requests
                    problem = {"message": "asynclock failed to handle a reply", "exception": error}
                    self._loop.call_exception_handler(problem)
        finally:
            wakeups.end_batch()
        self._flush()

    def on_lost(self, error: Exception) -> None:
        if self._open:
            self.on_failure(connection_lost(error))

    def _watch(self, patience: float) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        self._quiet_checks = 0
        self.patience = patience
        if patience < inf:
            step = max(patience, self.least_patience) / _CHECKS
            self._timer = self._loop.call_later(step, self._check, context=self._context)

    def _check(self) -> None:
        # Counting checks, not seconds, keeps a blocked event loop from passing for silence.
        self._timer = None
        if self.pending:
            quiet_checks = self._quiet_checks + 1
            if quiet_checks == _CHECKS:
                silence = max(self.patience, self.least_patience)
                return self.on_lost(TimeoutError(f"no answer for {silence:.3g} s"))
            self._watch(self.patience)
            self._quiet_checks = quiet_checks

    def hang_up(self) -> None:
        """Close the socket and tell nobody, as when the event loop is gone."""
        self._open = False
        self._outbox.clear()
        if hasattr(self, "stream"):
            self.stream.close()

    def close(self, error: Exception | None = None) -> None:
        self.hang_up()
        if self._timer is not None:
            self._timer.cancel()
        unanswered = list(self.pending)
        self.pending.clear()
        for callback in unanswered:
            callback(error or Broken("the connection to Redis was closed"))


class Subscription(Wire):
    """A connection that also gets pushes."""

    __slots__ = ("on_push",)

    def __init__(self) -> None:
        super().__init__()
        self.on_push: Callable[[bytes], None] = lambda _: None

    def on_reply(self, reply: Any) -> None:
        if type(reply) is list and reply[0] == b"message":
            if self._open:
                self.on_push(reply[2])
        else:
            super().on_reply(reply)


class Brief:
    """A connection for one block. Not a generator, which a closing loop would end under us."""

    def __init__(self, dial: Dialer) -> None:
        self._dial = dial
        self._wire = Wire()

    async def __aenter__(self) -> Wire:
        return await self._wire.dial(self._dial)

    async def __aexit__(self, *_: object) -> None:
        self._wire.close()


def checked(reply: Any) -> Any:
    if isinstance(reply, ReplyError):
        raise reply
    return reply

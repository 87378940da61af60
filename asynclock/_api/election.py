"""Election: one leader at a time."""

import asyncio
import os
import socket
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

from ._backend import Backend
from ._errors import LockLost, LockUnavailable
from ._lease import Lease
from ._lock import Single
from ._redis.clients import Client
from ._redis.failures import is_lasting
from ._snapshot import Snapshot
from ._telemetry import log
from ._terms import Seconds

T = TypeVar("T")


class _Candidacy(Single):
    _kind = "election"

    def __init__(self, redis: Client | Backend, name: str, candidate: str, **options: Any) -> None:
        self._candidate = candidate
        super().__init__(redis, name, **options)


class Election:
    """Runs work in one process at a time. The leader holds a `Lock` of the same name.

    Args:
        candidate: What `leader()` returns while this one leads. By default, "host:pid".
        ttl, max_hold, stall_grace: As for `Lock`. `max_hold` limits a term.
    """

    def __init__(
        self,
        redis: Client | Backend,
        name: str,
        *,
        candidate: str | None = None,
        ttl: Seconds = 10,
        max_hold: Seconds | None = None,
        stall_grace: Seconds = 0,
    ) -> None:
        if candidate is not None and not isinstance(candidate, str):
            raise TypeError(f"candidate must be a str, not {type(candidate).__name__}")
        if candidate == "":
            raise ValueError("candidate must not be empty")
        self.name = name
        self._candidate = candidate
        self._stand = partial(
            _Candidacy, redis, name, ttl=ttl, max_hold=max_hold, stall_grace=stall_grace
        )
        self._lock = self._stand(self.candidate)

    @property
    def candidate(self) -> str:
        return self._candidate or f"{socket.gethostname()}:{os.getpid()}"

    async def run(self, work: Callable[[Lease], Awaitable[T]]) -> T:
        """Campaign, and run `work(lease)` while leader. Returns or raises what `work` does.

        A loss cancels `work`. After a loss or an outage it campaigns again, and calls `work`
        afresh. It raises `LockUnavailable` only where waiting cannot help, as for a wrong
        password or a closed store. A cancel hands over at once.
        """
        if not callable(work):
            raise TypeError(f"work must be an async function, not {type(work).__name__}")
        lock = self._stand(self.candidate)  # the pid may have changed in a fork
        task = asyncio.current_task()
        assert task is not None
        cancels = task.cancelling()
        while True:
            lease, finished = None, False
            try:
                async with lock as lease:
                    result = await work(lease)
                    finished = lease.remaining > 0
                return result
            except (LockLost, ExceptionGroup) as error:
                if finished or not self._is_our_loss(error):
                    raise
                if task.cancelling() > cancels:  # the loss came out of an outside cancel's cleanup
                    raise asyncio.CancelledError from error
            except LockUnavailable as error:
                if lease is not None or is_lasting(error.__cause__):
                    raise
                log.warning("%s; campaigning again", error)
                await asyncio.sleep(lock._terms.retry)

    def _is_our_loss(self, error: BaseException) -> bool:
        if isinstance(error, ExceptionGroup):
            return all(map(self._is_our_loss, error.exceptions))
        return isinstance(error, LockLost) and error.name == self.name

    async def leader(self) -> str | None:
        """The leader's `candidate`, or None."""
        holders = (await self._lock._backend._inspect(self.name, with_waiters=False)).holders
        return next((holder.candidate for holder in holders if holder.state == "held"), None)

    async def inspect(self) -> Snapshot:
        """The leader, and the other candidates in order."""
        return await self._lock.inspect()

    async def revoke(self) -> bool:
        """Depose the leader, as `Lock.revoke` does."""
        return await self._lock.revoke()

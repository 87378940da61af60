"""Election: one leader at a time."""

import asyncio
import os
import socket
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from math import inf
from typing import Any, Never, Self, TypeVar

import anyio

from .._core import clock
from .._core.errors import LastingRefusal, LockLost, LockUnavailable, shorten
from .._core.snapshot import Snapshot
from .._core.telemetry import log
from .._core.terms import EXCLUSIVE, Seconds
from .._redis.transport.adapter import Client
from .cancellation import cancels_since, stop
from .lease import BaseLease, Lease, current_task
from .lock import Single
from .primitive import NoBlock, request_of
from .request import Request, refuse_options
from .stores import Servers

T = TypeVar("T")

_FIRST_PAUSE = 0.1
_LONGEST_PAUSE = 30.0


class _Candidacy(Single):
    _kind = "election"
    _public_name = "Election"

    def __init__(self, redis: Client | Servers, name: str, candidate: str, **options: Any) -> None:
        self._shape = (EXCLUSIVE, 0, 1, candidate)
        super().__init__(redis, name, **options)


class Campaign:
    """The rules of an election, for tasks and threads alike."""

    def __init__(
        self, redis: Client | Servers, name: str, candidate: str | None, **options: Any
    ) -> None:
        if candidate is not None and not isinstance(candidate, str):
            raise TypeError(f"candidate must be a str, not {type(candidate).__name__}")
        if candidate == "":
            raise ValueError("candidate must not be empty")
        self._candidate = candidate
        self._candidacy: Callable[..., Single] = partial(_Candidacy, redis, name, **options)
        self.request: Request = request_of(self.lock())
        self.leases: list[BaseLease] = []  # those that `work` is running under

    @property
    def candidate(self) -> str:
        return self._candidate or f"{socket.gethostname()}:{os.getpid()}"

    def lock(self) -> Single:
        """Made for each run, since the pid may have changed in a fork."""
        return self._candidacy(self.candidate)

    @property
    def is_leader(self) -> bool:
        return any(lease.remaining for lease in tuple(self.leases))

    async def leader(self) -> str | None:
        snapshot = await self.request.backend.inspect(self.request.name, with_waiters=False)
        return next((each.candidate for each in snapshot.holders if each.state == "held"), None)

    def is_our_loss(self, error: BaseException) -> bool:
        if isinstance(error, ExceptionGroup):
            return all(map(self.is_our_loss, error.exceptions))
        return isinstance(error, LockLost) and error.name == self.request.name

    def pause_after_outage(self, error: LockUnavailable) -> float:
        """Raises the error where waiting cannot help."""
        if isinstance(error.__cause__, LastingRefusal):
            raise error
        log.warning("%s; campaigning again", error)
        return self.request.terms.retry

    def pause_after_run(self, pause: float, ran_for: float, error: BaseException | None) -> float:
        """Twice the last pause, unless the work had settled down since."""
        if error is None or ran_for > _LONGEST_PAUSE:
            pause = 0
        pause = min(max(2 * pause, _FIRST_PAUSE), _LONGEST_PAUSE)
        if error is not None:
            name = shorten(self.request.name)
            log.warning(
                "election %r failed; campaigning again in %g s", name, pause, exc_info=error
            )
        return pause

    def log_last_failure(self, error: BaseException) -> None:
        log.warning("election %r failed as it ended", shorten(self.request.name), exc_info=error)


def _cancels_left_by_group(error: BaseException) -> int:
    """Before Python 3.13, a TaskGroup whose child fails of its own accord, and not in the cleanup
    of a cancel, cancels the task that waits for it and does not take that back."""
    if sys.version_info >= (3, 13) or not isinstance(error, ExceptionGroup):
        return 0
    return int(any(not _follows_cancel(each) for each in error.exceptions))


def _follows_cancel(error: BaseException | None) -> bool:
    if isinstance(error, ExceptionGroup):
        return all(map(_follows_cancel, error.exceptions))
    while error is not None and not isinstance(error, asyncio.CancelledError):
        error = error.__context__
    return error is not None


def check_work(work: object, kind: str) -> None:
    if not callable(work):
        raise TypeError(f"work must be {kind}, not {type(work).__name__}")


class Election(NoBlock):
    """Runs work in one process at a time. The leader holds a `Lock` of the same name.

    Args:
        candidate: What `leader()` returns while this one leads. By default, "host:pid".
        ttl, max_hold, stall_grace, label: As for `Lock`. `max_hold` limits a term.
    """

    _instead = "its running(work)"

    def __init__(
        self,
        redis: Client | Servers,
        name: str,
        *,
        candidate: str | None = None,
        ttl: Seconds = 10,
        max_hold: Seconds | None = None,
        stall_grace: Seconds = 0,
        label: str | None = None,
        **unknown: Never,
    ) -> None:
        if unknown:
            refuse_options("Election", unknown, "candidate, ttl, max_hold, stall_grace, label")
        self.name = name
        self._campaign = Campaign(
            redis, name, candidate, ttl=ttl, max_hold=max_hold, stall_grace=stall_grace, label=label
        )

    @property
    def candidate(self) -> str:
        return self._campaign.candidate

    @property
    def is_leader(self) -> bool:
        """Whether this object's `work` is running under a valid lease. No I/O."""
        return self._campaign.is_leader

    async def run(self, work: Callable[[Lease], Awaitable[T]]) -> T:
        """Campaign, and run `work(lease)` while leader. Returns or raises what `work` does.

        A loss cancels `work`. After a loss or an outage it campaigns again, and calls `work`
        afresh. It raises `LockUnavailable` only where waiting cannot help, as for a wrong
        password or a closed store. A cancel hands over at once.
        """
        check_work(work, "an async function")
        campaign, task = self._campaign, current_task()
        lock = campaign.lock()
        while True:
            lease, finished, cancels = None, False, task.cancelling()
            try:
                async with lock as lease:
                    campaign.leases.append(lease)
                    try:
                        result = await work(lease)
                    finally:
                        campaign.leases.remove(lease)
                    finished = lease.remaining > 0
                return result
            except (LockLost, ExceptionGroup) as error:
                if finished or not campaign.is_our_loss(error):
                    raise
                if cancels_since(task, cancels) > _cancels_left_by_group(error):
                    raise asyncio.CancelledError from error  # the loss came out of its cleanup
            except LockUnavailable as error:
                if lease is not None:
                    raise
                await asyncio.sleep(campaign.pause_after_outage(error))

    @asynccontextmanager
    async def running(self, work: Callable[[Lease], Awaitable[object]]) -> AsyncIterator[Self]:
        """Campaign in the background for the length of an `async with` block.

        Whenever `work` ends, it steps down and campaigns again. An error is logged, and the
        pause after it doubles from 0.1 s to 30 s. Leaving the block cancels `work`, waits for
        it, and hands over.
        """
        check_work(work, "an async function")
        stopping = asyncio.Event()
        name = f"election {shorten(self.name)}"
        task = asyncio.create_task(self._keep_running(work, stopping), name=name)
        try:
            yield self
        finally:
            stopping.set()
            with anyio.CancelScope(shield=True):
                await stop(task)

    async def _keep_running(
        self, work: Callable[[Lease], Awaitable[object]], stopping: asyncio.Event
    ) -> None:
        began, pause = inf, 0.0

        async def timed(lease: Lease) -> None:
            nonlocal began
            began = clock.now()
            await work(lease)

        while not stopping.is_set():
            began, failure = inf, None
            try:
                # In a task of its own, so that only a cancel of the campaign is counted in ours.
                await asyncio.create_task(self.run(timed), name=current_task().get_name())
            except (Exception, asyncio.CancelledError) as error:
                # A CancelledError that nobody sent us came from something that `work` awaited.
                if current_task().cancelling() and not isinstance(error, Exception):
                    raise
                failure = error
            if current_task().cancelling():  # `work` has swallowed it, or failed over it
                stopping.set()
            if not stopping.is_set():
                pause = self._campaign.pause_after_run(pause, clock.now() - began, failure)
                await asyncio.sleep(pause)
            elif failure is not None:
                self._campaign.log_last_failure(failure)

    async def leader(self) -> str | None:
        """The leader's `candidate`, or None."""
        return await self._campaign.leader()

    async def inspect(self) -> Snapshot:
        """The leader, and the other candidates in order."""
        return await self._campaign.request.backend.inspect(self.name, with_waiters=True)

    async def revoke(self, *, fence: int | None = None) -> bool:
        """Depose the leader, as `Lock.revoke` does."""
        return await self._campaign.request.revoke(fence)

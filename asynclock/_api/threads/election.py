"""Election, for threads."""

import asyncio
import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from math import inf
from typing import Any, Never, Self, TypeVar

from ..._core import clock
from ..._core.errors import LockLost, LockUnavailable, Loss, LossKind, shorten
from ..._core.snapshot import Snapshot
from ..._core.terms import Seconds, Terms
from ..._redis.transport.adapter import SyncClient
from ..election import Campaign, check_work
from ..lease_state import LeaseState
from ..primitive import NoBlock, request_of
from ..request import Request, refuse_options
from ..stores import Servers
from .calls import call, refuse_event_loop
from .lease import Lease
from .messenger import OnLost, messenger_of
from .primitives import Single, check_on_lost, servers_of

T = TypeVar("T")

_STOPPED = Loss(LossKind.closed, "its election is being stopped")


class _Candidacy(Single):
    """A lock whose wait, or lease, another thread can end."""

    def __init__(self, request: Request, on_lost: OnLost | None) -> None:
        super().__init__(request, on_lost, "Election")
        self.stopping = threading.Event()
        self._waiting: asyncio.Task[Any] | None = None
        self._latest: LeaseState | None = None

    async def _obtain(self, terms: Terms, thread_name: str, ticket: str | None) -> LeaseState:
        if self.stopping.is_set():
            raise asyncio.CancelledError
        self._waiting = asyncio.current_task()
        try:
            self._latest = await super()._obtain(terms, thread_name, ticket)
        finally:
            self._waiting = None
        return self._latest

    async def stop(self) -> None:
        if self._waiting is not None:
            self._waiting.cancel()
        if self._latest is not None and self._latest.remaining():
            self._latest.wind_down(_STOPPED)
            messenger_of(self._latest).tell(self._latest)


class Election(NoBlock):
    """`asynclock.Election` for threads. A loss cannot stop `work`, which must watch its lease
    with `check()` or `wait_lost()`, or be told by `on_lost`."""

    _instead = "its running(work)"

    def __init__(
        self,
        redis: SyncClient | Servers,
        name: str,
        *,
        candidate: str | None = None,
        ttl: Seconds = 10,
        max_hold: Seconds | None = None,
        stall_grace: Seconds = 0,
        label: str | None = None,
        on_lost: OnLost | None = None,
        **unknown: Never,
    ) -> None:
        if unknown:
            known = "candidate, ttl, max_hold, stall_grace, label, on_lost"
            refuse_options("Election", unknown, known)
        self.name = name
        self._on_lost = check_on_lost(on_lost)
        options = {"ttl": ttl, "max_hold": max_hold, "stall_grace": stall_grace, "label": label}
        self._campaign = Campaign(servers_of(redis, "Election"), name, candidate, **options)

    @property
    def candidate(self) -> str:
        return self._campaign.candidate

    @property
    def is_leader(self) -> bool:
        """Whether this object's `work` is running under a valid lease. No I/O."""
        return self._campaign.is_leader

    def run(self, work: Callable[[Lease], T]) -> T:
        """Campaign, and run `work(lease)` while leader. Returns or raises what `work` does.

        After a loss or an outage it campaigns again, and calls `work` afresh once that has ended.
        It raises `LockUnavailable` only where waiting cannot help.
        """
        return self._run(self._candidacy(work), work)

    @contextmanager
    def running(self, work: Callable[[Lease], object]) -> Iterator[Self]:
        """Campaign on a thread of its own for the length of a `with` block.

        Whenever `work` ends, it steps down and campaigns again. An error is logged, and the
        pause after it doubles from 0.1 s to 30 s. Leaving the block ends the lease as `work`
        sees it, waits for `work` to return, and hands over.
        """
        lock = self._candidacy(work)
        name = f"election {shorten(self.name)}"
        thread = threading.Thread(None, self._keep_running, name, (lock, work), daemon=True)
        try:
            thread.start()
            yield self
        finally:
            lock.stopping.set()
            call(lock.stop, cancellable=False)
            if thread.is_alive():
                thread.join()

    def leader(self) -> str | None:
        """The leader's `candidate`, or None."""
        refuse_event_loop("Election")
        return call(self._campaign.leader)

    def inspect(self) -> Snapshot:
        """The leader, and the other candidates in order."""
        refuse_event_loop("Election")
        return call(partial(self._campaign.request.backend.inspect, self.name, with_waiters=True))

    def revoke(self, *, fence: int | None = None) -> bool:
        """Depose the leader, as `Lock.revoke` does."""
        refuse_event_loop("Election")
        return call(partial(self._campaign.request.revoke, fence))

    def _candidacy(self, work: object) -> _Candidacy:
        refuse_event_loop("Election")
        check_work(work, "a plain function")
        if inspect.iscoroutinefunction(work):
            raise TypeError("work must be a plain function: an `async def` has asynclock.Election")
        return _Candidacy(request_of(self._campaign.lock()), self._on_lost)

    def _run(self, lock: _Candidacy, work: Callable[[Lease], T]) -> T:
        campaign = self._campaign
        while True:
            lease, finished = None, False
            try:
                with lock as lease:
                    campaign.leases.append(lease)
                    try:
                        result = work(lease)
                    finally:
                        campaign.leases.remove(lease)
                    finished = lease.remaining > 0
                return result
            except (LockLost, ExceptionGroup) as error:
                if finished or not campaign.is_our_loss(error):
                    raise
            except LockUnavailable as error:
                if lease is not None:
                    raise
                lock.stopping.wait(campaign.pause_after_outage(error))

    def _keep_running(self, lock: _Candidacy, work: Callable[[Lease], object]) -> None:
        began, pause = inf, 0.0

        def timed(lease: Lease) -> None:
            nonlocal began
            began = clock.now()
            work(lease)

        while not lock.stopping.wait(pause):
            began, failure = inf, None
            try:
                with suppress(asyncio.CancelledError):  # how `stop` ends the wait
                    self._run(lock, timed)
            except Exception as error:
                failure = error
            if not lock.stopping.is_set():
                pause = self._campaign.pause_after_run(pause, clock.now() - began, failure)
            elif failure is not None:
                self._campaign.log_last_failure(failure)

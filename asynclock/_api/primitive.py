"""What every kind of lock does: enter, exit, acquire, inspect."""

import asyncio
import sys
from collections.abc import Awaitable, Coroutine
from math import inf
from time import monotonic
from types import TracebackType
from typing import Any, NoReturn

from . import _telemetry
from ._backend import Backend
from ._block import blocks_of, find_block
from ._errors import LockTimeout
from ._hold import Hold
from ._lease import Lease
from ._redis.clients import Client
from ._store import backend_of
from ._terms import EXCLUSIVE, READ, Seconds, Terms, check_name, terms_of, trying_once


class Primitive:
    _mode = EXCLUSIVE
    _candidate = ""
    _kind = "lock"

    def __init__(
        self,
        redis: Client | Backend,
        name: str,
        *,
        ttl: Seconds = 10,
        wait: Seconds | None = None,
        reentrant: bool = False,
        cancel_on_loss: bool = True,
        max_hold: Seconds | None = None,
        min_hold: Seconds = 0,
        stall_grace: Seconds = 0,
    ) -> None:
        self._backend = backend = backend_of(redis)
        self.name = check_name(name)
        self._names: tuple[str, ...] = (name,)
        self._terms = terms_of(
            self._mode, self._candidate, ttl, wait, max_hold, min_hold, stall_grace
        )
        self._reentrant = reentrant
        self._cancels = cancel_on_loss
        grace = backend._restart_grace
        if grace is not None and self._terms.ttl > grace:
            raise ValueError(
                f"ttl ({self._terms.ttl:g} s) must not exceed restart_grace ({grace:g} s)"
            )

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r}>"

    async def __aenter__(self) -> Lease:
        task = asyncio.current_task()
        lease = self._enclosing(task) if self._reentrant and task in blocks_of else None
        if lease is None:
            lease = await self._acquire(task)
        lease._enter(self, task, sys._getframe(1), self._cancels)
        return lease

    def __aexit__(
        self, _: object, error: BaseException | None, traceback: TracebackType | None
    ) -> Coroutine[Any, Any, None]:
        block = find_block(self, sys._getframe(1))
        return block.lease._exit(block, error)

    async def acquire(self) -> Lease:
        """Take the lock for no task in particular. The lease is renewed until it is released,
        cancels nothing, and logs a warning if it is lost. A cancel leaves nothing behind."""
        return await self._acquire(asyncio.current_task())

    async def locked(self) -> bool:
        """Whether anyone holds it now."""
        for name in self._names:
            if (await self._backend._inspect(name, with_waiters=False)).holders:
                return True
        return False

    async def revoke(self) -> bool:
        """Take it from its holders, who are cancelled at once. Returns whether there were any.

        The next waiter enters only when they have released or their leases have run out.
        This also ends `min_hold`. Another library's key is left alone.
        """
        # All at once, or the holder would release the later names to the next in line first.
        return any(await asyncio.gather(*map(self._backend._revoke, self._names)))

    async def _acquire(self, task: asyncio.Task[Any] | None) -> Lease:
        if task is None:
            raise RuntimeError("a lock must be acquired inside an asyncio task")
        terms = self._terms
        if terms.wait == inf and task in blocks_of and self._own_leases(task):
            for _ in range(3):  # asyncio takes this long to close a generator left by `break`
                await asyncio.sleep(0)
            if self._would_wait_on_itself(task):
                terms = trying_once(terms)
        observer = _telemetry.observer
        trace = None if observer is None else observer.waiting(self._kind, self.name)
        try:
            hold = await self._take(terms, task.get_name())
        except BaseException as error:
            if trace is not None:
                trace.failed(error)
            if terms is not self._terms and isinstance(error, LockTimeout):
                self._refuse_deadlock()
            raise
        if trace is not None:
            trace.granted(hold.fence)
        identity = self._backend._identity
        return Lease(self.name, self._names, identity, self._mode, hold, self._cancels, trace)

    def _take(self, terms: Terms, task_name: str) -> Awaitable[Hold]:
        return self._backend._acquire(self.name, terms, task_name, monotonic())

    def _own_leases(self, task: asyncio.Task[Any]) -> set[Lease]:
        """The leases on any of our names whose blocks the task is inside."""
        return {
            lease
            for lease in (block.lease for block in blocks_of.get(task, ()))
            if not lease._released
            and lease._identity == self._backend._identity
            and not set(lease._names).isdisjoint(self._names)
        }

    def _enclosing(self, task: asyncio.Task[Any]) -> Lease | None:
        for lease in self._own_leases(task):
            covers = lease._mode == self._mode or (lease._mode, self._mode) == (EXCLUSIVE, READ)
            if covers and set(self._names) <= set(lease._names):
                lease.check()
                return lease
        return None

    def _would_wait_on_itself(self, task: asyncio.Task[Any]) -> bool:
        """Raises where that is certain. Returns True where it is so if the name is busy."""
        modes = [lease._mode for lease in self._own_leases(task)]
        if self._mode.isdigit():
            if modes.count(self._mode) >= int(self._mode):
                self._refuse_deadlock()
            return False
        if EXCLUSIVE in modes or (READ in modes and self._mode == EXCLUSIVE):
            self._refuse_deadlock()
        return READ in modes  # a second read waits behind a writer that waits for the first

    def _refuse_deadlock(self) -> NoReturn:
        raise RuntimeError(
            f"this task is inside a block that holds {self.name!r}, and would wait on itself for"
            " ever. reentrant=True lets `async with` nest, with no upgrade and no further names"
        ) from None

    def __enter__(self) -> NoReturn:
        raise TypeError(f"use `async with` on {self!r}, not `with`")

    def __exit__(self, *_: object) -> None: ...

    @property
    def release(self) -> NoReturn:
        raise AttributeError(
            f"{type(self).__name__} has no release(): use `async with lock`,"
            " or `lease = await lock.acquire()` and `await lease.release()`"
        )

"""Lock, Semaphore and RWLock: one queue, and three rules for what fits in front."""

from typing import Unpack

from ._backend import Backend
from ._primitive import Primitive
from ._quorum import Quorum
from ._redis.clients import Client
from ._snapshot import Snapshot
from ._terms import READ, Options


class Single(Primitive):
    async def inspect(self) -> Snapshot:
        """Who holds the name now, and who waits for it."""
        return await self._backend._inspect(self.name, with_waiters=True)


class Lock(Single):
    """A mutex across processes, first come, first served.

    `async with lock as lease` waits for the lock, renews it while the block runs, and releases
    it. If the lease is lost, the task is cancelled and the block raises `LockLost`. Entering
    raises `LockTimeout` if the lock stays busy for `wait`, and `LockUnavailable` if Redis cannot
    be reached or refuses. Building a lock does no I/O, and any number of tasks may share one.

    Args:
        redis: An asyncio redis-py client, a `Store` or a `Quorum`.
        name: Any text of up to 1,024 bytes with no NUL.
        ttl: How long the lock outlives a holder that has stopped renewing it.
        wait: How long to wait. 0 tries once, and None has no limit.
        reentrant: Let a task that is inside a block on this name enter again.
        cancel_on_loss: If False, a loss leaves the block running, and is raised at its exit.
        max_hold: End the lease, as a loss, this long after the grant.
        min_hold: Keep the name taken this long after the grant, even if the block ends sooner.
        stall_grace: Keep others out up to this much longer while an overdue holder is connected.
    """


class Semaphore(Single):
    """At most `limit` holders, first come, first served. Takes the options of `Lock`.

    Entering raises `ValueError` while the name is held as a lock or under another limit.
    """

    _kind = "semaphore"

    def __init__(
        self, redis: Client | Backend, name: str, limit: int, **options: Unpack[Options]
    ) -> None:
        _refuse_quorum(redis, "Semaphore", "each server could admit a different set of holders")
        if type(limit) is not int:
            raise TypeError(f"limit must be an int, not {limit!r}")
        if limit < 1:
            raise ValueError(f"limit must be at least 1, not {limit}")
        self.limit = limit
        self._mode = str(limit)
        super().__init__(redis, name, **options)


class Reader(Single):
    _mode = READ
    _kind = "read"


class Writer(Single):
    _kind = "write"


class RWLock:
    """Many readers or one writer, in order of arrival. Takes the options of `Lock`.

    A writer is a `Lock` of the same name.
    """

    def __init__(self, redis: Client | Backend, name: str, **options: Unpack[Options]) -> None:
        _refuse_quorum(redis, "RWLock", "with no queue, readers would starve writers")
        self._reader = Reader(redis, name, **options)
        self._writer = Writer(redis, name, **options)
        self.name = name

    def __repr__(self) -> str:
        return f"<RWLock {self.name!r}>"

    def read(self) -> Reader:
        """The shared side, for `async with` or `acquire()`."""
        return self._reader

    def write(self) -> Writer:
        """The exclusive side, for `async with` or `acquire()`."""
        return self._writer

    async def locked(self) -> bool:
        """Whether anyone holds either side now."""
        return await self._writer.locked()

    async def inspect(self) -> Snapshot:
        """Who holds the name now, and who waits for it."""
        return await self._writer.inspect()

    async def revoke(self) -> bool:
        """Take it from the writer or from all readers, as `Lock.revoke` does."""
        return await self._writer.revoke()


def _refuse_quorum(redis: object, kind: str, reason: str) -> None:
    if isinstance(redis, Quorum):
        raise TypeError(f"{kind} cannot run on a Quorum: {reason}")

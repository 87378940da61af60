"""Lock, Semaphore and RWLock: one queue, and three rules for what fits in front."""

from typing import Unpack

from .._core.errors import shorten
from .._core.snapshot import Snapshot
from .._core.terms import PERMIT, READ
from .._redis.transport.adapter import Client
from .primitive import NoBlock, Primitive
from .request import Options
from .stores import Servers, backend_of

_LARGEST_COUNT = 10**12  # Lua adds and prints these exactly


class Single(Primitive):
    async def inspect(self) -> Snapshot:
        """Who holds the name now, and who waits for it."""
        return await self._request.backend.inspect(self.name, with_waiters=True)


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
        label: Up to 256 bytes of text that say who holds or waits, in snapshots and timeouts.
    """


class Semaphore(Single):
    """Holders whose permits add up to at most `limit`, first come, first served.

    A claim enters when the permits held, plus its own `permits`, fit its own `limit`. So limits
    may differ while a change rolls out. A heavy claim is not overtaken by lighter ones. Entering
    raises `ValueError` while the name is held as a lock. Takes the options of `Lock`.
    """

    _kind = "semaphore"
    _public_name = "Semaphore"

    def __init__(
        self,
        redis: Client | Servers,
        name: str,
        limit: int,
        *,
        permits: int = 1,
        **options: Unpack[Options],
    ) -> None:
        _refuse_quorum(redis, "Semaphore", "each server could admit a different set of holders")
        self.limit = _count("limit", limit)
        self.permits = _count("permits", permits)
        if permits > limit:
            raise ValueError(f"permits ({permits}) must not exceed limit ({limit})")
        self._shape = (PERMIT, limit, permits, "")
        super().__init__(redis, name, **options)


class Reader(Single):
    _shape = (READ, 0, 1, "")
    _kind = "read"
    _public_name = "RWLock"


class Writer(Single):
    _kind = "write"
    _public_name = "RWLock"


class RWLock(NoBlock):
    """Many readers or one writer, in order of arrival. Takes the options of `Lock`.

    A writer is a `Lock` of the same name.
    """

    _instead = "its read() or its write()"

    def __init__(self, redis: Client | Servers, name: str, **options: Unpack[Options]) -> None:
        _refuse_quorum(redis, "RWLock", "with no queue, readers would starve writers")
        self._reader = Reader(redis, name, **options)
        self._writer = Writer(redis, name, **options)
        self.name = name

    def __repr__(self) -> str:
        return f"<RWLock {shorten(self.name)!r}>"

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

    async def revoke(self, *, fence: int | None = None) -> bool:
        """Take it from the writer or from all readers, as `Lock.revoke` does."""
        return await self._writer.revoke(fence=fence)


def _count(option: str, value: int) -> int:
    if type(value) is not int:
        raise TypeError(f"{option} must be an int, not {value!r}")
    if not 1 <= value <= _LARGEST_COUNT:
        raise ValueError(f"{option} must be at least 1 and at most 10**12, not {value}")
    return value


def _refuse_quorum(redis: Client | Servers, kind: str, reason: str) -> None:
    if isinstance(redis, Servers) and not backend_of(redis).has_queue:
        raise TypeError(f"{kind} cannot run on a Quorum: {reason}")

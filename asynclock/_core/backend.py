"""What a primitive needs from a Store or a Quorum."""

from abc import ABC, abstractmethod
from asyncio import AbstractEventLoop
from collections.abc import AsyncIterator, Hashable

from .hold import Hold
from .snapshot import Snapshot
from .terms import Terms


class Backend(ABC):
    """Works on whichever event loop is running."""

    identity: Hashable  # equal where equal names are the same lock
    has_queue: bool  # without one there are no shared holds and no hand-over
    longest_ttl: float  # what an explicit restart_grace covers, and otherwise infinite

    @abstractmethod
    async def acquire(
        self, name: str, terms: Terms, task_name: str, started: float, loop: AbstractEventLoop
    ) -> Hold:
        """Wait until `started + terms.wait`. Leaves nothing behind if it raises.

        `loop` is the running one. Before Python 3.12, each asking for it is a system call.
        """

    @abstractmethod
    async def detach(self, hold: Hold, ttl: float) -> str:
        """End a hold with no loss, keep its name taken for `ttl`, and return the ticket.

        The hold is leaving, and no longer trusted, before the first await. It has settled on
        return. Raises LockLost if it was lost first. After any other error, or a cancel, no
        ticket is out and the name is released.
        """

    @abstractmethod
    async def resume(self, name: str, terms: Terms, task_name: str, ticket: str) -> Hold:
        """Take over a detached hold. Raises LockLost or ValueError for a ticket that is no good."""

    @abstractmethod
    async def is_held(self, name: str) -> bool: ...

    @abstractmethod
    async def inspect(self, name: str, with_waiters: bool) -> Snapshot: ...

    @abstractmethod
    async def revoke(self, name: str, fence: int | None) -> bool:
        """Revoke the holder with this fence, or all. Returns whether there were any."""

    @abstractmethod
    def snapshots(self, pattern: str) -> AsyncIterator[Snapshot]:
        """Each held name that matches a Redis glob, sorted by name."""

    @abstractmethod
    async def ready(self, terms: Terms) -> None:
        """Raise the LockUnavailable that an acquire on these terms would meet now."""

    @abstractmethod
    async def aclose(self) -> None: ...

    @abstractmethod
    def reopen(self) -> None: ...

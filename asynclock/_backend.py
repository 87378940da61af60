"""What a primitive needs from a Store or a Quorum."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Hashable
from math import inf
from time import monotonic
from typing import Self

from ._hold import Hold
from ._snapshot import Snapshot
from ._terms import Terms


def first_answer_by(started: float, now: float) -> float:
    """A first attempt gets a second whatever `wait` is, and a later one a fair chance."""
    return started + 1 if now < started + 0.75 else now + 0.25


def step_ends(started: float, terms: Terms) -> float:
    """By when a round trip that is one step of an acquisition must be answered."""
    now = monotonic()
    return max(first_answer_by(started, now), min(started + terms.wait, now + terms.patience))


class Backend(ABC):
    _identity: Hashable  # equal where equal names are the same lock
    _restart_grace: float | None

    async def locks(self, pattern: str = "*") -> AsyncIterator[Snapshot]:
        """A snapshot of each held name that matches the Redis glob `pattern`, sorted by name."""
        if not isinstance(pattern, str):
            raise TypeError(f"pattern must be a str, not {type(pattern).__name__}")
        for name in sorted(await self._names(pattern)):
            try:
                snapshot = await self._inspect(name, with_waiters=True)
            except ValueError:
                continue  # someone's data, like a string with no TTL
            if any(holder.time_left < inf for holder in snapshot.holders):
                yield snapshot

    @abstractmethod
    async def aclose(self) -> None:
        """End what this event loop holds or awaits here, and close its connections.

        A running block is cancelled as for any loss, and its key goes when it exits. Further use
        on this loop raises `LockUnavailable`, until `async with` opens the store again.
        """

    async def __aenter__(self) -> Self:
        self._reopen()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    @abstractmethod
    def _reopen(self) -> None: ...

    @abstractmethod
    async def _acquire(self, name: str, terms: Terms, task_name: str, started: float) -> Hold:
        """Wait until `started + terms.wait`. Leaves nothing behind if it raises."""

    @abstractmethod
    async def _inspect(self, name: str, with_waiters: bool) -> Snapshot: ...

    @abstractmethod
    async def _revoke(self, name: str) -> bool: ...

    @abstractmethod
    async def _names(self, pattern: str) -> set[str]: ...

"""What a lease stands on: one claim, or a group of them."""

import asyncio
from abc import ABC, abstractmethod
from typing import Final, Protocol

import anyio

WAITING: Final = "waiting"
HELD: Final = "held"
LOST: Final = "lost"  # no longer renewed or trusted, but the key may still be there
LEAVING: Final = "leaving"

REVOKED = "it was revoked"
STALLED = "it was not renewed in time: the process or Redis stalled"

# How long a caller waits to hear that Redis has let go. Retries go on without it.
PATIENT = 1.0
HURRIED = 0.1


class Parent(Protocol):
    @property
    def _guarded(self) -> bool:
        """Whether a block is running under the hold."""

    @property
    def _leased(self) -> bool:
        """Whether a caller has been given the hold."""

    def _on_change(self, hold: "Hold") -> None: ...


class Hold(ABC):
    """Tells its parent and its one awaiter when it is granted, lost, or settled after leaving."""

    __slots__ = ("_future", "cause", "error", "fence", "loop", "parent", "settled", "state")

    _future: asyncio.Future[None] | None
    loop: asyncio.AbstractEventLoop
    parent: Parent | None
    state: str
    settled: bool
    fence: int
    cause: str | None  # why it was lost
    error: Exception | None  # the failure that has not been made good yet

    @abstractmethod
    def trusted_until(self) -> float:
        """The deadline on the monotonic clock, or 0 unless held. Safe from any thread."""

    @abstractmethod
    def adopt(self, fence: int) -> None:
        """Raise the name's fence to this. `fence` changes once Redis has it."""

    @abstractmethod
    def lose(self, cause: str | None = None) -> None:
        """Stop renewing and leave the key alone. No cause means that the deadline passed."""

    @abstractmethod
    def leave(self, used: bool, within: float) -> None:
        """Release, and settle once Redis answers or in `within` seconds. May be repeated."""

    @property
    def _guarded(self) -> bool:
        return self.parent is not None and self.parent._guarded

    @property
    def _leased(self) -> bool:
        return self.parent is not None and self.parent._leased

    def change(self) -> asyncio.Future[None]:
        self._future = future = self.loop.create_future()
        return future

    def _changed(self) -> None:
        future = self._future
        if future is not None:
            self._future = None
            if not future.done():
                future.set_result(None)
        if self.parent is not None:
            self.parent._on_change(self)


async def abandon(hold: Hold, error: BaseException, used: bool = False) -> None:
    """Leave because of `error`. After a cancel, give the release a moment to land."""
    hold.leave(used, HURRIED)
    if isinstance(error, asyncio.CancelledError) and not hold.settled:
        with anyio.CancelScope(shield=True):
            await hold.change()

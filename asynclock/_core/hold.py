"""What a lease stands on: one claim, or a group of them."""

import asyncio
from abc import ABC, abstractmethod
from enum import Enum
from typing import Final, Protocol

import anyio

from . import timing
from .errors import Loss, LossKind


class State(Enum):
    WAITING = "waiting"
    HELD = "held"
    LOST = "lost"  # no longer renewed or trusted, but the key may still be there
    LEAVING = "leaving"


# Looking a member up on its Enum is slow, and these are on every hot path.
WAITING: Final = State.WAITING
HELD: Final = State.HELD
LOST: Final = State.LOST
LEAVING: Final = State.LEAVING

STALLED = Loss(LossKind.expired, "it was not renewed in time: the process or Redis stalled")


class Owner(Protocol):
    """Whom a hold works for: a lease, or a group. The properties are safe from any thread."""

    @property
    def leased(self) -> bool:
        """Whether a caller has been given the hold."""

    @property
    def guarded(self) -> bool:
        """Whether a block is running under the hold."""

    @property
    def runs_during_exit(self) -> bool:
        """Whether some thread goes on with such a block while the process exits."""

    @property
    def referenced(self) -> bool:
        """Whether the program still refers to the lease, and so may yet release it."""

    def on_change(self, hold: "Hold") -> None:
        """Called on the hold's event loop."""

    def notice(self, loss: Loss) -> None:
        """Called by the standby, in place of `on_change`, once that loop has closed."""


class Hold(ABC):
    """Tells its owner and its one awaiter when it is granted, lost, or settled after leaving.

    It belongs to `loop`, and only what says so is safe elsewhere.
    """

    __slots__ = ("_future", "error", "fence", "loop", "loss", "owner", "settled", "state")

    _future: asyncio.Future[None] | None
    loop: asyncio.AbstractEventLoop
    owner: Owner | None
    state: State
    settled: bool  # it is leaving, and its caller need wait no longer
    fence: int
    loss: Loss | None
    error: Exception | None  # the failure that has not been made good yet

    @abstractmethod
    def trusted_until(self) -> float:
        """The deadline on `clock`, or 0 unless held. Safe from any thread."""

    @abstractmethod
    def known_loss(self) -> Loss | None:
        """`loss`, or one that the standby has met while `loop` stood. Safe from any thread."""

    @abstractmethod
    def adopt(self, fence: int) -> None:
        """Raise the name's fence to this. `fence` changes once Redis has it."""

    @abstractmethod
    def lose(self, loss: Loss | None = None) -> None:
        """Stop renewing and leave the key alone. None means that the deadline passed."""

    @abstractmethod
    def leave(self, used: bool, within: float) -> None:
        """Release, and settle once Redis answers or in `within` seconds. May be repeated.

        A hold that was not `used` starts no `min_hold`, and cannot be reported lost.
        """

    @abstractmethod
    def leave_without_loop(self) -> None:
        """Have the standby release it, because `loop` is stopped or closed. Safe from any thread.

        It is no longer trusted on return. `settled` turns true once Redis has answered, or after
        RELEASE_WAIT, with no call to the owner; `known_loss` then says if it had been lost.
        """

    @property
    def leased(self) -> bool:
        return (owner := self.owner) is not None and owner.leased

    @property
    def guarded(self) -> bool:
        return (owner := self.owner) is not None and owner.guarded

    @property
    def runs_during_exit(self) -> bool:
        return (owner := self.owner) is not None and owner.runs_during_exit

    @property
    def referenced(self) -> bool:
        return (owner := self.owner) is not None and owner.referenced

    def change(self) -> asyncio.Future[None]:
        self._future = asyncio.Future(loop=self.loop)
        return self._future

    def _changed(self) -> None:
        future = self._future
        if future is not None:
            self._future = None
            if not future.done():
                future.set_result(None)
        if self.owner is not None:
            self.owner.on_change(self)


async def abandon(hold: Hold, error: BaseException, used: bool = False) -> None:
    """Leave because of `error`. After a cancel, give the release a moment to land."""
    hold.leave(used, timing.HURRIED_RELEASE_WAIT)
    if isinstance(error, asyncio.CancelledError) and not hold.settled:
        with anyio.CancelScope(shield=True):
            await hold.change()

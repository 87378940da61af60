"""Lease: a lock while it is held."""

import asyncio
import sys
from collections.abc import Hashable, Mapping
from time import monotonic
from types import FrameType, TracebackType
from typing import Any, Self

from ._block import Block, find_block
from ._errors import LockLost
from ._guard import guards
from ._hold import HELD, HURRIED, PATIENT, STALLED, Hold, abandon
from ._telemetry import Trace, log


class Lease:
    """The right to a name, renewed in the background until it is released or lost.

    Attributes:
        name: The lock's name.
        fence: Greater than that of every earlier lease on the name.
    """

    __slots__ = (
        "__weakref__", "_blocks", "_cancels", "_ended", "_expired", "_hold", "_identity", "_mode",
        "_names", "_noticed", "_release_called", "_released", "_trace", "fence", "name",
    )  # fmt: skip

    def __init__(
        self,
        name: str,
        names: tuple[str, ...],
        identity: Hashable,
        mode: str,
        hold: Hold,
        cancels: bool,
        trace: Trace | None,
    ) -> None:
        self.name = name
        self.fence = hold.fence
        self._names = names
        self._identity = identity
        self._mode = mode
        self._hold = hold
        self._cancels = cancels
        self._trace = trace
        self._blocks: list[Block] = []
        self._ended: asyncio.Event | None = None
        self._released = self._release_called = self._expired = self._noticed = False
        hold.parent = self

    def __repr__(self) -> str:
        return f"<Lease {self.name!r} fence={self.fence} remaining={self.remaining:.3f}>"

    @property
    def fences(self) -> Mapping[str, int]:
        """The fence of each name held."""
        return dict.fromkeys(self._names, self.fence)

    @property
    def remaining(self) -> float:
        """For how many seconds the lease can be trusted if no renewal succeeds. 0 once it ends."""
        # The clock is read after the deadline, and the deadline again if it seems to have
        # passed: a thread may be suspended between any two of these steps.
        left = self._hold.trusted_until() - monotonic()
        if left <= 0:
            now = monotonic()
            left = self._hold.trusted_until() - now
            self._expired |= left <= 0
        return 0.0 if self._expired else left

    def check(self) -> None:
        """Raise `LockLost` if the lease is lost or released. No I/O; safe from any thread."""
        if not self.remaining:
            raise self._loss()

    async def wait_lost(self) -> None:
        """Return once `check` would raise: when the lease is lost, or released."""
        if self.remaining:
            if self._ended is None:
                self._ended = asyncio.Event()
            await self._ended.wait()

    async def release(self) -> None:
        """Give the lock up. Raises `LockLost` if it was lost first. A second call does nothing.

        While another task's block runs under the lease, this is a loss for that block, and the
        key goes when it exits. A cancel does not stop a release.
        """
        if self._release_called or self._released:
            return
        loop = self._hold.loop
        if loop is not asyncio.get_running_loop() and not loop.is_closed():
            raise RuntimeError(f"{self!r} must be released on the event loop that acquired it")
        self._release_called = True
        task = asyncio.current_task()
        if all(block.task is task for block in self._blocks):
            await self._release()
            if self._hold.cause is not None:
                raise self._loss()
        else:
            self.check()
            self._hold.lose("it was released by another task")

    async def __aenter__(self) -> Self:
        """Guard a block with this lease, and release it afterwards."""
        if not self.remaining:
            if not self._blocks and not self._released:
                await self._release()
            raise self._loss()
        self._enter(self, asyncio.current_task(), sys._getframe(1), self._cancels)
        return self

    async def __aexit__(
        self, _: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        await self._exit(find_block(self, sys._getframe(1)), error)

    @property
    def _guarded(self) -> bool:
        return bool(self._blocks)

    @property
    def _leased(self) -> bool:
        return True

    def _on_change(self, hold: Hold) -> None:
        if hold.cause is not None and not self._noticed:
            self._noticed = True
            log.warning("lock %r was lost: %s", self.name, hold.cause)
            if not self._released:
                for block in self._blocks:
                    if block.cancels:
                        block.interrupt(f"lock {self.name!r} was lost")
            if self._ended is not None:
                self._ended.set()
        if self._trace is not None and (hold.settled or (not self._blocks and hold.cause)):
            trace, self._trace = self._trace, None
            trace.ended(hold.cause)
        if hold.settled:
            hold.parent = None  # no cycle for the garbage collector to find

    def _loss(self) -> LockLost:
        hold = self._hold
        if hold.cause is None:
            return LockLost(self.name, "it has been released" if self._released else STALLED)
        loss = LockLost(self.name, hold.cause)
        if hold.error is not None:
            loss.__cause__ = hold.error
        return loss

    def _enter(
        self, opener: object, task: asyncio.Task[Any] | None, caller: FrameType, cancels: bool
    ) -> None:
        assert task is not None
        block = Block(self, opener, task, caller, cancels)
        self._blocks.append(block)
        if self._trace is not None and block._frame is None:
            block.entry = (self._trace, self._trace.entered())

    async def _exit(self, block: Block, error: BaseException | None) -> None:
        hold, ours = self._hold, False
        if block.open:
            ours = block.close()
            self._blocks.remove(block)
            if block.entry is not None:
                trace, entry = block.entry
                trace.exited(entry)
            if not self._blocks and not self._released:
                if isinstance(error, GeneratorExit):
                    self._let_go()  # the garbage collector's way of closing allows no await
                else:
                    try:
                        await self._release()
                    except asyncio.CancelledError:
                        # An outer loss does not replace the body's own exception either.
                        if not (isinstance(error, Exception) and block.only_guard_cancelled()):
                            raise
            elif not self._released and not self.remaining:
                hold.lose()
        if hold.cause is None:
            return
        if error is None or (ours and isinstance(error, asyncio.CancelledError)):
            raise self._loss()
        if not (isinstance(error, LockLost) and error.name == self.name):
            error.add_note(str(self._loss()))

    def _let_go(self) -> None:
        hold = self._hold
        expired = hold.state is HELD and not self.remaining
        self._released = True
        if expired:
            hold.lose()
        if self._ended is not None:
            self._ended.set()
        # After a loss, ours or an outer block's, the time for cleanup is running.
        calm = hold.cause is None and not (guards and asyncio.current_task(hold.loop) in guards)
        hold.leave(True, PATIENT if calm else HURRIED)

    async def _release(self) -> None:
        self._let_go()
        hold = self._hold
        if not hold.settled:
            try:
                await hold.change()
            except asyncio.CancelledError as error:
                await abandon(hold, error, used=True)
                raise

    def _orphan(self, block: Block) -> None:
        block.close()
        self._blocks.remove(block)
        if not self._blocks and not self._released:
            self._hold.lose("the task that entered its block ended without leaving it")
            self._let_go()

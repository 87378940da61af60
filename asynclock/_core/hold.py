"""What a lease stands on: one holder, or a group of them.

A hold belongs to no event loop, and everything here is safe from any thread. It has a deadline,
which the renewer keeps moving, and it ends once: by a loss, or by being left. A hold that is lost
is no longer trusted or renewed, but its key stays in Redis until it is left too, since the work
under it may still be stopping.

Invariant: once `trusted_until` has returned 0, it always does.
"""

import asyncio
from abc import ABC, abstractmethod
from asyncio import Future
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context
from typing import Protocol

import anyio

from . import timing
from .errors import Loss, LossKind

Loop = asyncio.AbstractEventLoop

STALLED = Loss(LossKind.expired, "it was not renewed in time: the process or Redis stalled")
EXITING = Loss(LossKind.closed, "the process is exiting")
FORKED = Loss(LossKind.forked, "it belongs to the process that this one was forked from")


class Owner(Protocol):
    """Whom a hold works for: a lease, or a group. All of this is called on any thread."""

    @property
    def is_handed_out(self) -> bool:
        """Whether a caller has been given the lease."""

    @property
    def agreed_at(self) -> float:
        """When a group agreed on its fence. Minus infinity before that, and for a lease."""

    @property
    def has_bodies(self) -> bool:
        """Whether a block is open under it."""

    @property
    def runs_during_exit(self) -> bool:
        """Whether some thread goes on with such a block while the process exits."""

    def ends_with(self, loop: Loop) -> bool:
        """Whether nothing can use or release the lease once this event loop has ended."""

    def on_lost(self, loss: Loss) -> None:
        """Called once, by whoever has found the loss."""


class Leaving:
    """A release, as its callers see it.

    It is over when Redis has answered, or when they should wait no longer. Retries go on after
    that. `loss` then says whether Redis turned out not to have the lease.
    """

    __slots__ = ("_listeners", "is_over", "loss")

    def __init__(self) -> None:
        self._listeners: list[Future[None] | Callable[[], object]] = []
        self.is_over = False
        self.loss: Loss | None = None

    def finish(self, loss: Loss | None = None, loop: Loop | None = None) -> None:
        """`loop` is the running one, if the caller knows it."""
        if not self.is_over:
            self.loss, self.is_over = loss, True
        # Each listener is taken off the list in one step, so that no two threads tell it.
        # They are told in order, so that a lease ends its telemetry before its caller goes on.
        listeners = self._listeners
        while listeners:
            try:
                listener = listeners.pop(0)
            except IndexError:
                return
            if not isinstance(listener, Future):
                listener()
            elif listener.get_loop() is not loop:
                with suppress(RuntimeError):  # its loop is closed
                    listener.get_loop().call_soon_threadsafe(_resolve, listener, context=Context())
            elif not listener.done():
                listener.set_result(None)

    def on_over(self, listener: Callable[[], object]) -> None:
        """Call the function, on any thread, once it is over."""
        self._listeners.append(listener)
        if self.is_over:
            self.finish()

    def over(self, loop: Loop) -> Future[None]:
        future: Future[None] = Future(loop=loop)
        self._listeners.append(future)
        if self.is_over:
            self.finish(None, loop)
        return future

    async def briefly(self) -> None:
        """Give it a moment to land, also in a task that is being cancelled."""
        if not self.is_over:
            future = self.over(asyncio.get_running_loop())
            with anyio.CancelScope(shield=True):
                await asyncio.wait([future], timeout=timing.HURRIED_RELEASE_WAIT)


def _resolve(future: Future[None]) -> None:
    if not future.done():
        future.set_result(None)


class Hold(ABC):
    __slots__ = ("_endings", "fence", "leaving", "loop", "loss", "owner")

    # Each thread that ends it appends to this list, and the first entry is what happened. An
    # append is one step, so this needs no lock, which a signal handler or a finalizer could meet.
    _endings: list[Loss | Leaving]
    loss: Loss | None  # the first entry, if that is a loss
    leaving: Leaving | None  # the first release among them
    fence: int
    loop: Loop  # the one that acquired it
    owner: Owner | None

    @abstractmethod
    def trusted_until(self) -> float:
        """The deadline on `clock`, or 0 once it has ended."""

    @property
    @abstractmethod
    def error(self) -> Exception | None:
        """The last failure to renew it, unless that has been made good."""

    @abstractmethod
    def why_expired(self) -> Loss:
        """For a hold whose deadline has passed."""

    @abstractmethod
    async def adopt(self, fence: int) -> bool:
        """Raise the name's fence to this, and take it as our own. False if that has failed."""

    @abstractmethod
    async def extend(self) -> None:
        """Renew it now, and start `max_hold` afresh. Returns once that is done, or it has ended."""

    @abstractmethod
    def _release(self, leaving: Leaving, used: bool, loop: Loop | None) -> None: ...

    def _on_lost(self, loss: Loss) -> None:
        if (owner := self.owner) is not None:
            owner.on_lost(loss)

    def lose(self, loss: Loss | None = None) -> None:
        """Stop trusting and renewing it, and leave the key alone. None means that it expired."""
        own = None
        if not self._endings:
            own = Loss(*(loss or self.why_expired()))  # a copy, so that it can be told from others'
            self._endings.append(own)
        self._read_endings()
        if own is not None and self.loss is own:
            self._on_lost(own)

    def leave(self, used: bool, loop: Loop | None = None) -> Leaving:
        """Release it. This may be repeated, and then returns the same.

        The release is made on `loop`, which must be the running one, or else on the background
        thread. A hold that was not `used` starts no `min_hold`, and cannot be reported lost.
        """
        leaving = Leaving()
        self._endings.append(leaving)
        if self._endings[0] is leaving:
            self.leaving = leaving
        else:
            self._read_endings()
        if self.leaving is leaving:
            self._release(leaving, used, loop)
        return self.leaving or leaving

    def _read_endings(self) -> None:
        """Every thread that has appended reads the same from the list, so all write the same."""
        if isinstance(first := self._endings[0], Loss):
            self.loss = first
        if leaving := next((each for each in self._endings if isinstance(each, Leaving)), None):
            self.leaving = leaving

    def end_with(self, loss: Loss, loop: Loop | None = None) -> Leaving:
        """Lose and release it, because nothing can be running under it any more."""
        self.lose(loss)
        return self.leave(self.owner is not None and self.owner.is_handed_out, loop)


async def abandon(hold: Hold, error: BaseException) -> None:
    """Give back, because of `error`, what no caller has had."""
    if isinstance(error, GeneratorExit):  # the garbage collector's way of closing allows no await
        hold.leave(used=False)
    else:
        await hold.leave(False, asyncio.get_running_loop()).briefly()

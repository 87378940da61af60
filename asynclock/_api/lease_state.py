"""The inside of a lease: what owns the hold, and what the blocks under it share.

A lease belongs to no event loop, and everything here is safe from any thread. A hold refers to this
object and never to the `Lease` around it, which is how a lease that the program has dropped is
noticed.

Invariants:

- Once `remaining` has been 0 it stays 0, and the hold is renewed no more.
- Nothing but the bodies themselves lets go of the hold while any of them can still run. An end from
  outside is a loss, and the last body to exit lets go. They can run no more once their event loop
  or their process has ended.

One thread may enter a lease while another releases it. No lock orders the two, since a signal
handler or a finalizer could meet it. Instead the first adds itself to `bodies` and then reads
`given_up`, and the second sets `given_up` and then reads `bodies`. So one of them sees the other.
"""

import asyncio
import inspect
import sys
import weakref
from collections.abc import Callable
from functools import partial
from math import inf
from typing import Protocol

from .._core import clock, forks, telemetry, timing
from .._core.errors import LockLost, Loss, LossKind, shorten
from .._core.hold import EXITING, STALLED, Hold, Leaving, Loop
from .._core.os_threads import start_callback
from .._core.telemetry import Trace, log
from .._core.terms import Seconds, Terms, check_ttl, seconds
from .request import OnLost, Request

_RELEASED = Loss(LossKind.released, "it has been released")
_DETACHED = Loss(LossKind.detached, "it has been detached")
_BY_ANOTHER = Loss(LossKind.released, "it was released by another task or another thread")


class Body(Protocol):
    """Code that runs under a lease: a block in a task, or in a thread."""

    def interrupt(self) -> None:
        """The lease is lost. Called on any thread."""

    def runs_during_exit(self) -> bool:
        """Whether its thread goes on as the process exits. Called on the thread that exits."""

    def ends_with(self, loop: Loop) -> bool:
        """Whether it can run no more once this event loop has ended."""


IsOwn = Callable[[Body], bool]  # whether the caller is inside that block


class _Handle(weakref.ref[object]):
    """Notices that a lease was dropped, in a fifth of the memory that a closure would take."""

    __slots__ = ("place", "state")

    state: "LeaseState"
    place: str

    def on_dropped(self) -> None:
        self.state.on_dropped(self.place)


class LeaseState:
    __slots__ = (
        "_ended", "_errors", "_handle", "_traces", "bodies", "given_up", "hold", "listeners",
        "request", "trace",
    )  # fmt: skip

    is_handed_out = True
    agreed_at = -inf

    def __init__(self, request: Request, hold: Hold, trace: Trace | None) -> None:
        self.request = request
        self.hold = hold
        self.trace = trace
        self.bodies: list[Body] = []
        self.given_up: Loss | None = None  # how the program itself ended the lease
        self.listeners: list[OnLost] = [] if request.on_lost is None else [request.on_lost]
        self._traces = None if trace is None else [trace]  # whoever pops it ends it
        self._errors: weakref.WeakSet[LockLost] | None = None  # those that `error` has made
        self._ended: list[Leaving] = []  # one for each caller of `wait_ended`
        self._handle: weakref.ref[object] | None = None
        hold.owner = self
        if (loss := hold.loss) is not None:  # found before there was an owner to tell
            self.on_lost(loss)

    # As the owner of its hold

    @property
    def has_bodies(self) -> bool:
        return bool(self.bodies)

    @property
    def runs_during_exit(self) -> bool:
        return any(body.runs_during_exit() for body in tuple(self.bodies))

    def ends_with(self, loop: Loop) -> bool:
        if bodies := tuple(self.bodies):
            return all(body.ends_with(loop) for body in bodies)
        return loop is self.hold.loop and self._handle is not None and self._handle() is None

    def on_lost(self, loss: Loss) -> None:
        if self.given_up is None:
            self._interrupt(loss)
        self._wake()
        if loss != EXITING:  # which is no news
            self._report(loss)
        if not self.bodies:
            self._end_trace(None if loss == EXITING else loss)

    def _interrupt(self, loss: Loss) -> None:
        for body in tuple(self.bodies):
            body.interrupt()
        if loss != EXITING:
            self.tell_listeners()

    def tell_listeners(self) -> None:
        """Each on a thread of its own, where it may block or take locks and delay no renewal."""
        while self.listeners:
            try:
                start_callback(partial(self._tell, self.listeners.pop()), "asynclock on_lost")
            except IndexError:  # another thread has taken the last one
                return
            except RuntimeError as error:  # too many threads, or Python 3.12 is exiting
                name = shorten(self.request.name)
                log.warning("on_lost of lock %r could not be called: %s", name, error)

    def _tell(self, listener: OnLost) -> None:
        try:
            listener(self.error())
        except Exception:
            log.warning("on_lost of lock %r failed", shorten(self.request.name), exc_info=True)

    def _report(self, loss: Loss) -> None:
        if self.trace is not None:
            self.trace.lost()
        log.warning("lock %r was lost: %s", shorten(self.request.name), loss.reason)

    def _wake(self) -> None:
        for ended in tuple(self._ended):
            ended.finish()

    def _end_trace(self, loss: Loss | None) -> None:
        try:
            trace = (self._traces or []).pop()
        except IndexError:
            return
        trace.ended(loss, self.given_up is _DETACHED)

    # Whether it is still held

    def remaining(self) -> float:
        forks.check()
        # The clock is read after the deadline, and the deadline again if it seems to have
        # passed: a thread may be suspended between any two of these steps.
        hold = self.hold
        left = hold.trusted_until() - clock.now()
        if left <= 0:
            now = clock.now()
            left = hold.trusted_until() - now
            if left <= 0:
                hold.lose()  # so that a renewal that is on its way cannot revive it
        return 0.0 if left <= 0 or self.given_up else left

    def check(self) -> None:
        if not self.remaining():
            raise self.error()

    def loss(self) -> Loss | None:
        """Why the lease ended against the program's will, if it did."""
        hold = self.hold
        return hold.loss or (leaving.loss if (leaving := hold.leaving) else None)

    def forked(self) -> bool:
        forks.check()
        return (loss := self.hold.loss) is not None and loss.kind is LossKind.forked

    def error(self) -> LockLost:
        """What to raise for a lease that has ended."""
        loss = self.loss()
        kind, reason = loss or self.given_up or STALLED
        error = LockLost(self.request.name, reason, kind)
        if kind is LossKind.expired:
            error.__cause__ = self.hold.error
        if self._errors is None:
            self._errors = weakref.WeakSet()
        self._errors.add(error)
        return error

    def has_raised(self, error: BaseException) -> bool:
        """Whether this is the end of this very lease, and not of an earlier one on its name."""
        return isinstance(error, LockLost) and self._errors is not None and error in self._errors

    def report_loss(self, error: BaseException | None) -> None:
        """End a block whose lease was lost. The body's own exception is never replaced."""
        if error is None:
            raise self.error()
        if not (isinstance(error, LockLost) and error.name == self.request.name):
            error.add_note(str(self.error()))

    def lose(self, loss: Loss) -> None:
        self.hold.lose(loss)

    async def wait_ended(self) -> None:
        ended = Leaving()
        self._ended.append(ended)
        try:
            if self.remaining():
                await ended.over(asyncio.get_running_loop())
        finally:
            self._ended.remove(ended)

    async def extend(self) -> None:
        self.check()
        await self.hold.extend()
        self.check()

    # A lease that the program has dropped

    def warn_if_dropped(self, lease: object, place: str) -> None:
        handle = self._handle = _Handle(lease, _Handle.on_dropped)
        handle.state, handle.place = self, sys.intern(place)

    def on_dropped(self, place: str) -> None:
        if self.given_up or sys.is_finalizing() or not self.remaining():
            return
        is_closed = self.hold.loop.is_closed()
        log.warning(
            "the lease on lock %r, taken at %s, was dropped without release(); %s",
            shorten(self.request.name),
            place,
            "its event loop has closed, so it is released" if is_closed else "it is still renewed",
        )
        if is_closed and self._give_up(_RELEASED):
            self.let_go()

    # Its end

    def leave(self, body: Body) -> bool:
        """A block exits. Returns whether the caller must now release, as the last to leave."""
        self.bodies.remove(body)
        if self.bodies:
            self.remaining()  # which finds a deadline that has passed
            return False
        return self.hold.leaving is None and self._give_up(_RELEASED)

    def _give_up(self, how: Loss, is_own: IsOwn | None = None) -> bool:
        """Returns whether the key may go. If it may not, others' blocks are running under the
        lease. They have lost it, and the last of them to exit will let go."""
        self.remaining()  # which finds a deadline that has passed
        self.given_up = how
        if self._ended:
            self._wake()
        if not self.bodies or (is_own is not None and all(map(is_own, tuple(self.bodies)))):
            return True
        self.hold.lose(_BY_ANOTHER)
        self._interrupt(_BY_ANOTHER)
        return False

    def let_go(self, loop: Loop | None = None) -> Leaving:
        """Start the release of a lease that is given up: on `loop`, which is the running one, or
        else in the background."""
        leaving = self.hold.leave(True, loop)
        leaving.on_over(self._on_released)
        return leaving

    def _on_released(self) -> None:
        hold = self.hold
        if hold.owner is self:
            hold.owner = self._handle = None  # no cycle is left for the garbage collector
            if (leaving := hold.leaving) and leaving.loss is not None and hold.loss is None:
                self._report(leaving.loss)
        if self._traces:
            self._end_trace(self.loss())

    async def release(
        self, hurried: bool = False, loop: Loop | None = None, raises_loss: bool = False
    ) -> None:
        """`let_go` on the running `loop`, and wait to hear of it. A cancel does not stop it."""
        loop, hold = loop or asyncio.get_running_loop(), self.hold
        leaving = hold.leave(True, loop)
        try:
            # After a loss, the time for cleanup is running.
            if hurried or hold.loss is not None:
                await leaving.briefly()
            else:
                await leaving.over(loop)
        except asyncio.CancelledError:
            await leaving.briefly()
            raise
        finally:
            if leaving.is_over:
                self._on_released()
            else:
                leaving.on_over(self._on_released)
        if raises_loss and (hold.loss or leaving.loss):
            raise self.error()

    async def raise_loss(self) -> None:
        if self.loss() is not None:
            raise self.error()

    async def give_back(self) -> None:
        """Release a lease that no block runs under, and that its caller will not use."""
        if self.given_up is None and not self.bodies and self._give_up(_RELEASED):
            await self.release()

    async def release_on_request(self, is_own: IsOwn) -> None:
        """`Lease.release`, for a caller whose blocks may not be the only ones."""
        if self.given_up is not None:
            return
        was_lost = not self.remaining()
        if self._give_up(_RELEASED, is_own):
            await self.release()
            was_lost = self.loss() is not None
        if was_lost:
            raise self.error()

    def wind_down(self, how: Loss) -> None:
        """End the lease as its users see it. The hold is renewed until something lets go."""
        self.given_up = how
        if self._ended:
            self._wake()

    async def detach(self, ttl: Seconds | None, is_own: IsOwn) -> str:
        request = self.request
        request.check_hand_over()
        life = request.terms.ttl if ttl is None else seconds("ttl", ttl, timing.SHORTEST_TTL)
        check_ttl(life, request.backend.longest_ttl)
        if self.remaining() and not all(map(is_own, tuple(self.bodies))):
            raise RuntimeError(
                f"the lease on {shorten(request.name)!r} cannot be detached while another task's"
                " block, or another thread's, runs on it"
            )
        if not (self.remaining() and self._give_up(_DETACHED, is_own)):
            await self.give_back()
            raise self.error()
        try:
            return await request.backend.detach(self.hold, life)
        except BaseException:
            self.given_up = _RELEASED
            raise
        finally:
            self._on_released()


waiting: dict[object, tuple[Loop, Request]] = {}  # the acquires that are under way


async def obtain(
    request: Request,
    terms: Terms,
    task_name: str,
    ticket: str | None = None,
    loop: Loop | None = None,
) -> LeaseState:
    """Acquire, or with a ticket resume. Leaves nothing behind if it raises.

    A caller that knows the running `loop` saves a system call before Python 3.12.
    """
    trace = telemetry.waiting(request.kind, request.name, terms.label)
    loop, key = loop or asyncio.get_running_loop(), object()
    try:
        waiting[key] = loop, request
        if ticket is None:
            hold = await request.take(terms, task_name, loop)
        else:
            hold = await request.backend.resume(request.name, terms, task_name, ticket)
    except BaseException as error:
        if trace is not None:
            trace.failed(error)
        raise
    finally:
        del waiting[key]
    if trace is not None:
        trace.granted(hold.fence)
    return LeaseState(request, hold, trace)


def check_ticket(request: Request, ticket: str | bytes) -> str:
    """A job queue, or Redis itself, may give it back as bytes."""
    request.check_hand_over()
    if isinstance(ticket, bytes):
        return ticket.decode(errors="replace")
    if not isinstance(ticket, str):
        raise TypeError(f"ticket must be the str from detach(), not {type(ticket).__name__}")
    return ticket


def calling_place() -> str:
    """The nearest line of the program's own that led here."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _PLUMBING:
            return f"{frame.f_code.co_filename}:{frame.f_lineno}"
        frame = frame.f_back
    return "an unknown place"


_PLUMBING = frozenset({"asynclock", "asyncio", "contextlib"})

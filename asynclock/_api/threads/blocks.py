"""The `with` blocks that are open, by thread. Under gevent, a greenlet counts as a thread.

A signal handler may raise in the thread at any point. So a new lease is joined by its block as it
is granted, on the background loop, and every block leaves its lease there. The thread may ask for
`leave` at any point and any number of times, and it does so whenever anything is raised in it.

Code is *inside* a block if it runs in the thread that entered it, and in the context that it was
entered in, or a copy of that. A pool's thread may enter a block for one request and then serve
another, which has a context of its own. On a thread that runs an event loop, it must also be in the
same task, since a child task has a copy of its parent's context.

The end of a thread says nothing about a block that it has left open, which another thread may be
carrying on with. The lease is kept and renewed, and a warning says so.
"""

import sys
import threading
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from itertools import count
from typing import Any
from weakref import WeakKeyDictionary, ref

from ..._core import background
from ..._core.errors import shorten
from ..._core.os_threads import Wakeup
from ..._core.telemetry import Trace, log
from ..blocks import running_loop, running_task
from ..exits import Manager, Pairing, claim_exit, entered_by_hand, offer, refuse_exit
from ..lease_state import LeaseState
from ..request import OnLost
from .calls import is_on_background, wait_for_background


class Caller:
    """A thread. It is collected when the thread ends."""

    _numbers = count(1)

    def __init__(self) -> None:
        self._number = next(self._numbers)
        self._blocks: list[Block] = []

    @property
    def name(self) -> str:
        """Threads may share a name, and a deadlock report must tell them apart."""
        return f"{threading.current_thread().name} #{self._number}"

    def add(self, block: "Block") -> None:
        self._blocks = [*self.open_blocks(), block]

    def open_blocks(self) -> list["Block"]:
        return [block for block in self._blocks if block.is_open]

    def blocks_around(self) -> list["Block"]:
        """Those that the running code is inside, outermost first."""
        return [
            block
            for block in self._blocks
            if block.is_open and block in _entered.get() and block.task in (None, running_task())
        ]

    def __del__(self) -> None:
        for block in self._blocks:
            if block.is_by_hand:
                block.warn("the thread that entered its block ended without leaving it")


_entered: ContextVar[tuple["Block", ...]] = ContextVar("asynclock blocks", default=())
_threads = threading.local()
_greenlets: WeakKeyDictionary[object, dict[str, Caller]] = WeakKeyDictionary()


def current_caller() -> Caller:
    # The greenlet is asked for at each use. If gevent patches after this import, `_threads` is
    # shared by all greenlets, which would then share each other's reentrant locks.
    greenlet: Any = sys.modules.get("greenlet")
    running = greenlet.getcurrent() if hasattr(greenlet, "getcurrent") else None
    is_green = running is not None and running.parent is not None
    ours = _greenlets.setdefault(running, {}) if is_green else vars(_threads)
    if "caller" not in ours:
        ours["caller"] = Caller()
    caller: Caller = ours["caller"]
    return caller


class ThreadPairing(Pairing):
    """A signal can raise on the first instruction of an exit, where no `try` covers it. So the
    statement is given a wrapper that no frame of ours refers to. It drops that whether or not the
    exit has run, and that ends the block."""

    __slots__ = ("wrapper",)

    wrapper: ref[object]

    @classmethod
    def look_up(cls, manager: Any, owner: type) -> object:
        pairing = cls()
        pairing.manager, pairing.owner, pairing.on_offer, pairing.block = manager, owner, True, None
        wrapper = partial(pairing.exit) if manager is None else partial(pairing.exit, manager)
        pairing.wrapper = ref(wrapper)
        offer.set(ref(pairing))
        return wrapper

    def exit(
        self, manager: Manager, kind: object, error: BaseException | None, traceback: object
    ) -> None:
        block: Block = self.block or _entry_by_hand(manager)
        block.exit()
        self.unbind()
        if block.state.loss() is not None and not sys.is_finalizing():
            block.state.report_loss(error)


class Block:
    """One entry into a lock or a lease. It is made before the wait, so that it can be abandoned."""

    state: LeaseState
    lease: object

    def __init__(self) -> None:
        self.is_open = False  # as its thread sees it
        self.task = running_task()
        self._on_lost: OnLost | None = None
        self._background = background.current()
        self._span: tuple[Trace, object] | None = None
        self._thread = threading.current_thread()
        self._listed_in: list[Block] | None = None

    def pair(self, manager: Manager) -> Pairing | None:
        """Take the exit that is on offer, if there is one. The block must not keep the result.

        An entry that fails unbinds it, since a signal's exception would be lost in its callback.
        """
        pairing, by_hand = claim_exit(manager, ThreadPairing), entered_by_hand(manager)
        wrapper = None if pairing is None else pairing.wrapper()
        # The offer may be meant for an earlier entry by hand, as after `stack.push(lock)`.
        if pairing is None or wrapper is None or (by_hand and set(by_hand) & set(_entered.get())):
            self._listed_in = by_hand
            return None
        pairing.bind(self, wrapper)
        return pairing

    @property
    def is_by_hand(self) -> bool:
        return self._listed_in is not None

    def join(self, state: LeaseState) -> None:
        """From now on, only this block lets go of the hold."""
        self.state = state
        state.bodies.append(self)

    def listen(self, on_lost: OnLost | None) -> None:
        """Add a reentrant lock's own `on_lost`, for the length of this block."""
        listeners = self.state.listeners
        if on_lost is not None and on_lost not in listeners and self.state.remaining():
            self._on_lost = on_lost
            listeners.append(on_lost)

    def begin(self, lease: object, caller: Caller) -> None:
        self.lease, self.is_open = lease, True
        _entered.set((*caller.blocks_around(), self))
        caller.add(self)
        if self._listed_in is not None:
            self._listed_in.append(self)
        if (trace := self.state.trace) is not None:
            self._span = (trace, trace.entered())

    def interrupt(self) -> None:
        """A thread is not interrupted. The lease calls `on_lost`."""

    def ends_with(self, loop: object) -> bool:
        return False

    def runs_during_exit(self) -> bool:
        """Even if that thread has ended, a daemon thread may be carrying on with its block."""
        return self._thread is not threading.main_thread()

    def exit(self) -> None:
        """The garbage collector may call this, by closing a generator: on the background thread,
        or once that has stopped. Neither is a place to wait for it."""
        if sys.is_finalizing():
            return
        try:
            self._close()
            span, self._span = self._span, None
            if span and self._thread is threading.current_thread() and self in _entered.get():
                span[0].exited(span[1])
            if is_on_background() or self._background is not background.current():
                return self.abandon()
            with suppress(RuntimeError), Wakeup() as wakeup:  # with no thread, the lease expires
                self._background.post(partial(self.leave, wakeup))
                wait_for_background(wakeup)
        except BaseException:
            self.abandon()
            raise

    def abandon(self) -> None:
        """Leave without waiting. Safe from any thread. A forked child leaves its parent's alone."""
        self._close()
        if self._background is background.current() and not sys.is_finalizing():
            with suppress(RuntimeError):  # with no thread, the lease expires
                self._background.post(self.leave)

    def statement_ended(self, _: object) -> None:
        self.abandon()

    def stack_dropped(self, _: object) -> None:
        self.warn("the exit stack that has its block was dropped without being closed")

    def warn(self, reason: str) -> None:
        if self.is_open and not sys.is_finalizing() and self.state.remaining():
            log.warning(
                "lock %r is kept and renewed, although %s. It is released when the block exits or"
                " the lease is released. Pass a lock between threads as `lease = lock.acquire()`",
                shorten(self.state.request.name),
                reason,
            )

    def _close(self) -> None:
        self.is_open = False
        if self._listed_in is not None and self in self._listed_in:
            self._listed_in.remove(self)

    def leave(self, wakeup: Wakeup | None = None) -> None:
        """On the background loop. `wakeup` is set when there is no more to wait for."""
        self.lease, leaving = None, None
        try:
            if hasattr(self, "state") and self in (state := self.state).bodies:
                if self._on_lost is not None:
                    with suppress(ValueError):  # it has been told
                        state.listeners.remove(self._on_lost)
                if state.leave(self):
                    leaving = state.let_go(running_loop())
        finally:
            if wakeup is not None and leaving is not None:
                leaving.on_over(wakeup.set)
            elif wakeup is not None:
                wakeup.set()


def _entry_by_hand(manager: Manager) -> Block:
    """The latest that the running code is inside, or else the only one."""
    blocks: list[Block] = entered_by_hand(manager)[:]
    around = current_caller().blocks_around()
    found = [block for block in blocks if block in around] or (blocks if len(blocks) == 1 else [])
    if not found:
        refuse_exit(manager, "threads", "an ExitStack or `lease = lock.acquire()`")
    return found[-1]

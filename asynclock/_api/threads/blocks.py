"""The `with` blocks that are open, by thread. Under gevent, a greenlet counts as a thread."""

import asyncio
import sys
import threading
from contextvars import ContextVar
from functools import partial
from itertools import count
from sys import _getframe
from typing import Any
from weakref import WeakKeyDictionary, ref

from ..._core import background
from ..._core.errors import Loss, LossKind
from ..._core.hold import LEAVING, STALLED
from ..._core.os_threads import Wakeup
from ..._core.telemetry import Trace
from ..exits import Exit, ExitMethod
from ..lease_state import LeaseState
from .calls import is_on_background
from .messenger import OnLost, messenger_of

_THREAD_ENDED = Loss(
    LossKind.released, "the thread that entered its block ended without leaving it"
)


class Caller:
    """A thread. It is collected when the thread ends."""

    _numbers = count(1)

    def __init__(self) -> None:
        self._number = next(self._numbers)
        self.blocks: list[Block] = []

    @property
    def name(self) -> str:
        """Threads may share a name, and a deadlock report must tell them apart."""
        return f"{threading.current_thread().name} #{self._number}"

    def open_blocks(self) -> list["Block"]:
        self.blocks = [block for block in self.blocks if block.open]
        return self.blocks

    def blocks_around(self) -> list["Block"]:
        """Those that the running code is inside. A pool's thread may have entered others, for
        requests that it is no longer serving, and each of those has a context of its own."""
        return [block for block in self.open_blocks() if block in _entered.get()]

    def __del__(self) -> None:
        for block in self.blocks:
            if block.watch is None:
                block.abandon(_THREAD_ENDED)


_entered: ContextVar[tuple["Block", ...]] = ContextVar("asynclock blocks", default=())
_threads = threading.local()
_greenlets: WeakKeyDictionary[object, dict[str, Caller]] = WeakKeyDictionary()
_entered_by_hand: WeakKeyDictionary[object, list["Block"]] = WeakKeyDictionary()


def current_caller() -> Caller:
    # Asked at each use: if gevent patches after this import, `_threads` is shared by greenlets,
    # which would then share each other's reentrant locks.
    greenlet = sys.modules.get("greenlet")
    running = greenlet.getcurrent() if hasattr(greenlet, "getcurrent") else None  # type: ignore[union-attr]
    ours = (
        vars(_threads)
        if running is None or running.parent is None
        else _greenlets.setdefault(running, {})
    )
    if "caller" not in ours:
        ours["caller"] = Caller()
    caller: Caller = ours["caller"]
    return caller


class Block:
    """Invariant: `leave` may be asked for at any point, and any number of times."""

    state: LeaseState
    lease: object

    def __init__(self, manager: object, paired: "ThreadExit | None") -> None:
        self.open = False  # as its thread sees it
        self._on_lost: OnLost | None = None
        self.watch: ref[object] | None = None
        self._manager = manager
        self._background = background.current()
        self._span: tuple[Trace, object] | None = None
        self._thread = threading.current_thread()
        if paired is not None:
            paired.block = self
            self.watch = ref(paired.wrapper(), lambda _: self.abandon(None))

    def join(self, state: LeaseState) -> None:
        """From now on, only this block lets go of the hold."""
        self.state = state
        state.bodies.append(self)

    def begin(self, lease: object, caller: Caller) -> None:
        self.lease, self.open = lease, True
        _entered.set((*caller.blocks_around(), self))
        caller.blocks.append(self)
        if self.watch is None:
            _entered_by_hand.setdefault(self._manager, []).append(self)
        self._manager = None
        if (trace := self.state.trace) is not None:
            self._span = (trace, trace.entered())

    def listen(self, on_lost: OnLost | None) -> None:
        """Add a reentrant lock's own `on_lost`, for the length of this block."""
        listeners = messenger_of(self.state).listeners
        if on_lost is not None and on_lost not in listeners and self.state.remaining():
            self._on_lost = on_lost
            listeners.append(on_lost)

    def interrupt(self) -> None:
        """A thread is not interrupted. The messenger calls `on_lost`."""

    def runs_during_exit(self) -> bool:
        # Not `is_alive`, which is false after an interrupted join before Python 3.13.
        return self._thread is not threading.main_thread() and self._thread in threading.enumerate()

    def exit(self, error: BaseException | None) -> None:
        """The garbage collector may call this, by closing a generator: on the background thread,
        or once that has stopped. Neither is a place to wait for it."""
        if sys.is_finalizing():
            return
        try:
            span, self._span = self._span, None
            if span and self._thread is threading.current_thread() and self in _entered.get():
                span[0].exited(span[1])
            if is_on_background():
                return self.abandon(None)
            with Wakeup() as wakeup:
                background.current().post(partial(self.leave, None, wakeup))
                wakeup.wait()
        except BaseException:
            self.abandon(None)
            raise
        if self.state.loss() is not None:
            self.state.report_loss(error)

    def abandon(self, loss: Loss | None) -> None:
        """Leave without waiting. The garbage collector calls this, on any thread."""
        if self._background is background.current() and not sys.is_finalizing():
            self.open = False
            self._background.post(partial(self.leave, loss))
            self.watch = None  # a signal's exception would be lost in its callback

    def leave(self, loss: Loss | None = None, wakeup: Wakeup | None = None) -> None:
        """On the background loop. `wakeup` is set when there is no more to wait for."""
        self.open = False
        self.watch = self.lease = None
        try:
            if self._let_go(loss) and not self.state.hold.settled:
                messenger_of(self.state).on_settled, wakeup = wakeup, None
        finally:
            if wakeup is not None:
                wakeup.set()

    def _let_go(self, loss: Loss | None) -> bool:
        """Returns whether that has started a release."""
        if not hasattr(self, "state") or self not in (state := self.state).bodies:
            return False
        state.bodies.remove(self)
        if self._on_lost in (listeners := messenger_of(state).listeners):
            listeners.remove(self._on_lost)
        if state.bodies:
            if not state.remaining() and not state.given_up:
                state.lose(state.loss() or STALLED)
        elif state.hold.loop is not asyncio.get_running_loop():  # lost long ago, or a parent's
            if state.given_up is None:
                state.let_go_from_outside()
        elif state.hold.state is not LEAVING:
            if loss is not None:
                state.lose(loss)
            state.let_go()
            return True
        return False


class ThreadExit(Exit):
    __slots__ = ("wrapper",)

    wrapper: ref[Any]

    def __call__(self, *details: Any) -> None:
        block: Block | None = self.block
        if block is None:
            block = _match_by_thread(details[0] if self.manager is None else self.manager)
        self.block = None
        block.exit(details[-2])


class ThreadExitMethod(ExitMethod):
    """A signal can raise on the first instruction of an exit, where no `try` covers it. So the
    `with` statement is given a wrapper that no frame of ours refers to, and the block ends when
    the statement drops that, whether or not the exit ran."""

    def __init__(self) -> None:
        super().__init__(ThreadExit)

    def __get__(self, manager: object, owner: type | None = None) -> Any:
        made: Any = super().__get__(manager)
        made.frame_id, made.code = id(_getframe(1)), _getframe(1).f_code
        wrapper = partial(made)
        made.wrapper = ref(wrapper)
        return wrapper


def _match_by_thread(manager: object) -> Block:
    """The entry that an exit by hand ends: the latest around it, or else the only one."""
    blocks, ours = _entered_by_hand.get(manager, []), current_caller().blocks_around()
    found = [block for block in blocks if block in ours] or (blocks if len(blocks) == 1 else [])
    if not found:
        raise RuntimeError(
            f"cannot tell which entry into {manager!r} this exit ends. To pass a lock between"
            " threads, use an ExitStack or `lease = lock.acquire()`"
        )
    block = found[-1]
    blocks.remove(block)
    return block

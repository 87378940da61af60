"""The `with` blocks that are open, by thread. Under gevent, a greenlet counts as a thread."""

import asyncio
import sys
import threading
from collections.abc import Callable
from functools import partial
from itertools import count
from sys import _getframe
from typing import Any
from weakref import WeakKeyDictionary, ref

from ..._core import background, timing
from ..._core.errors import LockLost, Loss, LossKind, shorten
from ..._core.hold import LEAVING, STALLED
from ..._core.os_threads import start_thread
from ..._core.telemetry import Trace, log
from ..exits import Exit, ExitMethod
from ..lease_state import LeaseState
from .calls import call

OnLost = Callable[[LockLost], object]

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

    def __del__(self) -> None:
        for block in self.blocks:
            if block.watch is None:
                block.abandon(_THREAD_ENDED)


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
        self._thread = threading.get_ident()
        if paired is not None:
            paired.block = self
            self.watch = ref(paired.wrapper(), lambda _: self.abandon(None))

    def join(self, state: LeaseState) -> None:
        """From now on, only this block lets go of the hold."""
        self.state = state
        state.bodies.append(self)

    def begin(self, lease: object, caller: Caller) -> None:
        self.lease, self.open = lease, True
        caller.open_blocks().append(self)
        if self.watch is None:
            _entered_by_hand.setdefault(self._manager, []).append(self)
        self._manager = None
        if (trace := self.state.trace) is not None:
            self._span = (trace, trace.entered())

    def listen(self, on_lost: OnLost | None) -> None:
        """Add a reentrant lock's own `on_lost`, for the length of this block."""
        if on_lost not in self.state.listeners and on_lost is not None:
            self._on_lost = on_lost
            self.state.listeners += (on_lost,)

    def interrupt(self) -> None:
        """A thread is not interrupted. `attend` calls `on_lost`."""

    def exit(self, error: BaseException | None) -> None:
        try:
            if self._span is not None and self._thread == threading.get_ident():
                self._span[0].exited(self._span[1])
            call(self.leave, cancellable=False)
        except BaseException:
            self.abandon(None)
            raise
        if self.state.loss() is not None:
            self.state.report_loss(error)

    def abandon(self, loss: Loss | None) -> None:
        """Leave without waiting. The garbage collector calls this, on any thread."""
        if self._background is background.current() and not sys.is_finalizing():
            self.open = False
            self._background.spawn(partial(self.leave, loss))

    async def leave(self, loss: Loss | None = None) -> None:
        self.open = False
        self.watch = self.lease = None
        state: LeaseState | None = vars(self).get("state")
        if state is None or self not in state.bodies:
            return
        state.bodies.remove(self)
        if state.bodies and state.remaining():
            state.listeners = tuple(each for each in state.listeners if each is not self._on_lost)
        if state.bodies:
            if not state.remaining() and not state.given_up:
                state.lose(state.loss() or STALLED)
        elif state.hold.state is not LEAVING:
            if loss is not None:
                state.lose(loss)
            await state.release()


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
    """The entry that an exit by hand ends: this thread's latest, or else the only one."""
    blocks, ours = _entered_by_hand.get(manager, []), current_caller().blocks
    found = [block for block in blocks if block in ours] or (blocks if len(blocks) == 1 else [])
    if not found:
        raise RuntimeError(
            f"cannot tell which entry into {manager!r} this exit ends. To pass a lock between"
            " threads, use an ExitStack or `lease = lock.acquire()`"
        )
    block = found[-1]
    blocks.remove(block)
    return block


async def attend(state: LeaseState) -> None:
    """Keep the background loop running for as long as a lease needs it."""
    await state.wait_ended()
    if state.loss() is not None or (state.given_up and state.hold.state is not LEAVING):
        for on_lost in state.listeners:
            # On a thread of its own, where it may block or take locks and delay no renewal.
            start_thread(partial(_tell, on_lost, state), "asynclock on_lost")
    while state.bodies and state.hold.state is not LEAVING:
        await asyncio.sleep(timing.POLL)


def _tell(on_lost: OnLost, state: LeaseState) -> None:
    try:
        on_lost(state.error())
    except Exception:
        log.warning("on_lost of lock %r failed", shorten(state.request.name), exc_info=True)

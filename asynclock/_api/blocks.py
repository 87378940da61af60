"""The `async with` blocks that are open, and whose code a loss must stop.

A block is open from its entry until its own exit runs, and `exits` sees to it that this is the
right one. All that time it is among the bodies of its lease, so nothing else lets go of the lock.

A loss cancels the task that entered the block. If the block is inside an asynchronous generator
that some task is in the middle of, it cancels that task instead, and `generators` finds it. A loss
may be announced on any thread, so the block first goes over to its own event loop. Apart from that,
a block is touched only by its loop, and by whoever drops its exit once the loop has closed.

An `async with` statement in a coroutine ends before its task does. Any other block can outlive its
task: one in a generator, on an exit stack, or entered by hand. The end of the task then says
nothing about the body, which may go on in another task. So the lease is kept and renewed, and a
warning says so.
"""

import asyncio
import sys
from collections.abc import Coroutine
from contextlib import suppress
from contextvars import Context
from functools import partial
from typing import Any
from weakref import ref

from .._core.errors import shorten
from .._core.telemetry import Trace, log
from . import generators as generator_watch
from . import task_inspection
from .cancellation import Guard, cancels_since, guard_of, guards
from .exits import Manager, Pairing, entered_by_hand, offer, refuse_exit
from .generators import Generators
from .lease_state import LeaseState
from .task_inspection import AsyncGen, Task

_WARN_AFTER = 1.0  # by then asyncio has closed a generator that was dropped with its task

blocks_of: dict[Task, list["Block"]] = {}  # by the task that entered them, while that runs
blocks_in: dict[ref[AsyncGen], list["Block"]] = {}  # by each generator that they are inside


class TaskPairing(Pairing):
    """It is itself the exit that the lookup returns."""

    __slots__ = ("is_confined", "task")

    def __init__(self, manager: object, owner: type) -> None:
        self.manager = manager
        self.owner = owner
        self.on_offer = True
        self.block = None
        try:
            self.task = asyncio.current_task()
        except RuntimeError:  # no event loop is running
            self.task = None
        # Whether it is a statement in a coroutine, which ends before its task does.
        self.is_confined = manager is not None and task_inspection.is_coroutine_frame(2)
        # No `async with` stands in a plain function. One that looks the exit up means to keep it,
        # perhaps for many entries, so it must not be tied to the next one.
        if self.is_confined or manager is None or task_inspection.may_await(2):
            offer.set(ref(self))

    def may_be_for(self, by_hand: list["Block"]) -> bool:
        """Whether it may have been looked up for one of these earlier entries, as it is by
        `stack.push_async_exit(lock)`. The next entry must not take it then."""
        return self.task is None or self.task.done() or self.task in [b.task for b in by_hand]

    def __call__(self, *details: Any) -> Coroutine[Any, Any, None]:
        block: Block = self.block or _take_entry_by_hand(
            details[0] if self.manager is None else self.manager
        )
        self.on_offer, self.block, self._watch = False, None, None
        return block.exit(details[-2])


class Entering:
    """Where an entry stands in the program. It is made as `__aenter__` is called, and not when
    that is awaited, because a subclass may have `wait_for` await it in a task of its own."""

    __slots__ = ("generators", "manager", "pairing", "task")

    def __init__(self, manager: Manager, pairing: TaskPairing | None) -> None:
        by_hand = entered_by_hand(manager)
        if pairing is not None and by_hand and pairing.may_be_for(by_hand):
            pairing = None
        self.manager, self.pairing = manager, pairing
        self.task = running_task() if pairing is None else pairing.task
        self.generators: Generators = ()

    @property
    def is_confined(self) -> bool:
        return self.pairing is not None and self.pairing.is_confined


class Block:
    """One entry into a lock or a lease. It begins as a statement in a coroutine, which is the usual
    kind, and `place` makes it any other.

    Attributes:
        task: The task that entered it, until either of them ends.
        generators: Those that it is inside. They may be streams or context managers.
    """

    __slots__ = (
        "_cancels", "_cancels_before", "_guards", "_is_confined", "_span", "_watch", "generators",
        "is_open", "lease", "loop", "state", "task",
    )  # fmt: skip

    def __init__(
        self, state: LeaseState, lease: object, task: Task, cancels: bool, inside: Generators = ()
    ) -> None:
        self.state = state
        self.lease = lease
        self.task: Task | None = task
        self.loop = task.get_loop()
        self.generators = inside
        self.is_open = self._is_confined = True
        self._cancels = cancels
        self._guards: tuple[Guard, ...] = ()
        self._watch: generator_watch.Watch | None = None
        self._span: tuple[Trace, object] | None = None
        self._cancels_before = task.cancelling() - (guards[task].sent if task in guards else 0)
        state.bodies.append(self)
        if state.given_up is not None or state.hold.loss is not None:
            # Another thread has just ended the lease, and may have missed this block.
            self.is_open = False
            if state.leave(self):
                state.let_go()
            raise state.error()
        if task in blocks_of:
            blocks_of[task].append(self)
        else:
            blocks_of[task] = [self]
        # A span that was made current in a generator would stay so in its reader.
        if (trace := state.trace) is not None and not inside and task is running_task():
            entry = trace.entered()
            self._span = None if entry is None else (trace, entry)

    def place(self, entering: Entering, task: Task) -> None:
        for weak in self.generators:
            blocks_in.setdefault(weak, []).append(self)
        if entering.pairing is None:
            entered_by_hand(entering.manager).append(self)
        else:
            entering.pairing.bind(self, entering.pairing)
        if not entering.is_confined:
            self._is_confined = False
            task.add_done_callback(self._task_ended, context=Context())

    def is_around(self, task: Task | None) -> bool:
        """Whether the running code, which is that of `task`, is inside this block."""
        running = [each for weak in self.generators if (each := weak()) and each.ag_running]
        if running and task is not None and task.get_loop() is self.loop:
            return generator_watch.is_executing(running[-1])
        return task is self.task

    def runs_during_exit(self) -> bool:
        return self.loop.is_running()

    def ends_with(self, loop: asyncio.AbstractEventLoop) -> bool:
        return loop is self.loop

    # A loss

    def interrupt(self) -> None:
        """Called on any thread."""
        if not self._cancels:
            return
        if running_loop() is self.loop:
            self._stop_body()
        else:
            with suppress(RuntimeError):  # the loop is closed, and so the body has stopped
                self.loop.call_soon_threadsafe(self._stop_body, context=Context())

    def _stop_body(self) -> None:
        if not self.generators:
            self.cancel(None)
        elif self.is_open and self._watch is None:
            self._watch = generator_watch.watch(self)

    def cancel(self, reader: Task | None) -> None:
        """Keep cancelling this reader of its generator, or else its own task, until it exits."""
        task = reader or self.task
        if not self.is_open or task is None or task.done():
            return
        guard = guard_of(task, f"lock {shorten(self.state.request.name)!r} was lost")
        if guard not in self._guards:
            self._guards += (guard,)
            task.add_done_callback(self._forget, context=Context())
            guard.add(self, partial(self._is_news_of_loss, reader is not None))

    def _is_news_of_loss(self, in_reader: bool, error: BaseException) -> bool:
        """Whether a task that is handling this has already begun to leave the block."""
        return self.state.has_raised(error) or (in_reader and isinstance(error, GeneratorExit))

    def _forget(self, task: Task) -> None:
        """A guard refers to its task, whose traceback would keep a dropped generator alive."""
        self._guards = tuple(each for each in self._guards if each.task is not task)

    # The end

    def exit(self, error: BaseException | None) -> Coroutine[Any, Any, None]:
        state, task = self.state, self.task
        if error is not None or self._guards or self._span or not self._is_confined:
            return self._exit(error)
        if task is None or task in guards or len(blocks_of[task]) > 1:
            return self._exit(error)
        # A short cut for the task's only block, where nothing has gone wrong and so there is
        # nothing to undo. The block is gone before the wait, which spares the garbage collector.
        self.is_open, self.task = False, None
        del blocks_of[task]
        return state.release(False, self.loop, True) if state.leave(self) else state.raise_loss()

    async def _exit(self, error: BaseException | None) -> None:
        state, task = self.state, self.task
        is_our_cancel = self._close()
        must_release = state.leave(self)
        if must_release and isinstance(error, GeneratorExit):
            # The garbage collector's way of closing allows no await, and may come in the middle of
            # the loop's own work. After `aclose`, the release goes ahead of the next request.
            state.let_go(self.loop if self._is_in_running_generator() else None)
        elif must_release:
            try:
                # After the loss of an outer block, the time for cleanup is running.
                await state.release(task in guards, self.loop if self._is_confined else None)
            except asyncio.CancelledError:
                # The loss of an outer block does not replace the body's own exception either.
                if not (isinstance(error, Exception) and self._only_guard_cancelled(task)):
                    raise
        if state.loss() is not None:
            # A reader that we cancelled may be closing the generator on its way out.
            is_ours = is_our_cancel and isinstance(error, asyncio.CancelledError | GeneratorExit)
            state.report_loss(None if is_ours else error)

    def _is_in_running_generator(self) -> bool:
        innermost = self.generators[-1]() if self.generators else None
        return (
            innermost is not None
            and generator_watch.is_executing(innermost)
            and running_loop() is self.loop
        )

    def _only_guard_cancelled(self, task: Task | None) -> bool:
        return task in guards and 0 < cancels_since(task, self._cancels_before) <= guards[task].sent

    def _close(self) -> bool:
        """Returns whether a CancelledError that reaches this exit is ours alone."""
        self.is_open = False
        task = self.task
        if self._span is not None and task is running_task():
            self._span[0].exited(self._span[1])
        if task is not None:
            self._leave_task(task)
            if not self._is_confined:
                task.remove_done_callback(self._task_ended)
        for weak in self.generators:
            _remove(blocks_in, weak, self)
        if self._watch is not None:
            self._watch.remove(self)
        return bool(self._guards) and self._withdraw_cancels(task)

    def _withdraw_cancels(self, entered_by: Task | None) -> bool:
        running = running_task()
        mine = guards.get(running) if running else None
        ended = [guard for guard in self._guards if guard.remove(self)]
        for guard in self._guards:  # or a task that lives on would keep every block that it lost
            guard.task.remove_done_callback(self._forget)
        self._guards = ()
        if running is None or mine is None or mine not in ended or not mine.sent:
            return False
        return cancels_since(running, self._cancels_before if running is entered_by else 0) <= 0

    def _leave_task(self, task: Task) -> None:
        self.task = None
        _remove(blocks_of, task, self)

    # An exit that is late, or will never come

    def _task_ended(self, task: Task) -> None:
        if self.task is task:
            self._leave_task(task)
            # To run each step of a generator in a task of its own is usual, so that gets longer.
            is_usual = self.generators and not task.cancelled()
            delay = max(self.state.request.terms.ttl if is_usual else 0, _WARN_AFTER)
            reason = "the task that entered its block ended without leaving it"
            self.loop.call_later(delay, self._warn, reason, context=Context())

    def stack_dropped(self, _: object) -> None:
        self._warn("the exit stack that has its block was dropped without being closed")

    def _warn(self, reason: str) -> None:
        if self.is_open and not sys.is_finalizing() and self.state.remaining():
            log.warning(
                "lock %r is kept and renewed, although %s. It is released when the block exits or"
                " the lease is released. Close a generator with contextlib.aclosing, and pass a"
                " lock between tasks as `lease = await lock.acquire()`",
                shorten(self.state.request.name),
                reason,
            )

    def statement_ended(self, _: object) -> None:
        """As when a generator is dropped after its event loop has closed, or when a subclass's
        `__aenter__` fails after ours has succeeded. No body can run under this block any more."""
        if sys.is_finalizing() or self.state.forked():
            return
        try:
            self.loop.call_soon_threadsafe(self._abandon, context=Context())
        except RuntimeError:  # the loop is closed
            self._abandon()

    def _abandon(self) -> None:
        if self.is_open:
            self._close()
            if self.state.leave(self):
                self.state.let_go()


def _take_entry_by_hand(manager: Manager) -> Block:
    """The only one, or else the latest in the running generator, or else in the running task."""
    blocks: list[Block] = entered_by_hand(manager)
    found = blocks
    if len(blocks) > 1:
        loop, task = running_loop(), running_task()
        innermost = {b: b.generators[-1]() for b in blocks if b.generators and b.loop is loop}
        found = (
            [b for b, inner in innermost.items() if inner and generator_watch.is_executing(inner)]
            or [b for b in blocks if task is not None and b.task is task and not b.generators]
            # A generator that is closed because it was dropped has lost its weak references.
            or [b for b, inner in innermost.items() if inner is None]
        )
    if not found or any(block.generators[-1:] != found[0].generators[-1:] for block in found):
        refuse_exit(manager, "tasks", "an AsyncExitStack or `lease = await lock.acquire()`")
    latest = found[-1]
    blocks.remove(latest)
    return latest


def blocks_around(task: Task, generators: Generators) -> list[Block]:
    """The blocks that code in this task is inside, given the generators that it is in."""
    of_generators = [block for weak in generators for block in blocks_in.get(weak, ())]
    return [*of_generators, *blocks_of.get(task, ())]


def running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


def running_task() -> Task | None:
    try:
        return asyncio.current_task()
    except RuntimeError:
        return None


def current_task() -> Task:
    task = asyncio.current_task()
    if task is None:
        raise RuntimeError("a lock must be used inside an asyncio task")
    return task


def _remove(index: Any, key: object, block: Block) -> None:
    blocks = index[key]
    blocks.remove(block)
    if not blocks:
        del index[key]

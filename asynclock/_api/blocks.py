"""The `async with` blocks that are open, and whose code a loss must stop.

| The block is in                    | A loss stops                                          |
|------------------------------------|-------------------------------------------------------|
| a coroutine                        | its task                                              |
| an exit stack or a context manager | the task that entered it                              |
| a generator that is read for items | the task that is running it. If it stands at a yield, |
|                                    | the task that entered it, and whichever resumes it    |

A block that will never exit is ended as a loss: when its exit is collected, when the task that
entered it fails or is cancelled, and when that task returns unless an exit stack or a generator
can have been passed on.
"""

import asyncio
import sys
from asyncio import _get_running_loop
from collections.abc import Coroutine, Iterator
from contextvars import Context
from inspect import CO_ASYNC_GENERATOR, CO_COROUTINE, CO_GENERATOR
from sys import _getframe
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary

from .._core import timing
from .._core.errors import LockLost, Loss, LossKind, shorten
from .._core.hold import STALLED
from .._core.telemetry import Trace
from . import task_inspection
from .cancellation import Guard, cancels_since, guard_of, guards
from .exits import Exit
from .generator_traps import clear_trap, collect_if_costly, is_at_yield, set_trap
from .lease_state import LeaseState
from .task_inspection import Task

_TASK_ENDED = Loss(LossKind.released, "the task that entered its block ended without leaving it")

blocks_of: dict[Task, list["Block"]] = {}  # by the task that entered them, while that runs
blocks_in: dict[FrameType, list["Block"]] = {}  # by the generator whose body they are in
_entered_by_hand: WeakKeyDictionary[object, list["Block"]] = WeakKeyDictionary()
_unplaced: dict[asyncio.AbstractEventLoop, list["Block"]] = {}  # lost, and their tasks not found


class Block:
    """Invariant: it keeps no generator alive, or one that was dropped would never be closed. So it
    has only the frames of generators that it is inside, and forgets a task that has ended."""

    __slots__ = (
        "_cancels", "_cancels_before", "_guards", "_paired", "_span", "_watched", "generator",
        "lease", "open", "state", "stream", "task",
    )  # fmt: skip

    def __init__(
        self,
        state: LeaseState,
        lease: object,
        manager: object,
        task: Task,
        caller: FrameType,
        paired: Exit | None,
        cancels: bool,
    ) -> None:
        self.state = state
        self.lease = lease
        self.task: Task | None = task
        self.open = True
        self.generator: FrameType | None = None  # the innermost, which may be a context manager
        self.stream: FrameType | None = None  # the innermost that is read for its items
        self._cancels = cancels
        self._guards: tuple[Guard, ...] = ()
        self._span: tuple[Trace, object] | None = None
        self._cancels_before = task.cancelling()
        if guards and task in guards:
            self._cancels_before -= guards[task].sent
        state.bodies.append(self)
        if task in blocks_of:
            blocks_of[task].append(self)
        else:
            blocks_of[task] = [self]
        if paired is None:
            self._paired, self._watched = False, True
            _entered_by_hand.setdefault(manager, []).append(self)
        else:
            paired.block = self
            self._paired = True
            self._watched = paired.manager is None or not caller.f_code.co_flags & CO_COROUTINE
        if self._watched:  # it is no statement in a coroutine, so it may outlive its task
            task.add_done_callback(self._task_ended, context=Context())
            self.generator, self.stream = _generators_around(caller)
            if self.stream is not None:
                blocks_in.setdefault(self.stream, []).append(self)
        if state.trace is not None and self.generator is None:
            self._span = (state.trace, state.trace.entered())

    def is_around_caller(self) -> bool:
        if self.stream is not None:
            return self.stream in _awaiting(_getframe(1))
        return self.task is asyncio.current_task()

    def runs_during_exit(self) -> bool:
        return self._loop().is_running()

    def _loop(self) -> asyncio.AbstractEventLoop:
        return self.state.hold.loop if (task := self.task) is None else task.get_loop()

    # A loss

    def interrupt(self) -> None:
        loop = asyncio.get_running_loop()
        if not self._cancels or (self.task is not None and self.task.get_loop() is not loop):
            return
        self._cancels = False  # once is enough
        if self.stream is None:
            self._cancel(self.task)
            return
        set_trap(self.stream, self, self._resumed)
        if loop not in _unplaced:
            loop.call_soon(_cancel_readers, loop, context=Context())
        _unplaced.setdefault(loop, []).append(self)

    def poll_for_loss(self) -> None:
        """For a block on another event loop than its hold, which is not told."""
        if not self.open or self.state.given_up:
            return
        if self.state.remaining():
            loop = asyncio.get_running_loop()
            loop.call_later(timing.POLL, self.poll_for_loss, context=Context())
        else:
            self.state.notice(self.state.loss() or STALLED)
            self.interrupt()

    def cancel_reader(self, reader: Task | None) -> None:
        if self.open and not self._guards:
            self._cancel(reader or self.task)

    def _resumed(self) -> LockLost:
        if _get_running_loop() is not None:
            self._cancel(asyncio.current_task(), raised=True)
        return self.state.error()

    def _cancel(self, task: Task | None, raised: bool = False) -> None:
        if task is not None and not task.done() and (guard := guard_of(task)) not in self._guards:
            self._guards += (guard,)
            task.add_done_callback(lambda _: self._forget(guard), context=Context())
            guard.add(self, f"lock {shorten(self.state.request.name)!r} was lost", raised)

    def _forget(self, guard: Guard) -> None:
        self._guards = tuple(each for each in self._guards if each is not guard)

    # The end

    async def exit(self, error: BaseException | None) -> None:
        state, ours = self.state, False
        hold = state.hold
        if self.open:
            task = self.task
            ours = self._close()
            if state.given_up is not None or state.bodies:
                if state.given_up is None and not state.remaining():
                    state.lose(state.loss() or STALLED)
            elif isinstance(error, GeneratorExit):
                self._let_go()  # the garbage collector's way of closing allows no await
            else:
                # After an outer block's loss, the time for cleanup is running.
                hurried = guards and task in guards
                within = timing.HURRIED_RELEASE_WAIT if hurried else timing.RELEASE_WAIT
                # A statement in a coroutine ends in the task that began it.
                loop = None if self._watched or task is None else task.get_loop()
                try:
                    await state.release(within, loop)
                except asyncio.CancelledError:
                    # An outer loss does not replace the body's own exception either.
                    if not (isinstance(error, Exception) and self._only_guard_cancelled(task)):
                        raise
        if state.noticed or hold.known_loss() is not None:
            # A reader that we cancelled may be closing the generator on its way out.
            is_our_cancel = ours and isinstance(error, asyncio.CancelledError | GeneratorExit)
            state.report_loss(None if is_our_cancel else error)

    def _only_guard_cancelled(self, task: Task | None) -> bool:
        return task in guards and 0 < cancels_since(task, self._cancels_before) <= guards[task].sent

    def _close(self) -> bool:
        """Returns whether a CancelledError that reaches this exit is ours alone."""
        self.open = False
        self.state.bodies.remove(self)
        task = self.task
        if self._span is not None and task is _running_task():
            self._span[0].exited(self._span[1])
        if task is not None:
            self.task = None
            if len(blocks := blocks_of.pop(task)) > 1:
                blocks.remove(self)
                blocks_of[task] = blocks
            if self._watched:
                task.remove_done_callback(self._task_ended)
        if self.stream is not None:
            _remove(blocks_in, self.stream, self)
            clear_trap(self.stream, self)
        self.generator = self.stream = None
        if not self._guards:
            return False
        running = _running_task()
        mine = guards.get(running) if running else None
        ended = [guard for guard in self._guards if guard.remove(self)]
        self._guards = ()
        if running is None or mine is None or mine not in ended or not mine.sent:
            return False
        return cancels_since(running, self._cancels_before if running is task else 0) <= 0

    def _let_go(self) -> None:
        if _get_running_loop() is self.state.hold.loop:
            self.state.let_go()
        else:
            self.state.let_go_from_outside()

    def _task_ended(self, task: Task) -> None:
        if self.task is not task:
            return
        self.task = None
        _remove(blocks_of, task, self)
        # A task that returns may have passed its exit stack on. One that fails has not, and its
        # traceback keeps the stack from being collected.
        failed = task.cancelled() or getattr(task, "_exception", None) is not None
        if failed and self.stream is not None:
            # By then a generator that went with the task is being closed.
            task.get_loop().call_later(timing.POLL, self._reader_failed, context=Context())
        elif failed or (self.generator is None and not self._paired):
            self.abandon()

    def _reader_failed(self) -> None:
        """As when a web client vanishes. The block stays open, so that a later read raises."""
        state, stream = self.state, self.stream
        if stream is None or not is_at_yield(stream) or state.given_up:
            return
        if all(isinstance(body, Block) and body.stream is stream for body in state.bodies):
            state.lose(_TASK_ENDED)
            self._let_go()
            collect_if_costly(stream)

    def abandon(self) -> None:
        """End a block that will never exit."""
        if self.open:
            self._close()
            if not self.state.bodies and self.state.given_up is None:
                self.state.lose(_TASK_ENDED)
                self._let_go()

    def exit_collected(self) -> None:
        """Called by the garbage collector, on any thread."""
        loop = self._loop()
        if not self.open or sys.is_finalizing() or self.state.forked():
            return
        if loop.is_closed():
            self.abandon()
        else:
            # A generator that is collected with it is about to be closed, and has its cleanup.
            delay = 0 if self.generator is None else timing.CLEANUP_TIME
            loop.call_soon_threadsafe(loop.call_later, delay, self.abandon, context=Context())


class AsyncExit(Exit):
    __slots__ = ()

    def __call__(self, *details: Any) -> Coroutine[Any, Any, None]:
        block: Block | None = self.block
        if block is None:
            manager = details[0] if self.manager is None else self.manager
            block = _match_by_place(manager, _getframe(1))
        self.block = None
        return block.exit(details[-2])

    def __del__(self) -> None:
        if self.block is not None:
            self.block.exit_collected()


def _match_by_place(manager: object, caller: FrameType) -> Block:
    """The entry that an exit by hand ends: the latest in the same generator, or else in the same
    task, or else the only one. It never guesses, since the wrong body would run on unlocked."""
    blocks = _entered_by_hand.get(manager, [])
    generator, task = _generators_around(caller)[0], _running_task()
    found = (
        [block for block in blocks if generator is not None and block.generator is generator]
        or [block for block in blocks if task and block.task is task and block.generator is None]
        or (blocks if len(blocks) == 1 else [])
    )
    if not found:
        raise RuntimeError(
            f"cannot tell which entry into {manager!r} this exit ends. To pass a lock between"
            " tasks, use an AsyncExitStack or `lease = await lock.acquire()`"
        )
    block = found[-1]
    blocks.remove(block)
    return block


def blocks_around(task: Task) -> list[Block]:
    """The blocks that the running code is inside."""
    blocks = list(blocks_of.get(task, ()))
    if blocks_in:
        for frame in _awaiting(_getframe(1)):
            blocks += blocks_in.get(frame, ())
    return blocks


def _awaiting(frame: FrameType | None) -> Iterator[FrameType]:
    """The running task's coroutines and generators, from `frame` outwards."""
    resumable = CO_COROUTINE | CO_ASYNC_GENERATOR | CO_GENERATOR
    while frame is not None and not frame.f_code.co_flags & (CO_COROUTINE | CO_ASYNC_GENERATOR):
        frame = frame.f_back
    while frame is not None and frame.f_code.co_flags & resumable:
        yield frame
        frame = frame.f_back


def _generators_around(caller: FrameType) -> tuple[FrameType | None, FrameType | None]:
    innermost = None
    for frame in _awaiting(caller):
        if frame.f_code.co_flags & CO_ASYNC_GENERATOR:
            innermost = innermost or frame
            if frame.f_back is None or frame.f_back.f_code.co_name != "__aenter__":
                return innermost, frame
    return innermost, None


def _cancel_readers(loop: asyncio.AbstractEventLoop) -> None:
    """One search of the loop's tasks serves all the generators that an outage has hit."""
    tasks = asyncio.all_tasks(loop) if task_inspection.AVAILABLE else ()
    readers = {frame: task for task in tasks for frame in task_inspection.generator_frames(task)}
    for block in _unplaced.pop(loop):
        block.cancel_reader(readers.get(block.stream))


def _running_task() -> Task | None:
    loop = _get_running_loop()
    return None if loop is None else asyncio.current_task(loop)


def _remove(index: dict[Any, list[Block]], key: object, block: Block) -> None:
    blocks = index[key]
    if len(blocks) == 1:
        del index[key]
    else:
        blocks.remove(block)

"""Turns the loss of a lease into the cancellation of a task.

One cancel is not enough: bodies swallow them, and on Python 3.11 so does `asyncio.wait_for`,
which redis-py uses for every write. Cancelling without pause is too much: it cuts into the
rollback that the first cancel began. So the guard looks at what became of its cancel:

| The task is                                  | The guard                           |
|----------------------------------------------|-------------------------------------|
| waiting for tasks that the cancel reached    | asks the same question of those     |
| in an `except`, `finally` or exit it started | cancels again after CLEANUP_TIME    |
| anywhere else, so it was swallowed           | cancels again now                   |
"""

import asyncio
import weakref
from contextvars import Context
from math import inf

from .._core import clock, timing
from .._core.errors import LockLost
from . import task_inspection
from .task_inspection import Task

_CHECK_EVERY = timing.RECANCEL_WITHIN / 10
# A loop of commands swallows a cancel in most of the event loop's passes, and a timer tends to
# meet the same pass of each command. So a swallowed cancel is followed up in consecutive passes.
_PASSES = 16


class _Message(str):
    """A cancel message that dies with its exception. Where tasks cannot be inspected, one that
    is alive is taken to mean that cleanup is running."""


class Guard:
    """Keeps cancelling one task while it is inside any block whose lease is lost.

    There is one for a task, however many of its leases are lost, so that no loss cuts into the
    cleanup that another started. As with `asyncio.timeout`, the outermost block takes the cancel.
    """

    def __init__(self, task: Task, cleanup_time: float = timing.CLEANUP_TIME) -> None:
        self._task = task
        self._cleanup_time = cleanup_time
        self._blocks: set[object] = set()
        self._text = ""
        self._message: weakref.ref[_Message] | None = None
        self._began = False
        self._cleanup_until = -inf
        self._passes_left = _PASSES
        self._timer: asyncio.Handle | None = None
        self._earlier: list[BaseException] = []  # being handled before the loss, so not cleanup
        # Tasks that a cancel was passed on to. `gather` raises as soon as one of them does, and
        # leaves behind another that swallowed it, which is still the body's work.
        self._reached: dict[Task, None] = {}
        self.sent = 0

    def add(self, block: object, text: str, raised: bool) -> None:
        """`raised` says that the task is being given a LockLost, in place of the first cancel."""
        self._blocks.add(block)
        if self._timer is not None:
            return
        self._text = text
        if raised:
            self._began, self._cleanup_until = True, clock.now() + self._cleanup_time
        # A task that has started an eager one is running too, though it is not the current one.
        is_running = getattr(self._task.get_coro(), "cr_running", False)
        if is_running or asyncio.current_task() is self._task:
            # It might leave the block without awaiting, and a cancel cannot be taken back.
            self._timer = self._task.get_loop().call_soon(self._check, context=Context())
        else:
            self._check()

    def remove(self, block: object) -> bool:
        """Returns whether this was the last block, in which case our cancels are withdrawn."""
        self._blocks.discard(block)
        if self._blocks:
            return False
        self._retire()
        for _ in range(self.sent):
            self._task.uncancel()
        if self._timer is not None and all(task.done() for task in self._reached):
            self._timer.cancel()
        return True

    def _retire(self) -> None:
        if guards.get(self._task) is self:
            del guards[self._task]

    def _check(self) -> None:
        task, overdue = self._task, clock.now() >= self._cleanup_until
        self._reached = {each: None for each in self._reached if not each.done()}
        inside = bool(self._blocks) and not task.done()
        if not inside and (overdue or not self._reached):
            self._retire()
            return
        if not self._began:
            self._began = True
            if task_inspection.AVAILABLE:
                self._earlier = task_inspection.exceptions_handled(task)
                if guards.get(task) is self:
                    is_live = task_inspection.is_being_cancelled(task)
                    _spent[task] = 0 if is_live else task.cancelling()
        if overdue:
            targets = [task]
        elif task_inspection.AVAILABLE:
            targets = self._swallowers([task, *self._reached] if inside else [*self._reached])
        else:
            targets = [] if self._message is not None and self._message() else [task]
        for target in targets:
            self._cancel(target)
        if targets and inside:
            self._cleanup_until = clock.now() + self._cleanup_time
        loop = task.get_loop()
        if self._passes_left and (targets or self._passes_left < _PASSES):
            self._passes_left -= 1
            self._timer = loop.call_soon(self._check, context=Context())
        else:
            self._passes_left = _PASSES
            self._timer = loop.call_later(_CHECK_EVERY, self._check, context=Context())

    def _cancel(self, target: Task) -> None:
        message = _Message(self._text)
        self._message = weakref.ref(message)
        self.sent += target is self._task
        target.cancel(message)
        if task_inspection.AVAILABLE:
            self._follow(target)

    def _follow(self, task: Task) -> list[Task]:
        """Note the tasks that a cancel of `task` has reached, and return those that it awaits."""
        awaited = task_inspection.tasks_awaited(task)
        for each in awaited:
            if each.cancelling() and each not in self._reached and not each.done():
                self._reached[each] = None
                self._follow(each)
        return awaited

    def _swallowers(self, tasks: list[Task]) -> list[Task]:
        return [task for task in tasks if self._has_swallowed(task)]

    def _has_swallowed(self, task: Task) -> bool:
        awaited = self._follow(task)
        cancelled = [each for each in awaited if each.cancelling()]
        if cancelled and (
            not all(each.done() for each in cancelled) or all(each.done() for each in awaited)
        ):
            return False  # they answer for it, and their outcome must not be replaced
        return not task_inspection.is_about_to_raise(task) and not any(
            isinstance(error, asyncio.CancelledError | LockLost)
            and not any(error is earlier for earlier in self._earlier)
            for error in task_inspection.exceptions_handled(task)
        )


guards: dict[Task, Guard] = {}
# The cancels that a task had finished with by its latest loss, and that are still counted. Before
# Python 3.13, a TaskGroup leaves one whenever a child fails while the group waits for it.
_spent: weakref.WeakKeyDictionary[Task, int] = weakref.WeakKeyDictionary()


def cancels_since(task: Task, before: int) -> int:
    """How many cancels are still to be honoured, of those since `cancelling()` was `before`."""
    return task.cancelling() - max(before, _spent.get(task, 0))


def guard_of(task: Task) -> Guard:
    if task not in guards:
        guards[task] = Guard(task)
    return guards[task]


async def stop(task: Task) -> None:
    """Cancel a task of our own until it ends, however it treats a cancel, and wait for that."""
    if not task.done():
        # Not in `guards`: to the blocks inside the task, these cancels come from outside.
        Guard(task, cleanup_time=inf).add(task, "it is being stopped", raised=False)
        await asyncio.wait([task])

"""Turns the loss of a lease into the cancellation of a task.

One cancel is not enough. Bodies swallow them, and on Python 3.11 so does `asyncio.wait_for`, which
redis-py uses for every write. Cancelling without pause is too much, because it cuts into the
rollback that the first cancel began. So a `Guard` looks at what became of its cancel:

| The task is                                  | The guard                           |
|----------------------------------------------|-------------------------------------|
| waiting for tasks that the cancel reached    | asks the same question of those     |
| in an `except`, `finally` or exit it started | cancels again after CLEANUP_TIME    |
| anywhere else, so it was swallowed           | cancels again now                   |

`task_inspection` answers these questions. Where it cannot, there is a plain way: the guard keeps a
weak reference to the message of each cancel, which lives as long as the exception does. While one
is alive, cleanup is taken to be running. That errs only towards patience: a body that swallows a
cancel and keeps the exception gets the next one after CLEANUP_TIME.

The guard counts the cancels that it sends, and takes them back as the block exits. What remains in
`task.cancelling()` came from outside, and stays a cancel instead of becoming `LockLost`.
"""

import asyncio
import weakref
from collections.abc import Callable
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

IsNews = Callable[[BaseException], bool]


class _Message(str):
    """The message of a cancel. A plain `str` cannot be referred to weakly."""


class Guard:
    """Keeps cancelling one task while it is inside any block whose lease is lost.

    There is one for a task, however many of its leases are lost, so that no loss cuts into the
    cleanup that another started. As with `asyncio.timeout`, the outermost block takes the cancel.
    """

    def __init__(self, task: Task, text: str, cleanup_time: float = timing.CLEANUP_TIME) -> None:
        self.task = task
        self._text = text
        self._cleanup_time = cleanup_time
        self._blocks: dict[object, None] = {}
        self._messages: list[weakref.ref[_Message]] = []
        self._cleanup_until = -inf
        self._passes_left = _PASSES
        self._timer: asyncio.Handle | None = None
        # What the task was handling before the loss. It is no sign that our cancel has arrived.
        self._earlier: list[BaseException] = []
        # Tasks that a cancel was passed on to. `gather` raises as soon as one of them does, and
        # leaves behind another that swallowed it, which is still the body's work. Each has the
        # time at which its own cleanup is overdue.
        self._reached: dict[Task, float] = {}
        self.sent = 0

    def add(self, block: object, is_news: IsNews = lambda _: False) -> None:
        """`is_news` says of an exception whether the task has learnt of the loss from it."""
        self._blocks[block] = None
        if self._timer is not None:
            return
        # A task that has started an eager one is running too, though it is not the current one.
        is_running = getattr(self.task.get_coro(), "cr_running", False)
        if is_running or asyncio.current_task() is self.task:
            # It might leave the block without awaiting, and a cancel cannot be taken back.
            self._timer = self.task.get_loop().call_soon(self._begin, is_news, context=Context())
        else:
            self._begin(is_news)

    def remove(self, block: object) -> bool:
        """Returns whether this was the last block, in which case our cancels are withdrawn."""
        self._blocks.pop(block, None)
        if self._blocks:
            return False
        self._retire()
        for _ in range(self.sent):
            self.task.uncancel()
        if self._timer is not None and all(task.done() for task in self._reached):
            self._timer.cancel()
        return True

    def _retire(self) -> None:
        if guards.get(self.task) is self:
            del guards[self.task]

    def _begin(self, is_news: IsNews) -> None:
        task = self.task
        if task_inspection.AVAILABLE and not task.done():
            self._earlier = task_inspection.exceptions_handled(task)
            if any(map(is_news, self._earlier)):
                # `lease.check()` has raised, or the generator is being closed. The cleanup
                # that is running gets its time, as if our cancel had started it.
                self._earlier, self._cleanup_until = [], clock.now() + self._cleanup_time
            if guards.get(task) is self:
                _spent[task] = 0 if task_inspection.is_being_cancelled(task) else task.cancelling()
        self._check()

    def _check(self) -> None:
        task, now = self.task, clock.now()
        overdue = now >= self._cleanup_until
        self._reached = {each: until for each, until in self._reached.items() if not each.done()}
        inside = bool(self._blocks) and not task.done()
        if not inside and (overdue or not self._reached):
            self._retire()
            return
        if overdue:  # A TaskGroup that has cancelled its children passes on no further cancel.
            targets = [task, *(each for each, until in self._reached.items() if now >= until)]
        else:
            watched = [task, *self._reached] if inside else [*self._reached]
            targets = [each for each in watched if self._has_swallowed(each)]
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
        self._messages = [*(each for each in self._messages if each()), weakref.ref(message)]
        self.sent += target is self.task
        target.cancel(message)
        if task_inspection.AVAILABLE:
            self._follow(target)

    def _follow(self, task: Task) -> list[Task]:
        """Note the tasks that a cancel of `task` has reached, and return those that it awaits."""
        awaited = task_inspection.tasks_awaited(task)
        for each in awaited:
            if each.cancelling() and each not in self._reached and not each.done():
                self._reached[each] = clock.now() + self._cleanup_time
                self._follow(each)
        return awaited

    def _has_swallowed(self, task: Task) -> bool:
        no_cancel_is_alive = not any(message() for message in self._messages)
        if not task_inspection.AVAILABLE:
            return no_cancel_is_alive
        awaited = self._follow(task)
        cancelled = [each for each in awaited if each.cancelling()]
        if cancelled and (
            not all(each.done() for each in cancelled) or all(each.done() for each in awaited)
        ):
            # Those tasks are still at it, or this one is about to hear how they ended. Another
            # cancel would replace their outcome, which may be the error of a failed rollback.
            return False
        if task_inspection.is_about_to_raise(task) or self._is_cleaning_up(task):
            return False
        return no_cancel_is_alive or not task_inspection.is_opaque(task)

    def _is_cleaning_up(self, task: Task) -> bool:
        return any(
            isinstance(error, asyncio.CancelledError | LockLost | GeneratorExit)
            and not any(error is earlier for earlier in self._earlier)
            for error in task_inspection.exceptions_handled(task)
        )


guards: dict[Task, Guard] = {}
# How many cancels a task had finished with, but was still counting, at its latest loss. Before
# Python 3.13, a TaskGroup leaves one behind whenever a child fails while the group waits for it.
_spent: weakref.WeakKeyDictionary[Task, int] = weakref.WeakKeyDictionary()


def cancels_since(task: Task, before: int) -> int:
    """How many cancels are still to be honoured, of those since `cancelling()` was `before`."""
    return task.cancelling() - max(before, _spent.get(task, 0))


def guard_of(task: Task, text: str) -> Guard:
    """The task's guard. A new one sends `text` with its cancels."""
    if task not in guards:
        guards[task] = Guard(task, text)
    return guards[task]


async def stop(task: Task) -> None:
    """Cancel a task of our own until it ends, however it treats a cancel, and wait for that."""
    if not task.done():
        # It is not in `guards`: to the blocks inside the task, these cancels come from outside.
        Guard(task, "it is being stopped", cleanup_time=inf).add(task)
        await asyncio.wait([task])

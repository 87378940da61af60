"""How a thread waits for work on the background loop.

A signal handler may raise in the waiting thread at any point: Ctrl-C, or Celery's soft time limit.
So that thread changes nothing itself. It only posts jobs, and whatever point it had reached,
`Call.abandon` is right.
"""

import asyncio
import sys
from asyncio import _get_running_loop
from collections.abc import Awaitable, Callable
from contextvars import copy_context
from typing import Any, Generic, TypeVar

from ..._core import background, timing
from ..._core.os_threads import Wakeup

T = TypeVar("T")


class Call(Generic[T]):
    """One job.

    Args:
        undo: Gives back a result that the thread will never use.
        cancellable: Whether abandoning the call cancels the job.
    """

    def __init__(
        self,
        job: Callable[[], Awaitable[T]],
        *,
        undo: Callable[[T], Awaitable[object]] | None = None,
        cancellable: bool = True,
    ) -> None:
        self._job, self._undo = job, undo
        self._cancellable = cancellable
        self._task: asyncio.Task[Any] | None = None  # while the job runs
        self._results: list[T] = []
        self._error: BaseException | None = None
        self._failed = False

    def wait(self) -> T:
        """Run the job. The caller must call `abandon` if this, or its use of the result, raises."""
        if sys.is_finalizing():
            self._failed = True
            raise RuntimeError("asynclock's thread has stopped, since the interpreter is exiting")
        with Wakeup() as wakeup:
            background.current().spawn(lambda: self._run(wakeup), copy_context())
            wakeup.wait()
        if self._error is not None:
            try:
                raise self._error
            finally:
                self._error = None  # its traceback refers to this call
        return self._results[0]

    def abandon(self) -> None:
        """Stop the job or undo it, and give that a moment to reach Redis."""
        if not self._failed:
            with Wakeup() as wakeup:
                background.current().spawn(lambda: self._withdraw(wakeup))
                wakeup.wait(2 * timing.HURRIED_RELEASE_WAIT)

    async def _run(self, wakeup: Wakeup) -> None:
        self._task = asyncio.current_task()
        try:
            self._results.append(await self._job())
        except BaseException as error:
            self._error, self._failed = error, True
        finally:
            self._task = None
            wakeup.set()

    async def _withdraw(self, wakeup: Wakeup) -> None:
        """Jobs start in the order of their posting, so `_run` has started, or never will."""
        try:
            if (task := self._task) is not None and self._cancellable:
                task.cancel()
            while self._task is not None:
                await asyncio.sleep(timing.ALARM_GRID)
            if self._results and self._undo is not None:
                await self._undo(self._results.pop())
        finally:
            wakeup.set()


def call(
    job: Callable[[], Awaitable[T]],
    *,
    undo: Callable[[T], Awaitable[object]] | None = None,
    cancellable: bool = True,
) -> T:
    pending = Call(job, undo=undo, cancellable=cancellable)
    try:
        return pending.wait()
    except BaseException:
        pending.abandon()
        raise


def is_on_background() -> bool:
    """The program's code gets there when the garbage collector runs its finalizers."""
    return background.current().owns(_get_running_loop())


def refuse_event_loop(name: str) -> None:
    if _get_running_loop() is not None:
        raise RuntimeError(
            f"asynclock.sync.{name} would block the event loop that is running in this thread:"
            f" use asynclock.{name}"
        )

"""The process's one daemon thread. It runs the standby and the synchronous API."""

import asyncio
import os
import sys
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextvars import Context
from functools import partial
from typing import Any, TypeVar

from . import clock, timing
from .os_threads import RLock, new_selector, start_thread

T = TypeVar("T")

_real_now = clock.now  # as it is before anything replaces it


class Background:
    """An event loop that runs while it has work, and a moment longer.

    Invariant: `_loop` is stopped only under `_lock`, with no job running and none posted for
    STANDBY_LINGER, so a job that is posted always finds it running. Nothing is left wrong if a
    signal handler raises at any point of a post.
    """

    def __init__(self) -> None:
        self._lock = RLock()  # a signal handler or a finalizer may submit as well
        self._loop: asyncio.AbstractEventLoop | None = None
        self._posted = 0
        self._lingering: asyncio.AbstractEventLoop | None = None
        self._tasks: set[asyncio.Task[Any]] = set()

    def owns(self, loop: asyncio.AbstractEventLoop | None) -> bool:
        return loop is not None and loop is self._loop

    def submit(self, job: Callable[[], Coroutine[Any, Any, T]]) -> Future[T]:
        """Run `job()` as a task on the loop. Safe from any thread. Once started, it runs on."""
        outcome: Future[T] = Future()

        async def run() -> None:
            try:
                if outcome.set_running_or_notify_cancel():
                    outcome.set_result(await job())
            except BaseException as error:
                outcome.set_exception(error)

        self.spawn(run)
        return outcome

    def spawn(
        self, job: Callable[[], Coroutine[Any, Any, None]], context: Context | None = None
    ) -> None:
        """`submit` for a job with no outcome. Jobs start in the order of their posting."""
        self.post(partial(self._begin, job, context))

    def post(self, function: Callable[[], object]) -> None:
        """Call a plain function on the loop, in order with the starts of jobs."""
        try:  # not `with`: on Python 3.14 a signal can strike between its acquire and its body
            self._lock.acquire()
            self._posted += 1
            if self._loop is None:
                self._loop = self.start_loop()
            self._loop.call_soon_threadsafe(function, context=Context())
            self._posted += 1  # again, in case this thread has stood still since the first
        finally:
            try:  # noqa: SIM105  (a signal could strike in `suppress`)
                self._lock.release()
            except RuntimeError:  # the wait for it was interrupted
                pass

    def start_loop(self) -> asyncio.AbstractEventLoop:
        loop = _Loop(new_selector())
        loop.call_soon(self._linger, context=Context())  # in case the first job is never posted
        try:
            start_thread(partial(_serve, loop), "asynclock")
        except RuntimeError:
            loop.close()
            raise
        return loop

    def stop_loop(self, loop: asyncio.AbstractEventLoop) -> None:
        loop.stop()

    def _begin(self, job: Callable[[], Coroutine[Any, Any, None]], context: Context | None) -> None:
        async def run() -> None:
            try:
                await job()
            finally:
                self._tasks.discard(task)
                self._linger()

        task = asyncio.Task(run(), name="asynclock background", context=context)
        self._tasks.add(task)

    def _linger(self) -> None:
        loop = asyncio.get_running_loop()
        if self._lingering is not loop and not self._tasks:
            self._lingering = loop
            loop.call_later(timing.STANDBY_LINGER, self._stop_if_idle, self._posted)

    def _stop_if_idle(self, posted: int) -> None:
        loop = asyncio.get_running_loop()
        self._lingering = None
        # Never waited for: its holder may be in a signal handler or a finalizer that waits for us.
        if not self._lock.acquire(blocking=False):
            return self._linger()
        try:
            if loop is not self._loop:  # its start was interrupted
                self.stop_loop(loop)
            elif posted == self._posted and not self._tasks:
                self._loop = None
                self.stop_loop(loop)
            else:
                self._linger()
        finally:
            self._lock.release()


class _Loop(asyncio.SelectorEventLoop):
    def time(self) -> float:
        """Tests may patch `time.monotonic`, or `clock.now`. After one such reading a timer might
        never fire, and the standby would sleep for the rest of the process."""
        return _real_now()

    def run_in_executor(self, executor: Any, func: Any, *args: Any) -> asyncio.Future[Any]:  # type: ignore[override]
        """Name lookups come here. A thread pool takes no work once the main thread has ended,
        when leases still need renewing and releasing, and it would hold up the exit."""
        outcome: Future[Any] = Future()

        def call() -> None:
            if outcome.set_running_or_notify_cancel():
                try:
                    outcome.set_result(func(*args))
                except Exception as error:
                    outcome.set_exception(error)

        try:
            start_thread(call, "asynclock lookup")
        except RuntimeError:  # from Python 3.12, no thread starts while the interpreter exits
            call()
        return asyncio.wrap_future(outcome, loop=self)


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    try:
        loop.run_forever()
        loop.run_until_complete(loop.shutdown_asyncgens())
    finally:
        loop.close()


# The last one is this process's. A parent's are never freed: closing their loops would
# unregister sockets from the parent's selector too.
_backgrounds = [Background()]


def current() -> Background:
    return _backgrounds[-1]


if sys.platform != "win32":
    os.register_at_fork(after_in_child=lambda: _backgrounds.append(Background()))

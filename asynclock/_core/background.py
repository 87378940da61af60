"""The process's one daemon thread. It runs the standby and the synchronous API."""

import asyncio
import os
import sys
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextvars import Context
from typing import Any, TypeVar

from . import timing

T = TypeVar("T")


class Background:
    """An event loop that runs while it has work, and a moment longer.

    Invariant: `_loop` is stopped only under `_lock` and with `_jobs` at 0, so a job that was
    counted always finds it running.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()  # a signal handler or a finalizer may submit as well
        self._loop: asyncio.AbstractEventLoop | None = None
        self._jobs = 0
        self._submitted = 0
        self._lingering = False
        self._tasks: set[asyncio.Task[Any]] = set()

    def owns(self, loop: asyncio.AbstractEventLoop | None) -> bool:
        return loop is not None and loop is self._loop

    def submit(self, job: Callable[[], Coroutine[Any, Any, T]]) -> Future[T]:
        """Run `job()` as a task on the loop. Safe from any thread. Once started, it runs on."""
        outcome: Future[T] = Future()
        with self._lock:
            self._jobs += 1
            self._submitted += 1
            if self._loop is None:
                self._loop = self.start_loop()
            self._loop.call_soon_threadsafe(self._begin, job, outcome, context=Context())
        return outcome

    def start_loop(self) -> asyncio.AbstractEventLoop:
        loop = _Loop()
        threading.Thread(target=_serve, args=(loop,), name="asynclock", daemon=True).start()
        return loop

    def stop_loop(self, loop: asyncio.AbstractEventLoop) -> None:
        loop.stop()

    def _begin(self, job: Callable[[], Coroutine[Any, Any, T]], outcome: Future[T]) -> None:
        async def run() -> None:
            try:
                if outcome.set_running_or_notify_cancel():
                    outcome.set_result(await job())
            except BaseException as error:
                outcome.set_exception(error)
            finally:
                self._finish()

        task = asyncio.Task(run(), name="asynclock background")
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _finish(self) -> None:
        with self._lock:
            self._jobs -= 1
        if not self._lingering:
            self._stop_if_idle(-1)

    def _stop_if_idle(self, submitted: int) -> None:
        loop = asyncio.get_running_loop()
        with self._lock:
            idle = not self._jobs
            self._lingering = idle and submitted != self._submitted
            if self._lingering:
                loop.call_later(timing.STANDBY_LINGER, self._stop_if_idle, self._submitted)
            elif idle:
                self._loop = None
                self.stop_loop(loop)


class _Loop(asyncio.SelectorEventLoop):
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
            threading.Thread(target=call, name="asynclock lookup", daemon=True).start()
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

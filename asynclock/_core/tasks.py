"""Background tasks that are stopped by state and outlive a stray cancel."""

import asyncio
from collections.abc import Callable, Coroutine
from contextvars import Context
from typing import Any


class _QuietTask(asyncio.Task[None]):
    def __del__(self) -> None:
        """A loop that is closed by hand drops its tasks, and ours have nothing to report."""
        coroutine: Any = self.get_coro()
        if coroutine is not None and not self.done():
            coroutine.close()


class Tasks:
    """The background tasks of one store on one event loop.

    `asyncio.run` cancels every task at once, while holders still need to renew and release.
    So a job that is cancelled starts again, and each job returns when its work is over.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self._running: dict[asyncio.Task[None], None] = {}

    def start(self, job: Callable[[], Coroutine[Any, Any, None]], name: str) -> None:
        def finished(task: asyncio.Task[None]) -> None:
            del self._running[task]
            if task.cancelled():
                self.start(job, name)
            else:
                task.result()

        # Not create_task: an eager task factory would run the job inside its caller.
        task = _QuietTask(job(), loop=self.loop, name=f"asynclock {name}", context=Context())
        self._running[task] = None
        task.add_done_callback(finished, context=Context())

    async def still_busy_after(self, timeout: float) -> bool:
        if self._running:
            await asyncio.wait(self._running, timeout=timeout)
        return self.busy

    @property
    def busy(self) -> bool:
        return bool(self._running)

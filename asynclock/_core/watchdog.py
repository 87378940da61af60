"""The one task that does everything that is due: renewals, retries and deadlines."""

import asyncio
from heapq import heappop, heappush
from math import inf
from typing import Protocol

from . import clock
from .tasks import Tasks


class Timed(Protocol):
    due: float  # belongs to the watchdog: infinite while nothing is scheduled

    def tick(self, now: float) -> None:
        """Do what is due, never blocking, and schedule the next tick. May be called early."""


class Watchdog:
    def __init__(self, tasks: Tasks) -> None:
        self._tasks = tasks
        self._times: list[float] = []
        self._batches: dict[float, dict[Timed, None]] = {}
        self.closing = False  # someone waits for the task to end
        self._running = False
        self._sleep: asyncio.Future[None] | None = None

    def schedule(self, item: Timed, when: float) -> None:
        """Tick `item` at `when`, or earlier if it is already scheduled so."""
        if when >= item.due:
            return
        if item.due != inf:
            self.cancel(item)
        item.due = when
        batch = self._batches.get(when)
        if batch is None:
            batch = self._batches[when] = {}
            heappush(self._times, when)
            if not self._running:
                self._running = True
                self._tasks.start(self._run, "watchdog")
            elif self._times[0] == when:
                self._wake()
        batch[item] = None

    def cancel(self, item: Timed) -> None:
        batch = self._batches.get(item.due)
        if batch is not None:
            batch.pop(item, None)
            if self.closing and not batch:
                self.tidy()
        item.due = inf

    def clear(self) -> None:
        for batch in list(self._batches.values()):
            for item in list(batch):
                self.cancel(item)

    def tidy(self) -> None:
        """Let the task end now if nothing is scheduled."""
        self._batches = {when: batch for when, batch in self._batches.items() if batch}
        self._times = sorted(self._batches)
        self._wake()

    def _wake(self) -> None:
        if self._sleep is not None and not self._sleep.done():
            self._sleep.set_result(None)

    async def _run(self) -> None:
        loop = self._tasks.loop
        while self._times:
            now = clock.now()
            self._sleep = loop.create_future()
            timer = loop.call_later(self._times[0] - now, self._wake)
            try:
                await self._sleep
            finally:
                timer.cancel()
            now = clock.now()
            while self._times and self._times[0] <= now:
                when = heappop(self._times)
                for item in self._batches.pop(when):
                    if item.due == when:
                        item.due = inf
                        self._tick(item, now)
        self._running = False

    def _tick(self, item: Timed, now: float) -> None:
        try:
            item.tick(now)
        except Exception as error:  # all the other locks depend on this task
            problem = {"message": "asynclock's watchdog met an error", "exception": error}
            self._tasks.loop.call_exception_handler(problem)

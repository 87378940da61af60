"""Keeps asking who the primary is, for as long as a short lease depends on the answer."""

import asyncio
from collections.abc import Awaitable, Callable
from contextvars import Context
from math import inf
from typing import Protocol

from ..._core import clock, timing
from ..._core.tasks import Tasks
from .failures import Deposed, Unacknowledged, describe


class Dependent(Protocol):
    def on_confirmed(self) -> None: ...
    def on_unconfirmed(self, error: Exception) -> None: ...


class Confirmation:
    """One question and one timer for a link, however many leases depend on it.

    Invariant: at some moment after `confirmed_at`, this link's server was the primary. So it is
    the time at which a question was asked, never the time of its answer.
    """

    def __init__(
        self,
        tasks: Tasks,
        question: Callable[[], Awaitable[None]],
        window: float,
        confirmed_at: float,
        on_deposed: Callable[[Exception], None],
    ) -> None:
        self.window = window  # of a lease that a replica lacks
        self.confirmed_at = self._asked_at = confirmed_at
        self.failure: Exception | None = None  # of the last question
        self._tasks = tasks
        self._question = question
        self._on_deposed = on_deposed
        self._dependents: dict[Dependent, None] = {}
        self._shortest = inf  # window among them
        self._timer: asyncio.TimerHandle | None = None
        self._asking: dict[asyncio.Task[None], None] = {}
        self._closed = False

    def add(self, dependent: Dependent, window: float) -> None:
        self._dependents[dependent] = None
        if window < self._shortest:
            self._shortest = window
            self._keep_asking()

    def remove(self, dependent: Dependent) -> None:
        self._dependents.pop(dependent, None)

    def ask_unless_asked_within(self, seconds: float) -> None:
        now = clock.now()
        if now >= self._asked_at + seconds and not self._closed:
            self._asked_at = now
            self._tasks.start(self._ask, "confirmation")

    def _keep_asking(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        if self._closed or not self._dependents:
            self._shortest, self._timer = inf, None
            return
        interval = self._shortest / timing.QUESTIONS_PER_WINDOW
        self.ask_unless_asked_within(interval - timing.ALARM_GRID)
        delay = self._asked_at + interval - clock.now()
        self._timer = self._tasks.loop.call_later(delay, self._keep_asking, context=Context())

    async def _ask(self) -> None:
        """Questions overlap, so that one which hangs does not hold up the next."""
        task = asyncio.current_task()
        if self._closed or task is None:
            return
        asked_at, self._asking[task] = clock.now(), None
        try:
            async with asyncio.timeout(self.window if self._shortest == inf else self._shortest):
                await self._question()
        except Deposed as error:
            self._on_deposed(error)
        except Exception as error:
            self._fail(f"could not confirm that it is the primary: {describe(error)}", asked_at)
        else:
            self.confirmed_at, self.failure = max(self.confirmed_at, asked_at), None
            for dependent in list(self._dependents):
                dependent.on_confirmed()
        finally:
            del self._asking[task]

    def _fail(self, problem: str, asked_at: float) -> None:
        if asked_at >= self.confirmed_at:
            self.failure = Unacknowledged(f"a replica may lack it, and the store {problem}")
            for dependent in list(self._dependents):
                dependent.on_unconfirmed(self.failure)

    def close(self, error: Exception) -> None:
        self._closed = True
        self._keep_asking()
        for task in self._asking:
            if task is not asyncio.current_task(self._tasks.loop):
                task.cancel()
        dependents, self._dependents = self._dependents, {}
        for dependent in dependents:
            dependent.on_unconfirmed(error)

"""Shows whether an event loop is turning."""

import asyncio
from collections.abc import Callable
from contextvars import Context
from threading import get_ident

from .._core import clock, timing


class Heartbeat:
    """Beats while `is_needed()`. The standby reads it from its own thread."""

    __slots__ = ("_context", "_is_needed", "_loop", "_stood_still", "beating", "last", "thread")

    def __init__(self, loop: asyncio.AbstractEventLoop, is_needed: Callable[[], bool]) -> None:
        self._loop = loop
        self._is_needed = is_needed
        self._context = Context()
        self._stood_still = 0.0
        self.beating = False
        self.last = clock.now()
        self.thread = get_ident()

    def start(self, now: float) -> None:
        self.beating, self.last, self.thread = True, now, get_ident()
        self._loop.call_later(timing.HEARTBEAT, self._beat, context=self._context)

    def is_overdue(self, now: float) -> bool:
        return now - self.last > timing.OVERDUE_AFTER

    def stood_still(self, now: float) -> float:
        """For how long in all the loop has been overdue. That time is not Redis's silence."""
        if self.beating and self.is_overdue(now):
            return self._stood_still + now - self.last - timing.HEARTBEAT
        return self._stood_still

    def _beat(self) -> None:
        now = clock.now()
        self._stood_still = self.stood_still(now)
        if self._is_needed():
            self.start(now)
        else:
            self.beating = False

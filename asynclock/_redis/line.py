"""The waiters of one process on one name, who share one alarm."""

from collections import OrderedDict
from math import inf
from typing import Protocol

from ._watchdog import Watchdog, round_up


class Waiter(Protocol):
    def look(self) -> None: ...


class Line:
    """Has its first waiter ask again when the lock may have come free with no push to say so."""

    __slots__ = ("_alarm", "_watchdog", "due", "reported", "waiters")

    def __init__(self, watchdog: Watchdog) -> None:
        self._watchdog = watchdog
        self._alarm = inf
        self.due = inf
        self.reported = False
        self.waiters: OrderedDict[Waiter, None] = OrderedDict()

    def set_alarm(self, when: float) -> None:
        self._alarm = round_up(when, 0.005)
        self._watchdog.schedule(self, self._alarm)

    def ring(self) -> None:
        self._alarm = inf
        next(iter(self.waiters)).look()

    def remove(self, waiter: Waiter) -> None:
        del self.waiters[waiter]
        if not self.waiters:
            self._watchdog.cancel(self)
        elif self._alarm == inf:
            self.set_alarm(0)  # the reply that would have set it may have been this waiter's

    def tick(self, now: float) -> None:
        if now >= self._alarm:
            self.ring()
        else:
            self._watchdog.schedule(self, self._alarm)

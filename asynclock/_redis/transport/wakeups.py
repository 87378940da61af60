"""Resumes the tasks that a batch of replies has woken, without another pass of the event loop."""

import asyncio
from typing import Any

# Where a future does not show its callbacks, each task waits for the loop's next pass as usual.
_SHOWS_CALLBACKS = hasattr(asyncio.Future, "_callbacks")


class Wakeups:
    """That pass costs a third of an uncontended lock's time in the client.

    Invariant: no task runs until every reply of the batch has been handled, so the order of events
    is one that the event loop could have made itself.
    """

    __slots__ = ("_due", "_in_batch")

    def __init__(self) -> None:
        self._due: list[asyncio.Future[None]] = []
        self._in_batch = False

    def resolve(self, future: asyncio.Future[None]) -> None:
        if self._in_batch:
            self._due.append(future)
        elif not future.done():
            future.set_result(None)

    def begin_batch(self) -> None:
        self._in_batch = _SHOWS_CALLBACKS

    def end_batch(self) -> None:
        """Only for a callback of the event loop, in which no task is running."""
        self._in_batch = False
        due: Any = iter(self._due)
        self._due = []
        try:
            for future in due:
                callbacks = future._callbacks  # noqa: SLF001
                if callbacks and len(callbacks) == 1:
                    wake, context = callbacks[0]
                    future.remove_done_callback(wake)
                    future.set_result(None)
                    context.run(wake, future)
                elif not future.done():
                    future.set_result(None)
        finally:
            for future in due:  # those behind a task that raised KeyboardInterrupt
                self.resolve(future)

"""Turns the loss of a lease into the cancellation of a task."""

import asyncio
import weakref
from contextvars import Context
from time import monotonic
from typing import Any

_CLEANUP_TIME = 1.0
_CHECK_EVERY = 0.02


class _Reason(str):
    """A cancel message that can be referenced weakly. It dies with the exception that has it,
    which tells a swallowed cancel from a cleanup that is still running."""


class Guard:
    """Keeps cancelling one task while it is inside any block whose lease is lost.

    There is one for a task, however many of its leases are lost, so that no loss cuts into the
    cleanup that another started. As with `asyncio.timeout`, the outermost block takes the cancel.
    """

    __slots__ = ("_carrier", "_reason", "_sent_at", "_task", "_timer", "blocks", "sent")

    def __init__(self, task: asyncio.Task[Any]) -> None:
        self._task = task
        self._reason: weakref.ref[_Reason] | None = None
        self._carrier: Any = None
        self._sent_at = 0.0
        self._timer: asyncio.Handle | None = None
        self.blocks: dict[object, str] = {}
        self.sent = 0

    def add(self, block: object, message: str) -> None:
        self.blocks[block] = message
        if self._timer is not None:
            return
        if asyncio.current_task() is self._task:
            # It might leave the block without awaiting, and a cancel cannot be taken back.
            self._timer = self._task.get_loop().call_soon(self._check, context=Context())
        else:
            self._check()

    def remove(self, block: object) -> bool:
        """Returns whether this was the last block, in which case our cancels are withdrawn."""
        del self.blocks[block]
        if self.blocks:
            return False
        del guards[self._task]
        if self._timer is not None:
            self._timer.cancel()
        for _ in range(self.sent):
            self._task.uncancel()
        return True

    def _check(self) -> None:
        task: Any = self._task
        if task.done():
            return
        if self._carrier is not None and not task._must_cancel and self._delivered():
            # Whatever carried the message to the task still refers to it.
            self._carrier._cancel_message = self._carrier = None
        alive = self._reason is not None and self._reason() is not None
        if not alive or monotonic() >= self._sent_at + _CLEANUP_TIME:
            reason = _Reason(next(iter(self.blocks.values())))
            self._reason, self._sent_at = weakref.ref(reason), monotonic()
            self.sent += 1
            awaited = task._fut_waiter
            task.cancel(reason)
            self._carrier = task if task._must_cancel else awaited
        self._timer = task.get_loop().call_later(_CHECK_EVERY, self._check, context=Context())

    def _delivered(self) -> bool:
        return self._carrier is not self._task._fut_waiter  # type: ignore[attr-defined]


guards: dict[asyncio.Task[Any], Guard] = {}

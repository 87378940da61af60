"""The `async with` blocks that are open, by task."""

import asyncio
from inspect import CO_ASYNC_GENERATOR
from types import FrameType
from typing import TYPE_CHECKING, Any

from ._guard import Guard, guards
from ._telemetry import Trace

if TYPE_CHECKING:
    from ._lease import Lease

blocks_of: dict[asyncio.Task[Any], list["Block"]] = {}
# Another task may resume or close an asynchronous generator, so its blocks go by its frame.
_in_generators: dict[FrameType, list["Block"]] = {}


class Block:
    __slots__ = ("_cancels_before", "_frame", "cancels", "entry", "lease", "open", "opener", "task")

    def __init__(
        self,
        lease: "Lease",
        opener: object,
        task: asyncio.Task[Any],
        caller: FrameType,
        cancels: bool,
    ) -> None:
        self.lease = lease
        self.opener = opener
        self.task = task
        self.cancels = cancels
        self.open = True
        self.entry: tuple[Trace, object] | None = None
        self._cancels_before = task.cancelling()
        if guards and task in guards:
            self._cancels_before -= guards[task].sent
        blocks = blocks_of.get(task)
        if blocks is None:
            blocks_of[task] = [self]
            task.add_done_callback(_task_ended)
        else:
            blocks.append(self)
        self._frame = None
        if caller.f_code.co_flags & CO_ASYNC_GENERATOR:
            self._frame = caller
            _in_generators.setdefault(caller, []).append(self)

    def interrupt(self, message: str) -> None:
        if self.task not in guards:
            guards[self.task] = Guard(self.task)
        guards[self.task].add(self, message)

    def only_guard_cancelled(self) -> bool:
        guard = guards.get(self.task)
        return guard is not None and 0 < self.task.cancelling() - self._cancels_before <= guard.sent

    def close(self) -> bool:
        """Returns whether a CancelledError that reaches this exit is ours alone."""
        self.open = False
        task = self.task
        blocks = blocks_of[task]
        blocks.remove(self)
        if not blocks:
            del blocks_of[task]
            task.remove_done_callback(_task_ended)
        guard = guards.get(task) if guards else None
        if guard is None or self not in guard.blocks or not guard.remove(self):
            return False
        return guard.sent > 0 and task.cancelling() <= self._cancels_before


def find_block(opener: object, caller: FrameType) -> Block:
    """The block that an `__aexit__` call ends. Many tasks may be inside one lock object."""
    if caller in _in_generators:
        blocks = _in_generators[caller]
        for block in reversed(blocks):
            if block.opener is opener:
                blocks.remove(block)
                if not blocks:
                    del _in_generators[caller]
                return block
    task = asyncio.current_task()
    if task in blocks_of:
        for block in reversed(blocks_of[task]):
            if block.opener is opener and block._frame is None:
                return block
    raise RuntimeError(
        f"{opener!r} must be left by the task that entered it."
        " To pass a lock between tasks, use `lease = await lock.acquire()`"
    )


def _task_ended(task: asyncio.Task[Any]) -> None:
    for block in blocks_of.get(task, [])[::-1]:
        block.lease._orphan(block)

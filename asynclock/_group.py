"""Several holds that count as one: all the names of a MultiLock, or a majority of a Quorum."""

import asyncio
from contextlib import suppress
from time import monotonic

from ._hold import HELD, LEAVING, LOST, Hold


class Group(Hold):
    """Held while `needed` of its parts are. Each part renews itself."""

    def __init__(self, needed: int) -> None:
        self.loop = asyncio.get_running_loop()
        self.state = HELD
        self.settled = False
        self.fence = 0
        self._future = self.parent = self.cause = self.error = None
        self.needed = needed
        self.parts: set[Hold] = set()
        self._alive: tuple[Hold, ...] = ()  # replaced whole, since threads read it
        self._adopting = 0
        self._done: set[Hold] = set()  # parts that have adopted the fence, or that have left
        self._missed: set[Hold] = set()  # parts whose release found nothing

    def add(self, part: Hold) -> None:
        part.parent = self
        self.parts.add(part)
        if part.state is HELD:
            self._alive += (part,)

    def trusted_until(self) -> float:
        deadlines = sorted((part.trusted_until() for part in self._alive), reverse=True)
        held = self.state is HELD and len(deadlines) >= self.needed
        return deadlines[self.needed - 1] if held else 0.0

    async def agree(self, limit: float) -> bool:
        """Give every part one fence above all of theirs. False if that fails by `limit`."""
        self.adopt(max(part.fence for part in self._alive) + 1)
        with suppress(TimeoutError):
            async with asyncio.timeout(limit - monotonic()):
                while self.state is HELD and not self.fence:
                    await self.change()
        return bool(self.fence) and monotonic() < self.trusted_until()

    def adopt(self, fence: int) -> None:
        self._adopting, self._done = fence, set()
        for part in self._alive:
            part.adopt(fence)
            self._on_change(part)

    def _on_change(self, part: Hold) -> None:
        if self.state is LEAVING:
            self._on_left(part)
        elif self.state is not HELD:
            return
        elif part.state is not HELD:
            self._on_lost(part)
        elif part.fence == self._adopting != self.fence:
            self._done.add(part)
            if len(self._done) >= self.needed:
                self.fence = self._adopting
                self._changed()

    def _on_lost(self, part: Hold) -> None:
        if part in self._alive:
            self._alive = tuple(other for other in self._alive if other is not part)
            if len(self._alive) < self.needed:
                self.error = part.error
                self.lose(part.cause)
                if self.parent is None:  # nothing has run under it
                    self.leave(used=False, within=0)

    def lose(self, cause: str | None = None) -> None:
        if self.state is HELD:
            self.state = LOST
            for part in sorted(self._alive, key=lambda part: part.trusted_until()):
                part.lose(cause)
                cause = cause or part.cause
            self.cause = cause or "too few of its parts are left"
            self._changed()

    def leave(self, used: bool, within: float) -> None:
        if self.state is not LEAVING:
            self.state, self._done = LEAVING, set()
            self._awaited = set(self._alive)
        for part in list(self.parts):
            part.leave(used and part.fence > 0, within)
            self._on_left(part)
        self._on_left(None)

    def _on_left(self, part: Hold | None) -> None:
        if self.settled:
            return
        if part is not None and part.settled and part in self._awaited:
            (self._done if part.cause is None else self._missed).add(part)
            too_few = len(self._awaited) - len(self._missed) < self.needed
            if self.cause is None and too_few:
                self.cause = part.cause
        if len(self._done) >= self.needed or len(self._done) + len(self._missed) == len(
            self._awaited
        ):
            self.settled = True
            self._changed()

"""Several holds that count as one: all the names of a MultiLock, or a majority of a Quorum."""

import asyncio
from contextlib import suppress

from . import clock
from .errors import Loss, LossKind
from .hold import HELD, LEAVING, LOST, Hold


class Group(Hold):
    """Held while `needed` of its parts are. Each part renews itself.

    Parts are kept in dicts, whose order is the same in every run and which other threads can
    copy in one step.
    """

    __slots__ = (
        "_adopted", "_adopting", "_alive", "_missed", "_released", "_settled", "needed", "parts",
    )  # fmt: skip

    def __init__(self, needed: int) -> None:
        self.loop = asyncio.get_running_loop()
        self.state = HELD
        self._settled = False
        self.fence = 0
        self._future = self.owner = self.loss = self.error = None
        self.needed = needed
        self.parts: dict[Hold, None] = {}
        self._alive: dict[Hold, None] = {}  # once leaving, those whose release is awaited
        self._adopting = 0
        self._adopted: set[Hold] = set()
        self._released: set[Hold] = set()
        self._missed: set[Hold] = set()  # parts whose release found nothing

    @property
    def settled(self) -> bool:
        # After `leave_without_loop` no part calls back, so the parts themselves are asked.
        return self._settled or (
            not self.loop.is_running() and all(part.settled for part in tuple(self._alive))
        )

    @settled.setter
    def settled(self, settled: bool) -> None:
        self._settled = settled

    def add(self, part: Hold) -> None:
        part.owner = self
        self.parts[part] = None
        if part.state is HELD:
            self._alive[part] = None

    def trusted_until(self) -> float:
        deadlines = sorted((part.trusted_until() for part in tuple(self._alive)), reverse=True)
        held = self.state is HELD and len(deadlines) >= self.needed
        return deadlines[self.needed - 1] if held else 0.0

    def known_loss(self) -> Loss | None:
        if self.loss is not None or self.state is LEAVING:
            return self.loss
        alive = tuple(self._alive)
        losses = [loss for part in alive if (loss := part.known_loss()) is not None]
        return losses[0] if losses and len(alive) - len(losses) < self.needed else None

    async def agree(self, limit: float) -> bool:
        """Give every part one fence above all of theirs. False if that fails by `limit`."""
        self.adopt(max(part.fence for part in self._alive) + 1)
        with suppress(TimeoutError):
            async with asyncio.timeout(limit - clock.now()):
                while self.state is HELD and not self.fence:
                    await self.change()
        return bool(self.fence) and clock.now() < self.trusted_until()

    def adopt(self, fence: int) -> None:
        self._adopting, self._adopted = fence, set()
        for part in tuple(self._alive):
            part.adopt(fence)
            self.on_change(part)

    def on_change(self, part: Hold) -> None:
        if self.state is LEAVING:
            self._on_left(part)
        elif self.state is not HELD:
            return
        elif part.state is not HELD:
            self._on_lost(part)
        elif part.fence == self._adopting != self.fence:
            self._adopted.add(part)
            if len(self._adopted) >= self.needed:
                self.fence = self._adopting
                self._changed()

    def notice(self, loss: Loss) -> None:
        if (owner := self.owner) is not None and self.known_loss() is not None:
            owner.notice(loss)

    def _on_lost(self, part: Hold) -> None:
        if part in self._alive:
            del self._alive[part]
            if len(self._alive) < self.needed:
                self.error = part.error
                self.lose(part.loss)
                if self.owner is None:  # nothing has run under it
                    self.leave(used=False, within=0)

    def lose(self, loss: Loss | None = None) -> None:
        if self.state is HELD:
            self.state = LOST
            for part in sorted(self._alive, key=lambda part: part.trusted_until()):
                part.lose(loss)
                loss = loss or part.loss
            self.loss = loss or Loss(LossKind.gone, "too few of its parts are left")
            self._changed()

    def leave(self, used: bool, within: float) -> None:
        self.state = LEAVING
        for part in tuple(self.parts):
            part.leave(used and part.fence > 0, within)
            self._on_left(part)
        self._on_left(None)

    def leave_without_loop(self) -> None:
        for part in tuple(self.parts):
            part.leave_without_loop()

    def _on_left(self, part: Hold | None) -> None:
        if self._settled:
            return
        if part is not None and part.settled and part in self._alive:
            (self._released if part.loss is None else self._missed).add(part)
            if self.loss is None and len(self._alive) - len(self._missed) < self.needed:
                self.loss = part.loss
        answered = len(self._released) + len(self._missed)
        if len(self._released) >= self.needed or answered == len(self._alive):
            self._settled = True
            self._changed()

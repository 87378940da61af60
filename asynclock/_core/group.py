"""Several holds that count as one: all the names of a MultiLock, or a majority of a Quorum.

Each part is renewed by itself. The group is trusted for as long as `needed` of its parts are, and
when it is lost, so are all of them.
"""

import asyncio
from collections.abc import Awaitable, Iterable
from contextlib import suppress
from functools import partial
from math import inf

from . import clock
from .errors import Loss
from .hold import STALLED, Hold, Leaving, Loop


class Group(Hold):
    __slots__ = ("agreed_at", "needed", "parts", "proposed_fence")

    def __init__(self, needed: int, loop: Loop) -> None:
        self._endings, self.loss, self.leaving = [], None, None
        self.fence, self.loop, self.owner = 0, loop, None
        self.needed = needed
        self.proposed_fence = 0  # which becomes `fence` once enough parts have it
        self.agreed_at = -inf
        self.parts: list[Hold] = []  # changed only on `loop`. Other threads copy it in one step.

    def add(self, part: Hold) -> None:
        part.owner = self
        self.parts.append(part)
        # Whoever ends the group meanwhile either finds the part, or is found here.
        if self.leaving is not None:
            part.leave(False, self.loop)
        elif (loss := self.loss) is not None:
            part.lose(loss)
        elif (loss := part.loss) is not None:
            self.on_lost(loss)

    def trusted_until(self) -> float:
        deadlines = sorted((part.trusted_until() for part in self.parts[:]), reverse=True)
        is_held = not self._endings and len(deadlines) >= self.needed
        return deadlines[self.needed - 1] if is_held else 0.0

    @property
    def error(self) -> Exception | None:
        return next((error for part in self.parts[:] if (error := part.error)), None)

    def why_expired(self) -> Loss:
        now = clock.now()
        overdue = (part for part in self.parts[:] if part.trusted_until() <= now)
        return next((part.loss or part.why_expired() for part in overdue), STALLED)

    async def agree(self, limit: float) -> bool:
        """Give every part one fence above all of theirs. False if that fails by `limit`."""
        with suppress(TimeoutError):
            async with asyncio.timeout(limit - clock.now()):
                await self.adopt(max(part.fence for part in self.parts) + 1)
        return bool(self.fence) and clock.now() < self.trusted_until()

    async def adopt(self, fence: int) -> bool:
        self.proposed_fence = fence
        if await self._enough_of(part.adopt(fence) for part in self.parts):
            self.fence, self.agreed_at = fence, clock.now()
        return self.fence == fence

    async def extend(self) -> None:
        async def extend(part: Hold) -> bool:
            await part.extend()
            return part.trusted_until() > 0

        await self._enough_of(map(extend, self.parts[:]))

    async def _enough_of(self, attempts: Iterable[Awaitable[bool]]) -> bool:
        """Whether `needed` of these succeed. It does not wait for a minority that is slow."""
        tasks = [asyncio.ensure_future(attempt) for attempt in attempts]
        successes = failures = 0
        try:
            for attempt in asyncio.as_completed(tasks):
                has_worked = await attempt
                successes, failures = successes + has_worked, failures + (not has_worked)
                if successes >= self.needed or len(tasks) - failures < self.needed:
                    break
        finally:
            for task in tasks:
                task.cancel()
        return successes >= self.needed

    def _on_lost(self, loss: Loss) -> None:
        for part in self.parts[:]:
            part.lose(loss)
        if self.owner is None:  # nothing has run under it
            self.leave(used=False)
        super()._on_lost(loss)

    def _release(self, leaving: Leaving, used: bool, loop: Loop | None) -> None:
        parts = self.parts[:]
        held = [part for part in parts if part.loss is None] or parts
        releases = {part: part.leave(used, loop) for part in parts}
        released: list[Leaving] = []
        missed: list[Leaving] = []  # Redis turned out not to have these

        def on_over(release: Leaving) -> None:
            (missed if release.loss else released).append(release)
            if missed and len(held) - len(missed) < self.needed:
                if len(released) + len(missed) == len(held):
                    leaving.finish(missed[0].loss)
            elif len(released) >= min(self.needed, len(held)):
                leaving.finish()

        for part in held:
            releases[part].on_over(partial(on_over, releases[part]))
        if not held:
            leaving.finish()

    # As the owner of its parts

    @property
    def is_handed_out(self) -> bool:
        return (owner := self.owner) is not None and owner.is_handed_out

    @property
    def has_bodies(self) -> bool:
        return (owner := self.owner) is not None and owner.has_bodies

    @property
    def runs_during_exit(self) -> bool:
        return (owner := self.owner) is not None and owner.runs_during_exit

    def ends_with(self, loop: Loop) -> bool:
        return loop is self.loop if (owner := self.owner) is None else owner.ends_with(loop)

    def on_lost(self, loss: Loss) -> None:
        if not self._endings and sum(part.loss is None for part in self.parts[:]) < self.needed:
            self.lose(loss)

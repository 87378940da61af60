"""One attempt to hold a name on a majority of servers."""

from collections.abc import Callable
from contextlib import suppress
from math import inf

from .._core import clock, timing
from .._core.errors import LockUnavailable, Loss, LossKind
from .._core.group import Group
from .._core.hold import HELD, LEAVING, WAITING, Hold
from .._core.terms import Terms
from .._core.watchdog import Watchdog
from .claim import Claim

ClaimMaker = Callable[[int, float], Claim]  # from a server's number and the time to answer by


class Vote(Group):
    """Asks every server at once. While held, it keeps trying the servers that it lacks, so that
    losing one server after another does not add up to losing the lock."""

    def __init__(self, servers: int, make: ClaimMaker, terms: Terms, watchdog: Watchdog) -> None:
        super().__init__(servers // 2 + 1)
        self.due = inf
        self.claims: dict[int, Claim] = {}
        self._servers = servers
        self._make = make
        self._terms = terms
        self._watchdog = watchdog
        self._counting = True
        self._stragglers_until = inf
        self._lacking: set[int] = set()

    @property
    def granted(self) -> int:
        return len(self._alive)

    @property
    def busy(self) -> int:
        return sum(c.busy_reply is not None and c.failure is None for c in self.claims.values())

    async def count(self, answer_by: float) -> bool:
        """Whether a majority granted. Does not wait for a minority that cannot change that."""
        began = clock.now()
        for server in range(self._servers):
            self._ask(server, answer_by)
        while self.granted < self.needed and clock.now() < self._stragglers_until:
            pending = sum(claim.state is WAITING for claim in self.claims.values())
            answered = self.granted + self.busy
            if (
                self.granted + pending < self.needed
                and not answered < self.needed <= answered + pending
            ):
                break
            if answered >= self.needed and self._stragglers_until == inf:
                self._stragglers_until = 2 * clock.now() - began + 0.05
                self._watchdog.schedule(self, self._stragglers_until)
            await self.change()
        self._counting = False
        self._watchdog.cancel(self)
        if self.granted >= self.needed and self._terms.max_hold == inf:
            self._plan_repair(clock.now())
        return self.granted >= self.needed

    def _ask(self, server: int, answer_by: float) -> None:
        claim = self.claims[server] = self._make(server, answer_by)
        self.add(claim)
        claim.start(clock.now())

    def on_change(self, part: Hold) -> None:
        if self.state is HELD and part.state is HELD and part not in self._alive:
            if self.fence and clock.now() >= self.trusted_until():
                return self.lose()
            self._alive[part] = None
            if self._adopting:
                part.adopt(self._adopting)
        if not self._counting or self.state is LEAVING:
            return super().on_change(part)
        self._alive = {other: None for other in self._alive if other.state is HELD}
        self._changed()

    def tick(self, now: float) -> None:
        if self._counting:
            return self._changed()
        if now >= self.trusted_until():
            return
        # A server is tried only at the second tick that finds it lacking. By then the others
        # have been renewed, so a lock that vanished everywhere is seen lost and not retaken.
        lacking = {s for s, claim in self.claims.items() if _may_be_retaken(claim)}
        for server in sorted(lacking & self._lacking):
            self.parts.pop(self.claims[server], None)
            self.claims[server].leave(used=True, within=0)
            with suppress(LockUnavailable):  # the store was closed
                self._ask(server, now + timing.FIRST_ANSWER)
        self._lacking = lacking - self._lacking
        self._plan_repair(now)

    def _plan_repair(self, now: float) -> None:
        when = now + timing.repair_interval(self._terms.ttl)
        self._watchdog.schedule(self, timing.round_up(when, self._terms.retry))

    def lose(self, loss: Loss | None = None) -> None:
        self._watchdog.cancel(self)
        super().lose(loss)
        for claim in self.claims.values():
            claim.lose(self.loss)
            if claim.state is WAITING:
                claim.leave(used=False, within=0)

    def leave(self, used: bool, within: float) -> None:
        self._watchdog.cancel(self)
        super().leave(used, within)


def _may_be_retaken(claim: Claim) -> bool:
    """Not after a revoke, which may have reached a majority that we cannot all hear."""
    is_revoked = claim.loss is not None and claim.loss.kind is LossKind.revoked
    return claim.state not in (WAITING, HELD) and not is_revoked

"""A grant on one server: a fence and a deadline.

The waiter that was granted the name makes it. From then on only the renewer moves its deadline.
Most holders are released within a heartbeat, and the renewer never sees them.
"""

from math import inf
from typing import Protocol

from .._core import clock
from .._core.errors import Loss, LossKind
from .._core.hold import FORKED, STALLED, Hold, Leaving, Loop
from .._core.terms import Terms
from . import protocol
from .epoch import rules
from .epoch.visit import Visit
from .transport.failures import describe

REVOKED = Loss(LossKind.revoked, "it was revoked")
GONE = Loss(LossKind.gone, "its key is gone or has another owner")


def loss_of(reply: bytes) -> Loss:
    """For Redis's refusal to extend, reclaim, release or detach."""
    return REVOKED if reply == protocol.REVOKED else GONE


class Home(Protocol):
    """The store that a holder came from, which does its I/O."""

    def release(
        self, holder: "Holder", leaving: Leaving, used: bool, loop: Loop | None
    ) -> None: ...
    async def adopt(self, holder: "Holder", fence: int) -> bool: ...
    async def extend(self, holder: "Holder") -> None: ...


class OnLoop(Protocol):
    loop: Loop


class Claim(Protocol):
    """What was granted the name."""

    home: Home
    name: str
    key: bytes
    token: bytes
    terms: Terms
    task_name: str

    @property
    def session(self) -> OnLoop: ...


class Holder(Hold):
    __slots__ = (
        "agreed_fence", "deadline", "failure", "granted_at", "home", "is_alone", "is_backed",
        "is_capped", "is_with_renewer", "key", "name", "renewed_at", "renewed_until", "task_name",
        "terms", "token", "visit", "vouched_at",
    )  # fmt: skip

    # These never change.
    home: Home
    name: str
    key: bytes
    token: bytes
    terms: Terms
    task_name: str
    granted_at: float
    is_alone: bool  # it is a plain mutex that did not have to wait

    # The renewer writes these.
    deadline: float
    renewed_at: float  # when its last grant or renewal was sent
    renewed_until: float  # the deadline that it earned then, if the primary stays confirmed
    is_capped: bool  # max_hold made that shorter than the ttl
    visit: Visit  # which has vouched for the deadline
    vouched_at: float
    is_backed: bool  # its record has a backup, for a server that may evict
    is_with_renewer: bool
    failure: Exception | None

    # Whoever puts it in a group writes this, and then `fence` once Redis has it.
    agreed_fence: int

    def __init__(
        self, claim: Claim, fence: int, now: float, is_backed: bool, is_alone: bool
    ) -> None:
        """It has no deadline until `take_life`."""
        self._endings = []
        self.loss = self.leaving = self.owner = self.failure = None
        self.home, self.loop, self.name = claim.home, claim.session.loop, claim.name
        self.key, self.token, self.terms = claim.key, claim.token, claim.terms
        self.task_name, self.fence, self.granted_at = claim.task_name, fence, now
        self.is_backed, self.is_alone, self.is_with_renewer = is_backed, is_alone, False
        self.deadline, self.vouched_at, self.agreed_fence = 0.0, -inf, 0

    def take_life(self, sent: float, life: float, visit: Visit) -> None:
        """Redis has agreed to keep it for `life`, in answer to a request that was `sent` then."""
        self.renewed_at, self.renewed_until = sent, sent + life - self.terms.margin
        self.is_capped = life < self.terms.ttl
        self.take_vouching(visit)

    def take_vouching(self, visit: Visit) -> None:
        """The visit that has earned the deadline stays on the roster for it, so that a roll call
        waits for this holder. Another takes its place only when it has vouched at least as late."""
        if visit.vouched_at >= self.vouched_at:
            self.visit, self.vouched_at = visit, visit.vouched_at
        deadline = rules.lease_ends(self.renewed_until, self.vouched_at, self.terms.span)
        if deadline > self.deadline:
            self.deadline = deadline

    @property
    def held_since(self) -> float:
        """When min_hold and max_hold began. In a group, that is when all of it was held."""
        return max(self.granted_at, -inf if (owner := self.owner) is None else owner.agreed_at)

    def trusted_until(self) -> float:
        return 0.0 if self._endings else self.deadline

    @property
    def error(self) -> Exception | None:
        return self.failure

    def why_expired(self) -> Loss:
        if self.is_capped and clock.now() >= self.renewed_until:
            return Loss(LossKind.max_hold, f"it was held for max_hold ({self.terms.max_hold:g} s)")
        if (error := self.failure or self.visit.failure) is None:
            return STALLED
        return Loss(LossKind.expired, f"it could not be renewed in time: {describe(error)}")

    async def adopt(self, fence: int) -> bool:
        return await self.home.adopt(self, fence)

    async def extend(self) -> None:
        await self.home.extend(self)

    def _release(self, leaving: Leaving, used: bool, loop: Loop | None) -> None:
        self.home.release(self, leaving, used, loop)

    def leave_by_other_means(self) -> Leaving | None:
        """Leave, for a caller that will speak to Redis itself and then finish what is returned.

        Returns None if it had already ended.
        """
        leaving = Leaving()
        self._endings.append(leaving)
        self._read_endings()
        if self._endings[0] is leaving:
            return leaving
        if self.leaving is leaving:
            self._release(leaving, True, None)
        return None

    def disown(self) -> None:
        """In a forked child: it is the parent's, so neither trust nor release it."""
        left = Leaving()
        left.finish()
        self._endings, self.loss, self.leaving = [FORKED, left], FORKED, left

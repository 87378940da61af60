"""What a store knows about one primary, and from when it may grant there."""

from dataclasses import dataclass
from math import inf

from ..._core import clock, timing
from ..._core.terms import Terms
from .facts import Facts
from .failures import HeldBack, Refused
from .mark import Mark

_THROWAWAY = ". For a throwaway server, pass Store(redis, restart_grace=0)"
_RESTARTED = "Redis restarted too recently to know which locks are still held"
_DOUBTED = "Redis cannot show that it knows which locks are still held"
_PROMOTED = "Redis has just become primary, and the old one's leases must run out"


@dataclass(frozen=True, slots=True)
class Settings:
    prefix: bytes
    replicas: int | None
    allow_eviction: bool
    restart_grace: float | None


@dataclass(frozen=True, slots=True)
class Gate:
    """Keeps inequalities 2 and 3 of `timing`. Times are on our own clock."""

    refusal: Refused | None = None
    grace_ends: float = -inf
    restarted: float = -inf
    doubted: float = -inf
    promoted: float = -inf
    # Until then it may have replicas that it has forgotten, so its address must be watched.
    forgetful_until: float = -inf

    def opens_at(self, terms: Terms) -> float:
        if self.refusal is not None:
            return inf
        return max(until for until, _ in self._waits(terms))

    def obstacle(self, terms: Terms) -> Exception:
        if self.refusal is not None:
            return self.refusal
        waits = self._waits(terms)
        until = max(until for until, _ in waits)
        reason = next(reason for ends, reason in waits if ends > clock.now() or ends == until)
        return HeldBack(reason, until, "" if reason is _PROMOTED else _THROWAWAY)

    def _waits(self, terms: Terms) -> tuple[tuple[float, str], ...]:
        # A min_hold that began on the old primary may not have reached this one.
        after_failover = timing.PROMOTION_WAIT + terms.min_hold
        return (
            (self.grace_ends, _RESTARTED),
            (self.restarted + timing.restart_wait(terms.full_ttl, terms.min_hold), _RESTARTED),
            (self.doubted + max(terms.full_ttl, after_failover), _DOUBTED),
            (self.promoted + after_failover, _PROMOTED),
        )


class Server:
    """Outlives connections and event loops, since a restart shows only between two of them.

    Several threads use it, so `mark` is only ever replaced whole.
    """

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.mark: Mark | None = None
        self._our_times: dict[float, float] = {}

    def gate(self, mark: Mark, facts: Facts, is_local: bool, server_now: float, now: float) -> Gate:
        """`is_local` is for a direct connection on the server's machine: see inequality 4."""

        def ours(time: float) -> float:
            # The first reading stands, so that no later step of the server's clock matters.
            if not time:
                return -inf
            return self._our_times.setdefault(time, now - max(server_now - time, 0))

        settings = self.settings
        grace, waits = settings.restart_grace, settings.restart_grace != 0
        # A server that has lost its data has lost the news of its own promotion too.
        forgot = waits and not is_local and mark.restarted == mark.started
        promoted = mark.promoted
        if forgot and mark.replicas and mark.met - mark.started < timing.REPLICA_MEMORY:
            promoted = mark.met
        return Gate(
            refusal=self._refusal(facts),
            grace_ends=ours(mark.started) + grace if grace and not mark.whole else -inf,
            restarted=ours(mark.restarted) if waits and (mark.witnessed or not is_local) else -inf,
            doubted=ours(mark.doubted) if waits and not is_local else -inf,
            promoted=ours(promoted) if settings.replicas != 0 else -inf,
            forgetful_until=ours(mark.started) + timing.REPLICA_MEMORY if forgot else -inf,
        )

    def _refusal(self, facts: Facts) -> Refused | None:
        policy = facts.eviction or "noeviction"
        if policy == "noeviction" or policy.startswith("volatile-") or self.settings.allow_eviction:
            return None
        return Refused(
            f"Redis may evict a held lock (maxmemory-policy is {policy}). Set maxmemory-policy to"
            " noeviction or a volatile one, or accept the risk with"
            " Store(redis, allow_eviction=True)"
        )

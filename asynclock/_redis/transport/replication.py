"""Says how far a write can be trusted to survive a failover."""

from collections.abc import Callable
from enum import Enum
from math import inf
from typing import Any, Final

from ..._core import clock, timing
from .examiner import Findings
from .failures import Refused, Unacknowledged, describe, is_withheld
from .mark import has_address
from .primaries import Location
from .wire import Wire

_REST_AFTER_SHORTFALL = 5  # times the WAIT that fell short, so WAITs hold up a sixth of the time


class Trust(Enum):
    FULL = "every replica that could be promoted has it"
    UNCOUNTED = "those that we know of have it, but the server does not list its replicas"
    SHORT = "a replica that could be promoted may lack it"


FULL: Final = Trust.FULL  # looking a member up on its Enum is slow

OnTrust = Callable[[Trust | Exception], None]


class Replication:
    """The replicas of one connection's server, and the WAITs on that connection.

    Invariant: no write is judged by a count that is older than LOOK_HOLDS_FOR.
    """

    def __init__(self, wire: Wire, required: int | None, look: Callable[[], None]) -> None:
        self._wire = wire
        self._required = required  # the user's number, which replaces all that we count
        self._look = look
        self._expected = self._connected = self._prompt = 0
        self._acknowledged = Trust.FULL
        self._retired: frozenset[str] = frozenset()
        self._counted_until = -inf
        self._awaiting_count: list[tuple[OnTrust, float]] = []
        self._covered: list[OnTrust] = []  # by the WAIT that is out
        self._wait_works = True
        self._resting_until: float | None = None  # set from a shortfall until a WAIT succeeds
        self._failure: Exception | None = None
        self._failed_at = -inf
        self.alone_until = -inf  # until then every write has FULL trust at once

    @property
    def has_replicas(self) -> bool:
        return bool(self._expected or self._required)

    @property
    def is_short(self) -> bool:
        """Missing replicas are also how a primary looks that has been deposed."""
        needed = self._expected if self._required is None else self._required
        return self._connected < needed or self._resting_until is not None

    def on_located(self, location: Location) -> None:
        self._retired = location.retired

    def on_findings(self, findings: Findings, location: Location) -> None:
        self._retired = self._retired.difference(findings.replicas)
        remembered = sum(
            replica not in self._retired
            and (has_address(replica) or not location.knows_all_replicas)
            for replica in findings.mark.replicas
        )
        self._expected = max(remembered, location.replicas)
        self._connected, self._prompt = len(findings.replicas), findings.prompt_replicas
        if not findings.lists_replicas:  # a roll call misses slow replicas, so let WAIT find out
            self._connected = self._prompt = max(self._expected, self._required or 0)
        is_counted = findings.lists_replicas or location.knows_all_replicas
        self._acknowledged = Trust.FULL if is_counted else Trust.UNCOUNTED
        self._counted_until = findings.asked_at + timing.LOOK_HOLDS_FOR
        if self._required is not None:
            self._acknowledged, self._counted_until = Trust.FULL, inf
        is_alone = self._required == 0 or (is_counted and not self.has_replicas)
        self.alone_until = self._counted_until if is_alone else -inf
        awaiting, self._awaiting_count = self._awaiting_count, []
        for callback, patience in awaiting:
            self._judge(callback, patience, clock.now())

    def on_look_failed(self, error: Exception) -> None:
        awaiting, self._awaiting_count = self._awaiting_count, []
        for callback, _ in awaiting:
            callback(error)

    def trust_at_once(self, now: float) -> Trust | None:
        """For a write that we have only heard of, and so cannot WAIT for."""
        return self._without_wait(now) if now < self._counted_until else None

    def judge(self, callback: OnTrust, patience: float, now: float) -> None:
        """Call back with the trust in the write whose reply was just read."""
        if now < self._counted_until:
            self._judge(callback, patience, now)
        else:
            self._awaiting_count.append((callback, patience))
            self._look()

    def recent_failure(self, now: float) -> Exception | None:
        return self._failure if now < self._failed_at + 2 * timing.LONGEST_REPLICA_WAIT else None

    def _without_wait(self, now: float) -> Trust | None:
        if self._required is not None:
            return None if self._required else Trust.FULL
        if not self._expected:
            return self._acknowledged
        is_resting = self._resting_until is not None and (
            now < self._resting_until or self._prompt < self._expected
        )
        if self._connected < self._expected or is_resting or not self._wait_works:
            return Trust.SHORT
        return None

    def _judge(self, callback: OnTrust, patience: float, now: float) -> None:
        if (trust := self._without_wait(now)) is not None:
            return callback(trust)
        # Replies come in order, so a WAIT that is still out stands behind this write too.
        if not self._covered:
            needed, timeout = self._required or self._expected, timing.replica_wait(patience)
            self._wire.send(
                (b"WAIT", needed, max(int(timeout * 1000), 1)),
                lambda reply: self._on_waited(reply, timeout),
                patience,
            )
        self._covered.append(callback)

    def _on_waited(self, reply: Any, timeout: float) -> None:
        now, needed = clock.now(), self._required or self._expected
        outcome: Trust | Exception
        if is_withheld(reply):
            self._wait_works = False
            problem = f"replicas={needed} needs WAIT, which this server refuses: {describe(reply)}"
            outcome = Refused(problem) if self._required else Trust.SHORT
        elif isinstance(reply, Exception):
            outcome = Unacknowledged(f"WAIT failed: {describe(reply)}")
        elif reply >= needed:
            outcome, self._resting_until = self._acknowledged, None
        else:
            self._resting_until = now + _REST_AFTER_SHORTFALL * timeout
            shortfall = Unacknowledged(f"only {reply} of {needed} replicas acknowledged it")
            outcome = shortfall if self._required else Trust.SHORT
        self._failure, self._failed_at = outcome if isinstance(outcome, Exception) else None, now
        covered, self._covered = self._covered, []
        for callback in covered:
            callback(outcome)

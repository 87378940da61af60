"""The mark: what stores have learnt about one primary, kept in that primary for the next store.

A process cannot tell from INFO alone when a server was promoted, or which replicas it used to
have. So each store that looks at a server works out the next mark from the stored one, and writes
it back unless another store was quicker. The mark replicates with the locks, and is lost or stale
exactly when they are, which is evidence too.

Nothing here does I/O. Times are seconds on the server's clock, and 0 is never.
"""

import json
from dataclasses import asdict, dataclass, field, replace
from typing import NamedTuple, Self

from ..._core import timing
from .facts import Facts

FORMER_PRIMARY = "former primary"  # stands for it until a replica arrives from a new address
UNSEEN = "unseen"  # a replica that may have come and gone between two looks

_REWRITE_AFTER = 5.0


@dataclass(frozen=True, slots=True)
class Mark:
    run_id: str
    history: str | None = None
    forked_from: str | None = None
    durable: bool = False  # every write reaches the disk before its reply
    whole: bool = False  # this run of the server provably began with all of the last one's data
    written: float = 0
    met: float = 0  # when the first store met this run of the server
    started: float = 0  # the latest that this run can have begun
    restarted: float = 0  # when it last came back with data missing
    witnessed: bool = False  # a store that knew the server before that restart has been here
    doubted: float = 0  # when leases may last have gone missing in some other way
    promoted: float = 0  # when the first store met it as a newly promoted primary
    full_syncs: int = 0
    # Each replica that could be promoted, with when it was first seen gone, or 0 while it is here.
    replicas: dict[str, float] = field(default_factory=dict)

    def encode(self) -> bytes:
        return json.dumps(asdict(self), separators=(",", ":")).encode()

    @classmethod
    def decode(cls, stored: bytes | None) -> Self | None:
        """A later release may add fields. Anything unreadable is no mark."""
        try:
            fields = json.loads(stored or b"")
            return cls(**{name: fields[name] for name in cls.__dataclass_fields__})
        except (ValueError, TypeError, KeyError):
            return None


class Sighting(NamedTuple):
    """One look at a server."""

    now: float
    run_id: str  # its own, or else the id of the canary script that this run of it has
    facts: Facts
    replicas: tuple[str, ...]
    durable: bool
    own_ip: str | None


def next_mark(stored: Mark | None, remembered: Mark | None, seen: Sighting) -> Mark:
    """`remembered` is the last mark that this store worked out, whichever server it was for."""
    if stored is not None and _describes(stored, seen):
        mark = stored
    elif remembered is not None and _describes(remembered, seen):
        mark = remembered  # the key was flushed, or cannot be written
    else:
        mark = _first_mark(stored, remembered, seen)
    replicas = mark.replicas
    if remembered and remembered.run_id != seen.run_id and mark.restarted > remembered.restarted:
        mark = replace(mark, witnessed=True)
        replicas = {**remembered.replicas, **replicas}  # the server has forgotten them
    facts = seen.facts
    mark = replace(
        mark,
        history=facts.history,
        durable=seen.durable,
        replicas=_next_replicas(replicas, mark.full_syncs, seen),
        full_syncs=facts.full_syncs or mark.full_syncs,
    )
    is_old = bool(mark.replicas) and not 0 <= seen.now - mark.written < _REWRITE_AFTER
    return replace(mark, written=seen.now) if mark != stored or is_old else mark


def _describes(mark: Mark, seen: Sighting) -> bool:
    """A server that is demoted and promoted again keeps its run id, but forks anew."""
    forked_from = seen.facts.forked_from
    return mark.run_id == seen.run_id and (not forked_from or forked_from == mark.forked_from)


def _first_mark(stored: Mark | None, remembered: Mark | None, seen: Sighting) -> Mark:
    facts, now = seen.facts, seen.now
    earlier = stored or remembered
    before = earlier or Mark("")
    started = now - (facts.uptime or 0)
    restarted, doubted = before.restarted, before.doubted
    promoted = bool(facts.forked_from) or (facts.forked_from is None and earlier is not None)
    whole = stored is not None and stored.durable and seen.durable and facts.forked_from == ""

    if facts.uptime is None:
        # Nothing says how long it has run. Only a mark that has vanished shows that data was lost.
        doubted = now
        if stored is None and remembered is not None:
            restarted = now
    elif not whole and not facts.has_replicated:
        restarted = max(restarted, started)
    elif not whole and not (stored is not None and stored.written > started):
        # It restarted as a replica, and may not have caught up with what it had acknowledged.
        doubted = max(doubted, started)

    if facts.forked_from is None:
        doubted = now  # it may have been promoted a moment ago, from any state
    elif promoted:
        # Short leases cover a replica that is behind, but not one that has followed a primary
        # which itself lost data, nor one that no store could count.
        if stored is None or stored.history != facts.forked_from or facts.replicas is None:
            doubted = now
        elif remembered and remembered.run_id != stored.run_id and remembered.met > stored.met:
            doubted = now  # this replica never heard of the last primary that we knew
    elif stored is None and remembered is not None and started < remembered.written:
        doubted = now  # the address now leads to a server that has nothing to do with the last

    replicas = before.replicas
    if facts.forked_from:
        replicas = _after_promotion(replicas, seen)
    return Mark(
        run_id=seen.run_id,
        forked_from=facts.forked_from,
        whole=whole,
        met=now,
        started=started,
        restarted=restarted,
        witnessed=before.witnessed and restarted == before.restarted,
        doubted=doubted,
        promoted=now if promoted else before.promoted,
        replicas=replicas,
    )


def _after_promotion(replicas: dict[str, float], seen: Sighting) -> dict[str, float]:
    """The old primary takes the new one's place. If it is not sure which that is, all stay."""
    ours = [address for address in replicas if address.endswith(f":{seen.facts.port}")]
    if len(ours) > 1:
        ours = [address for address in ours if address == f"{seen.own_ip}:{seen.facts.port}"]
    if not seen.facts.has_replicated or (replicas and not ours):
        return replicas
    # Gone, for now: each sibling has to connect to the new primary.
    others = {
        address: gone or seen.now for address, gone in replicas.items() if address not in ours
    }
    return {**others, FORMER_PRIMARY + f" {seen.now}": seen.now}


def _next_replicas(before: dict[str, float], full_syncs: int, seen: Sighting) -> dict[str, float]:
    replicas = {
        address: gone or seen.now
        for address, gone in before.items()
        if not gone or seen.now - gone < timing.REPLICA_MEMORY
    }
    for address in seen.replicas:
        if address not in replicas:
            replicas.pop(next((a for a in replicas if a.startswith(FORMER_PRIMARY)), ""), None)
        replicas[address] = 0
    arrivals = sum(before.get(address) != 0 for address in seen.replicas)
    if (seen.facts.full_syncs or 0) > full_syncs + arrivals:
        replicas[UNSEEN] = seen.now
    return replicas


def has_address(replica: str) -> bool:
    return replica != UNSEEN and not replica.startswith(FORMER_PRIMARY)

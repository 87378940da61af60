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
    place: str | None = None  # the server's address, as it sees that itself
    durable: bool = False  # every write reaches the disk before its reply
    whole: bool = False  # this run of the server provably began with all of the last one's data
    written: float = 0
    met: float = 0  # when the first store met this run of the server
    is_first: bool = False  # that store knew of no earlier run, and nor did the server
    started: float = 0  # the latest that this run can have begun
    restarted: float = 0  # when it last came back with data missing
    witnessed: bool = False  # a store that knew the server before that restart has been here
    doubted: float = 0  # when leases may last have gone missing in some other way
    promoted: float = 0  # when the first store met it as a newly promoted primary
    full_syncs: int = 0
    partial_syncs: int = 0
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
    facts = seen.facts
    if stored is not None and _describes(stored, seen):
        mark = stored
    elif (
        remembered and _describes(remembered, seen) and not _has_followed(stored, remembered, seen)
    ):
        mark = remembered  # the key was flushed, has moved with its slot, or cannot be written
    else:
        mark = _first_mark(stored, remembered, seen)
    if remembered is not None and remembered.run_id != seen.run_id:
        mark = _with_testimony(mark, remembered, seen)
    mark = replace(
        mark,
        history=facts.history,
        forked_from=facts.forked_from,
        durable=seen.durable,
        replicas=_next_replicas(mark, seen),
        full_syncs=mark.full_syncs if facts.full_syncs is None else facts.full_syncs,
        partial_syncs=facts.partial_syncs or 0,
    )
    is_old = bool(mark.replicas) and not 0 <= seen.now - mark.written < _REWRITE_AFTER
    return replace(mark, written=seen.now) if mark != stored or is_old else mark


def _describes(mark: Mark, seen: Sighting) -> bool:
    """A server that is demoted and promoted again keeps its run id, but forks anew."""
    facts = seen.facts
    if facts.forked_from == "" and mark.forked_from:
        # Redis forgets a fork when it drops its backlog, and also when it starts one.
        return mark.run_id == seen.run_id and (facts.history == mark.history or not seen.replicas)
    return mark.run_id == seen.run_id and facts.forked_from in (None, "", mark.forked_from)


def _has_followed(stored: Mark | None, own: Mark, seen: Sighting) -> bool:
    """Where INFO shows no forks, only another's newer mark shows that it has been a replica."""
    return seen.facts.forked_from is None and stored is not None and stored.written > own.written


def _with_testimony(mark: Mark, remembered: Mark, seen: Sighting) -> Mark:
    """Adds what only a store that comes from another server, or another run, can know."""
    if mark.is_first and seen.facts.uptime is None:  # so it was not the first: it has lost a mark
        mark = replace(mark, is_first=False, restarted=mark.started)
    if mark.restarted > remembered.restarted:  # and so it has forgotten its replicas
        mark = replace(mark, witnessed=True, replicas={**remembered.replicas, **mark.replicas})
    if remembered.met > max(mark.met, mark.written):  # another has been primary since its last use
        mark = replace(mark, doubted=seen.now, promoted=seen.now)
    elif remembered.forked_from and remembered.forked_from == seen.facts.history:
        mark = replace(mark, promoted=seen.now)  # the address is back on the primary it had left
    return mark


def _first_mark(stored: Mark | None, remembered: Mark | None, seen: Sighting) -> Mark:
    facts, now = seen.facts, seen.now
    earlier = stored or remembered
    before = earlier or Mark("")
    started = now - (facts.uptime or 0)
    restarted, doubted = before.restarted, before.doubted
    promoted = bool(facts.forked_from) or (facts.forked_from is None and earlier is not None)
    place = f"{seen.own_ip}:{facts.port}" if seen.own_ip and facts.port else None
    whole = stored is not None and stored.durable and seen.durable and facts.forked_from == ""
    if whole and before.replicas:
        # Their files hold this mark too, and one of them may have been primary in the meantime.
        whole, promoted = place is not None and place == before.place, True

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
    elif facts.forked_from:
        # Short leases cover a replica that is behind, but not one that has followed a primary
        # which itself lost data, nor one that no store could count.
        if stored is None or stored.history != facts.forked_from or not _counted(stored, facts):
            doubted = now
        elif remembered and remembered.run_id != stored.run_id and remembered.met > stored.met:
            doubted = now  # this replica never heard of the last primary that we knew
    elif earlier is not None and started < earlier.written:
        doubted = now  # it was running beside the last server, and cannot show that it followed it

    replicas = before.replicas
    if facts.forked_from:
        if remembered is not None and remembered.history == facts.forked_from:
            replicas = {**remembered.replicas, **replicas}  # its copy of the mark may be behind
        replicas = _after_promotion(replicas, seen)
    return Mark(
        run_id=seen.run_id,
        forked_from=facts.forked_from,
        place=place,
        whole=whole,
        met=now,
        is_first=earlier is None,
        started=started,
        restarted=restarted,
        witnessed=before.witnessed and restarted == before.restarted,
        doubted=doubted,
        promoted=now if promoted else before.promoted,
        replicas=replicas,
    )


def _counted(mark: Mark, facts: Facts) -> bool:
    """Whether the old primary's stores had this server among the replicas that they waited for."""
    ports = (":", ":0", f":{facts.port}") if facts.port else ("",)  # some servers give none
    listed = filter(has_address, mark.replicas)
    return facts.replicas is not None and any(address.endswith(ports) for address in listed)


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


def _next_replicas(mark: Mark, seen: Sighting) -> dict[str, float]:
    """Each connection of a replica is one sync, so more syncs than arrivals means that one has
    been here between two looks: a stranger if it needed a copy, or else any that had gone."""
    before, facts = mark.replicas, seen.facts
    arrivals = sum(before.get(address) != 0 for address in seen.replicas)
    copies = max((facts.full_syncs or 0) - mark.full_syncs, 0)
    was_visited = copies + max((facts.partial_syncs or 0) - mark.partial_syncs, 0) > arrivals
    replicas = {
        address: seen.now if was_visited else gone or seen.now
        for address, gone in before.items()
        if was_visited or not gone or seen.now - gone < timing.REPLICA_MEMORY
    }
    for address in seen.replicas:
        if address not in replicas:
            replicas.pop(next((a for a in replicas if a.startswith(FORMER_PRIMARY)), ""), None)
        replicas[address] = 0
    if copies > arrivals:
        replicas[UNSEEN] = seen.now
    return replicas


def has_address(replica: str) -> bool:
    return replica != UNSEEN and not replica.startswith(FORMER_PRIMARY)

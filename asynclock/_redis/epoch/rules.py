"""The rules that keep two leases apart when the primary restarts, is flushed or is replaced.

Everything here is a pure function of plain values. Times are seconds.

The problem
-----------

Redis may lose any write, and the address may move to a server with any old data or none. The old
primary may even stay up, and go on renewing the leases of the clients that are connected to it.
So a new primary cannot know which locks are held, and we never try to work that out. As in NFS and
Chubby, it grants nothing for a grace period, in which holders write their locks back.

An *epoch* is one run of one server as a primary, with its keys intact. A record in that server
describes it. If the record is missing, or does not fit the server that has it, a new epoch begins
(`continues`). A grant counts only if the record was read behind it, on the same connection, so
nothing that is granted after a flush counts.

Why the grace period is long enough
-----------------------------------

It is given that new connections lead all clients to the same primary, give or take DISAGREEMENT.
A primary is *confirmed* whenever some store is led to it afresh, and the confirmation is dated from
when that store began to ask. The date goes into the record, so that one store asks for all.

An epoch's `began` is later than a confirmation that was asked for after the epoch was noticed. So
no earlier primary is confirmed later than `began + DISAGREEMENT`. A lease ends one *span* after
the last confirmation that its store knows of, at the latest (`lease_ends`). The span is its ttl, or
SHORTEST_SPAN if that is longer. So every lease of every earlier primary is over by
`began + DISAGREEMENT + span`, and that is when the new one opens (`opens_at`). That is the whole
proof. The lease's margin covers the drift of the clocks. The newcomer takes the span from its own
ttl, so a holder with a longer one must reach the new primary in time, unless `restart_grace` covers
it.

Why a holder may move
---------------------

A holder whose lease is still valid writes its claim to the new primary, and is renewed there from
then on. It leaves a claim behind on the old primary, which is now all that keeps others out there.
A grant needs a confirmation from at most FRESH_FOR before it (`is_fresh`), so the old primary's
last grant comes no later than `began + DISAGREEMENT + FRESH_FOR`. A holder may move only if the
claim that it leaves behind outlasts that (`may_move`). This assumes that it is leaving the older
primary. While clients disagree it may be leaving the newer, so a holder leaves a young epoch only
for one that has been confirmed since they must all have agreed (`has_outlasted`).

The holder may find a stale claim in its way, and overwrites it. But its request could be delayed
until its lease is over and another has begun. So the request does nothing if the name's slot has
had a grant since the epoch opened (`reclaim_before`). A store writes `opened` into the record
before its first acquire, and the slot's last fence says when its last grant was. A fence from an
earlier primary may lie in this one's future, and then the dates of the name's own holders decide.

Ending the grace period early
-----------------------------

This part can only shorten the grace period, and without its proof the full one applies. Each
connection that takes or renews leases keeps its name on its epoch's *roster*, for at least as long
as any lease that it gives. When it moves to a new epoch, it *checks in* there as soon as all of its
process's leases have moved or ended.

The old roster is final once the old primary has been *sealed*, after which nobody can join it or
count a grant there. It is also final if the old primary has become a replica of the new one with
no write lost (`has_followed`), for then the new one has inherited it. When everyone on it has
checked in, no lease of the old epoch is left. That leaves two kinds of lease to rule out
(`excused_spans`). One is from an epoch before the old one, and so the old one must have been
confirmed after its own grace period. The other is from a third primary that the address led to in
between, and so the old one must have been confirmed too recently for a third to have opened. A
holder that merely moved to a third is on the roster, and does not check in until it has moved on.
That is why there is a roll call even when no write was lost. An epoch is sealed only once, or two
successors could both count on the same roster.

What is taken on trust
----------------------

Four cases skip the grace period or most of it, and each rests on more than the above. A server on
this machine waits only LOCAL_GRACE, because the kernel or a push tells its holders at once, and
after a flush it also waits for those that are slow (see `local`). A server that logs every write to
disk, has had no replica, and comes back at its own address is believed to have all its data
(`survived_restart`). With `replicas=`, the user vouches that a promoted replica has every lease.
With `restart_grace=0`, the user takes the risk.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import StrEnum
from itertools import groupby
from math import inf
from typing import NamedTuple

from ..._core import timing
from ..._core.timing import DISAGREEMENT, DRIFT, FRESH_FOR
from .facts import Facts

_UPTIME_PRECISION = 2.0  # Redis subtracts two times that are each cut to whole seconds
_ARRIVALS_MERGE_AFTER = 60.0


class Cause(StrEnum):
    """Why an epoch began."""

    no_record = "no_record"
    restarted = "restarted"  # or replaced by another server with some of its data
    promoted = "promoted"
    evicts = "evicts"  # leases that were written with no backup may vanish from now on
    sealed = "sealed"  # and yet new connections still lead here


class Signs(NamedTuple):
    """What tells one run of a primary from another. None is what a server does not show."""

    run_id: str | None
    fork: str | None  # the replication id that it took over when it was promoted, or ""
    history: str | None  # its own replication id
    started: float | None
    evicts: bool | None


class Spans(NamedTuple):
    """The spans that are longer than `above` and no longer than `up_to`."""

    above: float
    up_to: float

    def has(self, span: float) -> bool:
        return self.above < span <= self.up_to


NO_SPANS = Spans(0, 0)
ALL_SPANS = Spans(0, 1e12)


class Arrival(NamedTuple):
    """When a Cluster node was first seen to serve these slots, or 0 if it always has."""

    first: int
    last: int
    at: float


class Predecessor(NamedTuple):
    """What a roll call needs to know of the old epoch. The time is on that epoch's clock."""

    id: str
    confirmed: float
    open_spans: Spans  # those whose grace period was over when it was last confirmed


@dataclass(frozen=True, slots=True)
class Epoch:
    """The record. Times are on the server's clock, and 0 is never."""

    id: str
    signs: Signs
    cause: Cause
    began: float
    is_successor: bool  # holders may not know of it: their server may be up, or they got no push
    lineage_began: float  # `began`, or for a promoted replica that of the primary that it followed
    inherited: Predecessor | None = None  # the epoch whose record it was found with
    durable_at: str | None = None  # its own address, while every write reaches its disk
    has_had_replicas: bool = False
    arrivals: tuple[Arrival, ...] = ()
    opened: float = 0
    reclaiming_until: float = 0  # a process with many leases has asked for this long
    excused: Spans = NO_SPANS  # a roll call has ended their grace period
    sealed_for: str | None = None  # the id of its successor
    sealed: float = 0
    config_epoch: int | None = None  # a Cluster node's, which rises when it takes slots over


class Stance(NamedTuple):
    """What one store takes on trust about one server."""

    restart_grace: float | None
    trusts_replicas: bool
    is_local: bool


# When an epoch begins


def signs_of(facts: Facts, now: float) -> Signs:
    started = None if facts.uptime is None else now - facts.uptime
    evicts = None if facts.eviction is None else facts.eviction != "noeviction"
    return Signs(facts.run_id, facts.fork, facts.history, started, evicts)


def is_same_run(known: Signs, seen: Signs) -> bool:
    """Whether both are of one run of a server as a primary.

    A server that is demoted and promoted again keeps its run id, but forks anew. Redis forgets a
    fork when it starts or drops its backlog, so a missing fork is no difference. Where there is no
    run id, the caller must find the epoch's canary too, and every other sign must be unchanged.
    """
    if seen.fork and seen.fork != known.fork:
        return False
    if seen.run_id is not None:
        return seen.run_id == known.run_id
    if seen.started and known.started and abs(seen.started - known.started) > _UPTIME_PRECISION:
        return False
    return seen.history is None or seen.history == known.history


def continues(epoch: Epoch, seen: Signs) -> bool:
    """Whether a record describes the server that it was found in."""
    return is_same_run(epoch.signs, seen) and not _has_begun_to_evict(epoch, seen)


def survived_restart(epoch: Epoch, seen: Signs, durable_at: str | None) -> bool:
    """Whether a restarted server has every write of the epoch, which then goes on.

    A replica's disk has the record too, and a replica may have been the primary in the meantime.
    """
    is_durable = durable_at is not None and durable_at == epoch.durable_at
    is_alone = not epoch.has_had_replicas and seen.fork == "" and epoch.sealed_for is None
    return is_durable and is_alone and not _has_begun_to_evict(epoch, seen)


def _has_begun_to_evict(epoch: Epoch, seen: Signs) -> bool:
    return epoch.signs.evicts is False and seen.evicts is True


def ended(epoch: Epoch) -> Epoch:
    """Sealed with no successor, so that every store leaves it and a new one begins at once."""
    return replace(epoch, sealed_for=epoch.id, sealed=0)


def may_begin_again(sealed: Epoch, now: float) -> bool:
    """Until then, a connection that leads to a sealed server is only a late one."""
    return now > sealed.sealed + DISAGREEMENT


def new_epoch(
    epoch_id: str,
    facts: Facts,
    now: float,
    found: Epoch | None,
    found_confirmed: float,
    has_failed_over: bool,
) -> Epoch:
    """The epoch that begins `now`, in place of the record that was `found`, if any.

    `has_failed_over` is what the Sentinels or the Cluster suggest, since Redis may forget a fork.
    """
    seen = signs_of(facts, now)
    cause, lineage_began, inherited = Cause.no_record, now, None
    if found is not None and is_same_run(found.signs, seen) and seen.run_id is not None:
        cause = Cause.evicts if found.sealed_for is None else Cause.sealed
    elif found is not None and facts.has_replicated and seen.fork != found.signs.fork:
        cause = Cause.promoted
        lineage_began = now - max(found_confirmed - found.lineage_began, 0)
        inherited = None if found.sealed_for else predecessor(found, found_confirmed)
    elif found is not None:
        cause = Cause.restarted
    may_have_forked = bool(seen.fork) or (seen.fork is None and found is not None)
    is_successor = may_have_forked or has_failed_over or cause is Cause.sealed
    return Epoch(epoch_id, seen, cause, now, is_successor, lineage_began, inherited)


def revised(epoch: Epoch, facts: Facts) -> Epoch:
    """The record with what has changed in a server that it still describes."""
    if facts.replicas and not epoch.has_had_replicas:
        epoch = replace(epoch, has_had_replicas=True)
    if facts.eviction == "noeviction" and epoch.signs.evicts:
        epoch = replace(epoch, signs=epoch.signs._replace(evicts=False))
    return epoch


def with_slots(epoch: Epoch, served: tuple[range, ...], now: float) -> Epoch:
    """A slot that arrives has a grace period of its own, since the node that it comes from may
    have been in one. Arrivals that are long past are merged, to the later of their times."""
    if _joined(range(first, last + 1) for first, last, _ in epoch.arrivals) == _joined(served):
        return epoch
    known = {slot: at for first, last, at in epoch.arrivals for slot in range(first, last + 1)}
    times = {slot: known.get(slot, now) for slots in served for slot in slots}

    def run_of(numbered: tuple[int, int]) -> tuple[int, float]:
        number, slot = numbered
        is_recent = times[slot] > now - _ARRIVALS_MERGE_AFTER
        return slot - number, times[slot] if is_recent else min(times[slot], 1)

    runs = ([slot for _, slot in run] for _, run in groupby(enumerate(sorted(times)), run_of))
    arrivals = (Arrival(run[0], run[-1], max(times[slot] for slot in run)) for run in runs)
    return replace(epoch, arrivals=tuple(arrivals))


def may_have_regained_slots(epoch: Epoch, config_epoch: int | None, unwatched_for: float) -> bool:
    """Whether a slot may have left this node, been granted elsewhere and come back, all unseen.

    A grant elsewhere takes a grace period there, so it needs the node to be unwatched for a span.
    """
    is_known = epoch.config_epoch is not None and config_epoch is not None
    return is_known and config_epoch != epoch.config_epoch and unwatched_for > timing.SHORTEST_SPAN


def _joined(ranges: Iterable[range]) -> list[range]:
    joined: list[range] = []
    for each in sorted(ranges, key=lambda each: each.start):
        start = joined.pop().start if joined and joined[-1].stop == each.start else each.start
        joined.append(range(start, each.stop))
    return joined


def arrival_of(epoch: Epoch, slot: int) -> float | None:
    """None if the record does not have the slot yet."""
    return next((at for first, last, at in epoch.arrivals if first <= slot <= last), None)


# The grace period


def opens_at(epoch: Epoch, stance: Stance, ttl: float) -> float:
    """From when a lock with this ttl may be granted, on the server's clock."""
    span = timing.span(stance.restart_grace or ttl)
    if stance.restart_grace == 0 or epoch.excused.has(span):
        return -inf
    if stance.trusts_replicas and epoch.cause is Cause.promoted:
        return -inf if stance.is_local else epoch.lineage_began + DISAGREEMENT + span
    if has_local_grace(epoch, stance):
        return max(epoch.began + timing.LOCAL_GRACE, epoch.reclaiming_until)
    return epoch.began + DISAGREEMENT + span


def slot_opens_at(arrived: float, stance: Stance, ttl: float) -> float:
    """The same for a slot that has come from another node of a Cluster."""
    if not arrived or stance.restart_grace == 0:
        return -inf
    return arrived + DISAGREEMENT + timing.span(stance.restart_grace or ttl)


def has_local_grace(epoch: Epoch, stance: Stance) -> bool:
    return stance.is_local and stance.restart_grace is None and not epoch.is_successor


# Leases. These times are on the store's own clock.


def is_fresh(confirmed: float, granted_by: float) -> bool:
    """Whether a grant that Redis had made by `granted_by` counts."""
    return confirmed >= granted_by - FRESH_FOR


def lease_ends(renewed_until: float, confirmed: float, span: float) -> float:
    """A lease's deadline: the end of its last renewal, or of its primary's last confirmation."""
    vouched_until = confirmed + span - timing.margin(span)
    return renewed_until if renewed_until < vouched_until else vouched_until


def may_move(
    renewed_until: float, confirmed: float, ttl: float, began: float, disagreement: float
) -> bool:
    """Whether a valid lease may move to an epoch that began no later than `began`.

    `disagreement` is MAJORITY_DISAGREEMENT where a majority says who the primary is, since the old
    one is then confirmed for less long.

    The second condition is for `excused_spans`. By it, the leases of an epoch can move only to
    one that begins within a span of their last confirmation.
    """
    span, last_confirmation = timing.span(ttl), began + disagreement
    surely_stored_until = renewed_until + timing.margin(ttl) - 2 * DRIFT * ttl
    outlasts_last_grant = surely_stored_until > last_confirmation + FRESH_FOR
    return outlasts_last_grant and confirmed + span * (1 - 2 * DRIFT) > last_confirmation


def has_outlasted(confirmed: float, other_began: float) -> bool:
    """Whether a primary that was confirmed then is later than the one of another epoch."""
    return confirmed > other_began + DISAGREEMENT


def leaves_no_primary_behind(old: Epoch, new: Epoch, stance: Stance) -> bool:
    """Whether `may_move` need not be asked, because no old primary can still grant."""
    is_same_server = new.signs.run_id is not None and is_same_run(old.signs, new.signs)
    is_vouched_for = stance.trusts_replicas and new.cause is Cause.promoted
    is_off = stance.restart_grace == 0
    return is_same_server or is_vouched_for or is_off or has_local_grace(new, stance)


def reclaim_before(epoch: Epoch, read_at: float, arrived: float) -> float:
    """A server time that is earlier than any grant that counts, in a slot of this epoch.

    `read_at` is when the record was read. If it was not open then, it opened later.
    """
    return max(epoch.opened or read_at, arrived)


# The roll call


def has_followed(was: Facts, old: Facts, new: Facts) -> bool:
    """Whether the primary that we knew as `was` has become a replica of `new`, and lost no write.

    A replica has a fork only if it went on from its own last write with no full copy, and its
    primary allows that only if it has every write of that history.
    """
    is_same_process = old.run_id is not None and old.run_id == was.run_id
    follows = old.role == "slave" and old.history == new.history
    return is_same_process and follows and bool(old.fork) and old.fork == new.fork == was.history


def predecessor(epoch: Epoch, confirmed: float) -> Predecessor:
    waited_out = max(confirmed - epoch.began - DISAGREEMENT, 0)
    above, up_to = epoch.excused
    open_spans = Spans(0, max(waited_out, up_to)) if waited_out >= above else epoch.excused
    return Predecessor(epoch.id, confirmed, open_spans)


def awaited(roster: dict[str, float], old: Predecessor) -> list[str]:
    """Who must check in. A name whose time ran out after the old epoch was last confirmed may
    belong to a holder that has moved to a third primary."""
    return [member for member, until in roster.items() if until > old.confirmed]


def excused_spans(old: Predecessor, gap: float) -> Spans:
    """Whose grace period a complete roll call ends.

    `gap` is at least the time from the old epoch's last confirmation to the new one's beginning.
    A third primary in between opens a span after that confirmation at the earliest, and makes its
    last grant within DISAGREEMENT and FRESH_FOR of that beginning.

    With a gap of 4 s, for example, a third primary could have granted until 7 s after the
    confirmation. It would have been open by then for a span of 5 s, but not for one of 10 s. So
    locks with the default ttl are excused, and those of 7 s or less wait out their grace period.
    """
    above = max(old.open_spans.above, (gap + DISAGREEMENT + FRESH_FOR) * (1 + 2 * DRIFT))
    return Spans(above, old.open_spans.up_to) if above < old.open_spans.up_to else NO_SPANS

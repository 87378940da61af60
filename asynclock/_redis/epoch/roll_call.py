"""What a store does for its name on the roster after its link has closed.

It connects again, even if it has nothing to ask. If it finds the same epoch, it takes the old name
off the roster. If it finds a new one, it checks in there, and helps to call the roll: it seals the
old primary, or sees that this has followed the new one, and then waits for everyone on the old
roster. Every store does the same, so whichever checks in last ends the grace period.

All of this is an attempt. If any step fails, the full grace period applies. `rules` says why the
steps are enough.
"""

import asyncio
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple, Protocol

from ..._core import clock, timing
from ..transport.failures import CLOSED, Broken
from ..transport.wire import Wire
from . import rules
from .facts import Facts
from .record import Reading, Record, reading_of
from .rules import Epoch, Predecessor
from .visit import Visit

_POLL, _SLOWEST_POLL = 0.02, 0.25
_MANY_LEASES = 100


class Store(Protocol):
    """The session whose link has closed."""

    async def visit_for(self, key: bytes) -> Visit:
        """That of the link which serves `key` now. Raises if none can be opened."""

    def leases_astray(self, old: Visit, new: Visit) -> int:
        """How many valid leases of this process rest on `old`, or on another epoch than `new`'s."""

    def repeat_releases(self) -> None:
        """Send the latest releases again, since a new primary may have missed them."""


class _FinalRoster(NamedTuple):
    of: Predecessor
    members: dict[str, float]
    reading: Reading  # which relates the old primary's clock to ours


async def move_on(store: Store, old: Visit, old_wire: Wire | None) -> None:
    """`old_wire` is the old link's connection, if that still works. It is closed on return."""
    old_primary = _OldPrimary(old, old_wire)
    watching = asyncio.ensure_future(old_primary.watch())
    try:
        with suppress(TimeoutError):
            async with asyncio.timeout(old.cover + timing.DISAGREEMENT):
                while True:
                    with suppress(Exception):
                        return await _attempt(store, old, old_primary)
                    await asyncio.sleep(timing.HOLDER_REDIAL * 2)
    finally:
        watching.cancel()
        old_primary.close()


async def _attempt(store: Store, old: Visit, old_primary: "_OldPrimary") -> None:
    new = await store.visit_for(old.record.key)
    is_same_epoch = new.epoch.id == old.epoch.id
    if not is_same_epoch:
        store.repeat_releases()
        await _ask_for_time(new, store.leases_astray(old, new))
    is_successor = not is_same_epoch and new.began_by > old.began_by
    # Sealing comes first, since that is what tells the other stores to move.
    final = await old_primary.final_roster(new) if is_successor else None
    look_at = clock.now() + _SLOWEST_POLL
    while store.leases_astray(old, new):
        _require_open(new)
        if clock.now() >= look_at:  # An idle visit would never learn that its epoch has ended.
            look_at = clock.now() + _SLOWEST_POLL
            new.look()
        await asyncio.sleep(_POLL)
    old.link.close_pushes()  # which tells a local server that our leases have moved
    record = new.record
    await record.wire.ask((record.sign_off if is_same_epoch else record.check_in)(old.member))
    pause = _POLL
    while is_successor and new.epoch.excused == rules.NO_SPANS and old_primary.may_testify(final):
        if final is None or pause == _SLOWEST_POLL:
            # Nobody joins a final roster, but a store that had no lease may still have signed off.
            final = await old_primary.final_roster(new) or final
        if final is not None and await _is_everyone_here(final, new):
            return await _end_grace(final, old, new)
        await asyncio.sleep(pause := min(pause * 1.5, _SLOWEST_POLL))
        _require_open(new)


def _require_open(visit: Visit) -> None:
    if visit.link.closed:
        raise Broken(CLOSED)


async def _ask_for_time(new: Visit, leases: int) -> None:
    """A server on this machine opens in a quarter of a second, and that is too soon for many."""
    until = new.reading.server_time + timing.LOCAL_GRACE + leases * timing.RECLAIM_TIME

    def prolonged(epoch: Epoch) -> Epoch:
        return replace(epoch, reclaiming_until=max(epoch.reclaiming_until, until))

    if leases > _MANY_LEASES and not new.epoch.opened:
        await new.revise(prolonged)


async def _is_everyone_here(final: _FinalRoster, new: Visit) -> bool:
    checked_in = dict.fromkeys((await new.record.rosters()).checked_in)
    return all(member in checked_in for member in rules.awaited(final.members, final.of))


async def _end_grace(final: _FinalRoster, old: Visit, new: Visit) -> None:
    predecessor = final.of
    if rules.has_local_grace(old.epoch, old.stance) and old.epoch.opened:
        predecessor = predecessor._replace(open_spans=rules.ALL_SPANS)
    gap = new.began_by - final.reading.no_later_than(predecessor.confirmed)
    excused = rules.excused_spans(predecessor, gap)
    await new.revise(
        lambda epoch: replace(epoch, excused=excused) if epoch.excused == rules.NO_SPANS else epoch
    )


class _OldPrimary:
    """Asks the old primary what has become of it, for as long as it can be reached."""

    def __init__(self, visit: Visit, wire: Wire | None) -> None:
        self._visit = visit
        self._wire = wire
        self._is_of_no_use = False
        self._seen: tuple[Facts, Reading] | None = None  # the latest, which outlives the server
        self._has_looked = asyncio.Event()

    async def watch(self) -> None:
        """It may be shut down soon after it has handed over, before the address has moved."""
        with suppress(Exception):
            while (wire := await self._connection()) is not None:
                sent = clock.now()
                with suppress(Broken):
                    time, info = await wire.ask((b"TIME",), (b"INFO",))
                    reading = reading_of(None, None, int(time[0]) + int(time[1]) / 1e6, sent)
                    self._seen = Facts.of(info), reading
                    self._has_looked.set()
                await asyncio.sleep(timing.POLL)
        self._is_of_no_use = True
        self._has_looked.set()

    async def _connection(self) -> Wire | None:
        """Behind one address, only the old connection can lead to the old primary."""
        location = self._visit.location
        if self._wire is None or not self._wire.is_open:
            self._wire = None if location.address is None else await Wire().dial(location.dial)
        return self._wire

    def may_testify(self, final: _FinalRoster | None) -> bool:
        return final is not None or not self._is_of_no_use

    async def final_roster(self, new: Visit) -> _FinalRoster | None:
        with suppress(Exception):
            async with asyncio.timeout(timing.FIRST_ANSWER):
                await self._has_looked.wait()
                return await self._inherited_roster(new) or await self._seal(new)
        return None

    async def _inherited_roster(self, new: Visit) -> _FinalRoster | None:
        old, inherited = self._visit, new.epoch.inherited
        if self._seen is None or inherited is None or inherited.id != old.epoch.id:
            return None
        facts, reading = self._seen
        if not rules.has_followed(old.facts, facts, new.facts):
            return None
        copy = Record(new.record.wire, old.record.key, old.record.channel)
        members = (await copy.rosters()).inherited
        # Only while the key is still of this epoch is its inherited roster the old one's.
        still = (await copy.read()).epoch
        is_intact = still is not None and still.id == new.epoch.id
        return _FinalRoster(inherited, members, reading) if is_intact else None

    async def _seal(self, new: Visit) -> _FinalRoster | None:
        """A Cluster node is never sealed, since it may go on serving other slots. Nor is a server
        that the last release has used, since its processes are on no roster and heed no seal."""
        old = self._visit
        if self._wire is None or self._seen is None:
            return None
        facts, seen = self._seen
        if facts.role == "slave" or old.location.slots is not None:
            self._is_of_no_use = new.epoch.inherited is None
            return None
        record = Record(self._wire, old.record.key, old.record.channel)
        if await record.has_older_release():
            self._is_of_no_use = new.epoch.inherited is None
            return None
        reading = await record.read()
        is_same = rules.continues(old.epoch, rules.signs_of(facts, seen.server_time))
        while is_same and (epoch := reading.epoch) and epoch.id == old.epoch.id:
            if epoch.sealed_for is not None:
                break
            sealed = replace(epoch, sealed_for=new.epoch.id, sealed=reading.server_time)
            reading = await record.replace(reading, sealed)
        epoch = reading.epoch
        if epoch is None or epoch.id != old.epoch.id or epoch.sealed_for != new.epoch.id:
            self._is_of_no_use = True
            return None
        members = (await record.rosters()).own
        if (await record.read()).version != reading.version:  # as after a flush
            return None
        return _FinalRoster(rules.predecessor(epoch, reading.confirmed), members, reading)

    def close(self) -> None:
        if self._wire is not None:
            self._wire.close()

"""Finds the epoch of the server behind a new connection, or begins one.

On a server that is in use this takes one round trip. Beginning an epoch takes a few more, and a
second connection, because its grace period counts from a confirmation that was asked for after the
epoch was noticed. An older connection may be left from before the server was last a replica.

A node of a Cluster can lose any of its slots, and the record with it. So when an epoch begins
there, copies of the record are put in several slots, and stores use the first that they find.
"""

import asyncio
import re
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from ..._core import clock
from ..protocol import epoch_channel, epoch_key, new_id
from ..scripts import PRELOADED, Script
from ..transport.failures import Deposed, Refused, describe, has_code, is_withheld
from ..transport.primaries import Confirmation, Location, Primary
from ..transport.stream import ReplyError
from ..transport.wire import Wire, checked
from . import local, rules
from .facts import Facts, require_primary
from .record import Reading, Record, has_canary, leave_canary, reading_of
from .rules import Epoch

_SLOTS_BETWEEN_COPIES = 512


class Meeting(NamedTuple):
    record: Record
    reading: Reading
    facts: Facts
    is_local: bool  # the server is on this machine, with no proxy in between
    database: bytes
    confirmed_at: float
    unloaded: list[Script]  # those that must be sent in full


class _Greeting(NamedTuple):
    facts: Facts
    copies: dict[Record, Reading]
    is_local: bool
    database: bytes
    durable_at: str | None
    missing: list[Script]


async def meet(wire: Wire, primary: Primary, location: Location) -> Meeting:
    """Raises Deposed if this server is not the primary, and Refused if it is unfit for locks."""
    greeting = await _greet(wire, primary, location)
    unloaded = await _load(wire, greeting.missing)
    confirmed_at = location.confirmed_at
    while (found := await _find_epoch(greeting)) is None:
        confirmed_at = max(confirmed_at, await _begin_epoch(greeting, primary, location))
        greeting = await _greet(wire, primary, location)
    record, reading = found
    place = greeting.is_local, greeting.database
    return Meeting(record, reading, greeting.facts, *place, confirmed_at, unloaded)


async def confirm(
    primary: Primary, location: Location, record: Record, epoch: Epoch, is_stored: bool = True
) -> Confirmation:
    """Ask afresh who the primary is. Raises Deposed if it is not the server of this epoch."""

    async def check_server(fresh: Wire) -> None:
        state, stored, time, info = await fresh.ask(*record.read_whole(), (b"TIME",), (b"INFO",))
        facts, now = Facts.of(info), _seconds(time)
        require_primary(facts.role)
        found = reading_of(checked(state), checked(stored), now, clock.now()).epoch
        if not (
            rules.is_same_run(epoch.signs, rules.signs_of(facts, now))
            and (not is_stored or (found is not None and found.id == epoch.id))
            and (facts.run_id is not None or await has_canary(fresh, record.key, epoch.id))
        ):
            raise Deposed("its address now leads to another server")

    return await primary.confirm(location, check_server)


async def _greet(wire: Wire, primary: Primary, location: Location) -> _Greeting:
    prefix = primary.knowledge.settings.prefix
    keys = [epoch_key(prefix, slot) for slot in _slots_for_copies(location.slots)]
    records, sent = [Record(wire, key, epoch_channel(prefix)) for key in keys], clock.now()
    # INFO comes after the records, so that whoever replaces one has newer facts than it.
    hello, client, loaded, fsync, on_rewrite, *stored, time, info = await wire.ask(
        (b"HELLO", 2),
        (b"CLIENT", b"INFO"),
        (b"SCRIPT", b"EXISTS", *(script.sha for script in PRELOADED)),
        (b"CONFIG", b"GET", b"appendfsync"),
        (b"CONFIG", b"GET", b"no-appendfsync-on-rewrite"),
        *(command for record in records for command in record.read_whole()),
        (b"TIME",),
        (b"INFO",),
    )
    facts = Facts.of(info)
    introduction = dict(zip(hello[::2], hello[1::2], strict=False)) if type(hello) is list else {}
    require_primary(facts.role or introduction.get(b"role", b"master").decode(errors="replace"))
    now = _seconds(time)

    # A copy whose slot has gone, or is going, answers with an error.
    copies = {
        record: reading_of(state, encoded, now, sent)
        for record, state, encoded in zip(records, stored[::2], stored[1::2], strict=True)
        if not isinstance(state, ReplyError) and not isinstance(encoded, ReplyError)
    }
    if not copies:
        raise next(reply for reply in stored if isinstance(reply, ReplyError))

    seen_as = dict(re.findall(rb"(\w+)=(\S*)", client if type(client) is bytes else b""))
    own_address = wire.stream.own_address
    is_local = own_address is not None and seen_as.get(b"addr") == own_address.encode()
    syncs_always = [fsync, on_rewrite] == [
        [b"appendfsync", b"always"],
        [b"no-appendfsync-on-rewrite", b"no"],
    ]
    place = seen_as.get(b"laddr", b"").decode(errors="replace") or None
    durable_at = place if syncs_always and facts.logs_writes else None
    loaded = loaded if type(loaded) is list else [0] * len(PRELOADED)
    missing = [script for script, is_loaded in zip(PRELOADED, loaded, strict=True) if not is_loaded]
    return _Greeting(facts, copies, is_local, seen_as.get(b"db", b"0"), durable_at, missing)


def _slots_for_copies(served: tuple[range, ...] | None) -> list[int]:
    """Highest first, because `redis-cli` moves a node's lowest slots first."""
    if served is None:
        return [0]
    if not served:
        raise Deposed("this Cluster node serves no slot")
    step = _SLOTS_BETWEEN_COPIES
    spread = [slot for slots in served for slot in slots[(-slots.start - 1) % step :: step]]
    return sorted(spread, reverse=True) or [max(slots[-1] for slots in served)]


async def _load(wire: Wire, scripts: list[Script]) -> list[Script]:
    """Returns those that could not be loaded."""
    commands = [(b"SCRIPT", b"LOAD", script.source) for script in scripts]
    replies = await wire.ask(*commands) if commands else []
    return [each for each, reply in zip(scripts, replies, strict=True) if type(reply) is not bytes]


async def _find_epoch(greeting: _Greeting) -> tuple[Record, Reading] | None:
    """The first copy of the record that describes this server, if there is one."""
    for record, reading in greeting.copies.items():
        epoch, seen = reading.epoch, rules.signs_of(greeting.facts, reading.server_time)
        if epoch is None or not rules.continues(epoch, seen):
            continue
        if seen.run_id is None and not await has_canary(record.wire, record.key, epoch.id):
            continue
        if epoch.sealed_for is None:
            return record, await _note_durability(record, reading, greeting.durable_at)
        if not rules.may_begin_again(epoch, reading.server_time):
            raise Deposed("this Redis has handed its locks over to a new primary")
        break  # only one copy is sealed, and that ends the epoch of them all
    return None


async def _note_durability(record: Record, reading: Reading, durable_at: str | None) -> Reading:
    """Any store that cannot see that every write reaches the disk withdraws that claim."""
    epoch = reading.epoch
    if epoch is None or epoch.durable_at is None or durable_at is not None:
        return reading
    await record.replace(reading, replace(epoch, durable_at=None))
    return reading  # it is out of date now, which the first look finds out


async def _begin_epoch(greeting: _Greeting, primary: Primary, location: Location) -> float:
    """Write a record for this server, unless another store is quicker. Returns when the server
    was confirmed."""
    facts, (first, *others) = greeting.facts, greeting.copies
    found = max(greeting.copies.values(), key=lambda reading: reading.confirmed)
    seen = rules.signs_of(facts, found.server_time)
    has_record = greeting.copies[first].epoch is not None  # whose version a flush would change
    durable_at = greeting.durable_at
    if has_record and found.epoch and rules.survived_restart(found.epoch, seen, durable_at):
        epoch = replace(found.epoch, signs=seen)
    else:
        epoch = rules.new_epoch(
            new_id().decode(),
            facts,
            found.server_time,
            found.epoch,
            found.confirmed,
            location.has_failed_over,
        )
        epoch = replace(epoch, durable_at=durable_at)
    _, known = await asyncio.gather(
        leave_canary(first.wire, first.key, epoch.id), _reserve(greeting.copies)
    )
    confirmation = await confirm(primary, location, first, epoch, is_stored=False)
    if found.epoch is None or found.epoch.id != epoch.id:
        reading, is_announced = await asyncio.gather(first.read(), local.can_announce(first))
        # The node says which slots it has. Just after a failover, our own map may lack some.
        arrivals = tuple(rules.Arrival(each[0], each[-1], 0) for each in confirmation.slots or ())
        epoch = replace(
            epoch,
            arrivals=arrivals,
            began=reading.server_time,
            lineage_began=epoch.lineage_began + reading.server_time - epoch.began,
            is_successor=epoch.is_successor or not is_announced,
            config_epoch=confirmation.config_epoch,
        )
    epoch = rules.revised(epoch, facts)
    if (await first.replace(known[first], epoch)).epoch == epoch:
        for record in others:
            await _unless_moved(partial(record.replace, epoch=epoch), known[record])
    return confirmation.asked_at


async def _reserve(copies: dict[Record, Reading]) -> dict[Record, Reading]:
    """This comes before the epoch is dated, so that no later flush can go unnoticed."""
    readings = (_unless_moved(record.reserve, known) for record, known in copies.items())
    return dict(zip(copies, await asyncio.gather(*readings), strict=True))


async def _unless_moved(change: Callable[[Reading], Awaitable[Reading]], known: Reading) -> Reading:
    """A copy of the record whose Cluster slot is on another node by now stays as it was known."""
    try:
        return await change(known)
    except ReplyError as error:
        if not has_code(error, "MOVED|ASK"):
            raise
        return known


def _seconds(time: Any) -> float:
    if is_withheld(time):
        raise Refused(f"locks need the TIME command: {describe(time)}")
    seconds, microseconds = checked(time)
    return int(seconds) + int(microseconds) / 1e6

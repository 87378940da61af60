"""Reads and writes an epoch's key in Redis. `lua/epoch.lua` is the other side.

The record is replaced only by compare-and-set on its version, so each change is a pure function of
the record as it is stored. The roster and the last confirmation live in the same key, and so are
lost or replicated exactly when the record is.
"""

import json
import re
from dataclasses import asdict
from math import inf
from typing import Any, NamedTuple

from ..._core import clock
from ..._core.timing import DRIFT
from ..packing import Command
from ..protocol import milliseconds, new_id
from ..scripts import EPOCH, Script
from ..transport.failures import Refused, describe, has_code, is_withheld
from ..transport.wire import Wire, checked
from .rules import Arrival, Cause, Epoch, Predecessor, Signs, Spans

_NO_VERSION, _NO_STATE = b"-", b"- 0"


class Reading(NamedTuple):
    """What the key held at one moment, which also relates the server's clock to ours.

    Redis read its clock somewhere between `sent` and `answered`. Each conversion takes the end of
    that range, and the drift, that is safe for its use.
    """

    epoch: Epoch | None
    version: bytes
    confirmed: float  # on the server's clock, as is `server_time`
    server_time: float
    sent: float
    answered: float
    has_turn: bool = False  # the caller is the one to confirm the primary next

    def no_later_than(self, server_time: float) -> float:
        """A time on our clock that is no later than this past time on the server's."""
        return self.sent - max(self.server_time - server_time, 0) * (1 + 2 * DRIFT)

    def no_earlier_than(self, server_time: float) -> float:
        """A time on our clock that is no earlier than this one on the server's, drift aside."""
        return self.answered + server_time - self.server_time

    def server_time_by(self, time: float) -> float:
        """A time that the server's clock had surely reached at this time on ours."""
        elapsed = time - self.answered
        return self.server_time + elapsed - abs(elapsed) * 2 * DRIFT


class Rosters(NamedTuple):
    """Each name on a roster has the server time until which its leases may be valid."""

    own: dict[str, float]
    inherited: dict[str, float]
    checked_in: list[str]


class Record:
    """An epoch's key, as one connection reaches it."""

    def __init__(self, wire: Wire, key: bytes, channel: bytes) -> None:
        self.wire = wire
        self.key = key
        self.channel = channel
        self.patience = inf  # a connection that is still opening gets all the time that it needs

    def read_state(self) -> Command:
        """Its reply starts with the version."""
        return (b"HGET", self.key, b"state")

    def read_whole(self) -> tuple[Command, Command]:
        """For `reading_of`. If the record changes in between, the next use of the version fails."""
        return self.read_state(), (b"HGET", self.key, b"record")

    async def read(self) -> Reading:
        return await self._run(None, b"read", b"no version is this")

    async def attend(
        self, known: Reading, member: bytes, cover: float, confirmed: float, turn_after: float
    ) -> Reading:
        """Stay on the roster for `cover`, and pass on a confirmation, which is on our clock.

        Nothing is done unless the reading that is returned has the known version.
        """
        own_confirmation = int(max(known.server_time_by(max(confirmed, -1e9)), 0) * 1000)
        times = milliseconds(cover), own_confirmation, milliseconds(turn_after)
        return await self._run(known, b"attend", known.version, member, *times)

    async def reserve(self, known: Reading) -> Reading:
        """A reading that `replace` can start from, where `known` has found the key missing. If
        another store has written a record since, it is still `known`, and `replace` will fail."""
        if known.version != _NO_VERSION:
            return known
        reading = await self._run(None, b"reserve", _NO_VERSION, new_id())
        return reading if reading.epoch is None else known

    async def replace(self, known: Reading, epoch: Epoch) -> Reading:
        """Returns what is stored afterwards, which is another store's record if that came first."""
        is_new = known.epoch is None or known.epoch.id != epoch.id
        encoded = json.dumps(asdict(epoch), separators=(",", ":")).encode()
        action = b"begin" if is_new else b"revise"
        return await self._run(None, action, known.version, new_id(), encoded, self.channel)

    def sign_off(self, member: bytes) -> Command:
        return (b"HDEL", self.key, member)

    def check_in(self, member: bytes) -> Command:
        return (b"HSET", self.key, b"+" + member, b"arrived " + member)

    async def has_older_release(self) -> bool:
        """Whether the mark is there that each store of 0.2.0 makes sure of before it is granted."""
        (found,) = await self._ask((b"EXISTS", self.key.removesuffix(b":epoch")))
        return bool(checked(found))

    async def rosters(self) -> Rosters:
        (values,) = await self._ask((b"HVALS", self.key))
        found = Rosters({}, {}, [])
        for kind, *words in (value.decode().split(" ") for value in checked(values)):
            if kind == "arrived":
                found.checked_in.append(words[0])
            elif kind in ("member", "inherited"):
                roster = found.own if kind == "member" else found.inherited
                roster.update(
                    zip(words[::2], (int(end) / 1000 for end in words[1::2]), strict=True)
                )
        return found

    async def _ask(self, command: Command) -> list[Any]:
        return await self.wire.ask(command, patience=self.patience)

    async def _run(self, known: Reading | None, *arguments: bytes | int) -> Reading:
        sent = clock.now()
        (reply,) = await self._ask((b"EVALSHA", EPOCH.sha, 1, self.key, *arguments))
        if has_code(reply, "NOSCRIPT"):
            (reply,) = await self._ask((b"EVAL", EPOCH.source, 1, self.key, *arguments))
        now, state, stored, has_turn = _require_lua(reply)
        reading = reading_of(state, stored, now / 1000, sent)._replace(has_turn=bool(has_turn))
        if known is not None and known.version == reading.version:
            return reading._replace(epoch=known.epoch)
        return reading


def reading_of(state: bytes | None, stored: bytes | None, now: float, sent: float) -> Reading:
    version, confirmed, *_ = (state or _NO_STATE).split(b" ")
    epoch = _decode(stored) if state else None
    return Reading(epoch, version, int(confirmed) / 1000, now, sent, clock.now())


def _decode(stored: bytes | None) -> Epoch | None:
    """A later release may add fields. What cannot be read is no record."""
    if not stored:
        return None
    try:
        everything = json.loads(stored)
        fields = {name: everything[name] for name in Epoch.__dataclass_fields__}
        if fields["inherited"] is not None:
            epoch_id, confirmed, spans = fields["inherited"]
            fields["inherited"] = Predecessor(epoch_id, confirmed, Spans(*spans))
        fields["signs"] = Signs(*fields["signs"])
        fields["cause"] = Cause(fields["cause"])
        fields["excused"] = Spans(*fields["excused"])
        fields["arrivals"] = tuple(Arrival(*each) for each in fields["arrivals"])
        return Epoch(**fields)
    except (ValueError, TypeError, KeyError):
        return None


# The canary is a script that is named after its epoch. It stands in for the run id of a server
# that shows none, since Redis keeps no script over a restart, and from version 7 replicates none.


def _canary(epoch_id: str) -> Script:
    return Script(b"return 1 -- " + epoch_id.encode())


async def leave_canary(wire: Wire, key: bytes, epoch_id: str) -> None:
    _require_lua((await wire.ask((b"EVAL", _canary(epoch_id).source, 1, key)))[0])


async def has_canary(wire: Wire, key: bytes, epoch_id: str) -> bool:
    (reply,) = await wire.ask((b"EVALSHA", _canary(epoch_id).sha, 1, key))
    return not has_code(reply, "NOSCRIPT") and bool(_require_lua(reply))


def _require_lua(reply: Any) -> Any:
    if is_withheld(reply) and not has_code(reply, "NOPERM|WRONGTYPE"):
        missing = re.search(r"MISSING (.*)", str(reply))
        what = missing[1] if missing else f"Lua scripts ({describe(reply)})"
        raise Refused(f"this server does not give us {what}, which locks need")
    return checked(reply)

"""The wire protocol: keys, records, requests, replies and pushes.

No other Python module knows how any of them is spelled. The other side is `lua/`, and
docs/keys.md describes what is stored.
"""

import re
from base64 import b32encode
from binascii import crc_hqx
from collections.abc import Iterable, Iterator
from functools import cache, lru_cache
from hashlib import sha1
from itertools import count, product
from math import ceil, inf
from typing import Any, Final, NamedTuple
from urllib.parse import quote, unquote

import hiredis

from .._core import clock
from .._core.snapshot import Holder, Snapshot, Waiter
from .._core.terms import EXCLUSIVE, PERMIT, Terms
from .packing import Command, Templates, pack_command, pack_keys
from .scripts import ACQUIRE, DETACH, EXTEND, INSPECT, RECLAIM, RELEASE, REVOKE, SWEEP, Script

# Keys

SLOTS = 16384


class Keys:
    """Those of one name. All hash to the lock key's Cluster slot."""

    __slots__ = ("all", "lock", "packed")

    def __init__(self, prefix: bytes, text: str) -> None:
        name = text.encode(errors="surrogatepass")
        self.lock = key = prefix + name
        stem = _stem(prefix, slot_of(key))
        # The lock, its backup, its slot's last fence, the order of waiters, their claims, their
        # processes' alarms, and their processes' renewals.
        self.all = (
            key, stem + b"b:" + name, stem + b"fence",
            stem + b"q:" + name, stem + b"w:" + name, stem + b"a:" + name, stem + b"p:" + name,
        )  # fmt: skip
        self.packed = pack_keys(self.all)


def slot_of(key: bytes) -> int:
    start = key.find(b"{") + 1
    end = key.find(b"}", start) if start else 0
    return crc_hqx(key[start:end] if end > start else key, 0) % SLOTS


@cache
def _tags() -> dict[int, bytes]:
    """A hash tag for each slot. These 16,384 words hit every slot once."""
    letters = b"@ABCDEFGHIJKLMNO"
    words = map(bytes, product(letters[:4], letters, letters, letters))
    return {crc_hqx(word, 0) % SLOTS: word for word in words}


def _stem(prefix: bytes, slot: int) -> bytes:
    return b"%b{%b}\0" % (prefix, _tags()[slot])


def check_prefix(prefix: str) -> bytes:
    if not isinstance(prefix, str):
        raise TypeError(f"prefix must be a str, not {type(prefix).__name__}")
    if "\0" in prefix:
        raise ValueError("prefix must not contain NUL")
    if "{" in prefix and not re.match(r"[^{]*\{[^}]+\}", prefix):
        raise ValueError(f"prefix {prefix!r} opens a hash tag with '{{' but does not complete it")
    return prefix.encode()


# A name's keys are as big as all the rest of its claim, so claims look them up for each request.
keys_of = lru_cache(1024)(Keys)


def lock_key(prefix: bytes, name: str) -> bytes:
    return prefix + name.encode(errors="surrogatepass")


def epoch_key(prefix: bytes, slot: int) -> bytes:
    return _stem(prefix, slot) + b"server:epoch"


def roster_keys(prefix: bytes, text: str) -> tuple[bytes, bytes]:
    """The members of a Shards, and when the time of each runs out."""
    name = text.encode(errors="surrogatepass")
    stem = _stem(prefix, slot_of(prefix + name))
    return stem + b"shards:" + name, stem + b"members:" + name


def success_key(prefix: bytes, name: str) -> bytes:
    """That of a Once. Those of its periods begin with it."""
    key = lock_key(prefix, name)
    return _stem(prefix, slot_of(key)) + b"d:" + key.removeprefix(prefix)


def is_success_key(prefix: bytes, key: bytes) -> bool:
    return key.startswith(b"}\0d:", len(prefix) + 5)


def name_in_slot(slot: int, text: str) -> str:
    """A name that lives in this slot, unless the prefix has a hash tag."""
    return f"{{{_tags()[slot].decode()}}}{text}"


def channel_of(prefix: bytes, client: bytes) -> bytes:
    return prefix + b"wake:" + client


def holders_channel(prefix: bytes, database: bytes) -> bytes:
    """Nothing is published on it. Its subscribers are counted, and a flush is of one database."""
    return channel_of(prefix, b"holders:" + database)


def epoch_channel(prefix: bytes) -> bytes:
    """The one that every client listens to."""
    return channel_of(prefix, b"epoch")


def watch_channel(prefix: bytes, key: bytes) -> bytes:
    return channel_of(prefix, b"watch:" + key)


def lock_pattern(prefix: bytes, pattern: str) -> bytes:
    return _escaped(prefix) + pattern.encode()


def helper_pattern(prefix: bytes, pattern: str = "*", kinds: bytes = b"bqwapd") -> bytes:
    """Matches the keys other than the lock's that belong to one name."""
    return b"%b{????}\0[%b]:%b" % (_escaped(prefix), kinds, pattern.encode())


def _escaped(prefix: bytes) -> bytes:
    return re.sub(rb"[][*?\\]", rb"\\\g<0>", prefix)


def name_of(prefix: bytes, key: bytes) -> str | None:
    """The name that a lock key or a helper key belongs to, if it can be one."""
    name = re.sub(rb"^\{....\}\0.:", b"", key.removeprefix(prefix))
    try:
        return name.decode(errors="surrogatepass") if name and b"\0" not in name else None
    except UnicodeDecodeError:
        return None


# Records

UNSUBSCRIBED: Final = b"-"  # in place of the id of a client that may not subscribe


def new_id() -> bytes:
    """The first letter tells a token from one of format asynclock1, whose record has no tail."""
    return b"n" + b32encode(clock.random.randbytes(10)).lower()


def tokens_of(session_id: bytes) -> Iterator[bytes]:
    """They are in order as text, which decides between waiters with equal places."""
    return map((session_id + b".%d").__mod__, count(10**9))


def origin_of(host: str, pid: int) -> bytes:
    return f"{quote(host)} {pid} ".encode()


def milliseconds(seconds: float) -> int:
    return ceil(round(seconds * 1000, 3))


class RecordParts(NamedTuple):
    """The terms of a record, which stand around the name of its task."""

    head: bytes
    tail: bytes
    is_plain: bool  # whether acquire_free.lua and release_free.lua apply

    def around(self, task_name: str) -> bytes:
        return self.head + task_name.replace("\0", "?").encode("utf-8", "replace") + self.tail


@lru_cache(256)
def record_parts(terms: Terms, client: bytes, origin: bytes, backed: bool) -> RecordParts:
    mode = terms.mode if terms.mode != PERMIT else str(terms.limit)
    cap = 0 if terms.max_hold == inf else terms.max_hold
    times = (terms.ttl, terms.stall_grace, terms.min_hold, cap)
    fields = " ".join([mode, *(str(milliseconds(t)) for t in times), "=" + quote(terms.candidate)])
    tail = b""
    if backed or terms.permits > 1 or terms.label:
        label = terms.label.encode(errors="replace")
        tail = b"\0%d %d %d %b" % (terms.limit, terms.permits, backed, label)
    is_plain = terms.mode == EXCLUSIVE and not (backed or terms.candidate or any(times[1:]))
    return RecordParts(b"%b %b %b" % (client, fields.encode(), origin), tail, is_plain)


class _Record(NamedTuple):
    token: str
    state: str
    fence: int
    since: int
    mode: str
    limit: int | None
    permits: int
    candidate: str | None
    host: str
    pid: int
    task: str
    label: str | None


def _read_record(record: bytes) -> _Record:
    fields = record.decode(errors="replace").split(" ", 16)
    _, token, state, fence, since, _, _, _, mode, _, _, _, _, candidate, host, pid, task = fields
    limit, permits, label = int(mode) if mode.isdigit() else 0, "1", ""
    if token.startswith("n") and "\0" in task:
        task, _, tail = task.partition("\0")
        own_limit, permits, _, label = tail.split(" ", 3)
        limit = int(own_limit)
    return _Record(
        token, "held" if state == "offered" else state, int(fence), int(since),
        PERMIT if limit else mode, limit or None, int(permits), unquote(candidate[1:]) or None,
        unquote(host), int(pid), task, label or None,
    )  # fmt: skip


# Requests

Request = tuple[Script, bytes]  # the script, and the packed EVALSHA that calls it

TRY: Final = b"try"  # take it if it is free or has been granted, and otherwise leave the queue
QUEUE: Final = b"queue"  # stand at `place`, or at the back if that is 0, and set the alarm
FOLLOW: Final = b"follow"  # stand behind `place`, in a line that has its alarm set already

_NO_TICKET = b"-"  # no token is this

_ACQUIRES, _RELEASES = Templates(ACQUIRE.sha, 7), Templates(RELEASE.sha, 7)


def acquire_request(
    keys: Keys,
    token: bytes,
    parts: RecordParts,
    task_name: str,
    how: bytes,
    serial: int,
    place: int,
    line_ttl: float,
    ticket: bytes,
) -> Request:
    """`serial` counts this token's acquire requests from 1. A `line_ttl` renews, for that long,
    every waiter that this process has on the name. A `ticket` asks for that detached hold."""
    terms = parts.around(task_name)
    if parts.is_plain and serial == 1 and not (place or line_ttl or ticket):
        template = _ACQUIRES[len(token), len(terms), len(how)]
        return ACQUIRE, template % (keys.packed, token, terms, how)
    renewal = b"%d" % milliseconds(line_ttl) if line_ttl else b"0"
    arguments: tuple[bytes, ...] = (token, terms, how, b"%d" % serial, b"%d" % place, renewal)
    if ticket:
        arguments += (ticket,)
    return ACQUIRE, _ACQUIRES[tuple(map(len, arguments))] % (keys.packed, *arguments)


def extend_request(
    keys: tuple[bytes, ...],
    token: bytes,
    fence: int,
    terms: bytes,
    adopt: int,
    held_for: float | None,
) -> Request:
    """`keys` are those of `extend_keys`, and empty `terms` leave the record's as they are.

    `adopt` is a fence to take in place of `fence`, or 0. `held_for` says for how long min_hold and
    max_hold have been running, and None leaves that to the record.
    """
    age = b"" if held_for is None else milliseconds(held_for)
    return script_request(EXTEND, keys, token, fence, terms, adopt or b"", age)


def extend_keys(prefix: bytes, name: str, backed: bool, adopts: bool) -> tuple[bytes, ...]:
    """As few as will do. Most extensions need only the lock key."""
    if backed or adopts:
        return keys_of(prefix, name).all[: 3 if adopts else 2]
    return (lock_key(prefix, name),)


def reclaim_request(
    keys: Keys, token: bytes, fence: int, terms: bytes, before: float, held_for: float
) -> Request:
    times = int(before * 1000), milliseconds(held_for)
    return script_request(RECLAIM, keys.all, token, fence, terms, *times)


def release_request(
    keys: Keys, token: bytes, fence: int, is_alone: bool, ticket: bytes, client: bytes
) -> Request:
    """`is_alone` is for a plain mutex that is unlikely to have waiters."""
    number = b"%d" % fence
    if is_alone:
        return RELEASE, _RELEASES[len(token), len(number)] % (keys.packed, token, number)
    ticket = ticket or _NO_TICKET
    template = _RELEASES[len(token), len(number), len(ticket), len(client)]
    return RELEASE, template % (keys.packed, token, number, ticket, client)


def detach_request(keys: Keys, token: bytes, fence: int, ticket: bytes, ttl: float) -> Request:
    return script_request(DETACH, keys.all, token, fence, ticket, milliseconds(ttl))


def sweep_request(keys: Keys) -> Request:
    return script_request(SWEEP, keys.all)


def script_request(script: Script, keys: tuple[bytes, ...], *arguments: bytes | int) -> Request:
    return script, pack_command((b"EVALSHA", script.sha, len(keys), *keys, *arguments))


def arguments_of(request: Request) -> list[bytes]:
    """The number of keys, the keys, and the rest."""
    reader = hiredis.Reader()
    reader.feed(request[1])
    command: list[bytes] = reader.gets()
    return command[2:]


def with_source(request: Request) -> Command:
    """The same request, for a server that lacks its script."""
    return (b"EVAL", request[0].source, *arguments_of(request))


# Replies. An acquire that is granted for its whole ttl returns just the fence, and an extension
# just its life in milliseconds. All others are one of these words, or a list that starts with one.

GRANTED: Final = b"held"  # fence, life
QUEUED: Final = b"queued"  # place, milliseconds until the alarm
RETURNED: Final = b"returned"  # the same, for a waiter that had been dropped
FOLLOWING: Final = b"following"  # place
BUSY: Final = b"busy"  # what `read_busy` reads
AGAIN: Final = b"again"  # an offer must be taken up, there is more to do, or a reclaim is late
ENDED: Final = b"ended"  # this token's hold is over, or the ticket is no good
RELEASED: Final = b"released"  # then any pushes for the caller's own process
DETACHED: Final = b"detached"
REVOKED: Final = b"revoked"
GONE: Final = b"gone"
UNBACKED: Final = b"unbacked"  # a reclaim would land in the backup key, and so must be backed


def misuse(name: str, error: Exception) -> ValueError | None:
    """What a script's error means, if it is the caller's mistake."""
    code, _, detail = str(error).removeprefix("ERR ").partition(" ")
    if code == "NOTALOCK":
        return ValueError(f"{name!r} cannot be a lock: its key has another type ({detail})")
    if code == "OTHERKIND":
        kind = {"exclusive": "a Lock, or an RWLock's writer", "read": "an RWLock"}.get(detail)
        return ValueError(f"{name!r} is in use as {kind or f'a Semaphore with limit={detail}'}")
    if code == "OTHERTICKET":
        return ValueError(f"this ticket for {name!r} is for another kind of lock or other permits")
    return None


def read_busy(reply: list[Any]) -> tuple[Holder, ...]:
    _, now, foreign_ttl, rows = reply
    return _holders(((_read_record(record), ends, now) for record, ends in rows), foreign_ttl)


def _holders(
    rows: Iterable[tuple[_Record, int, int]], foreign_ttl: int | None
) -> tuple[Holder, ...]:
    if foreign_ttl is not None:
        left = inf if foreign_ttl == -1 else max(foreign_ttl, 0) / 1000
        return (Holder(None, None, None, None, None, left, "foreign"),)
    return tuple(
        Holder(
            r.host, r.pid, r.task, r.fence, (now - r.since) / 1000, max(ends - now, 0) / 1000,
            r.mode, r.state, r.candidate, r.label, r.permits,
        )
        for r, ends, now in sorted(rows, key=lambda row: row[0].fence)
    )  # fmt: skip


class Inspection:
    """Reads a name page by page. A snapshot of several pages is not of one instant."""

    __slots__ = ("_after", "_cursor", "_foreign_ttl", "_holders", "_waiters", "keys", "size")

    def __init__(self, keys: Keys, with_waiters: bool) -> None:
        self.keys = keys
        self.size = 0  # how many claims there are, if there are several pages
        self._cursor, self._after = b"0", b"-inf" if with_waiters else b""
        self._foreign_ttl: int | None = None
        self._holders: dict[str, tuple[_Record, int, int]] = {}
        self._waiters: list[tuple[_Record, int]] = []

    @property
    def is_complete(self) -> bool:
        return not (self._cursor or self._after)

    @property
    def has_holder(self) -> bool:
        return bool(self._holders) or self._foreign_ttl is not None

    def request(self) -> Request:
        return script_request(INSPECT, self.keys.all, self._cursor, self._after)

    def read_page(self, reply: list[Any]) -> None:
        now, self._foreign_ttl, holders, waiters, self._cursor, self._after, self.size = reply
        for stored, ends in holders:
            record = _read_record(stored)
            self._holders[record.token] = (record, ends, now)
        self._waiters += [(_read_record(stored), now) for stored in waiters]

    def snapshot(self, name: str) -> Snapshot:
        rows = sorted(self._holders.values(), key=lambda row: row[0].fence)
        newest_first = [row[0] for row in rows[::-1]] + [record for record, _ in self._waiters]
        limit = next((record.limit for record in newest_first if record.limit), None)
        waiters = tuple(
            Waiter(
                r.host,
                r.pid,
                r.task,
                (now - r.since) / 1000,
                r.mode,
                r.candidate,
                r.label,
                r.permits,
            )
            for r, now in self._waiters
        )
        return Snapshot(name, _holders(rows, self._foreign_ttl), waiters, limit)


class Revocation:
    """Revokes the holders of a name page by page, or the one with a fence."""

    def __init__(self, keys: Keys, fence: int | None) -> None:
        self.count = 0
        self.is_complete = False
        self._keys = keys
        self._cursor = b"0"
        self._lowest, self._highest = (0, 2**53) if fence is None else (fence, fence)

    def request(self) -> Request:
        return script_request(REVOKE, self._keys.all, self._cursor, self._lowest, self._highest)

    def read_page(self, reply: list[Any]) -> None:
        revoked, self._cursor, self._highest = reply
        self.count += revoked
        self.is_complete = self._cursor == b"0"


# Pushes

LOOK: Final = b"look"  # the lock may come free sooner than this process was told
EPOCH: Final = b"epoch"  # the epoch's record has changed
NEWS: Final = b"news"  # for those that listen to a key
BACKED: Final = b"backed"  # as GRANTED, with the backup key written


def read_push(message: bytes) -> tuple[bytes, bytes, tuple[int, ...]]:
    """Its word; a key after LOOK or NEWS, or a token; and a grant's serial, fence and life."""
    word, _, rest = message.partition(b" ")
    if word in (LOOK, EPOCH, NEWS):
        return word, rest, ()
    token, *numbers = rest.split(b" ")
    return word, token, tuple(map(int, numbers))


# Tickets


def ticket_text(key: bytes, ticket: bytes) -> str:
    check = sha1(key + b"\0" + ticket, usedforsecurity=False).hexdigest()[:8]
    return f"asynclock-{ticket.decode()}-{check}"


def read_ticket(name: str, key: bytes, text: str) -> bytes:
    """The error quotes no ticket, since whoever has one can take the lock."""
    match = re.fullmatch(r"asynclock-(n[a-z2-7]{16})-[0-9a-f]{8}", text.strip())
    if match is None or ticket_text(key, match[1].encode()) != match[0]:
        raise ValueError(f"this text is not a ticket for lock {name!r} under this prefix")
    return match[1].encode()

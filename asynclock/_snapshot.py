"""Who holds a name and who waits for it, at one moment."""

from dataclasses import dataclass
from math import inf
from typing import Any
from urllib.parse import unquote


@dataclass(frozen=True, slots=True)
class Holder:
    """`mode` is "exclusive", "read", "permit", or "foreign" for another library's key, of which
    only `time_left` is known. `state` is "held", "revoked", or "released" while `min_hold` runs.
    """

    host: str | None
    pid: int | None
    task: str | None
    fence: int | None
    held_for: float | None
    time_left: float
    mode: str
    state: str = "held"
    candidate: str | None = None


@dataclass(frozen=True, slots=True)
class Waiter:
    host: str
    pid: int
    task: str
    waited: float
    mode: str
    candidate: str | None = None


@dataclass(frozen=True, slots=True)
class Snapshot:
    """Holders are oldest first, and waiters in queue order. `limit` is a semaphore's."""

    name: str
    holders: tuple[Holder, ...] = ()
    waiters: tuple[Waiter, ...] = ()
    limit: int | None = None


def read_snapshot(name: str, reply: list[Any]) -> Snapshot:
    """Make sense of what inspect.lua returns."""
    now, holding, waiting, foreign_ttl = reply
    holders, waiters, limit = [], [], None
    for state, fence, since, ends, terms in sorted(holding, key=lambda claim: claim[1]) + waiting:
        _, mode, _, _, _, _, label, host, pid, task = terms.decode().split(" ", 9)
        if mode.isdigit():
            limit, mode = limit or int(mode), "permit"
        host, candidate, age = unquote(host), unquote(label[1:]) or None, (now - since) / 1000
        if state == b"waiting":
            waiters.append(Waiter(host, int(pid), task, age, mode, candidate))
        else:
            left = max(ends - now, 0) / 1000
            state = "held" if state == b"offered" else state.decode()
            holders.append(Holder(host, int(pid), task, fence, age, left, mode, state, candidate))
    if foreign_ttl != -2:
        left = inf if foreign_ttl == -1 else foreign_ttl / 1000
        holders.append(Holder(None, None, None, None, None, left, "foreign"))
    return Snapshot(name, tuple(holders), tuple(waiters), limit)

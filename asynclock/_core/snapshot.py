"""Who holds a name and who waits for it."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Holder:
    """`mode` is "exclusive", "read", "permit", or "foreign" for another library's key, of which
    only `time_left` is known. `state` is "held", "revoked", "detached" until it is resumed, or
    "released" while `min_hold` runs.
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
    label: str | None = None
    permits: int = 1

    def __str__(self) -> str:
        if self.mode == "foreign":
            return "another library"
        if self.state == "detached":
            return f"a ticket from {_who(self)}, which is good for {self.time_left:.1f} s more"
        if self.state == "released":
            return f"the min_hold of {_who(self)}, for {self.time_left:.1f} s more"
        permits = f" with {self.permits} permits" if self.permits > 1 else ""
        return f"{_who(self)}{permits} for {self.held_for:.1f} s"


@dataclass(frozen=True, slots=True)
class Waiter:
    host: str
    pid: int
    task: str
    waited: float
    mode: str
    candidate: str | None = None
    label: str | None = None
    permits: int = 1

    def __str__(self) -> str:
        return _who(self)


@dataclass(frozen=True, slots=True)
class Snapshot:
    """Holders are oldest first, and waiters in queue order. `limit` is a semaphore's."""

    name: str
    holders: tuple[Holder, ...] = ()
    waiters: tuple[Waiter, ...] = ()
    limit: int | None = None


def _who(claim: Holder | Waiter) -> str:
    """All of it is another process's text, so it is quoted and cannot break a line."""
    where = f"task {claim.task!r} in {f'{claim.host}:{claim.pid}'!r}"
    return f"{claim.label!r} ({where})" if claim.label else where

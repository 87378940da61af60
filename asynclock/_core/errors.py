"""The exceptions that a lock raises."""

from enum import StrEnum
from typing import Any, NamedTuple, Self

from .snapshot import Holder

_LONGEST_NAME_SHOWN = 200


class LossKind(StrEnum):
    """Why a lease ended."""

    revoked = "revoked"  # by `revoke()`
    gone = "gone"  # Redis no longer has it, or a newer holder has been seen
    expired = "expired"  # it could not be renewed in time
    max_hold = "max_hold"
    closed = "closed"  # its store was closed, or its process is ending
    released = "released"  # it was used after its release, or released under a running block
    detached = "detached"
    forked = "forked"  # it belongs to the parent process


class Loss(NamedTuple):
    kind: LossKind
    reason: str


class LockError(Exception):
    """Base of the lock's own errors. `name` is the lock's name.

    `type(error)(*error.args)` builds it again, also after a trip through JSON, which is how job
    queues carry an exception to whoever reads the result.
    """

    _what = "failed"

    def __init__(self, name: str, reason: str) -> None:
        super().__init__(name, reason)
        self.name = name
        self.reason = reason

    def __str__(self) -> str:
        return f"lock {shorten(self.name)!r} {self._what}: {self.reason}"

    def __reduce__(self) -> tuple[type[Self], tuple[Any, ...], dict[str, Any]]:
        return type(self), self.args, vars(self)


class LockTimeout(LockError, TimeoutError):
    """Redis answered, and the lock stayed busy for `wait`. `holders` are up to five who had it."""

    _what = "is busy"

    def __init__(self, name: str, reason: str, holders: tuple[Holder, ...] = ()) -> None:
        super().__init__(name, reason)
        self.errno = self.strerror = None  # OSError takes any two arguments for these
        self.holders = holders

    @classmethod
    def after(cls, name: str, wait: float, holders: tuple[Holder, ...]) -> Self:
        reason = f"it was not free within {wait:g} s"
        return cls(name, f"{reason}; held by {holders[0]}" if holders else reason, holders)


class LockUnavailable(LockError):
    """Redis could not be reached, or refused."""

    _what = "is unavailable"


class LockLost(LockError):
    """The lease ended while it was in use. The outcome of work in flight is unknown."""

    _what = "was lost"

    def __init__(self, name: str, reason: str, kind: LossKind | str = LossKind.gone) -> None:
        super().__init__(name, reason)
        self.kind = LossKind(kind)
        self.args = (name, reason, self.kind.value)


class LastingRefusal(Exception):
    """The cause of a `LockUnavailable` that only a person can put right."""


def shorten(name: str) -> str:
    """A MultiLock's name can run to megabytes."""
    return name if len(name) <= _LONGEST_NAME_SHOWN else name[:_LONGEST_NAME_SHOWN] + "..."

"""The exceptions that a lock raises."""

from typing import Self


class LockError(Exception):
    """Base of the lock's own errors. `name` is the lock's name."""

    _what = "failed"

    def __init__(self, name: str, reason: str) -> None:
        super().__init__(f"lock {name!r} {self._what}: {reason}")
        self.name = name
        self.reason = reason

    def __reduce__(self) -> tuple[type[Self], tuple[str, str]]:
        return type(self), (self.name, self.reason)


class LockTimeout(LockError, TimeoutError):
    """Redis answered, and the lock stayed busy for `wait`."""

    _what = "is busy"


class LockUnavailable(LockError):
    """Redis could not be reached, or refused."""

    _what = "is unavailable"


class LockLost(LockError):
    """The lease ended while it was in use. The outcome of work in flight is unknown."""

    _what = "was lost"

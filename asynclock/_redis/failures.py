"""What a request can end in other than a reply, and what each of those means for a retry."""

import re

from redis import exceptions

NO_ANSWER = "Redis did not answer in time"


class Again(Exception):
    """Nothing ran, and sending the request again now should work."""


READY = Again()  # the request was parked until there was a connection for it


class Unreachable(Exception):
    """No connection could be made, so nothing ran."""


class Broken(Exception):
    """The connection failed with the request on it. It may have run, and may yet."""


class Refused(Exception):
    """Only a change of settings will help."""


class Unacknowledged(Exception):
    """The request ran, but too few replicas have confirmed it."""


class Restarted(Exception):
    """The server may have forgotten locks that are still in use."""

    def __init__(self) -> None:
        super().__init__("Redis restarted too recently to know which locks are still held")


def _has_code(error: Exception, codes: str) -> bool:
    # Redis 6.2 puts the error of a script's command after a text of its own.
    return re.search(rf"(^|: -?)({codes})\b", str(error)) is not None


def is_migrating(error: Exception) -> bool:
    return isinstance(error, exceptions.TryAgainError) or "non local key" in str(error)


def is_deposed(error: Exception) -> bool:
    return isinstance(error, exceptions.ReadOnlyError) or _has_code(error, "READONLY|UNBLOCKED")


def may_pass(error: Exception) -> bool:
    """Whether waiting can help."""
    if not isinstance(error, exceptions.ResponseError):
        return not isinstance(error, Refused)
    return (
        isinstance(error, exceptions.ClusterDownError | exceptions.AskError)
        or is_migrating(error)
        or _has_code(error, "BUSY|NOREPLICAS|MISCONF")
    )


def is_lasting(error: BaseException | None) -> bool:
    """Whether only a person can put it right."""
    return isinstance(error, Refused | exceptions.NoPermissionError)


def describe(error: BaseException) -> str:
    # Redis quotes the arguments of a command that it does not know, and that can be AUTH.
    text = str(error).partition(", with args beginning with")[0]
    return text or ("no answer in time" if isinstance(error, TimeoutError) else repr(error))


def connection_lost(error: Exception) -> Broken:
    return Broken(f"lost the connection to Redis: {describe(error)}")


def connect_failure(error: Exception) -> Exception:
    if isinstance(error, Refused | Unreachable):
        return error
    if isinstance(error, exceptions.AuthenticationError | exceptions.AuthorizationError):
        return Refused(f"Redis refused the credentials: {describe(error)}")
    if not may_pass(error):
        return Refused(f"Redis refused the connection: {describe(error)}")
    return Unreachable(f"cannot reach Redis: {describe(error)}")

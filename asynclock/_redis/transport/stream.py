"""What the lock needs from a client library: where Redis is, and a connection to it.

`adapter` implements this for redis-py, valkey-py and fakeredis. A simulation may bring its own.
"""

from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass
from typing import Any, Protocol

Address = tuple[str, int]


class ReplyError(Exception):
    """An error reply. Its text is as Redis sent it, so it starts with a code such as NOSCRIPT."""


class CredentialsRefused(Exception):
    """Redis answered a dial, and would not accept the user or the password."""


class Listener(Protocol):
    def on_reply(self, reply: Any) -> None:
        """A RESP2 reply or push: bytes, an int, None, a list of these, or a `ReplyError`."""

    def on_replies(self, replies: list[Any]) -> None:
        """Several of them, straight from a callback of the event loop. Tasks may run in it."""

    def on_lost(self, error: Exception) -> None:
        """The connection has failed. Called at most once, never after `close` or from `write`."""


class Stream(Protocol):
    """One open connection, authenticated and on the right database. It never reconnects."""

    @property
    def own_address(self) -> str | None:
        """Our end as CLIENT INFO would print it, if the peer is on loopback or a Unix socket."""

    @property
    def in_process(self) -> bool:
        """Whether the server lives inside this process, as fakeredis does."""

    def write(self, data: bytes) -> None:
        """Send packed commands. Never blocks and never raises."""

    def peer_has_closed(self) -> bool:
        """Whether the kernel knows that the peer is gone. Safe from any thread."""

    def close(self) -> None:
        """Hang up at once and silently. May be repeated, and works after the loop has closed."""


# Reads the client's current settings and connects, with no timeout and no retry of its own. It
# raises CredentialsRefused, ReplyError, or any other Exception if Redis was not reached. A cancel
# leaves nothing open.
Dialer = Callable[[Listener], Awaitable[Stream]]


@dataclass(frozen=True, slots=True)
class Deployment:
    """What a user's client points at."""

    server: Hashable  # equal for clients that surely talk to the same server
    database: int
    synchronous: bool
    connect_timeout: float | None
    has_credential_provider: bool
    # Has the function called, on the closing thread, whenever the user closes the client. A bound
    # method is held weakly.
    on_close: Callable[[Callable[[], None]], None]


@dataclass(frozen=True, slots=True)
class OneAddress(Deployment):
    dial: Dialer


@dataclass(frozen=True, slots=True)
class Sentinels(Deployment):
    service: str
    sentinels: Callable[[], list[Dialer]]
    dialer_of: Callable[[Address], Dialer]  # of a primary, as the Sentinels name it


@dataclass(frozen=True, slots=True)
class Cluster(Deployment):
    seeds: tuple[Address, ...]
    remap: Callable[[Address], Address]  # from what a node announces to what we must dial
    dialer_of: Callable[[Address], Dialer]  # of an address after `remap`

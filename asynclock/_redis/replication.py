"""Makes writes count only once the replicas have them."""

from collections.abc import Callable
from math import inf
from time import monotonic
from typing import Any

from .connections import read_info
from .failures import Broken, Unacknowledged, describe
from .server import SILENT_AFTER, Server
from .wire import Callback, Wire

_RECOUNT_AFTER = 0.25
_COUNT_HOLDS_FOR = 1.0
_LONGEST_WAIT = 0.5


class Replication:
    """The replica count of one connection, and the WAITs on it.

    The count only rises. Missing replicas are how a deposed primary looks, so they end the
    connection, and the next one asks who the primary is before it settles for fewer.
    """

    def __init__(
        self, wire: Wire, server: Server, online: int, sees_info: bool, fail: Callback
    ) -> None:
        self._wire = wire
        self._server = server
        self.sees_info = sees_info
        self._fail = fail
        self._fixed = server.settings.replicas is not None
        self._online = online
        self._covered: list[Callback] = []
        self._failure: Exception | None = None
        self._waited_at = -inf
        self._short_since = inf
        self._counted_at = monotonic()
        self.recount_at = self._counted_at + _RECOUNT_AFTER
        self.needed = online if server.settings.replicas is None else server.settings.replicas

    def surely_none(self, now: float) -> bool:
        """Whether a write that we only heard of, and cannot WAIT for, may count."""
        return not self.needed and (self._fixed or now < self._counted_at + _COUNT_HOLDS_FOR)

    def recent_failure(self, now: float) -> Exception | None:
        return self._failure if now < self._waited_at + 2 * _LONGEST_WAIT else None

    def count_at_least(self, online: int) -> None:
        self._online = max(self._online, online)
        if not self._fixed:
            self.needed = self._server.replicas = max(self.needed, online)

    def recount(self, patience: float, then: Callable[[], None]) -> None:
        asked_at = monotonic()
        self.recount_at = inf

        def counted(reply: Any) -> None:
            if isinstance(reply, bytes):
                info = read_info(reply)
                if info.get("role") == "slave":
                    return self._fail(Broken("Redis has become a replica"))
                online = self._server.count_replicas(info)
                if online < min(self.needed, self._online):
                    return self._fail(Broken("Redis has lost a replica, or is no longer primary"))
                self.count_at_least(online)
            self._counted_at, self.recount_at = asked_at, asked_at + _RECOUNT_AFTER
            then()

        command = (b"INFO", b"replication") if self.sees_info else (b"TIME",)
        self._wire.send(command, counted, patience)

    def confirm(self, callback: Callback, patience: float) -> None:
        """Call back with None once the replicas have the write whose reply was just read.

        Replies come in order, so a WAIT that is still pending stands behind that write too.
        """
        if not self._covered:
            timeout = max(int(min(patience / 2, _LONGEST_WAIT) * 1000), 1)
            self._wire.send((b"WAIT", self.needed, timeout), self._waited, patience)
        self._covered.append(callback)

    def _waited(self, reply: Any) -> None:
        failure = None
        if isinstance(reply, Exception):
            failure = Unacknowledged(f"WAIT failed: {describe(reply)}")
        elif reply < self.needed:
            failure = Unacknowledged(f"only {reply} of {self.needed} replicas acknowledged it")
            self.recount_at = 0.0
        self._failure, self._waited_at = failure, monotonic()
        covered, self._covered = self._covered, []
        for callback in covered:
            callback(failure)
        if failure is None:
            self._short_since = inf
        elif isinstance(reply, int) and (self._fixed or not self.sees_info):
            self._short_since = min(self._short_since, monotonic())
            if monotonic() > self._short_since + (1 if self._fixed else SILENT_AFTER):
                self._fail(Broken(f"{failure}, so Redis may no longer be primary"))

"""What a store knows about one primary: its fitness, its replicas and its restarts."""

import re
from dataclasses import dataclass
from math import inf
from time import monotonic
from typing import Any

from .failures import Refused, Unreachable

SILENT_AFTER = 3
_REPLICA = "this Redis is a replica, and locks need the primary"


@dataclass(frozen=True, slots=True)
class Settings:
    prefix: bytes
    replicas: int | None
    allow_eviction: bool
    restart_grace: float | None


class Server:
    """Outlives connections and event loops, since a restart shows only between two of them."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.run_id: str | None = None
        self.started = -inf  # no earlier than the last start that we must wait out
        self.replicas = 0  # how many the last connection counted
        self.dial_time = 1.0  # what to allow for connecting, at least
        self._run_ids: dict[object, str] = {}  # by address: a failover is no restart
        self._client_ids: dict[object, int] = {}
        self._unsynced_since: dict[object, float] = {}

    def admit(self, info: dict[str, Any], address: object) -> None:
        """Check the INFO of a new connection."""
        if info.get("role") == "slave":
            raise Unreachable(_REPLICA)
        policy = info.get("maxmemory_policy", "noeviction")
        if info.get("maxmemory") and policy != "noeviction" and not self.settings.allow_eviction:
            raise Refused(
                f"Redis may evict a held lock (maxmemory-policy is {policy}). Set maxmemory-policy"
                " to noeviction, or accept the risk with Store(redis, allow_eviction=True)"
            )
        run_id = str(info.get("run_id"))
        restarted = self._run_ids.get(address, run_id) != run_id
        if restarted or (self.settings.restart_grace is not None and run_id != self.run_id):
            # Redis subtracts two times that are each cut to whole seconds.
            fraction = info.get("server_time_usec", 0) % 1_000_000 / 1e6
            uptime = max(info.get("uptime_in_seconds", 0) - 1 + fraction, 0)
            self.started = max(self.started, monotonic() - uptime)
        self.run_id = self._run_ids[address] = run_id

    def admit_unseen(self, hello: dict[bytes, Any], address: object) -> None:
        """Without INFO, the one sign of a restart is that client ids begin again."""
        if self.settings.restart_grace is not None:
            raise Refused("restart_grace needs the server's uptime: allow this user INFO")
        if hello.get(b"role") == b"replica":
            raise Unreachable(_REPLICA)
        if (client_id := hello.get(b"id")) is not None:
            if client_id <= self._client_ids.get(address, 0):
                self.started = monotonic()
            self._client_ids[address] = client_id

    def count_replicas(self, info: dict[str, Any]) -> int:
        """How many replicas are online and not silent."""
        now = monotonic()
        online = {
            (replica["ip"], replica["port"]): replica["offset"]
            for field, replica in info.items()
            if re.fullmatch(r"slave\d+", field)
            and replica["state"] == "online"
            and replica["lag"] <= SILENT_AFTER
        }
        # One that is loading a snapshot shows as online and prompt, but acknowledges nothing.
        self._unsynced_since = {
            address: self._unsynced_since.get(address, now)
            for address, offset in online.items()
            if offset == 0 and info["master_repl_offset"] > 0
        }
        silent = sum(now - since > SILENT_AFTER for since in self._unsynced_since.values())
        return len(online) - silent

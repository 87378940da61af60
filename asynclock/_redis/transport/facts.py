"""What a server says of itself. Any field of INFO may be missing, and is then None: unknown."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import Self

_FIELD = re.compile(
    r"^(run_id|uptime_in_seconds|server_time_usec|tcp_port|role|connected_slaves|slave\d+"
    r"|master_replid2?|second_repl_offset|repl_backlog_(?:first_byte_offset|active)|sync_full"
    r"|sync_partial_ok|maxmemory|maxmemory_policy|aof_enabled):([^\r\n]*)",
    re.MULTILINE,
)
MOST_REPLICAS = 1000


@dataclass(frozen=True, slots=True)
class Facts:
    run_id: str | None = None
    uptime: float | None = None  # at least
    port: int | None = None
    role: str | None = None
    replicas: tuple[str, ...] | None = None  # by address, or numbered where none is given
    prompt_replicas: int = 0  # those that are online and not known to lag
    history: str | None = None  # the id of its stream of writes
    forked_from: str | None = None  # the history that it took over, or "" if none
    has_replicated: bool = False  # it provably took over by promotion, and not from a file
    full_syncs: int | None = None  # how many copies it has sent, unless the last is long past
    partial_syncs: int | None = None  # how often a replica has come back and needed no copy
    eviction: str | None = None  # the policy, or "noeviction" where there is no memory limit
    logs_writes: bool = False

    @classmethod
    def of(cls, info: bytes) -> Self:
        fields = dict(_FIELD.findall(info.decode(errors="replace")))

        def number(name: str) -> int | None:
            return int(fields[name]) if re.fullmatch(r"-?\d{1,20}", fields.get(name, "")) else None

        uptime: float | None = number("uptime_in_seconds")
        if uptime is not None:  # Redis subtracts two times that are each cut to whole seconds
            uptime = max(uptime - 1 + (number("server_time_usec") or 0) % 10**6 / 1e6, 0)
        listed = [
            dict(re.findall(r"(\w+)=([^,]*)", line))
            for name, line in fields.items()
            if name.startswith("slave")
        ]
        count = number("connected_slaves")
        listed += [{}] * (min(count or 0, MOST_REPLICAS) - len(listed))
        forked_from = fields.get("master_replid2")
        backlog_from, forked_at = map(
            number, ("repl_backlog_first_byte_offset", "second_repl_offset")
        )
        return cls(
            run_id=fields.get("run_id") or None,
            uptime=uptime,
            port=number("tcp_port"),
            role=fields.get("role") or None,
            replicas=None if count is None and not listed else _addresses(listed),
            prompt_replicas=sum(
                replica.get("state", "online") == "online" and replica.get("lag", "0") in ("0", "1")
                for replica in listed
            ),
            history=fields.get("master_replid"),
            forked_from=forked_from if forked_from is None or forked_from.strip("0") else "",
            has_replicated=bool(backlog_from and forked_at and backlog_from < forked_at),
            full_syncs=None if number("repl_backlog_active") == 0 else number("sync_full"),
            partial_syncs=number("sync_partial_ok"),
            eviction="noeviction" if number("maxmemory") == 0 else fields.get("maxmemory_policy"),
            logs_writes=number("aof_enabled") == 1,
        )


def numbered(count: int) -> tuple[str, ...]:
    """Stand-ins for the addresses of replicas that can only be counted."""
    return _addresses([{}] * count)


def _addresses(listed: list[dict[str, str]]) -> tuple[str, ...]:
    addresses: list[str] = []
    repeats: Counter[str] = Counter()  # behind one NAT, or with no address at all
    for replica in listed:
        address = f"{replica.get('ip', '')}:{replica.get('port', '')}"
        addresses.append("+" * repeats[address] + address)
        repeats[address] += 1
    return tuple(addresses)

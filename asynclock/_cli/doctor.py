"""Checks whether a deployment is fit for locks, and says what to change."""

import asyncio
import re
import secrets
from collections.abc import AsyncIterator
from contextlib import suppress
from statistics import median
from time import perf_counter
from typing import Any, NamedTuple

from redis.asyncio import Redis
from redis.exceptions import NoPermissionError, RedisClusterException, RedisError, ResponseError
from rich.console import Group, RenderableType
from rich.padding import Padding

from .. import Lock, LockError
from .target import Target
from .text import explain, plain, table

OK, WARN, FAIL = "ok", "warn", "fail"
_COLOURS = {OK: "green", WARN: "yellow", FAIL: "bold red"}
_SLOW = 0.01

# Each command that a lock uses, in a form that passes the ACL check and then changes nothing.
NEEDED = (
    "EVALSHA 0 0", "EVAL return 0", "TIME", "TYPE key", "EXISTS key", "GET key", "SET key 0 XX",
    "DEL key", "PTTL key", "PEXPIRE key 0", "PEXPIREAT key 0", "HGET key 0", "HSET key 0 0 0",
    "HDEL key 0", "HLEN key", "HVALS key", "ZADD key XX 0 0", "ZREM key 0", "ZSCORE key 0",
    "ZRANGE key 0 0", "ZRANGEBYSCORE key 0 0", "ZREMRANGEBYSCORE key 0 0",
)  # fmt: skip
_USEFUL = {
    "waiters poll": ("SUBSCRIBE channel", "PUBLISH channel 0", "PUBSUB NUMSUB"),
    "scripts are sent in full": ("SCRIPT LOAD return",),
    "eviction goes unnoticed": ("INFO server",),
    "replicas cannot acknowledge": ("WAIT 0 1",),
    "ls fails": ("SCAN 0 COUNT 1",),
}


class Finding(NamedTuple):
    check: str
    status: str
    detail: str
    fix: str | None = None


async def examine(target: Target) -> dict[str, list[Finding]]:
    """The findings for each primary by its address, and under "all" for the whole."""
    name = f"doctor:{secrets.token_hex(8)}"
    lock = Lock(target.store(), name, ttl=min(target.restart_grace or 5, 5), wait=0)

    async def collect(client: Redis) -> list[Finding]:
        return [finding async for finding in _examine(client, target, name)]

    try:
        async with target.primaries() as clients:
            findings = await asyncio.gather(*map(collect, clients.values()))
            report = dict(zip(clients, findings, strict=True))
    except (RedisError, RedisClusterException) as error:
        return {"all": [_unreachable(error)]}
    try:
        async with lock:
            trial = Finding("lock", OK, "a trial lock was taken and released")
    except LockError as error:
        trial = Finding("lock", FAIL, explain(error.reason))
    return {**report, "all": [trial]}


def render(report: dict[str, list[Finding]]) -> RenderableType:
    parts: list[RenderableType] = []
    for server, findings in report.items():
        rows: list[tuple[object, ...]] = []
        for check, status, detail, fix in findings:
            rows.append((plain(status.ljust(4), _COLOURS[status]), check.ljust(11), detail))
            if fix:
                rows.append(("", "", plain(f"fix: {fix}", "cyan")))
        grid = table(("", "", ""), rows)
        grid.show_header = False
        parts += [plain(server, "bold"), Padding(grid, (0, 0, 0, 2), expand=False)]
    return Group(*parts)


async def _examine(client: Redis, target: Target, name: str) -> AsyncIterator[Finding]:
    try:
        yield await _round_trip(client)
        try:
            info = await client.info()
        except ResponseError:
            for check in ("eviction", "persistence", "replicas"):
                yield Finding(check, WARN, "unknown: INFO is denied", "allow this user +info")
        else:
            yield _eviction(info, target)
            yield _persistence(info, await _setting(client, "appendfsync"), target)
            yield _replicas(info, target)
        yield await _rights(client, target, name)
    except RedisError as error:
        yield _unreachable(error)


def _unreachable(error: Exception) -> Finding:
    # Cut off what may hold a password: the arguments of an unknown AUTH, or a client's repr.
    cause = re.split(r", with args beginning with| : <", str(error))[0]
    return Finding("connection", FAIL, explain(cause), "check the URL and the topology options")


async def _round_trip(client: Redis) -> Finding:
    times = []
    for _ in range(9):
        began = perf_counter()
        with suppress(ResponseError):
            await client.time()
        times.append(perf_counter() - began)
    detail = f"{median(times) * 1000:.2f} ms"
    if median(times) < _SLOW:
        return Finding("round trip", OK, detail)
    fix = f"use a nearer Redis, or keep every ttl above {median(times) * 20:.1f} s"
    return Finding("round trip", WARN, detail, fix)


async def _setting(client: Redis, name: str) -> str | None:
    try:
        return str((await client.config_get(name))[name])
    except (ResponseError, KeyError):
        return None


def _eviction(info: dict[str, Any], target: Target) -> Finding:
    policy = info.get("maxmemory_policy", "noeviction")
    if policy == "noeviction" or not info.get("maxmemory"):
        return Finding("eviction", OK, "keys are never evicted")
    status = WARN if target.allow_eviction else FAIL
    detail = f"{policy} may evict a held lock"
    return Finding("eviction", status, detail, "set maxmemory-policy to noeviction")


def _persistence(info: dict[str, Any], fsync: str | None, target: Target) -> Finding:
    logged = info.get("aof_enabled")
    if logged and fsync == "always":
        return Finding("persistence", OK, "every write reaches the disk")
    detail = "a crash may forget the newest locks" if logged else "a restart forgets held locks"
    if target.restart_grace or (target.quorum and target.restart_grace is None):
        return Finding("persistence", OK, f"{detail}, which the restart grace covers")
    fix = "give every client a restart grace, or set appendonly yes and appendfsync always"
    return Finding("persistence", WARN, detail, fix)


def _replicas(info: dict[str, Any], target: Target) -> Finding:
    if info.get("role") == "slave":
        return Finding("replicas", FAIL, "this server is a replica", "connect to its primary")
    states = [value["state"] for field, value in info.items() if re.fullmatch(r"slave\d+", field)]
    online = states.count("online")
    detail = f"{online} online"
    if online < (target.replicas or 0):
        detail += f", but {target.replicas} must acknowledge"
        return Finding("replicas", FAIL, detail, "add replicas, or lower --replicas")
    if online and target.replicas == 0:
        detail += " but not waited for, so a failover may forget held locks"
        return Finding("replicas", WARN, detail, "leave out --replicas 0")
    if not online and not target.quorum:
        detail = "none, so locks stop when this server does"
        return Finding("replicas", WARN, detail, "add a replica under Sentinel or Cluster")
    return Finding("replicas", OK, detail)


async def _rights(client: Redis, target: Target, name: str) -> Finding:
    prefix = re.sub(r"[][*?\\]", r"\\\g<0>", target.prefix)
    words = {"key": target.prefix + name, "channel": f"{target.prefix}wake:{name}"}
    needed = (*NEEDED, "CLUSTER SLOTS") if target.cluster else NEEDED
    effects: dict[str, None] = {}
    rules: dict[str, None] = {}
    for effect, probes in {"locks fail": needed, **_USEFUL}.items():
        for probe in probes:
            try:
                await _try(client, [words.get(word, word) for word in probe.split()])
            except NoPermissionError as error:
                effects[effect] = rules[_rule(probe, str(error), prefix)] = None
            except ResponseError:
                pass
    if not effects:
        return Finding("rights", OK, "this user may do all that locks need")
    status = FAIL if "locks fail" in effects else WARN
    user = client.connection_pool.connection_kwargs.get("username") or "default"
    detail = "rights are missing, so " + ", ".join(effects)
    return Finding("rights", status, detail, f"ACL SETUSER {user} {' '.join(rules)}")


async def _try(client: Redis, command: list[str]) -> None:
    connection = await client.connection_pool.get_connection()  # type: ignore[no-untyped-call]
    try:
        await connection.send_command(*command)
        await connection.read_response()
        if command[0] == "SUBSCRIBE":
            await connection.disconnect()
    finally:
        await client.connection_pool.release(connection)


def _rule(probe: str, refusal: str, prefix: str) -> str:
    """What to add to an ACL. A refused command hides whether its key or channel is allowed."""
    command, *arguments = probe.lower().split()
    if "to run" not in refusal:
        return f"~{prefix}*" if "key" in arguments else f"&{prefix}wake:*"
    has_subcommand = command in ("script", "pubsub", "cluster")
    return f"+{command}|{arguments[0]}" if has_subcommand else f"+{command}"

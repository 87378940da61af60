"""Store and Quorum: where locks live, and the settings that belong to servers."""

import os
from collections.abc import AsyncIterator, Iterable
from functools import lru_cache
from math import inf
from typing import Any, Self
from weakref import WeakValueDictionary

from .._core.backend import Backend
from .._core.snapshot import Snapshot
from .._core.terms import EXCLUSIVE, Seconds, Terms, check_ttl, flag, seconds, terms_of
from .._core.timing import SHORTEST_TTL
from .._redis.protocol import check_prefix
from .._redis.quorum import QuorumBackend
from .._redis.store import StoreBackend
from .._redis.transport import adapter
from .._redis.transport.adapter import Client, SyncClient
from .._redis.transport.settings import Settings
from .._redis.transport.stream import Deployment
from .misuse import StaysInProcess

_GRACE_VARIABLE = "ASYNCLOCK_RESTART_GRACE"
_QUORUM_GRACE: Any = object()  # stands for "not given", since None has a meaning of its own


class Servers(StaysInProcess):
    """What a Store and a Quorum have in common."""

    _backend: Backend

    async def locks(
        self, pattern: str = "*", *, everything: bool = False
    ) -> AsyncIterator[Snapshot]:
        """A snapshot of each held name that matches the Redis glob `pattern`, sorted by name.

        A string with no TTL is taken for someone's data and left out, unless `everything` is set.
        """
        if not isinstance(pattern, str):
            raise TypeError(f"pattern must be a str, not {type(pattern).__name__}")
        async for snapshot in self._backend.snapshots(pattern):
            if everything or any(holder.time_left < inf for holder in snapshot.holders):
                yield snapshot

    async def ready(self, *, ttl: Seconds | None = None) -> None:
        """Raise what an acquire with this `ttl` would meet now. For start-up and readiness probes.

        The default is that of `Lock`, or `restart_grace` if that is shorter.
        """
        longest = self._backend.longest_ttl
        life = seconds("ttl", min(10, longest) if ttl is None else ttl, SHORTEST_TTL)
        check_ttl(life, longest)
        await self._backend.ready(_terms_of_probe(life))

    async def aclose(self) -> None:
        """End what this event loop holds or awaits through this store, and through no other.

        The connections close, unless another store is using them. A running block is cancelled as
        for any loss, and its key goes when it exits. Further use on this loop raises
        `LockUnavailable`, until `async with` opens the store again.
        """
        await self._backend.aclose()

    async def __aenter__(self) -> Self:
        self._backend.reopen()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()


class Store(Servers):
    """Settings that belong to a server, not to a lock. Pass it to a lock in place of a client.

    It needs no closing, and costs nothing to build for each use: all clients and stores with the
    same address and settings share two connections, which close when idle or with their event
    loop. It may be shared between threads, event loops and forks, and between `asynclock` and
    `asynclock.sync`.

    Args:
        redis: Any redis-py or valkey-py client. Only its address and credentials are used.
        prefix: Put before every key and channel.
        replicas: How many replicas must acknowledge each grant and renewal. By default none need
            to. With any number, a promoted replica grants at once, with no grace period.
        allow_eviction: Accept a server that may evict a held lock.
        restart_grace: Stands in for each lock's `ttl` in the grace period of a new primary, so no
            `ttl` may be longer. 0 turns the grace period off, for throwaway servers. The default
            is the environment variable ASYNCLOCK_RESTART_GRACE, if that is set.
    """

    def __init__(
        self,
        redis: Client | SyncClient | Deployment,
        *,
        prefix: str = "asynclock:",
        replicas: int | None = None,
        allow_eviction: bool = False,
        restart_grace: Seconds | None = None,
    ) -> None:
        self._client = redis
        grace = _grace_from_environment(None) if restart_grace is None else restart_grace
        settings = _settings(prefix, replicas, allow_eviction, grace)
        self._backend = self._make_backend(_deployment_of(redis), settings)

    def _make_backend(self, deployment: Deployment, settings: Settings) -> Backend:
        return StoreBackend(deployment, settings)


class Quorum(Servers):
    """Three or more independent servers, passed to a lock in place of a client.

    A lock is held while a majority of them hold it. There is no queue: waiters try again after
    a random pause, and no order is promised. It serves `Lock`, `MultiLock` and `Election`.

    Args:
        clients: One redis-py or valkey-py client for each server.
        restart_grace, prefix, allow_eviction: As for `Store`, but `restart_grace` is 10 by default.
    """

    def __init__(
        self,
        clients: Iterable[Client | SyncClient | Deployment],
        *,
        restart_grace: Seconds | None = _QUORUM_GRACE,
        prefix: str = "asynclock:",
        allow_eviction: bool = False,
    ) -> None:
        if not isinstance(clients, Iterable):
            raise TypeError("a Quorum takes a list of clients, one for each server")
        if restart_grace is _QUORUM_GRACE:
            restart_grace = _grace_from_environment(10)
        settings = _settings(prefix, None, allow_eviction, restart_grace)
        self._backend = QuorumBackend(list(map(_deployment_of, clients)), settings)


# That of each deployment's bare clients. It lives for as long as a lock or its site refers to it.
_default_backends: WeakValueDictionary[object, StoreBackend] = WeakValueDictionary()


def backend_of(redis: Servers | Client | SyncClient) -> Backend:
    """The back end of a store, or the default one of a client."""
    if isinstance(redis, Servers):
        return redis._backend  # noqa: SLF001
    return default_backend(adapter.deployment_of(redis))


def default_backend(deployment: Deployment) -> Backend:
    """The back end that bare clients of this deployment share."""
    if (backend := _default_backends.get(deployment.key)) is None:
        settings = _settings("asynclock:", None, False, _grace_from_environment(None))
        backend = _default_backends[deployment.key] = StoreBackend(deployment, settings)
        backend.site.default_store = backend
    return backend


@lru_cache(16)
def _terms_of_probe(ttl: float) -> Terms:
    """Terms are told apart by identity, so new ones for each probe would crowd other caches."""
    return terms_of(EXCLUSIVE, 0, 1, "", None, ttl, 0, None, 0, 0)


def _grace_from_environment(default: float | None) -> float | None:
    if not (text := os.environ.get(_GRACE_VARIABLE, "").strip()):
        return default
    try:
        return seconds(_GRACE_VARIABLE, float(text))
    except ValueError:
        raise ValueError(f"{_GRACE_VARIABLE} must be a number of seconds, not {text!r}") from None


def client_of(redis: Store | Client | SyncClient) -> Any:
    """The client that a store was built from, or the client itself."""
    return redis._client if isinstance(redis, Store) else redis  # noqa: SLF001


def _deployment_of(redis: Client | SyncClient | Deployment) -> Deployment:
    return redis if isinstance(redis, Deployment) else adapter.deployment_of(redis)


def _settings(
    prefix: str, replicas: int | None, allow_eviction: bool, restart_grace: Seconds | None
) -> Settings:
    if replicas is not None and type(replicas) is not int:
        raise TypeError(f"replicas must be an int or None, not {replicas!r}")
    if replicas is not None and replicas < 0:
        raise ValueError(f"replicas must not be negative, not {replicas}")
    grace = None if restart_grace is None else seconds("restart_grace", restart_grace)
    return Settings(check_prefix(prefix), replicas, flag("allow_eviction", allow_eviction), grace)

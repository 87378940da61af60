"""Tells the kinds of client apart."""

import sys
from functools import lru_cache
from importlib import import_module
from inspect import getattr_static
from typing import Any, NamedTuple, TypeAlias

import redis
import redis.asyncio

Client: TypeAlias = redis.asyncio.Redis | redis.asyncio.RedisCluster
SyncClient: TypeAlias = redis.Redis | redis.RedisCluster

# valkey-py is a fork of redis-py with the same modules, and other names for the clients.
_CLIENT_NAMES = {"redis": "Redis", "valkey": "Valkey"}


class Kind(NamedTuple):
    library: str
    synchronous: bool
    cluster: bool

    def module(self, name: str) -> Any:
        """The library's module of that name, on the client's side: synchronous or asyncio."""
        return import_module(f"{self.library}{'' if self.synchronous else '.asyncio'}.{name}")

    def asyncio_module(self, name: str) -> Any:
        return import_module(f"{self.library}.asyncio.{name}")


@lru_cache(maxsize=64)
def _kind_of_class(client_class: type) -> Kind | None:
    for library, name in _CLIENT_NAMES.items():
        for synchronous, package in ((False, f"{library}.asyncio"), (True, library)):
            # Whoever has a client has imported its library.
            module = sys.modules.get(package)
            for cluster, base in ((False, name), (True, f"{name}Cluster")):
                if issubclass(client_class, getattr(module, base, ())):
                    return Kind(library, synchronous, cluster)
    return None


def unwrapped(client: Any) -> Any:
    """The client inside a wrapper that forwards attributes, such as FlaskRedis or a lazy proxy.

    Anything else is returned as it is.
    """
    inner = getattr(getattr(client, "get_connection_kwargs", None), "__self__", None)
    inner_class: type = type(inner)
    return inner if _kind_of_class(inner_class) else client


def kind_of(client: object, *, for_threads: bool | None = None) -> Kind:
    """Raises TypeError for what is no client. The message names the kind that the caller needs: a
    synchronous one, an asyncio one, or either if `for_threads` is None."""
    client_class: type = client.__class__  # Unlike type(), this sees through a tracing proxy.
    if kind := _kind_of_class(client_class) or _kind_of_class(unwrapped(client).__class__):
        return kind
    wanted = {None: "a Redis", True: "a synchronous Redis", False: "a redis.asyncio"}[for_threads]
    constructor = {None: "Redis", True: "redis.Redis", False: "redis.asyncio.Redis"}[for_threads]
    advice = ""
    # These are looked up statically, since some objects claim to have every attribute.
    if getattr_static(client, "master_for", None):
        example = "sentinel.master_for(service)"
    elif getattr_static(client, "connection_class", None):
        example = f"{constructor}(connection_pool=pool)"
    else:
        example = f"{constructor}.from_url(url)"
        advice = ". For a test with no Redis, use asynclock.testing.FakeStore"
    given = f"the class {client.__name__}" if isinstance(client, type) else client_class.__name__
    if isinstance(client, str) and "://" not in client:
        advice = ". The client comes first, and then the lock's name"
    if getattr_static(client, "init_app", None):  # Flask's extensions make their client there.
        advice = ". Call its init_app(app) first"
    raise TypeError(f"expected {wanted} client, such as {example}, not {given}{advice}")


def is_synchronous(client: object, *, for_threads: bool | None = None) -> bool:
    """Raises TypeError as `kind_of` does."""
    return kind_of(client, for_threads=for_threads).synchronous


def pool_of(client: Any) -> Any:
    """What clients that share their connections have in common."""
    return unwrapped(client) if kind_of(client).cluster else client.connection_pool


def settings_of(pool: Any) -> dict[str, Any]:
    """The settings that a pool, or a cluster client, gives to its next connection."""
    settings: dict[str, Any] = getattr(pool, "nodes_manager", pool).connection_kwargs
    return settings


def is_fake(connection_class: type) -> bool:
    return any(base.__module__.startswith("fakeredis.") for base in connection_class.__mro__)

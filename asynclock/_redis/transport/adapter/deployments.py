"""Says what a client points at. Every dial reads the client's settings anew."""

from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any

from ..stream import Address, Cluster, Dialer, Listener, OneAddress, Sentinels, Stream
from .clients import Kind, is_fake, kind_of
from .close_hooks import hooks_of
from .connections import for_asyncio
from .dialing import dial

# A connection class, and the settings for it.
Recipe = tuple[type, Mapping[str, Any]]


def deployment_of(client: Any) -> OneAddress | Sentinels | Cluster:
    """Does no I/O. Raises ValueError for a client that locks cannot use."""
    kind = kind_of(client)
    if kind.cluster:
        return _cluster(kind, client)
    pool = client.connection_pool
    # Closing a client disconnects its pool, unless the pool was passed in and so may be shared.
    closers = [(pool, "disconnect")]
    if is_fake(pool.connection_class):  # it passes in a pool of its own
        closers.append((client, "close" if kind.synchronous else "aclose"))
    shared = _shared(kind, _recipe_of(pool), closers)
    if isinstance(pool, kind.module("sentinel").SentinelConnectionPool):
        return _sentinels(kind, pool, shared)
    return OneAddress(server=_server_of(pool), dial=_pool_dialer(kind, pool), **shared)


def _shared(kind: Kind, recipe: Recipe, closers: list[tuple[Any, str]]) -> dict[str, Any]:
    if kind.synchronous:
        for_asyncio(kind, *recipe)  # raises now what each dial would
    _, settings = recipe
    timeout = settings.get("socket_connect_timeout") or settings.get("socket_timeout")
    return {
        "database": int(settings.get("db") or 0),
        "synchronous": kind.synchronous,
        "connect_timeout": float(timeout) if timeout else None,
        "has_credential_provider": settings.get("credential_provider") is not None,
        "on_close": hooks_of(closers).add,
    }


def _dialer(kind: Kind, recipe: Callable[[], Recipe], **address: object) -> Dialer:
    async def dialer(listener: Listener) -> Stream:
        connection_class, settings = recipe()
        return await dial(kind, connection_class, {**settings, **address}, listener)

    return dialer


def _recipe_of(pool: Any) -> Recipe:
    return pool.connection_class, pool.connection_kwargs


def _pool_dialer(kind: Kind, pool: Any, **address: object) -> Dialer:
    return _dialer(kind, partial(_recipe_of, pool), **address)


def _server_of(pool: Any) -> Hashable:
    settings = pool.connection_kwargs
    # Only fakeredis has "server", and it makes up a host for each client.
    server: Hashable = (
        settings.get("server")
        or settings.get("path")
        or (settings.get("host", "localhost"), int(settings.get("port", 6379)))
    )
    return server


def _sentinels(kind: Kind, pool: Any, shared: dict[str, Any]) -> Sentinels:
    if not pool.is_master:
        raise ValueError("locks need the primary: use sentinel.master_for(), not slave_for()")
    manager = pool.sentinel_manager

    def pools() -> dict[Hashable, Any]:
        # By address, so that no Sentinel gets two votes.
        return {_server_of(s.connection_pool): s.connection_pool for s in list(manager.sentinels)}

    def dialer_of(address: Address) -> Dialer:
        host, port = address
        forced = getattr(manager, "_force_master_ip", None)  # since redis-py 6.0
        return _pool_dialer(kind, pool, host=forced or host, port=port)

    return Sentinels(
        server=(pool.service_name, frozenset(pools())),
        service=pool.service_name,
        sentinels=lambda: [_pool_dialer(kind, each) for each in pools().values()],
        dialer_of=dialer_of,
        **shared,
    )


def _cluster(kind: Kind, client: Any) -> Cluster:
    manager = client.nodes_manager
    # The manager replaces its startup nodes with those that it finds. Only redis-py 7 and later
    # keep the ones that the user gave.
    found = [(node.host, int(node.port)) for node in list(manager.startup_nodes.values())]
    given = [(node.host, int(node.port)) for node in getattr(client, "startup_nodes", ())]
    recipe = partial(_node_recipe, kind, client)
    closers = ("close", "disconnect_connection_pools") if kind.synchronous else ("aclose",)

    def remap(address: Address) -> Address:
        host, port = manager.address_remap(address) if manager.address_remap else address
        return host, int(port)

    return Cluster(
        server=frozenset(given or found),
        seeds=tuple(dict.fromkeys(given + found)),
        remap=remap,
        dialer_of=lambda address: _dialer(kind, recipe, host=address[0], port=address[1]),
        **_shared(kind, recipe(), [(client, method) for method in closers]),
    )


def _node_recipe(kind: Kind, client: Any) -> Recipe:
    settings = dict(client.nodes_manager.connection_kwargs)
    # The client's own hook sends READONLY, and then calls the user's if there is one.
    settings[f"{kind.library}_connect_func"] = getattr(client, "user_on_connect_func", None)
    module = kind.module("connection")
    default = module.SSLConnection if settings.pop("ssl", False) else module.Connection
    return settings.get("connection_class", default), settings

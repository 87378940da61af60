"""Tells the kinds of redis-py client apart."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import redis
from redis.asyncio import Redis, RedisCluster
from redis.asyncio.sentinel import SentinelConnectionPool

from .cluster import ClusterMap, ClusterRouter
from .connections import dialer
from .link import Tenant
from .primaries import Primary, SentinelPrimary
from .router import Router
from .server import Server, Settings

Client = Redis | RedisCluster


def pool_of(client: object) -> Any:
    """What clients that share their connections have in common."""
    if isinstance(client, Redis):
        return client.connection_pool
    if isinstance(client, RedisCluster):
        return client
    if isinstance(client, redis.Redis | redis.RedisCluster):
        raise TypeError("this Redis client is synchronous: pass one from redis.asyncio")
    raise TypeError(
        "expected a redis.asyncio client, such as redis.asyncio.Redis.from_url(url),"
        f" not {type(client).__name__}"
    )


def server_of(client: Client) -> Hashable:
    """Equal for clients that surely talk to the same server."""
    pool = pool_of(client)
    if isinstance(pool, RedisCluster):
        return frozenset(node.name for node in pool.startup_nodes)
    if isinstance(pool, SentinelConnectionPool):
        return pool.service_name, frozenset(map(server_of, pool.sentinel_manager.sentinels))
    settings = pool.connection_kwargs
    # Only fakeredis has "server", and it makes up a host for each client.
    return settings.get("server") or tuple(map(settings.get, ("host", "port", "path")))


def database_of(client: Client) -> Hashable:
    settings = pool_of(client).connection_kwargs
    return server_of(client), int(settings.get("db") or 0)


def router_for(client: Client, settings: Settings) -> Callable[[Tenant], Router]:
    pool = pool_of(client)
    if isinstance(pool, RedisCluster):
        return partial(ClusterRouter, cluster=ClusterMap(pool, settings))
    if not isinstance(pool, SentinelConnectionPool):
        dial = dialer(pool.connection_class, pool.connection_kwargs)
        return partial(Router, primary=Primary(Server(settings), dial))
    if not pool.is_master:
        raise ValueError("locks need the primary: use sentinel.master_for(), not slave_for()")
    return partial(Router, primary=SentinelPrimary(Server(settings), pool))

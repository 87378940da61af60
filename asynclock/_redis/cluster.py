"""Redis Cluster: a slot map of our own, and a link to each primary in use."""

import random
from collections import defaultdict
from functools import partial
from typing import NamedTuple

from redis import exceptions
from redis.asyncio.cluster import RedisCluster
from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot

from .connections import Dialer, ask, dialer
from .failures import READY, Again, Broken, Unreachable, connect_failure
from .link import Link, Tenant
from .primaries import Address, Location, Primary, survey
from .router import Router
from .server import Server, Settings
from .wire import Callback

_ASKED_AT_ONCE = 4
_MAP_TIMEOUT = 2.0


class _Range(NamedTuple):
    slots: range
    primary: Address
    replicas: list[Address]


class ClusterMap:
    """Which node owns which slot. Shared by a store's event loops."""

    def __init__(self, client: RedisCluster, settings: Settings) -> None:
        self._client = client
        self._seeds = [(node.host, int(node.port)) for node in client.startup_nodes]
        self.servers: dict[Address, Server] = defaultdict(partial(Server, settings))
        self.owners: list[Address | None] = [None] * REDIS_CLUSTER_HASH_SLOTS
        self.replicas: dict[Address, list[Address]] = {}
        self.suspects: set[Address] = set()

    def dialer(self, address: Address) -> Dialer:
        settings = self._client.connection_kwargs
        host, port = address
        kind = settings["connection_class"]
        return dialer(kind, settings, host=host, port=port, redis_connect_func=None)

    def remap(self, host: str, port: int) -> Address:
        remap = self._client.nodes_manager.address_remap
        return remap((host, port)) if remap else (host, port)

    def nodes(self) -> list[Address]:
        replicas = (node for nodes in self.replicas.values() for node in nodes)
        return list(dict.fromkeys([*self.replicas, *replicas, *self._seeds]))

    async def views(
        self, nodes: list[Address], enough: int, timeout: float, linger: float
    ) -> dict[Address, list[_Range]]:
        dials = map(self.dialer, nodes)
        answers = await survey(dials, lambda c: ask(c, "CLUSTER", "SLOTS"), enough, timeout, linger)
        views: dict[Address, list[_Range]] = {}
        for position, reply in answers.items():
            asked = nodes[position]
            views[asked] = []
            for first, last, *members in reply:
                primary, *replicas = (
                    self.remap(host.decode() if host else asked[0], port)
                    for host, port, *_ in members
                )
                views[asked].append(_Range(range(first, last + 1), primary, replicas))
        return views

    async def refresh(self, timeout: float) -> None:
        """Take the first answer from a few nodes. If it is stale, a MOVED or a failure follows."""
        nodes = self.nodes()
        nodes = random.sample(nodes, min(len(nodes), _ASKED_AT_ONCE))
        suspects = set(self.suspects)
        view = next(iter((await self.views(nodes, 1, timeout, linger=0)).values()))
        for slots, primary, _ in view:
            self.owners[slots.start : slots.stop] = [primary] * len(slots)
        if view:
            self.replicas = {primary: replicas for _, primary, replicas in view}
        self.suspects -= suspects


class ClusterPrimary(Primary):
    def __init__(self, cluster: ClusterMap, address: Address) -> None:
        super().__init__(cluster.servers[address], cluster.dialer(address))
        self._cluster = cluster
        self._address = address

    async def locate(self, timeout: float) -> Location:
        replicas = len(self._cluster.replicas.get(self._address, ()))
        return Location(self._dial, self._address, replicas)

    async def confirm(self, location: Location, timeout: float) -> None:
        """No node that answers may give its slots to another, and most primaries must answer."""
        cluster = self._cluster
        majority = len(cluster.replicas) // 2 + 1
        views = await cluster.views(cluster.nodes(), majority, timeout, linger=0.1)
        if len(views.keys() & cluster.replicas.keys()) < majority:
            raise Unreachable("no majority of the Cluster's primaries answers")
        for view in filter(None, views.values()):
            if all(primary != self._address for _, primary, _ in view):
                raise Unreachable("a Cluster failover is under way")

    def suspect(self) -> None:
        self._cluster.suspects.add(self._address)

    def moved(self, error: exceptions.MovedError) -> Exception:
        owner = self._cluster.remap(error.host or self._address[0], error.port)
        self._cluster.owners[error.slot_id] = owner
        if owner not in self._cluster.replicas:
            self._cluster.suspects.add(owner)
        return Again(f"slot {error.slot_id} has moved")


class ClusterRouter(Router):
    def __init__(self, tenant: Tenant, cluster: ClusterMap) -> None:
        self._tenant = tenant
        self._cluster = cluster
        self._routers: dict[Address, Router] = {}
        self._parked: list[Callback] = []

    def route(
        self, key: bytes, callback: Callback, patience: float, asked: exceptions.AskError | None
    ) -> Link | None:
        cluster = self._cluster
        owner = cluster.owners[key_slot(key)]
        if asked is not None and owner is not None:
            owner = cluster.remap(asked.host or owner[0], asked.port)
        if owner is None or owner in cluster.suspects:
            if not self._parked:
                self._tenant.tasks.start(self._refresh, "cluster map")
            self._parked.append(partial(self._resume, key, callback))
            return None
        if (router := self._routers.get(owner)) is None:
            router = self._routers[owner] = Router(self._tenant, ClusterPrimary(cluster, owner))
        return router.route(key, callback, patience, None)

    async def _refresh(self) -> None:
        outcome: Exception = READY
        try:
            if self._parked:
                await self._cluster.refresh(_MAP_TIMEOUT)
        except Exception as error:
            outcome = connect_failure(error)
        self._unpark(outcome)

    def _unpark(self, outcome: Exception) -> None:
        parked, self._parked = self._parked, []
        for callback in parked:
            callback(outcome)

    def _resume(self, key: bytes, callback: Callback, outcome: Exception) -> None:
        if outcome is READY and self._cluster.owners[key_slot(key)] is None:
            outcome = Unreachable(f"no Cluster node serves slot {key_slot(key)}")
        callback(outcome)

    def links(self) -> list[Link]:
        return [link for router in self._routers.values() for link in router.links()]

    def close(self) -> None:
        super().close()
        self._unpark(Broken("the connection to Redis was closed"))

    async def primaries(self) -> list[Primary]:
        await self._cluster.refresh(_MAP_TIMEOUT)
        return [ClusterPrimary(self._cluster, address) for address in self._cluster.replicas]

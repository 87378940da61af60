"""Redis Cluster: a slot map of our own, and a link to each primary in use."""

import asyncio
from typing import Any, NamedTuple

from ..._core import clock, timing
from ..protocol import SLOTS, mark_key, slot_of
from .failures import OPENED, Again, Broken, Deposed, Redirect, Unreachable
from .link import Link, Sender, Urgency, User
from .primaries import CheckServer, Knowledge, Location, Primary, survey
from .router import Router
from .server import Server
from .stream import Address, Cluster
from .wire import Wire, checked

_ASKED_AT_ONCE = 4


class _Range(NamedTuple):
    slots: range
    primary: Address
    replicas: list[Address]


class ClusterMap:
    """Which node owns which slot. Shared by a store's event loops."""

    def __init__(self, knowledge: Knowledge, cluster: Cluster) -> None:
        self.knowledge = knowledge
        self.cluster = cluster
        self.owners: list[Address | None] = [None] * SLOTS
        self.replicas: dict[Address, list[Address]] = {}
        self.suspects: set[Address] = set()
        self.last_servers: dict[int, Server] = {}  # by the slot that had their mark

    def remap(self, address: Address, asked: Address) -> Address:
        """A node that does not know its own host is at the one where it was reached."""
        return self.cluster.remap((address[0] or asked[0], address[1]))

    async def views(
        self, nodes: list[Address], enough: int, linger: float
    ) -> dict[Address, list[_Range]]:
        async def slots(wire: Wire) -> Any:
            return checked((await wire.ask((b"CLUSTER", b"SLOTS")))[0])

        answers = await survey(map(self.cluster.dialer_of, nodes), slots, enough, linger)
        views: dict[Address, list[_Range]] = {}
        for position, reply in answers.items():
            asked = nodes[position]
            views[asked] = []
            for first, last, *members in reply:
                primary, *replicas = (
                    self.remap(((host or b"").decode(), port), asked) for host, port, *_ in members
                )
                views[asked].append(_Range(range(first, last + 1), primary, replicas))
        return views

    async def refresh(self) -> None:
        """Take the first answer from a few nodes. If it is stale, a MOVED or a failure follows."""
        replicas = (node for nodes in self.replicas.values() for node in nodes)
        nodes = list(dict.fromkeys([*self.replicas, *replicas, *self.cluster.seeds]))
        nodes = clock.random.sample(nodes, min(len(nodes), _ASKED_AT_ONCE))
        suspects = set(self.suspects)
        async with asyncio.timeout(self.knowledge.connect_timeout):
            view = next(iter((await self.views(nodes, 1, linger=0)).values()))
        for slots, primary, _ in view:
            self.owners[slots.start : slots.stop] = [primary] * len(slots)
        if view:
            self.replicas = {primary: replicas for _, primary, replicas in view}
        self.suspects -= suspects


class ClusterPrimary(Primary):
    """One node. Its mark lives in the lowest slot that it serves, and so passes to whichever node
    serves that slot after a failover or a move to another address. So does our memory of it, but
    the node keeps that too, or each step of a resharding would make it a stranger."""

    window = timing.MAJORITY_WINDOW
    is_at_one_address = False

    def __init__(self, cluster: ClusterMap, address: Address) -> None:
        super().__init__(cluster.knowledge, cluster.cluster.dialer_of(address))
        self._map = cluster
        self._address = address

    async def locate(self) -> Location:
        owners, address = self._map.owners, self._address
        server, key = self.knowledge.servers[address], None  # as while it imports its first slot
        if address in owners:
            slot = owners.index(address)
            key = mark_key(self.knowledge.settings.prefix, slot)
            server.mark = server.mark or self._map.last_servers.get(slot, server).mark
            self._map.last_servers[slot] = server
        replicas = len(self._map.replicas.get(address, ()))
        return Location(self._dial, server, key, address, is_confirmed=False, replicas=replicas)

    async def confirm(self, location: Location, check_server: CheckServer) -> Location:
        """Most primaries must answer, and neither they nor its replicas may name another."""
        primaries = list(self._map.replicas)
        majority = len(primaries) // 2 + 1
        views, of_replicas = await asyncio.gather(
            self._map.views(primaries, majority, linger=0.1),
            self._map.views(self._map.replicas.get(self._address, []), 0, linger=0.1),
        )
        replicas = 0
        for view in filter(None, (views | of_replicas).values()):
            ours = [each for each in view if each.primary == self._address]
            if not ours:
                raise Deposed("a Cluster failover is under way")
            replicas = max(replicas, len(ours[0].replicas))
        return location._replace(replicas=replicas)

    def suspect(self) -> None:
        self._map.suspects.add(self._address)

    def moved(self, redirect: Redirect) -> Exception:
        owner = self._map.owners[redirect.slot] = self._map.remap(redirect.address, self._address)
        if owner not in self._map.replicas:
            self._map.suspects.add(owner)
        return Again(f"slot {redirect.slot} has moved")


class ClusterRouter(Router):
    def __init__(self, user: User, cluster: ClusterMap) -> None:
        self._user = user
        self._map = cluster
        self._routers: dict[Address, Router] = {}
        self._parked: list[tuple[bytes, Sender]] = []

    def route(
        self,
        key: bytes,
        sender: Sender,
        urgency: Urgency,
        patience: float,
        now: float,
        redirected: Address | None,
    ) -> Link | None:
        owner = self._map.owners[slot_of(key)]
        if redirected is not None and owner is not None:
            owner = self._map.remap(redirected, owner)
        if owner is None or owner in self._map.suspects:
            if not self._parked:
                self._user.tasks.start(self._refresh, "cluster map")
            self._parked.append((key, sender))
            return None
        if (router := self._routers.get(owner)) is None:
            router = self._routers[owner] = Router(self._user, ClusterPrimary(self._map, owner))
        return router.route(key, sender, urgency, patience, now, None)

    def is_opening(self, key: bytes) -> bool:
        owner = self._map.owners[slot_of(key)]
        return owner not in self._routers or self._routers[owner].is_opening(key)

    async def _refresh(self) -> None:
        outcome: Exception = OPENED
        try:
            if self._parked:
                await self._map.refresh()
        except Exception as error:
            outcome = self._map.knowledge.failure(error)
        self._unpark(outcome)

    def _unpark(self, outcome: Exception) -> None:
        parked, self._parked = self._parked, []
        for key, sender in parked:
            if outcome is OPENED and self._map.owners[slot := slot_of(key)] is None:
                sender.on_unparked(Unreachable(f"no Cluster node serves slot {slot}"))
            else:
                sender.on_unparked(outcome)

    def links(self) -> list[Link]:
        return [link for router in list(self._routers.values()) for link in router.links()]

    def close(self) -> None:
        super().close()
        self._unpark(Broken("the connection to Redis was closed"))

    async def primaries(self) -> dict[int, Primary]:
        await self._map.refresh()
        owners = self._map.owners
        return {owners.index(node): ClusterPrimary(self._map, node) for node in self._map.replicas}

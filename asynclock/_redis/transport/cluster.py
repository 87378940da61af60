"""Redis Cluster: a slot map of our own, and a link to each primary in use."""

import asyncio
import re
from collections.abc import Callable
from contextlib import suppress
from itertools import groupby, starmap
from math import inf
from typing import NamedTuple, TypeVar

from ..._core import clock, timing
from ..._core.tasks import Tasks
from ..protocol import SLOTS, slot_of
from .failures import CLOSED, OPENED, Again, Broken, Deposed, Redirect, Unreachable
from .link import NOW, Link, Sender, Urgency, User
from .opening import Greeter
from .primaries import CheckServer, Confirmation, Location, Primary
from .router import Router
from .settings import Knowledge
from .stream import Address, Cluster
from .wire import Brief, Wire, checked

V = TypeVar("V")

WireOf = Callable[[Address], Wire | None]  # a connection to this node that is open already

_ASKED_AT_ONCE = 4
_MOST_ASKED = 16
_GONE_NODES_KEPT = 8
_STRAGGLERS = 0.1
_VOTING_PRIMARIES = 3  # with fewer, a majority of them cannot outvote one that is deposed


class _Range(NamedTuple):
    slots: range
    primary: Address
    replicas: list[Address]


_Views = dict[Address, list[_Range]]  # by the node that gave each


class ClusterMap:
    """Which node owns which slot. Shared by all event loops."""

    def __init__(self, knowledge: Knowledge, cluster: Cluster) -> None:
        self.knowledge = knowledge
        self.cluster = cluster
        self.owners: list[Address | None] = [None] * SLOTS
        self.replicas: dict[Address, list[Address]] = {}
        self.suspects: set[Address] = set()
        self.seen = dict.fromkeys(cluster.seeds)  # every node, the latest to be listed last
        self._refreshed_at = -inf

    def remap(self, address: Address, asked: Address) -> Address:
        """A node that does not know its own host is at the one where it was reached."""
        return self.cluster.remap((address[0] or asked[0], address[1]))

    async def view_of(self, node: Address, wire: Wire | None = None) -> list[_Range]:
        if wire is None:
            async with Brief(self.cluster.dialer_of(node)) as brief:
                return await self.view_of(node, brief)
        view = []
        for first, last, *members in checked((await wire.ask((b"CLUSTER", b"SLOTS")))[0]):
            primary, *replicas = (
                self.remap(((host or b"").decode(), port), node) for host, port, *_ in members
            )
            view.append(_Range(range(first, last + 1), primary, replicas))
        return view

    async def views(
        self,
        nodes: list[Address],
        enough: int,
        linger: float,
        wire_of: WireOf = lambda _: None,
        stagger: float = 0,
    ) -> _Views:
        """Ask several nodes. Returns `linger` after `enough` have answered, or raises.

        They are asked at once, or else a few more every `stagger` seconds.
        """
        views: _Views = {}
        failures: list[Exception] = []

        async def ask(number: int, node: Address) -> None:
            if delay := number // _ASKED_AT_ONCE * stagger:
                await asyncio.sleep(delay)
            try:
                views[node] = await self.view_of(node, wire_of(node))
                is_decided = len(views) == enough
            except Exception as error:
                failures.append(error)
                is_decided = len(nodes) - len(failures) == enough - 1
            if is_decided and not limit.expired():
                limit.reschedule(asyncio.get_running_loop().time() + linger)

        with suppress(TimeoutError):
            async with asyncio.timeout(None if enough else linger) as limit:
                await asyncio.gather(*starmap(ask, enumerate(nodes)))
        if len(views) < enough:
            raise failures[-1] if failures else Unreachable("there is no Cluster node to ask")
        return views

    async def refresh(self) -> None:
        """Take the first answer that comes. If it is stale, a MOVED or a failure follows.

        Nodes that are silent hold up no others, since more are asked for as long as none answers.
        """
        replicas = (node for nodes in self.replicas.values() for node in nodes)
        nodes = list(dict.fromkeys([*self.replicas, *replicas, *self.cluster.seeds]))
        nodes = clock.random.sample(nodes, min(len(nodes), _MOST_ASKED))
        suspects = set(self.suspects)
        async with asyncio.timeout(self.knowledge.connect_timeout):
            views = await self.views(nodes, 1, linger=0, stagger=timing.LINK_TICK)
        self.take(next(iter(views.values())))
        self.suspects -= suspects
        if not self.suspects:  # The answer may be older than a doubt that has come up since.
            self._refreshed_at = clock.now()

    async def settle_doubts(self) -> None:
        """Refresh it, unless that has just been done. Holders dial a node that refuses them twenty
        times a second, and the other nodes must not be asked each time."""
        if clock.now() < self._refreshed_at + timing.LINK_TICK:
            self.suspects.clear()
        else:
            await self.refresh()

    def take(self, view: list[_Range]) -> None:
        for slots, primary, _ in view:
            self.owners[slots.start : slots.stop] = [primary] * len(slots)
        self.take_nodes(view)

    def take_move(self, slot: int, owner: Address) -> None:
        self.owners[slot] = owner
        if owner not in self.replicas:  # However new the map is, it lacks this primary's slots.
            self.suspects.add(owner)
            self._refreshed_at = -inf

    def take_departures(self, view: list[_Range], node: Address) -> None:
        """Note the slots that `node` says it has lost. Those whom it holds back get no MOVED."""
        for slots, primary, _ in view:
            if primary != node and node in self.owners[slots.start : slots.stop]:
                self.owners[slots.start : slots.stop] = [primary] * len(slots)

    def take_nodes(self, view: list[_Range]) -> None:
        if view:
            self.replicas = {primary: replicas for _, primary, replicas in view}
            listed = {node: None for _, primary, replicas in view for node in (primary, *replicas)}
            gone = [node for node in self.seen if node not in listed]
            self.seen = dict.fromkeys(gone[-_GONE_NODES_KEPT:]) | listed


class ClusterPrimary(Primary):
    """One node. It is confirmed when most primaries answer, and none says that it serves no slot.

    With fewer than three primaries, every other node that we have seen is asked too. A replica may
    have taken over, and the primary does not list one that it cannot reach.
    """

    is_at_one_address = False

    def __init__(self, cluster: ClusterMap, address: Address, wire_of: WireOf) -> None:
        super().__init__(cluster.knowledge, cluster.cluster.dialer_of(address))
        self._map = cluster
        self._address = address
        self._wire_of = wire_of

    async def locate(self) -> Location:
        # A frozen node accepts connections and never answers. Only the others can tell that it
        # has been replaced.
        if self._address in self._map.suspects:
            with suppress(Exception):
                await self._map.settle_doubts()
            if self._address not in self._map.replicas and self._address not in self._map.owners:
                raise Deposed("this Cluster node serves no slot")
        slots, first = [], 0
        for owner, run in groupby(self._map.owners):
            end = first + len(list(run))
            if owner == self._address:
                slots.append(range(first, end))
            first = end
        has_replicas = len(self._map.seen) > len(self._map.replicas)
        return Location(self._dial, -inf, self._address, tuple(slots), has_replicas)

    async def confirm(self, location: Location, check_server: CheckServer) -> Confirmation:
        asked_at, address, primaries = clock.now(), self._address, list(self._map.replicas)
        is_small = len(primaries) < _VOTING_PRIMARIES
        others = [node for node in self._map.seen if is_small and node not in primaries]
        # Each answer is judged as it comes, since a node that has been replaced may be silent.
        questions = [
            asyncio.ensure_future(self._ask(primaries, len(primaries) // 2 + 1)),
            asyncio.ensure_future(self._ask(others, 0)),
            asyncio.ensure_future(self._ask([address], 1)),
        ]
        numbering = asyncio.ensure_future(self._config_epoch())
        try:
            await asyncio.gather(*questions, numbering)
        finally:
            for question in (*questions, numbering):
                question.cancel()
        own = questions[-1].result()[address]
        self._map.take_nodes(own)
        self._map.take_departures(own, address)
        is_voted = len(self._map.replicas) >= _VOTING_PRIMARIES
        self.disagreement = timing.MAJORITY_DISAGREEMENT if is_voted else timing.DISAGREEMENT
        slots = tuple(each.slots for each in own if each.primary == address)
        return Confirmation(asked_at, slots, numbering.result())

    async def _config_epoch(self, wire: Wire | None = None) -> int | None:
        if (wire := wire or self._wire_of(self._address)) is None:
            async with Brief(self._dial) as brief:
                return await self._config_epoch(brief)
        (info,) = await wire.ask((b"CLUSTER", b"INFO"))
        found = re.search(rb"cluster_my_epoch:(\d+)", info if type(info) is bytes else b"")
        return int(found[1]) if found else None

    async def _ask(self, nodes: list[Address], enough: int) -> _Views:
        """Raises Deposed if one of those that answer says that this node serves no slot."""
        if enough:
            views = await self._map.views(nodes, enough, 0, self._wire_of)
        else:
            views = await self._map.views(nodes, 0, _STRAGGLERS)
        for view in filter(None, views.values()):
            if not any(each.primary == self._address for each in view):
                raise Deposed("a Cluster failover is under way")
        return views

    def suspect(self) -> None:
        self._map.suspects.add(self._address)

    def moved(self, redirect: Redirect) -> Exception:
        self._map.take_move(redirect.slot, self._map.remap(redirect.address, self._address))
        return Again(f"slot {redirect.slot} has moved")


class _ImportersUser:
    """The user of a link that only follows ASK. It greets nobody, and so is told of nothing."""

    def __init__(self, user_id: bytes, tasks: Tasks) -> None:
        self.id, self.tasks = user_id, tasks

    async def greet(self, *_: object) -> None: ...
    def on_ready(self, link: Link[None]) -> None: ...
    def on_tick(self, link: Link[None], now: float) -> None: ...
    def on_push(self, link: Link[None], message: bytes) -> None: ...

    def in_use(self) -> bool:
        return False

    def on_closed(self, link: Link[None], error: Exception | None, wire: Wire | None) -> None:
        if wire is not None:
            wire.close()


class ClusterRouter(Router[V]):
    def __init__(self, user: User[V], greeter: Greeter[V], cluster: ClusterMap) -> None:
        self._user = user
        self._greeter = greeter
        self._map = cluster
        self._routers: dict[Address | None, Router[V]] = {}
        self._importers: dict[Address, Router[None]] = {}
        self._parked: list[tuple[bytes, Sender]] = []

    def route(self, key: bytes, sender: Sender, urgency: Urgency, now: float) -> Link[V] | None:
        owner = self._map.owners[slot_of(key)]
        if owner is None or owner in self._map.suspects:
            if not self._parked:
                self._user.tasks.start(self._refresh, "cluster map")
            self._parked.append((key, sender))
            return None
        if owner not in self._routers:
            self._routers[owner] = Router(self._user, self._greeter, self._primary_at(owner))
        return self._routers[owner].route(key, sender, urgency, now)

    def link_with_room(self, key: bytes, now: float) -> Link[V] | None:
        owner = self._map.owners[slot_of(key)]
        router = None if owner in self._map.suspects else self._routers.get(owner)
        return router.link_with_room(key, now) if router else None

    def route_to_importer(self, key: bytes, address: Address, sender: Sender) -> Link[None] | None:
        address = self._map.remap(address, self._map.owners[slot_of(key)] or address)
        if address not in self._importers:
            user = _ImportersUser(self._user.id, self._user.tasks)
            self._importers[address] = Router(user, user.greet, self._primary_at(address))
        return self._importers[address].route(key, sender, NOW, clock.now())

    def _primary_at(self, address: Address) -> ClusterPrimary:
        def wire_of(node: Address) -> Wire | None:
            link = self._routers[node].ready_link(b"") if node in self._routers else None
            return link.wire if link else None

        return ClusterPrimary(self._map, address, wire_of)

    def ready_link(self, key: bytes) -> Link[V] | None:
        router = self._routers.get(self._map.owners[slot_of(key)])
        return router.ready_link(key) if router else None

    def shares_primary(self, key: bytes, other: bytes) -> bool:
        return self._map.owners[slot_of(key)] == self._map.owners[slot_of(other)]

    async def _refresh(self) -> None:
        outcome: Exception = OPENED
        try:
            if self._parked:
                await self._map.settle_doubts()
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

    def links(self) -> list[Link[V]]:
        return [link for router in list(self._routers.values()) for link in router.links()]

    def close(self) -> None:
        super().close()
        for router in list(self._importers.values()):
            router.close()
        self._unpark(Broken(CLOSED))

    async def primaries(self) -> dict[int, Primary]:
        await self._map.refresh()
        owners = self._map.owners
        return {owners.index(node): self._primary_at(node) for node in self._map.replicas}

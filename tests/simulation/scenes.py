"""What the staged stories are made of."""

from asyncio import sleep
from itertools import pairwise

from verify.simulate.topologies import Cluster, Replicated, Sentinels, Single

from .support import until

KEY = "asynclock:job"
FOREVER = 10_000
ROUND_TRIP = 0.001
WITH_REPLICAS = ["address", "sentinel", "cluster", "one shard"]


def _process_and_store(world, target, beside, is_local=False):
    if beside is not None:
        return beside.process, beside.store
    with (process := world.process(is_local)).entered():
        return process, world.store(target)


class Actor:
    """A process of its own that enters a lock, and notes when things happen to it."""

    def __init__(self, world, target, body=None, make=None, name="job", beside=None, **options):
        """With `beside`, it shares that actor's process and store."""
        self.world = world
        is_local = options.pop("is_local", False)
        self.process, self.store = _process_and_store(world, target, beside, is_local)
        self.lock = (make or world.api.Lock)(self.store, name, **options)
        self.asked = world.now()
        self.lease = self.entered = self.left = self.ended = self.error = None
        self.task = self.process.start(self._run(body or (lambda: sleep(FOREVER))))

    async def _run(self, body):
        try:
            async with self.lock as self.lease:
                self.entered = self.world.now()
                try:
                    await body()
                finally:
                    self.left = self.world.now()
        except self.world.api.LockError as error:
            self.error = error
        finally:
            self.ended = self.world.now()

    async def inside(self):
        await until(lambda: self.entered or self.ended)
        assert self.entered, self.error
        return self

    async def done(self):
        await until(lambda: self.ended)
        return self

    @property
    def valid(self):
        with self.process.entered():
            return self.left is None and self.lease.remaining > 0

    @property
    def waited(self):
        return self.entered - self.asked


def briefly():
    return sleep(0)


async def settled(world, kind="single", replicas=1, **config):
    """A topology that has been in use, and then idle, for longer than any pause or lease."""

    def make():
        return world.server(**config)

    match kind:
        case "single":
            topology = Single(world, make)
        case "address":
            topology = Replicated(world, make, replicas)
        case "sentinel":
            topology = Sentinels(world, make, replicas)
        case "cluster" | "one shard":
            topology = Cluster(world, make, 3 if kind == "cluster" else 1, replicas, [KEY.encode()])
    await topology.synchronized()
    await use_once(world, topology)
    await sleep(12 + 70)  # the pause, and the idle time
    return topology


async def use_once(world, target):
    """Begin its first epoch. The process neither waits out the pause nor stays connected, since
    both are dear to simulate."""

    async def use():
        async with world.store(target, restart_grace=0) as store, world.api.Lock(store, "job"):
            pass

    await world.process().run(use())


async def settled_server(world, **config):
    return (await settled(world, **config)).primary


def shard_of(topology):
    return topology.shard_of(KEY.encode())


async def promote(topology, spread=0.0):
    """The first replica takes over, and clients are led to it. The old primary is not touched."""
    shard = shard_of(topology)
    if isinstance(topology, Sentinels):
        await topology.elect_leader()
    topology.promote(shard, shard.replicas[0])
    for replica in shard.replicas:
        topology.repoint(shard, replica)
    topology.lead_to(shard, spread)


async def switch_over(topology, address_follows=0.0):
    """As FAILOVER does: the primary and its replica swap, and no write is lost."""
    shard = shard_of(topology)
    old, new = shard.primary, shard.replicas[0]
    old.hold_writes()
    await until(lambda: new.replication.offset == old.replication.offset)
    if isinstance(topology, Sentinels):
        await topology.elect_leader()
    topology.promote(shard, new)
    for server in shard.servers:
        topology.repoint(shard, server)
    old.release_writes()
    await sleep(address_follows)
    topology.lead_to(shard)


def replace(topology, saved=None, spread=0.0, **config):
    """The address moves to a new server. The old one is not touched."""
    (shard,) = topology.shards
    shard.servers.append(new := topology.world.server(saved=saved, **config))
    topology.appoint(shard, new)
    topology.lead_to(shard, spread)
    return new


class Traffic:
    """A store in steady use: twenty requests a second, each on a name of its own."""

    def __init__(self, world, target, wait=2, beside=None, **options):
        self._world, self._options = world, {"wait": wait, **options}
        self.process, self.store = _process_and_store(world, target, beside)
        self.waits, self.failures, self.granted_at = [], [], []
        self.process.start(self._run())

    async def _run(self):
        for number in range(FOREVER):
            name = f"{{{KEY}}}{self.process.name} {number}"  # in the slot of KEY
            self.process.start(self._request(name))
            await sleep(0.05)

    async def _request(self, name):
        world, asked = self._world, self._world.now()
        try:
            async with world.api.Lock(self.store, name, **self._options):
                self.waits.append(world.now() - asked)
                self.granted_at.append(world.now())
        except world.api.LockError as error:
            self.failures.append(error)

    def longest_gap(self):
        """Between two grants, or since the last."""
        times = [*self.granted_at, self._world.now()]
        return max(later - earlier for earlier, later in pairwise(times))

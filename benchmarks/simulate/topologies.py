"""How the servers of a run are arranged. Each has a `name` or several to connect to."""

import asyncio

DISAGREEMENT = 2.0  # for how long an address may lead different clients to different servers


class Single:
    def __init__(self, world, make_server):
        self.world = world
        self.primary = make_server()
        self.name = self.primary.name
        self.servers = [self.primary]

    @property
    def primaries(self):
        return [self.primary]

    def connect(self, client, **options):
        return self.world.api.Store(client(self), **options)


class Replicated(Single):
    """A primary and its replicas behind an address that moves only new connections."""

    def __init__(self, world, make_server, replicas=2):
        super().__init__(world, make_server)
        self.name = "address"
        self.servers += [make_server() for _ in range(replicas)]
        for replica in self.servers[1:]:
            replica.replicate(self.primary)
        self.failing_over = False
        self._target = self.primary
        self._moved_for = {}
        world.network.addresses[self.name] = lambda who: self._moved_for.get(who, self._target)

    @property
    def replicas(self):
        return [server for server in self.servers if server.primary is not None]

    async def synchronized(self):
        while not all(each.replication.upstream.synced for each in self.replicas):
            await asyncio.sleep(0.05)

    def promote(self, replica):
        """Tells nobody else."""
        self.world.log(replica, "is promoted")
        replica.replicate(None)
        self.primary = replica

    async def move_address(self, spread=0.0):
        """Each process finds it moved at some time within `spread`."""
        assert spread <= DISAGREEMENT
        random, began = self.world.random, self.world.now()
        processes = [process for process in self.world.processes if process.alive]
        lags = [random.choice([0, spread, random.uniform(0, spread)]) for _ in processes]
        for lag, process in sorted(zip(lags, processes, strict=True), key=lambda each: each[0]):
            await asyncio.sleep(began + lag - self.world.now())
            self.world.log(process, f"finds the address at {self.primary.name}")
            self._moved_for[process] = self.primary
        self._target, self._moved_for = self.primary, {}

    def repoint(self, server):
        if server is not self.primary:
            self.world.log(server, f"replicates {self.primary.name}")
            server.replicate(self.primary)


class Quorum:
    def __init__(self, world, make_server, size=3):
        self.world = world
        self.servers = self.primaries = [make_server() for _ in range(size)]

    def connect(self, client, **options):
        return self.world.api.Quorum([client(server) for server in self.servers], **options)

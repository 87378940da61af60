"""The four topologies behind one interface: `servers`, `primary(key)` and `settle()`."""

from contextlib import suppress

from redis import ResponseError

from benchmarks.rig.proxy import Proxy
from benchmarks.rig.topologies import Cluster, SentinelGroup, Topology


class Single(Topology):
    def _start(self):
        self.servers = [self._run()]

    def primary(self, key):
        return self.servers[0]

    def _settled(self):
        return all(server.admin.ping() for server in self.servers)


class Independent(Single):
    """The servers of a quorum. Each stands in as the primary of some names."""

    def _start(self):
        self.servers = [self._run() for _ in range(3)]

    def primary(self, key):
        return self.servers[sum(key.encode()) % len(self.servers)]


class PartitionableGroup(SentinelGroup):
    """Sentinels and replicas reach each server through its proxy in `.backbone`."""

    announced_host = "127.0.0.2"

    def __init__(self):
        super().__init__(replicas=2)
        self.backbone = {}

    def _start_servers(self):
        config = f"replica-announce-ip {self.announced_host}\nrepl-timeout 20\n"
        primary = self._behind_proxy(self._run(config=config))
        for _ in range(self._replica_count):
            self._behind_proxy(primary.add_replica(self.backbone[primary], config))
        return list(self.backbone)

    def _behind_proxy(self, server):
        proxy = Proxy(server.port, at=(self.announced_host, server.port))
        self.backbone[server] = self._cleanup.enter_context(proxy)
        return server

    def _start(self):
        super()._start()
        # With the stock periods a deposed primary lingers for up to 20 s, not for 2 or 3.
        periods = ("info-period", 1000, "publish-period", 500, "tilt-period", 1000)
        for sentinel in self.sentinels:
            with suppress(ResponseError):  # before Redis 7 the run only takes longer
                sentinel.admin.execute_command("SENTINEL", "DEBUG", *periods)


TOPOLOGIES = {
    "single": Single,
    "sentinel": PartitionableGroup,
    "cluster": lambda: Cluster(replicas=1),
    "quorum": Independent,
}

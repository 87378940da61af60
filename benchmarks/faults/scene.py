"""What a fault works with, and the register of faults."""

import signal
import time

from benchmarks.rig.topologies import role

from .history import TTL
from .rig import WORKERS, key_of
from .worker import WORKLOADS

EVERYWHERE = ("single", "sentinel", "cluster", "quorum")
REPLICATED = ("sentinel", "cluster")
FAULTS = {}


def fault(topologies=EVERYWHERE):
    """Register a function that injects a fault into a `Scene`, and has undone it on return."""

    def register(inject):
        FAULTS[inject.__name__.replace("_", "-")] = (inject, topologies)
        return inject

    return register


def faults_for(topology):
    return [name for name, (_, topologies) in FAULTS.items() if topology in topologies]


class Scene:
    """A name picked at random, its primary, a worker that holds it, and one that does not."""

    def __init__(self, rig, random):
        self.rig, self.group, self.random = rig, rig.group, random
        self.name = WORKLOADS[random.choice(rig.workloads)][0]
        self.key = key_of(self.name)
        self.primary = self.group.primary(self.key)
        self.names = rig.names_on(self.primary)
        self.holder = rig.holder(self.name)
        self.waiter = (self.holder + random.randrange(1, WORKERS)) % WORKERS
        if random.random() < 0.5:
            rig.workers[self.holder].process.send_signal(signal.SIGUSR2)

    def linger(self):
        """Let the fault last for less than a lease, about one, or well over one."""
        time.sleep(self.random.choice([0.3, 1, 1.8]) * self.random.uniform(0.7, 1.2) * TTL)

    def links(self):
        """The proxies of the holder, of a waiter, of the primary, or of one such pair."""
        proxies = self.rig.proxies
        return self.random.choice(
            [
                list(proxies[self.holder].values()),
                list(proxies[self.waiter].values()),
                [each[self.primary] for each in proxies],
                [proxies[self.holder][self.primary]],
            ]
        )

    def replica(self):
        return self.random.choice(self.group.replicas(self.key))

    def reconnect(self, worker):
        """Make one worker look for the primary afresh, while the others may stay where they are."""
        for proxy in self.rig.proxies[worker].values():
            proxy.cut()

    def promoted(self, candidates):
        """Whether one of these replicas is now the primary, by its own and the group's account."""
        primary = self.group.primary(self.key)
        return primary in candidates and role(primary) == "master"

    def open_hole(self, hole, start, process=None):
        """Record that a known hole was open from `start` until now, on the primary's names."""
        window = {"names": self.names, "start": start, "end": time.monotonic(), "process": process}
        self.rig.journal.record("window", hole=hole, **window)

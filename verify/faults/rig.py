"""One topology, its workers, a proxy between each worker and each server, and the resource."""

import asyncio
import json
import os
import random
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from verify.rig.disguise import DAY
from verify.rig.past import skip_first_pause
from verify.rig.proxy import Proxy
from verify.rig.servers import HOST, Child, Server, until

from .forked import Forked
from .history import DEFAULT_TTL, Cause, Journal
from .promises import longest_pause
from .starvation import StarvationMeter
from .topologies import TOPOLOGIES
from .worker import LONG, LONG_SHARED, NAMES, WORKLOADS
from .worker import main as work

WORKERS = 3
ONE_ADDRESS = ("address", "replaced")
# The others begin with a pause. On these it would be the same as on "single" or "cluster".
ALREADY_IN_USE = ("rdb", "aof", "aof-always", "volatile-lru", *ONE_ADDRESS, "one-shard")
AGES = (None, None, 660, DAY, 400 * DAY)  # with None, a server shows its true uptime


class Rig:
    """Worker `i` is `workers[i]`, and reaches `server` through `proxies[i][server]`.

    Behind one address, that is the same proxy for every server. On "local" there is none.
    """

    def __init__(self, topology, peer, seed, path):
        self.topology, self.peer, self.seed, self.path = topology, peer, seed, path
        self.workloads = ["lock", LONG] if peer == "redis-py" else list(WORKLOADS)
        if topology == "quorum":
            shared = ("semaphore", "rwlock", "once", LONG_SHARED)
            self.workloads = [each for each in self.workloads if each not in shared]
        self.workers, self._hired = {}, 0
        self.listed = {}  # the servers that each worker's client was configured with
        self.aim = (WORKLOADS[LONG][0], self.workloads)
        self._random = random.Random(f"rig:{seed}")

    def __enter__(self):
        with ExitStack() as stack:
            self.path.write_bytes(b"")
            self.journal = Journal(self.path)
            stack.callback(self.journal.close)
            self._log = stack.enter_context(self.path.with_suffix(".log").open("w"))
            # Workers can be forked only now, before the proxies have their threads.
            self._spares = []
            stack.callback(self._dismiss_all)
            for _ in range(WORKERS + 1):
                self._spares.append(Forked(work, _environment(), self._log))
            self.resource = stack.enter_context(Server("--hz", 1))
            self.group = stack.enter_context(TOPOLOGIES[self.topology]())
            if self.topology in ALREADY_IN_USE:
                asyncio.run(skip_first_pause(self.group))
            for server in self.group.servers:
                self.give_any_age(server)
            self._stack = stack
            self.proxies = [self._proxies_for(index) for index in range(WORKERS)]
            stack.callback(self._dismiss_all)  # again here, so that they end before their servers
            stack.enter_context(StarvationMeter(self.journal, self.pids, self._server_pids))
            for index in range(WORKERS):
                self.hire(index)
                # Every primary is new to the workers, but none has been away.
                self.record_outage(Cause.UNPLANNED, time.monotonic())
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exc_info):
        self._stack.close()

    def pids(self):
        return [worker.pid for worker in list(self.workers.values())]

    def record_outage(self, cause, start, processes=None, silent=False):
        facts = {"start": start, "end": time.monotonic(), "processes": processes, "silent": silent}
        self.journal.record("outage", cause=cause, **facts)

    def give_any_age(self, server):
        """Call it only for a server that has just started: an uptime never falls."""
        if age := self._random.choice(AGES):
            server.set_age(age)

    def hire(self, index):
        """Put a process that has never seen Redis in the place of a killed worker."""
        self._hired += 1
        worker = self.workers[index] = self._spares.pop(0)
        orders = {
            "journal": str(self.path),
            "seed": f"{self.seed}:{self._hired}",
            "resource": [self.resource.host, self.resource.port],
            "proxy_host": None if self.topology == "local" else _host(index),
            "peer": self.peer,
            "workloads": self.workloads,
            "connect": {"topology": self.topology, "host": HOST, "ports": self._ports(index)},
        }
        _send(worker, orders)
        if not worker.process.stdout.readline():
            raise RuntimeError(f"a worker did not start: {Path(self._log.name).read_text()[-999:]}")
        self.order(index, "aim", *self.aim)
        self._spares = self._spares or [self._spawn()]

    def aim_at(self, name, workloads):
        """Have all workers, later ones too, probe the server of `name` and run these workloads."""
        self.aim = (name, workloads)
        self.order_all("aim", *self.aim)

    def order(self, index, method, *arguments):
        """Have a worker call one of its methods."""
        _send(self.workers[index], [method, *arguments])

    def order_all(self, method, *arguments):
        for index in self.workers:
            self.order(index, method, *arguments)

    def kill(self, index):
        worker = self.workers.pop(index)
        if not worker.running:
            self.journal.error(f"worker {worker.pid} exited by itself")
        killed_at = time.monotonic()
        _dismiss(worker)
        self.journal.record("killed", process=worker.pid, at=killed_at)
        self.record_outage(Cause.AWAY, killed_at, [worker.pid])

    def holder(self, name):
        """The index of a worker that is inside a block on `name`, as soon as there is one."""

        def inside():
            holds = self.journal.history().holds.values()
            now = time.monotonic()
            pids = {
                hold.process
                for hold in holds
                if hold.left > now < hold.deadline and name in hold.names
            }
            return [index for index, worker in self.workers.items() if worker.pid in pids]

        with suppress(TimeoutError):  # a stall is for the progress check to report
            return until(inside, longest_pause(DEFAULT_TTL))[0]
        return 0

    def follow_move(self, server, but=None):
        """Give the workers proxies at the server's new port. The old ones lead nowhere."""
        for index, proxies in enumerate(self.proxies):
            if index != but and proxies[server].port != server.port:
                proxies[server] = self._proxy(index, server)

    def finish(self):
        """Stop the workers, keep the servers' logs, and record what the resource ended up with."""
        for index in list(self.workers):
            self.kill(index)
        for server in self._all_servers():
            self.path.with_suffix(f".{server.port}.log").write_text(server.log)
        totals = {name: int(self.resource.admin.hget(name, "value") or 0) for name in NAMES}
        self.journal.record("totals", **totals)
        return self.journal.history()

    def _all_servers(self):
        return [*self.group.servers, *getattr(self.group, "sentinels", ())]

    def _server_pids(self):
        return [server.pid for server in self._all_servers()]

    def _ports(self, index):
        """What a worker is configured with. It may list any of the Sentinels, even just one."""
        servers = self.group.servers
        if self.topology == "sentinel":
            servers = self._random.sample(self.group.sentinels, self._random.choice([1, 2, 3, 3]))
        self.listed[index] = servers
        return [self.proxies[index].get(server, server).port for server in servers]

    def _proxies_for(self, index):
        if self.topology == "local":
            return {}
        if self.topology in ONE_ADDRESS:
            return dict.fromkeys(self.group.servers, self._proxy(index, self.group.primary()))
        return {server: self._proxy(index, server) for server in self._all_servers()}

    def _proxy(self, index, server):
        proxy = Proxy(server.port, (_host(index), server.port), aged=False)
        return self._stack.enter_context(proxy)

    def _spawn(self):
        command = [sys.executable, "-m", f"{__package__}.worker"]
        root, pipe = Path(__file__).parents[2], subprocess.PIPE
        pipes = {"stdin": pipe, "stdout": pipe, "stderr": self._log, "bufsize": 0}
        return Child(command, cwd=root, env=_environment(), **pipes)

    def _dismiss_all(self):
        for worker in (*self.workers.values(), *self._spares):
            _dismiss(worker)


def _environment():
    """The workers are to have the default settings, whatever the shell has set."""
    return {key: value for key, value in os.environ.items() if not key.startswith("ASYNCLOCK_")}


def _send(worker, message):
    worker.process.stdin.write(json.dumps(message).encode() + b"\n")


def _dismiss(worker):
    worker.kill()
    worker.process.stdin.close()
    worker.process.stdout.close()


def _host(index):
    # A worker's proxies have the ports of their servers, so they need a host of their own.
    return f"127.0.1.{index + 1}"

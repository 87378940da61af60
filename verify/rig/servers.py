"""Real redis-server processes on loopback, for the tests and the benchmarks."""

import os
import random
import shutil
import signal
import socket
import subprocess
import tempfile
import time
import weakref
from contextlib import ExitStack
from pathlib import Path

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from verify.rig import clients

HOST = "127.0.0.1"
# Below the ephemeral range, so no outgoing connection takes a port while its server is down.
PORTS = range(12000, 32000)
BUS_OFFSET = 10000  # a Cluster node also listens this far above its port
# The program behind every `Server`: ASYNCLOCK_TEST_SERVER=valkey-server, or a path.
PROGRAM = os.environ.get("ASYNCLOCK_TEST_SERVER") or "redis-server"

# Arguments for `Server`. With RDB it saves at a clean stop and at `checkpoint()`, not in between.
RDB = ("--save", "86400 1")
AOF = ("--appendonly", "yes", "--appendfsync", "everysec")
AOF_ALWAYS = ("--appendonly", "yes", "--appendfsync", "always")

_started = weakref.WeakSet()
_given_ports = set()


def until(predicate, timeout=20, interval=0.05):
    """Poll until `predicate()` is true and return its value. A Redis error counts as false.

    It polls often at first, and in the end at the `interval`.
    """
    began = time.monotonic()
    while True:
        error = None
        try:
            if value := predicate():
                return value
        except redis.RedisError as caught:
            error = caught
        if (waited := time.monotonic() - began) > timeout:
            raise TimeoutError(f"{predicate!r} was still false after {timeout} s") from error
        time.sleep(min(0.01 + waited / 10, interval))


def free_port(owner=None, bus=False):
    """A TCP port that no other caller in any process gets while `owner`, or this process, lives.

    With `bus`, the same holds for its Cluster bus port. One process never gets a port twice,
    because the library remembers what it has learnt about an address.
    """
    offsets = (0, BUS_OFFSET) if bus else (0,)
    for port in random.SystemRandom().sample(PORTS[: len(PORTS) - offsets[-1]], 200):
        if port in _given_ports:
            continue
        with ExitStack() as stack:
            try:
                reservations = [_reserve(port + offset, stack) for offset in offsets]
            except OSError:
                continue
            for descriptor in [each.detach() for each in reservations]:
                if owner is not None:
                    weakref.finalize(owner, os.close, descriptor)
        _given_ports.add(port)
        return port
    raise OSError("no free loopback port")


def _reserve(port, stack):
    # The UDP port of the same number is the reservation: exclusive, and gone with the process.
    reservation = stack.enter_context(socket.socket(type=socket.SOCK_DGRAM))
    reservation.bind((HOST, port))
    stack.enter_context(socket.socket()).bind((HOST, port))
    return reservation


def running_pids():
    """The process ids of the `Server`s that this process has running."""
    return {server.pid for server in list(_started) if server.running}


def added_age(pid):
    """What `Server.set_age` adds to the uptime of this process, or None if it was not called."""
    return next(
        (server._added_ages[pid] for server in list(_started) if pid in server._added_ages), None
    )


class Child:
    """A process that is killed when this one dies, however it dies. Options go to `Popen`."""

    def __init__(self, command, **options):
        self._adopt(subprocess.Popen(command, start_new_session=True, **options))

    def _adopt(self, process):
        self.process, self.pid = process, process.pid
        # PR_SET_PDEATHSIG would fire when the starting *thread* ends; a pipe ends with the process.
        self._reaper = subprocess.Popen(
            ["sh", "-c", 'read _; kill -9 "$0"', str(self.pid)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    @property
    def running(self):
        return self.process.poll() is None

    def freeze(self):
        """SIGSTOP; the process has stopped on return."""
        self.process.send_signal(signal.SIGSTOP)
        if self.running:
            os.waitid(os.P_PID, self.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def stop(self, timeout=10):
        """SIGTERM, then SIGKILL after `timeout`."""
        self.process.terminate()
        self.thaw()
        try:
            self.process.wait(timeout)
        finally:
            self.kill()

    def kill(self):
        for process in (self._reaper, self.process):
            process.kill()
            process.wait()
        self._reaper.stdin.close()


class Server:
    """A redis-server with no persistence: `with Server("--maxmemory", "1mb") as server`.

    `args` override the defaults; `config` is the text of its configuration file. `.admin` goes
    through a Unix socket (`.socket_path`) and knows `--requirepass`, so it works whatever the TCP
    side demands. `.url` and `.client()` carry no credentials.
    """

    def __init__(self, *args, config=""):
        self.args = [str(arg) for arg in args]
        self.host = HOST
        self._clustered = "cluster-enabled yes" in config
        self.port = int(self._option("--port") or free_port(self, self._clustered))
        self.directory = Path(tempfile.mkdtemp(prefix="redis-"))
        self.socket_path = self._option("--unixsocket") or str(self.directory / "socket")
        self.admin = redis.Redis(
            unix_socket_path=self.socket_path,
            password=self._option("--requirepass"),
            protocol=2,
            decode_responses=True,
            socket_timeout=10,
            retry=Retry(NoBackoff(), 0),
        )
        self.replicas = []
        self.frozen = False
        self._child = None
        self._added_ages = {}
        self._cleanup = ExitStack()
        self._cleanup.callback(weakref.finalize(self, shutil.rmtree, self.directory, True))
        self._cleanup.callback(self.kill)
        (self.directory / "redis.conf").write_text(config)

    def __repr__(self):
        return f"<Server {self.port}>"

    def __enter__(self):
        return self.start()

    def __exit__(self, *exc_info):
        self._cleanup.close()

    @property
    def url(self):
        return f"redis://{HOST}:{self.port}"

    @property
    def pid(self):
        return self._child.pid

    @property
    def running(self):
        """Whether the process exists, frozen or not."""
        return self._child is not None and self._child.running

    @property
    def log(self):
        return (self.directory / "log").read_text()

    def client(self, **options):
        """A new asyncio client with redis-py's defaults. The caller closes it."""
        return clients.Redis(**{"host": HOST, "port": self.port, **options})

    def start(self):
        """Start, unless running, and return once it answers."""
        if self.running:
            return self
        self.kill()
        defaults = {
            "port": self.port,
            "bind": HOST,
            "unixsocket": self.socket_path,
            "save": "",
            "repl-diskless-sync": "yes",
            "repl-diskless-sync-delay": 0,
            "repl-diskless-load": "swapdb",  # or a replica would leave a dump to restart from
        }
        command = [PROGRAM, str(self.directory / "redis.conf")]
        for name, value in defaults.items():
            if f"--{name}" not in self.args:
                command += [f"--{name}", str(value)]
        with (self.directory / "log").open("a") as log:
            self._child = Child(command + self.args, cwd=self.directory, stdout=log, stderr=log)
        _started.add(self)
        try:
            until(self._answers)
        except BaseException:
            self.kill()
            raise
        self.frozen = False
        return self

    def stop(self):
        """Shut down cleanly. `start()` brings it back on the same port."""
        if self.running:
            self._child.stop(timeout=20)  # Redis 7 gives a lagging replica 10 s
        self.kill()

    def kill(self):
        """`kill -9`."""
        if self._child is not None:
            self._child.kill()
        self.admin.connection_pool.disconnect()

    def set_age(self, seconds):
        """Make every `Proxy` say that this run of the server has been up for so long, and counting.

        A direct connection sees the true uptime, and so does everyone after a restart.
        """
        self._added_ages[self.pid] = int(seconds) - self.admin.info("server")["uptime_in_seconds"]

    def checkpoint(self):
        """Fix what `restart("stale")` comes back with: the data as it is now."""
        if not self.admin.info("persistence")["aof_enabled"]:
            until(self.admin.save)  # which fails while a background save is under way
        kept = self.directory / "checkpoint"
        shutil.rmtree(kept, ignore_errors=True)
        _copy_data(self.directory, kept)

    def back_up(self):
        """`redis-cli --rdb`, which the server takes for a replica that comes and goes."""
        command = ["redis-cli", "-s", self.socket_path, "--rdb", self.directory / "backup"]
        subprocess.run(command, check=True, capture_output=True, timeout=20)

    def go_down(self, data=None):
        """The first half of `restart(data)`; `start()` is the second."""
        if data not in (None, "empty", "stale", "whole"):
            raise ValueError(f"data must be None, 'empty', 'stale' or 'whole', not {data!r}")
        if data == "whole":
            # Not SHUTDOWN SAVE: Redis 7.0.15 can crash while that waits for a replica.
            self.admin.config_set("save", RDB[1])
            self.stop()
            if self._child.process.returncode:
                raise RuntimeError(f"{PROGRAM} did not shut down cleanly:\n{self.log}")
        self.kill()
        if data in ("empty", "stale"):
            for path in _data_files(self.directory):
                path.unlink()
        if data == "stale":
            _copy_data(self.directory / "checkpoint", self.directory)

    def restart(self, data=None, new_port=False):
        """`kill -9`, and start with what is on disk: nothing, unless given `RDB` or an `AOF`.

        With `data` it comes back "empty", "stale" (as of `checkpoint()`), or "whole" after a clean
        shutdown that saves. With `new_port`, `.port` and `.url` change, and a Cluster node keeps
        its identity: a proxy follows with `move_to(server)`.
        """
        self.go_down(data)
        if new_port:
            self.port = free_port(self, self._clustered)
        self.start()

    def follow(self, source):
        """Replicate a server or a proxy, or with `None` be a primary, after a restart too."""
        self.admin.replicaof(*((source.host, source.port) if source else ("NO", "ONE")))
        self.admin.config_rewrite()

    def freeze(self):
        self._child.freeze()
        self.frozen = True

    def thaw(self):
        self._child.thaw()
        self.frozen = False

    def add_replica(self, via=None, config="", args=()):
        """Start a replica, which ends with this server, and return it once it acknowledges.

        It replicates through the proxy `via`, if one is given. `args` go to `Server`.
        """
        source = via or self
        config += f"\nreplicaof {source.host} {source.port}\n"
        if password := self._option("--requirepass"):
            config += f'masterauth "{password}"\n'
        replica = self._cleanup.enter_context(Server(*args, config=config))
        self.replicas.append(replica)
        until(lambda: replica.admin.info("replication")["master_link_status"] == "up")
        expected = sum(each.running and not each.frozen for each in self.replicas)
        until(lambda: self.acknowledged_by(expected))
        return replica

    def acknowledged_by(self, replicas, key="probe"):
        """Whether that many replicas acknowledge a write, made next to `key`, within 100 ms."""
        probe = f"{{{key}}}:acknowledged"
        pipeline = self.admin.pipeline(transaction=False).set(probe, 1).delete(probe)
        return pipeline.wait(replicas, 100).execute()[-1] >= replicas

    def _option(self, name):
        return self.args[self.args.index(name) + 1] if name in self.args else None

    def _answers(self):
        if not self.running:
            raise RuntimeError(f"{PROGRAM} exited:\n{self.log}")
        try:
            return self.admin.ping()
        except (redis.AuthenticationError, redis.ResponseError):
            return True


def _data_files(directory):
    patterns = ("dump.rdb", "appendonly.aof", "appendonlydir/*")
    return [path for pattern in patterns for path in directory.glob(pattern)]


def _copy_data(source, target):
    if not (paths := _data_files(source)):
        raise FileNotFoundError(f"no data in {source}: a stale restart needs a checkpoint()")
    for path in paths:
        copy = target / path.relative_to(source)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, copy)

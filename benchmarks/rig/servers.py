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
import redis.asyncio
from redis.backoff import NoBackoff
from redis.retry import Retry

HOST = "127.0.0.1"
# Below the ephemeral range, so no outgoing connection takes a port while its server is down.
PORTS = range(12000, 32000)


def until(predicate, timeout=20):
    """Poll until `predicate()` is true and return its value. A Redis error counts as false."""
    deadline = time.monotonic() + timeout
    while True:
        error = None
        try:
            if value := predicate():
                return value
        except redis.RedisError as caught:
            error = caught
        if time.monotonic() > deadline:
            raise TimeoutError(f"{predicate!r} was still false after {timeout} s") from error
        time.sleep(0.01)


def free_port(owner=None):
    """A TCP port that no other caller in any process gets while `owner`, or this process, lives."""
    for port in random.SystemRandom().sample(PORTS, 200):
        # The UDP port of the same number is the reservation: exclusive, and gone with the process.
        with socket.socket(type=socket.SOCK_DGRAM) as reservation, socket.socket() as probe:
            try:
                reservation.bind((HOST, port))
                probe.bind((HOST, port))
            except OSError:
                continue
            descriptor = reservation.detach()
        if owner is not None:
            weakref.finalize(owner, os.close, descriptor)
        return port
    raise OSError("no free loopback port")


class Child:
    """A process that is killed when this one dies, however it dies. Options go to `Popen`."""

    def __init__(self, command, **options):
        self.process = subprocess.Popen(command, start_new_session=True, **options)
        self.pid = self.process.pid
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
        self.port = int(self._option("--port") or free_port(self))
        self.url = f"redis://{HOST}:{self.port}"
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
        return redis.asyncio.Redis(**{"host": HOST, "port": self.port, **options})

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
            "shutdown-timeout": 0,
            "repl-diskless-sync-delay": 0,
            "repl-diskless-load": "swapdb",  # or a replica would leave a dump to restart from
        }
        command = ["redis-server", str(self.directory / "redis.conf")]
        for name, value in defaults.items():
            if f"--{name}" not in self.args:
                command += [f"--{name}", str(value)]
        with (self.directory / "log").open("a") as log:
            self._child = Child(command + self.args, cwd=self.directory, stdout=log, stderr=log)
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
            self._child.stop()
        self.kill()

    def kill(self):
        """`kill -9`."""
        if self._child is not None:
            self._child.kill()
        self.admin.connection_pool.disconnect()

    def restart(self):
        self.kill()
        self.start()

    def freeze(self):
        self._child.freeze()
        self.frozen = True

    def thaw(self):
        self._child.thaw()
        self.frozen = False

    def add_replica(self, via=None, config=""):
        """Start a replica, which ends with this server, and return it once it acknowledges.

        It replicates through the proxy `via`, if one is given.
        """
        source = via or self
        config += f"\nreplicaof {source.host} {source.port}\n"
        if password := self._option("--requirepass"):
            config += f'masterauth "{password}"\n'
        replica = self._cleanup.enter_context(Server(config=config))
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
            raise RuntimeError(f"redis-server exited:\n{self.log}")
        try:
            return self.admin.ping()
        except (redis.AuthenticationError, redis.ResponseError):
            return True

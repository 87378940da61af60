"""The parent of the command that `asynclock run` starts. It sees that the command and all its
descendants end in time, even if `asynclock run` is stopped or killed.

It runs as a script, on the standard library alone, and talks to `asynclock run` over a socket.
"""

import ctypes
import os
import select
import signal
import socket
import struct
import subprocess
import sys
from contextlib import suppress
from math import inf
from pathlib import Path
from time import monotonic, sleep

FORWARDED = {
    signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM,
    signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM,
}  # fmt: skip
BLOCKED = {*FORWARDED, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}

# An order is a kind and a number.
ORDER = struct.Struct("cd")
TRUST = b"t"  # the lease holds until this monotonic time
MARGIN = b"m"  # SIGKILL comes this many seconds after that time
END = b"e"  # SIGTERM now, and SIGKILL within this many seconds
SIGNAL = b"s"  # pass on this signal
GROUP_SIGNAL = b"g"  # the same, unless the command is in the process group that got it

# The one report: the exit status, the errno if the command did not start, whether the lease ran
# out, and whether the command left processes behind.
REPORT = struct.Struct("ii??")

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_POLL = 0.02


def heeded() -> set[signal.Signals]:
    """What we were told to ignore, as by nohup, the command inherits as ignored."""
    return {number for number in FORWARDED if signal.getsignal(number) != signal.SIG_IGN}


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def _parents() -> dict[int, int]:
    """The parent of every process."""
    if sys.platform != "linux":
        listing = subprocess.check_output(["ps", "-A", "-o", "pid=", "-o", "ppid="])
        return {int(pid): int(parent) for pid, parent in map(bytes.split, listing.splitlines())}
    parents = {}
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError):
            stat = Path("/proc", pid, "stat").read_bytes()
            parents[int(pid)] = int(stat.rpartition(b")")[2].split()[1])
    return parents


class Family:
    """The descendants of this process. On Linux it adopts their orphans, so none gets away."""

    def __init__(self) -> None:
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)
        self.command = 0
        self.status: int | None = None
        self._known: set[int] = set()

    def reap(self) -> bool:
        """Returns whether any child is left."""
        with suppress(ChildProcessError):
            while True:
                pid, status = os.waitpid(-1, os.WNOHANG)
                if not pid:
                    return True
                if pid == self.command:
                    self.status = os.waitstatus_to_exitcode(status)
        return False

    def send(self, number: int) -> bool:
        """Signal them all. Returns whether there are any."""
        parents = _parents()
        found, new = set[int](), self._known & parents.keys() | {os.getpid()}
        while new:
            found |= new
            new = {pid for pid, parent in parents.items() if parent in new} - found
        self._known = found - {os.getpid()}
        for pid in sorted(self._known):
            try:
                os.kill(pid, number)
            except ProcessLookupError:
                self._known.remove(pid)
            except PermissionError:
                pass
        return self.reap() or bool(self._known)

    def kill(self) -> None:
        while self.send(signal.SIGKILL):
            sleep(_POLL / 4)


class Keeper:
    def __init__(self, channel: socket.socket, grace: float) -> None:
        self._channel = channel
        self._margin = 0.0  # from the lease's deadline to SIGKILL
        self._grace = grace
        self._family = Family()
        self._group = os.getpgrp()
        self._deadline = -inf
        self._kill_at = inf
        self._wakeup, waker = os.pipe()
        os.set_blocking(waker, False)
        signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)

    def run(self, command: list[str]) -> tuple[int, int, bool, bool]:
        self._listen(None)
        if monotonic() >= self._deadline or self._kill_at < inf:
            return 0, 0, True, False
        if early := signal.sigpending() & heeded():
            return -min(early), 0, False, False
        try:
            child = subprocess.Popen(command, close_fds=False, preexec_fn=_prepare_command)
        except OSError as error:
            return 0, error.errno or 0, False, False
        family = self._family
        family.command = child.pid
        # The command stays in the caller's process group, and so has the terminal. We leave,
        # so that what stops or kills that whole group spares us.
        os.setsid()
        while family.status is None and self._kill_at == inf and monotonic() < self._deadline:
            self._listen(self._deadline - monotonic())
            family.reap()
        overdue = monotonic() >= self._deadline
        leftovers = family.status is not None and family.reap()
        self._end()
        return family.status or 0, 0, overdue, leftovers

    def _end(self) -> None:
        self._kill_at = min(self._kill_at, monotonic() + self._grace)
        number: int = signal.SIGTERM
        while (left := min(self._kill_at, self._deadline + self._margin) - monotonic()) > 0:
            if not self._family.send(number):
                return
            number = 0
            self._listen(min(left, _POLL))
        self._family.kill()

    def _listen(self, timeout: float | None) -> None:
        """Wait for an order or the end of a child, and obey every order that has come."""
        sources = [self._channel.fileno(), self._wakeup]
        while ready := select.select(sources, [], [], timeout and max(timeout, 0))[0]:
            timeout = 0
            if self._wakeup in ready:
                os.read(self._wakeup, 4096)
            elif order := self._channel.recv(ORDER.size, socket.MSG_WAITALL):
                self._obey(*ORDER.unpack(order))
            else:
                self._kill_at = -inf  # `asynclock run` is dead
                return

    def _obey(self, kind: bytes, value: float) -> None:
        family = self._family
        if kind == TRUST:
            self._deadline = value
        elif kind == MARGIN:
            self._margin = value
        elif kind == END:
            self._kill_at = min(self._kill_at, monotonic() + value)
        elif not family.command:
            os.kill(os.getpid(), int(value))  # blocked, and so pending
        elif family.status is None:
            with suppress(OSError):
                if kind == SIGNAL or os.getpgid(family.command) != self._group:
                    os.kill(family.command, int(value))


def _prepare_command() -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, BLOCKED)


if __name__ == "__main__":
    with socket.socket(fileno=int(sys.argv[1])) as channel:
        channel.set_inheritable(False)
        report = Keeper(channel, float(sys.argv[2])).run(sys.argv[3:])
        with suppress(OSError):
            channel.send(REPORT.pack(*report))
    os._exit(0)  # the Popen object does not know that its process has been reaped

"""Starts Python programs without their imports, which take most of a short program's CPU time.

`Popen`, `run` and `Child` stand in for their namesakes. They fork the program from a process that
has imported the library: see fork_server.py. It has its own streams, environment and directory, and
it ends as any program does, with its exit handlers.

A program starts in the usual way unless `quick_start` is on its PYTHONPATH. So a test of imports or
of the end of a process opts out with the marker `plain_start`.
"""

import atexit
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import threading
from functools import cache
from pathlib import Path

from verify.rig import servers

ROOT = Path(__file__).parents[2]
QUICK_START = Path(__file__).with_name("quick_start")

_LIBRARY = ("asynclock", "concurrent.futures.thread", "encodings.idna")
_COMMAND = ("asynclock._cli.commands", "asynclock._cli.run")
_COMMAND += ("anyio._backends._asyncio", "typer._adapters", "email.parser")  # imported on first use


def python_path(*folders):
    """A PYTHONPATH of these folders, with which a program starts quickly."""
    return os.pathsep.join(map(str, [*folders, QUICK_START]))


@cache
def _fork_server(modules, **variables):
    """The socket of a fork server, which ends when that is closed."""
    # The library is this checkout's, unless the program's own path has another.
    variables["PYTHONPATH"] += f"{os.pathsep}{ROOT}"
    ours, theirs = socket.socketpair()
    with theirs:
        command = [sys.executable, Path(__file__).with_name("fork_server.py"), *modules]
        server = subprocess.Popen(command, env=os.environ | variables, stdin=theirs, stdout=theirs)
    atexit.register(server.wait)
    atexit.register(ours.close)
    return ours


class Popen(subprocess.Popen):
    _connection = None  # to the fork server, if the program was forked

    def _execute_child(self, command, *options):
        # `subprocess.Popen` has opened the pipes by now, and passes all its options by position.
        directory, pipes, has_own_session = options[4] or os.getcwd(), options[9:15], options[20]
        environment = {name: str(value) for name, value in (options[5] or os.environ).items()}
        program, *arguments = map(str, command)
        if program != sys.executable or str(QUICK_START) not in environment.get("PYTHONPATH", ""):
            return super()._execute_child(command, *options)

        modules = _LIBRARY + _COMMAND if arguments[:2] == ["-m", "asynclock"] else _LIBRARY
        variables = {name: text for name, text in environment.items() if name.startswith("PYTHON")}
        ends = pipes[0], pipes[3], pipes[5]
        streams = [number if end == -1 else end for number, end in enumerate(ends)]
        self._connection, theirs = multiprocessing.Pipe()
        self._reading = threading.Lock()
        with theirs:
            socket.send_fds(_fork_server(modules, **variables), [b"."], [theirs.fileno(), *streams])
        self._close_pipe_fds(*pipes)
        self._connection.send((arguments, directory, environment, has_own_session))
        self.pid = self._connection.recv()

    def poll(self):
        if not self._connection:
            return super().poll()
        with self._reading:
            if self.returncode is None and self._connection.poll():
                self.returncode = self._connection.recv()
        return self.returncode

    def wait(self, timeout=None):
        if not self._connection:
            return super().wait(timeout)
        if self.returncode is None and not self._connection.poll(timeout):
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.poll()


def run(command, timeout=None, **options):
    """Returns a `CompletedProcess`, with both outputs as text."""
    pipes = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
    with Popen(command, text=True, **pipes, **options) as process:
        try:
            outputs = process.communicate(timeout=timeout)
        finally:
            process.kill()
    return subprocess.CompletedProcess(command, process.returncode, *outputs)


def state(pid):
    """The first letter of what `ps` says, or "" if there is no such process."""
    return run(["ps", "-o", "stat=", "-p", str(pid)]).stdout.strip()[:1]


class Child(servers.Child):
    def __init__(self, command, **options):
        self._adopt(Popen(command, start_new_session=True, **options))

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)
        servers.until(lambda: state(self.pid) == "T" or not self.running)

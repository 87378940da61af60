"""Runs the real command, with pipes or from an interactive shell on a pseudo-terminal."""

import json
import os
import re
import select
import shlex
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from subprocess import DEVNULL, PIPE

import pytest

from tests.support.processes import ROOT, Child, python_path, state
from verify.rig import servers
from verify.rig.servers import until

COMMAND = [sys.executable, "-m", "asynclock"]
PROGRAM = [sys.executable, "-I", "-S", str(Path(__file__).with_name("program.py"))]
BUSY, LOST, UNAVAILABLE, USAGE = 75, 76, 69, 2

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs a subreaper and /proc")


class Cli(ExitStack):
    """Commands run in `directory` with REDIS_URL set to `url`, and are killed at the end."""

    def __init__(self, url, directory):
        super().__init__()
        self.directory = directory
        self.env = {"PATH": os.environ["PATH"], "LANG": "C.UTF-8", "TERM": "xterm"}
        self.env |= {"PYTHONWARNINGS": "error", "REDIS_URL": url}
        self.env["PYTHONPATH"] = python_path(ROOT)

    def __call__(self, *args, env=None, input=None, **options):
        process = self.start(*args, env=env, stdin=PIPE, **options)
        out, err = process.communicate(input, timeout=60)
        return subprocess.CompletedProcess(args, process.returncode, out, err)

    def start(self, *args, env=None, command=COMMAND, **options):
        """A `Popen` that leads a session and a process group of its own.

        It is forked, unless it has an `env` or a `command` of its own, which may bear on imports.
        """
        options = {"stdin": DEVNULL, "stdout": PIPE, "stderr": PIPE, "text": True, **options}
        start = Child if command is COMMAND and not env else servers.Child
        env = {**self.env, **(env or {})}
        child = start([*command, *map(str, args)], env=env, cwd=self.directory, **options)
        self.enter_context(child.process)
        self.callback(child.kill)
        return child.process

    def json(self, *args, **options):
        return json.loads(self(*args, "--json", **options).stdout)

    def hold(self, *options, roles=("child",), **popen_options):
        """`run` program.py under the lock "job". Returns the process and each role's pid."""
        process = self.start("run", "job", *options, "--", *PROGRAM, *roles, **popen_options)
        return process, [self.pid(role) for role in roles]

    def pid(self, role):
        return int(until(lambda: self.notes(role))[0])

    def notes(self, role):
        """What program.py has noted: its pid, and then the signals that it got."""
        path = self.directory / role
        return path.read_text().split() if path.exists() else []

    def signals(self, role="child"):
        return self.notes(role)[1:]


def one_line(result, status):
    """The message of a command that must have failed with that status and said only one line."""
    assert (result.returncode, result.stdout) == (status, ""), result
    assert re.fullmatch(r"asynclock: .+\n", result.stderr), result.stderr
    return result.stderr


def alive(pid):
    return state(pid) not in ("", "Z")


class Terminal:
    """An interactive bash with job control, in which `asynclock` and `program` are commands."""

    _LOGIN = "import os, sys; os.login_tty(0); os.execvp(sys.argv[1], sys.argv[1:])"

    def __init__(self, cli):
        for name, words in (("asynclock", COMMAND), ("program", PROGRAM)):
            (cli.directory / name).write_text(f'#!/bin/sh\nexec {shlex.join(words)} "$@"\n')
            (cli.directory / name).chmod(0o755)
        self.fd, theirs = os.openpty()
        cli.callback(os.close, self.fd)
        shell = ["bash", "--norc", "--noediting", "-i"]
        env = {"PS1": "ready> ", "PATH": f"{cli.directory}:{cli.env['PATH']}", "HISTFILE": ""}
        cli.start(*shell, command=[sys.executable, "-c", self._LOGIN], env=env, stdin=theirs)
        os.close(theirs)
        self._unread = ""
        self.expect("ready> ")
        cli.callback(self._kill_foreground)

    def _kill_foreground(self):
        with suppress(OSError):
            if group := os.tcgetpgrp(self.fd):
                os.killpg(group, signal.SIGKILL)

    def type(self, keys):
        os.write(self.fd, keys.encode())

    def expect(self, pattern):
        """Wait for the pattern, and return the output up to its end."""
        deadline = time.monotonic() + 30
        while not (match := re.search(pattern, self._unread)):
            assert time.monotonic() < deadline, f"no {pattern!r} in {self._unread!r}"
            if select.select([self.fd], [], [], 0.1)[0]:
                with suppress(OSError):
                    self._unread += os.read(self.fd, 65536).decode(errors="replace")
        seen, self._unread = self._unread[: match.end()], self._unread[match.end() :]
        return seen

    def status(self):
        """The exit status of the command that runs now."""
        self.expect("ready> ")
        self.type("echo status=$?\n")
        return int(re.search(r"status=(\d+)", self.expect("ready> "))[1])

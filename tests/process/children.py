"""Programs, given as text, that a test talks to as they run and exit."""

import subprocess
import sys
from contextlib import contextmanager, suppress
from textwrap import dedent

from tests.support.processes import Popen
from verify.rig.servers import until

# What is put in `late` is an exit handler that was registered before the import.
SET_UP = """
import asyncio, atexit, contextlib, logging, os, sys, threading, time
late = []
atexit.register(lambda: [handler() for handler in late])
import redis, redis.asyncio
from asynclock import Lock, LockError, sync
logging.getLogger("asynclock").setLevel(logging.ERROR)
url, name = sys.argv[1:]
client, async_client = redis.Redis.from_url(url), redis.asyncio.Redis.from_url(url)

def say(text):
    os.write(1, f"{text}\\n".encode())

def pause(text):
    say(text)
    sys.stdin.readline()
"""


class Child(Popen):
    def hear(self):
        line = self.stdout.readline()
        assert line, self.stderr.read()
        return line.strip()

    def go_on(self):
        self.stdin.write("\n")
        self.stdin.flush()

    def finish(self):
        """Let it exit, and return the words that it has yet to say."""
        printed, errors = self.communicate("\n", timeout=15)
        assert self.returncode == 0, errors
        return printed.split()


@contextmanager
def running(program, url, name):
    command = [sys.executable, "-W", "ignore", "-c", SET_UP + dedent(program), url, name]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with Child(command, text=True, **pipes) as child:
        try:
            yield child
        finally:
            child.kill()


def is_freed(leftovers):
    with suppress(AssertionError, TimeoutError):
        until(lambda: not leftovers(), timeout=3)
    return not leftovers()

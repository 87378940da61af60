"""Runs worker.py in other processes, on this checkout or on an earlier release."""

import asyncio
import json
import os
import signal
import sys
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from subprocess import PIPE

from tests.support.processes import ROOT, Popen, python_path
from tests.support.waiting import eventually


class Failed(Exception):
    """The worker's call raised. The message is the error's class and text."""


class Process:
    """`process.acquire(...)` starts that call of the worker, and returns a future."""

    def __init__(self, child):
        self._child = child
        self._futures = []

    def __getattr__(self, call):
        def start(*arguments, **options):
            line = json.dumps([len(self._futures), call, arguments, options])
            with suppress(BrokenPipeError):  # The worker has been killed.
                self._child.stdin.write(line.encode() + b"\n")
            self._futures.append(asyncio.get_running_loop().create_future())
            return self._futures[-1]

        return start

    async def stand_still(self, seconds):
        """Stop the whole process for that long."""
        self._child.send_signal(signal.SIGSTOP)
        await asyncio.sleep(seconds)
        self._child.send_signal(signal.SIGCONT)

    async def kill(self):
        self._child.kill()
        await eventually(lambda: self._child.poll() is not None)

    async def listen(self, output):
        async for line in output:
            number, error, value = json.loads(line)
            if not (future := self._futures[number]).done():
                future.set_exception(Failed(error)) if error else future.set_result(value)
        for future in self._futures:
            future.cancel()


@asynccontextmanager
async def process(*servers, code=ROOT, environment=None, **options):
    """A worker with a `Store` on one server, or a `Quorum` on several, built with `options`."""
    settings = json.dumps([[server.url for server in servers], options])
    child = await asyncio.to_thread(
        Popen,
        [sys.executable, Path(__file__).with_name("worker.py"), settings],
        env=os.environ | {"PYTHONPATH": python_path(code)} | (environment or {}),
        stdin=PIPE,
        stdout=PIPE,
        bufsize=0,
    )
    worker, output = Process(child), asyncio.StreamReader()
    protocol = asyncio.StreamReaderProtocol(output)
    await asyncio.get_running_loop().connect_read_pipe(lambda: protocol, child.stdout)
    listening = asyncio.create_task(worker.listen(output))
    try:
        assert Path(await worker.location()).is_relative_to(code)
        yield worker
    finally:
        await worker.kill()
        await listening
        child.stdin.close()

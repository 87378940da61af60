"""Worker processes: each runs one coroutine, talks through a pipe, and ends by being killed."""

import asyncio
import multiprocessing
import os
import signal
from contextlib import ExitStack, contextmanager

PATIENCE = 60

processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(["benchmarks.contention"])


class Failed(Exception):
    """A run that gave no valid figure."""


class Worker:
    """Runs `await work(pipe, *args)` in a new process."""

    def __init__(self, work, *args):
        self._pipe, theirs = processes.Pipe()
        self._process = processes.Process(target=_main, args=(theirs, work, args), daemon=True)
        with theirs:
            self._process.start()
        self.pid = self._process.pid

    def send(self, message):
        self._pipe.send(message)

    def receive(self, after=0.0):
        """The next message or the result, due in `after` seconds. Raises `Failed` if none comes."""
        if not self._pipe.poll(after + PATIENCE):
            raise Failed(f"a worker was silent for {after + PATIENCE:.0f} s")
        try:
            message = self._pipe.recv()
        except EOFError:
            raise Failed("a worker died") from None
        if isinstance(message, Failed):
            raise message
        return message

    def kill(self):
        self._process.kill()
        self._process.join()
        self._pipe.close()


@contextmanager
def running(*jobs):
    """Start a worker for each `(work, *args)`, and kill them all on the way out."""
    with ExitStack() as stack:
        workers = []
        for job in jobs:
            workers.append(Worker(*job))
            stack.callback(workers[-1].kill)
        yield workers


async def report_and_wait(pipe, message="ready"):
    """In a worker: send a message and return the answer, keeping the event loop running."""
    pipe.send(message)
    return await asyncio.to_thread(pipe.recv)


def _main(pipe, work, args):
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    async def main():
        try:
            result = await work(pipe, *args)
        except Exception as error:
            result = Failed(f"{type(error).__name__}: {error}")
        try:
            pipe.send(result)
            pipe.recv()
        finally:
            os._exit(0)  # the parent has gone, and tasks may be waiting on locks for ever

    asyncio.run(main())

"""Programs that tests run in processes of their own: `with program(function, *arguments)`."""

import asyncio
import os
import subprocess
import sys
from contextlib import contextmanager, nullcontext

from redis.asyncio import BlockingConnectionPool, Redis

from asynclock import Lock
from tests.support.processes import ROOT, Popen


@contextmanager
def program(function, *arguments):
    """Its `Popen`, with pipes in text mode. It is killed at the end of the block."""
    command = [sys.executable, "-W", "error", "-m", __name__, function.__name__]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with Popen([*command, *map(str, arguments)], cwd=ROOT, text=True, **pipes) as child:
        try:
            yield child
        finally:
            child.kill()


async def output(child):
    """Its next line."""
    line = await asyncio.to_thread(child.stdout.readline)
    assert line, child.stderr.read()
    return line.strip()


def say(text):
    os.write(1, f"{text}\n".encode())  # in one piece, since forks share the pipe


async def hold(url, name, ttl):
    try:
        async with Lock(Redis.from_url(url), name, ttl=float(ttl)):
            say("held")
            await asyncio.Event().wait()
    except Exception as error:
        say(type(error).__name__)


async def hold_and_wait(url, name, ttl):
    """Holds the name, and is first in the queue for it."""
    lock = Lock(Redis.from_url(url), name, ttl=float(ttl))
    await lock.acquire()
    say("held")
    await lock.acquire()


async def hold_in_background(url, name):
    """Returns when its input ends, with tasks that hold and tasks that wait."""
    redis, entered = Redis.from_url(url), asyncio.Barrier(4)

    async def job(number):
        async with Lock(redis, f"{name}:{number}", ttl=90):
            await entered.wait()
            await asyncio.Event().wait()

    jobs = [asyncio.create_task(job(number % 3)) for number in range(6)]
    await entered.wait()
    ended = asyncio.Event()
    asyncio.get_running_loop().add_reader(sys.stdin, ended.set)
    say("held")
    await ended.wait()
    return jobs


async def sell(url, buyers, guarded):
    """Each buyer reads the stock and then writes it. Prints how many bought."""
    pool = BlockingConnectionPool.from_url(url, max_connections=20, timeout=None)
    async with Redis.from_pool(pool) as redis:

        async def buy():
            async with Lock(redis, "sale", ttl=60) if guarded == "True" else nullcontext():
                stock = int(await redis.get("stock"))
                if stock > 0:
                    await redis.set("stock", stock - 1)
                return stock > 0

        say("ready")
        sys.stdin.readline()
        say(sum(await asyncio.gather(*(buy() for _ in range(int(buyers))))))


def fork_workers(url, name):
    """As under `gunicorn --preload`: a lock that was used before the fork, and is held across it.

    Prints what each worker found before and after the parent let go.
    """
    lock = Lock(Redis.from_url(url), name, ttl=90)

    async def work():
        say(f"locked={await lock.locked()}")
        async with lock:
            (holder,) = (await lock.inspect()).holders
        say(f"mine={holder.pid == os.getpid()}")

    async def release_to_workers(lease):
        while len((await lock.inspect()).waiters) < 2:
            await asyncio.sleep(0.01)
        await lease.release()

    with asyncio.Runner() as parent:
        lease = parent.run(lock.acquire())
        for _ in range(2):
            if os.fork() == 0:
                asyncio.run(work())
                os._exit(0)
        parent.run(release_to_workers(lease))
        assert [os.wait()[1], os.wait()[1]] == [0, 0]
        parent.run(work())


if __name__ == "__main__":
    outcome = globals()[sys.argv[1]](*sys.argv[2:])
    if asyncio.iscoroutine(outcome):
        try:
            asyncio.run(outcome)
        except KeyboardInterrupt:
            say("interrupted")

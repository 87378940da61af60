"""A forked child shares no hold with its parent or its siblings."""

import subprocess
import sys


def test_a_lease_does_not_pass_its_check_in_a_forked_child(server):
    program = """
import asyncio, os, sys
from redis.asyncio import Redis
from asynclock import Lock

async def main():
    async with Lock(Redis.from_url(sys.argv[1]), "name") as lease:
        if os.fork() == 0:
            print("child", lease.remaining > 0, flush=True)
            os._exit(0)
        os.wait()
        print("parent", lease.remaining > 0)

asyncio.run(main())
"""
    output = subprocess.check_output([sys.executable, "-c", program, server.url], text=True)
    assert output.splitlines() == ["child False", "parent True"]


SAME_LOOP_IN_A_FORK = """
import asyncio, os, selectors, sys
from redis.asyncio import Redis
from asynclock import Lock, LockTimeout, Store

store = Store(Redis.from_url(sys.argv[1]))
lock = Lock(store, "name", ttl=90, wait=0)

async def warm_up():
    async with store, lock:
        pass

async def attempt():
    await store.__aenter__()
    try:
        await lock.acquire()
        os.write(1, b"held ")
    except LockTimeout:
        os.write(1, b"busy ")

# Unlike epoll, poll shares nothing with a fork, so this loop is sound in each child.
loop = asyncio.SelectorEventLoop(selectors.PollSelector())
loop.run_until_complete(warm_up())
for _ in range(2):
    if not os.fork():
        loop.run_until_complete(attempt())
        os._exit(0)
    os.wait()
os._exit(0)
"""


def test_forks_that_go_on_with_their_parents_loop_exclude_each_other(server):
    command = [sys.executable, "-c", SAME_LOOP_IN_A_FORK, server.url]
    assert subprocess.check_output(command, text=True, timeout=60).split() == ["held", "busy"]

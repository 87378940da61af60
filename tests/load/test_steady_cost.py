"""What waiting and handing over cost Redis."""

import asyncio
from contextlib import AsyncExitStack
from time import monotonic

from asynclock import Lock
from asynclock._core import timing
from asynclock._redis.scripts import RELEASE
from tests.load.recording import recorded
from tests.queue.processes import process
from tests.support.actors import LONG, cycle, soon
from tests.support.waiting import queued


async def test_idle_waiters_cost_one_renewal_for_each_process_and_name(server, redis, rival, lock):
    ttl, size = 2, 1000
    other = Lock(redis, "other", ttl=ttl)
    lines = [lock(ttl=ttl), rival(ttl=ttl), other]
    async with lock(), Lock(redis, "other", ttl=LONG):
        waiters = [asyncio.gather(*(cycle(each) for _ in range(size))) for each in lines]
        await queued(lock(), 2 * size)
        await queued(other, size)
        began = monotonic()
        with recorded(server) as scripts:
            await asyncio.sleep(1.2 * ttl)
        renewals = (monotonic() - began) / timing.renew_at(0, ttl) + 1
        assert len(lines) <= len(scripts) <= len(lines) * renewals
        assert scripts.longest <= 20
        assert len((await lock().inspect()).waiters) == 2 * size
    for fences in await asyncio.gather(*waiters):
        assert fences == sorted(fences)


async def test_a_hand_off_takes_at_most_sixteen_commands(server, redis):
    """An acquire and a release, each EVALSHA included, with 16 tasks in each of 4 processes."""
    lock, rounds = Lock(redis, "name", ttl=LONG), 20
    async with AsyncExitStack() as stack:
        workers = [await stack.enter_async_context(process(server)) for _ in range(4)]
        with recorded(server) as scripts:
            async with lock:
                running = asyncio.gather(*(each.cycle(16, rounds, "name") for each in workers))
                await queued(lock, 64)
            await soon(running)
    ends = [index for index, run in enumerate(scripts) if run.script is RELEASE]
    assert len(ends) == 64 * rounds + 1
    del scripts[ends[-64] :], scripts[: ends[0]]  # before and after, not all 64 are at it
    hand_offs = len(scripts.of(RELEASE))
    assert scripts.commands <= 16 * hand_offs

"""The classic scenarios that a distributed lock is judged by."""

import asyncio
import signal
from collections import Counter
from contextlib import ExitStack
from itertools import pairwise

import pytest

from asynclock import Lease, Lock, LockTimeout, Store
from tests.support.actors import LONG, cycle, soon
from tests.support.programs import hold, output, program, sell


async def test_of_1000_tasks_that_never_release_exactly_three_acquire_in_turn(lock):
    await cycle(lock())
    shared, leases = lock(ttl=1, max_hold=1, wait=2.5), []

    async def contend():
        lease = await shared.acquire()
        assert not any(earlier.remaining for earlier in leases)
        leases.append(lease)
        return lease

    outcomes = await asyncio.gather(*(contend() for _ in range(1000)), return_exceptions=True)
    assert Counter(map(type, outcomes)) == {Lease: 3, LockTimeout: 997}
    assert all(a.fence < b.fence for a, b in pairwise(leases))


async def test_a_process_paused_past_its_ttl_loses_the_lock_and_lets_no_third_in(
    server, name, lock, rival
):
    with program(hold, server.url, name, 1) as paused:
        assert await output(paused) == "held"
        paused.send_signal(signal.SIGSTOP)
        async with await soon(lock().acquire()) as lease:
            paused.send_signal(signal.SIGCONT)
            assert await output(paused) == "LockLost"
            await asyncio.to_thread(paused.wait)
            with pytest.raises(LockTimeout):
                await rival(wait=0).acquire()
            assert [holder.fence for holder in (await lock().inspect()).holders] == [lease.fence]


async def flash_sale(server, guarded):
    """How many of 100 items 1,000 buyers in 4 processes get."""
    server.admin.set("stock", 100)
    with ExitStack() as stack:
        shops = [stack.enter_context(program(sell, server.url, 250, guarded)) for _ in range(4)]
        assert [await output(shop) for shop in shops] == ["ready"] * 4
        for shop in shops:
            shop.stdin.close()
        return sum([int(await output(shop)) for shop in shops])


async def test_a_flash_sale_sells_exactly_its_stock(server):
    assert await flash_sale(server, guarded=True) == 100
    assert server.admin.get("stock") == "0"


async def test_the_same_flash_sale_oversells_without_the_lock(server):
    assert await flash_sale(server, guarded=False) > 100


@pytest.mark.parametrize("names", [["counter"], ["thread:1", "thread:2", "thread:3"]], ids=len)
async def test_a_counter_and_forum_floors_have_no_gap_and_no_duplicate(redis, names):
    stores = [Store(redis) for _ in range(4)]

    async def next_number(store, name):
        async with Lock(store, name, ttl=LONG):
            number = int(await redis.get(name) or 0) + 1
            await redis.set(name, number)
        return number

    async def numbers(name):
        return sorted(await asyncio.gather(*(next_number(store, name) for store in stores * 25)))

    assert await asyncio.gather(*map(numbers, names)) == [list(range(1, 101))] * len(names)

"""Sharing names with plain `SET NX PX` clients, such as redis-py's own lock."""

import asyncio
import time

import pytest

from asynclock import Lock, Store
from tests.support.actors import LONG, cycle, line_up, soon
from tests.support.observing import calls


@pytest.fixture
def ours(redis, name):
    return Lock(Store(redis, prefix=""), name, ttl=LONG)


async def test_a_held_lock_is_a_string_with_a_ttl_under_prefix_and_name(server, key, lock):
    async with lock():
        assert server.admin.type(key) == "string"
        assert 0 < server.admin.ttl(key) <= LONG


async def test_a_fleet_that_is_half_on_redis_pys_lock_loses_no_update(redis, name, ours):
    async def count(make_lock):
        for _ in range(10):
            async with make_lock():
                await redis.set("count", int(await redis.get("count") or 0) + 1)

    def theirs():
        return redis.lock(name, timeout=LONG, sleep=0.005)

    await asyncio.gather(*map(count, [theirs, lambda: ours] * 2))
    assert await redis.get("count") == b"40"


async def test_a_neighbours_expiry_lets_us_in(server, name, ours):
    began = time.monotonic()
    server.admin.set(name, "theirs", px=300)
    await soon(cycle(ours))
    assert time.monotonic() - began >= 0.29


async def test_behind_a_neighbour_a_process_polls_once_for_all_its_waiters(server, name, ours):
    server.admin.set(name, "theirs", ex=LONG)
    waiters = await line_up(*[ours] * 10)
    began, before = time.monotonic(), calls(server.admin)
    await asyncio.sleep(0.5)
    assert calls(server.admin) - before <= (time.monotonic() - began) / 0.05 + 2
    server.admin.delete(name)
    for waiter in waiters:
        await waiter.leave()


async def test_a_neighbours_key_is_shown_and_never_revoked(server, name, ours):
    server.admin.set(name, "theirs", ex=LONG)
    (holder,) = (await ours.inspect()).holders
    assert (holder.mode, holder.fence) == ("foreign", None)
    assert 0 < holder.time_left <= LONG
    assert await ours.locked()
    assert not await ours.revoke()
    assert server.admin.get(name) == "theirs"

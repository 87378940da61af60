"""Servers that evict, are full, or have dropped their scripts."""

import asyncio
from functools import partial

import pytest

from asynclock import Lock, LockUnavailable, Semaphore, Store
from tests.support.actors import LONG, cycle, line_up, soon
from tests.support.observing import calls, expires_at
from tests.support.waiting import eventually


async def renewal(server, key):
    first = expires_at(server.admin, key)
    await eventually(lambda: expires_at(server.admin, key) > first)


@pytest.mark.parametrize("policy", ["volatile-lru", "allkeys-lfu", "volatile-ttl"])
async def test_a_server_that_may_evict_is_refused_with_the_fix(server, redis, name, lock, policy):
    server.admin.config_set("maxmemory", "100mb", "maxmemory-policy", policy)
    with pytest.raises(LockUnavailable, match=rf"{policy}.*noeviction.*allow_eviction=True"):
        await soon(lock().acquire())
    assert server.admin.dbsize() == 0
    await cycle(Lock(Store(redis, allow_eviction=True), name))


@pytest.mark.parametrize("setting", [("maxmemory", "100mb"), ("maxmemory-policy", "allkeys-lru")])
async def test_a_limit_or_a_policy_alone_evicts_nothing_and_is_accepted(server, lock, setting):
    server.admin.config_set(*setting)
    assert await cycle(lock())


@pytest.mark.parametrize("make", [Lock, partial(Semaphore, limit=2)], ids=["lock", "semaphore"])
async def test_a_full_server_refuses_new_locks_but_renews_and_releases(
    server, redis, name, key, make
):
    async with make(redis, name, ttl=3):
        server.admin.config_set("maxmemory", 1)
        with pytest.raises(LockUnavailable, match="maxmemory"):
            await soon(make(redis, "another", ttl=LONG).acquire())
        await renewal(server, key)
    assert not server.admin.exists(key, "asynclock:another")


async def test_a_full_server_still_hands_over(server, lock, leftovers):
    async with lock():
        (waiter,) = await line_up(lock())
        server.admin.config_set("maxmemory", 1)
    await waiter.leave()
    assert not leftovers()


async def test_script_flush_before_acquire_extend_and_release_is_no_error(server, key, lock):
    await cycle(lock())
    server.admin.script_flush()
    async with lock(ttl=3):
        server.admin.script_flush()
        await renewal(server, key)
        server.admin.script_flush()
    assert not server.admin.exists(key)


async def test_script_flush_under_a_crowd_is_no_error_and_evalsha_resumes(server, redis):
    locks = [Lock(redis, f"order:{number}", ttl=LONG) for number in range(50)]
    await cycle(locks[0])
    server.admin.script_flush()
    await asyncio.gather(*map(cycle, locks))
    server.admin.config_resetstat()
    await asyncio.gather(*map(cycle, locks))
    assert (calls(server.admin, "evalsha"), calls(server.admin, "eval")) == (100, 0)


async def test_a_whole_cycle_on_a_fresh_server_uses_evalsha_and_no_eval(server, key, lock):
    async with lock(ttl=3):
        await renewal(server, key)
    assert calls(server.admin, "evalsha") >= 3
    assert calls(server.admin, "eval") == 0
    assert not server.admin.info("errorstats").get("errorstat_NOSCRIPT")


async def test_a_fence_grows_although_the_clock_is_behind_the_last_one(server, lock):
    ahead = await cycle(lock()) + 3600 * 10**6
    (fence_key,) = server.admin.keys()
    server.admin.set(fence_key, ahead)
    assert [await cycle(lock()), await cycle(lock())] == [ahead + 1, ahead + 2]

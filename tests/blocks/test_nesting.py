"""Blocks inside blocks, and blocks inside asynchronous generators."""

import asyncio
import time
from contextlib import aclosing, asynccontextmanager, suppress

import pytest

from asynclock import Lock, LockLost, LockTimeout, Store
from tests.support.actors import LONG, cycle, interrupted, soon
from tests.support.waiting import eventually


@pytest.fixture
def pair(redis, name):
    return Lock(redis, f"{name}:outer", ttl=LONG), Lock(redis, f"{name}:inner", ttl=LONG)


async def test_losing_the_inner_lock_leaves_the_outer_block_running(pair):
    outer, inner = pair
    async with outer as lease:
        with pytest.raises(LockLost, match="inner"):
            async with inner:
                await inner.revoke()
                await interrupted()
        await asyncio.sleep(0.05)
        lease.check()


async def test_losing_the_outer_lock_unwinds_the_inner_block_as_a_cancel(pair, leftovers):
    outer, inner = pair
    with pytest.raises(LockLost, match="outer"):
        async with outer:
            with suppress(LockLost):
                async with inner:
                    await outer.revoke()
                    await interrupted()
            pytest.fail("the inner block took the outer's loss for its own")
    await eventually(lambda: not leftovers())


async def test_losing_both_starts_one_cleanup_and_the_outermost_raises(pair):
    outer, inner = pair
    cleaned = False
    with pytest.raises(LockLost, match="outer"):
        async with outer, inner:
            try:
                await inner.revoke()
                await interrupted()
            finally:
                await outer.revoke()
                await asyncio.sleep(0.1)
                cleaned = True
    assert cleaned
    assert asyncio.current_task().cancelling() == 0


async def test_a_reentrant_lock_nests_through_another_object_and_store(lock, rival, leftovers):
    outer = lock(reentrant=True)
    async with outer as lease:
        async with outer, rival(reentrant=True, wait=0) as inner:
            assert inner.fence == lease.fence
        lease.check()
        assert await outer.locked()
    assert not leftovers()


async def test_a_child_task_does_not_inherit_a_reentrant_hold(lock):
    shared = lock(reentrant=True, wait=0)
    async with shared:
        with pytest.raises(LockTimeout):
            await asyncio.create_task(cycle(shared))


async def test_reentry_does_not_cross_prefixes_or_databases(server, redis, name, lock):
    async with server.client(db=1) as elsewhere, lock(reentrant=True) as lease:
        for store in (Store(redis, prefix="other:"), elsewhere):
            async with Lock(store, name, reentrant=True) as other:
                assert other is not lease
                assert await Lock(store, name).locked()


async def test_a_loss_inside_reentrant_blocks_is_raised_once(lock):
    shared = lock(reentrant=True)
    with pytest.raises(LockLost):
        async with shared, shared:
            await shared.revoke()
            await interrupted()
    assert asyncio.current_task().cancelling() == 0


async def test_a_lost_lease_cannot_be_reentered(lock):
    shared = lock(reentrant=True, cancel_on_loss=False)
    with pytest.raises(LockLost):
        async with shared as lease:
            await shared.revoke()
            await lease.wait_lost()
            async with shared:
                pytest.fail("entered under a lost lease")


async def test_nesting_without_reentrant_is_an_error_or_a_timeout(lock):
    async with lock():
        with pytest.raises(RuntimeError, match="reentrant=True"):
            await cycle(lock())
        with pytest.raises(LockTimeout):
            await cycle(lock(wait=0.05))


async def stream(lock):
    async with lock as lease:
        while True:
            yield lease


async def test_a_loss_cancels_the_consumer_of_a_generator_that_holds_the_lock(lock, leftovers):
    async def consume():
        async with aclosing(stream(lock())) as leases:
            async for _ in leases:
                await lock().revoke()
                await interrupted()

    with pytest.raises((asyncio.CancelledError, LockLost)):
        await soon(consume())
    await eventually(lambda: not leftovers())


async def test_a_generator_closed_by_another_task_releases(lock, leftovers):
    leases = stream(lock())
    await anext(leases)
    await asyncio.create_task(leases.aclose())
    await eventually(lambda: not leftovers())


async def test_a_dropped_generator_releases(lock, leftovers):
    async for _ in stream(lock()):
        break
    await eventually(lambda: not leftovers())


async def test_a_block_wrapped_in_asynccontextmanager_raises_lock_lost(lock):
    @asynccontextmanager
    async def wrapped():
        async with lock():
            yield

    with pytest.raises(LockLost):
        async with wrapped():
            await lock().revoke()
            await interrupted()
    assert asyncio.current_task().cancelling() == 0


async def test_leaving_from_another_task_is_an_error_that_points_to_acquire(lock):
    shared = lock()

    async def leave():
        await shared.__aexit__(None, None, None)

    async with shared as lease:
        with pytest.raises(RuntimeError, match=r"lock\.acquire\(\)"):
            await soon(leave())
        lease.check()


async def test_a_lock_can_be_taken_right_after_breaking_out_of_its_generator(redis, name):
    async def rows():
        async with Lock(redis, name) as lease:
            yield lease

    async for lease in rows():
        first = lease.fence
        break
    async with Lock(redis, name) as lease:
        assert lease.fence > first


async def test_the_loss_of_an_outer_lock_does_not_replace_the_exception_of_the_body(redis, name):
    with pytest.raises(ValueError, match="from the body"):
        async with Lock(redis, name, ttl=2), Lock(redis, f"{name}:inner", ttl=2):
            time.sleep(2)
            raise ValueError("from the body")


async def test_a_slow_release_of_an_inner_lock_does_not_use_up_the_time_for_cleanup(
    redis, proxy, far_store, name
):
    outer, rolled_back = Lock(redis, name, ttl=LONG), False
    with pytest.raises(LockLost):
        async with outer:
            try:
                async with Lock(far_store, f"{name}:inner", ttl=LONG):
                    proxy.delay(0.42)
                    revoking = asyncio.create_task(outer.revoke())
                    await interrupted()
            finally:
                await asyncio.sleep(0.25)
                rolled_back = True
    await revoking
    assert rolled_back

"""A lease that is tied to no task, and the errors."""

import asyncio
import pickle
import time
from datetime import timedelta

import pytest

from asynclock import LockError, LockLost, LockTimeout, LockUnavailable
from tests.support.actors import LONG, Visitor, interrupted, line_up, soon
from tests.support.observing import expires_at, warned
from tests.support.waiting import eventually


async def test_a_lease_outlives_the_task_that_acquired_it_and_another_releases_it(
    name, lock, leftovers
):
    lease = await soon(lock().acquire())
    assert await lock().locked()
    assert (lease.name, lease.fences) == (name, {name: lease.fence})
    assert 0 < lease.remaining <= LONG * 0.9
    await soon(lease.release())
    assert lease.remaining == 0
    assert not leftovers()


async def test_a_lease_without_a_block_is_renewed(server, key, lock):
    lease = await lock(ttl=3).acquire()
    first = expires_at(server.admin, key)
    await eventually(lambda: expires_at(server.admin, key) > first)
    await lease.release()


async def test_a_second_release_does_nothing(lock):
    lease = await lock().acquire()
    await lease.release()
    async with lock():
        await lease.release()
        assert await lock().locked()


async def test_a_lost_lease_cancels_nothing_warns_and_raises_at_the_first_release(lock, caplog):
    lease = await lock().acquire()
    await lock().revoke()
    await soon(lease.wait_lost())
    await asyncio.sleep(0.05)
    assert len(warned(caplog, "was lost")) == 1
    with pytest.raises(LockLost, match="revoked"):
        await lease.release()
    await lease.release()


async def test_wait_lost_waits_until_the_release(lock):
    async with lock() as lease:
        watcher = asyncio.create_task(lease.wait_lost())
        await lock().locked()
        assert not watcher.done()
    await soon(watcher)


async def test_a_block_under_a_lease_is_guarded_and_releases(lock, leftovers):
    async with await lock().acquire():
        assert leftovers()
    assert not leftovers()
    with pytest.raises(LockLost):
        async with await lock().acquire():
            await lock().revoke()
            await interrupted()


async def test_a_block_under_a_released_lease_does_not_start(lock):
    lease = await lock().acquire()
    await lease.release()
    with pytest.raises(LockLost, match="released"):
        async with lease:
            pytest.fail("ran without the lock")


async def test_a_block_may_release_its_own_lease_early(lock, leftovers):
    async with lock() as lease:
        await lease.release()
        assert not leftovers()
        await asyncio.sleep(0.05)


async def test_a_lock_has_no_release_and_points_to_the_lease(lock):
    with pytest.raises(AttributeError, match=r"lease\.release\(\)"):
        lock().release()


async def test_a_timeout_is_a_builtin_timeout_that_names_the_lock(name, lock, rival):
    async with rival():
        with pytest.raises(TimeoutError, match=name) as caught:
            await lock(wait=0).acquire()
    assert (type(caught.value), caught.value.name) == (LockTimeout, name)


async def test_a_waiter_is_not_turned_away_before_wait_is_over(lock, rival):
    async with rival():
        began = time.monotonic()
        with pytest.raises(LockTimeout):
            await lock(wait=timedelta(milliseconds=300)).acquire()
        assert time.monotonic() - began >= 0.3


async def test_a_long_wait_is_logged_once_with_the_holder(lock, rival, caplog, monkeypatch):
    monkeypatch.setattr("asynclock._core.timing.LONG_WAIT", 0.5)
    holder = await Visitor(rival(), name="the slow job").inside()
    waiters = await line_up(lock(), lock())
    await eventually(lambda: warned(caplog, "the slow job"))
    await asyncio.sleep(1)
    await asyncio.gather(*(visitor.leave() for visitor in [holder, *waiters]))
    assert len(warned(caplog)) == 1


@pytest.mark.parametrize("kind", [LockTimeout, LockUnavailable, LockLost])
def test_an_error_survives_pickling(kind):
    error = pickle.loads(pickle.dumps(kind("order:1", "the cause")))
    assert isinstance(error, LockError)
    assert (type(error), error.name) == (kind, "order:1")
    assert "the cause" in str(error)

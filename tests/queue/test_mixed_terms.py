"""The waiters of one process on one name keep their own terms, whichever speaks for them."""

import asyncio

import pytest

from asynclock import Lock, LockUnavailable, Store
from asynclock._api.stores import backend_of
from asynclock._redis.transport.failures import HeldBack
from tests.support.waiting import eventually, queued


async def queue_up(rival, stack, *locks):
    tasks = []
    for lock in locks:
        tasks.append(asyncio.create_task(lock.acquire()))
        stack.callback(tasks[-1].cancel)
        await queued(rival(), len(tasks))
    return tasks


async def test_an_endless_wait_behind_a_patient_one_hears_of_an_outage(
    proxy, far_store, name, rival, stack
):
    holder = await rival().acquire()
    patient, endless = Lock(far_store, name, ttl=1, wait=600), Lock(far_store, name, ttl=1)
    first, second = await queue_up(rival, stack, patient, endless)
    (line,) = backend_of(far_store).session().lines.values()
    await eventually(lambda: len(line.waiters) == 2)
    proxy.refuse()
    await eventually(lambda: line.first.error is not None)
    await asyncio.wait([second], timeout=5)
    await holder.release()
    assert not first.done()
    assert second.done(), "an outage of five times its ttl has not ended the wait"
    assert isinstance(second.exception(), LockUnavailable)


@pytest.mark.parametrize(
    "terms", [{"ttl": 1, "min_hold": 60}, {"ttl": 60}], ids=["min_hold", "ttl"]
)
async def test_a_restart_costs_a_waiter_its_own_ttl_whoever_is_first_in_line(
    server, redis, name, rival, stack, terms
):
    store = Store(redis)
    holder = await rival().acquire()
    slow, quick = Lock(store, name, **terms, wait=600), Lock(store, name, ttl=1, wait=600)
    first, second = await queue_up(rival, stack, slow, quick)
    (line,) = backend_of(store).session().lines.values()
    await eventually(lambda: len(line.waiters) == 2)
    await asyncio.to_thread(server.restart, "empty")
    await eventually(lambda: isinstance(line.first.error, HeldBack))
    await holder.wait_lost()
    async with Lock(store, "other", ttl=1, wait=10):  # so the gate is open for these terms
        pass
    await asyncio.wait([second], timeout=5)
    assert not first.done()
    assert second.done(), "the name is free, and its gate is open for these terms"
    await second.result().release()

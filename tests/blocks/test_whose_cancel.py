"""A loss comes out as LockLost, and never as a cancel that nobody asked for."""

import asyncio
import sys
from contextlib import aclosing, suppress

import pytest

from asynclock import Election, LockLost
from tests.support.actors import LONG, interrupted, soon
from tests.support.waiting import eventually

pytestmark = pytest.mark.shares_server


async def leave_a_cancel_counted():
    """As a TaskGroup does before Python 3.13, when a child fails while the group waits for it."""
    asyncio.current_task().cancel()
    with suppress(asyncio.CancelledError):
        await interrupted()
    assert asyncio.current_task().cancelling()


async def test_a_cancel_that_was_dealt_with_earlier_does_not_hide_the_loss(lock):
    async def body():
        async with lock():
            await leave_a_cancel_counted()
            await lock().revoke()
            await interrupted()

    with pytest.raises(LockLost, match="revoked"):
        await soon(body())


@pytest.mark.parametrize("where", ["pending", "in cleanup", "in a child's cleanup"])
async def test_a_cancel_that_is_under_way_stays_a_cancel(lock, where):
    async def work():
        try:
            await interrupted()
        finally:
            cleaning.set()
            if where != "pending":
                await asyncio.sleep(0.05)

    async def body():
        async with lock() as lease:
            entered.set_result(lease)
            await (asyncio.create_task(work()) if "child" in where else work())

    entered, cleaning = asyncio.Future(), asyncio.Event()
    task = asyncio.create_task(body())
    lease = await entered
    await asyncio.sleep(0)
    task.cancel()
    if where != "pending":
        await cleaning.wait()
    await lease.release()  # a loss for the block, with no wait
    assert not task.done()
    await soon(asyncio.wait([task]))
    assert task.cancelled()


async def test_run_campaigns_again_after_a_cancel_that_was_dealt_with(redis, name):
    async def work(lease):
        terms.append(lease)
        if len(terms) < 3:
            await leave_a_cancel_counted()
            await election.revoke()
            await interrupted()
        return "done"

    election, terms = Election(redis, name, ttl=LONG), []
    assert await soon(election.run(work)) == "done"


async def refused_write(name):
    await asyncio.sleep(0)
    raise LockLost(name, "a newer lease has been here")


async def test_running_campaigns_again_when_a_child_of_the_work_meets_the_loss(redis, name):
    async def work(lease):
        terms.append(lease)
        async with asyncio.TaskGroup() as group:
            group.create_task(refused_write(name) if len(terms) == 1 else interrupted())

    terms = []
    async with Election(redis, name, ttl=LONG).running(work):
        await eventually(lambda: len(terms) == 2, timeout=5)


async def test_a_reader_that_closes_its_stream_gets_the_loss(lock):
    async def rows():
        async with lock():
            yield

    async def read():
        async with aclosing(rows()) as stream:
            async for _ in stream:
                await lock().revoke()
                await interrupted()

    with pytest.raises(LockLost, match="revoked"):
        await soon(read())


@pytest.mark.skipif(sys.version_info < (3, 12), reason="eager tasks came with Python 3.12")
async def test_a_loss_that_an_eager_child_causes_leaves_no_cancel_behind(lock):
    async def body():
        with pytest.raises(LockLost, match="another task"):
            async with lock() as lease:
                loop = asyncio.get_running_loop()
                assert asyncio.eager_task_factory(loop, lease.release()).done()
        await asyncio.sleep(0.02)

    await soon(body())


async def test_run_campaigns_again_when_a_child_of_the_work_meets_the_loss(redis, name):
    async def work(lease):
        terms.append(lease)
        async with asyncio.TaskGroup() as group:
            group.create_task(refused_write(name) if len(terms) == 1 else asyncio.sleep(0))
        return len(terms)

    terms = []
    assert await soon(Election(redis, name, ttl=LONG).run(work)) == 2


async def test_run_stays_cancelled_when_a_childs_cleanup_meets_the_loss(redis, name):
    async def write():
        try:
            writing.set()
            await interrupted()
        finally:
            raise LockLost(name, "a newer lease has been here")

    async def work(lease):
        async with asyncio.TaskGroup() as group:
            group.create_task(write())

    writing = asyncio.Event()
    task = asyncio.create_task(Election(redis, name, ttl=LONG).run(work))
    await soon(writing.wait())
    task.cancel()
    await soon(asyncio.wait([task]))
    assert task.cancelled()


async def test_a_campaign_ends_when_its_task_is_cancelled_whatever_the_work_does(redis, name):
    async def work(lease):
        with suppress(asyncio.CancelledError):
            leading.set()
            await interrupted()

    leading = asyncio.Event()
    async with Election(redis, name, ttl=LONG).running(work):
        await soon(leading.wait())
        tasks = [task for task in asyncio.all_tasks() if name in task.get_name()]
        for task in tasks:  # as at the end of `asyncio.run`, with the block in an open exit stack
            task.cancel()
        assert not (await asyncio.wait(tasks, timeout=5))[1]

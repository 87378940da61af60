"""After a loss the body stops within 100 ms, whatever it awaits, and its cleanup is left alone."""

import asyncio
import time
from contextlib import suppress

import anyio
import pytest
from sqlalchemy.util import await_, greenlet_spawn

from asynclock import LockLost
from asynclock._api import task_inspection
from asynclock._core import timing
from tests.support.actors import interrupted
from tests.support.waiting import eventually

pytestmark = pytest.mark.shares_server


async def in_a_group(*jobs):
    async with asyncio.TaskGroup() as group:
        for job in jobs:
            group.create_task(job)


async def in_an_anyio_group(job):
    async with anyio.create_task_group() as group:
        group.start_soon(job)


WAYS = {
    "directly": lambda job: job(),
    "a task": lambda job: asyncio.create_task(job()),
    "wait_for": lambda job: asyncio.wait_for(job(), 60),
    "gather": lambda job: asyncio.gather(job(), job()),
    "gather of errors": lambda job: asyncio.gather(job(), job(), return_exceptions=True),
    "a task group": lambda job: in_a_group(job(), job()),
    "an anyio group": in_an_anyio_group,
}
ways = pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)


@pytest.fixture
async def lose(lock):
    """Ends a lease from outside, soon. The task's result is when that happened."""

    async def end(lease, delay):
        await asyncio.sleep(delay)
        await lease.release()
        return time.monotonic()

    return lambda lease, delay=0.002: asyncio.create_task(end(lease, delay))


def test_this_python_can_be_inspected():
    assert task_inspection.AVAILABLE


def waited_for_a_core():
    """For how many seconds in all this thread has been kept from running, where Linux tells."""
    with suppress(OSError), open("/proc/thread-self/schedstat") as file:
        return int(file.read().split()[1]) / 1e9
    return 0


@ways
async def test_a_tight_redis_py_loop_is_stopped_within_100_ms(redis, lock, lose, way):
    async def spin():
        running.append(None)
        try:
            while time.monotonic() < give_up:
                await redis.incr("spins")
        finally:
            running.pop()

    for round in range(100 if way is WAYS["directly"] else 20):
        running, give_up = [], time.monotonic() + 1
        with pytest.raises(LockLost):
            async with lock() as lease:
                loss, waited = lose(lease, 0.001 + round % 10 / 3000), waited_for_a_core()
                await way(spin)
        while running:
            await asyncio.sleep(0.001)
        assert time.monotonic() - await loss - (waited_for_a_core() - waited) < 0.1
        assert asyncio.current_task().cancelling() == 0


async def test_the_swallowed_cancel_of_a_gather_of_commands_is_sent_again(redis, lock, lose):
    with pytest.raises(LockLost):
        async with lock() as lease:
            lose(lease, 0.02)
            with suppress(asyncio.CancelledError):
                await asyncio.gather(redis.blpop("a", 4), redis.blpop("b", 4))
            await asyncio.sleep(0.1)
            pytest.fail("the swallowed cancel was not sent again")


@ways
async def test_work_that_swallows_a_cancel_gets_another_wherever_it_runs(lock, lose, way):
    async def swallow():
        try:
            await interrupted()
        except asyncio.CancelledError as error:
            kept.append(error)
        await asyncio.sleep(0.1)
        survivors.append(None)

    kept, survivors = [], []
    with pytest.raises(LockLost):
        async with lock() as lease:
            lose(lease)
            await way(swallow)
    await asyncio.sleep(0.11)
    assert kept
    assert not survivors


async def test_a_child_that_gather_leaves_behind_is_stopped(lock, lose):
    async def stubborn():
        for _ in range(30):
            with suppress(asyncio.CancelledError):
                await interrupted()
        await interrupted()

    with pytest.raises(LockLost):
        async with lock() as lease:
            lose(lease)
            child = asyncio.create_task(stubborn())
            await asyncio.gather(interrupted(), child)
    await asyncio.sleep(0.1)
    assert child.cancelled()


@pytest.mark.parametrize("way", list(WAYS)[:-1])  # anyio cancels cleanup by itself
async def test_cleanup_is_left_alone_wherever_it_runs(redis, lock, lose, way):
    async def work():
        began.append(None)
        try:
            await interrupted()
        finally:
            await asyncio.sleep(0.03)
            await asyncio.wait_for(redis.blpop("empty", 0.01), 5)
            ended.append(None)

    began, ended = [], []
    with pytest.raises(LockLost):
        async with lock() as lease:
            lose(lease)
            await WAYS[way](work)
    await eventually(lambda: began == ended, timeout=2)


async def test_an_error_from_a_childs_cleanup_is_not_replaced(lock, lose):
    async def work():
        try:
            await interrupted()
        finally:
            await asyncio.sleep(0)
            raise OSError("rollback failed")

    for way in ("a task", "gather"):
        with pytest.raises(OSError, match="rollback failed"):
            async with lock() as lease:
                lose(lease)
                await WAYS[way](work)


async def test_a_shielded_task_is_not_cancelled(lock, lose):
    with pytest.raises(LockLost):
        async with lock() as lease:
            lose(lease)
            commit = asyncio.create_task(asyncio.sleep(0.05, "done"))
            await asyncio.shield(commit)
    assert await commit == "done"


async def test_a_block_in_the_cleanup_of_an_earlier_cancel_is_not_taken_for_cleanup(lock, lose):
    try:
        raise asyncio.CancelledError
    except asyncio.CancelledError:
        with pytest.raises(LockLost):
            async with lock() as lease:
                lose(lease)
                with suppress(asyncio.CancelledError):
                    await interrupted()
                await asyncio.sleep(0.1)
                pytest.fail("the swallowed cancel was not sent again")


async def test_without_inspection_cleanup_runs_and_a_swallowed_cancel_is_sent_again(
    lock, lose, monkeypatch
):
    monkeypatch.setattr(task_inspection, "AVAILABLE", False)
    cleaned = False
    with pytest.raises(LockLost):
        async with lock() as lease:
            lose(lease)
            with suppress(asyncio.CancelledError):
                try:
                    await interrupted()
                finally:
                    await asyncio.sleep(0.05)
                    cleaned = True
            await asyncio.sleep(0.1)
            pytest.fail("the swallowed cancel was not sent again")
    assert cleaned


async def test_cleanup_inside_a_greenlet_gets_its_time(redis, lock, lose):
    def work():
        try:
            await_(interrupted())
        finally:
            await_(asyncio.sleep(0.2))
            await_(redis.set("rolled back", 1))

    with pytest.raises(LockLost):
        async with lock() as lease:
            lose(lease)
            await greenlet_spawn(work)
    assert await redis.getdel("rolled back")


async def test_a_cancel_that_a_greenlet_swallows_is_sent_again(lock, lose):
    def work():
        with suppress(asyncio.CancelledError):
            await_(interrupted())
        await_(asyncio.sleep(timing.CLEANUP_TIME + 0.1))
        pytest.fail("the swallowed cancel was not sent again")

    with pytest.raises(LockLost):
        async with lock() as lease:
            lose(lease)
            await greenlet_spawn(work)


async def test_cleanup_behind_an_awaitable_that_is_a_class_gets_its_time(lock, lose):
    class Hiding:
        """As a tracing wrapper or compiled code would."""

        def __init__(self, coroutine):
            self.send, self.throw = coroutine.send, coroutine.throw

        def __await__(self):
            return self

        def __next__(self):
            return self.send(None)

    async def work():
        try:
            await interrupted()
        finally:
            await asyncio.sleep(0.1)
            cleaned.append(True)

    cleaned = []
    with pytest.raises(LockLost):
        async with lock() as lease:
            lose(lease)
            await Hiding(work())
    assert cleaned

"""Weighted permits, and limits that change under load."""

import asyncio
from functools import partial

import pytest
from redis.asyncio import Redis

from asynclock import Semaphore
from tests.support.actors import LONG, Visitor, cycle, line_up, soon


@pytest.fixture
def semaphore(redis, name):
    return partial(Semaphore, redis, name, ttl=LONG)


async def test_a_heavy_claim_waits_for_room_and_is_not_overtaken(semaphore):
    first, second = [await Visitor(semaphore(4, permits=n)).inside() for n in (2, 1)]
    heavy, light = await line_up(semaphore(4, permits=4), semaphore(4))
    await first.leave()
    snapshot = await semaphore(4).inspect()
    assert [each.permits for each in snapshot.holders + snapshot.waiters] == [1, 4, 1]
    await second.leave()
    await heavy.inside()
    assert not light.entered
    await heavy.leave()
    await light.leave()


async def test_no_job_fails_while_a_new_limit_rolls_out(semaphore):
    inside, seen = set(), {2: set(), 4: set()}

    async def job(limit):
        async with semaphore(limit) as lease:
            inside.add(lease)
            seen[limit].add(len(inside))
            await asyncio.sleep(0.01)
            inside.remove(lease)

    await soon(asyncio.gather(*map(job, [2] * 10 + [2, 4] * 10 + [4] * 20)))
    assert {limit: max(counts) for limit, counts in seen.items()} == {2: 2, 4: 4}


async def test_a_task_cannot_wait_for_permits_that_it_holds_itself(semaphore):
    async with semaphore(3, permits=2) as lease:
        await cycle(semaphore(3))
        assert await cycle(semaphore(3, permits=2, reentrant=True)) == lease.fence
        for options in ({"permits": 2}, {"permits": 3, "reentrant": True}):
            with pytest.raises(RuntimeError, match="wait on itself"):
                await cycle(semaphore(3, **options))


@pytest.mark.parametrize(
    ("permits", "error"), [(0, ValueError), (4, ValueError), (1.0, TypeError), (True, TypeError)]
)
def test_bad_permits_are_refused(permits, error):
    with pytest.raises(error, match="permits"):
        Semaphore(Redis(), "name", 3, permits=permits)

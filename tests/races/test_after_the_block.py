"""What a task can do right after a block has ended in an unusual way."""

import asyncio

from asynclock import Election, Lock


async def test_a_lock_can_be_taken_right_after_breaking_out_of_its_generator(redis, name):
    async def rows():
        async with Lock(redis, name) as lease:
            yield lease

    async for lease in rows():
        first = lease.fence
        break
    async with Lock(redis, name) as lease:
        assert lease.fence > first


async def test_a_leader_campaigns_again_when_a_task_group_wraps_its_loss(redis, name):
    election, terms = Election(redis, name), []

    async def check_on_the_way_out(lease):
        try:
            await election.revoke()
            await asyncio.Event().wait()
        finally:
            lease.check()

    async def work(lease):
        terms.append(lease.fence)
        if len(terms) == 1:
            async with asyncio.TaskGroup() as group:
                group.create_task(check_on_the_way_out(lease))
        return len(terms)

    assert await election.run(work) == 2

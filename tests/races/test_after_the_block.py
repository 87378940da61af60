"""What a task can do right after a block has ended in an unusual way."""

import asyncio
import subprocess
import sys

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


def test_a_lease_does_not_pass_its_check_in_a_forked_child(server):
    program = """
import asyncio, os, sys
from redis.asyncio import Redis
from asynclock import Lock

async def main():
    async with Lock(Redis.from_url(sys.argv[1]), "name") as lease:
        if os.fork() == 0:
            print("child", lease.remaining > 0, flush=True)
            os._exit(0)
        os.wait()
        print("parent", lease.remaining > 0)

asyncio.run(main())
"""
    output = subprocess.check_output([sys.executable, "-c", program, server.url], text=True)
    assert output.splitlines() == ["child False", "parent True"]

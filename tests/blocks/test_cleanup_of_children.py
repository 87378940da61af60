"""A child task's cleanup gets its second from the cancel that started it."""

import asyncio
from asyncio import sleep

from asynclock import LockLost
from tests.blocks import by_hand
from tests.blocks.by_hand import LONG, outcome, start

bench = by_hand.bench


async def test_a_child_that_is_cancelled_after_its_parents_cleanup_gets_a_second_too(bench):
    cleaned = []

    async def clean_up(seconds):
        try:
            await sleep(LONG)
        finally:
            await sleep(seconds)
            cleaned.append(seconds)

    async def body():
        async with bench.lock(), asyncio.TaskGroup() as group:
            group.create_task(clean_up(0.3))
            await clean_up(0.9)

    task = await start(body())
    bench.holds[-1].revoke()
    assert await outcome(task) is LockLost
    assert cleaned == [0.9, 0.3]

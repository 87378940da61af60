"""No exit, and no end of an event loop, takes a lock from under code that is still running."""

import asyncio
from contextlib import AsyncExitStack

from asynclock import Lock, Semaphore
from tests.support.actors import LONG


async def roll_back(server, key, held):
    for _ in range(100):  # as many passes of the loop as a rollback might take
        await asyncio.sleep(0)
        held.append(server.admin.exists(key))


def test_a_generator_whose_reader_the_loop_cancels_keeps_its_lock_for_cleanup(server, name, key):
    client, held, tasks = server.client(), [], []

    async def rows():
        async with Lock(client, name, ttl=LONG):
            try:
                yield
            finally:
                await roll_back(server, key, held)

    async def read(is_reading):
        async for _ in rows():
            is_reading.set()
            await asyncio.sleep(LONG)

    async def main():
        is_reading = asyncio.Event()
        tasks.append(asyncio.create_task(read(is_reading)))
        await is_reading.wait()

    asyncio.run(main())
    assert held and all(held)


def test_a_generator_that_was_handed_an_exit_stack_keeps_its_lock_for_cleanup(server, name, key):
    client, held, streams = server.client(), [], []

    async def rows(stack):
        async with stack:
            try:
                yield
            finally:
                await roll_back(server, key, held)

    async def main():
        async with AsyncExitStack() as stack:
            await stack.enter_async_context(Lock(client, name, ttl=LONG))
            streams.append(rows(stack.pop_all()))
        await anext(streams[0])

    asyncio.run(main())
    assert held and all(held)


class Delegating:
    """Looks the two methods up once, and calls them for every block."""

    def __init__(self, lock):
        self._enter, self._exit = lock.__aenter__, lock.__aexit__

    async def __aenter__(self):
        return await self._enter()

    async def __aexit__(self, *details):
        return await self._exit(*details)


async def test_an_exit_method_that_is_kept_does_not_end_another_tasks_entry(redis, name):
    shared = Delegating(Semaphore(redis, name, 2, ttl=LONG))

    async def visit():
        async with shared:
            pass

    async with shared as lease:
        await asyncio.create_task(visit())
        remaining = lease.remaining
    assert remaining


async def test_a_loss_stops_the_body_and_not_the_task_that_kept_the_exit_method(redis, name):
    lock = Lock(redis, name, ttl=LONG)
    is_inside, bodies = asyncio.Event(), []

    async def work(shared):
        async with shared:
            is_inside.set()
            await asyncio.sleep(LONG)

    async def start_and_idle():
        bodies.append(asyncio.create_task(work(Delegating(lock))))
        await asyncio.sleep(LONG)

    starter = asyncio.create_task(start_and_idle())
    await is_inside.wait()
    await lock.revoke()
    await asyncio.wait([starter, *bodies], timeout=5, return_when=asyncio.FIRST_COMPLETED)
    stopped = {"starter": starter.done(), "body": bodies[0].done()}
    for task in (starter, *bodies):
        task.cancel()
    await asyncio.gather(starter, *bodies, return_exceptions=True)
    assert stopped == {"starter": False, "body": True}

"""The waiters of one process keep their places, whatever becomes of the first of them."""

from asyncio import sleep

from .support import simulated


@simulated
async def test_waiters_that_are_dropped_twice_in_a_row_all_return(world):
    server = world.server()
    holding, stalling, store = world.process(), world.process(), world.store(server)
    pool = world.api.Semaphore(world.store(server), "pool", 1, ttl=60)
    await holding.run(pool.acquire())

    async def waiters():
        return len((await holding.run(pool.inspect())).waiters)

    for _ in range(3):
        stalling.start(world.api.Semaphore(store, "pool", 1, ttl=1).acquire())
    await sleep(0.1)
    for _ in range(2):
        assert await waiters() == 3
        stalling.block(2)
        await sleep(1.9)
        assert await holding.run(pool.revoke(fence=1)) is False  # any script clears the front
        assert await waiters() == 0
        await sleep(0.15)
    assert await waiters() == 3

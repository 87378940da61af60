"""A Quorum's holder retakes the servers that it lacks, and that must change nothing else."""

from asyncio import sleep

import pytest

from .support import simulated, until

KEY = "asynclock:job"
TTL = 10


def lock_on(world, servers):
    quorum = world.api.Quorum([world.client(server) for server in servers])
    return world.api.Lock(quorum, "job", ttl=TTL)


def is_valid(process, lease):
    with process.entered():
        return lease.remaining > 0


@pytest.mark.parametrize("phase", [0.35, 0.45, 0.7, 0.95])
@simulated
async def test_a_repair_does_not_undo_a_revoke(world, phase):
    servers = first, second, third = [world.server() for _ in range(3)]
    holder, operator = world.process(), world.process()
    lease = await holder.run(lock_on(world, servers).acquire())
    await sleep(TTL * phase)
    world.network.partition(holder, second)
    world.network.partition(operator, third)
    assert await operator.run(lock_on(world, servers).revoke())
    assert b" revoked " in first.call("GET", KEY)
    await sleep(TTL)
    assert not is_valid(holder, lease)


@simulated
async def test_a_loop_that_blocks_in_the_middle_of_a_repair_keeps_the_server(world):
    servers = first, _, third = [world.server() for _ in range(3)]
    holder = world.process()
    third.call("SET", KEY, "another's", "PX", 1000)
    lease = await holder.run(lock_on(world, servers).acquire())
    agreed = b" held %d " % lease.fence
    world.network.route(third, holder).delay = 0.01
    await until(lambda: agreed in (third.call("GET", KEY) or b""))
    holder.block(3 * TTL)  # before it hears that the fence was adopted
    first.stop()
    await sleep(2 * TTL)
    assert is_valid(holder, lease)

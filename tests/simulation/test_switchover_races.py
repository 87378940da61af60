"""A planned switchover costs about a second, whatever a running store is doing just then."""

from asyncio import Event, sleep

import pytest

from .scenes import KEY, Actor, Traffic, settled, shard_of, switch_over
from .support import simulated


@pytest.mark.parametrize("age_of_map", [0.02, 0.1, 0.4])
@simulated
async def test_a_slot_map_that_is_new_is_still_read_again_after_a_move(world, age_of_map):
    """A release is the first to get MOVED, which tells of one slot among all that have moved."""
    cluster = await settled(world, "cluster")
    traffic = Traffic(world, cluster, wait=20)
    await sleep(1)
    has_switched = Event()

    async def work():
        while not has_switched.is_set():
            await sleep(0.001)

    job = await Actor(world, cluster, work).inside()
    await sleep(age_of_map)
    await switch_over(cluster)
    has_switched.set()
    await job.done()
    again = await Actor(world, cluster, name=f"{{{KEY}}}again", beside=job).inside()
    await sleep(13)
    assert max(again.waited, traffic.longest_gap()) < 1.5, (again.waited, traffic.longest_gap())


@pytest.mark.parametrize(("closes_after", "longest"), [(-0.1, 1.5), (0.01, 12.5)])
@pytest.mark.parametrize("kind", ["address", "sentinel", "cluster"])
@simulated
async def test_a_store_that_closes_costs_the_full_pause_only_if_it_is_too_late_to_sign_off(
    world, kind, closes_after, longest
):
    topology = await settled(world, kind)
    traffic = Traffic(world, topology, wait=20)
    await sleep(1)

    async def job():
        async with world.store(topology) as store:
            async with world.api.Lock(store, "job"):
                pass
            await sleep(0.3 + closes_after)

    world.process().start(job())
    await sleep(0.3)
    await switch_over(topology, address_follows=0.2)
    await sleep(14)
    assert traffic.longest_gap() < longest


@pytest.mark.parametrize("is_reset", [False, True])
@pytest.mark.parametrize("kind", ["address", "sentinel", "cluster"])
@simulated
async def test_a_store_that_reconnects_while_writes_are_held_checks_in(world, kind, is_reset):
    topology = await settled(world, kind)
    traffic = Traffic(world, topology, wait=20)
    holder = await Actor(world, topology).inside()
    await sleep(1)
    shard_of(topology).primary.hold_writes()
    for socket in list(holder.process.sockets) if is_reset else ():
        socket.reset()
    await sleep(0.3)
    await switch_over(topology)
    await sleep(13)
    assert holder.valid
    assert traffic.longest_gap() < 2


@pytest.mark.parametrize("held_for", [1, 2.7, 3])
@pytest.mark.parametrize("kind", ["address", "sentinel", "cluster"])
@simulated
async def test_writes_that_are_held_for_long_add_only_that_time(world, kind, held_for):
    topology = await settled(world, kind)
    traffic = Traffic(world, topology, wait=20)
    await sleep(1)
    shard_of(topology).primary.hold_writes()
    await sleep(held_for)
    await switch_over(topology)
    await sleep(13)
    assert traffic.longest_gap() < held_for + 1.5

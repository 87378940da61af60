"""A claim that a new primary has inherited bears the times of the old primary's clock."""

from asyncio import sleep

import pytest

from verify.simulate.topologies import Replicated

from .scenes import Actor, briefly, promote, switch_over
from .support import simulated, until


async def with_replica_ahead(world, seconds):
    """The two clocks run at the same rate, and neither is ever stepped."""
    offsets = iter([0, seconds])
    topology = Replicated(world, lambda: world.server(clock_offset=next(offsets)), 1)
    await topology.synchronized()
    await (await Actor(world, topology, briefly).inside()).done()
    await sleep(70)
    return topology


def with_one_replica(world, topology):
    return lambda _, name, **options: world.api.Lock(
        world.store(topology, replicas=1), name, **options
    )


@pytest.mark.parametrize("ahead", [0, 5, -60])
@simulated
async def test_max_hold_counts_from_the_grant_on_any_clock(world, ahead):
    topology = await with_replica_ahead(world, ahead)
    holder = await Actor(world, topology, max_hold=30).inside()
    await sleep(1)
    await switch_over(topology)
    await holder.done()
    assert holder.left - holder.entered == pytest.approx(29, abs=0.1)


@pytest.mark.parametrize("ahead", [0, 2])
@simulated
async def test_max_hold_frees_no_name_under_a_deadline_from_the_old_primary(world, ahead):
    topology = await with_replica_ahead(world, ahead)
    holder = await Actor(world, topology, max_hold=10).inside()
    await sleep(1)
    await switch_over(topology)
    await Actor(world, topology).inside()
    assert not holder.valid


@pytest.mark.parametrize("ahead", [0, 5, -60])
@simulated
async def test_min_hold_counts_from_the_grant_on_any_clock(world, ahead):
    topology = await with_replica_ahead(world, ahead)
    holder = await Actor(world, topology, lambda: sleep(10), min_hold=30).inside()
    await sleep(1)
    await switch_over(topology)
    rival = await Actor(world, topology).inside()
    assert rival.entered - holder.entered == pytest.approx(30, abs=0.2)


@pytest.mark.parametrize("behind", [0, 2, 60])
@simulated
async def test_a_dead_holders_lock_lasts_no_longer_than_the_new_clock_is_behind(world, behind):
    topology = await with_replica_ahead(world, -behind)
    holder = await Actor(world, topology).inside()
    await sleep(1)
    holder.process.kill()
    topology.primary.stop()
    await promote(topology)
    assert (await Actor(world, topology).inside()).waited < max(12, 10 + behind) + 0.5


@pytest.mark.parametrize(("ahead", "is_cut_off"), [(0, True), (0.9, True), (0.9, False)])
@simulated
async def test_a_trusted_replica_may_be_ahead_by_a_tenth_of_the_ttl(world, ahead, is_cut_off):
    topology = await with_replica_ahead(world, ahead)
    make = with_one_replica(world, topology)
    holder = await Actor(world, topology, make=make).inside()
    await sleep(0.5)
    if is_cut_off:
        world.network.partition(holder.process, world.servers[1])
    topology.primary.stop(silently=True)
    await promote(topology)
    world.server().replicate(topology.primary)
    rival = Actor(world, topology, make=make, wait=20)
    await until(lambda: rival.entered, at_most=15)
    assert not (rival.entered and holder.valid)


@pytest.mark.parametrize("has_the_claim", [True, False])
@simulated
async def test_a_group_that_had_to_wait_takes_all_of_its_max_hold_along(world, has_the_claim):
    """Its first name was granted longer ago than `max_hold`, which began only with the last."""
    topology = await with_replica_ahead(world, 0)
    if not has_the_claim:
        world.network.partition(topology.primary, world.servers[1])
    await Actor(world, topology, lambda: sleep(40), name="b").inside()

    def both(_, name, **options):
        return world.api.MultiLock(world.store(topology), ["a", "b"], **options)

    holder = await Actor(world, topology, make=both, max_hold=30).inside()
    await sleep(1)
    topology.primary.stop()
    await promote(topology)
    await holder.done()
    assert holder.left - holder.entered == pytest.approx(29, abs=0.1)

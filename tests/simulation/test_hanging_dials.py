"""A dial that hangs holds up no other, and one that is refused causes no storm."""

from asyncio import sleep
from dataclasses import replace

import pytest

from .scenes import KEY, Actor, promote, settled, shard_of
from .support import simulated
from .test_riding_out import PHASES


class WithConnectTimeout:
    """A topology as a client with this `socket_connect_timeout` sees it."""

    def __init__(self, topology, seconds):
        self._topology, self._seconds = topology, seconds

    def deployment(self):
        return replace(self._topology.deployment(), connect_timeout=self._seconds)


@pytest.mark.parametrize("phase", PHASES)
@pytest.mark.parametrize("first_dial_takes", [0, 2])
@simulated
async def test_one_slow_dial_long_ago_does_not_cost_a_lease(world, first_dial_takes, phase):
    topology = await settled(world, "address")
    holder = await Actor(world, topology).inside()
    topology.primary.freeze(first_dial_takes)  # The renewer is just about to connect.
    await sleep(60 + phase * 10)
    assert holder.valid
    topology.primary.stop(silently=True)
    await sleep(4)
    await promote(topology)
    await sleep(15)
    assert holder.valid, holder.error


@simulated
async def test_one_slow_dial_does_not_keep_a_long_holder_away_until_the_pause_is_over(world):
    topology = await settled(world, "address")
    holder = await Actor(world, topology, ttl=60).inside()
    topology.primary.freeze(6)
    await sleep(60)
    old = topology.primary
    world.network.partition(old, shard_of(topology).replicas[0])
    await sleep(60)  # The replica's copy of the claim has expired by now.
    old.stop(silently=True)
    await sleep(6)
    await promote(topology)
    rival = Actor(world, topology, ttl=5)
    await sleep(10)
    assert not (holder.valid and rival.entered)


async def holders_on_a_cluster_that_loses_most_nodes(world, connect_timeout, ttl):
    """Three of its nine nodes are left, and they serve every slot."""
    cluster = await settled(world, "cluster", replicas=2)
    home, client = shard_of(cluster), WithConnectTimeout(cluster, connect_timeout)
    world.network.partition(home.primary, home.replicas[0])
    names = [f"{{{KEY}}}{number}" for number in range(20)]
    holders = [await Actor(world, client, name=name, ttl=ttl).inside() for name in names]
    await sleep(1)
    left = [home.replicas[0], *(shard.primary for shard in cluster.shards if shard is not home)]
    for server in cluster.servers:
        if server not in left:
            server.stop(silently=True)
    await sleep(4)
    await promote(cluster)
    return cluster, holders


@pytest.mark.parametrize("connect_timeout", [0.5, None, 30])
@simulated
async def test_a_holder_does_not_wait_on_silent_nodes_for_the_slot_map(world, connect_timeout):
    _, holders = await holders_on_a_cluster_that_loses_most_nodes(world, connect_timeout, 10)
    await sleep(15)
    assert [str(holder.error) for holder in holders if not holder.valid] == []


@pytest.mark.parametrize("connect_timeout", [0.5, 30])
@simulated
async def test_a_long_holder_has_the_slot_map_before_the_pause_is_over(world, connect_timeout):
    cluster, holders = await holders_on_a_cluster_that_loses_most_nodes(world, connect_timeout, 60)
    client = WithConnectTimeout(cluster, 0.5)
    rivals = [Actor(world, client, name=holder.lock.name, ttl=5, wait=20) for holder in holders]
    await sleep(12)
    pairs = zip(holders, rivals, strict=True)
    assert [holder.lock.name for holder, rival in pairs if holder.valid and rival.entered] == []


@pytest.mark.parametrize("leases", [1, 20])
@simulated
async def test_a_cluster_node_that_refuses_brings_no_storm_on_the_others(world, leases):
    cluster = await settled(world, "cluster")
    holder = await Actor(world, cluster, ttl=60).inside()
    for number in range(1, leases):
        await Actor(world, cluster, name=f"{{{KEY}}}{number}", beside=holder, ttl=60).inside()
    await sleep(1)
    shard_of(cluster).primary.stop()
    await sleep(1)
    asked = []
    world.trace = lambda line: asked.append(line) if "SLOTS" in line else None
    await sleep(5)
    assert len(asked) / 5 <= 20  # four nodes at a time, about four times a second

"""Where Sentinels or a Cluster choose the primary, there is one holder, and it keeps its lock."""

import asyncio

import pytest

from asynclock import Lock
from tests.servers.support import (
    PATIENT,
    SHORT,
    TTL,
    enters_after,
    kept,
    lock_of,
    name_in_slot,
    name_on,
    never_shared,
    own,
    pause_for,
    renewed_on,
    stays_alone,
    unpaused,
    used,
)
from tests.support.actors import cycle
from tests.support.steps import Crowd, key_of, lost, stays_covered
from tests.support.waiting import eventually
from verify.rig.haproxy import HAProxy
from verify.rig.proxy import Proxy
from verify.rig.remote import RemoteCluster, RemoteSentinels
from verify.rig.topologies import Cluster, SentinelGroup

pytestmark = pytest.mark.side_by_side

NEVER = 60  # a failure timeout with which no failover starts by itself, however slow the machine


async def test_a_holder_is_cut_off_with_the_primary_and_the_one_sentinel_that_it_lists(stack):
    group = await used(stack, RemoteSentinels(failure_timeout=NEVER))
    (primary, replica), (loyal, *others) = group.servers, group.sentinels
    holder = own(group, listed=[loyal], on_island=True)
    lease = await Lock(holder, "order", ttl=SHORT, wait=PATIENT).acquire()
    group.cut_off(primary, loyal)
    group.detect_failures_after(1)
    await eventually(lambda: group.primary() is replica, PATIENT)
    await enters_after(lease, Lock(own(group, listed=others), "order", ttl=SHORT, wait=PATIENT))


async def test_a_listed_sentinel_that_is_down_blocks_nothing(stack):
    group = await used(stack, RemoteSentinels(failure_timeout=NEVER))
    first, second, _ = group.sentinels
    lease = await Lock(own(group, listed=[first]), "order", ttl=SHORT, wait=PATIENT).acquire()
    first.kill()
    await stays_alone(lease, Lock(own(group, listed=[first, second]), "order", ttl=SHORT, wait=6))


async def test_a_replica_that_was_down_for_long_restarts_and_is_promoted(stack):
    group = await used(stack, RemoteSentinels(failure_timeout=NEVER))
    primary, replica = group.servers
    replica.kill()
    group.detect_failures_after(0.5)
    holder = Lock(own(group, on_island=True), "order", ttl=SHORT, wait=PATIENT)
    lease, _ = await asyncio.gather(holder.acquire(), asyncio.sleep(13 * 0.5))
    await kept(lease)
    group.cut_off(primary)
    await asyncio.to_thread(replica.start)
    await eventually(lambda: group.primary() is replica, PATIENT)
    await enters_after(lease, lock_of(group, ttl=SHORT))


async def test_a_lease_needs_a_majority_of_sentinels_and_no_replica(stack):
    group = await used(stack, RemoteSentinels(failure_timeout=NEVER))
    lease = await lock_of(group, ttl=SHORT).acquire()
    group.replicas()[0].kill()
    group.sentinels[0].kill()
    await asyncio.sleep(SHORT)
    lease.check()
    group.sentinels[1].kill()
    await lost(lease)


@pytest.mark.parametrize("fault", ["planned", "kill", "freeze"])
async def test_holders_and_waiters_ride_out_a_sentinel_failover(stack, fault):
    group = stack.enter_context(SentinelGroup(failure_timeout=NEVER))
    crowd = await Crowd(group.client(), ttl=15).gather()
    await asyncio.to_thread(group.settle)
    old, (successor,) = group.primary(), group.replicas()
    if fault != "planned":
        getattr(old, fault)()
    await asyncio.to_thread(group.failover)
    await renewed_on(successor, *crowd.leases)
    await kept(*crowd.leases)
    # An old primary that still takes writes would let a holder that renewed there fail this.
    for lease in crowd.leases:
        await stays_covered(lease, successor, 0.05)
    await crowd.takes_turns()


async def test_a_sentinel_failover_behind_haproxy_has_one_holder(stack):
    """For 11 s both servers say that they are the primary. New processes contend throughout."""
    group = await used(stack, SentinelGroup(replicas=2, failure_timeout=NEVER))
    haproxy = stack.enter_context(HAProxy(group))
    lease, turns = await lock_of(haproxy, "held").acquire(), []

    async def contend():
        async with lock_of(haproxy, "busy") as turn:
            assert not any(earlier.remaining for earlier in turns), "two holders"
            turns.append(turn)
            await asyncio.sleep(0.2)

    async with asyncio.TaskGroup() as tasks:
        failover = tasks.create_task(asyncio.to_thread(group.failover))
        tasks.create_task(stays_alone(lease, lock_of(haproxy, "held", wait=13)))
        for _ in range(40):
            tasks.create_task(contend())
            await asyncio.sleep(0.3)
    fences = [turn.fence for turn in turns]
    assert fences == sorted(set(fences))
    async with lock_of(haproxy):
        assert failover.result().admin.exists(key_of("order"))


async def test_the_only_shard_is_taken_over_while_the_holder_can_reach_both_nodes(stack):
    cluster = await used(stack, RemoteCluster(shards=1, replicas=1, failure_timeout=NEVER))
    old, successor = cluster.servers
    lease = await lock_of(cluster, ttl=SHORT).acquire()
    await asyncio.to_thread(cluster.cut_bus)
    successor.admin.execute_command("CLUSTER", "FAILOVER", "TAKEOVER")
    rival = own(cluster, seeds=[successor])
    await never_shared(lease, Lock(rival, "order", ttl=SHORT, wait=pause_for(SHORT) + 2))
    assert old.admin.info("replication")["role"] == "master"


async def test_a_held_slot_moves_to_a_shard_whose_replica_is_behind_and_is_then_promoted(stack):
    cluster = await used(stack, RemoteCluster(shards=3, replicas=1, failure_timeout=NEVER))
    source, target, _ = cluster.primaries()
    name, neighbour = name_in_slot(0), name_on(cluster, target)
    (replica,) = cluster.replicas(key_of(neighbour))
    await cycle(lock_of(cluster, neighbour, ttl=SHORT))
    lease = await Lock(unpaused(cluster), name, ttl=60).acquire()
    await asyncio.to_thread(cluster.settle)
    replica.admin.config_set("masteruser", "nobody", "masterauth", "wrong")
    target.admin.client_kill_filter(_type="replica")
    await asyncio.to_thread(cluster.reshard, source, target, slots=1)
    assert target.admin.exists(key_of(name))
    target.kill()
    replica.admin.execute_command("CLUSTER", "FAILOVER", "TAKEOVER")
    # tests/simulation/test_cluster_slots.py shows in virtual time that the shortest pause will do.
    await stays_alone(lease, lock_of(cluster, name, wait=pause_for(TTL) + 3))


@pytest.mark.parametrize("fault", ["planned", "kill"])
async def test_holders_and_waiters_ride_out_a_cluster_failover(stack, fault):
    cluster = await used(stack, Cluster(replicas=1, failure_timeout=NEVER))
    crowd = await Crowd(cluster.client(), ttl=15).gather()
    await asyncio.to_thread(cluster.settle)
    (successor,) = cluster.replicas(Crowd.key)
    if fault == "kill":
        cluster.primary(Crowd.key).kill()
    successor.admin.execute_command("CLUSTER", "FAILOVER", *["FORCE"] * (fault == "kill"))
    await eventually(lambda: successor in cluster.primaries())
    await kept(*crowd.leases)
    for lease in crowd.leases:
        await stays_covered(lease, successor, 0.05)
    await crowd.takes_turns()


async def test_a_lease_needs_a_majority_of_a_clusters_primaries_and_no_replica(stack):
    cluster = await used(stack, Cluster(replicas=1, failure_timeout=NEVER))
    first, second, _ = cluster.primaries()
    name = name_on(cluster, first)
    lease = await lock_of(cluster, name, ttl=SHORT).acquire()
    cluster.replicas(key_of(name))[0].kill()
    second.kill()
    await asyncio.sleep(SHORT)
    lease.check()
    for server in cluster.servers:
        if server is not first:
            server.kill()
    await lost(lease)


async def test_a_node_restarts_empty_at_a_new_address(stack):
    cluster = await used(stack, RemoteCluster(failure_timeout=NEVER))
    node = cluster.primary(key_of("order"))
    lease = await lock_of(cluster, ttl=SHORT).acquire()
    for proxy in cluster.proxies.values():
        proxy.black_hole()
    await asyncio.to_thread(node.restart, "empty", new_port=True)
    cluster.proxies = {s: stack.enter_context(Proxy(s.port, aged=False)) for s in cluster.servers}
    await enters_after(lease, lock_of(cluster, ttl=SHORT))


async def test_a_waiter_follows_its_slot_out_of_a_node_that_is_paused(stack):
    """It sends that node no request during the pause, so no MOVED tells it."""
    group = stack.enter_context(RemoteCluster(shards=2, failure_timeout=NEVER))
    lock, key = Lock(own(group), "order", ttl=SHORT, wait=PATIENT), key_of("order")
    waiter = asyncio.create_task(cycle(lock))
    source = group.primary(key)
    await eventually(source.admin.dbsize, PATIENT)  # the pause has begun
    await asyncio.to_thread(group.migrate, key)
    await waiter

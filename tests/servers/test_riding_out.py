"""Holders keep their locks through a restart, a flush or a failover that loses their keys."""

import asyncio

import pytest

from asynclock import Lock, MultiLock, RWLock, Semaphore
from tests.servers.support import (
    PATIENT,
    kept,
    lock_of,
    own,
    remote_server,
    renewed_on,
    unpaused,
    used,
    used_server,
)
from tests.support.actors import cycle
from tests.support.steps import APP, WITHOUT_INFO, key_of, lost
from tests.support.waiting import queued
from verify.rig.past import skip_first_pause
from verify.rig.remote import RemoteCluster
from verify.rig.topologies import OneAddress

pytestmark = pytest.mark.side_by_side

AWAY = 4  # the longest absence that the default ttl is promised to ride out


async def hold_every_kind(site):
    """Four processes, whose renewals are out of step. Returns their leases."""
    clients, leases = [own(site) for _ in range(4)], []
    for lock in [
        Lock(clients[0], "lock", wait=PATIENT),
        MultiLock(clients[0], ["a", "b"]),
        Semaphore(clients[1], "permits", 3, permits=2),
        RWLock(clients[1], "readers").read(),
        Semaphore(clients[2], "permits", 3),
        RWLock(clients[3], "readers").read(),
        RWLock(clients[3], "writer").write(),
    ]:
        leases.append(await lock.acquire())
        await asyncio.sleep(0.45)
    return leases


async def are_in_redis_again(site, leases):
    await kept(*leases)
    client, fences = own(site), {}
    for lease in leases:
        for name, fence in lease.fences.items():
            fences.setdefault(name, set()).add(fence)
    for name, expected in fences.items():
        assert {each.fence for each in (await Lock(client, name).inspect()).holders} == expected
    for lease in leases:
        await lease.release()


@pytest.mark.parametrize("connections", ["refuse", "black_hole"], ids=["closed", "silent"])
@pytest.mark.parametrize("data", ["empty", "stale"])
async def test_holders_ride_out_a_restart(stack, data, connections):
    server, address = await used_server(stack)
    # The snapshot has an earlier holder of one of the names, whose record is still alive.
    async with lock_of(address, "lock"):
        server.checkpoint()
    leases = await hold_every_kind(address)
    getattr(address, connections)()
    await asyncio.gather(asyncio.to_thread(server.restart, data), asyncio.sleep(AWAY))
    # Connections that were silent stay so, as when a machine has gone.
    address.heal() if connections == "refuse" else address.black_hole(new=False)
    await are_in_redis_again(address, leases)


async def test_holders_ride_out_a_failover_to_a_replica_that_lacks_their_locks(stack):
    site = stack.enter_context(OneAddress())
    old, (replica,) = site.primary(), site.replicas()
    site.links[replica].refuse()
    await skip_first_pause(site)
    leases = await hold_every_kind(site)
    site.address.refuse()
    asyncio.get_running_loop().call_later(AWAY, site.address.heal)
    old.kill()
    site.address.move_to(site.promote(replica))
    assert not replica.admin.exists(key_of("lock"))
    await asyncio.sleep(AWAY)
    await are_in_redis_again(site, leases)


async def test_a_holder_rides_out_the_failover_of_a_frozen_cluster_node(stack):
    """The node still accepts connections, so a dial to it neither fails nor ends."""
    group = await used(stack, RemoteCluster(replicas=1, failure_timeout=60))
    client, key = own(group), key_of("{slot}long")
    lease = await Lock(client, "{slot}long", wait=PATIENT).acquire()
    # This one has the connection replaced long before there is a new primary.
    impatient = await Lock(client, "{slot}short", ttl=1, wait=PATIENT).acquire()
    await kept(lease)
    (successor,) = group.replicas(key)
    group.primary(key).freeze()
    await lost(impatient)
    await asyncio.sleep(1)
    successor.admin.execute_command("CLUSTER", "FAILOVER", "TAKEOVER")
    await kept(lease)


@pytest.mark.parametrize("stale_ttl", [1, 60], ids=["expired", "alive"])
async def test_a_shared_holder_rides_out_a_restart_that_brings_back_a_backup(stack, stale_ttl):
    """The snapshot is from a time when the server evicted, and has only the copy with no TTL."""
    server, address = remote_server(stack)
    server.admin.config_set("maxmemory", "1gb")
    server.admin.config_set("maxmemory-policy", "volatile-lru")
    async with Semaphore(unpaused(address), "permits", 2, ttl=stale_ttl):
        server.admin.delete(key_of("permits"))  # as an eviction does
        server.checkpoint()
    await asyncio.to_thread(server.restart, "empty")
    lease = await Semaphore(own(address), "permits", 2, wait=PATIENT).acquire()
    await asyncio.to_thread(server.restart, "stale")
    await kept(lease)
    await kept(lease)
    await lease.release()


async def test_holders_ride_out_a_flush(stack):
    server, address = await used_server(stack)
    leases = await hold_every_kind(address)
    server.admin.flushall()
    await are_in_redis_again(address, leases)


async def test_holders_ride_out_one_restart_after_another(stack):
    server, address = await used_server(stack)
    leases = await hold_every_kind(address)
    for _ in range(2):
        await asyncio.to_thread(server.restart)
        await kept(*leases)
    await are_in_redis_again(address, leases)


@pytest.mark.parametrize("user", [{}, APP], ids=["with INFO", "INFO denied"])
async def test_a_holder_leaves_a_deposed_primary_for_the_one_at_its_address(stack, user):
    server, address = await used_server(stack, user=user, config=WITHOUT_INFO)
    successor = server.add_replica(config=WITHOUT_INFO)
    async with Lock(own(address, **user), "order", wait=PATIENT) as lease:
        successor.follow(None)
        address.move_to(successor)
        await renewed_on(successor, lease)
        await kept(lease)
    assert not successor.admin.exists(key_of("order"))


async def test_a_lease_that_ran_out_while_redis_was_away_is_not_written_back(stack):
    server, address = await used_server(stack)
    client = own(address)
    lease = await Lock(client, "order", ttl=2, wait=PATIENT).acquire()
    address.refuse()
    await asyncio.to_thread(server.restart)
    await lost(lease)
    address.heal()
    await cycle(Lock(client, "another", ttl=2, wait=PATIENT))
    assert lease.remaining == 0
    assert not server.admin.exists(key_of("order"))


async def test_waiters_ride_out_a_restart_and_enter_after_the_holders(stack):
    server, address = await used_server(stack)
    lease = await lock_of(address).acquire()
    waiters = [asyncio.create_task(cycle(lock_of(address))) for _ in range(3)]
    await queued(lock_of(address), 3)
    await asyncio.to_thread(server.restart)
    await kept(lease)
    assert not any(waiter.done() for waiter in waiters)
    await lease.release()
    assert min(await asyncio.gather(*waiters)) > lease.fence

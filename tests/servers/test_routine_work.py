"""Backups, replicas that come and go, switchovers and resharding cost no lease and no request."""

import asyncio
import socket
import statistics
import subprocess
from time import monotonic, sleep

import pytest
import trustme

from asynclock import Lock
from tests.queue.processes import process
from tests.servers.support import (
    PATIENT,
    TTL,
    kept,
    own,
    remote_server,
    unpaused,
    used,
    used_server,
)
from tests.servers.traffic import Traffic
from tests.support.actors import cycle
from tests.support.observing import calls
from verify.rig.past import skip_first_pause
from verify.rig.proxy import Proxy
from verify.rig.remote import RemoteCluster, RemoteSentinels
from verify.rig.servers import Server, free_port, until
from verify.rig.topologies import OneAddress, role, slow_replica

pytestmark = pytest.mark.side_by_side

# A switchover takes real servers an unknown time on a busy machine. So these tests show that the
# pause ends early, and tests/simulation/test_pauses.py shows in virtual time that it is a second.
EARLY = TTL / 2


def back_up(server):
    command = ["redis-cli", "-p", str(server.port), "--rdb", server.directory / "backup.rdb"]
    subprocess.run(command, check=True, capture_output=True)


def switch_over(primary, replica):
    """FAILOVER blocks writes until the replica's next acknowledgement, which is up to a second
    away. That is not the lock's doing, and would use up half of a `wait`, so we ask for one."""
    primary.admin.execute_command("FAILOVER", "TO", replica.host, replica.port)
    with socket.create_connection((replica.host, replica.port)) as connection:
        while role(replica) != "master":
            connection.sendall(b"REPLCONF GETACK *\r\n")  # which has no reply
            sleep(0.01)


async def test_a_backup_and_a_lost_replica_do_not_make_a_stall_of_redis_costly(stack):
    server, address = await used_server(stack)
    replica = server.add_replica()
    async with Traffic(address):
        await asyncio.to_thread(back_up, server)
        await asyncio.to_thread(replica.stop)
        await asyncio.sleep(TTL)  # by then no lease rests on a renewal from before
        address.hold_requests()
        await asyncio.sleep(1.5)
        address.release()


async def test_a_backup_and_a_lost_replica_do_not_make_a_stall_of_the_holder_costly(stack):
    server, address = await used_server(stack)
    replica = server.add_replica()
    async with process(address) as holder:
        fences = [await holder.acquire("Lock", f"held:{n}", wait=PATIENT) for n in range(20)]
        await asyncio.to_thread(back_up, server)
        await asyncio.to_thread(replica.stop)
        await asyncio.sleep(TTL)  # by then no lease rests on a renewal from before
        await holder.stand_still(1.5)
        await holder.compute(threads=8, seconds=3)
        for fence in fences:
            await holder.release(fence)  # which raises if the lease was lost


async def test_replicas_that_are_added_frozen_and_restarted_make_no_difference(stack):
    server, address = await used_server(stack)
    async with Traffic(address):
        # The first replica changes the primary's replication id, which is no promotion.
        first = await asyncio.to_thread(server.add_replica)
        await asyncio.sleep(2)
        second = await asyncio.to_thread(server.add_replica)
        first.freeze()
        await asyncio.to_thread(second.restart)
        await asyncio.sleep(2)


async def test_a_distant_replica_makes_no_difference(stack):
    server, address = await used_server(stack)
    with slow_replica(server, round_trip=0.15):
        server.admin.config_resetstat()
        async with Traffic(address) as traffic:
            pass
    assert statistics.median(traffic.waits) < 0.15
    assert calls(server.admin, "wait") == 0


async def test_a_primary_and_two_replicas_are_replaced_in_turn(stack):
    old, address = await used_server(stack)
    replicas = [old.add_replica() for _ in range(2)]

    def replace(server, primary):
        server.stop()
        fresh = stack.enter_context(Server(config=f"replicaof {primary.host} {primary.port}"))
        until(lambda: primary.acknowledged_by(2))
        return fresh

    async with Traffic(address, wait=EARLY):
        successor, other = [await asyncio.to_thread(replace, each, old) for each in replicas]
        await asyncio.to_thread(switch_over, old, successor)
        await asyncio.sleep(1)
        address.move_to(successor)
        other.follow(successor)
        await asyncio.sleep(2)
        await asyncio.to_thread(replace, old, successor)


async def test_failover_fails_no_request(stack):
    old, address = await used_server(stack)
    successor = old.add_replica()
    async with Traffic(address, wait=EARLY):
        await asyncio.to_thread(switch_over, old, successor)
        address.move_to(successor)
        await asyncio.sleep(3)


async def test_a_store_that_falls_idle_during_a_switchover_does_not_prolong_the_pause(stack):
    old, address = await used_server(stack)
    successor, busy = old.add_replica(), own(address)
    async with Lock(busy, "held", wait=PATIENT) as lease:
        await kept(lease)
        await cycle(Lock(own(address), "job"))
        await asyncio.to_thread(switch_over, old, successor)
        await asyncio.sleep(1)
        address.move_to(successor)
        assert await cycle(Lock(busy, "request", wait=EARLY))


async def test_a_promotion_with_the_old_primary_still_up_fails_no_request(stack):
    site = await used(stack, OneAddress())
    async with Traffic(site, wait=EARLY):
        site.failover()
        await asyncio.sleep(3)


async def test_sentinel_failover_fails_no_request(stack):
    group = await used(stack, RemoteSentinels(failure_timeout=60))
    async with Traffic(group, wait=EARLY):
        await asyncio.to_thread(group.failover)
        await asyncio.sleep(3)


async def test_cluster_failover_fails_no_request(stack):
    cluster = await used(stack, RemoteCluster(replicas=1, failure_timeout=60))
    async with Traffic(cluster, wait=EARLY):
        await asyncio.to_thread(cluster.failover)
        await asyncio.sleep(3)


async def test_names_in_other_slots_do_not_notice_that_a_nodes_lowest_slots_move(stack):
    cluster = stack.enter_context(RemoteCluster(replicas=1, failure_timeout=60))
    # A node that was once promoted has more of a past to lose with those slots.
    source = await asyncio.to_thread(cluster.failover)
    await skip_first_pause(cluster)
    target = next(node for node in cluster.primaries() if node is not source)
    async with Traffic(cluster):
        await asyncio.to_thread(cluster.reshard, source, target, slots=3)
        assert cluster.primary() is target
        await asyncio.sleep(3)


async def test_a_hundred_holders_share_the_cost_of_confirming_the_primary(stack):
    server, address = remote_server(stack)
    server.add_replica().kill()
    leases = [await Lock(unpaused(address), f"held:{number}").acquire() for number in range(100)]
    await asyncio.sleep(2)
    server.admin.config_resetstat()
    began = monotonic()
    await asyncio.sleep(TTL * 2 / 3)
    counted, seconds = server.admin.info("stats"), monotonic() - began
    for lease in leases:
        await lease.release()
    assert counted["total_connections_received"] / seconds <= 4
    assert counted["total_commands_processed"] / seconds / len(leases) <= 5


async def test_a_lock_is_granted_over_tls_and_slow_round_trips_while_a_replica_is_away(stack):
    server, authority = Server("--tls-auth-clients", "no"), trustme.CA()
    port, pem, ca = free_port(server), server.directory / "server.pem", server.directory / "ca.pem"
    authority.cert_pem.write_to_path(ca)
    authority.issue_cert(server.host).private_key_and_cert_chain_pem.write_to_path(pem)
    server.args += map(str, ["--tls-port", port, "--tls-cert-file", pem, "--tls-key-file", pem])
    stack.enter_context(server).add_replica().kill()
    address = stack.enter_context(Proxy(port))
    address.delay(0.075)
    client = own(address, ssl=True, ssl_ca_certs=str(ca))
    async with Lock(client, "held", wait=PATIENT) as lease:
        for _ in range(3):
            await cycle(Lock(client, "request", wait=2))
            await asyncio.sleep(1)
        await kept(lease)

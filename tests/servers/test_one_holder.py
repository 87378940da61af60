"""There is one holder, whichever server comes next, and whatever that server knows."""

import asyncio
import re
import socket
import time
from ast import literal_eval
from itertools import takewhile

import pytest

from asynclock import Lock, LockError
from tests.servers.support import (
    PATIENT,
    SHORT,
    TTL,
    enters_after,
    flood,
    kept,
    lock_of,
    own,
    pause_for,
    remote_server,
    stays_alone,
    unpaused,
    used,
    used_server,
)
from tests.support.actors import cycle
from tests.support.steps import APP, WITHOUT_INFO, key_of
from tests.support.waiting import eventually
from verify.rig.proxy import Proxy
from verify.rig.servers import AOF_ALWAYS, Server
from verify.rig.topologies import OneAddress

pytestmark = pytest.mark.side_by_side


def another_way_to(stack, server):
    return stack.enter_context(Proxy(server.port, aged=False))


async def test_an_address_moves_to_a_replacement_and_the_old_server_stays_up(stack):
    replacement = stack.enter_context(Server())
    _, address = await used_server(stack)
    lease = await lock_of(address).acquire()
    address.move_to(replacement)
    await stays_alone(lease, lock_of(address, wait=pause_for(TTL) + 2))


@pytest.mark.parametrize("user", [{}, APP], ids=["with INFO", "INFO denied"])
async def test_a_holder_that_cannot_follow_its_address_stops_though_its_server_answers(stack, user):
    replacement = stack.enter_context(Server(config=WITHOUT_INFO))
    _, address = await used_server(stack, user=user, config=WITHOUT_INFO)
    lease = await Lock(own(address, **user), "order", ttl=SHORT, wait=PATIENT).acquire()
    address.refuse(cut=False)
    rival = own(another_way_to(stack, replacement), **user)
    await enters_after(lease, Lock(rival, "order", ttl=SHORT, wait=PATIENT))


@pytest.mark.parametrize("ttl", [1, SHORT])
async def test_an_address_leads_a_newcomer_to_the_old_primary_for_two_seconds_more(stack, ttl):
    site = await used(stack, OneAddress())
    late = own(site)
    await cycle(Lock(late, "warm", ttl=ttl, wait=PATIENT))
    site.promote()
    rival = lock_of(site.new_address(), ttl=ttl)
    assert not await rival.locked()
    asyncio.get_running_loop().call_later(2, site.address.refuse, False)
    await asyncio.sleep(1.2)
    await enters_after(await Lock(late, "order", ttl=ttl).acquire(), rival)


async def test_an_address_that_moves_late_finds_the_holders_of_the_old_primary(stack):
    site = await used(stack, OneAddress())
    client = own(site)
    replicated = await Lock(client, "replicated", wait=PATIENT).acquire()
    await asyncio.to_thread(site.settle)
    successor = site.promote()
    stranded = await Lock(client, "stranded").acquire()
    await kept(replicated, stranded)
    assert not successor.admin.exists(key_of("stranded"))
    site.address.move_to(successor)
    await asyncio.gather(
        *(
            stays_alone(lease, lock_of(site, lease.name, wait=pause_for(TTL) + 2))
            for lease in (replicated, stranded)
        )
    )


@pytest.mark.parametrize("link", ["refuse", "hold_replication"], ids=["cut", "behind"])
async def test_a_replica_that_missed_a_grant_is_promoted(stack, link):
    site = await used(stack, OneAddress())
    primary, (replica,) = site.primary(), site.replicas()
    await cycle(lock_of(site, ttl=SHORT))
    site.settle()
    getattr(site.links[replica], link)()
    lease = await lock_of(site, ttl=SHORT).acquire()
    site.address.black_hole()
    primary.kill()
    site.promote(replica)
    assert not replica.admin.exists(key_of("order"))
    await enters_after(lease, lock_of(site.new_address(), ttl=SHORT))


async def test_a_primary_is_cut_off_together_with_its_holder_and_one_of_its_replicas(stack):
    site = await used(stack, OneAddress(replicas=2))
    _, other = site.replicas()
    await cycle(lock_of(site, ttl=SHORT))
    site.settle()
    site.links[other].black_hole()
    lease = await lock_of(site, ttl=SHORT).acquire()
    site.address.refuse(cut=False)
    site.promote(other)
    assert not other.admin.exists(key_of("order"))
    await enters_after(lease, lock_of(site.new_address(), ttl=SHORT))


async def test_a_promoted_replica_restarts_with_all_that_it_had(stack):
    site = await used(stack, OneAddress(args=AOF_ALWAYS))
    (successor,) = site.replicas()
    holder = lock_of(site, ttl=SHORT)
    await cycle(holder)
    await eventually(lambda: not successor.admin.info("persistence")["aof_rewrite_in_progress"])
    site.settle()
    site.promote()
    await asyncio.to_thread(successor.restart)
    assert successor.admin.dbsize()
    lease = await holder.acquire()
    site.address.refuse(cut=False)
    await enters_after(lease, lock_of(another_way_to(stack, successor), ttl=SHORT))


async def test_a_deposed_primary_is_promoted_again_while_a_connection_to_it_lives_on(stack):
    site = await used(stack, OneAddress())
    first, lingering = site.primary(), lock_of(site, ttl=SHORT)
    await cycle(lingering)
    site.promote()
    site.rejoin()
    site.settle()
    site.links[first].refuse()
    second_address = site.new_address()
    lease = await Lock(unpaused(second_address), "order", ttl=SHORT).acquire()
    second_address.refuse(cut=False)
    time.sleep(1)  # the shortest absence that must be noticed. The lingering store sees none of it
    site.promote(first)
    assert not first.admin.exists(key_of("order"))
    await enters_after(lease, lingering)


@pytest.mark.parametrize("data", ["empty", "stale"])
async def test_a_new_process_waits_for_a_holder_whose_connections_are_silent(stack, data):
    server, address = await used_server(stack)
    holder = lock_of(address, ttl=SHORT)
    await cycle(holder)
    server.checkpoint()
    lease = await holder.acquire()
    address.black_hole()
    await asyncio.to_thread(server.restart, data)
    assert not server.admin.exists(key_of("order"))
    await enters_after(lease, lock_of(another_way_to(stack, server), ttl=SHORT))


async def test_a_waiter_enters_only_after_the_forgotten_holder_has_stopped(stack):
    server, address = await used_server(stack)
    lease = await lock_of(address, ttl=SHORT).acquire()
    waiter = lock_of(another_way_to(stack, server), ttl=SHORT, max_hold=0.5)
    entering = asyncio.create_task(enters_after(lease, waiter))
    await eventually(lambda: len(server.admin.keys("*order*")) > 1)
    address.black_hole()
    await asyncio.to_thread(server.restart)
    await entering


async def test_a_long_lease_whose_connections_die_silently_is_back_before_a_short_one(stack):
    server, address = remote_server(stack)
    lease = await Lock(unpaused(address), "order", ttl=30).acquire()
    await asyncio.sleep(0.5)
    address.black_hole(new=False)
    await asyncio.to_thread(server.restart)
    await stays_alone(lease, lock_of(address, ttl=2, wait=pause_for(2) + 2))


@pytest.mark.parametrize("command", ["flushdb", "flushall"])
async def test_a_holder_keeps_its_lock_through_a_flush_of_a_remote_server(stack, command):
    server, address = await used_server(stack)
    lease = await lock_of(address).acquire()
    getattr(server.admin, command)()
    await stays_alone(lease, lock_of(address, wait=pause_for(TTL) + 2))


async def test_a_long_lease_is_back_after_a_flush_before_a_short_one_is_granted(stack):
    server, address = remote_server(stack)
    lease = await Lock(unpaused(address), "order", ttl=60).acquire()
    server.admin.flushdb()
    await stays_alone(lease, lock_of(address, ttl=SHORT, wait=pause_for(SHORT) + 2))


@pytest.mark.parametrize("ttl", [TTL, 60])
async def test_eviction_is_switched_on_while_a_lock_is_held(stack, ttl):
    server, address = remote_server(stack)
    lease = await Lock(unpaused(address), "order", ttl=ttl).acquire()
    rival = lock_of(address, ttl=SHORT, wait=2)
    server.admin.config_set("maxmemory", "4mb", "maxmemory-policy", "volatile-lru")
    with pytest.raises(LockError):
        await lock_of(address, ttl=SHORT, wait=7).acquire()
    await asyncio.to_thread(flood, server)
    await stays_alone(lease, rival)


async def test_a_server_with_no_run_id_restarts_and_still_has_its_scripts(stack):
    server, address = remote_server(stack)
    elsewhere = stack.enter_context(Proxy(server.port))
    for each in (address, elsewhere):
        each.edit_info(run_id=None, master_replid="0" * 40)
    rival = lock_of(elsewhere, ttl=SHORT)
    scripts = scripts_sent_to(stack, server)
    await cycle(rival)
    server.checkpoint()
    lease = await lock_of(address, ttl=SHORT).acquire()
    address.black_hole()
    elsewhere.refuse()
    sources = scripts()
    await asyncio.to_thread(server.restart, "stale")
    for source in sources:
        server.admin.script_load(source)
    elsewhere.heal()
    await enters_after(lease, rival)


def scripts_sent_to(stack, server):
    """Starts to watch. The result returns the scripts that the server has been given since."""
    connection = stack.enter_context(socket.create_connection((server.host, server.port)))
    connection.sendall(b"MONITOR\r\n")
    lines = stack.enter_context(connection.makefile("rb"))
    lines.readline()

    def sources():
        server.admin.echo("that is all")
        seen = b"".join(takewhile(lambda line: b"that is all" not in line, lines))
        quoted = re.findall(rb'"(?i:eval|script" "load)" ("(?:[^"\\]|\\.)*")', seen)
        assert quoted
        return [literal_eval("b" + each.decode()) for each in quoted]

    return sources

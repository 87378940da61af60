"""How long a new primary pauses grants, who waits that out, and what people are told."""

import asyncio
import re
from time import monotonic

import pytest

from asynclock import Lock, LockTimeout, LockUnavailable, Quorum, Store
from tests.queue.processes import Failed, process
from tests.servers.support import (
    PATIENT,
    SHORT,
    TTL,
    Pause,
    held_back,
    kept,
    lock_of,
    own,
    pause_for,
    remote_server,
    seconds_left,
    unpaused,
    used,
    used_server,
)
from tests.support.actors import LONG, cycle
from tests.support.steps import APP, WITHOUT_INFO
from verify.rig.servers import AOF, AOF_ALWAYS, RDB, Server
from verify.rig.topologies import OneAddress

pytestmark = pytest.mark.side_by_side

WEEK = 601200
VARIABLE = "ASYNCLOCK_RESTART_GRACE"


async def warmed(store, ttl=SHORT, **options):
    """A lock with `wait=0`, on a server whose first pause is over."""
    await cycle(Lock(store, "first", ttl=ttl, wait=PATIENT))
    return Lock(store, "order", ttl=ttl, wait=0, **options)


def fail_over(site):
    old = site.primary()
    site.failover()
    old.kill()


@pytest.mark.parametrize("ttl", [1, 6])
@pytest.mark.parametrize("user", [{}, APP], ids=["with INFO", "INFO denied"])
async def test_a_restart_pauses_grants_for_a_ttl_and_two_seconds_as_announced(stack, ttl, user):
    server, address = await used_server(stack, user=user, config=WITHOUT_INFO)
    pause = await Pause(await warmed(own(address, **user), ttl)).after(server.restart)
    assert ttl < pause.seconds <= pause_for(ttl)
    assert pause.was_announced_truthfully()


@pytest.mark.parametrize(
    ("event", "true", "false"),
    [
        ("restart", "started|lost its data", "promot|become primary|failover"),
        ("flush", "flush|lost its data", "restarted|promot|become primary|failover"),
        ("failover", "promot|primary|failover", "restarted|flush"),
    ],
    ids=["restart", "flush", "failover"],
)
async def test_an_error_in_a_pause_says_what_happened(stack, event, true, false):
    site = await used(stack, OneAddress())
    faults = {"restart": site.primary().restart, "flush": site.primary().admin.flushall}
    lock = await warmed(own(site))
    site.settle()
    pause = await Pause(lock).after(faults.get(event, lambda: fail_over(site)))
    assert SHORT < pause.seconds <= pause_for(SHORT)
    for error in pause.errors:
        assert re.search(true, error.reason)
        assert not re.search(false, error.reason)


async def test_a_new_primary_with_a_replica_is_not_said_to_have_been_promoted(stack):
    site = stack.enter_context(OneAddress())
    error = await held_back(Store(own(site)), ttl=LONG)
    assert LONG - 20 < seconds_left(error) <= pause_for(LONG)
    assert not re.search("promot|become primary|failover", error.reason)
    assert f"{VARIABLE}=0" in error.reason


async def test_a_pause_is_logged_once_when_it_begins_and_once_when_it_ends(stack):
    server, address = await used_server(stack)
    async with process(address) as worker:
        held = await worker.acquire("Lock", "held", wait=PATIENT, ttl=TTL)
        before = len(await worker.logged())
        server.admin.flushall()
        refusals = 0
        while True:
            try:
                await worker.acquire("Lock", "order", ttl=SHORT, wait=0)
                break
            except Failed:
                refusals += 1
                await asyncio.sleep(0.2)
        await worker.release(held)
        (_, begins), (_, ends) = (await worker.logged())[before:]
    assert refusals > 5
    assert re.search(r"flush|lost its data", begins)
    assert re.search(r"[\d.] s\b", begins)
    assert re.search(r"resume|again", ends)


async def test_the_first_lock_on_a_server_that_has_just_started_runs_after_one_warning(stack):
    _, address = remote_server(stack)
    async with process(address) as worker:
        await asyncio.gather(*(worker.acquire("Lock", f"order:{n}", wait=2) for n in range(5)))
        (warning,) = [text for level, text in await worker.logged() if level != "INFO"]
    assert f"{VARIABLE}=0" in warning


async def test_the_variable_lets_the_first_lock_run_at_once_and_in_silence(stack):
    _, address = remote_server(stack)
    async with process(address, environment={VARIABLE: "0"}) as worker:
        await worker.acquire("Lock", "order", ttl=600, wait=0)
        assert [text for level, text in await worker.logged() if level != "INFO"] == []


async def test_restart_grace_in_the_code_wins_over_the_variable(stack):
    _, address = remote_server(stack)
    async with process(address, environment={VARIABLE: "600"}, restart_grace=0) as worker:
        assert await worker.acquire("Lock", "order", wait=0)


@pytest.mark.parametrize("options", [{}, {"max_hold": 0.5}], ids=["plain", "max_hold"])
async def test_a_cold_start_gives_up_after_fifteen_seconds_and_takes_nothing(stack, options):
    server, address = remote_server(stack)
    with pytest.raises(LockUnavailable) as caught:
        await lock_of(address, ttl=60, wait=0, **options).acquire()
    # The time left is counted from the start of the pause, so it tells how long the call took.
    assert pause_for(60) - 16 <= seconds_left(caught.value) <= pause_for(60)
    assert not server.admin.keys("*order*")


async def test_a_new_server_is_ready_for_a_short_ttl_first(stack):
    store = Store(own(remote_server(stack)[1]))
    await store.ready(ttl=SHORT)
    assert seconds_left(await held_back(store, ttl=600)) > 500


async def test_a_store_that_has_been_idle_waits_out_a_pause_whatever_its_wait(stack):
    server, address = await used_server(stack)
    lock = await warmed(own(address))
    await asyncio.gather(asyncio.to_thread(server.restart), asyncio.sleep(5.5))
    assert await cycle(lock)


async def test_a_weekly_job_runs_on_a_new_server_and_on_a_restarted_one(stack):
    server, address = remote_server(stack)
    first = await cycle(lock_of(address, ttl=SHORT, wait=0, min_hold=WEEK))
    with pytest.raises(LockTimeout):
        await cycle(lock_of(address, ttl=SHORT, wait=0, min_hold=WEEK))
    await asyncio.to_thread(server.restart)
    assert await cycle(lock_of(address, ttl=SHORT, wait=0, min_hold=WEEK)) > first


async def test_a_cron_job_runs_on_a_primary_that_was_promoted_an_hour_ago(stack):
    site = stack.enter_context(OneAddress())
    await cycle(Lock(unpaused(site), "job", wait=0))
    site.settle()
    fail_over(site)
    site.primary().set_age(3600)
    assert await cycle(lock_of(site, "job", wait=0))


async def test_min_hold_outlasts_a_failover_that_keeps_its_key(stack):
    site = await used(stack, OneAddress())
    await cycle(lock_of(site, ttl=SHORT, min_hold=WEEK))
    site.settle()
    fail_over(site)
    with pytest.raises(LockTimeout):
        await cycle(lock_of(site, ttl=SHORT, wait=0, min_hold=WEEK))


@pytest.mark.parametrize("signal", ["stop", "kill"])
async def test_a_restart_with_appendfsync_always_costs_no_pause(stack, signal):
    server, address = await used_server(stack, *AOF_ALWAYS)
    client = own(address)
    async with Lock(client, "held", wait=PATIENT) as lease:
        pause = Pause(Lock(client, "order", wait=0))
        await pause.after(lambda: (getattr(server, signal)(), server.start()))
        assert not pause.errors
        await kept(lease)


@pytest.mark.parametrize(
    ("data", "args"),
    [
        pytest.param("whole", RDB, id="a snapshot"),
        pytest.param(None, AOF, id="a log synced each second"),
        pytest.param("empty", AOF_ALWAYS, id="a log that is lost"),
        pytest.param(
            None,
            (*AOF_ALWAYS, "--no-appendfsync-on-rewrite", "yes"),
            id="a log that is not always synced",
        ),
    ],
)
async def test_other_persistence_does_not_shorten_the_pause(stack, data, args):
    server, address = await used_server(stack, *args)
    pause = await Pause(await warmed(own(address))).after(server.restart, data)
    assert pause.seconds > SHORT


async def test_the_pause_does_not_count_from_the_uptime(stack):
    """On Redis Enterprise that is the age of the database, whatever became of its shards."""
    server, address = await used_server(stack)
    pause = Pause(await warmed(own(address)))
    await pause.after(lambda: (server.restart("whole"), server.set_age(86400)))
    assert pause.seconds > SHORT


@pytest.mark.parametrize("user", [{}, APP], ids=["with INFO", "INFO denied"])
async def test_a_reconnect_is_not_taken_for_a_restart(stack, user):
    _, address = await used_server(stack, user=user, config=WITHOUT_INFO)
    pause = await Pause(await warmed(own(address, **user))).after(address.cut)
    assert not pause.errors


async def test_restart_grace_stands_in_for_the_ttl_in_every_pause(stack):
    server, address = remote_server(stack)
    began = monotonic()
    lock = await warmed(Store(own(address), restart_grace=8), ttl=1)
    assert monotonic() - began > 8
    pause = await Pause(lock).after(server.admin.flushall)
    assert 8 < pause.seconds <= pause_for(8)


async def test_restart_grace_holds_on_this_machine_too(stack):
    store = Store(own(stack.enter_context(Server())), restart_grace=600)
    assert seconds_left(await held_back(store)) > 500


async def test_a_quorum_is_not_ready_before_its_restart_grace(stack):
    clients = [own(stack.enter_context(Server())) for _ in range(3)]
    assert seconds_left(await held_back(Quorum(clients, restart_grace=600))) > 500


async def test_restart_grace_keeps_a_weekly_job_from_running_early(stack):
    _, address = remote_server(stack)
    assert seconds_left(await held_back(Store(own(address), restart_grace=WEEK))) > WEEK - 20


@pytest.mark.parametrize("replicas", [0, 1])
async def test_with_a_number_of_replicas_a_promoted_one_grants_at_once(stack, replicas):
    site = await used(stack, OneAddress(replicas=2))
    lock = await warmed(Store(own(site), replicas=replicas))
    async with lock as lease:  # the record must show that the first pause is over
        await kept(lease)
    site.settle()

    def fail_over_and_rejoin():
        site.address.refuse()
        site.primary().kill()
        site.failover()
        site.rejoin()
        site.settle()
        site.address.heal()

    assert not (await Pause(lock).after(fail_over_and_rejoin)).errors


async def test_a_number_of_replicas_does_not_shorten_the_pause_after_a_restart(stack):
    server, address = await used_server(stack)
    pause = await Pause(await warmed(Store(own(address), replicas=0))).after(server.restart)
    assert pause.seconds > SHORT

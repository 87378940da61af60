"""A restarted server has forgotten its locks, so it grants none until they would have expired."""

import asyncio
import socket
from datetime import timedelta
from time import monotonic

import pytest

from asynclock import Lock, LockUnavailable, Store
from tests.support.actors import cycle
from tests.support.steps import APP, WITHOUT_INFO, join_queue, key_of, lost
from tests.support.waiting import eventually

pytestmark = pytest.mark.server(config=WITHOUT_INFO)


async def restart(server):
    """Returns a time no later than the server's new start."""
    server.kill()
    before = monotonic()
    await asyncio.to_thread(server.start)
    return before


async def up_for(server, seconds):
    await eventually(lambda: server.admin.info("server")["uptime_in_seconds"] > seconds)


@pytest.mark.parametrize("user", [{}, APP], ids=["with INFO", "INFO denied"])
async def test_a_first_connection_to_a_fresh_server_does_not_wait(server, name, user):
    async with Lock(server.client(**user), name, ttl=600, wait=10):
        assert server.admin.exists(key_of(name))


@pytest.mark.parametrize("user", [{}, APP], ids=["with INFO", "INFO denied"])
async def test_a_reconnect_is_not_taken_for_a_restart(server, proxy, name, user):
    lock = Lock(proxy.client(**user), name, ttl=600, wait=10)
    before = await cycle(lock)
    proxy.cut()
    assert await cycle(lock) > before


@pytest.mark.parametrize("user", [{}, APP], ids=["with INFO", "INFO denied"])
async def test_nothing_is_granted_for_one_ttl_after_a_restart(server, name, user):
    for _ in range(50):  # without INFO, the sign of a restart is that client ids begin again
        socket.create_connection((server.host, server.port)).close()
    client = server.client(**user)
    before = await cycle(Lock(client, name))
    started = await restart(server)
    after = await cycle(Lock(client, name, ttl=1.5, wait=20))
    assert monotonic() >= started + 1.5
    assert after > before


async def test_a_shorter_wait_reports_the_restart_and_writes_nothing(server, name):
    lock = Lock(server.client(), name, ttl=600, wait=1)
    await cycle(lock)
    await restart(server)
    with pytest.raises(LockUnavailable, match="restarted"):
        await lock.acquire()
    assert server.admin.dbsize() == 0


async def test_a_waiter_enters_only_after_the_forgotten_holder_has_stopped(server, proxy, name):
    holder = await Lock(proxy.client(), name, ttl=2).acquire()
    waiter = await join_queue(Lock(server.client(), name, ttl=2, wait=20))
    proxy.black_hole()
    await restart(server)
    lease = await waiter
    assert holder.remaining == 0
    assert lease.fence > holder.fence


async def test_a_holder_learns_of_a_restart_and_does_not_retake_the_lock(server, name):
    lease = await Lock(server.client(), name, ttl=600).acquire()
    await restart(server)
    assert "key is gone" in await lost(lease)
    assert not server.admin.exists(key_of(name))


async def test_the_wait_counts_from_the_restart_not_from_its_discovery(server, name):
    client = server.client()
    before = await cycle(Lock(client, name))
    await restart(server)
    await up_for(server, 2)
    assert await cycle(Lock(client, name, ttl=2, wait=0)) > before


async def test_restart_grace_holds_back_a_store_that_never_saw_the_old_server(server, name):
    started = await restart(server)
    await cycle(Lock(Store(server.client(), restart_grace=2), name, ttl=1, wait=20))
    assert monotonic() >= started + 2


async def test_restart_grace_applies_again_after_each_restart(server, name):
    store = Store(server.client(), restart_grace=2)
    await up_for(server, 2)
    await cycle(Lock(store, name, ttl=2, wait=0))
    started = await restart(server)
    await cycle(Lock(store, name, ttl=1, wait=20))
    assert monotonic() >= started + 2


async def test_restart_grace_is_refused_where_the_uptime_is_hidden(server, name):
    with pytest.raises(LockUnavailable, match="INFO"):
        await Lock(Store(server.client(**APP), restart_grace=10), name).acquire()


def test_a_ttl_over_restart_grace_is_an_error(server, name):
    store = Store(server.client(), restart_grace=timedelta(seconds=5))
    Lock(store, name, ttl=5)
    with pytest.raises(ValueError, match="restart_grace"):
        Lock(store, name, ttl=5.1)


@pytest.mark.parametrize(
    ("grace", "error"), [(-1, ValueError), (float("nan"), ValueError), ("10", TypeError)]
)
def test_restart_grace_must_be_a_time(server, grace, error):
    with pytest.raises(error, match="restart_grace"):
        Store(server.client(), restart_grace=grace)


async def test_max_hold_does_not_shorten_the_wait_after_a_restart(server, proxy, name):
    capped = Lock(server.client(), name, ttl=30, max_hold=0.5, wait=2.5)
    await cycle(capped)
    holder = await Lock(proxy.client(), name, ttl=30).acquire()
    proxy.refuse()
    server.restart()
    with pytest.raises(LockUnavailable):
        async with capped:
            assert not holder.remaining, "two holders"

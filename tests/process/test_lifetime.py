"""What a store costs while it runs, and what is left when its loop or its process ends."""

import asyncio
import contextvars
import gc
import signal
import time
import weakref

import pytest

from asynclock import Lock, LockUnavailable, Store
from asynclock._core import timing
from tests.support.actors import LONG, Peer, cycle, library_tasks, soon
from tests.support.programs import fork_workers, hold_in_background, output, program
from tests.support.waiting import eventually, queued
from verify.rig.servers import until

pytestmark = pytest.mark.plain_start


async def test_1000_waiters_get_their_turn_in_order_over_one_pair_of_connections(
    proxy, remote, leftovers
):
    shared = remote()
    async with shared:
        turns = asyncio.gather(*(cycle(shared) for _ in range(1000)))
        await queued(shared, 1000)
        assert len(library_tasks()) <= 3
    fences = await turns
    assert fences == sorted(set(fences))
    await eventually(lambda: proxy.connections <= 4)  # The renewer may have opened its own pair.
    assert not leftovers()


async def test_a_lock_borrows_no_connection_from_the_clients_pool(server, name):
    async with server.client(max_connections=1) as client, Lock(client, name, ttl=LONG):
        pool = client.connection_pool
        assert not pool._available_connections and not pool._in_use_connections
        assert await client.ping()


async def test_the_number_of_keys_is_bounded_however_many_names_are_used(server, redis):
    store = Store(redis, prefix="{one slot}")
    await asyncio.gather(*(cycle(Lock(store, str(n), ttl=LONG)) for n in range(500)))
    assert server.admin.dbsize() == 2  # the slot's fence and the record of the epoch


async def test_the_queue_of_dead_waiters_expires(lock, rival, key, leftovers):
    with Peer() as peer:
        async with rival():
            frozen = peer.start(lock(ttl=1).acquire())
            await queued(rival(), 1)
            peer.freeze()
            await eventually(lambda: leftovers() == [key])
        frozen.cancel()


async def test_a_released_lease_is_not_kept_alive(lock):
    async with lock() as lease:
        reference = weakref.ref(lease)
    del lease
    gc.collect()
    assert reference() is None


async def test_background_tasks_do_not_keep_the_first_callers_context(redis, name):
    class Request:
        pass

    variable, requests = contextvars.ContextVar("request"), weakref.WeakSet()

    async def handle():
        variable.set(Request())
        requests.add(variable.get())
        await cycle(Lock(redis, name))

    await soon(handle())
    await eventually(lambda: gc.collect() is not None and not requests)
    assert library_tasks()


async def test_idle_connections_close_and_open_again_but_the_renewers_stay(
    server, proxy, name, monkeypatch
):
    def subscribers():
        return [each["id"] for each in server.admin.client_list(_type="pubsub")]

    monkeypatch.setattr(timing, "CLOSE_IDLE_AFTER", 0.05)
    monkeypatch.setattr(timing, "LINK_TICK", 0.02)
    async with proxy.client() as client:
        for _ in range(2):
            async with Lock(client, name, ttl=LONG):
                await asyncio.sleep(0.5)
                await eventually(lambda: len(subscribers()) == 1)
                renewers = subscribers()
                await asyncio.sleep(0.3)
                assert subscribers() == renewers
            await eventually(lambda: proxy.connections == 0 and not library_tasks())


async def test_a_closed_store_has_no_connection_and_refuses_until_it_is_entered_again(proxy, name):
    async with proxy.client() as client:
        store = Store(client)
        await cycle(Lock(store, name))
        await store.aclose()
        await store.aclose()
        await eventually(lambda: proxy.connections == 0)
        with pytest.raises(LockUnavailable, match="closed"):
            await cycle(Lock(store, name))
        async with store:
            await cycle(Lock(store, name))


async def test_closing_a_store_does_not_hang_on_a_frozen_server(server, redis, name):
    store = Store(redis)
    lease = await Lock(store, name, ttl=LONG).acquire()
    server.freeze()
    await soon(store.aclose())
    assert lease.remaining == 0
    assert not library_tasks()
    server.thaw()


def test_one_lock_serves_successive_asyncio_runs_and_each_closes_its_sockets(proxy, name):
    lock, fences = Lock(proxy.client(), name), []
    for _ in range(3):
        fences.append(asyncio.run(cycle(lock)))
        until(lambda: proxy.connections == 0)
    assert fences == sorted(set(fences))


async def test_one_lock_serves_two_threads(lock):
    shared = lock()
    with Peer() as peer:
        async with shared as lease:
            other = peer.start(cycle(shared))
            await queued(shared, 1)
        assert await soon(other) > lease.fence


def test_a_lock_used_before_a_fork_works_in_the_parent_and_each_child(server, name, leftovers):
    with program(fork_workers, server.url, name) as parent:
        printed, errors = parent.communicate(timeout=60)
    assert (parent.returncode, errors) == (0, "")
    assert printed.split() == ["locked=True"] * 2 + ["mine=True"] * 2 + [
        "locked=False",
        "mine=True",
    ]
    assert not leftovers()


@pytest.mark.parametrize("ending", ["main returns", "ctrl-c"])
async def test_background_holders_are_released_quietly_at_exit(server, name, leftovers, ending):
    with program(hold_in_background, server.url, name) as child:
        assert await output(child) == "held"
        assert leftovers()
        if ending == "ctrl-c":
            child.send_signal(signal.SIGINT)
            assert await output(child) == "interrupted"
        assert child.communicate(timeout=15) == ("", "")
    assert child.returncode == 0
    assert not leftovers()


async def test_aclose_returns_although_the_store_is_opened_again_meanwhile(redis, name):
    store = Store(redis)
    await cycle(Lock(store, name))
    closing = asyncio.create_task(store.aclose())
    await asyncio.sleep(0)
    async with store, Lock(store, name):
        await soon(closing)


async def test_a_blocked_loop_is_no_outage_for_a_waiter_without_a_limit(redis, name):
    await cycle(Lock(redis, name))
    waiter = asyncio.create_task(cycle(Lock(redis, name, ttl=2)))
    await asyncio.sleep(0)
    time.sleep(2.1)
    assert await soon(waiter)

"""Interleavings of replies, failovers, restarts and groups of claims.

The clients only lend an address to the locks and open no connection, so none needs closing.
"""

import asyncio
import time
from contextlib import ExitStack

import pytest

from asynclock import Lock, LockError, LockUnavailable, MultiLock, Quorum, Store
from tests.faults.steps import cycle, join_queue, key_of, renewed
from tests.support.proxy import Proxy, control
from tests.support.servers import Server
from tests.support.waiting import eventually, queued


class SteppingProxy(Proxy):
    """Lets held replies through bit by bit, on the connection for pushes or that for commands."""

    def _ends(self, pushes):
        return [link.client for link in self._links if link.subscribed == pushes]

    @control
    def held(self, pushes):
        return [data for end in self._ends(pushes) for _, data in end.outbox]

    @control
    def pass_on(self, pushes, chunks=None):
        for end in self._ends(pushes):
            for _ in list(end.outbox)[:chunks]:
                end.transport.write(end.outbox.popleft()[1])


@pytest.fixture
def servers():
    with ExitStack() as stack:
        yield [stack.enter_context(Server()) for _ in range(3)]


@pytest.fixture
def proxies(servers):
    with ExitStack() as stack:
        yield [stack.enter_context(Proxy(server.port)) for server in servers]


async def test_a_slow_reply_is_not_credited_to_a_later_extension(server, name):
    with SteppingProxy(server.port) as proxy:
        holder = await Lock(server.client(), name, ttl=60).acquire()
        waiter = await join_queue(Lock(Store(proxy.client(), replicas=0), name, ttl=8))
        (channel,) = set(server.admin.pubsub_channels()) - {
            "asynclock:wake:" + server.admin.get(key_of(name)).split()[7]
        }

        async def deliver(push):
            await eventually(lambda: push in b"".join(proxy.held(pushes=True)))
            proxy.pass_on(pushes=True)

        # The waiter asks, is told to look again meanwhile, and its grant overtakes the reply.
        await asyncio.sleep(0.1)
        proxy.hold_replies()
        server.admin.publish(channel, f"look {key_of(name)}")
        await deliver(b"look")
        await eventually(lambda: b"\n:" in b"\n" + b"".join(proxy.held(pushes=False)))
        asked, first_reply = time.monotonic(), len(proxy.held(pushes=False))
        server.admin.publish(channel, f"look {key_of(name)}")
        await holder.release()
        await deliver(b"held")

        # Replies trickle in, never so slowly that the link is replaced. Requests stop arriving.
        await asyncio.sleep(asked + 1.4 - time.monotonic())
        proxy.hold_requests()
        proxy.pass_on(pushes=False, chunks=first_reply)
        await asyncio.sleep(asked + 2.9 - time.monotonic())
        proxy.pass_on(pushes=False)
        await asyncio.sleep(0.1)
        life = server.admin.pttl(key_of(name)) / 1000
        remaining = waiter.result().remaining if waiter.done() else 0
        proxy.heal()
        await (await waiter).release()
    assert remaining <= life


async def test_a_holder_that_demands_replicas_leaves_a_deposed_primary(server, proxy, name):
    successor = server.add_replica()
    with Server(config=f"replicaof {successor.host} {successor.port}") as follower:
        await eventually(lambda: follower.admin.info()["master_link_status"] == "up")
        lease = await Lock(Store(proxy.client(), replicas=1), name, ttl=8).acquire()
        successor.admin.replicaof("NO", "ONE")
        proxy.target = successor.port
        await renewed(8, lease)
        await lease.release()


async def test_max_hold_does_not_shorten_the_wait_after_a_restart(server, proxy, name):
    capped = Lock(server.client(), name, ttl=30, max_hold=0.5, wait=2.5)
    await cycle(capped)
    holder = await Lock(proxy.client(), name, ttl=30).acquire()
    proxy.refuse()
    server.restart()
    with pytest.raises(LockUnavailable):
        async with capped:
            assert not holder.remaining, "two holders"


@pytest.mark.parametrize("option", ["stall_grace", "min_hold"])
async def test_a_request_that_lands_late_expires_within_ttl(server, proxy, name, option):
    with Proxy(proxy.port) as front:
        store = Store(front.client())
        other = await Lock(store, "other", ttl=60).acquire()  # keeps the process connected
        proxy.hold_requests()
        front.target = server.port  # the next connection overtakes the first
        sent = front.expect(name.encode())
        attempt = asyncio.create_task(Lock(store, name, ttl=1, **{option: 60}).acquire())
        await sent
        withdrawn = front.expect(name.encode())
        front.cut()
        attempt.cancel()
        await asyncio.wait([attempt])
        await withdrawn
        await Lock(store, name).locked()  # follows the withdrawal on its connection
        landed = proxy.expect(name.encode())
        proxy.release()
        await landed
        await eventually(lambda: not proxy.connections)
        await cycle(Lock(server.client(), name, wait=3))
        await other.release()


async def test_a_release_that_gets_through_only_after_expiry_is_no_loss(server, proxy, name):
    async def heal_after_expiry():
        await eventually(lambda: not server.admin.exists(key_of(name)))
        proxy.heal()

    async with Lock(proxy.client(), name, ttl=0.7, wait=20) as lease:
        proxy.refuse()
        await asyncio.sleep(0.05)  # the closed link is noticed, so the release is not a resend
        healing = asyncio.create_task(heal_after_expiry())
        lease.check()
    await healing


async def test_a_quorum_with_slow_round_trips_grants_after_a_wait(servers, proxies, name):
    holder = await Lock(Quorum([s.client() for s in servers], restart_grace=None), name).acquire()
    slow = Quorum([proxy.client() for proxy in proxies], restart_grace=None)
    await cycle(Lock(slow, "other"))
    for proxy in proxies:
        proxy.delay(0.15)
    waiter = asyncio.create_task(cycle(Lock(slow, name, wait=8)))
    await asyncio.sleep(1.2)  # outlasts the second that a first attempt gets
    await holder.release()
    assert await waiter > holder.fence


async def test_a_server_that_grants_as_the_quorum_is_lost_is_not_renewed(servers, proxies, name):
    late, ttl = servers[2], 3
    proxies[2].hold_requests()
    quorum = Quorum([proxy.client() for proxy in proxies], restart_grace=None)
    lease = await Lock(quorum, name, ttl=ttl).acquire()
    late.admin.client_pause(20_000, all=False)
    await asyncio.sleep(0.3)  # so that the late grant outlives the majority's
    asked = proxies[2].expect(name.encode())
    proxies[2].release()
    await asked
    late.admin.client_unpause()
    time.sleep(lease.remaining + 0.01)
    await lease.wait_lost()
    await eventually(lambda: not late.admin.exists(key_of(name)), timeout=2 * ttl)


async def test_closing_the_store_under_a_waiting_multilock_leaves_no_min_hold(server):
    store, rival = Store(server.client()), Lock(server.client(), "b")
    async with rival:
        waiter = asyncio.create_task(MultiLock(store, ["a", "b"], min_hold=60).acquire())
        await queued(rival, 1)
        await store.aclose()
        with pytest.raises(LockError):
            await waiter
    assert not server.admin.exists(key_of("a"))


async def multilock_after_waiting(server, seconds, **options):
    rival = Lock(server.client(), "b")
    async with rival:
        waiter = asyncio.create_task(MultiLock(server.client(), ["a", "b"], **options).acquire())
        await queued(rival, 1)
        await asyncio.sleep(seconds)
    return await waiter


async def test_the_min_hold_of_a_multilock_counts_from_its_grant_for_every_name(server):
    lease = await multilock_after_waiting(server, 1.5, min_hold=30)
    await lease.release()
    first, last = (server.admin.pexpiretime(key_of(name)) for name in "ab")
    assert first > last - 1000


async def test_the_max_hold_of_a_multilock_is_not_spent_on_waiting(server):
    lease = await multilock_after_waiting(server, 1.5, ttl=30, max_hold=30)
    first, last = (server.admin.pexpiretime(key_of(name)) for name in "ab")
    await lease.release()
    assert first > last - 1000

"""Rare orders of replies, pushes, timers and cancels, on one server with no replicas."""

import asyncio
import time
from math import inf
from time import monotonic

import pytest

from asynclock import Lock, LockLost, MultiLock, Store
from asynclock._watchdog import round_up
from tests.support import proxy as proxies
from tests.support.actors import LONG, Peer, Visitor, cycle, interrupted, line_up, soon
from tests.support.observing import calls, margin, no_stray_errors  # noqa: F401
from tests.support.waiting import eventually, queued


@pytest.fixture
async def remote(proxy, name):
    """A store behind the proxy, with its connections open."""
    async with proxy.client() as client, Store(client, replicas=0) as store:
        await cycle(Lock(store, name))
        yield store
        proxy.heal()


@pytest.fixture
def pass_replies(proxy, remote, monkeypatch):
    """Lets through the replies that Redis sent up to a given time. Pushes always pass."""
    is_held, limit = proxies._Link._is_held, inf

    def holds(link, end, data):
        is_reply = end is link.client and not link.subscribed
        return (is_reply and end.outbox[0][0] > limit) or is_held(link, end, data)

    def up_to(moment):
        nonlocal limit
        limit = moment
        proxy.delay(0)  # any control delivers what may pass

    monkeypatch.setattr(proxies._Link, "_is_held", holds)
    yield up_to
    up_to(inf)


async def test_a_reply_is_never_counted_from_the_sending_of_a_later_renewal(
    server, redis, proxy, remote, pass_replies, name
):
    ttl, key, admin = 9, f"asynclock:{name}", server.admin
    (channel,) = admin.pubsub_channels()
    holder = await Lock(redis, name, ttl=LONG).acquire()
    waiter = asyncio.create_task(Lock(remote, name, ttl=ttl).acquire())
    await queued(Lock(redis, name), 1)
    await Lock(remote, name).locked()  # by now it has read that it is queued

    # The waiter asks again, is told to look once more, and is granted before the reply.
    began, scripts = monotonic(), calls(admin)
    pass_replies(began)
    admin.publish(channel, f"look {key}")
    await eventually(lambda: calls(admin) > scripts)
    await asyncio.sleep(0.2)
    answered = monotonic()
    admin.publish(channel, f"look {key}")
    await holder.release()
    await asyncio.sleep(began + ttl / 6 - monotonic())

    # No further request arrives. The replies do, each before the silence would end the link.
    proxy.hold_requests()
    pass_replies(answered)
    await asyncio.sleep(began + ttl * 0.36 - monotonic())
    pass_replies(inf)
    lease = await soon(waiter)
    await asyncio.sleep(0.3)
    assert margin(lease, admin, key) > 0


@pytest.mark.parametrize("step", [0.005, 0.05, 0.1])
def test_a_tick_on_the_grid_is_not_rescheduled_for_the_same_instant(step):
    """The watchdog would tick it again without reading the clock, and never yield."""
    instants = [milliseconds / 1000 for milliseconds in range(3_000_000, 3_010_000)]
    assert [now for now in instants if round_up(now, step) <= now] == []


async def test_a_blocked_loop_is_no_outage_for_a_waiter_without_a_limit(redis, name):
    await cycle(Lock(redis, name))
    waiter = asyncio.create_task(cycle(Lock(redis, name, ttl=2)))
    await asyncio.sleep(0)
    time.sleep(2.1)
    assert await soon(waiter)


async def test_work_that_finished_in_time_is_no_loss_when_its_release_lands_late(redis, name):
    lock = Lock(redis, name, ttl=2)
    async with lock as lease:
        busy = asyncio.create_task(lock.locked())  # so the release waits for the next tick
        await asyncio.sleep(0)
        asyncio.get_running_loop().call_soon(time.sleep, 2.1)
        lease.check()
    await busy


async def test_the_loss_of_an_outer_lock_does_not_replace_the_exception_of_the_body(redis, name):
    with pytest.raises(ValueError, match="from the body"):
        async with Lock(redis, name, ttl=2), Lock(redis, f"{name}:inner", ttl=2):
            time.sleep(2)
            raise ValueError("from the body")


async def test_a_slow_release_of_an_inner_lock_does_not_use_up_the_time_for_cleanup(
    redis, proxy, remote, name
):
    outer, rolled_back = Lock(redis, name, ttl=LONG), False
    with pytest.raises(LockLost):
        async with outer:
            try:
                async with Lock(remote, f"{name}:inner", ttl=LONG):
                    proxy.delay(0.42)
                    revoking = asyncio.create_task(outer.revoke())
                    await interrupted()
            finally:
                await asyncio.sleep(0.25)
                rolled_back = True
    await revoking
    assert rolled_back


@pytest.fixture
async def doomed(server, redis, name):
    """A long hold, and behind it a frozen waiter with a short ttl. Yields the hold."""

    async def wait():
        async with server.client() as client:
            await Lock(client, name, ttl=4).acquire()

    holder = await Lock(redis, name, ttl=LONG).acquire()
    with Peer() as peer:
        waiting = peer.start(wait())
        await queued(Lock(redis, name), 1)
        peer.freeze()
        yield holder
        waiting.cancel()


async def test_a_dead_holder_is_noticed_when_the_push_to_look_overtakes_the_first_reply(
    redis, remote, pass_replies, doomed, name
):
    pass_replies(monotonic())
    waiter = Visitor(Lock(remote, name, ttl=LONG))
    await queued(Lock(redis, name), 2)
    await doomed.release()
    await asyncio.sleep(0.2)
    pass_replies(inf)
    await waiter.leave()


async def test_a_dead_holder_is_noticed_after_another_waiter_left_with_its_reply_unread(
    redis, remote, doomed, name
):
    (waiter,) = await line_up(Lock(remote, name, ttl=LONG))
    passer_by = Visitor(Lock(remote, name, ttl=1))
    await asyncio.sleep(0)
    await passer_by.cancel()
    await queued(Lock(remote, name), 2)
    await doomed.release()
    await waiter.leave()


async def test_revoking_a_multilock_spares_the_waiter_that_follows_it(redis, name):
    names = [f"{name}:{number:02}" for number in range(20)]
    multi = MultiLock(redis, names, ttl=LONG)
    holder = await Visitor(multi).inside()
    (waiter,) = await line_up(Lock(redis, names[-1], ttl=LONG))
    assert await multi.revoke()
    with pytest.raises(LockLost):
        await soon(holder.task)
    await waiter.leave()


async def test_a_multilock_that_still_waits_frees_a_revoked_name_at_once(redis, name):
    first, second = (Lock(redis, f"{name}:{number}", ttl=LONG) for number in (1, 2))
    async with second:
        multi = Visitor(MultiLock(redis, [first.name, second.name], ttl=LONG))
        await queued(second, 1)
        (waiter,) = await line_up(first)
        assert await first.revoke()
        await waiter.leave()
    await multi.leave()


async def test_aclose_returns_although_the_store_is_opened_again_meanwhile(redis, name):
    store = Store(redis)
    await cycle(Lock(store, name))
    closing = asyncio.create_task(store.aclose())
    await asyncio.sleep(0)
    async with store, Lock(store, name):
        await soon(closing)

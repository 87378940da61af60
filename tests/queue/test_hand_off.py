"""Passing the lock on, with pushes that are early, late or lost."""

import asyncio

import pytest

from asynclock import Lock, Store
from tests.support.actors import LONG, Peer, Visitor, line_up, soon
from tests.support.observing import margin
from tests.support.programs import hold_and_wait, output, program
from tests.support.waiting import queued


@pytest.fixture
async def trusting(proxy):
    """A store behind the proxy that needs no replica, and so may enter on a push alone."""
    async with proxy.client() as client:
        yield Store(client, replicas=0, restart_grace=0)


async def test_a_release_while_a_waiter_subscribes_is_not_missed(proxy, name, rival):
    async with proxy.client() as client:
        async with rival():
            subscribing = proxy.expect(b"SUBSCRIBE")
            waiter = Visitor(Lock(Store(client, restart_grace=0), name, ttl=LONG))
            await subscribing
            proxy.hold_replies()
        proxy.release()
        await waiter.leave()


async def test_a_release_before_a_waiter_hears_that_it_queued_is_not_missed(proxy, remote, rival):
    async with rival():
        proxy.hold_replies()
        waiter = Visitor(remote())
        await queued(rival(), 1)
    proxy.release()
    await waiter.leave()


async def test_a_push_lost_with_its_connection_is_made_good(proxy, remote, rival):
    async with rival():
        (waiter,) = await line_up(remote())
        proxy.hold_pushes()
    proxy.cut()
    proxy.heal()
    await waiter.leave()


async def test_a_push_that_never_comes_is_made_good_by_the_next_renewal(proxy, remote, rival):
    async with rival():
        (waiter,) = await line_up(remote(ttl=3))
        proxy.hold_pushes()
    await waiter.leave()


async def test_a_hand_off_needs_no_further_round_trip(proxy, name, trusting, rival):
    async with rival():
        (waiter,) = await line_up(Lock(trusting, name, ttl=LONG))
        proxy.hold_requests()
    await waiter.inside()
    proxy.release()
    await waiter.leave()


async def test_a_pushed_grant_counts_from_the_waiters_last_request(
    server, name, key, trusting, rival
):
    async with rival():
        (waiter,) = await line_up(Lock(trusting, name, ttl=LONG))
        await asyncio.sleep(0.3)
    await waiter.inside()
    assert margin(waiter.lease, server.admin, key) >= LONG / 10
    await waiter.leave()


async def test_a_waiter_that_wakes_to_the_push_of_an_expired_grant_stays_out(name, redis, rival):
    with Peer() as peer:
        async with rival():
            late = peer.start(Lock(Store(redis, replicas=0), name, ttl=1.5).acquire())
            await queued(rival(), 1)
            (other,) = await line_up(rival())
            peer.freeze()
        await other.inside()
        peer.thaw()
        await queued(rival(), 1)
        assert not late.done()
        await other.leave()
        assert (await soon(late)).fence > other.lease.fence


async def test_a_push_delayed_until_another_has_the_lock_lets_nobody_in(
    server, proxy, name, key, trusting, rival
):
    async with rival():
        late, other = await line_up(Lock(trusting, name, ttl=9), rival())
        proxy.hold_pushes()
    server.admin.pexpire(key, 0)  # the grant that the held push announces
    newcomer = Visitor(rival())
    await other.inside()
    await queued(rival(), 2)  # the late waiter has renewed, so its deadline would be a fresh one
    proxy.release()
    await asyncio.sleep(0.3)
    assert not late.entered
    await asyncio.gather(other.leave(), newcomer.leave(), late.leave())


async def test_the_second_waiter_enters_when_the_holder_and_the_first_die_together(
    server, name, lock
):
    with program(hold_and_wait, server.url, name, 2) as doomed:
        assert await output(doomed) == "held"
        await queued(lock(), 1)
        (waiter,) = await line_up(lock())
    await waiter.leave()

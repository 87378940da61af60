"""Requests and replies that are lost or late, and outages while waiting."""

import asyncio
import time

import pytest

from asynclock import Lock, LockUnavailable
from tests.support.actors import LONG, Visitor, cycle, line_up, soon
from tests.support.observing import calls, warned
from tests.support.waiting import eventually


async def test_an_acquire_whose_reply_is_dropped_does_not_wait_on_itself(proxy, remote, leftovers):
    dropped = proxy.drop_reply(b"EVALSHA")
    await soon(cycle(remote(wait=15)))
    assert dropped.done()
    assert not leftovers()


async def test_a_release_whose_reply_is_dropped_is_no_loss(proxy, remote, leftovers, caplog):
    async with remote():
        dropped = proxy.drop_reply(b"EVALSHA")
    await dropped
    assert not leftovers()
    assert not warned(caplog, "lost")


async def test_a_resent_release_leaves_the_next_holder_alone(proxy, remote, rival):
    async with remote():
        (waiter,) = await line_up(rival())
        dropped = proxy.drop_reply(b"EVALSHA")
    await dropped
    await remote().inspect()  # behind the resend, on its connection
    await waiter.leave()


async def test_a_waiter_whose_reply_is_dropped_queues_once(proxy, remote, rival, leftovers):
    async with rival():
        dropped = proxy.drop_reply(b"EVALSHA")
        waiter = Visitor(remote())
        await dropped
        assert len((await remote().inspect()).waiters) == 1
    await waiter.leave()
    assert not leftovers()


async def test_a_cancelled_acquire_that_lands_late_is_withdrawn(server, proxy, remote, leftovers):
    proxy.hold_requests()
    before, visitor = calls(server.admin), Visitor(remote())
    await asyncio.sleep(0.01)
    await visitor.cancel()
    proxy.release()
    await eventually(lambda: calls(server.admin) > before and not leftovers())


async def test_a_release_that_cannot_reach_redis_is_logged_and_made_good(
    proxy, remote, leftovers, caplog
):
    async with remote():
        proxy.refuse()
    assert len(warned(caplog, "not released")) == 1
    assert leftovers()
    proxy.heal()
    await eventually(lambda: not leftovers())


async def test_wait_covers_a_server_that_accepts_and_never_answers(proxy, name):
    proxy.black_hole()
    async with proxy.client() as client:
        with pytest.raises(LockUnavailable, match="in time"):
            await soon(Lock(client, name, ttl=LONG, wait=0.2).acquire())


async def test_the_first_attempt_gets_longer_than_wait(proxy, remote):
    proxy.delay(0.05)
    await cycle(remote(wait=0))


async def test_a_waiter_without_a_limit_gives_up_after_an_outage_longer_than_ttl(
    proxy, remote, rival
):
    async with rival():
        (waiter,) = await line_up(remote(ttl=1.5))
        began = time.monotonic()
        proxy.refuse()
        with pytest.raises(LockUnavailable, match="cannot reach"):
            await waiter.inside()
        assert time.monotonic() - began > 1


async def test_a_waiter_rides_out_a_short_outage_in_its_place(proxy, remote, rival):
    async with rival():
        first, second = await line_up(remote(), rival())
        proxy.refuse()
        await asyncio.sleep(0.3)
        returned = proxy.expect(b"EVALSHA")
        proxy.heal()
        await returned
    await first.inside()
    assert not second.entered
    await asyncio.gather(first.leave(), second.leave())


async def test_an_outage_during_the_wait_is_not_reported_as_busy(proxy, remote, rival):
    async with rival():
        (waiter,) = await line_up(remote(wait=2))
        proxy.black_hole()
        with pytest.raises(LockUnavailable):
            await waiter.inside()

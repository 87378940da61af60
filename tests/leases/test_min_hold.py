"""min_hold: a job that runs once a tick, whichever replica gets there first."""

import asyncio
from contextlib import suppress
from time import monotonic

import pytest
from redis.asyncio import Redis

from asynclock import Lock, LockTimeout, Store
from tests.support.actors import LONG, Peer, Visitor, cycle, line_up, soon
from tests.support.observing import expires_at
from tests.support.waiting import eventually


async def test_three_replicas_with_skewed_timers_run_a_tick_once(redis, name):
    runs = []

    async def replica(skew):
        await asyncio.sleep(skew)
        with suppress(LockTimeout):
            async with Lock(Store(redis), name, wait=0, min_hold=30):
                runs.append(skew)

    await soon(asyncio.gather(*map(replica, (0, 0.1, 0.2))))
    assert len(runs) == 1


async def test_it_is_set_at_the_grant_and_neither_renewal_nor_release_moves_it(server, key, lock):
    async with lock(ttl=2, min_hold=30) as lease:
        expiry, first_deadline = expires_at(server.admin, key), monotonic() + lease.remaining
        assert 20 < server.admin.ttl(key) <= 30
        await eventually(lambda: monotonic() + lease.remaining > first_deadline + 0.3)
        assert expires_at(server.admin, key) == expiry
    assert expires_at(server.admin, key) == expiry
    assert lease.remaining == 0
    assert [holder.state for holder in (await lock().inspect()).holders] == ["released"]


async def test_it_outlasts_a_stall_and_a_shorter_ttl(lock):
    with Peer() as peer:
        await peer.start(lock(ttl=0.5, min_hold=LONG).acquire())
        peer.freeze()
        with pytest.raises(LockTimeout):
            await lock(wait=0.8).acquire()
    assert await lock().locked()


async def test_a_waiter_enters_when_it_is_over_and_not_at_the_holders_ttl(lock, rival):
    first = await cycle(lock(min_hold=0.5))
    assert await soon(cycle(rival())) - first >= 499_000  # fences are the server's microseconds


async def test_it_counts_from_a_hand_off_too(server, key, lock, rival):
    async with rival():
        (waiter,) = await line_up(lock(ttl=5, min_hold=LONG))
    await waiter.leave()
    assert server.admin.ttl(key) > 60


async def test_a_block_that_outlasts_it_frees_the_name_at_the_exit(lock, leftovers):
    async with lock(min_hold=0.05):
        await asyncio.sleep(0.06)
    assert not leftovers()


async def test_a_grant_that_was_never_used_does_not_keep_the_name(proxy, remote, leftovers):
    proxy.hold_replies()
    visitor = Visitor(remote(min_hold=LONG))
    await eventually(leftovers)
    await visitor.cancel()
    await eventually(lambda: not leftovers())
    proxy.release()


async def test_revoke_ends_it(lock):
    await cycle(lock(min_hold=LONG))
    assert await lock().revoke()
    await cycle(lock(wait=0))


def test_it_may_not_exceed_max_hold():
    with pytest.raises(ValueError, match=r"min_hold.*max_hold"):
        Lock(Redis(), "name", min_hold=2, max_hold=1)

"""MultiLock: all names or none."""

import asyncio
import itertools
import sys

import pytest
from redis.asyncio import Redis

from asynclock import Lock, LockError, LockLost, LockTimeout, MultiLock, Store
from tests.support.actors import LONG, Visitor, cycle, interrupted, line_up, soon
from tests.support.observing import expires_at
from tests.support.steps import key_of
from tests.support.waiting import eventually, queued


@pytest.fixture
def taken(server):
    return lambda: "".join(name for name in "abc" if server.admin.exists(f"asynclock:{name}"))


@pytest.mark.parametrize(
    ("names", "error"), [([], ValueError), ("ab", TypeError), (b"ab", TypeError), (None, TypeError)]
)
def test_an_empty_list_or_a_bare_string_is_refused(names, error):
    with pytest.raises(error, match="names"):
        MultiLock(Redis(), names)


async def test_duplicates_collapse(redis, taken):
    async with MultiLock(redis, iter("baba"), wait=0) as lease:
        assert (taken(), list(lease.fences)) == ("ab", ["a", "b"])
    assert taken() == ""


async def test_each_fence_lies_between_the_earlier_and_later_ones_of_its_name(server, redis):
    await cycle(Lock(redis, "a"))
    (fence_key,) = server.admin.keys("*fence")
    server.admin.incrby(fence_key, 3600 * 10**6)  # as on a shard whose clock is ahead
    before = {name: await cycle(Lock(redis, name)) for name in "ab"}
    async with MultiLock(redis, ["a", "b"]) as lease:
        fences = lease.fences
    for name in "ab":
        assert before[name] < fences[name] < await cycle(Lock(redis, name))


async def test_it_holds_the_earlier_names_while_it_waits_and_frees_them_on_a_cancel(redis, taken):
    middle = Lock(redis, "b", ttl=LONG)
    async with middle:
        (waiter,) = await line_up(MultiLock(redis, ["c", "b", "a"], ttl=LONG), at=middle)
        assert taken() == "ab"
        await waiter.cancel()
        await eventually(lambda: taken() == "b")


async def test_wait_covers_the_whole(redis, taken):
    first, second = [await Lock(redis, name, ttl=LONG).acquire() for name in "ab"]
    (waiter,) = await line_up(MultiLock(redis, ["a", "b"], wait=2), at=Lock(redis, "a"))
    await asyncio.sleep(1.2)
    await first.release()
    await asyncio.sleep(1.4)  # over `wait` in all, and under it for each name
    await second.release()
    with pytest.raises(LockTimeout):
        await waiter.inside()
    assert taken() == ""


@pytest.mark.parametrize("lost", "abc")
async def test_losing_one_name_cancels_the_block_and_frees_the_rest(redis, taken, lost):
    with pytest.raises(LockLost, match="revoked"):
        async with MultiLock(redis, list("abc"), ttl=LONG):
            await Lock(redis, lost).revoke()
            await interrupted()
    await eventually(lambda: taken() == "")


async def test_a_name_lost_while_it_waits_for_the_next_is_taken_again_before_it_enters(redis):
    first, second = Lock(redis, "a", ttl=LONG), Lock(redis, "b", ttl=LONG)
    async with second:
        (waiter,) = await line_up(MultiLock(redis, ["a", "b"], ttl=LONG), at=second)
        await first.revoke()
    await waiter.inside()
    assert [holder.state for holder in (await first.inspect()).holders] == ["held"]
    await waiter.leave()


async def test_a_name_that_is_no_lock_frees_the_earlier_ones(server, redis, taken):
    server.admin.rpush("asynclock:b", "data")
    with pytest.raises(ValueError, match="another type"):
        await MultiLock(redis, ["a", "b"], ttl=LONG).acquire()
    await eventually(lambda: taken() == "b")


async def test_a_reentrant_lock_nests_inside_a_multilock_but_cannot_add_names(redis, taken):
    async with MultiLock(redis, ["a", "b"]) as lease:
        assert await cycle(Lock(redis, "b", reentrant=True)) == lease.fences["b"]
        with pytest.raises(RuntimeError, match="wait on itself"):
            await cycle(MultiLock(redis, ["b", "c"], reentrant=True))
        assert taken() == "ab"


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
    first, last = (expires_at(server.admin, key_of(name)) for name in "ab")
    assert first > last - 1000


async def test_the_max_hold_of_a_multilock_is_not_spent_on_waiting(server):
    lease = await multilock_after_waiting(server, 1.5, ttl=30, max_hold=30)
    first, last = (expires_at(server.admin, key_of(name)) for name in "ab")
    await lease.release()
    assert first > last - 1000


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


def test_more_than_10000_names_are_refused_without_reading_the_rest():
    with pytest.raises(ValueError, match="at most 10,000 names"):
        MultiLock(Redis(), map(str, itertools.count()))


async def test_10000_names_are_held_and_its_messages_stay_short(redis, caplog):
    lock = MultiLock(redis, map(str, range(10_000)), ttl=LONG)
    with pytest.raises(LockLost) as caught:
        async with lock as lease:
            assert len(lease.fences) == 10_000
            await Lock(redis, "9999").revoke()
            await interrupted()
    texts = [str(caught.value), repr(lock), repr(lease), *caplog.messages]
    assert max(map(len, texts)) < 400


async def test_its_work_grows_in_step_with_its_names(redis):
    async def calls_for(size):
        calls = itertools.count()
        sys.setprofile(lambda *_: next(calls))
        try:
            await cycle(MultiLock(redis, map(str, range(size)), ttl=LONG))
        finally:
            sys.setprofile(None)
        return next(calls)

    await calls_for(2)
    assert await calls_for(1000) < 12 * await calls_for(100)

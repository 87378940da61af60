"""MultiLock: all names or none."""

import asyncio

import pytest
from redis.asyncio import Redis

from asynclock import Lock, LockLost, LockTimeout, MultiLock
from tests.support.actors import LONG, cycle, interrupted, line_up
from tests.support.waiting import eventually


@pytest.fixture
def held(server):
    return lambda: "".join(name for name in "abc" if server.admin.exists(f"asynclock:{name}"))


@pytest.mark.parametrize(
    ("names", "error"), [([], ValueError), ("ab", TypeError), (b"ab", TypeError), (None, TypeError)]
)
def test_an_empty_list_or_a_bare_string_is_refused(names, error):
    with pytest.raises(error, match="names"):
        MultiLock(Redis(), names)


async def test_duplicates_collapse(redis, held):
    async with MultiLock(redis, iter("baba"), wait=0) as lease:
        assert (held(), list(lease.fences)) == ("ab", ["a", "b"])
    assert held() == ""


async def test_each_fence_lies_between_the_earlier_and_later_ones_of_its_name(server, redis):
    await cycle(Lock(redis, "a"))
    (fence_key,) = server.admin.keys()
    server.admin.incrby(fence_key, 3600 * 10**6)  # as on a shard whose clock is ahead
    before = {name: await cycle(Lock(redis, name)) for name in "ab"}
    async with MultiLock(redis, ["a", "b"]) as lease:
        fences = lease.fences
    for name in "ab":
        assert before[name] < fences[name] < await cycle(Lock(redis, name))


async def test_it_holds_the_earlier_names_while_it_waits_and_frees_them_on_a_cancel(redis, held):
    middle = Lock(redis, "b", ttl=LONG)
    async with middle:
        (waiter,) = await line_up(MultiLock(redis, ["c", "b", "a"], ttl=LONG), at=middle)
        assert held() == "ab"
        await waiter.cancel()
        await eventually(lambda: held() == "b")


async def test_wait_covers_the_whole(redis, held):
    first, second = [await Lock(redis, name, ttl=LONG).acquire() for name in "ab"]
    (waiter,) = await line_up(MultiLock(redis, ["a", "b"], wait=2), at=Lock(redis, "a"))
    await asyncio.sleep(1.2)
    await first.release()
    await asyncio.sleep(1.4)  # over `wait` in all, and under it for each name
    await second.release()
    with pytest.raises(LockTimeout):
        await waiter.inside()
    assert held() == ""


@pytest.mark.parametrize("lost", "abc")
async def test_losing_one_name_cancels_the_block_and_frees_the_rest(redis, held, lost):
    with pytest.raises(LockLost, match="revoked"):
        async with MultiLock(redis, list("abc"), ttl=LONG):
            await Lock(redis, lost).revoke()
            await interrupted()
    await eventually(lambda: held() == "")


async def test_a_name_lost_while_it_waits_for_the_next_is_taken_again_before_it_enters(redis):
    first, second = Lock(redis, "a", ttl=LONG), Lock(redis, "b", ttl=LONG)
    async with second:
        (waiter,) = await line_up(MultiLock(redis, ["a", "b"], ttl=LONG), at=second)
        await first.revoke()
    await waiter.inside()
    assert [holder.state for holder in (await first.inspect()).holders] == ["held"]
    await waiter.leave()


async def test_a_name_that_is_no_lock_frees_the_earlier_ones(server, redis, held):
    server.admin.rpush("asynclock:b", "data")
    with pytest.raises(ValueError, match="another type"):
        await MultiLock(redis, ["a", "b"], ttl=LONG).acquire()
    await eventually(lambda: held() == "b")


async def test_a_reentrant_lock_nests_inside_a_multilock_but_cannot_add_names(redis, held):
    async with MultiLock(redis, ["a", "b"]) as lease:
        assert await cycle(Lock(redis, "b", reentrant=True)) == lease.fences["b"]
        with pytest.raises(RuntimeError, match="wait on itself"):
            await cycle(MultiLock(redis, ["b", "c"], reentrant=True))
        assert held() == "ab"

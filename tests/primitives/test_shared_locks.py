"""Semaphore and RWLock, and one name used as two kinds."""

import asyncio
from itertools import permutations

import pytest
from redis.asyncio import Redis

from asynclock import Lock, LockLost, LockTimeout, Quorum, RWLock, Semaphore, Store
from tests.support.actors import LONG, Peer, Visitor, cycle, line_up, soon
from tests.support.waiting import queued


@pytest.fixture
def rw(redis, name):
    return RWLock(redis, name, ttl=LONG)


@pytest.mark.parametrize(
    ("limit", "error"), [(0, ValueError), (-1, ValueError), (1.5, TypeError), (True, TypeError)]
)
def test_a_bad_limit_is_refused(limit, error):
    with pytest.raises(error, match="limit"):
        Semaphore(Redis(), "name", limit)


def test_a_quorum_serves_neither():
    quorum = Quorum([Redis(port=port) for port in (1, 2, 3)])
    with pytest.raises(TypeError, match=r"Semaphore cannot run on a Quorum: \w"):
        Semaphore(quorum, "name", 2)
    with pytest.raises(TypeError, match=r"RWLock cannot run on a Quorum: \w"):
        RWLock(quorum, "name")


async def test_a_crowd_fills_a_semaphore_and_never_exceeds_it(redis, name):
    inside, crowds, full = set(), [], asyncio.Event()

    async def work(store):
        async with Semaphore(store, name, 4, ttl=LONG) as lease:
            inside.add(lease)
            crowds.append(len(inside))
            if len(inside) == 4:
                full.set()
            await full.wait()
            await asyncio.sleep(0.002)
            inside.remove(lease)

    await soon(asyncio.gather(*map(work, [Store(redis) for _ in range(3)] * 20)))
    assert max(crowds) == 4


async def test_a_dead_holders_permit_comes_back_while_the_others_are_kept(redis, name):
    semaphore = Semaphore(redis, name, 2, ttl=LONG)
    with Peer() as peer:
        async with semaphore:
            dead = await peer.start(Semaphore(redis, name, 2, ttl=1).acquire())
            peer.freeze()
            heir = await Visitor(semaphore).inside()
            assert dead.remaining == 0
            assert len((await semaphore.inspect()).holders) == 2
            await heir.leave()


async def test_a_short_permit_does_not_shorten_the_key_of_a_long_one(server, redis, name, key):
    async with Semaphore(redis, name, 2, ttl=LONG), Semaphore(redis, name, 2, ttl=5):
        assert server.admin.ttl(key) > 60


async def test_a_task_may_take_several_permits_but_not_wait_for_its_own(redis, name):
    semaphore = Semaphore(redis, name, 2, ttl=LONG)
    async with semaphore, semaphore:
        with pytest.raises(RuntimeError, match="wait on itself"):
            await semaphore.acquire()


KINDS = {
    "a Lock": Lock,
    "an RWLock": lambda redis, name: RWLock(redis, name).read(),
    "a Semaphore": lambda redis, name: Semaphore(redis, name, 2),
}


@pytest.mark.parametrize(
    ("first", "second"), [pair for pair in permutations(KINDS, 2) if "a Semaphore" in pair]
)
async def test_a_name_in_use_as_another_kind_is_refused_and_harms_neither(
    redis, name, key, leftovers, first, second
):
    async with KINDS[first](redis, name):
        with pytest.raises(ValueError, match=f"in use as .*{first}"):
            await soon(cycle(KINDS[second](redis, name)))
        assert leftovers() == [key]
    await soon(cycle(KINDS[second](redis, name)))


async def test_a_lock_and_either_side_of_the_same_name_exclude_each_other(lock, rw):
    for side in (rw.read(), rw.write()):
        async with lock():
            (waiter,) = await line_up(side)
        await waiter.inside()
        with pytest.raises(LockTimeout):
            await lock(wait=0).acquire()
        await waiter.leave()


async def test_a_waiting_writer_holds_back_new_readers_until_it_gives_up(rw):
    async with rw.read():
        writer, reader = await line_up(rw.write(), rw.read())
        await writer.cancel()
        await reader.leave()


async def test_a_dead_writer_in_the_queue_holds_back_readers_only_for_its_ttl(redis, name, rw):
    with Peer() as peer:
        async with rw.read():
            frozen = peer.start(Lock(redis, name, ttl=1).acquire())
            await queued(rw, 1)
            peer.freeze()
            await Visitor(rw.read()).leave()
        frozen.cancel()


@pytest.mark.parametrize("reentrant", [False, True])
async def test_an_upgrade_raises_and_keeps_the_read(redis, name, reentrant):
    rw = RWLock(redis, name, reentrant=reentrant)
    async with rw.read() as lease:
        with pytest.raises(RuntimeError, match="wait on itself"):
            await cycle(rw.write())
        lease.check()


async def test_a_read_inside_a_read_enters_unless_a_writer_waits_between_them(rw):
    async with rw.read():
        await cycle(rw.read())
        (writer,) = await line_up(rw.write())
        with pytest.raises(RuntimeError, match="wait on itself"):
            await cycle(rw.read())
    await writer.leave()


async def test_a_reentrant_writer_may_read(redis, name):
    rw = RWLock(redis, name, reentrant=True)
    async with rw.write() as lease:
        assert await cycle(rw.read()) == lease.fence
        lease.check()


async def test_revoke_cancels_every_reader(rw):
    readers = [await Visitor(rw.read()).inside() for _ in range(3)]
    (writer,) = await line_up(rw.write())
    assert await rw.revoke()
    for reader in readers:
        with pytest.raises(LockLost, match="revoked"):
            await soon(reader.task)
    await writer.leave()
    assert not await rw.locked()

"""Promises 1, 6 and 10: exclusion, fences, and plain neighbours."""

import asyncio

import pytest

from asynclock import LockLost, LockTimeout
from tests.support.actors import Visitor, cycle, soon
from tests.support.waiting import eventually


async def test_a_holder_keeps_its_rival_out_until_it_leaves(contest):
    lock = contest.subject()
    assert not await lock.locked()
    async with lock as lease:
        assert await lock.locked()
        with pytest.raises(LockTimeout):
            await contest.rival(wait=0).acquire()
        lease.check()
    with pytest.raises(LockLost, match="released"):
        lease.check()
    assert not await lock.locked()
    await cycle(contest.rival(wait=0))


async def test_conflicting_leases_are_never_valid_together(contest):
    subjects, rivals = [], []

    async def work(lock, ours, theirs):
        for _ in range(3):
            async with lock as lease:
                ours.append(lease)
                for _ in range(2):
                    lease.check()
                    assert not any(other.remaining for other in theirs)
                    await asyncio.sleep(0.001)

    sides = [(contest.subject(), subjects, rivals), (contest.rival(), rivals, subjects)]
    await asyncio.gather(*(work(*side) for side in sides * 3))
    assert len({lease.fence for lease in subjects + rivals}) == 18


async def test_a_stale_release_leaves_the_next_holder_alone(contest):
    stale = await contest.subject().acquire()
    await contest.delete_keys(stale)
    async with contest.rival(wait=15):
        with pytest.raises(LockLost):
            await stale.release()
        with pytest.raises(LockTimeout):
            await contest.subject(wait=0).acquire()


async def test_fences_grow_across_release_and_flushall(site, contest):
    fences = [await cycle(lock) for lock in [contest.subject(), contest.rival()] * 3]
    for admin in site.admins:
        admin.flushall()
    fences.append(await cycle(contest.subject()))
    assert fences == sorted(set(fences))
    assert {type(fence) for fence in fences} == {int}


async def test_a_fence_grows_across_expiry(contest):
    expiring = await contest.subject(max_hold=0.3).acquire()
    assert await soon(cycle(contest.rival())) > expiring.fence
    assert expiring.remaining == 0


async def test_a_holder_excludes_a_set_nx_client(site, contest):
    owners = site.owners(site.name)
    async with contest.subject(site.store(prefix="")):
        await eventually(lambda: all(admin.pttl(site.name) > 0 for admin in owners))
        assert not any(admin.set(site.name, "theirs", nx=True, px=1000) for admin in owners)
    await site.emptied()


async def test_a_set_nx_client_excludes_us_until_it_deletes_its_key(site, contest):
    store, owners = site.store(prefix=""), site.owners(site.name)
    assert all(admin.set(site.name, "theirs", nx=True, px=600_000) for admin in owners)
    visitor = Visitor(contest.subject(store))
    with pytest.raises(LockTimeout):
        await contest.subject(store, wait=0.05).acquire()
    assert not visitor.entered
    for admin in owners:
        assert admin.get(site.name) == "theirs"
        assert admin.pttl(site.name) > 500_000
        admin.delete(site.name)
    await visitor.leave()

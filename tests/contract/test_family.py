"""What only one member of the family does, on every topology that serves it."""

import asyncio

import pytest

from asynclock import Election, Lock, LockTimeout, MultiLock, RWLock, Semaphore
from tests.support.actors import LONG, Visitor, cycle, interrupted, line_up, soon


@pytest.mark.not_on("quorum")
async def test_a_semaphore_admits_its_limit_and_then_one_for_each_that_leaves(site, name):
    semaphore = Semaphore(site.connect(), name, 3, ttl=LONG)
    holders = [await Visitor(semaphore).inside() for _ in range(3)]
    waiters = await line_up(*[semaphore] * 3)
    for position, holder in enumerate(holders):
        assert not any(waiter.entered for waiter in waiters[position:])
        await holder.leave()
        await waiters[position].inside()
        assert len((await semaphore.inspect()).holders) == 3
    await asyncio.gather(*(waiter.leave() for waiter in waiters))
    await site.emptied()


@pytest.mark.not_on("quorum")
async def test_adjacent_readers_enter_together_and_none_overtakes_a_writer(site, name):
    rw = RWLock(site.connect(), name, ttl=LONG)
    async with rw.write():
        first, second, writer, last = await line_up(rw.read(), rw.read(), rw.write(), rw.read())
    await first.inside()
    await second.inside()
    await first.leave()
    assert len((await rw.inspect()).waiters) == 2
    await second.leave()
    await writer.inside()
    assert not last.entered
    await writer.leave()
    await last.leave()
    await site.emptied()


async def test_multilocks_that_list_their_names_in_any_order_do_not_deadlock(site, name):
    balances = dict.fromkeys((f"{name}:{account}" for account in "abcd"), 0)

    async def transfer(redis, source, target):
        async with MultiLock(redis, [source, target], ttl=LONG):
            left, right = balances[source], balances[target]
            await asyncio.sleep(0.001)
            balances[source], balances[target] = left - 1, right + 1

    stores = [site.connect(), site.connect()]
    pairs = [(a, b) for a in balances for b in balances if a != b]
    await soon(asyncio.gather(*(transfer(stores[a < b], a, b) for a, b in pairs)))
    assert set(balances.values()) == {0}
    await site.emptied()


async def test_a_multilock_that_lacks_one_name_takes_none(site, name):
    redis = site.connect()
    async with Lock(redis, f"{name}:b", ttl=LONG):
        with pytest.raises(LockTimeout):
            await MultiLock(redis, [f"{name}:a", f"{name}:b"], ttl=LONG, wait=0.05).acquire()
        await cycle(Lock(redis, f"{name}:a", wait=0))


async def test_min_hold_keeps_the_name_after_the_block(site, name):
    redis = site.connect()
    await soon(cycle(Lock(redis, name, wait=0, min_hold=LONG)))
    with pytest.raises(LockTimeout):
        await Lock(redis, name, wait=0).acquire()


async def test_an_election_has_one_leader_and_hands_over_at_a_loss_and_a_shutdown(site, name):
    terms = asyncio.Queue()

    def campaign(candidate):
        async def work(lease):
            terms.put_nowait((candidate, lease))
            await interrupted()

        election = Election(site.connect(), name, candidate=candidate, ttl=LONG)
        return asyncio.create_task(election.run(work))

    observer = Election(site.connect(), name)
    assert await observer.leader() is None
    campaigns = {candidate: campaign(candidate) for candidate in ("north", "south")}
    leader, first = await soon(terms.get())
    assert await observer.leader() == leader
    assert terms.empty()

    await observer.revoke()
    leader, second = await soon(terms.get())
    campaigns.pop(leader).cancel()
    leader, third = await soon(terms.get())
    assert [leader] == list(campaigns)
    assert first.fence < second.fence < third.fence
    assert first.remaining == second.remaining == 0
    campaigns[leader].cancel()
    await site.emptied()
    assert await observer.leader() is None


async def test_locks_lists_every_held_name_that_matches(site, name):
    store = site.store()
    names = [f"{name}:{number}" for number in range(10)]
    async with MultiLock(store, names), Lock(store, f"other:{name}"):
        assert [snapshot.name async for snapshot in store.locks(f"{name}:*")] == names

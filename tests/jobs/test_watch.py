"""Election.watch(). Unless a test is about expiry, its ttl is so long that only a push can tell."""

import asyncio
from contextlib import asynccontextmanager

import pytest
from redis import Redis as SyncRedis
from redis.asyncio import Redis

from asynclock import Election, Lock, LockUnavailable, Quorum, Store, sync
from asynclock.testing import FakeStore
from tests.queue.processes import process
from tests.queue.test_rolling_upgrade import LAST_RELEASE, release  # noqa: F401
from tests.support.actors import LONG, cycle, soon
from tests.support.waiting import eventually, queued


async def forever(lease):
    await asyncio.Event().wait()


@asynccontextmanager
async def watching(redis, name, ttl=LONG):
    """Gives a function that waits for the next thing that the watcher is told."""
    told = asyncio.Queue()

    async def watch():
        async for leader in Election(redis, name, ttl=ttl).watch():
            told.put_nowait(leader)

    async with asyncio.TaskGroup() as group:
        task = group.create_task(watch())
        yield lambda: soon(told.get())
        task.cancel()
    assert told.empty()


def candidate(redis, name, who, ttl=LONG):
    election = Election(redis, name, candidate=who, ttl=ttl)
    return asyncio.create_task(election.run(forever))


async def resign(task):
    task.cancel()
    await asyncio.wait([task])


def count(server, command):
    return server.admin.info("commandstats").get(f"cmdstat_{command}", {"calls": 0})["calls"]


@pytest.mark.parametrize("where", ["server", "shared_sentinels", "shared_cluster", "fake"])
async def test_a_watcher_is_told_of_each_change(request, where, name):
    if where == "fake":
        redis = other = FakeStore()
    else:
        redis, other = (request.getfixturevalue(where).client(client_name=each) for each in "ab")
    async with watching(other, name) as told, watching(other, name) as told_too:
        assert [await told(), await told_too()] == [None, None]
        tasks = [candidate(redis, name, "a")]
        assert [await told(), await told_too()] == ["a", "a"]
        for waiters, who in enumerate("bc", 1):
            tasks.append(candidate(redis, name, who))
            await queued(Lock(redis, name), waiters)
        for task, successor in zip(tasks, ["b", "c", None], strict=True):
            await resign(task)
            assert [await told(), await told_too()] == [successor, successor]


async def test_a_revoked_leader_no_longer_leads_though_it_has_not_let_go(redis, name):
    election, may_end = Election(redis, name, candidate="a", ttl=LONG), asyncio.Event()

    async def work(lease):
        try:
            await forever(lease)
        finally:
            await may_end.wait()

    async with election.running(work):
        await eventually(election.leader)
        async with watching(redis, name) as told:
            assert await told() == "a"
            await election.revoke()
            async with asyncio.timeout(0.9):  # after a second, its cleanup would be cut short
                assert await told() is None
        may_end.set()


async def test_a_leader_that_expires_with_no_successor(redis, proxy, name):
    task = candidate(proxy.client(), name, "a", ttl=1)
    await eventually(Election(redis, name).leader)
    async with watching(redis, name) as told:
        assert await told() == "a"
        proxy.black_hole()
        assert await told() is None
    await resign(task)


async def test_it_recovers_what_it_missed_while_it_was_cut_off(redis, proxy, name):
    async with watching(proxy.client(), name) as told:
        assert await told() is None
        proxy.cut()
        task = candidate(redis, name, "a")
        await eventually(Election(redis, name).leader)
        proxy.heal()
        assert await told() == "a"
        await resign(task)
        assert await told() is None


async def test_it_follows_a_name_to_another_cluster_node(shared_cluster, name):
    redis, other = (shared_cluster.client(client_name=each) for each in "ab")
    async with watching(other, name, ttl=1) as told:
        assert await told() is None
        await asyncio.to_thread(shared_cluster.migrate, f"asynclock:{name}")
        task = candidate(redis, name, "a")
        assert await told() == "a"
        await resign(task)
        assert await told() is None


async def test_it_neither_polls_nor_stores_and_costs_others_nothing(server, redis, name, leftovers):
    async with watching(redis, name) as told:
        assert await told() is None
        await asyncio.sleep(0.1)
        server.admin.config_resetstat()
        await asyncio.sleep(1)
        assert not count(server, "get")
        assert not leftovers()
        await cycle(Lock(redis, "another"))
        assert not count(server, "pubsub|numsub")
    await eventually(lambda: not server.admin.pubsub_channels("*watch*"))
    server.admin.config_resetstat()
    await Election(redis, name).run(lambda lease: asyncio.sleep(0))
    assert not count(server, "publish")


async def test_leaders_of_the_last_release_are_followed(server, redis, name, release):  # noqa: F811
    code = release(LAST_RELEASE)
    async with process(server, code=code) as old, watching(redis, name, ttl=0.5) as told:
        assert await told() is None
        old.lead(name, candidate="old", ttl=0.5)
        assert await told() == "old"
        await old.kill()
        assert await told() is None


async def test_a_user_that_may_not_subscribe_is_told_too(server, redis, name):
    server.admin.execute_command("ACL SETUSER deaf on nopass ~* +@all resetchannels")
    async with watching(server.client(username="deaf", password="-"), name) as told:
        assert await told() is None
        task = candidate(redis, name, "a")
        assert await told() == "a"
    await resign(task)


async def test_it_ends_with_an_error_when_its_store_is_closed(redis, name):
    watch = Election(store := Store(redis), name, ttl=LONG).watch()
    assert await anext(watch) is None
    waiting = asyncio.ensure_future(anext(watch))
    await asyncio.sleep(0.05)
    await store.aclose()
    with pytest.raises(LockUnavailable, match="closed"):
        await soon(waiting)


async def test_it_is_refused_on_a_quorum():
    election = Election(Quorum([Redis(port=port) for port in (1, 2, 3)]), "name")
    with pytest.raises(TypeError, match="cannot run on a Quorum"):
        await anext(election.watch())


async def test_a_thread_can_watch(server, redis, name):
    with SyncRedis.from_url(server.url) as client:
        watch = sync.Election(client, name, ttl=LONG).watch()
        assert await asyncio.to_thread(next, watch) is None
        told = asyncio.ensure_future(asyncio.to_thread(next, watch))
        await asyncio.sleep(0.05)
        task = candidate(redis, name, "a")
        assert await soon(told) == "a"
        await resign(task)
        assert await asyncio.to_thread(next, watch) is None

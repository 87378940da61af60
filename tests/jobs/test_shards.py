"""Shards on real servers. The time that balancing takes is in tests/simulation/test_shards.py."""

import asyncio
import enum
import sys
import time

import pytest
from redis.asyncio import Redis

from asynclock import Lock, Quorum, Shards, Store
from asynclock._redis import protocol
from asynclock._redis.scripts import ROSTER
from asynclock._redis.shards import roster
from asynclock.testing import FakeStore
from tests.jobs.shard_members import fleet_of
from tests.support.actors import LONG, soon
from tests.support.processes import Child
from tests.support.waiting import eventually, queued
from verify.rig.topologies import SentinelGroup

evicting = pytest.mark.server("--maxmemory", "8mb", "--maxmemory-policy", "volatile-lru")


def on(topology, name):
    return fleet_of(lambda label: topology.client(client_name=label), name)


@pytest.fixture
async def fleet(server, name):
    async with on(server, name) as fleet:
        yield fleet


async def three_share_64(fleet, **options):
    for sizes in (64,), (32, 32), (22, 21, 21):
        await fleet.join(64, **options)
        await fleet.settled(*sizes)


@pytest.mark.parametrize(
    ("shards", "error", "words"),
    [
        (0, ValueError, "no shards"),
        (-1, ValueError, "no shards"),
        ([], ValueError, "no shards"),
        (["a", "b", "a"], ValueError, "'a' is listed twice"),
        ([1, "1"], ValueError, "'1' is listed twice"),
        (4097, ValueError, "at most 4,096"),
        (10**30, ValueError, "at most 4,096"),
        (["é" * 129], ValueError, "256 bytes"),
        ([""], ValueError, "1 to 256 bytes"),
        (["a\0"], ValueError, "NUL"),
        ("64", TypeError, "a count or a list of names, not '64'"),
        (True, TypeError, "a count or a list"),
        (None, TypeError, "a count or a list"),
        ([b"a"], TypeError, "a str or an int, not bytes"),
    ],
)
def test_bad_shards_are_refused(shards, error, words):
    with pytest.raises(error, match=words):
        Shards(Redis(), "name", shards)


async def test_other_bad_input_is_refused():
    with pytest.raises(TypeError, match="Shards has no option 'wait'"):
        Shards(Redis(), "name", 4, wait=1)
    with pytest.raises(ValueError, match="at most 1024 bytes"):
        Shards(Redis(), "n" * 1023, 4)
    with pytest.raises(TypeError, match="Shards cannot run on a Quorum"):
        Shards(Quorum([Redis(port=port) for port in (1, 2, 3)]), "name", 4)
    with pytest.raises(TypeError, match="work must be"):
        await Shards(Redis(), "name", 4).running(None).__aenter__()


@pytest.mark.parametrize("where", ["server", "shared_sentinels", "shared_cluster", "fake"])
async def test_shares_are_even_and_only_what_must_move_does(request, where, name):
    store = FakeStore()
    fake = fleet_of(lambda _: store, name)
    async with fake if where == "fake" else on(request.getfixturevalue(where), name) as fleet:
        await three_share_64(fleet)
        assert set().union(*(each.owned for each in fleet.members)) == set(range(64))
        assert len(fleet.starts) == 64 + 32 + 21

        leaver = next(iter(fleet.members))
        its_shards = leaver.owned
        fleet.starts.clear()
        await fleet.leave(leaver)
        assert not leaver.owned
        await fleet.settled(32, 32)
        assert sorted(fleet.starts) == sorted(its_shards)


async def test_work_gets_each_shard_as_it_was_given(fleet, redis, name):
    class Region(str, enum.Enum):  # noqa: UP042
        EAST = "east"

    shards = ["a b", "{x}*,\n", "Köln", 7, Region.EAST]
    member = await fleet.join(iter(shards))
    await fleet.settled(5)
    await fleet.join(reversed(shards))
    await fleet.settled(3, 2)
    assert set(fleet.working) == set(shards) > member.owned
    assert await Lock(redis, f"{name}:east").locked()
    assert await Lock(redis, f"{name}:7").locked()


async def test_members_beyond_the_number_of_shards_stand_by(fleet):
    first = await fleet.join(1)
    await fleet.settled(1)
    await fleet.join(1)
    await fleet.leave(first)
    await fleet.settled(1)
    assert fleet.starts == [0, 0]


@pytest.mark.parametrize("is_leaving", [False, True])
async def test_a_cleanup_that_hangs_delays_only_its_own_shard(fleet, redis, name, is_leaving):
    stuck, may_end = [], asyncio.Event()

    async def cleanup(shard):
        if not stuck:
            stuck.append(shard)
            await may_end.wait()

    first = await fleet.join(8, ttl=1)
    await fleet.settled(8)
    fleet.cleanup, share = cleanup, 8 if is_leaving else 4
    leaving = asyncio.create_task(fleet.leave(first) if is_leaving else asyncio.sleep(0))
    second = await fleet.join(8, ttl=1)
    try:
        await eventually(lambda: len(second.owned) == share - 1)
        await queued(Lock(redis, f"{name}:{stuck[0]}"), 1)
        await asyncio.sleep(1.2)  # it is renewed past its ttl
        assert fleet.working[stuck[0]] is first
    finally:
        may_end.set()
    await eventually(lambda: len(second.owned) == share)
    await leaving


async def test_work_that_fails_or_is_revoked_starts_again_alone(redis, name, caplog):
    starts = []

    async def work(shard, lease):
        starts.append(shard)
        if starts.count(shard) == 1 and shard == "fails":
            raise KeyError(shard)
        await asyncio.Event().wait()

    async with Shards(redis, name, ["fails", "revoked", "well"], ttl=LONG).running(work) as shards:
        await eventually(lambda: len(shards.owned) == 3)
        await Lock(redis, f"{name}:revoked").revoke()
        await eventually(lambda: len(starts) == 5)
    assert sorted(starts) == ["fails", "fails", "revoked", "revoked", "well"]
    assert f"shard '{name}:fails' failed" in caplog.text


async def test_lists_that_differ_are_all_served(fleet):
    old = await fleet.join(["a", "b", "c", "d"])
    await fleet.settled(4)
    new = await fleet.join(["c", "d", "e", "f"])
    await fleet.settled(3, 3)
    assert old.owned > {"a", "b"}
    assert new.owned > {"e", "f"}
    await fleet.leave(old)
    await eventually(lambda: fleet.working.keys() == {"c", "d", "e", "f"})


@pytest.mark.parametrize("policy", ["noeviction", pytest.param("volatile-lru", marks=evicting)])
async def test_nothing_stays_after_all_have_left(fleet, leftovers, policy):
    await fleet.join(4)
    await fleet.join(6)
    await fleet.settled(3, 3)
    for member in list(fleet.members):
        await fleet.leave(member)
    assert not leftovers()


def another_process(server, name, ttl):
    module = "tests.jobs.shard_members"
    return Child([sys.executable, "-m", module, server.url, name, "8", str(ttl)])


async def test_a_killed_members_shards_pass_on(fleet, server, name, stack):
    await fleet.join(8)
    await fleet.settled(8)
    stack.callback((child := another_process(server, name, ttl=1)).kill)
    await fleet.settled(4)
    await eventually(lambda: len(server.admin.keys(f"asynclock:{name}:*")) == 8)
    child.kill()
    await fleet.settled(8, timeout=1 + 2)
    assert len(fleet.starts) == 8 + 4


@evicting
async def test_the_roster_of_killed_members_expires_on_a_server_that_evicts(server, name, stack):
    keys = protocol.roster_keys(b"asynclock:", name)
    stack.callback((child := another_process(server, name, ttl=0.5)).kill)
    await eventually(lambda: server.admin.exists(*keys) == 2)
    child.kill()
    await eventually(lambda: not server.admin.exists(*keys))


async def rides_out(fleet, upheaval, primary, name):
    await three_share_64(fleet, ttl=10)
    owners, starts = dict(fleet.working), len(fleet.starts)
    await asyncio.to_thread(upheaval)
    _, members = protocol.roster_keys(b"asynclock:", name)
    since = time.time() + 10.5
    await eventually(lambda: primary().admin.zcount(members, since * 1000, "+inf") == 3)
    assert (fleet.working, len(fleet.starts)) == (owners, starts)
    await fleet.leave(next(iter(fleet.members)))
    await fleet.settled(32, 32)


@pytest.mark.parametrize("upheaval", ["flush", "restart", "one key evicted"])
async def test_owners_keep_their_shards_when_redis_loses_the_roster(fleet, server, name, upheaval):
    key, _ = protocol.roster_keys(b"asynclock:", name)
    upheavals = {"flush": server.admin.flushall, "restart": server.restart}
    upheaval = upheavals.get(upheaval, lambda: server.admin.delete(key))
    await rides_out(fleet, upheaval, lambda: server, name)


async def test_owners_keep_their_shards_through_a_sentinel_failover(name):
    with SentinelGroup() as group:
        async with on(group, name) as fleet:
            await rides_out(fleet, group.failover, group.primary, name)


async def test_a_user_that_may_not_subscribe_is_balanced_too(server, name):
    server.admin.execute_command("ACL SETUSER deaf on nopass ~* +@all resetchannels")
    connect = lambda label: server.client(client_name=label, username="deaf", password="-")  # noqa: E731
    async with fleet_of(connect, name) as fleet:
        await fleet.join(4)
        await fleet.settled(4)
        await fleet.join(4)
        await fleet.settled(2, 2)


async def test_a_member_past_the_limit_is_refused_until_there_is_room(fleet, server, name, caplog):
    def send(request):
        return server.admin.evalsha(ROSTER.sha, *protocol.arguments_of(request))

    server.admin.script_load(ROSTER.source)
    shards = roster.ShardList(["theirs"])
    others = [roster.Requests(b"asynclock:", name, shards, LONG) for _ in range(1000)]
    for each in others:
        send(each.beat(b"nobody", 1, 0, (), (), with_list=True))
    await fleet.join(["ours"])
    await eventually(lambda: "has 1,000 members already" in caplog.text)
    assert not fleet.starts
    send(others[0].leave())
    await fleet.settled(1)


async def test_a_block_can_be_left_in_an_outage_and_after_its_store_has_closed(name):
    store = FakeStore()
    async with fleet_of(lambda _: store, name) as fleet:
        first = await fleet.join(2, ttl=1)
        await fleet.settled(2)
        with store.unavailable():
            await eventually(lambda: not fleet.working)
            await soon(fleet.leave(first))
        await fleet.join(2)
        await fleet.settled(2)
        await soon(store.aclose())
        await eventually(lambda: not fleet.working)


async def test_a_second_cancel_leaves_no_work_running(redis, name, leftovers):
    cleaning, may_end = asyncio.Event(), asyncio.Event()
    shards = Shards(Store(redis), name, 4, ttl=LONG)

    async def work(shard, lease):
        try:
            await asyncio.Event().wait()
        finally:
            cleaning.set()
            await may_end.wait()

    async def serve():
        async with shards.running(work):
            await asyncio.Event().wait()

    task = asyncio.create_task(serve())
    await eventually(lambda: len(shards.owned) == 4)
    task.cancel()
    await cleaning.wait()
    task.cancel()
    await asyncio.wait([task])
    may_end.set()
    await eventually(lambda: not leftovers())

"""sync.Shards."""

import threading
from contextlib import ExitStack

import pytest
from redis import Redis

from asynclock import Store, sync
from asynclock.testing import FakeStore
from tests.support.actors import LONG
from verify.rig.servers import until


@pytest.fixture(params=["server", "shared_sentinels", "shared_cluster", "fake"])
def store(request):
    if request.param == "fake":
        return FakeStore()
    return Store(request.getfixturevalue(request.param).client())


def test_threads_share_the_shards_and_a_slow_cleanup_delays_only_its_own(store, name):
    first, second = (sync.Shards(store, name, 8, ttl=LONG) for _ in range(2))
    working, overlaps, starts, stuck, may_end = {}, [], [], {}, threading.Event()
    threads = threading.active_count()

    def work(shard, lease):
        if working.setdefault(shard, lease) is not lease:
            overlaps.append(shard)
        starts.append(shard)
        lease.wait_lost()
        if stuck.setdefault("shard", shard) == shard:
            may_end.wait()
        del working[shard]

    with ExitStack() as stack, ExitStack() as leaving_first:
        leaving_first.enter_context(first.running(work))
        leaving_first.callback(may_end.set)
        until(lambda: first.owned == set(range(8)))
        stack.enter_context(second.running(work))
        until(lambda: (len(first.owned), len(second.owned)) == (4, 3))
        assert stuck["shard"] not in first.owned | second.owned
        may_end.set()
        until(lambda: len(second.owned) == 4)
        leaving_first.close()
        until(lambda: second.owned == set(range(8)))
    assert (working, overlaps, len(starts)) == ({}, [], 16)
    until(lambda: threading.active_count() <= threads)


def test_nothing_stays_after_a_block_that_is_left_at_once(server, name, leftovers):
    with Redis.from_url(server.url) as client:
        for _ in range(20):
            with sync.Shards(client, name, 4, ttl=LONG).running(lambda _, lease: lease.wait_lost()):
                pass
    until(lambda: not leftovers())


def test_async_work_is_refused():
    async def work(shard, lease): ...

    with (
        pytest.raises(TypeError, match=r"has asynclock\.Shards"),
        sync.Shards(Redis(), "name", 4).running(work),
    ):
        pass

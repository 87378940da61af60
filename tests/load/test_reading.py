"""Huge names are read and revoked in pages, and the limit of a snapshot is refused at once."""

import pytest

from asynclock import LockUnavailable, RWLock
from asynclock._redis import reading
from asynclock._redis.scripts import INSPECT, REVOKE
from tests.load.recording import MOST_COMMANDS, recorded
from tests.queue.processes import process
from tests.support.actors import LONG
from tests.support.scripted import LOCK, QUEUE
from tests.support.waiting import eventually

READERS, WRITERS = 1000, 2000


@pytest.fixture
async def crowded(server, redis):
    async with process(server) as other:
        await other.crowd(READERS, "read", "name", ttl=LONG)
        await eventually(lambda: server.admin.hlen(LOCK) == READERS + 1)
        await other.crowd(WRITERS, "write", "name", ttl=LONG)
        await eventually(lambda: server.admin.zcard(QUEUE) == WRITERS)
        yield RWLock(redis, "name")


async def test_locked_reads_one_page_and_inspect_reads_all(server, crowded):
    with recorded(server) as scripts:
        assert await crowded.locked()
    assert len(scripts.of(INSPECT)) == 1
    assert scripts.longest <= 10

    with recorded(server) as scripts:
        snapshot = await crowded.inspect()
    assert (len(snapshot.holders), len(snapshot.waiters)) == (READERS, WRITERS)
    assert scripts.longest <= MOST_COMMANDS
    assert len(scripts.of(INSPECT)) > 10


async def test_revoke_reaches_every_holder_in_pages(server, crowded):
    with recorded(server) as scripts:
        assert await crowded.revoke()
    assert scripts.longest <= MOST_COMMANDS
    assert len(scripts.of(REVOKE)) > 10
    holders = (await crowded.inspect()).holders
    assert [holder.state for holder in holders] == ["revoked"] * READERS


async def test_a_snapshot_past_the_limit_is_refused_after_one_page(server, crowded, monkeypatch):
    assert reading.MOST_ROWS == 250_000
    monkeypatch.setattr(reading, "MOST_ROWS", READERS + WRITERS - 1)
    with recorded(server) as scripts:
        with pytest.raises(LockUnavailable, match="3,000 claims, and a snapshot at most 2,999"):
            await crowded.inspect()
    assert len(scripts.of(INSPECT)) == 1
    assert await crowded.locked()

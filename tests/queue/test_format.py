"""The stored format `asynclock1`, as literal keys and records.

Old and new releases share locks during a deployment. If a change fails here, it needs a new
format that can live beside this one, and not a new literal.
"""

import asyncio
import os
import re
from time import time

import pytest

from asynclock import FencedValue, Lock, LockLost, LockTimeout, RWLock, Semaphore
from tests.support.actors import cycle
from tests.support.steps import join_queue
from tests.support.waiting import eventually

LOCK = "asynclock:order:42"
FENCE = "asynclock:{C@@A}\0fence"
QUEUE = "asynclock:{C@@A}\0q:order:42"
WAITERS = "asynclock:{C@@A}\0w:order:42"
ALARMS = "asynclock:{C@@A}\0a:order:42"
FUTURE = 4000000000000


def record(token, state, fence, mode, min_hold=0):
    return (
        f"asynclock1 {token} {state} {fence} 1700000000000 4000000000000 3"
        f" old {mode} 10000 0 {min_hold} 0 =blue%20one web%201 4242 Task 7"
    )


def share(server, mode, *records):
    fields = {"asynclock1": f"{mode} 4000000000001"} | {r.split()[1]: r for r in records}
    server.admin.hset(LOCK, mapping=fields)
    server.admin.pexpireat(LOCK, FUTURE)


@pytest.fixture
def old_process(server):
    """The next push to the process that the records name."""
    with server.admin.pubsub() as channel:
        channel.subscribe("asynclock:wake:old")
        assert channel.get_message(timeout=20)["type"] == "subscribe"
        yield lambda: channel.get_message(timeout=20)["data"]


@pytest.mark.parametrize(
    ("stored", "shown"),
    [("held", "held"), ("offered", "held"), ("revoked", "revoked"), ("released", "released")],
)
async def test_a_stored_holder_is_read_and_keeps_others_out(server, redis, stored, shown):
    server.admin.set(LOCK, record("old.1", stored, 17, "exclusive", 2300000000000), pxat=FUTURE)
    lock = Lock(redis, "order:42", wait=0)
    (holder,) = (await lock.inspect()).holders
    assert (holder.host, holder.pid, holder.task) == ("web 1", 4242, "Task 7")
    assert (holder.fence, holder.mode, holder.state) == (17, "exclusive", shown)
    assert holder.candidate == "blue one"
    assert holder.held_for == pytest.approx(time() - 1700000000, abs=60)
    assert holder.time_left == pytest.approx(4000000000 - time(), abs=60)
    with pytest.raises(LockTimeout):
        await lock.acquire()


async def test_stored_readers_admit_a_reader_and_no_writer(server, redis):
    share(server, "read", record("old.1", "held", 17, "read"), record("old.2", "held", 18, "read"))
    rw = RWLock(redis, "order:42", wait=0)
    await cycle(rw.read())
    with pytest.raises(LockTimeout):
        await rw.write().acquire()
    assert [holder.fence for holder in (await rw.inspect()).holders] == [17, 18]


async def test_a_stored_permit_counts_against_the_limit(server, redis):
    share(server, "2", record("old.1", "held", 17, "2"))
    semaphore = Semaphore(redis, "order:42", 2, wait=0)
    async with semaphore:
        with pytest.raises(LockTimeout):
            await semaphore.acquire()
    with pytest.raises(ValueError, match="limit=2"):
        await Semaphore(redis, "order:42", 3).acquire()


async def test_a_stored_waiter_is_handed_the_lock_under_the_next_fence(server, redis, old_process):
    lock = Lock(redis, "order:42")
    async with lock:
        server.admin.set(FENCE, 5000000000000000)
        server.admin.zadd(QUEUE, {"old.1": 1})
        server.admin.hset(WAITERS, "old.1", record("old.1", "waiting", 0, "exclusive"))
    assert old_process() == "held old.1 3 5000000000000001 10000"
    assert server.admin.get(LOCK).startswith("asynclock1 old.1 held 5000000000000001 ")
    await lock.revoke()
    assert old_process() == "revoked old.1"


async def test_a_stored_alarm_is_brought_forward(server, redis, old_process):
    lock = Lock(redis, "order:42")
    holder = await lock.acquire()
    waiter = await join_queue(lock)
    server.admin.zadd(QUEUE, {"old.1": 2})
    server.admin.hset(WAITERS, "old.1", record("old.1", "waiting", 0, "exclusive"))
    server.admin.zadd(ALARMS, {"old": FUTURE})
    await holder.release()
    await waiter
    assert old_process() == "look asynclock:order:42"


async def test_holders_and_waiters_are_written_in_the_same_format(server, redis):
    def pattern(state, fence, mode):
        terms = f"{mode} 60000 2000 0 90000 = \\S+ {os.getpid()} .+"
        return rf"asynclock1 \S+ {state} {fence} \d{{13}} \d{{13}} \d+ (\w+) {terms}"

    rw = RWLock(redis, "order:42", ttl=60, stall_grace=2, max_hold=90)
    reader = await rw.read().acquire()
    waiter = await join_queue(rw.write())
    assert set(server.admin.keys()) == {LOCK, FENCE, QUEUE, WAITERS, ALARMS}
    assert server.admin.get(FENCE) == str(reader.fence)
    holders = server.admin.hgetall(LOCK)
    assert re.fullmatch(r"read \d{13}", holders.pop("asynclock1"))
    ((token, held),) = holders.items()
    client = re.fullmatch(pattern("held", reader.fence, "read"), held)[1]
    assert held.split()[1] == token
    assert server.admin.pubsub_channels() == [f"asynclock:wake:{client}"]
    assert server.admin.zrange(ALARMS, 0, -1) == [client]
    (token,) = server.admin.zrange(QUEUE, 0, -1)
    assert re.fullmatch(pattern("waiting", 0, "exclusive"), server.admin.hget(WAITERS, token))
    await reader.release()
    writer = await waiter
    assert re.fullmatch(pattern("held", writer.fence, "exclusive"), server.admin.get(LOCK))


async def test_the_pushes_of_an_older_release_are_understood(server, redis):
    lease = await Lock(redis, "order:42", ttl=600).acquire()
    waiter = await join_queue(Lock(redis, "order:42", ttl=600))
    token = server.admin.get(LOCK).split()[1]
    (channel,) = server.admin.pubsub_channels()
    server.admin.publish(channel, f"revoked {token}")
    await eventually(lambda: not lease.remaining)
    server.admin.delete(LOCK)
    server.admin.publish(channel, "look asynclock:order:42")
    await asyncio.wait_for(waiter, 20)


async def test_a_stored_fenced_value_is_read(server, redis):
    server.admin.hset("past", mapping={"fence": "1700000000000000", "value": "7"})
    server.admin.hset("future", mapping={"fence": "5000000000000000", "value": "8"})
    lease = await Lock(redis, "order:42").acquire()
    assert await FencedValue(redis, "past").get(lease) == b"7"
    with pytest.raises(LockLost):
        await FencedValue(redis, "future").get(lease)

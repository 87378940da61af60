"""Rare orders of events around Election, revoke, forks, and the application's own log filters."""
# ruff: noqa: F811

import asyncio
import logging
import subprocess
import sys
from contextlib import ExitStack
from contextvars import ContextVar
from math import inf
from time import monotonic

import pytest

from asynclock import Election, Lock, LockLost, Quorum, Store
from tests.races.test_one_server import pass_replies, remote  # noqa: F401
from tests.support.actors import LONG, Peer, Visitor, cycle, interrupted, line_up, soon
from tests.support.observing import calls
from tests.support.proxy import Proxy
from tests.support.servers import Server
from tests.support.waiting import eventually, queued


async def test_a_cancelled_election_does_not_campaign_again_when_its_cleanup_meets_a_loss(
    redis, name
):
    election, terms = Election(redis, name, ttl=LONG), []

    async def work(lease):
        terms.append(lease)
        if len(terms) > 1:
            return
        try:
            await interrupted()
        finally:
            lease.check()  # as a last write through a FencedValue does

    leader = asyncio.create_task(election.run(work))
    await eventually(lambda: terms)
    leader.cancel()
    await terms[0].release()  # a loss in the same tick
    await soon(asyncio.wait([leader]))
    assert len(terms) == 1
    assert leader.cancelled() or isinstance(leader.exception(), LockLost)


@pytest.fixture
def request_id_in_logs():
    """A common filter. It raises outside a request, and so in the library's own tasks."""
    request_id = ContextVar("request_id")

    def add_request_id(record):
        record.request_id = request_id.get()
        return True

    handler = logging.StreamHandler()
    handler.addFilter(add_request_id)
    logging.getLogger("asynclock").addHandler(handler)
    yield request_id
    logging.getLogger("asynclock").removeHandler(handler)


async def test_a_log_filter_that_raises_does_not_keep_a_lost_block_running(
    redis, name, request_id_in_logs
):
    request_id_in_logs.set("17")
    with pytest.raises(LockLost):
        async with Lock(redis, name, max_hold=1):
            await interrupted()


async def test_a_log_filter_that_raises_does_not_stop_the_renewal_of_other_locks(
    redis, name, request_id_in_logs
):
    request_id_in_logs.set("17")
    other = await Lock(redis, f"other {name}", ttl=3).acquire()
    lost = await Lock(redis, name, max_hold=1).acquire()
    await eventually(lambda: not lost.remaining)
    await asyncio.sleep(3)  # a whole ttl
    other.check()
    await other.release()


async def test_a_revoke_that_reaches_one_server_of_a_quorum_late_spares_the_next_holder(name):
    with ExitStack() as stack:
        first, second, third = servers = [stack.enter_context(Server()) for _ in range(3)]
        slow = stack.enter_context(Proxy(third.port))
        workers = Quorum([server.client() for server in servers], restart_grace=None)
        operator = Quorum([first.client(), second.client(), slow.client()], restart_grace=None)
        async with workers, operator:
            await cycle(Lock(operator, f"warm {name}"))
            await eventually(lambda: third.admin.pubsub_channels())
            lock, key = Lock(workers, name, ttl=LONG), f"asynclock:{name}"
            deposed = await Visitor(lock).inside()
            await eventually(lambda: len(third.admin.pubsub_channels()) == 2)

            slow.hold_requests()
            assert await Lock(operator, name).revoke()
            with pytest.raises(LockLost):
                await deposed.leave()
            successor = await Visitor(lock).inside()
            await eventually(lambda: str(successor.lease.fence) in str(third.admin.get(key)))
            scripts = calls(third.admin)
            slow.release()
            await eventually(lambda: calls(third.admin) > scripts)
            await lock.locked()  # by now it has read any push
            await successor.leave()


async def test_revoking_an_offer_does_not_give_a_frozen_waiter_its_stall_grace(server, redis, name):
    lock = Lock(redis, name, ttl=LONG)
    holder = await lock.acquire()
    with Peer() as peer:
        frozen = peer.start(cycle(Lock(Store(server.client()), name, ttl=3, stall_grace=LONG)))
        await queued(lock, 1)
        peer.freeze()
        await holder.release()
        await lock.revoke()
        try:
            await soon(cycle(lock))
        finally:
            frozen.cancel()


async def test_a_look_outlives_the_waiter_that_was_to_act_on_it(
    server, redis, remote, pass_replies, name
):
    admin, lock, far = server.admin, Lock(redis, name, ttl=LONG), Lock(remote, name, ttl=LONG)
    (channel,) = admin.pubsub_channels()
    holder = await lock.acquire()
    with Peer() as peer:
        doomed = peer.start(cycle(Lock(Store(server.client()), name, ttl=5)))
        await queued(lock, 1)
        (first,) = await line_up(far, at=lock)
        await far.locked()  # by now it has read that it is queued

        # Two replies that say "look much later" are on their way: the second waiter's leads.
        pass_replies(monotonic())
        (second,) = await line_up(far, at=lock)
        await asyncio.sleep(0.1)
        between, scripts = monotonic(), calls(admin)
        admin.publish(channel, f"look asynclock:{name}")
        await eventually(lambda: calls(admin) > scripts)

        # The push for a holder with a short ttl overtakes both, and the first waiter then leaves.
        peer.freeze()
        await holder.release()
        await asyncio.sleep(0.1)
        pass_replies(between)
        await asyncio.sleep(0.1)
        await first.cancel()
        pass_replies(inf)
        try:
            await second.leave()
        finally:
            doomed.cancel()


SAME_LOOP_IN_A_FORK = """
import asyncio, os, selectors, sys
from redis.asyncio import Redis
from asynclock import Lock, LockTimeout, Store

store = Store(Redis.from_url(sys.argv[1]))
lock = Lock(store, "name", ttl=90, wait=0)

async def warm_up():
    async with store, lock:
        pass

async def attempt():
    await store.__aenter__()
    try:
        await lock.acquire()
        os.write(1, b"held ")
    except LockTimeout:
        os.write(1, b"busy ")

# Unlike epoll, poll shares nothing with a fork, so this loop is sound in each child.
loop = asyncio.SelectorEventLoop(selectors.PollSelector())
loop.run_until_complete(warm_up())
for _ in range(2):
    if not os.fork():
        loop.run_until_complete(attempt())
        os._exit(0)
    os.wait()
os._exit(0)
"""


def test_forks_that_go_on_with_their_parents_loop_exclude_each_other(server):
    command = [sys.executable, "-c", SAME_LOOP_IN_A_FORK, server.url]
    assert subprocess.check_output(command, text=True, timeout=60).split() == ["held", "busy"]

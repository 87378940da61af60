"""Promise 2: the holder stops first."""

import asyncio
from contextlib import ExitStack, suppress
from statistics import median
from time import monotonic

import pytest

from asynclock import LockLost, LockTimeout, LockUnavailable
from tests.support.actors import LONG, Visitor, cycle, interrupted, soon
from tests.support.observing import margin


async def test_the_deadline_precedes_the_expiry_by_a_tenth_of_the_ttl(site, contest):
    async with contest.subject() as lease:
        for _, key in await contest.stored(lease):
            # A Quorum's lease stands on the majority.
            assert median(margin(lease, admin, key) for admin in site.owners(key)) >= LONG / 10
        assert lease.remaining > LONG / 2


async def test_renewal_moves_the_deadline_until_the_key_is_deleted(site, contest):
    with pytest.raises(LockLost, match="gone"):
        async with contest.subject(ttl=1.5) as lease:
            first_deadline = lease.remaining + monotonic()
            while monotonic() + lease.remaining < first_deadline + 0.2:
                await asyncio.sleep(0.01)
            await contest.delete_keys(lease)
            await interrupted()
    assert lease.remaining == 0
    await site.emptied()


@pytest.mark.not_on("fakeredis")
async def test_a_frozen_server_cancels_the_holder_before_its_key_can_expire(site, contest):
    await cycle(contest.subject())
    with pytest.raises(LockLost, match="renewed in time"), ExitStack() as outage:
        async with contest.subject(ttl=0.6) as lease:
            outage.enter_context(site.frozen())
            # Timers fire in order however late they are, and the key expires before this one.
            await asyncio.sleep(0.6)
            pytest.fail(f"still running under {lease}")


@pytest.mark.not_on("fakeredis")
async def test_a_holder_rides_out_the_loss_of_its_connections(site, contest):
    async with contest.subject() as lease:
        await contest.stored(lease)
        site.disconnect("subject")
        with pytest.raises(LockTimeout):
            await contest.rival(wait=0).acquire()
        lease.check()
    await site.emptied()


async def test_max_hold_caps_the_key_and_ends_the_lease_as_a_loss(contest):
    await cycle(contest.subject())
    with pytest.raises(LockLost, match="max_hold"):
        async with contest.subject(max_hold=0.4):
            await asyncio.sleep(0.4)
            pytest.fail("held for longer than max_hold")
    async with contest.subject(max_hold=30) as lease:
        assert lease.remaining <= 27
        assert all(admin.pttl(key) <= 30_000 for admin, key in await contest.stored(lease))


@pytest.mark.parametrize("ending", ["release", "aclose", "revoke"])
async def test_ending_a_lease_from_outside_cancels_its_block_which_keeps_the_key_until_it_exits(
    site, contest, ending
):
    store = site.store()
    entered, cancelled, may_exit = asyncio.Future(), asyncio.Event(), asyncio.Event()

    async def hold():
        async with contest.subject(store) as lease:
            entered.set_result(lease)
            while not may_exit.is_set():
                with suppress(asyncio.CancelledError):
                    await may_exit.wait()
                cancelled.set()

    holder = asyncio.create_task(hold())
    try:
        lease = await soon(entered)
        end = {"release": lease.release, "aclose": store.aclose, "revoke": contest.rival().revoke}
        await soon(end[ending]())
        await soon(cancelled.wait())
        assert lease.remaining == 0
        with pytest.raises(LockTimeout):
            await contest.rival(wait=0).acquire()
    finally:
        may_exit.set()
    with pytest.raises(LockLost, match=ending.removeprefix("a")):
        await soon(holder)
    await site.emptied()


async def test_closing_a_store_turns_its_waiters_away(site, contest):
    store = site.store()
    async with contest.rival():
        waiter = Visitor(contest.subject(store))
        await asyncio.sleep(0)
        await store.aclose()
        with pytest.raises(LockUnavailable, match="closed"):
            await waiter.inside()
    await site.emptied()

"""Promises 3 and 4: loss is loud, and cleanup runs."""

import asyncio
from contextlib import suppress

import pytest

from asynclock import LockLost
from tests.support.actors import Visitor, interrupted


async def test_a_loss_first_seen_at_release_is_raised(contest):
    lock = contest.subject()
    with pytest.raises(LockLost, match="gone") as caught:
        async with lock as lease:
            await contest.delete_keys(lease)
    assert caught.value.name == lock.name


async def test_a_swallowed_cancel_is_sent_again_and_the_loss_is_still_raised(contest):
    with pytest.raises(LockLost, match="revoked"):
        async with contest.subject():
            with suppress(asyncio.CancelledError):
                await contest.rival().revoke()
                await interrupted()
            with suppress(asyncio.CancelledError):
                await asyncio.sleep(0.1)
                pytest.fail("no second cancel within 100 ms")
    assert asyncio.current_task().cancelling() == 0


async def test_cleanup_runs_and_nothing_is_cancelled_after_the_block(contest):
    cleaned = False
    with pytest.raises(LockLost):
        async with contest.subject():
            try:
                await contest.rival().revoke()
                await interrupted()
            finally:
                await asyncio.sleep(0.06)
                cleaned = True
    assert cleaned
    await asyncio.sleep(0.04)
    assert asyncio.current_task().cancelling() == 0


async def test_the_exception_of_the_body_comes_out_with_a_note_about_the_loss(contest):
    with pytest.raises(KeyError) as caught:
        async with contest.subject() as lease:
            await contest.delete_keys(lease)
            raise KeyError("the body's own")
    (note,) = caught.value.__notes__
    assert "was lost" in note


async def test_an_outside_cancel_stays_a_cancel_when_the_lease_is_lost_too(site, contest):
    holder = await Visitor(contest.subject()).inside()
    await holder.lease.release()
    await holder.cancel()
    await site.emptied()

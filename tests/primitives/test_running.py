"""An election that campaigns in the background of a service."""

import asyncio
from contextlib import AsyncExitStack, suppress

import anyio

from asynclock import Election
from tests.support.actors import LONG, interrupted
from tests.support.observing import warned
from tests.support.waiting import eventually, queued


async def test_it_leads_for_the_block_and_then_hands_over(redis, name, election, leftovers, caplog):
    standby = Election(redis, name, ttl=LONG)
    async with AsyncExitStack() as later:
        assert not election.is_leader
        async with election.running(lambda _: interrupted()):
            await eventually(lambda: election.is_leader)
            await later.enter_async_context(standby.running(lambda _: interrupted()))
            await queued(election, 1)
            assert not standby.is_leader
        assert not election.is_leader
        await eventually(lambda: standby.is_leader)
    assert not leftovers()
    assert not warned(caplog, name)


async def test_an_error_is_logged_and_the_pause_grows(election, caplog):
    async def work(lease):
        starts.append(asyncio.get_running_loop().time())
        if len(starts) < 4:
            raise [KeyError, asyncio.CancelledError, OSError][len(starts) - 1]
        await interrupted()

    starts = []
    async with election.running(work):
        await eventually(lambda: len(starts) == 4)
        assert election.is_leader
    assert [each.exc_info[0] for each in caplog.records if each.exc_info] == [
        KeyError,
        asyncio.CancelledError,
        OSError,
    ]
    assert all(starts[n + 1] - starts[n] >= 0.1 * 2**n for n in range(3))


async def test_work_that_returns_is_run_again(election):
    async def work(lease):
        fences.append(lease.fence)

    fences = []
    async with election.running(work):
        await eventually(lambda: len(fences) == 2)
    assert fences[0] < fences[1]


async def test_is_leader_is_false_from_the_loss_on_though_cleanup_runs(election):
    async def work(lease):
        try:
            await election.revoke()
            await interrupted()
        finally:
            seen.append(election.is_leader)

    seen = []
    async with election.running(work):
        await eventually(lambda: seen)
    assert seen[0] is False


async def test_leaving_stops_work_that_swallows_a_cancel_and_waits_for_its_cleanup(
    election, leftovers
):
    async def work(lease):
        with suppress(asyncio.CancelledError):
            await interrupted()
        try:
            await interrupted()
        finally:
            await asyncio.sleep(0.05)
            cleaned.append(lease.remaining > 0)

    cleaned = []
    with anyio.CancelScope() as scope:  # as Starlette ends a lifespan that is cancelled
        async with election.running(work):
            await eventually(lambda: election.is_leader)
            scope.cancel()
    assert cleaned == [True]
    await eventually(lambda: not leftovers())


async def test_a_refusal_that_ends_run_does_not_end_running(server, name, caplog):
    async with server.client(username="late", password="secret") as client:
        election = Election(client, name, ttl=1)
        async with election.running(lambda _: interrupted()):
            await eventually(lambda: warned(caplog, "failed; campaigning again"))
            server.admin.execute_command("ACL SETUSER late on >secret ~* &* +@all")
            await eventually(lambda: election.is_leader)

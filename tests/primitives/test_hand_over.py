"""detach and resume: a request takes the lock, and a worker finishes the job."""

import asyncio

import pytest

from asynclock import (
    Election,
    Lock,
    LockLost,
    LockTimeout,
    LossKind,
    MultiLock,
    Quorum,
    RWLock,
    Semaphore,
    Store,
)
from tests.support.actors import LONG, Visitor, cycle, line_up, soon
from tests.support.observing import warned
from tests.support.waiting import eventually

KINDS = {
    "lock": Lock,
    "writer": lambda redis, name, **options: RWLock(redis, name, **options).write(),
    "semaphore": lambda redis, name, **options: Semaphore(redis, name, 2, permits=2, **options),
}


async def ticket_of(lock, **options):
    return await (await lock.acquire()).detach(**options)


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
async def test_the_name_stays_taken_until_the_ticket_is_resumed_and_released(
    redis, name, kind, leftovers, caplog
):
    ours, theirs = (kind(Store(redis), name, ttl=LONG) for _ in range(2))
    async with ours as first:
        (waiter,) = await line_up(ours)
        ticket = await first.detach(ttl=LONG)
        await asyncio.sleep(0.03)  # and nothing is cancelled
    assert ticket.isascii() and ticket.isprintable()
    with pytest.raises(LockLost) as caught:
        first.check()
    assert caught.value.kind is LossKind.detached
    assert [holder.state for holder in (await ours.inspect()).holders] == ["detached"]
    async with await theirs.resume(ticket) as second:
        assert second.fence > first.fence
        assert not waiter.entered
    await waiter.leave()
    assert not leftovers()
    assert not warned(caplog, name)


async def test_of_many_who_resume_one_ticket_one_succeeds(lock, rival):
    ticket = await ticket_of(lock())
    attempts = [each().resume(ticket) for each in (lock, rival) * 3]
    outcomes = await asyncio.gather(*attempts, return_exceptions=True)
    (lease,) = [outcome for outcome in outcomes if not isinstance(outcome, LockLost)]
    await lease.release()
    with pytest.raises(LockLost):
        await lock().resume(ticket)


async def test_a_ticket_is_not_renewed_and_its_name_passes_on(lock, rival):
    ticket = await ticket_of(lock(), ttl=0.2)
    async with asyncio.timeout(15), rival() as lease:
        with pytest.raises(LockLost):
            await lock().resume(ticket)
        lease.check()


async def test_a_resumed_lease_is_renewed(lock):
    async with await lock(ttl=0.6).resume(await ticket_of(lock(), ttl=0.6)) as lease:
        await asyncio.sleep(0.9)
        lease.check()


async def test_a_revoked_ticket_is_lost_and_frees_the_name(lock):
    ticket = await ticket_of(lock())
    assert await lock().revoke()
    with pytest.raises(LockLost):
        await lock().resume(ticket)
    await soon(cycle(lock()))


async def test_text_that_is_no_ticket_for_the_name_is_refused(redis, lock):
    foreign = await ticket_of(Lock(redis, "another"))
    for text in ("", "nonsense", "é\0\udcff", foreign, foreign[:-1], b"\xff"):
        with pytest.raises(ValueError, match="ticket"):
            await lock().resume(text)
    for other in (None, 7):
        with pytest.raises(TypeError, match="ticket"):
            await lock().resume(other)
    await (await Lock(redis, "another").resume(foreign)).release()


async def test_what_cannot_be_handed_over_says_so_and_stays_held(redis, servers, name):
    quorum = Quorum([server.client() for server in servers], restart_grace=0)
    for lock in (RWLock(redis, name).read(), MultiLock(redis, [name]), Lock(quorum, name)):
        async with lock as lease:
            with pytest.raises(TypeError, match="cannot be detached"):
                await lease.detach()
            with pytest.raises(TypeError, match="cannot be detached"):
                await lock.resume("ticket")
            lease.check()


async def test_a_bad_ttl_or_another_tasks_block_leaves_the_lease_as_it_was(lock):
    holder = await Visitor(lock()).inside()
    with pytest.raises(RuntimeError, match="another task"):
        await holder.lease.detach()
    await holder.leave()
    async with lock() as lease:
        with pytest.raises(ValueError, match="ttl"):
            await lease.detach(ttl=0)
        lease.check()


@pytest.mark.parametrize("ending", ["released", "detached", "revoked", "gone"])
async def test_a_lease_that_has_ended_gives_no_ticket(redis, key, lock, ending):
    lease = await lock().acquire()
    end = {"released": lease.release, "detached": lease.detach, "revoked": lock().revoke}
    await (redis.delete(key) if ending == "gone" else end[ending]())
    with pytest.raises(LockLost) as caught:
        await lease.detach()
    assert caught.value.kind == ending


async def test_a_leader_may_hand_its_term_over(redis, name, lock):
    ticket = await Election(redis, name).run(lambda lease: lease.detach())
    await (await lock().resume(ticket)).release()


async def test_after_a_lost_reply_to_detach_the_ticket_is_good_once(proxy, remote, rival, name):
    await (await remote().resume(await ticket_of(remote()))).release()  # loads the scripts
    lease = await remote().acquire()
    dropped = proxy.drop_reply(name.encode())
    ticket = await soon(lease.detach())
    assert dropped.done()
    assert lease.remaining == 0
    async with await rival().resume(ticket):
        with pytest.raises(LockLost):
            await remote().resume(ticket)


async def test_after_a_lost_reply_to_resume_there_is_one_holder(proxy, remote, rival, name):
    await (await remote().resume(await ticket_of(remote()))).release()
    ticket = await ticket_of(rival())
    dropped = proxy.drop_reply(name.encode())
    async with await soon(remote().resume(ticket)) as lease:
        assert dropped.done()
        with pytest.raises(LockLost):
            await rival().resume(ticket)
        with pytest.raises(LockTimeout):
            await rival(wait=0).acquire()
        assert [holder.fence for holder in (await rival().inspect()).holders] == [lease.fence]


@pytest.mark.parametrize("call", ["detach", "resume"])
async def test_a_cancel_while_the_reply_is_on_its_way_leaves_nothing(
    proxy, remote, rival, leftovers, call
):
    async def holders():
        return [(each.state, each.fence) for each in (await rival().inspect()).holders]

    await (await remote().resume(await ticket_of(remote()))).release()
    lease = await remote().acquire()
    request = lease.detach() if call == "detach" else remote().resume(await lease.detach())
    before = await holders()
    proxy.hold_replies()
    task = asyncio.create_task(request)
    while await holders() == before:
        assert not task.done()
    task.cancel()
    await soon(asyncio.wait([task]))
    proxy.release()
    assert task.cancelled()
    await eventually(lambda: not leftovers())


async def test_max_hold_limits_a_lease_and_not_its_ticket(server, key, lock):
    async with lock(max_hold=5, stall_grace=1) as lease:
        await lease.detach(ttl=300)
    assert server.admin.ttl(key) > 200
    with pytest.raises(LockTimeout, match="a ticket from"):
        await lock(wait=0).acquire()


async def test_a_ticket_may_come_back_from_a_queue_as_bytes(redis, lock):
    first = await lock().acquire()
    await redis.rpush("jobs", await first.detach())
    async with await lock().resume(await redis.lpop("jobs")) as second:
        assert second.fence > first.fence

"""Labels, the holders in a timeout, the kind of a loss, and revoking one holder."""

import json

import pytest

from asynclock import (
    Election,
    Lock,
    LockLost,
    LockTimeout,
    LossKind,
    MultiLock,
    RWLock,
    Semaphore,
    Store,
)
from tests.support.actors import LONG, Visitor, cycle, interrupted, line_up

LABEL = "invoice 7 = 100%\r\n\x1b[2J \0 Köln"


@pytest.mark.parametrize(
    "make",
    [
        Lock,
        lambda redis, name, **options: Semaphore(redis, name, 1, **options),
        lambda redis, name, **options: RWLock(redis, name, **options).write(),
        lambda redis, name, **options: MultiLock(redis, [name], **options),
    ],
)
async def test_a_label_is_shown_as_it_was_given(redis, name, lock, make):
    async with make(redis, name, label=LABEL):
        (waiter,) = await line_up(make(redis, name, label="é" * 128), at=lock())
        snapshot = await lock().inspect()
    await waiter.leave()
    assert [each.label for each in snapshot.holders + snapshot.waiters] == [LABEL, "é" * 128]


async def test_a_leader_has_a_label_and_a_plain_lock_has_none(redis, name, lock):
    election = Election(redis, name, label=LABEL)
    assert (await election.run(lambda _: election.inspect())).holders[0].label == LABEL
    async with lock():
        assert (await lock().inspect()).holders[0].label is None


async def test_a_timeout_lists_five_holders_and_names_the_first_on_one_line(redis, name):
    leases = [await Semaphore(redis, name, 7, label=f"{n} {LABEL}").acquire() for n in range(7)]
    for wait in (0, 0.05):
        with pytest.raises(LockTimeout) as caught:
            await Semaphore(redis, name, 7, wait=wait).acquire()
        holders = caught.value.holders
        assert len(holders) == 5
        assert repr(holders[0].label) in str(caught.value)
        assert str(caught.value).isprintable()
    for lease in leases:
        await lease.release()


@pytest.mark.parametrize("kind", ["revoked", "gone", "max_hold", "closed", "expired"])
async def test_a_loss_has_a_kind_that_survives_a_job_queue(server, redis, name, key, kind):
    store = Store(redis)
    lock = Lock(store, name, ttl=0.5, max_hold=0.3 if kind == "max_hold" else None)
    with pytest.raises(LockLost) as caught:
        async with lock:
            match kind:
                case "revoked":
                    await lock.revoke()
                case "gone":
                    await redis.delete(key)
                case "closed":
                    await store.aclose()
                case "expired":
                    server.freeze()
            await interrupted()
    server.thaw()
    rebuilt = LockLost(*json.loads(json.dumps(caught.value.args)))
    assert caught.value.kind is rebuilt.kind is LossKind(kind)


async def test_revoking_a_fence_spares_the_other_holders(redis, name):
    semaphore = Semaphore(redis, name, 2, ttl=LONG)
    first, second = [await Visitor(semaphore).inside() for _ in range(2)]
    assert not await semaphore.revoke(fence=second.lease.fence + 1)
    assert not await semaphore.revoke(fence=0)
    assert await semaphore.revoke(fence=first.lease.fence)
    with pytest.raises(LockLost):
        await first.leave()
    await second.leave()


async def test_a_stale_fence_does_not_revoke_the_next_holder(redis, name, lock):
    stale = await cycle(lock())
    async with lock():
        for each in (RWLock(redis, name), Election(redis, name), MultiLock(redis, [name])):
            assert not await each.revoke(fence=stale)
        with pytest.raises(TypeError, match="fence"):
            await lock().revoke(fence=str(stale))

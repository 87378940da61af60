"""Short leases, and `stall_grace`, which tells a stalled holder from a dead one."""

import asyncio
import json
import sys
from subprocess import PIPE
from time import monotonic

import pytest

from asynclock import Lock, LockTimeout
from tests.leases import holder as program
from tests.support.actors import cycle
from tests.support.processes import Child
from tests.support.steps import join_queue, renewed
from tests.support.waiting import eventually, queued

FOR_EVER = 600


class Process(Child):
    def __init__(self, server, name, holder_kind, options):
        command = [sys.executable, "-m", program.__name__, server.url, name, holder_kind]
        super().__init__([*command, json.dumps(options)], stdin=PIPE, stdout=PIPE, text=True)

    async def reports(self, expected):
        step, time = (await asyncio.to_thread(self.process.stdout.readline)).split()
        assert step == expected
        return float(time)

    def sleep(self, seconds):
        print(seconds, file=self.process.stdin, flush=True)


@pytest.fixture
def spawn(server, name, stack):
    async def spawn(holder_kind="lock", holding=True, **options):
        child = Process(server, name, holder_kind, {"ttl": 1, **options})
        stack.enter_context(child.process)
        stack.callback(child.kill)
        child.asked = await child.reports("asking")
        if holding:
            await child.reports("holding")
        return child

    return spawn


@pytest.fixture
def patient(redis, name):
    return Lock(redis, name, ttl=FOR_EVER, wait=20)


@pytest.fixture(params=program.KINDS)
def holder_kind(request):
    return request.param


@pytest.fixture
def opponent(redis, name, holder_kind):
    """What a holder of that holder_kind keeps out."""
    return program.KINDS["lock" if holder_kind == "read" else holder_kind](
        redis, name, ttl=FOR_EVER, wait=20
    )


async def overdue(patient):
    async def reached():
        (holder,) = (await patient.inspect()).holders
        return holder.time_left == 0

    await eventually(reached)


@pytest.mark.parametrize("work", [0, 20_000], ids=["empty passes", "short passes"])
async def test_many_one_second_leases_survive_on_a_busy_loop(redis, work):
    async def keep_busy():
        while True:
            sum(range(work))
            await asyncio.sleep(0)

    locks = [Lock(redis, f"order:{n}", ttl=1, wait=20) for n in range(300)]
    await locks[0].locked()
    leases = await asyncio.gather(*(patient.acquire() for patient in locks))
    busy = asyncio.create_task(keep_busy())
    for _ in range(6):
        await renewed(1, *leases)
    busy.cancel()
    await asyncio.gather(*(lease.release() for lease in leases))


@pytest.mark.parametrize("grace", [0, FOR_EVER])
async def test_a_killed_holder_gets_no_grace(spawn, holder_kind, opponent, grace):
    holder = await spawn(holder_kind, stall_grace=grace)
    waiter = await join_queue(opponent)
    holder.kill()
    await (await waiter).release()
    assert monotonic() >= holder.asked + 1


async def test_by_default_a_stalled_holder_gets_no_grace(spawn, patient):
    holder = await spawn()
    holder.freeze()
    async with patient:
        holder.thaw()
        holder.sleep(0)
        await eventually(lambda: not holder.running)
        assert "lost" in holder.process.stdout.read()


async def test_a_blocked_loop_lets_nobody_in_and_keeps_the_lease(spawn, holder_kind, opponent):
    holder = await spawn(holder_kind)
    holder.sleep(2)
    async with opponent:
        entered = monotonic()
    assert entered > await holder.reports("awake")
    await holder.reports("left")


async def test_a_holder_killed_during_its_grace_loses_the_rest_of_it(spawn, holder_kind, opponent):
    holder = await spawn(holder_kind, stall_grace=FOR_EVER)
    holder.freeze()
    await overdue(opponent)
    waiter = await join_queue(opponent)
    holder.kill()
    await (await waiter).release()


async def test_an_overdue_holder_keeps_out_those_who_try_once(spawn, redis, patient, name):
    holder = await spawn(stall_grace=FOR_EVER)
    holder.freeze()
    await overdue(patient)
    with pytest.raises(LockTimeout):
        await Lock(redis, name, wait=0).acquire()


async def test_the_grace_ends_though_the_holder_stays_connected(spawn, patient):
    holder = await spawn(stall_grace=1.5)
    holder.freeze()
    await cycle(patient)
    assert monotonic() >= holder.asked + 1 + 1.5


async def test_max_hold_caps_the_grace(spawn, patient):
    holder = await spawn(stall_grace=FOR_EVER, max_hold=2.5)
    holder.freeze()
    await cycle(patient)
    assert monotonic() >= holder.asked + 2.5


async def test_a_frozen_waiter_gets_no_grace(spawn, patient):
    lease = await patient.acquire()
    frozen = await spawn(holding=False, ttl=2, stall_grace=FOR_EVER)
    await queued(patient, 1)
    waiter = await join_queue(patient, 2)
    frozen.freeze()
    await lease.release()
    await (await waiter).release()
    assert monotonic() >= frozen.asked + 2


async def test_a_waiter_that_is_handed_the_lock_gets_its_grace(spawn, patient):
    async with patient:
        holder = await spawn(holding=False, stall_grace=FOR_EVER)
        await queued(patient, 1)
    await holder.reports("holding")
    holder.freeze()
    await overdue(patient)


async def test_the_grace_does_not_lengthen_the_holders_own_deadline(redis, name):
    async with Lock(redis, name, ttl=10, stall_grace=FOR_EVER) as lease:
        assert lease.remaining <= 9

"""When a task whose lease is lost is cancelled again, with no server and in virtual time."""

import asyncio
from asyncio import CancelledError, create_task, current_task, sleep
from collections.abc import Coroutine
from contextlib import AsyncExitStack, suppress
from functools import partial

import pytest

from asynclock import LockLost
from asynclock._api import cancellation, task_inspection
from tests.blocks import by_hand
from tests.blocks.by_hand import LONG, outcome, settle, start

bench = by_hand.bench


@pytest.fixture(params=["inspected", "plain"])
def either_way(request, monkeypatch):
    if request.param == "plain":
        monkeypatch.setattr(task_inspection, "AVAILABLE", False)
        monkeypatch.delattr(task_inspection, "exceptions_handled")
        monkeypatch.delattr(task_inspection, "tasks_awaited")


async def guarded(bench, body):
    async with bench.lock():
        await body()


async def lose(bench, body):
    """Run the body in a block of a new task, and lose the lease once it waits."""
    task = await start(guarded(bench, body))
    bench.holds[-1].revoke()
    return task


async def swallow(times=3, kept=None):
    for _ in range(times):
        try:
            await sleep(LONG)
        except CancelledError as error:
            if kept is not None:
                kept.append(error)


async def clean_up(seconds, error=None):
    try:
        await sleep(LONG)
    finally:
        await sleep(seconds)
        if error:
            raise error


async def directly(body):
    await body()


async def in_task(body):
    await create_task(body())


async def in_gather(body):
    await asyncio.gather(body())


async def in_wait_for(body):
    await asyncio.wait_for(body(), 60)


async def in_group(body):
    async with asyncio.TaskGroup() as group:
        group.create_task(body())
        group.create_task(sleep(LONG))


async def two_deep(body):
    await in_task(partial(in_group, body))


class Opaque(Coroutine):
    """It hides a coroutine from inspection, as a compiled one is hidden."""

    def __init__(self, coroutine):
        self.coroutine = coroutine

    def send(self, value=None):
        return self.coroutine.send(value)

    def throw(self, *details):
        return self.coroutine.throw(*details)

    def __await__(self):
        return self

    __next__ = send


async def out_of_sight(body):
    await Opaque(body())


PLACES = [directly, in_task, in_gather, in_wait_for, in_group, two_deep, out_of_sight]


@pytest.mark.parametrize("run", PLACES)
async def test_a_swallowed_cancel_is_followed_by_another_and_all_are_taken_back(bench, run):
    task = await lose(bench, partial(run, swallow))
    assert (await outcome(task), task.cancelling()) == (LockLost, 0)
    assert bench.now < 0.1


@pytest.mark.parametrize(("needs", "gets"), [(0.5, 0.5), (LONG, 1)])
@pytest.mark.parametrize("run", PLACES)
async def test_cleanup_gets_a_second_and_no_more(bench, run, needs, gets):
    await sleep(3)
    task = await lose(bench, partial(run, partial(clean_up, needs)))
    assert await outcome(task) is LockLost
    assert bench.now - 3 == pytest.approx(gets, abs=0.02)


@pytest.mark.parametrize("run", [directly, in_task, in_gather])
@pytest.mark.parametrize("passes", range(4))
async def test_the_error_of_a_failed_rollback_is_never_replaced(bench, run, passes):
    async def roll_back():
        await swallow(1)
        try:
            await sleep(LONG)
        finally:
            for _ in range(passes):
                await sleep(0)
            raise KeyError

    assert await outcome(await lose(bench, partial(run, roll_back))) is KeyError


@pytest.mark.parametrize(
    ("run", "is_available", "after"),
    [(directly, True, 0), (directly, False, 1), (out_of_sight, True, 1)],
)
async def test_a_cancel_that_is_kept_counts_as_cleanup_only_where_code_cannot_be_seen(
    bench, monkeypatch, run, is_available, after
):
    monkeypatch.setattr(task_inspection, "AVAILABLE", is_available)
    kept = []
    await outcome(await lose(bench, partial(run, partial(swallow, 2, kept))))
    assert bench.now == pytest.approx(after, abs=0.05)
    assert [str(error) for error in kept] == ["lock 'name' was lost"] * 2


async def test_a_swallowed_cancel_is_followed_up_in_consecutive_passes(bench, either_way):
    times = []

    async def spin():
        await swallow(1)
        while len(times) < 40:
            with suppress(CancelledError):
                await sleep(LONG)
            times.append(bench.now)

    await outcome(await lose(bench, spin))
    bursts = [times.count(each) for each in sorted(set(times))]
    assert cancellation._PASSES <= min(bursts[:-1]) <= max(bursts) <= cancellation._PASSES + 1
    assert bench.now < 0.1


async def after_brief_cleanup():
    with suppress(CancelledError):
        try:
            await sleep(LONG)
        finally:
            await sleep(0)
            await sleep(0)
    await sleep(LONG)


async def handling_another_error():
    await swallow(1)
    try:
        raise KeyError
    except KeyError:
        await sleep(LONG)


async def beside_a_cancelled_task():
    with suppress(CancelledError):
        await (cancelled := create_task(sleep(LONG)))
    await asyncio.gather(cancelled, sleep(LONG), return_exceptions=True)


async def waiting_for_earlier_cleanup():
    child = create_task(clean_up(LONG))
    await sleep(0)
    child.cancel()
    await child


@pytest.mark.parametrize(
    "body",
    [
        after_brief_cleanup,
        handling_another_error,
        beside_a_cancelled_task,
        waiting_for_earlier_cleanup,
    ],
)
async def test_what_only_looks_like_the_cleanup_of_a_loss_gets_no_time(bench, body):
    assert (await outcome(await lose(bench, body)), bench.now) == (LockLost, 0)


async def test_a_child_that_has_ended_does_not_prolong_the_cleanup(bench):
    async def body():
        try:
            await create_task(sleep(LONG))
        finally:
            await sleep(LONG)

    await outcome(await lose(bench, body))
    assert bench.now == pytest.approx(1, abs=0.02)


async def test_an_error_that_is_on_its_way_to_the_task_is_not_replaced(bench):
    async def body():
        with suppress(CancelledError):
            await first
        await second

    first, second = asyncio.Future(), asyncio.Future()
    task = await start(guarded(bench, body))
    first.add_done_callback(lambda _: second.set_exception(KeyError()))
    bench.holds[0].revoke()
    assert await outcome(task) is KeyError


async def test_a_compiled_task_that_was_about_to_go_on_takes_no_further_step(bench):
    event, steps = asyncio.Event(), []

    async def body():
        steps.append(await event.wait())

    task = await start(Opaque(guarded(bench, body)))
    event.set()
    bench.holds[0].revoke()
    assert (await outcome(task), steps) == (LockLost, [])


async def test_a_guard_ends_with_its_task_although_the_block_stays_open(bench):
    async def main():
        await stack.enter_async_context(bench.lock())
        await sleep(LONG)

    stack = AsyncExitStack()
    task = await start(main())
    bench.holds[0].revoke()
    await settle()
    assert (task.cancelled(), task in cancellation.guards) == (True, False)
    with pytest.raises(LockLost):
        await stack.aclose()


async def test_a_cancel_from_outside_at_the_time_of_the_loss_stays_one(bench, either_way):
    task = await lose(bench, partial(sleep, LONG))
    task.cancel()
    assert (await outcome(task), task.cancelling()) == (CancelledError, 1)


async def test_a_guard_leaves_the_event_loop_idle_during_cleanup(bench, monkeypatch):
    task, passes = await lose(bench, partial(clean_up, 0.5)), []
    selector = asyncio.get_running_loop()._selector
    monkeypatch.setattr(selector, "select", lambda wait: passes.append(wait) or bench.skip(wait))
    await outcome(task)
    assert len(passes) < 100


async def test_a_second_loss_does_not_cut_into_the_cleanup_of_the_first(bench, either_way):
    async def inner():
        async with bench.lock("inner"):
            await clean_up(LONG)

    task = await lose(bench, inner)
    await sleep(0.5)
    bench.holds[0].revoke()
    assert (await outcome(task), task.exception().name) == (LockLost, "name")
    assert bench.now == pytest.approx(1, abs=0.02)


async def test_a_task_is_guarded_afresh_at_each_loss_and_never_after_its_block(bench, either_way):
    for count in range(2):
        asyncio.get_running_loop().call_later(1, lambda: bench.holds[-1].revoke())
        with pytest.raises(LockLost):
            await guarded(bench, swallow)
        assert (bench.now, current_task().cancelling()) == (pytest.approx(count + 1, abs=0.1), 0)
    await sleep(LONG)


@pytest.mark.parametrize("how", ["itself", "an eager task", "a compiled coroutine"])
async def test_a_task_that_finds_the_loss_and_leaves_at_once_is_not_cancelled(
    bench, monkeypatch, how
):
    async def body():
        with monkeypatch.context() as patch:
            if how == "an eager task":  # Python 3.11 has none, so this stands in for one.
                patch.setattr(asyncio, "current_task", object)
            bench.holds[0].revoke()

    async def main():
        with pytest.raises(LockLost):
            await guarded(bench, body)
        await sleep(LONG)

    task = create_task(Opaque(main()) if how == "a compiled coroutine" else main())
    assert await outcome(task) is None


@pytest.mark.parametrize("is_news", [False, True])
@pytest.mark.parametrize(("needs", "gets"), [(0.5, 0.5), (LONG, 1)])
async def test_cleanup_from_before_the_cancel_gets_time_only_if_the_loss_began_it(
    bench, is_news, needs, gets
):
    await sleep(3)
    with pytest.raises(LockLost):
        async with bench.lock() as lease:
            bench.holds[0].revoke()
            try:
                if is_news:
                    lease.check()
                raise LockLost("another", "it was lost earlier", by_hand.REVOKED.kind)
            except LockLost:
                with suppress(CancelledError):
                    await sleep(needs)
                await swallow(0 if is_news else 2)
    assert bench.now - 3 == pytest.approx(gets if is_news else 0, abs=0.05)


@pytest.mark.parametrize("is_spent", [False, True])
async def test_a_cancel_from_outside_stays_one_unless_the_task_had_finished_with_it(
    bench, is_spent
):
    async def body():
        await (swallow(1) if is_spent else clean_up(LONG))
        await sleep(LONG)

    task = await start(guarded(bench, body))
    task.cancel()
    await settle()
    bench.holds[0].revoke()
    assert (await outcome(task), task.cancelling()) == (LockLost if is_spent else CancelledError, 1)


async def swallow_after(*cleanups):
    for seconds in cleanups:
        with suppress(CancelledError):
            await clean_up(seconds)
    await sleep(LONG)


@pytest.mark.parametrize("swallowed", [0, cancellation._PASSES])
async def test_work_that_gather_leaves_behind_is_found_also_before_a_pause(bench, swallowed):
    async def fan_out():
        await asyncio.gather(sleep(LONG), straggler)

    async def body():
        await swallow(swallowed)
        await child

    straggler = await start(swallow_after(0.02))
    child = await start(fan_out())
    assert await outcome(await lose(bench, body)) is LockLost
    assert (await outcome(straggler), bench.now < 0.1) == (CancelledError, True)


@pytest.mark.parametrize("run", [directly, in_task])
@pytest.mark.parametrize(
    ("cleanups", "ends_at"), [([0], 0), ([0.5], 0.5), ([0.6, 0.6], 1.2 + LONG)]
)
async def test_work_that_gather_leaves_behind_is_followed_for_a_second(
    bench, run, cleanups, ends_at
):
    async def main():
        with pytest.raises(LockLost):
            await guarded(bench, lambda: asyncio.gather(sleep(LONG), straggler))
        await sleep(LONG)

    straggler = create_task(run(partial(swallow_after, *cleanups)))
    task = await start(main())
    bench.holds[0].revoke()
    await outcome(straggler)
    assert bench.now == pytest.approx(ends_at, abs=0.1)
    assert (await outcome(task), task.cancelling()) == (None, 0)


async def test_a_child_that_is_cancelled_after_its_parents_cleanup_gets_a_second_too(bench):
    async def body():
        async with asyncio.TaskGroup() as group:
            group.create_task(clean_up(0.3))
            await clean_up(0.9)

    assert await outcome(await lose(bench, body)) is LockLost
    assert bench.now == pytest.approx(1.2, abs=0.02)


async def test_a_task_that_the_cancel_did_not_reach_is_left_alone(bench):
    async def body():
        try:
            await sleep(LONG)
        finally:
            await rollback

    rollback = create_task(sleep(0.5))
    assert (await outcome(await lose(bench, body)), await outcome(rollback)) == (LockLost, None)


@pytest.mark.parametrize(("body", "takes"), [(swallow, 0), (partial(clean_up, 3), 3)])
async def test_stop_cancels_until_the_task_ends_and_never_cuts_into_cleanup(
    bench, either_way, body, takes
):
    task = await start(body())
    await cancellation.stop(task)
    assert (task.done(), bench.now) == (True, pytest.approx(takes, abs=0.1))
    await cancellation.stop(task)


@pytest.mark.parametrize("is_stopped_first", [False, True])
async def test_to_a_block_that_is_lost_a_stop_comes_from_outside(bench, is_stopped_first):
    task = await start(guarded(bench, partial(clean_up, 0.5)))
    if not is_stopped_first:
        bench.holds[0].revoke()
    stopping = await start(cancellation.stop(task))
    bench.holds[0].revoke()
    await stopping
    assert await outcome(task) is CancelledError

"""Which exit ends a block and whom a loss stops, with no server and in virtual time."""

import asyncio
import gc
import sys
import weakref
from asyncio import CancelledError, current_task, sleep
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, suppress
from contextvars import copy_context
from unittest.mock import Mock

import pytest

from asynclock import Lock, LockLost, current_lease
from asynclock._api.lease import state_of
from asynclock._core import telemetry
from asynclock._core.hold import FORKED
from tests.blocks import by_hand
from tests.blocks.by_hand import LONG, REVOKED, on_thread, outcome, settle, start

bench = by_hand.bench


async def in_statement(lock, body):
    async with lock:
        await body()


async def in_lease(lock, body):
    async with await lock.acquire():
        await body()


async def on_stack(lock, body):
    async with AsyncExitStack() as stack:
        await stack.enter_async_context(lock)
        await body()


class Wrapper:
    """It calls the two methods by hand."""

    def __init__(self, lock):
        self.lock = lock

    async def __aenter__(self):
        return await self.lock.__aenter__()

    async def __aexit__(self, *details):
        return await self.lock.__aexit__(*details)


async def in_wrapper(lock, body):
    await in_statement(Wrapper(lock), body)


async def stream(lock, pause=0):
    async with lock as lease:
        yield lease
        await sleep(pause)
        yield lease


@asynccontextmanager
async def managed(lock):
    async with lock as lease:
        yield lease


async def in_generator(lock, body):
    await in_statement(managed(lock), body)


async def relay(inner):
    async with aclosing(inner):
        async for each in inner:
            yield each


async def step(generator):
    return await anext(generator)


async def close(generator):
    await generator.aclose()


async def leave(lock):
    await lock.__aexit__(None, None, None)


def work():
    return sleep(LONG)


async def swallow_a_cancel():
    current_task().cancel()
    with suppress(CancelledError):
        await work()


every_way = pytest.mark.parametrize(
    "enter", [in_statement, in_lease, on_stack, in_wrapper, in_generator]
)


# An exit


@every_way
@pytest.mark.parametrize("error", [None, KeyError, CancelledError])
async def test_a_block_holds_until_its_exit_which_waits_for_the_release(bench, enter, error):
    async def body():
        assert (current_lease().name, bench.released) == ("name", [False])
        bench.holds[0].delay = 0.5
        if error:
            raise error

    assert await outcome(await start(enter(bench.lock(), body))) is error
    assert (bench.now, bench.holds[0].released_on) == (0.5, asyncio.get_running_loop())


@every_way
async def test_a_task_that_lives_on_keeps_nothing_of_a_block_that_has_ended(bench, enter):
    leases = []

    async def body():
        leases.append(weakref.ref(current_lease()))

    async with bench.lock("outer") as outer:
        await enter(bench.lock(), body)
        assert (current_lease(), leases[0]()) == (outer, None)
    assert current_lease() is None


@every_way
@pytest.mark.parametrize("error", [None, KeyError])
async def test_a_cancel_during_the_release_stays_a_cancel(bench, enter, error):
    async def body():
        bench.holds[0].delay = 0.5
        if error:
            raise error

    task = await start(enter(bench.lock(), body))
    task.cancel()
    assert (await outcome(task), bench.released) == (CancelledError, [True])


async def test_a_stack_that_another_event_loop_closes_is_released_on_that_loop(bench):
    async def close_there():
        await stack.aclose()
        assert bench.holds[0].released_on is asyncio.get_running_loop()

    stack = AsyncExitStack()
    await start(stack.enter_async_context(bench.lock()))
    on_thread(asyncio.run, close_there())


@pytest.mark.parametrize("is_lost", [False, True])
async def test_of_the_blocks_on_one_lease_the_last_releases_and_each_raises_a_loss(bench, is_lost):
    lease = await bench.lock(cancel_on_loss=False).acquire()
    first, last = [await start(in_statement(lease, lambda n=n: sleep(n))) for n in (1, 2)]
    if is_lost:
        bench.holds[0].revoke()
    expected = LockLost if is_lost else None
    assert (await outcome(first), bench.now, bench.released) == (expected, 1, [False])
    assert (await outcome(last), bench.now, bench.released) == (expected, 2, [True])


@pytest.mark.parametrize("enter", [in_statement, on_stack, in_generator])
@pytest.mark.parametrize("is_followed", [False, True])
async def test_a_span_is_current_in_a_block_unless_that_is_in_a_generator(
    bench, monkeypatch, enter, is_followed
):
    trace = follow(monkeypatch, "entry" if is_followed else None)
    await enter(bench.lock(), work)
    assert trace.entered.called == (enter is not in_generator)
    exits = [call.args for call in trace.exited.mock_calls]
    assert exits == [("entry",)] * (is_followed and enter is not in_generator)


def follow(monkeypatch, entry="entry"):
    trace = Mock(entered=Mock(return_value=entry))
    monkeypatch.setattr(telemetry, "is_on", lambda: True)
    monkeypatch.setattr(telemetry, "waiting", lambda *_: trace)
    return trace


async def test_a_span_is_ended_only_in_the_task_that_it_was_made_current_in(bench, monkeypatch):
    trace, stack = follow(monkeypatch), AsyncExitStack()
    await stack.enter_async_context(bench.lock())
    await (await start(stack.aclose()))
    assert (trace.exited.called, bench.released) == (False, [True])


@pytest.mark.parametrize("enter", [in_statement, in_wrapper])
async def test_an_entry_that_another_task_awaits_belongs_to_its_caller(bench, monkeypatch, enter):
    class Impatient(Lock):
        def __aenter__(self):
            return asyncio.create_task(super().__aenter__())

    trace = follow(monkeypatch)
    task = await start(enter(Impatient(bench, "name"), work))
    bench.holds[0].revoke()
    assert (await outcome(task), bench.now, trace.entered.called) == (LockLost, 0, False)


async def test_a_lock_cannot_be_entered_outside_a_task(bench):
    lock, errors = bench.lock(), []

    def callback():
        with pytest.raises(RuntimeError, match="inside an asyncio task") as caught:
            in_statement(lock, work).send(None)
        errors.append(caught.type)

    asyncio.get_running_loop().call_soon(callback)
    await settle()
    assert (errors, bench.holds) == ([RuntimeError], [])


# A loss


@every_way
@pytest.mark.parametrize("is_on_thread", [False, True])
async def test_a_loss_cancels_the_body_and_nothing_after_the_block(bench, enter, is_on_thread):
    async def main():
        await swallow_a_cancel()
        with pytest.raises(LockLost):
            await enter(bench.lock(), work)
        assert (bench.now, bench.released, current_task().cancelling()) == (0, [True], 1)
        await work()

    task = await start(main())
    if is_on_thread:
        on_thread(bench.holds[0].revoke)
        assert task.cancelling() == 1, "only its own event loop may touch a task"
    else:
        bench.holds[0].revoke()
        assert task.cancelling() == (1 if enter is in_generator else 2)
    await task


@every_way
@pytest.mark.parametrize("when", ["by the body", "on a thread", "at the release"])
async def test_a_loss_at_the_last_moment_is_raised_and_cancels_nothing(bench, enter, when):
    async def body():
        if when == "by the body":
            bench.holds[0].revoke()
        elif when == "on a thread":
            on_thread(bench.holds[0].revoke)
        else:
            bench.holds[0].late_loss = REVOKED

    with pytest.raises(LockLost):
        await enter(bench.lock(), body)
    await work()


@pytest.mark.parametrize("ending", ["lost", "released"])
@pytest.mark.parametrize("is_seen", [False, True])
@pytest.mark.parametrize("is_shared", [False, True])
async def test_a_lease_that_a_thread_ends_at_the_entry_runs_no_body(
    bench, ending, is_seen, is_shared
):
    lease = await bench.lock().acquire()
    other = is_shared and await start(in_statement(lease, work))
    end = bench.holds[0].revoke if ending == "lost" else lambda: asyncio.run(lease.release())

    class Bodies(list):
        def append(self, block):
            self += [block] * is_seen
            on_thread(end)
            self += [block] * (not is_seen)

    state_of(lease).bodies = Bodies(state_of(lease).bodies)
    with pytest.raises(LockLost):
        await in_statement(lease, pytest.fail)
    assert bench.released == [not is_shared]
    await work()
    assert not other or await outcome(other) is LockLost


@every_way
@pytest.mark.parametrize("error", [KeyError, CancelledError])
async def test_neither_its_own_error_nor_a_cancel_from_outside_is_replaced(bench, enter, error):
    async def body():
        try:
            await work()
        except CancelledError:
            raise error from None

    async def main():
        with pytest.raises(error) as caught:
            await enter(bench.lock(), body)
        assert "was lost" in caught.value.__notes__[0]

    task = await start(main())
    bench.holds[0].revoke()
    if error is CancelledError:
        task.cancel()
    await task


@pytest.mark.parametrize("cancels", [False, True])
async def test_a_cancel_that_the_loss_did_not_send_stays_a_cancel(bench, cancels):
    async def body():
        bench.holds[0].revoke()
        raise CancelledError

    task = await start(in_statement(bench.lock(cancel_on_loss=cancels), body))
    assert await outcome(task) is CancelledError


@pytest.mark.parametrize("lost", [[0], [0, 1], [1, 0]])
@pytest.mark.parametrize("uncancels", [False, True])
async def test_the_outermost_block_that_is_lost_takes_the_cancel(bench, lost, uncancels):
    async def body():
        try:
            await work()
        finally:
            if uncancels:
                current_task().uncancel()

    async def inner():
        with pytest.raises(CancelledError) as caught:
            await in_statement(bench.lock("inner"), body)
        raise caught.value

    task = await start(in_statement(bench.lock("outer"), inner))
    bench.holds[1].delay = 0.5
    for index in lost:
        bench.holds[index].revoke()
    assert await outcome(task) is LockLost
    assert (task.exception().name, task.cancelling()) == ("outer", 0)
    assert bench.now == pytest.approx(0.1), "the inner release gets only a moment"


@pytest.mark.parametrize(
    ("error", "from_outside", "expected"),
    [(KeyError, False, KeyError), (KeyError, True, CancelledError), (None, False, LockLost)],
)
async def test_an_outer_loss_during_a_release_replaces_no_error(
    bench, error, from_outside, expected
):
    async def body():
        bench.holds[1].delay = 0.5
        if error:
            raise error

    async def inner():
        await in_statement(bench.lock("inner"), body)
        pytest.fail("the body went on")

    task = await start(in_statement(bench.lock("outer"), inner))
    bench.holds[0].revoke()
    if from_outside:
        task.cancel()
    assert await outcome(task) is expected


@pytest.mark.parametrize("from_outside", [False, True])
async def test_a_block_in_the_cleanup_of_a_loss_tells_whose_cancel_cuts_it_short(
    bench, from_outside
):
    async def fail():
        bench.holds[1].delay = 0.5
        await sleep(0.95)
        raise KeyError

    async def body():
        try:
            await work()
        finally:
            await in_statement(bench.lock("inner"), fail)

    task = await start(in_statement(bench.lock("outer"), body))
    bench.holds[0].revoke()
    await sleep(0.97)
    if from_outside:
        task.cancel()
    assert await outcome(task) is (CancelledError if from_outside else KeyError)


async def test_a_block_in_the_cleanup_of_a_cancel_from_outside_raises_its_own_loss(bench):
    async def main():
        try:
            await work()
        finally:
            await in_statement(bench.lock(), work)

    task = await start(main())
    task.cancel()
    await settle()
    bench.holds[0].revoke()
    assert (await outcome(task), task.cancelling()) == (LockLost, 1)


async def test_cleanup_that_a_check_has_started_is_not_cancelled_at_once(bench):
    with pytest.raises(LockLost):
        async with bench.lock() as lease:
            try:
                bench.holds[0].revoke()
                lease.check()
            finally:
                await sleep(0.5)
    assert bench.now == 0.5


@pytest.mark.parametrize("error", [KeyError(), GeneratorExit()])
async def test_cleanup_that_knows_nothing_of_the_loss_is_cancelled_at_once(bench, error):
    with pytest.raises(LockLost):
        async with bench.lock():
            try:
                raise error
            finally:
                bench.holds[0].revoke()
                await work()
    assert bench.now == 0


# Generators


@pytest.mark.parametrize("resumes_after", [None, 0.5])
@pytest.mark.parametrize("entered_here", [False, True])
async def test_a_loss_cancels_whoever_reads_the_generator(bench, resumes_after, entered_here):
    generator = relay(stream(bench.lock(), LONG))
    await (step(generator) if entered_here and not resumes_after else await start(step(generator)))
    if resumes_after:
        bench.holds[0].revoke()
        await sleep(resumes_after)
    reader = await start(step(generator))
    bench.holds[0].revoke()
    assert (await outcome(reader), reader.cancelling()) == (LockLost, 0)
    assert bench.now < (resumes_after or 0) + 0.1


async def test_a_cancel_of_the_reader_is_not_excused_by_those_of_the_task_that_entered(bench):
    await swallow_a_cancel()
    generator = stream(bench.lock(), LONG)
    await step(generator)
    reader = await start(step(generator))
    bench.holds[0].revoke()
    asyncio.get_running_loop().call_soon(reader.cancel)
    assert await outcome(reader) is CancelledError


async def test_a_cancelled_reader_that_closes_the_generator_gets_the_loss(bench):
    async def read():
        async with aclosing(stream(bench.lock())) as generator:
            await step(generator)
            await work()

    task = await start(read())
    bench.holds[0].revoke()
    assert (await outcome(task), bench.now) == (LockLost, 0)


@pytest.mark.parametrize(("is_closing", "stops_at"), [(True, 0.5), (False, 0)])
async def test_a_generator_that_is_being_closed_gets_time_to_clean_up(bench, is_closing, stops_at):
    async def tidy():
        async with bench.lock():
            try:
                yield
                raise CancelledError
            finally:
                await sleep(0.5)

    generator = tidy()
    await step(generator)
    task = await start((close if is_closing else step)(generator))
    bench.holds[0].revoke()
    await outcome(task)
    assert (bench.now, bench.released) == (stops_at, [True])


async def test_a_readers_cleanup_waits_for_no_release_and_no_other_task_is_cancelled(bench):
    async def slow_to_release():
        bench.holds[1].delay = 0.5

    async def tidy():
        async with bench.lock() as lease:
            yield lease
            try:
                await work()
            except CancelledError:
                await in_statement(bench.lock("inner"), slow_to_release)
            yield

    generator = tidy()
    lease = await step(generator)
    reader = await start(step(generator))
    bench.holds[0].revoke()
    await reader
    assert bench.now == pytest.approx(0.1)
    assert await outcome(await start(lease.release())) is LockLost
    await generator.aclose()


async def test_a_generator_that_a_cancelled_reader_drops_is_closed(bench):
    async def read():
        generator = stream(bench.lock())
        await step(generator)
        await work()

    task = await start(read())
    bench.holds[0].revoke()
    await asyncio.wait([task])
    del task
    await sleep(0.1)
    gc.collect()
    await settle()
    assert bench.released == [True]


@pytest.mark.parametrize(
    "how", ["aclose", "aclose within another", "with no loop", "a coroutine", "a stack"]
)
async def test_closing_releases_with_no_wait_and_on_the_loop_only_if_that_is_safe(bench, how):
    if how == "a coroutine":
        coroutine = in_statement(bench.lock(), lambda: sleep(0))
        coroutine.send(None)
        coroutine.close()
    elif how == "a stack":
        stack = AsyncExitStack()
        generator = (await stack.enter_async_context(bench.lock()) for _ in range(2))
        await step(generator)
        await stack.__aexit__(GeneratorExit, GeneratorExit(), None)
    else:
        generator = stream(bench.lock())
        generator = relay(generator) if how == "aclose within another" else generator
        await step(generator)
        if how == "with no loop":
            on_thread(next, generator.aclose(), None)
        else:
            bench.holds[0].delay = 0.5
            await generator.aclose()
    where = asyncio.get_running_loop() if "aclose" in how else "the background thread"
    assert (bench.holds[0].released_on, bench.now) == (where, 0)


async def test_closing_a_generator_leaves_a_lease_that_another_block_shares(bench):
    async with bench.lock() as lease:
        generator = stream(lease)
        await step(generator)
        await generator.aclose()
        assert bench.released == [False]


async def test_a_block_in_a_generator_is_around_whichever_task_reads_it(bench):
    async def nest():
        async with bench.lock() as outer:
            yield
            async with bench.lock(reentrant=True) as inner:
                assert inner is outer
            await outer.release()
            assert bench.released == [True]

    generator = nest()
    await step(generator)
    assert await outcome(await start(step(generator))) is StopAsyncIteration


@pytest.mark.parametrize("is_running", [False, True])
@pytest.mark.parametrize("by", ["the task that entered", "another task", "another loop"])
async def test_a_release_from_outside_a_block_is_a_loss_for_it(bench, is_running, by):
    generator = relay(stream(bench.lock(cancel_on_loss=False), 1))
    lease = await step(generator)
    reader = is_running and await start(step(generator))
    if by == "another loop":
        on_thread(asyncio.run, lease.release())
    else:
        await (await start(lease.release()) if by == "another task" else lease.release())
    is_own = by == "the task that entered" and not is_running
    assert (bench.released, bench.holds[0].loss is None) == ([is_own], is_own)
    await (reader or sleep(0))
    await generator.aclose()


@pytest.mark.parametrize("has_task", [False, True])
async def test_another_thread_is_not_inside_a_generator_that_is_executing(bench, has_task):
    async def hand_out():
        async with bench.lock() as lease:
            if has_task:
                on_thread(asyncio.run, lease.release())
            else:
                on_thread(next, lease.release().__await__(), None)
            assert bench.released == [False]
            await work()
            yield

    assert await outcome(await start(step(hand_out()))) is LockLost


# Pairing an exit with its entry


@pytest.mark.parametrize("enter", [in_statement, on_stack, in_wrapper, in_generator])
async def test_each_task_that_shares_a_lock_ends_its_own_entry(bench, enter):
    lock = bench.lock()
    tasks = [await start(enter(lock, lambda n=n: sleep(n))) for n in (2, 1, 3)]
    await tasks[1]
    assert bench.released == [False, True, False]
    await asyncio.gather(*tasks)


async def test_exits_by_hand_pair_like_brackets_within_a_task_or_a_generator(bench):
    lock = bench.lock(wait=1)
    first, second = (relay(stream(Wrapper(lock))) for _ in range(2))
    async with Wrapper(lock):
        async with Wrapper(lock):
            await step(first)
            await step(second)
        assert bench.released == [False, True, False, False]
        await first.aclose()
        assert bench.released == [False, True, True, False]
    assert bench.released == [True, True, True, False]
    await second.aclose()


async def test_an_exit_by_hand_never_ends_an_entry_in_a_generator_of_another_thread(bench):
    async def share(lock):
        async with Wrapper(lock):
            on_thread(asyncio.run, in_wrapper(lock, settle))
            yield bench.released.copy()

    assert [each async for each in share(bench.lock())] == [[False, True]]


@pytest.mark.parametrize("in_generators", [False, True])
async def test_an_exit_that_could_be_for_either_of_two_orphans_ends_neither(bench, in_generators):
    async def enter_and_end():
        yield await lock.__aenter__()

    async def read():
        return [each async for each in enter_and_end()]

    lock = bench.lock()
    for _ in range(2):
        await start(read() if in_generators else Wrapper(lock).__aenter__())
    with pytest.raises(RuntimeError, match="cannot tell which entry"):
        await (leave(lock) if in_generators else on_thread(lock.__aexit__, None, None, None))
    assert bench.released == [False, False]
    for block in lock._entered_by_hand:
        block._abandon()  # This takes it out of the tables, which later tests share.


async def test_a_dropped_generator_ends_its_own_entry_by_hand(bench):
    lock = bench.lock(wait=1)
    generators = [stream(Wrapper(lock)) for _ in range(2)]
    for index in range(2):
        await step(generators[index])
    del generators[0]
    await settle()
    assert bench.released == [True, False]
    await generators[0].aclose()


@pytest.mark.parametrize("entries", [0, 1, 2])
async def test_another_task_may_exit_by_hand_only_if_there_is_one_entry(bench, entries):
    lock = bench.lock(wait=1)
    for _ in range(entries):
        await lock.__aenter__()
    assert await outcome(await start(leave(lock))) is (None if entries == 1 else RuntimeError)
    assert bench.released == [entries == 1] * entries
    for _ in range(bench.released.count(False)):
        await type(lock).__aexit__(lock, None, None, None)


@pytest.mark.parametrize("made_in", ["this task", "an ended task", "no task"])
async def test_an_exit_that_was_pushed_for_an_earlier_entry_ends_that_one(bench, made_in):
    lock, stack, loop = bench.lock(wait=1), AsyncExitStack(), asyncio.get_running_loop()
    await lock.__aenter__()

    async def push():
        stack.push_async_exit(lock)
        return copy_context()

    if made_in == "no task":
        context = copy_context()
        on_thread(context.run, next, push().__await__(), None)
    else:
        context = await (push() if made_in == "this task" else await start(push()))
    if made_in == "this task":
        await in_wrapper(lock, work)
    else:
        await loop.create_task(in_wrapper(lock, work), context=context)
    assert bench.released == [False, True]
    await stack.aclose()
    assert bench.released == [True, True]


async def test_a_stack_ends_its_own_entry_although_another_task_has_one_by_hand(bench):
    lock, stack = bench.lock(), AsyncExitStack()
    task = await start(in_wrapper(lock, work))
    await stack.enter_async_context(lock)
    await (await start(stack.aclose()))
    assert bench.released == [False, True]
    await task


async def test_an_exit_that_a_plain_function_keeps_serves_many_entries(bench):
    lock = bench.lock(wait=1)
    kept = (lambda: lock.__aexit__)()
    for _ in range(2):
        await lock.__aenter__()
    await kept(None, None, None)
    assert bench.released == [False, True]
    await kept(None, None, None)


async def test_an_exit_looked_up_on_the_class_ends_the_next_entry_wherever_it_was_made(bench):
    lock, context = bench.lock(), copy_context()
    kept = on_thread(context.run, lambda: type(lock).__aexit__)
    await asyncio.create_task(Wrapper(lock).__aenter__(), context=context)
    async with Wrapper(lock):
        await kept(lock, None, None, None)
        assert bench.released == [True, False]


async def test_an_exit_that_has_run_is_tied_to_no_entry(bench):
    lock = bench.lock()
    kept = lock.__aexit__
    for _ in range(2):
        await lock.__aenter__()
        await kept(None, None, None)
    with pytest.raises(RuntimeError, match="cannot tell which entry"):
        await kept(None, None, None)
    await in_wrapper(lock, work)
    assert bench.released == [True] * 3


# An exit that is late, or never comes


@pytest.mark.parametrize(
    ("in_generator", "is_cancelled", "after"),
    [(False, False, 1), (True, False, 3), (True, True, 1)],
)
@pytest.mark.parametrize("then", ["nothing", "exit", "loss"])
async def test_a_block_that_outlives_its_task_is_kept_with_a_warning(
    bench, caplog, in_generator, is_cancelled, after, then
):
    lock, stack = bench.lock(ttl=3), AsyncExitStack()

    async def enter():
        await stack.enter_async_context(managed(lock) if in_generator else lock)
        if is_cancelled:
            raise CancelledError

    await start(enter())
    await sleep(after - 0.1)
    assert (caplog.text, bench.released) == ("", [False])
    if then == "exit":
        await stack.aclose()
    elif then == "loss":
        bench.holds[0].revoke()
    await sleep(0.2)
    assert ("ended without leaving it" in caplog.text) == (then == "nothing")
    with suppress(LockLost):
        await stack.aclose()
    assert bench.released == [True]


async def test_a_block_that_has_ended_gives_no_warning_while_its_lease_goes_on(bench, caplog):
    async with bench.lock() as lease:
        stack = AsyncExitStack()
        await start(stack.enter_async_context(lease))
        await stack.aclose()
        await work()
    assert caplog.text == ""


@pytest.mark.parametrize("is_finalizing", [False, True])
async def test_a_dropped_stack_keeps_its_lock_with_a_warning(
    bench, caplog, monkeypatch, is_finalizing
):
    stack = AsyncExitStack()
    await start(stack.enter_async_context(bench.lock()))
    with monkeypatch.context() as patch:
        patch.setattr(sys, "is_finalizing", lambda: is_finalizing)
        del stack
    assert ("was dropped" in caplog.text, bench.released) == (not is_finalizing, [False])


class Failing(Lock):
    async def __aenter__(self):
        await super().__aenter__()
        raise KeyError


@pytest.mark.parametrize("is_shared", [False, True])
async def test_a_statement_that_ends_with_no_exit_ends_its_block(bench, is_shared):
    async with AsyncExitStack() as stack:
        outer = await stack.enter_async_context(bench.lock()) if is_shared else None
        with suppress(KeyError):
            await in_statement(Failing(bench, "name", reentrant=True), work)
        await settle()
        assert (bench.released, current_lease()) == ([not is_shared], outer)


@pytest.mark.parametrize("process", ["goes on", "is finalizing", "is a fork"])
def test_a_generator_that_outlives_its_loop_releases_as_it_is_dropped(monkeypatch, process):
    bench, loop = by_hand.Bench(), asyncio.new_event_loop()
    generator = stream(bench.lock())
    state = state_of(loop.run_until_complete(step(generator)))
    (block,) = state.bodies
    assert state.ends_with(loop) and not state.ends_with(object()) and not state.runs_during_exit
    loop.close()
    bench.holds[0].lose(FORKED if process == "is a fork" else REVOKED)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "is_finalizing", lambda: process == "is finalizing")
        del generator
    assert bench.released == [process == "goes on"]
    block._abandon()  # This takes it out of the tables, which later tests share.


async def test_a_task_that_lives_on_keeps_nothing_of_a_block_that_it_has_lost(bench):
    with suppress(LockLost):
        async with bench.lock() as lease:
            bench.holds[-1].revoke()
            await sleep(LONG)
    lost = weakref.ref(lease)
    del lease
    await sleep(LONG)
    gc.collect()
    assert lost() is None

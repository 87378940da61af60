"""The renewer, driven by hand: its rounds, what it clears up, and what it releases at exit.

The test's own event loop plays the background thread, and its clock moves only when it is told to.
"""

import asyncio
from concurrent.futures import Future
from functools import partial
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from asynclock._core import timing
from asynclock._core.hold import EXITING, Leaving
from asynclock._redis import renewer as module
from asynclock._redis.session import LOOP_ENDED
from asynclock._redis.site import Site
from asynclock._redis.transport.failures import Refused
from tests.leases.by_hand import settle

BEAT = timing.HEARTBEAT + 0.001
LINGER = timing.BACKGROUND_LINGER


class Thread:
    can_start = True

    def __init__(self):
        self.loop, self.tasks = asyncio.get_running_loop(), []

    def owns(self, loop):
        return loop is self.loop

    def post(self, function):
        self._start()
        self.loop.call_soon(function)

    def spawn(self, job):
        self._start()
        self.tasks.append(self.loop.create_task(job()))

    def submit(self, job):
        outcome = Future()
        self.spawn(job)
        self.tasks[-1].add_done_callback(lambda task: outcome.set_result(task.result()))
        return outcome

    def _start(self):
        if not self.can_start:
            raise RuntimeError("can't start new thread")

    @property
    def jobs(self):
        return sum(not task.done() for task in self.tasks)


class Loop:
    """The event loop of another thread. It runs its callbacks when the test calls `turn`."""

    def __init__(self, state):
        self.state, self.ready, self.timers = state, [], []

    def is_closed(self):
        return self.state == "closed"

    def is_running(self):
        return self.state in ("running", "closing just now")

    def call_soon_threadsafe(self, function, *arguments):
        if self.state in ("closed", "closing just now"):
            raise RuntimeError("Event loop is closed")
        self.ready.append(partial(function, *arguments))

    def call_later(self, delay, function, *arguments):
        self.call_soon_threadsafe(function, *arguments)
        self.timers.append((delay, self.ready.pop()))

    def turn(self, seconds=0):
        due = self.ready + [timer for delay, timer in self.timers if delay <= seconds]
        self.ready, self.timers = [], [each for each in self.timers if each[0] > seconds]
        for callback in due:
            callback()


class Session:
    is_closing = is_signed_off = False

    def __init__(self, site, loop):
        self.loop, site.sessions[loop] = loop, self
        self.waiters, self.errands, self.short_cuts, self.renewals = {}, {}, {}, {}
        self.ending = []

    def unfold(self):
        """Here a short cut is the waiter that it turns into."""
        self.waiters.update({id(waiter): waiter for waiter in self.short_cuts})
        self.short_cuts.clear()

    def has_claims(self):
        return bool(self.short_cuts or self.waiters or self.errands)

    def holders_that_end(self):
        return self.ending

    def close_when_unused(self):
        self.is_closing = True

    def sign_off(self):
        self.is_signed_off = True


class Errand:
    """A waiter or a release."""

    taken_by = refusal = None

    def __init__(self, order):
        self.order = order

    def take_over(self, session):
        self.taken_by = session
        self.order.append(self)

    def give_up(self, error):
        self.refusal = error


class Renewal:
    def __init__(self, session, holder):
        self.holder, self.starts, self.ticks = holder, 0, []
        session.errands[self] = None

    def start(self):
        assert self.holder.is_with_renewer, "it must be marked before anyone asks if it has ended"
        self.starts += 1

    def tick(self, now):
        self.ticks.append(now)


class Holder:
    is_with_renewer, loss, released_on = False, None, None

    def __init__(self, now, owner, order):
        self.token, self.granted_at, self.owner, self.order = id(self), now, owner, order
        self.leaving = Leaving()

    def lose(self, loss):
        self.loss = loss

    def end_with(self, loss, loop):
        self.loss, self.released_on = loss, loop
        self.order.append(self)
        return self.leaving


class Wakeup:
    """It notes a wait and returns at once, so that the test can play what happens meanwhile."""

    is_set, patience = False, None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def set(self):
        self.is_set = True

    def wait(self, timeout):
        self.patience = timeout


class Process:
    """A renewer and all that surrounds it."""

    def __init__(self, time):
        self.time, self.thread, self.wakeup = time, Thread(), Wakeup()
        self.renewer = module.Renewer(self.thread)
        self.site = self.new_site()
        self.own = self.site.session()
        self.order = []  # the errands that were taken over, and the holders that were released
        self.problems = []

    def new_site(self):
        site = Site.__new__(Site)
        site.prefix = b""
        site._begin()
        Session(site, self.thread.loop)
        return site

    def session(self, state):
        return Session(self.site, Loop(state))

    def grant(self, owner=None, site=None):
        site, holder = site or self.site, Holder(self.time.now, owner, self.order)
        site.on_granted(holder)
        self.renewer.watch(site)
        return holder

    def waiter(self, session):
        waiter = Errand(self.order)
        session.waiters[id(waiter)] = waiter
        return waiter

    def errand(self, among):
        among[errand := Errand(self.order)] = None
        return errand

    async def exit(self):
        self.renewer.watch(self.site)
        self.renewer.release_all()
        await settle()


@pytest.fixture
async def process(time, monkeypatch):
    process = Process(time)
    monkeypatch.setattr(module, "Renewal", Renewal)
    monkeypatch.setattr(module, "Wakeup", lambda: process.wakeup)
    process.checks = []
    monkeypatch.setattr(module.BlockedLoops, "check", lambda _, *args: process.checks.append(args))
    process.thread.loop.set_exception_handler(lambda _, problem: process.problems.append(problem))
    yield process
    for task in process.thread.tasks:
        task.cancel()
    outcomes = await asyncio.gather(*process.thread.tasks, return_exceptions=True)
    assert [each for each in outcomes if isinstance(each, Exception)] + process.problems == []


# Watching


async def test_one_patrol_serves_all_sites_ends_when_they_are_idle_and_starts_again(process, time):
    sites = [process.site, process.new_site()]
    for _ in range(2):
        holders = [process.grant(site=site) for site in sites]
        await time.advance(2 * LINGER)
        for site, holder in zip(sites, holders, strict=True):
            site.forget(holder)
            site.session().errands.clear()
        await time.advance(LINGER - BEAT)
        assert ([site.is_watched for site in sites], process.thread.jobs) == ([True, True], 1)
        await time.advance(2 * BEAT)
        assert ([site.is_watched for site in sites], process.thread.jobs) == ([False, False], 0)


async def test_a_caller_that_arrives_as_its_site_is_dropped_is_not_overlooked(process, time):
    site = process.site

    def is_in_use():
        """The caller adds its waiter just after the first look, and finds the site watched."""
        return not site.is_watched

    site.is_in_use = is_in_use
    process.renewer.watch(site)
    await time.advance(2 * LINGER)
    assert (site.is_watched, process.thread.jobs) == (True, 1)


async def test_a_caller_that_starts_the_renewer_makes_way_for_its_thread(process, monkeypatch):
    monkeypatch.setattr(module.gil, "share", share := Mock())
    process.renewer.watch(process.site)
    share.assert_called_once_with()


@pytest.mark.parametrize("obstacle", ["no thread can start", "Python is shutting down"])
async def test_with_no_thread_nothing_is_watched_or_run(process, monkeypatch, obstacle):
    renewer, site = process.renewer, process.site
    with monkeypatch.context() as patch:
        if obstacle == "no thread can start":
            patch.setattr(process.thread, "can_start", False)
        else:
            patch.setattr(module, "sys", SimpleNamespace(is_finalizing=lambda: True))
        assert renewer.run(site, pytest.fail) is False
        with pytest.raises(RuntimeError):
            renewer.watch(site)
    assert (site.is_watched, process.thread.jobs) == (False, 0)
    renewer.watch(site)
    assert (site.is_watched, process.thread.jobs) == (True, 1)


async def test_work_runs_in_the_threads_session_and_its_site_is_watched_afterwards(process, time):
    posted, sessions = [], []
    process.thread.post = posted.append
    assert process.renewer.run(process.site, sessions.append) is True
    await time.advance(2 * LINGER)
    assert (sessions, process.site.is_watched) == ([], False)
    posted.pop()()
    await time.advance(LINGER - BEAT)
    assert (sessions, process.site.is_watched) == ([process.own], True)


async def test_a_call_returns_what_its_work_does_in_the_threads_session(process):
    outcome = await process.renewer.call(process.site, partial(asyncio.sleep, 0))
    assert (outcome, process.site.is_watched) == (process.own, True)


def test_each_background_thread_has_one_renewer(monkeypatch):
    monkeypatch.setattr(module, "_renewers", {})
    found = []
    for thread in "parent's", "parent's", "child's":
        monkeypatch.setattr(module, "background", SimpleNamespace(current=partial(str, thread)))
        found.append(module.current())
    assert found[0] is found[1] is not found[2]


# A round


async def test_a_holder_passes_to_the_renewer_once_when_it_has_lasted_a_heartbeat(process, time):
    old = process.grant()
    await time.advance(BEAT / 2)
    young = process.grant()
    await time.advance(BEAT / 2)
    assert (list(process.own.renewals), list(process.site.young)) == ([old], [young])
    assert (old.is_with_renewer, young.is_with_renewer) == (True, False)
    renewal = process.own.renewals[old]
    assert process.renewer.keep(process.own, process.site, old) is renewal
    assert renewal.starts == 1


async def test_the_next_round_lets_go_of_the_holders_that_have_ended(process, time):
    holders = gone, ended, _ = [process.grant() for _ in range(3)]
    await time.advance(BEAT)
    renewals = [process.own.renewals[holder] for holder in holders]
    del process.own.renewals[gone]
    process.site.forget(gone)
    process.site.forget(ended)
    await time.advance(BEAT)
    assert [renewal.ticks for renewal in renewals] == [[], [time.now], []]


@pytest.mark.parametrize("has_waiter", [False, True])
async def test_a_rest_ticks_the_renewals_and_closes_unless_someone_waits(process, time, has_waiter):
    renewal = process.renewer.keep(process.own, process.site, process.grant())
    if has_waiter:
        process.waiter(process.own)
    await process.renewer.rest(process.own)
    assert (renewal.ticks, process.own.is_closing) == ([time.now], not has_waiter)


@pytest.mark.parametrize(("lateness", "was_paused"), [(0.9, False), (1.1, True)])
async def test_other_loops_are_checked_for_blocking_only_while_there_is_a_lease(
    process, time, lateness, was_paused
):
    session = process.session("running")
    process.waiter(session)
    process.renewer.watch(process.site)
    await time.advance(BEAT)
    process.grant()
    await time.advance(timing.HEARTBEAT + lateness * timing.OVERDUE_AFTER)
    assert process.checks == [(session, time.now, was_paused)]


async def test_an_error_at_one_site_is_reported_and_harms_no_other(process, time):
    broken = process.new_site()
    broken.is_in_use = Mock(side_effect=(error := ValueError()))
    process.renewer.watch(broken)
    holder = process.grant()
    await time.advance(BEAT)
    assert process.problems.pop()["exception"] is error
    assert (holder.is_with_renewer, process.thread.jobs) == (True, 1)


async def test_what_a_closed_loop_has_left_is_withdrawn_before_its_holders_end(process, time):
    closed, stopped = process.session("closed"), process.session("stopped")
    errands = [process.waiter(closed), *map(process.errand, (closed.short_cuts, closed.errands))]
    process.waiter(stopped)
    holder, survivor = process.grant(), process.grant()
    closed.ending.append(holder)
    await time.advance(BEAT)
    assert process.order == [*errands, holder]
    assert [errand.taken_by for errand in errands] == [process.own] * 3
    assert (holder.loss, holder.released_on, survivor.loss) == (LOOP_ENDED, process.own.loop, None)
    assert list(process.site.sessions.values()) == [process.own, stopped]


# The end of the process


@pytest.mark.parametrize("is_watching", [False, True])
async def test_an_exit_with_nothing_watched_or_with_no_thread_does_not_wait(process, is_watching):
    if is_watching:
        process.grant()
        process.thread.can_start = False
    process.renewer.release_all()
    assert (process.wakeup.patience, process.thread.jobs) == (None, is_watching)


async def test_the_exit_handler_releases_what_the_current_renewer_keeps(process, monkeypatch):
    monkeypatch.setattr(module, "current", lambda: process.renewer)
    holder = process.grant()
    module._release_at_exit()
    await settle()
    assert holder.released_on is process.own.loop


@pytest.mark.parametrize(
    ("block", "loss", "is_released"),
    [
        ("no owner", EXITING, True),
        ("not running", EXITING, True),
        ("running", None, False),
        ("being entered", EXITING, False),
    ],
)
async def test_an_exit_releases_all_but_blocks_that_may_still_run(
    process, block, loss, is_released
):
    class Owner:
        @property
        def runs_during_exit(self):
            return block == "running" or (block == "being entered" and holder.loss is not None)

    holder = process.grant(None if block == "no owner" else Owner())
    await process.exit()
    assert (holder.loss, holder.released_on is process.own.loop) == (loss, is_released)
    assert (process.wakeup.patience, process.wakeup.is_set) == (
        timing.RELEASE_WAIT,
        not is_released,
    )
    holder.leaving.finish()
    await settle()
    assert process.wakeup.is_set


@pytest.mark.parametrize("kind", ["short_cuts", "errands"])
async def test_an_exit_signs_off_once_its_releases_are_answered(process, time, kind):
    own, holder = process.own, process.grant()
    process.renewer.keep(own, process.site, holder)
    await process.exit()
    release = process.errand(getattr(own, kind))
    holder.leaving.finish()
    await time.advance(2 * timing.ALARM_GRID)
    assert (own.is_signed_off, process.wakeup.is_set) == (False, False)
    del getattr(own, kind)[release]
    await time.advance(2 * timing.ALARM_GRID)
    assert (own.is_signed_off, process.wakeup.is_set) == (True, True)


@pytest.mark.parametrize("state", ["the renewer's", "stopped", "closed"])
async def test_an_exit_first_withdraws_the_waiters_that_no_other_thread_runs(process, state):
    own = process.own
    session = own if state == "the renewer's" else process.session(state)
    waiters = [process.waiter(session), process.errand(session.short_cuts)]
    release, holder = process.errand(session.errands), process.grant()
    await process.exit()
    taken = waiters if session is own else [*waiters, release]
    assert process.order == [*taken, holder]
    assert {errand.taken_by for errand in taken} == {own}


async def test_a_running_loop_withdraws_its_own_waiters_and_the_exit_waits_for_that(process):
    session = process.session("running")
    waiter, release = process.waiter(session), process.errand(session.errands)
    await process.exit()
    assert (waiter.taken_by, process.own.is_signed_off) == (None, True)
    session.loop.turn()
    await settle()
    assert (waiter.taken_by, release.taken_by, process.wakeup.is_set) == (session, None, False)
    session.errands.clear()
    session.loop.turn(timing.ALARM_GRID)
    await settle()
    assert (process.wakeup.is_set, waiter.refusal) == (True, None)
    session.loop.turn(timing.EXIT_REFUSAL_DELAY)
    assert (type(waiter.refusal), str(waiter.refusal)) == (Refused, EXITING.reason)


@pytest.mark.parametrize("kind", ["short_cuts", "errands"])
async def test_an_exit_also_waits_for_a_first_try_or_a_release_on_a_running_loop(process, kind):
    process.errand(getattr(process.session("running"), kind))
    await process.exit()
    assert not process.wakeup.is_set


@pytest.mark.parametrize(("state", "has_waiter"), [("running", False), ("closing just now", True)])
async def test_an_exit_does_not_wait_for_a_loop_that_will_withdraw_nothing(
    process, state, has_waiter
):
    session = process.session(state)
    if has_waiter:
        process.waiter(session)
    await process.exit()
    assert (process.wakeup.is_set, process.own.is_signed_off) == (True, True)

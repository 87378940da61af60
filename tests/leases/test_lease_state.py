"""The inside of a lease, with no server. The test plays its hold, its blocks and the clock."""

import asyncio
import inspect
import sys
from types import SimpleNamespace
from unittest.mock import Mock, call

import pytest

from asynclock import LockLost, LossKind
from asynclock._api import lease_state
from asynclock._api.lease_state import LeaseState, calling_place, check_ticket, obtain
from asynclock._core import clock, forks, telemetry, timing
from asynclock._core.hold import EXITING, FORKED, STALLED, Hold
from asynclock._redis.holder import GONE, REVOKED
from tests.leases.by_hand import settle


class HandHold(Hold):
    error = released = None
    answer = None  # This is what Redis says to a release, and None means that it had the lease.
    answers_at_once = True

    def __init__(self):
        self._endings, self.loss, self.leaving, self.owner = [], None, None, None
        self.fence, self.deadline = 7, 1009
        self.loop = SimpleNamespace(is_closed=lambda: False)

    def trusted_until(self):
        return 0.0 if self._endings else self.deadline

    def why_expired(self):
        return STALLED

    async def adopt(self, fence):
        raise NotImplementedError

    async def extend(self):
        self.deadline = 1020

    def _release(self, leaving, used, loop):
        self.released = used, loop
        if self.answers_at_once:
            leaving.finish(self.answer)


class Block:
    def __init__(self, state, is_own=False, answer=False):
        self.is_own, self.answer, self.interrupts = is_own, answer, 0
        state.bodies.append(self)

    def interrupt(self):
        self.interrupts += 1

    def runs_during_exit(self):
        return self.answer

    def ends_with(self, loop):
        return self.answer


class Trace(list):
    def lost(self):
        self.append("lost")

    def ended(self, loss, is_detached):
        self.append("detached" if is_detached else ("ended", loss))


class Lease:
    """What the program keeps, and may drop."""


def is_own(block):
    return block.is_own


async def hand_over(hold, life):
    return f"a ticket for {life:g} s"


def request_of(on_lost=None):
    return SimpleNamespace(
        name="name",
        kind="lock",
        on_lost=on_lost,
        terms=SimpleNamespace(ttl=10, label="label"),
        backend=SimpleNamespace(longest_ttl=60, detach=hand_over),
        check_hand_over=lambda: None,
    )


def refuse(*_):
    raise TypeError("refused")


def run(coroutine):
    """The result of a coroutine that must wait for nothing."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return stop.value
    pytest.fail("it waits")


def kind_raised_by(coroutine):
    try:
        run(coroutine)
    except LockLost as error:
        return error.kind
    return None


async def started(coroutine):
    task = asyncio.create_task(coroutine)
    await settle()
    return task


@pytest.fixture
def told():
    """The errors that the program's `on_lost` has been given."""
    return []


@pytest.fixture
def state(monkeypatch, told):
    monkeypatch.setattr(clock, "now", lambda: 1000.0)
    monkeypatch.setattr(lease_state, "start_callback", lambda function, name: function())
    return LeaseState(request_of(told.append), HandHold(), Trace())


@pytest.mark.parametrize(
    ("answers", "runs", "ends"),
    [
        ([], False, False),
        ([False], False, False),
        ([True, False], True, False),
        ([True], True, True),
    ],
)
def test_it_goes_on_while_any_of_its_blocks_does(state, answers, runs, ends):
    for answer in answers:
        Block(state, answer=answer)
    assert (state.has_bodies, state.runs_during_exit) == (bool(answers), runs)
    assert state.ends_with(state.hold.loop) is ends


@pytest.mark.parametrize("has_block", [False, True])
@pytest.mark.parametrize("loss", [REVOKED, EXITING], ids=["revoked", "exiting"])
def test_a_loss_stops_the_blocks_releases_nothing_and_is_news_unless_the_process_exits(
    state, told, caplog, loss, has_block
):
    blocks, is_news = [Block(state)] if has_block else [], loss is REVOKED
    state.lose(loss)
    assert [block.interrupts for block in blocks] == [1] * has_block
    assert (state.remaining(), state.loss(), state.hold.released) == (0, loss, None)
    assert [error.kind for error in told] == [loss.kind] * is_news
    assert caplog.messages == [f"lock 'name' was lost: {loss.reason}"] * is_news
    ending = [] if has_block else [("ended", loss if is_news else None)]
    assert state.trace == ["lost"] * is_news + ending


def test_a_loss_from_before_it_owned_the_hold_is_reported_too(caplog):
    hold = HandHold()
    hold.lose(GONE)
    assert LeaseState(request_of(), hold, None).listeners == []
    assert caplog.messages == [f"lock 'name' was lost: {GONE.reason}"]


def test_a_lease_that_is_wound_down_keeps_its_hold_and_a_later_loss_stops_nothing(state, told):
    block = Block(state)
    state.wind_down(GONE)
    assert (state.remaining(), state.hold.trusted_until()) == (0, 1009)
    assert state.error().reason == GONE.reason
    state.lose(REVOKED)
    assert (block.interrupts, told, state.error().reason) == (0, [], REVOKED.reason)


def test_a_listener_that_fails_is_logged_and_the_others_are_still_told(state, told, caplog):
    state.listeners.append(refuse)
    state.tell_listeners()
    assert (len(told), caplog.messages) == (1, ["on_lost of lock 'name' failed"])
    assert "TypeError: refused" in caplog.text


def test_a_listener_that_gets_no_thread_is_logged(state, caplog, monkeypatch):
    monkeypatch.setattr(lease_state, "start_callback", Mock(side_effect=RuntimeError("no thread")))
    state.tell_listeners()
    assert caplog.messages == ["on_lost of lock 'name' could not be called: no thread"]


@pytest.mark.parametrize(
    ("first", "second", "left"),
    [(1000.5, 1000.5, 0.5), (999, 1000.5, 0.5), (999, 999, 0), (1000, 1000, 0)],
    ids=["valid", "renewed between two readings", "expired", "at the deadline"],
)
def test_it_lasts_until_its_deadline_and_no_renewal_revives_it_after_that(
    state, monkeypatch, first, second, left
):
    def now():
        state.hold.deadline = second
        return 1000.0

    state.hold.deadline = first
    monkeypatch.setattr(clock, "now", now)
    assert state.remaining() == left
    second = state.hold.deadline = 1009
    assert (state.remaining(), state.loss()) == ((9, None) if left else (0, STALLED))


@pytest.mark.parametrize(("question", "answer"), [("remaining", 0), ("forked", True)])
def test_a_fork_is_noticed_before_it_answers(state, monkeypatch, question, answer):
    assert not state.forked()
    monkeypatch.setattr(forks, "check", lambda: state.lose(FORKED))
    assert getattr(state, question)() == answer


@pytest.mark.parametrize("loss", [None, STALLED, REVOKED], ids=["unknown", "expired", "revoked"])
def test_its_error_says_why_and_only_an_expiry_is_caused_by_the_last_failure(state, loss):
    failure = state.hold.error = OSError()
    if loss:
        state.lose(loss)
    error = state.error()
    assert (error.name, (error.kind, error.reason)) == ("name", loss or STALLED)
    assert (error.__cause__, state.forked()) == (None if loss is REVOKED else failure, False)


def test_it_knows_its_own_errors_from_all_others(state):
    class Unhashable(Exception):
        __hash__ = None

    earlier = LockLost("name", "of an earlier lease")
    assert not state.has_raised(earlier)
    errors = [state.error(), state.error(), earlier, Unhashable()]
    assert [state.has_raised(error) for error in errors] == [True, True, False, False]


def test_a_lost_block_raises_or_else_its_own_exception_gets_a_note(state):
    state.lose(REVOKED)
    with pytest.raises(LockLost) as lost:
        state.report_loss(None)
    errors = [ValueError(), LockLost("another name", "why"), lost.value]
    for error in errors:
        state.report_loss(error)
    notes = [getattr(error, "__notes__", None) for error in errors]
    assert notes == [[str(lost.value)], [str(lost.value)], None]


@pytest.mark.parametrize("is_waiting_first", [True, False])
@pytest.mark.parametrize(
    "end",
    [
        lambda state: state.lose(GONE),
        lambda state: state.wind_down(GONE),
        lambda state: run(state.give_back()),
    ],
    ids=["lost", "wound down", "released"],
)
async def test_a_wait_for_its_end_lasts_until_any_end(state, end, is_waiting_first):
    task = asyncio.create_task(state.wait_ended())
    if is_waiting_first:
        await settle()
        assert not task.done()
    end(state)
    await settle()
    assert (task.result(), state._ended) == (None, [])


def test_an_extension_renews_only_a_lease_that_is_valid(state):
    run(state.extend())
    assert state.remaining() == 20
    state.hold.deadline = 999
    assert kind_raised_by(state.extend()) is LossKind.expired


def test_an_extension_raises_a_loss_that_it_has_met(state):
    async def extend():
        state.lose(REVOKED)

    state.hold.extend = extend
    assert kind_raised_by(state.extend()) is REVOKED.kind


@pytest.mark.parametrize("is_closed", [False, True])
def test_a_dropped_lease_is_logged_and_released_only_if_its_loop_has_closed(
    state, caplog, is_closed
):
    state.hold.loop.is_closed = lambda: is_closed
    lease = Lease()
    state.warn_if_dropped(lease, "app.py:3")
    del lease
    [message] = caplog.messages
    assert "'name', taken at app.py:3, was dropped" in message
    assert message.endswith("it is released" if is_closed else "it is still renewed")
    assert state.hold.released == ((True, None) if is_closed else None)
    assert state.remaining() == (0 if is_closed else 9)


def test_a_dropped_lease_is_not_released_under_a_block(state):
    state.hold.loop.is_closed = lambda: True
    Block(state)
    state.on_dropped("app.py:3")
    assert state.hold.released is None


@pytest.mark.parametrize("excuse", ["given up", "expired", "Python is exiting"])
def test_a_lease_that_has_ended_may_be_dropped_in_silence(state, caplog, monkeypatch, excuse):
    if excuse == "given up":
        state.wind_down(GONE)
    state.hold.deadline = 999 if excuse == "expired" else 1009
    with monkeypatch.context() as patch:
        patch.setattr(sys, "is_finalizing", lambda: excuse == "Python is exiting")
        state.on_dropped("app.py:3")
    assert "dropped" not in caplog.text


def test_with_no_block_it_ends_with_its_own_loop_once_the_program_has_dropped_it(state):
    lease = Lease()
    state.warn_if_dropped(lease, "app.py:3")
    assert not state.ends_with(state.hold.loop)
    del lease
    assert (state.ends_with(state.hold.loop), state.ends_with("another loop")) == (True, False)


def test_only_the_last_block_to_leave_must_release(state):
    first, last = Block(state), Block(state)
    assert (state.leave(first), state.remaining()) == (False, 9)
    assert (state.leave(last), state.remaining(), state.loss()) == (True, 0, None)
    state.let_go()
    assert not state.leave(Block(state))


@pytest.mark.parametrize("count", [1, 2])
def test_a_block_that_leaves_after_the_deadline_finds_the_loss(state, count):
    blocks = [Block(state) for _ in range(count)]
    assert kind_raised_by(state.raise_loss()) is None
    state.hold.deadline = 999
    state.leave(blocks[0])
    assert kind_raised_by(state.raise_loss()) is LossKind.expired


@pytest.mark.parametrize(
    ("before", "answer"),
    [(None, None), (None, GONE), (REVOKED, None), (REVOKED, GONE)],
    ids=["healthy", "found lost", "lost", "lost and found lost"],
)
def test_a_release_reports_a_loss_once_ends_the_trace_once_and_leaves_no_cycle(
    state, before, answer
):
    lease, loss, state.hold.answers_at_once = Lease(), before or answer, False
    state.warn_if_dropped(lease, "app.py:3")
    if before:
        state.lose(before)
    leaving = state.let_go("a loop")
    state.let_go()
    assert (state.hold.released, state.hold.owner) == ((True, "a loop"), state)
    leaving.finish(answer)
    assert state.trace == ["lost"] * bool(loss) + [("ended", loss)]
    assert (state.loss(), state.hold.owner, state._handle) == (loss, None, None)


@pytest.mark.parametrize("haste", [None, "hurried", "lost", "cancelled"])
async def test_a_release_waits_for_redis_but_only_briefly_when_in_haste(state, time, haste):
    state.hold.answers_at_once = False
    if haste == "lost":
        state.lose(REVOKED)
    task = await started(state.release(hurried=haste == "hurried"))
    assert state.hold.released == (True, task.get_loop())
    if haste == "cancelled":
        task.cancel()
    await time.advance(timing.HURRIED_RELEASE_WAIT - 0.01)
    assert not task.done()
    await time.advance(0.02)
    assert (task.done(), state.hold.owner) == (haste is not None, state)
    state.hold.leaving.finish()
    await settle()
    assert (task.done(), task.cancelled(), state.hold.owner) == (True, haste == "cancelled", None)


@pytest.mark.parametrize("raises_loss", [False, True])
@pytest.mark.parametrize(("before", "answer"), [(None, None), (None, GONE), (REVOKED, None)])
async def test_a_release_raises_a_loss_if_asked_also_one_that_shows_only_then(
    state, before, answer, raises_loss
):
    loss, state.hold.answer = before or answer, answer
    if before:
        state.lose(before)
    kind = kind_raised_by(state.release(raises_loss=raises_loss))
    assert kind is (loss.kind if loss and raises_loss else None)


@pytest.mark.parametrize("obstacle", [None, "a block", "given up"])
async def test_it_is_given_back_only_if_nothing_else_will_release_it(state, obstacle):
    if obstacle == "a block":
        Block(state)
    elif obstacle:
        state.wind_down(GONE)
    run(state.give_back())
    assert (bool(state.hold.released), state.loss()) == (obstacle is None, None)
    assert state.remaining() == (9 if obstacle == "a block" else 0)


async def test_it_is_not_given_back_under_a_block_that_another_thread_has_just_entered(
    state, monkeypatch
):
    monkeypatch.setattr(forks, "check", lambda: Block(state))
    run(state.give_back())
    assert state.hold.released is None


@pytest.mark.parametrize("owns", [[], [True], [False], [True, False]], ids=str)
async def test_a_release_under_the_blocks_of_others_is_their_loss_and_keeps_the_key(
    state, told, owns
):
    blocks, is_shared = [Block(state, own) for own in owns], not all(owns)
    run(state.release_on_request(is_own))
    assert (state.remaining(), state.error().kind) == (0, LossKind.released)
    assert (state.hold.released is None, state.loss() is not None) == (is_shared, is_shared)
    assert ([each.interrupts for each in blocks], len(told)) == ([is_shared] * len(owns), is_shared)


@pytest.mark.parametrize("case", ["expired", "expired under a block", "found lost"])
async def test_only_the_first_release_of_a_lost_lease_raises(state, case):
    state.hold.answer = GONE
    state.hold.deadline = 1009 if case == "found lost" else 999
    if case == "expired under a block":
        Block(state)
    kinds = [kind_raised_by(state.release_on_request(is_own)) for _ in range(2)]
    assert kinds == [GONE.kind if case == "found lost" else LossKind.expired, None]


@pytest.mark.parametrize(("ttl", "life"), [(None, 10), (60, 60)])
def test_a_detached_lease_ends_with_a_ticket_and_no_release(state, ttl, life):
    Block(state, is_own=True)
    assert run(state.detach(ttl, is_own)) == f"a ticket for {life} s"
    assert (state.remaining(), state.error().kind) == (0, LossKind.detached)
    assert (state.trace, state.hold.owner, state.hold.released) == (["detached"], None, None)


@pytest.mark.parametrize(
    ("ttl", "error"), [(None, TypeError), (0, ValueError), (61, ValueError), (10, RuntimeError)]
)
def test_a_detach_that_is_refused_leaves_the_lease_as_it_was(state, ttl, error):
    if error is TypeError:
        state.request.check_hand_over = refuse
    Block(state, is_own=error is not RuntimeError)
    with pytest.raises(error):
        run(state.detach(ttl, is_own))
    assert state.remaining() == 9


@pytest.mark.parametrize("has_block", [False, True])
async def test_a_lost_lease_is_not_detached_and_is_released_unless_a_block_runs(state, has_block):
    if has_block:
        Block(state)
    state.lose(REVOKED)
    assert kind_raised_by(state.detach(None, is_own)) is REVOKED.kind
    assert (state.hold.released is None) is has_block


def test_a_detach_that_fails_counts_as_a_release(state):
    state.request.backend.detach = refuse
    with pytest.raises(TypeError, match="refused"):
        run(state.detach(None, is_own))
    assert (state.error().kind, state.trace) == (LossKind.released, [("ended", None)])


@pytest.mark.parametrize("is_traced", [False, True])
@pytest.mark.parametrize(("ticket", "fails"), [(None, False), ("ticket", False), (None, True)])
async def test_an_acquire_is_listed_only_while_it_waits_and_its_outcome_is_traced(
    monkeypatch, ticket, fails, is_traced
):
    request, loop, trace = request_of(), asyncio.get_running_loop(), Mock()
    hold, error, asked = HandHold(), asyncio.CancelledError(), []

    async def answer(*arguments):
        asked.append((arguments, list(lease_state.waiting.values())))
        if fails:
            raise error
        return hold

    request.take = request.backend.resume = answer
    monkeypatch.setattr(lease_state, "waiting", {})
    monkeypatch.setattr(telemetry, "waiting", lambda *_: trace if is_traced else None)
    obtaining = obtain(request, terms := request.terms, "task", ticket)
    if fails:
        with pytest.raises(asyncio.CancelledError):
            run(obtaining)
    else:
        assert run(obtaining) is hold.owner
    arguments = ("name", terms, "task", ticket) if ticket else (terms, "task", loop)
    assert (asked, lease_state.waiting) == ([(arguments, [(loop, request)])], {})
    assert trace.mock_calls == [call.failed(error) if fails else call.granted(7)] * is_traced


def test_a_ticket_is_text_or_bytes_and_is_for_a_lock_that_can_be_handed_over():
    request = request_of()
    assert [check_ticket(request, each) for each in ("a", b"a", b"\xff")] == ["a", "a", "\ufffd"]
    with pytest.raises(TypeError, match="not int"):
        check_ticket(request, 7)
    request.check_hand_over = refuse
    with pytest.raises(TypeError, match="refused"):
        check_ticket(request, "a")


def test_the_calling_place_is_the_nearest_line_outside_the_library_and_asyncio():
    plumbing = {"__name__": "asyncio.tasks", "calling_place": calling_place}
    place, line = eval("calling_place()", plumbing), inspect.currentframe().f_lineno
    assert place == f"{__file__}:{line}"

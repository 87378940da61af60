"""A holder's deadline and its one ending, with no server and a clock that the test sets."""

import asyncio
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import anyio
import pytest

from asynclock import LossKind
from asynclock._core import timing
from asynclock._core.hold import EXITING, FORKED, STALLED, Leaving, abandon
from asynclock._core.terms import EXCLUSIVE, terms_of
from asynclock._redis import protocol
from asynclock._redis.holder import GONE, REVOKED, Holder, loss_of
from asynclock._redis.transport.failures import Broken
from tests.leases.by_hand import settle


def visit(vouched_at, failure=None):
    return SimpleNamespace(vouched_at=vouched_at, failure=failure)


def offered():
    home = SimpleNamespace(release=Mock(), adopt=AsyncMock(return_value=True), extend=AsyncMock())
    claim = SimpleNamespace(home=home, name="name", key=b"key", token=b"token", task_name="task")
    claim.terms = terms_of(EXCLUSIVE, 0, 1, "", None, 10, None, 60, 0, 0)
    claim.session = SimpleNamespace(loop="its loop")
    return Holder(claim, 7, 1000, is_backed=False, is_alone=True)


@pytest.fixture
def holder():
    holder = offered()
    holder.take_life(1000, 10, visit(1000))
    holder.owner = SimpleNamespace(on_lost=Mock(), is_handed_out=True)
    return holder


@pytest.mark.parametrize(("agreed_at", "since"), [(None, 1000), (990, 1000), (1005, 1005)])
def test_its_limits_count_from_its_grant_or_from_when_its_group_was_whole(holder, agreed_at, since):
    holder.owner = agreed_at and SimpleNamespace(agreed_at=agreed_at)
    assert holder.held_since == since


def overtake(hold, other_thread):
    """Let `other_thread` act just before the next ending is noted."""

    class Endings(list):
        def append(self, ending):
            hold._endings = list(self)
            other_thread()
            hold._endings.append(ending)

    hold._endings = Endings(hold._endings)


def test_a_grant_is_not_trusted_until_it_has_a_life():
    holder = offered()
    assert (holder.trusted_until(), holder.loss, holder.leaving) == (0, None, None)
    assert (holder.fence, holder.agreed_fence, holder.token, holder.loop) == (
        7, 0, b"token", "its loop"
    )  # fmt: skip
    assert (holder.is_alone, holder.is_backed, holder.is_with_renewer) == (True, False, False)


def test_the_deadline_moves_as_far_as_both_the_renewal_and_the_confirmation_reach(holder):
    assert holder.trusted_until() == 1009
    holder.take_life(1003, 10, visit(1001))
    assert (holder.trusted_until(), holder.renewed_at, holder.vouched_at) == (1010, 1003, 1001)
    holder.take_vouching(visit(1005))
    assert holder.trusted_until() == 1012


def test_the_deadline_never_moves_back(holder):
    holder.take_vouching(visit(990))
    assert holder.trusted_until() == 1009


@pytest.mark.parametrize(("vouched_at", "passes"), [(999.9, False), (1000, True)])
def test_it_passes_only_to_a_visit_that_has_vouched_at_least_as_late(holder, vouched_at, passes):
    holder.take_life(1003, 10, other := visit(vouched_at))
    assert (holder.visit is other, holder.vouched_at) == (passes, 1000)


@pytest.mark.parametrize(
    ("life", "passed", "kind"),
    [(4, 3.01, LossKind.max_hold), (4, 2.99, LossKind.expired), (10, 9.01, LossKind.expired)],
)
async def test_only_a_capped_life_that_has_run_out_is_blamed_on_max_hold(time, life, passed, kind):
    holder = offered()
    holder.take_life(time.now, life, visit(time.now))
    time.now += passed
    assert holder.why_expired().kind is kind


def test_an_expiry_names_the_holders_failure_or_else_its_visits(holder):
    assert (holder.why_expired(), holder.error) == (STALLED, None)
    holder.visit.failure = Broken("of the visit")
    assert "of the visit" in holder.why_expired().reason
    holder.failure = Broken("its own")
    assert "its own" in holder.why_expired().reason


def test_a_refusal_is_a_revocation_only_if_redis_says_so():
    assert [loss_of(reply) for reply in (protocol.REVOKED, protocol.GONE)] == [REVOKED, GONE]


async def test_its_store_adopts_and_extends_for_it(holder):
    assert await holder.adopt(9)
    await holder.extend()
    holder.home.adopt.assert_awaited_once_with(holder, 9)
    holder.home.extend.assert_awaited_once_with(holder)


def test_a_loss_ends_the_trust_is_told_once_and_releases_nothing(holder):
    holder.lose(REVOKED)
    holder.lose(GONE)
    holder.take_life(1003, 10, visit(1003))
    assert (holder.trusted_until(), holder.loss, holder.leaving) == (0, REVOKED, None)
    holder.owner.on_lost.assert_called_once_with(REVOKED)
    assert not holder.home.release.called


def test_a_loss_with_no_reason_is_an_expiry_and_needs_no_owner(holder):
    holder.owner = None
    holder.lose()
    assert holder.loss == STALLED


def test_of_two_threads_that_find_the_same_loss_only_one_tells_it(holder):
    overtake(holder, lambda: holder.lose(REVOKED))
    holder.lose(REVOKED)
    assert holder.owner.on_lost.call_count == 1


def test_a_hold_that_was_left_first_is_not_lost(holder):
    overtake(holder, lambda: holder.leave(True))
    holder.lose(REVOKED)
    holder.lose(GONE)
    assert (holder.trusted_until(), holder.loss, holder.owner.on_lost.called) == (0, None, False)


@pytest.mark.parametrize("is_lost", [False, True])
def test_it_is_released_once_however_often_it_is_left(holder, is_lost):
    if is_lost:
        holder.lose(REVOKED)
    leaving = holder.leave(True, "a loop")
    assert holder.leave(False) is leaving is holder.leaving
    assert (holder.leave_by_other_means(), holder.trusted_until()) == (None, 0)
    holder.home.release.assert_called_once_with(holder, leaving, True, "a loop")


def test_whoever_leaves_by_other_means_sends_the_only_request(holder):
    leaving = holder.leave_by_other_means()
    assert leaving is holder.leaving is holder.leave(True)
    assert (holder.trusted_until(), holder.home.release.called) == (0, False)


def test_a_lost_hold_cannot_leave_by_other_means_and_is_released(holder):
    holder.lose(REVOKED)
    assert holder.leave_by_other_means() is None
    holder.home.release.assert_called_once_with(holder, holder.leaving, True, None)


@pytest.mark.parametrize("is_handed_out", [None, False, True], ids=["no owner", "unused", "used"])
def test_a_hold_that_is_ended_for_its_owner_was_used_only_if_a_caller_had_it(holder, is_handed_out):
    holder.owner.is_handed_out = is_handed_out
    holder.owner = None if is_handed_out is None else holder.owner
    leaving = holder.end_with(EXITING)
    assert holder.loss == EXITING
    holder.home.release.assert_called_once_with(holder, leaving, bool(is_handed_out), None)


def test_a_forked_child_neither_trusts_nor_releases(holder):
    holder.disown()
    assert (holder.trusted_until(), holder.loss, holder.leave(True).is_over) == (0, FORKED, True)
    assert not holder.home.release.called


def test_a_release_is_over_once_and_tells_its_listeners_in_order():
    leaving, told = Leaving(), []
    leaving.on_over(lambda: told.append("first"))
    leaving.on_over(lambda: told.append("second"))
    assert (leaving.is_over, leaving.loss, told) == (False, None, [])
    leaving.finish(GONE)
    leaving.finish(None)
    leaving.on_over(lambda: told.append("late"))
    assert (leaving.is_over, leaving.loss, told) == (True, GONE, ["first", "second", "late"])


def test_a_listener_that_another_thread_has_just_taken_is_left_to_that():
    class Emptied(list):
        def __bool__(self):
            return True

    leaving = Leaving()
    leaving._listeners = Emptied()
    leaving.finish()
    assert leaving.is_over


@pytest.mark.parametrize("is_on_its_loop", [True, False])
async def test_a_future_is_resolved_only_by_its_own_loop_and_may_be_cancelled(is_on_its_loop):
    loop, leaving = asyncio.get_running_loop(), Leaving()
    cancelled, future = leaving.over(loop), leaving.over(loop)
    cancelled.cancel()
    leaving.finish(None, loop if is_on_its_loop else None)
    assert future.done() is is_on_its_loop
    late = leaving.over(loop)
    await settle()
    assert (future.done(), late.done()) == (True, True)


def test_a_listener_on_a_closed_loop_does_not_keep_the_others_waiting():
    loop, leaving = asyncio.new_event_loop(), Leaving()
    leaving.over(loop)
    leaving.on_over(listener := Mock())
    loop.close()
    leaving.finish()
    assert listener.called


@pytest.mark.parametrize("lands", [True, False])
async def test_what_no_caller_had_is_given_back_with_a_brief_wait_despite_a_cancel(
    holder, time, lands
):
    async def give_back():
        with anyio.CancelScope() as scope:
            scope.cancel()
            await abandon(holder, asyncio.CancelledError())

    task = asyncio.create_task(give_back())
    await time.advance(timing.HURRIED_RELEASE_WAIT - 0.01)
    holder.home.release.assert_called_once_with(holder, holder.leaving, False, task.get_loop())
    assert not task.done()
    if lands:
        holder.leaving.finish()
    await time.advance(0 if lands else 0.02)
    assert task.done()


def test_a_coroutine_that_is_being_closed_gives_back_with_no_await(holder):
    with pytest.raises(StopIteration):
        abandon(holder, GeneratorExit()).send(None)
    holder.home.release.assert_called_once_with(holder, holder.leaving, False, None)

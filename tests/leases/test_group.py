"""A group of holds, whose parts the test renews, loses and releases by hand."""

import asyncio
from math import inf
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from asynclock._core.errors import Loss, LossKind
from asynclock._core.group import Group
from asynclock._core.hold import STALLED, Hold
from asynclock._redis.holder import GONE, REVOKED
from tests.leases.by_hand import settle

CAPPED = Loss(LossKind.max_hold, "the part's own reason")


class Part(Hold):
    error = released = None

    def __init__(self, fence=1, deadline=1009):
        self._endings, self.loss, self.leaving, self.owner = [], None, None, None
        self.fence, self.deadline = fence, deadline

    def trusted_until(self):
        return 0.0 if self._endings else self.deadline

    def why_expired(self):
        return CAPPED

    async def adopt(self, fence):
        self.proposed, self.answer = fence, asyncio.Future()
        return await self.answer

    async def extend(self):
        await self.adopt(None)

    def _release(self, leaving, used, loop):
        self.released = used, loop


def group_of(needed, *parts):
    group = Group(needed, "its loop")
    group.owner = SimpleNamespace(on_lost=Mock())
    for part in parts or [Part(), Part(), Part()]:
        group.add(part)
    return group


async def started(coroutine):
    task = asyncio.create_task(coroutine)
    await settle()
    return task


@pytest.mark.parametrize(("needed", "until"), [(1, 1009), (2, 1005), (3, 1001), (4, 0)])
def test_it_is_trusted_for_as_long_as_enough_parts_are(needed, until):
    group = group_of(needed, Part(deadline=1001), Part(deadline=1009), Part(deadline=1005))
    assert (group.trusted_until(), group.fence, group.proposed_fence) == (until, 0, 0)


def test_it_is_lost_with_the_part_that_leaves_too_few_and_then_so_are_all():
    group = group_of(2)
    group.parts[0].lose(GONE)
    assert (group.loss, group.trusted_until()) == (None, 1009)
    group.parts[1].lose(REVOKED)
    group.owner.on_lost.assert_called_once_with(REVOKED)
    assert [(part.loss, part.released) for part in group.parts[1:]] == [(REVOKED, None)] * 2


def test_it_is_not_trusted_from_the_instant_that_it_ends():
    group, seen = group_of(2), []
    group.parts[0]._release = lambda *_: seen.append(group.trusted_until())
    group.leave(True)
    assert seen == [0]


def test_a_group_that_nobody_owns_is_given_back_when_it_is_lost():
    group = group_of(2)
    group.owner = None
    group.lose(GONE)
    assert [part.released for part in group.parts] == [(False, None)] * 3


def test_a_part_that_comes_after_the_end_shares_it():
    lost, left, late, later = group_of(2), group_of(2), Part(), Part()
    lost.lose(GONE)
    lost.add(late)
    left.leave(True)
    left.add(later)
    assert (late.loss, late.released, later.released) == (GONE, None, (False, "its loop"))


def test_a_part_that_was_lost_before_it_was_added_counts():
    part = Part()
    part.lose(GONE)
    assert group_of(2, Part(), part).loss == GONE


async def test_its_reason_and_its_error_are_those_of_a_part(time):
    group = group_of(2)
    assert (group.why_expired(), group.error) == (STALLED, None)
    group.parts[1].deadline, group.parts[1].error = time.now, (error := OSError())
    assert (group.why_expired(), group.error) == (CAPPED, error)
    group.parts[1].lose(GONE)
    assert group.why_expired() == GONE


@pytest.mark.parametrize(
    ("answers", "fence"),
    [([True, True], 10), ([False, True, True], 10), ([False, False], 0), ([True, False, False], 0)],
)
async def test_a_fence_above_all_is_agreed_as_soon_as_enough_parts_decide_it(time, answers, fence):
    group = group_of(2, Part(3), Part(9), Part(5))
    agreeing = await started(group.agree(time.now + 1))
    assert {group.proposed_fence, *(part.proposed for part in group.parts)} == {10}
    for part, answer in zip(group.parts, answers, strict=False):
        assert (agreeing.done(), group.fence) == (False, 0)
        part.answer.set_result(answer)
        await settle()
    assert (agreeing.result(), group.fence) == (bool(fence), fence)
    assert all(part.answer.done() for part in group.parts)


@pytest.mark.parametrize("answer", [True, False])
async def test_a_group_within_a_group_says_whether_and_when_it_has_adopted(time, answer):
    group = group_of(1, Part())
    adopting = await started(group.adopt(7))
    group.parts[0].answer.set_result(answer)
    await settle()
    assert (adopting.result(), group.agreed_at) == (answer, time.now if answer else -inf)


async def test_agreeing_ends_at_its_limit(time):
    agreeing = await started(group_of(2).agree(time.now + 1))
    await time.advance(1.01)
    assert agreeing.result() is False


async def test_a_fence_that_is_agreed_at_the_deadline_is_no_use(time):
    group = group_of(1, Part(deadline=time.now))
    agreeing = await started(group.agree(time.now + 1))
    group.parts[0].answer.set_result(True)
    await settle()
    assert agreeing.result() is False


async def test_an_extension_waits_for_enough_parts_that_are_still_trusted():
    group = group_of(2, Part(), Part(deadline=0.5), Part(), Part())
    extending = await started(group.extend())
    group.parts[0].lose(GONE)
    for part in group.parts[:3]:
        assert not extending.done()
        part.answer.set_result(None)
        await settle()
    assert extending.result() is None


@pytest.mark.parametrize(
    ("needed", "lost", "replies", "loss"),
    [
        (2, 0, [None, None], None),
        (2, 0, [GONE, None, None], None),
        (2, 0, [GONE, REVOKED, None], GONE),
        (3, 0, [None, GONE, None], GONE),
        (2, 1, [None, GONE], GONE),
        (2, 3, [None, None], None),
    ],
)
def test_a_release_is_over_once_enough_parts_show_how_it_ended(needed, lost, replies, loss):
    group = group_of(needed)
    for part in group.parts[3 - lost :]:
        part.lose(GONE)
    leaving = group.leave(True, "a loop")
    assert [part.released for part in group.parts] == [(True, "a loop")] * 3
    for part, reply in zip(group.parts, replies, strict=False):
        assert not leaving.is_over
        part.leaving.finish(reply)
    assert (leaving.is_over, leaving.loss) == (True, loss)


def test_a_group_with_too_few_parts_waits_only_for_those_that_it_has():
    assert Group(2, None).leave(False).is_over
    group = group_of(2, Part())
    leaving = group.leave(False)
    group.parts[0].leaving.finish()
    assert leaving.is_over


@pytest.mark.parametrize("question", ["is_handed_out", "has_bodies", "runs_during_exit"])
def test_it_answers_its_parts_as_its_own_owner_does(question):
    group = Group(1, None)
    assert getattr(group, question) is False
    for answer in True, False:
        group.owner = SimpleNamespace(**{question: answer})
        assert getattr(group, question) is answer


def test_it_ends_with_its_loop_unless_its_owner_knows_better():
    group = Group(1, loop := object())
    assert [group.ends_with(each) for each in (loop, object())] == [True, False]
    group.owner = SimpleNamespace(ends_with=lambda _: False)
    assert not group.ends_with(loop)

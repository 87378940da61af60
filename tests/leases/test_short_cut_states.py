"""The short cuts for a first try and a plain release, and how they unfold, driven by hand."""

import asyncio

import pytest

from asynclock._core import timing
from asynclock._core.hold import Leaving
from asynclock._redis import protocol, scripts
from asynclock._redis.claims.short_cuts import FirstTry, PlainRelease
from asynclock._redis.holder import REVOKED
from asynclock._redis.transport.failures import Broken, HeldBack, Refused
from tests.leases.claim_bench import KEY, QUEUED, TTL, Replicas, terms


def first_try(bench, **options):
    first = FirstTry(bench, bench.session, "name", terms(**options), "", bench.now)
    assert first.send()
    return first


@pytest.mark.parametrize("may_evict", [False, True])
@pytest.mark.parametrize("wait", [0, 5])
async def test_it_sends_what_a_waiter_would(bench, wait, may_evict):
    bench.visit.may_evict = may_evict
    first_try(bench, wait=wait)
    bench.begin(wait)
    short, long = ((each.arguments[1:], each.trail) for each in bench.sent)
    assert (short, short[1], bench.visit.uses) == (long, True, ["acquire"] * 2)


@pytest.mark.parametrize("obstacle", ["no room", "replicas", "line", "refusal", "pause"])
async def test_it_sends_nothing_if_anything_stands_in_the_way(bench, obstacle):
    bench.line(obstacle == "line")
    bench.has_room = obstacle != "no room"
    bench.link.acknowledgements = Replicas() if obstacle == "replicas" else None
    bench.visit.refusal = Refused() if obstacle == "refusal" else None
    bench.visit.gate.pause = HeldBack("", 2000, False) if obstacle == "pause" else None
    assert FirstTry(bench, bench.session, "name", terms(), "", bench.now).send() is False
    assert (bench.out, bench.session.short_cuts) == ([], {})


@pytest.mark.parametrize("may_evict", [False, True])
@pytest.mark.parametrize("is_unfolded", [False, True])
async def test_a_grant_counts_from_the_send_and_only_after_the_read(bench, is_unfolded, may_evict):
    bench.visit.may_evict = may_evict
    first = first_try(bench)
    if is_unfolded:
        bench.session.unfold()
    bench.pass_time(0.1)
    bench.reply(7, is_read=False)
    assert (first.ended.done(), bench.session.in_use()) == (False, True)
    bench.read()
    assert (first.ended.done(), bench.session.in_use()) == (True, False)
    holder = (first.waiter or first).holder
    assert (first.holder is None, bench.holders) == (is_unfolded, {first.token: holder})
    assert (holder.fence, holder.trusted_until()) == (7, 1000 + 0.9 * TTL)
    assert (holder.is_backed, holder.is_alone) == (may_evict, not may_evict)


async def test_a_grant_with_no_fresh_confirmation_waits_for_one(bench):
    first = first_try(bench)
    bench.visit.vouched_at = bench.now - timing.FRESH_FOR - 0.001
    bench.reply(7)
    assert (first.ended.done(), len(bench.visit.vouchings)) == (False, 1)


async def test_a_grant_that_comes_too_late_is_withdrawn(bench):
    first = first_try(bench)
    bench.pass_time(TTL)
    bench.reply(7)
    assert (first.ended.done(), bench.out) == (False, [scripts.RELEASE, scripts.ACQUIRE])


async def test_after_a_failure_a_waiter_asks_again_with_no_read(bench):
    first = first_try(bench)
    bench.reply(Broken(), is_read=False)
    assert (bench.sent[0].arguments[0], bench.sent[0].arguments[3]) == (first.token, b"2")


async def test_an_outage_counts_from_the_first_request(bench):
    first = first_try(bench, ttl=20)
    bench.pass_time(2)
    bench.reply(Broken())
    bench.sleep(17.9)
    assert not first.ended.done()
    bench.sleep(0.2)
    assert first.ended.done()


async def test_the_wait_counts_from_the_call_and_a_push_finds_the_waiter(bench):
    first = first_try(bench, wait=2)
    bench.reply(QUEUED)
    bench.beat()
    bench.sleep(1.9)
    assert bench.out == []
    bench.session.on_push(bench.link, b"held %b 1 8 10000" % first.token)
    assert (first.ended.done(), first.waiter.holder.fence) == (True, 8)


@pytest.mark.parametrize("is_granted", [False, True])
async def test_a_caller_that_is_cancelled_gives_back_whatever_redis_has(bench, is_granted):
    first = first_try(bench)
    first.ended.cancel()
    if is_granted:
        bench.reply(7)
    leaving = first.withdraw()
    assert (bench.sent[-1].arguments[:2], leaving.is_over) == ((first.token, b"0"), False)
    assert not is_granted or first.holder.leaving is leaving


@pytest.mark.parametrize(("agreed", "fence"), [(0, b"7"), (9, b"9")])
@pytest.mark.parametrize("is_unfolded", [False, True])
@pytest.mark.parametrize(("reply", "loss"), [(protocol.RELEASED, None), (b"revoked", REVOKED)])
async def test_a_plain_release_ends_as_a_release_does(
    bench, agreed, fence, is_unfolded, reply, loss
):
    holder, leaving = bench.grant(), Leaving()
    holder.agreed_fence = agreed
    PlainRelease(bench.session, bench.link, holder, leaving)
    if is_unfolded:
        bench.session.unfold()
    assert (bench.session.in_use(), len(bench.session.recent_releases)) == (True, 1)
    assert bench.reply(reply).arguments == (holder.token, fence)
    assert (leaving.is_over, leaving.loss, bench.session.in_use()) == (True, loss, False)


@pytest.mark.parametrize("begin", [first_try, lambda bench: bench.begin()], ids=["short", "long"])
async def test_a_first_request_does_not_put_off_the_renewal_of_a_line_that_it_joins(bench, begin):
    bench.begin()
    bench.pass_time(2)
    begin(bench)
    bench.reply(QUEUED)
    bench.reply([protocol.QUEUED, 2, 5000])
    assert bench.session.lines[KEY].is_renewal_due(bench.now)


async def test_the_callers_of_a_plain_release_wait_a_second_from_its_sending(bench):
    PlainRelease(bench.session, bench.link, bench.grant(), leaving := Leaving())
    bench.pass_time(0.5)
    bench.session.unfold()
    bench.beat()
    bench.sleep(0.49)
    assert not leaving.is_over
    bench.sleep(0.02)
    assert leaving.is_over


@pytest.mark.parametrize("is_unfolded", [False, True])
async def test_after_a_hand_off_on_one_loop_the_new_holder_goes_first(bench, is_unfolded):
    holder, leaving = bench.grant(), Leaving()
    (waiter,) = bench.line(1)
    PlainRelease(bench.session, bench.link, holder, leaving)
    bench.reply([protocol.RELEASED, b"held %b 1 8 10000" % waiter.token])
    assert (waiter.holder.fence, leaving.is_over, bench.session.in_use()) == (8, False, True)
    if is_unfolded:
        bench.session.unfold()
    await asyncio.sleep(0)
    assert (leaving.is_over, leaving.loss, bench.session.in_use()) == (True, None, False)
    assert bench.out == []

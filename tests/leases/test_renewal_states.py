"""A renewal, driven by hand: when it renews, how it moves, and how it ends."""

from math import inf
from unittest.mock import Mock

import pytest

from asynclock import LossKind
from asynclock._core import telemetry, timing
from asynclock._core.hold import STALLED
from asynclock._redis import protocol, scripts
from asynclock._redis.epoch import rules
from asynclock._redis.transport.failures import Broken, Unacknowledged, Unreachable
from asynclock._redis.transport.stream import ReplyError
from tests.leases.claim_bench import TTL, Link, Replicas

LIFE = TTL * 1000
DUE = 2.4  # by then the first renewal has been sent


def renewing(bench, **options):
    holder = bench.hold(**options)
    bench.sleep(DUE)
    return holder


def reclaiming(bench, opened=0):
    holder = bench.hold()
    bench.connect("second").epoch.opened = opened
    bench.sleep(DUE)
    bench.reply(protocol.GONE)
    assert bench.out == [scripts.RECLAIM]
    return holder


def stored_terms(request):
    """The fields before the task's name, and the tail."""
    head, _, tail = request.arguments[2].partition(b"\0")
    return head.split(), tail


# Renewing


async def test_it_renews_when_that_is_due_and_counts_from_the_send(bench, monkeypatch):
    monkeypatch.setattr(telemetry, "renewed", renewed := Mock())
    holder = bench.hold()
    assert (bench.out, bench.visit.uses[-1], bench.session.in_use()) == ([], "renewal", True)
    due = timing.renew_at(bench.now, TTL)
    bench.sleep(due - bench.now + 1)
    assert bench.reply(LIFE).arguments[:2] == (holder.token, b"7")
    assert holder.trusted_until() == pytest.approx(due + 0.9 * TTL, abs=1e-6)
    renewed.assert_called_once_with(pytest.approx(1))
    bench.sleep(1)
    assert bench.out == []
    bench.sleep(0.5)
    assert bench.out == [scripts.EXTEND]


async def test_a_grant_that_no_caller_has_received_is_not_renewed_until_one_has(bench):
    holder = bench.grant()
    owner, holder.owner = holder.owner, None
    bench.pass_time(DUE)
    bench.is_connected = False
    bench.renew(holder)
    bench.unpark()
    bench.sleep(0.1)
    assert bench.out == []
    holder.owner = owner
    bench.sleep(0.01)
    assert bench.out == [scripts.EXTEND]


@pytest.mark.parametrize(("is_handed_out", "restarts"), [(True, b""), (False, b"0")])
async def test_min_hold_and_max_hold_start_afresh_until_a_caller_has_it(
    bench, is_handed_out, restarts
):
    bench.hold().owner.is_handed_out = is_handed_out
    bench.sleep(DUE)
    assert bench.sent[0].arguments[3:] == (b"", restarts)


async def test_a_holder_that_is_past_its_deadline_sends_nothing_when_a_connection_opens(bench):
    holder = bench.grant()
    bench.is_connected = False
    bench.renew(holder)
    bench.pass_time(TTL)
    bench.unpark()
    assert bench.out == []


async def test_a_holder_with_no_connection_is_lost_at_its_deadline(bench):
    holder = bench.grant()
    bench.is_connected = False
    bench.renew(holder)
    bench.sleep(0.9 * TTL + 0.001)
    assert holder.loss.kind is LossKind.expired
    assert "no answer to a new connection" in holder.loss.reason


@pytest.mark.parametrize("has_connected", [False, True])
async def test_a_pause_of_the_process_is_not_blamed_on_a_connection(bench, has_connected):
    holder = bench.grant()
    bench.is_connected = False
    bench.renew(holder)
    bench.sleep(timing.patience(TTL) - 0.1)
    if has_connected:
        bench.unpark()
        bench.sleep(1)
    bench.pass_time(TTL)
    bench.sleep(0)
    assert holder.loss == STALLED


async def test_a_server_that_may_evict_gets_a_backup_at_once_and_only_once(bench):
    holder = bench.grant()
    bench.visit.may_evict = True
    bench.renew(holder)
    request = bench.reply(LIFE)
    assert (stored_terms(request)[1], len(request.keys)) == (b"0 1 1 ", 2)
    bench.renewal.on_link_closed(Broken())
    assert bench.out == []


@pytest.mark.parametrize("is_adopted", [False, True])
async def test_a_fence_that_was_agreed_is_sent_at_once_if_redis_lacks_it(bench, is_adopted):
    holder = bench.grant()
    holder.agreed_fence, holder.fence = 9, 9 if is_adopted else 7
    bench.renew(holder)
    bench.sleep(DUE if is_adopted else 0)
    request = bench.reply(LIFE)
    assert (request.arguments[3], len(request.keys)) == ((b"", 1) if is_adopted else (b"9", 3))
    assert (holder.renewed_at > 1000) is is_adopted
    bench.renewal.on_link_closed(Broken())
    assert bench.out == []


async def test_gone_is_no_loss_if_the_fence_was_changed_under_the_request(bench):
    holder = renewing(bench)
    holder.agreed_fence = holder.fence = 9
    bench.reply(protocol.GONE)
    assert (bench.sent[0].arguments[1], bench.visit.looks) == (b"9", [])


@pytest.mark.parametrize("failure", [None, Unacknowledged()], ids=repr)
async def test_with_replicas_a_renewal_counts_only_once_they_have_it(bench, failure):
    holder = renewing(bench)
    replicas = bench.link.acknowledgements = Replicas()
    bench.reply(8000)
    assert holder.trusted_until() == 1009
    replicas.awaited.pop()(failure)
    assert holder.error is failure
    assert holder.trusted_until() == (1009 if failure else timing.renew_at(1000, TTL) + 7)


async def test_a_move_waits_until_the_new_visit_has_vouched_as_late_as_the_old(bench):
    holder = reclaiming(bench)
    old, new = holder.visit, bench.visit
    new.vouched_at = holder.vouched_at - 0.1
    bench.reply(LIFE)
    assert (holder.visit, holder.renewed_at) == (old, 1000)
    assert not rules.is_fresh(holder.vouched_at - 0.001, new.awaited_grant)
    new.vouched_at = bench.now
    new.vouchings.pop()(None)
    assert (holder.visit, holder.renewed_at > 1000) == (new, True)


async def test_in_its_own_epoch_a_renewal_waits_for_no_vouching(bench):
    holder = renewing(bench)
    bench.visit.vouched_at = holder.vouched_at - 0.1
    bench.reply(LIFE)
    assert (bench.visit.vouchings, holder.renewed_at > 1000) == ([], True)


async def test_a_first_request_that_is_never_answered_ends_at_the_deadline(bench):
    holder = bench.grant()
    bench.pass_time(DUE)
    bench.renew(holder)
    bench.sleep(0.9 * TTL - DUE + 0.001)
    assert holder.loss.kind is LossKind.expired


async def test_renewals_that_are_out_share_a_timer_although_their_deadlines_differ(bench):
    renewals = []
    for _ in range(2):
        bench.pass_time(0.01)
        bench.hold(ttl=2 * TTL)
        renewals.append(bench.renewal)
    bench.sleep(2 * DUE)
    assert [renewal.due for renewal in renewals] == [1018, 1018]


async def test_a_slow_connection_does_not_hide_the_failure_before_it(bench):
    holder = renewing(bench)
    bench.is_connected = False
    bench.reply(failure := Broken())
    bench.sleep(timing.patience(TTL) + 1)
    assert holder.error is failure


async def test_a_reclaim_that_is_refused_for_now_is_named_as_the_cause(bench):
    holder = reclaiming(bench)
    bench.reply(protocol.AGAIN)
    assert "may have granted" in str(holder.error)


async def test_a_confirmation_moves_the_deadline_only_of_a_valid_lease_of_its_own_epoch(bench):
    bench.is_confirmed = False
    holder, visit = renewing(bench), bench.visit
    bench.reply(LIFE)
    (renewal,) = visit.dependents
    renewal.on_vouched(bench.connect("second"))
    assert holder.trusted_until() == 1009
    visit.vouched_at = 1001
    renewal.on_vouched(visit)
    assert holder.trusted_until() == 1010
    bench.now = visit.vouched_at = 1010.5
    renewal.on_vouched(visit)
    assert holder.trusted_until() == 1010


# extend()


async def test_extend_renews_at_once_and_counts_max_hold_afresh(bench):
    bench.hold(max_hold=60)
    bench.sleep(1)
    bench.renewal.extend(on_done := Mock())
    assert not on_done.called
    assert stored_terms(bench.reply(LIFE))[0][5] == b"61000"
    assert (on_done.call_count, bench.out) == (1, [])


async def test_extend_is_answered_only_by_a_request_that_left_after_it(bench):
    renewing(bench)
    bench.renewal.extend(on_done := Mock())
    assert len(bench.sent) == 1
    bench.reply(LIFE)
    bench.sleep(0)
    bench.reply(Broken())
    assert not on_done.called
    bench.reply(LIFE)
    assert on_done.call_count == 1


async def test_extend_is_tried_again_though_no_renewal_is_due(bench):
    bench.hold()
    bench.renewal.extend(Mock())
    bench.reply(Broken())
    assert bench.out == [scripts.EXTEND]


async def test_extend_returns_when_the_lease_ends(bench):
    bench.hold()
    bench.renewal.extend(on_done := Mock())
    bench.renewal.extend(on_done)
    bench.sleep(TTL)
    bench.renewal.extend(on_done)
    assert on_done.call_count == 3
    bench.sleep(2 * TTL)
    assert on_done.call_count == 3


# Moving


async def test_it_moves_at_once_and_then_depends_only_on_its_new_visit(bench):
    holder, old = bench.hold(), bench.visit
    new = bench.connect("second")
    bench.renewal.on_link_closed(Broken())
    bench.reply(LIFE)
    assert (holder.visit, holder.error, old.dependents, len(new.dependents)) == (new, None, {}, 1)


async def test_it_asks_again_whether_it_may_move(bench):
    bench.hold()
    bench.connect("second").may_move = False
    bench.sleep(DUE)
    bench.visit.may_move = True
    bench.sleep(0.25)
    assert bench.out == [scripts.EXTEND]


@pytest.mark.parametrize("epoch", ["first", "second"])
async def test_when_a_connection_opens_it_renews_and_needs_leave_only_to_move(bench, epoch):
    holder = bench.grant()
    bench.connect(epoch).may_move = bench.is_connected = False
    bench.pass_time(DUE)
    bench.renew(holder)
    bench.unpark()
    assert bench.out == [scripts.EXTEND] * (epoch == "first")
    bench.visit.may_move = True
    bench.sleep(0.25)
    assert bench.out == [scripts.EXTEND]


async def test_a_holder_that_may_not_move_keeps_others_out_there_but_gains_no_time(bench):
    holder, old = bench.hold(), bench.visit
    new = bench.connect("second")
    new.may_move, new.opens_soon = False, True
    bench.sleep(DUE)
    bench.reply(protocol.GONE)
    assert bench.reply(LIFE).script is scripts.RECLAIM
    assert (holder.visit, holder.trusted_until(), bench.out) == (old, 1009, [])
    bench.sleep(0.25)
    assert bench.out == [scripts.EXTEND]


async def test_a_reclaim_has_the_agreed_fence_and_the_time_that_it_has_held(bench):
    holder = bench.grant()
    holder.agreed_fence = 9
    bench.connect("second")
    bench.pass_time(1)
    bench.renew(holder)
    bench.reply(protocol.GONE)
    assert (bench.sent[0].arguments[1], bench.sent[0].arguments[4]) == (b"9", b"1000")


@pytest.mark.parametrize("hindrance", ["expired", "closed"])
async def test_it_does_not_reclaim_after_its_deadline_or_on_a_closed_link(bench, hindrance):
    holder = bench.hold()
    bench.connect("second")
    bench.sleep(DUE)
    bench.pass_time(TTL if hindrance == "expired" else 0)
    bench.link.closed = hindrance == "closed"
    bench.reply(protocol.GONE)
    assert (bench.out, bench.visit.looks, holder.loss) == ([], [], None)
    assert hindrance == "expired" or isinstance(holder.error, Unreachable)


async def test_a_reclaim_that_needs_a_backup_is_sent_again_with_one(bench):
    reclaiming(bench)
    bench.reply(protocol.UNBACKED)
    assert stored_terms(bench.sent[0])[1] == b"0 1 1 "


async def test_a_grant_since_the_epoch_opened_is_a_loss(bench):
    holder = reclaiming(bench, opened=5)
    bench.reply(protocol.AGAIN)
    assert holder.loss.kind is LossKind.gone


async def test_a_grant_before_it_opened_may_be_a_stray_so_it_looks_and_tries_again(bench):
    holder = reclaiming(bench)
    bench.reply(protocol.AGAIN)
    bench.sleep(1)
    bench.visit.looks.pop()(None)
    bench.sleep(timing.HOLDER_REDIAL / 5 - 0.001)
    assert bench.out == []
    bench.sleep(0.002)
    assert (holder.loss, bench.out) == (None, [scripts.EXTEND])


@pytest.mark.parametrize(("reply", "releases"), [(Broken(), 2), (b"unbacked", 1)], ids=repr)
async def test_after_its_end_it_only_releases_a_reclaim_that_may_have_worked(
    bench, reply, releases
):
    reclaiming(bench).leave(True)
    bench.renewal.tick(bench.now)
    bench.reply(reply)
    assert bench.out == [scripts.RELEASE] * releases
    assert bench.renewal.phase.name == "ENDED"


@pytest.mark.parametrize(("has_slot", "is_asking"), [(True, 0), (False, 0), (False, 1)])
async def test_it_follows_its_slot_at_once_with_one_request(bench, has_slot, is_asking):
    bench.hold()
    bench.sleep(DUE * is_asking)
    bench.visit.has_slot = has_slot
    bench.renewal.on_slots_changed(bench.visit)
    assert bench.out == [scripts.EXTEND] * (not has_slot)


async def test_a_slot_that_leaves_while_a_move_waits_for_vouching_is_followed(bench):
    holder, new = reclaiming(bench), bench.visit
    new.vouched_at = holder.vouched_at - 0.1
    bench.reply(LIFE)
    new.has_slot, new.vouched_at = False, bench.now  # One look brings both pieces of news.
    bench.renewal.on_slots_changed(new)
    new.vouchings.pop()(None)
    bench.sleep(0.25)
    assert bench.out == [scripts.EXTEND]


async def test_a_link_that_closes_while_the_importer_is_answering_is_replaced(bench):
    renewing(bench)
    bench.route_to_importer = Mock(return_value=Link(None, bench.sent))
    bench.reply(ReplyError("ASK 5 elsewhere:7000"))
    bench.link.closed = True
    bench.renewal.on_link_closed(Broken())
    bench.connect("second")
    bench.reply(LIFE)
    bench.sleep(0.25)
    assert bench.out == [scripts.EXTEND]


async def test_an_ask_sends_one_renewal_to_the_importer_once_that_is_connected(bench):
    holder, importer = renewing(bench), Link(None, bench.sent)
    bench.route_to_importer = Mock(side_effect=[None, importer])
    bench.reply(ReplyError("ASK 5 elsewhere:7000"))
    assert (bench.out, bench.route_to_importer.call_args.args[1]) == ([], ("elsewhere", 7000))
    bench.parked[bench.renewal] = None
    bench.unpark()
    assert b"ASKING" in importer.wire.send.call_args.args[0]
    assert (bench.reply(LIFE).link, holder.visit) == (importer, bench.visit)
    bench.sleep(DUE)
    assert bench.sent[0].link is bench.link


async def test_an_importer_that_cannot_be_reached_is_not_tried_for_ever(bench):
    renewing(bench)
    bench.route_to_importer = Mock(return_value=None)
    bench.reply(ReplyError("ASK 5 elsewhere:7000"))
    bench.renewal.on_unparked(Unreachable())
    bench.sleep(0.25)
    assert bench.sent[0].link is bench.link


# Failures


async def test_each_run_of_failures_gets_two_hasty_retries(bench):
    bench.hold()
    for _ in range(2):
        bench.sleep(DUE)
        for _ in range(3):
            bench.reply(Broken())
        assert bench.out == []
        bench.sleep(0.25)
        bench.reply(LIFE)


async def test_one_holder_hurries_for_all_when_redis_cannot_be_reached(bench):
    holders = bench.grant(), bench.grant()
    bench.pass_time(3)
    for holder in holders:
        bench.renew(holder)
    bench.reply(Unreachable())
    bench.reply(Unreachable())
    bench.sleep(timing.HOLDER_REDIAL - 0.001)
    assert bench.out == []
    bench.sleep(0.002)
    assert len(bench.sent) == 1


async def test_no_holder_hurries_for_a_server_that_answers(bench):
    bench.hold()
    bench.sleep(3)
    for _ in range(3):
        bench.pass_time(0.06)
        bench.reply(ReplyError("LOADING"))
    bench.sleep(0.06)
    assert bench.out == []


async def test_a_link_that_opens_or_closes_concerns_only_a_renewal_that_rests(bench):
    bench.hold()
    bench.renewal.on_link_ready()
    assert bench.urgencies[2:] == []
    bench.sleep(DUE)
    bench.reply(Unreachable())
    bench.renewal.on_link_ready()
    assert bench.out == [scripts.EXTEND]
    bench.renewal.on_link_ready()
    bench.renewal.on_link_closed(Broken())
    assert bench.out == [scripts.EXTEND]


# The end


async def test_a_loss_that_redis_reports_is_not_blamed_on_an_earlier_failure(bench):
    holder = renewing(bench)
    bench.reply(Broken())
    bench.reply(protocol.REVOKED)
    bench.renewal.on_link_closed(Broken())
    assert holder.error is None


@pytest.mark.parametrize("ending", ["expired", "left", "lost"])
async def test_only_a_lease_that_a_failure_has_cost_is_counted_in_the_outage(bench, ending):
    holder = renewing(bench)
    bench.reply(Broken())
    if ending == "left":
        holder.leave(True)
        bench.sent.pop().callback(protocol.RELEASED)
    if ending == "lost":
        holder.lose()
    bench.sleep(3 * TTL)
    costs = [trouble.costs for trouble in bench.reports.troubles.values()]
    assert costs == [{"leases were lost": 1}] * (ending == "expired")


async def test_a_lost_holder_keeps_its_connection_while_its_key_may_live(bench):
    holder = bench.hold()
    bench.sleep(0.9 * TTL + TTL - 0.01)
    assert (bench.session.in_use(), bench.holders) == (True, {holder.token: holder})
    bench.sleep(0.02)
    assert not (bench.session.in_use() or bench.session.renewals)
    assert not (bench.holders or bench.visit.dependents)


@pytest.mark.parametrize("phase", ["asking", "checking", "failing its check"])
async def test_nothing_starts_it_again_once_it_has_ended(bench, phase):
    holder = renewing(bench)
    if phase != "asking":
        bench.reply(protocol.GONE)
    bench.sleep(3 * TTL)
    if phase == "asking":
        bench.reply(LIFE)
    else:
        bench.visit.looks.pop()(None if phase == "checking" else Broken())
    assert (holder.loss.kind, bench.timed, bench.out) == (LossKind.expired, {}, [])


@pytest.mark.parametrize("reply", [protocol.REVOKED, protocol.GONE])
async def test_a_holder_that_redis_has_refused_stays_connected_for_a_ttl_from_then(bench, reply):
    renewing(bench)
    bench.reply(reply)
    for callback in bench.visit.looks:
        callback(None)
    bench.sleep(TTL - 1)
    bench.urgencies.clear()
    bench.renewal.on_link_closed(Broken())
    assert (len(bench.urgencies), bench.out) == (1, [])
    bench.sleep(1.01)
    assert not bench.session.in_use()


@pytest.mark.parametrize(("agreed_at", "held_for"), [(-inf, b"3000"), (1001, b"2000")])
async def test_a_move_says_how_long_the_limits_have_been_running(bench, agreed_at, held_for):
    holder = bench.hold(max_hold=60)
    holder.owner.agreed_at = agreed_at
    bench.connect("second")
    bench.pass_time(3)
    bench.renewal.tick(bench.now)
    assert bench.reply(protocol.GONE).arguments[-1] == held_for
    assert (bench.out, bench.sent[0].arguments[-1]) == ([scripts.RECLAIM], held_for)


@pytest.mark.parametrize(("deadline", "held_for"), [(1013, b"1000"), (1015, b"0")])
async def test_a_move_leaves_enough_of_max_hold_for_the_deadline(bench, deadline, held_for):
    """As when a request that restarted the limits was delayed on its way to the old primary."""
    holder = bench.hold(max_hold=12)
    holder.deadline = deadline
    bench.connect("second")
    bench.pass_time(3)
    bench.renewal.tick(bench.now)
    assert bench.sent[0].arguments[-1] == held_for


async def test_extend_counts_the_new_max_hold_from_the_same_date_as_redis_will(bench):
    bench.hold(max_hold=60)
    bench.pass_time(1)
    bench.renewal.extend(Mock())
    assert bench.sent[0].arguments[-1] == b"1000"

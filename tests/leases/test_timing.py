"""The inequalities that `timing` states, with the two clocks drifting the worst way."""

import pytest

from asynclock._core import timing

SLOWEST = 1 + timing.DRIFT  # what a second on the holder's clock may last on the other's
TTLS = [timing.SHORTEST_TTL, 0.3, 1, 3, 10, 90, 86400]


@pytest.mark.parametrize("ttl", TTLS)
def test_a_holder_stops_before_its_key_expires(ttl):
    assert (ttl - timing.margin(ttl)) * SLOWEST < ttl


@pytest.mark.parametrize("ttl", TTLS)
@pytest.mark.parametrize("min_hold", [0, 30])
def test_the_wait_after_a_restart_outlasts_leases_and_minimum_holds(ttl, min_hold):
    wait = timing.restart_wait(ttl, min_hold)
    assert (ttl - timing.margin(ttl)) * SLOWEST < wait >= min_hold


def test_a_new_primary_outwaits_short_leases_within_three_seconds():
    assert (timing.ADDRESS_WINDOW + timing.ADDRESS_DISAGREEMENT) * SLOWEST < timing.PROMOTION_WAIT
    assert timing.MAJORITY_WINDOW * SLOWEST < timing.PROMOTION_WAIT
    assert timing.PROMOTION_WAIT * SLOWEST <= 3


@pytest.mark.parametrize("ttl", TTLS)
def test_a_new_primary_that_lists_no_replicas_outwaits_the_leases_there(ttl):
    window = max(timing.uncounted_window(ttl), timing.ADDRESS_WINDOW)
    assert (window + timing.ADDRESS_DISAGREEMENT) * SLOWEST < max(ttl, timing.PROMOTION_WAIT)


def test_holders_are_back_before_a_local_server_grants():
    assert timing.HOLDER_REDIAL < timing.LOCAL_RESTART_WAIT
    assert timing.OVERDUE_AFTER + timing.HEARTBEAT < timing.LOCAL_RESTART_WAIT


@pytest.mark.parametrize("ttl", TTLS)
@pytest.mark.parametrize("sent", [0, 0.001, 12345.678])
def test_a_renewal_is_due_in_time_to_be_retried_on_another_connection(ttl, sent):
    due = timing.renew_at(sent, ttl) - sent
    assert 0.29 * ttl < due < 0.334 * ttl < timing.repair_interval(ttl)
    assert due + timing.patience(ttl) < ttl - timing.margin(ttl)
    assert timing.replica_wait(timing.patience(ttl)) < timing.patience(ttl)

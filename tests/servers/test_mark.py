"""What stores conclude from one look after another, and from when that lets them grant."""

import json
from dataclasses import replace
from math import inf

import pytest

from asynclock._core.terms import EXCLUSIVE, terms_of
from asynclock._core.timing import PROMOTION_WAIT, REPLICA_MEMORY
from asynclock._redis.transport.facts import Facts
from asynclock._redis.transport.failures import HeldBack, Refused
from asynclock._redis.transport.mark import UNSEEN, Mark, Sighting, next_mark
from asynclock._redis.transport.server import Server, Settings

TTL, DAY, THEN, NOW = 10, 86400, 1_000_000, 1_000_100
B, C = "10.0.0.2:7002", "10.0.0.3:7003"
OLD = Facts(run_id="a", uptime=DAY, port=7001, replicas=(), history="ha", forked_from="")
WITH_B = replace(OLD, replicas=(B,), full_syncs=1, partial_syncs=0)
PROMOTED = replace(OLD, run_id="b", port=7002, history="hb", forked_from="ha", has_replicated=True)
RESTARTED = replace(OLD, run_id="a2", uptime=2, history="ha2")
HIDDEN = Facts()  # as where INFO is denied


def look(facts, stored=None, remembered=None, now=NOW, durable=False, canary=None):
    seen = Sighting(now, canary or facts.run_id, facts, facts.replicas or (), durable, "10.0.0.1")
    return next_mark(stored, remembered, seen)


def gate_of(mark, facts=OLD, is_local=False, replicas=None, restart_grace=None):
    """Our clock reads 0 when the server's reads NOW."""
    server = Server(Settings(b"", replicas, False, restart_grace))
    return server.gate(mark, facts, is_local, NOW, 0)


def terms(min_hold=0):
    return terms_of(EXCLUSIVE, 0, 1, "", None, TTL, 0, None, min_hold, 0)


def wait(mark, min_hold=0, **settings):
    return max(gate_of(mark, **settings).opens_at(terms(min_hold)), 0)


# Restarts


def test_an_old_server_grants_at_once_and_its_mark_is_not_written_again():
    mark = look(OLD, now=THEN)
    assert wait(mark) == 0
    assert look(OLD, mark, mark) == mark


def test_a_young_server_waits_until_its_uptime_passes_ttl_and_min_hold():
    mark = look(RESTARTED)
    assert wait(mark) == TTL - 2
    assert wait(mark, min_hold=3600) == 3598
    assert wait(mark, restart_grace=60) == 58
    assert wait(mark, restart_grace=0) == 0


def test_on_its_own_machine_a_young_server_waits_only_if_a_store_knew_the_last_run():
    first = look(RESTARTED)
    assert wait(first, is_local=True) == 0
    witnessed = look(RESTARTED, first, look(OLD, now=THEN))
    assert wait(look(RESTARTED, witnessed), is_local=True) == TTL - 2


def test_a_witness_tells_a_restarted_server_of_its_replicas():
    assert B in look(RESTARTED, look(RESTARTED), look(WITH_B, now=THEN)).replicas


@pytest.mark.parametrize(
    ("before", "after", "expected"), [(True, True, 0), (True, False, 8), (False, True, 8)]
)
def test_a_restart_is_free_only_if_both_runs_synced_every_write(before, after, expected):
    assert wait(look(RESTARTED, look(OLD, now=THEN, durable=before), durable=after)) == expected


def test_a_whole_restart_does_not_end_the_wait_of_the_one_before():
    lossy = look(RESTARTED, now=NOW - 1, durable=True)
    assert wait(look(replace(RESTARTED, run_id="a3", uptime=0), lossy, durable=True)) == TTL - 3


def test_among_replicas_a_restart_is_at_best_a_promotion():
    stored = look(WITH_B, now=THEN, durable=True)
    assert wait(look(RESTARTED, stored, durable=True)) == PROMOTION_WAIT
    assert wait(look(replace(RESTARTED, port=7002), stored, durable=True)) == TTL - 2


def test_a_restarted_server_with_replicas_may_have_been_promoted_however_late_it_is_met():
    assert wait(look(replace(RESTARTED, uptime=60, replicas=(B,)))) == PROMOTION_WAIT


def test_a_flushed_mark_is_no_restart():
    assert wait(look(OLD, None, look(OLD, now=THEN))) == 0


@pytest.mark.parametrize("source", ["stored", "remembered"])
def test_a_server_that_ran_beside_the_last_one_is_doubted(source):
    assert wait(look(replace(OLD, run_id="x"), **{source: look(OLD, now=THEN)})) == TTL


def test_with_no_uptime_the_wait_counts_from_the_first_look():
    assert wait(look(HIDDEN, canary="x", now=NOW - 4)) == TTL - 4


def test_with_no_uptime_a_witness_that_comes_second_still_proves_the_restart():
    first, known = look(HIDDEN, canary="y"), look(HIDDEN, canary="x", now=THEN)
    assert wait(look(HIDDEN, first, known, canary="y"), min_hold=60, is_local=True) == 60


# Promotions


def test_a_promotion_costs_three_seconds_from_the_first_store_to_meet_it():
    mark = look(PROMOTED, look(WITH_B, now=THEN), now=NOW - 1)
    assert wait(look(PROMOTED, mark)) == pytest.approx(PROMOTION_WAIT - 1)
    assert wait(mark, restart_grace=0) == wait(mark, is_local=True) == wait(mark)
    assert wait(mark, replicas=0) == 0


@pytest.mark.parametrize(
    "stored",
    [
        None,
        look(replace(WITH_B, history="other"), now=THEN),
        look(OLD, now=THEN),
        look(replace(WITH_B, replicas=(C,)), now=THEN),
    ],
    ids=["no mark", "another history", "no replica was counted", "only another was"],
)
def test_a_replica_that_leases_did_not_wait_for_costs_a_ttl(stored):
    assert wait(look(PROMOTED, stored)) == TTL


@pytest.mark.parametrize(("written", "expected"), [(NOW - 3, TTL - 2), (NOW - 1, PROMOTION_WAIT)])
def test_a_replica_that_restarted_must_have_caught_up_since(written, expected):
    assert wait(look(replace(PROMOTED, uptime=2), look(WITH_B, now=written))) == expected


def test_a_primary_that_is_demoted_and_promoted_again_waits_again():
    own = look(WITH_B, now=THEN)
    others = look(replace(PROMOTED, replicas=("10.0.0.1:7001",)), own, now=THEN + 10)
    again = replace(OLD, history="hc", forked_from="hb", has_replicated=True)
    assert wait(look(again, others, own)) == PROMOTION_WAIT


def test_without_info_a_primary_that_has_followed_another_waits_again():
    own = look(HIDDEN, canary="x", now=THEN)
    others = look(HIDDEN, own, canary="y", now=THEN + 10)
    assert wait(look(HIDDEN, others, own, canary="x")) == TTL


def test_an_address_that_returns_to_a_primary_that_was_never_demoted_waits():
    old = look(WITH_B, now=THEN)
    successor = look(PROMOTED, old, now=THEN + 10)
    assert wait(look(OLD, old, successor)) == TTL
    assert wait(look(OLD, look(OLD, old, now=THEN + 11), successor)) == PROMOTION_WAIT


def test_a_second_promotion_counts_although_a_first_replica_has_wiped_its_trace():
    once = look(PROMOTED, look(WITH_B, now=THEN - 1), now=THEN)
    forgetful = replace(PROMOTED, history="hc", forked_from="", has_replicated=False)
    assert wait(look(replace(forgetful, replicas=(C,)), once)) == TTL
    alone = look(forgetful, once)  # it has only dropped its backlog
    assert wait(alone) == wait(look(replace(forgetful, history="hd", replicas=(C,)), alone)) == 0


def test_a_new_primary_expects_its_siblings_and_the_old_primary():
    both = look(replace(WITH_B, replicas=(B, C), full_syncs=2), now=THEN)
    for mark in (look(PROMOTED, both), look(PROMOTED, look(WITH_B, now=THEN), both)):
        assert len(mark.replicas) == 2
        assert C in mark.replicas
        rejoined = look(replace(PROMOTED, replicas=("10.0.0.1:7001", C)), mark)
        assert rejoined.replicas == {"10.0.0.1:7001": 0, C: 0}


# Replicas


def test_a_replica_is_remembered_for_ten_minutes_from_when_it_was_first_missed():
    alone = replace(WITH_B, replicas=())
    missed = look(alone, look(WITH_B, now=THEN - DAY), now=THEN)
    assert B in look(alone, missed, now=THEN + REPLICA_MEMORY - 1).replicas
    assert not look(alone, missed, now=THEN + REPLICA_MEMORY).replicas


def test_a_replica_that_came_back_between_two_looks_is_remembered_afresh():
    alone = replace(WITH_B, replicas=())
    missed = look(alone, look(WITH_B, now=THEN - 1), now=THEN)
    assert B in look(replace(alone, partial_syncs=1), missed, now=THEN + DAY).replicas


def test_a_copy_that_no_arrival_explains_went_to_a_replica_that_nobody_saw():
    mark = look(WITH_B, now=THEN)
    assert UNSEEN in look(replace(WITH_B, full_syncs=2), mark).replicas
    assert UNSEEN not in look(replace(WITH_B, full_syncs=2, replicas=(B, C)), mark).replicas
    after_resetstat = look(replace(WITH_B, full_syncs=0), mark)
    assert UNSEEN in look(WITH_B, after_resetstat).replicas


# The stored text, and the gate


def test_a_mark_survives_its_text_and_the_fields_of_a_later_release():
    mark = look(WITH_B)
    assert Mark.decode(json.dumps(json.loads(mark.encode()) | {"new": 1}).encode()) == mark


@pytest.mark.parametrize("text", [None, b"", b"\xff", b"[]", b"7", b'{"run_id":"a"}'])
def test_what_cannot_be_read_is_no_mark(text):
    assert Mark.decode(text) is None


@pytest.mark.parametrize("step", [-30, 30])
def test_a_step_of_the_servers_clock_does_not_move_a_wait_that_has_begun(step):
    server, mark = Server(Settings(b"", None, False, None)), look(RESTARTED)
    first = server.gate(mark, RESTARTED, False, NOW, 0)
    assert server.gate(mark, RESTARTED, False, NOW + 1 + step, 1) == first


def test_the_obstacle_names_the_longest_wait_and_only_advice_that_ends_it():
    restart = gate_of(look(RESTARTED)).obstacle(terms())
    promotion = gate_of(look(PROMOTED, look(WITH_B, now=THEN))).obstacle(terms())
    assert isinstance(restart, HeldBack)
    assert (restart.until, promotion.until) == (TTL - 2, PROMOTION_WAIT)
    assert "restart_grace=0" in str(restart)
    assert "restart_grace" not in str(promotion)


def test_a_policy_that_is_not_known_to_be_safe_never_opens():
    gate = gate_of(look(OLD), replace(OLD, eviction="something-new"))
    assert gate.opens_at(terms()) == inf
    assert isinstance(gate.obstacle(terms()), Refused)

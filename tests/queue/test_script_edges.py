"""The scripts on a name, each rule at the millisecond or the permit where it begins to apply.

test_model.py meets these edges by chance. Here each has a name, and is quick enough to be run for
every change that `make mutants` plants.
"""

import pytest

from asynclock._redis import protocol
from asynclock._redis.protocol import AGAIN, BUSY, ENDED, GONE, QUEUED, RELEASED, REVOKED, TRY
from tests.support.scripted import (
    BACKUP,
    FENCE,
    KEYS,
    LOCK,
    START,
    Scripted,
    acquire_request,
    extend_request,
    release_request,
)

pytestmark = pytest.mark.shares_server

FIRST = START * 1000  # the first fence


class Name(Scripted):
    def ask(self, token, *mode, **terms):
        return self.send(acquire_request(token, *mode, **terms))

    def hold(self, token, *mode, **terms):
        """Takes up an offer too."""
        reply = self.ask(token, *mode, **terms)
        return self.ask(token, *mode, serial=2, **terms) if reply == AGAIN else reply

    def is_busy(self, *mode, **terms):
        reply = self.ask("nz.1", *mode, how=TRY, **terms)
        self.send(release_request("nz.1"))
        return type(reply) is list and reply[0] == BUSY

    def is_busy_at(self, *times):
        return [self.set_clock(START + time) or self.is_busy() for time in times]


@pytest.fixture
def name(server):
    with Name(server) as name:
        name.set_connected("na")
        name.set_connected("nb")
        yield name


@pytest.mark.parametrize("mode", ["exclusive", "read"])
@pytest.mark.parametrize("backed", [False, True])
def test_a_holder_keeps_others_out_through_its_last_millisecond(name, mode, backed):
    name.hold("na.1", mode, backed=backed)
    if backed:
        name.evict()
    assert name.is_busy_at(10_000, 10_001) == [True, False]


def test_the_key_outlasts_its_longest_holder(name):
    for number, ttl in enumerate([1000, 9000, 2000]):
        name.hold(f"na.{number}", "read", ttl=ttl)
    assert name.expiries()[LOCK] == START + 9000


def test_the_search_for_expired_holders_spares_the_others(name):
    name.hold("na.1", 2, ttl=9000)
    name.hold("na.2", 2, ttl=1000)
    name.set_clock(START + 1001)
    assert [name.is_busy(2, permits=permits) for permits in (2, 1)] == [True, False]
    assert [holder.fence for holder in name.snapshot().holders] == [FIRST]


@pytest.mark.parametrize(("is_connected", "lasts"), [(True, 13_000), (False, 10_000)])
def test_stall_grace_lasts_only_while_the_holder_is_connected(name, is_connected, lasts):
    name.hold("na.1", grace=3000)
    name.set_connected("na", is_connected)
    assert name.is_busy_at(lasts, lasts + 1) == [True, False]


def test_min_hold_outlasts_a_release(name):
    assert name.send(release_request("na.1", name.hold("na.1", min_hold=3000))) == RELEASED
    assert name.is_busy_at(3000, 3001) == [True, False]


def test_min_hold_does_not_outlast_a_withdrawal(name):
    name.hold("na.1", min_hold=3000)
    name.send(release_request("na.1", 0))
    assert not name.is_busy()


def test_an_offer_that_nobody_takes_up_gets_no_longer_hold(name):
    assert name.ask("na.1", min_hold=60_000) == AGAIN
    assert name.is_busy_at(10_001) == [False]


def test_readers_share_only_with_readers(name):
    name.hold("na.1", "read")
    assert [name.is_busy(mode) for mode in ("read", "exclusive")] == [False, True]
    name.send(release_request("na.1"))
    name.hold("na.2")
    assert name.is_busy("read")


def test_permits_are_counted_as_they_come_and_go(name):
    name.hold("na.1", 5)
    fence = name.hold("na.2", 5, permits=3)
    assert [name.is_busy(5, permits=permits) for permits in (2, 1)] == [True, False]
    name.send(release_request("na.2", fence))
    assert [name.is_busy(5, permits=permits) for permits in (5, 4)] == [True, False]


def test_a_newcomer_that_fits_does_not_overtake_a_waiter(name):
    name.hold("na.1", "read")
    name.ask("nb.1")
    assert name.is_busy("read")


def test_a_claim_with_no_backup_does_not_join_holders_that_have_only_theirs(name):
    name.hold("na.1", "read", backed=True)
    name.evict()
    assert [name.is_busy("read", backed=backed) for backed in (False, True)] == [True, False]


def test_a_backup_goes_with_its_holder(name):
    name.hold("na.1", backed=True)
    name.ask("nb.1")
    name.send(release_request("na.1", FIRST))
    assert BACKUP not in name.expiries()


@pytest.mark.parametrize("mode", ["exclusive", "read"])
def test_fences_grow_while_the_clock_stands_still(name, mode):
    for number in range(3):
        assert name.hold(f"na.{number}", mode) == FIRST + number
        name.send(release_request(f"na.{number}"))


def test_a_hand_off_inherits_the_expiry_of_the_request_that_its_push_names(name):
    name.hold("na.1")
    name.ask("nb.1", serial=4)
    name.set_clock(START + 3000)
    name.send(release_request("na.1", FIRST))
    assert name.pushes() == [("nb", f"held nb.1 4 {FIRST + 3_000_000} 10000")]
    assert name.expiries()[LOCK] == START + 10_000


def test_a_hand_off_under_another_waiters_renewal_is_only_an_offer(name):
    name.hold("na.1", ttl=60_000)
    name.ask("nb.1")
    name.set_clock(START + 8000)
    name.ask("nb.2", line_ttl=10_000)
    name.send(release_request("na.1", FIRST))
    assert name.pushes()[0][1].startswith("offered nb.1 ")


def test_waiters_that_are_disconnected_or_overdue_are_passed_over(name):
    name.hold("na.1")
    name.ask("nc.1")
    name.ask("na.2", ttl=1000)
    name.ask("nb.1", task="the one")
    name.set_clock(START + 1001)
    name.send(release_request("na.1", FIRST))
    assert [holder.task for holder in name.snapshot().holders] == ["the one"]


def test_a_hand_off_to_a_shorter_ttl_tells_the_others_to_look(name):
    name.hold("nc.1")
    name.ask("na.1", ttl=1000)
    name.ask("nb.1")
    name.send(release_request("nc.1", FIRST))
    assert ("nb", f"look {LOCK.decode()}") in name.pushes()


def test_a_place_is_behind_the_last_though_the_clock_has_stepped_back(name):
    name.hold("na.1")
    _, first, _ = name.ask("nb.2")
    name.set_clock(START - 1000)
    assert name.ask("nb.1")[:2] == [QUEUED, first + 1]


@pytest.mark.parametrize("ending", ["try", "release"])
def test_a_waiter_that_leaves_leaves_nothing(name, ending):
    name.hold("na.1")
    name.ask("nb.1")
    last = acquire_request("nb.1", how=TRY, serial=2)
    name.send(last if ending == "try" else release_request("nb.1"))
    assert set(name.expiries()) == {LOCK, FENCE}


def test_a_repeated_acquire_gets_the_same_fence_and_a_whole_life_unless_it_was_revoked(name):
    name.hold("na.1")
    name.set_clock(START + 3000)
    assert (name.ask("na.1", serial=2), name.expiries()[LOCK]) == (FIRST, START + 13_000)
    name.revoke()
    assert name.ask("na.1", serial=3) == ENDED


def test_a_grant_that_max_hold_cuts_short_says_so(name):
    name.hold("na.1", max_hold=12_000)
    name.set_clock(START + 5000)
    assert name.ask("na.1", serial=2, max_hold=12_000) == [protocol.GRANTED, FIRST, 7000]
    assert name.send(extend_request("na.1", FIRST)) == 7000


def test_an_extension_may_say_how_long_max_hold_has_been_running(name):
    name.hold("na.1", max_hold=12_000)
    name.set_clock(START + 5000)
    assert name.send(extend_request("na.1", FIRST, held_for=4)) == 8000
    assert name.send(extend_request("na.1", FIRST)) == 8000


@pytest.mark.parametrize("late", ["acquire", "extend"])
def test_a_late_request_does_not_take_back_a_longer_max_hold(name, late):
    def terms(max_hold):
        return protocol.arguments_of(acquire_request("na.1", max_hold=max_hold))[9]

    def extend(max_hold):
        request = protocol.extend_request((KEYS.lock,), b"na.1", FIRST, terms(max_hold), 0, None)
        return name.send(request)

    name.hold("na.1", max_hold=12_000)
    name.set_clock(START + 5000)
    assert extend(17_000) == 10_000
    extend(12_000) if late == "extend" else name.ask("na.1", serial=2, max_hold=12_000)
    assert name.expiries()[LOCK] == START + 15_000


def test_a_ticket_is_good_only_for_a_detached_hold(name):
    name.hold("na.1")
    assert name.ask("nb.1", ticket="na.1") == ENDED
    name.send(protocol.detach_request(KEYS, b"na.1", FIRST, b"nticket", 60))
    assert [name.ask(token, ticket="nticket") for token in ("nb.2", "nb.3")] == [FIRST + 1, ENDED]


def test_an_extension_is_stored_and_needs_the_token_and_the_fence(name):
    name.hold("na.1")
    name.set_clock(START + 3000)
    assert name.send(extend_request("nb.1", FIRST)) == GONE
    assert name.send(extend_request("na.1", FIRST + 1)) == GONE
    assert name.send(extend_request("na.1", FIRST)) == 10_000
    assert name.is_busy_at(13_000, 13_001) == [True, False]


def test_a_hold_that_has_expired_is_not_extended_though_its_record_is_there(name):
    name.hold("na.1", "read", ttl=1000)
    name.hold("na.2", "read")
    name.set_clock(START + 1001)
    assert name.send(extend_request("na.1", FIRST)) == GONE


def test_a_hold_that_was_released_is_not_extended_during_its_min_hold(name):
    name.send(release_request("na.1", name.hold("na.1", min_hold=3000)))
    assert name.send(extend_request("na.1", FIRST)) == GONE


def test_a_revoked_holder_is_told_so_and_keeps_others_out_until_it_releases(name):
    name.hold("na.1")
    name.revoke()
    assert (name.send(extend_request("na.1", FIRST)), name.is_busy()) == (REVOKED, True)
    assert (name.send(release_request("na.1", FIRST)), name.is_busy()) == (REVOKED, False)


def test_the_next_fence_is_above_one_that_was_adopted(name):
    name.hold("na.1")
    for _ in range(2):
        assert name.send(extend_request("na.1", FIRST, adopt=FIRST + 50)) == 10_000
    assert name.send(release_request("na.1", FIRST + 50)) == RELEASED
    assert name.hold("nb.1") == FIRST + 51


@pytest.mark.parametrize("is_alone", [False, True])
def test_a_release_ends_only_its_own_token_and_reports_another_fence(name, is_alone):
    name.hold("na.1")
    assert (name.send(release_request("nb.1", FIRST, is_alone)), name.is_busy()) == (GONE, True)
    assert name.send(release_request("na.1", FIRST + 1, is_alone)) == GONE


def test_anothers_release_hands_nothing_over(name):
    for token in "na.1", "nb.1", "nb.2":
        name.ask(token)
    assert (name.send(release_request("nc.1", FIRST)), name.pushes()) == (GONE, [])


def test_a_waiting_reader_is_not_let_in_beside_a_permit_that_was_reclaimed(name):
    name.hold("na.2", "read")
    name.ask("na.3")
    name.ask("nb.2", "read")
    terms = protocol.arguments_of(acquire_request("na.4", 2))[9]
    name.send(protocol.reclaim_request(KEYS, b"na.4", FIRST + 9, terms, START, 0))
    name.send(release_request("na.3"))
    assert [holder.mode for holder in name.snapshot().holders] == ["permit"]


def test_a_follower_that_finds_the_holder_overdue_moves_the_queue(name):
    name.hold("nc.1", grace=9000)
    _, place, _ = name.ask("nb.1", ttl=60_000)
    name.set_clock(START + 10_001)
    name.ask("nb.2", how=protocol.FOLLOW, place=place, ttl=60_000)
    assert name.pushes()[0][1].startswith("held nb.1 ")


def test_fences_grow_over_a_hand_off_while_the_clock_stands_still(name):
    for token in "na.1", "nb.1", "nb.2":
        name.ask(token)
    name.send(release_request("na.1", FIRST))
    assert name.pushes() == [("nb", f"held nb.1 1 {FIRST + 1} 10000")]

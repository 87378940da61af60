"""reclaim.lua on a real server, with the stale data that a new primary may have."""

import pytest

from asynclock._core.terms import EXCLUSIVE
from asynclock._redis import protocol
from asynclock._redis.protocol import AGAIN, GONE, REVOKED, UNBACKED
from asynclock._redis.successes import STORED, Record
from tests.support.scripted import (
    BACKUP,
    FENCE,
    KEYS,
    LOCK,
    PREFIX,
    START,
    Scripted,
    acquire_request,
    extend_request,
    release_request,
)

pytestmark = pytest.mark.shares_server

OPENED = START + 1000  # what a test grants before its `reclaim` is stale, and earlier than this
MINE = (START + 500) * 1000  # a fence from the old primary


@pytest.fixture
def redis(server):
    with Scripted(server) as redis:
        yield redis


def reclaim(redis, mode=EXCLUSIVE, fence=MINE, held_for=0, **terms):
    stored_terms = protocol.arguments_of(acquire_request("na.1", mode, **terms))[9]
    times = OPENED / 1000, held_for / 1000
    return redis.send(protocol.reclaim_request(KEYS, b"na.1", fence, stored_terms, *times))


def fences(redis):
    return [holder.fence for holder in redis.snapshot().holders]


def test_a_late_replay_does_not_take_back_a_longer_max_hold(redis):
    assert reclaim(redis, max_hold=17_000, held_for=5000) == 10_000
    assert reclaim(redis, max_hold=12_000, held_for=5000) == 10_000


def test_an_empty_server_gets_the_claim_under_its_old_fence_and_a_replay_changes_nothing(redis):
    assert reclaim(redis) == 10_000
    contents = redis.contents()
    assert (fences(redis), contents[LOCK][1]) == ([MINE], START + 10_000)
    assert (reclaim(redis), redis.contents()) == (10_000, contents)
    assert redis.send(extend_request("na.1", MINE)) == 10_000


def test_the_next_fence_is_above_the_reclaimed_one_though_the_new_clock_is_behind(redis):
    reclaim(redis)
    redis.send(release_request("na.1", MINE))
    assert redis.send(acquire_request("nb.1")) == MINE + 1


def test_the_last_fence_is_never_lowered(redis):
    redis.admin.set(FENCE, MINE + 5)
    assert (reclaim(redis), int(redis.admin.get(FENCE))) == (10_000, MINE + 5)


def test_it_does_nothing_once_the_slot_has_had_a_grant_that_counts(redis):
    redis.set_clock(OPENED)
    redis.send(acquire_request("nb.1"))
    contents = redis.contents()
    assert (reclaim(redis), redis.contents()) == (AGAIN, contents)


AHEAD = (START + 60_000) * 1000  # a fence from an old primary whose clock was a minute ahead


@pytest.mark.parametrize("mode", [EXCLUSIVE, "read", 2])
def test_what_a_clock_that_was_ahead_has_left_is_not_taken_for_a_grant(redis, mode):
    redis.set_clock(AHEAD // 1000)
    redis.send(acquire_request("nb.1", mode))
    redis.set_clock(OPENED + 5)
    assert reclaim(redis, mode, fence=AHEAD + 1) == 10_000
    assert reclaim(redis, mode, fence=AHEAD + 1) == 10_000


@pytest.mark.parametrize("delay", [0, 5])
@pytest.mark.parametrize("mode", [EXCLUSIVE, "read", 2])
def test_a_grant_that_counts_is_seen_although_the_fences_are_ahead(redis, mode, delay):
    redis.admin.set(FENCE, AHEAD)
    redis.set_clock(OPENED)
    redis.send(acquire_request("nb.1", mode))
    redis.set_clock(OPENED + delay)
    contents = redis.contents()
    assert (reclaim(redis, mode), redis.contents()) == (AGAIN, contents)


@pytest.mark.parametrize(("mode", "reply"), [(EXCLUSIVE, AGAIN), ("read", 10_000)])
def test_with_the_fences_ahead_it_overwrites_no_holders_that_it_has_not_read(redis, mode, reply):
    redis.admin.set(FENCE, AHEAD)
    redis.send_all([acquire_request(f"nb.{number}", "read") for number in range(600)])
    assert reclaim(redis, mode) == reply


@pytest.mark.parametrize("later_run", ["none", "running", "over"])
def test_with_the_fences_ahead_a_late_success_yields_to_a_later_run(redis, later_run):
    def store(token, fence, before):
        record = Record.kept(PREFIX, protocol.name_of(PREFIX, LOCK), 60)
        return redis.send(record.store_request(token, fence, before, 0, True, token))

    redis.admin.set(FENCE, AHEAD)
    redis.set_clock(OPENED)
    if later_run != "none":
        fence = redis.send(acquire_request("nb.1"))
    if later_run == "over":
        assert store(b"nb.1", fence, 0) == STORED
    assert store(b"na.1", AHEAD + 9, OPENED / 1000) == (STORED if later_run == "none" else AGAIN)


@pytest.mark.parametrize(
    ("stale", "mode"),
    [(EXCLUSIVE, EXCLUSIVE), ("read", EXCLUSIVE), (EXCLUSIVE, "read"), (2, "read"), ("read", 2)],
)
def test_stale_holders_that_it_cannot_share_with_are_overwritten(redis, stale, mode):
    fence = redis.send(acquire_request("nb.1", stale, backed=True))
    assert (reclaim(redis, mode), fences(redis)) == (10_000, [MINE])
    assert redis.send(extend_request("nb.1", fence, backed=True)) == GONE
    assert BACKUP not in redis.expiries()


@pytest.mark.parametrize("mode", ["read", 1, 2])
def test_holders_that_may_be_valid_beside_it_stay(redis, mode):
    fence = redis.send(acquire_request("nb.1", mode))
    assert (reclaim(redis, mode), fences(redis)) == (10_000, [fence, MINE])


def test_a_replay_takes_no_second_permit(redis):
    reclaim(redis, 4, permits=2)
    reclaim(redis, 4, permits=2)
    assert type(redis.send(acquire_request("nb.1", 4, permits=2, how=protocol.TRY))) is int


@pytest.mark.parametrize(("limit", "stays"), [(1, False), (2, True)])
def test_a_stale_ticket_goes_if_resuming_it_would_exceed_the_limit(redis, limit, stays):
    fence = redis.send(acquire_request("nb.1", limit))
    redis.send(protocol.detach_request(KEYS, b"nb.1", fence, b"nticket", 60))
    reclaim(redis, limit)
    assert (fence in fences(redis)) is stays


def test_its_stale_place_in_the_queue_goes(redis):
    redis.send_all([acquire_request("nb.1"), acquire_request("na.1")])
    reclaim(redis)
    assert set(redis.expiries()) == {LOCK, FENCE}


def test_a_revocation_that_the_new_primary_has_is_not_undone(redis):
    fence = redis.send(acquire_request("na.1"))
    redis.revoke()
    assert reclaim(redis, fence=fence) == REVOKED
    assert reclaim(redis, fence=MINE) == 10_000  # that was of an earlier grant


@pytest.mark.parametrize("ending", ["released", "detached"])
def test_a_late_request_does_not_revive_what_its_own_process_has_ended(redis, ending):
    fence = redis.send(acquire_request("na.1"))
    if ending == "detached":
        redis.send(protocol.detach_request(KEYS, b"na.1", fence, b"nticket", 60))
    else:
        reclaim(redis, fence=fence, min_hold=5000)
        redis.send(release_request("na.1", fence))
    contents = redis.contents()
    assert (reclaim(redis, fence=fence), redis.contents()) == (GONE, contents)


@pytest.mark.parametrize(("held_for", "reply"), [(27_000, 3000), (30_000, GONE)])
def test_max_hold_counts_from_the_first_grant(redis, held_for, reply):
    assert reclaim(redis, held_for=held_for, max_hold=30_000) == reply


def test_another_librarys_lock_is_left_alone(redis):
    redis.admin.set(LOCK, "theirs")
    assert (reclaim(redis), redis.admin.get(LOCK)) == (GONE, b"theirs")


def test_only_a_backed_claim_joins_holders_that_are_left_in_the_backup(redis):
    fence = redis.send(acquire_request("nb.1", "read", backed=True))
    redis.evict()
    assert reclaim(redis, "read") == UNBACKED
    assert (reclaim(redis, "read", backed=True), fences(redis)) == (10_000, [fence, MINE])

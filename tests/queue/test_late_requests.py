"""A request that was delayed on an abandoned connection leaves a live claim as good as it was."""

import pytest

from asynclock._core.terms import EXCLUSIVE
from asynclock._redis import protocol
from tests.support.scripted import KEYS, LOCK, START, Scripted, acquire_request, extend_request

pytestmark = pytest.mark.shares_server

FIRST = START * 1000  # the first fence


@pytest.fixture
def name(server):
    with Scripted(server) as name:
        name.set_connected("na")
        yield name


def terms(max_hold):
    return protocol.arguments_of(acquire_request("na.1", EXCLUSIVE, max_hold=max_hold))[9]


def extend(name, at, max_hold, held_for=None, fence=FIRST):
    name.set_clock(START + at)
    request = protocol.extend_request((KEYS.lock,), b"na.1", fence, terms(max_hold), 0, held_for)
    return name.send(request)


def test_two_late_copies_of_an_extension_do_not_shorten_what_a_renewal_was_promised(name):
    """`extend()` is sent at 1 s, 3 s and 5 s, and only the third copy arrives at once."""
    name.send(acquire_request("na.1", max_hold=10_000))
    extend(name, 5000, 11_000, held_for=5)
    extend(name, 7000, 11_000, held_for=1)
    promised = 7400 + extend(name, 7400, 11_000)
    extend(name, 7500, 11_000, held_for=3)
    assert name.expiries()[LOCK] - START >= promised


@pytest.mark.parametrize("mode", ["read", 3])
def test_a_late_first_request_does_not_replace_the_shared_hold_that_its_retry_won(name, mode):
    fence = name.send(acquire_request("na.1", mode, serial=2))
    name.set_clock(START + 1000)
    name.send(acquire_request("na.1", mode, serial=1))
    assert name.send(extend_request("na.1", fence)) == 10_000


def test_a_late_reclaim_does_not_take_back_the_fence_that_a_group_has_agreed_on(name):
    """The group's other grants are older than the epoch's opening, and so is the agreed fence."""
    own, agreed, opened = FIRST - 2000, FIRST - 1000, START / 1000
    reclaim = protocol.reclaim_request(KEYS, b"na.1", own, terms(0), opened, 0)
    assert name.send(reclaim) == 10_000
    assert name.send(extend_request("na.1", own, adopt=agreed)) == 10_000
    name.send(reclaim)
    assert name.send(extend_request("na.1", agreed)) == 10_000

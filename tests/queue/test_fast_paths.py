"""The short cuts at the top of the acquire and release scripts change nothing but the cost."""

import pytest

from asynclock._redis import protocol, scripts
from tests.support.scripted import (
    FENCE,
    LOCK,
    START,
    Scripted,
    acquire_request,
    release_request,
)

FIRST_FENCE = START * 1000


def without_short_cut(request):
    source = request[0].source
    return source[source.index(scripts._joined("record").source) :]


def taken(*tokens, then=lambda redis: None, **terms):
    def prepare(redis):
        redis.send_all([acquire_request(token, **terms) for token in tokens])
        then(redis)

    return prepare


# For each state: how it comes about, and whether the acquire and the release may be cut short.
STATES = {
    "new": (taken(), True, False),
    "used a moment ago": (taken(then=lambda r: r.admin.set(FENCE, FIRST_FENCE - 1)), True, False),
    "used this instant": (taken(then=lambda r: r.admin.set(FENCE, FIRST_FENCE)), True, False),
    "clock stepped back": (taken(then=lambda r: r.admin.set(FENCE, 2**52 + 1)), True, False),
    "within a second": (taken(then=lambda r: r.set_clock(START + 7)), True, False),
    "expired": (taken("na.1", then=lambda r: r.set_clock(START + 10_001)), True, False),
    "held": (taken("na.1"), False, True),
    "held with a label": (taken("na.1", label="x \0 y"), False, True),
    "held by a longer token": (taken("na.11"), False, False),
    "awaited": (taken("na.1", "nb.1"), False, False),
    "awaited and free": (taken("na.1", "nb.1", then=lambda r: r.admin.delete(LOCK)), False, False),
    "revoked": (taken("na.1", then=Scripted.revoke), False, False),
    "evicted": (taken("nb.1", backed=True, then=Scripted.evict), False, False),
    "read": (taken("nb.1", mode="read"), False, False),
    "foreign": (taken(then=lambda r: r.admin.set(LOCK, "theirs")), False, False),
}
REQUESTS = {
    "acquire": acquire_request("nc.1"),
    "try": acquire_request("nc.1", how=protocol.TRY, ttl=86_400_000, label=" exclusive 5 "),
    "release": release_request("na.1", FIRST_FENCE, is_alone=True),
    "release under another fence": release_request("na.1", FIRST_FENCE // 10, is_alone=True),
}


@pytest.mark.parametrize("kind", REQUESTS)
def test_a_short_cut_replies_and_stores_what_the_general_script_does(server, kind):
    request = REQUESTS[kind]
    with Scripted(server) as redis:
        for state, (prepare, cuts_acquire, cuts_release) in STATES.items():
            outcomes, work = [], []
            for source in None, without_short_cut(request):
                redis.reset()
                redis.set_connected("nb")
                prepare(redis)
                outcomes.append((redis.send(request, source), redis.contents(), redis.pushes()))
                work.append(redis.work[-1])
            assert outcomes[0] == outcomes[1], state
            applies = cuts_acquire if kind in ("acquire", "try") else cuts_release
            assert (work[0] < work[1]) == (applies and "another" not in kind), state


@pytest.mark.parametrize(
    "terms",
    [
        {"mode": "read"},
        {"mode": 2},
        {"grace": 1},
        {"min_hold": 1},
        {"max_hold": 10_000},
        {"backed": True},
        {"serial": 2},
        {"ticket": "nticket"},
    ],
    ids=str,
)
def test_only_a_plain_first_request_is_cut_short(server, terms):
    request, outcomes = acquire_request("na.1", **terms), []
    with Scripted(server) as redis:
        for source in None, without_short_cut(request):
            redis.reset()
            outcomes.append((redis.send(request, source), redis.contents(), redis.work))
    assert outcomes[0] == outcomes[1]


@pytest.mark.parametrize("behind", [1, FIRST_FENCE + 10**6], ids=["earlier", "later"])
@pytest.mark.parametrize("terms", [{}, {"backed": True, "grace": 5}, {"mode": "read"}], ids=str)
def test_the_short_cut_for_a_follower_does_what_the_general_script_does(server, terms, behind):
    request = acquire_request("nb.2", how=protocol.FOLLOW, place=behind, **terms)
    overdue = taken("na.1", "nb.1", grace=9000, then=lambda r: r.set_clock(START + 10_001))
    states = {state: prepare for state, (prepare, *_) in STATES.items()} | {"overdue": overdue}
    with Scripted(server) as redis:
        for state, prepare in states.items():
            outcomes = []
            for source in None, without_short_cut(request):
                redis.reset()
                redis.set_connected("nb")
                prepare(redis)
                outcomes.append((redis.send(request, source), redis.contents(), redis.pushes()))
            assert outcomes[0] == outcomes[1], state
            assert state != "awaited" or outcomes[0][0][0] == protocol.FOLLOWING


def queue(*waiters, holder=None, then=lambda redis: None):
    """One holds, and a millisecond later come the waiters, each a token and its terms."""

    def prepare(redis):
        redis.send(acquire_request("na.1", **holder or {}))
        redis.set_clock(START + 1)
        redis.send_all([acquire_request(token, **terms) for token, terms in waiters])
        then(redis)

    return prepare


LAST = ("nb.9", {})
TWO = (("nb.1", {}), LAST)
# For each state: how it comes about, and whether the hand-off may be cut short.
HAND_OFFS = {
    "to another process": (queue(*TWO), True),
    "to its own process": (queue(("na.2", {}), LAST), True),
    "with the clock stepped back": (queue(*TWO, then=lambda r: r.admin.set(FENCE, 2**52)), True),
    "to the last": (queue(LAST), False),
    "to nobody": (queue(), False),
    "to a disconnected one": (queue(("nc.1", {}), LAST), False),
    "to an unsubscribed one": (queue(("nc.1", {"client": "-"}), LAST), False),
    "to a shorter ttl": (queue(("nb.1", {"ttl": 1000}), LAST), False),
    "to an old request": (queue(*TWO, then=lambda r: r.set_clock(START + 5002)), False),
    "after its expiry": (queue(*TWO, then=lambda r: r.set_clock(START + 10_001)), False),
    "after a revoke": (queue(*TWO, then=Scripted.revoke), False),
    **{
        f"to {terms}": (queue(("nb.1", terms), LAST), False)
        for terms in ({"mode": "read"}, {"grace": 1}, {"max_hold": 10_000}, {"backed": True})
    },
    "from a backed one": (queue(*TWO, holder={"backed": True}), False),
    "from a min_hold": (queue(*TWO, holder={"min_hold": 50}), False),
}


@pytest.mark.parametrize("fence", [FIRST_FENCE, 0])
def test_the_short_cut_for_a_hand_off_does_what_the_general_script_does(server, fence):
    request = release_request("na.1", fence)
    general = without_short_cut(request)
    short_cuts = request[0].source.removesuffix(general) + b"return 'general'"
    with Scripted(server) as redis:
        for state, (prepare, is_cut_short) in HAND_OFFS.items():
            outcomes = []
            for source in None, general, short_cuts:
                redis.reset()
                redis.set_connected("na")
                redis.set_connected("nb")
                prepare(redis)
                outcomes.append((redis.send(request, source), redis.contents(), redis.pushes()))
            assert outcomes[0] == outcomes[1], state
            assert (outcomes[2][0] != b"general") == (is_cut_short and fence > 0), state

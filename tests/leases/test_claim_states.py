"""The claim's state machine, driven by hand: no server, no socket, and a clock that we set."""

from math import inf
from types import SimpleNamespace

import pytest

from asynclock import LossKind
from asynclock._core import clock, timing
from asynclock._core.hold import HELD, LEAVING, LOST, WAITING
from asynclock._core.terms import EXCLUSIVE, terms_of
from asynclock._redis import protocol, scripts
from asynclock._redis.claim import TRANSITIONS, Claim
from asynclock._redis.session import Session
from asynclock._redis.transport.failures import Broken, Refused
from asynclock._redis.transport.replication import Trust
from asynclock._redis.transport.server import Gate

TTL = 10


class Bench:
    """Plays the store, the router, the link and the watchdog for one claim."""

    client, may_evict, open_for, connect_timeout = b"me", False, None, 5
    gate, lists_replicas, prefix = Gate(), True, b""

    def __init__(self):
        self.now, self.trust = 1000.0, Trust.FULL
        self.sent, self.states = [], [WAITING]
        self.replication = SimpleNamespace(
            alone_until=-inf,
            judge=lambda callback, *_: callback(self.trust),
            trust_at_once=lambda now: self.trust,
            recent_failure=lambda now: None,
        )
        self.confirmation = Confirmation()

    def begin(self, wait=None):
        session = Session(self)
        session.watchdog, session.heartbeat, session.watched = self, self, True
        terms = terms_of(EXCLUSIVE, 0, 1, "", None, TTL, wait, None, 0, 0)
        self.claim = Claim(session, "name", terms, "", self.now + terms.wait, self.now + 1)
        self.claim.start(self.now)
        self.session = session
        session.unplanned.clear()  # as the next heartbeat does
        self.claim.plan(self.now)
        return self.claim

    def hold(self):
        self.begin()
        self.reply(7)
        return self.claim

    def step(self, action, *arguments):
        action(*arguments)
        if self.claim.state is not self.states[-1]:
            assert (self.states[-1], self.claim.state) in TRANSITIONS
            self.states.append(self.claim.state)

    def reply(self, reply):
        self.step(self.sent.pop(0).callback, reply)

    def push(self, word, *numbers, link=None):
        self.step(self.claim.on_push, link or self, word, numbers)

    def sleep(self, seconds):
        end = self.now + seconds
        while self.claim.due <= end:
            self.now, self.claim.due = max(self.now, self.claim.due), inf
            self.step(self.claim.tick, self.now)
        self.now = end

    @property
    def out(self):
        return [request.script for request in self.sent]

    def post(self, request, callback, *_):
        key_count, *rest = protocol.arguments_of(request)
        script, arguments = request[0], tuple(rest[int(key_count) :])
        self.sent.append(SimpleNamespace(script=script, arguments=arguments, callback=callback))

    def schedule(self, item, when):
        item.due = min(item.due, when)

    def cancel(self, item):
        item.due = inf

    make_router = route = lambda self, *_: self
    obstacle = is_opening = lambda self, *_: None
    stood_still = keep_beating = lambda self, now: 0
    links = list


class Confirmation:
    window, confirmed_at, failure = timing.ADDRESS_WINDOW, -inf, None
    add = remove = lambda self, *_: None


@pytest.fixture
async def bench(monkeypatch):
    bench = Bench()
    monkeypatch.setattr(clock, "now", lambda: bench.now)
    yield bench
    bench.session.claims.clear()


async def test_it_waits_holds_and_leaves(bench):
    claim = bench.hold()
    assert claim.fence == 7
    bench.step(claim.leave, True, 1)
    assert (claim.trusted_until(), claim.settled, bench.out) == (0, False, [scripts.RELEASE])
    bench.reply(protocol.RELEASED)
    assert (claim.settled, claim.loss, bench.session.claims) == (True, None, {})
    assert bench.states == [WAITING, HELD, LEAVING]


async def test_the_deadline_counts_from_the_send(bench):
    claim, sent = bench.begin(), bench.now
    bench.sleep(3)
    bench.reply(7)
    assert claim.trusted_until() == sent + 0.9 * TTL


async def test_a_reply_after_the_deadline_revives_nothing(bench):
    claim = bench.hold()
    bench.sleep(4)
    assert bench.out == [scripts.EXTEND]
    bench.now += 5  # with no tick, as after a pause
    bench.reply(TTL * 1000)
    assert (claim.state, claim.trusted_until(), claim.loss.kind) == (LOST, 0, LossKind.expired)
    bench.step(claim.leave, True, 1)
    assert bench.states == [WAITING, HELD, LOST, LEAVING]


@pytest.mark.parametrize(
    ("reply", "kind"), [(protocol.GONE, LossKind.gone), (protocol.REVOKED, LossKind.revoked)]
)
async def test_a_refused_extension_is_a_loss_and_nothing_more_is_sent(bench, reply, kind):
    claim = bench.hold()
    bench.sleep(4)
    bench.reply(reply)
    bench.sleep(2 * TTL)
    assert (claim.state, claim.loss.kind, bench.out) == (LOST, kind, [])


async def test_a_failed_request_is_sent_again_under_the_same_token(bench):
    claim = bench.begin()
    token = claim.token
    bench.reply(Broken())
    assert (bench.sent[0].arguments[0], bench.sent[0].arguments[3]) == (token, b"2")


async def test_a_grant_that_comes_too_late_is_withdrawn_and_its_token_retired(bench):
    claim = bench.begin()
    token = claim.token
    bench.now += TTL
    bench.reply(7)
    assert (claim.state, bench.out) == (WAITING, [scripts.RELEASE, scripts.ACQUIRE])
    assert [request.arguments[0] == token for request in bench.sent] == [True, False]


async def test_a_push_for_the_last_request_needs_no_round_trip(bench):
    claim, sent = bench.begin(), bench.now
    bench.reply([protocol.QUEUED, 1, 5000])
    bench.sleep(1)
    bench.push(protocol.GRANTED, 1, 7, TTL * 1000)
    assert (claim.state, claim.trusted_until(), bench.out) == (HELD, sent + 0.9 * TTL, [])


@pytest.mark.parametrize("doubt", ["another request", "another link", "old", "replicas", "offer"])
async def test_any_other_push_is_only_a_reason_to_ask(bench, doubt):
    claim = bench.begin()
    bench.reply([protocol.QUEUED, 1, 5000])
    bench.now += TTL / 2 if doubt == "old" else 0
    bench.trust = None if doubt == "replicas" else Trust.FULL
    word = b"offered" if doubt == "offer" else protocol.GRANTED
    serial = 0 if doubt == "another request" else 1
    bench.push(word, serial, 7, TTL * 1000, link=object() if doubt == "another link" else None)
    assert (claim.state, bench.out) == (WAITING, [scripts.ACQUIRE])


async def test_a_reply_that_a_push_has_overtaken_moves_no_deadline(bench):
    claim = bench.begin()
    bench.push(protocol.GRANTED, 1, 7, TTL * 1000)
    deadline = claim.trusted_until()
    bench.sleep(4)
    assert bench.out == [scripts.ACQUIRE]  # the renewal waits for that reply
    bench.reply(7)
    assert claim.trusted_until() == deadline
    bench.sleep(0)
    assert bench.out == [scripts.EXTEND]


@pytest.mark.parametrize(("reply", "state"), [(7, HELD), ([protocol.BUSY, 0, None, []], LEAVING)])
async def test_the_request_that_ends_a_wait_takes_a_grant_or_leaves(bench, reply, state):
    claim = bench.begin(wait=2)
    bench.reply([protocol.QUEUED, 1, 5000])
    bench.sleep(2.01)
    assert bench.sent[0].arguments[2] == protocol.TRY
    bench.reply(reply)
    assert (claim.state, claim.failure, bench.out) == (state, None, [])


async def test_a_refusal_ends_the_wait_and_is_followed_by_a_withdrawal(bench):
    claim, refusal = bench.begin(), Refused()
    bench.reply(refusal)
    assert (claim.settled, claim.failure, bench.out) == (True, refusal, [scripts.RELEASE])
    assert bench.states == [WAITING, LEAVING]


async def test_a_lease_that_a_replica_lacks_lasts_only_while_the_primary_is_confirmed(bench):
    bench.trust = Trust.SHORT
    claim = bench.hold()
    assert claim.state is WAITING
    for _ in range(4):
        bench.confirmation.confirmed_at = bench.now
        bench.step(claim.on_confirmed)
        assert claim.trusted_until() == bench.now + timing.ADDRESS_WINDOW
        bench.sleep(0.5)
    bench.sleep(0.41)
    assert claim.state is LOST


async def test_a_lease_keeps_what_its_replicas_have_acknowledged(bench):
    claim = bench.hold()
    deadline, bench.trust = claim.trusted_until(), Trust.SHORT
    bench.sleep(4)
    bench.reply(TTL * 1000)
    assert claim.trusted_until() == deadline


@pytest.mark.parametrize(("outage", "is_kept"), [(3, True), (4.5, False)])
async def test_a_holder_moves_to_a_new_primary_only_if_the_old_one_keeps_others_out(
    bench, outage, is_kept
):
    claim = bench.hold()
    deadline = claim.trusted_until()
    bench.sleep(3.4 + outage)
    bench.gate = Gate(promoted=bench.now)
    bench.reply(TTL * 1000)
    bench.sleep(deadline - bench.now + 0.01)
    assert (claim.state is HELD) is is_kept


async def test_a_short_lease_does_not_run_out_while_it_waits_for_a_wait(bench):
    bench.trust, bench.confirmation.confirmed_at = Trust.SHORT, bench.now
    claim = bench.hold()
    bench.sleep(0.5)
    bench.confirmation = Confirmation()  # of a new connection
    bench.confirmation.confirmed_at = bench.now
    bench.replication.judge = lambda *_: None
    bench.step(claim.look)
    bench.reply(TTL * 1000)
    assert claim.trusted_until() == bench.now + timing.ADDRESS_WINDOW


async def test_a_release_is_retried_after_its_caller_has_stopped_waiting(bench, caplog):
    claim = bench.hold()
    bench.step(claim.leave, True, 1)
    bench.sleep(1.02)
    assert claim.settled
    bench.reply(Broken())
    bench.reply(protocol.GONE)  # the first one had worked
    assert (claim.loss, bench.session.claims) == (None, {})

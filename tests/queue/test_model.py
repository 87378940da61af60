"""Holds the Lua scripts, on a real server, against the model in queue_model.py."""

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from redis import ResponseError

from asynclock._redis.scripts import ACQUIRE, EXTEND, INSPECT, RELEASE, REVOKE
from tests.queue.queue_model import OTHER_KIND, QUEUED, Claim, Queue
from tests.support.scripted import KEYS, START, Scripted

DEAF = "-"  # cannot subscribe, so it counts as connected and gets no push
LISTENERS = ["a", "b", "c"]
POLL = 50  # how soon a closed connection must be noticed

picks = st.integers(0, 11)
has_claims = precondition(lambda self: self.claims)


class Machine(RuleBasedStateMachine):
    def __init__(self, redis, modes):
        super().__init__()
        self.redis, self.modes = redis, modes
        self.model = Queue(START, [*LISTENERS, DEAF])
        self.claims = []
        self.in_replies = []  # pushes that came with the reply to a release
        self.alarms = {}  # when each client will look again, by what it has been told
        redis.reset()
        for client in LISTENERS:
            redis.set_connected(client, True)

    def pick(self, number):
        """Mostly a claim that is in play, and sometimes one that has ended."""
        claims = self.model.holders + self.model.waiters + self.claims[-2:]
        return claims[number % len(claims)]

    @rule(
        arrivals=st.lists(
            st.fixed_dictionaries(
                {
                    "client": st.sampled_from([*LISTENERS, DEAF]),
                    "mode": picks,
                    "ttl": st.sampled_from([1000, 300, 3000]),
                    "grace": st.sampled_from([0, 0, 700]),
                    "min_hold": st.sampled_from([0, 0, 200, 1500]),
                    "max_hold": st.sampled_from([0, 0, 1500, 3000]),
                }
            ),
            min_size=1,
            max_size=3,
        ),
        may_queue=st.sampled_from([True, True, True, False]),
        answers=st.sampled_from([True, True, False]),
    )
    def arrive(self, arrivals, may_queue, answers):
        for terms in arrivals:
            claim = Claim(f"t{len(self.claims)}", **terms)
            claim.mode = self.modes[claim.mode % len(self.modes)]
            claim.ttl = min(claim.ttl, claim.max_hold or claim.ttl)
            self.claims.append(claim)
            self.acquire(claim, may_queue)
            if claim.state == "offered" and answers:
                self.acquire(claim, may_queue)

    @has_claims
    @rule(number=picks)
    def ask_again(self, number):
        """A waiter's renewal, an answer to an offer, or a replay after a lost reply."""
        claim = self.pick(number)
        # An expired waiter keeps its place if, and only if, Redis has not cleared it away yet.
        expired = claim in self.model.waiters and not self.model.waits(claim)
        if expired and self.redis.admin.zscore(KEYS[2], claim.token) is None:
            self.model.waiters.remove(claim)
        self.acquire(claim, may_queue=True)

    def acquire(self, claim, may_queue):
        expected = self.model.acquire(claim, may_queue)
        times = f"{claim.ttl} {claim.grace} {claim.min_hold} {claim.max_hold}"
        terms = f"{claim.client} {claim.mode} {times} = host 1 {claim.token}"
        arguments = claim.token, claim.serial, int(may_queue), terms
        if expected is OTHER_KIND:
            with pytest.raises(ResponseError, match="OTHERKIND"):
                self.redis.run(ACQUIRE, *arguments)
        elif expected is QUEUED:
            look_in = self.redis.run(ACQUIRE, *arguments)
            assert 0 < look_in <= claim.ttl / 2
            self.alarms[claim.client] = self.model.now + look_in
        else:
            assert self.redis.run(ACQUIRE, *arguments) == expected
        self.pushes_agree()

    @has_claims
    @rule(number=picks, error=st.sampled_from([0, 0, 0, -1]), adopts=st.integers(0, 3))
    def extend(self, number, error, adopts):
        claim = self.pick(number)
        fences = [claim.fence + error, *[[], [], [""], [claim.fence + 10**7]][adopts]]
        lapsed = not self.model.holds(claim)
        expected = self.model.extend(claim, *fences)
        reply = self.redis.run(EXTEND, claim.token, *fences)
        assert reply == expected or (lapsed and claim.state == "revoked" and reply == -1)

    @has_claims
    @rule(number=picks, used=st.booleans())
    def release(self, number, used):
        claim = self.pick(number)
        fence = claim.fence if used and claim.state != "offered" else 0  # an offer is not usable
        # A lapsed holder's record may or may not be there still. Its own deadline has told it.
        lapsed = claim in self.model.holders and not self.model.holds(claim)
        expected = self.model.release(claim, fence)
        outcome = self.redis.run(RELEASE, claim.token, fence)
        if isinstance(outcome, list):
            outcome, *messages = outcome
            if claim.client in self.model.connected:
                self.in_replies += [(claim.client, message) for message in messages]
        assert outcome in (expected, 0 if lapsed else expected)

    @precondition(lambda self: self.model.holders)
    @rule()
    def release_the_oldest(self):
        self.release(0, used=True)

    @has_claims
    @rule()
    def revoke(self):
        assert self.redis.run(REVOKE) == self.model.revoke()

    @rule(milliseconds=st.sampled_from([1, 100, 250, 600]))
    def pass_time(self, milliseconds):
        self.model.now += milliseconds
        self.redis.set_clock(self.model.now)

    @has_claims
    @rule(number=picks, which=st.integers(0, 2), offset=st.integers(0, 1))
    def pass_time_to_an_edge(self, number, which, offset):
        claim = self.pick(number)
        edges = claim.expires, claim.expires + claim.grace, claim.since + claim.min_hold
        self.pass_time(max(edges[which] + offset - self.model.now, 0))

    @rule(client=st.sampled_from(LISTENERS))
    def connect_or_disconnect(self, client):
        self.model.connected ^= {client}
        self.redis.set_connected(client, client in self.model.connected)
        self.alarms.pop(client, None)  # a real client asks again when it reconnects
        self.pass_time(POLL)

    @invariant()
    def agrees(self):
        self.pushes_agree()
        self.holders_and_waiters_agree()
        self.no_waiter_sleeps_through_an_expiry()
        self.only_the_fence_is_kept_for_ever()

    def pushes_agree(self):
        model, told = self.model, []
        pushes, self.in_replies = self.redis.pushes() + self.in_replies, []
        for client, message in pushes:
            if message.startswith("look "):
                self.alarms[client] = model.now
            else:
                told.append((client, message))
        heard = [push for push in model.pushes if push[0] in model.connected - {DEAF}]
        assert sorted(told) == sorted(heard)
        model.pushes.clear()

    def holders_and_waiters_agree(self):
        model = self.model
        _, holders, waiters, _ = self.redis.run(INSPECT, 1)
        assert sorted((terms.split()[-1], *rest) for *rest, terms in holders) == sorted(
            (claim.token, claim.state, claim.fence, claim.since, claim.sure_until)
            for claim in filter(model.holds, model.holders)
        )
        assert [(terms.split()[-1], since, ends) for _, _, since, ends, terms in waiters] == [
            (claim.token, claim.since, claim.expires)
            for claim in filter(model.waits, model.waiters)
        ]

    def no_waiter_sleeps_through_an_expiry(self):
        model = self.model
        for holder in filter(model.holds, model.holders):
            for waiter in filter(model.waits, model.waiters):
                if waiter.client in model.connected - {DEAF}:
                    latest = max(holder.sure_until + 1, model.now + POLL)
                    assert self.alarms.get(waiter.client, 0) <= latest

    def only_the_fence_is_kept_for_ever(self):
        lasting = (
            "for _, key in ipairs(KEYS) do if redis.call('TTL', key) == -1 then return key end end"
        )
        assert self.redis.admin.eval(lasting, 4, KEYS[0], *KEYS[2:]) is None


@pytest.mark.parametrize(
    "modes",
    [["exclusive"], ["read", "read", "exclusive"], ["2"], ["exclusive", "read", "1", "3", "3"]],
    ids=["lock", "read and write", "semaphore", "mixed"],
)
def test_the_scripts_do_what_the_model_does(server, modes):
    redis = Scripted(server.admin)
    options = settings(
        max_examples=50,
        stateful_step_count=40,
        derandomize=True,
        database=None,
        phases=[Phase.generate],  # shrinking takes minutes: add Phase.shrink to study a failure
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(lambda: Machine(redis, modes), settings=options)

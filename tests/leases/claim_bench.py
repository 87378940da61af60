"""Stands in for all that surrounds a waiter, a renewal or a release, with a clock that we set."""

from collections import deque
from math import inf
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from asynclock._core import clock
from asynclock._core.terms import EXCLUSIVE, terms_of
from asynclock._redis import protocol
from asynclock._redis.claims.release import Release
from asynclock._redis.claims.renewal import Renewal
from asynclock._redis.claims.wait_limit import WaitLimit
from asynclock._redis.claims.waiter import Waiter
from asynclock._redis.reports import Reports
from asynclock._redis.session import Session
from asynclock._redis.transport.failures import OPENED

TTL = 10
QUEUED = [protocol.QUEUED, 1, 5000]
KEY = b"name"


def terms(wait=None, ttl=TTL, max_hold=None, stall_grace=0):
    return terms_of(EXCLUSIVE, 0, 1, "", None, ttl, wait, max_hold, 0, stall_grace)


class Gate:
    pause = None

    def __init__(self):
        self.parked = {}

    def pause_for(self, *_):
        return self.pause

    def park(self, sender, until, place):
        self.parked[sender], self.place = until, place

    def unpark(self, sender):
        self.parked.pop(sender, None)


class Visit:
    """An epoch that is open, and confirmed whenever the bench says so."""

    refusal = failure = None
    may_evict, may_move, has_slot, opens_soon = False, True, True, False

    def __init__(self, name, now):
        self.epoch, self.gate, self.vouched_at = SimpleNamespace(id=name, opened=0), Gate(), now
        self.dependents, self.unread, self.looks, self.vouchings, self.uses = {}, [], [], [], []

    def after_look(self, callback):
        self.looks.append(callback)

    def after_vouching(self, callback, granted_by):
        self.vouchings.append(callback)
        self.awaited_grant = granted_by

    def before_acquire(self, *_):
        self.uses.append("acquire")

    def before_renewal(self, *_):
        self.uses.append("renewal")

    def may_take_over(self, *_):
        return self.may_move

    def may_open_under(self, old):
        return self.opens_soon

    def serves(self, key):
        return self.has_slot

    def reclaim_before(self, key):
        return 0


class Replicas:
    """Those of `replicas=N`, which acknowledge when the test calls what is `awaited`."""

    failure = None

    def __init__(self):
        self.awaited = []

    def after(self, callback, patience):
        self.awaited.append(callback)

    def recent_failure(self, now):
        return self.failure


class Link:
    client, closed, acknowledgements = b"me", False, None

    def __init__(self, visit, sent):
        self.visit, self.sent, self.wire = visit, sent, SimpleNamespace(send=Mock())

    def post(self, request, callback, patience, trail=False):
        key_count, *rest = protocol.arguments_of(request)
        keys, arguments = rest[: int(key_count)], tuple(rest[int(key_count) :])
        fields = {"keys": keys, "arguments": arguments, "callback": callback, "trail": trail}
        self.sent.append(SimpleNamespace(script=request[0], link=self, **fields))


class Bench:
    """Plays the store, the site, the router, the heartbeat and the watchdog."""

    connect_timeout, prefix, beating, closing = 5, b"", True, False
    is_confirmed = is_connected = has_room = True
    cold_until = 0

    def __init__(self):
        self.now, self.reports, self.served = 1000.0, Reports(), 0
        self.sent, self.timed, self.holders, self.parked, self.urgencies = deque(), {}, {}, {}, []
        self.topology = SimpleNamespace(router=lambda *_: self)
        self.connect("first")
        self.session = self.new_session()

    def new_session(self):
        session = Session(self)
        session.watchdog = session.heartbeat = self
        return session

    def connect(self, epoch):
        """From now on requests take a new link, which leads to this epoch."""
        self.link = Link(Visit(epoch, self.now), self.sent)
        return self.link.visit

    @property
    def visit(self):
        return self.link.visit

    def begin(self, wait=None, ticket=b"", **options):
        own = terms(wait, **options)
        limit = WaitLimit(self.session, self.now, self.now + own.wait, self.now + 1)
        self.waiter = Waiter(self, self.session, "name", own, "", limit, ticket)
        self.waiter.start(self.now)
        self.beat()
        return self.waiter

    def line(self, count, **options):
        """Waiters that are queued, at places from 1."""
        waiters = []
        for place in range(1, count + 1):
            waiters.append(self.begin(**options))
            self.reply(QUEUED if place == 1 else [protocol.FOLLOWING, place])
        return waiters

    def grant(self, **options):
        self.begin(**options)
        self.reply(7)
        holder = self.waiter.holder
        holder.owner = SimpleNamespace(is_handed_out=True, agreed_at=-inf, on_lost=lambda _: None)
        return holder

    def hold(self, **options):
        return self.renew(self.grant(**options))

    def renew(self, holder):
        holder.is_with_renewer = True
        self.renewal = self.session.renewals[holder] = Renewal(self.session, holder)
        self.renewal.start()
        return holder

    def beat(self):
        self.session._on_beat(self.now)

    def reply(self, reply, is_read=True):
        request = self.sent.popleft()
        request.callback(reply)
        if is_read:
            self.read(request.link.visit)
        return request

    def read(self, visit=None):
        visit = visit or self.visit
        unread, visit.unread = visit.unread, []
        for asker, reply in unread:
            asker.on_answer(reply)

    def push(self, word, *numbers, link=None):
        self.waiter.on_push(link or self.link, word, numbers)

    def unpark(self, outcome=OPENED):
        """Ends whatever kept requests from leaving."""
        self.is_connected = self.has_room = True
        parked = [*self.parked, *self.visit.gate.parked]
        self.parked, self.visit.gate = {}, Gate()
        for sender in parked:
            sender.on_unparked(outcome)

    def sleep(self, seconds):
        end = self.now + seconds
        while (item := min(self.timed, key=lambda each: each.due, default=None)) is not None:
            if item.due > end:
                break
            self.pass_time(max(item.due - self.now, 0))
            self.cancel(item)
            item.tick(self.now)
        self.pass_time(end - self.now)

    def pass_time(self, seconds):
        """With no tick, as in a pause."""
        self.now += seconds
        if self.is_confirmed:
            self.visit.vouched_at = self.now

    @property
    def out(self):
        return [request.script for request in self.sent]

    # What the state machines call

    def release(self, holder, leaving, used, loop):
        self.releasing = Release(
            self.session, "name", holder.token, holder.terms, leaving, holder if used else None
        )
        self.releasing.start()
        self.beat()

    def route(self, key, sender, urgency, now):
        self.urgencies.append(urgency)
        if (link := self.link_with_room(key, now)) is None:
            self.parked[sender] = None
        return link

    def link_with_room(self, key, now):
        return self.ready_link(key) if self.has_room else None

    def ready_link(self, key):
        return self.link if self.is_connected else None

    def schedule(self, item, when):
        if when < item.due:
            item.due, self.timed[item] = when, None

    def cancel(self, item):
        item.due = inf
        self.timed.pop(item, None)

    def on_granted(self, holder):
        self.holders[holder.token] = holder

    def on_served(self, visit):
        self.served += 1

    def on_call(self, now):
        return self.cold_until

    stood_still = keep_beating = on_long_wait = lambda self, *_: 0
    links = list


@pytest.fixture
async def bench(monkeypatch):
    bench = Bench()
    monkeypatch.setattr(clock, "now", lambda: bench.now)
    yield bench
    session = bench.session
    for each in session.waiters, session.errands, session.short_cuts, bench.holders:
        each.clear()

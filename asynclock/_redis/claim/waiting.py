"""WAITING: a claim asks for the name, stands in its process's line, and takes a grant."""

from math import inf
from typing import Any

from ..._core import clock, timing
from ..._core.hold import HELD, WAITING
from .. import protocol
from ..line import Line
from ..transport.failures import NO_ANSWER, Unreachable
from ..transport.link import LAST, NEXT, Link
from ..transport.replication import FULL, Trust
from .base import REVOKED
from .holding import HoldingClaim

_NO_STANDBY = "the thread that keeps leases while an event loop is blocked cannot start"
_OVERLOADED = "this process has more requests waiting than it could send in time"
_SLOW_CONFIRMATION = "a replica may lack it, and asking who the primary is takes too long"


class BadTicket(Exception):
    """The ticket has been used, has expired or was revoked."""


class WaitingClaim(HoldingClaim):
    __slots__ = ()

    def start(self, now: float) -> None:
        session = self._session
        session.claims[self.token] = self
        session.unplanned[self] = None
        self._began, self._stood_still = now, session.heartbeat.keep_beating(now)
        if not session.watched:
            try:
                session.host.watch(session)
            except RuntimeError as error:
                return self.refuse(Unreachable(f"{_NO_STANDBY}: {error}"))
            if not session.watched:  # the process is exiting
                return self._yield_to_standby()
        self._send(now, LAST)

    @property
    def unbounded_since(self) -> float:
        return self._began if self._wait_until == inf else inf

    def _send_acquire(self, link: Link, now: float) -> None:
        session, terms = self._session, self.terms
        if terms is not link.open_for and (obstacle := link.obstacle(terms, now)) is not None:
            self._on_failure(obstacle)
            if self._line is not None and self._line.is_led_by(self):
                self._line.pass_lead(link.gate.opens_at)
            return
        self._serial += 1
        self._may_be_stored, self._stray_looks = True, session.stray_looks
        if link.may_evict:
            self._backed = True
        how = protocol.TRY if now >= self._wait_until else protocol.QUEUE
        place, line_ttl, self._renews_line = self._place, 0.0, False
        if session.lines and (line := session.lines.get(self.key)) is not None:
            if line is self._line:
                is_alone = len(line.waiters) == 1
                self._renews_line = is_alone or line.is_renewal_due(now)
                line_ttl = line.ttl if self._renews_line and not is_alone else 0.0
            elif how is protocol.QUEUE and terms.ttl >= line.ttl and not self._ticket:
                how, place = protocol.FOLLOW, line.last_place
        parts = protocol.record_parts(terms, link.client, session.origin, self._backed)
        keys, self._is_plain = self._keys or self._find_keys(), parts[2]
        request = protocol.acquire_request(
            keys, self.token, parts, self._task_name, how, self._serial, place, line_ttl,
            self._ticket,
        )  # fmt: skip
        self.link, self._sent_at = link, now
        link.post(request, self._on_acquire, self.terms.patience, self._redirected)

    # Replies and pushes

    def _on_acquire(self, reply: Any) -> None:
        kind = type(reply)
        if self.state is not WAITING:
            self._on_overtaken(reply)
        elif kind is int:
            self._offered_fence, self._offered_life = reply, self.terms.ttl
            self._judge_offer()
        elif kind is not list and kind is not bytes:
            self._on_failure(reply)
        elif reply[0] == protocol.GRANTED:
            self._offered_fence, self._offered_life = reply[1], reply[2] / 1000
            self._judge_offer()
        elif reply[0] == protocol.BUSY:
            self._on_busy(reply)
        elif kind is list:
            self._on_queued(reply)
        elif reply == protocol.AGAIN:
            self._send(clock.now())
        elif self._ticket:
            self.refuse(BadTicket())
        else:
            self._rejoin(Exception("the grant was revoked before it was used"))

    def _on_overtaken(self, reply: Any) -> None:
        """The reply to a request that a push, or our own leaving, has made moot."""
        line = self._session.lines.get(self.key)
        if line is not None and type(reply) is list:
            if reply[0] == protocol.QUEUED or reply[0] == protocol.RETURNED:
                self._set_alarm(line, reply[2])  # Redis has noted it, whoever asked
            if reply[0] == protocol.RETURNED:
                line.restore(self, inf)
        if self.state is HELD and not self._is_set_aside:
            self._is_busy, now = False, clock.now()
            self._send(now) if self._must_ask_again else self.plan(now)

    def _on_busy(self, reply: list[Any]) -> None:
        assert self.link is not None
        now = clock.now()
        self.busy_reply, self._may_be_stored = reply, False
        self.error = self.link.replication.recent_failure(now)
        self._give_up(now)

    def _on_queued(self, reply: list[Any]) -> None:
        assert self.link is not None
        now, word = clock.now(), reply[0]
        self._is_busy, self._send_at, self._place, self._redirected = False, inf, reply[1], None
        if self.error is None or self.link.replication.recent_failure(now) is None:
            self._outage_since, self._failures, self.error = inf, 0, None
        line = self._line
        if line is None:
            line = self._join_line(is_following=word == protocol.FOLLOWING)
        elif word == protocol.RETURNED or line.is_cut_off:
            line.restore(self, self._queued_at)
        self._queued_at = now
        if self._renews_line:
            line.renewed(self._sent_at)
        if word != protocol.FOLLOWING:
            self._set_alarm(line, reply[2])
        if now >= self._wait_until and not self._is_last_ask:
            self._ask_for_the_last_time(now)
        elif self._must_ask_again or self._is_last_ask:
            self._send(now)
        if self._wait_until != inf or self.error is not None:
            self.plan(now)

    def on_push(self, link: Link, word: bytes, numbers: tuple[int, ...]) -> None:
        """Unless a push surely answers our last request, it is only a reason to ask."""
        if self.state is not WAITING:
            if word == protocol.REVOKED:
                self.lose(REVOKED)
            return
        if word == (protocol.BACKED if self._backed else protocol.GRANTED) and link is self.link:
            serial, fence, milliseconds = numbers
            now, life = clock.now(), milliseconds / 1000
            is_fresh = now < self._sent_at + life - timing.fresh_for(self.terms.ttl)
            if serial == self._serial and is_fresh:
                trust = link.replication.trust_at_once(now)
                if trust is FULL or (trust is not None and not self._is_busy):
                    self._offered_fence, self._offered_life = fence, life
                    return self._take_grant(trust, now)
        self.look()

    # The line

    def _join_line(self, is_following: bool) -> Line:
        session = self._session
        line = session.lines.get(self.key)
        if line is None:
            line = session.new_line(self.name, self.key)
            # The line that we followed has ended, with its alarm, or a push for this one may have
            # come before there was a line to take it.
            self._must_ask_again |= is_following or self._stray_looks != session.stray_looks
        line.add(self, self._place, self._sent_at)
        self._line = line
        return line

    def _set_alarm(self, line: Line, milliseconds: int) -> None:
        assert self.link is not None
        delay = milliseconds / 1000
        if self.link.client == protocol.UNSUBSCRIBED:
            delay = min(delay, timing.POLL)
        line.set_alarm(clock.now() + delay if delay else 0)

    def _leave_line(self) -> None:
        line, self._line = self._line, None
        if line is None:
            return
        line.remove(self)
        if not line.waiters:
            del self._session.lines[self.key]
            return
        if self._must_ask_again or line.is_cut_off:  # the look that we owed falls to the next
            line.set_alarm(0)
        if self.error is not None:
            line.first.share_outage(self.error, self._outage_since)

    def _on_failure(self, error: Exception) -> None:
        super()._on_failure(error)
        if self._line is not None and self._line.is_led_by(self):
            self._line.end_endless_waits(error, self._outage_since)

    def share_outage(self, error: Exception, since: float) -> None:
        if self.error is None and self._line is not None and self._line.is_cut_off:
            self.error, self._outage_since = error, since
            self.plan(clock.now())

    # A grant

    def _take_grant(self, trust: Trust, now: float) -> None:
        link, terms = self.link, self.terms
        assert link is not None
        deadline = self._deadline_of_offer(trust)
        if now >= self._renewed_until:
            self._rejoin(TimeoutError("the grant came too late to be of use"))
        elif terms is not link.open_for and (obstacle := link.obstacle(terms, now)) is not None:
            self._rejoin(obstacle)
        elif trust is FULL or self._would_last(deadline, now):
            self._begin_holding(deadline, now)
        else:
            self._is_busy = True  # until `on_confirmed` or `on_unconfirmed`
            self.plan(now)

    def _would_last(self, deadline: float, now: float) -> bool:
        assert self._confirmation is not None
        age = now - self._confirmation.confirmed_at
        return now < deadline and age <= timing.confirmation_fresh_for(self._window)

    def on_confirmed(self) -> None:
        if self.state is not WAITING or self._confirmation is None:
            return super().on_confirmed()
        now, deadline = clock.now(), self._short_deadline(self._confirmation)
        if self._would_last(deadline, now):
            self._is_busy = False
            self._begin_holding(deadline, now)
        else:
            self._rejoin(TimeoutError(_SLOW_CONFIRMATION))

    def on_unconfirmed(self, error: Exception) -> None:
        if self.state is WAITING and self._confirmation is not None:
            self._rejoin(error)

    def _begin_holding(self, deadline: float, now: float) -> None:
        if self.standby_release:
            return self._yield_to_standby()
        session = self._session
        self.state, self.fence, self._deadline = HELD, self._offered_fence, deadline
        self._outage_since, self._failures, self.error, self._ticket = inf, 0, None, b""
        self._send_at = timing.renew_at(self._sent_at, self.terms.ttl)
        if self._is_parked:  # an acquire that a push has made needless
            self._is_busy = self._is_parked = False
        if self._line is not None:
            if self._renews_line and not self._is_busy:
                self._line.renewed(self._sent_at)
            if self._line.is_cut_off:  # a grant does not say whether the others were dropped
                self._line.restore(self, inf)
            self._leave_line()
        soon = now + timing.PLANNED_WITHIN
        if self._send_at < soon or deadline < soon or self not in session.unplanned:
            self.plan(now)
        self._changed()
        if self._must_ask_again and not self._is_busy and self.state is HELD:
            self._send(now)

    def _rejoin(self, error: Exception) -> None:
        """Withdraw, and start again under a new token."""
        if self.standby_release:
            return self._yield_to_standby()
        self._stop_depending()
        if not self._ticket:  # which was spent on this token
            old = type(self)(self._session, self.name, self.terms, self._task_name, 0, 0)
            old.token, self.token = self.token, old.token
            self._session.claims[self.token] = self
            self._may_be_stored, self._place = False, 0
            old.withdraw()
            self._leave_line()
        self._on_failure(error)

    def withdraw(self) -> None:
        """Leave, for a token that another claim has sent."""
        self._may_be_stored = True
        self.leave(used=False, within=0)

    # The end of the wait

    def _gives_up_at(self, now: float) -> float:
        session, limit = self._session, self._wait_until
        is_dialing = self._is_parked and session.router.is_opening(self.key)
        if limit == inf:
            if self.error is None and not is_dialing:
                return inf
            limit = self._outage_since + self.terms.ttl
        if self.error is not None:
            return max(limit, self._answer_by)
        answer_by = self._answer_by
        if is_dialing and not self._serial:
            answer_by = max(answer_by, self._began + session.host.connect_timeout)
        return max(limit, answer_by + session.heartbeat.stood_still(now) - self._stood_still)

    def _allow_for_answer(self, now: float, seconds: float) -> None:
        self._answer_by = max(self._answer_by, now + seconds)
        self._stood_still = self._session.heartbeat.stood_still(now)

    def _next_tick_of_wait(self, now: float) -> float:
        when = self._wait_until if now < self._wait_until < inf else self._gives_up_at(now)
        return inf if when == inf else timing.round_up(when, timing.ALARM_GRID)

    def _tick_wait(self, now: float) -> None:
        has_been_answered = self._line is not None or not self._is_busy
        if now >= self._wait_until and has_been_answered and not self._is_last_ask:
            self._ask_for_the_last_time(now)
        elif now >= self._gives_up_at(now):
            self._give_up(now)

    def _ask_for_the_last_time(self, now: float) -> None:
        """The request that leaves the queue also takes a grant that is on its way. Otherwise,
        under overload, each grant would go to a waiter that is just timing out."""
        self._is_last_ask = True
        self._allow_for_answer(now, timing.LAST_ANSWER)
        self.look(NEXT)

    def _give_up(self, now: float) -> None:
        if self.error is None and self.busy_reply is None:
            if self._confirmation is not None:
                self.error = self._confirmation.failure or TimeoutError(NO_ANSWER)
            elif not self._is_parked or self._session.router.is_opening(self.key):
                self.error = TimeoutError(NO_ANSWER)
            elif self._line is None:
                self.error = TimeoutError(_OVERLOADED)
        self.failure = self.error
        self.leave(used=False, within=0)

    def refuse(self, error: Exception) -> None:
        self.error = error
        self._give_up(clock.now())

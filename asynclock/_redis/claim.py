"""One claim on one name in one store: it waits, holds and leaves.

Theory of operation
-------------------

A claim is a state machine. Replies, pushes, the watchdog and its owner drive it. It never awaits,
so no cancel can stop it halfway, and it is the only thing that speaks for its token.

While WAITING it sends acquire requests, and while HELD extensions. One of those is out at a time,
so a reply always answers the request that was sent at `_sent_at`. The release is the exception: it
follows, on the same connection, whatever is still on its way. A reply is ignored in a state that
it does not fit, and every script is safe to repeat, so after any failure the claim asks again.

A grant or an extension counts in two steps. Redis's reply is an offer. Then `Replication` says how
far the offer can be trusted to survive a failover, and only that moves the deadline.

Invariants
----------

1. The deadline is counted from when a request was sent, never from when its reply came.
2. A deadline that has passed never moves again.
3. `_may_be_stored` is set before the first request leaves, and cleared only by Redis's word. While
   it is set, the claim does not end without trying to release.
4. A token that has been withdrawn is never used again, so no late release can hit a later grant.
5. The fields named `standby_*` are written by the standby thread, and only read here.
"""

from math import inf
from typing import Any, Final

from .._core import clock, telemetry, timing
from .._core.errors import Loss, LossKind
from .._core.hold import HELD, LEAVING, LOST, STALLED, WAITING, Hold
from .._core.terms import Terms
from . import protocol
from .line import Line
from .protocol import Keys
from .session import Session
from .transport.confirmation import Confirmation
from .transport.failures import (
    NO_ANSWER,
    OPENED,
    ROOM,
    Broken,
    HeldBack,
    Unreachable,
    describe,
    is_migrating,
    may_pass,
    redirect_of,
)
from .transport.link import LAST, NEXT, NOW, Link, Urgency
from .transport.replication import Trust
from .transport.stream import Address

TRANSITIONS: Final = {
    (WAITING, HELD): "a grant arrives, by reply or by push, and can be trusted",
    (WAITING, LEAVING): "the wait ends, Redis refuses, or the caller is cancelled",
    (HELD, LOST): "the deadline passes, Redis says revoked or gone, or the owner says so",
    (HELD, LEAVING): "the owner releases or detaches",
    (LOST, LEAVING): "the owner releases",
}

REVOKED = Loss(LossKind.revoked, "it was revoked")
GONE = Loss(LossKind.gone, "its key is gone or has another owner")
FORKED = Loss(LossKind.forked, "it belongs to the process that this one was forked from")

_FULL: Final = Trust.FULL
_HASTY_RETRIES = 2
_SLOW_CONFIRMATION = "a replica may lack it, and asking who the primary is takes too long"
_OVERLOADED = "this process has more requests waiting than it could send in time"


class BadTicket(Exception):
    """The ticket has been used, has expired or was revoked."""


class Claim(Hold):
    __slots__ = (
        # What it is
        "_session", "_task_name", "_ticket", "due", "keys", "name", "terms", "token",
        # Its requests
        "_backed", "_failures", "_is_busy", "_is_parked", "_is_set_aside", "_may_be_stored",
        "_must_ask_again", "_outage_since", "_redirected", "_send_at", "_sent_at", "_urgency",
        "link",
        # While waiting
        "_answer_by", "_began", "_is_last_ask", "_is_plain", "_line", "_place", "_queued_at",
        "_renews_line", "_serial", "_stood_still", "_stray_looks", "_wait_until", "busy_reply",
        "failure",
        # While held
        "_adopting", "_confirmation", "_deadline", "_is_capped", "_offer", "_renewed_until",
        "_standing_in_for", "_window", "standby_deadline", "standby_loss", "standby_release",
        # Once lost or leaving
        "_detach_for", "_forget_at", "_is_resent", "_is_used", "_settle_at", "_trusted_was",
        "detached",
    )  # fmt: skip

    _is_plain: bool  # whether the scripts' fast paths apply
    _offer: tuple[int, int]  # the fence and life that Redis gave, and that do not count yet
    _renewed_until: float  # the deadline, were no replica missing
    _window: float  # for how long after a confirmation a short lease is trusted
    _queued_at: float  # when it last sent a request that found it in the queue
    _renews_line: bool
    _stray_looks: int
    _forget_at: float
    _settle_at: float
    _trusted_was: float
    _is_resent: bool
    _is_used: bool
    _urgency: Urgency

    def __init__(
        self,
        session: Session,
        name: str,
        keys: Keys,
        terms: Terms,
        task_name: str,
        wait_until: float,
        answer_by: float,
        ticket: bytes = b"",
    ) -> None:
        """Wait until `wait_until`, or for a first answer until `answer_by` if that is later."""
        self._session = session
        self.loop = session.loop
        self.name = name
        self.keys = keys
        self.terms = terms
        self._task_name = task_name
        self._ticket = ticket  # to resume while waiting, or to detach to while leaving
        session.tokens_made += 1
        self.token = protocol.token_of(session.id, session.tokens_made)
        self.state = WAITING
        self._wait_until = wait_until
        self._answer_by = answer_by
        self.link: Link | None = None
        self._line: Line | None = None
        self._redirected: Address | None = None
        self._confirmation: Confirmation | None = None
        self._standing_in_for: Claim | None = None
        self.failure: Exception | None = None  # why the wait ended, unless the name was busy
        self.busy_reply: list[Any] | None = None
        self.standby_loss: Loss | None = None
        self._future = self.owner = self.loss = self.error = None
        self.due = self._outage_since = self._send_at = inf
        self._deadline = self.standby_deadline = self._sent_at = self._detach_for = 0.0
        self.fence = self._adopting = self._serial = self._place = self._failures = 0
        self._is_busy = self._is_parked = self._must_ask_again = self._may_be_stored = False
        self._backed = self._is_capped = self._is_last_ask = self._is_set_aside = False
        self.settled = self.standby_release = self.detached = False

    def start(self, now: float) -> None:
        session = self._session
        session.claims[self.token] = self
        heartbeat = session.heartbeat
        if not heartbeat.beating:
            heartbeat.start(now)
        self._began, self._stood_still = now, heartbeat.stood_still(now)
        self._send(now, LAST)
        if self._wait_until != inf:
            self._plan(now)

    def trusted_until(self) -> float:
        if not self.standby_deadline:
            return self._deadline
        if self.standby_release or self.standby_loss is not None or self.state is not HELD:
            return 0.0
        return max(self._deadline, self.standby_deadline)

    def known_loss(self) -> Loss | None:
        return self.loss or (self.standby_loss if self.state is HELD else None)

    @property
    def unbounded_since(self) -> float:
        return self._began if self._wait_until == inf else inf

    # Requests

    def _send(self, now: float, urgency: Urgency = NOW) -> None:
        terms, redirected = self.terms, self._redirected
        self._is_busy, self._must_ask_again, self._is_parked = True, False, False
        if self._outage_since == inf:
            self._outage_since = now
        link = self._session.router.route(
            self.keys[0], self._on_unparked, urgency, terms.patience, now, redirected
        )
        if link is None:
            self._is_parked, self._urgency = True, urgency
            return self._plan(now)
        state = self.state
        if state is WAITING:
            if terms is not link.open_for and (obstacle := link.obstacle(terms, now)) is not None:
                return self._on_failure(obstacle)
            request, callback = self._acquire_request(link, now), self._on_acquire
        elif state is HELD:
            self._offer = (self._adopting or self.fence, 0)
            is_whole = self.leased or self._standing_in_for is not None
            request, callback = (
                protocol.extend_request(
                    self.keys, self.token, self.fence, self._backed, self._adopting, not is_whole
                ),
                self._on_extend,
            )
        elif self._detach_for:
            request, callback = (
                protocol.detach_request(
                    self.keys, self.token, self.fence, self._ticket, self._detach_for
                ),
                self._on_detach,
            )
        else:
            fence = self.fence if self._is_used else 0
            is_alone = fence > 0 and self._is_plain and not (self._place or self._ticket)
            request, callback = (
                protocol.release_request(self.keys, self.token, fence, is_alone, self._ticket),
                self._on_release,
            )
        self.link, self._sent_at, self._redirected = link, now, None
        link.post(request, callback, terms.patience, redirected is not None)

    def _acquire_request(self, link: Link, now: float) -> protocol.Command:
        session, terms = self._session, self.terms
        self._serial += 1
        self._may_be_stored, self._stray_looks = True, session.stray_looks
        if link.may_evict:
            self._backed = True
        how = protocol.TRY if now >= self._wait_until else protocol.QUEUE
        place, line_ttl, self._renews_line = self._place, 0.0, False
        if session.lines and (line := session.lines.get(self.keys[0])) is not None:
            if line is self._line:
                is_alone = len(line.waiters) == 1
                self._renews_line = is_alone or line.is_renewal_due(now)
                line_ttl = line.ttl if self._renews_line and not is_alone else 0.0
            elif how is protocol.QUEUE and terms.ttl >= line.ttl and not self._ticket:
                how, place = protocol.FOLLOW, line.last_place
        parts = protocol.record_parts(terms, link.client, session.origin, self._backed)
        self._is_plain = parts.is_plain
        return protocol.acquire_request(
            self.keys, self.token, parts, self._task_name, how, self._serial, place, line_ttl,
            self._ticket,
        )  # fmt: skip

    def _on_unparked(self, outcome: Exception) -> None:
        if not self._is_parked:
            return  # it has been sent past the backlog since, or has ended
        now, self._is_parked = clock.now(), False
        if outcome is not OPENED and outcome is not ROOM:
            return self._on_failure(outcome)
        if self.state is WAITING and not self._serial and self.error is None:
            allowed = timing.FIRST_ANSWER if outcome is OPENED else timing.LATER_ANSWER
            self._allow_for_answer(now, allowed)
        if self.state is not LOST:
            self._send(now, self._urgency)

    def _on_failure(self, error: Exception) -> None:
        now, state, terms = clock.now(), self.state, self.terms
        self._is_busy = False
        if self.error is None:  # longer than this unnoticed, and it was our own loop that stood
            self._outage_since = max(self._outage_since, now - terms.patience)
        if self.loss is None:
            self.error = error
        self._failures += 1
        self._redirected = (redirect := redirect_of(error, "ASK")) and redirect.address
        if isinstance(error, HeldBack) or is_migrating(error):
            self._outage_since = inf  # Redis is there, so this is no outage
        is_unsent = isinstance(error, Unreachable | HeldBack)
        if state is WAITING and (not may_pass(error) or (is_unsent and now >= self._wait_until)):
            return self._give_up(now)
        if state is LEAVING and not may_pass(error):
            return self._abort_detach() if self._detach_for else self._forget()
        self._send_at = timing.round_up(now, terms.retry)
        if isinstance(error, HeldBack):
            self._send_at = timing.round_up(error.until, timing.ALARM_GRID)
        elif state is HELD and is_unsent and now >= self._session.next_redial:
            # One holder hurries for all: see inequality 4 of `timing`.
            self._send_at = min(self._send_at, now + timing.HOLDER_REDIAL)
            self._session.next_redial = self._send_at
        elif self._failures <= _HASTY_RETRIES and not is_unsent and state is not LOST:
            self._send(now, NEXT if state is WAITING else NOW)
        self._plan(now)

    def _on_answer(self) -> None:
        self._outage_since, self._failures, self.error = inf, 0, None

    def look(self, urgency: Urgency = NOW) -> None:
        """Ask Redis again now, or as soon as the request that is out has its reply."""
        if not self._is_busy or (self._is_parked and urgency is not LAST):
            self._send(clock.now(), urgency)
        elif not self._is_parked:
            self._must_ask_again = True

    def on_link_closed(self, error: Exception) -> None:
        """Pushes may have been lost, and a holder needs a connection to count as alive."""
        if self._line is not None:
            self._line.is_cut_off = True
            if self._line.first is not self:
                return  # the first gets through for all
        if not self._is_busy and (self.state is WAITING or self.state is HELD):
            self._on_failure(error)

    def share_outage(self, error: Exception, since: float) -> None:
        if self.error is None and self._line is not None and self._line.is_cut_off:
            self.error, self._outage_since = error, since
            self._plan(clock.now())

    # Time

    def _ends_at(self, now: float) -> float:
        """When the present state ends by itself."""
        state = self.state
        if state is HELD:
            return self.trusted_until()
        if state is not WAITING:
            return self._settle_at if state is LEAVING and not self.settled else self._forget_at
        session, ends = self._session, self._wait_until
        is_dialing = self._is_parked and session.router.is_opening(self.keys[0])
        if ends == inf:
            if self.error is None and not is_dialing:
                return inf
            ends = self._outage_since + self.terms.ttl
        if self.error is not None:
            return max(ends, self._answer_by)
        answer_by = self._answer_by
        if is_dialing and not self._serial:
            answer_by = max(answer_by, self._began + session.host.connect_timeout)
        return max(ends, answer_by + session.heartbeat.stood_still(now) - self._stood_still)

    def _allow_for_answer(self, now: float, seconds: float) -> None:
        self._answer_by = max(self._answer_by, now + seconds)
        self._stood_still = self._session.heartbeat.stood_still(now)

    def _plan(self, now: float) -> None:
        if self._session.claims.get(self.token) is not self:
            return
        when = self._ends_at(now)
        if self.state is WAITING:
            if now < self._wait_until < when:
                when = self._wait_until
            if when != inf:
                when = timing.round_up(when, timing.ALARM_GRID)
        if self._send_at < when and not self._is_busy and self.state is not LOST:
            when = self._send_at
        self._session.watchdog.schedule(self, when)

    def tick(self, now: float) -> None:
        state = self.state
        if self.standby_release:
            return self._yield_to_standby()
        is_idle = self._line is not None or not self._is_busy
        if state is WAITING and now >= self._wait_until and is_idle and not self._is_last_ask:
            self._ask_for_the_last_time(now)
        elif now >= self._ends_at(now):
            if state is HELD:
                return self.lose()
            if state is WAITING:
                return self._give_up(now)
            if state is LOST or self.settled:
                return self._forget()
            self._abort_detach() if self._detach_for else self._settle()
        if now >= self._send_at and not self._is_busy and self.state is state is not LOST:
            self._send(now)
        self._plan(now)

    # Waiting

    def _on_acquire(self, reply: Any) -> None:
        kind = type(reply)
        if self.state is not WAITING:
            return self._on_overtaken(reply)
        if kind is int:
            return self._on_offer(reply, 0)
        if kind is list:
            word = reply[0]
            if word == protocol.GRANTED:
                self._on_offer(reply[1], reply[2])
            elif word == protocol.BUSY:
                self._on_busy(reply)
            else:
                self._on_queued(reply)
        elif kind is not bytes:
            self._on_failure(reply)
        elif reply == protocol.AGAIN:
            self._send(clock.now())
        elif self._ticket:
            self.refuse(BadTicket())
        else:
            self._rejoin(Exception("the grant was revoked before it was used"))

    def _on_overtaken(self, reply: Any) -> None:
        """The reply to a request that a push, or our own leaving, has made moot."""
        line = self._session.lines.get(self.keys[0])
        if line is not None and type(reply) is list:
            if reply[0] == protocol.QUEUED or reply[0] == protocol.RETURNED:
                self._set_alarm(line, reply[2])  # Redis has noted it, whoever asked
            if reply[0] == protocol.RETURNED:
                line.restore(self, inf)
        if self.state is HELD and not self._is_set_aside:
            self._is_busy = False
            now = clock.now()
            self._send(now) if self._must_ask_again else self._plan(now)

    def _on_busy(self, reply: list[Any]) -> None:
        assert self.link is not None
        now = clock.now()
        self.busy_reply, self._may_be_stored = reply, False
        self.error = self.link.replication.recent_failure(now)
        self._give_up(now)

    def _on_queued(self, reply: list[Any]) -> None:
        assert self.link is not None
        now, session, word = clock.now(), self._session, reply[0]
        self._is_busy, self._send_at, self._place = False, inf, reply[1]
        if self.error is None or self.link.replication.recent_failure(now) is None:
            self._on_answer()
        line = self._line
        if line is None:
            is_new_line = self.keys[0] not in session.lines
            line = self._line = session.line_for(self.name, self.keys[0])
            line.add(self, self._place, self._sent_at, self.terms.ttl)
            # A push for this line may have come before there was a line to take it, and the
            # line that we followed may have ended, with its alarm.
            if is_new_line and (
                word == protocol.FOLLOWING or self._stray_looks != session.stray_looks
            ):
                self._must_ask_again = True
        elif word == protocol.RETURNED or line.is_cut_off:
            line.restore(self, self._queued_at)
        self._queued_at = self._sent_at
        if self._renews_line:
            line.renewed(self._sent_at)
        if word != protocol.FOLLOWING:
            self._set_alarm(line, reply[2])
        if now >= self._wait_until and not self._is_last_ask:
            self._ask_for_the_last_time(now)
        elif self._must_ask_again or self._is_last_ask:
            self._send(now)
        if self._wait_until != inf or self.error is not None:
            self._plan(now)

    def _set_alarm(self, line: Line, milliseconds: int) -> None:
        assert self.link is not None
        delay = milliseconds / 1000
        if self.link.client == protocol.UNSUBSCRIBED:
            delay = min(delay, timing.POLL)
        line.set_alarm(clock.now() + delay if delay else 0)

    def _ask_for_the_last_time(self, now: float) -> None:
        """The request that leaves the queue also takes a grant that is on its way. Otherwise,
        under overload, each grant would go to a waiter that is just timing out."""
        self._is_last_ask = True
        self._allow_for_answer(now, timing.LAST_ANSWER)
        self.look(NEXT)

    def on_push(self, link: Link, word: bytes, numbers: tuple[int, ...]) -> None:
        """Unless a push surely answers our last request, it is only a reason to ask."""
        if self.state is not WAITING:
            if word == protocol.REVOKED:
                self.lose(REVOKED)
            return
        if word == (protocol.BACKED if self._backed else protocol.GRANTED) and link is self.link:
            serial, fence, life = numbers
            now = clock.now()
            is_fresh = now < self._sent_at + life / 1000 - timing.fresh_for(self.terms.ttl)
            if serial == self._serial and is_fresh:
                trust = link.replication.trust_at_once(now)
                if trust is _FULL or (trust is not None and not self._is_busy):
                    self._offer = (fence, life)
                    return self._accept(trust, now)
        self.look()

    def _rejoin(self, error: Exception) -> None:
        """Withdraw, and start again under a new token."""
        self._stop_depending()
        if not self._ticket:  # which was spent on this token
            old = Claim(self._session, self.name, self.keys, self.terms, self._task_name, 0, 0)
            old.token, self.token = self.token, old.token
            self._session.claims[self.token] = self
            old._may_be_stored, self._may_be_stored, self._place = True, False, 0
            old.leave(used=False, within=0)
            self._leave_line()
        self._on_failure(error)

    def _give_up(self, now: float) -> None:
        if self.error is None and self.busy_reply is None:
            if self._confirmation is not None:
                self.error = self._confirmation.failure or TimeoutError(NO_ANSWER)
            elif not self._is_parked or self._session.router.is_opening(self.keys[0]):
                self.error = TimeoutError(NO_ANSWER)
            elif self._line is None:
                self.error = TimeoutError(_OVERLOADED)
        self.failure = self.error
        self.leave(used=False, within=0)

    def refuse(self, error: Exception) -> None:
        self.error = error
        self._give_up(clock.now())

    def _leave_line(self) -> None:
        line, self._line = self._line, None
        if line is None:
            return
        line.remove(self)
        if not line.waiters:
            del self._session.lines[self.keys[0]]
            return
        if self._must_ask_again or line.is_cut_off:  # the look that we owed falls to the next
            line.set_alarm(0)
        if self.error is not None:
            line.first.share_outage(self.error, self._outage_since)

    # Holding

    def _on_offer(self, fence: int, life: int) -> None:
        """A `life` of 0 is the whole ttl."""
        link, now = self.link, clock.now()
        assert link is not None
        self._offer = (fence, life)
        if now < link.replication.alone_until:
            self._is_busy = False
            self._accept(_FULL, now)
        else:
            link.replication.judge(self._on_judged, self.terms.patience, now)

    def _on_judged(self, trust: Trust | Exception) -> None:
        if (self.state is not WAITING and self.state is not HELD) or self._is_set_aside:
            return
        if isinstance(trust, Trust):
            self._is_busy = False
            self._accept(trust, clock.now())
        elif self.state is WAITING:
            self._rejoin(trust)
        else:
            self._on_failure(trust)

    def _accept(self, trust: Trust, now: float) -> None:
        link, terms, (fence, life_ms) = self.link, self.terms, self._offer
        assert link is not None
        if self.state is HELD and now >= self.trusted_until():
            return self.lose()
        life = life_ms / 1000 if life_ms else terms.ttl
        deadline = self._renewed_until = self._sent_at + life - terms.margin
        self._is_capped = life < terms.ttl
        if self.state is WAITING:
            if now >= deadline:
                return self._rejoin(TimeoutError("the grant came too late to be of use"))
            if terms is not link.open_for and (obstacle := link.obstacle(terms, now)) is not None:
                return self._rejoin(obstacle)
        if trust is not _FULL:
            deadline = self._depend_on(link.confirmation, trust)
            if self.state is WAITING and not self._is_fresh_enough(deadline, now):
                self._is_busy = True  # until `on_confirmed`
                return self._plan(now)
        elif self._confirmation is not None:
            self._stop_depending()
        self._begin_or_renew(fence, deadline, now)

    def _begin_or_renew(self, fence: int, deadline: float, now: float) -> None:
        session = self._session
        self._outage_since, self._failures, self.error = inf, 0, None
        self._send_at = renew_at = timing.renew_at(self._sent_at, self.terms.ttl)
        self._trust_until(deadline)
        if self.state is WAITING:
            self.state, self.fence, self._ticket = HELD, fence, b""
            if self._line is not None:
                if self._renews_line and not self._is_busy:
                    self._line.renewed(self._sent_at)
                self._leave_line()
            if not session.watched:
                session.host.watch(session)
            session.watchdog.schedule(self, renew_at if renew_at < deadline else deadline)
            self._changed()
        else:
            if telemetry.observer is not None:
                telemetry.observer.renewed(now - self._sent_at)
            self._plan(now)
            if fence != self.fence:
                self.fence = fence
                if fence == self._adopting:
                    self._adopting = 0
                self._changed()
        if self._is_parked:  # an acquire that a push has made needless
            self._is_busy = self._is_parked = False
        if self._must_ask_again and not self._is_busy and self.state is HELD:
            self._send(now)

    def _trust_until(self, deadline: float) -> None:
        if deadline > self._deadline:
            self._deadline = deadline
            if (original := self._standing_in_for) is not None:
                original.standby_deadline = deadline

    def _depend_on(self, confirmation: Confirmation, trust: Trust) -> float:
        """Returns the deadline of a short lease: see inequality 3 of `timing`."""
        if confirmation is not self._confirmation:
            self._stop_depending()
        self._confirmation, self._window = confirmation, confirmation.window
        if trust is Trust.UNCOUNTED:
            self._window = max(self._window, timing.uncounted_window(self.terms.ttl))
        confirmation.add(self, self._window)
        return min(self._renewed_until, confirmation.confirmed_at + self._window)

    def _is_fresh_enough(self, deadline: float, now: float) -> bool:
        """Whether a short lease would last until the next answer."""
        return now < deadline >= min(self._renewed_until, now + self._window / 2)

    def _stop_depending(self) -> None:
        if self._confirmation is not None:
            self._confirmation.remove(self)
            self._confirmation = None

    def on_confirmed(self) -> None:
        if self._confirmation is None:
            return
        now = clock.now()
        deadline = min(self._renewed_until, self._confirmation.confirmed_at + self._window)
        if self.state is HELD:
            self._trust_until(deadline) if now < self.trusted_until() else self.lose()
        elif self._is_fresh_enough(deadline, now):
            self._is_busy = False
            self._begin_or_renew(self._offer[0], deadline, now)
        else:
            self.on_unconfirmed(TimeoutError(_SLOW_CONFIRMATION))

    def on_unconfirmed(self, error: Exception) -> None:
        if self.state is WAITING and self._confirmation is not None:
            self._rejoin(error)

    def _on_extend(self, reply: Any) -> None:
        if self.state is not HELD or self._is_set_aside:
            return
        if type(reply) is int:
            self._on_offer(self._offer[0], reply) if reply > 0 else self.lose(GONE)
        elif type(reply) is not bytes:
            self._on_failure(reply)
        elif clock.now() >= self.trusted_until():
            self.lose()
        else:
            self.error = None
            self.lose(REVOKED if reply == protocol.REVOKED else GONE)

    def adopt(self, fence: int) -> None:
        if self.state is HELD and fence != self.fence:
            self._adopting = fence
            self.look()

    def lose(self, loss: Loss | None = None) -> None:
        if self.standby_release:
            return self._yield_to_standby()
        if self.state is not HELD:
            return
        self.loss = self.standby_loss or loss or self._why_expired()
        self.state, self._deadline = LOST, 0.0
        self._stop_depending()
        # Stay on the books while the key may live, so that our connection stays open too.
        self._forget_at = clock.now() + self.terms.longest
        self._session.watchdog.schedule(self, self._forget_at)
        self._changed()

    def _why_expired(self) -> Loss:
        if self._is_capped and clock.now() >= self._renewed_until:
            return Loss(LossKind.max_hold, f"it was held for max_hold ({self.terms.max_hold:g} s)")
        if self.error is None and self._confirmation is not None:
            self.error = self._confirmation.failure
        if self.error is None:
            return STALLED
        return Loss(LossKind.expired, f"it could not be renewed in time: {describe(self.error)}")

    # Leaving

    def leave(self, used: bool, within: float) -> None:
        now = clock.now()
        if self.standby_release:
            return self._yield_to_standby()
        if self.state is not LEAVING:
            if not self._may_be_stored:
                self._stop_holding(used, now)
                return self._forget()
            if self.loop.is_closed():
                return self.leave_without_loop()
            self._ticket = b""  # one that was not resumed stays good
            self._stop_holding(used, now)
            self._send(now, NOW if self.fence else NEXT)
        elif self._detach_for:
            return self._abort_detach()
        if not self.settled:
            if not within:
                self._settle()
                self._plan(now)
            elif now + within < self._settle_at:
                self._settle_at = now + within
                if self.due > self._settle_at:
                    self._session.watchdog.schedule(self, timing.round_up(now + within, 0.01))

    def _stop_holding(self, used: bool, now: float) -> None:
        self._trusted_was = self.trusted_until()
        self.state, self._deadline, self._is_used = LEAVING, 0.0, used
        self._settle_at, self._send_at = inf, inf
        self._forget_at = now + self.terms.longest + timing.RELEASE_WAIT
        self._failures, self._is_resent = 0, False
        if self._line is not None:
            self._leave_line()
        if self._confirmation is not None:
            self._stop_depending()
        self._session.claims[self.token] = self

    def detach(self, ticket: bytes, ttl: float) -> None:
        """Leave, with the name kept under `ticket`. Once it has settled, `detached` says if so."""
        now = clock.now()
        self._stop_holding(True, now)
        self._ticket, self._detach_for = ticket, ttl
        self._settle_at = now + timing.CALL_TIMEOUT + self.terms.patience
        self._forget_at = max(self._forget_at, now + ttl)
        self._send(now)
        self._plan(now)

    def _on_detach(self, reply: Any) -> None:
        if not self._detach_for:
            return
        if type(reply) is not bytes:
            return self._on_failure(reply)
        if reply == protocol.DETACHED:
            self.detached, self._may_be_stored, self._detach_for = True, False, 0.0
            return self._forget()
        self.loss, self.error = REVOKED if reply == protocol.REVOKED else GONE, None
        self._abort_detach()

    def _abort_detach(self) -> None:
        """Nobody will get the ticket, so release whichever of it and the token Redis has."""
        now = clock.now()
        self.failure = self.error or TimeoutError(NO_ANSWER)
        self._detach_for, self._is_resent, self._is_used = 0.0, True, False
        self._send(now)
        self._settle()
        self._plan(now)

    def withdraw_ticket(self) -> None:
        """The caller of `detach` was cancelled, and so never got it."""
        if self.detached:
            self.detached, self._may_be_stored = False, True
            self._session.claims[self.token] = self
        if self._may_be_stored:
            self._abort_detach()

    def hurry(self) -> None:
        """The store is closing, so stop retrying a release soon."""
        now = clock.now()
        self._forget_at = min(self._forget_at, now + timing.RELEASE_WAIT)
        self._plan(now)

    def _on_release(self, reply: Any) -> None:
        has_pushes = type(reply) is list
        if has_pushes:
            assert self.link is not None
            reply, *pushes = reply
            for push in pushes:
                self._session.on_push(self.link, push)
        if not self._may_be_stored:
            return
        if reply != protocol.RELEASED:
            if type(reply) is not bytes:
                self._is_resent |= isinstance(reply, Broken) or is_migrating(reply)
                return self._on_failure(reply)
            # The key may be gone because an earlier send worked, or only since the work ended.
            is_excused = reply == protocol.GONE and (
                self._is_resent or clock.now() >= self._trusted_was
            )
            if self._is_used and self.loss is None and not is_excused:
                self.loss, self.error = REVOKED if reply == protocol.REVOKED else GONE, None
        self._may_be_stored = False
        if has_pushes:  # the whole queue waits on the new holder, so its task goes first
            self.loop.call_soon(self._forget)
        else:
            self._forget()

    def _settle(self) -> None:
        self.settled = True
        if self._may_be_stored and self._is_used and self.loss is None:
            problem = describe(self.error or TimeoutError(NO_ANSWER))
            telemetry.log.warning(
                "lock %r is not released yet, and will be or expire: %s", self.name, problem
            )
        self._changed()

    def _forget(self) -> None:
        self._is_parked = False
        if self.state is LEAVING:
            if not self.settled:
                self._settle()
            self._may_be_stored = False
        self._session.forget(self)

    # With no event loop to stand on

    def needs_stand_in(self, now: float) -> bool:
        """Whether a held claim cannot wait for its overdue loop. Safe from any thread."""
        return now >= self._send_at or self._confirmation is not None or self._is_set_aside

    def is_renewal_due(self, now: float) -> bool:
        return now >= self._send_at

    def make_stand_in(self, session: Session) -> "Claim":
        """A claim with the same token on the standby's loop, which starts by renewing. It moves
        this one's `standby_deadline` with its own."""
        twin = Claim(session, self.name, self.keys, self.terms, self._task_name, 0, 0)
        twin.token, twin.fence, twin._backed = self.token, self.fence, self._backed
        twin.state, twin._standing_in_for = HELD, self
        twin._may_be_stored, twin._is_plain = True, False
        twin._deadline = twin._renewed_until = max(self._deadline, self.standby_deadline)
        twin._is_capped = self._is_capped
        self.standby_deadline = twin._deadline or 1e-9  # `trusted_until` now heeds the standby
        session.claims[twin.token] = twin
        return twin

    def set_aside(self) -> None:
        """Stop working on this loop, and change nothing in Redis."""
        self._stop_depending()
        self._is_parked, self._is_set_aside = False, True
        self._session.forget(self)

    def leave_without_loop(self) -> None:
        if self.state is LEAVING and self.settled:
            return
        self.standby_deadline = self.standby_deadline or 1e-9
        self.standby_release = True
        self._session.kept[self.token] = self
        self._session.host.watch(self._session)

    def _yield_to_standby(self) -> None:
        """Our loop runs again, after the standby was told to release."""
        if self.loop.is_closed():
            return
        self.state, self._may_be_stored, self._deadline = LEAVING, False, 0.0
        self._leave_line()
        self._session.kept[self.token] = self  # until the standby has done it
        self.set_aside()
        self.settled = True
        if self._future is not None and not self._future.done():
            self._future.set_result(None)

    def disown(self) -> None:
        """In a forked child: the claim is the parent's, so neither trust nor release it."""
        self.state, self._deadline, self._may_be_stored, self.loss = LOST, 0.0, False, FORKED

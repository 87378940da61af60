"""One claim on one name in one store: it waits, holds and leaves."""

from math import inf
from time import monotonic
from typing import TYPE_CHECKING, Any

from redis.exceptions import AskError

from . import _telemetry
from ._hold import HELD, LEAVING, LOST, PATIENT, REVOKED, STALLED, WAITING, Hold
from ._line import Line
from ._redis.failures import (
    NO_ANSWER,
    READY,
    Broken,
    Restarted,
    Unreachable,
    describe,
    is_migrating,
    may_pass,
)
from ._redis.keys import Keys
from ._redis.link import Link
from ._redis.scripts import ACQUIRE, EXTEND, RELEASE
from ._telemetry import log
from ._terms import Terms
from ._watchdog import round_up

if TYPE_CHECKING:
    from ._session import Session

LONG_WAIT = 60.0
_WITHDRAWAL = 0.5
_HASTY_RETRIES = 2
_ENDED, _OFFERED = 0, -2  # replies of acquire.lua
_GONE = "its key is gone or has another owner"


class Claim(Hold):
    """A state machine driven by replies, pushes and the watchdog. It never awaits.

    One request is out at a time, but for the release, which follows on the same connection
    whatever is still on its way. Each kind of reply is ignored in a state that it does not fit.
    """

    __slots__ = (
        "_adopting", "_again", "_answer_by", "_asked", "_busy", "_capped", "_deadline",
        "_unanswered_since", "_failures", "_line", "_offer", "_renew_at", "_report_at",
        "_resent", "_sent", "_serial", "_session", "_stored", "_stray_looks", "_task_name",
        "_trusted_was", "_until", "_used", "due", "keys", "link", "name", "terms", "token",
    )  # fmt: skip

    _offer: tuple[int, int]  # the fence and life that the replicas have yet to confirm
    _used: bool
    _resent: bool
    _stray_looks: int
    _trusted_was: float

    def __init__(
        self,
        session: "Session",
        name: str,
        keys: Keys,
        terms: Terms,
        task_name: str,
        until: float,
        answer_by: float,
    ) -> None:
        """Wait until `until`, or for a first answer until `answer_by` if that is later."""
        self._session = session
        self.loop = session.loop
        self.name = name
        self.keys = keys
        self.terms = terms
        self.token = session.new_token()
        self.state = WAITING
        self.link: Link | None = None
        self._line: Line | None = None
        self._asked: AskError | None = None
        self._future = self.parent = self.cause = self.error = None
        self._task_name = task_name
        self._until = until
        self._answer_by = answer_by
        self.due = self._unanswered_since = self._report_at = inf
        self._deadline = self._renew_at = self._sent = 0.0
        self.fence = self._adopting = self._serial = self._failures = 0
        self.settled = self._busy = self._again = self._capped = False
        self._stored = False  # whether Redis may have this token

    def start(self, now: float) -> None:
        self._session.claims[self.token] = self
        if self._until == inf:
            self._report_at = now + LONG_WAIT
        self._session.watchdog.schedule(self, round_up(now, self.terms.retry))
        self._send(now)

    def trusted_until(self) -> float:
        return self._deadline

    # Requests

    def _send(self, now: float) -> None:
        state, terms, keys, asked = self.state, self.terms, self.keys, self._asked
        if state is WAITING:
            callback = self._on_acquire
        else:
            callback = self._on_extend if state is HELD else self._on_release
        self._busy, self._again = True, False
        if self._unanswered_since == inf:
            self._unanswered_since = now
        link = self._session.router.route(keys[0], callback, terms.patience, asked)
        if link is None:
            return
        arguments: tuple[Any, ...]
        if state is WAITING:
            server = link.server
            trusted_from = server.started + (server.settings.restart_grace or terms.full_ttl)
            if now < trusted_from:
                return callback(Restarted())
            self._serial += 1
            self._stored, self._stray_looks = True, self._session.stray_looks
            who = self._session.origin + self._task_name.encode(errors="replace")
            record = b"%b %b %b" % (link.client, terms.wire, who)
            may_queue = b"1" if self._until > now or self._line else b"0"
            script = ACQUIRE
            arguments = (b"5", *keys, self.token, self._serial, may_queue, record)
        elif state is not HELD:
            script = RELEASE
            arguments = (b"5", *keys, self.token, self.fence if self._used else 0)
        elif self._adopting:
            self._offer = (self._adopting, 0)
            script = EXTEND
            arguments = (b"2", keys[0], keys[1], self.token, self.fence, self._adopting)
        else:
            self._offer = (self.fence, 0)
            script = EXTEND
            arguments = (b"1", keys[0], self.token, self.fence, *([] if self._leased else [b""]))
        self.link, self._sent, self._asked = link, now, None
        link.post(script, arguments, callback, terms.patience, now, asked is not None)

    def _failed(self, error: Exception) -> None:
        now = monotonic()
        self._busy = False
        if error is READY:
            return self._send(now)
        if self.error is None:  # longer than this unnoticed, and it was our own loop that stood
            self._unanswered_since = max(self._unanswered_since, now - self.terms.patience)
        if self.cause is None:
            self.error = error
        self._renew_at = 0.0
        self._failures += 1
        self._asked = error if isinstance(error, AskError) else None
        if isinstance(error, Restarted) or is_migrating(error):
            self._unanswered_since = inf  # Redis is there, so this is no outage
        unsent = isinstance(error, Unreachable | Restarted)
        if self.state is WAITING and (not may_pass(error) or (unsent and now >= self._until)):
            return self._give_up(now)
        if self.state is LEAVING and not may_pass(error):
            return self._forget()
        if self._failures <= _HASTY_RETRIES and not unsent:
            self._send(now)
        self._plan(now)

    def _answered(self) -> None:
        self._unanswered_since, self._failures, self.error = inf, 0, None

    def look(self) -> None:
        """Ask Redis again now, or as soon as the request that is out has its reply."""
        if self._busy:
            self._again = True
        else:
            self._send(monotonic())

    def on_link_closed(self, error: Exception) -> None:
        """Pushes may have been lost, and a holder needs a connection to count as alive."""
        if not self._busy and self.state in (WAITING, HELD):
            self._failed(error)

    # Time

    def _limit(self) -> float:
        """When the present state ends by itself."""
        if self.state is HELD:
            return self._deadline
        if self.state is LEAVING:
            return self._until if self.settled else self._answer_by
        if self._until != inf:
            return max(self._until, self._answer_by)
        if self.error is None:
            return inf
        return max(self._unanswered_since + self.terms.ttl, self._answer_by)

    def _plan(self, now: float) -> None:
        if self.state is LOST or self._session.claims.get(self.token) is not self:
            return
        when = self._renew_at
        if self._busy or when <= now:
            when = round_up(now, self.terms.retry)
        limit = self._limit()
        if self.state is WAITING:
            limit = min(limit, self._report_at)
        if limit < when:
            when = limit if self.state is HELD else round_up(limit, 0.005)
        self._session.watchdog.schedule(self, when)

    def tick(self, now: float) -> None:
        state = self.state
        if state is LOST:
            return self._expire(now)
        if now >= self._limit():
            if state is HELD:
                return self.lose()
            if state is WAITING:
                return self._give_up(now)
            if self.settled:
                return self._forget()
            self._settle()
        if now >= self._report_at:
            self._report_at = inf
            if self._line is not None and not self._line.reported:
                self._line.reported = True
                self._session.report_long_wait(self.name, self.keys)
        if not self._busy and now >= self._renew_at:
            self._send(now)
        self._plan(now)

    def _renewed(self) -> None:
        step = self.terms.ttl / 30
        self._renew_at = round_up(self._sent + 9 * step, step)

    # Waiting

    def _on_acquire(self, reply: Any) -> None:
        if self.state is not WAITING:
            self._on_overtaken(reply)
        elif type(reply) is list:
            self._confirm(*reply)
        elif type(reply) is not int:
            self._failed(reply)
        elif reply == _OFFERED:
            self._send(monotonic())
        elif reply == _ENDED:
            self._rejoin(Exception("the grant was revoked before it was used"))
        else:
            self._on_busy(reply)

    def _on_overtaken(self, reply: Any) -> None:
        """The reply to a request that a push, or our own leaving, has made moot."""
        if type(reply) is int and reply > 0:  # but Redis has noted the alarm that it set
            self._session.set_alarm(self, reply)
        if self.state is HELD:
            self._busy = False
            if self._again:
                self._send(monotonic())

    def _on_busy(self, look_in: int) -> None:
        assert self.link is not None
        now = monotonic()
        self._busy = False
        if self.link.replication.recent_failure(now) is None:
            self._answered()
        self._answer_by = 0.0
        if look_in < 0:
            self._stored = False
        if look_in < 0 or now >= self._until:
            return self._give_up(now)
        if self._line is None:
            self._line = self._session.join_line(self)
            # A push for this line may have come before there was a line to take it.
            self._again |= self._stray_looks != self._session.stray_looks
        self._renewed()
        if self._again:
            self._send(now)
        else:
            self._session.set_alarm(self, look_in)
        self._plan(now)

    def on_grant(self, link: Link, serial: int, fence: int, life: int) -> None:
        """A push. Unless it surely answers our last request, it is only a reason to ask."""
        if self.state is not WAITING:
            return
        now = monotonic()
        if (
            link is self.link
            and serial == self._serial
            and link.replication.surely_none(now)
            and now < self._sent + life / 1000 - self.terms.ttl / 2
        ):
            self._accept(fence, life, now)
        else:
            self.look()

    def _rejoin(self, error: Exception) -> None:
        """Withdraw, and start again under a new token, which no late release can hit."""
        old = Claim(self._session, self.name, self.keys, self.terms, self._task_name, 0, 0)
        old.token, self.token = self.token, old.token
        self._session.claims[self.token] = self
        old._stored, self._stored = True, False
        old.leave(used=False, within=0)
        self._leave_line()
        self._failed(error)

    def _give_up(self, now: float) -> None:
        if self.error is None and self._answer_by:
            self.error = TimeoutError(NO_ANSWER)
        if self.error is None and self.link is not None:
            self.error = self.link.replication.recent_failure(now)
        if self.error is not None:
            self.cause = describe(self.error)
        # Whether Redis answers the withdrawal tells a busy lock from a server that just froze.
        self.leave(used=False, within=0 if self.cause else _WITHDRAWAL)

    def refuse(self, error: Exception) -> None:
        self.error = error
        self._give_up(monotonic())

    def _leave_line(self) -> None:
        if self._line is not None:
            self._session.leave_line(self, self._line)
            if self._again and self._line.waiters:  # the look that we owed falls to the next
                self._line.set_alarm(0)
            self._line = None

    # Holding

    def _confirm(self, fence: int, life: int) -> None:
        assert self.link is not None
        if self.link.replication.needed:
            self._offer = (fence, life)
            self.link.replication.confirm(self._on_confirmed, self.terms.patience)
        else:
            self._busy = False
            self._accept(fence, life, monotonic())

    def _on_confirmed(self, failure: Exception | None) -> None:
        if self.state not in (WAITING, HELD):
            return
        if failure is None:
            self._busy = False
            self._accept(*self._offer, monotonic())
        elif self.state is WAITING:
            self._rejoin(failure)
        else:
            self._failed(failure)

    def _accept(self, fence: int, life: int, now: float) -> None:
        ttl = self.terms.ttl
        deadline = self._sent + life / 1000 - ttl / 10
        if self.state is HELD:
            if now >= self._deadline:
                return self.lose()
            if _telemetry.observer is not None:
                _telemetry.observer.renewed(now - self._sent)
        elif now >= deadline:
            return self._rejoin(TimeoutError("the grant came too late to be of use"))
        self._answered()
        self._renewed()
        self._capped = life / 1000 < ttl
        if deadline > self._deadline:
            self._deadline = deadline
        if self.state is WAITING:
            self.state, self.fence = HELD, fence
            if self._line is not None:
                self._leave_line()
            if self.due > self._renew_at or self.due > deadline:
                self._plan(now)
            self._changed()
        elif fence != self.fence:
            self.fence = fence
            if fence == self._adopting:
                self._adopting = 0
            self._changed()
        if self._again and not self._busy and self.state is HELD:
            self._send(now)

    def _on_extend(self, reply: Any) -> None:
        if self.state is not HELD:
            return
        if type(reply) is not int:
            self._failed(reply)
        elif reply > 0:
            self._confirm(self._offer[0], reply)
        elif monotonic() >= self._deadline:
            self.lose()
        else:
            self.error = None
            self.lose(REVOKED if reply else _GONE)

    def adopt(self, fence: int) -> None:
        if self.state is HELD and fence != self.fence:
            self._adopting = fence
            self.look()

    def lose(self, cause: str | None = None) -> None:
        if self.state is not HELD:
            return
        self.state, self._deadline = LOST, 0.0
        if cause is None and self._capped:
            cause = f"it was held for max_hold ({self.terms.max_hold:g} s)"
        elif cause is None and self.error is not None:
            cause = f"it could not be renewed in time: {describe(self.error)}"
        self.cause = cause or STALLED
        # Stay on the books while the key may live, so that our connection stays open too.
        self._until = monotonic() + self.terms.longest
        self._session.watchdog.schedule(self, self._until)
        self._changed()

    def disown(self) -> None:
        """In a forked child: the claim is the parent's, so neither trust nor release it."""
        self.state, self._deadline, self._stored = LOST, 0.0, False
        self.cause = "it belongs to the process that this one was forked from"

    def _expire(self, now: float) -> None:
        if now >= self._until:
            self._session.forget(self)
        else:
            self._session.watchdog.schedule(self, self._until)

    # Leaving

    def leave(self, used: bool, within: float) -> None:
        now, session = monotonic(), self._session
        if self.state is not LEAVING:
            self._trusted_was, self._deadline = self._deadline, 0.0
            self.state, self._used = LEAVING, used
            self._answer_by, self._renew_at = inf, 0.0
            self._until = now + max(self.terms.longest, PATIENT)
            if self._line is not None:
                self._leave_line()
            if not self._stored or session.loop.is_closed():
                return self._forget()
            self._failures, self._resent = 0, False
            session.claims[self.token] = self
            self._send(now)
        if not self.settled:
            if now + within < self._answer_by:
                self._answer_by = now + within
            if not within:
                self._settle()
            if self.due > self._answer_by:
                self._plan(now)

    def hurry(self) -> None:
        """The store is closing, so stop retrying a release soon."""
        now = monotonic()
        self._until = min(self._until, now + PATIENT)
        self._plan(now)

    def _on_release(self, reply: Any) -> None:
        handed_over = type(reply) is list
        if handed_over:
            assert self.link is not None
            reply, *pushes = reply
            for push in pushes:
                self._session.on_push(self.link, push)
        if self._session.claims.get(self.token) is not self:
            return
        if type(reply) is not int:
            self._resent |= isinstance(reply, Broken) or "non local key" in str(reply)
            return self._failed(reply)
        # The key may be gone because an earlier send worked, or only since the work ended.
        excused = reply == 0 and (self._resent or monotonic() >= self._trusted_was)
        if reply != 1 and not excused and self._used and self.cause is None:
            self.cause, self.error = REVOKED if reply else _GONE, None
        self._stored = False
        if handed_over:  # the whole queue waits on the new holder, so its task goes first
            self.loop.call_soon(self._forget)
        else:
            self._forget()

    def _settle(self) -> None:
        self.settled = True
        if self._stored and self.cause is None:
            problem = self.error or TimeoutError(NO_ANSWER)
            if self._used:
                log.warning(
                    "lock %r is not released yet, and will be or expire: %s",
                    self.name,
                    describe(problem),
                )
            elif not self.fence:
                self.error, self.cause = problem, describe(problem)
        self._changed()

    def _forget(self) -> None:
        self._session.forget(self)
        if not self.settled:
            self._settle()

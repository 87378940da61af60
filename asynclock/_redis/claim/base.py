"""What a claim is in every state: its fields, its one request, its retries and its timer."""

from abc import abstractmethod
from contextlib import suppress
from contextvars import Context
from math import inf
from typing import Any, Final

from ..._core import clock, timing
from ..._core.errors import Loss, LossKind
from ..._core.hold import HELD, LEAVING, LOST, WAITING
from ..._core.terms import Terms
from .. import protocol
from ..line import Line
from ..session import Member, Session
from ..transport.confirmation import Confirmation
from ..transport.failures import (
    OPENED,
    ROOM,
    HeldBack,
    Unreachable,
    is_migrating,
    may_pass,
    redirect_of,
)
from ..transport.link import LAST, NEXT, NOW, Link, Urgency
from ..transport.stream import Address

TRANSITIONS: Final = {
    (WAITING, HELD): "a grant arrives, by reply or by push, and can be trusted",
    (WAITING, LEAVING): "the wait ends, Redis refuses, or the caller is cancelled",
    (HELD, LOST): "the deadline passes, Redis says revoked or gone, or the owner says so",
    (HELD, LEAVING): "the owner releases or detaches",
    (LOST, LEAVING): "the owner releases",
}

REVOKED = Loss(LossKind.revoked, "it was revoked")
_GONE = Loss(LossKind.gone, "its key is gone or has another owner")

_HASTY_RETRIES = 2


def loss_of(reply: bytes) -> Loss:
    """For Redis's refusal to extend, release or detach."""
    return REVOKED if reply == protocol.REVOKED else _GONE


class BaseClaim(Member):
    __slots__ = (
        "_adopting", "_answer_by", "_backed", "_began", "_confirmation", "_deadline",
        "_detach_for", "_failures", "_forget_at", "_is_busy", "_is_capped", "_is_last_ask",
        "_is_parked", "_is_plain", "_is_resent", "_is_set_aside", "_is_used", "_keys", "_line",
        "_may_be_stored", "_must_ask_again", "_offered_fence", "_offered_life", "_outage_since",
        "_place", "_queued_at", "_redirected", "_renewed_until", "_renews_line", "_send_at",
        "_sent_at", "_serial", "_session", "_settle_at", "_standing_in_for", "_stood_still",
        "_stray_looks", "_task_name", "_ticket", "_trusted_was", "_urgency", "_wait_until",
        "_window", "busy_reply", "detached", "failure", "key", "name",
        "standby_deadline", "standby_loss", "standby_release", "terms",
    )  # fmt: skip

    # Its requests
    _keys: protocol.Keys | None  # dropped once it lasts, since they are as big as all the rest
    _sent_at: float
    _send_at: float  # the next renewal or retry
    _is_busy: bool  # a request is parked or out, or its offer is being judged
    _is_parked: bool
    _urgency: Urgency  # of the parked one
    _must_ask_again: bool  # as soon as it is no longer busy
    _may_be_stored: bool
    _failures: int  # in a row
    _outage_since: float
    _redirected: Address | None  # by an ASK, for the next request only
    _backed: bool  # whether its record has a backup, for a server that may evict
    _is_plain: bool  # whether the scripts' fast paths apply
    _ticket: bytes  # of the detached hold that it is resuming, or becoming
    _offered_fence: int
    _offered_life: float

    # While waiting
    _began: float
    _wait_until: float  # the caller's limit
    _answer_by: float  # how long past that limit the request that is out may take
    _stood_still: float  # the loop's count when `_answer_by` was set
    _is_last_ask: bool
    _serial: int  # of the last acquire request
    _place: int  # in the queue, or 0 if it has never had one
    _queued_at: float  # when it last heard that it is in the queue
    _line: Line | None
    _renews_line: bool  # whether the last request did
    _stray_looks: int  # the session's count at the last request
    failure: Exception | None  # why the wait or the detach failed, unless the name was busy
    busy_reply: list[Any] | None

    # While held
    _deadline: float
    _renewed_until: float  # the deadline, were no replica missing
    _confirmation: Confirmation | None  # which a short lease depends on
    _window: float  # for how long after a confirmation it is trusted
    _is_capped: bool  # by max_hold
    _adopting: int  # a fence that Redis does not have yet

    # Once lost or leaving
    _forget_at: float  # when its key has surely gone
    _settle_at: float  # when its caller stops waiting
    _trusted_was: float  # the deadline when it began to leave
    _is_used: bool
    _is_resent: bool  # an earlier release may have worked
    _detach_for: float  # or 0 if it is releasing
    detached: bool

    # With the standby
    _is_set_aside: bool
    _standing_in_for: "BaseClaim | None"
    standby_deadline: float  # 0 until the standby has had to do with it
    standby_loss: Loss | None
    standby_release: bool

    def __init__(
        self,
        session: Session,
        name: str,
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
        self._keys = keys = protocol.keys_of(session.prefix, name)
        self.key = keys.lock
        self.terms = terms
        self._task_name = task_name
        self._ticket = ticket
        self.token = next(session.tokens)
        self.state = WAITING
        self._wait_until = wait_until
        self._answer_by = answer_by
        self.link = self._line = self._redirected = self._confirmation = None
        self._standing_in_for = self.failure = self.busy_reply = self.standby_loss = None
        self._future = self.owner = self.loss = self.error = None
        self.due = self._outage_since = self._send_at = inf
        self._deadline = self.standby_deadline = self._detach_for = 0.0
        self.fence = self._adopting = self._serial = self._place = self._failures = 0
        self._is_busy = self._is_parked = self._may_be_stored = False
        self._backed = self._is_last_ask = self._is_set_aside = False
        self.settled = self.standby_release = self.detached = False

    def trusted_until(self) -> float:
        if not self.standby_deadline:
            return self._deadline
        if self.standby_release or self.standby_loss is not None or self.state is not HELD:
            return 0.0
        return max(self._deadline, self.standby_deadline)

    def known_loss(self) -> Loss | None:
        return self.loss or (self.standby_loss if self.state is HELD else None)

    def forward_push(self, link: Link, message: bytes) -> None:
        """For its process's waiters, from a reply to its stand-in. Safe from any thread."""
        with suppress(RuntimeError):  # the loop is closed
            self.loop.call_soon_threadsafe(self._session.on_push, link, message, context=Context())

    def _changed(self) -> None:
        if (future := self._future) is not None:
            self._future = None
            self._session.wakeups.resolve(future)
        if self.owner is not None:
            self.owner.on_change(self)

    # Requests

    def _find_keys(self) -> protocol.Keys:
        return protocol.keys_of(self._session.prefix, self.name)

    def _send(self, now: float, urgency: Urgency = NOW) -> None:
        if self.standby_release:
            return self._yield_to_standby()
        self._is_busy = True
        self._must_ask_again = self._is_parked = False
        if self._outage_since == inf:
            self._outage_since = now
        link = self._session.router.route(
            self.key, self, urgency, self.terms.patience, now, self._redirected
        )
        if link is None:
            self._is_parked, self._urgency = True, urgency
            self.plan(now)
        elif self.state is WAITING:
            self._send_acquire(link, now)
        elif self.state is HELD:
            self._send_extend(link, now)
        else:
            self._send_release(link, now)

    def look(self, urgency: Urgency = NOW) -> None:
        """Ask Redis again now, or as soon as the request that is out has its reply."""
        if not self._is_busy or (self._is_parked and urgency is not LAST):
            self._send(clock.now(), urgency)
        elif not self._is_parked:
            self._must_ask_again = True

    def on_unparked(self, outcome: Exception) -> None:
        if not self._is_parked:
            return  # it has been sent past the backlog since, or has ended
        now, self._is_parked = clock.now(), False
        if outcome is not OPENED and outcome is not ROOM:
            return self._on_failure(outcome)
        if self.state is WAITING and self.error is None:  # the time so far was not Redis's
            is_first = outcome is OPENED and not self._serial
            self._allow_for_answer(now, timing.FIRST_ANSWER if is_first else timing.LATER_ANSWER)
        if self.state is not LOST:
            self._send(now, self._urgency)

    def on_link_closed(self, error: Exception) -> None:
        """Pushes may have been lost, and a holder needs a connection to count as alive."""
        if self._line is not None:
            self._line.is_cut_off = True
            if not self._line.is_led_by(self):
                return  # the first gets through for all
        if not self._is_busy and (self.state is WAITING or self.state is HELD):
            self._on_failure(error)

    def _on_failure(self, error: Exception) -> None:
        now, state, terms = clock.now(), self.state, self.terms
        self._is_busy = False
        if self.error is None:  # longer than this unnoticed, and it was our own loop that stood
            self._outage_since = max(self._outage_since, now - terms.patience)
        if self.loss is None:
            self.error = error
        self._failures += 1
        redirect = redirect_of(error, "ASK")
        self._redirected = redirect.address if redirect else None
        if isinstance(error, HeldBack) or is_migrating(error):
            self._outage_since = inf  # Redis is there, so this is no outage
        is_unsent = isinstance(error, Unreachable | HeldBack)
        if state is WAITING and (not may_pass(error) or (is_unsent and now >= self._wait_until)):
            return self._give_up(now)
        if state is LEAVING and not may_pass(error):
            return self._stop_trying()
        self._send_at = timing.round_up(now, terms.retry)
        if isinstance(error, HeldBack):
            self._send_at = timing.round_up(error.until, timing.ALARM_GRID)
        elif state is HELD and is_unsent and now >= self._session.next_redial:
            # One holder hurries for all: see inequality 4 of `timing`.
            self._send_at = min(self._send_at, now + timing.HOLDER_REDIAL)
            self._session.next_redial = self._send_at
        elif self._failures <= _HASTY_RETRIES and not is_unsent and state is not LOST:
            self._send(now, NEXT if state is WAITING else NOW)
        self.plan(now)

    # Time

    def plan(self, now: float) -> None:
        """Have the watchdog tick it when it next has something to do."""
        self._keys = None
        if self._session.claims.get(self.token) is not self:
            return
        when = self._next_tick_of_wait(now) if self.state is WAITING else self._state_ends_at()
        if self._send_at < when and not self._is_busy and self.state is not LOST:
            when = self._send_at
        self._session.watchdog.schedule(self, when)

    def _state_ends_at(self) -> float:
        if self.state is HELD:
            return self.trusted_until()
        return self._settle_at if self.state is LEAVING and not self.settled else self._forget_at

    def tick(self, now: float) -> None:
        if self.standby_release:
            return self._yield_to_standby()
        state = self.state
        if state is WAITING:
            self._tick_wait(now)
        elif now >= self._state_ends_at():
            self.lose() if state is HELD else self._on_overdue()
        is_active = self.state is state and self._session.claims.get(self.token) is self
        if now >= self._send_at and not self._is_busy and is_active and state is not LOST:
            self._send(now)
        self.plan(now)

    # What the layers above provide

    @abstractmethod
    def _send_acquire(self, link: Link, now: float) -> None: ...
    @abstractmethod
    def _send_extend(self, link: Link, now: float) -> None: ...
    @abstractmethod
    def _send_release(self, link: Link, now: float) -> None: ...
    @abstractmethod
    def _allow_for_answer(self, now: float, seconds: float) -> None: ...
    @abstractmethod
    def _next_tick_of_wait(self, now: float) -> float: ...
    @abstractmethod
    def _tick_wait(self, now: float) -> None: ...
    @abstractmethod
    def _give_up(self, now: float) -> None: ...
    @abstractmethod
    def _leave_line(self) -> None: ...
    @abstractmethod
    def _stop_depending(self) -> None: ...
    @abstractmethod
    def _stop_trying(self) -> None: ...
    @abstractmethod
    def _on_overdue(self) -> None: ...
    @abstractmethod
    def _yield_to_standby(self) -> None: ...

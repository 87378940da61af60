"""LEAVING: a claim releases, withdraws or detaches.

Its caller waits only until it has settled. The claim itself goes on trying for as long as Redis
may have it, and is then forgotten.
"""

from math import inf
from typing import Any

from ..._core import clock, timing
from ..._core.errors import shorten
from ..._core.hold import LEAVING, LOST, WAITING
from ..._core.telemetry import log
from .. import protocol
from ..transport.failures import NO_ANSWER, Broken, describe, is_migrating
from ..transport.link import NEXT, NOW, Link
from .base import BaseClaim, loss_of


class LeavingClaim(BaseClaim):
    __slots__ = ()

    def leave(self, used: bool, within: float) -> None:
        if self.standby_release:
            return self._yield_to_standby()
        now = clock.now()
        if self.state is not LEAVING:
            if self._may_be_stored and self.loop.is_closed():
                return self.leave_without_loop()
            if self.state is WAITING:
                self._ticket = b""  # one that was not resumed stays good
            self._begin_leaving(used, now)
            if not self._may_be_stored:
                return self._forget()
            self._send(now, NOW if self.fence else NEXT)
        elif self._detach_for:
            return self._abort_detach()
        if self.settled:
            return
        if not within:
            self._settle()
            self.plan(now)
        elif now + within < self._settle_at:
            self._settle_at = now + within
            if within < timing.PLANNED_WITHIN or self not in self._session.unplanned:
                self.plan(now)

    def _begin_leaving(self, used: bool, now: float) -> None:
        self._trusted_was = self.trusted_until() if self.standby_deadline else self._deadline
        self._is_used, self.state, self._deadline = used, LEAVING, 0.0
        self._settle_at = self._send_at = inf
        self._forget_at = now + self.terms.longest + timing.RELEASE_WAIT
        self._failures, self._is_resent = 0, False
        if self._line is not None:
            self._leave_line()
        if self._confirmation is not None:
            self._stop_depending()
        self._session.claims[self.token] = self

    def hurry(self) -> None:
        """The store is closing, so stop retrying a release soon."""
        now = clock.now()
        self._forget_at = min(self._forget_at, now + timing.RELEASE_WAIT)
        self.plan(now)

    def _send_release(self, link: Link, now: float) -> None:
        keys, token, ticket = self._keys or self._find_keys(), self.token, self._ticket
        self.link, patience = link, self.terms.patience
        if self._detach_for:
            request = protocol.detach_request(keys, token, self.fence, ticket, self._detach_for)
            return link.post(request, self._on_detach, patience, self._redirected)
        fence = self.fence if self._is_used else 0
        is_alone = fence > 0 and self._is_plain and not (self._place or ticket)
        request = protocol.release_request(keys, token, fence, is_alone, ticket)
        link.post(request, self._on_release, patience, self._redirected)

    def _on_release(self, reply: Any) -> None:
        if type(reply) is list:
            assert self.link is not None
            reply, *pushes = reply
            for push in pushes:
                if (original := self._standing_in_for) is None:
                    self._session.on_push(self.link, push)
                else:
                    original.forward_push(self.link, push)
        if not self._may_be_stored:
            return
        if reply != protocol.RELEASED:
            if type(reply) is not bytes:
                self._is_resent |= isinstance(reply, Broken) or is_migrating(reply)
                return self._on_failure(reply)
            # The key may be gone because an earlier send worked, or only since the work ended.
            may_be_gone = self._is_resent or clock.now() >= self._trusted_was
            if self._is_used and self.loss is None and not (reply == protocol.GONE and may_be_gone):
                self.loss, self.error = loss_of(reply), None
        self._may_be_stored = False
        self._forget()

    def _on_overdue(self) -> None:
        if self.state is LOST or self.settled:
            self._forget()
        elif self._detach_for:
            self._abort_detach()
        else:
            self._settle()

    def _stop_trying(self) -> None:
        self._abort_detach() if self._detach_for else self._forget()

    def _settle(self) -> None:
        self.settled = True
        if self._may_be_stored and self._is_used and self.loss is None:
            problem = describe(self.error or TimeoutError(NO_ANSWER))
            name = shorten(self.name)
            log.warning("lock %r is not released yet, and will be or expire: %s", name, problem)
        self._changed()

    def _forget(self) -> None:
        self._is_parked = False
        if self.state is LEAVING:
            if not self.settled:
                self._settle()
            self._may_be_stored = False
        self._session.forget(self)

    # Detaching

    def detach(self, ticket: bytes, ttl: float) -> None:
        """Leave, with the name kept under `ticket`. Once it has settled, `detached` says if so."""
        now = clock.now()
        self._begin_leaving(True, now)
        self._ticket, self._detach_for = ticket, ttl
        self._settle_at = now + timing.CALL_TIMEOUT + self.terms.patience
        self._forget_at = max(self._forget_at, self._settle_at + ttl)
        self._send(now)
        self.plan(now)

    def _on_detach(self, reply: Any) -> None:
        if not self._detach_for:
            return
        if type(reply) is not bytes:
            self._on_failure(reply)
        elif reply == protocol.DETACHED:
            # The exit writes `standby_release` and then reads this, so one sees the other.
            self.detached = True
            if self.standby_release:
                self.detached = False
                return self._yield_to_standby()
            self._may_be_stored, self._detach_for = False, 0.0
            self._forget()
        else:
            self.loss, self.error = loss_of(reply), None
            self._abort_detach()

    def _abort_detach(self) -> None:
        """Nobody will get the ticket, so release whichever of it and the token Redis has."""
        now = clock.now()
        self.failure = self.error or TimeoutError(NO_ANSWER)
        self._detach_for, self._is_resent = 0.0, True
        self.settled = True  # and its caller is told why, so there is nothing to log
        self._send(now)
        self._changed()
        self.plan(now)

    def withdraw_ticket(self) -> None:
        """The caller of `detach` was cancelled, and so never got it."""
        if self.detached:
            self.detached, self._may_be_stored = False, True
            self._session.claims[self.token] = self
        if self._may_be_stored:
            self._abort_detach()

"""Gives a name back, or withdraws a waiter.

Its callers wait for RELEASE_WAIT at most. The release itself goes on trying for as long as Redis
may have the claim.
"""

from math import inf
from typing import Any

from ..._core import clock, timing
from ..._core.errors import Loss, shorten
from ..._core.hold import Leaving
from ..._core.telemetry import log
from ..._core.terms import Terms
from .. import protocol
from ..epoch.visit import Visit
from ..holder import Holder, loss_of
from ..session import Errand, Phase, Session
from ..transport.failures import NO_ANSWER, Broken, describe, is_migrating, may_pass
from ..transport.link import NEXT, NOW, Link


def take_pushes(session: Session, link: Link[Visit], reply: list[bytes]) -> bytes:
    """A release's reply carries the pushes for its own process. Returns what it says itself."""
    for push in reply[1:]:
        session.on_push(link, push)
    return reply[0]


class Release(Errand):
    __slots__ = (
        "_fence", "_give_up_at", "_holder", "_is_alone", "_leaving", "_name", "_over_at",
        "_ticket", "_token",
    )  # fmt: skip

    def __init__(
        self,
        session: Session,
        name: str,
        token: bytes,
        terms: Terms,
        leaving: Leaving,
        used: Holder | None = None,
        ticket: bytes = b"",
    ) -> None:
        """`used` is the holder, if work ran under it. Only that starts `min_hold`, and only that
        can turn out to have been lost. `ticket` is another token that Redis may have it under."""
        super().__init__(session, terms)
        self._name, self._token, self._ticket = name, token, ticket
        self._leaving = leaving
        self._holder = used  # None too once a 'gone' would prove nothing
        self._fence = 0 if used is None else used.agreed_fence or used.fence
        self._is_alone = used is not None and used.is_alone and not (used.is_with_renewer or ticket)
        now = clock.now()
        self._over_at = now + timing.RELEASE_WAIT
        self._give_up_at = self._over_at + terms.longest

    def start(self) -> None:
        self.session.errands[self] = None
        self.session.plan_later(self)
        self._send(clock.now())

    def continue_on(self, link: Link[Visit], sent_at: float) -> None:
        """Start where a short cut has got to: its request is out, and has had no answer."""
        self._over_at = sent_at + timing.RELEASE_WAIT
        self.session.errands[self] = None
        self.phase, self.link = Phase.ASKING, link

    def take_over(self, session: Session) -> None:
        """Try again in `session`, because this one's event loop has closed."""
        release = Release(session, self._name, self._token, self.terms, self._leaving)
        release._fence, release._ticket = self._fence, self._ticket
        release.start()
        release.hurry()

    def hurry(self) -> None:
        self._give_up_at = min(self._give_up_at, clock.now() + timing.RELEASE_WAIT)
        self.plan(clock.now())

    def _send(self, now: float) -> None:
        session, keys = self.session, protocol.keys_of(self.session.prefix, self._name)
        self.phase = Phase.PARKED
        link = self.link = session.router.route(keys.lock, self, NOW if self._fence else NEXT, now)
        if link is not None:
            self.phase = Phase.ASKING
            request = protocol.release_request(
                keys, self._token, self._fence, self._is_alone, self._ticket, link.client
            )
            recent = now, self._name, self._token, self._fence, self._ticket
            session.recent_releases.append(recent)
            link.post(request, self.on_reply, self.terms.patience)

    def on_reply(self, reply: Any) -> None:
        link = self.link
        assert link is not None
        if type(reply) is list:
            reply = take_pushes(self.session, link, reply)
        if self.phase is not Phase.ASKING:
            return
        holder = self._holder
        if type(reply) is not bytes:
            if isinstance(reply, Broken) or is_migrating(reply):
                self._holder = None  # the request may have worked
            self.on_failure(reply)
        elif reply == protocol.RELEASED or holder is None:
            self._end(None)
        elif reply == protocol.REVOKED:
            self._end(loss_of(reply))
        elif clock.now() >= holder.deadline or link.visit.epoch.id != holder.visit.epoch.id:
            self._end(None)  # it expired after the work, or a new primary did not have it yet
        else:
            self.phase = Phase.CHECKING  # a flush that we have yet to hear of is no loss either
            link.visit.after_look(lambda failure: self._end(None if failure else loss_of(reply)))

    def on_failure(self, error: Exception) -> None:
        if may_pass(error):
            self._retry(error)
        else:
            self.error = error
            self._stop_waiting()
            self._end(None)

    def _end(self, loss: Loss | None) -> None:
        self.phase, self._holder = Phase.ENDED, None
        self._leaving.finish(loss, self.session.loop)
        self.session.forget(self)

    def _stop_waiting(self) -> None:
        self._over_at = inf
        if self._fence and not self._leaving.is_over:
            error = self.error or TimeoutError(NO_ANSWER)
            if not self.session.site.reports.count(error, "releases were delayed"):
                problem = "lock %r is not released yet, and will be or expire: %s"
                log.warning(problem, shorten(self._name), describe(error))
        self._leaving.finish(None, self.session.loop)

    def _next_tick(self, now: float) -> float:
        return min(self._over_at, self._give_up_at)

    def _on_time(self, now: float) -> None:
        if now >= min(self._over_at, self._give_up_at):
            self._stop_waiting()
        if now >= self._give_up_at:
            self._end(None)

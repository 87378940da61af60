"""Short cuts for the two requests that are most of the traffic: an acquire that is granted at once,
and a release that works. They spare an uncontended lock most of the calls of those two.

A short cut sends the same request as the state machine that it stands for, and handles only the
one answer that it expects. For anything else it *unfolds*: it makes that state machine, in the
phase where its request is out, and passes everything on to it. That happens at any other answer, at
its second heartbeat, and whenever the session needs to see all its errands. So a short cut has no
timer, no retry and no failure of its own.
"""

from asyncio import Future
from typing import Any

from ..._core import clock, timing
from ..._core.hold import Leaving
from ..._core.terms import Terms
from .. import protocol
from ..epoch import rules
from ..epoch.visit import Visit
from ..holder import Holder, Home
from ..session import Session
from ..transport.link import Link
from .release import Release, take_pushes
from .wait_limit import WaitLimit
from .waiter import Waiter


class FirstTry:
    """When `ended` resolves, it has a `holder`, or else a `waiter` that says how it ended."""

    __slots__ = (
        "_started", "ended", "holder", "home", "is_backed", "is_plain", "key", "link", "name",
        "sent_at", "session", "stray_looks", "task_name", "terms", "token", "waiter",
    )  # fmt: skip

    def __init__(
        self, home: Home, session: Session, name: str, terms: Terms, task_name: str, started: float
    ) -> None:
        self.home, self.session, self.name = home, session, name
        self.terms, self.task_name, self._started = terms, task_name, started
        self.holder: Holder | None = None
        self.waiter: Waiter | None = None

    def send(self) -> bool:
        """False if anything stands in the way, which only a waiter can deal with."""
        session, terms, now = self.session, self.terms, clock.now()
        keys = protocol.keys_of(session.prefix, self.name)
        key = self.key = keys.lock
        link = None if key in session.lines else session.router.link_with_room(key, now)
        if link is None or link.acknowledgements:
            return False
        visit = link.visit
        if visit.refusal or visit.gate.pause_for(terms.full_ttl, key, now):
            return False
        visit.before_acquire(terms, now)
        parts = protocol.record_parts(terms, link.client, session.origin, visit.may_evict)
        token = next(session.tokens)
        how = protocol.TRY if now >= self._started + terms.wait else protocol.QUEUE
        request = protocol.acquire_request(keys, token, parts, self.task_name, how, 1, 0, 0, b"")
        link.post(request, self._on_reply, terms.patience, True)
        # No reply is read before this returns, so the rest is done while Redis works.
        self.link, self.sent_at, self.stray_looks = link, now, session.stray_looks
        self.token, self.is_backed, self.is_plain = token, visit.may_evict, parts.is_plain
        self.ended: Future[None] = Future(loop=session.loop)
        session.short_cuts[self] = None
        return True

    def _on_reply(self, reply: Any) -> None:
        if isinstance(reply, Exception):
            self.unfold().on_answer(reply)
        else:
            self.link.visit.unread.append((self, reply))

    def on_answer(self, reply: Any) -> None:
        session, visit, now = self.session, self.link.visit, clock.now()
        is_prompt = type(reply) is int and now < self.sent_at + timing.PLANNED_WITHIN
        if not (is_prompt and self.waiter is None and rules.is_fresh(visit.vouched_at, now)):
            return self.unfold().on_answer(reply)
        holder = self.holder = Holder(self, reply, now, self.is_backed, self.is_plain)
        holder.take_life(self.sent_at, self.terms.ttl, visit)
        session.site.on_granted(holder)
        del session.short_cuts[self]
        if not self.ended.done():
            self.ended.set_result(None)

    def unfold(self) -> Waiter:
        if self.waiter is None:
            session, terms, started, now = self.session, self.terms, self._started, clock.now()
            answer_by = timing.first_answer_by(started, now)
            limit = WaitLimit(session, now, started + terms.wait, answer_by)
            self.waiter = Waiter(self.home, session, self.name, terms, self.task_name, limit)
            self.waiter.continue_from(self)
            session.on_unfolded(self, self.waiter)
        return self.waiter

    def withdraw(self) -> Leaving:
        if self.holder is not None:
            return self.holder.leave(False, self.session.loop)
        return self.unfold().withdraw()


class PlainRelease:
    """Releases a holder that was used, on the link that granted it."""

    __slots__ = ("_holder", "_leaving", "_link", "_release", "_sent_at", "_session")

    def __init__(
        self, session: Session, link: Link[Visit], holder: Holder, leaving: Leaving
    ) -> None:
        self._session, self._link, self._holder, self._leaving = session, link, holder, leaving
        self._release: Release | None = None
        self._sent_at = now = clock.now()
        name, token, fence = holder.name, holder.token, holder.agreed_fence or holder.fence
        keys = protocol.keys_of(session.prefix, name)
        request = protocol.release_request(keys, token, fence, holder.is_alone, b"", link.client)
        session.short_cuts[self] = None
        link.post(request, self._on_reply, holder.terms.patience)
        session.recent_releases.append((now, name, token, fence, b""))

    def _on_reply(self, reply: Any) -> None:
        if type(reply) is list:
            # Pushes mean that the name is passing to a waiter of this loop, and the whole queue now
            # waits for that task. So the task that has released is told one pass of the loop later.
            # Its further work then overlaps the new holder's round trip, and does not delay it.
            outcome = take_pushes(self._session, self._link, reply)
            self._session.loop.call_soon(self._on_reply, outcome)
        elif reply == protocol.RELEASED and self._release is None:
            del self._session.short_cuts[self]
            self._leaving.finish(None, self._session.loop)
        else:
            self.unfold().on_reply(reply)

    def unfold(self) -> Release:
        if self._release is None:
            session, holder = self._session, self._holder
            self._release = Release(
                session, holder.name, holder.token, holder.terms, self._leaving, holder
            )
            self._release.continue_on(self._link, self._sent_at)
            session.on_unfolded(self, self._release)
        return self._release

"""Keeps one holder: renews it, moves it to a new primary, and finds its loss.

It runs on the background thread, so it goes on while the holder's event loop is blocked, stopped or
closed. Its deadline is a local timer, which waits on no I/O.

Redis's answer to a renewal moves the deadline only as far as the visit vouches for the primary, and
each later confirmation moves it further. If the link leads to another epoch than the holder's, the
holder moves there, provided that `rules` allow it: by a plain renewal if the new primary has its
claim, and otherwise by a reclaim. So 'gone' is a loss only once a look has shown that the epoch is
still the holder's own.

A holder that may not move keeps its deadline. It still writes its claim to a primary that may have
only the short grace period, since a store on that machine would be let in before the deadline.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from math import inf
from typing import Any

from ..._core import clock, telemetry, timing
from ..._core.hold import Leaving
from .. import protocol
from ..epoch.visit import Visit
from ..holder import GONE, Holder, loss_of
from ..packing import pack_command
from ..session import Errand, Phase, Session
from ..transport.failures import Unconfirmed, Unreachable, redirect_of
from ..transport.link import NOW, Link
from ..transport.stream import Address
from ..transport.wire import ignore
from .release import Release

_TOO_LATE_TO_MOVE = "Redis has a new primary, and the old one could still grant the lock to another"
_HAS_HAD_GRANT = "Redis has a new primary, which may have granted the lock to another"
_NO_CONNECTION = "there was no answer to a new connection"


class Renewal(Errand):
    __slots__ = (
        "_answering", "_askers", "_carrier", "_forget_at", "_holder", "_importer", "_sent_at",
        "_sent_fence", "_silent_at",
    )  # fmt: skip

    def __init__(self, session: Session, holder: Holder) -> None:
        super().__init__(session, holder.terms)
        self._holder = holder
        self._importer: Address | None = None  # where an ASK has sent the next request
        self._carrier: Link[Any] | None = None  # the link that took the last request
        self._sent_at, self._sent_fence = 0.0, 0
        self._forget_at = inf
        self._silent_at = inf  # when its wait for a connection begins to count as a failure
        # Those who wait in `extend`: for the next request, and for the one that is out.
        self._askers: tuple[Callable[[], object], ...] = ()
        self._answering: tuple[Callable[[], object], ...] = ()

    def start(self) -> None:
        self.session.errands[self] = None
        self._send(now := clock.now())
        self.plan(now)

    def extend(self, on_done: Callable[[], object]) -> None:
        """Renew now, with `max_hold` counted afresh. Calls back after that, or at the end."""
        holder, now = self._holder, clock.now()
        if now >= holder.trusted_until():
            on_done()
            return
        if holder.terms.max_hold < inf:
            max_hold = now - holder.held_since + holder.terms.max_hold
            self.terms = replace(self.terms, max_hold=max_hold)
        self._askers += (on_done,)
        if self.phase is Phase.RESTING:
            self._send(now)

    # Requests

    def _send(self, now: float) -> None:
        """Decide what to do now: wait for a link, rest, renew, or stay behind in the old epoch.

        Every event comes back here, so the choice depends on the holder and the link alone. A move
        to a new epoch begins as a plain renewal, and becomes a reclaim if that finds no claim.
        A request sets no timer, since `start` and each tick leave one that is before the deadline.
        """
        holder, session = self._holder, self.session
        self.phase, self._send_at = Phase.PARKED, inf
        if (link := session.router.route(holder.key, self, NOW, now)) is None:
            self._silent_at = timing.round_up(now + self.terms.patience, self.terms.retry)
            return self.plan(now)
        visit = self._attach(link)
        self.phase, self._silent_at = Phase.RESTING, inf
        if now >= holder.trusted_until():
            return
        is_moving = visit.epoch.id != holder.visit.epoch.id
        is_due = now >= timing.renew_at(holder.renewed_at, self.terms.ttl) or self._askers
        visit.before_renewal(self.terms, now)
        if holder.owner is None:  # a grant that no caller has received is never renewed
            self._rest(timing.ALARM_GRID)
        elif not (is_due or is_moving or self._has_news(visit) or not visit.serves(holder.key)):
            self._rest_until_due(link)
        elif self._may_rest_on(visit) or visit.may_open_under(holder.visit):
            self._send_extend(link, now)
        else:
            self._stay_behind(now)

    def _may_rest_on(self, visit: Visit) -> bool:
        """Whether this visit is of the holder's epoch, or of one that it may move to."""
        holder = self._holder
        return visit.epoch.id == holder.visit.epoch.id or visit.may_take_over(
            holder.visit, holder.renewed_until, holder.vouched_at, self.terms.ttl
        )

    def _stay_behind(self, now: float) -> None:
        """Until the next try, since a confirmation may yet allow the move."""
        self._holder.failure = Unconfirmed(_TOO_LATE_TO_MOVE)
        self._rest_until(timing.round_up(now, self.terms.retry))

    def _has_news(self, visit: Visit) -> bool:
        """Whether the record in Redis lacks a backup that it needs, or a fence that was agreed."""
        holder = self._holder
        lacks_fence = (
            self._sent_fence != holder.agreed_fence and holder.fence != holder.agreed_fence
        )
        return lacks_fence or (visit.may_evict and not holder.is_backed)

    def _attach(self, link: Link[Visit]) -> Visit:
        if link is not self.link:
            self._detach()
            self.link = link
            link.visit.dependents[self] = None
        return link.visit

    def _detach(self) -> None:
        if self.link is not None:
            self.link.visit.dependents.pop(self, None)

    def _send_extend(self, link: Link[Visit], now: float) -> None:
        holder, session = self._holder, self.session
        carrier: Link[Any] | None = link
        if self._importer is not None:
            self.phase = Phase.PARKED
            if not (carrier := session.router.route_to_importer(holder.key, self._importer, self)):
                return
            carrier.wire.send(pack_command((b"ASKING",)), ignore, self.terms.patience)
        assert carrier is not None
        holder.is_backed |= link.visit.may_evict
        fence, agreed = holder.fence, holder.agreed_fence
        adopts = agreed not in (0, fence)
        held_for: float | None = None
        if holder.owner is None or not holder.owner.is_handed_out:
            held_for = 0  # Until a caller has the whole of a group, its limits have not begun.
        elif self._askers or link.visit.epoch.id != holder.visit.epoch.id:
            # A new max_hold counts from our date, and an inherited claim has another clock's.
            held_for = self._held_for(now)
        keys = protocol.extend_keys(session.prefix, holder.name, holder.is_backed, adopts)
        terms, adopt = self._stored_terms(link), agreed if adopts else 0
        request = protocol.extend_request(keys, holder.token, fence, terms, adopt, held_for)
        self._post(carrier, request, self._on_extended, now, agreed)

    def _send_reclaim(self, link: Link[Visit], now: float) -> None:
        holder, agreed = self._holder, self._holder.agreed_fence
        request = protocol.reclaim_request(
            protocol.keys_of(self.session.prefix, holder.name),
            holder.token,
            agreed or holder.fence,
            self._stored_terms(link),
            link.visit.reclaim_before(holder.key),
            self._held_for(now),
        )
        was_open = bool(link.visit.epoch.opened)
        self._post(link, request, lambda reply: self._on_reclaimed(reply, was_open), now, agreed)

    def _held_for(self, now: float) -> float:
        """For how long its limits have been running, as a new primary is told. A deadline never
        moves back, so this always leaves enough of max_hold for the deadline and its margin."""
        holder = self._holder
        needed = holder.deadline + self.terms.margin - now
        return max(min(now - holder.held_since, self.terms.max_hold - needed), 0)

    def _stored_terms(self, link: Link[Visit]) -> bytes:
        """They name our client, whose connection shows whether the holder's process is there."""
        holder, origin = self._holder, self.session.origin
        parts = protocol.record_parts(self.terms, link.client, origin, holder.is_backed)
        return parts.around(holder.task_name)

    def _post(
        self,
        carrier: Link[Any],
        request: protocol.Request,
        callback: Callable[[Any], None],
        now: float,
        agreed_fence: int,
    ) -> None:
        self.phase, self._importer, self._carrier = Phase.ASKING, None, carrier
        self._sent_at, self._sent_fence = now, agreed_fence
        self._answering, self._askers = self._answering + self._askers, ()
        carrier.post(request, callback, self.terms.patience)

    # Replies

    def _on_extended(self, reply: Any) -> None:
        holder, link, now = self._holder, self.link, clock.now()
        assert link is not None
        if self.phase is not Phase.ASKING:
            return
        if reply != protocol.GONE or now >= holder.trusted_until():
            self._on_answer(reply)
        elif self._sent_fence != holder.agreed_fence:  # its fence was changed under the request
            self._send(now)
        elif link.visit.epoch.id != holder.visit.epoch.id and not link.closed:
            self._send_reclaim(link, now)
        else:
            self._check(link.visit.after_look, lambda: holder.lose(GONE))

    def _on_reclaimed(self, reply: Any, was_open: bool) -> None:
        holder, link = self._holder, self.link
        assert link is not None
        if holder.leaving is not None and (type(reply) is int or isinstance(reply, Exception)):
            # The holder's own release took another connection, and may have come first.
            Release(self.session, holder.name, holder.token, self.terms, Leaving(), holder).start()
        if self.phase is not Phase.ASKING:
            return
        if reply == protocol.UNBACKED:
            holder.is_backed = True
            self._send(clock.now())
        elif reply != protocol.AGAIN:
            self._on_answer(reply)
        elif was_open:
            self._on_answer(protocol.GONE)
        else:  # the grant may be a stray one, which a newer reading of the record will show
            holder.failure = Unconfirmed(_HAS_HAD_GRANT)
            self._check(link.visit.after_look, lambda: self._rest(timing.HOLDER_REDIAL / 5))

    def _on_answer(self, reply: Any) -> None:
        holder, carrier = self._holder, self._carrier
        assert carrier is not None
        if type(reply) is bytes:
            if clock.now() < holder.trusted_until():
                holder.failure = None
                holder.lose(loss_of(reply))
            self._rest_until(inf)
        elif type(reply) is not int:
            self.on_failure(reply)
        elif (acknowledgements := carrier.acknowledgements) is None:
            self._take_life(reply / 1000)
        else:
            self._check(
                lambda callback: acknowledgements.after(callback, self.terms.patience),
                lambda: self._take_life(reply / 1000),
            )

    def _check(
        self, ask: Callable[[Callable[[Exception | None], None]], None], then: Callable[[], None]
    ) -> None:
        """Have `ask` check something with Redis, and go on only if that works."""

        def on_outcome(failure: Exception | None) -> None:
            if self.phase is Phase.CHECKING and failure is not None:
                self.on_failure(failure)
            elif self.phase is Phase.CHECKING:
                self.phase = Phase.RESTING
                then()
                self.plan(clock.now())

        self.phase = Phase.CHECKING
        if self.link is not None and self.link.closed:
            on_outcome(Unreachable("the connection to Redis was closed"))
        else:
            ask(on_outcome)

    def _take_life(self, life: float) -> None:
        holder, link, now = self._holder, self.link, clock.now()
        assert link is not None
        visit = link.visit
        if not self._may_rest_on(visit):
            return self._stay_behind(now)
        if visit.epoch.id != holder.visit.epoch.id and visit.vouched_at < holder.vouched_at:
            # The move waits until the new roster covers the deadline that the holder brings along.
            by = holder.vouched_at + timing.FRESH_FOR + timing.ALARM_GRID
            vouching = partial(visit.after_vouching, granted_by=by)
            return self._check(vouching, partial(self._take_life, life))
        if now < holder.trusted_until():
            holder.take_life(self._sent_at, life, visit)
            holder.failure = self.error = None
            self._failures = 0
            telemetry.renewed(now - self._sent_at)
            self._answer_askers()
        self._rest(0) if self._askers else self._rest_until_due(link)

    def _rest_until_due(self, link: Link[Visit]) -> None:
        """A renewal that is not resting ignores news of its link and its slot. So it makes sure of
        both here, or it might not follow its name to another primary before that opens."""
        if link.closed:
            self._rest(0)
        elif not link.visit.serves(self._holder.key):
            self._rest(self.terms.retry)
        else:
            self._rest_until(timing.renew_at(self._holder.renewed_at, self.terms.ttl))

    def _rest(self, pause: float) -> None:
        self._rest_until(clock.now() + pause)

    def _rest_until(self, time: float) -> None:
        self.phase, self._send_at = Phase.RESTING, time
        self.plan(clock.now())

    def _answer_askers(self) -> None:
        answering, self._answering = self._answering, ()
        for on_done in answering:
            on_done()

    def on_vouched(self, visit: Visit) -> None:
        holder = self._holder
        if visit.epoch.id == holder.visit.epoch.id and clock.now() < holder.trusted_until():
            holder.take_vouching(visit)

    def on_slots_changed(self, visit: Visit) -> None:
        """A holder follows its slot at once, which a renewal's MOVED tells it how to do. If it
        waited for its next renewal, the new node could fail over and open without it."""
        if self.phase is Phase.RESTING and not visit.serves(self._holder.key):
            self._send(clock.now())

    # Failures

    def on_failure(self, error: Exception) -> None:
        session, now, redirect = self.session, clock.now(), redirect_of(error, "ASK")
        self._importer = redirect and redirect.address  # One that has failed is not tried again.
        if self._holder.trusted_until():
            self._holder.failure = error
        self._askers, self._answering = self._answering + self._askers, ()
        self._retry(error)
        if isinstance(error, Unreachable) and now >= session.next_redial:
            # One holder hurries for all, so that they are back within a local grace period.
            session.next_redial = self._send_at = min(self._send_at, now + timing.HOLDER_REDIAL)
            self.plan(now)

    def on_link_closed(self, error: Exception) -> None:
        if self.phase is Phase.RESTING:
            self.on_failure(error)

    def on_link_ready(self) -> None:
        if self.phase is Phase.RESTING and self.error is not None:
            self._send(clock.now())

    # Time

    def _next_tick(self, now: float) -> float:
        if self._forget_at < inf:
            return self._forget_at
        # Leases have deadlines of their own, and a timer for each would cost more than its renewal.
        # So it first wakes a little early, on a grid that they share.
        deadline, step = self._holder.trusted_until(), self.terms.margin
        early = deadline // step * step
        return min(early if early > now else deadline, self._silent_at)

    def _on_time(self, now: float) -> None:
        holder = self._holder
        if now < holder.trusted_until():
            if now >= self._silent_at:  # The dial goes on, but a loss will now name its cause.
                self._silent_at = inf
                holder.failure = holder.failure or TimeoutError(_NO_CONNECTION)
            return
        if holder.loss is None and holder.leaving is None and (error := holder.failure):
            self.session.site.reports.count(error, "leases were lost")
        holder.lose()
        self._askers, self._answering = (), self._answering + self._askers
        self._answer_askers()
        # A lost holder's key may live on, and stall_grace counts on our staying connected.
        self._forget_at, self._send_at = min(self._forget_at, now + self.terms.longest), inf
        if holder.leaving is not None or now >= self._forget_at:
            self.phase = Phase.ENDED
            self._detach()
            self.session.site.holders.pop(holder.token, None)
            self.session.renewals.pop(holder, None)
            self.session.forget(self)

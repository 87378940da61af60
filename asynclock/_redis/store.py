"""The back end of a Store. It is a handle on a site, which has the connections.

All that is a store's own is which leases came through it, and on which event loops it is closed.
"""

import asyncio
from asyncio import AbstractEventLoop, get_running_loop
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from functools import partial
from math import inf
from typing import Any, TypeVar
from weakref import WeakSet

from .._core import clock, forks, timing
from .._core.backend import Backend
from .._core.errors import LockLost, LockUnavailable, Loss, LossKind
from .._core.hold import Hold, Leaving
from .._core.snapshot import Snapshot
from .._core.terms import Terms
from . import protocol, reading, renewer
from .claims.release import Release
from .claims.short_cuts import FirstTry, PlainRelease
from .claims.wait_limit import WaitLimit
from .claims.waiter import Waiter
from .holder import Holder, loss_of
from .outcomes import failure_of, refusal_of
from .session import Session
from .site import site_of
from .transport.failures import Refused, Unreachable, has_code, may_pass
from .transport.link import Stage
from .transport.settings import Settings
from .transport.stream import Deployment

T = TypeVar("T")

PROBE = "readiness probe"
CLOSED = Loss(LossKind.closed, "its store was closed")

_READY = Stage.READY  # looking a member up on its Enum is slow, and this is on the hot path
_NO_THREAD = "the thread that renews leases cannot start"


class StoreBackend(Backend):
    has_queue = True

    def __init__(self, deployment: Deployment, settings: Settings) -> None:
        self.prefix = settings.prefix
        self.identity = (deployment.server, deployment.database, settings.prefix)
        self.longest_ttl = settings.restart_grace or inf
        self.site = site_of(deployment, settings)
        self._closed_on: WeakSet[AbstractEventLoop] | None = None

    def session_for(self, name: str, loop: AbstractEventLoop | None = None) -> Session:
        """Every call begins here."""
        forks.check()
        session = self.site.session(loop)
        if self._closed_on is not None and session.loop in self._closed_on:
            raise failure_of(name, Refused(CLOSED.reason))
        return session

    def may_recover(self, error: LockUnavailable) -> bool:
        """Whether a caller that rides out outages should try again."""
        cause = error.__cause__
        return not isinstance(cause, Exception) or may_pass(cause) or has_code(cause, "OOM")

    # Acquiring

    def start_waiter(
        self,
        session: Session,
        name: str,
        terms: Terms,
        task_name: str,
        until: float,
        answer_by: float,
        ticket: bytes = b"",
    ) -> Waiter:
        now, site = clock.now(), self.site
        limit = WaitLimit(session, now, until, answer_by)
        waiter = Waiter(self, session, name, terms, task_name, limit, ticket)
        waiter.start(now)
        if not site.is_watched:
            self._have_watched(waiter)
        if terms.ttl < timing.EARLY_RENEWER_TTL and now > site.renewer_asked_at + timing.LINK_TICK:
            site.renewer_asked_at = now  # such a lease would be over before the renewer connected
            renewer.current().run(site, lambda own: own.connect(waiter.key))
        return waiter

    def _have_watched(self, waiter: Waiter) -> None:
        try:
            renewer.current().watch(self.site)
        except RuntimeError as error:
            waiter.refuse(Unreachable(f"{_NO_THREAD}: {error}"))

    def hand_out(self, holder: Holder) -> None:
        """A holder that cannot wait for the renewer's next round passes to it at once."""
        soon = holder.granted_at + timing.PLANNED_WITHIN
        if holder.deadline < soon or timing.renew_at(holder.renewed_at, holder.terms.ttl) < soon:
            keeper, site = renewer.current(), self.site
            keeper.run(site, lambda own: holder in site.young and keeper.keep(own, site, holder))

    async def acquire(
        self,
        name: str,
        terms: Terms,
        task_name: str,
        started: float,
        loop: AbstractEventLoop,
        ticket: bytes = b"",
    ) -> Hold:
        is_overdue = False
        while True:
            session = self.session_for(name, loop)
            first = FirstTry(self, session, name, terms, task_name, started)
            claim: FirstTry | Waiter = first
            # A short cut relies on the heartbeat, and on the renewer's coming round in time.
            is_usual = session.heartbeat.beating and terms.ttl >= timing.EARLY_RENEWER_TTL
            if ticket or not (is_usual and first.send()):
                until = started + terms.wait
                answer_by = timing.first_answer_by(started, clock.now())
                claim = self.start_waiter(session, name, terms, task_name, until, answer_by, ticket)
            elif not self.site.is_watched:  # read only now: see the renewer's invariant
                self._have_watched(first.unfold())
            try:
                await claim.ended
            except asyncio.CancelledError:
                await claim.withdraw().briefly()
                raise
            if (holder := claim.holder) is None:
                waiter = claim if isinstance(claim, Waiter) else claim.unfold()
                if (holder := waiter.holder) is None:
                    raise refusal_of(waiter)
            if clock.now() < holder.trusted_until():
                if holder is not first.holder:
                    self.hand_out(holder)
                return holder
            holder.leave(False, loop)  # lost before this task got to run
            if is_overdue:
                raise LockUnavailable(name, "each grant was lost before this task got to run")
            is_overdue = clock.now() > started + max(terms.wait, timing.FIRST_ANSWER)

    async def resume(self, name: str, terms: Terms, task_name: str, ticket: str) -> Hold:
        secret = protocol.read_ticket(name, protocol.lock_key(self.prefix, name), ticket)
        return await self.acquire(name, terms, task_name, clock.now(), get_running_loop(), secret)

    # What a holder needs

    def release(
        self,
        holder: Holder,
        leaving: Leaving,
        used: bool,
        loop: AbstractEventLoop | None,
        ticket: bytes = b"",
    ) -> None:
        site, link = self.site, holder.visit.link
        site.forget(holder)
        if used and loop is holder.loop and not holder.is_with_renewer and not ticket:
            session = site.sessions[loop]
            if session.heartbeat.beating and link.stage is _READY:
                PlainRelease(session, link, holder, leaving)
                return
        start = partial(_start_release, holder, leaving, used, ticket)
        # Another loop than its own may last only for this call, and could not go on retrying.
        is_at_home = loop is holder.loop and not holder.is_with_renewer
        if loop is not None and (is_at_home or self._is_beside(holder, loop)):
            start(site.session(loop))
        elif not renewer.current().run(site, start):
            leaving.finish()  # with no thread to release it, it expires

    def _is_beside(self, holder: Holder, loop: AbstractEventLoop) -> bool:
        """Whether this loop is connected to the primary where the renewer has the holder."""
        session = self.site.sessions.get(loop)
        link = session.router.ready_link(holder.key) if session else None
        return link is not None and link.visit.epoch.id == holder.visit.epoch.id

    async def _call_beside(self, holder: Holder, ask: Callable[[Session], Awaitable[T]]) -> T:
        """Run `ask` on this loop if that will reach the holder's primary, else in the renewer."""
        loop = get_running_loop()
        if not holder.is_with_renewer or self._is_beside(holder, loop):
            return await ask(self.site.session(loop))
        return await renewer.current().call(self.site, ask)

    async def adopt(self, holder: Holder, fence: int) -> bool:
        holder.agreed_fence = fence
        keys = protocol.extend_keys(self.prefix, holder.name, holder.is_backed, adopts=True)
        request = protocol.extend_request(keys, holder.token, holder.fence, b"", fence, 0)

        async def ask(session: Session) -> bool:
            reply = await session.call(holder.key, request, may_repeat=True)
            return type(reply) is int and await session.is_acknowledged(holder.key)

        if await self._call_beside(holder, ask):
            holder.fence = fence
        return holder.fence == fence

    async def extend(self, holder: Holder) -> None:
        keeper, done = renewer.current(), Leaving()
        if holder.trusted_until() and keeper.run(
            self.site, lambda own: keeper.keep(own, self.site, holder).extend(done.finish)
        ):
            await done.over(get_running_loop())

    async def detach(self, hold: Hold, ttl: float) -> str:
        assert isinstance(hold, Holder)
        ticket, keys = protocol.new_id(), protocol.keys_of(self.prefix, hold.name)
        request = protocol.detach_request(keys, hold.token, hold.fence, ticket, ttl)
        reply = await self.leave_by(hold, request, protocol.DETACHED, ticket)
        assert reply == protocol.DETACHED
        return protocol.ticket_text(hold.key, ticket)

    async def leave_by(
        self, holder: Holder, request: protocol.Request, success: bytes, ticket: bytes = b""
    ) -> Any:
        """End a valid holder with this request, which is safe to repeat, in place of a release.

        Raises LockLost if it was lost first. Whenever this raises, the holder is released, and so
        is `ticket`, which the request may have moved it to.
        """
        if clock.now() >= holder.trusted_until():
            holder.lose()
        if (leaving := holder.leave_by_other_means()) is None:
            kind, reason = holder.loss or holder.why_expired()
            raise LockLost(holder.name, reason, kind)
        self.site.forget(holder)
        reply = None
        try:
            reply = await self._call_beside(holder, lambda at: at.call(holder.key, request, True))
        finally:
            if reply == success:
                leaving.finish()
            else:
                leaving.finish(loss_of(reply) if type(reply) is bytes else None)
                with suppress(RuntimeError):  # its task is being closed, with no loop
                    self.release(holder, Leaving(), False, get_running_loop(), ticket)
        if isinstance(reply, Exception):
            raise failure_of(holder.name, reply)
        if reply != success:
            raise LockLost(holder.name, loss_of(reply).reason, loss_of(reply).kind)
        return reply

    # Other calls

    async def revoke(self, name: str, fence: int | None) -> bool:
        keys = protocol.keys_of(self.prefix, name)
        revocation = protocol.Revocation(keys, fence)
        while not revocation.is_complete:
            session = self.session_for(name)
            reply = await session.call(keys.lock, revocation.request(), fence is not None)
            if isinstance(reply, Exception):
                raise failure_of(name, reply)
            revocation.read_page(reply)
        return revocation.count > 0

    async def ready(self, terms: Terms) -> None:
        """Takes and releases a name of its own on each primary."""
        session = self.session_for(PROBE)
        try:
            slots = list(await session.router.primaries())
        except Exception as error:
            raise failure_of(PROBE, self.site.knowledge.failure(error)) from None
        probes = (probe(self, protocol.name_in_slot(slot, PROBE), terms) for slot in slots)
        # Side by side, so that a cold start waits out the pauses of all primaries together.
        for outcome in await asyncio.gather(*probes, return_exceptions=True):
            if outcome is not None:
                raise outcome

    async def is_held(self, name: str) -> bool:
        inspection = protocol.Inspection(protocol.keys_of(self.prefix, name), with_waiters=False)
        while not (inspection.is_complete or inspection.has_holder):
            await reading.read_page(self.session_for(name), name, inspection)
        return inspection.has_holder

    async def inspect(self, name: str, with_waiters: bool) -> Snapshot:
        inspection = protocol.Inspection(protocol.keys_of(self.prefix, name), with_waiters)
        return await reading.inspect(self.session_for(name), name, inspection)

    async def snapshots(self, pattern: str) -> AsyncIterator[Snapshot]:
        names = sorted(await self.names(pattern))
        async for snapshot in reading.snapshots(self.session_for(pattern), self.prefix, names):
            yield snapshot

    async def names(self, pattern: str) -> set[str]:
        """A lock whose key was evicted is found by its backup, which "*" matches as it is."""
        session, matches = self.session_for(pattern), [protocol.lock_pattern(self.prefix, pattern)]
        if pattern != "*":
            matches.append(protocol.helper_pattern(self.prefix, pattern, b"b"))
        try:
            found = [
                await reading.scan_names(session, self.prefix, match, helpers=match is matches[-1])
                for match in matches
            ]
        except Exception as error:
            raise failure_of(pattern, self.site.knowledge.failure(error)) from None
        return set().union(*found)

    # Closing

    async def aclose(self) -> None:
        """End this store's own claims on this event loop. A running block keeps its key until it
        exits. The connections close too, unless another store is using them."""
        forks.check()
        site, session = self.site, self.site.session()
        loop = session.loop
        self._closed_on = self._closed_on or WeakSet()
        self._closed_on.add(loop)
        session.unfold()
        session.ring_listeners()
        for waiter in list(session.waiters.values()):  # first, or our holders would hand over
            if waiter.home is self:
                waiter.refuse(Refused(CLOSED.reason))
        leavings = []
        for holder in site.holders.copy().values():
            if holder.home is self and holder.loop is loop:
                holder.lose(CLOSED)
                if (owner := holder.owner) is None or not owner.has_bodies:
                    leavings.append(holder.end_with(CLOSED, loop))
        for leaving in leavings:
            await leaving.over(loop)
        if not self._is_used_by_another(session):
            await self._close_connections(session)

    def _is_used_by_another(self, session: Session) -> bool:
        """For a store that has ended its own claims."""
        holders = self.site.holders.copy().values()
        return bool(session.waiters) or any(each.trusted_until() for each in holders)

    async def _close_connections(self, session: Session) -> None:
        site = self.site
        session.unfold()
        if site.is_watched:
            with suppress(TimeoutError, RuntimeError):
                async with asyncio.timeout(timing.RELEASE_WAIT):
                    await renewer.current().call(site, renewer.current().rest)
        for errand in list(session.errands):
            errand.hurry()
        session.close_when_unused()
        limit = clock.now() + 2 * timing.RELEASE_WAIT
        while not self._is_used_by_another(session) and clock.now() < limit:
            if not await session.tasks.still_busy_after(0.1):
                return

    def reopen(self) -> None:
        if self._closed_on is not None:
            self._closed_on.discard(get_running_loop())


def _start_release(
    holder: Holder, leaving: Leaving, used: bool, ticket: bytes, session: Session
) -> None:
    by = holder if used else None
    Release(session, holder.name, holder.token, holder.terms, leaving, by, ticket).start()


async def probe(backend: Backend, name: str, terms: Terms) -> None:
    own_name, loop = f"{name} {protocol.new_id().decode()}", get_running_loop()
    try:
        hold = await backend.acquire(own_name, terms, "", clock.now(), loop)
    except LockUnavailable as error:
        raise LockUnavailable(PROBE, error.reason) from error.__cause__
    await hold.leave(False, loop).over(loop)

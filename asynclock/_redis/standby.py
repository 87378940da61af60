"""Renews the leases of an event loop that is blocked, stopped or closed.

It runs on the background thread, and reads other threads' claims without a lock. That is safe
because it only copies from them, and writes nothing but their `standby_*` fields. The work itself
is done by a stand-in: an ordinary claim with the same token, in a session of the standby's own.

It never renews a waiter or a grant that no caller has received, and it never revives a lease,
since a stand-in starts with the deadline of the claim that it copies.
"""

import asyncio
import sys
import threading
import traceback
from contextlib import suppress
from inspect import CO_ASYNC_GENERATOR, CO_COROUTINE
from math import inf
from typing import cast

from .._core import background, clock, os_threads, telemetry, timing
from .._core.errors import Loss, LossKind, shorten
from .._core.group import Group
from .._core.hold import HELD, LEAVING, WAITING, Hold
from .._core.process_end import at_exit
from .claim import Claim
from .session import Session, is_kept

_STAND_IN_FOR_ALL_AFTER = 1.0  # so that a revoke reaches even a lease that is not due yet
_STAY_FOR = 0.5
_LOOK_COST = 2e-6  # for each claim, with room to spare: it keeps the patrol to a small share
_LOOP_CLOSED = Loss(LossKind.closed, "its event loop was closed")


class Standby:
    """One for each process. It patrols while any session has claims.

    Invariant: a session with a claim is in `_covers`. Its own thread adds a claim and then reads
    `watched`. The patrol, and the exit, clear `watched` and then read the claims. So one sees the
    other.
    """

    def __init__(self, thread: background.Background) -> None:
        self._thread = thread
        self._lock = os_threads.RLock()  # a finalizer may call `watch`
        self._covers: dict[Session, _Cover] = {}
        self._is_patrolling = self._is_exiting = False

    def watch(self, session: Session) -> None:
        """Sets `session.watched`, unless the process is exiting. Raises RuntimeError if the thread
        cannot start."""
        if sys.is_finalizing():  # Python 3.11 would wait for a new thread for ever
            raise RuntimeError("the interpreter is shutting down")
        with self._lock:
            if not self._is_patrolling:
                self._thread.spawn(self._patrol)
                self._is_patrolling = True
            if session not in self._covers:
                self._covers[session] = _Cover(session)
            session.watched = not self._is_exiting

    async def _patrol(self) -> None:
        due = clock.now()
        while True:
            now, claims = clock.now(), 0
            was_paused = now - due > timing.OVERDUE_AFTER  # then so was every other thread
            for session, cover in list(self._covers.items()):
                try:
                    claims += cover.attend(now, was_paused)
                except Exception as error:  # all the other sessions depend on this task
                    problem = {"message": "asynclock's standby met an error", "exception": error}
                    asyncio.get_running_loop().call_exception_handler(problem)
                if now > cover.needed_at + timing.STANDBY_LINGER:
                    self._dismiss(session, cover)
            with self._lock:
                if not self._covers:
                    self._is_patrolling = False
                    return
            pause = max(timing.HEARTBEAT, claims * _LOOK_COST)
            due = clock.now() + pause
            await asyncio.sleep(pause)

    def _dismiss(self, session: Session, cover: "_Cover") -> None:
        with self._lock:
            session.watched = False
            if session.claims or session.kept:
                session.watched = not self._is_exiting
            else:
                del self._covers[session]
                cover.stand_down()

    def release_all(self) -> None:
        """At exit. A block that another thread is still running is left to expire."""
        with self._lock:
            self._is_exiting = True
            covers = self._covers.copy()
            for session in covers:
                session.watched = False
        claims = [claim for session in covers for claim in _claims_of(session)]
        # Waiters first, or our own holders would hand over to them.
        for claim in sorted(claims, key=lambda claim: claim.state is not WAITING):
            if not claim.runs_during_exit:
                claim.leave_at_exit()
        limit, pause = clock.now() + timing.RELEASE_WAIT, threading.Event()
        while clock.now() < limit and any(cover.is_releasing for cover in covers.values()):
            pause.wait(0.005)


class _Cover:
    """What the standby does for one session."""

    def __init__(self, session: Session) -> None:
        self.needed_at = clock.now()
        self._session = session
        self._own: Session | None = None
        self._stand_ins: dict[Claim, Claim] = {}
        self._overdue_at = -inf
        self._has_warned = False

    def attend(self, now: float, was_paused: bool) -> int:
        """Returns how many claims it had to look at."""
        session = self._session
        if session.claims or session.kept or (self._own is not None and self._own.claims):
            self.needed_at = now
        is_closed = session.loop.is_closed()
        is_overdue = is_closed or session.heartbeat.is_overdue(now)
        if is_overdue:
            self._overdue_at = now
        # A loop with slow passes is overdue only now and then, and needs its stand-ins throughout.
        is_lagging = now < self._overdue_at + _STAY_FOR
        if not is_lagging:
            self._has_warned = False
        if not (is_overdue or session.kept or self._stand_ins):
            return 0
        claims = _claims_of(session)
        needs_all = is_overdue and (
            now - session.heartbeat.last > _STAND_IN_FOR_ALL_AFTER
            or not session.router.links()
            or any(link.needs_attention(now) for link in session.router.links())
        )
        busy = claims if is_closed else [c for c in claims if c.fence or c.standby_release]
        for claim in busy:  # which leaves out a flood of waiters
            if claim.standby_release or (is_closed and not is_kept(claim)):
                self._release(claim)
            elif claim.state is not HELD:
                session.kept.pop(claim.token, None)
            elif is_closed and claim.standby_loss is not None:
                self._report(claim)
            elif (is_overdue or claim.token in session.kept) and claim.leased:
                is_due = claim.needs_stand_in(now)
                if (is_due or needs_all) and now < claim.trusted_until():
                    self._renew(claim, should_warn=claim.is_renewal_due(now) and not was_paused)
        for claim, stand_in in list(self._stand_ins.items()):
            is_needed = (is_lagging or claim.token in session.kept) and claim.state is HELD
            if stand_in.state is not LEAVING and (claim.standby_loss or not is_needed):
                del self._stand_ins[claim]
                stand_in.set_aside()
        return len(claims)

    @property
    def is_releasing(self) -> bool:
        """Safe from any thread. In this order, since a release moves to a stand-in."""
        return any(claim.standby_release for claim in _claims_of(self._session)) or (
            self._own is not None and any(each.state is LEAVING for each in _claims_of(self._own))
        )

    def stand_down(self) -> None:
        if self._own is not None:
            self._own.stop_when_unused()

    def _stand_in_for(self, claim: Claim) -> Claim:
        if self._own is None:  # under the same id, so that it gets the same pushes
            self._own = Session(self._session.host, self._session.id)
        stand_in = self._stand_ins[claim] = claim.make_stand_in(self._own)
        stand_in.owner = _Reporter(self, claim)
        return stand_in

    def _renew(self, claim: Claim, should_warn: bool) -> None:
        if claim not in self._stand_ins:
            self._stand_in_for(claim).look()
        session = self._session
        if should_warn and not self._has_warned and session.loop.is_running():
            self._has_warned = True
            telemetry.log.warning(
                "the event loop is blocked at %s, so a thread is renewing lock %r",
                _where(session.heartbeat.thread),
                shorten(claim.name),
            )

    def _release(self, claim: Claim) -> None:
        stand_in = self._stand_ins.get(claim)
        if (stand_in is None or stand_in.state is not LEAVING) and not claim.detached:
            if claim.guarded and not claim.standby_release:
                claim.standby_loss = _LOOP_CLOSED
            claim.standby_release = True
            stand_in = stand_in or self._stand_in_for(claim)
            stand_in.leave(claim.is_used, timing.RELEASE_WAIT)

    def on_change(self, claim: Claim, stand_in: Claim) -> None:
        session, loss = self._session, stand_in.loss
        if self._stand_ins.get(claim) is not stand_in:
            return
        if stand_in.state is LEAVING:
            del self._stand_ins[claim]
            claim.standby_loss = claim.standby_loss or loss
            claim.settled = True
            session.kept.pop(claim.token, None)
            session.claims.pop(claim.token, None)
        elif loss is not None:
            del self._stand_ins[claim]
            stand_in.set_aside()
            # A stand-in that merely ran out says nothing if the claim's own loop has renewed.
            if (
                loss.kind in (LossKind.revoked, LossKind.gone)
                or clock.now() >= claim.trusted_until()
            ):
                if claim.standby_loss is None:
                    claim.standby_loss = loss
                    _lose_parts(_all_that_is_lost_with(claim), loss)
                self._report(claim)

    def _report(self, claim: Claim) -> None:
        session = self._session
        if not session.loop.is_closed():
            with suppress(RuntimeError):  # it has closed just now
                session.loop.call_soon_threadsafe(claim.lose)
        elif claim.state is HELD and claim.standby_loss is not None:
            if (owner := claim.owner) is not None:
                owner.notice(claim.standby_loss)
            session.kept.pop(claim.token, None)
            session.claims.pop(claim.token, None)


class _Reporter:
    """The owner of a stand-in."""

    leased = referenced = True
    guarded = runs_during_exit = False

    def __init__(self, cover: _Cover, claim: Claim) -> None:
        self._cover = cover
        self._claim = claim

    def on_change(self, hold: Hold) -> None:
        self._cover.on_change(self._claim, cast(Claim, hold))

    def notice(self, loss: Loss) -> None:
        """The standby's own loop never closes under it."""


def _claims_of(session: Session) -> list[Claim]:
    return cast(list[Claim], list((session.claims.copy() | session.kept.copy()).values()))


def _all_that_is_lost_with(hold: Hold) -> Hold:
    while isinstance(group := hold.owner, Group) and group.known_loss() is not None:
        hold = group
    return hold


def _lose_parts(hold: Hold, loss: Loss) -> None:
    """The rest of a lost group is renewed no more, as when its own loop finds the loss."""
    if isinstance(hold, Group):
        for part in tuple(hold.parts):
            _lose_parts(part, loss)
    else:
        cast(Claim, hold).lose_without_loop(loss)


def _where(thread: int) -> str:
    """The innermost line of a coroutine, which is the one to mend, and what it is stuck in."""
    frames = list(traceback.walk_stack(frame)) if (frame := _frames().get(thread)) else []
    flags = CO_COROUTINE | CO_ASYNC_GENERATOR
    blocking = next((each for each in frames if each[0].f_code.co_flags & flags), None)
    places = [f"{f.f_code.co_filename}:{line}" for f, line in filter(None, (blocking, *frames[:1]))]
    return ", in ".join(dict.fromkeys(places)) or "an unknown line"


_frames = sys._current_frames  # noqa: SLF001  (documented, despite its name)

# By the thread that it runs on, which is a new one after a fork.
_standbys: dict[background.Background, Standby] = {}


def current() -> Standby:
    thread = background.current()
    return _standbys.get(thread) or _standbys.setdefault(thread, Standby(thread))


at_exit(lambda: current().release_all())

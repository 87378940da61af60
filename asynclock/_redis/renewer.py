"""The one renewer of a process. It runs on the background thread.

Every heartbeat it goes round the sites that are in use. A holder that has lasted that long passes
to it, one way, and gets a `Renewal` in the background thread's own session. So a lease is kept
whatever its event loop does, and a lease that is soon released costs the renewer nothing.

It also clears up after an event loop that was closed with claims outstanding, warns of one that is
blocked, and releases what is left when the process exits.

Invariant: a site that is in use is watched. A caller adds its waiter and then reads `is_watched`.
The renewer clears `is_watched` and then looks for claims. So one of them sees the other.
"""

import asyncio
import atexit
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

from .._core import background, clock, forks, gil, timing
from .._core.hold import EXITING, Leaving
from .._core.os_threads import RLock, Wakeup
from .blocked_loops import BlockedLoops
from .claims.renewal import Renewal
from .holder import Holder
from .session import LOOP_ENDED, Session
from .site import Site
from .transport.failures import Refused

T = TypeVar("T")


class Renewer:
    def __init__(self, thread: background.Background) -> None:
        self._thread = thread
        self._lock = RLock()  # a finalizer may call `watch`
        self._sites: dict[Site, None] = {}
        self._is_patrolling = False
        self._blocked_loops = BlockedLoops()

    # On any thread

    def watch(self, site: Site) -> None:
        """Raises RuntimeError if the background thread cannot start."""
        if sys.is_finalizing():  # Python 3.11 would wait for a new thread for ever
            raise RuntimeError("the interpreter is shutting down")
        with self._lock:
            if not self._is_patrolling:
                self._thread.spawn(self._patrol)
                self._is_patrolling = True
            self._sites[site] = None
            site.is_watched = True
        gil.share()

    def run(self, site: Site, work: Callable[[Session], object]) -> bool:
        """Call `work` with the background thread's session. False if there is no such thread."""

        def run() -> None:
            work(site.session())
            site.used_at = clock.now()
            self.watch(site)

        try:
            self.watch(site)
            self._thread.post(run)
        except RuntimeError:
            return False
        return True

    async def call(self, site: Site, work: Callable[[Session], Awaitable[T]]) -> T:
        """Await `work` on the background thread. Raises RuntimeError if there is no such thread."""
        self.watch(site)

        async def run() -> T:
            return await work(site.session())

        return await asyncio.wrap_future(self._thread.submit(run))

    # On the background thread

    async def rest(self, session: Session) -> None:
        """Let go of the holders that have ended, and close the connections if that was all."""
        for renewal in list(session.renewals.values()):
            renewal.tick(clock.now())
        if not session.waiters:
            session.close_when_unused()

    def keep(self, session: Session, site: Site, holder: Holder) -> Renewal:
        """The holder's renewal, which begins now if it has none."""
        renewal: Renewal | None = session.renewals.get(holder)
        if renewal is None:
            holder.is_with_renewer = True
            site.young.pop(holder, None)
            renewal = session.renewals[holder] = Renewal(session, holder)
            renewal.start()
        return renewal

    async def _patrol(self) -> None:
        while True:
            due = clock.now() + timing.HEARTBEAT
            await asyncio.sleep(timing.HEARTBEAT)
            now = clock.now()
            for site in list(self._sites):
                try:
                    self._attend(site, now, was_paused=now > due + timing.OVERDUE_AFTER)
                except Exception as error:  # all the other sites depend on this task
                    problem = {"message": "asynclock's renewer met an error", "exception": error}
                    asyncio.get_running_loop().call_exception_handler(problem)
            with self._lock:
                if not self._sites:
                    self._is_patrolling = False
                    return

    def _attend(self, site: Site, now: float, was_paused: bool) -> None:
        for holder in list(site.young):
            if now >= holder.granted_at + timing.HEARTBEAT:
                self.keep(site.session(), site, holder)
        while site.ended:
            if (renewal := site.session().renewals.get(site.ended.popleft())) is not None:
                renewal.tick(now)
        for loop, session in site.sessions.copy().items():
            if loop.is_closed():
                self._clear_up_after(session, site)
            elif site.holders and not self._thread.owns(loop):
                self._blocked_loops.check(session, now, was_paused)
        if site.is_in_use():
            site.used_at = now
        elif now > site.used_at + timing.BACKGROUND_LINGER:
            with self._lock:
                site.is_watched = False
                if site.is_in_use():
                    site.is_watched = True
                else:
                    del self._sites[site]

    def _clear_up_after(self, closed: Session, site: Site) -> None:
        site.sessions.pop(closed.loop, None)
        closed.unfold()
        for waiter in list(closed.waiters.values()):
            waiter.take_over(site.session())
        for errand in list(closed.errands):
            errand.take_over(site.session())
        for holder in closed.holders_that_end():
            holder.end_with(LOOP_ENDED, asyncio.get_running_loop())

    # The end of the process

    def release_all(self) -> None:
        """A block that another thread is still running is left to expire."""
        if not self._is_patrolling:
            return
        # Whether a block runs on is for the exiting thread to judge.
        holders = [each for site in list(self._sites) for each in site.holders.copy().values()]
        ending = list(filter(_is_unused_at_exit, holders))
        # A daemon thread may be entering a block just now. It adds the block and then checks the
        # lease, and we end the lease and then look for blocks again, so one sees the other.
        for holder in ending:
            holder.lose(EXITING)
        ending = list(filter(_is_unused_at_exit, ending))

        async def release(wakeup: Wakeup) -> None:
            try:
                await self._release_at_exit(ending)
            finally:
                wakeup.set()

        with suppress(RuntimeError), Wakeup() as wakeup:
            self._thread.spawn(partial(release, wakeup))
            wakeup.wait(timing.RELEASE_WAIT)

    async def _release_at_exit(self, ending: list[Holder]) -> None:
        loop, sites = asyncio.get_running_loop(), list(self._sites)
        withdrawals: list[Leaving] = []
        # Waiters go first, or our own holders would hand over to them.
        for site in sites:
            for session in site.sessions.copy().values():
                if session.loop is loop or not session.loop.is_running():
                    _end_waits(session, site.session())
                else:  # only its own thread can be sure that no waiter is just taking a grant
                    with suppress(RuntimeError):
                        is_asking, withdrawal = session.has_claims(), Leaving()
                        session.loop.call_soon_threadsafe(_end_waits, session, session)
                        if is_asking:
                            session.loop.call_soon_threadsafe(_after_releases, session, withdrawal)
                            withdrawals.append(withdrawal)
        leavings: list[Leaving] = [holder.end_with(EXITING, loop) for holder in ending]
        for leaving in leavings:
            await leaving.over(loop)
        for session in [site.sessions[loop] for site in sites if loop in site.sessions]:
            while session.short_cuts or len(session.errands) > len(session.renewals):
                await asyncio.sleep(timing.ALARM_GRID)
            session.sign_off()
        for withdrawal in withdrawals:  # last, since a loop that is blocked never makes its own
            await withdrawal.over(loop)


def _after_releases(session: Session, done: Leaving) -> None:
    """On the session's own loop: finish `done` once Redis has answered all of its releases."""
    if session.errands:
        session.loop.call_later(timing.ALARM_GRID, _after_releases, session, done)
    else:
        done.finish()


def _is_unused_at_exit(holder: Holder) -> bool:
    return (owner := holder.owner) is None or not owner.runs_during_exit


def _end_waits(session: Session, running: Session) -> None:
    """Have `running` withdraw the waiters of `session`, and finish the releases that it cannot."""
    session.unfold()
    for waiter in list(session.waiters.values()):
        waiter.take_over(running)
        # By then Python has stopped a daemon thread silently, unless an exit handler waits for it.
        if not session.loop.is_closed():
            refusal = Refused(EXITING.reason)
            session.loop.call_later(timing.EXIT_REFUSAL_DELAY, waiter.give_up, refusal)
    for errand in list(session.errands) if session is not running else ():
        errand.take_over(running)


# By the thread that it runs on, which is a new one after a fork.
_renewers: dict[background.Background, Renewer] = {}


def current() -> Renewer:
    thread = background.current()
    return _renewers.get(thread) or _renewers.setdefault(thread, Renewer(thread))


@atexit.register
def _release_at_exit() -> None:
    forks.check()
    current().release_all()

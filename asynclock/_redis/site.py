"""All that the stores with one address and one set of settings share in this process.

A store that is built for each request therefore costs no connection. The site has a session for
each event loop, and the holders of them all, since a holder belongs to no loop. It lives for as
long as a store refers to it, or it has a connection or a lease.

Several threads use a site. Each change to its dicts is one step, and whoever walks one copies it.
"""

from asyncio import AbstractEventLoop, get_running_loop
from collections import deque
from collections.abc import Hashable
from math import inf
from weakref import WeakValueDictionary

from .._core import forks, timing
from .._core.telemetry import log
from . import protocol
from .epoch.visit import Visit
from .holder import Holder
from .long_waits import LongWaits
from .reports import Reports
from .session import Session
from .sweeper import Sweeper
from .transport.settings import Knowledge, Settings
from .transport.stream import Deployment
from .transport.topology import Topology


class Site:
    def __init__(self, deployment: Deployment, settings: Settings) -> None:
        self.prefix = settings.prefix
        self.knowledge = Knowledge(deployment, settings)
        self.connect_timeout = self.knowledge.connect_timeout
        self.topology = Topology(deployment, self.knowledge)
        self.default_store: object = None  # that of bare clients, which we keep alive
        self._deployment = deployment  # and this, so that the adapter need not work it out again
        self._has_warned_of_polling = False
        self._begin()

    def _begin(self) -> None:
        self.sessions: dict[AbstractEventLoop, Session] = {}
        self.holders: dict[bytes, Holder] = {}  # by token, until they are released
        self.young: dict[Holder, None] = {}  # those that have not passed to the renewer
        self.finishing: dict[Holder, None] = {}  # those of a Once whose success is on its way
        self.ended: deque[Holder] = deque()  # those that the renewer has yet to let go of
        self.is_watched = False  # by the renewer, which also writes this
        self.used_at = self.renewer_asked_at = -inf
        self.reports = Reports()
        self._cold_until = -inf
        self._sweeper = Sweeper(self.prefix)
        self._long_waits = LongWaits()

    def session(self, loop: AbstractEventLoop | None = None) -> Session:
        """That of the running event loop. A caller that knows the loop saves a system call."""
        loop = loop or get_running_loop()
        session = self.sessions.get(loop)
        if session is None:
            if not self.is_watched:  # or else the renewer clears up after closed loops
                for closed in [other for other in self.sessions.copy() if other.is_closed()]:
                    self.sessions.pop(closed, None)
            session = self.sessions[loop] = Session(self)
        return session

    def is_in_use(self) -> bool:
        """It looks in the order in which a claim moves, since another thread may be moving one."""
        sessions = self.sessions.copy().values()
        is_asking = any(session.has_claims() for session in sessions)
        return is_asking or bool(self.holders or self.finishing)

    # What sessions and claims tell us

    def on_call(self, now: float) -> float:
        """An acquire begins. Returns until when it waits out a pause, whatever its `wait`."""
        if now > self.used_at + timing.COLD_AFTER:
            self._cold_until = now + timing.COLD_START
        self.used_at = now
        return self._cold_until

    def on_served(self, visit: Visit) -> None:
        """Redis has answered an acquire, so a cold start is over."""
        self._cold_until = -inf
        self.reports.on_served(visit)

    def on_granted(self, holder: Holder) -> None:
        self.holders[holder.token] = holder
        self.young[holder] = None
        if self._cold_until > -inf or self.reports.troubles:
            self.on_served(holder.visit)

    def forget(self, holder: Holder) -> None:
        """It is being released. The renewer marks a holder and then checks that it has not ended,
        and here it has ended before the mark is read, so one of the two sees the other."""
        self.holders.pop(holder.token, None)
        self.young.pop(holder, None)
        if holder.is_with_renewer:
            self.ended.append(holder)

    def on_unsubscribed(self, channel: bytes) -> None:
        if not self._has_warned_of_polling:
            self._has_warned_of_polling = True
            log.warning(
                "this Redis user may not subscribe to %r, so waiters poll. Allow it: &%s",
                channel.decode(),
                protocol.channel_of(self.prefix, b"*").decode(),
            )

    def on_look(self, session: Session, visit: Visit) -> None:
        self.reports.on_look(visit)
        self._sweeper.consider(session, visit)

    def on_long_wait(self, session: Session, name: str) -> None:
        session.tasks.start(lambda: self._long_waits.report(session, name), "report")

    def disown_parent(self) -> None:
        for holder in self.holders.values():
            holder.disown()
        _inherited.extend(self.sessions.values())
        self._begin()


_sites: WeakValueDictionary[tuple[Hashable, Settings], Site] = WeakValueDictionary()
# These are never freed: closing their sockets would unregister them from the parent's selector too.
_inherited: list[Session] = []


def site_of(deployment: Deployment, settings: Settings) -> Site:
    key = deployment.key, settings
    return _sites.get(key) or _sites.setdefault(key, Site(deployment, settings))


def _disown_parent() -> None:
    for site in list(_sites.values()):
        site.disown_parent()


forks.on_fork(_disown_parent)

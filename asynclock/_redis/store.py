"""Store: the settings of one Redis deployment, and its sessions."""

import asyncio
import os
import sys
from time import monotonic
from weakref import WeakSet

from ._backend import Backend, first_answer_by
from ._claim import Claim
from ._errors import LockTimeout, LockUnavailable
from ._hold import HELD, Hold, abandon
from ._redis.clients import Client, database_of, pool_of, router_for
from ._redis.failures import Refused, connect_failure
from ._redis.keys import check_prefix, keys_of
from ._redis.scan import scan_names
from ._redis.scripts import INSPECT, REVOKE
from ._redis.server import Settings
from ._session import CALL_TIMEOUT, CLOSED, Session, failure_of
from ._snapshot import Snapshot, read_snapshot
from ._telemetry import log
from ._terms import Seconds, Terms, seconds


class Store(Backend):
    """Settings that belong to a server, not to a lock. Pass it to a lock in place of a client.

    A store opens its own connections on first use and closes them when idle or with the event
    loop, so it needs no closing. It may be shared between threads, event loops and forks.

    Args:
        redis: Any asyncio redis-py client. Only its address and credentials are used.
        prefix: Put before every key and channel.
        replicas: How many replicas must acknowledge a grant or an extension. By default, all
            that are online.
        allow_eviction: Accept a server that may evict a held lock.
        restart_grace: Grant nothing until the server has been up this long. No lock's `ttl`
            may be longer.
    """

    def __init__(
        self,
        redis: Client,
        *,
        prefix: str = "asynclock:",
        replicas: int | None = None,
        allow_eviction: bool = False,
        restart_grace: Seconds | None = None,
    ) -> None:
        if replicas is not None and type(replicas) is not int:
            raise TypeError(f"replicas must be an int or None, not {replicas!r}")
        if replicas is not None and replicas < 0:
            raise ValueError(f"replicas must not be negative, not {replicas}")
        if restart_grace is not None:
            restart_grace = seconds("restart_grace", restart_grace)
        self._client = redis
        self._prefix = check_prefix(prefix)
        self._restart_grace = restart_grace
        self._identity = (database_of(redis), prefix)
        settings = Settings(self._prefix, replicas, allow_eviction, restart_grace)
        self._make_router = router_for(redis, settings)
        self._sessions: dict[asyncio.AbstractEventLoop, Session] = {}
        self._warned = False
        _stores.add(self)

    async def aclose(self) -> None:
        await self._session().aclose()

    def _reopen(self) -> None:
        self._session().reopen()

    def _session(self) -> Session:
        loop = asyncio.get_running_loop()
        session = self._sessions.get(loop)
        if session is None:
            for other in list(self._sessions):
                if other.is_closed():
                    self._sessions.pop(other, None)
            session = self._sessions[loop] = Session(self._make_router, self._on_deaf)
        return session

    def _on_deaf(self, channel: str) -> None:
        if not self._warned:
            self._warned = True
            log.warning(
                "this Redis user may not subscribe to %r, so waiters poll. Allow it: &%swake:*",
                channel,
                self._prefix.decode(),
            )

    def _claim(
        self, name: str, terms: Terms, task_name: str, until: float, answer_by: float
    ) -> Claim:
        session = self._session()
        if session.closed:
            raise failure_of(name, Refused(CLOSED))
        keys = keys_of(self._prefix, name)
        return Claim(session, name, keys, terms, task_name, until, answer_by)

    async def _acquire(self, name: str, terms: Terms, task_name: str, started: float) -> Hold:
        overdue = False
        while True:
            now = monotonic()
            answer_by = first_answer_by(started, now)
            claim = self._claim(name, terms, task_name, started + terms.wait, answer_by)
            try:
                change = claim.change()
                claim.start(now)
                await change
            except BaseException as error:
                await abandon(claim, error)
                raise
            if claim.state is HELD and monotonic() < claim.trusted_until():
                return claim
            if not claim.fence:
                if claim.error is None or claim.cause is None:
                    raise LockTimeout(name, f"it was not free within {terms.wait:g} s")
                raise failure_of(name, claim.error)
            claim.leave(used=False, within=0)  # lost before this task got to run
            if overdue:
                raise LockUnavailable(name, "each grant was lost before this task got to run")
            overdue = monotonic() > started + max(terms.wait, 1)

    async def _inspect(self, name: str, with_waiters: bool) -> Snapshot:
        keys = keys_of(self._prefix, name)
        reply = await self._session().call(name, INSPECT, keys, b"%d" % with_waiters)
        return read_snapshot(name, reply)

    async def _revoke(self, name: str) -> bool:
        return bool(await self._session().call(name, REVOKE, keys_of(self._prefix, name)))

    async def _names(self, pattern: str) -> set[str]:
        try:
            return await scan_names(self._session().router, self._prefix, pattern, CALL_TIMEOUT)
        except Exception as error:
            raise failure_of(pattern, connect_failure(error)) from None


_stores: WeakSet[Store] = WeakSet()
# Never freed: closing their sockets would unregister them from the parent's selector too.
_inherited: list[Session] = []


def _after_fork() -> None:
    for store in _stores:
        for session in store._sessions.values():
            session.disown()
            _inherited.append(session)
        store._sessions = {}


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_after_fork)


def backend_of(redis: Client | Backend) -> Backend:
    """The store itself, or the default one of a client, which lives as long as its pool."""
    store: Backend | None = getattr(getattr(redis, "connection_pool", redis), "_asynclock", None)
    if store is None:
        if isinstance(redis, Backend):
            return redis
        store = vars(pool_of(redis)).setdefault("_asynclock", Store(redis))
    return store

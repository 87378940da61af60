"""A store for an application's tests: it needs no server, and fails on demand."""

import asyncio
from collections.abc import Callable, Iterator
from concurrent import futures
from contextlib import contextmanager, suppress
from functools import partial

from ._claim import Claim
from ._hold import HELD, LOST, WAITING
from ._redis.failures import Unreachable
from ._redis.keys import keys_of
from ._session import Session, failure_of
from ._snapshot import Snapshot
from ._store import Store
from ._terms import Terms, check_name

try:
    import fakeredis
    import lupa  # type: ignore[import-untyped]  # noqa: F401  (fakeredis runs scripts with it)
except ModuleNotFoundError:
    raise ImportError(
        'asynclock.testing needs an extra: run pip install ".[testing]" in a checkout of asynclock'
    ) from None

__all__ = ["FakeStore"]

_LOSS = "a test is simulating its loss"
_OUTAGE = "cannot reach Redis: a test is simulating an outage"


class FakeStore(Store):
    """A `Store` on an empty fakeredis server of its own, running the real scripts.

    The methods below are synchronous, may be called from any thread, and have taken effect on
    every event loop when they return.
    """

    def __init__(self) -> None:
        server = fakeredis.FakeServer()
        super().__init__(fakeredis.FakeAsyncRedis(server=server))
        self._neighbour = fakeredis.FakeRedis(server=server)
        self._outages: list[object] = []

    def lose(self, name: str) -> None:
        """End every lease on `name` as a loss, and pass the name on to its waiters.

        Raises `RuntimeError` if there is no such lease.
        """
        check_name(name)
        if not self._lose(lambda claim: claim.name == name and claim.parent is not None, _LOSS):
            raise RuntimeError(f"lock {name!r} cannot be lost: no lease holds it in this store")

    @contextmanager
    def unavailable(self) -> Iterator[None]:
        """An outage that outlasts every `ttl` and `wait`, for the length of a `with` block.

        Leases are lost, and waiters and new calls get `LockUnavailable`, all at once.
        """
        self._outages.append(None)
        try:
            # Waiters first, or the holders would hand over to them.
            self._apply(
                lambda claim: claim.state is WAITING,
                lambda claim: claim.refuse(Unreachable(_OUTAGE)),
            )
            self._lose(lambda claim: True, _OUTAGE)
            yield
        finally:
            self._outages.pop()

    @contextmanager
    def busy(self, name: str) -> Iterator[None]:
        """Have another client hold `name` for the length of a `with` block.

        Raises `RuntimeError` if it is held already.
        """
        key = keys_of(self._prefix, check_name(name))[0]
        if not self._neighbour.set(key, "a test", nx=True, ex=86400):
            raise RuntimeError(f"lock {name!r} is held already")
        try:
            yield
        finally:
            self._neighbour.delete(key)

    def _lose(self, wanted: Callable[[Claim], bool], cause: str) -> int:
        count = self._apply(
            lambda claim: claim.state is HELD and wanted(claim), lambda claim: claim.lose(cause)
        )
        # A pass of its own, because one name of a MultiLock takes the others with it.
        self._apply(
            lambda claim: claim.state is LOST and claim.cause == cause,
            lambda claim: claim.leave(used=False, within=0),
        )
        return count

    def _apply(self, wanted: Callable[[Claim], bool], action: Callable[[Claim], None]) -> int:
        """Act on the wanted claims of every event loop, and count them."""

        def visit(session: Session) -> int:
            claims = list(filter(wanted, session.claims.values()))
            for claim in claims:
                action(claim)
            return len(claims)

        sessions = list(self._sessions.values())
        return sum(_call_on(session.loop, partial(visit, session)) for session in sessions)

    def _check_available(self, name: str) -> None:
        if self._outages:
            raise failure_of(name, Unreachable(_OUTAGE))

    def _claim(
        self, name: str, terms: Terms, task_name: str, until: float, answer_by: float
    ) -> Claim:
        self._check_available(name)
        return super()._claim(name, terms, task_name, until, answer_by)

    async def _inspect(self, name: str, with_waiters: bool) -> Snapshot:
        self._check_available(name)
        return await super()._inspect(name, with_waiters)

    async def _revoke(self, name: str) -> bool:
        self._check_available(name)
        return await super()._revoke(name)

    async def _names(self, pattern: str) -> set[str]:
        self._check_available(pattern)
        return await super()._names(pattern)


def _call_on(loop: asyncio.AbstractEventLoop, function: Callable[[], int]) -> int:
    """Call `function` where it is safe to touch `loop`. Returns 0 if that has closed."""
    ours = asyncio._get_running_loop()
    if ours is loop:
        return function()
    outcome: futures.Future[int] = futures.Future()

    def call() -> None:
        if outcome.set_running_or_notify_cancel():
            try:
                # Report a tick later, when the releases that it queued have been written.
                loop.call_soon(outcome.set_result, function())
            except Exception as error:
                outcome.set_exception(error)

    with suppress(RuntimeError):  # closed
        loop.call_soon_threadsafe(call)
    while loop.is_running():  # it may stop at any moment, and then never get to the call
        with suppress(TimeoutError):
            return outcome.result(0.01)
    if not outcome.cancel() or loop.is_closed():
        return 0 if outcome.cancelled() or not outcome.done() else outcome.result()
    asyncio._set_running_loop(loop)  # it is paused, as between an async fixture and a sync test
    try:
        return function()
    finally:
        asyncio._set_running_loop(ours)

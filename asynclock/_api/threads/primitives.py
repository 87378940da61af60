"""The locks, for threads. Each checks its arguments by building its asynchronous namesake."""

import inspect
from collections.abc import Callable, Iterable
from functools import partial, wraps
from math import inf
from sys import _getframe
from types import TracebackType
from typing import TYPE_CHECKING, Any, NoReturn, ParamSpec, TypeVar, Unpack, cast

from ..._core.errors import LockTimeout, shorten
from ..._core.snapshot import Snapshot
from ..._core.terms import Terms, trying_once
from ..._redis.transport import adapter
from ..._redis.transport.adapter import SyncClient
from .. import fenced, lock, multi, nesting
from ..decorator import late_bound, namer
from ..exits import claim_exit
from ..lease import BaseLease
from ..lease_state import LeaseState, calling_place, check_ticket, obtain
from ..primitive import NoBlock, ServersOf, request_of
from ..request import CommonOptions, Request, refuse_options
from ..stores import Servers, Store, backend_of, client_of
from .blocks import Block, Caller, ThreadExitMethod, current_caller
from .calls import Call, call, refuse_event_loop
from .lease import Lease
from .messenger import Messenger, OnLost

P = ParamSpec("P")
T = TypeVar("T")


class Options(CommonOptions, total=False):
    """The keyword options of `sync.Lock`."""

    on_lost: OnLost | None


def servers_of(redis: SyncClient | Servers, name: str) -> Servers:
    if isinstance(redis, Servers):
        return redis
    backend = backend_of(redis)
    if not adapter.is_synchronous(redis):
        raise TypeError(
            f"this Redis client is asynchronous: pass a synchronous one, or use asynclock.{name}"
        )
    return ServersOf(backend)


def check_on_lost(on_lost: OnLost | None) -> OnLost | None:
    if on_lost is not None and (not callable(on_lost) or inspect.iscoroutinefunction(on_lost)):
        raise TypeError(f"on_lost must be a plain function of the LockLost, not {on_lost!r}")
    return on_lost


def _split(name: str, options: Options) -> tuple[Any, OnLost | None]:
    """The options that the asynchronous class takes too, and `on_lost`."""
    if unknown := options.keys() - Options.__annotations__.keys():
        refuse_options(name, unknown, ", ".join(Options.__annotations__))
    on_lost = check_on_lost(options.pop("on_lost", None))
    return options, on_lost


class Primitive:
    def __init__(self, request: Request, on_lost: OnLost | None, public_name: str) -> None:
        self._request = request
        self._on_lost = on_lost
        self._public_name = public_name
        self.name = request.name

    def __repr__(self) -> str:
        return f"<sync.{type(self).__name__} {shorten(self.name)!r}>"

    def __enter__(self) -> Lease:
        paired: Any = claim_exit(self, _getframe(1))
        refuse_event_loop(self._public_name)
        request, caller, block = self._request, current_caller(), Block(self, paired)
        pending = None
        try:
            if request.reentrant and (outer := nesting.covering(request, self._own_blocks(caller))):
                block.join(outer.state)
                block.listen(self._on_lost)
                outer.state.check()
                lease = cast(Lease, outer.lease)
            else:
                pending = self._obtaining(caller, block)
                lease = Lease(pending.wait())
            block.begin(lease, caller)
            return lease
        except BaseException:
            if pending is not None:
                pending.abandon()
            block.abandon(None)
            raise

    if TYPE_CHECKING:

        def __exit__(
            self, kind: object, error: BaseException | None, traceback: TracebackType | None, /
        ) -> None: ...

    else:
        __exit__ = ThreadExitMethod()

    def acquire(self, **unknown: NoReturn) -> Lease:
        """Take the lock for no thread in particular. The lease is renewed until it is released."""
        if unknown:
            refuse_options("acquire()", unknown)
        return self._unguarded(None)

    def resume(self, ticket: str | bytes) -> Lease:
        """Take over, under a greater fence, the lease that `detach` gave this ticket for.

        Raises `LockLost` for a ticket that is used, expired or revoked, and `ValueError` for text
        that is no ticket for this name.
        """
        return self._unguarded(check_ticket(self._request, ticket))

    def locked(self) -> bool:
        """Whether anyone holds it now."""
        refuse_event_loop(self._public_name)
        return call(self._request.is_held)

    def revoke(self, *, fence: int | None = None) -> bool:
        """Take it from its holders, or from the one with this fence. Returns whether there were
        any. The next waiter enters only when they have released or their leases have run out."""
        refuse_event_loop(self._public_name)
        return call(partial(self._request.revoke, fence))

    def _own_blocks(self, caller: Caller) -> list[Block]:
        blocks = caller.blocks_around()
        return nesting.overlapping(self._request, blocks) if blocks else []

    def _unguarded(self, ticket: str | None) -> Lease:
        refuse_event_loop(self._public_name)
        pending = self._obtaining(current_caller(), None, ticket)
        try:
            state = pending.wait()
            lease = Lease(state)
            state.warn_if_dropped(lease, calling_place())
            return lease
        except BaseException:
            pending.abandon()
            raise

    def _obtaining(
        self, caller: Caller, block: Block | None, ticket: str | None = None
    ) -> Call[LeaseState]:
        request, name = self._request, caller.name
        own = self._own_blocks(caller) if ticket is None and request.terms.wait == inf else []
        once = bool(own) and nesting.must_try_once(request, own, "thread")

        async def take() -> LeaseState:
            try:
                state = await self._obtain(
                    trying_once(request.terms) if once else request.terms, name, ticket
                )
            except LockTimeout:
                if once:
                    nesting.refuse_deadlock(request, "thread")
                raise
            state.watcher = Messenger(self._on_lost)
            if block is not None:
                block.join(state)
            return state

        async def give_back(state: LeaseState) -> None:
            if block is not None:
                block.leave()
            await state.release()

        return Call(take, undo=give_back)

    async def _obtain(self, terms: Terms, thread_name: str, ticket: str | None) -> LeaseState:
        return await obtain(self._request, terms, thread_name, ticket)

    async def __aenter__(self) -> NoReturn:
        raise TypeError(
            f"use `with` on {self!r}, not `async with`."
            f" Asynchronous code has asynclock.{self._public_name}"
        )

    async def __aexit__(self, *_: object) -> None: ...

    @property
    def release(self) -> NoReturn:
        raise AttributeError(
            f"{type(self).__name__} has no release(): use `with lock`,"
            " or `lease = lock.acquire()` and `lease.release()`"
        )


class Single(Primitive):
    def inspect(self) -> Snapshot:
        """Who holds the name now, and who waits for it."""
        refuse_event_loop(self._public_name)
        return call(partial(self._request.backend.inspect, self.name, with_waiters=True))


class Lock(Single):
    """`asynclock.Lock` for threads. Threads and tasks wait in one queue.

    `with lock as lease` waits for the lock, has it renewed while the block runs, and releases it.
    Nothing is interrupted by force: after a loss, `lease.check()` and the block's exit raise
    `LockLost`.

    Args:
        redis: A synchronous redis-py client, a `Store` or a `Quorum`.
        on_lost: Called with the `LockLost`, on another thread, if the lease is lost.
        name, ttl, wait, reentrant, max_hold, min_hold, stall_grace, label: As for
            `asynclock.Lock`, with threads in place of tasks.
    """

    def __init__(self, redis: SyncClient | Servers, name: str, **options: Unpack[Options]) -> None:
        shared, on_lost = _split("Lock", options)
        twin = lock.Lock(servers_of(redis, "Lock"), name, **shared)
        super().__init__(request_of(twin), on_lost, "Lock")


class Semaphore(Single):
    """`asynclock.Semaphore` for threads. Takes the options of `sync.Lock`."""

    def __init__(
        self,
        redis: SyncClient | Servers,
        name: str,
        limit: int,
        *,
        permits: int = 1,
        **options: Unpack[Options],
    ) -> None:
        shared, on_lost = _split("Semaphore", options)
        twin = lock.Semaphore(
            servers_of(redis, "Semaphore"), name, limit, permits=permits, **shared
        )
        super().__init__(request_of(twin), on_lost, "Semaphore")
        self.limit, self.permits = limit, permits


class MultiLock(Primitive):
    """`asynclock.MultiLock` for threads. Takes the options of `sync.Lock`."""

    def __init__(
        self, redis: SyncClient | Servers, names: Iterable[str], **options: Unpack[Options]
    ) -> None:
        shared, on_lost = _split("MultiLock", options)
        twin = multi.MultiLock(servers_of(redis, "MultiLock"), names, **shared)
        super().__init__(request_of(twin), on_lost, "MultiLock")
        self.names = twin.names


class RWLock(NoBlock):
    """`asynclock.RWLock` for threads. Takes the options of `sync.Lock`."""

    _instead = "its read() or its write()"

    def __init__(self, redis: SyncClient | Servers, name: str, **options: Unpack[Options]) -> None:
        shared, on_lost = _split("RWLock", options)
        twin = lock.RWLock(servers_of(redis, "RWLock"), name, **shared)
        self._reader = Single(request_of(twin.read()), on_lost, "RWLock")
        self._writer = Single(request_of(twin.write()), on_lost, "RWLock")
        self.name = name

    def __repr__(self) -> str:
        return f"<sync.RWLock {shorten(self.name)!r}>"

    def read(self) -> Single:
        """The shared side, for `with` or `acquire()`."""
        return self._reader

    def write(self) -> Single:
        """The exclusive side, for `with` or `acquire()`."""
        return self._writer

    def locked(self) -> bool:
        """Whether anyone holds either side now."""
        return self._writer.locked()

    def inspect(self) -> Snapshot:
        """Who holds the name now, and who waits for it."""
        return self._writer.inspect()

    def revoke(self, *, fence: int | None = None) -> bool:
        """Take it from the writer or from all readers, as `Lock.revoke` does."""
        return self._writer.revoke(fence=fence)


class FencedValue:
    """`asynclock.FencedValue` for threads. It goes through the client's own pool, so a `Store`
    must have been built on a synchronous client."""

    def __init__(self, redis: SyncClient | Store, key: str) -> None:
        self._client = client_of(redis)
        adapter.pool_of(self._client)
        if not adapter.is_synchronous(self._client):
            raise TypeError(
                "sync.FencedValue sends its commands through the client, and this one is"
                " asynchronous: pass a synchronous one, or use asynclock.FencedValue"
            )
        self.key = fenced.check_key(key)

    def get(self, lease: BaseLease) -> Any:
        """The value as the client's GET would give it, or None. Shuts out older leases.

        Raises `LockLost` if this lease has ended or a newer one has been here.
        """
        return self._run(lease)

    def set(self, lease: BaseLease, value: fenced.Value) -> None:
        """Store the value. Raises `LockLost`, and stores nothing, where `get` would."""
        self._run(lease, value)

    def _run(self, lease: BaseLease, *value: fenced.Value) -> Any:
        refuse_event_loop("FencedValue")
        reply = self._client.eval(*fenced.command(self.key, lease, *value))
        return fenced.accept(self.key, lease, reply)


def locked(
    redis: SyncClient | Servers | Callable[[], SyncClient | Servers],
    name: str,
    **options: Unpack[Options],
) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Run each call of a plain function under a `sync.Lock`, with the options of `sync.Lock`.

    `name` is filled from the call's arguments by `str.format`, as in "order:{order.id}".
    `redis` may be a function, which is called at each use, for a client that is made later.
    """
    client = late_bound(redis, lambda client: Lock(client, name, **options))

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        if not callable(function) or any(is_lazy(function) for is_lazy in _LAZY):
            raise TypeError(
                f"@sync.locked needs a plain function that is no generator, not {function!r}."
                " An `async def` has asynclock.locked"
            )
        name_for = namer(name, function)

        @wraps(function)
        def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
            with Lock(client(), name_for(*args, **kwargs), **options):
                return function(*args, **kwargs)

        return wrapper

    return decorate


# A call of these returns before their body runs, and so would leave it unlocked.
_LAZY = (inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction)

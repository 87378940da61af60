"""What a lock asks for: its arguments, checked once, for tasks and for threads alike.

Every public class of `asynclock` and `asynclock.sync` hands its arguments to this module, and
keeps the `Request` that it gets. The two differ only in their `Api`: which kind of client they
take, and how a loss is announced.
"""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple, NoReturn, TypedDict

from .._core import clock
from .._core.backend import Backend
from .._core.errors import LockLost
from .._core.hold import Hold
from .._core.snapshot import Snapshot
from .._core.terms import (
    EXCLUSIVE,
    PERMIT,
    READ,
    Seconds,
    Terms,
    check_name,
    check_ttl,
    flag,
    terms_of,
    trying_once,
)
from .._redis.transport import adapter
from .stores import Servers, backend_of, default_backend

OnLost = Callable[[LockLost], object]

_LARGEST_COUNT = 10**12  # Lua adds and prints these exactly


class ElectionOptions(TypedDict, total=False):
    """The keyword options that everything with a lease takes."""

    ttl: Seconds
    max_hold: Seconds | None
    stall_grace: Seconds
    label: str | None


class _LockOptions(ElectionOptions, total=False):
    wait: Seconds | None
    reentrant: bool
    min_hold: Seconds


class Options(_LockOptions, total=False):
    """The keyword options of `Lock`."""

    cancel_on_loss: bool


class ThreadOptions(_LockOptions, total=False):
    """The keyword options of `sync.Lock`."""

    on_lost: OnLost | None


class ThreadElectionOptions(ElectionOptions, total=False):
    """The keyword options of `sync.Election`."""

    on_lost: OnLost | None


@dataclass(frozen=True, eq=False)
class Api:
    """One of the two sets of public classes. It is compared by identity, as a key of a cache."""

    module: str
    synchronous: bool
    lock_options: Collection[str]
    election_options: Collection[str]

    def options_of(self, role: "Role") -> Collection[str]:
        return self.election_options if role.candidate else self.lock_options


TASKS = Api("asynclock", False, Options.__annotations__, ElectionOptions.__annotations__)
THREADS = Api(
    "asynclock.sync", True, ThreadOptions.__annotations__, ThreadElectionOptions.__annotations__
)


class Role(NamedTuple):
    """What a public class wants a name for."""

    public_name: str  # the class, as errors call it
    kind: str  # as telemetry shows it
    mode: str = EXCLUSIVE
    limit: int = 0
    permits: int = 1
    candidate: str = ""  # only an election has one
    needs_queue: str = ""  # why it cannot run on a Quorum, if it cannot


LOCK = Role("Lock", "lock")
READER = Role("RWLock", "read", READ, needs_queue="with no queue, readers would starve writers")
WRITER = Role("RWLock", "write", needs_queue=READER.needs_queue)


def semaphore_role(limit: int, permits: int) -> Role:
    for option, value in ("limit", limit), ("permits", permits):
        if type(value) is not int:
            raise TypeError(f"{option} must be an int, not {value!r}")
        if not 1 <= value <= _LARGEST_COUNT:
            raise ValueError(f"{option} must be at least 1 and at most 10**12, not {value}")
    if permits > limit:
        raise ValueError(f"permits ({permits}) must not exceed limit ({limit})")
    reason = "each server could admit a different set of holders"
    return Role("Semaphore", "semaphore", PERMIT, limit, permits, "", reason)


class Request:
    """One name on one back end, and the terms to hold it on. It never changes once in use."""

    __slots__ = (
        "backend", "cancel_on_loss", "kind", "name", "on_lost", "public_name", "reentrant", "terms",
    )  # fmt: skip

    def __init__(
        self,
        api: Api,
        role: Role,
        redis: Any,
        name: str,
        positional: tuple[object, ...],
        options: Mapping[str, Any],
    ) -> None:
        self.public_name, self.kind = role.public_name, role.kind
        self.terms, self.reentrant, self.cancel_on_loss, self.on_lost = check_options(
            api, role, positional, options
        )
        if isinstance(redis, Servers):
            backend = backend_of(redis)
        else:
            try:
                deployment = adapter.deployment_of(redis)
            except TypeError:
                deployment = None
            if deployment is None or deployment.synchronous is not api.synchronous:
                check_client(api, role.public_name, redis)  # which says what would do
            backend = default_backend(deployment or adapter.deployment_of(redis))
        self.backend: Backend = backend
        self.name = check_name(name)
        if role.needs_queue and not backend.has_queue:
            raise TypeError(f"{role.public_name} cannot run on a Quorum: {role.needs_queue}")
        if self.terms.ttl > backend.longest_ttl:
            check_ttl(self.terms.ttl, backend.longest_ttl)

    @property
    def names(self) -> tuple[str, ...]:
        return (self.name,)

    def take(
        self, terms: Terms, task_name: str, loop: asyncio.AbstractEventLoop
    ) -> Awaitable[Hold]:
        return self.backend.acquire(self.name, terms, task_name, clock.now(), loop)

    async def is_held(self) -> bool:
        return await self.backend.is_held(self.name)

    async def inspect(self) -> Snapshot:
        return await self.backend.inspect(self.name, with_waiters=True)

    async def revoke(self, fence: int | None) -> bool:
        if fence is not None and type(fence) is not int:
            raise TypeError(f"fence must be an int or None, not {fence!r}")
        # All at once, or the holder would release the later names to the next in line first.
        return any(await asyncio.gather(*(self.backend.revoke(name, fence) for name in self.names)))

    def check_hand_over(self) -> None:
        if not self.backend.has_queue:
            raise TypeError("a lease on a Quorum cannot be detached or resumed: use a Store")
        if self.terms.mode == READ:
            raise TypeError("a reader's lease cannot be detached or resumed")

    def overlaps(self, other: "Request") -> bool:
        """Whether the two are for any of the same locks."""
        return (
            not set(self.names).isdisjoint(other.names)
            and self.backend.identity == other.backend.identity
        )


# Terms are told apart by identity, so each try must be given the same object.
one_try: Callable[[Terms], Terms] = lru_cache(256)(trying_once)


Checked = tuple[Terms, bool, bool, OnLost | None]  # and reentrant, cancel_on_loss and on_lost


def check_options(
    api: Api, role: Role, positional: tuple[object, ...], options: Mapping[str, Any]
) -> Checked:
    """Check all that needs no client."""
    if positional:
        raise TypeError(
            f"{role.public_name} takes no positional option: give it by keyword, as in ttl=10."
            f" The options are {_listed(api, role)}"
        )
    if (on_lost := options.get("on_lost")) is not None and api.synchronous:
        _check_listener(on_lost)
        # The cache must not keep the program's function alive.
        return *check_options(api, role, (), {**options, "on_lost": None})[:3], on_lost
    try:
        return _checked(api, role, **options)
    except TypeError:
        pass  # The cache rejects an unhashable value before we can say which option it is.
    return _checked.__wrapped__(api, role, **options)


@lru_cache(256, typed=True)
def _checked(api: Api, role: Role, /, **options: Any) -> Checked:
    """Most locks are built for one use, with the same few options. The defaults stand here."""
    for option in options:
        if option not in api.options_of(role):
            advice = _ADVICE.get(option)
            if not advice or (role.candidate and option in _ABOUT_WAITING):
                advice = f"the options are {_listed(api, role)}"
            raise TypeError(f"{role.public_name} has no option {option!r}: {advice}")
    given = options.get
    reentrant = flag("reentrant", given("reentrant", False))
    cancel_on_loss = flag("cancel_on_loss", given("cancel_on_loss", True))
    terms = terms_of(
        role.mode,
        role.limit,
        role.permits,
        role.candidate,
        given("label"),
        given("ttl", 10),
        given("wait"),
        given("max_hold"),
        given("min_hold", 0),
        given("stall_grace", 0),
    )
    return terms, reentrant, cancel_on_loss, None


def _check_listener(on_lost: object) -> None:
    if not callable(on_lost) or inspect.iscoroutinefunction(on_lost):
        raise TypeError(f"on_lost must be a plain function of the LockLost, not {on_lost!r}")
    try:
        with suppress(ValueError):  # Some built-in functions have no signature.
            inspect.signature(on_lost, follow_wrapped=False).bind("error")
    except TypeError as error:
        raise TypeError(f"on_lost cannot be called as on_lost(error): {error}") from None


def _listed(api: Api, role: Role) -> str:
    """With those that the class takes as parameters of its own."""
    own = {"Election": ["candidate"], "Semaphore": ["permits"]}.get(role.public_name, [])
    return ", ".join([*own, *api.options_of(role)])


def check_client(api: Api, public_name: str, client: object) -> None:
    """Refuse what is no client, or a client of the other kind."""
    synchronous = adapter.is_synchronous(client, for_threads=api.synchronous)
    if synchronous and not api.synchronous:
        raise TypeError(
            "this Redis client is synchronous: pass one from redis.asyncio,"
            f" or use asynclock.sync.{public_name}"
        )
    if api.synchronous and not synchronous:
        raise TypeError(
            "this Redis client is asynchronous: pass a synchronous one, such as redis.Redis,"
            f" or use asynclock.{public_name}"
        )


def refuse_arguments(call: str, keywords: Collection[str]) -> NoReturn:
    """For `acquire(False)` or `acquire(blocking_timeout=2)`, as redis-py's Lock would take."""
    advice = "options go to the lock's constructor, as in Lock(redis, name, wait=2)"
    if not keywords:
        raise TypeError(f"{call} takes no argument: {advice}. {_ADVICE['blocking']}")
    option = next(iter(keywords))
    if option in _ADVICE:
        advice = f"{_ADVICE[option]}; {advice}"
    raise TypeError(f"{call} has no option {option!r}: {advice}")


def refuse_extension() -> NoReturn:
    """For `extend(30)` or `extend(additional_time=30)`, as redis-py's Lock would take."""
    raise TypeError(
        "extend() takes no argument: a lease is renewed for as long as it is held, and extend()"
        " only starts `max_hold` afresh. Set `ttl` and `max_hold` in the lock's constructor"
    )


_TIMES = (
    "`ttl` is how long the lock outlives a crashed holder, `max_hold` limits a live one,"
    " and `wait` limits the wait"
)
_ABOUT_WAITING = ("blocking", "blocking_timeout", "sleep")  # An election has no `wait`.
# What people bring from redis-py's Lock and its relatives.
_ADVICE = {
    **dict.fromkeys(("timeout", "expire", "lock_timeout", "auto_release_time"), _TIMES),
    "blocking": "`try_acquire()` and `wait=0` try once, and `wait=None` has no limit",
    "blocking_timeout": "`wait` limits the wait",
    "sleep": "waiters are woken and do not poll, and `wait` limits the wait",
    "thread_local": "each acquisition has a lease of its own",
    "token": "each acquisition has a lease of its own, and `label` says who holds it",
    "auto_renewal": "a lease is always renewed, up to `max_hold`",
    "raise_on_release_error": "a loss is always raised, as LockLost",
    "cancel_on_loss": "only the locks for tasks have it; a thread is told of a loss by `on_lost`",
    "on_lost": "it belongs to asynclock.sync; here a loss cancels the block",
    **dict.fromkeys(("weight", "count"), "a Semaphore takes `permits`"),
    **dict.fromkeys(
        ("prefix", "replicas", "allow_eviction", "restart_grace"),
        "it belongs to a Store, which you pass in place of the client",
    ),
}

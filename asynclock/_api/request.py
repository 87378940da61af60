"""What a lock asks for. The asynchronous and the synchronous classes both stand on it."""

import asyncio
from collections.abc import Awaitable, Collection
from typing import NoReturn, TypedDict

from .._core import clock
from .._core.backend import Backend
from .._core.hold import Hold
from .._core.terms import READ, Seconds, Terms


class CommonOptions(TypedDict, total=False):
    ttl: Seconds
    wait: Seconds | None
    reentrant: bool
    max_hold: Seconds | None
    min_hold: Seconds
    stall_grace: Seconds
    label: str | None


class Options(CommonOptions, total=False):
    """The keyword options of `Lock`."""

    cancel_on_loss: bool


class Request:
    """One name on one back end, and the terms to hold it on. It never changes once in use."""

    __slots__ = ("backend", "cancel_on_loss", "kind", "name", "names", "reentrant", "terms")

    backend: Backend
    kind: str  # as telemetry shows it
    name: str
    names: tuple[str, ...]
    terms: Terms
    reentrant: bool
    cancel_on_loss: bool

    def take(
        self, terms: Terms, task_name: str, loop: asyncio.AbstractEventLoop
    ) -> Awaitable[Hold]:
        return self.backend.acquire(self.name, terms, task_name, clock.now(), loop)

    async def is_held(self) -> bool:
        return await self.backend.is_held(self.name)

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


_TIMES = (
    "`ttl` is how long the lock outlives a crashed holder, `max_hold` limits a live one,"
    " and `wait` limits the wait"
)
# What people bring from redis-py's Lock and its relatives.
_ADVICE = {
    **dict.fromkeys(("timeout", "expire", "lock_timeout", "auto_release_time"), _TIMES),
    "blocking": "`wait=0` tries once, and `wait=None` has no limit",
    "blocking_timeout": "`wait` limits the wait",
    "sleep": "waiters are woken and do not poll, and `wait` limits the wait",
    "thread_local": "each acquisition has a lease of its own",
    "token": "each acquisition has a lease of its own, and `label` says who holds it",
    "auto_renewal": "a lease is always renewed, up to `max_hold`",
    "raise_on_release_error": "a loss is always raised, as LockLost",
    "cancel_on_loss": "a thread is never interrupted, and `on_lost` is told of a loss",
    "on_lost": "it belongs to asynclock.sync; here a loss cancels the block",
    **dict.fromkeys(("weight", "count"), "a Semaphore takes `permits`"),
    **dict.fromkeys(
        ("prefix", "replicas", "allow_eviction", "restart_grace"),
        "it belongs to a Store, which you pass in place of the client",
    ),
}


def refuse_options(where: str, unknown: Collection[str], known: str = "") -> NoReturn:
    option = next(iter(unknown))
    advice = _ADVICE.get(option, f"the options are {known or ', '.join(Options.__annotations__)}")
    if where == "acquire()":
        elsewhere = "options go to the lock's constructor, as in Lock(redis, name, wait=2)"
        advice = f"{advice}; {elsewhere}" if option in _ADVICE else elsewhere
    raise TypeError(f"{where} has no option {option!r}: {advice}")

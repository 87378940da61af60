"""Quorum: Redlock over independent servers."""

import asyncio
import random
from collections import Counter
from collections.abc import Callable, Coroutine, Iterable
from math import inf
from time import monotonic
from typing import Any, TypeVar

from ._backend import Backend, step_ends
from ._claim import LONG_WAIT, Claim
from ._errors import LockTimeout, LockUnavailable
from ._hold import HURRIED, Hold, abandon
from ._redis.clients import Client, server_of
from ._redis.failures import Restarted, describe, may_pass
from ._redis.keys import keys_of
from ._session import failure_of
from ._snapshot import Snapshot
from ._store import Store
from ._terms import Seconds, Terms
from ._vote import Vote

T = TypeVar("T")

_SPLIT_RETRIES = 4


class Quorum(Backend):
    """Three or more independent servers, passed to a lock in place of a client.

    A lock is held while a majority of them hold it. There is no queue: waiters try again after
    a random pause, and no order is promised. It serves `Lock`, `MultiLock` and `Election`.

    Args:
        clients: One asyncio redis-py client for each server.
        restart_grace: A server counts once it has been up this long. No `ttl` may be longer.
        prefix, allow_eviction: As for `Store`.
    """

    def __init__(
        self,
        clients: Iterable[Client],
        *,
        restart_grace: Seconds | None = 10,
        prefix: str = "asynclock:",
        allow_eviction: bool = False,
    ) -> None:
        if not isinstance(clients, Iterable):
            raise TypeError("a Quorum takes a list of clients, one for each server")
        self._stores = [
            Store(client, prefix=prefix, allow_eviction=allow_eviction, restart_grace=restart_grace)
            for client in clients
        ]
        if len(self._stores) < 3:
            raise ValueError(f"a Quorum needs at least three servers, not {len(self._stores)}")
        _refuse_twins([server_of(store._client) for store in self._stores])
        self._majority = len(self._stores) // 2 + 1
        self._identity = frozenset(store._identity for store in self._stores)
        self._restart_grace = self._stores[0]._restart_grace
        self._contenders: Counter[str] = Counter()

    async def aclose(self) -> None:
        await asyncio.gather(*(store.aclose() for store in self._stores))

    def _reopen(self) -> None:
        for store in self._stores:
            store._reopen()

    async def _acquire(self, name: str, terms: Terms, task_name: str, started: float) -> Hold:
        def make(server: int, answer_by: float) -> Claim:
            return self._stores[server]._claim(name, terms, task_name, 0, answer_by)

        first = self._stores[0]
        until, answered_at, tries = started + terms.wait, monotonic(), 0
        report_at = started + LONG_WAIT if until == inf else inf
        self._contenders[name] += 1
        try:
            while True:
                began, tries = monotonic(), tries + 1
                vote = Vote(len(self._stores), make, terms, first._session().watchdog)
                try:
                    won = await vote.count(step_ends(started, terms))
                    links = [claim.link for claim in vote.claims.values() if claim.link]
                    _refuse_twins([link.server.run_id or id(link) for link in links])
                    if won and await vote.agree(step_ends(started, terms)):
                        return vote
                    split = vote.granted > 0
                    failure, is_outage = self._verdict(name, terms, vote, won)
                    vote.leave(used=False, within=HURRIED)
                    if not vote.settled:
                        await vote.change()
                except BaseException as error:
                    await abandon(vote, error)
                    raise
                now = monotonic()
                answered_at = answered_at if is_outage else now
                # When contenders split the servers, the lock is free although nobody got it.
                undecided = (
                    split and not is_outage and tries <= _SPLIT_RETRIES and now < started + 1
                )
                if (now >= until and not undecided) or (
                    until == inf and now > answered_at + terms.ttl
                ):
                    raise failure
                if now >= report_at:
                    report_at = inf
                    first._session().report_long_wait(name, keys_of(first._prefix, name))
                # The pause outgrows an attempt and the crowd, so that someone gets to go alone.
                spread = (now - began) * 2 ** min(tries, 3) + 0.02 * self._contenders[name]
                pause = random.uniform(0, min(spread, 1))
                await asyncio.sleep(min(pause, until - now) if now < until else min(pause, 0.05))
        finally:
            self._contenders[name] -= 1
            if self._contenders[name] <= 0:
                self._contenders.pop(name, None)

    def _verdict(self, name: str, terms: Terms, vote: Vote, won: bool) -> tuple[Exception, bool]:
        """What to raise if this attempt is the last, and whether it met an outage."""
        errors = [c.error for c in vote.claims.values() if c.error is not None and c.cause]
        lasting = [failure_of(name, error) for error in errors if not may_pass(error)]
        if len(lasting) > len(self._stores) - self._majority:
            raise lasting[0]
        answered = vote.granted + vote.busy
        if answered >= self._majority and not won:
            return LockTimeout(name, f"it was not free within {terms.wait:g} s"), False
        causes = "; ".join(dict.fromkeys(map(describe, errors))) or "no answer in time"
        failure = LockUnavailable(name, f"no majority of {len(self._stores)} servers: {causes}")
        resting = sum(isinstance(error, Restarted) for error in errors)
        return failure, won or answered + resting < self._majority

    async def _poll(self, question: Callable[[Store], Coroutine[Any, Any, T]]) -> list[T]:
        """The answers of a majority, and of those that follow soon after."""
        tasks = [asyncio.create_task(question(store)) for store in self._stores]
        answers: list[T] = []
        pending, failure = set(tasks), None
        try:
            while pending:
                linger = 0.1 if len(answers) >= self._majority else None
                done, pending = await asyncio.wait(
                    pending, timeout=linger, return_when=asyncio.FIRST_COMPLETED
                )
                if not done:
                    break
                for task in done:
                    if task.exception() is None:
                        answers.append(task.result())
                    failure = task.exception() or failure
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        if failure is not None and len(answers) < self._majority:
            raise failure
        return answers

    async def _inspect(self, name: str, with_waiters: bool) -> Snapshot:
        snapshots = await self._poll(lambda store: store._inspect(name, with_waiters=False))
        holders = [holder for snapshot in snapshots for holder in snapshot.holders]
        if len(snapshots) - len(holders) >= self._majority:
            return Snapshot(name)
        fences = Counter(holder.fence for holder in holders)
        holder = max(holders, key=lambda holder: (fences[holder.fence], -holder.time_left))
        return Snapshot(name, (holder,))

    async def _revoke(self, name: str) -> bool:
        return any(await self._poll(lambda store: store._revoke(name)))

    async def _names(self, pattern: str) -> set[str]:
        return set().union(*await self._poll(lambda store: store._names(pattern)))


def _refuse_twins(servers: list[Any]) -> None:
    if len(set(servers)) < len(servers):
        raise ValueError("a Quorum needs independent servers, but has the same one twice")

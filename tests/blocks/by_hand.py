"""A back end whose holds the test loses by hand, and an event loop that skips its waits."""

import asyncio
import sys
from concurrent.futures import ThreadPoolExecutor
from math import inf

import pytest

from asynclock import Lock, LossKind
from asynclock._api import blocks, cancellation, generators
from asynclock._api.stores import Servers
from asynclock._core import clock
from asynclock._core.errors import Loss
from asynclock._core.hold import Hold

REVOKED = Loss(LossKind.revoked, "the test has revoked it")
LONG = 5  # A body that sleeps for this long is meant to be cancelled.


class HandHold(Hold):
    """It lasts until the test loses it. Its release takes `delay`, and then finds `late_loss`."""

    error = why_expired = adopt = extend = None

    def __init__(self, loop):
        self._endings, self.fence, self.loop = [], 1, loop
        self.loss = self.leaving = self.owner = self.late_loss = self.released_on = None
        self.delay = 0

    def trusted_until(self):
        return 0 if self._endings else inf

    def revoke(self):
        self.lose(REVOKED)

    def _release(self, leaving, used, loop):
        self.released_on = loop or "the background thread"
        if self.delay:
            self.loop.call_later(self.delay, leaving.finish, self.late_loss)
        else:
            leaving.finish(self.late_loss)


class Bench(Servers):
    """It stands for a store that grants every request at once. `holds` has the grants in order."""

    has_queue, longest_ttl, identity = True, inf, "by hand"

    def __init__(self):
        self._backend, self.holds, self.now = self, [], 0.0

    def lock(self, name="name", **options):
        return Lock(self, name, **options)

    async def acquire(self, name, terms, task_name, asked_at, loop):
        self.holds.append(HandHold(loop))
        return self.holds[-1]

    @property
    def released(self):
        return [hold.leaving is not None for hold in self.holds]

    def skip(self, timeout):
        """This is what the event loop does in place of waiting, so no test can hang."""
        assert timeout is not None, "every task waits for ever"
        self.now += timeout
        return []


@pytest.fixture
async def bench(monkeypatch):
    bench, loop = Bench(), asyncio.get_running_loop()
    tables = blocks.blocks_of, blocks.blocks_in, cancellation.guards, generators._watches
    before = [set(table) for table in tables]
    monkeypatch.setattr(clock, "now", lambda: bench.now)
    monkeypatch.setattr(loop, "time", lambda: bench.now)
    monkeypatch.setattr(loop._selector, "select", bench.skip)
    yield bench
    await asyncio.sleep(2)
    assert not any(set(table) - old for table, old in zip(tables, before, strict=True))
    timers = [timer for timer in loop._scheduled if not timer.cancelled()]
    assert not [timer for timer in timers if "Guard" in repr(timer)]


async def settle():
    """Let every task run until it waits, with no time passing."""
    for _ in range(12):
        await asyncio.sleep(0)


async def start(coroutine):
    task = asyncio.ensure_future(coroutine)
    await settle()
    return task


async def outcome(task):
    """The type of the exception that the task ends with, or None."""
    await asyncio.wait([task])
    return (
        asyncio.CancelledError if task.cancelled() else task.exception() and type(task.exception())
    )


def on_thread(function, *arguments):
    """The thread is traced as this one is, so that `make mutants` sees which lines it reaches."""
    with ThreadPoolExecutor(1, initializer=sys.settrace, initargs=(sys.gettrace(),)) as pool:
        return pool.submit(function, *arguments).result()

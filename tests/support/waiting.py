"""Waiting on a condition from inside an event loop."""

import asyncio
import inspect
import time


async def eventually(condition, timeout=20):
    """Poll `condition`, plain or async, until it is true, and return its value."""
    deadline = time.monotonic() + timeout
    while True:
        value = condition()
        if inspect.isawaitable(value):
            value = await value
        if value:
            return value
        assert time.monotonic() < deadline, f"still false after {timeout} s"
        await asyncio.sleep(0.005)


async def queued(lock, waiters):
    """Return once exactly that many claims wait for the lock in Redis."""

    async def reached():
        return len((await lock.inspect()).waiters) == waiters

    await eventually(reached)

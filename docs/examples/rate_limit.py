"""At most five calls a second to a partner's API, across all processes."""

import asyncio
import os
import time

from redis.asyncio import Redis

from asynclock import Semaphore


async def call_partner(limit, began):
    async with limit:
        pass  # the permit stays taken for a second, however long the call is
    print(f"{time.monotonic() - began:.3f} s: calling")


async def main():
    async with Redis.from_url(os.environ.get("REDIS_URL", "redis://localhost")) as redis:
        limit = Semaphore(redis, "partner-rate", 5, min_hold=1)
        began = time.monotonic()
        await asyncio.gather(*(call_partner(limit, began) for _ in range(12)))


asyncio.run(main())

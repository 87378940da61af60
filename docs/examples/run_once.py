"""Three replicas whose timers disagree run one cron tick once."""

import asyncio
import os

from redis.asyncio import Redis

from asynclock import Lock, LockTimeout


async def tick(redis, skew):
    await asyncio.sleep(skew)
    try:
        # min_hold is longer than the skew, and shorter than the time between two ticks.
        async with Lock(redis, "hourly-report", wait=0, min_hold=30):
            print("ran")
    except LockTimeout:
        print("skipped")


async def main():
    async with Redis.from_url(os.environ.get("REDIS_URL", "redis://localhost")) as redis:
        await asyncio.gather(*(tick(redis, skew) for skew in (0, 0.1, 0.2)))


asyncio.run(main())

"""At most three calls to a partner's API at a time, across all processes."""

import asyncio
import os

from redis.asyncio import Redis

from asynclock import Semaphore


async def call_partner(permits, number):
    async with permits:
        print("start", number)
        await asyncio.sleep(0.1)
        print("end", number)


async def main():
    async with Redis.from_url(os.environ.get("REDIS_URL", "redis://localhost")) as redis:
        permits = Semaphore(redis, "partner-api", 3)
        await asyncio.gather(*(call_partner(permits, number) for number in range(9)))


asyncio.run(main())

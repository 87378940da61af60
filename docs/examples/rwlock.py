"""Reports read the catalogue together; an import has it alone."""

import asyncio
import os

from redis.asyncio import Redis

from asynclock import RWLock


async def report(catalogue):
    async with catalogue.read():
        print("start report")
        await asyncio.sleep(0.1)
        print("end report")


async def reimport(catalogue):
    async with catalogue.write():
        print("start import")
        await asyncio.sleep(0.1)
        print("end import")


async def main():
    async with Redis.from_url(os.environ.get("REDIS_URL", "redis://localhost")) as redis:
        catalogue = RWLock(redis, "catalogue")
        await asyncio.gather(report(catalogue), report(catalogue), reimport(catalogue))


asyncio.run(main())

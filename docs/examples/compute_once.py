"""On a cache miss one caller computes, and the others wait for its result."""

import asyncio
import os
import secrets

from redis.asyncio import Redis

from asynclock import Lock


async def cached(redis, key, compute):
    if (value := await redis.get(key)) is not None:
        return value
    async with Lock(redis, f"compute:{key}", wait=30):
        # Whoever was ahead in the queue may have filled it in.
        if (value := await redis.get(key)) is None:
            value = await compute()
            await redis.set(key, value, ex=60)
        return value


async def build_report():
    print("computing")
    await asyncio.sleep(0.5)
    return f"report {secrets.token_hex(4)}"


async def main():
    url = os.environ.get("REDIS_URL", "redis://localhost")
    async with Redis.from_url(url, decode_responses=True) as redis:
        callers = [cached(redis, "example:report", build_report) for _ in range(10)]
        print(*await asyncio.gather(*callers), sep="\n")


asyncio.run(main())
